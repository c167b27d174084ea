"""Whatever a user passes as data, as a checked `Batch`."""

import hashlib
import inspect
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mixlens.errors import MixlensError, MixlensWarning, require_integer
from mixlens.interp.inputs.options import N_SEQUENCES
from mixlens.interp.inputs.positions import Positions, select
from mixlens.interp.inputs.text import Ids, Language, Text, as_list, label_tokens
from mixlens.interp.inputs.text import tokenised as tokenised
from mixlens.signatures import alternatives
from mixlens.tasks.output import output_of
from mixlens.tasks.regression import in_layout
from mixlens.tasks.storage import describe_task
from mixlens.tasks.task import IGNORE, Batch, Task, require_size, require_tokens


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


Mask = Bool[Tensor, "batch pos"]


def unpadded(
    tokens: Int[Tensor, "batch pos"],
    given: Mask,
    pad_token: int | None,
    bos: bool | None,
    language: Language,
) -> Mask:
    """Which of the `given` tokens are no padding. By default that is the tokenizer's own."""
    if pad_token is None:
        pad_token = _own_pad_token(tokens, given, language)
    if pad_token is None:
        return given
    require_integer("pad_token", pad_token, -(2**62))
    before, inside, after = _places_of(pad_token, tokens, given)
    real = given & ~before & ~after
    # Between other tokens, a start or an end token divides documents or turns.
    if inside.any() and pad_token not in (language.start, language.end):
        real &= ~inside
        warnings.warn(
            f"{int(inside.any(dim=1).sum())} of {len(tokens)} prompts have the pad token {pad_token} "
            "between other tokens, and it was removed there too: if it has a meaning there, give "
            "unpadded prompts",
            MixlensWarning,
            stacklevel=3,
        )
    leading = before.sum(dim=1, keepdim=True) * real.any(dim=1, keepdim=True)
    if bos is None and pad_token >= 0 and leading.min() > 0:
        bos = _is_start(pad_token, int(leading.min()), language)
    elif language.start not in (None, pad_token):
        bos = False
    return real | (torch.arange(tokens.shape[1]) == leading - 1) if bos else real


def _places_of(token: int, tokens: Tensor, given: Mask) -> tuple[Mask, Mask, Mask]:
    """Where a token stands before a prompt's other tokens, between them, and after them."""
    same, other = given & (tokens == token), given & (tokens != token)
    before, after = other.cumsum(dim=1) == 0, other.flip(1).cumsum(dim=1).flip(1) == 0
    return same & before, same & ~before & ~after, same & after


def _is_start(pad_token: int, fewest: int, language: Language) -> bool:
    """Whether a pad token, of which every prompt begins with at least `fewest`, is a start token.

    Padding to the longest prompt leaves that one without any, and padding to a fixed length doesn't.
    """
    if pad_token == language.start and fewest == 1:
        return True
    if pad_token == language.start or (language.start is None and fewest == 1):
        raise MixlensError(
            f"every prompt begins with the pad token {pad_token}, which may be the start token too: "
            "set bos to true to keep one, or to false to remove them all"
        )
    return False


def _own_pad_token(tokens: Tensor, given: Mask, language: Language) -> int | None:
    """The model's pad token, if the prompts are padded with it. A doubt is refused."""
    # Users often set a tokenizer's pad token to its end token, which the stored one doesn't show.
    if language.tokenizer is not None and language.end not in (None, language.pad):
        _require_unpadded(language.end, "end", tokens, given, language)
    if language.pad is None:
        return None
    before, inside, after = _places_of(language.pad, tokens, given)
    if (before | after).any() and not inside.any() and language.pad_only_pads:
        return language.pad
    _require_unpadded(language.pad, "pad", tokens, given, language)
    return None


def _require_unpadded(
    token: Any, role: str, tokens: Tensor, given: Mask, language: Language
) -> None:
    """Refuse prompts of one length that look padded with a token that may also have a meaning."""
    before, inside, after = _places_of(token, tokens, given)
    counts = torch.stack([before.sum(dim=1), after.sum(dim=1)])
    repeated, uneven = counts.max() > 1, counts.amin(dim=1) < counts.amax(dim=1)
    if language.tokenizer is None:  # a config often names a pad token that is an ordinary one
        padded = repeated and not inside.any()
    else:
        # A chat has end tokens between its turns, but doesn't begin with one.
        on_the_left = uneven[0] and token != language.start
        padded = repeated or on_the_left or (uneven.any() and not inside.any())
    if padded and given.all():
        raise MixlensError(
            f"{int(counts.any(dim=0).sum())} of {len(tokens)} prompts begin or end with the model's "
            f"{role} token {token}, which may be padding or have a meaning: give pad_token={token} "
            "to remove it, or pad_token=-1 to read every token"
        )


Tokens = Tensor | np.ndarray | Sequence[Any]
Data = Task | Batch | Tokens
"""A task, a batch, or tokens as a tensor, an array, or nested and possibly ragged lists."""


