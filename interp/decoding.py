"""Continuing prompts with any predictor, greedily or by sampling."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mixlens.errors import MixlensError, require_integer
from mixlens.interp.calling import Caller, Chunk, EditedModel, as_trained
from mixlens.interp.inputs.batches import Tokens, as_batch
from mixlens.interp.inputs.text import tokenised
from mixlens.interp.interventions.experiment import AblatedModel
from mixlens.models.forward.backend import Edits
from mixlens.models.forward.fused import FusedPass
from mixlens.models.forward.hooked import LensBackend, stock_pass
from mixlens.models.forward.kernels.attention import KeyValueCache
from mixlens.models.lens import is_hooked_transformer, transformer_lens
from mixlens.models.precision import full_precision
from mixlens.seeds import stream
from mixlens.signatures import require_valid
from mixlens.tasks.capabilities import Encoded
from mixlens.tasks.output import Categorical
from mixlens.tasks.task import (
    IGNORE,
    Batch,
    Predictor,
    Task,
    require_discrete,
    require_size,
    require_task,
)

_MEMORY_BUDGET = 2**28
# Log-probabilities that are equal may differ by this much in float32.
_TIE = 1e-6


def decode(
    predictor: Predictor,
    prompts: Batch | Tokens,
    *,
    max_new_tokens: int,
    task: Task | None = None,
    sample: bool = False,
    stop: int | None = None,
    allowed: Iterable[int] | None = None,
    until: Callable[[Int[Tensor, "row pos"]], Bool[Tensor, "row"]] | None = None,
    bos: bool | None = None,
    seed: int = 0,
) -> Batch:
    """Each prompt with its continuation. A string also ends when it outgrows a model's context.

    The result is that of calling the predictor on each growing string, so a knockout's `at` counts
    the tokens so far. A causal transformer gets a key-value cache where that changes no result.

    Args:
        predictor: a model, perhaps with a knockout applied, or any function from tokens to logits.
        max_new_tokens: the most tokens that are added to a prompt.
        prompts: a batch, tokens, which may differ in length, or text for a model with a tokenizer.
        task: needed where its inputs are not its outputs, as with transition tokens. Only its
            tokens are then generated, though the model may have more.
        sample: draw each token from the prediction. Otherwise take the likeliest, and draw among
            equally likely ones.
        stop: the output token that ends a string, and is its last.
        allowed: the output tokens to choose among; by default all.
        until: given the strings that have just grown, says which of them end there.
        bos: whether text gets the tokenizer's start token. By default it does if the tokenizer
            itself adds it, or for a TransformerLens model if its `default_prepend_bos` is on.
        seed: keys the draws, together with a prompt's row.

    Returns:
        The whole strings, padded on the right. `targets` has each generated token at the position
        that predicted it, and -100 elsewhere.

    Example:
        >>> model = ml.circuits.induction_model()
        >>> ml.decode(model, [[3, 1, 2, 1]], max_new_tokens=2).tokens.shape
        torch.Size([1, 6])
    """
    require_integer("max_new_tokens", max_new_tokens, 1)
    require_integer("seed", seed, 0)
    require_valid("bos", bos, bool | None)
    if stop is not None:
        require_integer("stop", stop, 0)
    if isinstance(prompts, Task):
        raise MixlensError("decode continues prompts, not a task: give a batch or tokens")
    caller, batch = Caller(predictor), as_batch(tokenised(prompts, predictor), bos=bos)
    require_discrete("decode", batch, "call the model on the prompts to get its predictions")
    codec = task if task is not None and isinstance(require_task(task), Encoded) else None
    choices = _choices(allowed, codec)
    outputs = task.d_vocab_out if task is not None and choices is None else None
    if caller.model is not None and codec is None and caller.backend.cfg.d_vocab:
        _require_readable_outputs(caller.backend.cfg, choices, task)
    next(caller.chunks(batch, batch.mask))  # checks the prompts against the model
    starts = batch.mask.sum(dim=1)
    ends = starts + max_new_tokens
    if caller.model is not None:
        ends = ends.clamp(max=caller.n_ctx + 1)
    width = int(ends.max())
    require_size("the decoded strings", 8 * len(batch) * width)
    # Each row is filled up with its last token, which any predictor of that prompt can read.
    tokens = batch.tokens.gather(1, torch.minimum(torch.arange(width), starts[:, None] - 1))
    targets, stepper = torch.full_like(tokens, IGNORE), Stepper(predictor, caller, width - 1)
    uniform = cache(partial(_uniform, seed, len(batch), int((ends - starts).max())))
    for group in torch.arange(len(batch)).split(stepper.most_rows):
        for length in range(int(starts[group].min()), width):
            going = group[ends[group] > length]
            rows = going[starts[going] <= length]
            if not len(going):
                break
            if not len(rows):
                continue
            predicted = _over(stepper(tokens[:, :length], rows, going)[:, :outputs], choices)
            weights = predicted.exp() if sample else _likeliest(predicted)
            if (weights.count_nonzero(dim=1) > 1).any():
                chosen = _drawn(weights, uniform()[rows, length - starts[rows]])
            else:
                chosen = weights.argmax(dim=1)
            chosen = chosen if choices is None else torch.tensor(choices)[chosen]
            targets[rows, length - 1] = chosen
            tokens[rows, length:] = _as_input(codec, tokens[rows, :length], chosen)[:, None]
            if stop is not None:
                ends[rows[chosen == stop]] = length + 1
            if until is not None:
                ends[rows[until(tokens[rows, : length + 1])]] = length + 1
    width = int(ends.max())
    mask = torch.arange(width) < ends[:, None]
    tokens, targets = tokens[:, :width], targets[:, :width]
    return replace(batch, tokens=tokens, targets=targets, mask=mask, truth=None)


def _choices(allowed: Iterable[int] | None, codec: Any) -> list[int] | None:
    if allowed is None:
        return None if codec is None else sorted(codec.scored_tokens)
    tokens = list(allowed) if isinstance(allowed, Iterable) else []
    if not tokens:
        raise MixlensError(f"allowed must list at least one token, not {allowed!r}")
    for token in tokens:
        require_integer("each of allowed", token, 0)
        if codec is not None and token not in codec.scored_tokens:
            raise MixlensError(f"allowed has {token}, which is no symbol of the task: remove it")
    return sorted({int(token) for token in tokens})


def _require_readable_outputs(cfg: Any, choices: list[int] | None, task: Task | None) -> None:
    sizes = f"the model reads {cfg.d_vocab} tokens and predicts {cfg.d_vocab_out}"
    if cfg.d_vocab_out > cfg.d_vocab and (choices is None or choices[-1] >= cfg.d_vocab):
        raise MixlensError(f"{sizes}: name in allowed those that it can read")
    # A few more inputs are marks such as a start token. Many more are an encoding.
    if 2 * cfg.d_vocab_out <= cfg.d_vocab and task is None and choices is None:
        raise MixlensError(
            f"{sizes}: give the task if its inputs are encoded, as transition tokens are, or else name "
            "in allowed the outputs that it reads as they are"
        )


def _over(logits: Float[Tensor, "row vocab"], choices: list[int] | None) -> Tensor:
    if choices is not None and choices[-1] >= logits.shape[1]:
        raise MixlensError(
            f"token {choices[-1]} is allowed, but the predictor has only {logits.shape[1]} logits"
        )
    return Categorical().normalised(logits.double(), choices)


def _uniform(seed: int, n: int, steps: int) -> Float[Tensor, "batch step"]:
    # A stream for each prompt: neither batching nor the other prompts can change its draws.
    draws = [stream(seed, "decode", row).random(steps) for row in range(n)]
    return torch.from_numpy(np.stack(draws))


def _likeliest(log_probs: Float[Tensor, "row choice"]) -> Float[Tensor, "row choice"]:
    """1 for each of the likeliest choices. Taking the first would favour tokens with low ids."""
    return (log_probs >= log_probs.amax(dim=1, keepdim=True) - _TIE).double()


def _drawn(
    weights: Float[Tensor, "row choice"], uniform: Float[Tensor, "row"]
) -> Int[Tensor, "row"]:
    cumulative = weights.cumsum(dim=1)
    return (cumulative <= uniform[:, None] * cumulative[:, -1:]).sum(dim=1)


def _as_input(codec: Any, before: Int[Tensor, "row pos"], chosen: Int[Tensor, "row"]) -> Tensor:
    """The token that a predictor reads for each chosen output."""
    if codec is None:
        return chosen
    symbols = F.pad(codec.decode(before), (0, 1))
    symbols[:, -1] = (chosen[:, None] == torch.tensor(codec.scored_tokens)).int().argmax(dim=1)
    encoded: Tensor = codec.encode(symbols)
    return encoded[:, -1]


def _ablations(predictor: Any) -> set[str | None]:
    """The kinds of a predictor's edits. None is one that may change as a string grows."""
    if not isinstance(predictor, EditedModel):
        return set()
    if type(predictor) is not AblatedModel:
        return {None}
    removal = predictor.removal
    if removal.at is not None or removal.edges is not None or removal.places:
        return {None}
    return {predictor.replacements.ablation} | _ablations(predictor.base)


