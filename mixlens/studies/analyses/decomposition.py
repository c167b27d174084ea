"""The decomposition of every checkpoint, and KL by context length."""

from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any, Literal

import xarray as xr
from matplotlib.figure import Figure
from pydantic import Field

from mixlens.interp import plots
from mixlens.interp.context import kl_by_context
from mixlens.interp.decomposition import EPSILON, Decomposer, decompose
from mixlens.models.config import ModelConfig, Positive
from mixlens.studies.analyses.analysis import (
    Finding,
    PositionsSetting,
    StudyAnalysis,
    panels,
    run_axes,
)
from mixlens.studies.analyses.markov_findings import phase_findings, prediction_finding
from mixlens.tasks.task import Task


class Decomposition(StudyAnalysis):
    main = "weight"

    space: Literal["logit", "probability", "both"] = "both"
    positions: PositionsSetting = None
    mechanisms: list[str] | None = None
    tempered: Positive | None = None
    epsilon: Annotated[float, Field(gt=0, lt=0.5)] = EPSILON
    reverse: bool = False

    def check(self, task: Task, model: ModelConfig) -> None:
        super().check(task, model)
        Decomposer(task, **self.options() | {"n_sequences": 16})

    def measure(self, source: Any, task: Task | None = None) -> xr.Dataset:
        return decompose(source, task, **self.options())

    def figures(self, result: xr.Dataset) -> Iterator[tuple[str, Figure]]:
        axes, spaces = run_axes(result), result["space"].values.reshape(-1).tolist()
        if "step" not in result.dims:
            yield "weights", panels(result, axes, [partial(plots.weights, space=s) for s in spaces])
            return
        y = diversity_axis(result)
        others = [axis for axis in axes if axis != y]
        diagrams = [
            partial(plots.phase_diagram, y=y, space=space, legend=space == spaces[0])
            for space in reversed(spaces)
        ]
        large: dict[str, Any] = {"size": (5.6, 4.2), "share": False}
        yield "phase_diagram", panels(result, others, diagrams, across=True, **large)
        yield "ood_kl", panels(result, others, [partial(plots.ood_map, y=y)], **large)
        for space in spaces:
            draws = [partial(plot, space=space) for plot in (plots.weights, plots.ood_prediction)]
            yield f"weights_{space}", panels(result, axes, draws)
        draws = [partial(plots.kl_over_training, data=data) for data in ("id", "ood")]
        yield "kl_over_training", panels(result, axes, draws)

    def findings(self, result: xr.Dataset) -> Iterator[Finding]:
        if "step" in result.dims:
            yield from phase_findings(result, diversity_axis(result))
            yield prediction_finding(result)


def diversity_axis(result: xr.Dataset) -> str | None:
    """The vertical axis of the phase diagram."""
    axes = run_axes(result)
    several = [axis for axis in axes if result.sizes[axis] > 1]
    return next(
        iter([axis for axis in several if axis in ("n_chains", "n")] or several or axes), None
    )


class Context(StudyAnalysis):
    main = "kl"

    def measure(self, source: Any, task: Task | None = None) -> xr.Dataset:
        return kl_by_context(source, task, **self.options())

    def figures(self, result: xr.Dataset) -> Iterator[tuple[str, Figure]]:
        draws = [partial(plots.kl_by_context, data=data) for data in ("id", "ood")]
        yield "kl_by_context", panels(result, run_axes(result), draws)
