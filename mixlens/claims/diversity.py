"""What papers claim of many mixtures: a threshold in diversity, transience, and their variants.

The task's `roles` say which mechanisms and which axis they are about, and whom to cite.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import xarray as xr

from mixlens.claims.judging import (
    FINE_MARGIN,
    POOR_FITS,
    SHARE_MARGIN,
    Claim,
    Finding,
    Runs,
    along_diversity,
    any_poor,
    at,
    at_a_limit,
    claim,
    conditions,
    diversity_of,
    each_seed,
    evidence,
    of_first_order,
    untestable,
)
from mixlens.interp.analyses.boundaries import leads
from mixlens.interp.axes import (
    first_step,
    in_space,
    last_checkpoint,
    last_step,
    lasting_from,
    mechanism_in,
    roles_in,
)
from mixlens.interp.verdicts import Criterion
from mixlens.tasks.markov_mechanisms import MAX_ORDER, mechanism_names
from mixlens.tasks.statistics import ngram_name

AXIS, BASE = "variant", "base"
_CHANGE = "the change from the base in BLBA's final weight, averaged over the numbers of chains,"

BLBA_LEADS = Criterion("BLBA's final lead in weight with the fewest chains", above=SHARE_MARGIN)
BICL_LEADS = Criterion("BICL's final lead in weight with the most chains", above=SHARE_MARGIN)
SAME_SHAPE = claim(
    "The diagram keeps its shape with {variant}: BLBA wins with few chains, BICL with many",
    BLBA_LEADS,
    BICL_LEADS,
    each_seed=True,
)
SUPPRESSED = claim("A narrow MLP suppresses BLBA", Criterion(_CHANGE, below=-SHARE_MARGIN))
FURTHER = claim(
    "With transition tokens BLBA reaches to more chains", Criterion(_CHANGE, above=SHARE_MARGIN)
)
SOONER = claim(
    "With transition tokens BLBA comes sooner",
    Criterion("the step at which BLBA first leads, as a share of that in the base,", below=0.9),
)
_OF_RETRIEVAL = {"narrow-mlp": SUPPRESSED, "transition-tokens": FURTHER}


def lead(result: xr.Dataset, mechanism: str) -> xr.DataArray:
    """A mechanism's weight less the largest other. In a poor fit it is at most 0."""
    weights = result["weight"]
    others = weights.drop_sel(mechanism=mechanism).max("mechanism")
    ahead = weights.sel(mechanism=mechanism, drop=True) - others
    return ahead.where(leads(result, mechanism), ahead.clip(max=0))


def variant_findings(result: xr.Dataset) -> Iterator[Finding]:
    y = diversity_of(result)
    if AXIS not in result.dims or BASE not in result[AXIS] or y is None:
        return
    if not of_first_order(result, "BLBA", "BICL"):
        return
    for where, part in conditions(in_space(result, None).sortby(y), AXIS, y):
        for name in (name for name in part[AXIS].values.tolist() if name != BASE):
            own, base = (part.sel({AXIS: case}, drop=True) for case in (name, BASE))
            yield from _against_base(name, own, base, y, where)


def _against_base(
    name: str, own: xr.Dataset, base: xr.Dataset, y: str, where: str
) -> Iterator[Finding]:
    last, last_of_base = (last_checkpoint(runs, "r2") for runs in (own, base))
    after, before = (end["weight"].sel(mechanism="BLBA") for end in (last, last_of_base))
    change = evidence((after - before).mean(y)).within(-1)
    moved = f"the final BLBA weight, averaged over {y}, changes by {change:+.2f}"
    few, many = (
        evidence(lead(last.isel({y: index}), mechanism)).within(-1)
        for index, mechanism in ((0, "BLBA"), (-1, "BICL"))
    )
    measured = f"BLBA leads by {few.range:.2f} and BICL by {many.range:.2f} over the seeds; {moved}"
    yield SAME_SHAPE.judge(few, many, measured=measured, where=where, variant=name)
    if name in _OF_RETRIEVAL:
        limit = at_a_limit(after.mean().item(), before.mean().item())
        poor = any_poor(last, last_of_base)
        yield _OF_RETRIEVAL[name].judge(
            change, measured=moved, where=where, unless=limit, poor_fit=poor
        )
    if name == "transition-tokens":
        onset, of_base = (first_step(leads(runs, "BLBA")).clip(min=1) for runs in (own, base))
        ratio = evidence(xr.ufuncs.log(onset / of_base).mean(y)).mapped(np.exp)
        measured = f"where it leads in both, it first does after {ratio:.2f} times the steps"
        never = untestable("BLBA never leads in both", when=change.seeds and not ratio.seeds)
        yield SOONER.judge(ratio, measured=measured, where=where, unless=never)


