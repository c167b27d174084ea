"""Repeating a function of a trial's scores, to find how its statistics depend on the means.

The error of means and donors is found from each statistic within groups (see `interp.groups`). A
hypothesis is any Python code, so it is called again with other scores, and the statistics of the
calls are paired in order. It may choose what to measure from the scores, such as the worst head,
and must then choose the same each time. So the scores move only a millionth of the way to those
within groups, and the statistic's slope is followed the rest of the way.

A count of prompts has no slope, and nor has what is computed from `Trial.predictors`. For those the
scores move all the way, but keep their means, on which a choice will usually rest.
"""

from collections.abc import Callable
from functools import cache

import numpy as np

from mixlens.errors import MixlensError
from mixlens.interp.bootstrap import Array
from mixlens.interp.groups import Statistic

ALL_THE_WAY = 1.0
_NUDGE = 1e-6


def moved(scores: Array, grouped: Array, step: float, sizes: Array) -> Array:
    """`scores[field, prompt, cut]`, a fraction `step` of the way to those within groups."""
    with np.errstate(invalid="ignore"):
        response = np.nan_to_num(grouped - scores, posinf=0, neginf=0)
    if step == ALL_THE_WAY:
        response -= np.average(response, axis=1, weights=sizes, keepdims=True)
    result: Array = scores + step * response
    return result


class Repeats:
    """The statistics that a function asks for, in its first call and in later ones.

    Args:
        call: calls the function with scores that are `moved` by a step, and lists its statistics.

    Attributes:
        first: those of the first call, which its trial adds.
        ready: whether that call has returned.
    """

    def __init__(self, call: Callable[[float], list[Statistic]], n_prompts: int) -> None:
        self.first: list[Statistic] = []
        self.ready = False
        self._call, self._all = cache(call), np.ones((1, n_prompts))

    @np.errstate(invalid="ignore", divide="ignore")
    def within_groups(self, index: int) -> Statistic:
        """The first call's statistic of this number, as it would be within groups."""
        # Both nudges lie on the same side of any tie between scores, so no jump enters the slope.
        near, far = (self._repeated(index, step) for step in (_NUDGE, 2 * _NUDGE))
        if np.array_equal(near(self._all), far(self._all), equal_nan=True):
            return self._repeated(index, ALL_THE_WAY)
        plain = self.first[index]
        return lambda counts: plain(counts) + (far(counts) - near(counts)) / _NUDGE

    def _repeated(self, index: int, step: float) -> Statistic:
        again, shape = self._call(step), self.first[index](self._all).shape
        if len(again) != len(self.first) or again[index](self._all).shape != shape:
            raise MixlensError(
                "this hypothesis measured other things when it was called again, so the error of "
                "the means or donors can't be found: keep no state in it, and seed any randomness"
            )
        return again[index]
