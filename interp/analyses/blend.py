"""One model's weights on the mechanisms, with their intervals and their two controls.

`SharpnessFit` lets each mechanism be more or less confident. `Blend` chooses between that fit and the
plain one, and adds intervals. `Controls` tests each weight against a free sharpness and a placebo.

A mechanism p at sharpness s is softmax(s · log p). In probability space each mechanism has its own
sharpness. In logit space only the product of a weight and a sharpness shows in the predictions, so
all mechanisms share one sharpness, and the weights are their shares of the blend. The same holds
for real-valued predictions, which a sharpness multiplies.

A weight can come from something other than its mechanism. An overconfident in-context learner gets
weight on retrieval, whose predictions are sharper. And retrieval from a large pool resembles
retrieval from any other, so it gets weight from a model that knows neither.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from numpy.typing import NDArray
from torch import Tensor

from mixlens.errors import MixlensError
from mixlens.interp import bootstrap
from mixlens.interp.analyses.mechanisms import Fit, MechanismData, by_sequences, nearest_blend
from mixlens.interp.bootstrap import Array, Estimate
from mixlens.interp.verdicts import cautious_estimate
from mixlens.seeds import stream
from mixlens.tasks.capabilities import Redrawn
from mixlens.tasks.task import Predictor, Task

Scale = Literal["auto", "fixed", "free"]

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
# A weight in logit space that moves this far with a tenfold change of the floor gets a warning.
_EPSILON_SHIFT = 0.05


# The controls don't judge smaller weights.
MIN_WEIGHT = 0.05
# A weight fails the sharpness control if the free fit leaves it less than FREE_SHARE of itself, and
# has at most FREE_ERROR times the squared error.
FREE_SHARE, FREE_ERROR = 1 / 2, 0.98
# It fails the placebo control if the placebo gets PLACEBO_SHARE of it, unless swapping this mechanism
# alone for its placebo multiplies the squared error by PLACEBO_ERROR.
PLACEBO_SHARE, PLACEBO_ERROR = 1 / 3, 2.0
# The free fit, as a control, uses a random sample of positions with at most this many predictions.
_MOST_ENTRIES = 2**17
_SAME_PREDICTION = 1e-5

_WARNINGS = {
    "sharpness": "the weight of {} may only reflect how confident the model is, since over half of it "
    "goes when the mechanisms may be more or less confident: don't take it as a sign of that mechanism",
    "placebo": "the weight of {} is no sign of memorising, since components that the model never "
    "saw get a third of it or more: don't take it for retrieval",
}


class Sharpened(NamedTuple):
    """`weight` ends with that of the uniform distribution, which has no `sharpness`."""

    weight: Array
    sharpness: Array
    error: float
    """The squared error as a share of the uniform distribution's, which is 1 − R²."""
    fixed_error: float = np.nan
    """The same on the same positions, with every sharpness at 1."""

    def reported(self, sharpness: Array) -> Array:
        """With NaN for the uniform distribution, and for mechanisms with next to no weight."""
        return np.append(np.where(self.weight[:-1] >= _PRESENT, sharpness, np.nan), np.nan)


def sharpened(data: MechanismData, sharpness: Array) -> MechanismData:
    """The same data, with each mechanism at its sharpness."""
    factors = torch.tensor([*sharpness, 1.0], dtype=data.outputs.dtype).to(data.device)
    return replace(data, outputs=data.output.scaled(data.outputs, factors[:, None, None, None]))


