"""Where a decomposition fails, as a clue to the mechanism that it lacks."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import xarray as xr

from mixlens.interp.analyses.mechanisms.decomposition import Decomposer, SingleSpace
from mixlens.interp.analyses.mechanisms.outputs import Mechanisms
from mixlens.interp.inputs.options import N_SEQUENCES, Seed, SeveralSequences
from mixlens.interp.inputs.positions import Positions
from mixlens.interp.lifting.declaring import analysis
from mixlens.interp.lifting.lift import Analysis, Source, lift, task_or_default
from mixlens.interp.predictors.calling import Caller
from mixlens.interp.results.provenance import make_result
from mixlens.interp.stats import bootstrap
from mixlens.tasks.task import Task


@analysis()
def residuals(
    predictor: Source,
    task: Task | None = None,
    *,
    space: SingleSpace = "logit",
    mechanisms: Mechanisms = None,
    positions: Positions = None,
    n_sequences: SeveralSequences = N_SEQUENCES,
    seed: Seed = 0,
) -> xr.Dataset:
    """What is left of a predictor after its fit by `decompose`, on held-out sequences.

    Returns:
        `fit_kl_by_position[position]`, KL(predictor ‖ fit); `fit_kl_by_token[token]`, the same by the
        token just read; `residual[token, next]`, the predictor's probability less the fit's.

    Example:
        >>> task = ml.MarkovMixture(4, 3, length=16)
        >>> left = ml.residuals(task.bayes, task, mechanisms=["UICL"], n_sequences=20)
        >>> left["residual"].dims
        ('token', 'next')
    """
    options: Any = {"space": space, "mechanisms": mechanisms, "positions": positions}

    def prepare(own: Task | None) -> Analysis:
        base = Decomposer(task_or_default(task, own), n_sequences=n_sequences, seed=seed, **options)
        data, [fit] = base.held_out, base.fits
        used = data.chosen.any(dim=0)
        tokens = data.batch.tokens[:, used][data.counted].unique()
        places = torch.searchsorted(tokens, data.batch.tokens[:, used]).clamp(max=len(tokens) - 1)
        read = (F.one_hot(places, len(tokens)) * data.counted[..., None]).float().mT
        coords = {"position": np.flatnonzero(used.numpy()), "token": tokens.numpy(), "space": space}
        coords["next"] = list(data.batch.scored_tokens or ())

        def analyse(model: Any) -> xr.Dataset:
            caller = Caller(model)
            blend = fit.blend(fit.weights(base.fitted.predictions(caller)), data.outputs)
            predicted = data.predictions(caller)
            kl, sizes = data.kl_by_position(predicted, blend), read.sum(dim=2)
            by_token = torch.where(read > 0, kl[:, None], 0).sum(dim=2)
            left = bootstrap.mean(read @ (predicted.exp() - blend.exp()), sizes, seed=seed)
            variables = left.variables("residual", ["token", "next"])
            for dim, pair in {"position": (kl, data.counted), "token": (by_token, sizes)}.items():
                variables |= bootstrap.mean(*pair, seed=seed).variables(f"fit_kl_by_{dim}", [dim])
            return make_result("residuals", variables, coords, settings=base.settings)

        return analyse

    return lift(predictor, prepare)
