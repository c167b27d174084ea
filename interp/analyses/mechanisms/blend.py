"""One predictor's weights, with their intervals, as every analysis that decomposes reports them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Float
from torch import Tensor

from mixlens.interp.analyses.mechanisms.fit import Fit
from mixlens.interp.analyses.mechanisms.outputs import MechanismData
from mixlens.interp.analyses.mechanisms.sharpness import Sharpened, SharpnessFit, sharpened
from mixlens.interp.stats import bootstrap
from mixlens.interp.stats.bootstrap import Array, Estimate
from mixlens.interp.stats.jackknife import cautious_estimate

Scale = Literal["auto", "fixed", "free"]

_EPSILON_SHIFT = 0.05


class Fitted(NamedTuple):
    """A blend's numbers. `sharpness` is None where the mechanisms were taken as they are."""

    weight: Estimate
    r2: Estimate
    sharpness: Estimate | None
    warnings: list[str]


class Blend:
    """The blend of mechanisms that is nearest to one predictor.

    Weights that sum to 1 can't make a blend more confident than its mechanisms, so an overconfident
    predictor would get weight on whichever mechanism is sharpest. With `scale="auto"` the sharpness
    is fitted too in that case. Logit space is the Markov paper's method, which has no such step.

    Attributes:
        fit: the regression on the mechanisms, each at its fitted sharpness.
        free: the fit of that sharpness, or None where the mechanisms are taken as they are.
    """

    def __init__(
        self, fit: Fit, predicted: Float[Tensor, "batch pos scored"], scale: Scale = "auto"
    ) -> None:
        self._plain, self.fit, self._moments = fit, fit, fit.moments(predicted)
        self.free: Sharpened | None = None
        self._flatness: Callable[[Array], Array] | None = None
        if scale == "auto" and fit.space != "logit":
            self._flatness = fit.flatness(self._moments)
            scale = "free" if self._flatness(np.ones((1, len(predicted))))[0] > 0 else "fixed"
        if scale == "free":
            self.free = SharpnessFit.of(fit.data, fit.space, fit.epsilon)(predicted)
            self.fit = replace(fit, data=sharpened(fit.data, self.free.sharpness))
            self._moments = self.fit.moments(predicted)

    def solve(self, counts: Array) -> Array:
        """The weights and then R², `[resample, mechanism + 1]`, at the fitted sharpness."""
        return self.fit.solve(self._moments, counts)

    def on(self, data: MechanismData) -> Float[Tensor, "batch pos scored"]:
        """The blend's predictions on other sequences."""
        if self.free is not None:
            data = sharpened(data, self.free.sharpness)
        return self.fit.blend(self.fit.weights(self._moments), data.outputs)

    def fitted(
        self, predicted: Float[Tensor, "batch pos scored"], names: list[str], seed: int
    ) -> Fitted:
        """With intervals. `predicted` is what the blend was made from."""
        plain, (weight, sharpness, r2) = self._plain, self._intervals(predicted, seed)
        if self._flatness is not None:
            flatness = bootstrap.estimate(self._flatness, len(predicted), seed=seed)
            if flatness.low <= 0 < flatness.high:
                # Another sample might choose the other fit, so the intervals cover both.
                other = Blend(plain, predicted, "free" if self.free is None else "fixed")
                other_weight, _, other_r2 = other._intervals(predicted, seed)
                weight, r2 = weight.covering(other_weight), r2.covering(other_r2)
        weight = allowing_for_confounds(weight, plain)
        warnings = [
            f"{' and '.join(names[index] for index in group)} can't be told apart on this data, "
            "so read only the sum of their weights"
            for group in plain.confounded
        ]
        if plain.space == "logit":
            weight, of_floor = _allowing_for_floor(weight, self.fit, predicted)
            warnings += of_floor
        return Fitted(weight, r2, sharpness, warnings)

    def _intervals(
        self, predicted: Float[Tensor, "batch pos scored"], seed: int
    ) -> tuple[Estimate, Estimate | None, Estimate]:
        """The weights, any sharpness, and R²."""
        if self.free is not None:
            search = SharpnessFit.of(self._plain.data, self._plain.space, self._plain.epsilon)
            return search.intervals(self.free, predicted, seed)
        solved = cautious_estimate(self.solve, len(predicted), seed=seed)
        solved = solved.mapped(lambda share: share.clip(0, 1))
        return solved.at(np.s_[:-1]), None, solved.at(-1)


def _allowing_for_floor(
    weight: Estimate, fit: Fit, predicted: Float[Tensor, "batch pos scored"]
) -> tuple[Estimate, list[str]]:
    """Logit-space weights with intervals that also hold under lower floors, and any warning."""
    others = [other.weights(other.moments(predicted)) for other in fit.with_other_floors]
    shifts = np.stack(others) - weight.value
    tenfold, lowered = shifts[:2], shifts[1:]
    low = (weight.low + lowered.min(axis=0, initial=0)).clip(min=0)
    high = (weight.high + lowered.max(axis=0, initial=0)).clip(max=1)
    message = (
        "some probabilities are so near 0 that the weights in logit space depend on the floor under "
        f"them (one moves by over {_EPSILON_SHIFT} if it changes tenfold): go by the fit in "
        "probability space"
    )
    moves = abs(tenfold).max() > _EPSILON_SHIFT
    return Estimate(weight.value, low, high), [message] if moves else []


def allowing_for_confounds(weight: Estimate, fit: Fit) -> Estimate:
    """Of mechanisms that the data can't tell apart, each may have none of their weight, or all."""
    low, high = weight.low.copy(), weight.high.copy()
    for group in fit.confounded:
        low[..., group] = 0
        high[..., group] = weight.high[..., group].sum(axis=-1, keepdims=True).clip(max=1)
    return Estimate(weight.value, low, high)


def possible_change(change: Estimate, before: Estimate, fit: Fit) -> Estimate:
    """Changes `[..., mechanism]` of the weights `before`, with intervals within what is possible.

    A weight falls by no more than it is, and rises to no more than 1. It is itself known only to
    within its interval, so the ends of that interval set these limits.
    """
    low, high = change.low.copy(), change.high.copy()
    for group in fit.confounded:
        rise = change.high[..., group].sum(axis=-1, keepdims=True)
        low[..., group], high[..., group] = -1, before.high[..., group] + rise
    lowest = np.minimum(-before.high, change.value)
    highest = np.maximum(1 - before.low, change.value)
    return Estimate(change.value, low.clip(lowest, highest), high.clip(lowest, highest))
