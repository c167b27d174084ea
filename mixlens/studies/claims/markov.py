"""The phases that the Markov paper reports, read off a decomposition over training."""

from collections.abc import Callable, Iterator

import xarray as xr

from mixlens.interp.analyses.mechanisms.boundaries import leads, phase_boundaries
from mixlens.interp.results.axes import (
    along_diversity,
    diversity_axis,
    diversity_names,
    in_space,
    run_axes,
    slices,
)
from mixlens.interp.results.timeline import last_checkpoint
from mixlens.interp.stats.verdicts import unanimous, verdict_of
from mixlens.studies.claims.finding import Finding, finding
from mixlens.studies.claims.variants import AXIS, BASE, variant_findings

LARGE_N_BICL = 0.85
TRANSIENT_FALL = 0.25
PREDICTION_ERROR = 0.05

Runs = dict[str, xr.Dataset]
"""One seed's runs in order of diversity, by a title such as "n_chains = 4"."""
Outcome = tuple[bool | None, str]


Claims = dict[str, Callable[[Runs], Outcome]]
_TRANSIENCE = f"BICL leads, then falls by {TRANSIENT_FALL} or more while OOD KL rises"


def phase_findings(result: xr.Dataset) -> Iterator[Finding]:
    claims: Claims = {
        "A unigram phase comes first": _unigram_phase,
        f"In-context learning is transient: {_TRANSIENCE}": _transience,
    }
    if _has_diversity(result):
        claims["With few chains, BLBA leads at the end"] = _retrieval_wins
        claims[f"With many chains, BICL ends above {LARGE_N_BICL}"] = _learning_wins
        claims["In-context learning needs enough steps and enough chains"] = _boundaries
    return _judged(result, claims)


def control_findings(result: xr.Dataset) -> Iterator[Finding]:
    claims: Claims = {f"With tempered retrieval as a rival, {_TRANSIENCE}": _transience}
    if _has_diversity(result):
        claims[f"With that rival and many chains, BICL ends above {LARGE_N_BICL}"] = _learning_wins
    return _judged(result, claims)


def _has_diversity(result: xr.Dataset) -> bool:
    return (axis := diversity_axis(result)) in diversity_names(result) and result.sizes[axis] > 1


def _judged(result: xr.Dataset, claims: Claims) -> Iterator[Finding]:
    """Each claim must hold in every seed. Variants of the base case have claims of their own."""
    if not {"ULBA", "BLBA", "UICL", "BICL"} <= set(result["mechanism"].values):
        return
    if AXIS in result.dims and BASE in result[AXIS]:
        result = result.sel({AXIS: [BASE]})
    for where, runs in along_diversity(in_space(result, None)):
        by_seed: dict[str, Runs] = {}
        for title, seeds in runs.items():
            for seed, run in slices(seeds, run_axes(seeds, seeds=True)):
                by_seed.setdefault(seed, {})[title] = run.dropna("step", subset=["r2"])
        several = len(by_seed) > 1
        for claim, test in claims.items():
            outcomes = {seed: _tested(test, of_seed) for seed, of_seed in by_seed.items()}
            texts = [f"{seed}: " * several + text for seed, (_, text) in outcomes.items()]
            verdict = unanimous(verdict_of(holds) for holds, _ in outcomes.values())
            yield finding(claim, "\n".join(texts), verdict, where)


def _tested(test: Callable[[Runs], Outcome], runs: Runs) -> Outcome:
    """A claim isn't refuted while a run that might have borne it out is missing."""
    holds, text = test(runs)
    absent = [title or "the run" for title, run in runs.items() if not run.sizes["step"]]
    if absent and holds is False:
        return None, f"{text} (unfinished: {', '.join(absent)})"
    return holds, text


def _boundaries(runs: Runs) -> Outcome:
    edges = {title: phase_boundaries(run) for title, run in runs.items() if run.sizes["step"]}
    lasting = [title for title, edge in edges.items() if edge["window_is_lower_bound"]]
    if not lasting:
        return False, "BICL leads at the end of no run"
    first = min(edge["start"].item() for edge in edges.values() if edge["start"].notnull())
    text = f"BICL first leads at step {first:.0f}, and leads at the end from {lasting[0]}"
    for title, edge in edges.items():
        if edge["end"].notnull():
            text += f"; from step {edge['start']:.0f} to {edge['end']:.0f} at {title}"
    return lasting == list(edges)[-len(lasting) :] != list(edges), text


def _at(title: str) -> str:
    return f" at {title}" if title else ""


def _unigram_phase(runs: Runs) -> Outcome:
    by_run = []
    for run in runs.values():
        early = leads(run, "ULBA", "UICL") & (leads(run, "BLBA", "BICL").cumsum("step") == 0)
        by_run.append(run["step"].values[early.values].tolist())
    steps = [step for steps in by_run for step in steps]
    if not steps:
        return False, "no checkpoint before a bigram mechanism leads is led by ULBA or UICL"
    count = f"{sum(map(bool, by_run))} of {len(by_run)} runs"
    return True, f"ULBA or UICL leads in {count}, between steps {min(steps)} and {max(steps)}"


def _transience(runs: Runs) -> Outcome:
    candidates = []
    for title, run in runs.items():
        weight = run["weight"].sel(mechanism="BICL")
        if (leading := leads(run, "BICL")).any():
            peak = run.sel(step=weight.where(leading).idxmax("step").item())
            ends = peak, last_checkpoint(run, "r2")
            top, end = (at["weight"].sel(mechanism="BICL").item() for at in ends)
            before, after = (at["ood_kl"].item() for at in ends)
            text = (
                f"BICL {top:.2f} (step {peak['step'].item()}) → {end:.2f}, "
                f"OOD KL {before:.3f} → {after:.3f}{_at(title)}"
            )
            transient = bool(top - end >= TRANSIENT_FALL and after > before)
            candidates.append((transient, top - end, text))
    holds, _, text = max(candidates, default=(False, 0, "BICL never leads"))
    return holds, text


def _at_end(runs: Runs, index: int, mechanism: str, least: float) -> Outcome:
    title, run = list(runs.items())[index]
    if not run.sizes["step"] or run["run_status"].item() != "finished":
        return None, f"the run{_at(title)} didn't finish"
    last = last_checkpoint(run, "r2")
    weight = last["weight"].sel(mechanism=mechanism).item()
    holds = bool(leads(last, mechanism) and weight > least)
    return holds, f"{mechanism} {weight:.2f} (R² {last['r2'].item():.2f}){_at(title)}"


def _retrieval_wins(runs: Runs) -> Outcome:
    return _at_end(runs, 0, "BLBA", 0)


def _learning_wins(runs: Runs) -> Outcome:
    return _at_end(runs, -1, "BICL", LARGE_N_BICL)


def prediction_finding(result: xr.Dataset) -> Finding:
    result = in_space(result, None)
    error = abs(result["predicted_ood_kl"] - result["ood_kl"])
    claim = f"The weights predict OOD KL to within {PREDICTION_ERROR}, on average"
    if not error.count():
        return finding(
            claim, "no checkpoint has both a predicted and a measured OOD KL", "inconclusive"
        )
    mean = error.mean().item()
    return finding(
        claim,
        f"mean error {mean:.3f} over {error.count().item()} checkpoints, "
        f"in {result['space'].item()} space",
        verdict_of(mean <= PREDICTION_ERROR),
    )


def decomposition_findings(result: xr.Dataset) -> Iterator[Finding]:
    if "step" in result.dims:
        yield from phase_findings(result)
        yield from variant_findings(result)
        yield prediction_finding(result)
