"""Whether the residual stream represents the posterior, and whether training put it there."""

from collections.abc import Iterator

import numpy as np
import xarray as xr

from mixlens.claims.judging import (
    FINE_MARGIN,
    Finding,
    claim,
    conditions,
    evidence,
    evidence_of,
    untestable,
)
from mixlens.interp.axes import last_checkpoint
from mixlens.interp.verdicts import Criterion

LINEAR = claim(
    "The last residual stream holds the posterior linearly, with R² above 0.9",
    Criterion("the probe's R² on held-out sequences", above=0.9),
)
LEARNT = claim(
    "Training at least halves that probe's error",
    Criterion(
        "the probe's error (1 − R²) at the last checkpoint, as a share of that at the first,",
        below=0.5,
    ),
)


def probe_findings(result: xr.Dataset) -> Iterator[Finding]:
    for where, part in conditions(last_checkpoint(result, "r2", "depth")):
        last = last_checkpoint(part, "r2")
        r2, control = (evidence_of(last, name).within(-np.inf) for name in ("r2", "r2_control"))
        measured = f"held-out R² {r2:.3f}; shuffled control {control:.3f}"
        yield LINEAR.judge(r2, measured=measured, where=where)
        if part.sizes.get("step", 1) > 1:
            # An untrained model already carries much of whatever the last tokens decide.
            first = part.isel(step=0, drop=True)["r2"]
            left, start = evidence((1 - last["r2"]) / (1 - first)).within(0, np.inf), first.mean()
            yield LEARNT.judge(
                left,
                measured=f"R² was {start:.3f} at first; the error left is {left:.2f} of that one",
                where=where,
                unless=untestable("at the ceiling from the start", when=start > 1 - FINE_MARGIN),
            )
