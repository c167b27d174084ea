"""What all plots share: colours, escaped labels, axes, and curves with their bands."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import xarray as xr
from matplotlib import font_manager, rcParams
from matplotlib.axes import Axes
from matplotlib.ticker import FixedLocator, FuncFormatter, NullLocator

from mixlens.errors import MixlensError
from mixlens.interp.axes import is_seed
from mixlens.interp.plots.spacing import (
    LARGE,
    SMALL,
    DefaultLayout,
    SpacedLayout,
    Spacing,
    arranged,
    legend,
    spacings,
)
from mixlens.tasks.storage import counted_components

# Okabe and Ito's colours, which colour-blind readers can tell apart.
BLUE, ORANGE, GREEN, RED = "#0072b2", "#e69f00", "#009e73", "#c8372d"
PURPLE, SKY, OLIVE, GREY, INK = "#cc79a7", "#56b4e9", "#8c8a1f", "#c4c4c4", "#222222"
WINE, PALE_BLUE = "#7a1445", "#7fd4f5"
CYCLE = [BLUE, ORANGE, GREEN, RED, PURPLE, SKY, OLIVE, "#6b4c9a", "#8c564b", "#555555"]
_NOT_MECHANISMS = ["#5e3c99", "#d95fb0", "#8c564b", OLIVE, "#444444", "#a99bdc"]
DASHES: list[Any] = ["-", "--", "-.", ":", (0, (5, 1, 1, 1, 1, 1))]


# Retrieval is warm, and in-context learning cool.
_KNOWN = {
    **{"ULBA": ORANGE, "BLBA": RED, "UICL": GREEN, "BICL": BLUE, "uniform": GREY},
    **{"bayes": RED, "generalist": BLUE, "tempered": PURPLE, "zero": GREY},
    **{"retrieval": RED, "in-weights": RED, "in-context": BLUE, "dMMSE": RED, "ridge": BLUE},
    **{"TLBA": WINE, "4LBA": "#f0d030", "5LBA": "#8c564b", "6LBA": "#f4a08c"},
    **{"TICL": PALE_BLUE, "4ICL": "#2b2b80", "5ICL": "#a6dba0", "6ICL": "#9e9ac8"},
}


def colours(names: Iterable[object]) -> dict[str, str]:
    words = [str(name) for name in names]
    used = {_KNOWN.get(name) for name in words}
    spare = [colour for colour in CYCLE if colour not in used]
    others = [name for name in words if name not in _KNOWN]
    return {name: _KNOWN.get(name) or spare[others.index(name) % len(spare)] for name in words}


def line_style(index: int) -> dict[str, Any]:
    """For heads, conditions and all else that isn't a mechanism, in colours that none of those has."""
    colour = _NOT_MECHANISMS[index % len(_NOT_MECHANISMS)]
    return {"color": colour, "linestyle": DASHES[index % len(DASHES)]}


_LABELS = {
    "step": "training step",
    "context": "context length (tokens)",
    "length": "prompt length (tokens)",
    "next": "next token",
}
_CAPITALS = {"kl": "KL", "id": "ID", "ood": "OOD", "nll": "NLL", "rmse": "RMSE", "r2": "R²"}


def text(value: object) -> str:
    """Escape dollar signs, which would start mathematics, and characters that no font in use has."""
    written = str(value).replace("$", r"\$")
    if written.isascii() and written.replace("\n", "").isprintable():
        return written
    families = (font_manager.FontProperties(family=[name]) for name in rcParams["font.family"])
    fonts = [font_manager.get_font(font_manager.findfont(family)) for family in families]

    def is_drawn(char: str) -> bool:
        return char.isprintable() and any(font.get_char_index(ord(char)) for font in fonts)

    return "".join(c if c == "\n" or is_drawn(c) else ascii(c)[1:-1] for c in written)


def brief_text(value: object, most: int = 32) -> str:
    """As `text`, with the middle of a long name left out."""
    name, half = str(value), most // 2
    return text(name if len(name) <= most else f"{name[:half]}…{name[1 - half :]}")


def part_name(part: object) -> str:
    """Such as "head 0.1", which alone would read as a number. Other names stay as they are."""
    if not re.match(r"[\d*]+\.[\d*]", name := str(part)):
        return name
    return f"head {name}" if re.fullmatch(r"\d+\.\d+(@\S+)?", name) else f"heads {name}"


def label(dim: object) -> str:
    """A dimension in words. Sizes such as `d_model` keep the names that the field uses."""
    name = str(dim)
    if noun := counted_components().get(name):
        return f"number of {noun}s n"
    return _LABELS.get(name) or text(name if re.match("[dn]_", name) else name.replace("_", " "))


def quantity(variable: str) -> str:
    """A result's variable in words, as "OOD KL (nats)" for `ood_kl`."""
    words = variable.split("_")
    name = text(" ".join(_CAPITALS.get(word, word) for word in words))
    return f"{name} (nats)" if "kl" in words else name


def condition(result: xr.Dataset, dims: Sequence[str]) -> str:
    """The result's one value of each of `dims` in words, as in "32 chains, seed 0"."""
    words = []
    for dim in dims:
        value = result[dim].item()
        if noun := counted_components().get(dim):
            words.append(f"{text(value)} {noun}" if value == 1 else f"{text(value)} {noun}s")
        elif dim == "part":
            words.append(text(part_name(value)))
        elif dim in ("step", "length") or is_seed(dim):
            words.append(f"{text(dim).replace('_', ' ')} {text(value)}")
        else:
            words.append(f"{label(dim)} = {text(value)}")
    return ", ".join(words)