@dataclass(frozen=True)
class SharpnessFit:
    """Least squares over weights and sharpnesses, by Gauss-Newton steps from a sharpness of 1.

    Attributes:
        logits: the mechanisms', with a largest of 0 at each position; or their real-valued predictions.
        columns: the positions of each sequence that are fitted, and after them any others.
        filled: which of those are fitted. The others hold the null, and so add nothing to the fit.
    """

    logits: Float[Tensor, "batch mechanism scored place"]
    columns: Int[Tensor, "batch place"]
    filled: Bool[Tensor, "batch 1 place"]
    space: str
    epsilon: float

    @classmethod
    def of(
        cls, data: MechanismData, space: str, epsilon: float, fitted: Tensor | None = None
    ) -> "SharpnessFit":
        """On all counted positions, or on those that are `fitted`, which is `[batch, pos]`."""
        fitted = data.counted if fitted is None else fitted
        filled, columns = (
            x[:, : int(fitted.sum(dim=1).max())].to(data.device)
            for x in fitted.sort(dim=1, descending=True, stable=True)
        )
        logits = torch.stack([_at(output, columns) for output in data.outputs[:-1]], dim=1)
        if not data.output.real:
            logits.sub_(logits.amax(dim=2, keepdim=True)).clamp_(min=_IMPOSSIBLE)
        logits.masked_fill_(~filled[:, None, None], 0)
        return cls(logits, columns, filled[:, None], space, epsilon)

    def __call__(self, predicted: Float[Tensor, "batch pos scored"]) -> Sharpened:
        target = self._target(predicted)

        def at(sharpness: Array) -> tuple[Sharpened, Array]:
            gram = self._grams(sharpness, target).sum(axis=0, keepdims=True)
            weights, error = _blend(gram, np.eye(len(sharpness), gram.shape[-1])[None])
            return Sharpened(weights[0], sharpness, float(error[0])), gram

        best, gram = at(np.ones(self.logits.shape[1]))
        fixed_error, reach = best.error, _REACH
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
        grams, n = self._grams(fit.sharpness, self._target(predicted)), len(fit.sharpness)

        def statistic(counts: Array) -> Array:
            gram = np.tensordot(counts, grams, axes=1)
            _, error = _blend(gram, np.eye(n, gram.shape[-1])[None])
            return np.column_stack([*self._step(gram, fit.sharpness, _RESAMPLE_REACH), 1 - error])

        _, low, high = cautious_estimate(statistic, len(predicted), seed=seed)
        value = np.array([*fit.weight, *fit.sharpness, 1 - fit.error])
        every = Estimate(value, np.minimum(low, value), np.maximum(high, value))
        sharpness = every.at(np.s_[n + 1 : -1])
        # An end at the limit of one step means that the data don't bound the sharpness there.
        sharpness.low[sharpness.low < 1.001 * fit.sharpness / _RESAMPLE_REACH] = LOWEST
        sharpness.high[sharpness.high > 0.999 * fit.sharpness * _RESAMPLE_REACH] = HIGHEST
        shares = every.mapped(lambda share: share.clip(0, 1))
        return shares.at(np.s_[: n + 1]), sharpness.mapped(fit.reported), shares.at(-1)

    def _target(self, predicted: Tensor) -> Float[Tensor, "batch scored place"]:
        values = _at(predicted, self.columns)
        if self.space != "prediction":
            values = (
                values.clamp(min=np.log(self.epsilon)) if self.space == "logit" else values.exp()
            )
            values = values - values.mean(dim=1, keepdim=True)
        return values.where(self.filled, 0).contiguous()

    def _grams(self, sharpness: Array, target: Tensor) -> Array:
        """For each sequence, the inner products of its `_columns`."""
        n, factors = len(sharpness), torch.tensor(sharpness).to(self.logits)[:, None, None]

        def gram(logits: Tensor, target: Tensor) -> Tensor:
            columns = target.new_empty(
                (len(target), 2 * n + 1, *target.shape[1:]), dtype=torch.float64
            )
            columns[:, :n], columns[:, n:-1] = self._columns(logits * factors)
            columns[:, -1] = target
            flat = columns.flatten(2)
            return flat @ flat.mT

        return by_sequences(gram, 3 * self.logits[0].numel(), self.logits, target)

    def _columns(
        self, logits: Float[Tensor, "batch mechanism scored place"]
    ) -> tuple[Tensor, Tensor]:
        """Each mechanism at its sharpness s, and s times its derivative, with the null at 0."""
        if self.space == "prediction":
            return logits, logits
        p = logits.clamp(min=_NEGLIGIBLE).exp_()
        total = p.sum(dim=2, keepdim=True)
        p /= total
        slopes = logits - (p * logits).sum(dim=2, keepdim=True)
        if self.space == "probability":
            slopes *= p
            return p.sub_(1 / p.shape[2]), slopes
        values = logits.sub_(total.log())
        slopes *= values > np.log(self.epsilon)
        values.clamp_(min=np.log(self.epsilon))
        return values - values.mean(dim=2, keepdim=True), slopes - slopes.mean(dim=2, keepdim=True)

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


