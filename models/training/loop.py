"""The training loop, and what each run reads from its folder and writes to it."""

import json
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mixlens.bars import bar, quiet
from mixlens.errors import DivergedError, MixlensError, MixlensWarning
from mixlens.files import PathLike, remove_partial_files
from mixlens.memory import explaining_memory
from mixlens.models.config import ModelConfig, TrainConfig, checkpoint_steps, lens_fields
from mixlens.models.during import format_version, interventions
from mixlens.models.lease import Lease, lease
from mixlens.models.lens import LensModel
from mixlens.models.loading.stored import (
    REAL_INPUT_VERSION,
    read_tensors,
    save_checkpoint,
    write_tensors,
)
from mixlens.models.precision import full_precision, threads, using_precision
from mixlens.models.run_folder import RunFolder, other_setting
from mixlens.models.series import Series, open_series
from mixlens.models.training.data import require_fits, require_stream
from mixlens.models.training.optimiser import require_parts
from mixlens.models.training.stack import Training, starting_point
from mixlens.models.training.trainer import Trainer, require_device
from mixlens.tasks.output import is_real
from mixlens.tasks.storage import save_task
from mixlens.tasks.task import Task, require_task
from mixlens.written import EARLIER, OutputFolder

# Log-spaced checkpoints end up hours apart, so the resume file is also written by the clock.
_RESUME_SECONDS = 120
# Asking a GPU whether a run has diverged waits for it, so that is done only this often.
_GPU_CHECK_STEPS = 100


def train(
    task: Task,
    out: PathLike,
    *,
    model: ModelConfig | Mapping[str, Any] | None = None,
    init: LensModel | PathLike | None = None,
    during: Sequence[Any] | None = None,
    progress: Callable[[int], None] | None = None,
    **recipe: Any,
) -> Series:
    """Train a transformer on `task`, saving log-spaced checkpoints in the folder `out`.

    Called again, it continues an interrupted run or extends a finished one, exactly as if it had
    never stopped, and trains again what is missing or damaged. It refuses a folder that holds a run
    with other settings, or in which another process is training.

    Args:
        task: the source of the training sequences.
        out: the folder of the run: a new one, an empty one, or one that holds this same run.
        model: the architecture, as a `ModelConfig` or its fields.
        init: a TransformerLens model or a checkpoint's path, which gives the starting weights and
            the architecture, and is left as it is. Steps, schedule and optimiser start anew.
        during: interventions, each over its own `steps`: a `Freeze`, a `Knockout` by "zero" or
            "noise", or a `Clamp` to a named pattern. Analyses of a checkpoint switch on the
            knockouts and clamps of the update that led to it; `Series.bare` leaves them off.
        progress: called with each step that is done. By default long training shows a bar.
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
    recipe["during"] = during
    task, config = require_task(task), TrainConfig(**recipe)
    architecture, given = starting_point(init, task, model or {}, config)
    run = Training(task, architecture, config, Path(out), given)
    if not is_finished(run):
        with (
            explaining_memory("training", "lower batch_size, or the size of the model"),
            quiet() if progress else nullcontext(),
            bar("training", config.steps) as shown,
        ):
            [error] = train_stack([run], progress or shown.move_to)
            if error is not None:
                raise error
    return open_series(run.folder, task=task)


def is_finished(run: Training) -> bool:
    """Whether its folder holds the whole run. Raises if it can't be trained there."""
    folder = RunFolder(run.folder)
    require_device(run.recipe.device)
    require_fits(run.task, run.model, run.recipe)
    require_parts(interventions(run.recipe.during), run.model, run.task)
    folder.require_room_for(run.identity(), run.recipe.steps)
    finished = (folder.record() or {}).get("status") == "finished"
    complete = finished and set(checkpoint_steps(run.recipe)) <= folder.checkpoints().keys()
    return complete and folder.has_own_task() and not folder.damaged_checkpoints()


@torch.inference_mode(False)
@using_precision("float32")  # only the recipe may ask for less
@full_precision()
def train_stack(
    runs: Sequence[Training], progress: Callable[[int], None]
) -> list[MixlensError | None]:
    """Train or continue runs that have the same `stack_key`, and return what stopped each.

    A run that is refused, diverges or can't be saved fails alone. Runs may start and end at
    different steps: those that are behind catch up first.
    """
    stack = _Stack(progress)
    with ExitStack() as held, threads(runs[0].recipe.threads):
        for number, run in enumerate(runs):
            with stack.failing_alone(number):
                if not is_finished(run):
                    require_stream(run.task, run.recipe)
                    stack.open[number] = Saver(run, held.enter_context(lease(run.folder)))
        while stack.open:
            stack.advance()
    return [stack.errors.get(number) for number in range(len(runs))]


