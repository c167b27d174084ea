"""The difference that a condition makes to any result, paired by seed.

A difference must pass two tests. One is Student's, at Bonferroni's share of the error rate, which
gives the interval its width but assumes normal differences. The other assumes nothing about their
shape: the difference must stand out among those that swapping the two conditions within seeds gives
(Westfall and Young's least p-value). n seeds have 2ⁿ⁻¹ such swaps, so a level of 5% takes six.
"""

import contextlib
import itertools
import math
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np
import pandas as pd
import scipy
import xarray as xr
from annotated_types import Ge, Lt
from numpy.typing import NDArray

from mixlens.errors import MixlensError, brief, joined, require_choice
from mixlens.interp.axes import finished_only, last_checkpoint, run_axes, seed_axes
from mixlens.interp.bootstrap import Array, Estimate, critical_t
from mixlens.interp.declaring import analysis
from mixlens.interp.results import make_result, provenance, with_provenance, with_source
from mixlens.seeds import stream

_SWAPS = 1024
_ROUNDING = 1e-6


_COLUMNS = ["baseline", "difference", "low", "high", "p_value", "verdict", "pairs"]
# Entries along these are numbered in an order that differs from seed to seed.
_ARBITRARY_ORDER = ("head", "part", "edge", "reader", "writer", "atom")
_NO_TEST = {
    "untested": "with fewer than {needed} pairs",
    "tied": "where each seed's runs have the same value",
    "poor fit": "where the mechanisms fit a run poorly",
}
# Numbers that aren't compared unless they are asked for.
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
    conditions = xr.concat(list(each), axis, data_vars="all", coords="minimal", compat="override")
    tests = {str(name): array for name, array in conditions.items()}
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
    return comparison.assign(summary=_in_words(comparison))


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


class PairedTests(NamedTuple):
    """For each cell: its mean, its corrected p-value, and how many seeds have a difference.

    A cell with fewer than `seeds_needed`, or with nothing but zeros, has no interval and no p-value.
    """

    mean: Estimate
    p_value: Array
    pairs: NDArray[np.int64]


def seeds_needed(alpha: float) -> int:
    """The fewest seeds that all differ in one direction by chance with a probability of `alpha`."""
    return math.ceil(1 - math.log2(alpha))


def paired_tests(differences: Array, alpha: float) -> PairedTests:
    """Test whether each cell of `differences[seed, cell]` has mean 0. NaN is a missing pair.

    Args:
        differences: between two conditions, the same two in every cell.
        alpha: the chance that any interval misses.
    """
    known = ~np.isnan(differences)
    filled, pairs = np.where(known, differences, 0.0), known.sum(axis=0)
    mean = np.where(pairs > 0, filled.sum(axis=0) / pairs.clip(min=1), np.nan)
    reach, p_value = np.full((2, len(mean)), np.nan)
    tested = (pairs >= seeds_needed(alpha)) & filled.any(axis=0)
    if count := int(tested.sum()):
        seeds = known[:, tested].any(axis=1)
        values, n = filled[seeds][:, tested], pairs[tested]
        error = _standard_error(mean[tested], (values**2).sum(axis=0), n)
        raw = 2 * scipy.special.stdtr(n - 1, -abs(mean[tested]) / error)
        swapped = _least_p_values(values, n, _swaps(len(values), alpha))
        orders = len(swapped) + 1
        beaten = np.searchsorted(swapped, raw, side="right")
        p_value[tested] = np.maximum(count * raw, (beaten + 1) / orders).clip(max=1)
        # Where the swaps deny a difference that Student's test finds, the interval widens to hold 0.
        levels = np.array([[alpha / count], [min(alpha / count, swapped[int(alpha * orders) - 1])]])
        narrow, wide = critical_t(levels, np.arange(1, n.max()))[:, n - 2]
        reach[tested] = error * np.where(p_value[tested] <= alpha, narrow, wide)
    return PairedTests(Estimate.around(mean, reach), p_value, pairs)


