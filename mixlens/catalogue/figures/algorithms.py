"""Figures of what a model reads and has memorised, and of its error."""

from functools import partial

import xarray as xr
from matplotlib.axes import Axes

from mixlens.catalogue.algorithms import BORROWED, OF_PHASES
from mixlens.catalogue.figures.decomposition import DIAGRAM_SIZE
from mixlens.catalogue.layout import Figures, panels
from mixlens.interp import plots
from mixlens.interp.axes import (
    diversity_axis,
    first_seed,
    last_checkpoint,
    run_axes,
)


def _phases(result: xr.Dataset, *, y: str | None, ax: Axes) -> Axes:
    names = {OF_PHASES + name: name for name in (*BORROWED, "space")}
    ax = plots.phase_diagram(result.drop_vars(BORROWED, errors="ignore").rename(names), y=y, ax=ax)
    ax.set_title("the blend of the task's mechanisms", fontsize=10)
    return ax


def statistics_figures(result: xr.Dataset) -> Figures:
    axes, y = run_axes(result), diversity_axis(result)
    if result.sizes.get("step", 1) > 1:
        draws = [partial(plots.statistics_diagram, y=y)]
        if f"{OF_PHASES}weight" in result:
            draws.insert(0, partial(_phases, y=y))
        others = [axis for axis in axes if axis != y]
        yield from panels(
            "what_is_read", result, others, draws, across=True, size=DIAGRAM_SIZE, share=False
        )
    size = (3.4, 2.7) if result.sizes.get("step", 1) > 1 else (4.8, 4.0)
    yield from panels("statistics", result, axes, [plots.statistics_used], size=size)


def prior_figures(result: xr.Dataset) -> Figures:
    axes, y = run_axes(result), diversity_axis(result)
    one_seed, runs = first_seed(result)
    if result.sizes.get("step", 1) > 1:
        if y and result.sizes[y] > 1:
            others = [axis for axis in axes if axis != y]
            yield from panels("memorisation", result, others, [plots.memorisation], size=(4.8, 3.4))
        yield from panels(
            "memorisation_by_component",
            one_seed,
            runs,
            [plots.memorisation],
            size=(3.7, 3.3),
            share=False,
        )
    draw = partial(plots.recovered_matrices, most=8)
    yield from panels("recovered_prior", one_seed, runs, [draw], size=(5.6, 2.5), share=False)


def markov_probe_figures(result: xr.Dataset) -> Figures:
    if "step" in result.dims:
        yield from panels("probes", result, run_axes(result), [plots.markov_probes])


def error_figures(result: xr.Dataset) -> Figures:
    name = "loss" if "loss" in result else "kl"
    yield from panels(name, last_checkpoint(result, name), run_axes(result), [plots.by_position])
