"""A comparison as one table, and in words."""

import textwrap
from typing import Any

import pandas as pd
import xarray as xr

from mixlens.errors import MixlensError, joined
from mixlens.interp.results.provenance import provenance
from mixlens.interp.stats.paired import seeds_needed

_COLUMNS = ["baseline", "difference", "low", "high", "p_value", "verdict", "pairs"]
# Entries along these are numbered in an order that differs from seed to seed.
_ARBITRARY_ORDER = ("head", "part", "edge", "reader", "writer", "atom")
_NO_TEST = {
    "untested": "with fewer than {needed} pairs",
    "tied": "where each seed's runs have the same value",
    "poor fit": "where the mechanisms fit a run poorly",
}


def comparison_table(comparison: xr.Dataset) -> pd.DataFrame:
    """A row for each entry that has a pair. Labels are empty where a variable lacks a dimension."""
    frames = []
    for taken in sorted({"variable", *_COLUMNS} & set(map(str, comparison.coords)))[:1]:
        raise MixlensError(f"a comparison has its own column {taken}: rename that coordinate")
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


def summary(comparison: xr.Dataset) -> str:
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
