"""The phases that the Markov paper reports, read off a decomposition over training."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import xarray as xr

from mixlens.interp.analyses.mechanisms.boundaries import leads
from mixlens.interp.analyses.mechanisms.decomposition import MIN_R2
from mixlens.interp.results.axes import in_space, roles_in, run_axes
from mixlens.interp.stats.verdicts import Rule
from mixlens.studies.claims import diversity
from mixlens.studies.claims.conditions import (
    Runs,
    by_roles,
    conditions,
    diversity_of,
    of_first_order,
)
from mixlens.studies.claims.diversity import Outcome, Tests, at_end, finished_runs, steps_of
from mixlens.studies.claims.evidence import evidence
from mixlens.studies.claims.finding import Finding, claim, naming_the_space, untestable
from mixlens.studies.claims.orders import order_findings
from mixlens.studies.claims.variants import BICL_LEADS, BLBA_LEADS, variant_findings
from mixlens.tasks.output import Categorical, Gaussian

_FALLS = f"BICL leads, then falls by {diversity.FALL} or more while OOD KL rises"

UNIGRAM_FIRST = claim(
    "A unigram phase comes first",
    Rule(
        "the share of runs in which ULBA or UICL leads at two checkpoints before BLBA or BICL does",
        above=0.5,
        each_seed=True,
    ),
)
TRANSIENT = diversity.TRANSIENT.worded(paper="", generalist="BICL")
RETRIEVAL_WINS = claim("With few chains, BLBA leads at the end", BLBA_LEADS)
LEARNING_WINS = claim(
    "With many chains, BICL ends above 0.85",
    BICL_LEADS,
    Rule("its final weight", above=0.85, each_seed=True),
)
NEEDS_STEPS = claim(
    "In-context learning needs enough steps",
    # A tenth of the paper's 600, since smaller tasks are learnt sooner.
    Rule("the earliest step at which BICL leads in any run", above=60, each_seed=True),
)
NEEDS_CHAINS = claim(
    "In-context learning needs enough chains",
    Rule(
        "the number of runs with fewer chains than the smallest run that BICL leads at the end",
        above=0,
        each_seed=True,
    ),
    Rule("the number of larger runs that it doesn't lead at the end", below=1, each_seed=True),
)
PREDICTS = claim(
    "The weights predict OOD KL to within 0.05, on average",
    Rule(
        "the mean gap between predicted and measured OOD KL, over the good fits,",
        below=0.05,
        each_seed=True,
    ),
)
TRANSIENT_WITH_RIVAL = claim(f"With tempered retrieval as a rival, {_FALLS}", *TRANSIENT.rules)
LEARNING_WINS_WITH_RIVAL = claim(
    "With that rival and many chains, BICL ends above 0.85", *LEARNING_WINS.rules
)


_transience = partial(diversity.transience, generalist="BICL")
_enough_chains = partial(diversity.enough_components, generalist="BICL", components="chains")


def decomposition_findings(result: xr.Dataset) -> Iterator[Finding]:
    """The Markov paper's claims, or for a task that names its own retrieval, the general ones."""
    if "step" in result.dims:
        for part in by_roles(result):
            yield from naming_the_space(_of_one_task(part), part)


def _of_one_task(result: xr.Dataset) -> Iterator[Finding]:
    if roles_in(result).retrieval:
        yield from order_findings(result)
        yield from diversity.diversity_findings(result)
        return
    # The placebo tests for memorising, which a unigram phase doesn't claim.
    yield from _judged(result, {UNIGRAM_FIRST: _unigram_phase}, "sharpness")
    tests: Tests = {TRANSIENT: _transience}
    if diversity_of(result):
        tests |= {RETRIEVAL_WINS: _retrieval_wins, LEARNING_WINS: _learning_wins}
        tests |= {NEEDS_STEPS: _enough_steps, NEEDS_CHAINS: _enough_chains}
    yield from _judged(result, tests, "sharpness", "placebo")
    yield from variant_findings(result)
    yield from prediction_findings(result)


def control_findings(result: xr.Dataset) -> Iterator[Finding]:
    tests: Tests = {TRANSIENT_WITH_RIVAL: _transience}
    if diversity_of(result):
        tests[LEARNING_WINS_WITH_RIVAL] = _learning_wins
    return naming_the_space(_judged(result, tests, "sharpness", "placebo"), result)


def _judged(result: xr.Dataset, tests: Tests, *controls: str) -> Iterator[Finding]:
    if of_first_order(result, "ULBA", "BLBA", "UICL", "BICL"):
        yield from diversity.judged_with_controls(result, tests, *controls)


def _unigram_phase(runs: Runs) -> Outcome:
    finished, phases, poor = finished_runs(runs), [], 0
    if max(run.sizes["step"] for run in finished.values()) < 3:
        return Outcome("fewer than three checkpoints", why_not="too few checkpoints")
    for run in finished.values():
        leader = run["leader"].where(run["explained"] | (run["r2"] >= diversity.LABELLED_R2), "")
        later = leader.isin(["BLBA", "BICL"])
        early = leader.isin(["ULBA", "UICL"]) & (later.cumsum("step") == 0)
        if early.sum() >= 2 and later.any():
            phases.append(steps_of(early))
            poor += int((early & run["explained"]).sum() < 2)
    text = f"ULBA or UICL leads before a bigram phase in {len(phases)} of {len(finished)} runs"
    if phases:
        text += f", between steps {min(map(min, phases))} and {max(map(max, phases))}"
    if poor:
        text += f"; in {poor} of them this rests on poor fits, which the diagram hatches"
    most = len(phases) + len(runs) - len(finished)
    return Outcome(text, (len(phases) / len(runs),), (most / len(runs),))


def _retrieval_wins(runs: Runs) -> Outcome:
    outcome = at_end(runs, 0, "BLBA")
    return Outcome(outcome.text, outcome.values[:1])


def _learning_wins(runs: Runs) -> Outcome:
    return at_end(runs, -1, "BICL")


def _enough_steps(runs: Runs) -> Outcome:
    """BICL began to lead at some step between two checkpoints."""
    starts = []
    for run in finished_runs(runs).values():
        if steps := steps_of(leads(run, "BICL")):
            starts.append((steps[0], max(steps_of(run["step"] < steps[0]), default=0)))
    if not starts:
        return Outcome("BICL never leads", why_not="BICL is at the floor")
    first, before = min(step for step, _ in starts), min(step for _, step in starts)
    text = f"BICL first leads at step {first}" + f", and not yet at {before}" * bool(before)
    return Outcome(text, (before,), (first,))


def prediction_findings(result: xr.Dataset) -> Iterator[Finding]:
    """Only good fits count. A model that guesses has the OOD KL of guessing, whatever its weights."""
    for where, part in conditions(in_space(result, None), diversity_of(result)):
        guesses = part["leader"].isin([Categorical.null_name, Gaussian.null_name])
        good = (part["r2"] >= MIN_R2) & ~guesses
        errors = abs(part["predicted_ood_kl"] - part["ood_kl"]).where(good)
        error = evidence(errors.mean(set(errors.dims) - set(run_axes(part, seeds=True))))
        measured = (
            f"the mechanisms fit {good.sum().item()} of {part['r2'].count().item()} checkpoints"
        )
        if error.seeds:
            measured += f", with a mean error of {error.within(0, np.inf):.3f} there"
        why = "no OOD KL is predicted" if good.any() else "the mechanisms fit no checkpoint"
        floor = untestable(why, when=part["r2"].count() and not error.seeds)
        yield PREDICTS.judge(error, measured=measured, where=where, unless=floor)
