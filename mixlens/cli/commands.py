"""Each entry of the catalogue as a command, with a flag for each field of its options' model.

Three commands do a little more than run their analysis: `knockout`, `span` and `hypothesis`.
"""

import inspect
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from click import Argument, Command, IntRange, Option, Parameter
from pydantic.fields import FieldInfo

from mixlens.catalogue.analyses import ANALYSES
from mixlens.catalogue.entry import Entry
from mixlens.catalogue.options import file_options, options_model
from mixlens.cli import printing
from mixlens.cli.analysing import analyse
from mixlens.cli.flags import (
    CONFIG,
    DEVICE,
    JSON,
    LOADER,
    OUT,
    OVERWRITE,
    PATH_HELP,
    SCHEDULER,
    TASK,
    TRUST,
)
from mixlens.errors import MixlensError
from mixlens.interp.axes import seed_axes
from mixlens.interp.tables import table
from mixlens.signatures import alternatives, descriptions, parameters

_PHASE_DIAGRAM = (
    "Decompose every checkpoint of a sweep or a series; with --out, draw the phase diagram."
)
_STUDY_DEFAULTS = "In a study's folder, options default to the study's own."
_JOBS = Option(["--jobs"], type=int, metavar="N", help="Processes that share the checkpoints.")
_COLUMN = Option(
    ["--column"],
    multiple=True,
    metavar="[FLAG=]NAME",
    help="The column of --tokens to read. For another file, as labels=NAME, reference=NAME, "
    "groups=NAME or answers=RIGHT,WRONG. May be repeated.",
)


def command_entries() -> dict[str, Entry]:
    """The catalogue, by the names of its commands."""
    entries = {entry.command: entry for entry in ANALYSES.values()}
    return entries | {"phase-diagram": entries["decompose"]}


def analysis_command(name: str, entry: Entry) -> Command:
    flags, details = _option_flags(entry), _STUDY_DEFAULTS
    body: Callable[..., int | None] = _run
    if name == "knockout":
        body, flags = _knockout, [*flags, _TOP_PROMPTS]
    elif name == "span":
        body, flags = _span, [*flags, *_PROFILE]
    elif name == "hypothesis":
        flags = [flag for flag in flags if flag.name not in ("hypothesis", "circuit")]
        body, flags, details = _hypothesis, [_HYPOTHESES, *flags], _EXIT_STATUS_HELP
    if any("--tokens" in flag.opts for flag in flags):
        flags.append(_COLUMN)
    flags += [TASK, CONFIG, LOADER, TRUST, DEVICE, _JOBS, SCHEDULER, OUT, OVERWRITE, JSON]
    about = _PHASE_DIAGRAM if name == "phase-diagram" else _about(entry)
    return Command(
        name,
        callback=partial(body, entry),
        params=[Argument(["path"]), *flags],
        help=f"{about}\n\n{PATH_HELP}\n\n{details}",
    )


def _about(entry: Entry) -> str:
    return entry.about or (inspect.getdoc(entry.function) or "").partition("\n\n")[0]


def _run(entry: Entry, **flags: Any) -> None:
    analyse(entry, flags).print_and_save(flags["as_json"])


# The flags of an analysis's options

_SPELLINGS = {
    "data": ["--tokens"],
    "extra": ["--mechanism"],
    "components": ["--component", "--components"],
    "knockouts": ["--parts", "--knockouts"],
}
_TOKENS_HELP = "prompts, as .npy, .pt, JSON, CSV or text; by default the task is sampled."
_METAVARS = {int: "N", float: "X", str: "TEXT"}


def _option_flags(entry: Entry) -> list[Parameter]:
    """In the order of the signature. Their values stay text until `analyse` checks them."""
    fields, files = options_model(entry).model_fields, file_options(entry)
    described = descriptions(entry.function) | {"data": _TOKENS_HELP}
    flags: list[Parameter] = []
    for name in dict.fromkeys([*parameters(entry.function), *fields]):
        if name in files:
            field = fields.get(name, FieldInfo())
            flags.append(_flag(name, field, described.get(name, ""), takes_file=True))
        elif name in fields:
            flags.append(_flag(name, fields[name], fields[name].description or ""))
    return flags