def is_data(parameter: inspect.Parameter) -> bool:
    """Whether an analysis's parameter takes prompts or labels, which a command reads from a file."""
    members = {member for member, _ in alternatives(parameter.annotation)}
    return bool(members & {Batch, Sequence[Any]})


def as_batch(
    data: Data | Text | Ids,
    *,
    n_sequences: int = N_SEQUENCES,
    seed: int = 0,
    pad_token: int | None = None,
    labels: Tokens | None = None,
    positions: Positions = None,
    task: Task | None = None,
    bos: bool | None = None,
    language: Language | None = None,
) -> Batch:
    """A task is sampled. Of plain tokens, each position's target is the next token.

    `labels` with one for each prompt need `positions` that name one position of each. Where the
    `task` of plain tokens is known, they are scored as its own sequences are. The model's `language`
    knows its padding and its start token, and whether labels may be a collator's.
    """
    language = data.language if isinstance(data, Text | Ids) else language or Language()
    pads_with_start = pad_token is not None and language.start in (None, pad_token)
    needs_start = bos and not pads_with_start and not isinstance(data, Text)
    if isinstance(data, Text):
        data, bos = data.tokens(bos), pad_token is not None and pad_token == language.start
        pad_token = -1 if pad_token is None else pad_token  # tokenised text has no padding
    data, labels = as_list(data.rows if isinstance(data, Ids) else data), as_list(labels)
    if isinstance(data, Task):
        task = data
        with torch.autocast("cpu", enabled=False):
            data = task.sample(n_sequences, seed=seed)
    if isinstance(data, Batch):
        batch = _on_cpu(data)
        real, width = batch.mask, batch.mask.sum(dim=1)
        if not len(batch) or not torch.equal(real, torch.arange(real.shape[1]) < width[:, None]):
            raise MixlensError("a Batch needs at least one sequence, and padding on the right")
    elif are_real(data):
        if pad_token is not None:
            raise MixlensError(
                "real-valued prompts have no pad token: give a list of unpadded ones"
            )
        batch = real_batch(data)
    else:
        tokens, given = _grid(data, "tokens")
        real = unpadded(tokens, given, pad_token, bos, language)
        batch, width = _next_token_batch(tokens, real), given.sum(dim=1)
    if needs_start:
        _require_started(batch, language.start)
    if task is not None and batch.task is None:
        require_same_kind(batch, task)
        batch = replace(batch, task=task, scored_tokens=batch.scored_tokens or task.scored_tokens)
    if batch.output.real:
        if labels is not None:
            batch = replace(
                batch, targets=real_labels(labels, batch, select(positions, batch.mask))
            )
        return checked_real(batch)
    if labels is None:
        return batch
    chosen = select(positions, batch.mask)
    labels = label_tokens(labels, batch, chosen, language)
    targets, per_token = _label_targets(labels, real, width, chosen)
    targets = F.pad(targets, (0, batch.mask.shape[1] - targets.shape[1]), value=IGNORE)
    targets = _aligned(targets, batch, language) if per_token else targets
    inside = torch.isin(targets, torch.tensor([IGNORE, *(batch.scored_tokens or ())])).all()
    return replace(batch, targets=targets, scored_tokens=batch.scored_tokens if inside else None)


def require_same_kind(batch: Batch, task: Task) -> None:
    if output_of(task).real and batch.targets.ndim != 3:
        raise MixlensError(
            f"this task is real-valued: give floating-point prompts as [prompt, position, "
            f"{task.d_vocab}], or a Batch with targets as [prompt, position, {task.d_vocab_out}]"
        )
    if batch.targets.ndim == 3 and not output_of(task).real:
        raise MixlensError(
            "these prompts are real-valued, but the task predicts tokens: give whole numbers as "
            "[prompt, position], or give the task the attribute output = ml.Gaussian(variance)"
        )
    if batch.tokens.ndim == 3:
        require_tokens(batch.tokens, task.d_vocab)


def scored_by(task: Task, batch: Batch) -> Batch:
    """The batch, with predictions on it read as the task reads its own."""
    require_same_kind(batch, task)
    batch = replace(batch, scored_tokens=tuple(task.scored_tokens))
    return checked_real(replace(batch, task=task)) if batch.output.real else batch


def prompt_numbers(batch: Batch) -> Int[Tensor, "batch"]:
    """A number for each prompt, which equal prompts share."""
    tokens = batch.tokens.reshape(*batch.mask.shape, -1).where(batch.mask[..., None], -1)
    numbers: Tensor = tokens.flatten(1).unique(dim=0, return_inverse=True)[1]
    return numbers


