"""When in training something begins and ends, read off a flag at each checkpoint."""

import xarray as xr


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
