"""What the Markov paper says of its variants, each against the case "base" of the same study."""

from collections.abc import Iterator

import numpy as np
import xarray as xr

from mixlens.interp.analyses.mechanisms.boundaries import leads
from mixlens.interp.results.axes import diversity_axis, diversity_names, in_space, run_axes, slices
from mixlens.interp.results.timeline import first_step, last_checkpoint
from mixlens.interp.stats.verdicts import above, below, unanimous, verdict_of
from mixlens.studies.claims.finding import Finding, finding, seed_mean

AXIS, BASE = "variant", "base"
_RETRIEVAL = {
    "narrow-mlp": ("A narrow MLP suppresses BLBA", below),
    "transition-tokens": ("With transition tokens BLBA reaches to more chains", above),
}


def variant_findings(result: xr.Dataset) -> Iterator[Finding]:
    y = diversity_axis(result)
    if AXIS not in result.dims or BASE not in result[AXIS] or y not in diversity_names(result):
        return
    if not {"BLBA", "BICL"} <= set(result["mechanism"].values):
        return
    others = [axis for axis in run_axes(result) if axis not in (AXIS, y)]
    for where, part in slices(in_space(result, None), others):
        last = last_checkpoint(part, "r2")
        shape = leads(last.isel({y: 0}), "BLBA") & leads(last.isel({y: -1}), "BICL")
        weight = last["weight"].sel(mechanism="BLBA").mean(y)
        onset = xr.ufuncs.log(first_step(leads(part, "BLBA")).clip(min=1))
        for name in (name for name in part[AXIS].values.tolist() if name != BASE):
            own, base = {AXIS: name}, {AXIS: BASE}
            change = seed_mean(weight.sel(own) - weight.sel(base))
            moved = f"the final BLBA weight, averaged over {y}, changes by {change:+.2f}"
            whole = last["r2"].isel({y: [0, -1]}).notnull().all(y).sel(own).values.reshape(-1)
            kept = shape.sel(own).values.reshape(-1)[whole].tolist()
            yield finding(
                f"The diagram keeps its shape with {name}: BLBA wins with few chains, BICL with many",
                f"in {sum(kept)} of {len(kept)} seeds; {moved}",
                unanimous(map(verdict_of, kept)),
                where,
            )
            if name in _RETRIEVAL:
                claim, compare = _RETRIEVAL[name]
                yield finding(claim, moved, compare(change, 0), where)
            if name == "transition-tokens":
                ratio = seed_mean((onset.sel(own) - onset.sel(base)).mean(y)).mapped(np.exp)
                claim = "With transition tokens BLBA comes sooner"
                sooner = f"where it leads in both, it first does after {ratio:.2f} times the steps"
                yield finding(claim, sooner, below(ratio, 1), where)
