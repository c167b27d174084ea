"""Heat maps whose axes are steps, sizes or names."""

import textwrap
from typing import Any

import numpy as np
import scipy
import xarray as xr
from matplotlib import patheffects
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PathCollection
from numpy.typing import NDArray

from mixlens.errors import MixlensError
from mixlens.interp.analyses.boundaries import log_steps
from mixlens.interp.axes import is_seed
from mixlens.interp.plots.spacing import OPTIONAL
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
    "edgecolor": "#555555",
    "hatch": "///",
    "linewidth": 0,
}


def with_rows(result: xr.Dataset, variable: str, x: str, y: str | None) -> tuple[xr.Dataset, str]:
    y = y or other_axis(result[variable], x, "mechanism", "space")
    return (result.expand_dims(run=[""]), "run") if y is None else (result, y)


def outline(ax: Axes, leader: NDArray[np.int64], xs: np.ndarray, ys: np.ndarray) -> None:
    vertical = np.argwhere(leader[:, 1:] != leader[:, :-1])
    horizontal = np.argwhere(leader[1:] != leader[:-1])
    lines = [[(xs[j + 1], ys[i]), (xs[j + 1], ys[i + 1])] for i, j in vertical]
    lines += [[(xs[j], ys[i + 1]), (xs[j + 1], ys[i + 1])] for i, j in horizontal]
    ax.add_collection(LineCollection(lines, colors="white", linewidths=1.1))


def label_regions(
    ax: Axes, leader: NDArray[np.int64], names: list[str], xs: np.ndarray, ys: np.ndarray
) -> None:
    """Name each mechanism's largest region, and any other large one, near its innermost point.

    A name keeps clear of the marks and texts that are drawn already, if its region has the room.
    """
    fine_x, fine_y = (np.linspace(e[0], e[-1], 241)[1::2] for e in (xs, ys))
    image = leader[np.ix_(np.searchsorted(ys, fine_y) - 1, np.searchsorted(xs, fine_x) - 1)]
    halo = [patheffects.withStroke(linewidth=2.2, foreground=INK)]
    style: dict[str, Any] = {"color": "white", "fontsize": 9, "fontweight": "bold"}
    style |= {"ha": "center", "va": "center", "path_effects": halo, "label": OPTIONAL}
    marks = [np.asarray(line.get_xydata()) for line in ax.lines]
    marks += [np.asarray(c.get_offsets()) for c in ax.collections if isinstance(c, PathCollection)]
    across, up = np.vstack([np.empty((0, 2)), *marks, *(t.get_position() for t in ax.texts)]).T
    taken = np.zeros(image.shape, dtype=bool)
    taken[np.searchsorted(fine_y[:-1], up), np.searchsorted(fine_x[:-1], across)] = True
    for index, name in enumerate(names):
        regions, count = scipy.ndimage.label(image == index)
        sizes = np.bincount(regions.ravel())[1:]
        for number in range(count):
            if number == sizes.argmax() or sizes[number] > 0.04 * image.size:
                inside = np.pad(regions == number + 1, 1)
                depth = scipy.ndimage.distance_transform_edt(inside, sampling=(2, 1))[1:-1, 1:-1]
                smoothed = scipy.ndimage.gaussian_filter(depth, 2)
                i, j = np.unravel_index(smoothed.argmax(), depth.shape)
                rotation = 90 if inside[i + 1].sum() < 1.9 * len(name) else 0
                # The name's height and width, in the 120 × 120 points of `image`.
                tall, wide = (3 * len(name) + 5, 7) if rotation else (7, 3 * len(name))
                free = ~scipy.ndimage.maximum_filter(taken, (tall + 3, wide + 6))
                within = scipy.ndimage.minimum_filter(inside, (tall - 2, wide // 2))[1:-1, 1:-1]
                if (free & within).any():
                    i, j = np.unravel_index((smoothed * (free & within)).argmax(), depth.shape)
                top, left = (
                    int(np.clip(middle - size // 2, 0, max(0, len(image) - size)))
                    for middle, size in ((i, tall), (j, wide))
                )
                taken[top : top + tall, left : left + wide] = True
                i, j = min(top + tall // 2, len(image) - 1), min(left + wide // 2, len(image) - 1)
                ax.text(float(fine_x[j]), float(fine_y[i]), text(name), rotation=rotation, **style)
