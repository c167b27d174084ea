"""How retrieval works and why in-context learning fades, tested by interventions.

The claims on retrieval are those of Gibson, Cui and Reddy 2026 and Yan et al. 2026, on other models.
"""

import re
from collections.abc import Iterator

import numpy as np
import xarray as xr

from mixlens.claims.judging import (
    SHARE_MARGIN,
    Evidence,
    Finding,
    any_poor,
    claim,
    conditions,
    evidence,
    evidence_of,
    naming_the_space,
    of_first_order,
    untestable,
)
from mixlens.interp.analyses.boundaries import leads
from mixlens.interp.analyses.decomposition import MIN_R2
from mixlens.interp.analyses.interchange import MIN_LEAD, MIN_SCORE
from mixlens.interp.axes import first_step, in_space, last_checkpoint, last_step
from mixlens.interp.results import provenance
from mixlens.interp.verdicts import Criterion
from mixlens.signatures import NonNegative

AXIS, PLAIN = "training", "plain"
# Cases of that axis: an intervention, and its control.
CLAMPED, FROZEN = ("previous-token", "uniform"), ("last-mlp-frozen", "first-mlp-frozen")

SURVIVES = claim(
    "With the last layer's attention made uniform, BLBA survives",
    Criterion("the share of its final weight that BLBA keeps", above=0.67),
    Criterion("the R² of that fit", above=MIN_R2),
    Criterion("the share kept minus that with the first layer uniform", above=SHARE_MARGIN),
)
DIES = claim(
    "With the last layer's attention made uniform, BICL dies",
    Criterion("the share of its weight that BICL keeps, where it leads most,", below=0.33),
    Criterion("the share that BLBA keeps minus BICL's", above=SHARE_MARGIN),
)
CARRIED = claim(
    "A subspace of the residual stream carries which chain the prompt is from",
    Criterion("the score of swapping it for a donor's", above=MIN_SCORE),
    Criterion("that score minus a random subspace's", above=MIN_LEAD),
    Criterion("the KL that its removal adds on ordinary prompts", above=0),
)
GRAFTED = claim(
    "Grafting an early {part} into the final model brings BICL back",
    Criterion("BICL's lead after the graft", above=SHARE_MARGIN),
    Criterion("its gain in weight minus that under random changes", above=SHARE_MARGIN),
    Criterion("its gain minus the largest from another part", above=SHARE_MARGIN),
)
SOONER = claim(
    "Training with a previous-token head clamped makes BICL come sooner",
    Criterion(
        "the step at which BICL first leads, as a share of that in plain training,", below=0.9
    ),
    Criterion("the same step, as a share of that with the head clamped to uniform,", below=0.9),
)
LASTS = claim(
    "Training with the last MLP frozen keeps in-context learning from fading",
    Criterion("the fall of BICL's weight from its peak to the end", below=0.25),
    Criterion("its final weight minus that in plain training", above=SHARE_MARGIN),
    Criterion("its final weight minus that with the first MLP frozen", above=SHARE_MARGIN),
)


def _ends(result: xr.Dataset, name: str) -> xr.DataArray:
    """A variable and its interval, along a first dimension `end`."""
    names = name, f"{name}_low", f"{name}_high"
    return xr.concat([result.get(key, result[name]) for key in names], "end")


def _less(first: xr.DataArray, second: xr.DataArray) -> xr.DataArray:
    """A difference of `_ends`, with the widest interval that theirs allow."""
    return first - second.isel(end=[0, 2, 1])


def _evidence(ends: xr.DataArray) -> Evidence:
    return evidence(*ends.transpose("end", ...).values)


def _lead(weights: xr.DataArray, mechanism: str) -> xr.DataArray:
    """From the `_ends` of weights: a mechanism's less the largest other."""
    others = weights.drop_sel(mechanism=mechanism).max("mechanism")
    return _less(weights.sel(mechanism=mechanism, drop=True), others)


def is_markov(result: xr.Dataset) -> bool:
    return of_first_order(result, "BLBA", "BICL") and "step" in result.dims


