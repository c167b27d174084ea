"""Which mechanisms need a layer's attention pattern: clamp it, and decompose again."""

from typing import Any

import numpy as np
import xarray as xr

from mixlens.interp.analyses.mechanisms.blend import Blend, allowing_for_confounds
from mixlens.interp.analyses.mechanisms.decomposition import (
    MIN_R2,
    POOR_FIT,
    SPACE,
    Decomposer,
    SingleSpace,
)
from mixlens.interp.analyses.mechanisms.fit import Fit
from mixlens.interp.analyses.mechanisms.outputs import Mechanisms
from mixlens.interp.inputs.options import N_SEQUENCES, Seed, SeveralSequences
from mixlens.interp.inputs.parts import heads
from mixlens.interp.inputs.positions import Positions
from mixlens.interp.interventions.clamp import Clamp
from mixlens.interp.lifting.declaring import analysis
from mixlens.interp.lifting.lift import Analysis, Source, lift, task_or_default
from mixlens.interp.predictors.calling import Caller
from mixlens.interp.results.provenance import make_result
from mixlens.interp.stats import bootstrap
from mixlens.interp.stats.bootstrap import Array, Estimate
from mixlens.models.forward.patterns import PatternName
from mixlens.tasks.task import Task, require_discrete

# Of a smaller weight, the share that is kept is noise.
_LEAST_WEIGHT = 0.05


def _after_clamps(
    fit: Fit, intact: Blend, clamped: list[Blend], seed: int
) -> tuple[Estimate, Estimate, Estimate]:
    """The weights `[layer, mechanism]`, R² `[layer]`, and the share of each weight that is kept."""

    def statistic(counts: Array) -> Array:
        after = np.stack([blend.solve(counts) for blend in clamped], axis=1)
        before = intact.solve(counts)[:, None, :-1]
        with np.errstate(divide="ignore", invalid="ignore"):
            kept = (after[..., :-1] @ fit.together) / (before @ fit.together)
        return np.concatenate([after, kept], axis=-1)

    fits, n = bootstrap.estimate(statistic, len(fit.gram), seed=seed), len(fit.together)
    weight = allowing_for_confounds(fits.at(np.s_[:, :n]), fit)
    return weight, fits.at(np.s_[:, n]), fits.at(np.s_[:, n + 1 :])


@analysis()
def clamp_layers(
    model: Source,
    task: Task | None = None,
    *,
    pattern: PatternName = "uniform",
    space: SingleSpace = SPACE,
    mechanisms: Mechanisms = None,
    positions: Positions = None,
    n_sequences: SeveralSequences = N_SEQUENCES,
    seed: Seed = 0,
) -> xr.Dataset:
    """Clamp the attention of each layer in turn, and `decompose` again.

    Args:
        pattern: how all of the layer's heads attend, as in `Clamp`.

    Returns:
        The intact `weight[mechanism]` and `r2`. Under each clamp, `weight_after[layer, mechanism]`
        and `r2_after[layer]`, with the flag `poor_fit` below 0.8. `kept[layer, mechanism]` is
        after / before, with intervals paired by sequence, and NaN for a weight under 0.05.

    Example:
        >>> task = ml.MarkovMixture(n_chains=4, length=48)
        >>> model = ml.circuits.retrieval_model(task)
        >>> result = ml.clamp_layers(model, task, positions="50%:", n_sequences=30)
        >>> round(result["kept"].sel(layer=1, mechanism="BLBA").item(), 2)
        1.0
    """

    def prepare(own: Task | None) -> Analysis:
        base = Decomposer(
            task_or_default(task, own),
            space=space,
            mechanisms=mechanisms,
            positions=positions,
            n_sequences=n_sequences,
            seed=seed,
        )
        [fit] = base.fits
        if pattern == "induction":
            require_discrete(
                "the pattern induction", fit.data.batch, "use uniform or previous_token"
            )

        def analyse(intact: Any) -> xr.Dataset:
            layers = sorted({head.layer for head in heads(Caller(intact).backend.cfg)})
            clamped = [Clamp(f"{layer}.*", pattern=pattern).apply(intact) for layer in layers]
            predicted = base.fitted.predictions(Caller(intact))
            blend = Blend(fit, predicted)
            weight, r2, _, notes = blend.fitted(predicted, base.names, seed)
            blends = [Blend(fit, base.fitted.predictions(Caller(each))) for each in clamped]
            after, r2_after, kept = _after_clamps(fit, blend, blends, seed)
            known = np.where(fit.together @ weight.value >= _LEAST_WEIGHT, 1, np.nan)
            dims, poor = ["layer", "mechanism"], np.minimum(r2_after.value, r2.value) < MIN_R2
            variables = after.variables("weight_after", dims)
            variables |= kept.mapped(lambda share: share * known).variables("kept", dims)
            variables |= weight.variables("weight", ["mechanism"])
            variables |= r2.variables("r2") | r2_after.variables("r2_after", ["layer"])
            variables["poor_fit"] = "layer", poor
            if poor.any():
                notes.append(
                    f"before or after some clamps {POOR_FIT}: don't take the weights that are "
                    "marked as poor fits for mechanisms that the model runs"
                )
            coords = {
                "layer": layers,
                "mechanism": base.names,
                "space": fit.space,
                "pattern": pattern,
            }
            settings = base.settings
            return make_result("clamp_layers", variables, coords, settings=settings, warnings=notes)

        return analyse

    return lift(model, prepare)
