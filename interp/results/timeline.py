"""When in training something begins and ends, read off a flag at each checkpoint."""

import xarray as xr

from mixlens.interp.results.axes import run_axes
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


def last_step(result: xr.Dataset, variable: str, dim: str = "step") -> xr.DataArray:
    """For each run, the last step at which `variable` has a value; NaN if there is none.

    A checkpoint that failed has no number, but it has a "status". So ask for that variable where
    an earlier checkpoint must not answer for the last.
    """
    values = result[variable]
    known = values != "missing" if variable == "status" else values.notnull()
    runs = result["run_status"].dims if "run_status" in result else run_axes(result, seeds=None)
    return result[dim].where(known.any([d for d in values.dims if d not in (*runs, dim)])).max(dim)


def last_checkpoint(result: xr.Dataset, variable: str, dim: str = "step") -> xr.Dataset:
    """Each run at its `last_step`. Another `dim`, such as depth, is treated alike."""
    if dim not in result.dims:
        return result
    last = last_step(result, variable, dim)
    latest = last.max().fillna(result[dim][-1]).item()
    last = last.fillna(latest).astype(result[dim].dtype)
    if (last == latest).all():
        return result.sel({dim: last.max().item()})
    return result.sel({dim: last.variable}).drop_vars(dim)


def finished_only(result: xr.Dataset) -> xr.Dataset:
    """Blank the runs that failed or stopped short: their last checkpoint is no outcome."""
    if "run_status" not in result or (done := result["run_status"] == "finished").all():
        return result
    kept = {name: result[name] for name in ("run_status", "status") if name in result}
    return result.assign({k: v.where(done, blank_of(v)) for k, v in result.items()}).assign(kept)
