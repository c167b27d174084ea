"""A number for each head or set of parts: as a map, as bars, or over training."""

import re
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from mixlens.errors import MixlensError, require_choice
from mixlens.interp.axes import last_checkpoint, mechanism_in, require
from mixlens.interp.plots.keys import colour_bar
from mixlens.interp.plots.spacing import CELL, SMALL, arranged
from mixlens.interp.plots.style import (
    BLUE,
    INK,
    MOST_BANDS,
    axes,
    band,
    brief_text,
    curve,
    finish,
    finish_over_training,
    label,
    line_style,
    part_name,
    quantity,
    reduce,
    step_axis,
    text,
    title_step,
)
from mixlens.interp.results import loss_name, provenance

_MOST_NUMBERS = 64
_MOST_BARS = 40
_MOST_ROWS = 24
_PARTS = ("part", "knocked out", "writer", "reader")
_CELL: dict[str, Any] = {
    "ha": "center",
    "va": "center",
    "size": SMALL,
    "label": CELL,
    "in_layout": False,
}
_METRICS = {
    "kl": "KL from the intact model (nats)",
    "kl_truth": "KL from the truth (nats)",
    "logit_diff": "logit difference",
}


def _unit(result: xr.Dataset, variable: str) -> str:
    metric = provenance(result).get("settings", {}).get("metric")
    if not re.fullmatch(r"effect(_by_\w*(group|position))?", variable) or metric is None:
        name = quantity(variable)
        return f"{name} (tokens)" if variable.endswith("head_distance") else name
    names = _METRICS | {"loss": loss_name(result)}
    return f"change in {names.get(metric, text(metric))}"


