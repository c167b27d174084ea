"""Figures with a panel for each run and each plot, wrapped and cut to the size of a page."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import AutoLocator

from mixlens.interp.axes import first_seed, is_seed, run_axes, slices
from mixlens.interp.plots.keys import Page, share_colour_bars, share_legends
from mixlens.interp.plots.spacing import LARGE
from mixlens.interp.plots.style import condition

Figures = Iterator[tuple[str, Figure]]
"""Figures, each with the name of its file."""

WIDTH, HEIGHT = 10, 16
"""The largest figure, in inches."""
_NARROWEST = 0.7
"""Panels shrink to this share of their width before they wrap."""
_KEY, _HEADING = 1.0, 0.3
"""Inches for a legend or a colour bar, and for a line above the panels."""


@dataclass(frozen=True)
class Panels:
    """A figure of an entry: these plots for each run. The other fields are those of `panels`.

    Attributes:
        seeds: draw their "mean", "each" one, or only the "first". Plots of heads need one of the
            last two, since the numbers of heads mean nothing across seeds.
    """

    name: str
    plots: Sequence[Callable[..., Axes]]
    size: tuple[float, float] = (3.3, 2.5)
    share: bool = True
    across: bool = False
    seeds: Literal["mean", "each", "first"] = "mean"

    def __call__(self, result: xr.Dataset) -> Figures:
        runs = run_axes(result)
        if self.seeds == "each":
            runs += run_axes(result, seeds=True)
        elif self.seeds == "first":
            result, runs = first_seed(result)
        return panels(
            self.name,
            result,
            runs,
            self.plots,
            size=self.size,
            share=self.share,
            across=self.across,
        )


def panels(
    name: str,
    result: xr.Dataset,
    dims: Sequence[str],
    draws: Sequence[Callable[..., Axes]],
    *,
    size: tuple[float, float] = (3.3, 2.5),
    share: bool = True,
    across: bool = False,
    most_pages: int = 4,
    note: str = "",
) -> Figures:
    """Draw each plot for each combination of `dims`, a run for short.

    A run's plots form a block, and the blocks wrap like words. Further pages are named `name_2` and
    so on. Panels of one quantity share a colour bar and its scale, and a legend where they agree.

    Args:
        size: of one panel, in inches.
        share: give each plot one y range.
        across: put a run's plots side by side. Otherwise they are stacked, if there are several runs.
        most_pages: of more runs than fit on these, a subset is drawn, and the heading says so.
        note: a heading for each page.
    """
    most_columns = max(1, int(WIDTH / (_NARROWEST * size[0])))
    most_rows = max(1, int((HEIGHT - _HEADING) / size[1]))
    n_runs = math.prod(result.sizes[dim] for dim in dims)
    stacked = not across and n_runs > 1 and len(draws) <= most_rows
    wide = 1 if stacked else _evenly(len(draws), most_columns)
    tall = math.ceil(len(draws) / wide)
    dims, abreast = _abreast(result, dims, most_columns // wide)
    room = abreast * max(1, most_pages * (most_rows // tall))
    runs, left_out = _subset(result, dims, room)
    bands = math.ceil(len(runs) / abreast)
    rows = (
        tall * _evenly(bands, most_rows // tall) if tall <= most_rows else _evenly(tall, most_rows)
    )

    pages, grids, n_pages = [], [], math.ceil(bands * tall / rows)
    for number in range(n_pages):
        shape = min(rows, bands * tall - number * rows), wide * abreast
        notes = [note, left_out, f"part {number + 1} of {n_pages}" if n_pages > 1 else ""]
        heading = "; ".join(filter(None, notes))
        width = min(WIDTH, size[0] * shape[1] + _KEY)
        page = Page((width, size[1] * shape[0] + (_HEADING if heading else 0)))
        pages.append(page)
        grids.append(page.add_gridspec(*shape))
        if heading:
            page.suptitle(heading, fontsize=LARGE, wrap=True)

    drawn: dict[tuple[int, int, int], Axes] = {}
    by_plot: list[list[Axes]] = [[] for _ in draws]
    for index, run in enumerate(runs):
        for plot, draw in enumerate(draws):
            number, row = divmod(index // abreast * tall + plot // wide, rows)
            column = index % abreast * wide + plot % wide
            ax = draw(run, ax=pages[number].add_subplot(grids[number][row, column]))
            if plot == 0 or not stacked:
                _name_run(ax, run, dims)
            drawn[number, row, column] = ax
            by_plot[plot].append(ax)

    for group in by_plot if share else ():
        _share_range(group)
    _drop_repeated_labels(drawn, tall if stacked and tall > 1 else rows)
    share_colour_bars(pages)
    for number, page in enumerate(pages):
        share_legends([ax for ax in group if ax.figure is page] for group in by_plot)
        yield f"{name}_{number + 1}" if number else name, page


def _evenly(count: int, most: int) -> int:
    """How many go in a line, if `count` are spread evenly over the fewest lines of up to `most`."""
    return math.ceil(count / math.ceil(count / most))


def _abreast(result: xr.Dataset, dims: Sequence[str], most: int) -> tuple[list[str], int]:
    """The order of `dims`, and the number of runs in a row. If one axis fills a row, it gets it."""
    n_runs = math.prod(result.sizes[dim] for dim in dims)
    fitting = [dim for dim in reversed(dims) if most / 2 < result.sizes[dim] <= most]
    if n_runs <= most or most == 1 or not fitting:
        return list(dims), _evenly(n_runs, most)
    return [*(dim for dim in dims if dim != fitting[0]), fitting[0]], result.sizes[fitting[0]]


def _subset(result: xr.Dataset, dims: Sequence[str], most: int) -> tuple[list[xr.Dataset], str]:
    """At most `most` runs, and what was left out: later seeds first, then runs at even intervals."""
    total, notes = math.prod(result.sizes[dim] for dim in dims), []
    for seed in filter(is_seed, dims):
        others = math.prod(result.sizes[dim] for dim in dims if dim != seed)
        if (kept := max(1, most // others)) < result.sizes[seed]:
            notes.append(f"the first {kept} of {result.sizes[seed]} {seed.replace('_', ' ')}s")
            result = result.isel({seed: slice(kept)})
    runs = [run for _, run in slices(result, dims)]
    if len(runs) > most:
        notes.append("evenly spread")
        runs = [runs[round(place)] for place in np.linspace(len(runs) - 1, 0, most)[::-1]]
    noun = "checkpoints" if list(dims) == ["step"] else "cases"
    return runs, f"{len(runs)} of {total} {noun} are shown: {', '.join(notes)}" if notes else ""


def _name_run(ax: Axes, run: xr.Dataset, dims: Sequence[str]) -> None:
    """Begin the title with the run's name, less what the plot's own title says."""
    own = ax.get_title()
    said = own.replace("\n", ", ").replace(": ", ", ").split(", ")
    names = [name for dim in dims if (name := condition(run, [dim])) not in said]
    if heading := ", ".join(names):
        between = ", " if len(heading + own) < 22 else "\n"
        ax.title.set(text=between.join(filter(None, [heading, own])), fontsize=LARGE)


def _share_range(group: Sequence[Axes]) -> None:
    limits = [limit for ax in group for limit in ax.get_ylim()]
    for ax in group:
        bottom, top = sorted([min(limits), max(limits)], reverse=bool(ax.yaxis_inverted()))
        ax.set_ylim(bottom, top)


def _drop_repeated_labels(drawn: dict[tuple[int, int, int], Axes], block: int) -> None:
    """Leave out an axis's name where the panel to the left, or below in a `block` of rows, has it."""
    xlabels = {place: ax.get_xlabel() for place, ax in drawn.items()}
    ylabels = {place: ax.get_ylabel() for place, ax in drawn.items()}
    for (page, row, column), ax in drawn.items():
        if (row + 1) % block and xlabels.get((page, row + 1, column)) == ax.get_xlabel():
            ax.set_xlabel("")
        if ax.get_ylabel() and ylabels.get(left := (page, row, column - 1)) == ax.get_ylabel():
            ax.set_ylabel("")
            numbered = isinstance(ax.yaxis.get_major_locator(), AutoLocator)
            if numbered and ax.get_ylim() == drawn[left].get_ylim():
                ax.tick_params(labelleft=False)
