"""Figures of what a model reads and has memorised, and of its error."""

from functools import partial

import xarray as xr

from mixlens.catalogue.figures.decomposition import DIAGRAM_SIZE
from mixlens.catalogue.layout import Figures, panels
from mixlens.interp import plots
from mixlens.interp.axes import (
    diversity_axis,
    first_seed,
    last_checkpoint,
    run_axes,
)


def statistics_figures(result: xr.Dataset) -> Figures:
    """A diagram of a sweep over training, and otherwise each statistic's R²."""
    axes, y = run_axes(result), diversity_axis(result)
    if result.sizes.get("step", 1) > 1 and y and result.sizes[y] > 1:
        others, draw = [axis for axis in axes if axis != y], partial(plots.statistics_diagram, y=y)
        yield from panels("what_is_read", result, others, [draw], size=DIAGRAM_SIZE, share=False)
    else:
        yield from panels("statistics", result, axes, [plots.statistics_used], size=(4.8, 3.6))


def prior_figures(result: xr.Dataset) -> Figures:
    """The share that is memorised in a sweep over training, and otherwise the components."""
    axes, y = run_axes(result), diversity_axis(result)
    one_seed, runs = first_seed(result)
    over_training = [plots.memorisation] if result.sizes.get("step", 1) > 1 else []
    if over_training and y and result.sizes[y] > 1:
        others = [axis for axis in axes if axis != y]
        yield from panels("memorisation", result, others, over_training, size=(4.4, 2.8))
        return
    if over_training:
        name = "memorisation_by_component"
        yield from panels(name, one_seed, runs, over_training, size=(3.7, 4), share=False)
    draw = partial(plots.recovered_matrices, most=9)
    yield from panels("recovered_prior", one_seed, runs, [draw], size=(4.4, 2.8), share=False)


def markov_probe_figures(result: xr.Dataset) -> Figures:
    if "step" in result.dims:
        yield from panels("probes", result, run_axes(result), [plots.markov_probes])


def error_figures(result: xr.Dataset) -> Figures:
    name = "loss" if "loss" in result else "kl"
    yield from panels(name, last_checkpoint(result, name), run_axes(result), [plots.by_position])
