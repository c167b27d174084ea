"""The probabilities of a Dyck component's moves: one table, read by sampler and likelihood alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Literal, get_args

import numpy as np
import scipy.optimize
from numpy.typing import NDArray
from torch import Tensor

from mixlens.errors import MixlensError
from mixlens.tasks.distributions import Array
from mixlens.tasks.drawing import thresholds
from mixlens.tasks.dyck.brackets import EOS, FIRST, Types

Noise = Literal["none", "uninformative", "informative"]
NOISES: tuple[str, ...] = get_args(Noise)

START, FREE, CLOSING, FORCED = PHASES = range(4)
"""The phases of a string: no bracket yet, room to open one, no such room, and only enough room to
close the component's own open brackets."""

UNINFORMATIVE_RATE = 0.005
PUSH = 0.9
UNSEEN_ACCURACY = 0.9
_MIN_WEIGHT = 0.05
_MAX_NOISE = 0.5


@dataclass(frozen=True, eq=False)
class Rules:
    """Several components, as pushdown automata.

    Attributes:
        table: `[component, phase, top, token]`, the probability of each next token. `top` is the
            type on top of the stack; the last one is the empty stack.
        own: `[component, type]`, whether a type is the component's own, and so always pushed.
        push: the probability that any other opener is pushed. Above 0, the stack is hidden.
        limit: the most brackets in a string.
    """

    table: Array
    own: NDArray[np.bool_]
    push: float
    limit: int

    @property
    def empty(self) -> int:
        return int(self.own.shape[1])

    @cached_property
    def own_openers(self) -> NDArray[np.bool_]:
        """`[component, token]`: whether a token opens one of the component's own types."""
        openers = np.zeros((len(self.own), self.table.shape[-1]), dtype=bool)
        openers[:, FIRST::2] = self.own
        return openers

    @cached_property
    def thresholds(self) -> Tensor:
        """`table`, made cumulative for drawing."""
        return thresholds(self.table)


def membership(languages: Sequence[Types], d_vocab: int) -> NDArray[np.bool_]:
    return np.array([np.isin(np.arange((d_vocab - FIRST) // 2), types) for types in languages])


def balanced_weights(own: NDArray[np.bool_], prior: Array) -> Array:
    """`[component, type]`: shares of the openers that make all types equally frequent overall.

    Where that would take a type out of a component, it keeps a twentieth of the top weight.
    """
    weights = own.any(axis=0).astype(float)
    for _ in range(200):
        shares: Array = own * weights / (own @ weights)[:, None]
        weights = weights / np.maximum(prior @ shares, 1e-9)
        weights = (weights / weights.max()).clip(min=_MIN_WEIGHT) * own.any(axis=0)
    return shares.round(12)


def build_rules(
    weights: Array,
    *,
    limit: int,
    close: float,
    end: float,
    noise: str = "none",
    rate: float | None = None,
    noisy_types: Types = (),
) -> Rules:
    """Components with these shares of openers. Noise is on the `noisy_types` that they lack."""
    own, (n, k) = weights > 0, weights.shape
    informative = noise == "informative"
    clean = np.zeros((n, len(PHASES), k + 1, FIRST + 2 * k))
    leave = np.zeros((k + 1, FIRST + 2 * k))
    leave[np.arange(k), FIRST + 1 + 2 * np.arange(k)] = leave[k, EOS] = 1
    leaving = np.append(np.full(k, close), end)[:, None]
    clean[:, START, :, FIRST::2] = weights[:, None]
    clean[:, FREE] = leaving * leave + (1 - leaving) * clean[:, START]
    clean[:, CLOSING] = clean[:, FORCED] = leave
    stray = np.zeros_like(clean)
    for index in range(n if noise != "none" else 0):
        unseen = np.array([kind for kind in noisy_types if not own[index, kind]], dtype=int)
        each = rate or UNINFORMATIVE_RATE
        if informative and rate is None and len(unseen):
            each = _calibrated_rate(limit, close, end) / len(unseen)
        stray[index, : CLOSING if informative else FORCED, :, FIRST + 2 * unseen] = each
        stray[index, :FORCED, :, FIRST + 2 * unseen + 1] = each * (1 - PUSH * informative)
    stray *= 1 - leave  # the closer of the bracket on top is no noise
    if (total := stray.sum(axis=-1, keepdims=True)).max() >= 1:
        raise MixlensError(f"noise_rate leaves no probability for a component's own: lower {each}")
    return Rules(stray + (1 - total) * clean, own, PUSH * informative, limit)


@cache
def _calibrated_rate(limit: int, close: float, end: float) -> float:
    """The probability of an unseen opener at which 90% of strings have no error.

    An error is an opener that isn't pushed, or a wrong closer. The recursion over depths overlooks
    the few moves at which a wrong closer is impossible, so the share is met to about 0.01.
    """
    depth = np.arange(limit + 2)

    def excess_accuracy(rate: float) -> float:
        mass, ended, error = (depth == 0).astype(float), 0.0, (1 - PUSH) * rate
        for count in range(limit + 1):
            spare, rest = limit - count - depth, 1 - rate - error
            leave = np.where(depth > 0, close, end * (count > 0))
            up = mass * np.where(spare >= 2, PUSH * rate + rest * (1 - leave), 0)
            down = mass * np.where(spare >= 2, rest * leave, 1 - error * (spare >= 1))
            ended += down[0]
            mass = np.append(0, up[:-1]) + np.append(down[1:], 0)
        return ended - UNSEEN_ACCURACY

    if excess_accuracy(_MAX_NOISE) > 0:
        return _MAX_NOISE
    return round(float(scipy.optimize.brentq(excess_accuracy, 0, _MAX_NOISE, xtol=1e-8)), 6)
