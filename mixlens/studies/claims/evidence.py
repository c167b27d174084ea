"""What the seeds of one condition say of a quantity."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy.stats
import xarray as xr
from numpy.typing import ArrayLike

from mixlens.interp.stats.bootstrap import LEVEL, Array, Estimate
from mixlens.interp.stats.verdicts import over_seeds


@dataclass(frozen=True)
class Evidence:
    """The `mean` over seeds with its interval, and the same value with the seeds' `range`."""

    mean: Estimate
    range: Estimate
    seeds: int

    @property
    def value(self) -> float:
        return float(self.mean.value)

    def mapped(self, increasing: Callable[[Array], Array]) -> "Evidence":
        return Evidence(self.mean.mapped(increasing), self.range.mapped(increasing), self.seeds)

    def less(self, amount: float) -> "Evidence":
        return self.mapped(lambda x: x - amount)

    def within(self, low: float = 0.0, high: float = 1.0) -> "Evidence":
        """Cut the intervals off at the values that the quantity can take."""
        return self.mapped(lambda x: np.clip(x, low, high))

    def __format__(self, spec: str) -> str:
        is_point = self.seeds == 1 and self.mean.low == self.mean.high
        return format(self.value if is_point else self.mean, spec) if self.seeds else "no run"


def evidence(
    values: ArrayLike, low: ArrayLike | None = None, high: ArrayLike | None = None
) -> Evidence:
    """From one value for each seed, and each seed's own interval. NaN is a seed without a value.

    All seeds are scored on the same sequences, so their spread leaves that error out. The interval
    of the mean is therefore no narrower than their own.
    """
    each = np.asarray(values, dtype=np.float64).reshape(-1)
    known = np.isfinite(each)
    if not known.any():
        return _summarised(Estimate(*np.full(3, np.nan)), 0)
    lows, highs = (
        pick(each, each if end is None else np.ravel(end))[known]
        for pick, end in ((np.fmin, low), (np.fmax, high))
    )
    value, *ends = over_seeds(each[known])
    mean = Estimate(value, np.fmin(ends[0], lows.mean()), np.fmax(ends[1], highs.mean()))
    return Evidence(mean, Estimate(value, lows.min(), highs.max()), int(known.sum()))


def evidence_of(result: xr.Dataset, name: str) -> Evidence:
    """A variable that has no dimensions but seeds, with its interval over sequences."""
    return evidence(result[name], result.get(f"{name}_low"), result.get(f"{name}_high"))


def difference(first: xr.DataArray, second: xr.DataArray, *, sides: int = 1) -> Evidence:
    """The difference of two means over independent seeds, with Welch's interval.

    Runs that end at a floor or a ceiling can split by condition by chance, and then look very
    steady. With so few that this happens in over 5% of studies, the interval is unbounded.

    Args:
        sides: 2 if a difference in either direction would bear the claim out.
    """
    a, b = (x.values[np.isfinite(x.values)].reshape(-1) for x in (first, second))
    gap, seeds = np.array(evidence(a).value - evidence(b).value), min(len(a), len(b))
    if seeds > 1 and sides * 0.5 ** (len(a) + len(b)) > 1 - LEVEL:
        return _summarised(Estimate(gap, gap - np.inf, gap + np.inf), seeds)
    if seeds < 2 or not (np.ptp(a) or np.ptp(b)):
        return _summarised(Estimate(gap, gap, gap), seeds)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # one side may be constant
        welch = scipy.stats.ttest_ind(a, b, equal_var=False)
        return _summarised(Estimate(gap, *welch.confidence_interval(LEVEL)), seeds)


def magnitude(signed: Evidence) -> Evidence:
    """The absolute value of a difference."""
    value, low, high = signed.mean
    least, most = np.maximum(0, np.maximum(low, -high)), np.maximum(high, -low)
    return _summarised(Estimate(abs(value), least, most), signed.seeds)


def of_all_seeds(value: float, seeds: int) -> Evidence:
    """A fact about the seeds together, such as their best score. It has no interval."""
    return _summarised(Estimate(*np.full(3, value)), seeds)


def _summarised(estimate: Estimate, seeds: int) -> Evidence:
    return Evidence(estimate, estimate, seeds)
