"""Judging an estimate against a margin, and combining the verdicts of criteria and of seeds."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Literal, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from mixlens.errors import MixlensError
from mixlens.interp.stats.bootstrap import LEVEL, Estimate
from mixlens.interp.stats.jackknife import Measured, student

Verdict = Literal["supported", "refuted", "inconclusive"]
T = TypeVar("T")


@dataclass(frozen=True)
class Criterion:
    """One thing that a hypothesis demands: that `measured` is `above` a margin, or `below` it.

    It is met when the whole interval is on that side, and failed when none of it is.

    Attributes:
        name: what is measured, as the result shows it.
        measured: a function from an error rate α to a value with the low and the high end of its
            interval of level 1 − α. `Trial.mean` and `Trial.share` make one.
        above: the margin that it must exceed.
        below: the margin that it must stay under. Give one of the two.
        note: a remark for the result.

    Example:
        >>> small = ml.circuits.Criterion("KL", lambda alpha: (0.004, 0.002, 0.006), below=0.01)
        >>> small.below
        0.01
    """

    name: str
    measured: Measured
    _: KW_ONLY
    above: float | None = None
    below: float | None = None
    note: str = ""

    def __post_init__(self) -> None:
        if (self.above is None) == (self.below is None):
            raise MixlensError(f"the criterion {self.name} needs one margin: give above or below")


@dataclass(frozen=True)
class Rule:
    """What a paper's claim demands of a quantity: to be `above` a margin, `below` one, or both.

    The interval that is judged is that of the mean over seeds, or with `each_seed` their range.
    """

    quantity: str
    _: KW_ONLY
    above: float | None = None
    below: float | None = None
    each_seed: bool = False

    def __post_init__(self) -> None:
        if self.above is None and self.below is None:
            raise MixlensError(f"the rule on {self.quantity} needs a margin: give above or below")

    def __str__(self) -> str:
        margins = (("above", self.above), ("below", self.below))
        sides = " and ".join(f"{side} {at:g}" for side, at in margins if at is not None)
        return f"{self.quantity} must be {sides}" + " in each seed" * self.each_seed

    def judge(self, estimate: Estimate) -> Verdict:
        margins = ((above, self.above), (below, self.below))
        return all_of(side(estimate, at) for side, at in margins if at is not None)


def verdict_of(holds: bool | None) -> Verdict:
    """The verdict of a rule that needs no interval. None is a rule that couldn't be measured."""
    return "inconclusive" if holds is None else "supported" if holds else "refuted"


def above(estimate: Estimate, margin: float) -> Verdict:
    """Supported if the whole interval is above the margin, and refuted if none of it is."""
    return verdict_of(True if estimate.low > margin else False if estimate.high <= margin else None)


def below(estimate: Estimate, margin: float) -> Verdict:
    return above(Estimate(-estimate.value, -estimate.high, -estimate.low), -margin)


def all_of(verdicts: Iterable[str]) -> Verdict:
    """The verdict of a claim with several parts: one failure refutes it, and support takes all."""
    given = set(verdicts)
    return verdict_of(False if "refuted" in given else True if given == {"supported"} else None)


def until_supported(candidates: Iterable[tuple[T, Verdict]]) -> list[T]:
    """Which may be the first to hold: the first that is supported, and the open ones before it."""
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
