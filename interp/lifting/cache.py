"""Results of single checkpoints, kept in their run's folder. Deleting them loses only time."""

import contextlib
import functools
import hashlib
import io
import itertools
import json
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from mixlens.errors import MixlensError
from mixlens.files import write_bytes
from mixlens.models.runs.run_folder import versions


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


@functools.cache
def _code() -> str:
    """A mended analysis must never be answered from what the faulty one stored."""
    import mixlens

    layers = [Path(mixlens.__file__).with_name("studies"), Path(__file__).resolve().parents[1]]
    layers += [layers[1].with_name(name) for name in ("models", "tasks")]
    files = [
        f for layer in layers for f in sorted(layer.rglob("*")) if f.suffix in (".py", ".c", ".h")
    ]
    return _digest(versions(), *(hashlib.sha256(file.read_bytes()).digest() for file in files))


class Cache:
    """For one analysis with settings that are plain data, and so never for a user's callable."""

    def __init__(self, *settings: object) -> None:
        self._settings, self._uses = settings, itertools.count()

    def next_key(self) -> str:
        """An analysis may go over a series several times, and each pass has its own results."""
        return _digest(self._settings, next(self._uses))


def remembered(folder: Path, key: object, compute: Callable[[], xr.Dataset]) -> xr.Dataset:
    path = folder / "cache" / f"{_digest(_code(), key)}.npz"
    with contextlib.suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        return _read(path)
    result = compute()
    with contextlib.suppress(MixlensError):
        write_bytes(path, _packed(result))
    return result


def _packed(result: xr.Dataset) -> bytes:
    variables = result.variables
    names = [(name, value.dims, name in result.coords) for name, value in variables.items()]
    arrays = [v.values.astype(str) if v.dtype == object else v.values for v in variables.values()]
    buffer = io.BytesIO()
    np.savez(buffer, json.dumps([names, result.attrs]), *arrays)
    return buffer.getvalue()


def _read(path: Path) -> xr.Dataset:
    with np.load(path, allow_pickle=False) as file:
        header, *arrays = file.values()
    names, attrs = json.loads(header.item())
    groups: dict[bool, dict[str, Any]] = {False: {}, True: {}}
    for (name, dims, is_coordinate), values in zip(names, arrays, strict=True):
        groups[is_coordinate][name] = dims, values
    return xr.Dataset(groups[False], groups[True], attrs)
