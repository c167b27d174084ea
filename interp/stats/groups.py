"""The sampling error of an ablation's means and donors, by the method of random groups.

A bootstrap over prompts holds the means and donors fixed, although they come from a sample too. So
prompts and reference are cut into groups, and the ablation is repeated with each group of prompts
taking its replacements from its own group of the reference. The groups are then independent
repeats of the whole procedure, and their spread holds every source of error.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mixlens.interp.stats.bootstrap import LEVEL, Array, Estimate
from mixlens.interp.stats.jackknife import Measured, student
from mixlens.seeds import stream

LEFT_OUT = (
    "the intervals leave out the sampling error of the ablation's means or donors, so they may be "
    "too narrow: repeat with other seeds to see it"
)
_FEWEST, _MOST = 8, 20

Statistic = Callable[[Array], Array]


class Groups(NamedTuple):
    """A seeded split of any rows into `number` groups, which depends on nothing but the row."""

    number: int
    seed: int

    @classmethod
    def for_reference(cls, size: int, seed: int, most: int = _MOST) -> "Groups":
        """About √size groups, of at least two sequences each."""
        return cls(max(1, min(size // 2, max(_FEWEST, math.isqrt(size)), most, _MOST)), seed)

    def of(self, rows: ArrayLike) -> NDArray[np.int64]:
        """Each block of `number` rows is shuffled, so no pattern in the data can match the groups."""
        indices = np.asarray(rows, dtype=np.int64)
        blocks = int(indices.max(initial=0)) // self.number + 1
        order = stream(self.seed, "groups").random((blocks, self.number)).argsort(axis=1)
        return order.ravel()[indices]

    def widen(
        self, measured: Measured, plain: Statistic, grouped: Statistic, rows: ArrayLike
    ) -> Measured:
        """Widen an interval over prompts until it also covers the interval between groups.

        That one is Student's, around a jackknife that leaves out one group at a time. It is moved by
        the bias of means from n sequences, which falls as 1/n and so is `number` times as large
        within a group.

        Args:
            plain: the statistic that was `measured`. It maps which of the `rows` count,
                `[resample, row]`, to `[resample, ...]`.
            grouped: the same statistic of the ablation within groups.
        """
        labels = self.of(rows)
        present = np.unique(labels)
        if len(present) < 2:
            return measured
        counts = labels != np.append(-1, present)[:, None]
        with np.errstate(invalid="ignore", divide="ignore"):
            values = grouped(counts.astype(np.float64))
            # What no replacement affects has no further error.
            same = np.isclose(values, plain(counts.astype(np.float64)), rtol=1e-9, atol=1e-12)
            pseudovalues = len(present) * values[0] - (len(present) - 1) * values[1:]
        # A sample that misses a long tail looks narrower than its source, as `student` explains.
        room = 1 + 2 / math.sqrt(len(labels))

        def at(alpha: float) -> Estimate:
            value, low, high = measured(alpha)
            with np.errstate(invalid="ignore"):
                centre = value - (values[0] - value) / (self.number - 1)
                between = student(centre, pseudovalues * room, skewed=False)(alpha)
            affected = np.isfinite(centre) & ~same.all(axis=0)
            low = np.where(affected & (between.low < low), between.low, low)
            high = np.where(affected & (between.high > high), between.high, high)
            return Estimate(value, low, high)

        return at

    def widened(
        self, estimate: Estimate, plain: Statistic, grouped: Statistic, rows: ArrayLike
    ) -> Estimate:
        """`widen` for a 95% interval."""
        return self.widen(lambda _: estimate, plain, grouped, rows)(1 - LEVEL)