class Stepper:
    """Call it with ever longer `tokens`, of at most `longest` positions.

    A predictor may keep a state of its own: its `stepwise(n, longest)` gives a function from the
    tokens so far of `n` strings, and some of their rows, to those rows' next logits.

    Attributes:
        most_rows: how many strings may be under way at a time.
    """

    def __init__(self, predictor: Any, caller: Caller, longest: int) -> None:
        self._predictor, self._caller, self._longest = as_trained(predictor), caller, longest
        backend = None if caller.model is None else caller.backend
        kinds = _ablations(self._predictor)
        # A key-value cache is valid only if a new token changes nothing at earlier positions.
        self._cacheable = (
            isinstance(backend, LensBackend)
            and backend.cfg.attention_dir == "causal"
            and kinds <= {"noise", "zero", "mean"}
            and backend.unmodified
            and (isinstance(backend.fastest, FusedPass) or is_hooked_transformer(backend.model))
        )
        # Draw the noise for many positions at once, which is faster. Means are looked up one
        # position at a time, since the reference may be shorter.
        self._ahead = kinds == {"noise"}
        self._rows, self._read = torch.empty(0, dtype=torch.long), 0
        self._cache: Any = None
        self._edits: tuple[int, Edits] = 0, {}
        self._step = getattr(predictor, "stepwise", None)
        # Such a state may hold a number for each pair of positions.
        self.most_rows = max(1, _MEMORY_BUDGET // (32 * longest**2)) if self._step else 2**30
        if backend is not None:
            cfg = backend.cfg
            width = 4 * cfg.n_layers * cfg.n_heads * cfg.d_head + 2 * (cfg.d_mlp or 0)
            per_row = longest * (width + 3 * cfg.n_heads * longest) + 4 * cfg.d_vocab_out
            self.most_rows = max(1, _MEMORY_BUDGET // (4 * per_row))

    def __call__(
        self, tokens: Int[Tensor, "batch pos"], rows: Int[Tensor, "row"], going: Int[Tensor, "more"]
    ) -> Float[Tensor, "row vocab"]:
        """Logits after the last token of `rows`, which are some of the sorted rows still `going`."""
        length = tokens.shape[1]
        if not torch.isin(going, self._rows).all():
            self._rows, self._cache, self._read, self._edits = going, None, 0, (0, {})
        if self._step is not None:
            self._cache = self._cache or self._step(len(going), self._longest)
            logits: Tensor = self._cache(tokens[self._rows], torch.searchsorted(self._rows, rows))
            return logits
        if not self._cacheable:
            mask = torch.ones(len(rows), length, dtype=torch.bool)
            whole = Batch(tokens[rows], tokens[rows], mask)
            pieces = self._caller.chunks(whole, _last(len(rows), length))
            return torch.cat([self._caller(replace(one, rows=rows[one.rows])) for one in pieces])
        return self._cached(tokens)[torch.searchsorted(self._rows, rows)]

    @torch.no_grad()
    @full_precision()
    def _cached(self, tokens: Tensor) -> Float[Tensor, "row vocab"]:
        backend = self._caller.backend
        assert isinstance(backend, LensBackend)
        model, forward = backend.model, backend.fastest
        new, edits = tokens[self._rows, self._read :].to(self._caller.device), self._window(tokens)
        self._read = tokens.shape[1]
        if isinstance(forward, FusedPass):
            self._cache = self._cache or [KeyValueCache(self._longest) for _ in model.blocks]
            logits = forward(new, _last(*new.shape).to(new.device), edits, past=self._cache)
        else:
            logits = self._hooked(model, new, edits)
        return logits.to("cpu", torch.promote_types(logits.dtype, torch.float32))

    def _hooked(self, model: Any, new: Tensor, edits: Edits) -> Float[Tensor, "row vocab"]:
        if self._cache is None:
            with transformer_lens() as lens:
                start = lens.TransformerLensKeyValueCache.init_cache
                self._cache = start(model.cfg, new.device, len(new))
        last_only = model.unembed.register_forward_pre_hook(lambda _, inputs: (inputs[0][:, -1:],))
        with last_only, stock_pass(model, edits):
            mask = torch.ones_like(new)
            logits: Tensor = model(new, past_kv_cache=self._cache, attention_mask=mask)
        return logits[:, -1]

    def _window(self, tokens: Tensor) -> Edits:
        """The predictor's edits, for the activations of the positions that are not yet read."""
        if not isinstance(self._predictor, EditedModel):
            return {}
        length = tokens.shape[1]
        if length > self._edits[0]:
            reach = min(2 * length, self._longest) if self._ahead else length
            blank = Chunk.whole(torch.zeros(len(self._rows), reach, dtype=torch.long))
            self._edits = reach, self._predictor.edits(replace(blank, rows=self._rows))
        reach = self._edits[0] - self._read
        return {site: partial(_within, edit, reach) for site, edit in self._edits[1].items()}


def _last(n: int, length: int) -> Tensor:
    return (torch.arange(length) == length - 1).expand(n, -1)


def _within(edit: Callable[[Tensor], Tensor], reach: int, x: Tensor) -> Tensor:
    """Apply an edit that expects `reach` positions to the first of them."""
    whole = x.new_zeros(len(x), reach, *x.shape[2:])
    whole[:, : x.shape[1]] = x
    return edit(whole)[:, : x.shape[1]]
