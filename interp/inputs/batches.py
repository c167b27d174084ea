"""Whatever a user passes as data, as a checked `Batch` that is padded on the right."""

import hashlib
import inspect
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Int
from numpy.typing import NDArray
from torch import Tensor

from mixlens.errors import MixlensError, require_integer
from mixlens.interp.inputs.options import N_SEQUENCES
from mixlens.interp.inputs.positions import Positions, select
from mixlens.models.runs.series import Series
from mixlens.models.runs.sweep import Sweep
from mixlens.signatures import alternatives
from mixlens.tasks.storage import describe_task
from mixlens.tasks.task import IGNORE, Batch, Task, require_size

Tokens = Tensor | np.ndarray | Sequence[Any]
Data = Task | Batch | Tokens
"""A task, a batch, or tokens as a tensor, an array, or nested and possibly ragged lists."""


def is_data(parameter: inspect.Parameter) -> bool:
    """Whether an analysis's parameter takes prompts or labels, which a command reads from a file."""
    members = {member for member, _ in alternatives(parameter.annotation)}
    return bool(members & {Batch, Sequence[Any]})


def as_batch(
    data: Data,
    *,
    n_sequences: int = N_SEQUENCES,
    seed: int = 0,
    pad_token: int | None = None,
    labels: Tokens | None = None,
    positions: Positions = None,
    task: Task | None = None,
) -> Batch:
    """A task is sampled. Of plain tokens, each position's target is the next token.

    `labels` with one for each prompt need `positions` that name one position of each. Where the
    `task` of plain tokens is known, they are scored as its own sequences are.
    """
    if isinstance(data, Task):
        task = data
        data = task.sample(n_sequences, seed=seed)
    if isinstance(data, Batch):
        batch, real, width = data, data.mask, data.mask.sum(dim=1)
        if not len(batch) or not torch.equal(real, torch.arange(real.shape[1]) < width[:, None]):
            raise MixlensError("a Batch needs at least one sequence, and padding on the right")
    else:
        tokens, given = _grid(data, "tokens")
        if pad_token is not None:
            require_integer("pad_token", pad_token, -(2**62))
        real = given if pad_token is None else given & (tokens != pad_token)
        batch, width = _next_token_batch(tokens, real), given.sum(dim=1)
    if task is not None and batch.task is None:
        batch = replace(batch, task=task, scored_tokens=batch.scored_tokens or task.scored_tokens)
    if labels is None:
        return batch
    targets = _label_targets(labels, real, width, select(positions, batch.mask))
    targets = F.pad(targets, (0, batch.mask.shape[1] - targets.shape[1]), value=IGNORE)
    inside = torch.isin(targets, torch.tensor([IGNORE, *(batch.scored_tokens or ())])).all()
    return replace(batch, targets=targets, scored_tokens=batch.scored_tokens if inside else None)


def _next_token_batch(tokens: Int[Tensor, "batch pos"], real: Bool[Tensor, "batch pos"]) -> Batch:
    for row in (~real.any(dim=1)).nonzero()[:1]:
        raise MixlensError(f"prompt {int(row)} has no tokens but padding: remove it")
    mask = _flush_left(real, real, False)
    tokens = _flush_left(tokens, real, 0)
    if (lowest := int(tokens.min())) < 0:
        raise MixlensError(f"token {lowest} is below 0: if it is padding, name it as the pad token")
    # Padding repeats a prompt's last token, which any predictor of that prompt can read.
    last = tokens.gather(1, mask.sum(dim=1, keepdim=True) - 1)
    targets = F.pad(torch.where(mask, tokens, IGNORE)[:, 1:], (0, 1), value=IGNORE)
    return Batch(torch.where(mask, tokens, last), targets, mask)


def _flush_left(values: Tensor, real: Bool[Tensor, "batch pos"], fill: int) -> Tensor:
    lengths = real.sum(dim=1, keepdim=True)
    mask = torch.arange(int(lengths.max())) < lengths
    return torch.full(mask.shape, fill, dtype=values.dtype).masked_scatter(mask, values[real])


def _label_targets(
    labels: Tokens,
    real: Bool[Tensor, "batch given_pos"],
    width: Int[Tensor, "batch"],
    chosen: Bool[Tensor, "batch pos"],
) -> Int[Tensor, "batch pos"]:
    values, given = _grid(labels, "labels")
    if len(values) == 1 and len(real) > 1:
        values, given = values.T, given.T
    if len(values) != len(real):
        raise MixlensError(
            f"there are {len(values)} labels or rows of them for {len(real)} prompts"
        )
    for label in values[(values < 0) & (values != IGNORE)][:1]:
        raise MixlensError(
            f"label {int(label)} is below 0: write {IGNORE} for a position to ignore"
        )
    counts = given.sum(dim=1)
    if values.shape[1] == 1:
        if chosen.sum(dim=1).max() > 1:
            raise MixlensError(
                "there is one label for each prompt: say which one position predicts it, with "
                "positions such as 0 or -1"
            )
        return torch.where(chosen, values, IGNORE)
    # Ragged prompts may have full rows of labels, if those are padded on the right.
    filled = values.shape == real.shape and given.all() and (values[~real] == IGNORE).all()
    if torch.equal(counts, width) or filled:
        return _flush_left(F.pad(values, (0, real.shape[1] - values.shape[1])), real, IGNORE)
    for row in (counts != real.sum(dim=1)).nonzero()[:1]:
        raise MixlensError(
            f"prompt {int(row)} has {int(width[row])} tokens and {int(counts[row])} labels: "
            "give one for each token, or one for each prompt"
        )
    return torch.where(given, values, IGNORE)


