"""Colour bars and legends, of which panels that show the same thing share one."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from matplotlib.lines import Line2D

from mixlens.interp.plots.spacing import SpacedLayout, keys_of, legend
from mixlens.interp.plots.style import DPI, small_type


class _Bar(NamedTuple):
    ax: Axes
    image: Any
    options: dict[str, Any]


class Page(Figure):
    """A figure of panels. Their colour bars wait in `bars`, by label, for `share_colour_bars`."""

    def __init__(self, size: tuple[float, float]) -> None:
        super().__init__(size, dpi=DPI, layout=SpacedLayout())
        FigureCanvasAgg(self)  # which keeps the sizes of the texts that it has measured
        self.bars: dict[str, list[_Bar]] = {}


def colour_bar(ax: Axes, image: Any, label: str, **options: Any) -> None:
    if isinstance(ax.figure, Page):
        ax.figure.bars.setdefault(label, []).append(_Bar(ax, image, options))
    else:
        _draw_bar(_Bar(ax, image, options), label)


def _draw_bar(bar: _Bar, label: str) -> None:
    # As an inset it suits every layout of the user's figure.
    beside = bar.ax.inset_axes((1.03, 0, 0.035, 1))
    bar.ax.figure.colorbar(bar.image, cax=beside, label=label, **bar.options).minorticks_off()
    small_type(beside)


def share_colour_bars(pages: Sequence[Page]) -> None:
    """Put all maps of one quantity on one scale, with one bar on each page."""
    for label in dict.fromkeys(label for page in pages for label in page.bars):
        images = [bar.image for page in pages for bar in page.bars.get(label, ())]
        # A map of nothing but zeros or gaps has an arbitrary scale.
        filled = [image for image in images if np.ma.filled(image.get_array(), 0).any()] or images
        lowest = min(filled, key=lambda image: image.norm.vmin)
        low, high = lowest.norm.vmin, max(image.norm.vmax for image in filled)
        if low == -lowest.norm.vmax:  # a signed scale keeps 0 in its middle
            low = -high
        for image in images:
            image.set(cmap=lowest.get_cmap(), clim=(low, high))
        for bars in (page.bars[label] for page in pages if label in page.bars):
            corner = _top_right(bar.ax for bar in bars)
            _draw_bar(next(bar for bar in bars if bar.ax is corner), label)


def _top_right(panels: Iterable[Axes]) -> Axes:
    def place(ax: Any) -> tuple[int, int]:
        return -ax.get_subplotspec().colspan.start, ax.get_subplotspec().rowspan.start

    return min(panels, key=place)


def share_legends(plots: Iterable[Sequence[Axes]]) -> None:
    """One legend for the panels of each plot, and for plots whose legends begin alike."""
    groups: dict[str, list[Axes]] = {}
    for panels in plots:
        if legends := _legends(panels):
            groups.setdefault(legends[0].get_texts()[0].get_text(), []).extend(panels)
    for panels in groups.values():
        legends = sorted(_legends(panels), key=lambda each: -len(each.get_texts()))
        if panels[0].axison and panels[0].name == "rectilinear" and (keys := _merged(legends)):
            for each in legends:
                each.remove()
            legend(_top_right(panels), keys, legends[0].get_title().get_text(), movable=False)


def _legends(panels: Iterable[Axes]) -> list[Legend]:
    return [own for ax in panels if (own := ax.get_legend()) and own.get_texts()]


def _merged(legends: Sequence[Legend]) -> dict[str, Any] | None:
    """The handles by name, unless a name or a look means different things in different panels."""
    keys: dict[str, Any] = {}
    for own in map(keys_of, legends):
        taken = {_look(handle) for name, handle in keys.items() if name not in own}
        for name, handle in own.items():
            if _look(handle) != _look(keys[name]) if name in keys else _look(handle) in taken:
                return None
        keys |= own
    return keys


def _look(handle: Any) -> tuple[object, ...]:
    if isinstance(handle, Line2D):
        return to_hex(handle.get_color()), handle.get_linestyle(), handle.get_marker()
    return str(handle.get_facecolor()), handle.get_hatch()
