"""What an analysis offers to a study or a command."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar

import pandas as pd
import xarray as xr
from matplotlib.figure import Figure
from pydantic import Field

from mixlens.interp.inputs.options import N_SEQUENCES
from mixlens.interp.inputs.parts import named_sets
from mixlens.interp.results.tables import further_tables, table
from mixlens.models.config import Count, ModelConfig, resolve
from mixlens.settings import Settings
from mixlens.studies.claims.finding import Finding
from mixlens.tasks.task import Task, require_sample_size

PositionsSetting = str | int | list[int] | None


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