def _grid(values: Any, name: str) -> tuple[Int[Tensor, "batch pos"], Bool[Tensor, "batch pos"]]:
    """Rows of whole numbers, padded on the right, and which of them were given."""
    if not isinstance(values, Tensor | np.ndarray | list | tuple):
        raise MixlensError(f"{name} must be a tensor, an array or lists, not {values!r:.60}")
    if getattr(values, "ndim", 1) == 0 or not len(values):
        raise MixlensError(f"there are no {name}: give at least one prompt")
    nested = isinstance(values[0], list | tuple) or getattr(values[0], "ndim", 0) > 0
    if not nested or getattr(values, "ndim", 1) > 1:
        grid = torch.from_numpy(whole_numbers(values, name, ndim=1 + nested))
        grid = grid if nested else grid[None]
        return grid, torch.ones_like(grid, dtype=torch.bool)
    rows = [whole_numbers(row, name, ndim=1) for row in values]
    lengths = torch.tensor([len(row) for row in rows])
    require_size(f"the {name}", len(rows) * int(lengths.max()))
    given = torch.arange(int(lengths.max())) < lengths[:, None]
    flat = torch.from_numpy(np.concatenate(rows))
    return torch.zeros(given.shape, dtype=torch.long).masked_scatter(given, flat), given


def whole_numbers(values: Any, name: str, *, ndim: int) -> NDArray[np.int64]:
    try:
        array = np.asarray(values.detach().cpu() if isinstance(values, Tensor) else values)
    except (TypeError, ValueError):
        raise MixlensError(f"{name} must be whole numbers, as [prompt, position]") from None
    if array.ndim != ndim:
        raise MixlensError(f"{name} have the shape {array.shape}: give [prompt, position]")
    if array.size and array.dtype.kind not in ("iub" if name == "labels" else "iu"):
        odd = array[array != array.round()] if array.dtype.kind == "f" else array
        example = (odd if odd.size else array).flat[0]
        raise MixlensError(f"{name} must be integers, not {array.dtype} such as {example}")
    return array.astype(np.int64)


def _with_tokenizer(source: Any) -> Any:
    source = source.series(**source.points[0]) if isinstance(source, Sweep) else source
    model = source.load() if isinstance(source, Series) else getattr(source, "model", source)
    if getattr(model, "tokenizer", None) is None or not hasattr(model, "to_tokens"):
        raise MixlensError("this model has no tokenizer, so it can't read text: give tokens")
    return model


def tokenised(data: Any, source: Any) -> Any:
    """Text prompts as the tokens of `source`, after the start token if it is set to have one."""
    texts = [data] if isinstance(data, str) else data
    if not isinstance(texts, list | tuple) or not any(isinstance(text, str) for text in texts):
        return data
    if not all(isinstance(text, str) for text in texts):
        raise MixlensError("the prompts mix text and tokens: give one or the other")
    model = _with_tokenizer(source)
    return [model.to_tokens(text, truncate=False)[0].tolist() for text in texts]


def single_tokens(words: Any, source: Any) -> Any:
    """Words, or pairs of words, that are each one token of `source`. Tokens stay as they are."""
    array = np.array(words, dtype=object) if isinstance(words, list | tuple) else np.empty(0)
    if not array.size or not all(isinstance(word, str) for word in array.flat):
        return words
    model = _with_tokenizer(source)
    ids = {word: model.to_tokens(word, prepend_bos=False)[0].tolist() for word in array.flat}
    for word in (word for word, tokens in ids.items() if len(tokens) != 1):
        raise MixlensError(f"the answer {word!r} is {len(ids[word])} tokens: choose a single one")
    return np.reshape([ids[word][0] for word in array.flat], array.shape)


def describe_data(data: object, batch: Batch) -> dict[str, Any]:
    """What a result records of its data."""
    content = batch.tokens.numpy().tobytes() + batch.targets.numpy().tobytes()
    record = {"n_sequences": len(batch), "digest": hashlib.sha256(content).hexdigest()[:16]}
    task = data if isinstance(data, Task) else batch.task
    return record | ({} if task is None else {"task": describe_task(task)})
