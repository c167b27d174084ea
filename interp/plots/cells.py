"""Heat maps whose axes are steps, sizes or names."""

import textwrap
from typing import Any

import numpy as np
import scipy
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PatchCollection, PathCollection
from matplotlib.patches import Rectangle
from numpy.typing import NDArray

from mixlens.errors import MixlensError
from mixlens.interp.analyses.boundaries import log_steps
from mixlens.interp.axes import is_seed
from mixlens.interp.plots.spacing import OPTIONAL, SMALL
from mixlens.interp.plots.style import INK, brief_text, label, short, text

FAILS = "fails a control"
_LOGARITHMIC = ("step", "context")


def other_axis(array: xr.DataArray, *used: str) -> str | None:
    """The dimension to draw against `used`: the one that has several values, if any has."""
    free = [str(dim) for dim in array.dims if dim not in used]
    several = [dim for dim in free if array.sizes[dim] > 1]
    choice = [dim for dim in several if not is_seed(dim)] or several
    if len(choice) > 1:
        raise MixlensError(f"choose y from {', '.join(choice)}, and select one value of the others")
    return next(iter(choice or free), None)


def centres(coordinate: xr.DataArray) -> NDArray[np.float64]:
    """Steps and context lengths are spaced by their logarithm; anything else, evenly."""
    values = coordinate.values
    if coordinate.name not in _LOGARITHMIC or values.max() <= 0:
        return np.arange(len(values), dtype=float)
    return log_steps(values)


def edges(coordinate: xr.DataArray) -> NDArray[np.float64]:
    middle = centres(coordinate)
    if len(middle) == 1:
        return np.array([middle[0] - 0.5, middle[0] + 0.5])
    inner = (middle[1:] + middle[:-1]) / 2
    last = max(middle[-1] - inner[-1], np.ptp(middle) / len(middle) / 2)
    return np.concatenate([[2 * middle[0] - inner[0]], inner, [middle[-1] + last]])


def label_axes(ax: Axes, x: xr.DataArray, y: xr.DataArray) -> None:
    for axis, coordinate in ((ax.xaxis, x), (ax.yaxis, y)):
        values, places = coordinate.values, centres(coordinate)
        names = [textwrap.fill(brief_text(value, 40), 20) for value in values]
        if coordinate.name in _LOGARITHMIC and values.max() > 0:
            low, high = values[values > 0].min(), values.max()
            ticks = [10.0**power for power in range(13) if low <= 10**power <= high]
            ticks = sorted({*ticks, low, high}) if len(ticks) < 2 else ticks
            first, places, names = places[0], np.log10(ticks), [short(tick) for tick in ticks]
            if values.min() == 0:
                places, names = np.array([first, *places]), ["0", *names]
        axis.set_ticks(places, names)
        axis.set_label_text(label(coordinate.name))


def failed_controls(result: xr.Dataset) -> xr.DataArray:
    """1 where a weight fails a control, and 0 where it survives or the result has no controls."""
    weight = result["weight"]
    failed = result["failed_control"] != "" if "failed_control" in result else xr.zeros_like(weight)
    return failed.astype(float).where(weight.notnull())


def fill_gaps(array: xr.DataArray, result: xr.Dataset) -> xr.DataArray:
    """Where runs saved at different steps, let each checkpoint's cell reach to its neighbour's."""
    if "step" not in array.dims or "status" not in result or "step" not in result["status"].dims:
        return array
    saved = (result["status"] != "missing").transpose(..., "step")
    places = centres(array["step"])
    distance = np.where(saved.values[..., None, :], abs(places[:, None] - places), np.inf)
    inside = (saved.cumsum("step") > 0) & (saved.cumsum("step") - saved < saved.sum("step"))
    nearest = np.where(inside.values, distance.argmin(axis=-1), np.arange(len(places)))
    index = xr.DataArray(nearest, dims=saved.dims)
    picked = array.drop_vars("step").isel({"step": index.variable})
    return picked.assign_coords(step=array["step"])


