"""The phase diagram, and OOD KL over the same plane."""

import math
from typing import Any

import numpy as np
import xarray as xr
from matplotlib import patheffects
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PatchCollection
from matplotlib.colors import to_rgb
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, Rectangle

from mixlens.interp.analyses.boundaries import leads, phase_boundaries
from mixlens.interp.axes import in_space, is_seed, last_checkpoint, mechanism_in, require, seed_axes
from mixlens.interp.plots import cells
from mixlens.interp.plots.cells import FAILS
from mixlens.interp.plots.keys import colour_bar
from mixlens.interp.plots.spacing import legend_beside
from mixlens.interp.plots.style import INK, axes, colours, reduce, text

UNEXPLAINED_R2 = 0.5
"""A poorly fitted cell below this R² loses its colour and its label."""
_BAND: dict[str, Any] = {"facecolor": (1, 1, 1, 0.5), "edgecolor": "white", "linewidth": 0.4}


def phase_diagram(
    result: xr.Dataset,
    *,
    x: str = "step",
    y: str | None = None,
    space: str | None = None,
    legend: bool = True,
    bands: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """Which mechanism leads where, from `phase_diagram`.

    Each cell has the mechanisms' colours, mixed by weight. Hatched cells are poorly fitted, and
    below an R² of 0.5 they also lose their colour and label. A dot marks a cell whose leader
    differs in the other space. A cross, in a mechanism's colour, marks its weight as failing a
    control, in half of the seeds or more.

    Args:
        result: the result of that analysis.
        x: the dimension along the horizontal axis.
        y: the dimension along the vertical axis; by default the sweep's axis.
        space: "logit" or "probability": which fit to draw, if the result holds both.
        legend: draw the colour key beside the diagram.
        bands: with several seeds and steps along x, draw the start and the end of a phase as
            `phase_boundaries` measures them: a line at the median seed, in a band for its interval.
            This is done for the task's generalist, such as BICL, and for each mechanism that leads
            at the end of a run. A fraction says how many seeds cross a boundary, where some never do.
        ax: the axes to draw on; by default those of a new figure.

    Example:
        >>> for n in (2, 8):
        ...     run = ml.train(ml.MarkovMixture(n, length=16), f"runs/n_chains={n}", steps=10)
        >>> result = ml.phase_diagram(ml.open_sweep("runs"), n_sequences=20)
        >>> ax = ml.plots.phase_diagram(result)
    """
    require(result, "weight", "phase_diagram")
    ax = axes(ax, (6.4, 4.4))
    both, y = cells.with_rows(result, "weight", x, y)
    result = in_space(both, space)
    weight = reduce(cells.fill_gaps(result["weight"], result), y, x, "mechanism")
    explained = result["explained"].where(result["r2"].notnull())
    poor = reduce(cells.fill_gaps(explained, result), y, x).values <= 0.5
    known = weight.notnull().any("mechanism").values
    shares = weight.fillna(0).values
    palette = colours(weight["mechanism"].values)
    mixed = (shares @ np.array([to_rgb(colour) for colour in palette.values()])).clip(0, 1)
    xs, ys = cells.edges(weight[x]), cells.edges(weight[y])
    # A cell whose fit explains less than half of the variance is white, and names no mechanism.
    unexplained = poor & (
        reduce(cells.fill_gaps(result["r2"], result), y, x).values < UNEXPLAINED_R2
    )
    ax.pcolormesh(xs, ys, np.where((known & ~unexplained)[..., None], mixed, 1.0), rasterized=True)
    leader = np.where(unexplained, len(palette), np.where(known, shares.argmax(axis=-1), -1))
    band_keys = _bands(ax, result, y) if bands and x == "step" else []
    if not band_keys:
        cells.outline(ax, leader, xs, ys)
    handles: list[Patch | Line2D] = [Patch(color=c, label=text(n)) for n, c in palette.items()]
    if poor.any():
        widths, heights = np.diff(xs), np.diff(ys)
        boxes = [Rectangle((xs[j], ys[i]), widths[j], heights[i]) for i, j in np.argwhere(poor)]
        ax.add_collection(PatchCollection(boxes, **cells.HATCH))
    handles.append(Patch(label="poor fit", **cells.HATCH))
    if "space" in both.dims:
        by_space = reduce(both["weight"], "space", y, x, "mechanism").fillna(0).values.argmax(-1)
        i, j = np.nonzero(by_space[0] != by_space[1])
        places = cells.centres(weight[x])[j], ys[i] + 0.15 * (ys[i + 1] - ys[i])
        dots = {"ms": 3.5, "mfc": "white", "mec": INK, "mew": 0.6}
        handles += ax.plot(*places, "o", label="spaces disagree", **dots)  # type: ignore[arg-type]
    failed = reduce(cells.failed_controls(result), y, x, "mechanism")
    handles += _crosses(ax, failed.where(~unexplained[..., None]) >= 0.5, [*palette.values()], ys)
    handles += band_keys
    cells.label_regions(ax, leader, [*palette, "unexplained"], xs, ys)
    cells.label_axes(ax, weight[x], weight[y])
    ax.set_title(f"{result['space'].item()} space", fontsize=10)
    if legend:
        legend_beside(ax, {str(handle.get_label()): handle for handle in handles})
    return ax


def _crosses(ax: Axes, failed: xr.DataArray, palette: list[str], ys: np.ndarray) -> list[Line2D]:
    """Mark `failed[y, x, mechanism]`, each mechanism at its own height. Returns the legend's key."""
    i, j, mechanism = np.nonzero(failed.values)
    if not len(i):
        return []
    heights = ys[i] + np.diff(ys)[i] * (0.9 - 0.55 * mechanism / max(1, len(palette) - 2))
    style: dict[str, Any] = {"marker": "X", "s": 30, "edgecolors": "white", "linewidths": 0.7}
    places = cells.centres(failed[failed.dims[1]])[j]
    ax.scatter(places, heights, c=[palette[m] for m in mechanism], zorder=2.5, **style)
    return [Line2D([], [], color=INK, marker="X", mew=0, linestyle="", label=FAILS)]


def _bands(ax: Axes, result: xr.Dataset, y: str) -> list[Patch | Line2D]:
    """Draw on a diagram of one space over steps and `y`. Returns the legend's keys, if any."""
    if is_seed(y) or math.prod(result.sizes[seed] for seed in seed_axes(result)) < 2:
        return []
    steps, ys = result["step"].values, cells.edges(result[y])
    centres, xs = cells.centres(result["step"]), cells.edges(result["step"])
    covered = np.zeros((len(ys) - 1, len(steps)), dtype=bool)
    medians, fractions = [], dict[tuple[int, int], str]()
    for row, low, median, high, latest, crossed, seeds in _boundaries(result, y):
        # A band that has no upper end is drawn as far as the last seed that crosses.
        first = 0 if np.isnan(low) else np.searchsorted(steps, low, side="right")
        last = np.searchsorted(steps, min(high, latest))
        covered[row, first : last + 1] = True
        if np.isfinite(median):
            x = np.log10(median) if median > steps[0] else xs[0]
            medians.append([(x, ys[row]), (x, ys[row + 1])])
        if crossed < seeds:
            fractions.setdefault((row, int(last)), f"{crossed:.0f}/{seeds:.0f}")
    if not covered.any():
        return []
    # A seed that has crossed at a checkpoint did so after the one before.
    before, boxes = np.append(xs[0], centres), []
    for row, flags in enumerate(covered):
        for first, stop in np.flatnonzero(np.diff(flags, prepend=0, append=0)).reshape(-1, 2):
            size = before[stop] - before[first], ys[row + 1] - ys[row]
            boxes.append(Rectangle((before[first], ys[row]), *size))
    ax.add_collection(PatchCollection(boxes, zorder=1.5, label="bands", **_BAND))
    ax.add_collection(LineCollection(medians, colors=INK, linewidths=1.5, label="medians"))
    halo = [patheffects.withStroke(linewidth=1.8, foreground="white")]
    style: dict[str, Any] = {"fontsize": 7, "ha": "right", "va": "center", "path_effects": halo}
    for (row, column), fraction in fractions.items():
        ax.text(centres[column], (ys[row] + ys[row + 1]) / 2, fraction, color=INK, **style)
    return [
        Line2D([], [], color=INK, linewidth=1.5, label="boundary of\nthe median seed"),
        Patch(facecolor="#f2f2f2", edgecolor="#999999", label="its band over seeds"),
        Line2D([], [], linestyle="", label="a/b: only a of b\nseeds cross"),
    ]


def _boundaries(result: xr.Dataset, y: str) -> list[tuple[Any, ...]]:
    """Each boundary that a seed crosses: its row, low, median, high, latest, count and seeds."""
    final, rows = last_checkpoint(result, "r2"), []
    for name in result["mechanism"].values.tolist():
        if name != mechanism_in(result, "generalist") and not leads(final, name).any():
            continue
        edges = phase_boundaries(result, mechanism=name)
        # The median end of a phase that most seeds never enter would pass for the median seed's.
        edges["end_median"] = edges["end_median"].where(np.isfinite(edges["start_median"]), np.inf)
        for edge in ("start", "end"):
            edges[f"{edge}_latest"] = edges[f"{edge}_by"].max(seed_axes(edges))
            parts = "low", "median", "high", "latest", "count", "seeds"
            columns = [reduce(edges[f"{edge}_{part}"], y).values for part in parts]
            # Leading from the first checkpoint on is no boundary.
            for row in np.flatnonzero(columns[3] > result["step"].values[0]):
                rows.append((row, *(column[row] for column in columns)))
    return rows


def ood_map(
    result: xr.Dataset, *, x: str = "step", y: str | None = None, ax: Axes | None = None
) -> Axes:
    """OOD KL over training and the sweep's axis, from `phase_diagram`. Brighter is worse.

    Args:
        result: the result of that analysis.
        x: the dimension along the horizontal axis.
        y: the dimension along the vertical axis; by default the sweep's axis.
        ax: the axes to draw on; by default those of a new figure.

    Example:
        >>> for n in (2, 8):
        ...     run = ml.train(ml.MarkovMixture(n, length=16), f"runs/n_chains={n}", steps=10)
        >>> result = ml.phase_diagram(ml.open_sweep("runs"), n_sequences=20)
        >>> ax = ml.plots.ood_map(result)
    """
    require(result, "ood_kl", "phase_diagram")
    ax = axes(ax, (6.0, 4.0))
    result, y = cells.with_rows(result, "ood_kl", x, y)
    values = reduce(cells.fill_gaps(result["ood_kl"], result), y, x)
    corners = cells.edges(values[x]), cells.edges(values[y])
    mesh = ax.pcolormesh(*corners, values.values, cmap="magma", rasterized=True)
    colour_bar(ax, mesh, "OOD KL (nats)")
    cells.label_axes(ax, values[x], values[y])
    return ax
