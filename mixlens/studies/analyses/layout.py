"""One figure with a panel for each run and each plot."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mixlens.interp.plots.style import text
from mixlens.interp.results.axes import run_axes, slices

_MOST_COLUMNS = 6


def panels(
    result: xr.Dataset,
    dims: Sequence[str],
    draws: Sequence[Callable[..., Axes]],
    *,
    size: tuple[float, float] = (3.3, 2.7),
    share: bool = True,
    across: bool = False,
) -> Figure:
    """A column for each combination of `dims` and a row for each plot; `across` transposes that.

    With `share`, each plot has one y range, and one legend if all of its panels agree on it.
    """
    parts = slices(result, dims)
    columns = len(parts) if across else -(-len(parts) // -(-len(parts) // _MOST_COLUMNS))
    rows = len(draws) * -(-len(parts) // columns)
    shape = (columns, rows) if across else (rows, columns)
    figure = Figure((size[0] * shape[1] + share, size[1] * shape[0]), layout="constrained")
    grid = figure.add_gridspec(*shape)
    for row, draw in enumerate(draws):
        drawn = []
        for index, (title, part) in enumerate(parts):
            place = len(draws) * (index // columns) + row, index % columns
            ax = draw(part, ax=figure.add_subplot(grid[place[::-1] if across else place]))
            # A plot that names its prompt length needn't have it named again.
            words = [word for word in title.split(", ") if not word.startswith("length = ")]
            heading = ", ".join(words) if ax.get_title().startswith("length ") else title
            if heading and (across or row == 0):
                ax.set_title("\n".join(filter(None, [text(heading), ax.get_title()])), fontsize=10)
            drawn.append(ax)
        if share:
            _share(drawn, columns)
    return figure


def one_figure(
    name: str, *draws: Callable[..., Axes], each_seed: bool = False, **options: Any
) -> Callable[[xr.Dataset], Iterator[tuple[str, Figure]]]:
    """An entry's `figures`: these plots for each run. Seeds are averaged, unless `each_seed`."""

    def figures(result: xr.Dataset) -> Iterator[tuple[str, Figure]]:
        runs = run_axes(result) + run_axes(result, seeds=True) * each_seed
        yield name, panels(result, runs, draws, **options)

    return figures


def _share(row: list[Axes], columns: int) -> None:
    limits = [limit for ax in row for limit in ax.get_ylim()]
    legends = [legend for ax in row if (legend := ax.get_legend()) is not None]
    alike = len({tuple(entry.get_text() for entry in each.get_texts()) for each in legends}) == 1
    for index, ax in enumerate(row):
        ax.set_ylim(min(limits), max(limits))
        if index % columns:
            ax.set_ylabel("")
        if alike and (legend := ax.get_legend()) is not None:
            handles = [handle for handle in legend.legend_handles if handle is not None]
            names = [entry.get_text() for entry in legend.get_texts()]
            legend.remove()
            if index == columns - 1:
                place: Any = {"loc": "upper left", "bbox_to_anchor": (1, 1)}
                ax.legend(handles, names, frameon=False, fontsize=8, **place)
