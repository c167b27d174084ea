"""What the Markov paper says of longer contexts."""

from collections.abc import Iterator

import xarray as xr

from mixlens.interp.results.axes import along_diversity, in_space
from mixlens.interp.results.timeline import last_checkpoint
from mixlens.interp.stats.verdicts import above, below
from mixlens.studies.claims.finding import Finding, estimate_of, finding, seed_mean

STALLED = 0.25


def context_findings(result: xr.Dataset, *, claims: bool = False) -> Iterator[Finding]:
    """Early ascent and bounded efficacy.

    Args:
        claims: in a study, judge early ascent and bounded efficacy, which need thousands of sequences.
    """
    if not claims:
        return
    for where, runs in along_diversity(last_checkpoint(result, "kl").sel(data="ood")):
        title, fewest = next(iter(runs.items()))
        rise = estimate_of(fewest, "early_rise")
        others = ", ".join(f"{run['early_rise'].mean():+.3f}" for run in runs.values())
        measured = f"from contexts 1-4 to 5-16: {rise:+.3f} at {title}; by n: {others}"
        claim = "Early ascent: with few chains, OOD KL first grows with the context"
        yield finding(claim, measured, above(rise, 0), where)
        if "BICL" in fewest["mechanism"]:
            fall = estimate_of(fewest, "late_fall")
            possible = fewest["mechanism_late_fall"].sel(mechanism="BICL").mean().item()
            others = ", ".join(f"{run['late_fall'].mean():.3f}" for run in runs.values())
            yield finding(
                f"Bounded efficacy: with few chains, late gains are under {STALLED} of BICL's",
                f"from the second quarter to the last, OOD KL falls by {fall:.3f} at {title}, "
                f"and BICL's by {possible:.3f}; by n: {others}",
                below(fall, STALLED * possible),
                where,
            )


def context_phase_findings(result: xr.Dataset) -> Iterator[Finding]:
    if not {"ULBA", "BLBA", "UICL", "BICL"} <= set(result["mechanism"].values):
        return
    last = last_checkpoint(in_space(result, None), "r2")
    learning = last["weight"].sel(mechanism=["UICL", "BICL"]).sum("mechanism", skipna=False)
    longest = last_checkpoint(last.assign(learning=learning), "learning", "context")["learning"]
    short = learning.sel(context=8, method="nearest")
    shifts = last.assign(shift=longest - short, longest=longest)
    for where, runs in along_diversity(shifts):
        # Where both kinds are present, so that there is weight to move.
        title = min(runs, key=lambda name: abs(runs[name]["longest"].mean().item() - 0.5))
        shift = seed_mean(runs[title]["shift"])
        others = ", ".join(f"{run['shift'].mean():+.2f}" for run in runs.values())
        yield finding(
            "Retrieval against learning: a longer context moves weight to in-context learning",
            f"UICL + BICL from contexts 5-8 to the longest: {shift:+.2f} at {title}, the most "
            f"even mix; by n: {others}",
            above(shift, 0),
            where,
        )
