"""Where, and from when, the residual stream carries a variable."""

import numpy as np
import xarray as xr
from matplotlib import colormaps
from matplotlib.axes import Axes

from mixlens.interp.axes import require
from mixlens.interp.plots import cells, style
from mixlens.interp.plots.keys import colour_bar
from mixlens.interp.plots.spacing import arranged

_BELOW_ZERO = "#dddddd"


def interchange(result: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """The score of `interchange` by depth and step. A dot marks support in every seed.

    Scores below 0 are grey. Of one depth or one checkpoint it draws a curve, beside that of
    random subspaces.

    Args:
        result: the result of that analysis.
        ax: the axes to draw on; by default those of a new figure.

    Example:
        >>> task = ml.MarkovMixture(3, length=16)
        >>> result = ml.interchange(ml.build_model(task), task, after="all", steps=5, n_sequences=40)
        >>> ax = ml.plots.interchange(result)
    """
    require(result, "score_unswapped", "interchange")
    result = result if "after" in result.dims else result.expand_dims("after")
    ax = style.axes(ax)
    if result.sizes.get("step", 1) == 1:
        return _by_depth(result, ax)
    if result.sizes["after"] == 1:
        return _over_training(result, ax)
    return _by_depth_and_step(result, ax)


def _curves(result: xr.Dataset, x: str, ax: Axes) -> None:
    ax.axhline(0, color=style.GREY, linewidth=0.8)
    style.curve(ax, result, "score", x, label="the subspace", marker=".", **style.line_style(0))
    style.curve(
        ax, result, "score_random", x, label="random ones", marker=".", **style.line_style(1)
    )
    ax.set_ylim(top=1.05)


def _by_depth(result: xr.Dataset, ax: Axes) -> Axes:
    names = result["after"].values
    _curves(result.assign_coords(after=np.arange(len(names))), "after", ax)
    every = 1 + len(names) // 8
    ax.set_xticks(np.arange(len(names))[::every], names[::every])
    return style.finish(ax, "residual stream after", "interchange score")


def _over_training(result: xr.Dataset, ax: Axes) -> Axes:
    _curves(result, "step", ax)
    return style.finish_over_training(ax, result, f"score after {result['after'].item()}")


def _by_depth_and_step(result: xr.Dataset, ax: Axes) -> Axes:
    scores = style.reduce(cells.fill_gaps(result["score"], result), "after", "step")
    steps, depths = scores["step"], scores["after"]
    xs, ys = cells.edges(steps), cells.edges(depths)
    shades = colormaps["Blues"].with_extremes(under=_BELOW_ZERO)
    mesh = cells.paint(ax, xs, ys, scores.values, cmap=shades, vmin=0, vmax=1)
    colour_bar(ax, mesh, "score (dots: supported)", extend="min")
    supported = (result["verdict"] == "supported").where(result["score"].notnull())
    rows, columns = (style.reduce(supported, "after", "step").values == 1).nonzero()
    dots = cells.centres(steps)[columns], cells.centres(depths)[rows]
    ax.scatter(*dots, s=12, color="white", edgecolors=style.INK, linewidths=0.5)
    cells.label_axes(ax, steps, depths)
    ax.set_ylabel("residual stream after")
    return arranged(ax)
