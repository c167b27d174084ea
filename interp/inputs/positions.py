"""Which positions of each prompt are meant."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Int
from torch import Tensor

from mixlens.errors import MixlensError
from mixlens.settings import plain

Positions = slice | int | str | Sequence[int] | Sequence[Sequence[int]] | Tensor | np.ndarray | None
"""A slice, indices, or a list of indices for each prompt; or text: "9:13", "-1", "3,5", "50%:".
A flat list is shared by all prompts. They count a prompt's real tokens, so -1 is its last. None is
all."""

_BOUND = r"\s*(-?\d+|\d+(?:\.\d+)?%)?\s*"


def select(
    positions: Positions, mask: Bool[Tensor, "batch pos"], name: str = "positions"
) -> Bool[Tensor, "batch pos"]:
    """The positions as a mask. Prompts are padded on the right."""
    if positions is None:
        return mask
    lengths, spec = mask.sum(dim=1), _spec(positions)
    _require_distinct(spec, name)
    if _per_prompt(spec) and len(spec) != len(mask):
        raise MixlensError(
            f"{name} has {len(spec)} entries: give one list for each of the {len(mask)} prompts, or "
            "a flat list of positions for all of them"
        )
    if isinstance(spec, list) and not _per_prompt(spec) and len(spec) == len(mask) > 1:
        raise MixlensError(
            f"{name} has as many entries as there are prompts: for one position each, write "
            f'[[{spec[0]}], [{spec[1]}], …], and for all of them in every prompt "{spec[0]},{spec[1]},…"'
        )
    chosen = select_in(positions, torch.arange(len(mask)), lengths, name)
    chosen = F.pad(chosen, (0, mask.shape[1] - chosen.shape[1]))
    if not chosen.any():
        raise MixlensError(
            f"{name} {describe(positions)} select nothing in prompts of up to "
            f"{int(lengths.max())} tokens"
        )
    return chosen


def select_in(
    positions: Positions, rows: Int[Tensor, "batch"], lengths: Int[Tensor, "batch"], name: str
) -> Bool[Tensor, "batch pos"]:
    """The same for some rows of a batch, in which it may select nothing."""
    chosen, spec = torch.zeros(len(rows), int(lengths.max()), dtype=torch.bool), _spec(positions)
    _require_distinct(spec, name)
    if not _per_prompt(spec):
        for length in lengths.unique().tolist():
            same = (lengths == length).nonzero()
            chosen[same, torch.tensor(_indices(spec, length, name), dtype=torch.long)] = True
        return chosen
    if rows.max() >= len(spec):
        raise MixlensError(f"{name} has {len(spec)} lists, but there are more prompts")
    for into, row, length in zip(chosen, rows.tolist(), lengths.tolist(), strict=True):
        into[_indices(spec[row], length, name)] = True
    return chosen


def _spec(positions: Any) -> Any:
    if isinstance(positions, list | tuple):
        return [_spec(item) for item in positions]
    return plain(positions.tolist() if isinstance(positions, Tensor) else positions)


def _require_distinct(spec: Any, name: str) -> None:
    """A flat list is always shared. One that repeats an index was surely meant otherwise."""
    flat = isinstance(spec, list) and all(type(index) is int for index in spec)
    if flat and len(set(spec)) < len(spec):
        raise MixlensError(
            f"{name} repeats an index, but a flat list is shared by all prompts: for one position "
            f"each, write [[{spec[0]}], [{spec[1]}], …], or ends[:, None] for an array"
        )


def _per_prompt(spec: Any) -> bool:
    return isinstance(spec, list) and any(isinstance(item, list | range) for item in spec)


def _indices(spec: Any, length: int, name: str) -> list[int]:
    if isinstance(spec, str):
        spec = _parse(spec, length, name)
    if isinstance(spec, slice):
        try:
            return list(range(length)[spec])
        except (TypeError, ValueError):
            raise MixlensError(f"{name} can't be {spec}: use whole numbers") from None
    indices = list(spec) if isinstance(spec, list | range) else [spec]
    for index in indices:
        if type(index) is not int:
            raise MixlensError(f"{name} must be whole numbers, not {index!r}")
        if not -length <= index < length:
            raise MixlensError(f"{name} has {index}, but a prompt has only {length} tokens")
    return [index % length for index in indices]


def _parse(text: str, length: int, name: str) -> slice | list[int]:
    if match := re.fullmatch(f"{_BOUND}:{_BOUND}(?::\\s*(\\d+))?", text):
        return slice(*(_bound(bound, length) for bound in match.groups()))
    if re.fullmatch(r"\s*-?\d+(\s*,\s*-?\d+)*\s*", text):
        return [int(index) for index in text.split(",")]
    raise MixlensError(f"{name} can't be {text!r}: write 9:13, -1, 3,5,7 or 50%:")


def _bound(text: str | None, length: int) -> int | None:
    if text is None:
        return None
    return int(length * float(text[:-1]) / 100) if text.endswith("%") else int(text)


def written(text: str, name: str) -> str | None:
    """Positions that were given as text, checked and in one spelling. None is all."""
    parsed = _parse(text, 100, name)
    if isinstance(parsed, list):
        return ",".join(map(str, dict.fromkeys(parsed)))
    _indices(parsed, 1, name)  # refuses a step of 0
    text = "".join(text.split())
    return None if text in (":", "0:") else f"0{text}" if text.startswith(":") else text


def fixed_indices(text: str) -> range | None:
    """The indices that one index or a slice names, unless they depend on the prompt's length."""
    if ":" not in text:
        return range(int(text), int(text) + 1)
    if match := re.fullmatch(r"(\d+):(\d+)|(-\d+):(-\d+)?", text):
        return range(int(match[1] or match[3]), int(match[2] or match[4] or 0))
    return None


def describe(positions: Positions) -> Any:
    """The positions as JSON that `select` takes back."""
    if isinstance(positions, slice):
        bounds = [positions.start, positions.stop, *([positions.step] if positions.step else [])]
        return ":".join("" if bound is None else str(bound) for bound in bounds)
    if isinstance(positions, range):
        return list(positions)
    return _spec(positions)
