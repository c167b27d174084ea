"""Carrying a study out: train each run, measure it, and write what the runs show together."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd
import xarray as xr

from mixlens.bars import bar, quiet
from mixlens.catalogue.analyses import COMPARISON, with_borrowed
from mixlens.claims.judging import Finding
from mixlens.errors import MixlensError, require_integer
from mixlens.files import PathLike, remove_partial_files
from mixlens.interp.declaring import raise_warnings
from mixlens.interp.results import combine, load_result
from mixlens.interp.tables import csv_text
from mixlens.interp.workers import Workers
from mixlens.models.lease import Lease, lease
from mixlens.models.run_folder import RunFolder, versions
from mixlens.models.sweep import MANIFEST, Sweep, folder_name, is_study, open_sweep
from mixlens.models.training.loop import is_finished
from mixlens.models.training.stack import Training
from mixlens.report.page import FINDINGS_FILE, REPORT_FILE, report_into
from mixlens.report.trained import model_key
from mixlens.studies.continuing import plan_in, require_study_files, write_study_files
from mixlens.studies.document import STUDY_FILE, Document, locate, read_document
from mixlens.studies.done import WHOLE, record_done, up_to_date
from mixlens.studies.jobs import Outcome, analysis_job, train_job, watch
from mixlens.studies.measuring import Measurement
from mixlens.studies.outputs import (
    draw,
    earlier_result,
    require_same_models,
    write_analysis,
)
from mixlens.studies.placement import MAX_STACK, Placement, form_stacks, place, require_gpus
from mixlens.studies.plan import Run, Study
from mixlens.written import RECORDS, OutputFolder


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
        earlier: the folder that keeps what this call replaced by other numbers, if anything.

    Example:
        >>> done = ml.run_study({"train": {"steps": 2}, "analyses": {}}, "out", progress=False)
        >>> done.sweep.series().steps, done.failures
        ([0, 2], [])
    """

    out: Path
    sweep: Sweep
    results: dict[str, xr.Dataset]
    findings: list[Finding]
    figures: list[Path]
    failures: list[str]
    earlier: Path | None = None

    def __repr__(self) -> str:
        lines = [f"StudyResult({str(self.out)!r}, results={list(self.results)})"]
        lines += [f"  [{finding.label}] {finding.claim}" for finding in self.findings]
        if self.earlier:
            lines.append(f"  what was replaced is kept in {self.earlier}")
        return "\n".join([*lines, *(f"  failed: {failure}" for failure in self.failures)])


def run_study(
    study: PathLike | Mapping[str, Any],
    out: PathLike | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    jobs: int | None = None,
    stack: int | None = None,
    client: Any = None,
    progress: bool = True,
    overwrite: bool = False,
) -> StudyResult:
    """Run a study, or continue it where it stopped.

    The study that `out` already holds keeps its values on each axis, its steps and its other
    analyses. A study with other settings is refused.

    Args:
        study: a built-in study's name, a TOML file, a study's folder, or the tables as a dict.
        out: the folder for runs, results and figures; by default `out/<name>`.
        overrides: settings by key, as `{"train.steps": 500}`.
        jobs: how many local processes work side by side; by default as many as the cores allow. On
            GPUs, one for each GPU trains, and all analyse.
        stack: the most runs that train as one; by default as many as suit the device. Runs can
            share a stack if they have one shape. Stacking changes only the rounding of each step.
        client: a `dask.distributed.Client` or a scheduler's address, whose workers then do the work.
            They must see `out` under the same path.
        progress: show progress on stderr.
        overwrite: carry out the study exactly as it is given, and replace the results and files
            that are in its way. Runs are never removed.

    Returns:
        A `StudyResult`, with the runs, each analysis's result and the findings.

    Example:
        >>> study = {"task": {"length": 8}, "train": {"steps": 2}, "analyses": {"behaviour": {}}}
        >>> done = ml.run_study(study, "out", overrides={"n_chains": 2}, progress=False)
        >>> done.results["behaviour"]["distance"].dims
        ('step', 'behaviour')
    """
    document = read_document(study, overrides or {})
    folder = default_out(study, document) if out is None else Path(out)
    plan = plan_in(folder, document, overwrite=overwrite)
    done = carry_out(
        plan, folder, jobs=jobs, stack=stack, client=client, progress=progress, overwrite=overwrite
    )
    for result in done.results.values():
        raise_warnings(result)
    return done


