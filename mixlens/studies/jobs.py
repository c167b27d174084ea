"""A study's two kinds of job: train a stack of runs, and analyse one run."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import xarray as xr

from mixlens.errors import DivergedError, MixlensError
from mixlens.interp.lifting.computing import adjusted
from mixlens.interp.lifting.executors import Workers, unshared
from mixlens.memory import explaining_memory
from mixlens.models.runs.lease import Lease
from mixlens.models.runs.series import Series, open_series
from mixlens.models.threads import threads
from mixlens.models.training.capture import free_gpu_memory
from mixlens.models.training.loop import train_stack
from mixlens.models.training.stack import Training
from mixlens.studies.measuring import Measurement
from mixlens.studies.plan import Run
from mixlens.studies.progress import DONE, WAITING, Reporter


@dataclass(frozen=True)
class Outcome:
    failures: list[str] = field(default_factory=list)
    results: dict[str, xr.Dataset | MixlensError] = field(default_factory=dict)


class _Abandoned(Exception):
    """The study that this job belongs to has stopped."""


def _reporter(folder: Path, study: Lease) -> Reporter:
    if not study.is_held():
        raise unshared(study.path.parent)

    def still_wanted() -> None:
        if not study.is_held():
            raise _Abandoned(f"the study in {study.path.parent} was stopped")

    return Reporter(folder, still_wanted)


def train_job(stack: Sequence[Training], study: Lease) -> list[MixlensError | None]:
    """Train the runs as one, and return each one's error. The first reports for all."""
    report, steps = _reporter(stack[0].folder, study), max(run.recipe.steps for run in stack)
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
    report(WAITING, 1, 1)
    return errors


def analysis_job(
    run: Run,
    folder: Path,
    analyses: dict[str, Measurement],
    study: Lease,
    of_training: MixlensError | None,
) -> Outcome:
    """What a user can cause comes back as a value, so that the other runs go on."""
    report = _reporter(folder, study)
    outcome = Outcome([] if of_training is None else [str(of_training)])
    try:
        # A run that diverged keeps its earlier checkpoints.
        if of_training is not None and not isinstance(of_training, DivergedError):
            raise of_training
        series = open_series(folder, task=run.task)
    except MixlensError as error:
        outcome = Outcome([str(error)], dict.fromkeys(analyses, error))
    else:
        for name, analysis in analyses.items():
            if analysis.covers(run.point):
                _measure(run, series, name, analysis, report, outcome)
    report(DONE, 1, 1)
    return outcome


def _measure(
    run: Run, series: Series, name: str, analysis: Measurement, report: Reporter, outcome: Outcome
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
