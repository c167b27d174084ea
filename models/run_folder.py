"""The folder of one training run: its record, its task, its checkpoints and its resume file."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from mixlens.errors import MixlensError
from mixlens.files import check_format, read_table, write_json
from mixlens.models.config import ModelConfig, TrainConfig, resolve
from mixlens.models.during import format_version
from mixlens.models.loading.stored import read_tensors
from mixlens.tasks.storage import load_task, stored_digest, task_digest
from mixlens.tasks.task import Task

FORMAT_VERSION = 2
_CHECKPOINT = re.compile(r"step_(\d+)\.safetensors")
_RESTORE_RECORD = (
    "restore it, or delete it and repeat the command that trained this run, which goes on from its "
    "checkpoints"
)
# A checkpoint's config has TransformerLens's words for these values of a run's settings.
_IN_LENS: dict[str, dict[str, str | None]] = {
    "positional_embedding_type": dict.fromkeys(("learned", "sinusoidal", "none"), "standard"),
    "normalization_type": {"none": None},
}


def versions() -> dict[str, str]:
    return {name: version(name) for name in ("mixlens", "torch", "transformer-lens", "numpy")}


def identity(
    task: Task, model: ModelConfig, recipe: TrainConfig, init: str | None = None
) -> dict[str, Any]:
    """What makes a run the same run: all settings but where it ends and where it computes.

    `init` is the digest of the given starting weights, whose path is no part of it.
    """
    train = recipe.model_dump(exclude={"steps", "device"}) | {"init": init}
    unset = {key for key in ("init", "during") if train[key] is None}
    return {
        "task": {"digest": task_digest(task)},
        "model": resolve(model, task).model_dump(),
        "train": {key: value for key, value in train.items() if key not in unset},
    }


def with_defaults(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Stored settings, with the default of each one that is newer than they are."""
    defaults = {"model": ModelConfig().model_dump(), "train": TrainConfig().model_dump()}
    del defaults["train"]["steps"], defaults["train"]["device"]
    return {table: defaults.get(table, {}) | values for table, values in settings.items()}


def other_setting(header: Mapping[str, str], settings: Mapping[str, Any]) -> str | None:
    """A setting in which the run that wrote a file with this header differs from `settings`.

    Checkpoints of mixlens 0.1 record the task and the architecture, but not the recipe.
    """
    own: dict[str, Any] = {
        "task": {"digest": header["task_digest"]} if "task_digest" in header else {},
        "model": json.loads(header.get("config", "{}")),
    } | with_defaults(json.loads(header.get("settings", "{}")))
    for table, values in with_defaults(settings).items():
        for key, value in values.items():
            if key == "d_vocab" and "settings" not in header:
                continue  # the config has the task's, which the digest covers
            words = {} if "settings" in header else _IN_LENS.get(key, {})
            wanted = words.get(value, value) if words else value
            if (stored := own.get(table, {}).get(key, wanted)) != wanted:
                return f"{table}.{key} = {stored!r}, not {value!r}"
    return None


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
        matches = (_CHECKPOINT.fullmatch(name) for name in names)
        return dict(sorted((int(match[1]), self.path / match[0]) for match in matches if match))

    def record(self) -> dict[str, Any] | None:
        """`run.json`, or None where the folder is not a run of ours."""
        if not self.record_file.is_file():
            return None
        try:
            record = read_table(self.record_file)
        except MixlensError as error:
            raise MixlensError(f"{error}: {_RESTORE_RECORD}") from error
        if not {"format_version", "settings"} <= record.keys():
            return None
        check_format(self.record_file, record["format_version"], FORMAT_VERSION)
        match record:
            case {
                "settings": {"task": {"digest": _}, "model": {}, "train": {}},
                "status": str(),
                "step": int(),
                "steps": int(),
            }:
                return record
        raise MixlensError(f"{self.record_file} lacks a part of a run's record: {_RESTORE_RECORD}")

    def task(self, record: Mapping[str, Any]) -> Task | None:
        """The task of `task.json`, if the record has its digest. None for a user's own class."""
        task, wanted = load_task(self.task_file), record["settings"]["task"]["digest"]
        stored = stored_digest(self.task_file)
        if stored != wanted and (task is None or task_digest(task) != wanted):
            raise MixlensError(
                f"{self.task_file} is not the task that this run was trained on (its digest is "
                f"{stored}, and run.json has {wanted}): restore it, or give the run's task"
            )
        return task

    def require_own(self, file: Path) -> None:
        """Refuse a file that is named as a checkpoint of this run, but was written for another."""
        if not (name := _CHECKPOINT.fullmatch(file.name)) or (record := self.record()) is None:
            return
        header = read_tensors(file, only=())[1]
        if "task_digest" not in header:
            cause = "wasn't written by this run, since its header records no task"
        elif other := other_setting(header, record["settings"]):
            cause = f"belongs to another run, which has {other}"
        elif header.get("step") != str(int(name[1])):
            cause = f"holds step {header.get('step')}, not step {int(name[1])}"
        else:
            return
        raise MixlensError(
            f"{file} {cause}: move it out of this folder, and train again to restore that step"
        )

    def resume_conflict(self) -> int | None:
        """The step of the resume file, if the checkpoint of that step has other weights."""
        with suppress(MixlensError, KeyError, ValueError):
            state, header = read_tensors(self.resume_file, only=["weight/embed.W_E"])
            step = int(header["step"])
            saved = read_tensors(self.checkpoint_file(step), only=["embed.W_E"])[0]
            if not saved["embed.W_E"].equal(state["weight/embed.W_E"]):
                return step
        return None

    def write_record(self, settings: dict[str, Any], **state: object) -> None:
        version = format_version(settings["train"].get("during"))
        record = {"format_version": version, **state, "settings": settings}
        write_json(self.record_file, record | {"versions": versions()})

    def damaged_checkpoints(self) -> dict[int, str]:
        """The steps whose file is truncated, altered or another run's, each with the cause."""
        causes = {}
        for step, file in self.checkpoints().items():
            try:
                read_tensors(file)
            except MixlensError:
                causes[step] = "is truncated or damaged"
                continue
            try:
                self.require_own(file)
            except MixlensError:
                causes[step] = "belongs to another run or step"
        return causes

    def has_own_task(self) -> bool:
        """Whether `task.json` is whole, and the task that the record names."""
        with suppress(MixlensError):
            if record := self.record():
                self.task(record)
                return True
        return False

    def require_room_for(self, settings: dict[str, Any], steps: int) -> None:
        """Refuse a folder that holds anything but this run, at `steps` or before."""
        if self.path.exists() and not self.path.is_dir():
            raise MixlensError(f"{self.path} is a file: choose a folder for the run")
        record = self.record()
        if record is None:
            files = self.path.iterdir() if self.path.exists() else ()
            if all(file.name.startswith(".") for file in files):
                return
            if self.record_file.exists() or (record := self._record_in_checkpoints()) is None:
                raise MixlensError(f"{self.path} holds other files: choose an empty folder")
        if record["settings"]["task"] != settings["task"]:
            raise MixlensError(f"{self.path} holds a run on another task: choose another folder")
        for table in ("model", "train"):
            for key, old in with_defaults(record["settings"])[table].items():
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

    def _record_in_checkpoints(self) -> dict[str, Any] | None:
        """For a run that has lost its `run.json`: the settings in a checkpoint's header."""
        for file in self.checkpoints().values():
            with suppress(MixlensError, KeyError):
                return {"settings": json.loads(read_tensors(file, only=())[1]["settings"])}
        return None
