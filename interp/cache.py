"""Each checkpoint's result, kept in its run's folder `cache/` so that it is computed only once."""

import contextlib
import functools
import hashlib
import importlib
import io
import itertools
import json
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from mixlens.errors import MixlensError
from mixlens.files import write_bytes
from mixlens.models.run_folder import versions


class Cache:
    """For one analysis with settings that are plain data, and so never for a user's callable."""

    def __init__(self, *settings: object) -> None:
        self._settings, self._uses = settings, itertools.count()

    def next_key(self) -> str:
        """An analysis may go over a series several times, and each pass has its own results."""
        return _digest(self._settings, next(self._uses))


def cache_file(folder: Path, *key: object) -> Path:
    """The file in a run's folder for the result that depends on exactly `key`."""
    return folder / "cache" / f"{digest_with_code(*key)}.npz"


def read_cached(file: Path) -> xr.Dataset | None:
    """The stored result, or None if the file is missing or damaged."""
    try:
        with np.load(file, allow_pickle=False) as stored:
            header, *arrays = stored.values()
        names, attrs = json.loads(header.item())
        variables: dict[str, Any] = {}
        coords: dict[str, Any] = {}
        for (name, dims, is_coordinate), values in zip(names, arrays, strict=True):
            (coords if is_coordinate else variables)[name] = dims, values
        return xr.Dataset(variables, coords, attrs)
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        return None


def write_cached(file: Path, result: xr.Dataset) -> None:
    """Store a result, unless the folder is read-only or the disk is full."""
    variables = result.variables
    names = [(name, value.dims, name in result.coords) for name, value in variables.items()]
    arrays = [v.values.astype(str) if v.dtype == object else v.values for v in variables.values()]
    buffer = io.BytesIO()
    np.savez(buffer, json.dumps([names, result.attrs]), *arrays)
    with contextlib.suppress(MixlensError):
        write_bytes(file, buffer.getvalue())


def digest_with_code(*parts: object) -> str:
    """A digest that also changes with any source file of mixlens, and with the libraries."""
    return _digest(_code(), parts)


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
