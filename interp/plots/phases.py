"""The phase diagram, and OOD KL over the same plane."""

import math
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PatchCollection
from matplotlib.colors import to_rgb
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, Rectangle

from mixlens.interp.analyses.boundaries import leads, phase_boundaries
from mixlens.interp.axes import in_space, is_seed, last_checkpoint, mechanism_in, require, seed_axes
from mixlens.interp.plots import cells, spacing
from mixlens.interp.plots.keys import colour_bar
from mixlens.interp.plots.style import INK, axes, colours, reduce, text, title

UNEXPLAINED_R2 = 0.5
"""A poorly fitted cell below this R² loses its colour and its label."""
_BAND: dict[str, Any] = {"facecolor": (1, 1, 1, 0.4), "edgecolor": "white", "linewidth": 0.4}
_MARK: dict[str, Any] = {"linestyle": "", "mfc": "white", "mec": INK, "mew": 0.5}
_DOT: dict[str, Any] = _MARK | {"marker": "o", "ms": 3}
_CROSS: dict[str, Any] = _MARK | {"marker": "X", "ms": 5}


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
    below an R² of 0.5 they also lose their colour and label. Among the good fits, a dot marks a cell
    whose leader differs in the other space, and a cross one whose leader fails a control, in half of
    the seeds or more.

    Args:
        result: the result of that analysis.
        x: the dimension along the horizontal axis.
        y: the dimension along the vertical axis; by default the sweep's axis.
        space: "logit" or "probability": which fit to draw, if the result holds both.
        legend: draw the colour key.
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
    ax = axes(ax, 3.2)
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
    cells.paint(ax, xs, ys, np.where((known & ~unexplained)[..., None], mixed, 1.0))
    leader = np.where(unexplained, len(palette), np.where(known, shares.argmax(axis=-1), -1))
    band_keys = _bands(ax, result, y) if bands and x == "step" else {}
    if not band_keys:
        cells.outline(ax, leader, xs, ys)
    keys: dict[str, Any] = {text(name): Patch(color=colour) for name, colour in palette.items()}
    if poor.any():
        cells.hatch(ax, poor, xs, ys)
        keys["poor fit"] = Patch(**cells.HATCH)
    sound, places = known & ~poor, cells.centres(weight[x])
    if "space" in both.dims:
        by_space = reduce(both["weight"], "space", y, x, "mechanism").fillna(0).values.argmax(-1)
        i, j = np.nonzero((by_space[0] != by_space[1]) & sound)
        if len(i):
            [keys["spaces disagree"]] = ax.plot(places[j], ys[i] + 0.3 * np.diff(ys)[i], **_DOT)
    failed = reduce(cells.failed_controls(result), y, x, "mechanism").values >= 0.5
    i, j = np.nonzero((failed & (leader[..., None] == np.arange(len(palette)))).any(-1) & sound)
    if len(i):
        [keys["leader fails a control"]] = ax.plot(
            places[j], ys[i] + 0.7 * np.diff(ys)[i], **_CROSS
        )
    cells.label_regions(ax, leader, [*palette, "unexplained"], xs, ys)
    cells.label_axes(ax, weight[x], weight[y])
    if legend:
        spacing.legend(ax, keys | band_keys)
    return spacing.arranged(title(ax, f"{result['space'].item()} space"))


def _bands(ax: Axes, result: xr.Dataset, y: str) -> dict[str, Any]:
    """Draw on a diagram of one space over steps and `y`. Returns the legend's keys, if any."""
    if is_seed(y) or math.prod(result.sizes[seed] for seed in seed_axes(result)) < 2:
        return {}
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
        return {}
    # A seed that has crossed at a checkpoint did so after the one before.
    before, boxes = np.append(xs[0], centres), []
    for row, flags in enumerate(covered):
        for first, stop in np.flatnonzero(np.diff(flags, prepend=0, append=0)).reshape(-1, 2):
            size = before[stop] - before[first], ys[row + 1] - ys[row]
            boxes.append(Rectangle((before[first], ys[row]), *size))
    ax.add_collection(PatchCollection(boxes, zorder=1.5, label="bands", **_BAND))
    ax.add_collection(LineCollection(medians, colors=INK, linewidths=1.5, label="medians"))
    style: dict[str, Any] = {"fontsize": 6, "ha": "right", "va": "center", "in_layout": False}
    style["bbox"] = {"boxstyle": "round,pad=0.1", "fc": (1, 1, 1, 0.85), "ec": "none"}
    for (row, column), fraction in fractions.items():
        ax.text(centres[column], (ys[row] + ys[row + 1]) / 2, fraction, color=INK, **style)
    keys = {
        "median boundary": Line2D([], [], color=INK, linewidth=1.5),
        "band over seeds": Patch(facecolor="#f2f2f2", edgecolor="#999999"),
    }
    return keys | ({"a/b: seeds that cross": Line2D([], [], linestyle="")} if fractions else {})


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
    ax = axes(ax, 3.2)
    result, y = cells.with_rows(result, "ood_kl", x, y)
    values = reduce(cells.fill_gaps(result["ood_kl"], result), y, x)
    xs, ys = cells.edges(values[x]), cells.edges(values[y])
    mesh = cells.paint(ax, xs, ys, values.values, cmap="magma")
    colour_bar(ax, mesh, "OOD KL (nats)")
    cells.label_axes(ax, values[x], values[y])
    return spacing.arranged(ax)
