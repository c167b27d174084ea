"""Whether the residual stream represents the posterior, and whether training put it there."""

from collections.abc import Iterator

import xarray as xr

from mixlens.interp.results.axes import run_axes, slices
from mixlens.interp.results.timeline import last_checkpoint
from mixlens.interp.stats.verdicts import above, below
from mixlens.studies.claims.finding import Finding, estimate_of, finding, seed_mean

REPRESENTED = 0.9
_LINEAR = f"The last residual stream holds the posterior linearly, with R² above {REPRESENTED}"


def probe_findings(result: xr.Dataset) -> Iterator[Finding]:
    for where, part in slices(last_checkpoint(result, "r2", "depth"), run_axes(result)):
        last = last_checkpoint(part, "r2")
        r2, control = estimate_of(last, "r2"), estimate_of(last, "r2_control")
        measured = f"held-out R² {r2:.3f}; shuffled control {control:.3f}"
        yield finding(_LINEAR, measured, above(r2, REPRESENTED), where)
        if part.sizes.get("step", 1) > 1:
            # An untrained model already carries much of whatever the last tokens decide.
            first = part.isel(step=0, drop=True)["r2"]
            left = seed_mean((1 - last["r2"]) / (1 - first))
            claim, start = "Training at least halves that probe's error", first.mean()
            measured = f"R² was {start:.3f} at first; the error left is {left:.2f} of that one"
            yield finding(claim, measured, below(left, 0.5), where)
