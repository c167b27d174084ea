"""The checkpoints of one training run, loaded one at a time."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mixlens.errors import MixlensError, brief
from mixlens.files import PathLike
from mixlens.models.checkpoint import load_checkpoint
from mixlens.models.run_folder import RunFolder
from mixlens.tasks.storage import load_task
from mixlens.tasks.task import Task


@dataclass(frozen=True, eq=False, repr=False)
class Series:
    """Checkpoints by step. Get one from `train` or `open_series`.

    Attributes:
        path: where it was found.
        task: what it was trained on, if known.
        status: "finished", or else how far training got.
    """

    path: Path
    _sources: Mapping[int, Any]
    _read: Callable[[Any], Any]
    task: Task | None = None
    status: str = "finished"
    _record: Mapping[str, Any] = field(default_factory=dict)

    @property
    def steps(self) -> list[int]:
        return sorted(self._sources)

    def load(self, step: int | None = None) -> Any:
        """The model at `step`, by default the last, read afresh from its file."""
        step = self.steps[-1] if step is None else step
        if step not in self._sources:
            nearest = sorted(sorted(self.steps, key=lambda other: abs(other - step))[:4])
            raise MixlensError(f"{self.path} has no step {step}: the nearest are {brief(nearest)}")
        return self._read(self._sources[step])

    def __len__(self) -> int:
        return len(self._sources)

    def __repr__(self) -> str:
        span = f"{len(self)} checkpoints, steps {self.steps[0]} to {self.steps[-1]}"
        return f"Series({str(self.path)!r}, {span}, task={self.task!r})"


def open_series(source: PathLike, *, task: Task | None = None) -> Series:
    folder = RunFolder(Path(source))
    record = folder.record()
    if record is None or not folder.checkpoints():
        raise MixlensError(f"{source} holds no checkpoints")
    status = {
        "finished": "finished",
        "failed": f"failed: diverged at step {record['step']}",
    }.get(record["status"], f"unfinished: {record['steps']} steps were planned")
    task = task or load_task(folder.task_file)
    return Series(folder.path, folder.checkpoints(), load_checkpoint, task, status, record)
