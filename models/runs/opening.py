"""What a name stands for: one model, a series or a sweep."""

import os
from pathlib import Path
from typing import Any

from mixlens.models.loading.reader import Loaded, Reader
from mixlens.models.runs.series import Series, find_series, task_beside
from mixlens.models.runs.sweep import Sweep, is_sweep, open_sweep
from mixlens.tasks.task import Task


def open_with_notes(
    name: str, config: Any, task: Task | None, trust: bool
) -> tuple[Loaded | Series | Sweep, Task | None]:
    """As `open_any`, but a single model comes with notes on how it was read."""
    path = Path(name).expanduser()
    if not os.path.exists(path):
        return Reader(config, trust=trust).open(name), task
    if is_sweep(path):
        return open_sweep(path, config, task, trust=trust), None
    reader = Reader(config, trust=trust)
    if (series := find_series(path, reader, task)) is not None:
        return series, None
    loaded = reader.open(path)
    return loaded, task_beside(loaded.file or path, reader, task)


def open_any(
    name: str, config: Any = None, task: Task | None = None, trust: bool = False
) -> tuple[Any, Task | None]:
    """A model with its task if known, or a `Series` or `Sweep`, which carry their own, and None."""
    source, task = open_with_notes(name, config, task, trust)
    if not isinstance(source, Loaded):
        return source, None
    Reader().warn(source.notes)
    return source.model, task
