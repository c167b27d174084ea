"""Saving results as NetCDF files, and loading them."""

import io
from pathlib import Path

import xarray as xr

from mixlens.errors import MixlensError, first_line
from mixlens.files import PathLike, check_format, write_bytes
from mixlens.interp.results.provenance import FORMAT_VERSION, provenance


def save_result(result: xr.Dataset, path: PathLike) -> None:
    """Write a result as NetCDF, with its provenance. An interrupted write leaves no partial file.

    Args:
        result: the result of any analysis.
        path: the file to write, usually ending in `.nc`. An existing one is replaced.

    Example:
        >>> task = ml.MarkovMixture(4, 3, length=16)
        >>> ml.save_result(ml.loss(task.bayes, task, n_sequences=10), "loss.nc")
    """
    # HDF5 crashes when a disk fills up, so it writes only to memory.
    buffer = io.BytesIO()
    result.to_netcdf(buffer, engine="h5netcdf")
    write_bytes(Path(path), buffer.getvalue())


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
    return result
