"""The training loop."""

import json
import math
import time
import warnings
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

from mixlens.bars import bar, in_notebook
from mixlens.errors import DivergedError, MixlensError, MixlensWarning
from mixlens.files import PathLike, remove_partial_files
from mixlens.models.config import ModelConfig, TrainConfig, checkpoint_steps, lens_fields
from mixlens.models.loading.checkpoint import read_tensors, save_checkpoint, write_tensors
from mixlens.models.runs.lease import Lease, lease
from mixlens.models.runs.run_folder import RunFolder, identity, other_setting
from mixlens.models.runs.series import Series, open_series
from mixlens.models.threads import threads
from mixlens.models.training.cost import require_fits
from mixlens.models.training.trainer import Trainer, require_device
from mixlens.tasks.storage import save_task
from mixlens.tasks.task import Task, require_task

# Log-spaced checkpoints end up hours apart, so the resume file is also written by the clock.
_RESUME_SECONDS = 120


@torch.inference_mode(False)
def train(
    task: Task,
    out: PathLike,
    *,
    model: ModelConfig | Mapping[str, Any] | None = None,
    progress: Callable[[int], None] | None = None,
    **recipe: Any,
) -> Series:
    """Train a `HookedTransformer` on `task`, saving log-spaced checkpoints in the folder `out`.

    Called again, it continues an interrupted run or extends a finished one, exactly as if it had
    never stopped. It refuses a folder that holds a run with other settings, or in which another
    process is training.

    Args:
        task: the source of the training sequences.
        out: the folder of the run: a new one, an empty one, or one that holds this same run.
        model: the architecture, as a `ModelConfig` or its fields.
        progress: called with each step that is done. A notebook by default shows a bar.
        recipe: the fields of `TrainConfig`, such as `steps`, `batch_size`, `lr` and `seed`.

    Returns:
        The checkpoints, as a `Series` that any analysis takes in place of a model.

    Raises:
        DivergedError: the loss stopped being finite. The checkpoints before that are kept.

    Example:
        >>> run = ml.train(ml.MarkovMixture(length=16), "run", model={"n_layers": 1}, steps=15)
        >>> run.steps
        [0, 10, 13, 15]
    """
    task, folder = require_task(task), RunFolder(Path(out))
    architecture, config = ModelConfig.parse(model or {}, "model"), TrainConfig(**recipe)
    require_device(config.device)
    require_fits(task, architecture, config)
    folder.require_room_for(identity(task, architecture, config), config.steps)
    record = folder.record() or {}
    complete = set(checkpoint_steps(config)) <= folder.checkpoints().keys() if record else False
    if not complete or record["status"] != "finished":
        own_bar = bar("training", config.steps, show=in_notebook())
        shown = own_bar if progress is None else nullcontext(progress)
        with lease(folder.path) as held, threads(config.threads), shown as report:
            # Another process may have written here while this one waited for the lock.
            folder.require_room_for(identity(task, architecture, config), config.steps)
            _run(task, architecture, config, folder, held, report)
    return open_series(folder.path, task=task)


@torch.enable_grad()
def _run(
    task: Task,
    model: ModelConfig,
    recipe: TrainConfig,
    folder: RunFolder,
    held: Lease,
    progress: Callable[[int], None],
) -> None:
    settings, fields = identity(task, model, recipe), lens_fields(model, task)
    wanted = set(checkpoint_steps(recipe))
    trainer = Trainer(task, model, recipe)
    try:
        done = _resume(trainer, folder, wanted, settings)
    except MixlensError as error:
        warnings.warn(f"training starts again from step 0: {error}", MixlensWarning, stacklevel=1)
        trainer, done = Trainer(task, model, recipe), 0
    origin = {"settings": json.dumps(settings)}

    def record(status: str, step: int) -> None:
        held.require()
        state = {"status": status, "step": step, "steps": recipe.steps}
        folder.write_record(settings, **state, **trainer.hardware())

    record("running", done)
    save_task(task, folder.task_file)
    remove_partial_files(folder.path)
    saved_at = time.monotonic()
    for step in range(done, recipe.steps + 1):
        loss = trainer.step(step) if step > done else 0.0
        save = step in wanted or time.monotonic() - saved_at > _RESUME_SECONDS
        if not math.isfinite(loss) or (save and not trainer.is_finite()):
            record("failed", step)
            raise DivergedError(f"{folder.path} diverged at step {step}: lower the learning rate")
        if save:
            held.require()
        if step in wanted:
            file, digest = folder.checkpoint_file(step), settings["task"]["digest"]
            save_checkpoint(file, trainer.tensors(), fields, step, digest, **origin)
        if save:
            write_tensors(folder.resume_file, trainer.state(), step=step, **origin)
            saved_at = time.monotonic()
        progress(step)
    record("finished", recipe.steps)


def _resume(trainer: Trainer, folder: RunFolder, wanted: set[int], settings: dict[str, Any]) -> int:
    """Restore the trainer, and return the step that it is then at. Raises if the file is unfit."""
    if not (file := folder.resume_file).exists():
        return 0
    try:
        state, header = read_tensors(file)
        done = int(header["step"])
        # If a checkpoint before the resume step is missing, train again from the start.
        if any(step < done for step in wanted - folder.checkpoints().keys()):
            return 0
        trainer.restore(state)
    except (MixlensError, LookupError, ValueError, RuntimeError):
        raise MixlensError(f"{file} is damaged, or belongs to another run") from None
    if other := other_setting(header, settings):
        raise MixlensError(f"{file} belongs to another run, which has {other}")
    if folder.resume_conflict() is not None:
        raise MixlensError(f"{file} and the checkpoint of step {done} have different weights")
    return done
