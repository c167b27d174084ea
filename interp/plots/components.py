"""Which parts serve which components, on barycentric axes and as maps."""

import itertools
import textwrap
from collections.abc import Callable, Sequence
from typing import Any

import mpltern  # noqa: F401  (registers the projection "ternary")
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from mixlens.errors import MixlensError, require_choice
from mixlens.interp.axes import last_checkpoint, require
from mixlens.interp.bootstrap import Array
from mixlens.interp.interventions.knockout import INTACT
from mixlens.interp.plots.heads import effects_over_training, heat_map, largest_rows
from mixlens.interp.plots.spacing import LARGE, OPTIONAL, SMALL, arranged, legend
from mixlens.interp.plots.style import (
    GREY,
    INK,
    axes,
    brief_text,
    line_style,
    part_name,
    reduce,
    require_single,
)

_HEIGHT = 3.8


def shares(rows: ArrayLike) -> Array:
    """Each row divided by its sum. A row of zeros has no position, and becomes NaN."""
    values = np.asarray(rows, dtype=np.float64)
    if (values < 0).any():
        raise MixlensError(f"a share can't be negative, as {values[values < 0][0]:g} is")
    totals = values.sum(axis=-1, keepdims=True)
    normalised: Array = values / np.where(totals > 0, totals, np.nan)
    return normalised


def ternary_axes(ax: Axes | None, corners: Sequence[object], *, least: float = 0.0) -> Any:
    """Triangular `mpltern` axes for three shares that sum to 1: draw with `ax.plot(a, b, c)`.

    Args:
        ax: ternary axes; plain ones, which are replaced; or None for a new figure.
        corners: the names at the top, the left and the right.
        least: the smallest share shown. Above 0 it magnifies the middle of the triangle.

    Example:
        >>> ax = ml.plots.ternary_axes(None, ["a", "b", "c"])
        >>> lines = ax.plot(0.5, 0.3, 0.2, "o")
    """
    if len(corners) != 3:
        raise MixlensError(f"a triangle has 3 corners, not {len(corners)}")
    triangle: Any = axes(ax, _HEIGHT, projection="ternary")
    if triangle.name != "ternary":
        figure, place = triangle.figure, triangle.get_subplotspec()
        box = triangle.get_position().bounds
        triangle.remove()
        add = figure.add_axes if place is None else figure.add_subplot
        triangle = add(box if place is None else place, projection="ternary")
        axes(triangle)
    triangle.set_ternary_min(least, least, least)
    for axis, name in zip((triangle.taxis, triangle.laxis, triangle.raxis), corners, strict=True):
        axis.set_label_text(textwrap.fill(brief_text(name, 36), 12), fontsize=LARGE)
        axis.set_label_rotation_mode("horizontal")
        axis.set_major_locator(MaxNLocator(4, steps=[1, 2, 2.5, 5, 10], prune="both"))
    triangle.tick_params(labelsize=SMALL, labelrotation="horizontal")
    triangle.grid(color=GREY, linewidth=0.4)
    return triangle


def polygon_axes(
    ax: Axes | None, corners: Sequence[object], *, least: float = 0.0
) -> tuple[Axes, Array]:
    """Axes with a labelled polygon, and its vertices: a row of shares lies at `row @ vertices`.

    `least` is as in `ternary_axes`.
    """
    ax = axes(ax, _HEIGHT)
    angles = np.pi / 2 + 2 * np.pi * np.arange(len(corners)) / len(corners)
    vertices = np.column_stack([np.cos(angles), np.sin(angles)])
    ax.fill(*vertices.T, facecolor="none", edgecolor="black", linewidth=0.8)
    every = 1 + len(corners) // 24
    for (x, y), name in list(zip(vertices, corners, strict=True))[::every]:
        ax.plot([0, x], [0, y], color=GREY, linewidth=0.4, zorder=0)
        side = "center" if abs(x) < 0.1 else "left" if x > 0 else "right"
        ax.text(
            1.06 * x,
            1.1 * y,
            brief_text(name, 20),
            ha=side,
            va="center",
            fontsize=SMALL,
            label=OPTIONAL,
        )
    ax.set(aspect="equal", xlim=(-1.4, 1.4), ylim=(-1.2, 1.2))
    ax.set_axis_off()
    span = 1 - len(corners) * least
    if least:
        ax.text(0, -1.3, f"a corner is a share of {least + span:.3g}", ha="center", size=SMALL)
    return ax, vertices / span


