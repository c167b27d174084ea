"""Which statistic of the context a model still reads after each knockout of `attribute`."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mixlens.interp.analyses.algorithms.statistics_fitting import (
    MAX_NOISE,
    NONE_OF_THESE,
    NOTHING,
    UNIFORM_KL,
    Reading,
    StatisticsFitter,
)
from mixlens.interp.analyses.algorithms.statistics_fitting import MIN_R2 as SUFFICIENT_R2
from mixlens.interp.analyses.algorithms.statistics_inputs import Statistics
from mixlens.interp.analyses.mechanisms.decomposition import MIN_R2, Decomposer
from mixlens.interp.analyses.mechanisms.outputs import scored_positions
from mixlens.interp.inputs.batches import scored_by
from mixlens.interp.inputs.options import N_SEQUENCES
from mixlens.interp.interventions.cutting import Removal
from mixlens.interp.interventions.experiment import Experiment
from mixlens.interp.interventions.prompts import AblationOptions
from mixlens.interp.predictors.calling import Chunk
from mixlens.interp.predictors.scoring import normalised
from mixlens.interp.stats.bootstrap import Estimate
from mixlens.tasks.task import require_size

# A large statistic is fitted worse than a small one on a small sample, so the small one would be
# named. The sample has at least N_SEQUENCES sequences and this many scored positions.
_FEWEST_POSITIONS = 2048
# Two draws of a random ablation are enough to tell its noise from the rest.
_DRAWS = 2
# Short of sufficing, the smallest statistic is named whose R² is within _NEAR_BEST of the best,
# unless the intervals leave room for another to be _FAR_BETTER.
_NEAR_BEST, _FAR_BETTER = 0.02, 0.05

UNKNOWN = "unknown"


class Described(NamedTuple):
    """A statistic's name, and its held-out R² with both ends of the interval."""

    reads: str = ""
    r2: Sequence[float] = (math.nan,) * 3


class KnockoutReader:
    """Keeps a few of each knocked-out model's predictions, and names the statistic behind them.

    Attributes:
        shares_sample: whether the sequences that the weights are fitted on are enough. Then `keep`
            can take the predictions that are made for those. Otherwise `predictions` makes its own.
    """

    def __init__(self, base: Decomposer, statistics: Statistics) -> None:
        task, batch, chosen = base.task, base.fitted.batch, base.fitted.chosen
        n = max(N_SEQUENCES, math.ceil(_FEWEST_POSITIONS * len(batch) / int(chosen.sum())))
        self.shares_sample = n <= len(batch)
        if not self.shares_sample:
            batch = scored_by(task, task.sample(n, seed=base.seed))
            chosen = scored_positions(batch, base.positions)
        self._batch, self._width = batch, len(task.scored_tokens)
        self._fitter = StatisticsFitter(task, batch, chosen, statistics, seed=base.seed)
        kept = self._fitter.chosen
        self._point = kept.flatten().cumsum(0).view_as(kept) - 1

    def empty(self, knockouts: int, draws: int) -> Float[Tensor, "knockout draw point scored"]:
        shape = knockouts, min(draws, _DRAWS), int(self._fitter.chosen.sum()), self._width
        require_size("the predictions of all knockouts", math.prod(shape))
        return torch.zeros(shape, dtype=torch.float32)

    def keep(
        self,
        into: Float[Tensor, "draw point scored"],
        draw: int,
        chunk: Chunk,
        predicted: Float[Tensor, "selected scored"],
    ) -> None:
        if draw < len(into):
            kept = chunk.take(self._fitter.chosen)
            into[draw, chunk.take(self._point)[kept]] = self._batch.output.expected(predicted[kept])

    def predictions(
        self, model: Any, options: AblationOptions, removals: list[Removal]
    ) -> Float[Tensor, "knockout draw point scored"]:
        """After each removal, on the reader's own sample, which also gives the means and donors."""
        options = replace(options, draws=min(options.draws, _DRAWS))
        experiment = Experiment(model, options, self._batch, removals)
        kept = self.empty(len(removals), len(experiment.draws))
        for intact, ablated in experiment.run(self._batch, self._fitter.chosen, removals):
            for index, draw, logits in ablated:
                self.keep(kept[index], draw, intact.chunk, normalised(logits, self._batch).float())
        return kept

    def __call__(self, draws: Float[Tensor, "draw point scored"]) -> Described:
        if self._fitter.kl_from_null(draws) < UNIFORM_KL:
            return Described(NOTHING)
        placed = draws.new_zeros(len(draws), *self._fitter.chosen.shape, self._width)
        placed[:, self._fitter.chosen] = draws
        reading = self._fitter.read(placed[0], repeated=placed[1] if len(draws) > 1 else None)
        return describe_reading(reading)


def describe_reading(reading: Reading) -> Described:
    """The statistic that suffices, or else the one that mostly does, if the sample can tell."""
    r2, reads = np.nan_to_num(reading.r2.value), reading.reads
    if reads not in (*reading.names, NONE_OF_THESE):
        return Described(reads)
    index = int((r2 >= r2.max() - _NEAR_BEST).argmax())
    # A large statistic that just passes the bar isn't named over a small one that just misses it.
    if reads != NONE_OF_THESE and r2[index] >= SUFFICIENT_R2:
        index = reading.names.index(reads)
    elif (
        r2[index] >= MIN_R2
        and reading.best_r2.high <= r2[index] + _FAR_BETTER
        and reading.noise.value <= MAX_NOISE
    ):
        reads = f"mostly {reading.names[index]}"
    else:
        # More sequences might yet fit it, so this is weaker than "none of these".
        index, reads = int(r2.argmax()), UNKNOWN
    return Described(reads, [float(x) for x in reading.r2.at(index)])


def reads_variables(described: Sequence[Described], index: Any, dims: list[str]) -> dict[str, Any]:
    r2 = Estimate(*np.array([each.r2 for each in described]).T).at(index)
    reads = np.array([each.reads for each in described])[index]
    return {"reads_after": (dims, reads), **r2.variables("reads_r2", dims)}
