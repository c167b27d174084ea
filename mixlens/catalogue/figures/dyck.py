"""Figures of grammatical accuracy and of component specialization."""

from collections.abc import Callable
from functools import partial

import xarray as xr
from matplotlib.axes import Axes

from mixlens.catalogue.dyck import accuracies
from mixlens.catalogue.layout import HEIGHT, Figures, panels
from mixlens.interp.axes import run_axes
from mixlens.interp.plots import bayes, components
from mixlens.interp.plots.keys import Page
from mixlens.interp.plots.style import title


def grammar_figures(result: xr.Dataset) -> Figures:
    means = accuracies(result)
    models, rows = means["model"].values, means["accuracy"].isel(model=0, language=0).size
    shape = -(-len(models) // 3), min(3, len(models))
    figure = Page((1 + 2.6 * shape[1], min(HEIGHT, 0.4 + (0.7 + 0.42 * rows) * shape[0])))
    # The Bayes models start a row of their own, so that each kind of noise has one.
    trained = int(means["n_kept"].notnull().any(means["n_kept"].dims[1:]).sum())
    for index, model in enumerate(models):
        place = index if index < trained else index + -trained % 3
        ax = bayes.accuracy_table(means, model=model, ax=figure.add_subplot(*shape, place + 1))
        ax.tick_params(labelleft=place % 3 == 0)
    figure.supxlabel(means["rule"].item().replace("; ", ";\n"), fontsize=8)
    yield "grammar_table", figure
    if "step" in result.dims:
        draws = [bayes.accuracy_over_training]
        yield from panels("grammar_over_training", result, run_axes(result), draws)


def specialization_figures(result: xr.Dataset) -> Figures:
    runs = run_axes(result) + run_axes(result, seeds=True)
    plots: dict[str, Callable[..., Axes]] = {
        "": components.specialization,
        "_map": components.component_map,
    }
    if result.sizes.get("step", 0) > 1:
        plots["_paths"] = components.specialization_paths
        plots["_over_training"] = components.specialization_over_training
    for suffix, plot in plots.items():
        size = _size(result, simplex=suffix in ("", "_paths"))
        yield from panels(f"specialization{suffix}", result, runs, [plot], size=size, share=False)


def best_specialization_figures(result: xr.Dataset) -> Figures:
    runs = run_axes(result, seeds=None)
    plots: dict[str, Callable[..., Axes]] = {
        "": components.specialization,
        "_map": components.component_map,
    }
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
        title(ax, "not run")
        return ax
    ax = plot(run.sel(ablation=ablation, drop=True), ax=ax)
    step = f", step {run['selected_step'].item():.0f}" if "selected_step" in run else ""
    left_out = "" if run["kept"] else ", left out"
    title(ax, f"{ablation} ablation{step}{left_out}")
    return ax