def interval_region(low: Array, high: Array) -> Array:
    """The corners, in order, of the part of the triangle where each share is within its interval."""
    points = []
    for free, ends in itertools.product(range(3), itertools.product((low, high), repeat=2)):
        point = np.zeros(3)
        point[free - 1], point[free - 2] = ends[0][free - 1], ends[1][free - 2]
        point[free] = 1 - point.sum()
        if low[free] - 1e-9 <= point[free] <= high[free] + 1e-9:
            points.append(point)
    region = np.reshape(points, (-1, 3))
    offset = region - region.sum(axis=0) / max(1, len(region))
    ordered: Array = region[np.argsort(np.arctan2(offset[:, 0], offset[:, 1] - offset[:, 2]))]
    return ordered


_MARKERS = "osD^vP<X>h"
_Place = Callable[[Array], Any]
"""Converts rows of shares to the coordinates that `ax.plot` takes."""


def _one_run(result: xr.Dataset, *keep: str) -> xr.Dataset:
    """A single run. Seeds aren't averaged, since head 0.1 has a different role in each."""
    require(result, "barycentric", "specialization")
    others = [dim for dim in result["score"].dims if dim not in ("part", "component", "step")]
    for dim in others:
        require_single(result["score"], dim)
    result = result.squeeze(others, drop=True)
    if (known := result["score"].notnull()).any():  # a sweep's other runs may have more of either
        present = {dim: known.any(set(known.dims) - {dim}) for dim in ("part", "component")}
        result = result.isel(present)
    if keep:
        reduce(result["score"], "part", "component", *keep)
        return result
    return last_checkpoint(result, "score")


def _leading(result: xr.Dataset, most: int) -> list[str]:
    """The intact model, and the most specialized parts in their own order."""
    index = result["specialization"].drop_sel(part=INTACT).fillna(-1)
    order = np.sort(np.argsort(-index.values, kind="stable")[:most])
    return [INTACT, *index["part"].values[order].tolist()]


def _simplex(ax: Axes | None, corners: Any, shown: Array, zoom: bool) -> tuple[Axes, _Place]:
    even = 1 / len(corners)
    reach = max(1.2 * (even - np.nanmin(shown, initial=even)), 0.02 * even)
    least = max(0, even - reach) if zoom and np.isfinite(shown).any() else 0
    if len(corners) == 3:
        return ternary_axes(ax, corners, least=least), np.transpose
    ax, vertices = polygon_axes(ax, corners, least=least)
    return ax, lambda rows: (rows @ vertices).T


def _arrow(ax: Any, start: Array, end: Array, colour: str) -> None:
    """An arrow on ternary or plain axes. `start` and `end` are as `ax.plot` takes them."""
    (line,) = ax.plot(*np.column_stack([start, end]), visible=False)
    style = {"arrowstyle": "-|>", "color": colour, "shrinkA": 3, "shrinkB": 4, "linewidth": 1.1}
    ax.annotate("", *line.get_xydata()[::-1], arrowprops=style, annotation_clip=False)


def _style(index: int) -> dict[str, Any]:
    if index == 0:
        return {"color": INK, "marker": "*", "markersize": 11, "zorder": 4, "clip_on": False}
    colour, marker = line_style(index - 1)["color"], _MARKERS[(index - 1) % len(_MARKERS)]
    return {"color": colour, "marker": marker, "markersize": 5, "zorder": 3, "clip_on": False}


def specialization(
    result: xr.Dataset, *, most: int = 10, zoom: bool = True, ax: Axes | None = None
) -> Axes:
    """Figure 6 of the Bayes paper: each knockout's scores in barycentric coordinates.

    An arrow leads from the intact model; away from a corner, the part served that component. Three
    components get ternary axes, with the 95% intervals shaded, and any other number a polygon. Of a
    series it shows the last checkpoint, and of many parts the `most` specialized.

    Args:
        result: of `specialization`, for one run. Select one value of each axis of a sweep, seeds
            too.
        most: the largest number of parts to draw.
        zoom: magnify the middle as far as the points allow.
        ax: the axes to draw on. With three components, plain axes are replaced by ternary ones.

    Example:
        >>> model, task = ml.circuits.induction_model(), ml.MarkovMixture(3, length=16)
        >>> result = ml.specialization(model, task, n_sequences=20)
        >>> ax = ml.plots.specialization(result)
    """
    result = _one_run(result)
    result = result.sel(part=_leading(result, most)).transpose("part", "component")
    points = shares(result["score"])
    low, high = result["barycentric_low"].values, result["barycentric_high"].values
    ax, place = _simplex(ax, result["component"].values, np.fmin(points, low), zoom)
    # An arrow that is shorter than its own head would point backwards.
    shortest = 0.1 * np.nanmax(abs(points - points[0]), initial=1e-3)
    lines, names = [], []
    for index, (part, point) in enumerate(zip(result["part"].values, points, strict=True)):
        style, serves = _style(index), result["serves"].values[index]
        lines += ax.plot(*place(point[None]), linestyle="", **style)
        name = f"{brief_text(part_name(part))}: {result['total'].values[index]:.2f}"
        name += "\n" + textwrap.fill(f"serves {brief_text(serves, 24)}", 19) if serves else ""
        names.append(f"{name}\nno position" if np.isnan(point).any() else name)
        if len(point) == 3 and len(region := interval_region(low[index], high[index])):
            ax.fill(*region.T, color=style["color"], alpha=0.13, linewidth=0)
        if index and abs(point - points[0]).max() > shortest:
            _arrow(ax, place(points[0]), place(point), style["color"])
    legend(ax, dict(zip(names, lines, strict=True)), "knocked out: mean score")
    return arranged(ax)


