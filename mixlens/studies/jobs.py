"""What a study's workers do: train a stack of runs, or analyse one run, and report their progress.

A worker may be on another host, so it reports through a file in its run's folder.
"""

import itertools
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import xarray as xr

from mixlens.bars import Bar, bar, every, quiet
from mixlens.errors import DivergedError, MixlensError
from mixlens.interp.computing import adjusted
from mixlens.interp.workers import Workers, unshared
from mixlens.memory import explaining_memory
from mixlens.models.lease import Lease
from mixlens.models.precision import threads
from mixlens.models.series import Series, open_series
from mixlens.models.training.loop import train_stack
from mixlens.models.training.stack import Training
from mixlens.models.training.trainer import free_gpu_memory
from mixlens.studies.measuring import Measurement
from mixlens.studies.plan import Run

_PROGRESS_FILE = ".progress"
_REPORT_SECONDS = 0.5
_WAITING, _DONE = "waiting", "done"
"""The stages that have no bar: trained but not yet analysed, and analysed."""


def train_job(stack: Sequence[Training], held: Lease) -> list[MixlensError | None]:
    """Train the runs as one, and return each one's error. The first reports for all."""
    report, steps = _Reporter(stack[0].folder, held), max(run.recipe.steps for run in stack)
    if len(stack) > 1:
        stage, what = f"training ({len(stack)} runs as one)", f"a stack of {len(stack)} runs"
        remedy = "give a smaller --stack, or fewer --jobs"
    else:
        stage, what, remedy = "training", "training", "give fewer --jobs, or lower train.batch_size"
    with explaining_memory(what, remedy):
        try:
            errors = train_stack(stack, lambda step: report(stage, step, steps))
        except MixlensError as error:  # such as from a user's sampler
            errors = [error] * len(stack)
        finally:
            free_gpu_memory()  # for the next stack, and for the processes that analyse on this GPU
    report(_WAITING, 1, 1)
    return errors


@dataclass(frozen=True)
class Outcome:
    """What went wrong in a run, and its result or its error for each analysis."""

    failures: list[str] = field(default_factory=list)
    results: dict[str, xr.Dataset | MixlensError] = field(default_factory=dict)


@quiet()  # it reports through its file
def analysis_job(
    run: Run,
    folder: Path,
    analyses: dict[str, Measurement],
    held: Lease,
    training_error: MixlensError | None = None,
) -> Outcome:
    """Analyse one run. An error that a user can cause is returned, so that the other runs go on."""
    report = _Reporter(folder, held)
    outcome = Outcome([] if training_error is None else [str(training_error)])
    try:
        # A run that diverged keeps its earlier checkpoints.
        if training_error is not None and not isinstance(training_error, DivergedError):
            raise training_error
        series = open_series(folder, task=run.task)
    except MixlensError as error:
        outcome = Outcome([str(error)], dict.fromkeys(analyses, error))
    else:
        for name, analysis in analyses.items():
            if analysis.covers(run.point):
                _measure(run, series, name, analysis, report, outcome)
    report(_DONE, 1, 1)
    return outcome


def _measure(
    run: Run,
    series: Series,
    name: str,
    analysis: Measurement,
    report: "_Reporter",
    outcome: Outcome,
) -> None:
    count = itertools.count(1)
    total = analysis.count(len(series))

    def advance() -> None:
        report(name, min(next(count), total), total)

    try:
        here = adjusted(workers=Workers(), device=run.recipe.device, on_checkpoint=advance)
        remedy = f"give fewer --jobs, or lower analyses.{name}.n_sequences"
        with threads(run.recipe.threads), here, explaining_memory("the analysis", remedy):
            outcome.results[name] = analysis.in_study().run(series)
    except MixlensError as error:
        outcome.results[name] = error
        outcome.failures.append(f"{name} of {run.name}: {error}")


class _Abandoned(Exception):
    """The study that this job belongs to has stopped."""


class _Reporter:
    """Writes a job's progress for `watch` to read, and stops the job if its study has stopped."""

    def __init__(self, folder: Path, held: Lease) -> None:
        if not held.is_held():
            raise unshared(held.path.parent)
        self._file, self._held, self._written = folder / _PROGRESS_FILE, held, 0.0

    def __call__(self, stage: str, done: int, total: int) -> None:
        if done == total or time.monotonic() - self._written > _REPORT_SECONDS:
            self._written = time.monotonic()
            if not self._held.is_held():
                raise _Abandoned(f"the study in {self._held.path.parent} was stopped")
            with suppress(OSError):
                self._file.write_text(f"{stage} {done} {total}\n", encoding="utf-8")


@contextmanager
def watch(folders: Mapping[str, Path], *, show: bool) -> Iterator[None]:
    """Show a bar for the study and one for each job at work, and a line for each run that ends."""
    files = {name: folder / _PROGRESS_FILE for name, folder in folders.items()}
    for file in files.values():
        with suppress(OSError):
            file.unlink()
    if not show:
        yield
        return
    shown: dict[str, tuple[Bar, ExitStack]] = {}

    def refresh() -> None:
        for name, file in list(files.items()):
            try:
                stage, *numbers = file.read_text(encoding="utf-8").rsplit(maxsplit=2)
                done, total = map(int, numbers)
            except (OSError, ValueError):
                continue
            if stage not in (_WAITING, _DONE):
                if name not in shown:
                    opened = all_bars.enter_context(ExitStack())
                    shown[name] = opened.enter_context(bar(name)), opened
                own = shown[name][0]
                own.name, own.done, own.total = f"{name}: {stage}", done, total
            elif name in shown:
                shown.pop(name)[1].close()
            if stage == _DONE:
                overall.advance()
                del files[name]
                print(f"[{overall.done}/{len(folders)}] {name}", file=sys.stderr)

    with bar("runs done", len(folders)) as overall, ExitStack() as all_bars:
        with every(_REPORT_SECONDS, refresh):
            yield
        refresh()
