"""What `PATH` stands for, and what every analysing command does with its result."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd
import xarray as xr

from mixlens.cli import printing
from mixlens.files import read_table
from mixlens.interp.inputs.token_files import read_tokens
from mixlens.interp.lifting.computing import adjusted, computing
from mixlens.models.runs.opening import open_any
from mixlens.models.training.trainer import require_device
from mixlens.studies.analyses.analysis import StudyAnalysis
from mixlens.studies.document import STUDY_FILE
from mixlens.studies.measuring import measure
from mixlens.studies.outputs import write_figures, write_result
from mixlens.studies.task_files import open_task
from mixlens.tasks.task import Task

_NOTED = ["warnings", "status", "run_status"]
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
        stored = stored if isinstance(stored, dict) else {}
        # Opening a folder must not run code that a file in it names.
        if (left_out := stored.pop("extra", None)) and "extra" not in given:
            printing.note(
                f"warning: left out the study's own {left_out}: name each with --mechanism"
            )
        return cls(**stored | given)

    def measure(
        self,
        analysis: StudyAnalysis,
        data: Any = None,
        *,
        device: str | None = None,
        scheduler: str | None = None,
        **inputs: Any,
    ) -> xr.Dataset:
        """Run `analysis` on `data`, or else on the task, with a progress bar."""
        if device is not None and scheduler is None:
            require_device(device)
        with (
            adjusted(show_progress=True, task_of_model=self.task),
            computing(client=scheduler, device=device),
        ):
            return measure(analysis, self.source, self.task if data is None else data, **inputs)


def open_source(
    name: str, task_file: Path | None, config: Path | None = None, trust: bool = False
) -> Opened:
    task = None if task_file is None else open_task(task_file, imports=True)
    source, task = open_any(name, config=config, task=task, trust=trust, _read_task=open_task)
    return Opened(Path(name), source, task)


def read_inputs(
    labels: Path | None, answers: Path | None, reference: Path | None
) -> dict[str, Any]:
    """The files that go with `--tokens`, by the name of the argument that takes each."""
    return {
        "labels": labels and read_tokens(labels, kind="labels"),
        "answers": answers and read_tokens(answers, kind="labels"),
        "reference": reference and read_tokens(reference),
    }


def named_imports(words: list[str] | None) -> dict[str, str] | None:
    """`NAME=module:function`; without a name, the function's own serves."""
    pairs = [word.rpartition("=") for word in words or []]
    return {name or path.rpartition(":")[2]: path for name, _, path in pairs} or None


def print_and_save(
    name: str,
    analysis: StudyAnalysis,
    result: xr.Dataset,
    out: Path | None,
    as_json: bool,
    summary: Callable[[xr.Dataset], pd.DataFrame] | None = None,
    rows: pd.DataFrame | None = None,
) -> None:
    """Print the result, or `rows` in its place, and write it into `out`."""
    printing.note_trouble(result)
    if as_json:
        printing.print_json(analysis.table(result) if rows is None else rows)
    else:
        brief = summary or (
            lambda whole: analysis.table(whole).drop(columns=_NOTED, errors="ignore")
        )
        printing.print_table(brief(result) if rows is None else rows)
    if out is not None:
        write_result(out, name, analysis, result)
        for path in write_figures(out, name, analysis, result):
            printing.note(f"wrote {path}")
        printing.note(f"wrote {out / 'results' / name}.nc and .csv")
