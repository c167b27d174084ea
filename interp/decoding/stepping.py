"""The next token's logits for strings that grow: computed afresh, or from a key-value cache."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mixlens.interp.interventions.experiment import AblatedModel
from mixlens.interp.predictors.calling import Caller, Chunk, EditedModel, as_trained
from mixlens.models.forward.fused import FusedPass
from mixlens.models.forward.hooked import stock_pass
from mixlens.models.forward.kernels.cache import KeyValueCache
from mixlens.models.forward.lens_backend import LensBackend
from mixlens.models.forward.sites import Edits
from mixlens.models.lens import transformer_lens
from mixlens.models.precision import full_precision
from mixlens.tasks.task import Batch

_MEMORY_BUDGET = 2**28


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
            and backend.unhooked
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
        with last_only, stock_pass(model, {s.hook_name: f for s, f in edits.items()}):
            mask = torch.ones_like(new)
            logits: Tensor = model(new, past_kv_cache=self._cache, attention_mask=mask)
        return logits[:, -1]

    def _window(self, tokens: Tensor) -> Edits:
        """The predictor's edits, for the activations of the positions that are not yet read."""
        if not isinstance(self._predictor, EditedModel):
            return {}
        if (length := tokens.shape[1]) > self._edits[0]:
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
