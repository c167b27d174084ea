"""Knockouts of each head, or of named sets of parts."""

from collections.abc import Iterator
from typing import Annotated, Any

import xarray as xr
from matplotlib.figure import Figure
from pydantic import Field

from mixlens.interp import plots
from mixlens.interp.analyses.heads.knockouts import TOLERANCE, ablate, knockout
from mixlens.interp.inputs.options import DRAWS
from mixlens.interp.inputs.positions import select
from mixlens.interp.interventions.replacements import Ablation
from mixlens.interp.predictors.metrics import MetricName, scoring
from mixlens.interp.results.axes import run_axes
from mixlens.models.config import Count, ModelConfig
from mixlens.studies.analyses.analysis import PositionsSetting, StudyAnalysis, require_parts
from mixlens.studies.analyses.layout import panels
from mixlens.tasks.task import Task


class Knockout(StudyAnalysis):
    main = "effect"

    parts: list[str] | str | None = None
    ablation: Ablation = "noise"
    metric: MetricName = "loss"
    positions: PositionsSetting = None
    at: PositionsSetting = None
    draws: Count = DRAWS
    tolerance: Annotated[float, Field(ge=0)] = TOLERANCE

    def check(self, task: Task, model: ModelConfig) -> None:
        super().check(task, model)
        require_parts(self.parts, task, model)
        batch = task.sample(self.n_sequences, seed=self.seed)
        scoring(self.metric, batch, self.positions)
        select(self.at, batch.mask, "at")

    def measure(self, source: Any, data: Any = None, **inputs: Any) -> xr.Dataset:
        options = self.options("parts") | inputs
        if self.parts is None:
            return knockout(source, data, **options)
        return ablate(source, data, self.parts, **options)

    def figures(self, result: xr.Dataset) -> Iterator[tuple[str, Figure]]:
        # Head 0.1 of one seed has nothing to do with head 0.1 of another.
        runs = run_axes(result) + run_axes(result, seeds=True)
        draw = plots.effects if "part" in result.dims else plots.head_map
        size = (5.6, 4.2) if not runs else (3.6, 2.8)
        yield "knockout", panels(result, runs, [draw], size=size, share=False)
        if "step" in result.dims:
            draws = [plots.effects_over_training]
            yield "knockout_over_training", panels(result, runs, draws, size=size, share=False)
