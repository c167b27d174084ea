"""A blend of mechanisms in which each may be more or less confident than its formula.

A mechanism p at sharpness s is softmax(s · log p). In probability space each mechanism has its own
sharpness. In logit space only the product of a weight and a sharpness shows in the predictions, so
all mechanisms share one sharpness, and the weights are their shares of the blend. The same holds
for real-valued predictions, which a sharpness multiplies.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mixlens.interp.analyses.mechanisms.outputs import MechanismData
from mixlens.interp.stats.bootstrap import Array, Estimate
from mixlens.interp.stats.jackknife import cautious_estimate
from mixlens.interp.stats.simplex import nearest_blend

LOWEST, HIGHEST = 1 / 8, 8.0
# The sharpness of a mechanism with less weight than this has no meaning, and is reported as NaN.
_PRESENT = 0.01
_MOST_STEPS = 40
_TOLERANCE = 2e-3
# The largest factor by which a sharpness changes in one step of the fit, and in a resample.
_REACH, _RESAMPLE_REACH = 2.0, 4.0
# Stands for the logarithm of 0, whose product with a probability of 0 must be 0.
_IMPOSSIBLE = -700.0
# Arithmetic on probabilities much below exp(_NEGLIGIBLE) is slow in single precision.
_NEGLIGIBLE = -50.0


class Sharpened(NamedTuple):
    """`weight` ends with that of the uniform distribution, which has no `sharpness`."""

    weight: Array
    sharpness: Array
    error: float
    """The squared error as a share of the uniform distribution's, which is 1 − R²."""
    fixed_error: float = np.nan
    """The same on the same positions, with every sharpness at 1."""

    def reported(self, sharpness: Array) -> Array:
        return np.append(np.where(self.weight[:-1] >= _PRESENT, sharpness, np.nan), np.nan)


def sharpened(data: MechanismData, sharpness: Array) -> MechanismData:
    """The same data, with each mechanism at its sharpness."""
    factors = torch.tensor([*sharpness, 1.0], dtype=data.outputs.dtype).to(data.device)[
        :, None, None, None
    ]
    return replace(data, outputs=data.output.scaled(data.outputs, factors))