def default_out(source: PathLike | Mapping[str, Any], document: Document) -> Path:
    """The study's own folder if `source` lies in one, and otherwise `out/NAME`."""
    if not isinstance(source, Mapping):
        file = locate(source)
        # A study that was killed at its start, or has lost its manifest, is still in its folder.
        begun = file.name == STUDY_FILE and OutputFolder(file.parent).recorded("study")
        if begun or is_study(Path(source)) or (file.parent / MANIFEST).is_file():
            return file.parent
    return Path("out", folder_name({"": document["name"]}).lstrip("=.") or "study")


def require_counts(jobs: int | None, stack: int | None) -> None:
    for name, count in {"jobs": jobs, "stack": stack}.items():
        require_integer(name, 1 if count is None else count, 1)
    if stack is not None and stack > MAX_STACK:
        raise MixlensError(f"stack is {stack:,}, past the limit of {MAX_STACK:,}: lower it")


def carry_out(
    study: Study,
    out: Path,
    *,
    jobs: int | None = None,
    stack: int | None = None,
    client: Any = None,
    progress: bool = True,
    analyse: bool = True,
    overwrite: bool = False,
) -> StudyResult:
    """Train the runs of a planned study in `out`, analyse them, and write the results.

    With `analyse=False` it only trains. The other arguments are those of `run_study`.
    """
    runs, analyses = study.runs, study.analyses if analyse else {}
    recipes = [run.recipe for run in runs]
    require_counts(jobs, stack)
    if client is None:
        require_gpus(recipes)
    output = OutputFolder(out, overwrite)
    _require_room(study, output, analyse=analyse)
    shown = nullcontext() if progress else quiet()
    with shown, lease(out) as held, place(recipes, jobs, client) as where:
        where.analysts.require_shared([held.path])
        for folder in (out, out / "results", out / "figures", out / RECORDS):
            remove_partial_files(folder)
        write_study_files(study, output)
        trainings = (run.training(out.absolute()) for run in runs)  # a worker may be elsewhere
        unfinished = [each for each in trainings if not _is_finished(each)]
        done = up_to_date(study, out) if analyses and not unfinished and not overwrite else set()
        to_do = {name: analysis for name, analysis in analyses.items() if name not in done}
        with watch(
            {run.name: run.folder(out) for run in runs}, show=progress and WHOLE not in done
        ):
            outcomes = _train_and_analyse(runs, unfinished, to_do, where, held, stack)
        failures = [failure for outcome in outcomes for failure in outcome.failures]
        with bar("writing the tables, figures and report"):
            stored = {name: _stored(out, name) for name in analyses if name in done}
            measured = stored | _combine_runs(runs, to_do, outcomes)
            results = {name: measured[name] for name in analyses if name in measured}
            results = with_borrowed(results) | stored
            findings = _judge_and_write(results, analyses, done, output, where.analysts)
            if study.comparison and study.comparison["of"] in results:
                try:
                    results[COMPARISON.name] = _comparison(
                        output, results, done, **study.comparison
                    )
                except MixlensError as error:
                    failures.append(f"analyses.{COMPARISON.name}: {error}")
            if analyses and WHOLE not in done:
                write_findings(output, findings)
                if results:
                    report_into(output)
                if not failures:
                    record_done(study, out, results)
    written = [file for name in results for file in output.recorded(name) or ()]
    figures = [out / file for file in written if file.endswith(".png")]
    return StudyResult(out, open_sweep(out), results, findings, figures, failures, output.earlier)


