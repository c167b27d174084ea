"""Figures of decompositions: over training, over the context, and by head."""

from functools import partial

import xarray as xr

from mixlens.catalogue.layout import Figures, Panels, panels
from mixlens.interp import plots
from mixlens.interp.analyses.decomposition import SPACE
from mixlens.interp.axes import (
    diversity_axis,
    diversity_names,
    first_seed,
    last_checkpoint,
    run_axes,
)
from mixlens.interp.results import by_part

DIAGRAM_SIZE = 4.4, 3.2


def decomposition_figures(result: xr.Dataset) -> Figures:
    axes, spaces = run_axes(result), _spaces(result)
    if "step" not in result.dims:
        yield from panels(
            "weights", result, axes, [partial(plots.weights, space=s) for s in spaces]
        )
        return
    y = diversity_axis(result)
    others = [axis for axis in axes if axis != y]
    yield from _diagrams("phase_diagram", result)
    if y and y in diversity_names(result) and result.sizes[y] > 1:
        draw = partial(plots.ood_by_diversity, x=y)
        yield from panels("diversity_threshold", result, others, [draw], size=(4.4, 2.8))
    draws = [plots.weights, plots.ood_prediction]
    yield from panels(f"weights_{spaces[0]}", result, axes, draws, size=(3.3, 2))


def control_figures(result: xr.Dataset) -> Figures:
    if "step" in result.dims:
        yield from _diagrams("phase_diagram_with_control", result)


def _diagrams(name: str, result: xr.Dataset) -> Figures:
    y = diversity_axis(result)
    draws = [partial(plots.phase_diagram, y=y, space=space) for space in _spaces(result)]
    others = [axis for axis in run_axes(result) if axis != y]
    return panels(name, result, others, draws, across=True, size=DIAGRAM_SIZE, share=False)


def _spaces(result: xr.Dataset) -> list[str]:
    """The spaces of a result, with probabilities first."""
    return sorted(result["space"].values.reshape(-1).tolist(), key=lambda space: space != SPACE)


def context_phase_figures(result: xr.Dataset) -> Figures:
    axes, y = run_axes(result), diversity_axis(result)
    draw = partial(plots.phase_diagram, x="context", y=y)
    last = last_checkpoint(result, "r2")
    yield from panels(
        "phases_by_context",
        last,
        [a for a in axes if a != y],
        [draw],
        size=DIAGRAM_SIZE,
        share=False,
    )
    if result.sizes.get("step", 1) > 1:
        draw = partial(plots.phase_diagram, y="context")
        yield from panels("phases_by_context_and_step", result, axes, [draw], size=(3.9, 3.2))


def residual_figures(result: xr.Dataset) -> Figures:
    group = "decile" if "decile" in result.dims else "token"
    draws = [partial(plots.residuals, by=by) for by in ("position", group)]
    yield from panels("residuals", result, run_axes(result), draws, size=(3.9, 2.9), share=False)


def attribution_figures(result: xr.Dataset) -> Figures:
    result, runs = first_seed(result)
    maps = [name for name in ("weight_change", "shapley") if name in result]
    draws = [partial(plots.attribution, variable=name) for name in maps]
    small = result.sizes["mechanism"] <= 5 and by_part(result, "poor_fit").sizes["part"] <= 12
    size = (4.4, 2.8) if small else (5.6, 4.8)
    yield from panels("attribution", result, runs, draws, size=size, share=False)


context_figures = Panels(
    "kl_by_context",
    [partial(plots.kl_by_context, data=data) for data in ("id", "ood")],
    size=(3.3, 2),
)