def _at(
    values: Float[Tensor, "batch pos scored"], columns: Int[Tensor, "batch place"]
) -> Float[Tensor, "batch scored place"]:
    """The places go last, since torch is slow along a short last axis."""
    return values.mT.gather(2, columns[:, None].expand(-1, values.shape[2], -1))


def _blend(gram: Array, basis: Array) -> tuple[Array, Array]:
    """Fit the last column with the combinations of columns in `basis`, and the uniform distribution.

    Returns:
        The weights, and the squared error as a share of the uniform distribution's.
    """
    basis = np.concatenate([basis, np.zeros_like(basis[:, :1])], axis=1)
    products, norm = basis @ gram, gram[:, -1, -1]
    weights, error = nearest_blend(products @ basis.swapaxes(1, 2), products[..., -1], norm)
    return weights, np.where(norm > 1e-12, error / norm.clip(min=1e-12), 0.0)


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
        """The weights and R² with intervals. `predicted` is what the blend was made from."""
        plain = self._plain
        weight, sharpness, r2 = self._intervals(predicted, seed)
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


def placebo_outputs(
    task: Task,
    mechanisms: Callable[[Task], Mapping[str, Predictor]],
    data: MechanismData,
    seed: int,
) -> MechanismData:
    """`data` with the mechanisms of the task's fresh components.

    Without any it is unchanged. If the task fails to draw them, its `warnings` hold the reason.
    """
    if not isinstance(task, Redrawn):
        return data

    def outputs_of(predictors: Mapping[str, Predictor]) -> Tensor:
        return MechanismData.compute(
            predictors, data.batch, data.chosen, device=data.device
        ).outputs

    try:
        fresh = task.with_fresh_components(seed=seed)
        own, others = mechanisms(task), mechanisms(fresh)
        if list(own) != list(others):
            raise MixlensError("the mechanisms have other names for other components")
        outputs = outputs_of(others)
        given = [i for i, name in enumerate(own) if own[name] is others[name]]
        if given and task.mechanisms():
            # Predictors given as values can't be built again, but may be the task's own.
            pairs = list(zip(*(outputs_of(t.mechanisms()) for t in (task, fresh)), strict=True))
            for index in given:
                twins = (new for old, new in pairs if _same(data, old, data.outputs[index]))
                outputs[index] = next(twins, outputs[index])
    except MixlensError as error:
        return replace(data, warnings=(str(error),))
    return replace(data, outputs=outputs)


def _same(data: MechanismData, first: Tensor, second: Tensor) -> bool:
    expected = data.output.expected
    return torch.allclose(expected(first), expected(second), rtol=0, atol=_SAME_PREDICTION)