HATCH: dict[str, Any] = {
    "facecolor": (1, 1, 1, 0.35),
    "edgecolor": (0, 0, 0, 0.3),
    "hatch": "///",
    "linewidth": 0,
}


def paint(ax: Axes, xs: np.ndarray, ys: np.ndarray, values: np.ndarray, **options: Any) -> Any:
    """Cells as shapes, which stay sharp in a PDF. Their edges hide the seams between them."""
    many = len(xs) * len(ys) > 2000
    style: dict[str, Any] = {"edgecolors": "face", "linewidth": 0.2, "rasterized": many}
    return ax.pcolormesh(xs, ys, values, **style, **options)


def hatch(ax: Axes, where: NDArray[np.bool_], xs: np.ndarray, ys: np.ndarray) -> None:
    widths, heights = np.diff(xs), np.diff(ys)
    boxes = [Rectangle((xs[j], ys[i]), widths[j], heights[i]) for i, j in np.argwhere(where)]
    ax.add_collection(PatchCollection(boxes, **HATCH))


def with_rows(result: xr.Dataset, variable: str, x: str, y: str | None) -> tuple[xr.Dataset, str]:
    y = y or other_axis(result[variable], x, "mechanism", "space")
    return (result.expand_dims(run=[""]), "run") if y is None else (result, y)


def outline(ax: Axes, leader: NDArray[np.int64], xs: np.ndarray, ys: np.ndarray) -> None:
    vertical = np.argwhere(leader[:, 1:] != leader[:, :-1])
    horizontal = np.argwhere(leader[1:] != leader[:-1])
    lines = [[(xs[j + 1], ys[i]), (xs[j + 1], ys[i + 1])] for i, j in vertical]
    lines += [[(xs[j], ys[i + 1]), (xs[j + 1], ys[i + 1])] for i, j in horizontal]
    ax.add_collection(LineCollection(lines, colors="white", linewidths=1.1))


_POINTS = 100
_NAME: dict[str, Any] = {
    **{"color": INK, "fontsize": SMALL, "ha": "center", "va": "center", "label": OPTIONAL},
    "bbox": {"boxstyle": "round,pad=0.15", "fc": (1, 1, 1, 0.85), "ec": "none"},
    "in_layout": False,
}


def label_regions(
    ax: Axes, leader: NDArray[np.int64], names: list[str], xs: np.ndarray, ys: np.ndarray
) -> None:
    """Write each name once, deep inside its region and clear of all marks, if there is room.

    The room is that of the smallest diagram, 2.5 by 1.5 inches. The legend has every name.
    """
    fine_x, fine_y = (np.linspace(e[0], e[-1], 2 * _POINTS + 1)[1::2] for e in (xs, ys))
    image = leader[np.ix_(np.searchsorted(ys, fine_y) - 1, np.searchsorted(xs, fine_x) - 1)]
    marks = [np.asarray(line.get_xydata()) for line in ax.lines]
    marks += [np.asarray(c.get_offsets()) for c in ax.collections if isinstance(c, PathCollection)]
    across, up = np.vstack([np.empty((0, 2)), *marks, *(t.get_position() for t in ax.texts)]).T
    taken = np.zeros(image.shape, dtype=bool)
    taken[np.searchsorted(fine_y[:-1], up), np.searchsorted(fine_x[:-1], across)] = True
    free, point = ~scipy.ndimage.maximum_filter(taken, 5), np.array([1.5, 2.5]) / _POINTS
    for index, name in enumerate(names):
        inches = np.array([0.14, 0.06 * len(name) + 0.06])
        for rotation, shape in ((0, inches), (90, inches[::-1])):
            size = (shape / point).round().astype(int)
            fits = scipy.ndimage.minimum_filter(free & (image == index), size, mode="constant")
            if fits.any():
                depth = scipy.ndimage.distance_transform_edt(fits, sampling=point)
                depth = scipy.ndimage.gaussian_filter(depth, 3)  # for the middle of a ridge
                i, j = np.unravel_index((depth * fits).argmax(), fits.shape)
                ax.text(float(fine_x[j]), float(fine_y[i]), text(name), rotation=rotation, **_NAME)
                break
