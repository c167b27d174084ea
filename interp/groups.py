"""The sampling error of an ablation's means and donors, by the method of random groups.

A bootstrap over prompts holds the means and donors fixed, although they come from a sample too. So
prompts and reference are cut into groups, and the ablation is repeated with each group of prompts
taking its replacements from its own group of the reference. The groups are then independent
repeats of the whole procedure, and their spread holds every source of error.

A group's mean is much further off than that of the whole reference, and a model's response to so
large an error may saturate. So the error is shrunk to its size in the whole reference, and the
response is scaled back up. A few prompts of each group are enough to measure that response.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mixlens.interp import bootstrap
from mixlens.interp.bootstrap import LEVEL, Array, Estimate
from mixlens.interp.verdicts import Measured, student
from mixlens.seeds import stream

_FEWEST, _MOST = 8, 20
_REPEATED = 5

Statistic = Callable[[Array], Array]


class Groups(NamedTuple):
    """A seeded split of any rows into `number` groups, which depends on nothing but the row.

    `shrunk_by` is the factor by which a group's replacements were drawn towards the whole sample's.
    """

    number: int
    seed: int
    shrunk_by: float = 1.0

    def with_shrinking(self) -> "Groups":
        """A group's mean differs from the whole one by √(number − 1) times the error of that."""
        return self._replace(shrunk_by=math.sqrt(max(1, self.number - 1)))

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

    def sample(self, rows: ArrayLike) -> Array:
        """A weight for each row: 0, or for a few of each group, how many rows each stands for."""
        labels, rng = self.of(rows), stream(self.seed, "repeated")
        weights = np.zeros(len(labels))
        for label in range(self.number):
            members = rng.permutation(np.flatnonzero(labels == label))
            weights[members[:_REPEATED]] = max(1, len(members) / _REPEATED)
        return weights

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
            values, before = (each(counts.astype(np.float64)) for each in (grouped, plain))
            # What no replacement affects has no further error.
            same = np.isclose(values, before, rtol=1e-9, atol=1e-12)
            values = before + self.shrunk_by * (values - before)
            pseudovalues = len(present) * values[0] - (len(present) - 1) * values[1:]
        # A sample that misses a long tail looks narrower than its source, as `student` explains.
        room = 1 + 2 / math.sqrt(len(labels))

        def at(alpha: float) -> Estimate:
            value, low, high = measured(alpha)
            with np.errstate(invalid="ignore"):
                # After shrinking, the bias from a prompt's being in its own mean is still
                # `number` times as large, and the bias from curvature only `shrunk_by` times.
                biases = [(values[0] - value) * k / (self.number - 1) for k in (1, self.shrunk_by)]
                between = student(value, pseudovalues * room, skewed=False)(alpha)
                lowest, highest = (
                    between.low - np.maximum(*biases),
                    between.high - np.minimum(*biases),
                )
            affected = np.isfinite(biases[0]) & ~same.all(axis=0)
            low = np.where(affected & (lowest < low), lowest, low)
            high = np.where(affected & (highest > high), highest, high)
            return Estimate(value, low, high)

        return at

    def widened(
        self, estimate: Estimate, plain: Statistic, grouped: Statistic, rows: ArrayLike
    ) -> Estimate:
        """`widen` for a 95% interval."""
        return self.widen(lambda _: estimate, plain, grouped, rows)(1 - LEVEL)


@dataclass(frozen=True)
class Intervals:
    """Intervals over prompts that also hold the error of means and donors, if there are `groups`.

    Each method takes a measurement for each repeat: that of the ablation itself, and then, if there
    are `groups`, that of the ablation within groups.
    """

    groups: Groups | None
    seed: int

    def widen(
        self, measured: Measured, statistics: Sequence[Statistic], rows: ArrayLike
    ) -> Measured:
        """`measured` is an interval for the first of the `statistics` of these `rows`."""
        if self.groups is None or len(statistics) == 1:
            return measured
        return self.groups.widen(measured, statistics[0], statistics[1], rows)

    def widened(
        self, estimate: Estimate, statistics: Sequence[Statistic], rows: ArrayLike
    ) -> Estimate:
        """`widen` for a 95% interval."""
        return self.widen(lambda _: estimate, statistics, rows)(1 - LEVEL)

    def estimate(self, statistics: Sequence[Statistic], rows: ArrayLike) -> Estimate:
        """As `bootstrap.estimate`. A statistic must not assume that its counts have a fixed sum."""
        estimate = bootstrap.estimate(statistics[0], np.size(rows), seed=self.seed)
        return self.widened(estimate, statistics, rows)

    def mean(self, sums: Sequence[ArrayLike], sizes: ArrayLike = 1) -> Estimate:
        """As `bootstrap.mean`."""
        statistics, rows = zip(*(bootstrap.ratio(each, sizes) for each in sums), strict=True)
        return self.estimate(statistics, rows[0])

    def choice(self, choose: Statistic, errors: Sequence[Array]) -> Estimate:
        """A value that is chosen from a grid, by the mean of `errors[prompt, candidate]`.

        It moves in steps, which a jackknife can't follow, so whole groups are resampled instead.

        Args:
            choose: from mean errors `[resample, candidate]` to the value, `[resample]`.
        """
        plain, n = errors[0], len(errors[0])
        estimate = bootstrap.estimate(lambda counts: choose(counts @ plain / n), n, seed=self.seed)
        if self.groups is None or len(errors) == 1:
            return estimate
        present, labels = np.unique(self.groups.of(range(n)), return_inverse=True)
        response = self.groups.shrunk_by * (errors[1] - plain)
        within_groups = plain + response - response.mean(axis=0)

        def statistic(counts: Array) -> Array:
            by_prompt = counts[:, labels]
            return choose(by_prompt @ within_groups / by_prompt.sum(axis=1, keepdims=True))

        between = bootstrap.estimate(statistic, len(present), seed=self.seed)
        low, high = np.fmin(estimate.low, between.low), np.fmax(estimate.high, between.high)
        return Estimate(estimate.value, low, high)