@dataclass(frozen=True)
class SharpnessFit:
    """Least squares over weights and sharpnesses, by Gauss-Newton steps from a sharpness of 1.

    Attributes:
        logits: the mechanisms', with a largest of 0 at each position; or their real-valued predictions.
        places: the sequence and the column of each position that is fitted, sorted by sequence.
    """

    logits: Float[Tensor, "mechanism scored place"]
    places: tuple[Tensor, Tensor]
    space: str
    epsilon: float

    @classmethod
    def of(
        cls, data: MechanismData, space: str, epsilon: float, places: Tensor | None = None
    ) -> "SharpnessFit":
        """On all counted positions, or on `places`, which are `[place, 2]`."""
        rows, columns = (data.counted.nonzero() if places is None else places).T
        outputs = data.outputs[:-1, rows, columns].mT.contiguous()
        if not data.output.real:
            outputs = (outputs - outputs.amax(dim=1, keepdim=True)).clamp(min=_IMPOSSIBLE)
        return cls(outputs, (rows.to(data.device), columns.to(data.device)), space, epsilon)

    def __call__(self, predicted: Float[Tensor, "batch pos scored"]) -> Sharpened:
        target = self._target(predicted)

        def at(sharpness: Array) -> tuple[Sharpened, Array]:
            gram = _gram(self._columns(sharpness, target))[None]
            weights, error = _blend(gram, np.eye(len(sharpness), gram.shape[-1])[None])
            return Sharpened(weights[0], sharpness, float(error[0])), gram

        (best, gram), reach = at(np.ones(len(self.logits))), _REACH
        fixed_error = best.error
        for _ in range(_MOST_STEPS):
            weights, sharpness = (x[0] for x in self._step(gram, best.sharpness, reach))
            if (weights[:-1] * abs(np.log(sharpness / best.sharpness))).max() < _TOLERANCE:
                break
            trial, trial_gram = at(sharpness)
            if self.space != "probability" or trial.error < best.error:
                best, gram = trial, trial_gram
            else:
                reach = np.exp(abs(np.log(sharpness / best.sharpness)).max() / 3)
        return best._replace(fixed_error=fixed_error)

    def intervals(
        self, fit: Sharpened, predicted: Tensor, seed: int
    ) -> tuple[Estimate, Estimate, Estimate]:
        """The weights, sharpnesses and R². Each resample of sequences takes one step from `fit`."""
        columns = self._columns(fit.sharpness, self._target(predicted))
        sizes = torch.bincount(self.places[0].cpu(), minlength=len(predicted)).tolist()
        grams = np.stack([_gram(part) for part in columns.split(sizes, dim=-1)])
        n = len(fit.sharpness)

        def statistic(counts: Array) -> Array:
            gram = np.tensordot(counts, grams, axes=1)
            _, error = _blend(gram, np.eye(n, gram.shape[-1])[None])
            return np.column_stack([*self._step(gram, fit.sharpness, _RESAMPLE_REACH), 1 - error])

        _, low, high = cautious_estimate(statistic, len(predicted), seed=seed)
        value = np.array([*fit.weight, *fit.sharpness, 1 - fit.error])
        every = Estimate(value, np.minimum(low, value), np.maximum(high, value))
        sharpness = every.at(np.s_[n + 1 : -1])
        # An end that is as far as one step can go says only that the data don't bound it.
        sharpness.low[sharpness.low < 1.001 * fit.sharpness / _RESAMPLE_REACH] = LOWEST
        sharpness.high[sharpness.high > 0.999 * fit.sharpness * _RESAMPLE_REACH] = HIGHEST
        shares = every.mapped(lambda share: share.clip(0, 1))
        return shares.at(np.s_[: n + 1]), sharpness.mapped(fit.reported), shares.at(-1)

    def _target(self, predicted: Tensor) -> Float[Tensor, "scored place"]:
        values = predicted[self.places].T.contiguous()
        if self.space == "prediction":
            return values
        return values.clamp(min=np.log(self.epsilon)) if self.space == "logit" else values.exp()

    def _columns(self, sharpness: Array, target: Tensor) -> Float[Tensor, "column scored place"]:
        """Each mechanism at its sharpness s, then s times each one's derivative, then the target."""
        n = len(sharpness)
        logits = self.logits * torch.tensor(sharpness).to(self.logits)[:, None, None]
        if self.space == "prediction":
            return torch.cat([logits, logits, target[None]])
        columns = target.new_empty(2 * n + 1, *target.shape)
        values, slopes = columns[:n], columns[n:-1]
        p = logits.clamp(min=_NEGLIGIBLE).exp_()
        total = p.sum(dim=1, keepdim=True)
        p /= total
        torch.sub(logits, (p * logits).sum(dim=1, keepdim=True), out=slopes)
        if self.space == "logit":
            torch.sub(logits, total.log(), out=values)
            slopes *= values > np.log(self.epsilon)
            values.clamp_(min=np.log(self.epsilon))
        else:
            values.copy_(p)
            slopes *= p
        columns[-1] = target
        return columns.sub_(columns.mean(dim=1, keepdim=True))

    def _step(self, gram: Array, sharpness: Array, reach: float) -> tuple[Array, Array]:
        """The best weights and sharpnesses, `[problem, mechanism]`, if outputs were linear in s."""
        n = len(sharpness)
        values, slopes = np.eye(n, 2 * n + 1), np.eye(n, 2 * n + 1, k=n)
        if self.space != "probability":
            # The uniform distribution is the origin, so a blend of longer vectors has a free scale.
            shares = reach * _blend(gram, reach * values[None])[0][:, :-1]
            total = shares.sum(axis=1, keepdims=True)
            size = np.einsum("pi,pij,pj->p", shares, gram[:, :n, :n], shares)
            growth = np.einsum("pi,pij,pj->p", shares, gram[:, :n, n:-1], shares)
            # At the floor, logits grow more slowly than the sharpness does.
            rate = (growth / size.clip(min=1e-300)).clip(0.2, 1)[:, None]
            wanted = sharpness * (total ** (1 / rate)).clip(max=reach)
            weights = shares / total.clip(min=1e-300) * (wanted / LOWEST).clip(max=1)
            return np.column_stack([weights, 1 - weights.sum(axis=1)]), wanted.clip(LOWEST, HIGHEST)
        # A mechanism anywhere between two sharpnesses is a blend of the two ends.
        ends = np.stack([sharpness / reach, sharpness * reach]).clip(LOWEST, HIGHEST)
        basis = np.concatenate([values + (end / sharpness - 1)[:, None] * slopes for end in ends])
        blend = _blend(gram, basis[None])[0]
        pairs = blend[:, :-1].reshape(-1, 2, n)
        weights = pairs.sum(axis=1)
        moved = (pairs * ends).sum(axis=1) / weights.clip(min=1e-300)
        return np.column_stack([weights, blend[:, -1]]), np.where(weights > 1e-6, moved, sharpness)


def _gram(columns: Float[Tensor, "column scored place"]) -> Array:
    flat = columns.flatten(1).double()
    if flat.device.type == "cpu":  # numpy computes only half of a symmetric product
        array: Array = flat.numpy()
        return array @ array.T
    return (flat @ flat.T).cpu().numpy()


def _blend(gram: Array, basis: Array) -> tuple[Array, Array]:
    """Fit the last column with the combinations of columns in `basis`, and the uniform distribution.

    Returns:
        The weights, and the squared error as a share of the uniform distribution's.
    """
    basis = np.concatenate([basis, np.zeros_like(basis[:, :1])], axis=1)
    products, norm = basis @ gram, gram[:, -1, -1]
    weights, error = nearest_blend(products @ basis.swapaxes(1, 2), products[..., -1], norm)
    return weights, np.where(norm > 1e-12, error / norm.clip(min=1e-12), 0.0)
