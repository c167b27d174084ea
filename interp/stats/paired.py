"""Many paired tests at once, with intervals that hold together.

A difference must pass two tests. One is Student's, at Bonferroni's share of the error rate, which
gives the interval its width but assumes normal differences. The other assumes nothing about their
shape: the difference must stand out among those that swapping the two conditions within seeds gives
(Westfall and Young's least p-value). n seeds have 2ⁿ⁻¹ such swaps, so a level of 5% takes six.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtr, stdtrit

from mixlens.interp.stats.bootstrap import Array, Estimate
from mixlens.seeds import stream

_SWAPS = 1024
_ROUNDING = 1e-6


class Paired(NamedTuple):
    """For each cell: its mean, its corrected p-value, and how many seeds have a difference.

    A cell with fewer than `seeds_needed`, or with nothing but zeros, has no interval and no p-value.
    """

    mean: Estimate
    p_value: Array
    pairs: NDArray[np.int64]


def seeds_needed(alpha: float) -> int:
    """The fewest seeds that all differ in one direction by chance with a probability of `alpha`."""
    return math.ceil(1 - math.log2(alpha))


def paired_tests(differences: Array, alpha: float) -> Paired:
    """Test whether each cell of `differences[seed, cell]` has mean 0. NaN is a missing pair.

    Args:
        differences: between two conditions, the same two in every cell.
        alpha: the chance that any interval misses.
    """
    known = ~np.isnan(differences)
    filled, pairs = np.where(known, differences, 0.0), known.sum(axis=0)
    mean = np.where(pairs > 0, filled.sum(axis=0) / pairs.clip(min=1), np.nan)
    reach, p_value = np.full((2, len(mean)), np.nan)
    tested = (pairs >= seeds_needed(alpha)) & filled.any(axis=0)
    if count := int(tested.sum()):
        seeds = known[:, tested].any(axis=1)
        values, n = filled[seeds][:, tested], pairs[tested]
        error = _standard_error(mean[tested], (values**2).sum(axis=0), n)
        raw = 2 * stdtr(n - 1, -abs(mean[tested]) / error)
        swapped = _least_p_values(values, n, _swaps(len(values), alpha))
        orders = len(swapped) + 1
        beaten = np.searchsorted(swapped, raw, side="right")
        p_value[tested] = np.maximum(count * raw, (beaten + 1) / orders).clip(max=1)
        # Where the swaps deny a difference that Student's test finds, the interval widens to hold 0.
        levels = np.array([[alpha / count], [min(alpha / count, swapped[int(alpha * orders) - 1])]])
        narrow, wide = -stdtrit(np.arange(1, n.max()), levels / 2)[:, n - 2]
        reach[tested] = error * np.where(p_value[tested] <= alpha, narrow, wide)
    return Paired(Estimate(mean, mean - reach, mean + reach), p_value, pairs)


def _standard_error(mean: Array, squares: Array, n: NDArray[np.int64]) -> Array:
    """Of the mean of `n` values. If all are equal, the error that gives the sign test's p-value."""
    spread = np.sqrt((squares - n * mean**2).clip(min=0) / (n - 1))
    counts = np.arange(2, n.max() + 1)
    t_of_signs = -stdtrit(counts - 1, 0.5 ** counts.clip(max=200))[n - 2]
    equal = spread <= _ROUNDING * abs(mean)
    error: Array = np.where(equal, abs(mean) / t_of_signs, spread / np.sqrt(n))
    return error


def _swaps(seeds: int, alpha: float) -> Array:
    """The signs `[swap, seed]` of the other ways to swap the conditions, or of a sample of them."""
    most = max(_SWAPS, math.ceil(10 / alpha))
    if 2 ** (seeds - 1) <= most:
        return np.array([*itertools.product([1.0], *[[1.0, -1.0]] * (seeds - 1))])[1:]
    return stream(0, "swaps").choice([1.0, -1.0], (most - 1, seeds))


def _least_p_values(values: Array, pairs: NDArray[np.int64], signs: Array) -> Array:
    """For each swap, the least p-value of any cell of `values[seed, cell]`, sorted."""
    least = np.ones(len(signs))
    # At a root mean square of 1, t grows with the mean, so only each swap's largest mean is needed.
    scaled = values / np.sqrt(pairs * (values**2).sum(axis=0))
    for n in np.unique(pairs):
        cells = np.flatnonzero(pairs == n)
        for chunk in np.array_split(cells, -(-len(cells) * len(signs) // 2**20)):
            means = signs @ scaled[:, chunk]
            np.abs(means, out=means)
            # A mean of 1 is of equal values. They get the sign test, so another cell may beat them.
            unequal = means.max(axis=1, where=means < 1 - _ROUNDING**2, initial=0)
            largest = np.stack([means.max(axis=1), unequal])
            t = (largest / _standard_error(largest, n, n)).max(axis=0)
            least = np.minimum(least, 2 * stdtr(n - 1, -t))
    # A swap that ties with the data counts against them, whatever the rounding.
    return np.sort(least) * (1 - _ROUNDING)
