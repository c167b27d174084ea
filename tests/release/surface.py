"""What users may rely on: names, parameters, defaults, commands, flags and study settings.

`python tests/release/surface.py FILE` records those of the mixlens that it imports.
"""

import dataclasses
import inspect
import json
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import mixlens as ml
from mixlens.studies.plan import plan_study

MODULES = {"": ml, "circuits.": ml.circuits, "plots.": ml.plots, "testing.": ml.testing}
CONFIGS = ("ModelConfig", "TrainConfig")
OPERATORS = ("__or__", "__and__", "__sub__", "__xor__", "__le__", "__contains__")
PROTOCOLS = ("__len__", "__iter__", "__getitem__", "__call__")
PRESETS = [
    "coins",
    "coins-architectures",
    "coins-paper",
    "dyck",
    "dyck-paper",
    "dyck-scenarios",
    "dyck-ten",
    "markov",
    "markov-fewer-states",
    "markov-full",
    "markov-learned-positions",
    "markov-narrow-mlp",
    "markov-paper",
    "markov-transition-tokens",
    "markov-variants",
    "mess3",
]

# For each analysis of a study: a task that suits it, and values for the keys that have no default.
FIT = {"positions": "50%:", "mechanisms": ["BLBA", "BICL"]}
ANALYSES = {
    "decomposition": ("markov", FIT | {"tempered": 2.0}),
    "context": ("markov", {}),
    "context_phases": ("markov", FIT),
    "control": ("markov", FIT),
    "residuals": ("markov", FIT),
    "attribution": ("markov", FIT | {"tempered": 2.0}),
    "patterns": ("markov", {"positions": [3, 5]}),
    "attention": ("markov", {}),
    "probes": ("markov", {}),
    "knockout": ("markov", {"parts": ["0.1 mlp1"], "positions": -1, "at": "2:"}),
    "probe": ("markov", {"positions": "50%:"}),
    "response": ("coins", {"knockouts": ["indices"]}),
    "span": ("coins", {"knockouts": ["indices"]}),
    "profile": ("coins", {"length": 20, "knockouts": ["indices"]}),
    "markov_test": ("coins", {}),
    "grammar": ("dyck", {"bayes_tokens": 5}),
    "specialization": ("markov", {"score": "kl", "components": [0, 1], "positions": "50%:"}),
    "behaviour": ("markov", {"generalist": "UICL", "positions": "50%:"}),
}

HELP = """
import contextlib, io, json, re, runpy, sys

def help_of(*command):
    sys.argv = ["mixlens", *command, "--help"]
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.suppress(SystemExit):
        runpy.run_module("mixlens", run_name="__main__")
    return out.getvalue()

commands = re.findall(r"^  ([a-z][a-z-]*)  ", help_of(), re.MULTILINE)
pages = {command: help_of(command) for command in commands}
print(json.dumps({"pages": pages, "imported_torch": "torch" in sys.modules}))
"""


def help_pages():
    """The `--help` of each command that `mixlens --help` lists, from one fresh process."""
    return json.loads(subprocess.check_output([sys.executable, "-c", HELP], text=True))


def flags(page):
    """Each flag of a help page, with the words of its fixed choices."""
    lines = re.findall(r"^  (?:(-\w), )?(--[\w-]+)(?: (\S+))?", page, re.MULTILINE)
    named = {short: [] for short, _, _ in lines if short}
    for _, flag, value in lines:
        named[flag] = re.findall(r"[a-z][\w-]*", value) if "|" in value else []
    return named


def parameters(function):
    """Each parameter as "kind name=default", in order."""
    return [
        f"{p.kind.name.lower()} {p.name}" + ("" if p.default is p.empty else f"={p.default!r}")
        for p in inspect.signature(function).parameters.values()
        if p.name != "self"
    ]


def members(cls):
    owners = [owner for owner in cls.__mro__ if owner.__module__.startswith("mixlens")]
    names = {name for owner in owners for name in vars(owner)} | set(getattr(cls, "_fields", ()))
    if dataclasses.is_dataclass(cls):
        names |= {field.name for field in dataclasses.fields(cls)}
    return sorted(name for name in names if name[0] != "_" or name in OPERATORS + PROTOCOLS)


def has_constructor(cls):
    """Whether users call the class, rather than catch it, implement it or are handed one."""
    if issubclass(cls, Exception) or vars(cls).get("_is_protocol"):
        return False
    return cls.__name__ not in ("Series", "Sweep", "Trial", *CONFIGS)


def public_names():
    """Each public name and member, with its parameters if it has any."""
    names = {}
    for prefix, module in MODULES.items():
        for name in module.__all__:
            thing = getattr(module, name)
            is_class = inspect.isclass(thing)
            is_called = has_constructor(thing) if is_class else inspect.isfunction(thing)
            names[prefix + name] = parameters(thing) if is_called else None
            for member in members(thing) if is_class and name not in CONFIGS else ():
                value = getattr(thing, member, None)
                is_method = member[0] != "_" and inspect.isroutine(value) and callable(value)
                names[f"{prefix}{name}.{member}"] = parameters(value) if is_method else None
    return names


def config_defaults(name):
    config = getattr(ml, name)()
    return {field: getattr(config, field) for field in inspect.signature(type(config)).parameters}


def resolved(study):
    content = tomllib.loads(plan_study(study).to_toml())
    content.pop("description", None)
    return content


def analysis_table(name, *, optional):
    kind, values = ANALYSES[name]
    table = values | {"checkpoints": 2} if optional else {}
    return resolved({"task": {"kind": kind}, "analyses": {name: table}})["analyses"][name]


def default_study(kind):
    return resolved({"task": {"kind": kind}})


def is_promised(name):
    """Methods without a docstring are internal, and so is the state of a `Trial`."""
    thing = ml
    for word in name.split("."):
        thing = getattr(thing, word, None)
    is_internal = inspect.isfunction(thing) and "__" not in name and not inspect.getdoc(thing)
    return not is_internal and name != "circuits.Trial.replacements"


if __name__ == "__main__":
    record = {
        "names": {name: value for name, value in public_names().items() if is_promised(name)},
        "configs": {name: config_defaults(name) for name in CONFIGS},
        "commands": {name: flags(page) for name, page in help_pages()["pages"].items()},
        "analyses": {name: analysis_table(name, optional=False) for name in ANALYSES},
        "optional": {name: analysis_table(name, optional=True) for name in ANALYSES},
        "kinds": {kind: default_study(kind) for kind in ("markov", "coins", "dyck", "mess3")},
        "presets": {name: resolved(name) for name in PRESETS},
    }
    tables = [
        f'"{title}": {{\n'
        + ",\n".join(f' "{k}": {json.dumps(v)}' for k, v in table.items())
        + "\n}"
        for title, table in record.items()
    ]
    Path(sys.argv[1]).write_text("{\n" + ",\n".join(tables) + "\n}\n")
