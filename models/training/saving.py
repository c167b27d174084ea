"""What one run reads from its folder and writes to it while it trains."""

import json
import warnings
from collections.abc import Mapping

from torch import Tensor

from mixlens.errors import MixlensError, MixlensWarning
from mixlens.files import remove_partial_files
from mixlens.models.config import checkpoint_steps, lens_fields
from mixlens.models.during import format_version
from mixlens.models.loading.checkpoint import (
    REAL_INPUT_VERSION,
    read_tensors,
    save_checkpoint,
    write_tensors,
)
from mixlens.models.runs.lease import Lease
from mixlens.models.runs.run_folder import RunFolder, other_setting
from mixlens.models.training.stack import Training
from mixlens.models.training.trainer import Trainer
from mixlens.tasks.output import is_real
from mixlens.tasks.storage import save_task
from mixlens.written import EARLIER, OutputFolder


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
            self._resume()
        except MixlensError as error:
            message = (
                f"training starts again from step 0, because {error}. Checkpoints that come out "
                f"differently are kept in the run's folder {EARLIER}/."
            )
            warnings.warn(message, MixlensWarning, stacklevel=1)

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
        if step in self.wanted and not self._is_saved(step, tensors := trainer.tensors(index)):
            file, digest = self._folder.checkpoint_file(step), self._settings["task"]["digest"]
            # Training again, on other hardware or in another stack, may round to other weights.
            if file.exists():
                self._output.keep(file.name)
            fields = lens_fields(self.run.model, self.run.task)
            save_checkpoint(file, tensors, fields, step, digest, **origin)
            self._damaged.pop(step, None)
        self.done, self.state = step, trainer.state(index, step)
        write_tensors(self._folder.resume_file, self.state, step=step, **origin)

    def _is_saved(self, step: int, tensors: Mapping[str, Tensor]) -> bool:
        if step in self._damaged or not (file := self._folder.checkpoint_file(step)).exists():
            return False
        saved = read_tensors(file)[0]
        return all(saved[name].equal(tensors[name]) for name in saved.keys() & tensors.keys())

    def _resume(self) -> None:
        if not (file := self._folder.resume_file).exists():
            return
        try:
            state, header = read_tensors(file)
            done = int(header["step"])
            # If a checkpoint before the resume step is missing, train again from the start.
            if any(step < done for step in self.wanted - self._folder.checkpoints().keys()):
                return
            Trainer([self.run]).restore(0, state, done)
        except (MixlensError, LookupError, ValueError):
            raise MixlensError(f"{file} is damaged, or belongs to another run") from None
        for step in (step for step in self._damaged if step < done):
            raise MixlensError(f"{self._folder.checkpoint_file(step)} {self._damaged[step]}")
        if other := other_setting(header, self._settings):
            raise MixlensError(f"{file} belongs to another run, which has {other}")
        if self._folder.resume_conflict() is not None:
            raise MixlensError(f"{file} and the checkpoint of step {done} have different weights")
        self.done, self.state = done, state
