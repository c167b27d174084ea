"""The difference that a condition makes to any result, paired by seed."""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any

import numpy as np
import xarray as xr
from annotated_types import Ge, Lt

from mixlens.errors import MixlensError, brief, require_choice
from mixlens.interp.analyses.conditions.words import summary
from mixlens.interp.lifting.declaring import analysis
from mixlens.interp.results.axes import run_axes, seed_axes
from mixlens.interp.results.provenance import make_result, provenance, with_provenance, with_source
from mixlens.interp.results.timeline import finished_only, last_checkpoint
from mixlens.interp.stats.paired import paired_tests

_NO_ESTIMATE = re.compile(r".*_(low|high)|(.*_)?(p_value|tokens?)|nearest_atom")
# These describe a model only where its fit is `explained`.
_OF_A_FIT = ("weight", "weight_free", "weight_placebo", "predicted_ood_kl")
_FLOAT32 = 2 * float(np.finfo(np.float32).eps)


@analysis()
def compare(
    result: xr.Dataset | xr.DataArray,
    axis: str,
    *,
    variables: str | Sequence[str] | None = None,
    baseline: str | int | float | None = None,
    only: Mapping[str, object] | None = None,
    paired_by: str | None = None,
    alpha: Annotated[float, Ge(1e-4), Lt(1)] = 0.05,
) -> xr.Dataset:
    """How a result differs between the values of an axis, paired by seed and corrected for all tests.

    Each entry of each variable, at each value less at the baseline, gets a paired test. If the
    conditions don't differ, the chance of any finding in the call is at most `alpha`, however the
    runs' values are distributed. So the fewer tests you ask for, with `variables` and `only`, the
    narrower the intervals. They cover what varies with the seed, and hold fixed the sequences on
    which the runs were scored.

    A verdict takes 6 seeds for two conditions, 7 for three or four, and 8 for up to seven. With
    fewer you get the differences alone. A pair in which a run has no finite value is left out.

    Args:
        result: of any analysis of a sweep with two or more seeds, or an array computed from one.
        axis: the dimension whose values are compared.
        variables: the names of those to compare. By default all numbers but the ends of intervals,
            p-values, flags and labels.
        baseline: the value of `axis` that the others are compared with; by default its first.
        only: for any dimension, the value or values to keep, as `{"mechanism": "BICL"}`. The step
            "last" is each finished run's own last checkpoint.
        paired_by: the dimension of the seeds. By default `seed`, or else the one whose name ends so.
            Any other, such as `task.seed`, is compared at each of its values.
        alpha: the chance of any false finding.

    Returns:
        For each variable, say `weight`: the mean difference `weight`, between `weight_low` and
        `weight_high`; the corrected `weight_p_value`; `weight_baseline`, the mean at the baseline;
        `weight_by_seed`, each difference; `weight_pairs`, their number; and `weight_verdict`. That
        is "higher" or "lower" if the interval excludes 0, and "inconclusive" if it doesn't, which is
        no evidence of equality. There is no interval for "untested", with too few pairs; for "tied",
        where each seed's two runs agree, as at a floor; or for "poor fit", where a run's weights
        come from a fit that doesn't explain it. `summary` is the answer in words.

    Example:
        >>> import xarray as xr
        >>> losses = [[1.0, 1.3, 0.8, 1.1, 0.9, 1.2], [0.79, 1.1, 0.61, 0.9, 0.72, 0.98]]
        >>> runs = xr.DataArray(losses, {"weight_decay": [0, 0.1], "seed": range(6)}, name="loss")
        >>> change = ml.compare(runs, "weight_decay")
        >>> change["loss"].round(2).item(), change["loss_verdict"].item()
        (-0.2, 'lower')
    """
    if isinstance(result, xr.DataArray):
        result = result.to_dataset(name=result.name or "value").assign_attrs(result.attrs)
    if not isinstance(result, xr.Dataset):
        kind = type(result).__name__
        raise MixlensError(
            f"compare takes a result, not a {kind}: run an analysis on the sweep first"
        )
    result = result.assign_coords({dim: result[dim].values for dim in result.dims})
    only = _as_lists({} if only is None else only)
    source, result = provenance(result), _selected(result, only)
    baseline, seed = pairing(result, axis, baseline, paired_by)
    names = _estimates(result, {axis, seed}, variables)

    values = result[names].astype(float).transpose(seed, axis, ...)
    values = values.where(np.isfinite(values))
    place = _place(result, axis, baseline)
    others = np.delete(np.arange(values.sizes[axis]), place)
    before, after = values.isel({axis: place}, drop=True), values.isel({axis: others})
    changes = after - before
    # What differs only by rounding, as runs do at step 0, must not pass for a small, steady effect.
    changes = changes.where(~(abs(changes) <= _FLOAT32 * abs(before) + 1e-12), 0.0)
    if changes.count().to_dataarray().sum() == 0:
        raise MixlensError(
            f"no seed has values both at {axis} = {baseline} and at another value: train the "
            "same seeds in each condition, or if they save different steps, compare only step last"
        )
    poor = _poor_fits(result, values)
    poor = poor.isel({axis: place}, drop=True) | poor.isel({axis: others})
    poor = (poor & changes.notnull()).any(seed)
    # Swapping runs is a fair test of two conditions only, so each gets its share of the error rate.
    each = (
        _tests(changes.isel({axis: [i]}), before, poor.isel({axis: [i]}), seed, alpha, len(others))
        for i in range(len(others))
    )
    joined = xr.concat(list(each), axis, data_vars="all", coords="minimal", compat="override")
    tests = {str(name): array for name, array in joined.items()}
    warnings = _missing_pairs(after, before, seed)
    settings = {
        "axis": axis,
        "alpha": alpha,
        "only": only,
        "variables": names,
        "baseline": baseline,
        "paired_by": seed,
    }
    comparison = make_result("compare", tests, settings=settings, warnings=warnings)
    comparison = with_provenance(comparison, axes=run_axes(result))
    comparison = with_source(comparison, {"result": source})
    return comparison.assign(summary=summary(comparison))