FALL = 0.25
LABELLED_R2 = 0.5  # from here on the phase diagram names a cell's leader

TRANSIENT = claim(
    "In-context learning is transient{paper}: {generalist} leads, then falls by "
    f"{FALL} or more while OOD KL rises",
    Criterion(
        "in some run, the fall of {generalist}'s weight from its peak to the end", above=FALL
    ),
    Criterion("the rise of OOD KL over those steps", above=FINE_MARGIN),
    each_seed=True,
)
THRESHOLD = claim(
    "A threshold in diversity{paper}: {retrieval} leads at the end below it, and {generalist} above",
    Criterion("{retrieval}'s final lead in weight with the fewest components", above=SHARE_MARGIN),
    Criterion("{generalist}'s final lead with the most components", above=SHARE_MARGIN),
    Criterion(
        "the number of runs that {generalist} doesn't lead at the end, though it leads one "
        "with fewer components,",
        below=1,
    ),
    each_seed=True,
)
OVERTAKES_LATER = claim(
    "With more diversity{paper}, {retrieval} overtakes {generalist} later",
    Criterion("the runs in which it does so no later than with less", below=1),
    each_seed=True,
)


class Outcome(NamedTuple):
    """One seed's value for each criterion of a claim.

    `most` and `least` bound the values where they are uncertain: a run is missing, a step lies
    between two checkpoints, or a weight has an interval. A seed that can't test the claim has no
    values, and says `why_not`.
    """

    text: str
    values: tuple[float, ...] = ()
    most: tuple[float, ...] = ()
    least: tuple[float, ...] = ()
    why_not: str = ""


Tests = dict[Claim, Callable[[Runs], Outcome]]


def diversity_findings(result: xr.Dataset) -> Iterator[Finding]:
    """These claims on a decomposition over training."""
    roles = roles_in(result)
    retrieval, generalist = mechanism_in(result, "retrieval"), mechanism_in(result, "generalist")
    if retrieval is None or generalist is None:
        return
    tests: Tests = {}
    names = {"retrieval": retrieval, "generalist": generalist}
    if diversity_of(result):
        stated = THRESHOLD.worded(paper=_cited(roles.threshold_paper), **names)
        tests[stated] = partial(_threshold, retrieval=retrieval, generalist=generalist)
    stated = TRANSIENT.worded(paper=_cited(roles.transience_paper), **names)
    tests[stated] = partial(transience, generalist=generalist)
    if diversity_of(result) and roles.overtaking_paper:
        stated = OVERTAKES_LATER.worded(paper=_cited(roles.overtaking_paper), **names)
        tests[stated] = partial(_overtaking, retrieval=retrieval, generalist=generalist)
    yield from judged_with_controls(result, tests, "sharpness", "placebo")


def _cited(papers: Sequence[str]) -> str:
    return f" ({'; '.join(papers)})" if papers else ""


def _judged(result: xr.Dataset, tests: Tests) -> Iterator[Finding]:
    """Each claim in each condition, from its test of each seed's runs."""
    for where, runs in along_diversity(in_space(result, None)):
        by_seed: dict[str, Runs] = {}
        for title, seeds in runs.items():
            for prefix, run in each_seed(seeds):
                by_seed.setdefault(prefix, {})[title] = run.dropna("step", subset=["r2"])
        for stated, test in tests.items():
            outcomes = {prefix: _tested(test, of_seed) for prefix, of_seed in by_seed.items()}
            yield _over_seeds(stated, outcomes, where)


def judged_with_controls(result: xr.Dataset, tests: Tests, *controls: str) -> Iterator[Finding]:
    """A claim that holds only thanks to poor fits, or to leaders that fail `controls`, is open."""
    result = in_space(result, None)
    pairs = zip(_judged(result, tests), _judged(_trusted(result, controls), tests), strict=True)
    note = f"{POOR_FITS}, or on weights that fail a control"
    for finding, again in pairs:
        doubtful = finding.holds and not again.holds
        yield replace(finding, verdict="inconclusive", note=note) if doubtful else finding


