"""Which mechanism leads a decomposition, in words: the main finding of most studies."""

import itertools
from collections import Counter

import xarray as xr

from mixlens.interp.axes import (
    diversity_axis,
    finished_only,
    in_space,
    last_checkpoint,
    last_step,
    mechanism_in,
    run_axes,
    slices,
)
from mixlens.interp.results import provenance
from mixlens.report.wording import listed, spelled_out

_MOST_CONDITIONS = 6
_NO_LEADER = "no mechanism fits well"
_NOT_MEASURED = "there is no result"
_POSITIONS = {"None": "", "50%:": " in the second half of each prompt"}
_BLENDED = {"probability": "probabilities", "logit": "logits", "prediction": "predictions"}


def leaders_in_words(decomposition: xr.Dataset) -> str:
    """For each condition of a sweep, which mechanism leads at the end, and which gave way to it."""
    fit, caveat = _outcomes(in_space(decomposition, None))
    axis = diversity_axis(fit)
    conditions = slices(fit, [other for other in run_axes(fit) if other != axis])
    generalist = mechanism_in(fit, "generalist") if "step" in fit.dims else None
    lines, named = [], set[str]()
    for title, runs in conditions[:_MOST_CONDITIONS]:
        values = runs[axis].values.tolist() if axis else [None]
        rows = [(value, runs.sel({axis: value}) if axis else runs) for value in values]
        clauses, ends = [], [(value, _final_leaders(row)) for value, row in rows]
        for leaders, same in itertools.groupby(ends, key=lambda end: end[1]):
            where = f" with {axis} = {listed(value for value, _ in same)}" if axis else ""
            clauses.append(_who_leads(leaders, named) + where)
        start = f"With {title}, {_when(runs)}" if title else _when(runs).capitalize()
        sentence = f"{start}, {'; '.join(clauses)}."
        if generalist and (lost := [value for value, row in rows if _gives_way(row, generalist)]):
            where = f"With {axis} = {listed(lost)}, " if axis else "Earlier, "
            sentence += f" {where}{_named(generalist, named)} leads for a while and then gives way."
        lines.append(sentence)
    if len(conditions) > _MOST_CONDITIONS:
        lines.append(f"The results have {len(conditions) - _MOST_CONDITIONS} more conditions.")
    if named:
        positions = provenance(fit).get("settings", {}).get("positions")
        scope = _POSITIONS.get(str(positions), " at the chosen positions")
        caveat += (
            " To lead is to have the most weight in the blend of mechanisms that best matches the "
            f"model's {_BLENDED[fit['space'].item()]}{scope}."
        )
    return "\n".join(lines) + caveat


def _outcomes(fit: xr.Dataset) -> tuple[xr.Dataset, str]:
    """The finished runs, or else the unfinished ones, and a sentence if that needs saying."""
    if "run_status" not in fit:
        return fit, ""
    total = int((fit["run_status"] != "missing").sum())
    finished = int((fit["run_status"] == "finished").sum())
    if not finished:
        return fit, " Training didn't finish, so this may not be where it ends."
    left_out = f" That leaves out {total - finished} of {total} runs, which didn't finish."
    return finished_only(fit), left_out if finished < total else ""


def _when(runs: xr.Dataset) -> str:
    """A result can't tell whether its last checkpoint is the last of training."""
    if "step" not in runs.dims:
        return f"at step {runs['step'].item():,}" if "step" in runs.coords else "in this model"
    if (last := last_step(runs, "r2")).isnull().all():
        return "at the last analysed step"
    steps = dict.fromkeys(f"{step.item():,.0f}" for step in (last.min(), last.max()))
    return f"at the last analysed step ({' to '.join(steps)})"


def _named(mechanism: str, already: set[str]) -> str:
    """Spelled out the first time. A tie is named "A or B"."""
    names = mechanism.split(" or ")
    words = " or ".join(name if name in already else spelled_out(name) for name in names)
    already.update(names)
    return words


def _leaders(seeds: xr.Dataset) -> xr.Dataset:
    """Each checkpoint's leader and fit, and whether the leader's weight `fails` a control."""
    fails = xr.zeros_like(seeds["explained"], dtype=bool)
    if "failed_control" in seeds:
        failed = (seeds["failed_control"] != "") & (seeds["leader"] == seeds["mechanism"])
        fails = failed.any("mechanism")
    return seeds[["leader", "explained", "r2"]].assign(fails=fails)


def _final_leaders(seeds: xr.Dataset) -> Counter[tuple[str, bool]]:
    """How many seeds end with each leader, apart from those in which it fails a control.

    Where all agree, their number is left out.
    """
    last = last_checkpoint(_leaders(seeds), "r2")
    ends = last["leader"].where(last["explained"], _NO_LEADER), last["fails"] & last["explained"]
    measured = last["r2"].notnull()
    columns = (end.transpose(*measured.dims).values[measured.values].tolist() for end in ends)
    counts = Counter(zip(*columns, strict=True))
    return counts if len(counts) > 1 else Counter([next(iter(counts), (_NOT_MEASURED, False))])


def _who_leads(leaders: Counter[tuple[str, bool]], named: set[str]) -> str:
    clauses = []
    for (name, fails), count in leaders.most_common():
        clause = name if name in (_NO_LEADER, _NOT_MEASURED) else f"{_named(name, named)} leads"
        if fails:
            clause += " but fails a control"
        if len(leaders) > 1:
            clause += f" in {count} of {leaders.total()} seeds"
        clauses.append(clause)
    return listed(clauses)


def _gives_way(seeds: xr.Dataset, mechanism: str) -> bool:
    """Whether in every seed `mechanism` leads at some step, and another at the last.

    Poor fits and weights that fail a control don't count.
    """
    steps = _leaders(seeds)
    steps["sound"] = steps["explained"] & ~steps["fails"]
    last = last_checkpoint(steps, "r2")
    once = ((steps["leader"] == mechanism) & steps["sound"]).any("step")
    # A tie is named "A or B".
    replaced = last["sound"] & ~last["leader"].astype(str).str.contains(mechanism, regex=False)
    measured = last["r2"].notnull()
    return bool(measured.any() and ((once & replaced) | ~measured).all())
