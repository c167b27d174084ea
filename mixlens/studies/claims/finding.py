"""A paper's claim, with what a study measured of it."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import xarray as xr

from mixlens.interp.stats.bootstrap import Estimate
from mixlens.interp.stats.verdicts import Verdict, over_seeds

Wording = Literal["reproduced", "not reproduced", "inconclusive"]
WORDING: dict[Verdict, Wording] = {
    "supported": "reproduced",
    "refuted": "not reproduced",
    "inconclusive": "inconclusive",
}


@dataclass(frozen=True)
class Finding:
    """A claim, what was measured, and whether that bears it out. `where` names the runs."""

    claim: str
    measured: str
    verdict: Wording
    where: str = ""


def finding(claim: str, measured: str, verdict: Verdict, where: str = "") -> Finding:
    return Finding(claim, measured, WORDING[verdict], where)


def seed_mean(values: xr.DataArray) -> Estimate:
    """The mean over the seeds that have a value. `values` has no dimensions but seeds."""
    return over_seeds(values.values[np.isfinite(values.values)])


def estimate_of(result: xr.Dataset, name: str) -> Estimate:
    """A variable over seeds, with an interval no narrower than its own over sequences.

    All seeds are scored on the same sequences, so their spread leaves that error out.
    """
    mean = seed_mean(result[name])
    if f"{name}_low" not in result:
        return mean
    low, high = (result[f"{name}_{end}"].mean().item() for end in ("low", "high"))
    return Estimate(mean.value, np.fmin(mean.low, low), np.fmax(mean.high, high))