def heat_map(
    values: xr.DataArray,
    unit: str | None,
    ax: Axes,
    *,
    limit: float | None = None,
    signed: bool = True,
    most_numbers: int = _MOST_NUMBERS,
) -> Axes:
    """Two dimensions, the first downwards, on a scale with white at 0. Its bar names the `unit`."""
    numbers = values.values
    limit = limit or float(abs(numbers[np.isfinite(numbers)]).max(initial=0)) or 1.0
    # Red and blue stand for two of the mechanisms.
    diverging = "BrBG" if "mechanism" in values.dims else "RdBu_r"
    scale = {"cmap": diverging, "vmin": -limit} if signed else {"cmap": "Blues", "vmin": 0}
    image = ax.imshow(numbers, aspect="auto", interpolation="nearest", vmax=limit, **scale)  # type: ignore[arg-type]
    if unit:
        colour_bar(ax, image, unit)
    for axis, dim in zip((ax.yaxis, ax.xaxis), values.dims, strict=True):
        most = 13 if values[dim].dtype.kind in "if" else 25
        every = slice(None, None, 1 + values.sizes[dim] // most)
        names = [brief_text(part_name(x) if dim in _PARTS else x) for x in values[dim].values]
        axis.set_ticks(np.arange(len(names))[every], names[every])
        axis.set_label_text(label(dim))
    cells = []
    for (row, column), number in np.ndenumerate(numbers if numbers.size <= most_numbers else []):
        written = "" if np.isnan(number) else f"{number:z.{2 + (limit < 0.1)}f}"
        cells.append((abs(number), ax.text(column, row, written, **_CELL)))

    def recolour(shown: Any) -> None:
        for size, cell in cells:
            cell.set_color("white" if size > 0.6 * shown.norm.vmax else INK)

    recolour(image)
    image.callbacks.connect("changed", recolour)  # as when panels get one scale
    return arranged(ax)


def largest_rows(sizes: xr.DataArray, most: int = _MOST_ROWS) -> tuple[np.ndarray, str]:
    """The `most` rows with the largest entries, in their own order, and words that say so."""
    peaks = abs(sizes).fillna(0).max(sizes.dims[1:]).values
    rows = np.sort(np.argsort(-peaks, kind="stable")[:most])
    return rows, f" ({len(rows)} largest of {len(peaks)})" if len(rows) < len(peaks) else ""


def weight_map(values: xr.DataArray, poor: xr.DataArray, unit: str, done: str, ax: Axes) -> Any:
    """`values[part, mechanism]`, with a star where the fit is `poor`. Returns the parts drawn."""
    rows, subset = largest_rows(values)
    parts = values["part"].values[rows]
    stars = poor.sel(part=parts).values
    names = [
        part_name(part) + ("*" if star else "") for part, star in zip(parts, stars, strict=True)
    ]
    heat_map(values[rows].assign_coords(part=names), None, ax, limit=1, most_numbers=200)
    ax.set(
        xlabel=f"{unit} (brown: less)",
        ylabel=done + subset + (" (* poor fit)" if stars.any() else ""),
    )
    return parts


def head_map(
    result: xr.Dataset | xr.DataArray, *, variable: str = "effect", ax: Axes | None = None
) -> Axes:
    """A layer × head heat map of `knockout`, or of any variable with those dimensions.

    Of a series it shows the last checkpoint.

    Args:
        result: the result of that analysis.
        variable: the name of the result's variable to draw.
        ax: the axes to draw on; by default those of a new figure.

    Example:
        >>> model, task = ml.circuits.induction_model(), ml.MarkovMixture(length=16)
        >>> result = ml.knockout(model, task, n_sequences=20)
        >>> ax = ml.plots.head_map(result)
    """
    if isinstance(result, xr.DataArray):
        result = result.to_dataset(name=(variable := str(result.name or "value")))
    require(result, variable, "knockout")
    ax, result = axes(ax), last_checkpoint(result, variable)
    values = reduce(result[variable], "layer", "head")
    signed = variable == "effect" or bool((values < 0).any())
    return heat_map(values, _unit(result, variable), title_step(ax, result), signed=signed)


def _by_part(
    result: xr.Dataset, variable: str, most: int
) -> tuple[list[tuple[str, xr.Dataset]], str]:
    """The parts with the largest values, in their own order, and words that say so."""
    if "part" in result[variable].dims:
        parts = [(str(name), result.sel(part=name)) for name in result["part"].values]
    elif {"layer", "head"} <= set(result[variable].dims):
        places = [(i, j) for i in result["layer"].values for j in result["head"].values]
        parts = [(f"{i}.{j}", result.sel({"layer": i, "head": j})) for i, j in places]
    else:
        raise MixlensError(f"this plot needs {variable} by part, or by layer and head")
    sizes = xr.DataArray([part[variable].values for _, part in parts])
    rows, subset = largest_rows(sizes, most)
    return [(part_name(parts[row][0]), parts[row][1]) for row in rows], subset


def effects(result: xr.Dataset, *, variable: str = "effect", ax: Axes | None = None) -> Axes:
    """A bar with its interval for each part of `ablate` or `knockout`; at most the 40 largest.

    Args:
        result: the result of that analysis.
        variable: the name of the result's variable to draw.
        ax: the axes to draw on; by default those of a new figure.

    Example:
        >>> model, task = ml.circuits.induction_model(), ml.MarkovMixture(length=16)
        >>> result = ml.ablate(model, task, n_sequences=20)
        >>> ax = ml.plots.effects(result)
    """
    require(result, variable, "ablate")
    parts, subset = _by_part(last_checkpoint(result, variable), variable, _MOST_BARS)
    ax = axes(ax, 1.1 + 0.16 * len(parts))
    ax.barh(range(len(parts)), [reduce(part[variable]).item() for _, part in parts], color=BLUE)
    if f"{variable}_low" in result:
        ends = f"{variable}_low", f"{variable}_high"
        low, high = ([reduce(part[end]).item() for _, part in parts] for end in ends)
        ax.hlines(range(len(parts)), low, high, color=INK)
    ax.set_yticks(range(len(parts)), [brief_text(name) for name, _ in parts])
    ax.set_ylim(len(parts) - 0.4, -0.6)
    return finish(ax, _unit(result, variable), f"knocked out{subset}")


def effects_by_group(result: xr.Dataset, *, most: int = 12, ax: Axes | None = None) -> Axes:
    """For each part, a bar with its interval for each of the `groups` of `knockout` or `ablate`.

    Args:
        result: the result of that analysis.
        most: the largest number of parts to draw.
        ax: the axes to draw on; by default those of a new figure.

    Example:
        >>> model, task = ml.circuits.induction_model(), ml.MarkovMixture(length=16)
        >>> result = ml.knockout(model, task, n_sequences=40, groups=["a", "b"] * 20)
        >>> ax = ml.plots.effects_by_group(result)
    """
    require(result, variable := "effect_by_group", "knockout with groups")
    parts, subset = _by_part(last_checkpoint(result, variable), variable, most)
    names = result["group"].values
    value, low, high = (
        np.array([reduce(part[variable + end], "group") for _, part in parts]).T
        for end in ("", "_low", "_high")
    )
    ax, height = axes(ax, min(9, 1.3 + 0.12 * value.size)), 0.8 / len(names)
    for index in range(len(names)):
        places = np.arange(len(parts)) - 0.4 + (index + 0.5) * height
        ax.barh(
            places, value[index], height, color=line_style(index)["color"], label=text(names[index])
        )
        ax.hlines(places, low[index], high[index], color=INK, linewidth=1)
    ax.set_yticks(range(len(parts)), [brief_text(name) for name, _ in parts])
    ax.set_ylim(len(parts) - 0.4, -0.6)
    return finish(ax, _unit(result, variable), f"knocked out{subset}")


def effects_by_position(
    result: xr.Dataset, *, variable: str | None = None, most: int = 24, ax: Axes | None = None
) -> Axes:
    """A part × position heat map of `knockout` or `ablate` with `by_position`.

    Select one `group`, if the result has several.

    Args:
        result: the result of that analysis.
        variable: "effect_by_position" or "effect_by_ablated_position"; by default the first that the
            result has.
        most: the largest number of parts to draw.
        ax: the axes to draw on; by default those of a new figure.

    Example:
        >>> model, task = ml.circuits.induction_model(), ml.MarkovMixture(length=16)
        >>> result = ml.knockout(model, task, n_sequences=20, by_position="scored")
        >>> ax = ml.plots.effects_by_position(result)
    """
    ablated = "effect_by_ablated_position"
    only_ablated = ablated in result and "effect_by_position" not in result
    variable = variable or (ablated if only_ablated else "effect_by_position")
    require(result, variable, "knockout with by_position")
    result, dim = last_checkpoint(result, variable), "at" if variable == ablated else "position"
    parts, subset = _by_part(result, variable, most)
    rows = [reduce(part[variable], dim).values for _, part in parts]
    coords = {"knocked out": [name for name, _ in parts], dim: result[dim].values}
    ax = title_step(axes(ax, max(2.6, 1.1 + 0.15 * len(rows))), result)
    heat_map(xr.DataArray(rows, coords), _unit(result, variable), ax)
    ax.set_xlabel("position of the knockout" if dim == "at" else "scored position")
    ax.set_ylabel(f"knocked out{subset}")
    return arranged(ax)


def effects_over_training(
    result: xr.Dataset, *, variable: str = "effect", most: int = 10, ax: Axes | None = None
) -> Axes:
    """The largest effects of `knockout` or `ablate` over training, with a curve for each part.

    A dot marks the step from which a part is necessary. Up to four curves have their bands.

    Args:
        result: the result of that analysis.
        variable: the name of the result's variable to draw.
        most: the largest number of parts to draw.
        ax: the axes to draw on; by default those of a new figure.

    Example:
        >>> run = ml.train(ml.MarkovMixture(length=16), "run", steps=10)
        >>> result = ml.knockout(run, n_sequences=20)
        >>> ax = ml.plots.effects_over_training(result, most=4)
    """
    require(result, variable, "knockout")
    ax, (parts, subset) = axes(ax), _by_part(result, variable, most)
    for index, (name, part) in enumerate(parts):
        look = line_style(index) | {"label": brief_text(name)}
        curve(ax, part, variable, "step", banded=len(parts) <= MOST_BANDS, **look)
        onset = part.get("necessary_from") if variable == "effect" else None
        if onset is not None and onset.size == 1 and onset.notnull():
            height = part[variable].sel(step=onset.item()).item()
            ax.plot(onset.item(), height, "o", color=look["color"], markersize=4)
    return finish_over_training(ax, result, _unit(result, variable), subset.strip(" ()"))


_MOST_CURVES = 8


def grafts(result: xr.Dataset, *, mechanism: str | None = None, ax: Axes | None = None) -> Axes:
    """How a mechanism's weight changes with each part from each step, from `graft_sweep`.

    A cross marks a poor fit, and the grey line is the control of the part with the largest gain.
    It draws the 8 parts with the largest changes. A single donor gives a map of all mechanisms.

    Args:
        result: the result of that analysis.
        mechanism: by default the task's generalist, such as BICL, or else the first.
        ax: the axes to draw on; by default those of a new figure.

    Example:
        >>> run = ml.train(ml.MarkovMixture(4, 3, length=16), "run", steps=10)
        >>> ax = ml.plots.grafts(ml.graft_sweep(run, parts="mlp1", n_sequences=20))
    """
    require(result, "weight_after", "graft_sweep")
    names, ax = result["mechanism"].values.tolist(), axes(ax, 3.2)
    mechanism = mechanism or mechanism_in(result, "generalist") or names[0]
    require_choice("mechanism", mechanism, names)
    if "step" not in result.dims:
        values = reduce(result["weight_change"], "part", "mechanism")
        weight_map(
            values, reduce(result["poor_fit"], "part") > 0, "change of weight", "grafted", ax
        )
        return arranged(title_step(ax, result))
    result, steps = result.sel(mechanism=mechanism), result["step"].values
    changes = reduce(result["weight_change"], "part", "step")
    poor = reduce(result["poor_fit"], "part", "step").values > 0
    largest = np.argsort(-abs(changes).max("step").values, kind="stable")[:_MOST_CURVES]
    for index, place in enumerate(sorted(largest)):
        part = result.isel(part=place)
        look = line_style(index) | {"label": text(part_name(part["part"].item()))}
        curve(ax, part, "weight_change", "step", banded=len(largest) <= MOST_BANDS, **look)
        ax.plot(steps[poor[place]], changes.values[place, poor[place]], "x", color=look["color"])
    if "control_change" in result:
        gains = np.where(poor, -1, changes.fillna(-1)).max(axis=1)
        best = largest[gains[largest].argmax()]
        part = result.isel(part=best)
        name = f"{text(part_name(part['part'].item()))}, random change"
        curve(ax, part, "control_change", "step", color="#999999", linestyle=":", label=name)
    if poor[largest].any():
        ax.plot([], [], "x", color=INK, label="poor fit")
    ax.axhline(0, color=INK, linewidth=0.6)
    step_axis(ax, steps)
    return finish(ax, "step of the donor", f"change in the weight of {text(mechanism)}")


def task_vectors(result: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """The variance that the vectors of `task_vectors` explain at each depth, and the control's.

    Of a series it shows the last checkpoint.

    Args:
        result: the result of that analysis.
        ax: the axes to draw on; by default those of a new figure.

    Example:
        >>> task = ml.MarkovMixture(n_chains=3, length=32)
        >>> result = ml.task_vectors(ml.circuits.retrieval_model(task), task, n_sequences=60)
        >>> ax = ml.plots.task_vectors(result)
    """
    require(result, "task_r2", "task_vectors")
    result, ax = last_checkpoint(result, "task_r2"), axes(ax)
    places = np.arange(result.sizes["after"])
    curves = ("task_r2", "task vectors", BLUE, "-"), ("task_r2_control", "shuffled", INK, ":")
    for name, words, colour, dash in curves:
        ax.plot(places, reduce(result[name], "after"), f"o{dash}", color=colour, label=words)
        low, high = band(result, name, "after")
        ax.vlines(places, low, high, color=colour)
    ax.set_xticks(places, [text(name) for name in result["after"].values])
    ylabel = "held-out R², beyond position and token"
    return finish(title_step(ax, result), "residual stream after", ylabel)
