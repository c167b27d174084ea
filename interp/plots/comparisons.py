"""Differences between conditions, with their intervals."""

import textwrap
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from mixlens.errors import MixlensError, require_choice, require_integer
from mixlens.interp.analyses.comparison import clearest_first, comparison_table
from mixlens.interp.axes import slices
from mixlens.interp.plots.style import (
    BLUE,
    DASHES,
    INK,
    axes,
    brief_text,
    colours,
    condition,
    curve,
    finish,
    finish_over_training,
    label,
    line_style,
    part_name,
    quantity,
    text,
    title,
)
from mixlens.interp.results import provenance, with_provenance

_DIFFERS = "interval excludes 0"
_MUTED = "#777777"


def comparison(
    result: xr.Dataset, *, variable: str | None = None, most: int = 20, ax: Axes | None = None
) -> Axes:
    """The differences of `compare`, with their intervals. A filled dot is one that excludes 0.

    Up to five curves are drawn over training. Otherwise each test is a row, with a tick for each seed.

    Args:
        result: of `compare`, or a selection from it.
        variable: the one to draw; by default the first that was compared.
        most: the largest number of rows. Those of the clearest differences are kept.
        ax: the axes to draw on; by default those of a new figure.

    Example:
        >>> import xarray as xr
        >>> losses = [[1.0, 1.3, 0.8, 1.1, 0.9, 1.2], [0.79, 1.1, 0.61, 0.9, 0.72, 0.98]]
        >>> runs = xr.DataArray(losses, {"weight_decay": [0, 0.1], "seed": range(6)}, name="loss")
        >>> ax = ml.plots.comparison(ml.compare(runs, "weight_decay"))
    """
    if not isinstance(result, xr.Dataset) or provenance(result).get("analysis") != "compare":
        raise MixlensError("this needs the result of compare")
    settings = provenance(result)["settings"]
    name, axis = variable or settings["variables"][0], settings["axis"]
    require_choice("variable", name, settings["variables"])
    require_integer("most", most, 1)
    result = result if axis in result.dims else result.expand_dims(axis)
    values = result[name]
    value = values[axis].item() if values.sizes[axis] == 1 else "…"
    unit = f"change in {quantity(name)}\n{label(axis)}: " + text(
        f"{settings['baseline']} → {value}"
    )
    several = [str(dim) for dim in values.dims if values.sizes[dim] > 1]
    if "step" in several and values.size <= len(DASHES) * values.sizes["step"]:
        ax = axes(ax)
        _over_training(ax, result, name, [dim for dim in several if dim != "step"])
        return finish_over_training(ax, result, unit)
    ax = axes(ax, 1.6 + 0.26 * min(values.size, most))
    _rows(ax, with_provenance(result, settings=settings | {"variables": [name]}), several, most)
    return finish(ax, unit, "")


def _over_training(ax: Axes, result: xr.Dataset, name: str, dims: list[str]) -> None:
    ax.axhline(0, color=INK, linewidth=0.8)
    for index, (_, part) in enumerate(slices(result, dims)):
        style = line_style(index) | {"label": condition(part, dims) or None}
        if dims == ["mechanism"]:
            style["color"] = colours(result["mechanism"].values)[part["mechanism"].item()]
        curve(ax, part, name, "step", marker="o", ms=4, mfc="white", **style)
        differs = part[name].where(part[f"{name}_verdict"].isin(["higher", "lower"]))
        ax.plot(part["step"], differs.values.ravel(), "o", ms=5, color=style["color"])
        unknown = part[name].where(part[f"{name}_low"].isnull()).values.ravel()
        if np.isfinite(unknown).any():
            ax.plot(part["step"], unknown, "x", ms=6, color=_MUTED)
    if (result[name].notnull() & result[f"{name}_low"].isnull()).any():
        ax.plot([], [], "x", color=_MUTED, label="no interval")
    ax.plot([], [], "o", ms=5, color=INK, label=_DIFFERS)


def _rows(ax: Axes, result: xr.Dataset, dims: list[str], most: int) -> None:
    settings, every = provenance(result)["settings"], comparison_table(result)
    rows = clearest_first(every).head(most).sort_index()
    places, differs = np.arange(len(rows)), rows["verdict"].isin(["higher", "lower"]).values
    ax.axvline(0, color=INK, linewidth=0.8)
    ax.hlines(places, rows["low"], rows["high"], color=BLUE)
    names = []
    for place, row in enumerate(rows.to_dict("records")):
        at: dict[str, Any] = {dim: row[dim] for dim in dims}
        seeds = result[f"{row['variable']}_by_seed"].sel(at).values.ravel()
        ax.plot(seeds, np.full(len(seeds), place), "|", color=_MUTED, ms=9)
        words = [
            brief_text(part_name(v)) if isinstance(v, str) else condition(result.sel(at), [k])
            for k, v in at.items()
        ]
        names.append(textwrap.fill(", ".join(words), 26))
    ax.plot([], [], "|", color=_MUTED, label=text(f"each {settings['paired_by']}"))
    ax.plot(rows["difference"], places, "o", color=BLUE, mfc="white")
    ax.plot(rows["difference"][differs], places[differs], "o", color=BLUE, label=_DIFFERS)
    if not dims:
        fixed = [str(k) for k, v in result.coords.items() if v.size == 1 and k != settings["axis"]]
        names = ["\n".join(condition(result, [dim]) for dim in fixed)]
    ax.set_yticks(places, names)
    ax.set_ylim(len(rows) - 0.3, -0.7)
    if len(rows) < len(every):
        title(ax, f"the {len(rows)} clearest of {len(every):,}")
