"""Figures and tables of decompositions: over training, over the context, and by head."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from mixlens.catalogue.entry import Figures, Tables
from mixlens.catalogue.layout import panels
from mixlens.claims.judging import by_roles
from mixlens.interp import plots
from mixlens.interp.analyses.boundaries import phase_boundaries
from mixlens.interp.analyses.decomposition import SPACE
from mixlens.interp.axes import (
    diversity_axis,
    diversity_names,
    first_seed,
    last_checkpoint,
    mechanism_in,
    run_axes,
)
from mixlens.interp.results import by_part, with_settings
from mixlens.interp.tables import table

LARGE: dict[str, Any] = {"size": (5.4, 3.9), "share": False}


def boundary_table(result: xr.Dataset) -> Tables:
    frames = [
        table(phase_boundaries(part, mechanism=generalist), "start")
        for part in by_roles(result)
        if "step" in part.dims and (generalist := mechanism_in(part, "generalist"))
    ]
    if frames:
        yield "boundaries", pd.concat(frames, ignore_index=True)


def _spaces(result: xr.Dataset) -> list[str]:
    """The spaces of a result, with probabilities first."""
    return sorted(result["space"].values.reshape(-1).tolist(), key=lambda space: space != SPACE)


def _diagrams(name: str, result: xr.Dataset) -> Figures:
    y = diversity_axis(result)
    draws = [partial(plots.phase_diagram, y=y, space=space) for space in _spaces(result)]
    others = [axis for axis in run_axes(result) if axis != y]
    return panels(name, result, others, draws, across=True, **LARGE)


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
    if others:
        draw = partial(plots.phase_diagram, y=y)
        yield from panels("phase_diagrams_side_by_side", result, others, [draw], size=(4.2, 3.4))
    yield from panels("ood_kl", result, others, [partial(plots.ood_map, y=y)], **LARGE)
    if y and y in diversity_names(result) and result.sizes[y] > 1:
        draw = partial(plots.ood_by_diversity, x=y)
        yield from panels("diversity_threshold", result, others, [draw], size=(4.4, 3.4))
    for space in spaces:
        draws = [partial(plot, space=space) for plot in (plots.weights, plots.ood_prediction)]
        yield from panels(f"weights_{space}", result, axes, draws)
    draws = [partial(plots.kl_over_training, data=data) for data in ("id", "ood")]
    yield from panels("kl_over_training", result, axes, draws)


def control_figures(result: xr.Dataset) -> Figures:
    if "step" in result.dims:
        yield from _diagrams("phase_diagram_with_control", result)


def residual_figures(result: xr.Dataset) -> Figures:
    group = "decile" if "decile" in result.dims else "token"
    draws = [partial(plots.residuals, by=by) for by in ("position", group)]
    yield from panels("residuals", result, run_axes(result), draws, size=(3.9, 2.9), share=False)


def attribution_figures(result: xr.Dataset) -> Figures:
    result, runs = first_seed(result)
    maps = [name for name in ("weight_change", "shapley") if name in result]
    draws = [partial(plots.attribution, variable=name) for name in maps]
    small = result.sizes["mechanism"] <= 5 and by_part(result, "poor_fit").sizes["part"] <= 12
    size = (4.4, 3.1) if small else (5.6, 4.8)
    yield from panels("attribution", result, runs, draws, size=size, share=False)
    if result.sizes.get("step", 1) > 1:
        # The two mechanisms that the last checkpoints have most of.
        weights = last_checkpoint(result, "r2")["weight"]
        weights = weights.drop_sel(
            mechanism="zero" if result["space"] == "prediction" else "uniform"
        )
        peaks = weights.max([dim for dim in weights.dims if dim != "mechanism"]).to_series()
        names = sorted(peaks.nlargest(2).index)
        draws = [partial(plots.attribution, mechanism=name) for name in names]
        yield from panels("attribution_over_training", result, runs, [plots.weights, *draws])


def context_figures(result: xr.Dataset) -> Figures:
    draws = [partial(plots.kl_by_context, data=data) for data in ("id", "ood")]
    yield from panels("kl_by_context", result, run_axes(result), draws)


def context_phase_figures(result: xr.Dataset) -> Figures:
    axes, y = run_axes(result), diversity_axis(result)
    draw = partial(plots.phase_diagram, x="context", y=y)
    last = last_checkpoint(result, "r2")
    yield from panels("phases_by_context", last, [a for a in axes if a != y], [draw], **LARGE)
    if result.sizes.get("step", 1) > 1:
        draw = partial(plots.phase_diagram, y="context")
        yield from panels("phases_by_context_and_step", result, axes, [draw], size=(3.9, 3.2))


def _listed(array: xr.DataArray, words: Callable[[np.ndarray], Iterable[str]]) -> xr.DataArray:
    """In place of the dimension `mechanism`, the `words` for each row along it as one text."""
    listed: xr.DataArray = xr.apply_ufunc(
        lambda row: ", ".join(words(row)),
        array,
        input_core_dims=[["mechanism"]],
        vectorize=True,
        output_dtypes=[object],
    )
    return listed


def decomposition_summary(result: xr.Dataset) -> pd.DataFrame:
    """A column for each mechanism's weight, and one that names the weights that fail a control."""
    weights = result["weight"].to_dataset("mechanism")
    shown = ["leader", "r2", *weights.data_vars, "ood_kl", "predicted_ood_kl"]
    if "failed_control" in result:
        names, failed = result["mechanism"].values, result["failed_control"]
        weights["failed_control"] = _listed(
            failed, lambda row: [f"{n} ({c})" for n, c in zip(names, row, strict=True) if c]
        )
        shown.insert(2, "failed_control")
    frame = table(result.drop_dims("mechanism").merge(weights, compat="override"), "r2")
    return frame[[*dict.fromkeys([*result["r2"].dims, "space"]), *shown]]


def attribution_summary(result: xr.Dataset) -> pd.DataFrame:
    """A row for each head and MLP, with the mechanisms that it carries and each weight's change."""
    columns = by_part(result, "weight_change").to_dataset("mechanism")
    first = ["part", "poor_fit"]
    if "carries" in result:
        names = result["mechanism"].values
        columns["carries"] = _listed(by_part(result, "carries"), lambda row: names[row])
        first.insert(1, "carries")
    for name in result["mechanism"].values if "shapley" in result else ():
        columns[f"shapley {name}"] = by_part(result, "shapley").sel(mechanism=name, drop=True)
    for name in ("r2_after", "poor_fit", "reads_after", "reads_r2", "ood_kl_change"):
        columns[name] = by_part(result, name)
    frame = table(columns.transpose(..., "part"), "r2_after").dropna(subset="r2_after")
    runs = [dim for dim in columns["r2_after"].dims if dim != "part"]
    return frame[[*dict.fromkeys([*runs, *first, *columns.data_vars])]]


def with_claims(result: xr.Dataset, *, claims: bool = False) -> xr.Dataset:
    """Record whether the claims about context length are to be judged.

    Args:
        claims: in a study, judge early ascent and bounded efficacy, which need thousands of sequences.
    """
    return with_settings(result, {"claims": claims})
