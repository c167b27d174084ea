"""Mechanism weights and KL divergences over training or over the context, in a few conditions."""

import math
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from mixlens.errors import MixlensError, require_choice
from mixlens.interp.axes import in_space, is_seed, last_checkpoint, require, slices
from mixlens.interp.plots.cells import FAILS, failed_controls
from mixlens.interp.plots.style import (
    BLUE,
    DASHES,
    INK,
    MOST_BANDS,
    PURPLE,
    axes,
    colours,
    condition,
    curve,
    finish,
    finish_over_training,
    label,
    line_style,
    quantity,
    reduce,
    step_axis,
    text,
    title,
)
from mixlens.interp.results import loss_name

_OPEN: dict[str, Any] = {"ms": 5, "mfc": "white", "mec": INK, "clip_on": False, "zorder": 3}
_CROSS: dict[str, Any] = {"marker": "X", "s": 26, "lw": 0.5, "zorder": 4}
_CONTROLS = {
    "weight_free": (-0.25, "o", "free sharpness"),
    "weight_placebo": (0.25, "s", "placebo pool"),
}


_Line = tuple[dict[str, Any], str, dict[str, Any]]
"""A curve: what to select from the result, the variable, and the style."""

_MOST_ENTRIES = 10


def _mechanism_lines(result: xr.Dataset, variable: str, width: float) -> list[_Line]:
    """Each has a dash of its own, so that colour isn't all that tells them apart."""
    lines: list[_Line] = []
    for index, (name, colour) in enumerate(colours(result["mechanism"].values).items()):
        style = {"color": colour, "ls": DASHES[index % len(DASHES)], "lw": width}
        lines.append(({"mechanism": name}, variable, {"label": text(name), **style}))
    return lines


def _draw(ax: Axes, result: xr.Dataset, x: str, lines: list[_Line]) -> list[xr.Dataset]:
    """Draw the lines for each condition, and return those. If there are several, dashes name them."""
    at, variable, _ = lines[0]
    values = result[variable].sel(at)
    dims = [str(d) for d, n in values.sizes.items() if n > 1 and d != x and not is_seed(d)]
    if math.prod(values.sizes[dim] for dim in dims) > len(DASHES):
        dim = max(dims, key=lambda dim: values.sizes[dim])
        raise MixlensError(
            f"one plot has room for {len(DASHES)} conditions: choose one {dim} or a few, as in "
            f"result.sel({{{dim!r}: {values[dim].values[:2].tolist()}}})"
        )
    conditions = slices(result, dims)
    banded = len(lines) * len(conditions) <= MOST_BANDS
    for at, variable, style in lines:
        if not dims:
            curve(ax, result.sel(at), variable, x, **style)
            continue
        ax.plot([], [], **style)[0].set_linestyle("-")
        for dashes, (_, part) in zip(DASHES, conditions, strict=False):
            look = style | {"ls": dashes, "label": None}
            curve(ax, part.sel(at), variable, x, banded=banded, **look)
    for dashes, (_, part) in zip(DASHES, conditions if dims else (), strict=False):
        ax.plot([], [], color=INK, lw=1, ls=dashes, label=condition(part, dims))
    return [part for _, part in conditions]


def _mark(ax: Axes, values: xr.DataArray, flag: xr.DataArray, meaning: str, **style: Any) -> None:
    """Mark the curves of `values` wherever `flag` holds in half of the seeds or more."""
    keep = [dim for dim in ("mechanism", "step") if dim in values.dims]
    means = reduce(values, *keep)
    flagged = reduce(flag.astype(float).where(values.notnull()), *keep).values >= 0.5
    if not flagged.any():
        return
    places = np.nonzero(flagged)
    if style["marker"] == "X":
        style["c"] = np.array([*colours(means["mechanism"].values).values()])[places[0]]
    ax.scatter(means["step"].values[places[-1]], means.values[flagged], edgecolors=INK, **style)
    if meaning not in ax.get_legend_handles_labels()[1]:
        face = style.get("facecolors", INK)
        ax.plot([], [], style["marker"], mfc=face, mec=INK, mew=0.5, label=meaning)


def _mark_poor_fits(ax: Axes, result: xr.Dataset, variable: str) -> None:
    """One ring for each checkpoint, on the highest curve."""
    if "explained" in result:
        values = result[variable]
        if "mechanism" in values.dims:
            values = values.sel(mechanism=_highest(values))
        style = {"marker": "o", "s": 14, "facecolors": "white", "lw": 0.6, "zorder": 3}
        _mark(ax, values, result["explained"] == 0, "poor fit", **style)