def where_each_leads(runs: xr.Dataset) -> dict[str, xr.Dataset]:
    """Of `clamp_layers`: the last checkpoint for BLBA, and for BICL that of its largest mean lead."""
    ahead = _lead(_ends(runs, "weight"), "BICL").isel(end=0)
    best = ahead.mean(set(ahead.dims) - {"step"}).fillna(-1).idxmax("step").item()
    return {"BLBA": last_checkpoint(runs, "r2"), "BICL": runs.sel(step=best)}


def clamp_findings(result: xr.Dataset) -> Iterator[Finding]:
    if not is_markov(result) or result["pattern"] != "uniform" or result.sizes["layer"] < 2:
        return
    for where, runs in conditions(result):
        kept, texts, absent = {}, {}, {}
        at = where_each_leads(runs)
        for name, fit in at.items():
            kept[name] = _ends(fit, "kept").sel(mechanism=name, drop=True)
            last, first = (_evidence(kept[name].isel(layer=i)).within(0, np.inf) for i in (-1, 0))
            texts[name] = (
                f"{name} keeps {last:.2f} of its weight of "
                f"{fit['weight'].sel(mechanism=name).mean():.2f}, at an R² of "
                f"{evidence_of(fit.isel(layer=-1), 'r2_after').within():.2f}; "
                f"with the first layer uniform, {first:.2f}"
            )
            trails = _evidence(_lead(_ends(fit, "weight"), name)).value <= 0
            poor = (fit["r2"] < MIN_R2).any()
            absent[name] = untestable(
                f"{name} doesn't lead a good fit of the intact model", when=trails or poor
            )
        blba, bicl = (kept[name].isel(layer=-1) for name in at)
        r2 = evidence_of(at["BLBA"].isel(layer=-1), "r2_after")
        control = _evidence(_less(blba, kept["BLBA"].isel(layer=0)))
        yield SURVIVES.judge(
            _evidence(blba), r2, control, measured=texts["BLBA"], where=where, unless=absent["BLBA"]
        )
        gap, unless = _evidence(_less(blba, bicl)), absent["BICL"] or absent["BLBA"]
        measured = f"{texts['BICL']}; BLBA's share less BICL's is {gap:+.2f}"
        yield DIES.judge(_evidence(bicl), gap, measured=measured, where=where, unless=unless)


def at_best_depth(runs: xr.Dataset) -> xr.Dataset:
    """Of `interchange`: the last checkpoint, at the depth with the highest mean score."""
    last = last_checkpoint(runs, "score")
    if "after" not in last.dims:
        return last
    scores = last["score"].mean(set(last["score"].dims) - {"after"})
    return last.sel(after=scores.fillna(-np.inf).idxmax("after").item())


def interchange_findings(result: xr.Dataset) -> Iterator[Finding]:
    settings = provenance(result).get("settings", {})
    if settings.get("variable") != "posterior" or "MarkovMixture" not in settings["task"]["name"]:
        return
    for where, runs in conditions(result):
        best = at_best_depth(runs)
        score, control, cost = (evidence_of(best, n) for n in ("score", "score_random", "cost"))
        lead = _evidence(_less(_ends(best, "score"), _ends(best, "score_random")))
        measured = (
            f"after {best['after'].item()} the swap scores {score.within(-np.inf):.2f}, and a random "
            f"subspace {control.value:.2f}; removing it costs {cost:.3f} nats"
        )
        yield CARRIED.judge(score, lead, cost, measured=measured, where=where)


def last_mlp(result: xr.Dataset) -> str | None:
    """The latest of the MLPs that a sweep grafts by themselves."""
    mlps = [part for part in result["part"].values.tolist() if re.fullmatch(r"mlp\d+", part)]
    return max(mlps, key=lambda part: int(part[3:]), default=None)


