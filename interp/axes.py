"""Reading a sweep's result along the axes of its runs, and along training."""

import itertools
from collections.abc import Sequence
from typing import Literal

import xarray as xr

from mixlens.errors import MixlensError
from mixlens.interp.results import blank_of, provenance
from mixlens.tasks.capabilities import Roles


def run_axes(result: xr.Dataset, *, seeds: bool | None = False) -> list[str]:
    """The axes of the sweep behind a result: those that aren't seeds, those that are, or all."""
    axes = provenance(result).get("axes", [])
    return [axis for axis in axes if axis in result.dims and seeds in (None, is_seed(axis))]


def roles_in(result: xr.Dataset) -> Roles:
    """The roles of the result's task."""
    return Roles(**provenance(result).get("roles", {}))


def mechanism_in(result: xr.Dataset, role: Literal["generalist", "retrieval"]) -> str | None:
    """The mechanism that has this role, if the result has one."""
    names = result["mechanism"].values.tolist()
    return next((name for name in getattr(roles_in(result), role) if name in names), None)


def diversity_names(result: xr.Dataset) -> Sequence[str]:
    """What the result's task calls an axis that counts its training components."""
    return roles_in(result).diversity


def diversity_axis(result: xr.Dataset) -> str | None:
    """The vertical axis of the phase diagram."""
    axes = run_axes(result)
    several = [axis for axis in axes if result.sizes[axis] > 1]
    named = [axis for axis in several if axis in diversity_names(result)]
    return next(iter(named or several or axes), None)


def first_seed(result: xr.Dataset) -> tuple[xr.Dataset, list[str]]:
    """One seed and all axes, for a figure of heads: their numbers mean nothing across seeds."""
    seeds = run_axes(result, seeds=True)
    return result.isel({seed: [0] for seed in seeds}), run_axes(result) + seeds


def slices(result: xr.Dataset, dims: Sequence[str]) -> list[tuple[str, xr.Dataset]]:
    """The result at each combination of `dims`, with a title."""
    points = itertools.product(*(result[dim].values.tolist() for dim in dims))
    places = [dict(zip(dims, point, strict=True)) for point in points]
    return [(", ".join(f"{k} = {v}" for k, v in at.items()), result.sel(at)) for at in places]


def require(result: xr.Dataset, variable: str, analysis: str) -> None:
    if not isinstance(result, xr.Dataset) or variable not in result:
        raise MixlensError(f"this needs the result of {analysis}, which has {variable}")


def is_seed(dim: object) -> bool:
    return str(dim).endswith("seed")


def seed_axes(values: xr.Dataset | xr.DataArray) -> list[str]:
    return [str(dim) for dim in values.dims if is_seed(dim)]


def in_space(result: xr.Dataset, space: str | None) -> xr.Dataset:
    """One space of a decomposition; where it has both, by default probabilities, the closer fit."""
    if "space" in result.dims:
        return result.sel(space=space or "probability")
    # A real-valued task has one space, whichever is asked for.
    if space is not None and result["space"].item() not in (space, "prediction"):
        raise MixlensError(f"this result is in {result['space'].item()} space, not {space}")
    return result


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