WIDTH, DPI = 5.5, 150


def axes(ax: Axes | None, height: float = 3.0, **options: Any) -> Axes:
    """The user's axes, or those of a new figure of this height in inches, ready for a plot."""
    # matplotlib reads this only when it saves. Publishers refuse its default, fonts of Type 3.
    rcParams["pdf.fonttype"] = 42
    if ax is None:
        from matplotlib import pyplot

        figure = pyplot.figure(figsize=(WIDTH, height), dpi=DPI, layout=SpacedLayout())
        ax = figure.add_subplot(**options)
    if ax.figure.figure.get_layout_engine() is None:
        ax.figure.figure.set_layout_engine(DefaultLayout())
    if not spacings(ax):
        ax.add_artist(Spacing())
        small_type(ax)
    return ax


def small_type(ax: Axes) -> None:
    ax.tick_params(which="both", labelsize=SMALL, pad=2)
    for axis in (ax.xaxis, ax.yaxis):
        axis.label.set_fontsize(LARGE)
        axis.get_offset_text().set_fontsize(SMALL)


def title(ax: Axes, words: str, **options: Any) -> Axes:
    ax.set_title(words, fontsize=LARGE, **options)
    return ax


def finish(ax: Axes, xlabel: str, ylabel: str, legend_title: str = "") -> Axes:
    """Name the axes, and give the lines and bars that have a label a legend."""
    ax.set(xlabel=xlabel, ylabel=ylabel)
    ax.spines[["top", "right"]].set_visible(False)
    drawn: list[Any] = [*ax.containers, *ax.get_lines()]
    keys = {str(each.get_label()): each for each in drawn}
    if keys := {k: v for k, v in keys.items() if not k.startswith(("_child", "_container"))}:
        legend(ax, keys, legend_title)
    return arranged(ax)


def step_axis(ax: Axes, steps: Sequence[float] | np.ndarray) -> None:
    """A logarithmic axis that still has a place for step 0."""
    positive = [step for step in steps if step > 0]
    if not positive:
        return
    first, last = np.floor(np.log10([min(positive), max(positive)]))
    if len(positive) < len(steps):
        ax.set_xscale("symlog", linthresh=10**first, linscale=0.3)
        ax.set_xlim(left=0)
    else:
        ax.set_xscale("log")
    multiples = (1,) if last - first > 1 else (1, 2, 5)
    ticks = np.outer(10 ** np.arange(first, last + 1), multiples).flatten()
    zero = [0] if len(positive) < len(steps) else []
    ax.xaxis.set_major_locator(FixedLocator(zero + ticks.tolist()))
    ax.xaxis.set_major_formatter(FuncFormatter(lambda value, _: short(value)))
    ax.xaxis.set_minor_locator(NullLocator())


def finish_over_training(ax: Axes, result: xr.Dataset, ylabel: str, legend_title: str = "") -> Axes:
    step_axis(ax, result["step"].values)
    return finish(ax, label("step"), ylabel, legend_title)


def title_step(ax: Axes, result: xr.Dataset) -> Axes:
    return title(ax, f"step {result['step'].item()}") if "step" in result.coords else ax


def short(value: float) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if value >= size:
            return f"{value / size:.3g}{suffix}"
    return f"{value:.3g}"


def require_single(array: xr.DataArray, dim: object) -> None:
    if len(values := array[dim].values.tolist()) > 1:
        raise MixlensError(f"choose one {dim} to plot: result.sel({{{dim!r}: {values[0]!r}}})")


def reduce(array: xr.DataArray, *keep: str) -> xr.DataArray:
    """`array` with only the dimensions `keep`. Seeds are averaged, and others must have size 1."""
    for dim in keep:
        if dim not in array.dims:
            raise MixlensError(f"this plot needs the dimension {dim}; there are {array.dims}")
    for dim in [str(dim) for dim in array.dims if dim not in keep]:
        if not is_seed(dim):
            require_single(array, dim)
        array = array.astype(float).mean(dim)
    return array.transpose(*keep)


def band(result: xr.Dataset, name: str, x: str) -> list[np.ndarray]:
    """The low and high end of a variable: its range over seeds, or with one seed its interval."""
    values = result[name]
    seeds = [dim for dim in values.dims if is_seed(dim) and dim != x and values.sizes[dim] > 1]
    if seeds:
        edges = [values.min(seeds), values.max(seeds)]
    else:
        edges = [result[key] for key in (f"{name}_low", f"{name}_high") if key in result]
    return [reduce(edge, x).values for edge in edges]


MOST_BANDS = 4
"""More bands than this would hide one another, and the curves."""


def curve(ax: Axes, result: xr.Dataset, name: str, x: str, **style: Any) -> None:
    """A variable over `x`, with its `band` unless the style has `banded=False`."""
    banded = style.pop("banded", True)
    middle = reduce(result[name], x)
    known = np.isfinite(middle.values)
    where = middle[x].values[known]
    style.setdefault("marker", "o" if known.sum() == 1 else None)
    (line,) = ax.plot(where, middle.values[known], **style)
    if banded and (edges := band(result, name, x)):
        low, high = (edge[known] for edge in edges)
        ax.fill_between(where, low, high, color=line.get_color(), alpha=0.18, linewidth=0)
