"""What an analysis offers to a study or a command."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from pydantic import Field

from mixlens.interp.boundaries import DIVERSITY_AXES
from mixlens.interp.data import N_SEQUENCES
from mixlens.interp.parts import named_sets
from mixlens.interp.plots.style import is_seed, text
from mixlens.interp.results import further_tables, provenance, table
from mixlens.models.config import Count, ModelConfig, resolve
from mixlens.settings import Settings
from mixlens.tasks.task import Task, require_sample_size

Verdict = Literal["reproduced", "not reproduced", "inconclusive"]
PositionsSetting = str | int | list[int] | None
_MOST_COLUMNS = 6


@dataclass(frozen=True)
class Finding:
    """A claim, what was measured, and whether that bears it out. `where` names the runs."""

    claim: str
    measured: str
    verdict: Verdict
    where: str = ""


class StudyAnalysis(Settings):
    """The options of one analysis. `main` is the variable whose entries are its table's rows.

    `checkpoints` thins a series to that many, evenly spread and ending with the last.
    """

    main: ClassVar[str]

    n_sequences: Annotated[int, Field(ge=2, le=10**7)] = N_SEQUENCES
    seed: Annotated[int, Field(ge=0)] = 0
    checkpoints: Count | None = None

    def options(self, *without: str) -> dict[str, Any]:
        """The fields that are arguments of the function behind `measure`."""
        return self.model_dump(exclude={"checkpoints", *without})

    def is_plain_data(self) -> bool:
        """Whether the options say all there is to say, so that results may be cached."""
        return True

    def check(self, task: Task, model: ModelConfig) -> None:
        """Raise, before any training, what `measure` would raise after it."""
        require_sample_size(self.n_sequences, task.length, 16 * task.d_vocab_out)

    def measure(self, source: Any, task: Any = None, /) -> xr.Dataset:
        """`source` is a model with its task, or a series or a sweep, which know their own.

        Some analyses take other data in the task's place, and further inputs by keyword.
        """
        raise NotImplementedError

    def table(self, result: xr.Dataset) -> pd.DataFrame:
        return table(result, self.main)

    def completed(self, result: xr.Dataset, others: Mapping[str, xr.Dataset]) -> xr.Dataset:
        """The result with what its figures and findings borrow from the study's other analyses."""
        return result

    def more_tables(self, result: xr.Dataset) -> Iterator[tuple[str, pd.DataFrame]]:
        return further_tables(result, self.main)

    def figures(self, result: xr.Dataset) -> Iterator[tuple[str, Figure]]:
        yield from ()

    def findings(self, result: xr.Dataset) -> Iterator[Finding]:
        yield from ()


def require_parts(parts: Any, task: Task, model: ModelConfig) -> None:
    if parts is not None:
        named_sets(parts, resolve(model, task))


def unanimous(outcomes: Sequence[bool | None]) -> Verdict:
    """The verdict of several seeds. None is a seed that couldn't be measured."""
    if outcomes and all(outcomes):
        return "reproduced"
    return "not reproduced" if set(outcomes) == {False} else "inconclusive"


def run_axes(result: xr.Dataset, *, seeds: bool = False) -> list[str]:
    """The axes of the sweep behind a result."""
    axes = provenance(result).get("axes", [])
    return [axis for axis in axes if axis in result.dims and is_seed(axis) == seeds]


def diversity_axis(result: xr.Dataset) -> str | None:
    """The vertical axis of the phase diagram."""
    axes = run_axes(result)
    several = [axis for axis in axes if result.sizes[axis] > 1]
    return next(iter([axis for axis in several if axis in DIVERSITY_AXES] or several or axes), None)


def along_diversity(result: xr.Dataset) -> Iterator[tuple[str, dict[str, xr.Dataset]]]:
    """For each combination of the other axes, the runs in order of diversity, by their title."""
    axis = diversity_axis(result)
    for where, part in slices(result, [name for name in run_axes(result) if name != axis]):
        yield where, dict(slices(part, [axis] if axis else []))


def first_seed(result: xr.Dataset) -> tuple[xr.Dataset, list[str]]:
    """One seed and all axes, for a figure of heads: their numbers mean nothing across seeds."""
    seeds = run_axes(result, seeds=True)
    return result.isel({seed: [0] for seed in seeds}), run_axes(result) + seeds


def slices(result: xr.Dataset, dims: Sequence[str]) -> list[tuple[str, xr.Dataset]]:
    """The result at each combination of `dims`, with a title."""
    points = itertools.product(*(result[dim].values.tolist() for dim in dims))
    places = [dict(zip(dims, point, strict=True)) for point in points]
    return [(", ".join(f"{k} = {v}" for k, v in at.items()), result.sel(at)) for at in places]


def panels(
    result: xr.Dataset,
    dims: Sequence[str],
    draws: Sequence[Callable[..., Axes]],
    *,
    size: tuple[float, float] = (3.3, 2.7),
    share: bool = True,
    across: bool = False,
    **options: Any,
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
            ax = draw(
                part, ax=figure.add_subplot(grid[place[::-1] if across else place], **options)
            )
            # A plot that names its prompt length needn't have it named again.
            words = [word for word in title.split(", ") if not word.startswith("length = ")]
            heading = ", ".join(words) if ax.get_title().startswith("length ") else title
            if heading and (across or row == 0):
                ax.set_title("\n".join(filter(None, [text(heading), ax.get_title()])), fontsize=10)
            drawn.append(ax)
        if share:
            _share(drawn, columns)
    return figure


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
