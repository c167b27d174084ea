"""A user's own class or function, named as `module:name`. Naming one runs that module."""

import importlib
import os
import re
import sys
from functools import reduce
from pathlib import Path
from typing import Any

from mixlens.errors import MixlensError, first_line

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
