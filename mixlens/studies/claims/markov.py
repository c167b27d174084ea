"""The phases that the Markov paper reports, read off a decomposition over training."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import xarray as xr

from mixlens.interp.analyses.mechanisms.boundaries import leads
from mixlens.interp.results.axes import in_space, run_axes
from mixlens.interp.stats.verdicts import Rule
from mixlens.studies.claims.conditions import (
    Runs,
    along_diversity,
    at,
    conditions,
    diversity_of,
    each_seed,
)
from mixlens.studies.claims.evidence import evidence
from mixlens.studies.claims.finding import FINE_MARGIN, Claim, Finding, claim, untestable
from mixlens.studies.claims.variants import BICL_LEADS, BLBA_LEADS, lead, variant_findings

_LABELLED_R2 = 0.5  # from here on the phase diagram names a cell's leader
_FALL = 0.25
_FALLS = f"BICL leads, then falls by {_FALL} or more while OOD KL rises"

UNIGRAM_FIRST = claim(
    "A unigram phase comes first",
    Rule(
        "the share of runs in which ULBA or UICL leads at two checkpoints, and BLBA or BICL later,",
        above=0.5,
        each_seed=True,
    ),
)
TRANSIENT = claim(
    f"In-context learning is transient: {_FALLS}",
    Rule("BICL's fall from its peak in some run", above=_FALL, each_seed=True),
    Rule("the rise of OOD KL there", above=FINE_MARGIN, each_seed=True),
)
RETRIEVAL_WINS = claim("With few chains, BLBA leads at the end", BLBA_LEADS)
LEARNING_WINS = claim(
    "With many chains, BICL ends above 0.85",
    BICL_LEADS,
    Rule("its weight", above=0.85, each_seed=True),
)
NEEDS_STEPS = claim(
    "In-context learning needs enough steps",
    # A tenth of the paper's 600, since smaller tasks are learnt sooner.
    Rule("the steps before BICL leads in any run", above=60, each_seed=True),
)
NEEDS_CHAINS = claim(
    "In-context learning needs enough chains",
    Rule("the runs with fewer chains than any that ends in BICL", above=0, each_seed=True),
    Rule("those with more that end otherwise", below=1, each_seed=True),
)
PREDICTS = claim(
    "The weights predict OOD KL to within 0.05, on average",
    Rule("the mean error over all checkpoints", below=0.05, each_seed=True),
)
TRANSIENT_WITH_RIVAL = claim(f"With tempered retrieval as a rival, {_FALLS}", *TRANSIENT.rules)
LEARNING_WINS_WITH_RIVAL = claim(
    "With that rival and many chains, BICL ends above 0.85", *LEARNING_WINS.rules
)


class _Outcome(NamedTuple):
    """One seed's value for each rule.

    `most` and `least` bound the values where they are uncertain: a run is missing, a step lies
    between two checkpoints, or a weight has an interval. A seed that can't test the claim has no
    values, and says `why_not`.
    """

    text: str
    values: tuple[float, ...] = ()
    most: tuple[float, ...] = ()
    least: tuple[float, ...] = ()
    why_not: str = ""


_Tests = dict[Claim, Callable[[Runs], _Outcome]]


def decomposition_findings(result: xr.Dataset) -> Iterator[Finding]:
    if "step" in result.dims:
        tests: _Tests = {UNIGRAM_FIRST: _unigram_phase, TRANSIENT: _transience}
        if diversity_of(result):
            tests |= {RETRIEVAL_WINS: _retrieval_wins, LEARNING_WINS: _learning_wins}
            tests |= {NEEDS_STEPS: _enough_steps, NEEDS_CHAINS: _enough_chains}
        yield from _judged(result, tests)
        yield from variant_findings(result)
        yield from prediction_findings(result)


def control_findings(result: xr.Dataset) -> Iterator[Finding]:
    tests: _Tests = {TRANSIENT_WITH_RIVAL: _transience}
    if diversity_of(result):
        tests[LEARNING_WINS_WITH_RIVAL] = _learning_wins
    return _judged(result, tests)


def _judged(result: xr.Dataset, tests: _Tests) -> Iterator[Finding]:
    if not {"ULBA", "BLBA", "UICL", "BICL"} <= set(result["mechanism"].values):
        return
    for where, runs in along_diversity(in_space(result, None)):
        by_seed: dict[str, Runs] = {}
        for title, seeds in runs.items():
            for prefix, run in each_seed(seeds):
                by_seed.setdefault(prefix, {})[title] = run.dropna("step", subset=["r2"])
        for stated, test in tests.items():
            outcomes = {prefix: _tested(test, of_seed) for prefix, of_seed in by_seed.items()}
            yield _over_seeds(stated, outcomes, where)


def _tested(test: Callable[[Runs], _Outcome], runs: Runs) -> _Outcome:
    absent = [title or "the run" for title, run in runs.items() if not run.sizes["step"]]
    outcome = test(runs) if len(absent) < len(runs) else _Outcome("no result")
    remark = f" (unfinished: {', '.join(absent)})" * bool(absent)
    return outcome._replace(text=outcome.text + remark)


def _over_seeds(stated: Claim, outcomes: dict[str, _Outcome], where: str) -> Finding:
    tested, shape = [each for each in outcomes.values() if each.values], (-1, len(stated.rules))
    values = np.reshape([each.values for each in tested], shape).T
    most = np.reshape([each.most or each.values for each in tested], shape).T
    least = np.reshape([each.least or each.values for each in tested], shape).T
    why_not = max(each.why_not for each in outcomes.values())
    return stated.judge(
        *map(evidence, values, least, most),
        measured="\n".join(prefix + each.text for prefix, each in outcomes.items()),
        where=where,
        unless=untestable(why_not, when=why_not and not tested),
    )


def _finished(runs: Runs) -> Runs:
    return {title: run for title, run in runs.items() if run.sizes["step"]}


def _steps(flag: xr.DataArray) -> list[int]:
    steps: list[int] = flag["step"].values[flag.values].tolist()
    return steps


def _unigram_phase(runs: Runs) -> _Outcome:
    finished, phases, poor = _finished(runs), [], 0
    if max(run.sizes["step"] for run in finished.values()) < 3:
        return _Outcome("fewer than three checkpoints", why_not="too few checkpoints")
    for run in finished.values():
        leader = run["leader"].where(run["explained"] | (run["r2"] >= _LABELLED_R2), "")
        later = leader.isin(["BLBA", "BICL"])
        early = leader.isin(["ULBA", "UICL"]) & (later.cumsum("step") == 0)
        if early.sum() >= 2 and later.any():
            phases.append(_steps(early))
            poor += int((early & run["explained"]).sum() < 2)
    text = f"ULBA or UICL leads before a bigram phase in {len(phases)} of {len(finished)} runs"
    if phases:
        text += f", between steps {min(map(min, phases))} and {max(map(max, phases))}"
    if poor:
        text += f"; in {poor} of them this rests on poor fits, which the diagram hatches"
    most = len(phases) + len(runs) - len(finished)
    return _Outcome(text, (len(phases) / len(runs),), (most / len(runs),))


def _transience(runs: Runs) -> _Outcome:
    candidates = []
    for title, run in _finished(runs).items():
        weight, kl = run["weight"].sel(mechanism="BICL"), run["ood_kl"]
        if (leading := leads(run, "BICL")).any():
            peak = int(weight.where(leading).idxmax("step"))
            top, end = weight.sel(step=peak).item(), weight[-1].item()
            before, after = kl.sel(step=peak).item(), kl[-1].item()
            text = (
                f"BICL {top:.2f} (step {peak}) → {end:.2f}, "
                f"OOD KL {before:.3f} → {after:.3f}{at(title)}"
            )
            transient = top - end > _FALL and after - before > FINE_MARGIN
            candidates.append((transient, top - end, after - before, text))
    _, fall, rise, text = max(candidates, default=(False, 0.0, 0.0, "BICL never leads"))
    # A run that is missing might have borne the claim out.
    most = (np.inf, np.inf) if len(_finished(runs)) < len(runs) else ()
    return _Outcome(text, (fall, rise), most)


def _at_end(runs: Runs, index: int, mechanism: str) -> _Outcome:
    title, run = list(runs.items())[index]
    if not run.sizes["step"]:
        return _Outcome("no result")
    last = run.isel(step=-1)
    own = last.sel(mechanism=mechanism)
    weight, ahead = own["weight"].item(), lead(last, mechanism).item()
    text = f"{mechanism} {weight:.2f}, a lead of {ahead:.2f} (R² {last['r2']:.2f}){at(title)}"
    low, high = (own.get(f"weight_{end}", own["weight"]).item() for end in ("low", "high"))
    return _Outcome(text, (ahead, weight), (ahead, high), (ahead, low))


def _retrieval_wins(runs: Runs) -> _Outcome:
    outcome = _at_end(runs, 0, "BLBA")
    return _Outcome(outcome.text, outcome.values[:1])


def _learning_wins(runs: Runs) -> _Outcome:
    return _at_end(runs, -1, "BICL")


def _enough_steps(runs: Runs) -> _Outcome:
    """BICL began to lead at some step between two checkpoints."""
    starts = []
    for run in _finished(runs).values():
        if steps := _steps(leads(run, "BICL")):
            starts.append((steps[0], max(_steps(run["step"] < steps[0]), default=0)))
    if not starts:
        return _Outcome("BICL never leads", why_not="BICL is at the floor")
    first, before = min(step for step, _ in starts), min(step for _, step in starts)
    text = f"BICL first leads at step {first}" + f", and not yet at {before}" * bool(before)
    return _Outcome(text, (before,), (first,))


def _enough_chains(runs: Runs) -> _Outcome:
    leading = {title: leads(run, "BICL") for title, run in _finished(runs).items()}
    lasting = [bool(flag[-1]) for flag in leading.values()]
    if not any(lasting):
        return _Outcome("BICL leads at the end of no run", why_not="BICL is at the floor")
    fewer = lasting.index(True)
    exceptions = lasting[fewer:].count(False)
    text = f"BICL leads at the end from {list(leading)[fewer]}"
    text += f", but not in {exceptions} of the runs with more chains" * bool(exceptions)
    for title, flag in leading.items():
        if (steps := _steps(flag)) and not flag[-1]:
            text += f"; from step {steps[0]} to {steps[-1]} at {title}"
    return _Outcome(text, (fewer, exceptions), (fewer + len(runs) - len(leading), exceptions))


def prediction_findings(result: xr.Dataset) -> Iterator[Finding]:
    for where, part in conditions(in_space(result, None), diversity_of(result)):
        errors = abs(part["predicted_ood_kl"] - part["ood_kl"])
        error = evidence(errors.mean(set(errors.dims) - set(run_axes(part, seeds=True))))
        measured = (
            f"mean error {error.within(0, np.inf):.3f} over {errors.count().item()} checkpoints, "
            f"in {part['space'].item()} space"
        )
        undefined = part["r2"].count() and not error.seeds
        floor = untestable("no OOD KL is predicted", when=undefined)
        yield PREDICTS.judge(error, measured=measured, where=where, unless=floor)