def count_distinct(batch: Batch, most: int) -> int:
    """How many different prompts there are, up to `most`. Those that a task drew all count."""
    if batch.truth is not None or batch.component is not None:
        return min(len(batch), most)
    seen: set[bytes] = set()
    for tokens, real in zip(batch.tokens.numpy(), batch.mask.numpy(), strict=True):
        seen.add(tokens[real].tobytes())
        if len(seen) == most:
            break
    return len(seen)


def _require_started(batch: Batch, start: int | None) -> None:
    if start is None or (batch.tokens[:, 0] != start).any():
        raise MixlensError(
            "bos adds a start token only to text, and these prompts are tokens: put it in front of "
            "them yourself, and leave bos out"
        )


def _on_cpu(batch: Batch) -> Batch:
    """Analyses keep their data on the CPU, and move each chunk to the predictor's device."""
    arrays: dict[str, Any] = {
        name: value.detach().cpu() for name, value in vars(batch).items() if torch.is_tensor(value)
    }
    return replace(batch, **arrays | {"mask": arrays["mask"].bool()})


def _aligned(
    targets: Int[Tensor, "batch pos"], batch: Batch, language: Language
) -> Int[Tensor, "batch pos"]:
    """A Hugging Face collator's labels are the tokens themselves, and its models shift them."""
    labelled = targets != IGNORE
    following = F.pad(batch.tokens.where(batch.mask, IGNORE)[:, 1:], (0, 1), value=IGNORE)
    if (targets != batch.tokens)[labelled].any() or (targets == following)[labelled].all():
        return targets
    several = labelled.sum() > 1
    if language.causal and several:
        return F.pad(targets[:, 1:], (0, 1), value=IGNORE)
    # A model that looks ahead doesn't shift its labels, and a lone one may be equal by chance.
    if language.causal is False or not (several or language.causal):
        return targets
    raise MixlensError(
        "every label equals the token at its own position, as a collator's do: for next tokens leave "
        "the labels out or shift them left by one, and to score each position on its own token give a "
        "Batch with these targets"
    )


def _next_token_batch(tokens: Int[Tensor, "batch pos"], real: Bool[Tensor, "batch pos"]) -> Batch:
    if empty := (~real.any(dim=1)).nonzero().flatten().tolist():
        raise MixlensError(f"prompt {empty[0]} has no tokens but padding: remove it")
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
) -> tuple[Int[Tensor, "batch pos"], bool]:
    """The targets, and whether there was a label for each token."""
    values, given = _grid(labels, "labels")
    if len(values) == 1 and len(real) > 1:
        values, given = values.T, given.T
    if len(values) != len(real):
        raise MixlensError(
            f"there are {len(values)} labels or rows of them for {len(real)} prompts"
        )
    if negative := values[(values < 0) & (values != IGNORE)].tolist():
        raise MixlensError(
            f"label {negative[0]} is below 0: write {IGNORE} for a position to ignore"
        )
    counts = given.sum(dim=1)
    if values.shape[1] == 1:
        if chosen.sum(dim=1).max() > 1:
            raise MixlensError(
                "there is one label for each prompt: say which one position predicts it, with "
                "positions such as 0 or -1"
            )
        return torch.where(chosen, values, IGNORE), False
    # Ragged prompts may have full rows of labels, if those are padded on the right.
    filled = values.shape == real.shape and given.all() and (values[~real] == IGNORE).all()
    if torch.equal(counts, width) or filled:
        return _flush_left(F.pad(values, (0, real.shape[1] - values.shape[1])), real, IGNORE), True
    if (unequal := counts != real.sum(dim=1)).any():
        row = int(unequal.nonzero()[0])
        raise MixlensError(
            f"prompt {row} has {int(width[row])} tokens and {int(counts[row])} labels: "
            "give one for each token, or one for each prompt"
        )
    return torch.where(given, values, IGNORE), True


def _grid(values: Any, name: str) -> tuple[Int[Tensor, "batch pos"], Bool[Tensor, "batch pos"]]:
    """Rows of whole numbers, padded on the right, and which of them were given."""
    if not isinstance(values, Tensor | np.ndarray | list | tuple):
        raise MixlensError(f"{name} must be a tensor, an array or lists, not {values!r:.60}")
    if getattr(values, "ndim", 1) == 0 or not len(values):
        raise MixlensError(f"there are no {name}: give at least one prompt")
    nested = isinstance(as_list(values[0]), list | tuple) or getattr(values[0], "ndim", 0) > 0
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


def describe_data(data: object, batch: Batch) -> dict[str, Any]:
    """What a result records of its data."""
    content = batch.tokens.numpy().tobytes() + batch.targets.numpy().tobytes()
    record = {"n_sequences": len(batch), "digest": hashlib.sha256(content).hexdigest()[:16]}
    if isinstance(data, Text):
        record["start_token"] = data.record(batch.mask.sum(dim=1).tolist())
    if batch.output.real:
        record["output"] = repr(batch.output)
    task = data if isinstance(data, Task) else batch.task
    return record | ({} if task is None else {"task": describe_task(task)})
