"""Prompts and labels of real numbers, as a batch."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mixlens.errors import MixlensError
from mixlens.tasks.regression.mechanisms import in_layout
from mixlens.tasks.task import IGNORE, Batch, require_size


def are_real(values: Any) -> bool:
    """Whether these are floating-point numbers as `[prompt, position, width]`."""
    try:
        first = values[0] if isinstance(values[0], Tensor) else np.asarray(values[0])
    except (TypeError, ValueError, LookupError):
        return False
    floating = first.is_floating_point() if isinstance(first, Tensor) else first.dtype.kind == "f"
    return first.ndim == 2 and floating


def _floats(values: Any, name: str) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach().cpu().float()
    try:
        return torch.from_numpy(np.array(values, dtype=np.float32))
    except (TypeError, ValueError):
        raise MixlensError(f"real-valued {name} must be arrays of numbers") from None


def are_pairs(tokens: Tensor) -> bool:
    """Whether `(0, x)` and `(y, 0, …)` alternate, as in regression."""
    return tokens.ndim == 3 and bool(tokens[:, ::2].any()) and in_layout(tokens)


def real_batch(prompts: Any) -> Batch:
    """Prompts of any lengths. Only those written as regression's pairs have targets."""
    rows = [_floats(row, "prompts") for row in prompts]
    for index, row in enumerate(rows):
        if row.shape[1:] != rows[0].shape[1:] or not row.numel():
            raise MixlensError(
                f"prompt {index} has the shape {list(row.shape)}: give each as [position, width], "
                "with at least one position, and all with the same width"
            )
    lengths = torch.tensor([len(row) for row in rows])
    require_size("the prompts", len(rows) * int(lengths.max()) * rows[0].shape[1])
    tokens = pad_sequence(rows, batch_first=True)
    mask = torch.arange(tokens.shape[1]) < lengths[:, None]
    targets = torch.full((*mask.shape, 1), torch.nan, dtype=torch.float32)
    if are_pairs(tokens):
        targets[:, :-1:2, 0] = tokens[:, 1::2, 0].where(mask[:, 1::2], torch.nan)
    return Batch(tokens, targets, mask)


def real_labels(
    labels: Any, batch: Batch, chosen: Bool[Tensor, "batch pos"]
) -> Float[Tensor, "batch pos out"]:
    """One for each position, or for each prompt where one position of each is `chosen`."""
    values, shape = _floats(labels, "labels"), batch.mask.shape
    if (values == IGNORE).any():
        raise MixlensError(
            f"a real-valued label is {IGNORE}: write NaN for a position to ignore, or give a Batch with "
            "these targets if that is its value"
        )
    if values.shape[:2] == shape and values.ndim <= 3:
        return values.reshape(*shape, -1)
    if values.shape[:1] == shape[:1] and values.ndim <= 2 and chosen.sum(dim=1).max() == 1:
        return values.reshape(shape[0], 1, -1).where(chosen[..., None], torch.nan)
    raise MixlensError(
        f"the labels have the shape {list(values.shape)}: give {list(shape)}, with NaN where there is "
        "none; or one for each prompt, with positions that name one position, such as -1"
    )


def checked_real(batch: Batch) -> Batch:
    """A batch with real targets, scored on all of their outputs."""
    targets, shape = batch.targets, list(batch.mask.shape)
    if targets.ndim != 3 or not targets.is_floating_point() or list(targets.shape[:2]) != shape:
        raise MixlensError(
            f"real-valued targets must be floating-point numbers of the shape {[*shape, 1]}, or wider "
            f"for several outputs, not {targets.dtype} of the shape {list(targets.shape)}"
        )
    if not batch.tokens.isfinite().all() or targets.isinf().any():
        raise MixlensError("the prompts hold NaN or an infinity, or a target is infinite")
    if batch.scored_tokens is not None and not batch.has_target.any():
        return batch
    scored = tuple(range(targets.shape[-1]))
    if tuple(batch.scored_tokens or scored) != scored:
        raise MixlensError(
            f"the targets have {len(scored)} numbers at each position, so scored_tokens must be "
            f"{scored}, not {batch.scored_tokens}"
        )
    return replace(batch, scored_tokens=scored)