def _highest(weight: xr.DataArray) -> xr.DataArray:
    """At each step, the mechanism with the largest mean over seeds."""
    return reduce(weight, "mechanism", "step").fillna(-1).idxmax("mechanism")


def weights(
    result: xr.Dataset | xr.DataArray, *, space: str | None = None, ax: Axes | None = None
) -> Axes:
    """The weights of `decompose`, or a change in them: bars for a model, curves for a series.

    On curves a ring marks a poor fit, in half of the seeds or more. Elsewhere a cross marks a weight
    that fails a control. Bars also show each weight with a free sharpness and with the placebo
    pool.

    Args:
        result: of `decompose`, or an array such as the difference between the `weight` of two
            results. Seeds are averaged. Curves show up to five conditions of a sweep, each with its
            own dashes. For bars, select one.
        space: "logit" or "probability": which fit to draw, if the result holds both.
        ax: the axes to draw on; by default those of a new figure.

    Example:
        >>> model, task = ml.circuits.induction_model(), ml.MarkovMixture(length=16)
        >>> result = ml.decompose(model, task, n_sequences=20)
        >>> ax = ml.plots.weights(result)
    """
    result = result.to_dataset(name="weight") if isinstance(result, xr.DataArray) else result
    require(result, "weight", "decompose")
    ax = axes(ax)
    result = in_space(result, space)
    ylabel = f"weight ({result['space'].item()} space)" if "space" in result.coords else "weight"
    if "step" in result.dims:
        for part in _draw(ax, result, "step", _mechanism_lines(result, "weight", 1.5)):
            _mark_poor_fits(ax, part, "weight")
            in_good_fits = failed_controls(part) * part.get("explained", 1)
            _mark(ax, part["weight"], in_good_fits, FAILS, **_CROSS)
        return finish_over_training(ax, result, ylabel)
    values = reduce(result["weight"], "mechanism")
    palette, places = colours(values["mechanism"].values), np.arange(len(values))
    ax.bar(places, values.values, color=list(palette.values()))
    if "weight_low" in result:
        low, high = (reduce(result[f"weight_{end}"], "mechanism") for end in ("low", "high"))
        ax.vlines(places, low.values, high.values, color=INK)
    for name, (shift, marker, meaning) in _CONTROLS.items():
        if name in result and result[name].notnull().any():
            control = reduce(result[name], "mechanism").values
            ax.plot(places + shift, control, marker, label=meaning, **_OPEN)
    failed = reduce(failed_controls(result), "mechanism").values >= 0.5
    if failed.any():
        ax.plot(
            places[failed], values.values[failed], "X", color=INK, ms=9, mec="white", label=FAILS
        )
    ax.axhline(0, color=INK, linewidth=0.8)
    ax.set_xticks(places, [text(name) for name in palette])
    return finish(ax, "", ylabel)


def ood_prediction(result: xr.Dataset, *, space: str | None = None, ax: Axes | None = None) -> Axes:
    """OOD KL over training as measured, and as the weights of `decompose` predict it.

    A ring marks a prediction from a poor fit. Up to five conditions are told apart by their dashes.

    Args:
        result: the result of that analysis.
        space: "logit" or "probability": which fit to draw, if the result holds both.
        ax: the axes to draw on; by default those of a new figure.

    Example:
        >>> run = ml.train(ml.MarkovMixture(length=16), "run", steps=10)
        >>> result = ml.decompose(run, n_sequences=20)
        >>> ax = ml.plots.ood_prediction(result)
    """
    require(result, "predicted_ood_kl", "decompose")
    ax, result = axes(ax), in_space(result, space)
    lines: list[_Line] = [
        ({}, "ood_kl", {"color": INK, "label": "measured"}),
        ({}, "predicted_ood_kl", {"color": PURPLE, "ls": "--", "label": "predicted"}),
    ]
    for part in _draw(ax, result, "step", lines):
        _mark_poor_fits(ax, part, "predicted_ood_kl")
    return finish_over_training(ax, result, "OOD KL (nats)")


