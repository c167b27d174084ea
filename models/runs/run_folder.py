"""The folder of one training run: its record, its task, its checkpoints and its resume file."""

import re
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from mixlens.errors import MixlensError
from mixlens.files import check_format, read_table, write_json
from mixlens.models.config import ModelConfig, TrainConfig, resolve
from mixlens.tasks.storage import task_digest
from mixlens.tasks.task import Task

FORMAT_VERSION = 1


def versions() -> dict[str, str]:
    return {name: version(name) for name in ("mixlens", "torch", "transformer-lens", "numpy")}


def identity(task: Task, model: ModelConfig, recipe: TrainConfig) -> dict[str, Any]:
    """What makes a run the same run: all settings but where it ends and where it computes."""
    return {
        "task": {"digest": task_digest(task)},
        "model": resolve(model, task).model_dump(),
        "train": recipe.model_dump(exclude={"steps", "device"}),
    }


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def record_file(self) -> Path:
        return self.path / "run.json"

    @property
    def task_file(self) -> Path:
        return self.path / "task.json"

    @property
    def resume_file(self) -> Path:
        return self.path / "resume.safetensors"

    def checkpoint_file(self, step: int) -> Path:
        return self.path / f"step_{step:06d}.safetensors"

    def checkpoints(self) -> dict[int, Path]:
        names = (file.name for file in self.path.iterdir())
        matches = (re.fullmatch(r"step_(\d+)\.safetensors", name) for name in names)
        return dict(sorted((int(match[1]), self.path / match[0]) for match in matches if match))

    def record(self) -> dict[str, Any] | None:
        """`run.json`, or None where the folder is not a run of ours."""
        if not self.record_file.is_file():
            return None
        record = read_table(self.record_file)
        if not {"format_version", "settings"} <= record.keys():
            return None
        check_format(self.record_file, record["format_version"], FORMAT_VERSION)
        return record

    def write_record(self, settings: dict[str, Any], **state: object) -> None:
        record = {"format_version": FORMAT_VERSION, **state, "settings": settings}
        write_json(self.record_file, record | {"versions": versions()})

    def require_room_for(self, settings: dict[str, Any], steps: int) -> None:
        """Refuse a folder that holds anything but this run, at `steps` or before."""
        if self.path.exists() and not self.path.is_dir():
            raise MixlensError(f"{self.path} is a file: choose a folder for the run")
        record = self.record()
        if record is None:
            files = self.path.iterdir() if self.path.exists() else ()
            if any(not file.name.startswith(".") for file in files):
                raise MixlensError(f"{self.path} holds other files: choose an empty folder")
            return
        if record["settings"]["task"] != settings["task"]:
            raise MixlensError(f"{self.path} holds a run on another task: choose another folder")
        for table in ("model", "train"):
            for key, old in record["settings"][table].items():
                if (new := settings[table].get(key)) != old:
                    raise MixlensError(
                        f"{self.path} holds a run with {table}.{key} = {old!r}, not {new!r}: "
                        "choose another folder"
                    )
        if (reached := max(self.checkpoints(), default=0)) > steps:
            raise MixlensError(
                f"{self.path} is trained to step {reached}, past train.steps = {steps}: "
                "raise that, or choose another folder"
            )
