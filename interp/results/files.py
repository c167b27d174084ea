"""Results as `xarray.Dataset`s: their provenance, their tables, and their files."""

import tempfile
from pathlib import Path

import xarray as xr

from mixlens.errors import MixlensError, first_line
from mixlens.files import PathLike, check_format, write_bytes
from mixlens.interp.results.provenance import (
    FORMAT_VERSION,
    provenance,
)


def save_result(result: xr.Dataset, path: PathLike) -> None:
    """Write a result as NetCDF, whole or not at all."""
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder, "result.nc")
        result.to_netcdf(scratch, engine="h5netcdf")
        write_bytes(Path(path), scratch.read_bytes())


def load_result(path: PathLike) -> xr.Dataset:
    """Read a result that `save_result`, a study or a command wrote."""
    try:
        result = xr.load_dataset(path, engine="h5netcdf")
    except (OSError, ValueError) as error:
        raise MixlensError(f"can't read the result {path}: {first_line(error)}") from error
    check_format(Path(path), provenance(result).get("format_version", 1), FORMAT_VERSION)
    return result
