"""The commands that train."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from mixlens.cli import options
from mixlens.errors import MixlensError

if TYPE_CHECKING:
    from mixlens.studies.plan import Study


def _plan(source: Any, assignments: list[str] | None) -> "Study":
    from mixlens.studies.document import parse_assignment
    from mixlens.studies.plan import plan_study

    return plan_study(source, dict(map(parse_assignment, assignments or [])))


def _interrupted(out: Path) -> Exit:
    from mixlens.cli.printing import note

    note(f"Stopped. What is done is kept in {out}: run the same command again to continue.")
    return Exit(130)


def _carry_out(plan: "Study", out: Path, jobs: int | None, *, analyse: bool) -> None:
    from mixlens.cli import printing
    from mixlens.studies.running import carry_out

    try:
        done = carry_out(plan, out, jobs, True, analyse=analyse)
    except KeyboardInterrupt:
        raise _interrupted(out) from None
    for result in done.results.values():
        printing.note_trouble(result)
    printing.print_findings(done.findings)
    if done.results:
        printing.print_files(out, done.figures)
    else:
        print(done.sweep)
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
    dry_run: Annotated[
        bool, Option("--dry-run", help="Check the study and print it as a file to edit.")
    ] = False,
) -> None:
    """Train a sweep, analyse it, draw the figures and print the findings.

    The same command continues a study that was interrupted. Exit status 1: a run failed.
    """
    from mixlens.studies.running import default_out

    plan = _plan(name, assignments)
    if dry_run:
        print(plan.to_toml(), end="")
        return
    _carry_out(plan, out or default_out(name, plan), jobs, analyse=True)


def train(
    name: Annotated[
        str | None,
        Argument(metavar="[NAME|FILE.toml|DIR]", help="A study, or the folder of a run to extend."),
    ] = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="The folder to train into.")] = None,
    assignments: options.Assignments = None,
    jobs: options.Jobs = None,
) -> None:
    """Train without analysing. Without a sweep, DIR itself becomes the series."""
    from mixlens.models import training
    from mixlens.studies.document import run_document
    from mixlens.studies.progress import bars
    from mixlens.studies.running import default_out

    stored = run_document(Path(name)) if name else None
    source = (stored or name) or {"analyses": {}}
    plan = _plan(source, assignments)
    if name and plan.runs[0].point:
        return _carry_out(plan, out or default_out(name, plan), jobs, analyse=False)
    out = out or (Path(name) if name and stored else None)
    if out is None:
        raise MixlensError("say where to train with --out DIR")
    if plan.runs[0].point:
        return _carry_out(plan, out, jobs, analyse=False)
    run = plan.runs[0]
    try:
        with bars() as display:
            bar = display.add_task("training", total=run.recipe.steps)
            series = training.train(
                run.task,
                out,
                model=run.model,
                progress=lambda step: display.update(bar, completed=step),
                **run.recipe.model_dump(),
            )
    except KeyboardInterrupt:
        raise _interrupted(out) from None
    print(series)
