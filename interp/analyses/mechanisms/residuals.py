"""Where a decomposition fails, as a clue to the mechanism that it lacks."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import xarray as xr
from torch import Tensor

from mixlens.interp.analyses.mechanisms.blend import Blend
from mixlens.interp.analyses.mechanisms.decomposition import SPACE, Decomposer, SingleSpace
from mixlens.interp.analyses.mechanisms.outputs import MechanismData, Mechanisms
from mixlens.interp.inputs.options import N_SEQUENCES, Seed, SeveralSequences
from mixlens.interp.inputs.positions import Positions
from mixlens.interp.lifting.declaring import analysis
from mixlens.interp.lifting.lift import Analysis, Source, lift, task_or_default
from mixlens.interp.predictors.calling import Caller
from mixlens.interp.results.provenance import make_result
from mixlens.interp.stats import bootstrap
from mixlens.tasks.task import Task

_Grouped = tuple[dict[str, Any], dict[str, Any]]
"""Variables and their coordinates."""


def _by_token(data: MechanismData, predicted: Tensor, blend: Tensor, seed: int) -> _Grouped:
    each = data.batch.tokens[:, data.chosen.any(dim=0)]
    tokens = each[data.counted].unique()
    places = torch.searchsorted(tokens, each).clamp(max=len(tokens) - 1)
    read = (F.one_hot(places, len(tokens)) * data.counted[..., None]).float().mT
    kl = torch.where(read > 0, data.kl_by_position(predicted, blend)[:, None], 0).sum(dim=2)
    left = bootstrap.mean(read @ (predicted.exp() - blend.exp()), read.sum(dim=2), seed=seed)
    variables = left.variables("residual", ["token", "next"])
    variables |= bootstrap.mean(kl, read.sum(dim=2), seed=seed).variables(
        "fit_kl_by_token", ["token"]
    )
    return variables, {"token": tokens.numpy(), "next": list(data.batch.scored_tokens or ())}


def _by_decile(data: MechanismData, predicted: Tensor, blend: Tensor, seed: int) -> _Grouped:
    seen, fitted = (data.output.expected(values[data.counted]) for values in (predicted, blend))
    inside = F.one_hot(fitted.argsort(dim=0).argsort(dim=0) * 10 // len(fitted), 10).float().mT
    empty, rows = inside.new_zeros(len(blend), *inside.shape[1:]), data.counted.nonzero()[:, 0]
    sums, sizes = (empty.index_add(0, rows, x) for x in (inside * (seen - fitted)[:, None], inside))
    variables = bootstrap.mean(sums, sizes, seed=seed).variables("residual", ["decile", "output"])
    return variables, {"decile": np.arange(1, 11), "output": list(data.batch.scored_tokens or ())}


@analysis()
def residuals(
    predictor: Source,
    task: Task | None = None,
    *,
    space: SingleSpace = SPACE,
    mechanisms: Mechanisms = None,
    positions: Positions = None,
    n_sequences: SeveralSequences = N_SEQUENCES,
    seed: Seed = 0,
) -> xr.Dataset:
    """What is left of a predictor after its fit by `decompose`, on held-out sequences.

    Returns:
        `fit_kl_by_position[position]`, KL(predictor ‖ fit); `fit_kl_by_token[token]`, the same by the
        token just read; `residual[token, next]`, the predictor's probability less the fit's.
        Real-valued data have no tokens to group by. There `residual[decile, output]` is the prediction
        less the fit, within each tenth of the fitted values from the lowest, 1, to the highest, 10.

    Example:
        >>> task = ml.MarkovMixture(4, 3, length=16)
        >>> left = ml.residuals(task.bayes, task, mechanisms=["UICL"], n_sequences=20)
        >>> left["residual"].dims
        ('token', 'next')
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
        data, [fit] = base.held_out, base.fits
        scored = np.flatnonzero(data.chosen.any(dim=0).numpy())
        grouped = _by_decile if data.output.real or data.batch.tokens.ndim == 3 else _by_token

        def analyse(model: Any) -> xr.Dataset:
            caller = Caller(model)
            blend = Blend(fit, base.fitted.predictions(caller)).on(data)
            predicted = data.predictions(caller)
            variables, coords = grouped(data, predicted, blend, seed)
            kl = bootstrap.mean(data.kl_by_position(predicted, blend), data.counted, seed=seed)
            variables |= kl.variables("fit_kl_by_position", ["position"])
            coords |= {"position": scored, "space": fit.space}
            return make_result("residuals", variables, coords, settings=base.settings)

        return analyse

    return lift(predictor, prepare)
