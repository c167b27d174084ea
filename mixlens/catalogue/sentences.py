"""What summaries are written with: a clause for each run, and numbers and parts in words."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import xarray as xr

from mixlens.errors import brief
from mixlens.interp.axes import finished_only, last_checkpoint, run_axes, slices
from mixlens.interp.results import provenance
from mixlens.report.wording import listed, spelled_out

MOST_RUNS, MOST_PARTS = 8, 3
NO_RESULT = "no result"
_IN_CLAUSES = ("step", "space", "length")


def of_each_run(
    result: xr.Dataset,
    variable: str,
    heading: str,
    clause: Callable[[xr.Dataset], str],
    *,
    pool_seeds: bool = False,
) -> str:
    """One paragraph: the heading, and a clause for each run at its last checkpoint.

    Args:
        result: of one model, a series or a sweep.
        variable: a checkpoint counts if this has a value there.
        heading: the words before the colon.
        clause: says what one checkpoint shows.
        pool_seeds: give `clause` all finished seeds of a condition. It must then not name heads,
            since their numbers mean nothing across seeds.
    """
    seeds = [axis for axis in run_axes(result, seeds=True) if result.sizes[axis] > 1]
    pooled = seeds if pool_seeds else []
    runs = [
        (title, run)
        for title, run in runs_of(result, pooled)
        if "run_status" not in run or (run["run_status"] != "missing").any()
    ]
    shown = runs
    if len(runs) > MOST_RUNS and not pooled and any(result.sizes[a] > 1 for a in run_axes(result)):
        # Show each condition once before any is shown with a second seed.
        shown = [(t, run) for t, run in runs if all(run[s] == result[s][0] for s in seeds)] or runs
    lines = []
    for title, run in shown[:MOST_RUNS]:
        last, when = _finished_seeds(run, variable) if pooled else _last(run, variable)
        answer = clause(last) if _known(last[variable]).any() else NO_RESULT
        lines.append((", ".join(filter(None, [title, when])), answer))
    if selection := _selection(result):
        heading += f", with {selection}"
    if len(runs) == 1:
        [(where, answer)] = lines
        text = f"{heading} ({where}): {answer}." if where else f"{heading}: {answer}."
    else:
        text = "\n".join([f"{heading}:", *(f"  {where}: {answer}" for where, answer in lines)])
        if rest := len(runs) - len(lines):
            text += f"\n  and {rest} more {plural('condition' if pooled else 'run', rest)}"
    return _with_mechanisms_spelled_out(text, result)


def runs_of(result: xr.Dataset, pooled: list[str]) -> Iterator[tuple[str, xr.Dataset]]:
    """Each run with a title, which leaves out the axes that have one value. `pooled` axes stay."""
    axes = run_axes(result, seeds=None)
    result = result.squeeze([axis for axis in axes if result.sizes[axis] == 1])
    yield from slices(result, [a for a in axes if a in result.dims and a not in pooled])


def _selection(result: xr.Dataset) -> str:
    """The single values that `sel` has left, such as "part = 0.1", without which a clause misleads."""
    single = [name for name, values in result.coords.items() if not values.dims]
    return ", ".join(
        f"{name} = {result[name].item()}" for name in single if name not in _IN_CLAUSES
    )


def _known(values: xr.DataArray) -> xr.DataArray:
    return values != "" if values.dtype.kind in "UO" else values.notnull()


def _last(run: xr.Dataset, variable: str) -> tuple[xr.Dataset, str]:
    """A run's last checkpoint that has a value, and which that is."""
    last = last_checkpoint(run, variable)
    if "step" not in last.coords or not _known(last[variable]).any():
        return last, ""
    when = f"step {last['step'].item():.0f}"
    if "run_status" in run and (run["run_status"] != "finished").any():
        when += " of an unfinished run"
    elif "step" in run.dims and "status" in run:
        later = run["status"].where(run["step"] > last["step"].item(), "missing")
        if (later != "missing").any():
            when += ", the last with a result"
    return last, when


def _finished_seeds(runs: xr.Dataset, variable: str) -> tuple[xr.Dataset, str]:
    last = last_checkpoint(finished_only(runs), variable)
    known = _known(last[variable])
    n = int(known.any(set(known.dims) - set(run_axes(runs, seeds=True))).sum())
    return last, f"{n} finished {plural('seed', n)}"


def _with_mechanisms_spelled_out(text: str, result: xr.Dataset) -> str:
    """Each at its first mention."""
    for name in map(str, result["mechanism"].values) if "mechanism" in result.dims else ():
        words = spelled_out(name).replace("\\", r"\\")
        text = re.sub(rf"(?<!= )(?<![\w-]){re.escape(name)}(?!\w)", words, text, count=1)
    return text


def range_in_words(result: xr.Dataset, variable: str) -> str:
    """What can be said of any variable: its value, or the range of its values."""
    within = [
        str(d) for d in result[variable].dims if d not in ("step", *run_axes(result, seeds=None))
    ]

    def clause(run: xr.Dataset) -> str:
        values = run[variable]
        if values.dtype.kind not in "fiu":
            return brief(dict.fromkeys(str(value) for value in values.values.flat if value != ""))
        if not within:
            return estimate(run, variable)
        return f"from {number(values.min())} to {number(values.max())}"

    over = f", over {listed(within)}" if within else ""
    return of_each_run(
        result, variable, f"The {'values' if within else 'value'} of {variable}{over}", clause
    )


def setting(result: xr.Dataset, name: str, default: Any = None) -> Any:
    """An option with which the result was computed, or `default` if it records none."""
    value = provenance(result).get("settings", {}).get(name)
    return default if value is None else value


def plural(noun: str, count: int) -> str:
    return noun if count == 1 else f"{noun}s"


def number(value: Any, sign: str = "") -> str:
    return format(float(value), sign + (",.0f" if 1000 <= abs(value) < 1e9 else ".3g"))


def estimate(run: xr.Dataset, name: str, sign: str = "") -> str:
    """A value, with its interval where it has one."""
    value = number(run[name].item(), sign)
    low, high = (float(run.get(f"{name}_{end}", np.nan)) for end in ("low", "high"))
    if not np.isfinite([low, high]).all():
        return value
    return f"{value} [{number(low, sign)}, {number(high, sign)}]"


def part_in_words(name: str) -> str:
    """A head's name alone looks like a number."""
    return f"head {name}" if re.fullmatch(r"[\d*]+\.[\d*]+", name) else name


def largest(run: xr.Dataset, name: str) -> str:
    """The entries that are furthest from 0, each with its head or part."""
    sizes, dims = abs(run[name]).fillna(0).values, run[name].dims
    order = np.argsort(-sizes.ravel(), kind="stable")
    entries = []
    for index in order[: min(MOST_PARTS, np.count_nonzero(sizes))]:
        one = run.isel(dict(zip(dims, np.unravel_index(index, sizes.shape), strict=True)))
        if "head" in one.coords:
            part = f"head {one['layer'].item()}.{one['head'].item()}"
        else:
            part = part_in_words(one["part"].item())
        at = [f"{dim} = {one[dim].item()}" for dim in dims if dim not in ("layer", "head", "part")]
        place = f" ({', '.join(at)})" if at else ""
        entries.append(f"{estimate(one, name, '+')} for {part}{place}")
    return listed(entries or ["0 for every part"])