def specialization_paths(
    result: xr.Dataset, *, most: int = 10, zoom: bool = True, ax: Axes | None = None
) -> Axes:
    """The points of `specialization` over training. Each path thickens towards its last step.

    Args:
        result: of `specialization`, for one run. Select one value of each axis of a sweep, seeds
            too.
        most: the largest number of parts to draw.
        zoom: magnify the middle as far as the points allow.
        ax: the axes to draw on. With three components, plain axes are replaced by ternary ones.

    Example:
        >>> run = ml.train(ml.MarkovMixture(3, length=16), "run", model={"n_heads": 1}, steps=10)
        >>> result = ml.specialization(run, n_sequences=20)
        >>> ax = ml.plots.specialization_paths(result)
    """
    result = _one_run(result, "step")
    parts = _leading(last_checkpoint(result, "score"), most)
    paths = shares(result["score"].sel(part=parts).transpose("part", "step", "component"))
    ax, place = _simplex(ax, result["component"].values, paths, zoom)
    lines = []
    for index, whole in enumerate(paths):
        path, style = whole[np.isfinite(whole).all(axis=1)], _style(index)
        for step in range(1, len(path)):
            late = step / (len(path) - 1)
            look = {"color": style["color"], "alpha": 0.2 + 0.7 * late, "lw": 0.5 + 1.2 * late}
            ax.plot(*place(path[step - 1 : step + 1]), **look)
        lines += ax.plot(*place((path if len(path) else whole)[-1:]), linestyle="", **style)
    first, last = result["step"].values[[0, -1]]
    names = [brief_text(part_name(part)) for part in parts]
    legend(ax, dict(zip(names, lines, strict=True)), f"knocked out, steps {first} to {last}")
    return arranged(ax)


def component_map(result: xr.Dataset, *, variable: str = "score", ax: Axes | None = None) -> Axes:
    """A part × component heat map of `specialization`. Of a series, the last checkpoint.

    Of more than 24 parts it shows those with the largest harm.

    Args:
        result: of `specialization`, for one run. Select one value of each axis of a sweep, seeds
            too.
        variable: "score", "harm" or "selectivity".
        ax: the axes to draw on; by default those of a new figure.

    Example:
        >>> model, task = ml.circuits.induction_model(), ml.MarkovMixture(3, length=16)
        >>> result = ml.specialization(model, task, n_sequences=20)
        >>> ax = ml.plots.component_map(result, variable="harm")
    """
    require_choice("variable", variable, ["score", "harm", "selectivity"])
    result = _one_run(result).transpose("part", "component")
    rows, subset = largest_rows(result["harm"].where(result["part"] != INTACT, np.inf))
    values = result[variable].isel(part=rows)
    ax = heat_map(
        values,
        variable,
        axes(ax, max(2.6, 1.3 + 0.15 * len(rows))),
        limit=1,
        signed=variable != "score",
    )
    ax.set_ylabel(f"knocked out{subset}")
    return arranged(ax)


def specialization_over_training(
    result: xr.Dataset, *, most: int = 10, ax: Axes | None = None
) -> Axes:
    """The specialization index of the `most` specialized parts at each checkpoint.

    Args:
        result: of `specialization`, for one run. Select one value of each axis of a sweep, seeds
            too.
        most: the largest number of parts to draw.
        ax: the axes to draw on; by default those of a new figure.

    Example:
        >>> run = ml.train(ml.MarkovMixture(3, length=16), "run", model={"n_heads": 1}, steps=10)
        >>> result = ml.specialization(run, n_sequences=20)
        >>> ax = ml.plots.specialization_over_training(result)
    """
    parts = _one_run(result, "step").drop_sel(part=INTACT)
    return effects_over_training(parts, variable="specialization", most=most, ax=ax)
