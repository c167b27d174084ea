"""The decomposition of every checkpoint, its control, its residuals, and its heads."""

from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any, Literal

import pandas as pd
import xarray as xr
from matplotlib.figure import Figure
from pydantic import Field

from mixlens.interp import plots
from mixlens.interp.analyses.mechanisms.attribution import attribute
from mixlens.interp.analyses.mechanisms.boundaries import phase_boundaries
from mixlens.interp.analyses.mechanisms.decomposition import EPSILON, Decomposer, decompose
from mixlens.interp.analyses.mechanisms.outputs import named_mechanisms
from mixlens.interp.analyses.mechanisms.residuals import residuals
from mixlens.interp.interventions.replacements import Ablation
from mixlens.interp.results.axes import diversity_axis, diversity_names, first_seed, run_axes
from mixlens.interp.results.tables import table
from mixlens.interp.results.timeline import last_checkpoint
from mixlens.models.config import ModelConfig, Positive
from mixlens.studies.analyses.analysis import PositionsSetting, StudyAnalysis
from mixlens.studies.analyses.layout import panels
from mixlens.studies.claims import markov as markov_findings
from mixlens.studies.claims import variants as variant_findings
from mixlens.studies.claims.finding import Finding
from mixlens.studies.imports import imported
from mixlens.tasks.task import Predictor, Task

LARGE: dict[str, Any] = {"size": (5.6, 4.2), "share": False}


class Fitted(StudyAnalysis):
    """Options of a fit. Each of `extra` names a function from the task to a predictor."""

    positions: PositionsSetting = None
    mechanisms: list[str] | None = None
    extra: dict[str, str] | None = None

    def options(self, *without: str) -> dict[str, Any]:
        own = {"mechanisms": self._with_extra} if self.extra else {}
        return super().options("extra", *without) | own

    def _with_extra(self, task: Task) -> dict[str, Predictor]:
        own = {name: imported(path)(task) for name, path in (self.extra or {}).items()}
        return named_mechanisms(task, self.mechanisms) | own

    def is_plain_data(self) -> bool:
        return not self.extra

    def check(self, task: Task, model: ModelConfig) -> None:
        super().check(task, model)
        shared = {"positions", "mechanisms", "tempered", "epsilon"}
        Decomposer(task, n_sequences=16, **{k: v for k, v in self.options().items() if k in shared})


class Decomposition(Fitted):
    main = "weight"

    space: Literal["logit", "probability", "both"] = "both"
    tempered: Positive | None = None
    epsilon: Annotated[float, Field(gt=0, lt=0.5)] = EPSILON
    reverse: bool = False

    def measure(self, source: Any, task: Task | None = None) -> xr.Dataset:
        return decompose(source, task, **self.options())

    def more_tables(self, result: xr.Dataset) -> Iterator[tuple[str, pd.DataFrame]]:
        if "step" in result.dims and "BICL" in result["mechanism"]:
            yield "boundaries", table(phase_boundaries(result), "start")

    def diagrams(self, result: xr.Dataset) -> Figure:
        y, spaces = diversity_axis(result), result["space"].values.reshape(-1).tolist()
        draws = [
            partial(plots.phase_diagram, y=y, space=space, legend=space == spaces[0])
            for space in reversed(spaces)
        ]
        return panels(result, [a for a in run_axes(result) if a != y], draws, across=True, **LARGE)

    def figures(self, result: xr.Dataset) -> Iterator[tuple[str, Figure]]:
        axes, spaces = run_axes(result), result["space"].values.reshape(-1).tolist()
        if "step" not in result.dims:
            yield "weights", panels(result, axes, [partial(plots.weights, space=s) for s in spaces])
            return
        y = diversity_axis(result)
        others = [axis for axis in axes if axis != y]
        yield "phase_diagram", self.diagrams(result)
        if others:
            draw = partial(plots.phase_diagram, y=y)
            yield "phase_diagrams_side_by_side", panels(result, others, [draw], size=(4.2, 3.8))
        yield "ood_kl", panels(result, others, [partial(plots.ood_map, y=y)], **LARGE)
        if y and y in diversity_names(result) and result.sizes[y] > 1:
            draw = partial(plots.ood_by_diversity, x=y)
            yield "diversity_threshold", panels(result, others, [draw], size=(4.4, 3.4))
        for space in spaces:
            draws = [partial(plot, space=space) for plot in (plots.weights, plots.ood_prediction)]
            yield f"weights_{space}", panels(result, axes, draws)
        draws = [partial(plots.kl_over_training, data=data) for data in ("id", "ood")]
        yield "kl_over_training", panels(result, axes, draws)

    def findings(self, result: xr.Dataset) -> Iterator[Finding]:
        if "step" in result.dims:
            yield from markov_findings.phase_findings(result)
            yield from variant_findings.variant_findings(result)
            yield markov_findings.prediction_finding(result)


class Control(Decomposition):
    """The decomposition again, with blunted retrieval as a rival to in-context learning."""

    space: Literal["logit", "probability", "both"] = "probability"
    tempered: Positive = 4.0

    def figures(self, result: xr.Dataset) -> Iterator[tuple[str, Figure]]:
        yield "phase_diagram_with_control", self.diagrams(result)

    def findings(self, result: xr.Dataset) -> Iterator[Finding]:
        yield from markov_findings.control_findings(result)


class Residuals(Fitted):
    main = "residual"

    space: Literal["logit", "probability"] = "probability"

    def measure(self, source: Any, task: Task | None = None) -> xr.Dataset:
        return residuals(source, task, **self.options())

    def figures(self, result: xr.Dataset) -> Iterator[tuple[str, Figure]]:
        draws = [partial(plots.residuals, by=by) for by in ("position", "token")]
        yield "residuals", panels(result, run_axes(result), draws, size=(3.9, 2.9), share=False)


class Attribution(Fitted):
    main = "weight_change"

    ablation: Ablation = "mean"
    space: Literal["logit", "probability"] = "logit"
    shapley: bool = False
    tempered: Positive | None = None

    def measure(self, source: Any, task: Task | None = None) -> xr.Dataset:
        return attribute(source, task, **self.options())

    def figures(self, result: xr.Dataset) -> Iterator[tuple[str, Figure]]:
        result, runs = first_seed(result)
        maps = ["weight_change", "shapley"][: 1 + ("shapley" in result)]
        draws = [partial(plots.attribution, variable=name) for name in maps]
        yield "attribution", panels(result, runs, draws, size=(4.6, 3.8), share=False)
        if result.sizes.get("step", 1) > 1:
            # The two mechanisms that the last checkpoints have most of.
            weights = last_checkpoint(result, "r2")["weight"].drop_sel(mechanism="uniform")
            peaks = weights.max([dim for dim in weights.dims if dim != "mechanism"]).to_series()
            names = sorted(peaks.nlargest(2).index)
            draws = [
                partial(plots.weights),
                *(partial(plots.attribution, mechanism=name) for name in names),
            ]
            yield "attribution_over_training", panels(result, runs, draws)
