"""The regression of predictions on the mechanisms' outputs."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mixlens.interp.analyses.mechanisms.outputs import MechanismData
from mixlens.interp.stats.bootstrap import Array
from mixlens.interp.stats.simplex import confounded, nearest_blend

_ALL = slice(None)


@dataclass(frozen=True)
class Fit:
    """Least squares on the simplex, in logit or in probability space."""

    data: MechanismData
    space: str
    epsilon: float

    def coordinates(
        self, log_probs: Float[Tensor, "*shape scored"]
    ) -> Float[Tensor, "*shape scored"]:
        """Centred, so that the uniform distribution is the origin."""
        values = log_probs.double()
        values = values.clamp(min=np.log(self.epsilon)) if self.space == "logit" else values.exp()
        # A product is several times as fast as a mean over a short last axis.
        return values - (values @ values.new_ones(values.shape[-1], 1)) / values.shape[-1]

    def blend(self, weights: Array, outputs: Tensor) -> Float[Tensor, "batch pos scored"]:
        """The log-probabilities of the mechanisms' `outputs`, mixed in this space."""
        w = torch.tensor(weights, dtype=outputs.dtype).to(outputs.device)
        if self.space == "logit":
            floored = outputs.clamp(min=np.log(self.epsilon))
            return torch.log_softmax(torch.tensordot(w, floored, 1), -1)
        return torch.log(torch.tensordot(w, outputs.exp(), 1))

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

    def weights(self, predicted: Tensor) -> Array:
        everything = np.ones((1, len(predicted)))
        weights: Array = self.solve(self.moments(predicted), everything)[0, :-1]
        return weights

    def _flat(self, log_probs: Tensor, rows: Tensor | slice = _ALL) -> Tensor:
        return (self.coordinates(log_probs) * self.data.counted_on_device[rows][..., None]).flatten(
            1
        )
