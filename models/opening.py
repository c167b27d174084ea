"""What a name stands for: one model, a series or a sweep."""

from pathlib import Path
from typing import Any

from mixlens.errors import MixlensError
from mixlens.models.checkpoint import load_checkpoint
from mixlens.models.run_folder import RunFolder
from mixlens.models.series import open_series
from mixlens.models.sweep import is_sweep, open_sweep
from mixlens.tasks.storage import load_task
from mixlens.tasks.task import Task


def open_any(
    name: str,
    *,
    config: Any = None,
    task: Task | None = None,
    trust: bool = False,
    _read_task: Any = load_task,
) -> tuple[Any, Task | None]:
    """A model with its task if known, or a `Series` or `Sweep`, which carry their own, and None."""
    path = Path(name)
    if not path.exists():
        raise MixlensError(f"{path} doesn't exist")
    if is_sweep(path):
        return open_sweep(path, task=task), None
    if path.is_dir():
        return open_series(path, task=task), None
    run = RunFolder(path.parent)
    return load_checkpoint(path), task or (load_task(run.task_file) if run.record() else None)
