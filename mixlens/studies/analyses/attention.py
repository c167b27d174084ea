"""Attention patterns and the fit-free probes over training, and what the Markov paper says of them."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Annotated, Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.figure import Figure
from pydantic import Field

from mixlens.interp import plots
from mixlens.interp.analyses.by_task.markov_probes import markov_probes
from mixlens.interp.analyses.heads.attention import attention_maps, pattern_scores
from mixlens.interp.inputs.positions import select
from mixlens.interp.plots.style import text
from mixlens.interp.results.axes import (
    along_diversity,
    diversity_axis,
    first_seed,
    in_space,
    run_axes,
    slices,
)
from mixlens.interp.results.timeline import last_checkpoint
from mixlens.interp.stats.verdicts import above, unanimous, verdict_of
from mixlens.models.config import Count, ModelConfig
from mixlens.studies.analyses.analysis import PositionsSetting, StudyAnalysis
from mixlens.studies.analyses.layout import panels
from mixlens.studies.claims.finding import Finding, estimate_of, finding, seed_mean
from mixlens.tasks.capabilities import require_chains
from mixlens.tasks.task import Task

INDUCTION = 0.3
_MOST_MAPS = 8


class Patterns(StudyAnalysis):
    main = "score"

    n_sequences: Annotated[int, Field(ge=2, le=10**7)] = 100
    positions: PositionsSetting = None

    def check(self, task: Task, model: ModelConfig) -> None:
        super().check(task, model)
        select(self.positions, task.sample(16).mask)

    def measure(self, source: Any, task: Task | None = None) -> xr.Dataset:
        return pattern_scores(source, task, **self.options())

    def completed(self, result: xr.Dataset, others: Mapping[str, xr.Dataset]) -> xr.Dataset:
        if "decomposition" not in others:
            return result
        fit = in_space(others["decomposition"], None)
        return result.merge(fit[["ood_kl", "predicted_ood_kl", "weight"]], join="left")

    def figures(self, result: xr.Dataset) -> Iterator[tuple[str, Figure]]:
        result, runs = first_seed(result)
        names = "previous_token", "induction", "current_token"
        draws = [partial(plots.pattern_scores, pattern=name) for name in names]
        yield (
            "patterns",
            panels(result, runs, [*draws, *[plots.ood_prediction] * ("ood_kl" in result)]),
        )

    def findings(self, result: xr.Dataset) -> Iterator[Finding]:
        if "weight" not in result or not {"BICL", "BLBA"} <= set(result["mechanism"].values):
            return
        for where, runs in along_diversity(result):
            title, most = list(runs.items())[-1]
            outcomes = [_emergence(run) for _, run in slices(most, run_axes(most, seeds=True))]
            yield finding(
                "OOD KL falls as an induction head forms, with many chains",
                "\n".join(f"{told} at {title}" for _, told in outcomes),
                unanimous(verdict_of(holds) for holds, _ in outcomes),
                where,
            )
            yield _diagonal(runs, where)


def _emergence(run: xr.Dataset) -> tuple[bool | None, str]:
    """The largest rise of the best induction score is within a checkpoint of OOD KL's largest fall."""
    run = run.dropna("step", subset=["ood_kl"])
    if run.sizes["step"] < 3:
        return None, "too few checkpoints"
    score = run["score"].sel(pattern="induction").max(["layer", "head"]).values
    rise, fall = np.diff(score).argmax() + 1, np.diff(run["ood_kl"].values).argmin() + 1
    steps = run["step"].values
    told = (
        f"the induction score rises most by step {steps[rise]} and peaks at {score.max():.2f}; "
        f"OOD KL falls most by step {steps[fall]}"
    )
    return bool(abs(rise - fall) <= 1 and score.max() > INDUCTION), told


def _diagonal(runs: Mapping[str, xr.Dataset], where: str) -> Finding:
    """In the run in which BICL falls furthest, from BICL's peak to the end."""

    def fall(title: str) -> float:
        bicl = runs[title].sel(mechanism="BICL")
        lost = bicl["weight"].max("step") - last_checkpoint(bicl, "weight")["weight"]
        return float(lost.mean().fillna(0))

    title = max(runs, key=fall)
    changes = []
    for _, run in slices(runs[title], run_axes(runs[title], seeds=True)):
        run = run.dropna("step", subset=["ood_kl"])
        if run.sizes["step"]:
            peak = run.isel(step=run["weight"].sel(mechanism="BICL").values.argmax())
            head = peak["score"].sel(pattern="induction", drop=True).argmax(["layer", "head"])
            changes.append(
                (last_checkpoint(run, "ood_kl")["score"] - peak["score"]).isel(head).to_series()
            )
    diagonal, induction = (
        seed_mean(xr.DataArray([change[name] for change in changes]))
        for name in ("current_token", "induction")
    )
    return finding(
        "BLBA adds diagonal attention to the induction head",
        f"from BICL's peak to the end at {title}, the strongest induction head's score on its own "
        f"position changes by {diagonal:+.3f}, and on induction by {induction:+.2f}",
        above(diagonal, 0),
        where,
    )


class Attention(StudyAnalysis):
    main = "attention"

    length: Count = 24

    def measure(self, source: Any, task: Task | None = None) -> xr.Dataset:
        return attention_maps(source, task, **self.options("n_sequences"))

    def table(self, result: xr.Dataset) -> pd.DataFrame:
        return super().table(_middle_run(result)[["attention", "token"]])

    def figures(self, result: xr.Dataset) -> Iterator[tuple[str, Figure]]:
        [(title, run)] = slices(part := _middle_run(result), first_seed(part)[1])
        places = [(i, j) for i in run["layer"].values for j in run["head"].values]
        draws = [partial(plots.attention_map, layer=i, head=j) for i, j in places[-_MOST_MAPS:]]
        dims = ["step"] * ("step" in run.dims)
        figure = panels(run, dims, draws, size=(2.6, 2.9), share=False, across=True)
        figure.suptitle(text(title))
        yield "attention", figure


def _middle_run(result: xr.Dataset) -> xr.Dataset:
    """The figure and the table show one run; the result has all."""
    result, runs = first_seed(result)
    return result.isel({axis: [(result.sizes[axis] - 1) // 2] for axis in runs})


class Probes(StudyAnalysis):
    main = "bigram_utilisation"

    def check(self, task: Task, model: ModelConfig) -> None:
        super().check(require_chains(task), model)

    def measure(self, source: Any, task: Task | None = None) -> xr.Dataset:
        return markov_probes(source, task, **self.options())

    def figures(self, result: xr.Dataset) -> Iterator[tuple[str, Figure]]:
        if "step" in result.dims:
            yield "probes", panels(result, run_axes(result), [plots.markov_probes])

    def findings(self, result: xr.Dataset) -> Iterator[Finding]:
        if result.sizes.get(diversity_axis(result), 1) < 2:
            return
        for where, runs in along_diversity(last_checkpoint(result, self.main)):
            (few, first), *_, (many, last) = runs.items()
            near, far = (estimate_of(run, "retrieval_proximity") for run in (first, last))
            uses = (estimate_of(run, "bigram_utilisation") for run in (first, last))
            measured = (
                f"retrieval proximity {near:.2f} at {few} and {far:.2f} at {many}; "
                "bigram utilisation {:.2f} and {:.2f}".format(*uses)
            )
            claim = "Without a fit: with few chains the model retrieves a training matrix"
            yield finding(claim, measured, above(near, 0.5), where)
