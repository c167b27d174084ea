"""When in training something begins and ends, read off a flag at each checkpoint."""

import numpy as np
import xarray as xr

from mixlens.interp.results.joining import blank_of


def first_step(flag: xr.DataArray) -> xr.DataArray:
    """The first step at which `flag` holds; NaN if it never does."""
    return flag["step"].where(flag).min("step")


def lasting_from(flag: xr.DataArray, known: xr.DataArray) -> xr.DataArray:
    """The step from which `flag` holds at every `known` checkpoint; NaN if the last one fails."""
    last_failure = flag["step"].where(known & ~flag).max("step").fillna(-1)
    return first_step(flag & (flag["step"] > last_failure))


def ceased_at(flag: xr.DataArray, known: xr.DataArray) -> xr.DataArray:
    """The `known` checkpoint after the last at which `flag` holds; NaN if there is none."""
    return first_step(known & (flag["step"] > flag["step"].where(flag).max("step")))


def at_end(values: xr.DataArray, known: xr.DataArray) -> xr.DataArray:
    """Numbers at each run's own last `known` checkpoint."""
    return values.where(values["step"] == known["step"].where(known).max("step")).max("step")


def last_along(result: xr.Dataset, variable: str, dim: str) -> xr.Dataset:
    """Each run at its own last `dim` with a value. The coordinate stays only if all agree on it."""
    if dim not in result.dims:
        return result
    runs = result["run_status"].dims if "run_status" in result else ()
    known = (
        result[variable].notnull().any([d for d in result[variable].dims if d not in (*runs, dim)])
    )
    last = (known * xr.DataArray(np.arange(result.sizes[dim]), dims=dim)).max(dim)
    if ((last == last.max()) | ~known.any(dim)).all():
        return result.isel({dim: int(last.max())})
    return result.drop_vars(dim).isel({dim: last.variable})


def finished_only(result: xr.Dataset) -> xr.Dataset:
    """Blank the runs that failed or stopped short: their last checkpoint is no outcome."""
    if "run_status" not in result or (done := result["run_status"] == "finished").all():
        return result
    kept = {name: result[name] for name in ("run_status", "status") if name in result}
    return result.assign({k: v.where(done, blank_of(v)) for k, v in result.items()}).assign(kept)


def last_checkpoint(result: xr.Dataset, variable: str) -> xr.Dataset:
    """Of each run, the last step at which `variable` was measured."""
    return last_along(result, variable, "step")
