"""The linear probe for the posterior or the belief state."""

from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any

import xarray as xr
from matplotlib.figure import Figure
from pydantic import Field

from mixlens.interp import plots
from mixlens.interp.analyses.probes import Target, probe, probe_targets
from mixlens.interp.inputs.positions import select
from mixlens.interp.results.axes import first_seed, run_axes, slices
from mixlens.interp.results.timeline import last_checkpoint
from mixlens.interp.stats.verdicts import above, below
from mixlens.models.config import ModelConfig
from mixlens.studies.analyses.analysis import PositionsSetting, StudyAnalysis
from mixlens.studies.analyses.layout import panels
from mixlens.studies.claims.finding import Finding, estimate_of, finding, seed_mean
from mixlens.tasks.task import Task

REPRESENTED = 0.9


class Probe(StudyAnalysis):
    main = "r2"

    n_sequences: Annotated[int, Field(ge=4, le=10**7)] = 1000
    target: Target = "auto"
    positions: PositionsSetting = None

    def check(self, task: Task, model: ModelConfig) -> None:
        super().check(task, model)
        probe_targets(task, batch := task.sample(16), self.target)
        select(self.positions, batch.mask)

    def measure(self, source: Any, task: Task | None = None) -> xr.Dataset:
        return probe(source, task, **self.options())

    def figures(self, result: xr.Dataset) -> Iterator[tuple[str, Figure]]:
        yield "probe", panels(result, run_axes(result), [plots.probe], size=(4.8, 3.4))
        if "exact" in result and result["exact"].notnull().any("point").all("corner").any():
            draws = [partial(plots.probe_simplex, points=name) for name in ("exact", "decoded")]
            options: Any = {"size": (4.8, 4.6), "share": False, "across": True}
            yield "probe_simplex", panels(*first_seed(result), draws, **options)

    def findings(self, result: xr.Dataset) -> Iterator[Finding]:
        for where, part in slices(last_checkpoint(result, "r2", "depth"), run_axes(result)):
            last = last_checkpoint(part, "r2")
            found, control = estimate_of(last, "r2"), estimate_of(last, "r2_control")
            measured = f"held-out R² {found:.3f}; shuffled control {control:.3f}"
            claim = f"The last residual stream holds the posterior linearly, with R² above {REPRESENTED}"
            yield finding(claim, measured, above(found, REPRESENTED), where)
            if part.sizes.get("step", 1) > 1:
                # An untrained model already carries much of whatever the last tokens decide.
                first = part.isel(step=0, drop=True)["r2"]
                left = seed_mean((1 - last["r2"]) / (1 - first))
                measured = (
                    f"R² was {first.mean():.3f} at first; the error left is {left:.2f} of that one"
                )
                yield finding(
                    "Training at least halves that probe's error", measured, below(left, 0.5), where
                )
