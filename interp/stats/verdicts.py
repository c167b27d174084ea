"""Judging an estimate against a margin."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from mixlens.errors import MixlensError
from mixlens.interp.stats.bootstrap import Estimate
from mixlens.interp.stats.jackknife import Measured

Verdict = Literal["supported", "refuted", "inconclusive"]


@dataclass(frozen=True)
class Criterion:
    """One thing that a hypothesis demands: that `measured` is `above` a margin, or `below` it.

    It is met when the whole interval is on that side, and failed when none of it is.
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


def outcome(found: Estimate, margin: float, above: bool) -> Verdict:
    worst, best = (
        (found.low - margin, found.high - margin)
        if above
        else (
            margin - found.high,
            margin - found.low,
        )
    )
    return "supported" if worst > 0 else "refuted" if best <= 0 else "inconclusive"


def verdict(outcomes: Iterable[str]) -> Verdict:
    """One failure refutes, and support takes all."""
    found = set(outcomes)
    if "refuted" in found:
        return "refuted"
    return "supported" if found == {"supported"} else "inconclusive"
