"""The Markov paper's claims: its phases, longer contexts, and attention patterns."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import xarray as xr

from mixlens.claims import diversity
from mixlens.claims.diversity import (
    BICL_LEADS,
    BLBA_LEADS,
    Outcome,
    Tests,
    at_end,
    finished_runs,
    order_findings,
    steps_of,
    variant_findings,
)
from mixlens.claims.judging import (
    FINE_MARGIN,
    SHARE_MARGIN,
    UNTRAINED,
    Finding,
    Obstacle,
    Runs,
    along_diversity,
    any_poor,
    at,
    at_a_limit,
    by_roles,
    claim,
    conditions,
    diversity_of,
    each_seed,
    evidence,
    evidence_of,
    naming_the_space,
    of_first_order,
    untestable,
)
from mixlens.interp.analyses.boundaries import leads
from mixlens.interp.analyses.decomposition import MIN_R2
from mixlens.interp.axes import in_space, last_checkpoint, roles_in, run_axes
from mixlens.interp.verdicts import Criterion
from mixlens.tasks.output import Categorical, Gaussian

_FALLS = f"BICL leads, then falls by {diversity.FALL} or more while OOD KL rises"

UNIGRAM_FIRST = claim(
    "A unigram phase comes first",
    Criterion(
        "the share of runs in which ULBA or UICL leads at two checkpoints before BLBA or BICL does",
        above=0.5,
    ),
    each_seed=True,
)
TRANSIENT = diversity.TRANSIENT.worded(paper="", generalist="BICL")
RETRIEVAL_WINS = claim("With few chains, BLBA leads at the end", BLBA_LEADS, each_seed=True)
LEARNING_WINS = claim(
    "With many chains, BICL ends above 0.85",
    BICL_LEADS,
    Criterion("its final weight", above=0.85),
    each_seed=True,
)
NEEDS_STEPS = claim(
    "In-context learning needs enough steps",
    # A tenth of the paper's 600, since smaller tasks are learnt sooner.
    Criterion("the earliest step at which BICL leads in any run", above=60),
    each_seed=True,
)
NEEDS_CHAINS = claim(
    "In-context learning needs enough chains",
    Criterion(
        "the number of runs with fewer chains than the smallest run that BICL leads at the end",
        above=0,
    ),
    Criterion("the number of larger runs that it doesn't lead at the end", below=1),
    each_seed=True,
)
PREDICTS = claim(
    "The weights predict OOD KL to within 0.05, on average",
    Criterion(
        "the mean gap between predicted and measured OOD KL, over the good fits,", below=0.05
    ),
    each_seed=True,
)
TRANSIENT_WITH_RIVAL = claim(
    f"With tempered retrieval as a rival, {_FALLS}", *TRANSIENT.criteria, each_seed=True
)
LEARNING_WINS_WITH_RIVAL = claim(
    "With that rival and many chains, BICL ends above 0.85", *LEARNING_WINS.criteria, each_seed=True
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
    text = f"BICL first leads at step {first}"
    if before:
        text += f", and not yet at {before}"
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


EARLY_ASCENT = claim(
    "Early ascent: with few chains, OOD KL first grows with the context",
    Criterion("the rise of OOD KL from contexts of 1-4 tokens to those of 5-16", above=FINE_MARGIN),
)
BOUNDED = claim(
    "Bounded efficacy: with few chains, late gains are under 0.25 of BICL's",
    Criterion(
        "the fall of OOD KL from the context's second quarter to its last, as a share of BICL's,",
        below=0.25,
    ),
)
MORE_LEARNING = claim(
    "Retrieval against learning: a longer context moves weight to in-context learning",
    Criterion(
        "the rise in the weight of UICL and BICL from contexts of 5-8 tokens to the longest",
        above=SHARE_MARGIN,
    ),
)


def context_findings(result: xr.Dataset, *, claims: bool = False) -> Iterator[Finding]:
    """Early ascent and bounded efficacy.

    Args:
        claims: whether to judge them at all. They need thousands of sequences.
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
    return f"; by n: {means}" if len(runs) > 1 else ""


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
        measured = f"UICL + BICL from contexts 5-8 to the longest: {shift:+.2f}{at(title)}"
        if len(runs) > 1:
            measured += f", the most even mix{_by_n(runs, 'shift')}"
        limit = at_a_limit(*(runs[title][name].mean().item() for name in ("short", "longest")))
        poor = any_poor(runs[title])
        yield MORE_LEARNING.judge(
            shift, measured=measured, where=where, unless=limit, poor_fit=poor
        )


INDUCTION = 0.3
_FEWEST_CHECKPOINTS = 4  # with fewer, any two changes are next to each other

EMERGENCE = claim(
    "OOD KL falls as an induction head forms, with many chains",
    Criterion("the highest induction score", above=INDUCTION),
    Criterion("the largest fall of OOD KL between two checkpoints", above=FINE_MARGIN),
    Criterion("the number of checkpoints from that fall to the score's largest rise", below=2),
    each_seed=True,
)
DIAGONAL = claim(
    "BLBA adds diagonal attention to the induction head",
    Criterion(
        "the rise of that head's score on its own position, from the BICL phase to the BLBA phase,",
        above=SHARE_MARGIN,
    ),
    Criterion("its induction score in the BLBA phase", above=INDUCTION),
)
RETRIEVES = claim(
    "Without a fit: with few chains the model retrieves a training matrix",
    Criterion("retrieval proximity, where chance is 0.5,", above=0.5 + SHARE_MARGIN),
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
