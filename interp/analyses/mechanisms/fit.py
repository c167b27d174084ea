"""The regression of predictions on the mechanisms' outputs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mixlens.interp.analyses.mechanisms.outputs import MechanismData
from mixlens.interp.stats.bootstrap import Array
from mixlens.interp.stats.simplex import confounded, nearest_blend

_ALL = slice(None)
# As good as no floor, while a probability of 0 still has a finite logarithm.
_LOWEST_FLOOR = 1e-9
# A blend is too flat if stretching it away from the null, by a factor above _LEAST_STRETCH, removes
# _STRETCH_GAIN of its squared error. The demo's checkpoints gain about 0.02 at most.
_LEAST_STRETCH, _STRETCH_GAIN = 1.03, 0.1


@dataclass(frozen=True)
class Fit:
    """Least squares on the simplex, in one of the spaces of the task's output."""

    data: MechanismData
    space: str
    epsilon: float

    def blend(self, weights: Array, outputs: Tensor) -> Float[Tensor, "batch pos scored"]:
        """The mechanisms' `outputs`, mixed in this space."""
        w = torch.tensor(weights, dtype=outputs.dtype).to(outputs.device)
        return self.data.output.blend(w, outputs, self.space, self.epsilon)

    @cached_property
    def design(self) -> Float[Tensor, "batch mechanism entry"]:
        return torch.stack([self._flat(output) for output in self.data.outputs], dim=1)

    @cached_property
    def gram(self) -> Array:
        """Inner products of the mechanisms, for each sequence."""
        return (self.design @ self.design.mT).cpu().numpy()

    @cached_property
    def confounded(self) -> list[list[int]]:
        """The groups of mechanisms that the data can't tell apart."""
        return confounded(self.gram.sum(axis=0))

    @cached_property
    def together(self) -> Array:
        """The symmetric matrix that gives each mechanism the summed weight of its confounded group."""
        together = np.eye(len(self.data.outputs))
        for group in self.confounded:
            together[np.ix_(group, group)] = 1
        return together

    @cached_property
    def with_other_floors(self) -> list["Fit"]:
        """The same fit with ten times the floor, a tenth of it, and next to none."""
        floors = self.epsilon * 10, self.epsilon / 10, min(_LOWEST_FLOOR, self.epsilon / 10)
        return [replace(self, epsilon=floor) for floor in floors]

    def moments(
        self, predicted: Float[Tensor, "batch pos scored"], rows: Tensor | slice = _ALL
    ) -> tuple[Array, Array]:
        """All that the fit needs of a predictor, for each sequence of `rows`: x·y and y·y."""
        y = self._flat(predicted, rows)
        cross, norm = (self.design[rows] @ y[..., None])[..., 0], y.square().sum(dim=1)
        return cross.cpu().numpy(), norm.cpu().numpy()

    def solve(self, moments: tuple[Array, Array], counts: Array) -> Array:
        """The weights and then R², `[resample, mechanism + 1]`."""
        gram, cross, norm = (np.tensordot(counts, x, axes=1) for x in (self.gram, *moments))
        weights, error = nearest_blend(gram, cross, norm)
        r2 = np.where(norm > 1e-12, 1 - error / norm.clip(min=1e-12), 1.0)
        return np.column_stack([weights, r2.clip(min=0)])

    def weights(self, moments: tuple[Array, Array]) -> Array:
        everything = np.ones((1, len(self.gram)))
        weights: Array = self.solve(moments, everything)[0, :-1]
        return weights

    def flatness(self, moments: tuple[Array, Array]) -> Callable[[Array], Array]:
        """A statistic of the sequences that is above 0 if the best blend is too flat for a predictor."""
        weights, (cross, norm) = self.weights(moments), moments
        by_sequence = np.column_stack([self.gram @ weights @ weights, cross @ weights, norm])

        def statistic(counts: Array) -> Array:
            size, overlap, total = (counts @ by_sequence).T
            stretch = np.where(size > 1e-12, overlap / size.clip(min=1e-12), 1)
            gain = (stretch - 1) ** 2 * size / (total - 2 * overlap + size).clip(min=1e-12)
            margin: Array = np.minimum(stretch - _LEAST_STRETCH, gain - _STRETCH_GAIN)
            return margin

        return statistic

    def _flat(self, predicted: Tensor, rows: Tensor | slice = _ALL) -> Tensor:
        points = self.data.output.coordinates(predicted.double(), self.space, self.epsilon)
        return (points * self.data.counted_on_device[rows][..., None]).flatten(1)