def _train_and_analyse(
    runs: list[Run],
    unfinished: list[Training],
    analyses: dict[str, Measurement],
    where: Placement,
    held: Lease,
    stack: int | None,
) -> list[Outcome]:
    """Train the unfinished runs in stacks, and analyse each run as soon as it is trained."""
    out = held.path.parent
    by_folder = {run.folder(out): run for run in runs}
    to_train = {each.folder for each in unfinished}
    stacks = form_stacks(unfinished, where.trainers.count, where.gpu_memory, stack)
    analysts = where.analysts if analyses else Workers()
    if analysts is not where.trainers:
        for _ in range(analysts.count):
            analysts.submit(versions)  # so that they start up during training

    trained = where.trainers.map(train_job, stacks, held)
    analysing = {
        folder: analysts.submit(analysis_job, run, folder, analyses, held)
        for folder, run in by_folder.items()
        if folder not in to_train
    }
    for members, errors in trained:
        for member, error in zip(members, errors, strict=True):
            run, folder = by_folder[member.folder], member.folder
            analysing[folder] = analysts.submit(analysis_job, run, folder, analyses, held, error)
    return [analysing[folder].result() for folder in by_folder]


def _combine_runs(
    runs: list[Run], analyses: dict[str, Measurement], outcomes: list[Outcome]
) -> dict[str, xr.Dataset]:
    """Each analysis's result along the axes of the sweep, unless it failed in every run."""
    results = {}
    for name, analysis in analyses.items():
        covered = [i for i, run in enumerate(runs) if analysis.covers(run.point)]
        parts = [outcomes[i].results[name] for i in covered]
        if any(isinstance(part, xr.Dataset) for part in parts):
            results[name] = combine([runs[i].point for i in covered], parts)
    return results


def _stored(out: Path, name: str) -> xr.Dataset:
    return load_result(out / "results" / f"{name}.nc")


def _judge_and_write(
    results: dict[str, xr.Dataset],
    analyses: dict[str, Measurement],
    done: set[str],
    out: OutputFolder,
    workers: Workers,
) -> list[Finding]:
    """Write each new result with its figures, which the workers draw while the claims are judged."""
    entries = [analyses[name].entry for name in results]
    drawing = {
        entry: workers.submit(draw, entry, results[entry.name], entry.others_in(results))
        for entry in entries
        if entry.name not in done
    }
    findings = [finding for entry in entries for finding in entry.judge(results[entry.name])]
    for entry, drawn in drawing.items():
        write_analysis(out, entry, results[entry.name], drawn.result())
    return findings


def _comparison(
    out: OutputFolder, results: dict[str, xr.Dataset], done: set[str], of: str, **options: Any
) -> xr.Dataset:
    """The study's comparison, which is written unless it is done."""
    if WHOLE in done:
        return _stored(out.path, COMPARISON.name)
    result = COMPARISON.function(results[of], **options)
    write_analysis(out, COMPARISON, result, draw(COMPARISON, result, {}))
    return result


def write_findings(out: OutputFolder, findings: Sequence[Finding]) -> None:
    columns = ["claim", "where", "measured", "verdict", "rule", "note"]
    frame = pd.DataFrame(map(asdict, findings), columns=columns)
    out.write("findings", {FINDINGS_FILE: csv_text(frame).encode()}, keep_earlier=bool(out.earlier))


def _is_finished(run: Training) -> bool:
    # The device is no part of what a folder records, and a cluster's client may have no GPU.
    return is_finished(replace(run, recipe=run.recipe.model_copy(update={"device": "cpu"})))


def _require_room(study: Study, out: OutputFolder, *, analyse: bool) -> None:
    """Make sure, before any work, that nothing in `out` would be lost."""
    models = set()
    for run in study.runs:
        settings = run.training(out.path).identity()
        RunFolder(run.folder(out.path)).require_room_for(settings, run.recipe.steps)
        models.add(model_key({"run": settings}))
    require_study_files(study, out)
    if not (analyse and study.analyses):
        return
    for name in [*study.analyses, COMPARISON.name] if study.comparison else study.analyses:
        if (earlier := earlier_result(out, name)) is not None:
            require_same_models(out, name, earlier, models)
    out.require_room("findings", [FINDINGS_FILE])
    out.require_room("report", [REPORT_FILE])
