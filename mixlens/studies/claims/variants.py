"""What the Markov paper says of its variants, each against the case "base" of the same study."""

from collections.abc import Iterator

import numpy as np
import xarray as xr

from mixlens.interp.results.axes import DIVERSITY_AXES, diversity_axis, in_space, run_axes, slices
from mixlens.interp.results.timeline import at_end, first_step
from mixlens.studies.claims.finding import Finding, Measured, unanimous

AXIS, BASE = "variant", "base"
_RETRIEVAL = {
    "narrow-mlp": ("A narrow MLP suppresses BLBA", -1),
    "transition-tokens": ("With transition tokens BLBA reaches to more chains", 1),
}


def variant_findings(result: xr.Dataset) -> Iterator[Finding]:
    y = diversity_axis(result)
    if AXIS not in result.dims or BASE not in result[AXIS] or y not in DIVERSITY_AXES:
        return
    if not {"BLBA", "BICL"} <= set(result["mechanism"].values):
        return
    others = [axis for axis in run_axes(result) if axis not in (AXIS, y)]
    for where, part in slices(in_space(result, None), others):
        known = part["r2"].notnull()
        leads = {name: (part["leader"] == name) & part["explained"] for name in ("BLBA", "BICL")}
        ends = {name: at_end(flag, known) for name, flag in leads.items()}
        shape = (ends["BLBA"].isel({y: 0}) == 1) & (ends["BICL"].isel({y: -1}) == 1)
        weight = at_end(part["weight"].sel(mechanism="BLBA"), known).mean(y)
        onset = xr.ufuncs.log(first_step(leads["BLBA"]).clip(min=1))
        for name in (name for name in part[AXIS].values.tolist() if name != BASE):
            own, base = {AXIS: name}, {AXIS: BASE}
            change = Measured.over_seeds(weight.sel(own) - weight.sel(base))
            moved = f"the final BLBA weight, averaged over {y}, changes by {change:+.2f}"
            whole = (ends["BLBA"].isel({y: [0, -1]}).notnull().all(y)).sel(own).values.reshape(-1)
            kept = shape.sel(own).values.reshape(-1)[whole].tolist()
            yield Finding(
                f"The diagram keeps its shape with {name}: BLBA wins with few chains, BICL with many",
                f"in {sum(kept)} of {len(kept)} seeds; {moved}",
                unanimous(kept),
                where,
            )
            if name in _RETRIEVAL:
                claim, sign = _RETRIEVAL[name]
                yield Finding(claim, moved, change.above(0) if sign > 0 else change.below(0), where)
            if name == "transition-tokens":
                ratio = Measured.over_seeds((onset.sel(own) - onset.sel(base)).mean(y)).mapped(
                    np.exp
                )
                measured = (
                    f"where it leads in both, it first does after {ratio:.2f} times the steps"
                )
                yield Finding(
                    "With transition tokens BLBA comes sooner", measured, ratio.below(1), where
                )
