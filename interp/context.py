"""KL by context length, in and out of distribution, for a predictor and for each mechanism."""

from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from mixlens.interp import intervals
from mixlens.interp.calling import Caller
from mixlens.interp.data import N_SEQUENCES
from mixlens.interp.intervals import Estimate
from mixlens.interp.joining import stack
from mixlens.interp.lift import Analysis, Source, given_or_own, lift
from mixlens.interp.mechanism_data import UNIFORM, MechanismData, Mechanisms, named_mechanisms
from mixlens.interp.positions import Positions, describe, select
from mixlens.interp.results import finished
from mixlens.tasks.storage import describe_task
from mixlens.tasks.task import Task, require_task


def kl_by_context(
    predictor: Source,
    task: Task | None = None,
    *,
    mechanisms: Mechanisms = None,
    positions: Positions = None,
    n_sequences: int = N_SEQUENCES,
    seed: int = 0,
) -> xr.Dataset:
    """KL(truth ‖ ·) after each number of tokens read.

    Returns:
        `kl[data, context]` and `mechanism_kl[data, context, mechanism]`; `data` is "id" or "ood".
    """

    def prepare(own: Task | None) -> Analysis:
        used = require_task(given_or_own(task, own))
        predictors = named_mechanisms(used, mechanisms)
        settings = {"task": describe_task(used), "positions": describe(positions)}
        settings |= {"n_sequences": n_sequences, "seed": seed}
        curves = {}
        for name, sample in (("id", used.sample), ("ood", used.sample_ood)):
            batch = replace(sample(n_sequences, seed=seed), scored_tokens=tuple(used.scored_tokens))
            data = MechanismData.compute(predictors, batch, select(positions, batch.mask))
            curves[name] = data, _curve(data, data.outputs, seed).value

        def analyse(model: Any) -> xr.Dataset:
            caller, results = Caller(model), {}
            for name, (data, of_mechanisms) in curves.items():
                variables = _curve(data, data.predictions(caller), seed).variables(
                    "kl", ["context"]
                )
                variables["mechanism_kl"] = ("context", "mechanism"), of_mechanisms
                context = np.flatnonzero(data.chosen.any(dim=0).numpy()) + 1
                coords = {"context": context, "mechanism": [*predictors, UNIFORM]}
                results[name] = finished("kl_by_context", variables, coords, settings=settings)
            return stack(results, "data", list(results))

        return analyse

    return lift(predictor, prepare)


def _curve(data: MechanismData, predicted: Any, seed: int) -> Estimate:
    return intervals.mean(data.kl_by_position(data.truth, predicted), data.counted, seed=seed)
