"""The edges of a phase in a phase diagram, as numbers."""

import warnings

import numpy as np
import xarray as xr

from mixlens.errors import MixlensError, require_choice
from mixlens.interp.analyses.mechanisms.decomposition import SingleSpace
from mixlens.interp.results.axes import diversity_names, in_space, require, seed_axes
from mixlens.interp.results.provenance import with_provenance
from mixlens.interp.results.timeline import ceased_at, finished_only, first_step
from mixlens.signatures import require_valid
from mixlens.tasks.markov.mechanisms import GENERALIST


def leads(result: xr.Dataset, *mechanisms: str) -> xr.DataArray:
    """Where one of `mechanisms` has the most weight, in a fit that explains the model."""
    return result["leader"].isin(mechanisms) & result["explained"]


def phase_boundaries(
    result: xr.Dataset,
    *,
    mechanism: str = GENERALIST,
    space: SingleSpace | None = None,
    axis: str | None = None,
) -> xr.Dataset:
    """When `mechanism` leads a fit that explains the model, to the resolution of the checkpoints.

    Args:
        result: a result of `phase_diagram`.
        mechanism: the name of the mechanism whose phase is measured.
        space: which fit to read, if the result has both; by default "probability".
        axis: the sweep's measure of diversity; by default the one that the task names.

    Returns:
        For each run: `start`, the first step at which it leads; `end`, the first after it last does,
        or NaN; `window`, the steps between, which `window_is_lower_bound` where it still leads.
        Along `axis`: `threshold`, the least value from which on it leads at the end of every run,
        and `first_appearance`, the least at which it ever does. With seeds, each has `…_mean`,
        `…_sd` and `…_count` over the seeds in which it is defined. Runs that didn't finish are NaN.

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
    require_choice("mechanism", mechanism, result["mechanism"].values.tolist())
    part = in_space(finished_only(result), space)
    known, leading = part["r2"].notnull(), leads(part, mechanism)
    start, end = first_step(leading), ceased_at(leading, known)
    last = part["step"].where(known).max("step")
    edges = {"start": start, "end": end, "window": end.fillna(last) - start}
    open_ended = start.notnull() & end.isnull()
    axis = axis or next((name for name in diversity_names(result) if name in leading.dims), None)
    if axis is not None:
        numeric = [str(dim) for dim in start.dims if start[dim].dtype.kind in "if"]
        require_choice("axis", axis, numeric)
        values = start[axis]
        highest_failure = values.where(last.notnull() & ~open_ended).max(axis).fillna(-np.inf)
        edges["threshold"] = values.where(open_ended & (values > highest_failure)).min(axis)
        edges["first_appearance"] = values.where(start.notnull()).min(axis)
    if seeds := seed_axes(start):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # one seed has no spread
            for name, array in list(edges.items()):
                edges[f"{name}_mean"] = array.mean(seeds)
                edges[f"{name}_sd"] = array.std(seeds, ddof=1)
                edges[f"{name}_count"] = array.count(seeds)
    edges["window_is_lower_bound"] = open_ended
    edges |= {name: result[name] for name in ["run_status"] if name in result}
    return with_provenance(xr.Dataset(edges, attrs=result.attrs), boundaries_of=mechanism)