class _Stack:
    """The runs that are still `open`, and the errors of those that failed, by their number."""

    def __init__(self, progress: Callable[[int], None]) -> None:
        self.open: dict[int, Saver] = {}
        self.errors: dict[int, MixlensError] = {}
        self._progress = progress

    @contextmanager
    def failing_alone(self, number: int) -> Iterator[None]:
        try:
            yield
        except MixlensError as error:
            # Its traceback would keep the trainer, and so the whole stack's memory.
            self.errors[number] = error.with_traceback(None)
            self.open.pop(number, None)

    def advance(self) -> None:
        """Train the runs that are furthest behind, until one ends or they reach another."""
        first = min(saver.done for saver in self.open.values())
        last = min(s.run.recipe.steps if s.done == first else s.done for s in self.open.values())
        savers = {number: saver for number, saver in self.open.items() if saver.done == first}
        runs = [saver.run for saver in savers.values()]
        trainer, wanted = Trainer(runs), {last}.union(*(s.wanted for s in savers.values()))
        restored = [saver.restore(trainer, index) for index, saver in enumerate(savers.values())]
        if not all(restored):
            return  # the next call starts with those that are back at step 0
        for number, saver in savers.items():
            with self.failing_alone(number):
                saver.begin(trainer)
        check_steps = 1 if runs[0].recipe.device == "cpu" else _GPU_CHECK_STEPS
        saved_at = time.monotonic()
        for step in range(first, last + 1):
            if step > first:
                trainer.step(step)
            save = step in wanted or time.monotonic() - saved_at > _RESUME_SECONDS
            if save or step % check_steps == 0:
                self._check(trainer, savers, step, save=save)
                saved_at = time.monotonic() if save else saved_at
            self._progress(step)
            if not self.open.keys() & savers.keys():
                return

    def _check(
        self, trainer: Trainer, savers: dict[int, "Saver"], step: int, *, save: bool
    ) -> None:
        """A run that has failed keeps its place in the trainer, so that no shape changes."""
        diverged = trainer.diverged(step, weights=save)
        for index, (number, saver) in enumerate(savers.items()):
            if number not in self.open:
                continue
            with self.failing_alone(number):
                if diverged[index]:
                    saver.record("failed", diverged[index], trainer)
                    raise DivergedError(
                        f"{saver.run.folder} diverged at step {diverged[index]}: "
                        "lower the learning rate"
                    )
                if save:
                    saver.save(step, trainer, index)
                if step == saver.run.recipe.steps:
                    saver.record("finished", step, trainer)
                    del self.open[number]


class Saver:
    """A run whose folder is held. It is at step `done`, with `state` unless it is yet to start."""

    def __init__(self, run: Training, held: Lease) -> None:
        self.run, self._held, self._folder = run, held, RunFolder(run.folder)
        self._output = OutputFolder(run.folder)
        self._settings = run.identity()
        # Another process may have written here while this one waited for the lock.
        self._folder.require_room_for(self._settings, run.recipe.steps)
        # A run that was extended also has the checkpoints at which it once ended.
        self.wanted = {*checkpoint_steps(run.recipe), *self._folder.checkpoints()}
        self._damaged = self._folder.damaged_checkpoints()
        self.done = 0
        self.state: dict[str, Tensor] | None = None
        try:
            self._read_resume_file()
        except MixlensError as error:
            self._start_again(str(error))

    def restore(self, trainer: Trainer, index: int) -> bool:
        """Put the run's state into the trainer. False if it doesn't fit, and the run starts anew."""
        try:
            if self.state is not None:
                trainer.restore(index, self.state, self.done)
        except (LookupError, ValueError):
            self._start_again(f"{self._folder.resume_file} is damaged, or belongs to another run")
            return False
        return True

    def begin(self, trainer: Trainer) -> None:
        self.record("running", self.done, trainer)
        if not self._folder.has_own_task():
            if self._folder.task_file.exists():
                self._output.keep(self._folder.task_file.name)
            save_task(self.run.task, self._folder.task_file)
        remove_partial_files(self._folder.path)

    def record(self, status: str, step: int, trainer: Trainer) -> None:
        self._held.require()
        state = {"status": status, "step": step, "steps": self.run.recipe.steps}
        self._folder.write_record(self._settings, **state, **trainer.hardware())

    def save(self, step: int, trainer: Trainer, index: int) -> None:
        """Write the resume file, and a checkpoint if this step has one."""
        self._held.require()
        real, during = is_real(self.run.task), self.run.recipe.during
        origin = {
            "settings": json.dumps(self._settings),
            "format_version": REAL_INPUT_VERSION if real else format_version(during),
        }
        state = trainer.state(index, step)
        tensors = trainer.state_dict_of(state)
        if step in self.wanted and not self._is_saved(step, tensors):
            file, digest = self._folder.checkpoint_file(step), self._settings["task"]["digest"]
            # Training again, on other hardware or in another stack, may round to other weights.
            if file.exists():
                self._output.keep(file.name)
            fields = lens_fields(self.run.model, self.run.task)
            save_checkpoint(file, tensors, fields, step, digest, **origin)
            self._damaged.pop(step, None)
        self.done, self.state = step, state
        write_tensors(self._folder.resume_file, state, step=step, **origin)

    def _is_saved(self, step: int, tensors: Mapping[str, Tensor]) -> bool:
        if step in self._damaged or not (file := self._folder.checkpoint_file(step)).exists():
            return False
        saved = read_tensors(file)[0]
        return all(saved[name].equal(tensors[name]) for name in saved.keys() & tensors.keys())

    def _start_again(self, cause: str) -> None:
        self.done, self.state = 0, None
        message = (
            f"training starts again from step 0, because {cause}. Checkpoints that come out "
            f"differently are kept in the run's folder {EARLIER}/."
        )
        warnings.warn(message, MixlensWarning, stacklevel=1)

    def _read_resume_file(self) -> None:
        if not (file := self._folder.resume_file).exists():
            return
        try:
            state, header = read_tensors(file)
            done = int(header["step"])
        except (MixlensError, LookupError, ValueError):
            raise MixlensError(f"{file} is damaged, or belongs to another run") from None
        # If a checkpoint before the resume step is missing, train again from the start.
        if any(step < done for step in self.wanted - self._folder.checkpoints().keys()):
            return
        for step, cause in self._damaged.items():
            if step < done:
                raise MixlensError(f"{self._folder.checkpoint_file(step)} {cause}")
        if other := other_setting(header, self._settings):
            raise MixlensError(f"{file} belongs to another run, which has {other}")
        if self._folder.resume_conflict() is not None:
            raise MixlensError(f"{file} and the checkpoint of step {done} have different weights")
        self.done, self.state = done, state
