"""The flags of each analysis's command, derived from its options.

Deriving them imports torch, which takes seconds. So `--help` reads them from `commands.json`, which
`make reference` writes and a test keeps current.
"""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypedDict, get_args, get_origin

from mixlens.signatures import alternatives

if TYPE_CHECKING:
    from mixlens.catalogue.entry import Option

SAVED = Path(__file__).with_name("commands.json")
_SPELLINGS = {
    "data": ["--tokens"],
    "extra": ["--mechanism"],
    "components": ["--component", "--components"],
    "knockouts": ["--parts", "--knockouts"],
}
_FILES = {"data": "prompts, as .npy, .pt, JSON, CSV or text; by default the task is sampled."}
_METAVARS = {int: "N", float: "X", str: "TEXT"}


class Flag(TypedDict):
    """An option on the command line. One without a `metavar` is a switch."""

    spellings: list[str]
    metavar: str
    help: str


class Command(TypedDict):
    analysis: str
    about: str
    flags: dict[str, Flag]


def saved_commands() -> dict[str, Command]:
    commands: dict[str, Command] = json.loads(SAVED.read_text(encoding="utf-8"))
    return commands


def derived_commands() -> dict[str, Command]:
    from mixlens.catalogue.analyses import ANALYSES
    from mixlens.catalogue.entry import about, options_of

    return {
        entry.command or name.replace("_", "-"): Command(
            analysis=name,
            about=about(entry),
            flags={key: _flag(key, option) for key, option in options_of(entry).items()},
        )
        for name, entry in ANALYSES.items()
    }


def _flag(name: str, option: "Option") -> Flag:
    word, text = name.replace("_", "-"), _FILES.get(name, option.description)
    text = text[:1].upper() + text[1:]
    if option.default not in (None, ...) and option.default is not False:
        text += f" Default: {option.default}."
    if option.type in (bool, bool | None):
        return Flag(spellings=[f"--{word}/--no-{word}"], metavar="", help=text)
    members = [member for member, _ in alternatives(option.type)]
    if any(get_origin(member) is list for member in members) and name not in ("positions", "at"):
        text += " May be repeated."
    words = ["FILE"] * option.takes_file + [word for m in members for word in _words(m)]
    metavar = "TEXT" if "TEXT" in words or not words else "|".join(dict.fromkeys(words))
    return Flag(spellings=_SPELLINGS.get(name, [f"--{word}"]), metavar=metavar, help=text)


def _words(kind: Any) -> list[str]:
    if get_origin(kind) is list:
        return [word for member, _ in alternatives(get_args(kind)[0]) for word in _words(member)]
    if get_origin(kind) is Literal:
        return list(get_args(kind))
    return [_METAVARS[kind]] if kind in _METAVARS else []


def save_commands() -> None:
    text = json.dumps(derived_commands(), indent=1, ensure_ascii=False)
    SAVED.write_text(text + "\n", encoding="utf-8")
