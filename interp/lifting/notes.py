"""Warnings: kept in a result, where they survive a worker, the cache and a file, and raised once."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from mixlens.errors import MixlensWarning
from mixlens.interp.results.provenance import provenance
from mixlens.interp.results.tables import troubles
from mixlens.models.loading.origin import Origin, other_task_notes
from mixlens.models.loading.reader import callers_level
from mixlens.paths import without_folders

_collected: ContextVar[list[str] | None] = ContextVar("collected", default=None)


@dataclass(frozen=True)
class _Collector:
    """Replaces `warnings.showwarning`. All threads share that, so each has its own list."""

    show: Callable[..., None]

    def __call__(self, message: Any, category: type[Warning], *args: Any, **options: Any) -> None:
        if issubclass(category, MixlensWarning) and (notes := _collected.get()) is not None:
            notes.append(str(message))
        else:
            self.show(message, category, *args, **options)


@contextmanager
def collecting() -> Iterator[list[str]]:
    """Within this block, each `MixlensWarning` goes into the list instead of being shown."""
    notes: list[str] = []
    token = _collected.set(notes)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", MixlensWarning)
            if not isinstance(warnings.showwarning, _Collector):
                warnings.showwarning = _Collector(warnings.showwarning)
            yield notes
    finally:
        _collected.reset(token)


def raise_warnings(result: xr.Dataset) -> None:
    """Raise each distinct warning and failure of a result, at the line of the user's call.

    Inside `collecting` nothing is raised: the analysis or the command that asked for this result
    decides what to pass on.
    """
    if _collected.get() is None:
        for text in troubles(result):
            warnings.warn(text, MixlensWarning, stacklevel=callers_level())


def with_notes(result: xr.Dataset, notes: Iterable[str]) -> xr.Dataset:
    """Put these before the result's own `warnings`, each once, wherever something was measured."""
    if not (first := [without_folders(note).replace("; ", ", ") for note in notes]):
        return result
    own = result.get("warnings", xr.DataArray(""))
    texts = [
        "; ".join(dict.fromkeys(filter(None, [*first, *str(text).split("; ")])))
        for text in own.values.ravel()
    ]
    joined = own.copy(data=np.array(texts).reshape(own.shape))
    if "status" in result and set(result["status"].dims) <= set(own.dims):
        joined = joined.where(~result["status"].str.match("failed|missing"), own)
    return result.assign(warnings=joined)


def task_notes(result: xr.Dataset, origin: Origin) -> tuple[str, ...]:
    """A note if the result was computed on another task than the model was trained on."""
    settings = provenance(result).get("settings", {})
    for record in (settings, settings.get("data")):
        if isinstance(record, dict) and isinstance(used := record.get("task"), dict):
            return other_task_notes(origin.task, used)
    return ()
