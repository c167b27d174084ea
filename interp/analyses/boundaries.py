"""The edges of a phase in a phase diagram, as numbers."""

import warnings
from typing import NamedTuple

import numpy as np
import scipy
import xarray as xr
from numpy.typing import NDArray

from mixlens.errors import MixlensError, require_choice
from mixlens.interp.analyses.decomposition import SingleSpace
from mixlens.interp.axes import (
    ceased_at,
    diversity_names,
    finished_only,
    first_step,
    in_space,
    mechanism_in,
    require,
    seed_axes,
)
from mixlens.interp.bootstrap import Array
from mixlens.interp.results import with_provenance
from mixlens.signatures import require_valid
from mixlens.tasks.markov_mechanisms import GENERALIST


def leads(result: xr.Dataset, *mechanisms: str) -> xr.DataArray:
    """Where one of `mechanisms` has the most weight, in a fit that explains the model."""
    return result["leader"].isin(mechanisms) & result["explained"]


def log_steps(steps: NDArray[np.int64]) -> NDArray[np.float64]:
    """Where a phase diagram puts each step. Step 0 counts as half of the first step after it."""
    logs: NDArray[np.float64] = np.log10(steps.clip(min=steps[steps > 0].min() / 2))
    return logs


class _Boundary(NamedTuple):
    """For each run or seed, a value and the bracket (after, by] that the boundary is known to be in."""

    value: xr.DataArray
    after: xr.DataArray
    by: xr.DataArray


def _between_checkpoints(by: xr.DataArray, known: xr.DataArray) -> _Boundary:
    """The boundary that is first seen at the step `by`, halfway from the checkpoint before it."""
    steps = known["step"]
    after = _last_before(by, steps.where(known), "step")
    if not (steps > 0).any():
        return _Boundary(by, after, by)
    zero = 10 ** log_steps(np.append(0, steps.values))[0]
    return _Boundary(((after.clip(min=zero) * by) ** 0.5).fillna(by), after, by)


def _last_before(limit: xr.DataArray, values: xr.DataArray, dim: str) -> xr.DataArray:
    return values.where(values < limit).max(dim).transpose(*limit.dims)