def _trusted(result: xr.Dataset, controls: Sequence[str]) -> xr.Dataset:
    """Nothing leads in a poor fit, where the leader fails a control, or in a run that ends so."""
    good = result["explained"].astype(bool)
    if "failed_control" in result:
        failed = result["failed_control"].isin([*controls, "sharpness and placebo"])
        good = good & ~(failed & (result["mechanism"] == result["leader"])).any("mechanism")
    good = good & (good & (result["step"] == last_step(result, "r2"))).any("step")
    return result.assign(explained=good, r2=result["r2"] * good)


def _tested(test: Callable[[Runs], Outcome], runs: Runs) -> Outcome:
    absent = [title or "the run" for title, run in runs.items() if not run.sizes["step"]]
    outcome = test(runs) if len(absent) < len(runs) else Outcome("no result")
    if not absent:
        return outcome
    return outcome._replace(text=f"{outcome.text} (unfinished: {', '.join(absent)})")


def _over_seeds(stated: Claim, outcomes: dict[str, Outcome], where: str) -> Finding:
    tested, shape = [each for each in outcomes.values() if each.values], (-1, len(stated.criteria))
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


def finished_runs(runs: Runs) -> Runs:
    return {title: run for title, run in runs.items() if run.sizes["step"]}


def steps_of(flag: xr.DataArray) -> list[int]:
    steps: list[int] = flag["step"].values[flag.values].tolist()
    return steps


def transience(runs: Runs, generalist: str) -> Outcome:
    candidates = []
    for title, run in finished_runs(runs).items():
        weight, kl = run["weight"].sel(mechanism=generalist), run["ood_kl"]
        if (leading := leads(run, generalist)).any():
            peak = int(weight.where(leading).idxmax("step"))
            top, end = weight.sel(step=peak).item(), weight[-1].item()
            before, after = kl.sel(step=peak).item(), kl[-1].item()
            text = (
                f"{generalist} {top:.2f} (step {peak}) → {end:.2f}, "
                f"OOD KL {before:.3f} → {after:.3f}{at(title)}"
            )
            transient = top - end > FALL and after - before > FINE_MARGIN
            candidates.append((transient, top - end, after - before, text))
    _, fall, rise, text = max(candidates, default=(False, 0.0, 0.0, f"{generalist} never leads"))
    # A run that is missing might have borne the claim out.
    most = (np.inf, np.inf) if len(finished_runs(runs)) < len(runs) else ()
    return Outcome(text, (fall, rise), most)


def at_end(runs: Runs, index: int, mechanism: str) -> Outcome:
    title, run = list(runs.items())[index]
    if not run.sizes["step"]:
        return Outcome("no result")
    last = run.isel(step=-1)
    own = last.sel(mechanism=mechanism)
    weight, ahead = own["weight"].item(), lead(last, mechanism).item()
    text = f"{mechanism} {weight:.2f}, a lead of {ahead:.2f} (R² {last['r2']:.2f}){at(title)}"
    low, high = (own.get(f"weight_{end}", own["weight"]).item() for end in ("low", "high"))
    return Outcome(text, (ahead, weight), (ahead, high), (ahead, low))


def enough_components(runs: Runs, generalist: str, components: str) -> Outcome:
    leading = {title: leads(run, generalist) for title, run in finished_runs(runs).items()}
    lasting = [bool(flag[-1]) for flag in leading.values()]
    if not any(lasting):
        floor = f"{generalist} is at the floor"
        return Outcome(f"{generalist} leads at the end of no run", why_not=floor)
    fewer = lasting.index(True)
    exceptions = lasting[fewer:].count(False)
    text = f"{generalist} leads at the end from {list(leading)[fewer]}"
    if exceptions:
        text += f", but not in {exceptions} of the runs with more {components}"
    for title, flag in leading.items():
        if (steps := steps_of(flag)) and not flag[-1]:
            text += f"; from step {steps[0]} to {steps[-1]} at {title}"
    return Outcome(text, (fewer, exceptions), (fewer + len(runs) - len(leading), exceptions))


def _threshold(runs: Runs, retrieval: str, generalist: str) -> Outcome:
    few, many = at_end(runs, 0, retrieval), at_end(runs, -1, generalist)
    order = enough_components(runs, generalist, "components")
    text = f"{few.text}; {many.text}; {order.text}"
    if not (few.values and many.values):
        return Outcome(text)
    values = few.values[0], many.values[0], order.values[1] if order.values else 0
    # A run that is missing might have been an exception.
    return Outcome(text, values, (*values[:2], values[2] + len(runs) - len(finished_runs(runs))))


