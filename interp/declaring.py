"""The decorator `analysis`, which checks and records options and raises each warning once."""

import functools
import inspect
import json
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, ParamSpec

import numpy as np
import xarray as xr

from mixlens.bars import bar
from mixlens.errors import MixlensWarning, join_warnings, require_choice, split_warnings
from mixlens.files import without_folders
from mixlens.interp.bootstrap import TOO_FEW, few_sequences
from mixlens.interp.inputs.batches import is_data
from mixlens.interp.inputs.positions import describe
from mixlens.interp.results import provenance, with_settings
from mixlens.interp.tables import troubles
from mixlens.models.loading.origin import Origin, other_task_notes
from mixlens.models.loading.reader import callers_level
from mixlens.models.sweep import Sweep
from mixlens.signatures import plain_type, require_valid

P = ParamSpec("P")


def analysis() -> Callable[[Callable[P, xr.Dataset]], Callable[P, xr.Dataset]]:
    """Make a function an analysis. Its signature and its docstring stay as they are written.

    Each call checks the options against their annotations, and records them in the result. An
    option is a parameter whose value a settings file could hold, other than the data. A warning
    is kept in the result and raised once, however often and wherever it arose.
    """

    def decorate(function: Callable[P, xr.Dataset]) -> Callable[P, xr.Dataset]:
        signature = inspect.signature(function)
        declared = signature.parameters
        takes_any = any(p.kind is p.VAR_KEYWORD for p in declared.values())
        options = {
            name: p.annotation
            for name, p in declared.items()
            if plain_type(p.annotation) and not is_data(p)
        }

        @functools.wraps(function)
        def checked(*args: P.args, **kwargs: P.kwargs) -> xr.Dataset:
            for name in kwargs:
                if name not in declared and not takes_any:
                    require_choice("an option", name, declared)
            call = signature.bind(*args, **kwargs)
            call.apply_defaults()
            for name, annotation in options.items():
                require_valid(name, call.arguments[name], annotation)
            model, task = call.arguments.get("model"), call.arguments.get("task")
            if isinstance(model, Sweep) and task is not None:
                model.require_shared_task()
            settings = {name: recorded(call.arguments[name]) for name in options}
            with collecting() as raised, bar(function.__name__):
                result = with_settings(function(*args, **kwargs), settings)
            if not result:  # of an `UntrainedRun`
                return result
            result = with_notes(result, [*raised, *_small_sample(result)])
            raise_warnings(result)
            return result

        return checked

    return decorate


def _small_sample(result: xr.Dataset) -> list[str]:
    """A warning of intervals over few sequences, unless the analysis gave its own."""
    if "warnings" not in result or not any(str(name).endswith("_low") for name in result):
        return []
    if any(TOO_FEW in str(text) for text in result["warnings"].values.flat):
        return []
    settings = provenance(result).get("settings", {})
    size = (settings.get("data") or {}).get("n_sequences", settings.get("n_sequences"))
    return few_sequences(size) if isinstance(size, int) else []


def recorded(value: Any) -> Any:
    """An option as JSON. A function is recorded by its name."""

    def as_json(item: Any) -> Any:
        if isinstance(item, slice | range) or hasattr(item, "tolist"):
            return describe(item)
        return getattr(item, "__qualname__", None) or without_folders(f"{item!s:.200}")

    return json.loads(json.dumps(value, default=as_json, skipkeys=True))


# Warnings: collected during a call, kept in its result, and raised once at its end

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
    first = [without_folders(note) for note in notes]
    if not first:
        return result
    own = result.get("warnings", xr.DataArray(""))
    texts = [join_warnings([*first, *split_warnings(cell)]) for cell in own.values.ravel()]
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
