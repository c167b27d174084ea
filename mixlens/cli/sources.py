"""What `PATH` stands for, and what every analysing command does with its result."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd
import xarray as xr

from mixlens.cli import printing
from mixlens.errors import MixlensError
from mixlens.files import read_table
from mixlens.interp.lift import on_checkpoint
from mixlens.models.checkpoint import load_checkpoint
from mixlens.models.run_folder import RunFolder
from mixlens.models.series import Series, open_series
from mixlens.models.sweep import Sweep, is_sweep, open_sweep
from mixlens.studies.analyses.analysis import StudyAnalysis
from mixlens.studies.document import STUDY_FILE
from mixlens.studies.outputs import write_figures, write_result
from mixlens.studies.progress import bars
from mixlens.studies.task_specs import open_task
from mixlens.tasks.storage import load_task
from mixlens.tasks.task import Task

A = TypeVar("A", bound=StudyAnalysis)


@dataclass(frozen=True)
class Opened:
    """A model, a series or a sweep, and the task of a single model."""

    path: Path
    source: Any
    task: Task | None

    def analysis(self, cls: type[A], name: str, **flags: Any) -> A:
        """An analysis with the options that were given, over those of the study at `PATH`."""
        study = self.path / STUDY_FILE
        stored = read_table(study).get("analyses", {}).get(name) if study.is_file() else None
        given = {key: value for key, value in flags.items() if value is not None}
        return cls(**(stored if isinstance(stored, dict) else {}) | given)

    @contextmanager
    def progress(self) -> Iterator[None]:
        with bars(show=isinstance(self.source, Series | Sweep)) as display:
            total = len(self.source) if isinstance(self.source, Series) else 0
            bar = display.add_task("checkpoints", total=total)
            token = on_checkpoint.set(lambda: display.advance(bar))
            try:
                yield
            finally:
                on_checkpoint.reset(token)


def open_source(name: str, task_file: Path | None) -> Opened:
    path, task = Path(name), None if task_file is None else open_task(task_file)
    if not path.exists():
        raise MixlensError(f"{path} doesn't exist")
    if is_sweep(path):
        return Opened(path, open_sweep(path, task=task), None)
    if path.is_dir():
        return Opened(path, open_series(path, task=task), None)
    run = RunFolder(path.parent)
    task = task or (load_task(run.task_file) if run.record() else None)
    return Opened(path, load_checkpoint(path), task)


def deliver(
    name: str,
    analysis: StudyAnalysis,
    result: xr.Dataset,
    out: Path | None,
    as_json: bool,
    summary: Callable[[xr.Dataset], pd.DataFrame],
) -> None:
    printing.note_trouble(result)
    if as_json:
        printing.print_json(analysis.table(result))
    else:
        printing.print_table(summary(result))
    if out is not None:
        write_result(out, name, analysis, result)
        for path in write_figures(out, analysis, result):
            printing.note(f"wrote {path}")
        printing.note(f"wrote {out / 'results' / name}.nc and .csv")