def phase_boundaries(
    result: xr.Dataset,
    *,
    mechanism: str | None = None,
    space: SingleSpace | None = None,
    axis: str | None = None,
) -> xr.Dataset:
    """When `mechanism` leads a fit that explains the model.

    A phase starts or ends between two checkpoints. Its boundary is put at their geometric mean, which
    is where `plots.phase_diagram` draws it, and the two checkpoints are its bracket.

    Args:
        result: a result of `phase_diagram`.
        mechanism: the name of the mechanism whose phase is measured. By default it is the
            generalist that the task names: "BICL" at order 1, "TICL" at order 2, or "ridge".
        space: which fit to read, if the result has both; by default "probability".
        axis: the sweep's measure of diversity; by default the one that the task names.

    Returns:
        For each run: `start`, in the bracket (`start_after`, `start_by`], where `start_by` is the first
        checkpoint at which it leads; `end`, in (`end_after`, `end_by`], where `end_after` is the last;
        and `window`, the steps between. A boundary that a run never crosses is NaN. If it leads from
        the first checkpoint on, `start` is that step and `start_after` is NaN. `window_is_lower_bound`
        where the phase reaches beyond the checkpoints. Runs that didn't finish are NaN.

        Along `axis`: `threshold`, the least value from which on it leads at the end of every run,
        and `first_appearance`, the least at which it ever does. `…_after` is the value before each.

        With seeds, each has `…_mean`, `…_sd` and `…_count` over the seeds in which it is defined. All
        but `window` also have a band that counts the seeds that never cross the boundary, as infinite:
        `…_median`, by which half of the `…_seeds` have crossed, and an interval for that median,
        `…_low` to `…_high`. Its ends are those of two seeds' brackets, chosen so that `…_confidence`
        is at least 0.95. With up to 8 seeds they are the first and the last, and with fewer than 6
        the confidence is lower. `…_low` is NaN where the boundary may lie before all that was
        measured. The band of `end` is over the seeds in which the phase starts, and those along
        `axis` are over the seeds whose runs all finished.

    Example:
        >>> task = ml.MarkovMixture(4, 3, length=16)
        >>> run = ml.train(task, "run", steps=1, model={"n_layers": 1, "d_model": 8, "n_heads": 1})
        >>> diagram = ml.phase_diagram(run, n_sequences=10)
        >>> ml.phase_boundaries(diagram, mechanism="BLBA")["start"].item()  # it never leads
        nan
    """
    require(result, "leader", "phase_diagram")
    require_valid("space", space, SingleSpace | None)
    if "step" not in result.dims:
        raise MixlensError("phase boundaries need the result of a series or a sweep")
    mechanism = mechanism or mechanism_in(result, "generalist") or GENERALIST
    require_choice("mechanism", mechanism, result["mechanism"].values.tolist())
    part = in_space(finished_only(result), space)
    known, leading = part["r2"].notnull(), leads(part, mechanism)
    start = _between_checkpoints(first_step(leading), known)
    end = _between_checkpoints(ceased_at(leading, known), known)
    last = part["step"].where(known).max("step")
    starts = start.value.notnull()
    open_ended = starts & end.value.isnull()
    boundaries = {"start": start, "end": end}
    could_cross = {"start": last.notnull(), "end": starts}
    numeric = [str(dim) for dim in starts.dims if starts[dim].dtype.kind in "if"]
    axis = axis or next((name for name in diversity_names(result) if name in numeric), None)
    if axis is not None:
        require_choice("axis", axis, numeric)
        values = starts[axis].where(last.notnull())
        highest_failure = values.where(~open_ended).max(axis).fillna(-np.inf)
        lasts = open_ended & (values > highest_failure)
        for name, holds in {"threshold": lasts, "first_appearance": starts}.items():
            least = values.where(holds).min(axis)
            boundaries[name] = _Boundary(least, _last_before(least, values, axis), least)
            could_cross[name] = last.notnull().all(axis)
    edges = {name: boundary.value for name, boundary in boundaries.items()}
    edges["window"] = end.value.fillna(last) - start.value
    if seeds := seed_axes(starts):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # one seed has no spread
            for name, array in list(edges.items()):
                edges[f"{name}_mean"] = array.mean(seeds)
                edges[f"{name}_sd"] = array.std(seeds, ddof=1)
                edges[f"{name}_count"] = array.count(seeds)
        for name, observed in could_cross.items():
            band = _band(boundaries[name], observed, seeds)
            edges |= {f"{name}_{part}": array for part, array in band.items()}
    edges |= {f"{name}_after": boundary.after for name, boundary in boundaries.items()}
    edges |= {"start_by": start.by, "end_by": end.by}
    edges["window_is_lower_bound"] = open_ended | (start.after.isnull() & (start.by > 0))
    edges |= {name: result[name] for name in ["run_status"] if name in result}
    return with_provenance(xr.Dataset(edges, attrs=result.attrs), boundaries_of=mechanism)


def _band(boundary: _Boundary, observed: xr.DataArray, seeds: list[str]) -> dict[str, xr.DataArray]:
    """The median over the `observed` seeds, and the sign test's interval for it.

    Both need only the order of the values, so "never" can be infinite.
    """

    def of_one(value: Array, after: Array, by: Array) -> tuple[float, float, float, float]:
        value, after, by = (np.sort(each[~np.isnan(each)]) for each in (value, after, by))
        if not (n := len(value)):
            return np.nan, np.nan, np.nan, np.nan
        # The chance that the median is outside the seeds that remain if i are dropped at each end.
        missed = 2 * scipy.stats.binom.cdf(np.arange(n), n, 0.5)
        i = max(0, int((missed <= 0.05).sum()) - 1)
        low = np.nan if after[i] == -np.inf else after[i]
        return value[(n - 1) // 2], low, by[n - 1 - i], 1 - missed[i]

    crossed = boundary.value.notnull()
    ends = [each.fillna(-np.inf).where(crossed, np.inf).where(observed) for each in boundary]
    parts = xr.apply_ufunc(
        of_one, *ends, input_core_dims=[seeds] * 3, output_core_dims=[[]] * 4, vectorize=True
    )
    names = "median", "low", "high", "confidence"
    return dict(zip(names, parts, strict=True)) | {"seeds": ends[0].count(seeds)}
