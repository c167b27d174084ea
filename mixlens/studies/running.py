"""Carrying a study out: train each run, measure it, and write what the runs show together."""

import itertools
from collections.abc import Mapping
from concurrent.futures import BrokenExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xarray as xr

from mixlens.errors import DivergedError, MixlensError, require_integer
from mixlens.files import PathLike, read_table, write_bytes
from mixlens.interp.lift import combine, on_checkpoint
from mixlens.models.run_folder import RunFolder, identity
from mixlens.models.series import open_series
from mixlens.models.sweep import MANIFEST, Sweep, folder_name, open_sweep, write_manifest
from mixlens.models.threads import threads
from mixlens.models.trainer import require_device
from mixlens.models.training import train
from mixlens.studies.analyses.analysis import Finding, StudyAnalysis
from mixlens.studies.document import STUDY_FILE, locate
from mixlens.studies.executors import cores, local_executor
from mixlens.studies.outputs import write_figures, write_findings, write_result
from mixlens.studies.plan import Run, Study, plan_study
from mixlens.studies.progress import Reporter, watch


@dataclass(frozen=True, repr=False)
class StudyResult:
    """What a study found.

    Attributes:
        out: its folder.
        sweep: its runs.
        results: by the name of the analysis.
        findings: each claim with its measurement and verdict.
        figures: the PNG files; each has an SVG beside it.
        failures: what went wrong in single runs, which doesn't stop the others.
    """

    out: Path
    sweep: Sweep
    results: dict[str, xr.Dataset]
    findings: list[Finding]
    figures: list[Path]
    failures: list[str]

    def __repr__(self) -> str:
        lines = [f"StudyResult({str(self.out)!r}, results={list(self.results)})"]
        lines += [f"  {found.verdict}: {found.claim}" for found in self.findings]
        return "\n".join([*lines, *(f"  failed: {failure}" for failure in self.failures)])


@dataclass(frozen=True)
class _Outcome:
    failures: list[str]
    results: dict[str, xr.Dataset | MixlensError]


def run_study(
    study: PathLike | Mapping[str, Any],
    out: PathLike | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    jobs: int | None = None,
    progress: bool = True,
) -> StudyResult:
    """Run a study, or continue it where it stopped.

    Args:
        study: a built-in study's name, a TOML file, a study's folder, or the tables as a dict.
        out: the folder for runs, results and figures; by default `out/<name>`.
        overrides: settings by key, as `{"train.steps": 500}`.
        jobs: how many runs go side by side; by default as many as the cores allow. It changes no
            result.
        progress: show progress on stderr.
    """
    plan = plan_study(study, overrides)
    return carry_out(plan, default_out(study, plan) if out is None else Path(out), jobs, progress)


def default_out(source: PathLike | Mapping[str, Any], study: Study) -> Path:
    if not isinstance(source, Mapping) and (locate(source).parent / MANIFEST).is_file():
        return locate(source).parent
    return Path("out", folder_name({"": study.name}).lstrip("=.") or "study")


def carry_out(
    study: Study, out: Path, jobs: int | None, progress: bool, *, analyse: bool = True
) -> StudyResult:
    runs, analyses = study.runs, study.analyses if analyse else {}
    jobs = max(1, cores() // max(run.recipe.threads for run in runs)) if jobs is None else jobs
    require_integer("jobs", jobs, 1)
    _claim(study, out)
    folders = {run.name: run.folder(out).absolute() for run in runs}
    with local_executor(min(jobs, len(runs))) as executor:
        with watch(folders, show=progress):
            futures = {
                run.name: executor.submit(_work, run, folders[run.name], analyses)
                for run in sorted(runs, key=lambda run: -run.flops)
            }
            try:
                outcomes = [futures[run.name].result() for run in runs]
            except BrokenExecutor as error:
                raise MixlensError(
                    "a worker was killed, perhaps for want of memory: run the same command again "
                    "to continue, with fewer --jobs"
                ) from error
        failures = [failure for outcome in outcomes for failure in outcome.failures]
        results = {}
        for name, analysis in analyses.items():
            parts = [outcome.results[name] for outcome in outcomes]
            if any(isinstance(part, xr.Dataset) for part in parts):
                results[name] = combine([run.point for run in runs], parts)
                write_result(out, name, analysis, results[name])
        drawing = [
            executor.submit(write_figures, out.absolute(), analyses[name], result)
            for name, result in results.items()
        ]
        findings = [item for name in results for item in analyses[name].findings(results[name])]
        figures = [out / "figures" / path.name for job in drawing for path in job.result()]
    if analyses:
        write_findings(out, findings)
    return StudyResult(out, open_sweep(out), results, findings, figures, failures)


def _claim(study: Study, out: Path) -> None:
    """Make sure that nothing in `out` would be lost, and then record the study there."""
    if out.exists() and not out.is_dir():
        raise MixlensError(f"{out} is a file: choose a folder with --out")
    if (out / STUDY_FILE).exists() or (out / MANIFEST).exists():
        if not (out / MANIFEST).exists() or "format_version" not in read_table(out / MANIFEST):
            raise MixlensError(f"{out} has study files of your own: choose another --out")
        before, now = list(open_sweep(out).axes), list(study.runs[0].point)
        if before != now:
            raise MixlensError(
                f"{out} holds a study with the axes {before}, not {now}: choose another --out"
            )
    for run in study.runs:
        require_device(run.recipe.device)
        settings = identity(run.task, run.model, run.recipe)
        RunFolder(run.folder(out)).require_room_for(settings, run.recipe.steps)
    write_manifest(out, [(run.point, run.folder(out)) for run in study.runs])
    write_bytes(out / STUDY_FILE, study.to_toml().encode())


def _work(run: Run, folder: Path, analyses: dict[str, StudyAnalysis]) -> _Outcome:
    """One run's job. What a user can cause comes back as a value, so that the others go on."""
    report, outcome = Reporter(folder), _Outcome([], {})
    try:
        try:
            series = train(
                run.task,
                folder,
                model=run.model,
                progress=lambda step: report("training", step, run.recipe.steps),
                **run.recipe.model_dump(),
            )
        except DivergedError as error:
            outcome.failures.append(str(error))
            series = open_series(folder, task=run.task)
    except MixlensError as error:
        report("done", 1, 1)
        return _Outcome([str(error)], dict.fromkeys(analyses, error))
    for name, analysis in analyses.items():
        count = itertools.count(1)
        token = on_checkpoint.set(lambda: report(name, next(count), len(series)))  # noqa: B023
        try:
            with threads(run.recipe.threads):
                outcome.results[name] = analysis.measure(series)
        except MixlensError as error:
            outcome.results[name] = error
            outcome.failures.append(f"{name} of {run.name}: {error}")
        finally:
            on_checkpoint.reset(token)
    report("done", 1, 1)
    return outcome
