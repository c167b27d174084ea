"""The commands that train."""

import json
import textwrap
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from mixlens.cli import options
from mixlens.errors import MixlensError, joined

if TYPE_CHECKING:
    from mixlens.studies.document import Document
    from mixlens.studies.plan import Study


Stack = Annotated[
    int | None,
    Option(metavar="N", help="Runs trained as one; by default as many as suit the device."),
]


def _read(source: Any, assignments: list[str] | None, device: str | None) -> "Document":
    from mixlens.studies.document import parse_assignment, read_document

    overrides = dict(map(parse_assignment, assignments or []))
    return read_document(source, overrides | ({"train.device": device} if device else {}))


def _plan(document: "Document", out: Path | None = None, overwrite: bool = False) -> "Study":
    """The study as it is given, or with `out` as it continues the one in that folder."""
    from mixlens.bars import working
    from mixlens.cli.printing import note
    from mixlens.studies.continuing import kept_settings, plan_in
    from mixlens.studies.plan import plan_document

    with working("checking the study"):
        plan = plan_in(out, document, overwrite=overwrite) if out else plan_document(document)
    if kept := kept_settings(plan, document):
        note(f"Continuing the study in {out}, which has {joined(kept)}.")
    return plan


def _wrapped(runs: object) -> str:
    return textwrap.fill(repr(runs), 100, break_long_words=False, break_on_hyphens=False)


def _interrupted(out: Path) -> Exit:
    from mixlens.cli.printing import note

    note(f"Stopped. What is done is kept in {out}: run the same command again to continue.")
    return Exit(130)


def _print_estimate(plan: "Study", jobs: int | None, stack: int | None) -> None:
    from mixlens.cli.printing import note
    from mixlens.studies.estimates import estimate_cost

    try:
        note(estimate_cost(plan, jobs, stack))
    except MixlensError as error:
        note(f"No estimate: {error}")


def _carry_out(plan: "Study", out: Path, as_json: bool, **how: Any) -> None:
    import pandas as pd

    from mixlens.cli import printing
    from mixlens.cli.study_summary import print_summary
    from mixlens.interp.tables import troubles
    from mixlens.studies.running import carry_out

    try:
        done = carry_out(plan, out, **how)
    except KeyboardInterrupt:
        raise _interrupted(out) from None
    if done.earlier:
        printing.note(f"The results that were there are kept in {done.earlier}.")
    if as_json:
        for result in done.results.values():
            printing.warn(troubles(result))
        rows = map(asdict, done.findings) if done.results else done.sweep.points
        printing.print_json(pd.DataFrame(list(rows)))
    elif done.results:
        print_summary(plan, done)
    else:
        print(_wrapped(done.sweep))
    for failure in done.failures:
        printing.note(f"failed: {failure}")
    raise Exit(1 if done.failures else 0)


def study(
    name: Annotated[
        str,
        Argument(metavar="NAME|FILE.toml", help="A built-in study, a file or a study's folder."),
    ],
    out: Annotated[Path | None, Option(metavar="DIR", help="By default out/NAME.")] = None,
    assignments: options.Assignments = None,
    jobs: options.Jobs = None,
    device: options.Device = None,
    scheduler: options.Scheduler = None,
    as_json: options.Json = False,
    stack: Stack = None,
    overwrite: options.Overwrite = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Print the study as a file to edit, and estimate its cost.")
    ] = False,
) -> None:
    """Train a sweep, analyse it, draw the figures and print the findings.

    The same command continues a study that was interrupted. The study in DIR keeps its seeds, steps
    and analyses, unless you add --overwrite. Exit status 1: a run failed.
    """
    from mixlens.studies.running import default_out, require_counts

    require_counts(jobs, stack)
    document = _read(name, assignments, device)
    if dry_run:
        plan = _plan(document)
        print(plan.to_toml(), end="", flush=True)
        return _print_estimate(plan, jobs, stack)
    out = out or default_out(name, document)
    plan = _plan(document, out, overwrite)
    _carry_out(plan, out, as_json, jobs=jobs, stack=stack, client=scheduler, overwrite=overwrite)


def train(
    name: Annotated[
        str | None,
        Argument(metavar="[NAME|FILE.toml|DIR]", help="A study, or the folder of a run to extend."),
    ] = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="The folder to train into.")] = None,
    assignments: options.Assignments = None,
    jobs: options.Jobs = None,
    device: options.Device = None,
    scheduler: options.Scheduler = None,
    as_json: options.Json = False,
    stack: Stack = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Train without analysing. Without a sweep or a scheduler, DIR itself becomes the series."""
    from mixlens.bars import bar
    from mixlens.models.training import loop as training
    from mixlens.studies.document import run_document
    from mixlens.studies.running import default_out, require_counts

    require_counts(jobs, stack)
    stored = run_document(Path(name)) if name else None
    source = (stored or name) or {"analyses": {}}
    document = _read(source, assignments, device)
    sweep = bool(document["sweep"] or scheduler)
    if out is None and name and (stored or sweep):
        out = Path(name) if stored else default_out(name, document)
    if out is None:
        raise MixlensError("say where to train with --out DIR")
    if stored and scheduler:
        raise MixlensError(f"{name} is a single run, which trains here: drop --scheduler")
    if sweep:
        how = {"jobs": jobs, "stack": stack, "client": scheduler, "overwrite": overwrite}
        return _carry_out(_plan(document, out, overwrite), out, as_json, analyse=False, **how)
    run = _plan(document).runs[0]
    try:
        with bar("training", run.recipe.steps) as progress:
            recipe = run.recipe.model_dump()
            series = training.train(run.task, out, model=run.model, progress=progress, **recipe)
    except KeyboardInterrupt:
        raise _interrupted(out) from None
    print(json.dumps([{"step": step} for step in series.steps]) if as_json else _wrapped(series))
