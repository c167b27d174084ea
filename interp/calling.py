"""The one way in which analyses call a predictor: `Caller`, on one `Chunk` of a batch at a time.

A model with heads runs through its `Backend`, which can edit activations. An `EditedModel` is such a
model with edits of its own. Any other predictor is called as a plain `Function`.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from mixlens.errors import MixlensError
from mixlens.interp.inputs.batches import as_batch
from mixlens.models.during_edits import ForwardChanges
from mixlens.models.forward.backend import UNLIMITED, Backend, Edits, Site, Trace
from mixlens.models.forward.dispatch import backend_for
from mixlens.models.forward.modules.probing import close, running, uncompiled
from mixlens.models.forward.modules.wrapping import require_one_sequence
from mixlens.models.forward.patterns import chained
from mixlens.models.lens import has_real_input, is_transformer
from mixlens.models.loading.origin import origin_of
from mixlens.models.precision import Widening, dtype_of, full_precision
from mixlens.tasks.state_tokens import OnTokens
from mixlens.tasks.task import Batch, Predictor

_MEMORY_BUDGET = 2**28
# On a CPU a small model is fastest while a chunk's activations stay in the cache.
_CPU_TOKENS = 2**12
# A plain function may be any model, so it gets few tokens: GPT-2's logits for these take 400 MB.
_PLAIN_TOKENS = 2**11
# A task's own mechanism may loop over positions, so it gets many prompts at once.
_MECHANISM_OUTPUTS = 2**22


@dataclass(frozen=True)
class Chunk:
    """Some `rows` of a batch, and the positions at which logits are wanted.

    `lengths` are those of the whole prompts, of which a causal predictor may get only the start.
    """

    rows: Int[Tensor, "batch"]
    tokens: Int[Tensor, "batch pos"]
    mask: Bool[Tensor, "batch pos"]
    select: Bool[Tensor, "batch pos"]
    lengths: Int[Tensor, "batch"]

    @classmethod
    def whole(cls, tokens: Int[Tensor, "batch pos"]) -> "Chunk":
        """All positions of prompts without padding."""
        every = torch.ones(tokens.shape[:2], dtype=torch.bool)
        return cls(torch.arange(len(tokens)), tokens, every, every, every.sum(dim=1))

    def take(self, values: Tensor) -> Tensor:
        """Of an array `[batch, pos, ...]` over the whole batch, the entries at the selection."""
        rows, positions = self.places()
        return values[rows, positions]

    def places(self) -> tuple[Int[Tensor, "selected"], Int[Tensor, "selected"]]:
        """The row in the whole batch and the position of each selected entry."""
        rows, positions = self.select.nonzero(as_tuple=True)
        return self.rows[rows], positions


class Caller:
    """A predictor, made ready to be called many times.

    `floats_per_token` is the memory that the edits of its calls will take; any amount leaves room
    for attention patterns. Logits are returned on the device `onto`. A task's own mechanism runs
    there too; any other function runs on the CPU.
    """

    def __init__(
        self,
        predictor: Predictor,
        *,
        floats_per_token: int = 0,
        onto: torch.device | str = "cpu",
    ) -> None:
        if not callable(predictor):
            raise MixlensError(
                f"expected a model or a function from tokens to logits, not {predictor!r:.60}"
            )
        self._predictor = predictor = as_trained(predictor)
        own = predictor.floats_per_token if isinstance(predictor, EditedModel) else 0
        self._floats_per_token = floats_per_token + own
        model: Any = predictor.model if isinstance(predictor, EditedModel) else predictor
        self._backend: Backend | None = None
        try:
            self._backend = backend_for(model)
        except MixlensError as error:  # it is still a predictor, whose heads can't be reached
            require_one_sequence(model)
            self._no_backend, self._function = str(error), Function(predictor)
        self.model = None if self._backend is None else model
        module = isinstance(model, torch.nn.Module)
        self.onto, self._portable = onto, isinstance(predictor, OnTokens)
        self._function_tokens = _PLAIN_TOKENS
        if isinstance(predictor, OnTokens):
            self._function_tokens = _MECHANISM_OUTPUTS // predictor.state_tokens.numbers_kept
        of_function = onto if self._portable else "cpu"
        self.device = next(model.parameters(), torch.empty(0)).device if module else of_function

    @property
    def backend(self) -> Backend:
        """For an analysis of heads. A predictor that has none is refused, with the reason."""
        if self._backend is None:
            raise MixlensError(self._no_backend)
        return self._backend

    @property
    def n_ctx(self) -> int:
        """The longest prompt that the predictor itself takes, as far as is known."""
        edited = isinstance(self._predictor, EditedModel)
        if self._backend is None or (self._backend.extrapolates and not edited):
            return UNLIMITED
        return int(self._backend.cfg.n_ctx)

    def _may_cut(self, batch: Batch, needed: Int[Tensor, "batch"]) -> bool:
        if self._backend is None:
            return bool(getattr(self._predictor, "causal", False))
        length, row = batch.mask.sum(dim=1).max(dim=0)
        return self._backend.may_cut(batch.tokens[row, :length], needed)

    def chunks(
        self, batch: Batch, select: Bool[Tensor, "batch pos"], batch_size: int | None = None
    ) -> Iterator[Chunk]:
        """The rows with a selected position, longest first, within the memory budget.

        A causal predictor reads no further than it must. Any other gets rows of equal length, so
        that no padding can reach it.
        """
        self._check(batch)
        ends = torch.arange(1, select.shape[1] + 1)
        causal = self._may_cut(batch, (select * ends).amax(dim=1))
        needed = ((select if causal else batch.mask) * ends).amax(dim=1) * select.any(dim=1)
        lengths, order = needed.sort(descending=True, stable=True)
        start, most = 0, int(select.sum(dim=1).max())
        while start < len(order) and (length := int(lengths[start])):
            stop = start + (batch_size or self._rows_that_fit(length, most if causal else length))
            fits = lengths[start:stop] > 0 if causal else lengths[start:stop] == length
            rows = order[start:stop][fits]
            arrays = (array[rows, :length] for array in (batch.tokens, batch.mask, select))
            yield Chunk(rows, *arrays, batch.mask[rows].sum(dim=1))  # type: ignore[call-arg]
            start += len(rows)

    @torch.no_grad()
    def __call__(
        self, chunk: Chunk, edits: Edits | None = None, trace: Trace | None = None
    ) -> Float[Tensor, "selected vocab"]:
        """Logits on `onto`. `edits` follow the predictor's own; `Backend` explains `trace`."""
        return self.differentiable(chunk, edits, trace)

    def differentiable(
        self, chunk: Chunk, edits: Edits | None = None, trace: Trace | None = None
    ) -> Float[Tensor, "selected vocab"]:
        """The same logits, through which gradients flow back into the edits."""
        tokens, select = chunk.tokens.to(self.device), chunk.select.to(self.device)
        if self.model is None:
            logits = self._function(tokens)
            whole = type(logits) is Tensor and chunk.select.all()  # a subclass may be lazy
            logits = logits.flatten(0, 1) if whole else logits[chunk.select]
        else:
            if self.backend.extrapolates and (edits or trace is not None):
                self.backend.require_length(int(chunk.lengths.max()))
            if isinstance(self._predictor, EditedModel):
                edits, trace = chained(self._predictor.edits(chunk), edits or {}), None
            # A `LensBackend` for our model or TransformerLens's, and else a `ModuleBackend`.
            logits = self.backend(tokens, select, edits, trace)
        return logits.to(self.onto, torch.promote_types(logits.dtype, torch.float32))

    def recorded(self, chunk: Chunk, sites: Iterable[Site]) -> tuple[Tensor, Trace]:
        """A chunk's logits, and its activations at `sites`."""
        activations: Trace = {}
        readers: Edits = {site: partial(activations.setdefault, site) for site in sites}
        return self(chunk, readers), activations

    def activations(self, batch: Batch, sites: Iterable[Site]) -> Iterator[tuple[Chunk, Trace]]:
        """The activations at `sites`, chunk by chunk, at every real position."""
        lengths, wanted = batch.mask.sum(dim=1, keepdim=True), list(sites)
        for chunk in self.chunks(batch, torch.arange(batch.mask.shape[1]) == lengths - 1):
            yield chunk, self.recorded(chunk, wanted)[1]

    def again(self, batch: Batch, chunk: Chunk) -> Float[Tensor, "selected vocab"]:
        """Logits for a chunk that another predictor cut, perhaps shorter or with padding."""
        part = batch[chunk.rows]
        select = F.pad(chunk.select, (0, part.mask.shape[1] - chunk.select.shape[1]))
        pieces = list(self.chunks(part, select))
        logits = torch.cat([self(replace(piece, rows=chunk.rows[piece.rows])) for piece in pieces])
        return logits[torch.cat([piece.places()[0] for piece in pieces]).argsort(stable=True)]

    def _check(self, batch: Batch) -> None:
        if self.model is None:
            return
        cfg, longest = self.backend.cfg, int(batch.mask.sum(dim=1).max())
        if longest > self.n_ctx:
            self.backend.require_length(longest)
        real, given = batch.tokens.is_floating_point(), list(batch.tokens.shape)
        if has_real_input(self.model) and (not real or given[2:] != [cfg.d_vocab]):
            raise MixlensError(
                f"this model reads real numbers as [prompt, position, {cfg.d_vocab}], but the prompts "
                f"are {batch.tokens.dtype} of the shape {given}: give data of its own task"
            )
        if real and cfg.d_vocab and self.backend.unmodified and not has_real_input(self.model):
            raise MixlensError(
                "this model reads discrete tokens, but the prompts are real-valued: give data of its "
                "own task"
            )
        if real:
            return
        if cfg.d_vocab is None:
            if batch.tokens.min() < 0:
                raise MixlensError(
                    f"token {int(batch.tokens.min())} is negative: tokens count from 0"
                )
            return
        outside = batch.tokens[(batch.tokens < 0) | (batch.tokens >= cfg.d_vocab)]
        if len(outside):
            raise MixlensError(
                f"token {int(outside[0])} is outside the model's vocabulary of {cfg.d_vocab} "
                f"(0 to {cfg.d_vocab - 1})"
            )

    def _rows_that_fit(self, length: int, selected: int) -> int:
        on_cpu = torch.device(self.device).type == "cpu"
        if self.model is None:
            return max(1, self._function_tokens // length)
        cfg, extra = self.backend.cfg, self._floats_per_token
        per_token = extra + self.backend.floats_per_token(length, edited=extra > 0)
        rows = _MEMORY_BUDGET // (4 * (length * per_token + 4 * selected * cfg.d_vocab_out))
        return int(max(1, min(rows, _CPU_TOKENS // length) if on_cpu else 4 * rows))


class EditedModel:
    """A model with activations replaced: a predictor that also needs to know a chunk's rows."""

    model: Any
    floats_per_token = 0
    """The memory that its edits take, beyond that of the forward pass."""

    def edits(self, chunk: Chunk) -> Edits:
        raise NotImplementedError

    def __call__(self, tokens: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos vocab"]:
        batch, caller = as_batch(tokens), Caller(self)
        if not batch.mask.all():
            raise MixlensError("these prompts differ in length: give them to an analysis instead")
        logits = [caller(chunk) for chunk in caller.chunks(batch, batch.mask)]
        joined: Tensor = torch.cat(logits).unflatten(0, batch.mask.shape)
        return joined.to(caller.device)


class _AsTrained(EditedModel):
    """A checkpoint under the clamps and knockouts of its training. Its noise is one fixed draw."""

    def __init__(self, model: Any) -> None:
        backend, self._active = backend_for(model), origin_of(model).active
        self.model, self._device = model, backend.device
        self._changes = ForwardChanges(self._active, backend.cfg, [0], self._device)

    def edits(self, chunk: Chunk) -> Edits:
        tokens, rows = chunk.tokens.to(self._device), chunk.rows.to(self._device)
        return self._changes.edits(tokens, rows[None], rows.new_zeros(()))

    def __repr__(self) -> str:
        return f"a transformer with {' and '.join(each.label() for each in self._active)}"


def as_trained(predictor: Any) -> Any:
    """The predictor itself, unless it is a checkpoint that was trained under interventions."""
    trained_under = is_transformer(predictor) and origin_of(predictor).active
    return _AsTrained(predictor) if trained_under else predictor


class LayeredModel(EditedModel):
    """`own_edits` on top of a model that may itself be edited."""

    def __init__(self, base: Any, name: str) -> None:
        base = as_trained(base)
        self.base = base if isinstance(base, EditedModel) else None
        self.model, self._name = base if self.base is None else base.model, name

    def own_edits(self, chunk: Chunk) -> Edits:
        raise NotImplementedError

    def edits(self, chunk: Chunk) -> Edits:
        own = self.own_edits(chunk)
        return own if self.base is None else chained(self.base.edits(chunk), own)

    def __repr__(self) -> str:
        return f"{self._name} on {self.base or f'a {type(self.model).__name__}'}"


_TRIAL_ROWS = 2


def is_ours(predictor: object) -> bool:
    """Whether it is a mechanism of a built-in task, which is known to be causal and not random."""
    owner = getattr(predictor, "__self__", predictor)
    return type(owner).__module__.startswith("mixlens.tasks.")


class Function:
    """A predictor without a backend, whose output is checked.

    Before its first call, a user's predictor is tried twice on the same few prompts.
    That shows whether it is random, and whether it runs a model of half precision.
    """

    def __init__(self, predictor: Predictor) -> None:
        self._predictor, self._tried, self._widens = predictor, is_ours(predictor), False

    def __call__(self, tokens: Shaped[Tensor, "batch pos ..."]) -> Float[Tensor, "batch pos vocab"]:
        if not self._tried:
            self._try(tokens[:_TRIAL_ROWS])
        return _checked(self._output(tokens, Widening() if self._widens else None), tokens)

    def _output(self, tokens: Tensor, widening: Widening | None) -> Any:
        with full_precision(), ExitStack() as stack:
            module = self._predictor
            if isinstance(module, torch.nn.Module):
                tokens = tokens.to(dtype_of(module)) if tokens.is_floating_point() else tokens
                stack.enter_context(running(module))
            elif widening is not None:
                stack.enter_context(uncompiled())
                stack.enter_context(widening)
            output = self._predictor(tokens.clone())
        logits = _logits_in(output, tokens)
        return torch.as_tensor(logits) if hasattr(logits, "__array__") else logits

    def _try(self, tokens: Tensor) -> None:
        widening = Widening()
        first, second = (self._output(tokens, widening) for _ in range(2))
        if isinstance(first, Tensor) and not close(first, second, torch.float32):
            raise MixlensError(
                "this predictor gave different outputs in two calls on the same prompts: if it calls "
                "a model with dropout, call model.eval() first or give the model itself, and seed "
                "any other randomness anew in each call"
            )
        self._tried, self._widens = True, widening.saw_half_weights


def _logits_in(output: Any, tokens: Tensor) -> Any:
    """By their name; or of a tuple such as (logits, loss), the only entry that has their shape."""
    if isinstance(output, Mapping):
        return output.get("logits", output)
    if type(output) is not tuple:
        return getattr(output, "logits", output)
    fitting = [x for x in output if isinstance(x, Tensor) and x.shape[:-1] == tokens.shape[:2]]
    return fitting[0] if len(fitting) == 1 else output


def _checked(logits: Any, tokens: Tensor) -> Tensor:
    if not isinstance(logits, Tensor) or logits.ndim != 3 or logits.shape[:2] != tokens.shape[:2]:
        returned = list(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
        wanted = "logits [batch, pos, vocab]" if tokens.ndim == 2 else "outputs [batch, pos, out]"
        raise MixlensError(
            f"a predictor must map tokens {list(tokens.shape)} to {wanted}, "
            f"but this one returned {returned}"
        )
    return logits
