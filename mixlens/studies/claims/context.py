"""What the Markov paper says of longer contexts."""

from collections.abc import Iterator

import numpy as np
import xarray as xr

from mixlens.interp.results.axes import in_space
from mixlens.interp.results.timeline import last_checkpoint
from mixlens.interp.stats.verdicts import Rule
from mixlens.studies.claims.conditions import Runs, along_diversity, at, of_first_order
from mixlens.studies.claims.evidence import evidence, evidence_of
from mixlens.studies.claims.finding import (
    FINE_MARGIN,
    SHARE_MARGIN,
    UNTRAINED,
    Finding,
    Obstacle,
    any_poor,
    at_a_limit,
    claim,
    naming_the_space,
    untestable,
)
from mixlens.tasks.output import Categorical, Gaussian

EARLY_ASCENT = claim(
    "Early ascent: with few chains, OOD KL first grows with the context",
    Rule("the rise of OOD KL from contexts of 1-4 tokens to those of 5-16", above=FINE_MARGIN),
)
BOUNDED = claim(
    "Bounded efficacy: with few chains, late gains are under 0.25 of BICL's",
    Rule(
        "the fall of OOD KL from the context's second quarter to its last, as a share of BICL's,",
        below=0.25,
    ),
)
MORE_LEARNING = claim(
    "Retrieval against learning: a longer context moves weight to in-context learning",
    Rule(
        "the rise in the weight of UICL and BICL from contexts of 5-8 tokens to the longest",
        above=SHARE_MARGIN,
    ),
)


def context_findings(result: xr.Dataset, *, claims: bool = False) -> Iterator[Finding]:
    """Early ascent and bounded efficacy.

    Args:
        claims: in a study, judge early ascent and bounded efficacy, which need thousands of sequences.
    """
    if not claims:
        return
    for where, both in along_diversity(last_checkpoint(result, "kl")):
        untrained = _untrained(next(iter(both.values())).sel(data="id"))
        runs = {title: run.sel(data="ood") for title, run in both.items()}
        title, fewest = next(iter(runs.items()))
        rise = evidence_of(fewest, "early_rise")
        measured = f"from contexts 1-4 to 5-16: {rise:+.3f}{at(title)}{_by_n(runs, 'early_rise')}"
        yield EARLY_ASCENT.judge(rise, measured=measured, where=where, unless=untrained)
        if of_first_order(result, "BICL"):
            yield _bounded_efficacy(runs, where, untrained)


def _untrained(run: xr.Dataset) -> Obstacle | None:
    """A model with over half the KL of guessing gains little from any context."""
    null = run["mechanism"].isin([Categorical.null_name, Gaussian.null_name])
    guessing = run["mechanism_kl"].sel(mechanism=null)
    return untestable(UNTRAINED, when=run["kl"].mean() > guessing.mean() / 2)


def _bounded_efficacy(runs: Runs, where: str, untrained: Obstacle | None) -> Finding:
    title, fewest = next(iter(runs.items()))
    fall = evidence_of(fewest, "late_fall")
    possible = fewest["mechanism_late_fall"].sel(mechanism="BICL").mean().item()
    floor = untestable("BICL's own gain is at the floor", when=possible < FINE_MARGIN)
    measured = (
        f"from the second quarter to the last, OOD KL falls by {fall:.3f}{at(title)}, "
        f"and BICL's by {possible:.3f}{_by_n(runs, 'late_fall')}"
    )
    share = fall.mapped(lambda x: x / np.maximum(possible, FINE_MARGIN))
    return BOUNDED.judge(share, measured=measured, where=where, unless=untrained or floor)


def _by_n(runs: Runs, name: str) -> str:
    means = ", ".join(f"{run[name].mean():+.3f}" for run in runs.values())
    return f"; by n: {means}" * (len(runs) > 1)


def context_phase_findings(result: xr.Dataset) -> Iterator[Finding]:
    if of_first_order(result, "ULBA", "BLBA", "UICL", "BICL"):
        yield from naming_the_space(_more_learning(result), result)


def _more_learning(result: xr.Dataset) -> Iterator[Finding]:
    last = last_checkpoint(in_space(result, None), "r2")
    learning = last["weight"].sel(mechanism=["UICL", "BICL"]).sum("mechanism", skipna=False)
    fits = last[["r2", "explained"]].assign(learning=learning)
    longest = last_checkpoint(fits, "learning", "context").drop_vars("context", errors="ignore")
    short = fits.sel(context=8, method="nearest", drop=True)
    ends = xr.concat([short, longest], "end")
    shifts = last.drop_vars(["r2", "explained"]).assign(
        shift=longest["learning"] - short["learning"],
        longest=longest["learning"],
        short=short["learning"],
        r2=ends["r2"],
        explained=ends["explained"],
    )
    for where, runs in along_diversity(shifts):
        # Where both kinds are present, so that there is weight to move.
        uneven = {name: abs(run["longest"].mean().fillna(2) - 0.5) for name, run in runs.items()}
        title = min(runs, key=lambda name: uneven[name].item())
        shift = evidence(runs[title]["shift"]).within(-1)
        measured = (
            f"UICL + BICL from contexts 5-8 to the longest: {shift:+.2f}{at(title)}"
            f"{', the most even mix' * (len(runs) > 1)}{_by_n(runs, 'shift')}"
        )
        limit = at_a_limit(*(runs[title][name].mean().item() for name in ("short", "longest")))
        poor = any_poor(runs[title])
        yield MORE_LEARNING.judge(
            shift, measured=measured, where=where, unless=limit, poor_fit=poor
        )
