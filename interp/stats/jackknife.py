"""Estimates with intervals at any level, and the verdict that they give against a margin.

A correction for many tests asks for levels such as 0.9999, which a bootstrap would need 10⁵
resamples to reach. So these intervals are Student's, around a jackknife over whole sequences.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.spatial
import scipy.stats

from mixlens.interp.stats import bootstrap
from mixlens.interp.stats.bootstrap import Array, Estimate

Measured = Callable[[float], Estimate]
"""From an error rate α to an estimate and its two-sided interval of level 1 − α."""

MIN_SEQUENCES = bootstrap.MIN_SEQUENCES
_GROUPS = 300
_SMALL_SAMPLE = 100
_MOST_FOR_KERNELS = 2000


def exactly(value: float) -> Measured:
    return lambda alpha: Estimate(*[np.array(float(value))] * 3)


def student(value: Array, pseudovalues: Array, *, skewed: bool = True) -> Measured:
    """Student's interval, widened for the skew that the values may have (Cornish–Fisher)."""
    n = len(pseudovalues)
    if n < 2:
        return lambda alpha: Estimate(value, value * np.nan, value * np.nan)
    with np.errstate(invalid="ignore", divide="ignore"):
        centred = pseudovalues - pseudovalues.mean(axis=0)
        spread = np.where(np.isinf(value), 0, np.sqrt((centred**2).sum(axis=0) / (n - 1)))
        skew = np.nan_to_num(((centred / spread) ** 3).mean(axis=0), posinf=0, neginf=0)

    def at(alpha: float) -> Estimate:
        t = scipy.stats.t.isf(alpha / 2, n - 1)
        low, high, error = t, t, spread / np.sqrt(n)
        if skewed:
            # A sample that misses a long tail also looks narrower and less skewed than its source.
            # KLs have such tails: without room for both, false support exceeds the level.
            bend, doubt = (2 * t**2 + 1) / (6 * np.sqrt(n)), 3 * np.sqrt(6 / n)
            low, high = (t + bend * np.maximum(side * skew + doubt, 0) for side in (-1, 1))
            error = error * (1 + 2 / np.sqrt(n))
        return Estimate(value, value - error * low, value + error * high)

    return at


def jackknife(statistic: Callable[[Array], Array], n: int) -> Measured:
    """`statistic` maps which of `n` sequences count, `[resample, n]`, to `[resample, ...]`."""
    groups = min(n, _GROUPS)
    counts = np.arange(n) % groups != np.arange(-1, groups if n > 1 else 0)[:, None]
    with np.errstate(invalid="ignore", divide="ignore"):
        values = statistic(counts.astype(np.float64))
        return student(values[0], groups * values[0] - (groups - 1) * values[1:])


def cautious_estimate(statistic: Callable[[Array], Array], n: int, *, seed: int) -> Estimate:
    """`bootstrap.estimate`, whose interval on a small sample also covers the jackknife's.

    A few unusual sequences decide a small weight, and the bootstrap of a sample that lacks them is
    too narrow.
    """
    estimate = bootstrap.estimate(statistic, n, seed=seed)
    if not 2 < n < _SMALL_SAMPLE:
        return estimate
    return estimate.covering(jackknife(statistic, n)(1 - bootstrap.LEVEL))


def weakest(measures: Measured) -> Measured:
    """The least of several quantities, whose intervals hold together."""

    def at(alpha: float) -> Estimate:
        joint = measures(alpha / measures(alpha).value.size)
        return Estimate(*(np.array(array.min()) for array in joint))

    return at


def lead(leads: Measured, quantile: float, *, sampled: bool) -> Measured:
    """The lead that a candidate has over a share `quantile` of its rivals, along the last axis.

    Where the rivals are a sample, the bounds move out to the order statistics that cover that
    quantile of all rivals; they are infinite if the sample is too small for one.
    """

    def at(alpha: float) -> Estimate:
        m = leads(alpha).value.shape[-1]
        middle = lowest = highest = min(m - 1, int(round((1 - quantile) * m, 9)))
        if sampled:
            alpha /= 2
            behind = scipy.stats.binom(m, 1 - quantile)
            lowest, highest = int(behind.ppf(alpha / 2)) - 1, int(behind.isf(alpha / 2))

        def ranked(values: Array, rank: int) -> Any:
            ends = np.full((*values.shape[:-1], 1), np.inf)
            ordered = np.concatenate([-ends, np.sort(values), ends], axis=-1)
            return np.where(np.isnan(values).any(axis=-1), np.nan, ordered[..., rank + 1])

        return Estimate(*map(ranked, leads(alpha / m), (middle, lowest, highest)))

    return at


def imbalance(wins: int, losses: int, n: int) -> Measured:
    """|P(win) − ½|, where a tie is half a win. The interval is Bonett and Price's for pairs."""
    up, down = (wins + 1) / (n + 2), (losses + 1) / (n + 2)
    centre, error = abs(up - down), np.sqrt((up + down - (up - down) ** 2) / (n + 2))

    def at(alpha: float) -> Estimate:
        value, reach = abs(wins - losses) / n, scipy.stats.norm.isf(alpha / 2) * error
        ends = value, max(0, centre - reach), min(1, max(value, centre + reach))
        return Estimate(*(np.array(end / 2) for end in ends))

    return at


def dependence_of(x: Array, y: Array) -> tuple[Callable[[Array], Array], int]:
    """HSIC(x, y) / √(HSIC(x, x) · HSIC(y, y)) as a statistic of the first values, and their number.

    Each HSIC is the unbiased estimate, with Gaussian kernels as wide as the median distance.
    """
    K, L = (_kernel(values[:_MOST_FOR_KERNELS]) for values in (x, y))

    def hsic(counts: Array, A: Array, B: Array) -> Array:
        n, a, b = counts.sum(axis=1), counts @ A * counts, counts @ B * counts
        products = (counts @ (A * B) * counts).sum(axis=1)
        totals = a.sum(axis=1) * b.sum(axis=1) / ((n - 1) * (n - 2))
        unscaled: Array = products + totals - 2 * (a * b).sum(axis=1) / (n - 2)
        return unscaled

    return lambda c: hsic(c, K, L) / np.sqrt(hsic(c, K, K) * hsic(c, L, L)), len(K)


def dependence(x: Array, y: Array) -> Measured:
    """`dependence_of` the values: from 0 for independent ones to 1 for equal ones."""
    measured = jackknife(*dependence_of(x, y))

    def at(alpha: float) -> Estimate:
        # The variance grows in proportion to the value, so it is taken at the upper bound itself.
        value, low, high = measured(alpha)
        half = (high - value) / (2 * np.maximum(value, high - value).clip(min=1e-12))
        high = value + (high - value) * (half + np.sqrt(1 + half**2))
        return Estimate(value, low, high).mapped(lambda end: end.clip(0, 1))

    return at


def _kernel(values: Array) -> Array:
    distances = scipy.spatial.distance.pdist(values[:, None])
    width = np.median(distances[distances > 0]) if distances.any() else 1.0
    kernel: Array = scipy.spatial.distance.squareform(np.exp(-0.5 * (distances / width) ** 2))
    return kernel
