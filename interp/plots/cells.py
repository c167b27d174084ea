"""Heat maps whose axes are steps, sizes or names."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from numpy.typing import NDArray

from mixlens.errors import MixlensError
from mixlens.interp.plots.style import label, short, text
from mixlens.interp.results.axes import is_seed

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
    logs: NDArray[np.float64] = np.log10(values.clip(min=values[values > 0].min()))
    return np.where(values == 0, logs - max(0.15, np.ptp(logs) / 12), logs)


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
        names = [text(value) for value in values]
        if coordinate.name in _LOGARITHMIC and values.max() > 0:
            low, high = values[values > 0].min(), values.max()
            ticks = [10.0**power for power in range(13) if low <= 10**power <= high]
            ticks = sorted({*ticks, low, high}) if len(ticks) < 2 else ticks
            zero = values.min() == 0
            places = np.array([*places[: int(zero)], *np.log10(ticks)])
            names = ["0"] * int(zero) + [short(tick) for tick in ticks]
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