def pairing(result: xr.Dataset, axis: str, baseline: Any, paired_by: str | None) -> tuple[Any, str]:
    """The baseline's label and the dimension of the seeds, which the coordinates alone decide."""
    if not result.dims:
        raise MixlensError(f"there is one run, and no axis {axis}: compare the runs of a sweep")
    if axis in result.coords and result[axis].size < 2:
        raise MixlensError(f"{axis} has one value, so there is nothing to compare: give it several")
    require_choice("axis", axis, map(str, result.dims))
    place = 0 if baseline is None else _place(result, axis, baseline)
    seed = _seed_axis(result, axis, paired_by)
    for dim in (axis, seed):
        if not result.get_index(dim).is_unique:
            raise MixlensError(f"{dim} has a value twice: give each of its runs a label of its own")
    return result[axis].values.tolist()[place], seed


def _place(result: xr.Dataset, dim: str, value: Any) -> int:
    """The entry of a coordinate that a user means: 0 for 0.0, "0.1" for 0.1, or "true" for True.

    It is a position, since xarray takes a list of the labels True and False for a mask.
    """
    labels = result[dim].values
    for place, label in enumerate(labels):
        spellings = {str(label), str(label).lower()} if labels.dtype == bool else {str(label)}
        with contextlib.suppress(TypeError, ValueError):
            if str(value) in spellings or (not isinstance(label, str) and label == float(value)):
                return place
    raise MixlensError(f"{dim} has no value {value!r}: choose from {brief(labels, 30)}")


def _as_lists(only: Mapping[str, object]) -> dict[str, Any]:
    if not isinstance(only, Mapping):
        raise MixlensError(
            f'only must map dimensions to values, as {{"step": "last"}}, not {only!r}'
        )
    return {dim: np.ravel(np.array(values, dtype=object)).tolist() for dim, values in only.items()}


def _selected(result: xr.Dataset, only: Mapping[str, Any]) -> xr.Dataset:
    for dim, wanted in only.items():
        require_choice("a key of only", dim, map(str, result.dims))
        if dim == "step" and wanted == ["last"]:
            result = finished_only(result)
            result = last_checkpoint(result, _marker(result))
            continue
        if not (places := list(dict.fromkeys(_place(result, dim, value) for value in wanted))):
            raise MixlensError(f"only has no value for {dim}: give at least one")
        result = result.isel({dim: places if len(places) > 1 else places[0]})
    return result


def _marker(result: xr.Dataset) -> str:
    """The variable that tells which checkpoints a run has."""
    over_steps = [str(name) for name, array in result.items() if "step" in array.dims]
    return "status" if "status" in over_steps else over_steps[0]


