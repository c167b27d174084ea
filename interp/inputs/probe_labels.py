"""A user's labels for a probe: classes or real values, for each position or for each prompt."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from jaxtyping import Bool
from numpy.typing import NDArray
from torch import Tensor

from mixlens.errors import MixlensError
from mixlens.interp.inputs.text import as_list
from mixlens.tasks.task import IGNORE, Batch, require_size

Labels = Tensor | np.ndarray | Sequence[Any] | Callable[[Tensor], Any]
LabelType = Literal["auto", "classes", "values"]


@dataclass(frozen=True)
class Labelled:
    """`values[selected, column]` at the `chosen` positions. With `classes` they are one-hot."""

    chosen: Bool[Tensor, "batch pos"]
    values: NDArray[np.float64]
    classes: list[str] | None = None

    def digest(self) -> str:
        return hashlib.sha256(self.chosen.numpy().tobytes() + self.values.tobytes()).hexdigest()[
            :16
        ]


def for_each_prompt(function: Callable[[Tensor], Any], batch: Batch) -> list[Any]:
    """A function's output for each prompt. It gets prompts of equal length, and so no padding."""
    lengths, outputs = batch.mask.sum(dim=1), dict[int, Any]()
    for length in lengths.unique():
        rows = (lengths == length).nonzero()[:, 0]
        output = _rows(function(batch.tokens[rows, :length]), len(rows))
        outputs.update(zip(rows.tolist(), output, strict=True))
    return [outputs[row] for row in range(len(batch))]


def _rows(labels: Any, n: int) -> list[Any]:
    sized = hasattr(labels, "__len__") and getattr(labels, "ndim", 1) > 0
    if not sized or isinstance(labels, str | dict | set):
        raise MixlensError(f"labels must be an array or lists, by prompt, not {labels!r:.60}")
    if len(labels) != n:
        raise MixlensError(f"there are {len(labels)} labels or rows of them for {n} prompts")
    return list(as_list(labels))


def read_labels(
    labels: Labels, kind: str, batch: Batch, chosen: Bool[Tensor, "batch pos"], *, aligned: bool
) -> Labelled:
    """`aligned` says that the prompts were given as they stand in `batch`, with any padding."""
    rows = for_each_prompt(labels, batch) if callable(labels) else _rows(labels, len(batch))
    width = batch.mask.shape[1] if aligned else None
    lengths, picked = batch.mask.sum(dim=1).tolist(), []
    for index, (row, length, wanted) in enumerate(zip(rows, lengths, chosen.numpy(), strict=True)):
        array = _array(row, index)
        if len(array) not in (1, length, width) or array.ndim > 2:
            raise MixlensError(
                f"prompt {index} has {length} tokens, and its labels have the shape "
                f"{list(array.shape)}: give labels as [prompt], as [prompt, position] without "
                "padding, or for vectors as [prompt, position or 1, value]"
            )
        places = np.flatnonzero(wanted) * (len(array) > 1)
        picked.append(array.reshape(len(array), -1)[places])
    if len({(array.shape[1], array.dtype.kind == "U") for array in picked}) > 1:
        raise MixlensError("the prompts' labels differ in size or type: make them all alike")
    values, places = np.concatenate(picked), chosen.nonzero().numpy()
    if values.dtype.kind == "f":
        for row, position in places[~np.isfinite(values).all(axis=1)][:1]:
            raise MixlensError(
                f"the label of prompt {row} at position {position} is NaN or infinite: write "
                f"{IGNORE} for a position without a label, or leave it out with positions"
            )
    kept = (values != (str(IGNORE) if values.dtype.kind == "U" else IGNORE)).any(axis=1)
    if not kept.any():
        raise MixlensError(f"every label at these positions is {IGNORE}: there is nothing to probe")
    values, chosen = values[kept], chosen.masked_scatter(chosen, torch.from_numpy(kept))
    if kind == "values" or (kind == "auto" and values.dtype.kind == "f"):
        if values.dtype.kind == "U":
            raise MixlensError('labels that are text are classes: leave label_type at "auto"')
        return Labelled(chosen, values.astype(np.float64))
    if values.shape[1] > 1:
        raise MixlensError('a class is a single label: for vectors set label_type to "values"')
    classes, codes = np.unique(values[:, 0], return_inverse=True)
    require_size(f"one-hot labels of {len(classes):,} classes", 8 * len(codes) * len(classes))
    one_hot = codes[:, None] == np.arange(len(classes))
    return Labelled(chosen, one_hot.astype(np.float64), list(map(str, classes)))


def _array(row: Any, index: int) -> NDArray[Any]:
    """One prompt's labels, with at least one dimension."""
    try:
        array = np.atleast_1d(row.tolist() if isinstance(row, Tensor | np.ndarray) else row)
    except (TypeError, ValueError):
        array = np.array([None])
    # Among text, numpy would turn a missing value into the class "nan".
    mixed = array.dtype.kind == "U" and any(x != x for x in np.array(row, dtype=object).flat)
    if array.dtype.kind not in "biufU" or not array.size or mixed:
        raise MixlensError(
            f"the labels of prompt {index} must be numbers or text, not {row!r:.60}: write "
            f"{IGNORE} for a position without a label"
        )
    return array
