"""The strongest parts of a screen, with estimates and confirmed effects told apart."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from mixlens.interp.axes import last_checkpoint, require
from mixlens.interp.plots import style
from mixlens.interp.plots.heads import _unit


def screen(result: xr.Dataset, *, most: int = 25, ax: Axes | None = None) -> Axes:
    """The strongest parts of `screen`: a ring for each estimate, and a dot for each real knockout.

    Of a series it shows the last checkpoint.

    Args:
        result: the result of that analysis.
        most: how many parts to draw. Those that were confirmed come first.
        ax: the axes to draw on; by default those of a new figure.

    Example:
        >>> model, task = ml.circuits.induction_model(), ml.MarkovMixture(length=16)
        >>> ax = ml.plots.screen(ml.screen(model, task, parts="heads", n_sequences=20))
    """
    require(result, "estimate", "screen")
    result = last_checkpoint(result, "estimate")
    # A neuron of one seed has nothing to do with that of another, so seeds aren't averaged.
    for dim in set(result["estimate"].dims) - {"part"}:
        style.require_single(result["estimate"], dim)
    estimate, effect, low, high = (
        style.reduce(result[name], "part").values
        for name in ("estimate", "effect", "effect_low", "effect_high")
    )
    order = np.lexsort([-abs(estimate), -abs(effect)])[:most]
    rows = np.arange(len(order))

    ax = style.axes(ax, 1.2 + 0.14 * len(order))
    ax.axvline(0, color=style.GREY, linewidth=0.8)
    if np.isfinite(effect).any():
        ax.hlines(rows, low[order], high[order], color=style.INK, linewidth=1)
        ax.plot(effect[order], rows, ".", color=style.INK, label="confirmed by a knockout")
    ring = style.line_style(1)["color"]
    ax.plot(
        estimate[order], rows, "o", color=ring, fillstyle="none", label="estimated by gradients"
    )
    ax.set_yticks(rows, [style.part_name(name) for name in result["part"].values[order]])
    ax.set_ylim(len(order) - 0.4, -0.6)
    ax.locator_params(axis="x", nbins=4)  # small effects have long labels
    subset = f" ({len(order)} largest of {len(estimate):,})" if len(order) < len(estimate) else ""
    return style.finish(
        style.title_step(ax, result), _unit(result, "effect"), f"knocked out{subset}"
    )
