"""One run's job in a study: train it, and then measure it."""

import itertools
from dataclasses import dataclass, field
from pathlib import Path

import xarray as xr

from mixlens.errors import DivergedError, MixlensError
from mixlens.interp.lifting.computing import adjusted
from mixlens.interp.lifting.executors import Workers, unshared
from mixlens.models.runs.lease import Lease
from mixlens.models.runs.series import Series, open_series
from mixlens.models.threads import threads
from mixlens.models.training.loop import train
from mixlens.studies.measuring import Measurement
from mixlens.studies.plan import Run
from mixlens.studies.progress import Reporter


@dataclass(frozen=True)
class Outcome:
    failures: list[str] = field(default_factory=list)
    results: dict[str, xr.Dataset | MixlensError] = field(default_factory=dict)


class _Abandoned(Exception):
    """The study that this job belongs to has stopped."""


def work(run: Run, folder: Path, analyses: dict[str, Measurement], study: Lease) -> Outcome:
    """What a user can cause comes back as a value, so that the other runs go on."""
    if not study.is_held():
        raise unshared(study.path.parent)

    def still_wanted() -> None:
        if not study.is_held():
            raise _Abandoned(f"the study in {study.path.parent} was stopped")

    report, outcome = Reporter(folder, still_wanted), Outcome()
    try:
        series = _trained(run, folder, report, outcome)
    except MixlensError as error:
        outcome = Outcome([str(error)], dict.fromkeys(analyses, error))
    else:
        for name, analysis in analyses.items():
            _measure(run, series, name, analysis, report, outcome)
    report("done", 1, 1)
    return outcome


def _trained(run: Run, folder: Path, report: Reporter, outcome: Outcome) -> Series:
    def progress(step: int) -> None:
        report("training", step, run.recipe.steps)

    try:
        return train(
            run.task, folder, model=run.model, progress=progress, **run.recipe.model_dump()
        )
    except DivergedError as error:
        outcome.failures.append(str(error))
        return open_series(folder, task=run.task)


def _measure(
    run: Run, series: Series, name: str, analysis: Measurement, report: Reporter, outcome: Outcome
) -> None:
    count = itertools.count(1)
    total = min(len(series), analysis.options["checkpoints"] or len(series))

    def advance() -> None:
        report(name, min(next(count), total), total)

    try:
        here = adjusted(workers=Workers(), device=run.recipe.device, on_checkpoint=advance)
        with threads(run.recipe.threads), here:
            outcome.results[name] = analysis.run(series)
    except MixlensError as error:
        outcome.results[name] = error
        outcome.failures.append(f"{name} of {run.name}: {error}")
