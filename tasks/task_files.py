"""Task files and the table `[task]`, whose keys are those of the task's signature."""

import importlib
import inspect
import os
import re
import sys
from collections.abc import Callable, Mapping
from functools import cache, reduce
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import ArrayLike
from pydantic import ConfigDict, create_model

from mixlens.errors import MixlensError, first_line, require_choice, suggest
from mixlens.files import PathLike, read_structured, read_table
from mixlens.settings import Settings, plain
from mixlens.signatures import alternatives, parameters, plain_type
from mixlens.tasks.conformance import check_task
from mixlens.tasks.hidden_markov import HiddenMarkovMixture
from mixlens.tasks.markov import MarkovMixture
from mixlens.tasks.mixture import BuiltInMixture
from mixlens.tasks.storage import BUILT_IN, load_task
from mixlens.tasks.task import Task, require_task

IMPORT_PATH = r"^[A-Za-z_][\w.]*:[A-Za-z_][\w.]*$"


def look_in(folder: Path) -> None:
    """Put `folder` last on Python's path, so that a user's `models.py` hides no installed package."""
    if (place := os.path.abspath(folder)) not in sys.path:
        sys.path.append(place)


def imported(path: str) -> Any:
    """The object that `module:name` names."""
    if not re.match(IMPORT_PATH, path):
        raise MixlensError(f"{path!r} is not an import path: write module:name, as my_task:MyTask")
    module, _, name = path.partition(":")
    look_in(Path())
    try:
        return reduce(getattr, name.split("."), importlib.import_module(module))
    except Exception as error:  # the user's module may raise anything
        absent = isinstance(error, ModuleNotFoundError) and module.startswith(error.name or "?")
        fix = ": put its file beside the study file, or in the current folder" if absent else ""
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise MixlensError(f"can't import {path} ({cause}){fix}") from error


ArrayOrFile = list[Any] | str


class TaskSpec(Settings):
    """The arguments of one kind of task."""

    default_analyses: ClassVar[tuple[str, ...]] = BuiltInMixture.default_analyses
    constructor: ClassVar[Callable[..., Task]]

    @classmethod
    def field_names(cls, table: Mapping[str, Any]) -> list[str]:
        return list(cls.model_fields)

    def build(self) -> Task:
        return type(self).constructor(**self.model_dump(exclude={"kind"}))

    def written(self) -> dict[str, Any]:
        """The table that gives this task again."""
        return self.model_dump(exclude_none=True)

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickle can't import a generated class, so send the table to worker processes instead.
        return parse_task, (self.model_dump(include={"kind", *self.model_fields_set}),)


class _MarkovSpec(TaskSpec):
    """The matrices are drawn at random, unless the table gives them."""

    _FOR_DRAWING: ClassVar[set[str]] = {"n_chains", "n_states", "seed"}

    matrices: ArrayOrFile | None = None

    def build(self) -> Task:
        table = self.model_dump(exclude={"kind"})
        if (matrices := table.pop("matrices")) is None:
            return MarkovMixture(**table)
        options = {key: table[key] for key in table.keys() - self._FOR_DRAWING}
        task = MarkovMixture.from_matrices(matrices, **options)
        for key in sorted(self.model_fields_set & {"n_chains", "n_states"}):
            if table[key] != getattr(task, key):
                raise MixlensError(
                    f"{key} is {table[key]}, but the matrices have {getattr(task, key)}: leave it out"
                )
        return task

    def written(self) -> dict[str, Any]:
        table = super().written()
        unused = self._FOR_DRAWING if "matrices" in table else ()
        return {key: value for key, value in table.items() if key not in unused}


class OwnSpec(TaskSpec):
    """`kind` is the import path of a user's class, and the other keys are its arguments."""

    model_config = ConfigDict(extra="allow")

    kind: str

    @classmethod
    def field_names(cls, table: Mapping[str, Any]) -> list[str]:
        parameters = inspect.signature(imported(table["kind"])).parameters.values()
        named = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        open_ended = any(p.kind == p.VAR_KEYWORD for p in parameters)
        return list(dict.fromkeys(["kind", *named, *(table if open_ended else ())]))

    def build(self) -> Task:
        table = self.model_dump()
        names = self.field_names(table)
        for key in table:
            if key not in names:
                raise MixlensError(f"{self.kind} takes no {key}: {suggest(key, names)}")
        try:
            task = require_task(imported(table.pop("kind"))(**table))
        except (TypeError, ValueError) as error:
            raise MixlensError(f"{self.kind} refused its arguments: {first_line(error)}") from error
        check_task(task, n_sequences=200)
        return task


