"""Figures and tables of grammatical accuracy and of component specialization."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import pandas as pd
import xarray as xr
from matplotlib.axes import Axes

from mixlens.catalogue.entry import Figures
from mixlens.catalogue.layout import HEIGHT, panels
from mixlens.claims.bayes import accuracy_findings
from mixlens.claims.judging import Finding
from mixlens.interp import tables
from mixlens.interp.analyses.behaviour import information_sharing
from mixlens.interp.analyses.grammar import THRESHOLD, Rule, accuracy_table, select_runs
from mixlens.interp.axes import run_axes
from mixlens.interp.declaring import analysis
from mixlens.interp.lift import Analysis, Source, lift, task_or_default
from mixlens.interp.plots import bayes, components
from mixlens.interp.plots.keys import Page
from mixlens.interp.results import with_settings
from mixlens.models.config import BelowOne
from mixlens.signatures import descriptions, documented
from mixlens.tasks.task import Task

_MOST_COLUMNS = 10


@documented(descriptions(select_runs))
def grammar_table(
    result: xr.Dataset, *, rule: Rule = "id", threshold: BelowOne = THRESHOLD
) -> pd.DataFrame:
    """The selected checkpoints, summed up over seeds. The result itself has them all."""
    return tables.table(accuracy_table(result, rule=rule, threshold=threshold), "accuracy")


def grammar_findings(result: xr.Dataset, *, rule: Rule, threshold: float) -> Iterator[Finding]:
    return accuracy_findings(select_runs(result, rule=rule, threshold=threshold))


def grammar_figures(result: xr.Dataset, *, rule: Rule, threshold: float) -> Figures:
    table = accuracy_table(result, rule=rule, threshold=threshold)
    models, rows = table["model"].values, table["accuracy"].isel(model=0, language=0).size
    shape = -(-len(models) // 3), min(3, len(models))
    figure = Page((1 + 2.6 * shape[1], min(HEIGHT, 0.4 + (0.7 + 0.42 * rows) * shape[0])))
    # The Bayes models start a row of their own, so that each kind of noise has one.
    trained = int(table["n_kept"].notnull().any(table["n_kept"].dims[1:]).sum())
    for index, model in enumerate(models):
        place = index + (index >= trained) * (-trained % 3)
        ax = bayes.accuracy_table(table, model=model, ax=figure.add_subplot(*shape, place + 1))
        ax.tick_params(labelleft=place % 3 == 0)
    figure.supxlabel(table["rule"].item().replace("; ", ";\n"), fontsize=8)
    yield "grammar_table", figure
    if "step" in result.dims:
        draws = [bayes.accuracy_over_training]
        yield from panels("grammar_over_training", result, run_axes(result), draws)


def specialization_figures(result: xr.Dataset) -> Figures:
    runs = run_axes(result) + run_axes(result, seeds=True)
    plots: dict[str, Any] = {"": components.specialization, "_map": components.component_map}
    if result.sizes.get("step", 0) > 1:
        plots["_paths"] = components.specialization_paths
        plots["_over_training"] = components.specialization_over_training
    for suffix, plot in plots.items():
        size = _size(result, simplex=suffix in ("", "_paths"))
        yield from panels(f"specialization{suffix}", result, runs, [plot], size=size, share=False)


def best_specialization_figures(result: xr.Dataset) -> Figures:
    runs = run_axes(result, seeds=None)
    plots: dict[str, Any] = {"": components.specialization, "_map": components.component_map}
    for suffix, plot in plots.items():
        draws = [partial(_under, ablation, plot) for ablation in result["ablation"].values.tolist()]
        size = _size(result, simplex=not suffix)
        yield from panels(
            f"best_specialization{suffix}", result, runs, draws, size=size, share=False
        )


def _size(result: xr.Dataset, *, simplex: bool) -> tuple[float, float]:
    if result.sizes["part"] <= 7 and result.sizes["component"] <= 3:
        return (3.5, 3.9) if simplex else (3.3, 2.5)
    return (4.6, 5.2) if simplex else (5.6, 4.8)


def _under(ablation: str, plot: Callable[..., Axes], run: xr.Dataset, ax: Axes) -> Axes:
    if not run["score"].count():
        ax.set_axis_off()
        ax.set_title("not run", fontsize=10)
        return ax
    ax = plot(run.sel(ablation=ablation, drop=True), ax=ax)
    step = f", step {run['selected_step'].item():.0f}" if "selected_step" in run else ""
    left_out = "" if run["kept"] else ", left out"
    ax.set_title(f"{ablation} ablation{step}{left_out}", fontsize=10)
    return ax


def specialization_summary(result: xr.Dataset) -> pd.DataFrame:
    names = result["component"].values.tolist() * (result.sizes["component"] <= _MOST_COLUMNS)
    scores = {f"score {name}": result["score"].sel(component=name, drop=True) for name in names}
    shown = ["total", "specialization", "null", "p_value", "serves"]
    shown += [name for name in ("selected_step", "kept") if name in result]
    frame = tables.table(result[shown].assign(scores), "total").dropna(subset="total")
    return frame[[*result["total"].dims, *shown, *scores]]


@analysis(options_of=information_sharing)
def sharing_of_run(model: Source, **options: Any) -> xr.Dataset:
    """Split the OOD error of the task's own Bayes predictor into its best component's and the rest."""

    def prepare(own: Task | None) -> Analysis:
        result = information_sharing(task_or_default(None, own), **options)
        return lambda _: result

    return lift(model, prepare)


def with_selection(
    result: xr.Dataset, *, rule: Rule = "id", threshold: BelowOne = THRESHOLD
) -> xr.Dataset:
    """Record which checkpoint of each run the summary, the figures and the claims are about.

    Args:
        rule: "id" takes the best ID validation accuracy, and of equals the latest. "ood" is the
            paper's: the best nested OOD accuracy, which is then an overestimate. Or "last".
        threshold: a run is `kept` if that checkpoint's ID validation accuracy is above this.
    """
    return with_settings(result, {"rule": rule, "threshold": threshold})
