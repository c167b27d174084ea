"""Probability tables: keeping them on a device, checking them, and drawing from them.

A task draws in two ways. `sample` uses a numpy generator on the host (`draw`), and also gives the
true distributions. `sample_from` is a function of uniform numbers on any device (`thresholds` and
`pick`). They use their random numbers differently, and a stored run continues on the one that it
began with, so neither may change what it returns for a seed.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from mixlens.errors import MixlensError

Array = NDArray[np.float64]

HOST = "cpu"
_HOST_ELEMENTS, _DEVICE_ELEMENTS = 2**21, 2**27
# Wide enough for a row typed with four decimals, or saved in single precision.
_SUM_TOLERANCE = 1e-3

FEW_ROWS = 6
"""Up to this many, computing all rows of a table is faster than grouping places by their row."""

MIN_LOG_WEIGHT = -60.0
"""The floor on a posterior weight's logarithm, relative to the largest.

Smaller weights would be denormal numbers, which are slow, or zero, which would rule out a token
that only an improbable component allows.
"""

_copies: Any = WeakIdKeyDictionary()
_checking = ContextVar("checking", default=True)


def on_host(device: torch.device) -> bool:
    """Whether small operations are cheap, and code may branch on the values of a tensor."""
    return device.type == HOST


def moved(table: Tensor | NDArray[Any], device: torch.device) -> Tensor:
    """A table that never changes, on `device`. It is copied there once, and freed with `table`."""
    if isinstance(table, Tensor) and table.device == device:
        return table
    copies: dict[torch.device, Tensor] = _copies.setdefault(table, {})
    if device not in copies:
        copies[device] = torch.asarray(table, device=device, copy=True)
    return copies[device]


def rows_that_fit(device: torch.device, width: int) -> int:
    """How many rows of `width` numbers one temporary array may have."""
    return max(1, (_HOST_ELEMENTS if on_host(device) else _DEVICE_ELEMENTS) // max(1, width))


def in_chunks(function: Callable[..., Tensor], width: int, *arrays: Tensor) -> Tensor:
    """`function(*arrays)`, where it treats each row by itself and needs `width` numbers for one."""
    size = rows_that_fit(arrays[0].device, width)
    if len(arrays[0]) <= size:
        return function(*arrays)
    chunks = zip(*(array.split(size) for array in arrays), strict=True)
    return torch.cat([function(*chunk) for chunk in chunks])


def mixed_rows(
    weights: Float[Tensor, "*at component"],
    tables: Float[Tensor, "row next component"],
    rows: Int[Tensor, "*at"],
) -> Float[Tensor, "*at next"]:
    """Σᵢ weightsᵢ tables[row, :, i], with the row that each place names."""
    if len(tables) <= FEW_ROWS or not on_host(rows.device):
        every_row = (weights @ tables.flatten(0, 1).T).unflatten(-1, tables.shape[:2])
        index = rows[..., None, None].expand(*rows.shape, 1, tables.shape[1])
        return torch.gather(every_row, -2, index)[..., 0, :]
    order, sizes = rows.flatten().argsort(), rows.flatten().bincount(minlength=len(tables))
    groups = weights.flatten(0, -2).index_select(0, order).split(sizes.tolist())
    mixed = torch.cat([table @ group.T for table, group in zip(tables, groups, strict=True)], 1).T
    return mixed.new_empty(mixed.shape).index_copy_(0, order, mixed).view(*rows.shape, -1)


@contextmanager
def unchecked() -> Iterator[None]:
    """Skip the checks of prompts, each of which waits for the device. For a task's own samples."""
    previous = _checking.set(False)
    try:
        yield
    finally:
        _checking.reset(previous)


def checking() -> bool:
    """Whether prompts are to be checked, which they are outside `unchecked`."""
    return _checking.get()


def as_array(name: str, values: ArrayLike) -> Array:
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu().double().numpy()
    try:
        return np.array(values, dtype=np.float64)
    except (TypeError, ValueError):
        raise MixlensError(f"{name} must be numbers, in rows of equal length") from None


def distributions(name: str, values: ArrayLike) -> Array:
    """A read-only copy whose last axis sums to 1, or an error that names the first bad row."""
    array = as_array(name, values)
    if array.ndim == 0 or array.size == 0:
        raise MixlensError(f"{name} must be a list of probabilities, not {values!r}")
    if len(invalid := np.argwhere(~np.isfinite(array) | (array < 0))):
        index = invalid[0]
        where = f"{name}{index.tolist()}"
        raise MixlensError(f"{where} is {array[tuple(index)]}: a probability lies between 0 and 1")
    sums = array.sum(axis=-1, keepdims=True)
    if len(unnormalised := np.argwhere(abs(sums - 1) > _SUM_TOLERANCE)):
        index = unnormalised[0]
        where = f"{name}{index[:-1].tolist() or ''}"
        transposed = array.ndim > 2 and np.allclose(array.sum(axis=-2), 1, atol=_SUM_TOLERANCE)
        fix = "the columns do, so transpose it" if transposed else "divide it by its sum"
        raise MixlensError(f"{where} sums to {sums[tuple(index)]:.6g}, not 1: {fix}")
    # Rows that are exact to rounding stay untouched, so that a stored task keeps its digest.
    array = np.where(abs(sums - 1) > 1e-12, array / sums, array)
    array.flags.writeable = False
    return array


