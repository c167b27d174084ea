"""Confidence intervals, by resampling whole sequences."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import scipy
from numpy.typing import ArrayLike, NDArray

from mixlens.seeds import stream

Array = NDArray[np.float64]

LEVEL = 0.95
RESAMPLES = 400
MIN_SEQUENCES = 20
TOO_FEW = "too few for reliable intervals"
_BATCH_ELEMENTS = 2**21


def critical_t(alpha: ArrayLike, degrees: ArrayLike) -> Array:
    """How many standard errors Student's interval of level 1 − `alpha` reaches to each side."""
    t: Array = -scipy.special.stdtrit(degrees, np.divide(alpha, 2))
    return t


class Estimate(NamedTuple):
    """A value with the two ends of its interval. The three arrays have one shape."""

    value: Array
    low: Array
    high: Array

    @classmethod
    def around(cls, value: ArrayLike, reach: ArrayLike = 0.0) -> "Estimate":
        """A symmetric interval. By default it has no width."""
        centre = np.asarray(value, dtype=np.float64)
        return cls(centre, np.subtract(centre, reach), np.add(centre, reach))

    def at(self, index: Any) -> "Estimate":
        return Estimate(*(array[index] for array in self))

    def mapped(self, increasing: Callable[[Array], Array]) -> "Estimate":
        return Estimate(*map(increasing, self))

    def covering(self, other: "Estimate") -> "Estimate":
        """The same value, with an interval that also holds the other's."""
        return Estimate(self.value, np.fmin(self.low, other.low), np.fmax(self.high, other.high))

    def negated(self) -> "Estimate":
        return Estimate(-self.value, -self.high, -self.low)

    def minus(self, other: "Estimate") -> "Estimate":
        """The difference from an independent estimate. The errors on each side add in quadrature."""
        gap = self.value - other.value
        down = np.hypot(self.value - self.low, other.high - other.value)
        up = np.hypot(self.high - self.value, other.value - other.low)
        return Estimate(gap, gap - down, gap + up)

    def __format__(self, spec: str) -> str:
        """A single estimate as "0.42 [0.39, 0.45]"."""
        interval = "" if np.isnan(self.low) else f" [{self.low:{spec}}, {self.high:{spec}}]"
        return f"{self.value:{spec}}{interval}"

    def variables(self, name: str, dims: Sequence[str] = ()) -> dict[str, Any]:
        """`name`, `name_low` and `name_high`, for an `xarray.Dataset`."""
        names = name, f"{name}_low", f"{name}_high"
        return {key: (tuple(dims), array) for key, array in zip(names, self, strict=True)}


def estimate(statistic: Callable[[Array], Array], n: int, *, seed: int) -> Estimate:
    """An expanded percentile bootstrap over `n` sequences. One sequence has no interval.

    `statistic` maps how often each sequence was drawn, `[resample, n]`, to `[resample, ...]`.
    """
    value = statistic(np.ones((1, n)))[0]
    if n < 2:
        return Estimate(value, np.full_like(value, np.nan), np.full_like(value, np.nan))

    with warnings.catch_warnings():
        # A statistic that is undefined in some resample is expected, and is passed over below.
        warnings.simplefilter("ignore")
        draws = np.concatenate([statistic(counts) for counts in _resamples(n, value.size, seed)])
        if np.isnan(draws).any():
            low = np.nanquantile(draws, _tail(n), axis=0, method="lower")
            high = np.nanquantile(draws, 1 - _tail(n), axis=0, method="higher")
        else:
            ordered, last = np.sort(draws, axis=0), len(draws) - 1
            ranks = int(np.floor(last * _tail(n))), int(np.ceil(last * (1 - _tail(n))))
            low, high = (ordered[rank].copy() for rank in ranks)
    return Estimate(value, low, high)


def _resamples(n: int, width: int, seed: int) -> Iterable[Array]:
    """How often each sequence is drawn, `[resample, n]`, in batches for a statistic of this width."""
    batch = max(1, _BATCH_ELEMENTS // max(n, width))
    return [_in_one_batch(n, seed).copy()] if batch >= RESAMPLES else _drawn(n, batch, seed)


@lru_cache(maxsize=4, typed=True)
def _in_one_batch(n: int, seed: int) -> Array:
    """Cached, since each interval at each checkpoint of an analysis uses the same resamples."""
    return next(_drawn(n, RESAMPLES, seed))


def _drawn(n: int, batch: int, seed: int) -> Iterator[Array]:
    rng = stream(seed, "bootstrap")
    for start in range(0, RESAMPLES, batch):
        rows = min(batch, RESAMPLES - start)
        drawn = rng.integers(n, size=(rows, n)) + n * np.arange(rows)[:, None]
        yield np.bincount(drawn.ravel(), minlength=rows * n).reshape(rows, n).astype(np.float64)


def _tail(n: int) -> float:
    """The share of resamples beyond each end, so that a normal mean gets Student's interval.

    Skew lowers the coverage in proportion to 1/n, which the factor 1 + 3/n makes up for.
    """
    reach = np.sqrt(n / (n - 1)) * critical_t(1 - LEVEL, n - 1) * (1 + 3 / n)
    return float(scipy.special.ndtr(-reach))


def few_sequences(n: int) -> list[str]:
    """The warning, if any, for intervals over `n` sequences."""
    sample = "1 sequence" if n == 1 else f"{n} sequences"
    message = (
        f"a sample of {sample} is {TOO_FEW}, which may miss the true value far "
        f"more often than 1 time in 20: use {MIN_SEQUENCES} sequences or more"
    )
    return [message] if n < MIN_SEQUENCES else []


def weighted_sums(counts: Array, values: Array) -> Array:
    """Σ over sequences of count × value, `[resample, ...]`, where 0 × inf is 0."""
    if np.isfinite(values).all():
        return np.tensordot(counts, values, axes=1)
    sums: Array = np.tensordot(counts, np.where(np.isfinite(values), values, 0), axes=1)
    with np.errstate(invalid="ignore"):
        for test, special in ((np.isposinf, np.inf), (np.isneginf, -np.inf), (np.isnan, np.nan)):
            sums += np.where(np.tensordot(counts, test(values), axes=1) > 0, special, 0)
    return sums


def ratio(
    sums: ArrayLike, sizes: ArrayLike = 1
) -> tuple[Callable[[Array], Array], NDArray[np.int64]]:
    """Σ sums / Σ sizes as a statistic of the sequences that have a size, and their rows."""
    totals = np.asarray(sums, dtype=np.float64)
    weights = np.asarray(sizes, dtype=np.float64)
    weights = weights.reshape(weights.shape + (1,) * (totals.ndim - weights.ndim))
    weights = np.broadcast_to(weights, (len(totals), *weights.shape[1:]))
    used = weights.reshape(len(totals), -1).any(axis=1)
    rows = np.flatnonzero(used) if used.any() else np.arange(len(totals))
    totals, weights = totals[rows], weights[rows]

    def statistic(counts: Array) -> Array:
        with np.errstate(invalid="ignore", divide="ignore"):
            return weighted_sums(counts, totals) / weighted_sums(counts, weights)

    return statistic, rows


def mean(sums: ArrayLike, sizes: ArrayLike = 1, *, seed: int) -> Estimate:
    """Σ sums / Σ sizes over the first axis, the sequences: each scored position counts once."""
    statistic, rows = ratio(sums, sizes)
    return estimate(statistic, len(rows), seed=seed)