def _keys(function: Callable[..., Any]) -> dict[str, Any]:
    """The type and the default of each named parameter, as a table holds them."""
    keys = {}
    for name, parameter in parameters(function).items():
        held = plain_type(parameter.annotation)
        if dict(alternatives(ArrayLike)).keys() <= dict(alternatives(parameter.annotation)).keys():
            held = ArrayOrFile | None if parameter.default is None else ArrayOrFile
        required = parameter.default is parameter.empty
        keys[name] = held, ... if required else plain(parameter.default)
    return keys


@cache
def _spec(task: type[BuiltInMixture], method: str | None = None) -> type[TaskSpec]:
    """The table of a task's constructor, or of the class method whose name is the table's kind."""
    kind, constructor = (method, getattr(task, method)) if method else (task.kind, task)
    keys: dict[str, Any] = {"kind": (Literal[kind], kind)} | _keys(constructor)
    spec = create_model(kind, __base__=_MarkovSpec if task is MarkovMixture else TaskSpec, **keys)
    spec.constructor, spec.default_analyses = constructor, task.default_analyses
    return spec


def specs_by_kind() -> dict[str, type[TaskSpec]]:
    specs = {kind: _spec(task) for kind, task in BUILT_IN.items()}
    return specs | {"mess3": _spec(HiddenMarkovMixture, "mess3")}


def array_keys() -> set[str]:
    """The keys of `[task]` that hold an array, or the name of a file of numbers."""
    return {
        key
        for spec in specs_by_kind().values()
        for key, field in spec.model_fields.items()
        if field.annotation in (ArrayOrFile, ArrayOrFile | None)
    }


def names_a_class(table: object) -> bool:
    return isinstance(table, Mapping) and ":" in str(table.get("kind"))


def spec_class(table: Mapping[str, Any]) -> type[TaskSpec]:
    if names_a_class(table):
        return OwnSpec
    kind, specs = table.get("kind", "markov"), specs_by_kind()
    require_choice("task.kind", kind, specs)
    return specs[kind]


def parse_task(table: Mapping[str, Any]) -> TaskSpec:
    return spec_class(table).parse(table, "task")


def build_task(spec: TaskSpec) -> Task:
    try:
        return spec.build()
    except MixlensError as error:
        starts_with_key = str(error).replace("[", " ").split()[0] in type(spec).model_fields
        raise MixlensError(f"task{'.' if starts_with_key else ': '}{error}") from None


def inline_array(key: str, value: Any, folder: Path) -> Any:
    """Replace a file name under an array's key by the file's numbers, so the study needs no file."""
    if not isinstance(value, str) or key not in array_keys():
        return value
    path = folder / value.replace("\\", "/")
    if path.suffix.lower() != ".npy":
        return read_structured(path)
    try:
        return np.load(path, allow_pickle=False).tolist()
    except (OSError, ValueError, EOFError) as error:
        raise MixlensError(f"task.{key}: can't read {path}: {first_line(error)}") from error


def _require_whole(content: dict[str, Any], keys: list[str], path: Path) -> None:
    """Refuse a file in which something outside `[task]` would change the task."""
    if outside := [key for key in keys if key in content]:
        raise MixlensError(f"{path} has {outside[0]} outside its table [task]: move it there")
    sweep = content.get("sweep")
    # A bare seed is the training seed.
    names = {"task", *keys, *(f"task.{key}" for key in keys)} - {"seed"}
    if "extends" in content or _mentions(sweep, names):
        raise MixlensError(
            f"{path} is a study whose task also depends on its sweep or on the study that it "
            "extends: give a run's task.json, or a file with the task alone"
        )


def _mentions(table: Any, names: set[str]) -> bool:
    if not isinstance(table, dict):
        return False
    inner = (value for key, value in table.items() if key not in ("model", "train"))
    return bool(table.keys() & names) or any(_mentions(value, names) for value in inner)


def named_tasks(name: str) -> Any:
    """What a user names on a command line: a task's file, or by `module:name` a task or a function."""
    if re.match(IMPORT_PATH, name) and not os.path.exists(name):
        return imported(name)
    return open_task(name, imports=True)


def open_task(path: PathLike, *, imports: bool = False) -> Task:
    """The task of a TOML or JSON file: a table `[task]` or its keys alone, or a run's `task.json`.

    `imports` allows the file to import a class. Set it only for a file that the user named.
    """
    path = Path(path)
    content = read_table(path, default="toml", with_defaults=True)
    if "format_version" in content and ("data" in content or "label" in content):
        if (stored := load_task(path)) is None:
            raise MixlensError(f"{path} only labels a class of your own: name it in a task file")
        return stored
    table = content.get("task", content)
    if not isinstance(table, dict):
        raise MixlensError(f"task in {path} must be a table of settings, not {table!r}")
    if names_a_class(table):
        if not imports:
            raise MixlensError(f"{path} names code to import: give that task yourself, with --task")
        look_in(path.parent)
    if table is not content:
        _require_whole(content, spec_class(table).field_names(table), path)
    return build_task(parse_task({k: inline_array(k, v, path.parent) for k, v in table.items()}))
