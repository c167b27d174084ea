"""What the Markov paper says of attention patterns, and of the two signs that need no fit."""

from collections.abc import Iterator

import numpy as np
import xarray as xr

from mixlens.interp.results.timeline import last_checkpoint
from mixlens.interp.stats.verdicts import Rule
from mixlens.studies.claims.conditions import (
    Runs,
    along_diversity,
    at,
    diversity_of,
    each_seed,
    of_first_order,
)
from mixlens.studies.claims.evidence import evidence, evidence_of
from mixlens.studies.claims.finding import FINE_MARGIN, SHARE_MARGIN, Finding, claim, untestable

INDUCTION = 0.3
_FEWEST_CHECKPOINTS = 4  # with fewer, any two changes are next to each other

EMERGENCE = claim(
    "OOD KL falls as an induction head forms, with many chains",
    Rule("the highest induction score", above=INDUCTION, each_seed=True),
    Rule("the largest fall of OOD KL between two checkpoints", above=FINE_MARGIN, each_seed=True),
    Rule(
        "the number of checkpoints from that fall to the score's largest rise",
        below=2,
        each_seed=True,
    ),
)
DIAGONAL = claim(
    "BLBA adds diagonal attention to the induction head",
    Rule(
        "the rise of that head's score on its own position, from the BICL phase to the BLBA phase,",
        above=SHARE_MARGIN,
    ),
    Rule("its induction score in the BLBA phase", above=INDUCTION),
)
RETRIEVES = claim(
    "Without a fit: with few chains the model retrieves a training matrix",
    Rule("retrieval proximity, where chance is 0.5,", above=0.5 + SHARE_MARGIN),
)


def pattern_findings(result: xr.Dataset) -> Iterator[Finding]:
    if "weight" not in result or not of_first_order(result, "BLBA", "BICL"):
        return
    # A poor fit is no phase of any mechanism.
    result = result.assign(weight=result["weight"] * (result.get("explained", 1) == 1))
    for where, runs in along_diversity(result):
        yield _emergence(*list(runs.items())[-1], where)
        yield _diagonal(runs, where)


def _emergence(title: str, seeds: xr.Dataset, where: str) -> Finding:
    values, lines, most = [], [], 0
    for prefix, run in each_seed(seeds):
        run = run.dropna("step", subset=["ood_kl"])
        most = max(most, run.sizes["step"])
        if run.sizes["step"] < _FEWEST_CHECKPOINTS:
            continue
        score = run["score"].sel(pattern="induction").max(["layer", "head"]).values
        falls, steps = -np.diff(run["ood_kl"].values), run["step"].values[1:]
        rise, fall = np.diff(score).argmax(), falls.argmax()
        values.append([score.max(), falls[fall], abs(rise - fall)])
        lines.append(
            f"{prefix}the induction score rises most by step {steps[rise]} and peaks at "
            f"{score.max():.2f}; OOD KL falls most, by {falls[fall]:.3f}, by step {steps[fall]}"
            f"{at(title)}"
        )
    return EMERGENCE.judge(
        *map(evidence, np.reshape(values, (-1, 3)).T),
        measured="\n".join(lines) or f"{most} checkpoints{at(title)}",
        where=where,
        unless=untestable("too few checkpoints", when=0 < most < _FEWEST_CHECKPOINTS),
    )


def _diagonal(runs: Runs, where: str) -> Finding:
    """Compare the end of a run in BLBA with BICL's peak: in that run, or else in another."""

    def share(weights: xr.DataArray, mechanism: str) -> float:
        return float(weights.sel(mechanism=mechanism).mean().fillna(0))

    ends = {name: last_checkpoint(run, "weight")["weight"] for name, run in runs.items()}
    peaks = {name: share(run["weight"].max("step"), "BICL") for name, run in runs.items()}
    retrieving = [name for name in runs if share(ends[name], "BLBA") > 0.5]
    after = max(retrieving or runs, key=lambda name: peaks[name] - share(ends[name], "BICL"))
    before = after if peaks[after] > 0.5 else max(runs, key=lambda name: peaks[name])
    values = []
    for (_, early), (_, late) in zip(each_seed(runs[before]), each_seed(runs[after]), strict=True):
        early, late = (run.dropna("step", subset=["ood_kl"]) for run in (early, late))
        if early.sizes["step"] and late.sizes["step"]:
            peak = early["score"].isel(step=early["weight"].sel(mechanism="BICL").values.argmax())
            end = late["score"].isel(step=-1)
            # Head numbers mean nothing across runs.
            chosen_at = peak if before == after else end
            old, new = _of_induction_head(peak, peak), _of_induction_head(end, chosen_at)
            values.append([new["current_token"] - old["current_token"], new["induction"]])
    diagonal, induction = map(evidence, np.reshape(values, (-1, 2)).T)
    measured = (
        f"from BICL's peak of {peaks[before]:.2f}{at(before)} to BLBA's "
        f"{share(ends[after], 'BLBA'):.2f} at the end{at(after)}, the strongest induction head's "
        f"score on its own position changes by {diagonal:+.3f}, and its induction score ends at "
        f"{induction.within(-1):.2f}"
    )
    lacking = "BICL" if retrieving else "BLBA"
    absent = values and not (retrieving and peaks[before] > 0.5)
    floor = untestable(f"no run has a {lacking} phase to compare", when=absent)
    return DIAGONAL.judge(diagonal, induction, measured=measured, where=where, unless=floor)


def _of_induction_head(scores: xr.DataArray, chosen_at: xr.DataArray) -> dict[str, float]:
    head = chosen_at.sel(pattern="induction", drop=True).argmax(["layer", "head"])
    return dict(zip(scores["pattern"].values, scores.isel(head).values, strict=True))


def markov_probe_findings(result: xr.Dataset) -> Iterator[Finding]:
    if diversity_of(result) is None:
        return
    for where, runs in along_diversity(last_checkpoint(result, "bigram_utilisation")):
        (few, first), *_, (many, last) = runs.items()
        near, far = (evidence_of(run, "retrieval_proximity").within() for run in (first, last))
        uses = (evidence_of(run, "bigram_utilisation") for run in (first, last))
        measured = (
            f"retrieval proximity {near:.2f} at {few} and {far:.2f} at {many}; "
            "bigram utilisation {:.2f} and {:.2f}".format(*uses)
        )
        # A model that ignores its context reads as one matrix, which is near the pool or not by luck.
        blind = first["bigram_utilisation"].mean() < SHARE_MARGIN
        unless = untestable("the model hardly uses the order of its context", when=blind)
        yield RETRIEVES.judge(near, measured=measured, where=where, unless=unless)
