"""The main finding, which begins a report and a study's output."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence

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
_ONE_SEED = "in the one seed"
_NO_LEADER = "no mechanism fits well"
_NOT_MEASURED = "there is no result"
_FIRST_SECTIONS = (
    *("comparison", "decomposition", "identify", "statistics", "prior", "attribution"),
    *("response", "span", "grammar", "specialization", "probe"),
)
_POSITIONS = {"None": "", "50%:": " in the second half of each prompt"}
_BLENDED = {"probability": "probabilities", "logit": "logits", "prediction": "predictions"}


def section_rank(name: str) -> tuple[int, str]:
    """The order in which analyses are shown."""
    return _FIRST_SECTIONS.index(name) if name in _FIRST_SECTIONS else len(_FIRST_SECTIONS), name


def main_finding(
    results: Mapping[str, xr.Dataset],
    words: Mapping[str, list[str]],
    verdicts: Sequence[tuple[str, str]],
) -> list[str]:
    """The first paragraphs of a report and of a study's output. `words` are in the order shown."""
    if "leader" in results.get("decomposition", ()):
        paragraphs = leaders_in_words(results["decomposition"])
    else:
        paragraphs = next((each[:1] for each in words.values() if each), [])
    paragraphs = list(dict.fromkeys([*words.get("comparison", [])[:1], *paragraphs]))
    return [*paragraphs, verdicts_in_words(verdicts)] if verdicts else paragraphs


def leaders_in_words(decomposition: xr.Dataset) -> list[str]:
    """For each condition of a sweep, which mechanism leads at the end, and which gave way to it."""
    fit, caveat = _outcomes(in_space(decomposition, None))
    axis = diversity_axis(fit)
    conditions = slices(fit, [other for other in run_axes(fit) if other != axis])
    generalist = mechanism_in(fit, "generalist") if "step" in fit.dims else None
    paragraphs, named = [], set[str]()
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
        paragraphs.append(sentence)
    if len(conditions) > _MOST_CONDITIONS:
        paragraphs.append(f"The results have {len(conditions) - _MOST_CONDITIONS} more conditions.")
    if named:
        positions = provenance(fit).get("settings", {}).get("positions")
        scope = _POSITIONS.get(str(positions), " at the chosen positions")
        caveat += (
            " To lead is to have the most weight in the blend of mechanisms that best matches the "
            f"model's {_BLENDED[fit['space'].item()]}{scope}."
        )
    return [*paragraphs[:-1], paragraphs[-1] + caveat]


def _outcomes(fit: xr.Dataset) -> tuple[xr.Dataset, str]:
    """The finished runs, or else the unfinished ones, and a sentence if that needs saying."""
    if "run_status" not in fit:
        return fit, ""
    total = int((fit["run_status"] != "missing").sum())
    finished = int((fit["run_status"] == "finished").sum())
    if not finished:
        return fit, " Training didn't finish, so this may not be where it ends."
    left_out = f" That leaves out {total - finished} of {total} runs, which didn't finish."
    return finished_only(fit), left_out * (finished < total)


def _when(runs: xr.Dataset) -> str:
    """A result can't tell whether its last checkpoint is the last of training."""
    if "step" not in runs.dims:
        return "in this model"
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
    clauses = [
        (name if name in (_NO_LEADER, _NOT_MEASURED) else f"{_named(name, named)} leads")
        + " but fails a control" * fails
        + f" in {count} of {leaders.total()} seeds" * (len(leaders) > 1)
        for (name, fails), count in leaders.most_common()
    ]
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


def verdicts_in_words(verdicts: Sequence[tuple[str, str]]) -> str:
    """How many of the papers' claims got each verdict. Each comes with its note."""
    one_seed = [note.endswith(_ONE_SEED) for _, note in verdicts]
    counts = Counter(pair[alone] for pair, alone in zip(verdicts, one_seed, strict=True))
    tally = []
    for verdict, count in counts.most_common():
        verb, _, rest = verdict.partition(" ")
        if verb in ("holds", "fails"):
            tally.append(f"{count} {verb if count == 1 else verb[:-1]} {rest}")
        else:
            tally.append(f"{count} {'is' if count == 1 else 'are'} {verdict}")
    checks = f"{len(verdicts)} check{'s' * (len(verdicts) > 1)}"
    advice = " One seed can't show how runs vary, so a verdict needs two or more." * any(one_seed)
    return f"Of {checks} of the papers' claims, {listed(tally)}.{advice}"
