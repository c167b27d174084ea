"""Verdicts across seeds."""

from typing import Any

import numpy as np
import xarray as xr

from mixlens.errors import MixlensError
from mixlens.interp.circuits.hypotheses.checking import ALPHA, HAS_ROLE
from mixlens.interp.results.axes import seed_axes
from mixlens.interp.results.provenance import provenance, with_provenance
from mixlens.interp.results.timeline import finished_only
from mixlens.interp.stats.verdicts import above, all_of, below, over_seeds, unanimous


def across_seeds(result: xr.Dataset) -> xr.Dataset:
    """What `check` on a sweep says of models trained this way, with the seed as the unit.

    Each criterion gets Student's interval for its mean over the seeds. A hypothesis is supported if
    all of those meet their margins and no seed refutes it, and refuted if one of them fails or every
    seed refutes it. One seed is inconclusive. So is a ratio that an empty circuit worse than chance
    inflates in some seed, unless that seed supports the claim when measured from chance.

    Args:
        result: what `check` returned for a sweep with a seed axis.

    Returns:
        `verdict`, `seeds`, `seeds_supported`, `seeds_refuted` and `value[criterion]`.

    Example:
        >>> model, task = ml.circuits.induction_model(), ml.MarkovMixture(n_states=4, length=24)
        >>> import xarray as xr
        >>> claim = ml.circuits.Attends("0.0", "previous_token")
        >>> runs = [ml.circuits.check(claim, model, task, n_sequences=20, seed=s) for s in (0, 1)]
        >>> sweep = xr.concat(runs, "seed").assign_coords(seed=[0, 1])  # as from a sweep
        >>> ml.circuits.across_seeds(sweep)["seeds_supported"].item()
        2
    """
    is_check = isinstance(result, xr.Dataset) and "outcome" in result
    if not is_check or not (seeds := seed_axes(result["verdict"])):
        raise MixlensError("across_seeds needs the result of check on a sweep with a seed axis")
    result = finished_only(result)
    claims = result.sizes.get("hypothesis", 1) * result.sizes.get("step", 1)
    alpha = provenance(result).get("settings", {}).get("alpha", ALPHA) / claims
    # How many heads a role has is no effect to average: a seed without any is refuted.
    outcome = result.get("against_chance", result["verdict"].where(False, ""))
    result = result.assign(inflated=outcome.isin(["refuted", "inconclusive"]))
    pooled = result[["verdict", "inflated", "value", "margin", "must_be"]].stack(run=seeds)
    pooled = pooled.drop_sel(criterion=HAS_ROLE, errors="ignore")

    def pool(
        verdicts: Any, inflated: Any, values: Any, margins: Any, sides: Any
    ) -> tuple[Any, ...]:
        ran = verdicts != ""
        asked = (sides[:, ran] != "").any(axis=1)
        means, outcomes = np.full((3, len(values)), np.nan), []
        for index in np.flatnonzero(asked):
            each, run = values[index, ran], (sides[index] != "").argmax()
            means[:, index] = estimate = over_seeds(each, alpha / asked.sum())
            side = above if sides[index, run] == "above" else below
            outcomes.append(side(estimate, margins[index, run]))
        supported, refuted = ((verdicts == word).sum() for word in ("supported", "refuted"))
        outcomes += [unanimous(verdicts[ran]) if ran.sum() > 1 else "inconclusive"] * bool(refuted)
        outcomes += ["inconclusive"] * bool(inflated[ran].any())
        decided = all_of(outcomes) if supported or refuted else "inconclusive" if ran.any() else ""
        return decided, ran.sum(), supported, refuted, *means

    arrays = xr.apply_ufunc(
        pool,
        *pooled.values(),
        input_core_dims=[["run"], ["run"], *[["criterion", "run"]] * 3],
        output_core_dims=[[]] * 4 + [["criterion"]] * 3,
        output_dtypes=[object, int, int, int, float, float, float],
        vectorize=True,
    )
    names = ["seeds", "seeds_supported", "seeds_refuted", "value", "value_low", "value_high"]
    variables = {"verdict": arrays[0].astype(str), **dict(zip(names, arrays[1:], strict=True))}
    return with_provenance(xr.Dataset(variables, attrs=result.attrs), analysis="across_seeds")
