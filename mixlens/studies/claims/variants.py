"""What the Markov paper says of its variants, each against the case "base" of the same study."""

from collections.abc import Iterator

import numpy as np
import xarray as xr

from mixlens.interp.analyses.mechanisms.boundaries import leads
from mixlens.interp.results.axes import in_space
from mixlens.interp.results.timeline import first_step, last_checkpoint
from mixlens.interp.stats.verdicts import Rule
from mixlens.studies.claims.conditions import conditions, diversity_of, of_first_order
from mixlens.studies.claims.evidence import evidence
from mixlens.studies.claims.finding import (
    SHARE_MARGIN,
    Finding,
    any_poor,
    at_a_limit,
    claim,
    untestable,
)

AXIS, BASE = "variant", "base"
_CHANGE = "the change from the base in BLBA's final weight, averaged over the numbers of chains,"

BLBA_LEADS = Rule(
    "BLBA's final lead in weight with the fewest chains", above=SHARE_MARGIN, each_seed=True
)
BICL_LEADS = Rule(
    "BICL's final lead in weight with the most chains", above=SHARE_MARGIN, each_seed=True
)
SAME_SHAPE = claim(
    "The diagram keeps its shape with {variant}: BLBA wins with few chains, BICL with many",
    BLBA_LEADS,
    BICL_LEADS,
)
SUPPRESSED = claim("A narrow MLP suppresses BLBA", Rule(_CHANGE, below=-SHARE_MARGIN))
FURTHER = claim(
    "With transition tokens BLBA reaches to more chains", Rule(_CHANGE, above=SHARE_MARGIN)
)
SOONER = claim(
    "With transition tokens BLBA comes sooner",
    Rule("the step at which BLBA first leads, as a share of that in the base,", below=0.9),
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
