"""Sweeps whose manifests name task files, which only this layer can read."""

from typing import Any

from mixlens.files import PathLike
from mixlens.models.loading.reader import Loader
from mixlens.models.runs import sweep
from mixlens.studies.task_files import open_task
from mixlens.tasks.task import Task


def open_sweep(
    folder: PathLike,
    config: Any = None,
    task: Task | None = None,
    loader: Loader | None = None,
    *,
    trust: bool = False,
) -> sweep.Sweep:
    """Open a study's folder, a folder of series, or a manifest.

    A folder of series takes its axes from names such as `n=64,seed=0` or `n=64/seed=0`. A manifest
    is a TOML, JSON or YAML file with one `[[run]]` table for each series: its `path`, its value on
    each axis, and optionally its `config` and `task` files, all relative to the manifest. A
    `config` or `task` above the tables serves the runs that name none.

    The other arguments are those of `open_series`. They apply to every run, over the manifest's.
    """
    return sweep.open_sweep(folder, config, task, loader, trust=trust, _read_task=open_task)
