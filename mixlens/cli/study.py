"""The commands that train: `study` and `train`.

A study goes from its file (`read_document`) to a checked plan (`plan_in`) to its results
(`carry_out`). Each command returns its exit status.
"""

import json
import textwrap
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click import Argument, Option

from mixlens.cli.flags import DEVICE, JSON, OVERWRITE, SCHEDULER
from mixlens.errors import MixlensError, joined

if TYPE_CHECKING:
    from mixlens.studies.document import Document
    from mixlens.studies.plan import Study

Flags = dict[str, Any]
"""The values of `_TRAINING_FLAGS`, by name."""
_TRAINING_FLAGS = [
    Option(
        ["--set", "assignments"],
        multiple=True,
        metavar="KEY=VALUE",
        help="Override a setting, as train.steps=500.",
    ),
    Option(["--jobs"], type=int, metavar="N", help="Runs side by side; one a core by default."),
    Option(
        ["--stack"],
        type=int,
        metavar="N",
        help="Runs trained as one; by default as many as suit the device.",
    ),
    DEVICE,
    SCHEDULER,
    OVERWRITE,
    JSON,
]


@click.command(
    params=[
        Argument(["name"], metavar="NAME|FILE.toml"),
        Option(["--out"], type=Path, metavar="DIR", help="By default out/NAME."),
        *_TRAINING_FLAGS,
        Option(
            ["--dry-run"],
            is_flag=True,
            help="Print the study that would run in DIR, as a file to edit, and estimate its cost.",
        ),
    ]
)
def study(name: str, out: Path | None, dry_run: bool, **flags: Any) -> int:
    """Train a sweep, analyse it, draw the figures and print the findings.

    Give the name of a built-in study, a study file or a study's folder.

    The same command continues a study that was interrupted. The study in DIR keeps its seeds, steps
    and analyses, unless you add --overwrite. Exit status 1: a run failed.
    """
    from mixlens.studies.running import default_out

    document = _read(name, flags)
    out = out or default_out(name, document)
    plan = _plan(document, out, flags["overwrite"])
    if dry_run:
        click.echo(plan.to_toml().encode(), nl=False)  # a TOML file is UTF-8, whatever the locale
        _print_estimate(plan, flags["jobs"], flags["stack"])
        return 0
    return _carry_out(plan, out, flags, analyse=True)


@click.command(
    params=[
        Argument(["name"], required=False, metavar="[NAME|FILE.toml|DIR]"),
        Option(["--out"], type=Path, metavar="DIR", help="The folder to train into."),
        *_TRAINING_FLAGS,
    ]
)
def train(name: str | None, out: Path | None, **flags: Any) -> int:
    """Train without analysing. Without a sweep or a scheduler, DIR itself becomes the series.

    Give a study, or the folder of a run to extend.
    """
    from mixlens.models.training import loop as training
    from mixlens.studies.document import run_document
    from mixlens.studies.running import default_out

    stored = run_document(Path(name)) if name else None
    document = _read(stored or name or {"analyses": {}}, flags)
    sweep = bool(document["sweep"] or flags["scheduler"])
    if out is None and name and (stored or sweep):
        out = Path(name) if stored else default_out(name, document)
    if out is None:
        raise MixlensError("say where to train with --out DIR")
    if stored and flags["scheduler"]:
        raise MixlensError(f"{name} is a single run, which trains here: drop --scheduler")
    if sweep:
        plan = _plan(document, out, flags["overwrite"])
        return _carry_out(plan, out, flags, analyse=False)
    run = _plan(document).runs[0]
    try:
        series = training.train(run.task, out, model=run.model, **run.recipe.model_dump())
    except KeyboardInterrupt:
        _say_how_to_continue(out)
        raise
    steps = [{"step": step} for step in series.steps]
    print(json.dumps(steps) if flags["as_json"] else _wrapped(series))
    return 0


def _read(source: Any, flags: Flags) -> "Document":
    from mixlens.studies.document import parse_assignment, read_document
    from mixlens.studies.running import require_counts

    require_counts(flags["jobs"], flags["stack"])
    overrides = dict(map(parse_assignment, flags["assignments"]))
    if flags["device"]:
        overrides["train.device"] = flags["device"]
    return read_document(source, overrides)


def _plan(document: "Document", out: Path | None = None, overwrite: bool = False) -> "Study":
    """The study as it is given, or with `out` as it continues the one in that folder."""
    from mixlens.bars import bar
    from mixlens.cli.printing import note
    from mixlens.studies.continuing import kept_settings, plan_in
    from mixlens.studies.plan import plan_document

    with bar("checking the study"):
        plan = plan_in(out, document, overwrite=overwrite) if out else plan_document(document)
    if kept := kept_settings(plan, document):
        note(f"Continuing the study in {out}, which has {joined(kept)}.")
    return plan


def _carry_out(plan: "Study", out: Path, flags: Flags, *, analyse: bool) -> int:
    import pandas as pd

    from mixlens.cli import printing
    from mixlens.cli.study_summary import print_summary
    from mixlens.interp.tables import troubles
    from mixlens.studies.running import carry_out

    try:
        how = {name: flags[name] for name in ("jobs", "stack", "overwrite")}
        done = carry_out(plan, out, analyse=analyse, client=flags["scheduler"], **how)
    except KeyboardInterrupt:
        _say_how_to_continue(out)
        raise
    if done.earlier:
        printing.note(f"The results that were there are kept in {done.earlier}.")
    if flags["as_json"]:
        for result in done.results.values():
            printing.warn(troubles(result))
        rows = map(asdict, done.findings) if done.results else done.sweep.points
        printing.print_json(pd.DataFrame(list(rows)))
    elif done.results:
        print_summary(done)
    else:
        print(_wrapped(done.sweep))
    for failure in done.failures:
        printing.note(f"failed: {failure}")
    return 1 if done.failures else 0


def _print_estimate(plan: "Study", jobs: int | None, stack: int | None) -> None:
    from mixlens.cli.printing import note
    from mixlens.studies.estimates import estimate_cost

    try:
        note(estimate_cost(plan, jobs, stack))
    except MixlensError as error:
        note(f"No estimate: {error}")


def _say_how_to_continue(out: Path) -> None:
    from mixlens.cli.printing import note

    note(f"Stopped. What is done is kept in {out}: run the same command again to continue.")


def _wrapped(runs: object) -> str:
    return textwrap.fill(repr(runs), 100, break_long_words=False, break_on_hyphens=False)