def _flag(name: str, field: FieldInfo, description: str, *, takes_file: bool = False) -> Option:
    word, text = name.replace("_", "-"), description[:1].upper() + description[1:]
    if not field.is_required() and field.default is not None and field.default is not False:
        text += f" Default: {field.default}."
    if field.annotation in (bool, bool | None):
        return Option([f"--{word}/--no-{word}", name], default=None, help=text)
    kinds = [kind for kind, _ in alternatives(field.annotation)]
    if any(get_origin(kind) is list for kind in kinds) and name not in ("positions", "at"):
        text += " May be repeated."
    forms = _forms(field.annotation)
    if takes_file:
        forms.insert(0, "FILE")
    metavar = "TEXT" if "TEXT" in forms or not forms else "|".join(dict.fromkeys(forms))
    spellings = _SPELLINGS.get(name, [f"--{word}"])
    return Option([*spellings, name], multiple=True, metavar=metavar, help=text)


def _forms(annotation: Any) -> list[str]:
    """What `--help` shows as a flag's value: its choices, or N, X or TEXT."""
    forms = []
    for kind, _ in alternatives(annotation):
        if get_origin(kind) is list:
            forms += _forms(get_args(kind)[0])
        elif get_origin(kind) is Literal:
            forms += map(str, get_args(kind))
        elif kind in _METAVARS:
            forms.append(_METAVARS[kind])
    return forms


# The three commands that do more

_TOP_PROMPTS = Option(
    ["--top-prompts"],
    type=IntRange(min=0),
    metavar="N",
    help="List instead the N prompts that each part moves most.",
)


def _knockout(entry: Entry, top_prompts: int | None, **flags: Any) -> None:
    done, rows = analyse(entry, flags), None
    if top_prompts:
        parts = list(done.result["effect"].dims)
        rows = done.result["effect_by_prompt"].to_dataframe().dropna().reset_index()
        rows = rows.sort_values("effect_by_prompt", key=abs, ascending=False, kind="stable")
        rows = rows.groupby(parts).head(top_prompts).sort_values(parts, kind="stable")
    done.print_and_save(flags["as_json"], rows)


_PROFILE = [
    Option(
        ["--profile"], is_flag=True, help="Run the command profile instead. --tokens implies it."
    ),
    Option(["--tokens", "data"], multiple=True, metavar="FILE", help="Prompts for the profile."),
    Option(["--pad-token"], multiple=True, metavar="N", help="Their padding token."),
]


def _span(entry: Entry, profile: bool, **flags: Any) -> None:
    if profile or flags["data"]:
        if len(flags["length"]) > 1:
            raise MixlensError("the causal profile alone takes one --length")
        entry = ANALYSES["profile"]
    _run(entry, **flags)


_HYPOTHESES = Argument(["file"], type=Path, metavar="FILE.toml")
_EXIT_STATUS = {"supported": 0, "refuted": 1, "inconclusive": 3}
_EXIT_STATUS_HELP = (
    "FILE.toml holds the hypotheses. The exit status is 0 if all are supported at the last "
    "checkpoint of each run, 1 if one is refuted there, 3 if none is refuted and one is "
    "inconclusive, and 2 for bad input."
)


def _hypothesis(entry: Entry, file: Path, **flags: Any) -> int:
    from mixlens.catalogue.hypotheses import final_verdicts, read_hypotheses
    from mixlens.interp.circuits import across_seeds
    from mixlens.interp.verdicts import all_of

    done = analyse(entry, flags, read_hypotheses(file))
    done.print_and_save(flags["as_json"])
    result, last = done.result, final_verdicts(done.result).drop_vars("step", errors="ignore")
    if not flags["as_json"] and any(last.sizes[axis] > 1 for axis in seed_axes(last["verdict"])):
        print("\nAcross seeds:")
        printing.print_table(across_seeds(last), "verdict")
    verdicts = list(table(last, "verdict")["verdict"])
    # A run that failed or stopped short has no verdict, and mustn't pass for support.
    if "run_status" in result and not result["run_status"].isin(["finished", "missing"]).all():
        verdicts.append("inconclusive")
    return _EXIT_STATUS[all_of(verdicts)]
