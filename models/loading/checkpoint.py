"""Our own checkpoints: a `HookedTransformer`'s state dict in safetensors, with its config."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from mixlens.errors import MixlensError, first_line
from mixlens.files import write_bytes

FORMAT_VERSION = 1


def write_tensors(path: Path, tensors: Mapping[str, Tensor], **metadata: object) -> None:
    copies = {name: value.detach().cpu().contiguous().clone() for name, value in tensors.items()}
    header = {"format_version": FORMAT_VERSION, **metadata}
    write_bytes(path, safetensors.torch.save(copies, {k: str(v) for k, v in header.items()}))


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            names = file.keys()
            return {name: file.get_tensor(name) for name in names}, file.metadata() or {}
    except (OSError, safetensors.SafetensorError) as error:
        raise MixlensError(f"{path} is truncated or damaged: {first_line(error)}") from error


def save_checkpoint(
    path: Path, tensors: Mapping[str, Tensor], config: Mapping[str, Any], step: int, task: str
) -> None:
    write_tensors(path, tensors, config=json.dumps(config), step=step, task_digest=task)
