"""Whether tokens that never occur, or the shared embedding that they cause, bring induction about."""

from collections.abc import Iterator

import numpy as np
import xarray as xr

from mixlens.claims.judging import (
    Finding,
    claim,
    conditions,
    evidence_of,
    of_all_seeds,
    untestable,
)
from mixlens.claims.markov import INDUCTION
from mixlens.interp.analyses.emergence import published_curve
from mixlens.interp.axes import seed_axes
from mixlens.interp.verdicts import Criterion

# For ten states, half way from guessing (2.30) to counting bigrams (2.10).
_HALF_WAY = 2.2
# Ten independent initial embeddings of the paper's size have a mean of norm 0.05.
_SHARED = 0.25
# The published run has its induction head by then.
_STEPS = 1000

_FORMS = (
    Criterion("the induction score near step 1,000", above=INDUCTION),
    Criterion("the OOD loss there", below=_HALF_WAY),
)
UNUSED_TOKENS = claim("With unused tokens, an induction head forms", *_FORMS, each_seed=True)
SHARED_VECTOR = claim(
    "Without them, a shared initial embedding is enough for one", *_FORMS, each_seed=True
)
NEITHER = claim(
    "With neither, none forms",
    Criterion("the induction score near step 1,000", below=INDUCTION),
    Criterion("the OOD loss there", above=_HALF_WAY),
    each_seed=True,
)
FOLLOWS = claim(
    "With unused tokens, the OOD loss follows the published curve",
    Criterion("the largest gap between the seeds' mean and a published point", below=0.05),
)


def vocabulary_findings(result: xr.Dataset) -> Iterator[Finding]:
    """The margins suit the task of the published curve, so only runs on that task are judged."""
    if "step" not in result.dims or "published_loss" not in result:
        return
    for where, runs in conditions(result):
        if runs["published_loss"].isnull().all():
            continue
        first, last = runs.isel(step=0), runs.sel(step=_STEPS, method="nearest")
        unused = bool(first["unused_tokens"].max() > 0)
        shared = bool(first["shared_norm"].max() > _SHARED)
        score, loss = evidence_of(last, "induction"), evidence_of(last, "ood_loss")
        measured = f"induction score {score.range:.2f}, OOD loss {loss.range:.2f}, over the seeds"
        early = untestable(f"the runs end before step {_STEPS}", when=runs["step"][-1] < _STEPS)
        tested = UNUSED_TOKENS if unused else SHARED_VECTOR if shared else NEITHER
        yield tested.judge(score, loss, measured=measured, where=where, unless=early)
        if unused:
            yield _follows(runs, loss.seeds, where)


def _follows(runs: xr.Dataset, seeds: int, where: str) -> Finding:
    """Between checkpoints the loss is interpolated, on a logarithmic axis of steps."""
    mean = runs["ood_loss"].mean(seed_axes(runs)).dropna("step")
    published = published_curve(runs).sel(published_step=slice(mean["step"].max().item()))
    steps = published["published_step"].values
    ours = np.interp(np.log1p(steps), np.log1p(mean["step"]), mean)
    points = zip(steps, ours, published.values, strict=True)
    measured = ", ".join(f"{own:.2f} for {theirs:.2f} at step {at}" for at, own, theirs in points)
    gap = of_all_seeds(abs(ours - published.values).max(initial=0), seeds)
    early = untestable("the runs end before its first point", when=not len(steps))
    return FOLLOWS.judge(gap, measured=measured, where=where, unless=early)