def graft_findings(result: xr.Dataset, *, early: NonNegative | None = None) -> Iterator[Finding]:
    """Whether the last of the grafted MLPs brings in-context learning back.

    Args:
        early: the step that the MLP comes from. Without one, nothing is judged.
    """
    if early is None:
        return
    part, controlled = last_mlp(result), "excess" in result and result.sizes["part"] > 1
    if not (is_markov(result) and part and controlled and early in result["step"]):
        needs = f"it needs BICL, step {early}, an MLP, another part and controls"
        yield Finding(GRAFTED.text.format(part="MLP"), "", "not run", "", GRAFTED.rule, needs)
        return
    for where, runs in conditions(result.sel(step=early)):
        own, gains = runs.sel(part=part), _ends(runs, "weight_change").sel(mechanism="BICL")
        ahead = _lead(_ends(own, "weight_after"), "BICL")
        lead = _evidence(ahead.where(~own["poor_fit"], ahead.clip(max=0))).within(-1)
        other = gains.drop_sel(part=part).max("part")
        over_parts = _evidence(_less(gains.sel(part=part), other))
        before, after, excess = (
            evidence_of(own.sel(mechanism="BICL"), name)
            for name in ("weight", "weight_after", "excess")
        )
        measured = (
            f"BICL goes from {before.value:.2f} to {after.within():.2f}, a lead of {lead:+.2f} at an "
            f"R² of {own['r2_after'].mean():.2f}; its gain is {excess:+.2f} over random changes, and "
            f"{over_parts:+.2f} over the best other part"
        )
        still = _evidence(_lead(_ends(runs, "weight"), "BICL")).value > 0
        unless = untestable("BICL leads before the graft", when=still)
        yield GRAFTED.judge(
            lead, excess, over_parts, measured=measured, where=where, unless=unless, part=part
        )


def training_findings(result: xr.Dataset) -> Iterator[Finding]:
    if AXIS not in result.dims or not is_markov(result):
        return
    for where, runs in conditions(in_space(result, None), AXIS):
        for cases, judged in ((CLAMPED, _sooner), (FROZEN, _lasts)):
            if {PLAIN, *cases} <= set(runs[AXIS].values):
                finding = judged(runs.sel({AXIS: [PLAIN, *cases]}).transpose(AXIS, ...), where)
                yield from naming_the_space([finding], runs)


def _sooner(runs: xr.Dataset, where: str) -> Finding:
    """`runs` are the plain ones, the clamped ones and their controls. A seed's runs are paired."""
    leading = leads(runs, "BICL")
    # Where BICL never leads, it takes longer than the run.
    plain, own, control = first_step(leading).fillna(last_step(runs, "r2")).clip(min=1)
    ratios = [evidence(xr.ufuncs.log(own / other)).mapped(np.exp) for other in (plain, control)]
    measured = (
        f"BICL first leads at step {own.mean():.0f}, against {plain.mean():.0f} in plain training "
        f"and {control.mean():.0f} with the uniform clamp: ratios of {ratios[0]:.2f} and "
        f"{ratios[1]:.2f}"
    )
    if never := int((~leading.any("step") & runs["r2"].notnull().any("step")).sum()):
        measured += f"; in {never} runs it never leads, which count as their last step"
    unless = untestable("BICL never leads", when=never and not leading.any())
    return SOONER.judge(*ratios, measured=measured, where=where, unless=unless)


def _lasts(runs: xr.Dataset, where: str) -> Finding:
    """`runs` are the plain ones, the frozen ones and their controls."""
    last = last_checkpoint(runs, "r2").sel(mechanism="BICL")
    peak = runs["weight"].sel(mechanism="BICL").where(leads(runs, "BICL")).max("step")
    plain_fall, fall, _ = map(evidence, peak - last["weight"])
    plain, own, control = _ends(last, "weight").transpose(AXIS, ...)
    gains = [_evidence(_less(own, other)).within(-1) for other in (plain, control)]
    kls = [f"{kl.mean():.3f}" for kl in last["ood_kl"]]
    measured = (
        f"BICL falls by {fall:.2f}, against {plain_fall:.2f} in plain training; it ends at "
        f"{_evidence(own).within():.2f}, which is {gains[0]:+.2f} over plain training and "
        f"{gains[1]:+.2f} over the first MLP frozen; OOD KL ends at {kls[1]}, against {kls[0]} and "
        f"{kls[2]}"
    )
    lasting = gains[0].seeds and not plain_fall.value > SHARE_MARGIN
    unless = untestable("BICL doesn't lead and fade in plain training", when=lasting)
    poor = any_poor(last)
    return LASTS.judge(fall, *gains, measured=measured, where=where, unless=unless, poor_fit=poor)
