"""Grammatical accuracy, component specialization, and the test of OOD behaviour."""

from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any, Literal

import pandas as pd
import torch
import xarray as xr
from matplotlib.figure import Figure
from pydantic import Field

from mixlens.interp.analyses.bayes import behaviour
from mixlens.interp.analyses.by_task.grammar_accuracy import (
    Examiner,
    grammar_accuracy,
    require_bayes_tokens,
)
from mixlens.interp.analyses.by_task.selection import THRESHOLD, Rule, accuracy_table, select_runs
from mixlens.interp.analyses.heads.component_scores import N_PROMPTS
from mixlens.interp.analyses.heads.specialization import MARGIN, compared_components, specialization
from mixlens.interp.analyses.mechanisms.decomposition import CLOSE_KL
from mixlens.interp.inputs.options import DRAWS
from mixlens.interp.plots import components, grammar
from mixlens.interp.results import tables
from mixlens.interp.results.axes import run_axes
from mixlens.models.config import Count, Fraction, ModelConfig, Positive
from mixlens.studies.analyses.analysis import PositionsSetting, StudyAnalysis, require_parts
from mixlens.studies.analyses.layout import panels
from mixlens.studies.claims.dyck import accuracy_findings, specialization_findings
from mixlens.studies.claims.finding import Finding
from mixlens.tasks.task import Task

Sequences = Annotated[int, Field(ge=2, le=10**7)]
_MOST_PANELS = 24


class Grammar(StudyAnalysis):
    """Its table has the selected checkpoints, summed up over seeds; its result has them all."""

    main = "accuracy"

    n_sequences: Sequences = N_PROMPTS
    baselines: bool = True
    bayes_tokens: Count | None = None
    rule: Rule = "id"
    threshold: Fraction = THRESHOLD

    def check(self, task: Task, model: ModelConfig) -> None:
        require_bayes_tokens(Examiner(task, self.n_sequences, self.seed), self.bayes_tokens)

    def measure(self, source: Any, task: Task | None = None) -> xr.Dataset:
        return grammar_accuracy(source, task, **self.options("rule", "threshold"))

    def table(self, result: xr.Dataset) -> pd.DataFrame:
        return tables.table(self._summed_up(result), self.main)

    def figures(self, result: xr.Dataset) -> Iterator[tuple[str, Figure]]:
        table = self._summed_up(result)
        models, rows = table["model"].values, table["accuracy"].isel(model=0, language=0).size
        shape = -(-len(models) // 3), min(3, len(models))
        figure = Figure(
            (1 + 2.6 * shape[1], 0.4 + (0.7 + 0.42 * rows) * shape[0]), layout="constrained"
        )
        # The Bayes models start a row of their own, so that each kind of noise has one.
        trained = int(table["n_kept"].notnull().any(table["n_kept"].dims[1:]).sum())
        for index, model in enumerate(models):
            place = index + (index >= trained) * (-trained % 3)
            ax = grammar.accuracy_table(
                table, model=model, ax=figure.add_subplot(*shape, place + 1)
            )
            ax.tick_params(labelleft=place % 3 == 0)
        figure.supxlabel(table["rule"].item().replace("; ", ";\n"), fontsize=8)
        yield "grammar_table", figure
        if "step" in result.dims:
            yield (
                "grammar_over_training",
                panels(result, run_axes(result), [grammar.accuracy_over_training]),
            )

    def findings(self, result: xr.Dataset) -> Iterator[Finding]:
        return accuracy_findings(select_runs(result, rule=self.rule, threshold=self.threshold))

    def _summed_up(self, result: xr.Dataset) -> xr.Dataset:
        return accuracy_table(result, rule=self.rule, threshold=self.threshold)


class Specialization(StudyAnalysis):
    main = "score"

    n_sequences: Sequences = N_PROMPTS
    parts: list[str] | str = "heads"
    ablation: Literal["noise", "zero", "mean", "resample"] = "noise"
    score: Literal["grammar", "kl"] | None = None
    components: list[str | int] | None = None
    positions: PositionsSetting = None
    draws: Count = DRAWS
    margin: Annotated[float, Field(ge=0, le=1)] = MARGIN

    def check(self, task: Task, model: ModelConfig) -> None:
        require_parts(self.parts, task, model)
        compared_components(task, **self.options("parts", "ablation", "draws", "margin"))

    def measure(self, source: Any, task: Task | None = None) -> xr.Dataset:
        return specialization(source, task, **self.options())

    def figures(self, result: xr.Dataset) -> Iterator[tuple[str, Figure]]:
        seeds = run_axes(result, seeds=True)
        runs = run_axes(result) + seeds
        while seeds and result["total"].isel(part=0, step=0).size > _MOST_PANELS:
            result = result.isel({seeds.pop(): [0]})
        plots: dict[str, Any] = {"": components.specialization, "_map": components.component_map}
        if result.sizes.get("step", 0) > 1:
            plots["_paths"] = components.specialization_paths
            plots["_over_training"] = components.specialization_over_training
        draw = partial(panels, result, runs, share=False)
        for suffix, plot in plots.items():
            size = (4.4, 5.2) if suffix in ("", "_paths") else (4.4, 3.6)
            yield f"specialization{suffix}", draw([plot], size=size)

    def findings(self, result: xr.Dataset) -> Iterator[Finding]:
        return specialization_findings(result)


class Behaviour(StudyAnalysis):
    main = "distance"

    n_sequences: Sequences = behaviour.N_SEQUENCES
    generalist: str | None = None
    positions: PositionsSetting = None
    tolerance: Positive = CLOSE_KL

    def check(self, task: Task, model: ModelConfig) -> None:
        super().check(task, model)
        options: Any = self.options() | {"n_sequences": 16}
        behaviour.behaviour(lambda x: torch.zeros(*x.shape, task.d_vocab_out), task, **options)

    def measure(self, source: Any, task: Task | None = None) -> xr.Dataset:
        return behaviour.behaviour(source, task, **self.options())
