"""What a linear probe reads from the residual stream."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb

from mixlens.errors import MixlensError, require_choice
from mixlens.interp.plots.palette import BLUE, CYCLE, GREY, RED, line_style
from mixlens.interp.plots.style import axes, curve, finish, finish_over_training, reduce, text
from mixlens.interp.plots.ternary import polygon_axes, ternary_axes
from mixlens.interp.results.axes import require
from mixlens.interp.results.timeline import last_checkpoint


def probe(result: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """The held-out R² or accuracy of `probe` and of its control: by depth, or over training.

    Example:
        >>> model, task = ml.circuits.induction_model(), ml.MarkovMixture(3, length=16)
        >>> result = ml.probe(model, task, n_sequences=20)
        >>> ax = ml.plots.probe(result)
    """
    require(result, "r2_control", "probe")
    name, unit = (
        ("accuracy", "held-out accuracy") if "accuracy" in result else ("r2", "held-out R²")
    )
    ax, control = axes(ax), {"color": GREY, "linestyle": ":", "label": "shuffled control"}
    if result.sizes.get("step", 1) == 1:
        curve(ax, result, name, "depth", color=BLUE, marker="o", label="probe")
        curve(ax, result, f"{name}_control", "depth", **control)
        ax.set_xticks(result["depth"].values)
        return finish(ax, "blocks passed", unit)
    for depth in result["depth"].values:
        style = line_style(depth)
        curve(ax, result.sel(depth=depth), name, "step", label=f"depth {depth}", **style)
    curve(ax, last_checkpoint(result, name, "depth"), f"{name}_control", "step", **control)
    return finish_over_training(ax, result, unit)


def probe_simplex(result: xr.Dataset, *, points: str = "decoded", ax: Axes | None = None) -> Axes:
    """The points of `probe` in the simplex, coloured by their exact values.

    With two corners, decoded is drawn against exact. Of a series it shows the last checkpoint.

    Args:
        points: "decoded" for what the deepest probe reads, or "exact" for its target.
        ax: the axes to draw on. With three corners, plain axes are replaced by ternary ones.

    Example:
        >>> model, task = ml.circuits.induction_model(), ml.MarkovMixture(3, length=16)
        >>> result = ml.probe(model, task, n_sequences=20)
        >>> ax = ml.plots.probe_simplex(result)
    """
    require_choice("points", points, ["decoded", "exact"])
    require(result, "r2_control", "probe")
    if "exact" not in result:
        raise MixlensError("this probe reads labels, or too many corners to draw: use plots.probe")
    result = last_checkpoint(last_checkpoint(result, "r2"), "r2", "depth")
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
    title = points
    if points == "decoded":
        title += f", step {result['step'].item()}" if "step" in result.coords else ""
        title += f", R² {reduce(result['r2']).item():.3f}"
    ax.set_title(title, fontsize=10, pad=26)
    return ax
