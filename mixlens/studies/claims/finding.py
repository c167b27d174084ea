"""A claim about a number, judged by its interval over seeds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import scipy.stats
import xarray as xr

from mixlens.interp.stats.bootstrap import LEVEL

Verdict = Literal["reproduced", "not reproduced", "inconclusive"]


@dataclass(frozen=True)
class Measured:
    """A mean with its 95% interval: Student's over seeds, or with one seed that over sequences."""

    value: float
    low: float
    high: float
    seeds: int

    @classmethod
    def over_seeds(cls, values: xr.DataArray) -> "Measured":
        """`values` has no dimensions but seeds. One seed alone gives no interval."""
        known = values.values[np.isfinite(values.values)].reshape(-1)
        mean = float(known.mean()) if known.size else np.nan
        if known.size < 2:
            return cls(mean, np.nan, np.nan, known.size)
        half = scipy.stats.t.ppf((1 + LEVEL) / 2, known.size - 1) * scipy.stats.sem(known)
        return cls(mean, mean - half, mean + half, known.size)

    @classmethod
    def of(cls, result: xr.Dataset, name: str) -> "Measured":
        """Over seeds, and no narrower than over sequences: all seeds are scored on the same ones."""
        found = cls.over_seeds(result[name])
        if f"{name}_low" not in result:
            return found
        low, high = (result[f"{name}_{end}"].mean().item() for end in ("low", "high"))
        return cls(found.value, np.fmin(found.low, low), np.fmax(found.high, high), found.seeds)

    def mapped(self, function: Callable[[float], float]) -> "Measured":
        """Through an increasing function."""
        return Measured(function(self.value), function(self.low), function(self.high), self.seeds)

    def above(self, bound: float) -> Verdict:
        return _verdict(self.low > bound, self.high <= bound)

    def below(self, bound: float) -> Verdict:
        return _verdict(self.high < bound, self.low >= bound)

    def __format__(self, spec: str) -> str:
        interval = "" if np.isnan(self.low) else f" [{self.low:{spec}}, {self.high:{spec}}]"
        return f"{self.value:{spec}}{interval}"


def _verdict(holds: bool, fails: bool) -> Verdict:
    return "reproduced" if holds else "not reproduced" if fails else "inconclusive"


@dataclass(frozen=True)
class Finding:
    """A claim, what was measured, and whether that bears it out. `where` names the runs."""

    claim: str
    measured: str
    verdict: Verdict
    where: str = ""


def unanimous(outcomes: Sequence[bool | None]) -> Verdict:
    """The verdict of several seeds. None is a seed that couldn't be measured."""
    if outcomes and all(outcomes):
        return "reproduced"
    return "not reproduced" if set(outcomes) == {False} else "inconclusive"