def kl_over_training(result: xr.Dataset, *, data: str = "ood", ax: Axes | None = None) -> Axes:
    """The KL from the truth of the model and of each mechanism, from `decompose` of a series.

    Up to five conditions are told apart by their dashes.

    Args:
        result: the result of that analysis.
        data: "id" for in-distribution sequences, or "ood" for out-of-distribution ones.
        ax: the axes to draw on; by default those of a new figure.

    Example:
        >>> run = ml.train(ml.MarkovMixture(length=16), "run", steps=10)
        >>> result = ml.decompose(run, n_sequences=20)
        >>> ax = ml.plots.kl_over_training(result, data="id")
    """
    require_choice("data", data, ["id", "ood"])
    require(result, f"mechanism_{data}_kl", "decompose")
    ax = axes(ax)
    model: _Line = {}, f"{data}_kl", {"color": INK, "lw": 2, "label": "model"}
    _draw(ax, result, "step", [model, *_mechanism_lines(result, f"mechanism_{data}_kl", 1.2)])
    ax.set_ylim(bottom=0)
    return finish_over_training(ax, result, f"{data.upper()} KL (nats)")


def kl_by_context(result: xr.Dataset, *, data: str = "ood", ax: Axes | None = None) -> Axes:
    """KL by context length for the model and each mechanism, from `kl_by_context`.

    Of a series it shows the last checkpoint. Up to five conditions are told apart by their dashes.

    Args:
        result: the result of that analysis.
        data: "id" for in-distribution sequences, or "ood" for out-of-distribution ones.
        ax: the axes to draw on; by default those of a new figure.

    Example:
        >>> model, task = ml.circuits.induction_model(), ml.MarkovMixture(length=16)
        >>> result = ml.kl_by_context(model, task, n_sequences=20)
        >>> ax = ml.plots.kl_by_context(result)
    """
    require_choice("data", data, ["id", "ood"])
    require(result, "mechanism_kl", "kl_by_context")
    ax, result = axes(ax), last_checkpoint(result.sel(data=data), "kl")
    name = f"model, step {result['step'].item()}" if "step" in result.coords else "model"
    model: _Line = {}, "kl", {"color": INK, "lw": 2, "label": name}
    _draw(ax, result, "context", [model, *_mechanism_lines(result, "mechanism_kl", 1.2)])
    step_axis(ax, result["context"].values)
    ax.set_ylim(bottom=0)
    return finish(ax, label("context"), f"{data.upper()} KL (nats)")


def by_position(result: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """The result of `loss` or `kl` at each position.

    Args:
        result: the result of that analysis.
        ax: the axes to draw on; by default those of a new figure.

    Example:
        >>> model, task = ml.circuits.induction_model(), ml.MarkovMixture(length=16)
        >>> result = ml.loss(model, task, n_sequences=20)
        >>> ax = ml.plots.by_position(result)
    """
    name = "loss" if "loss" in result else "kl"
    require(result, f"{name}_by_position", "loss or kl")
    ax = axes(ax)
    curve(ax, result, f"{name}_by_position", "position", color=INK)
    return finish(ax, "position", loss_name(result) if name == "loss" else "KL (nats)")


def any_variable(result: xr.Dataset, *, variable: str, ax: Axes | None = None) -> Axes:
    """The plot of an analysis that has none of its own: curves over training, or else bars.

    Of a variable with many entries, those with the largest values are drawn.
    """
    ax, values = axes(ax), result[variable]
    if values.dtype.kind not in "fiub":
        ax.set_axis_off()
        return title(ax, text(f"{variable} is text: see the table"))
    dims = [str(dim) for dim in values.dims if dim != "step" and not is_seed(dim)]
    sizes = abs(values.astype(float)).fillna(0).max([d for d in values.dims if d not in dims])
    order = np.sort(np.argsort(-sizes.values.ravel(), kind="stable")[:_MOST_ENTRIES])
    result, entries = result.assign_coords({dim: result[dim] for dim in dims}), {}
    for index in order:
        one = result.isel(dict(zip(dims, np.unravel_index(index, sizes.shape), strict=True)))
        entries[condition(one, dims)] = one
    name = quantity(variable)
    if sizes.size > len(entries):
        name += f" ({len(entries)} largest of {sizes.size})"
    if "step" in values.dims:
        for index, (place, one) in enumerate(entries.items()):
            curve(
                ax,
                one,
                variable,
                "step",
                label=place or None,
                banded=len(entries) <= MOST_BANDS,
                **line_style(index),
            )
        return finish_over_training(ax, result, name)
    heights = [reduce(one[variable]).item() for one in entries.values()]
    ax.barh(list(entries), heights, color=BLUE)
    ax.invert_yaxis()
    return finish(ax, name, "")
