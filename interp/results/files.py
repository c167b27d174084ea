"""Saving results as NetCDF files, and loading them."""

import io
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from mixlens.errors import MixlensError, first_line
from mixlens.files import PathLike, check_format, write_bytes
from mixlens.interp.results.provenance import FORMAT_VERSION, provenance, with_provenance
from mixlens.paths import without_folders


def save_result(result: xr.Dataset, path: PathLike) -> None:
    """Write a result as NetCDF, with its provenance. An interrupted write leaves no partial file.

    Args:
        result: the result of any analysis.
        path: the file to write, usually ending in `.nc`. An existing one is replaced.

    Example:
        >>> task = ml.MarkovMixture(4, 3, length=16)
        >>> ml.save_result(ml.loss(task.bayes, task, n_sequences=10), "loss.nc")
    """
    write_bytes(Path(path), netcdf_bytes(result))


def netcdf_bytes(result: xr.Dataset) -> bytes:
    # HDF5 crashes when a disk fills up, so it writes only to memory.
    buffer = io.BytesIO()
    result.to_netcdf(buffer, engine="h5netcdf")
    return buffer.getvalue()


def load_result(path: PathLike) -> xr.Dataset:
    """Read a result that `save_result`, a study or a command wrote.

    Args:
        path: the NetCDF file.

    Returns:
        The result as it was saved, in memory, with its `provenance`.

    Example:
        >>> task = ml.MarkovMixture(4, 3, length=16)
        >>> ml.save_result(ml.loss(task.bayes, task, n_sequences=10), "loss.nc")
        >>> ml.load_result("loss.nc")["loss_by_position"].dims
        ('position',)
    """
    try:
        result = xr.load_dataset(path, engine="h5netcdf")
    except (OSError, ValueError) as error:
        raise MixlensError(f"can't read the result {path}: {first_line(error)}") from error
    check_format(Path(path), provenance(result).get("format_version", 1), FORMAT_VERSION)
    return _without_paths(result)


def _without_paths(result: xr.Dataset) -> xr.Dataset:
    """Stored results may name their writer's folders, which a report or a comparison would repeat."""
    for name in {"status", "run_status", "warnings"} & set(result.data_vars):
        texts = result[name].values
        shortened = {text: without_folders(str(text)) for text in set(texts.flat)}
        if any(old != new for old, new in shortened.items()):
            result[name] = result[name].copy(data=np.vectorize(shortened.get)(texts))
    if source := provenance(result).get("source"):
        result = with_provenance(result, source=_shortened(source))
    return result


def _shortened(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: item if key == "settings" else _shortened(item) for key, item in value.items()}
    return without_folders(value) if isinstance(value, str) else value
