"""Results of single checkpoints, kept in their run's folder. Deleting them loses only time."""

import contextlib
import functools
import hashlib
import importlib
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


def source_files() -> list[Path]:
    """Every source file of mixlens. Python says where each layer lies, wherever this file moves."""
    layers = ("mixlens", "mixlens.interp", "mixlens.models", "mixlens.tasks")
    folders = [Path(importlib.import_module(name).__path__[0]).resolve() for name in layers]
    files = (file for folder in folders for file in sorted(folder.rglob("*")))
    return [file for file in files if file.suffix in (".py", ".c", ".h")]


@functools.cache
def _code() -> str:
    """Part of every key, so that no result outlives a change to the code that computed it."""
    return _digest(versions(), *(hashlib.sha256(f.read_bytes()).digest() for f in source_files()))


class Cache:
    """For one analysis with settings that are plain data, and so never for a user's callable."""

    def __init__(self, *settings: object) -> None:
        self._settings, self._uses = settings, itertools.count()

    def next_key(self) -> str:
        """An analysis may go over a series several times, and each pass has its own results."""
        return _digest(self._settings, next(self._uses))


def cached_result(folder: Path, key: object, compute: Callable[[], xr.Dataset]) -> xr.Dataset:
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