def _overtaking(runs: Runs, retrieval: str, generalist: str) -> Outcome:
    """Retrieval overtakes at the step from which it leads to the end.

    That counts as step 0 if the generalist never led, and as infinite if retrieval ends behind.
    Two runs that are both at one of these limits say nothing.
    """
    steps, words = [], []
    for title, run in finished_runs(runs).items():
        step = lasting_from(leads(run, retrieval), run["r2"].notnull()).fillna(np.inf).item()
        steps.append(step if step == np.inf or leads(run, generalist).any() else 0)
        when = {0: "from the start", np.inf: "not by the end"}.get(steps[-1], f"step {step:.0f}")
        words.append(when + at(title))
    text = f"{retrieval} leads for good: {', '.join(words)}"
    pairs = [(a, b) for a, b in pairwise(steps) if a != b or 0 < a < np.inf]
    exceptions = sum(b <= a for a, b in pairs)
    if not exceptions and sum(0 < step < np.inf for step in steps) < 2:
        return Outcome(text, why_not=f"{retrieval} overtakes in fewer than two runs")
    # Two runs that cross at one checkpoint may have done so in either order.
    certain = sum(b < a for a, b in pairs)
    return Outcome(text, (exceptions,), (exceptions + len(runs) - len(steps),), (certain,))


LOWER_FIRST = claim(
    "Lower orders come first (Edelman et al. 2024), with the most chains",
    Criterion("the checkpoints that a lower order leads before the highest", above=1),
    each_seed=True,
)
IN_TURN = claim(
    "Each order leads in turn (Edelman et al. 2024), with the most chains",
    Criterion("the orders that don't begin to lead before the next one does", below=1),
    each_seed=True,
)


def order_findings(result: xr.Dataset) -> Iterator[Finding]:
    """Of a decomposition over training. An order's weight is that of its two mechanisms together."""
    pairs = [mechanism_names(order) for order in range(MAX_ORDER + 1)]
    top = mechanism_in(result, "generalist")
    for order in (order for order in range(2, MAX_ORDER + 1) if pairs[order][1] == top):
        if set(np.ravel(pairs[: order + 1])) <= set(result["mechanism"].values):
            tests: Tests = {LOWER_FIRST: partial(_lower_first, order=order)}
            tests[IN_TURN] = partial(_in_turn, order=order)
            # The placebo tests for memorising, which an order's weight doesn't claim.
            yield from judged_with_controls(result, tests, "sharpness")


def _leading_steps(run: xr.Dataset, order: int) -> list[list[int]]:
    """For each order, the steps at which it outweighs all others, in a fit that a diagram labels."""
    weight = run["weight"]
    groups = [list(mechanism_names(each)) for each in range(order + 1)]
    rivals = [name for name in weight["mechanism"].values if name not in np.ravel(groups)]
    totals = [
        weight.sel(mechanism=group).sum("mechanism") for group in groups + [[n] for n in rivals]
    ]
    leader = xr.concat(totals, "group").argmax("group")
    labelled = run["explained"] | (run["r2"] >= LABELLED_R2)
    return [steps_of(labelled & (leader == each)) for each in range(order + 1)]


def _orders_over_training(runs: Runs, order: int) -> tuple[Outcome, list[list[int]]]:
    """The words for the run with the most chains, and its steps if the highest order ever leads."""
    title, run = list(runs.items())[-1]
    if not run.sizes["step"]:
        return Outcome("no result"), []
    steps = _leading_steps(run, order)
    starts = (
        f"{ngram_name(n)}s " + (f"{len(own)} (from step {own[0]})" if own else "none")
        for n, own in enumerate(steps, 1)
    )
    text = f"checkpoints led{at(title)}: {', '.join(starts)}"
    if not steps[-1]:
        return Outcome(text, why_not="the highest order never leads"), []
    return Outcome(text), steps


def _lower_first(runs: Runs, order: int) -> Outcome:
    outcome, steps = _orders_over_training(runs, order)
    earlier = sum(step < steps[-1][0] for own in steps[:-1] for step in own)
    return outcome._replace(values=(earlier,)) if steps else outcome


def _in_turn(runs: Runs, order: int) -> Outcome:
    outcome, steps = _orders_over_training(runs, order)
    starts = [min(own, default=np.inf) for own in steps]
    late = sum(first >= second for first, second in pairwise(starts))
    return outcome._replace(values=(late,)) if steps else outcome