def _standard_error(mean: Array, squares: Array, n: NDArray[np.int64]) -> Array:
    """Of the mean of `n` values. If all are equal, the error that gives the sign test's p-value."""
    spread = np.sqrt((squares - n * mean**2).clip(min=0) / (n - 1))
    counts = np.arange(2, n.max() + 1)
    t_of_signs = critical_t(2 * 0.5 ** counts.clip(max=200), counts - 1)[n - 2]
    equal = spread <= _ROUNDING * abs(mean)
    error: Array = np.where(equal, abs(mean) / t_of_signs, spread / np.sqrt(n))
    return error


def _swaps(seeds: int, alpha: float) -> Array:
    """The signs `[swap, seed]` of the other ways to swap the conditions, or of a sample of them."""
    most = max(_SWAPS, math.ceil(10 / alpha))
    if 2 ** (seeds - 1) <= most:
        return np.array([*itertools.product([1.0], *[[1.0, -1.0]] * (seeds - 1))])[1:]
    return stream(0, "swaps").choice([1.0, -1.0], (most - 1, seeds))


def _least_p_values(values: Array, pairs: NDArray[np.int64], signs: Array) -> Array:
    """For each swap, the least p-value of any cell of `values[seed, cell]`, sorted."""
    least = np.ones(len(signs))
    # At a root mean square of 1, t grows with the mean, so only each swap's largest mean is needed.
    scaled = values / np.sqrt(pairs * (values**2).sum(axis=0))
    for n in np.unique(pairs):
        cells = np.flatnonzero(pairs == n)
        for chunk in np.array_split(cells, -(-len(cells) * len(signs) // 2**20)):
            means = signs @ scaled[:, chunk]
            np.abs(means, out=means)
            # A mean of 1 is of equal values. They get the sign test, so another cell may beat them.
            unequal = means.max(axis=1, where=means < 1 - _ROUNDING**2, initial=0)
            largest = np.stack([means.max(axis=1), unequal])
            t = (largest / _standard_error(largest, n, n)).max(axis=0)
            least = np.minimum(least, 2 * scipy.special.stdtr(n - 1, -t))
    # A swap that ties with the data counts against them, whatever the rounding.
    return np.sort(least) * (1 - _ROUNDING)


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


def comparison_table(comparison: xr.Dataset) -> pd.DataFrame:
    """A row for each entry that has a pair. Labels are empty where a variable lacks a dimension."""
    frames = []
    if taken := {"variable", *_COLUMNS} & set(map(str, comparison.coords)):
        raise MixlensError(f"a comparison has its own column {min(taken)}: rename that coordinate")
    for name in provenance(comparison)["settings"]["variables"]:
        columns = {
            key: comparison[f"{name}_{key}" if key != "difference" else name] for key in _COLUMNS
        }
        frame = xr.Dataset(columns).to_dataframe(dim_order=comparison[name].dims)
        labels = frame.drop(columns=_COLUMNS).reset_index().astype(object)
        frames.append(labels.assign(variable=name, **{key: frame[key].values for key in _COLUMNS}))
    rows = pd.concat(frames, ignore_index=True)
    places = [key for key in rows if key not in ("variable", *_COLUMNS)]
    rows[places] = rows[places].where(rows[places].notna(), "")
    return rows.loc[rows["pairs"] > 0, ["variable", *places, *_COLUMNS]]


def clearest_first(rows: pd.DataFrame) -> pd.DataFrame:
    """By the difference as a multiple of its interval's width, and then by its size."""
    size = rows["difference"].abs()
    keys = pd.DataFrame({"clarity": size / (rows["high"] - rows["low"]), "size": size})
    return rows.loc[keys.sort_values(["clarity", "size"], ascending=False).index]


def _in_words(comparison: xr.Dataset) -> str:
    """The answer in a sentence, then the clearest difference, then how it was tested."""
    settings, rows = provenance(comparison)["settings"], comparison_table(comparison)
    needed = seeds_needed(settings["alpha"] / comparison.sizes[settings["axis"]])
    rows = clearest_first(rows)
    tested = rows.dropna(subset="p_value")
    if tested.empty:
        lines = _without_a_test(rows, settings, needed)
    else:
        lines = [*_with_tests(tested, settings), _method(tested, settings)]
        if len(tested) < len(rows):
            lines.append(f"Not tested: {_not_tested(rows, needed)}.")
    return "\n".join(textwrap.fill(line, 100, break_on_hyphens=False) for line in lines)


def _subject(rows: pd.DataFrame, settings: dict[str, Any]) -> str:
    if len(rows) == 1:
        return " of ".join(filter(None, rows.iloc[0].reindex(["variable", "mechanism"]).dropna()))
    return str(settings["variables"][0]) if len(settings["variables"]) == 1 else "the result"


def _without_a_test(rows: pd.DataFrame, settings: dict[str, Any], needed: int) -> list[str]:
    question = f"whether {settings['axis']} changes {_subject(rows, settings)}"
    if (rows["verdict"] == "tied").all():
        return [f"Can't tell {question}: each seed's runs have the same values, as at a floor."]
    if (most := rows["pairs"].max()) < needed:
        answer = f"Can't tell {question}: that takes {needed} seeds, and there are {most}."
    else:
        answer = f"Can't tell {question}. Not tested: {_not_tested(rows, needed)}."
    lead_in = "The largest, which may be chance" if len(rows) > 1 else "This may be chance"
    return [answer, f"{lead_in}: {_difference(rows.iloc[0], settings)}"]


def _with_tests(tested: pd.DataFrame, settings: dict[str, Any]) -> list[str]:
    axis, best, subject = settings["axis"], tested.iloc[0], _subject(tested, settings)
    differing, difference = tested["verdict"].isin(["higher", "lower"]), _difference(best, settings)
    if len(tested) > 1:
        difference = f"The clearest: {difference}"
        if differing.any():
            count = f"{differing.sum():,} of {len(tested):,} tests"
            return [f"{axis} changes {subject} in {count}.", difference]
        subject += f", in any of {len(tested):,} tests"
    elif differing.any():
        verb, size = "raises" if best["verdict"] == "higher" else "lowers", abs(best["difference"])
        return [f"{axis} = {best[axis]} {verb} {subject} by {_number(size)}.", difference]
    advice = "train more seeds" + (", or ask for fewer tests" if len(tested) > 1 else "")
    lines = [
        f"These seeds can't tell whether {axis} changes {subject}.",
        difference,
        f"That is no evidence of equality. For a narrower interval, {advice}.",
    ]
    if dims := [dim for dim in _ARBITRARY_ORDER if dim in tested and dim != axis]:
        lines.append(
            f"If another {dims[0]} changes in each seed, compare a summary instead, such as "
            f'result.max("{dims[0]}").'
        )
    return lines


def _not_tested(rows: pd.DataFrame, needed: int) -> str:
    counts = rows["verdict"].value_counts()
    reasons = (f"{counts[key]:,} {why}" for key, why in _NO_TEST.items() if key in counts)
    return joined(reasons).format(needed=needed)


def _difference(row: pd.Series, settings: dict[str, Any]) -> str:
    axis, labels = settings["axis"], row.drop(["variable", *_COLUMNS])
    if settings["only"].get("step") == ["last"] and "step" not in labels:
        labels["step"] = "last"
    place = ", ".join(f"{dim} = {at}" for dim, at in labels.items() if dim != axis and at != "")
    name = f"{row['variable']} ({place})" if place else row["variable"]
    before, after = _number(row["baseline"]), _number(row["baseline"] + row["difference"])
    change, low, high = (_number(row[key], "+") for key in ("difference", "low", "high"))
    interval = "" if pd.isna(row["low"]) else f" [{low}, {high}]"
    return (
        f"{name} goes from {before} at {axis} = {settings['baseline']} to {after} at {row[axis]}, "
        f"a difference of {change}{interval}."
    )


def _number(value: float, sign: str = "") -> str:
    return format(value, sign + (",.0f" if 100 <= abs(value) < 1e9 else ".3g"))


def _method(tested: pd.DataFrame, settings: dict[str, Any]) -> str:
    fewest, most = tested["pairs"].min(), tested["pairs"].max()
    seeds = f"{fewest} to {most}" if fewest < most else most
    level = f"{100 * (1 - settings['alpha']):g}%"
    intervals = (
        f"{level} intervals that hold together" if len(tested) > 1 else f"a {level} interval"
    )
    return f"Paired over {seeds} seeds, with {intervals}."