def component_prior(prior: ArrayLike | None, n: int) -> Array:
    array = distributions("prior", np.full(n, 1 / n) if prior is None else prior)
    if array.shape != (n,):
        raise MixlensError(f"prior has {array.size} entries: give one for each of {n} components")
    return array


def require_positive(name: str, value: object) -> None:
    if not isinstance(value, int | float | np.number) or not 0 < float(value) < math.inf:
        raise MixlensError(f"{name} must be a number above 0, not {value!r}")


def dirichlet(rng: np.random.Generator, alpha: float, shape: tuple[int, ...]) -> Array:
    """Distributions along the last axis, each from the symmetric Dirichlet(`alpha`)."""
    # A small alpha underflows to exact zeros, which could split a chain in two, or leave Bayes
    # undefined on the sequences of a fresh component.
    return np.maximum(rng.dirichlet(np.full(shape[-1], alpha), size=shape[:-1]), 1e-12)


def draw(probabilities: Array, rng: np.random.Generator) -> NDArray[np.int64]:
    """One index for each distribution on the last axis; never one of probability zero."""
    cumulative = probabilities.cumsum(axis=-1)
    uniform = rng.random((*cumulative.shape[:-1], 1)) * cumulative[..., -1:]
    chosen: NDArray[np.int64] = (cumulative <= uniform).sum(axis=-1)
    return chosen


def long_run(matrices: Array, initial: Array | None, *, stop_early: bool = False) -> Array:
    """The long-run share of each state. Without `initial` it must not depend on the start.

    `stop_early` ends once every chain has forgotten its start. That moves the last digits.
    """
    # The lazy chain (I + T) / 2 has the same limit as T's time average, and is never periodic.
    limit = (matrices + np.eye(matrices.shape[-1])) / 2
    for _ in range(60):
        limit = limit @ limit
        limit /= limit.sum(axis=-1, keepdims=True)
        if stop_early and np.ptp(limit, axis=1).max() < 1e-13:
            break
    if initial is not None:
        return (initial[..., None, :] @ limit)[:, 0]
    if len(reducible := np.flatnonzero(np.ptp(limit, axis=1).max(axis=-1) > 1e-6)):
        raise MixlensError(
            f"matrices[{reducible[0]}] is reducible and has no single stationary distribution to "
            "start from: give initial"
        )
    return limit[:, 0]


def thresholds(probabilities: ArrayLike) -> Float[Tensor, "*shape option"]:
    """Cumulative probabilities that end at exactly 1, so that no impossible option is drawn."""
    cumulative = np.asarray(probabilities).cumsum(axis=-1)
    return torch.tensor(cumulative / cumulative[..., -1:], dtype=torch.float32)


def pick(
    bounds: Float[Tensor, "*shape option"], uniforms: Float[Tensor, "..."]
) -> Int[Tensor, "..."]:
    """The option of each uniform number. Several rows of `thresholds` each take a row of them."""
    return torch.searchsorted(bounds, uniforms.contiguous(), right=True)


def standard_normal(uniforms: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    """The quantile of N(0, 1) at the middle of each number's interval, which is never infinite."""
    return (2 * uniforms - 1 + 2.0**-24).erfinv() * 2**0.5


class Walks:
    """A mixture of chains, in which a state leads to one of several options.

    Option i leads to state i mod k. A Markov chain's options are its states, and a hidden one's
    are the pairs of a token and a state.

    Args:
        prior: `[chain]`.
        start: `[chain, state]`.
        options: `[chain, state, option]`.
    """

    def __init__(self, prior: ArrayLike, start: ArrayLike, options: ArrayLike) -> None:
        self._tables = [thresholds(table) for table in (prior, start, options)]

    def __call__(
        self, uniforms: Float[Tensor, "batch 2+move"]
    ) -> tuple[Int[Tensor, "batch"], Int[Tensor, "batch 1"], Int[Tensor, "batch move"]]:
        """Each row's chain, first state, and the options that it then takes."""
        prior, start, options = (moved(table, uniforms.device) for table in self._tables)
        _, k, n_options = options.shape

        def walk(uniforms: Tensor) -> Tensor:
            chain = pick(prior, uniforms[:, 0])
            first = pick(start[chain], uniforms[:, 1:2])
            # Each move is drawn for every state that it might start from.
            taken = pick(options[chain], uniforms[:, None, 2:].expand(-1, k, -1))
            before = _states_before(taken if n_options == k else taken % k, first[:, None])
            return torch.cat([chain[:, None], first, taken.gather(1, before)[:, 0]], dim=1)

        drawn = in_chunks(walk, k * max(2 * uniforms.shape[1], n_options), uniforms)
        return drawn[:, 0], drawn[:, 1:2], drawn[:, 2:]


def _states_before(
    maps: Int[Tensor, "batch state move"], first: Int[Tensor, "batch 1 1"]
) -> Int[Tensor, "batch 1 move"]:
    """The state before each move, where `maps[:, i, t]` is the state to which move t takes i.

    Composing the moves in pairs halves the problem, so the number of kernel launches grows with the
    logarithm of the length, and the work only linearly.
    """
    if (length := maps.shape[2]) == 1:
        return first
    if length % 2:
        maps = F.pad(maps, (0, 1))
    even, odd = maps[..., ::2], maps[..., 1::2]
    before_even = _states_before(odd.gather(1, even), first)
    return torch.stack([before_even, even.gather(1, before_even)], dim=3).flatten(2)[..., :length]
