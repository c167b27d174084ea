"""Two controls on a decomposition's weights: a free sharpness, and a placebo pool.

A weight can come from something other than its mechanism. An overconfident in-context learner gets
weight on retrieval, whose predictions are sharper. And retrieval from a large pool resembles
retrieval from any other, so it gets weight from a model that knows neither.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mixlens.errors import MixlensError
from mixlens.interp.analyses.mechanisms.fit import Fit
from mixlens.interp.analyses.mechanisms.outputs import MechanismData
from mixlens.interp.analyses.mechanisms.sharpness import Sharpened, SharpnessFit, sharpened
from mixlens.interp.stats.bootstrap import Array
from mixlens.interp.stats.simplex import nearest_blend
from mixlens.seeds import stream
from mixlens.tasks.capabilities import Redrawn
from mixlens.tasks.task import Predictor, Task

# Smaller weights are not judged.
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
        self._joint = self._beside(fit.data, placebo)
        places, most = fit.data.counted.nonzero(), _MOST_ENTRIES // fit.data.outputs.shape[-1]
        if len(places) > most:
            kept = stream(seed, "sharpness").choice(len(places), max(most, 1), replace=False)
            places = places[np.sort(kept)]
        self._search = SharpnessFit.of(fit.data, fit.space, fit.epsilon, places)
        # Mechanisms that the data can't tell apart are judged by the sum of their weights.
        self._together = fit.together

    def __call__(
        self, predicted: Tensor, weight: Array, free: Sharpened | None
    ) -> tuple[dict[str, Any], list[str]]:
        """The variables and the warnings. `free` is given where `weight` is already the free fit's."""
        variables: dict[str, Any] = {}
        joint, blunt = self._joint, np.zeros(len(weight), dtype=bool)
        if free is None:
            free = self._search(predicted)
            variables["sharpness"] = "mechanism", free.reported(free.sharpness)
            falls = self._together @ free.weight < FREE_SHARE * self._together @ weight
            blunt = falls & (free.error <= FREE_ERROR * free.fixed_error)
        elif self._pooled.size:
            refit = SharpnessFit.of(self._placebo, joint.space, joint.epsilon)(predicted)
            placebo = sharpened(self._placebo, refit.sharpness)
            joint = self._beside(sharpened(self._fit.data, free.sharpness), placebo)
        weight_placebo, generic = self._with_placebo(joint, predicted, weight)
        judged = weight >= MIN_WEIGHT
        judged[-1] = False  # The uniform distribution claims nothing.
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

    def _beside(self, own: MechanismData, placebo: MechanismData) -> Fit:
        """A fit whose mechanisms are those of `own`, and then those of `placebo`."""
        outputs = torch.cat([own.outputs, placebo.outputs])
        return replace(self._fit, data=replace(own, outputs=outputs))

    def _with_placebo(
        self, joint: Fit, predicted: Tensor, weight: Array
    ) -> tuple[Array, NDArray[np.bool_]]:
        """The placebo's weights, and which mechanisms it can replace."""
        n, pooled = len(weight), self._pooled
        weight_placebo, replaceable = np.full(n, np.nan), np.zeros(n, dtype=bool)
        if not pooled.size:
            return weight_placebo, replaceable
        # The rows swap no mechanism for its placebo, all of them, and each pooled one in turn.
        swapped = np.vstack([np.zeros(n), np.ones(n), self._together[pooled]]).astype(int)
        columns = np.arange(n) + n * swapped
        gram, cross, norm = (x.sum(axis=0) for x in (joint.gram, *joint.moments(predicted)))
        grams = gram[columns[:, :, None], columns[:, None, :]]
        weights, errors = nearest_blend(grams, cross[columns], np.full(len(columns), norm))
        weight_placebo[pooled] = weights[1, pooled]
        among = self._together[np.ix_(pooled, pooled)]
        keeps = among @ weights[1, pooled] >= PLACEBO_SHARE * among @ weight[pooled]
        replaceable[pooled] = keeps & (errors[2:] < PLACEBO_ERROR * errors[0])
        return weight_placebo, replaceable
