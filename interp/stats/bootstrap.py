"""Confidence intervals, by resampling whole sequences."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.stats
from numpy.typing import ArrayLike, NDArray

from mixlens.seeds import stream

Array = NDArray[np.float64]

LEVEL = 0.95
RESAMPLES = 400
_BATCH_ELEMENTS = 2**21


class Estimate(NamedTuple):
    value: Array
    low: Array
    high: Array

    def at(self, index: Any) -> "Estimate":
        return Estimate(*(array[index] for array in self))

    def mapped(self, increasing: Callable[[Array], Array]) -> "Estimate":
        return Estimate(*map(increasing, self))

    def __format__(self, spec: str) -> str:
        """A single estimate as "0.42 [0.39, 0.45]"."""
        interval = "" if np.isnan(self.low) else f" [{self.low:{spec}}, {self.high:{spec}}]"
        return f"{self.value:{spec}}{interval}"

    def variables(self, name: str, dims: Sequence[str] = ()) -> dict[str, Any]:
        """`name`, `name_low` and `name_high`, for an `xarray.Dataset`."""
        names = name, f"{name}_low", f"{name}_high"
        return {key: (tuple(dims), array) for key, array in zip(names, self, strict=True)}


def estimate(statistic: Callable[[Array], Array], n: int, *, seed: int) -> Estimate:
    """A percentile bootstrap over `n` sequences. One sequence has no interval.

    `statistic` maps how often each sequence was drawn, `[resample, n]`, to `[resample, ...]`.
    """
    value = statistic(np.ones((1, n)))[0]
    if n < 2:
        return Estimate(value, np.full_like(value, np.nan), np.full_like(value, np.nan))

    def of_indices(indices: NDArray[np.int64], axis: int) -> Array:
        counts = np.stack([np.bincount(row, minlength=n) for row in indices.reshape(-1, n)])
        values = np.moveaxis(statistic(counts.astype(np.float64)), 0, -1)
        return values if indices.ndim > 1 else values[..., 0]

    with warnings.catch_warnings():
        # A statistic that is undefined in some resample is expected, and is passed over below.
        warnings.simplefilter("ignore")
        draws = scipy.stats.bootstrap(
            (np.arange(n),),
            of_indices,
            n_resamples=RESAMPLES,
            batch=max(1, _BATCH_ELEMENTS // max(n, value.size)),
            vectorized=True,
            method="percentile",
            rng=stream(seed, "bootstrap"),
        ).bootstrap_distribution
        quantile: Any = np.nanquantile if np.isnan(draws).any() else np.quantile
        low = quantile(draws, (1 - LEVEL) / 2, axis=-1, method="lower")
        high = quantile(draws, (1 + LEVEL) / 2, axis=-1, method="higher")
    return Estimate(value, low, high)


def weighted_sums(counts: Array, values: Array) -> Array:
    """Σ over sequences of count × value, `[resample, ...]`, where 0 × inf is 0."""
    if np.isfinite(values).all():
        return np.tensordot(counts, values, axes=1)
    sums: Array = np.tensordot(counts, np.where(np.isfinite(values), values, 0), axes=1)
    with np.errstate(invalid="ignore"):
        for test, special in ((np.isposinf, np.inf), (np.isneginf, -np.inf), (np.isnan, np.nan)):
            sums += np.where(np.tensordot(counts, test(values), axes=1) > 0, special, 0)
    return sums


def mean(sums: ArrayLike, sizes: ArrayLike = 1, *, seed: int) -> Estimate:
    """Σ sums / Σ sizes over the first axis, the sequences: each scored position counts once."""
    totals = np.asarray(sums, dtype=np.float64)
    weights = np.asarray(sizes, dtype=np.float64)
    weights = weights.reshape(weights.shape + (1,) * (totals.ndim - weights.ndim))
    weights = np.broadcast_to(weights, (len(totals), *weights.shape[1:]))
    used = weights.reshape(len(totals), -1).any(axis=1)
    totals, weights = (totals[used], weights[used]) if used.any() else (totals, weights)

    def ratio(counts: Array) -> Array:
        with np.errstate(invalid="ignore", divide="ignore"):
            return weighted_sums(counts, totals) / weighted_sums(counts, weights)

    return estimate(ratio, len(totals), seed=seed)
