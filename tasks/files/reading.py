"""Task files, and the files of numbers that a task's table names."""

from pathlib import Path
from typing import Any

import numpy as np

from mixlens.errors import MixlensError, first_line
from mixlens.files import PathLike, read_structured, read_table
from mixlens.tasks.files.imports import look_in
from mixlens.tasks.files.tables import ARRAY_KEYS, build_task, names_a_class, parse_task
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


def open_task(path: PathLike, *, imports: bool = False) -> Task:
    """The task of a TOML or JSON file: a table `[task]` or its keys alone, or a run's `task.json`.

    `imports` allows the file to import a class. Set it only for a file that the user named.
    """
    path = Path(path)
    content = read_table(path, default="toml")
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
    return build_task(parse_task({k: inline_array(k, v, path.parent) for k, v in table.items()}))