def _seed_axis(result: xr.Dataset, axis: str, paired_by: str | None) -> str:
    if paired_by is not None:
        require_choice("paired_by", paired_by, (str(dim) for dim in result.dims if dim != axis))
    named = [paired_by] if paired_by else seed_axes(result)
    seeds = [dim for dim in named if dim != axis and result.sizes[dim] > 1]
    if not seeds:
        raise MixlensError(
            f"one seed can't tell an effect of {axis} from chance: train several, as with "
            "--set sweep.seed=0,1,2,3,4,5, or name their dimension with paired_by"
        )
    if len(seeds) > 1 and "seed" not in seeds:
        raise MixlensError(f"the result has the seeds {brief(seeds)}: choose one with paired_by")
    return "seed" if "seed" in seeds else seeds[0]


def _estimates(result: xr.Dataset, dims: set[str], wanted: str | Sequence[str] | None) -> list[str]:
    numbers = [str(k) for k, v in result.items() if v.dtype.kind in "fiu" and dims <= set(v.dims)]
    if wanted is None:
        wanted = [name for name in numbers if not _NO_ESTIMATE.fullmatch(name)]
    names = list(dict.fromkeys(np.ravel(wanted).tolist()))
    along = " and ".join(sorted(dims))
    for name in names:
        if name in result and name not in numbers:
            raise MixlensError(f"{name} is no number along {along}: choose from {brief(numbers)}")
        require_choice("a variable", name, numbers)
    if not names:
        raise MixlensError(f"there is no number along {along} to compare: name one in variables")
    return names


def _poor_fits(result: xr.Dataset, values: xr.Dataset) -> xr.Dataset:
    """Where each of `values` comes from a fit that doesn't explain its model."""
    poor = xr.zeros_like(values, dtype=bool)
    if "explained" not in result:
        return poor
    fitted = (name for name in _OF_A_FIT if name in values)
    return poor.assign({name: poor[name] | (result["explained"] == 0) for name in fitted})


def _tests(
    changes: xr.Dataset,
    before: xr.Dataset,
    poor: xr.Dataset,
    seed: str,
    alpha: float,
    conditions: int,
) -> xr.Dataset:
    """One condition against the baseline. All variables share its part of the error rate."""
    flat = np.hstack(
        [change.values.reshape(changes.sizes[seed], -1) for change in changes.values()]
    )
    unfit = np.concatenate([poor[name].values.ravel() for name in changes])
    mean, p_value, _ = paired_tests(np.where(unfit, np.nan, flat), alpha / conditions)
    pairs = np.isfinite(flat).sum(axis=0)
    tied = (pairs > 0) & ~np.nan_to_num(flat).any(axis=0)
    verdict = np.select(
        [tied, unfit, np.isnan(p_value), mean.low > 0, mean.high < 0],
        ["tied", "poor fit", "untested", "higher", "lower"],
        "inconclusive",
    )
    columns = {"_low": mean.low, "_high": mean.high, "_verdict": verdict, "_pairs": pairs}
    columns["_p_value"] = (conditions * p_value).clip(max=1)
    tests, start = {}, 0
    for name, change in changes.items():
        cells = tests[str(name)] = change.mean(seed)
        for suffix, column in columns.items():
            part = column[start : start + cells.size].reshape(cells.shape)
            tests[f"{name}{suffix}"] = cells.copy(data=part)
        paired = before[name].broadcast_like(change).where(change.notnull())
        tests[f"{name}_baseline"], tests[f"{name}_by_seed"] = paired.mean(seed), change
        start += cells.size
    if len(tests) < len(changes) * (len(columns) + 3):
        raise MixlensError("one variable's name is another's with a suffix: compare them apart")
    return xr.Dataset(tests)


def _missing_pairs(after: xr.Dataset, before: xr.Dataset, seed: str) -> Iterator[str]:
    """Entries that no run has, such as a control that doesn't apply, aren't missing."""
    exists = (after.notnull() | before.notnull()).any(seed)
    lacking = exists & (after.isnull() | before.isnull())
    if count := sum(int(array.sum()) for array in lacking.values()):
        total = sum(int(array.sum()) for array in exists.values()) * after.sizes[seed]
        seeds = [
            s for s in lacking[seed].values if any(a.sel({seed: s}).any() for a in lacking.values())
        ]
        names = brief(name for name, array in lacking.items() if array.any())
        yield (
            f"{count:,} of {total:,} pairs are left out, of {seed} {brief(seeds)}, because a run "
            f"failed, lacks that checkpoint or has no finite value of {names}. If the condition "
            "caused that, the pairs that remain are a biased sample: train those runs again, or for "
            "runs of different lengths compare only step last"
        )
