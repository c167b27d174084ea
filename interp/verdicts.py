"""Intervals at any level, and verdicts: whether an interval lies beyond a margin.

A correction for many tests asks for levels such as 0.9999, which a bootstrap would need 10⁵
resamples to reach. So these intervals are Student's, over seeds or around a jackknife over whole
sequences. Hypotheses about circuits and the papers' claims are both judged by a `Criterion`.
"""

from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, TypeVar

import numpy as np
import scipy
from numpy.typing import ArrayLike

from mixlens.errors import MixlensError
from mixlens.interp import bootstrap
from mixlens.interp.bootstrap import LEVEL, Array, Estimate, critical_t

Measured = Callable[[float], Estimate]
"""From an error rate α to an estimate and its two-sided interval of level 1 − α."""

MIN_SEQUENCES = bootstrap.MIN_SEQUENCES
_GROUPS = 300
_SMALL_SAMPLE = 100
_MOST_FOR_KERNELS = 2000


def exactly(value: float) -> Measured:
    return lambda alpha: Estimate.around(value)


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
        t = critical_t(alpha, n - 1)
        low, high, error = t, t, spread / np.sqrt(n)
        if skewed:
            # A sample that misses a long tail underestimates both the spread and the skew. KLs have
            # such tails, and unless both are inflated, false support exceeds the level.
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


Verdict = Literal["supported", "refuted", "inconclusive"]
T = TypeVar("T")


def _unmeasured(alpha: float) -> Estimate:
    raise MixlensError("a hypothesis's criterion needs a measurement: give measured")


@dataclass(frozen=True)
class Criterion:
    """One thing that a hypothesis or a paper's claim demands: a quantity `above` or `below` a margin.

    It is met when the whole interval is on that side, and failed when none of it is.

    Attributes:
        name: what is measured, as the result shows it.
        measured: a function from an error rate α to a value with the low and the high end of its
            interval of level 1 − α. `Trial.mean` and `Trial.share` make one. A paper's claim
            has none, since it is stated before any study has run.
        above: the margin that it must exceed.
        below: the margin that it must stay under. Give one of the two.
        note: a remark for the result.

    Example:
        >>> small = ml.circuits.Criterion("KL", lambda alpha: (0.004, 0.002, 0.006), below=0.01)
        >>> small.below
        0.01
    """

    name: str
    measured: Measured = _unmeasured
    _: KW_ONLY
    above: float | None = None
    below: float | None = None
    note: str = ""

    def __post_init__(self) -> None:
        if (self.above is None) == (self.below is None):
            raise MixlensError(f"the criterion {self.name} needs one margin: give above or below")

    @property
    def must_be(self) -> str:
        return "below" if self.above is None else "above"

    @property
    def margin(self) -> float:
        return float(self.above or self.below or 0)

    def judge(self, estimate: Estimate) -> Verdict:
        side = below if self.above is None else above
        return side(estimate, self.margin)


def verdict_of(holds: bool | None) -> Verdict:
    """The verdict of a condition that is true, false, or None where that can't be told."""
    return "inconclusive" if holds is None else "supported" if holds else "refuted"


def above(estimate: Estimate, margin: float) -> Verdict:
    """Supported if the whole interval is above the margin, and refuted if none of it is."""
    if estimate.low > margin:
        return "supported"
    return "refuted" if estimate.high <= margin else "inconclusive"


def below(estimate: Estimate, margin: float) -> Verdict:
    return above(estimate.negated(), -margin)


def all_of(verdicts: Iterable[str]) -> Verdict:
    """The verdict of a claim with several parts: one failure refutes it, and support takes all."""
    given = set(verdicts)
    if "refuted" in given:
        return "refuted"
    return "supported" if given == {"supported"} else "inconclusive"


def until_supported(candidates: Iterable[tuple[T, Verdict]]) -> list[T]:
    """The first candidate that is supported, together with the inconclusive ones before it."""
    possible = []
    for candidate, verdict in candidates:
        if verdict != "refuted":
            possible.append(candidate)
        if verdict == "supported":
            break
    return possible


def unanimous(verdicts: Iterable[Verdict]) -> Verdict:
    """The verdict that all seeds share. Seeds that disagree are inconclusive."""
    given = set(verdicts)
    return given.pop() if len(given) == 1 else "inconclusive"


def over_seeds(values: ArrayLike, alpha: float = 1 - LEVEL) -> Estimate:
    """The mean of one value for each seed, with Student's interval. One seed has no interval."""
    each = np.asarray(values, dtype=np.float64).reshape(-1)
    return student(np.array(each.mean() if each.size else np.nan), each, skewed=False)(alpha)