class Controls:
    """The controls of one fit, with all their work that needs no predictor."""

    def __init__(self, fit: Fit, placebo: MechanismData, names: list[str], seed: int) -> None:
        self._fit, self._placebo, self._names = fit, placebo, names
        pairs = zip(fit.data.outputs, placebo.outputs, strict=True)
        self._pooled = np.flatnonzero([not _same(placebo, *pair) for pair in pairs])
        self._joint = self._beside(fit.data, placebo, self._pooled)
        places, most = fit.data.counted.nonzero(), _MOST_ENTRIES // fit.data.outputs.shape[-1]
        if len(places) > most:
            kept = stream(seed, "sharpness").choice(len(places), max(most, 1), replace=False)
            places = places[kept]
        fitted = torch.zeros_like(fit.data.counted).index_put_(tuple(places.T), torch.tensor(True))
        self._search = SharpnessFit.of(fit.data, fit.space, fit.epsilon, fitted)
        # Mechanisms that the data can't tell apart are judged by the sum of their weights.
        self._together = fit.together

    def __call__(
        self, predicted: Tensor, weight: Array, free: Sharpened | None
    ) -> tuple[dict[str, Any], list[str]]:
        """The variables and the warnings. `free` is given where `weight` is already the free fit's."""
        variables: dict[str, Any] = {}
        joint, others, blunt = self._joint, self._pooled, np.zeros(len(weight), dtype=bool)
        if free is None:
            free = self._search(predicted)
            variables["sharpness"] = "mechanism", free.reported(free.sharpness)
            falls = self._together @ free.weight < FREE_SHARE * self._together @ weight
            blunt = falls & (free.error <= FREE_ERROR * free.fixed_error)
        elif self._pooled.size:
            refit = SharpnessFit.of(self._placebo, joint.space, joint.epsilon)(predicted)
            placebo = sharpened(self._placebo, refit.sharpness)
            others = np.arange(len(weight))  # each has another sharpness beside the placebo
            joint = self._beside(sharpened(self._fit.data, free.sharpness), placebo, others)
        weight_placebo, generic = self._with_placebo(joint, others, predicted, weight)
        judged = weight >= MIN_WEIGHT
        judged[-1] = False  # The uniform distribution is no mechanism.
        failed = {"sharpness": judged & blunt, "placebo": judged & generic}
        labels = [" and ".join(c for c in failed if failed[c][i]) for i in range(len(weight))]
        by_mechanism = {
            "weight_free": free.weight,
            "weight_placebo": weight_placebo,
            "survives": np.array(labels) == "",
            "failed_control": np.array(labels),
        }
        variables |= {name: ("mechanism", values) for name, values in by_mechanism.items()}
        warnings = [
            _WARNINGS[control].format(self._names[index])
            for control, marks in failed.items()
            for index in np.flatnonzero(marks)
        ]
        variables["r2_free"] = max(0.0, 1 - free.error)
        return variables, warnings

    def _beside(self, own: MechanismData, placebo: MechanismData, others: NDArray[np.intp]) -> Fit:
        """A fit whose mechanisms are those of `own`, and then the `others` of `placebo`."""
        outputs = torch.cat([own.outputs, placebo.outputs[others]])
        return replace(self._fit, data=replace(own, outputs=outputs))

    def _with_placebo(
        self, joint: Fit, others: NDArray[np.intp], predicted: Tensor, weight: Array
    ) -> tuple[Array, NDArray[np.bool_]]:
        """The placebo's weights, and which mechanisms it can replace."""
        n, pooled = len(weight), self._pooled
        weight_placebo, replaceable = np.full(n, np.nan), np.zeros(n, dtype=bool)
        if not pooled.size:
            return weight_placebo, replaceable
        # The rows swap no mechanism for its placebo, all of them, and each pooled one in turn.
        swapped = np.vstack([np.zeros(n), np.ones(n), self._together[pooled]])
        twins = np.arange(n)
        twins[others] = n + np.arange(len(others))
        columns = np.where(swapped, twins, np.arange(n))
        gram, cross, norm = (x.sum(axis=0) for x in (joint.gram, *joint.moments(predicted)))
        grams = gram[columns[:, :, None], columns[:, None, :]]
        weights, errors = nearest_blend(grams, cross[columns], np.full(len(columns), norm))
        weight_placebo[pooled] = weights[1, pooled]
        among = self._together[np.ix_(pooled, pooled)]
        keeps = among @ weights[1, pooled] >= PLACEBO_SHARE * among @ weight[pooled]
        replaceable[pooled] = keeps & (errors[2:] < PLACEBO_ERROR * errors[0])
        return weight_placebo, replaceable
