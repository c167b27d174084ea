"""What a linear probe reads from the residual stream."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb

from mixlens.errors import MixlensError, require_choice
from mixlens.interp.plots.style import (
    BLUE,
    CYCLE,
    DASHES,
    GREY,
    RED,
    axes,
    curve,
    finish,
    label,
    reduce,
    step_axis,
    text,
)
from mixlens.interp.plots.ternary import polygon_axes, ternary_axes
from mixlens.interp.results.axes import require
from mixlens.interp.results.timeline import last_checkpoint


def probe(result: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """Held-out R² beside the shuffled control: by depth, or for each depth over training."""
    require(result, "r2_control", "probe")
    ax, control = axes(ax), {"color": GREY, "linestyle": ":", "label": "shuffled control"}
    if result.sizes.get("step", 1) == 1:
        curve(ax, result, "r2", "depth", color=BLUE, marker="o", label="probe")
        curve(ax, result, "r2_control", "depth", **control)
        ax.set_xticks(result["depth"].values)
        return finish(ax, "blocks passed", "held-out R²")
    for depth in result["depth"].values:
        style = {"color": CYCLE[depth % len(CYCLE)], "linestyle": DASHES[depth % len(DASHES)]}
        curve(ax, result.sel(depth=depth), "r2", "step", label=f"depth {depth}", **style)
    curve(ax, result.isel(depth=-1), "r2_control", "step", **control)
    step_axis(ax, result["step"].values)
    return finish(ax, label("step"), "held-out R²")


def probe_simplex(result: xr.Dataset, *, points: str = "decoded", ax: Axes | None = None) -> Axes:
    """The "decoded" or the "exact" points in the simplex, coloured by the exact ones.

    Two corners are drawn as decoded against exact. Of a series, the last checkpoint.
    """
    require_choice("points", points, ["decoded", "exact"])
    require(result, "r2_control", "probe")
    if "exact" not in result:
        raise MixlensError("this target has too many corners to draw: use plots.probe")
    result = last_checkpoint(result, "r2")
    exact, shown = (reduce(result[name], "point", "corner").values for name in ("exact", points))
    corners = result["corner"].values.tolist()
    palette = [RED, "#00a03c", "#1f4fd8"] if len(corners) == 3 else (CYCLE * 2)[: len(corners)]
    colours = (exact @ np.array([to_rgb(colour) for colour in palette])).clip(0, 1)
    dots = {"c": colours, "s": 1.5, "linewidths": 0, "rasterized": True, "clip_on": False}
    if len(corners) == 2:
        ax = axes(ax)
        ax.scatter(exact[:, 1], shown[:, 1], **dots)
        finish(ax, f"exact P({text(corners[1])})", points)
    elif len(corners) == 3:
        triangle = ternary_axes(ax, corners)
        triangle.scatter(*shown.T, **dots)
        ax = triangle
    else:
        ax, vertices = polygon_axes(ax, corners)
        ax.scatter(*(shown @ vertices).T, **dots)
    assert ax is not None
    score = f", R² {reduce(result['r2'].isel(depth=-1)).item():.3f}" * (points == "decoded")
    step = (
        f", step {result['step'].item()}" if points == "decoded" and "step" in result.coords else ""
    )
    ax.set_title(f"{points}{step}{score}", fontsize=10, pad=26)
    return ax
