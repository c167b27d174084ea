"""Knockouts that hardly change the predictions, whose intervals need no second run.

Where a model responds linearly to a part, an error in the part's mean moves the effect by the mean
gradient times that error. The effects on single prompts vary by the same product with one prompt's
deviation from the mean, and by more where the gradient varies too. So the means of N sequences add
at most the variance of N prompts, if the prompts are those sequences. Another reference may vary far
more than the prompts do, and all prompts more than one group of them. For a strong part the bound
fails too, and so does the intact model's gradient, which can understate the response tenfold.
"""

from collections.abc import Callable

import numpy as np
import torch
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike
from torch import Tensor

from mixlens.interp.bootstrap import Estimate
from mixlens.interp.calling import Chunk
from mixlens.interp.scoring import normalised
from mixlens.seeds import stream
from mixlens.tasks.task import Batch

SLIGHT = 0.05
_PROMPTS = 32


class Distances:
    """How far each removal moves the predictions, on a sample of the prompts.

    A removal is slight if that is under `SLIGHT` of their mean distance from the null. Each position
    counts in proportion to its own distance, so a large change at a few of them isn't slight.

    It must be so by two measures. KL alone would miss a change behind a saturated softmax, and the
    variance of the logits alone one that is small beside the logits of impossible tokens.
    """

    def __init__(
        self, batch: Batch, chosen: Bool[Tensor, "batch pos"], n_removals: int, seed: int
    ) -> None:
        rows = stream(seed, "slight").permutation(np.flatnonzero(chosen.any(dim=1)))[:_PROMPTS]
        self._batch, self._sampled = batch, torch.zeros_like(chosen)
        self._sampled[rows] = chosen[rows]
        self._sums, self._squares = torch.zeros(2, n_removals, 2)
        self._from_null = torch.zeros(2)

    def for_chunk(
        self, chunk: Chunk, intact: Float[Tensor, "selected vocab"]
    ) -> Callable[[int, Tensor], None]:
        """A function that counts the chunk's logits under the removal with that index."""
        output, sampled = self._batch.output, chunk.take(self._sampled).nonzero()[:, 0]
        before = normalised(intact[sampled], self._batch)
        possible = before.isfinite()

        def distances(after: Tensor) -> Float[Tensor, "2 sampled"]:
            change = (after - before).where(possible, 0)
            if not output.real:
                change -= change.mean(dim=1, keepdim=True)
            return torch.stack([output.divergence(before, after).abs(), change.square().sum(dim=1)])

        def count(index: int, logits: Tensor) -> None:
            moved = distances(normalised(logits[sampled], self._batch))
            self._sums[index] += moved.sum(dim=1)
            self._squares[index] += moved.square().sum(dim=1)

        self._from_null += distances(output.null(before)).sum(dim=1) / self._sampled.sum()
        return count

    @property
    def strong(self) -> list[int]:
        """The indices of the removals that aren't slight."""
        slight = torch.all(self._squares <= SLIGHT * self._from_null * self._sums, dim=1)
        return (~slight).nonzero()[:, 0].tolist()


def with_bound(estimate: Estimate, n_prompts: int, n_reference: int, where: ArrayLike) -> Estimate:
    """Widen an interval over prompts by the most that the reference adds to a slight effect.

    Means from N sequences also bias an effect by 1/N of itself: towards 0 if they are the prompts.
    """
    value, low, high = estimate
    factor = np.sqrt(1 + n_prompts / n_reference)
    with np.errstate(invalid="ignore"):
        bias = abs(value) / (n_reference - 1)
        ends = value - factor * (value - low) - bias, value + factor * (high - value) + bias
    wider = estimate.covering(Estimate(value, *ends))
    return Estimate(value, np.where(where, wider.low, low), np.where(where, wider.high, high))
