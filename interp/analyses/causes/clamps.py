"""Which mechanisms need a layer's attention pattern: clamp it, and decompose again."""

from typing import Any

import numpy as np
import xarray as xr

from mixlens.interp.analyses.mechanisms.decomposition import MIN_R2, SPACE, Decomposer, SingleSpace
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
from mixlens.interp.stats.bootstrap import Array
from mixlens.models.forward.patterns import PatternName
from mixlens.tasks.task import Task, require_discrete

# Of a smaller weight, the share that is kept is noise.
_LEAST_WEIGHT = 0.05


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
    options: Any = {"space": space, "mechanisms": mechanisms, "positions": positions}

    def prepare(own: Task | None) -> Analysis:
        base = Decomposer(task_or_default(task, own), n_sequences=n_sequences, seed=seed, **options)
        [fit] = base.fits
        if pattern == "induction":
            require_discrete(
                "the pattern induction", fit.data.batch, "use uniform or previous_token"
            )

        def analyse(intact: Any) -> xr.Dataset:
            layers = sorted({head.layer for head in heads(Caller(intact).backend.cfg)})
            clamped = [Clamp(f"{layer}.*", pattern=pattern).apply(intact) for layer in layers]
            callers = (Caller(each, onto=fit.data.device) for each in (intact, *clamped))
            moments = [fit.moments(base.fitted.predictions(caller)) for caller in callers]

            def statistic(counts: Array) -> Array:
                """`[resample, as fitted or as a share, 1 + layer, mechanism + 1]`; R² is last."""
                solved = np.stack([fit.solve(each, counts) for each in moments], axis=1)
                return np.stack([solved, solved / solved[:, :1].clip(min=1e-9)], axis=1)

            fits, dims = (
                bootstrap.estimate(statistic, n_sequences, seed=seed),
                ["layer", "mechanism"],
            )
            weight, r2 = fits.at(np.s_[0, 0, :-1]), fits.at(np.s_[0, 1:, -1])
            known = np.where(weight.value >= _LEAST_WEIGHT, 1, np.nan)
            variables = fits.at(np.s_[0, 1:, :-1]).variables("weight_after", dims)
            variables |= fits.at(np.s_[1, 1:, :-1]).mapped(known.__mul__).variables("kept", dims)
            variables |= weight.variables("weight", ["mechanism"])
            variables |= fits.at((0, 0, -1)).variables("r2") | r2.variables("r2_after", ["layer"])
            poor = np.minimum(r2.value, fits.value[0, 0, -1]) < MIN_R2
            variables["poor_fit"] = "layer", poor
            notes = base.confusions(fit) + [
                f"the mechanisms are a poor fit to the model (R² is below {MIN_R2}) before or after "
                "some clamps: don't read the weights that poor_fit marks as a mechanism"
            ] * bool(poor.any())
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
