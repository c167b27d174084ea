"""Task files, and the files of numbers that a task's table names."""

from pathlib import Path
from typing import Any

import numpy as np

from mixlens.errors import MixlensError, first_line
from mixlens.files import PathLike, read_structured, read_table
from mixlens.tasks.files.imports import look_in
from mixlens.tasks.files.tables import ARRAY_KEYS, build_task, names_a_class, parse_task, spec_class
from mixlens.tasks.storage import load_task
from mixlens.tasks.task import Task


def inline_array(key: str, value: Any, folder: Path) -> Any:
    """Replace a file name under an array's key by the file's numbers, so the study needs no file."""
    if not isinstance(value, str) or key not in ARRAY_KEYS:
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
