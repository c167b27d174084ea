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

    Args:
        folder: the folder, or the manifest's file.
        config: the configuration of checkpoints that don't store one, as in `open_series`. It
            applies to every run, and replaces the manifest's.
        task: the task of every run. It replaces the manifest's.
        loader: your own function from a `Path` to a predictor, for any other format.
        trust: also open pickles that can run code. Only for files whose author you trust.

    Returns:
        A `Sweep`, which every analysis takes in place of a model.

    Example:
        >>> task = ml.MarkovMixture(2, 2, length=4)
        >>> for seed in (0, 1):
        ...     _ = ml.train(task, f"runs/seed={seed}", steps=1, seed=seed)
        >>> ml.open_sweep("runs").points
        [{'seed': 0}, {'seed': 1}]
    """
    return sweep.open_sweep(folder, config, task, loader, trust=trust, _read_task=open_task)
