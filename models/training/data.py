"""The batches of a stack of runs, what they cost, and the pieces that they are cut into."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from mixlens.errors import MixlensError
from mixlens.models.config import ModelConfig, TrainConfig, lens_fields
from mixlens.models.during_edits import uniform
from mixlens.models.training.stack import Training
from mixlens.seeds import derive_seed
from mixlens.tasks.capabilities import require_device_sampled
from mixlens.tasks.output import is_real, output_of
from mixlens.tasks.sampling import on_host, rows_that_fit, unchecked
from mixlens.tasks.task import IGNORE, Batch, Task, require_size, require_tokens

MAX_PARAMETERS = 10**9
MAX_LAYERS = 1024
BLOCK_STEPS = 8
"""The batches of at least this many steps are drawn at once."""


def parameter_count(task: Task, model: ModelConfig) -> int:
    """The entries of the matrices."""
    cfg = lens_fields(model, task)
    positions = 0 if model.positional_embedding_type == "rotary" else cfg["n_ctx"]
    embeddings = model.d_model * (cfg["d_vocab"] + cfg["d_vocab_out"] + positions)
    return int(model.n_layers * _block_parameters(task, model) + embeddings)


def step_flops(task: Task, model: ModelConfig, recipe: TrainConfig) -> float:
    """Floating-point operations of one step's matrix products, with attention counted in full."""
    cfg = lens_fields(model, task)
    attention = 2 * task.length * model.n_heads * cfg["d_head"]
    per_token = model.n_layers * (_block_parameters(task, model) + attention)
    per_token += model.d_model * cfg["d_vocab_out"]
    return float(6 * recipe.batch_size * task.length * per_token)


def training_bytes(task: Task, model: ModelConfig, recipe: TrainConfig) -> int:
    """A rough estimate of the GPU memory that one run of a stack takes.

    In compiled bfloat16 it gives what a prototype took on an H100: 0.4 GB at the Markov paper's
    shape and 5 MB at the demo's. Without compilation and in single precision more is kept.
    """
    cfg = lens_fields(model, task)
    width = max(model.d_model, model.n_heads * cfg["d_head"])
    per_layer = 24 * width + (0 if model.attn_only else 6 * cfg["d_mlp"])
    per_layer *= (1 if recipe.precision == "bfloat16" else 2) * (1 if recipe.compile else 2)
    if cfg["d_head"] % 8:  # torch may then keep the attention patterns
        per_layer += 8 * model.n_heads * task.length
    per_token = model.n_layers * per_layer + 16 * cfg["d_vocab_out"]
    # Weights, gradients and two moments, in single precision.
    return int(recipe.batch_size * task.length * per_token + 16 * parameter_count(task, model))


def _block_parameters(task: Task, model: ModelConfig) -> int:
    cfg = lens_fields(model, task)
    mlp = 0 if model.attn_only else 2 * cfg["d_mlp"]
    return int(model.d_model * (4 * model.n_heads * cfg["d_head"] + mlp))


def require_fits(task: Task, model: ModelConfig, recipe: TrainConfig) -> None:
    if model.n_layers > MAX_LAYERS:
        raise MixlensError(f"model.n_layers is past the limit of {MAX_LAYERS}: lower it")
    if (count := parameter_count(task, model)) > MAX_PARAMETERS:
        raise MixlensError(
            f"the model has {count:,} parameters, past the limit of {MAX_PARAMETERS:,}: "
            "lower model.d_model, d_mlp, d_vocab, n_ctx or n_layers"
        )
    width = max(task.d_vocab_out, task.d_vocab if is_real(task) else 0)
    elements = BLOCK_STEPS * recipe.batch_size * task.length * width
    require_size(f"{BLOCK_STEPS} batches of train.batch_size × task.length × vocabulary", elements)


# The host draws this many tokens of a run at once. Its stream of sequences depends on the number.
_BLOCK_TOKENS = 2**16
# The device's stream doesn't depend on the size of a block, so these only bound time and memory.
_MAX_BLOCK_STEPS = 1024
_HOST_BLOCK_BYTES, _DEVICE_BLOCK_BYTES = 2**27, 2**31


@dataclass(frozen=True)
class Examples:
    """One step's batches, padded to the task's length.

    `wanted` is the distribution or the mean to predict, and zero where no loss is counted.
    """

    tokens: Shaped[Tensor, "run batch pos ..."]
    wanted: Float[Tensor, "run batch pos vocab"]
    counted: Bool[Tensor, "run batch pos"]


def require_stream(task: Task, recipe: TrainConfig) -> None:
    """Refuse a task that can't give the recipe's stream. A few sequences are tried on the CPU."""
    if recipe.stream == "device":
        _from_counters(task, recipe.seed, range(16), torch.device("cpu"))


class Feed:
    """Draws a block of many steps at once, which spreads the cost of the samplers' launches.

    A block holds tokens and targets in the smallest type that fits, and any exact targets. Nothing
    here waits for a GPU, except the first copy of each of a task's tables.
    """

    def __init__(self, runs: Sequence[Training], device: torch.device) -> None:
        self._runs, self._device = runs, device
        task, self._recipe = runs[0].task, runs[0].recipe
        self._shape = len(runs), self._recipe.batch_size, task.length
        self._output, self._real = output_of(task), is_real(task)
        self._vectors = _vector_shapes(task)
        small = torch.int8 if max(task.d_vocab, task.d_vocab_out) <= 128 else torch.int32
        self._dtype = torch.float32 if self._real else small
        self._vocab = torch.arange(task.d_vocab_out, dtype=self._dtype, device=device)
        scored = [torch.tensor(run.task.scored_tokens) for run in runs]
        every = torch.arange(task.d_vocab_out)
        self._scored = torch.stack([torch.isin(every, each) for each in scored]).to(device)
        self._block_steps = self._steps_in_a_block()
        self._steps, self._block = range(0), list[Tensor]()

    def examples(self, step: int) -> Examples:
        """The batches of the update that leads to `step`."""
        if step not in self._steps:
            self._steps, self._block = range(0), []  # free the last block first
            steps = self._block_of(step)
            self._steps, self._block = steps, self._draw_block(steps)
        tokens, targets, *exact = (array[step - self._steps.start] for array in self._block)
        counted = self._output.has_target(targets)
        if self._real:
            means = exact[0] if exact else targets
            return Examples(tokens, means.where(counted[..., None], 0), counted)
        wanted = exact[0] if exact else (targets[..., None] == self._vocab).float()
        return Examples(tokens.long(), wanted, counted)

    def _steps_in_a_block(self) -> int:
        n_runs, batch_size, length = self._shape
        tokens, vocab = batch_size * length, len(self._vocab)
        steps = max(BLOCK_STEPS, _BLOCK_TOKENS // tokens)
        if self._recipe.stream == "host":
            return steps
        budget, numbers = _HOST_BLOCK_BYTES, sum(map(math.prod, self._vectors))
        if not on_host(self._device):
            widest = tokens * max(8, vocab, numbers)
            steps = min(_MAX_BLOCK_STEPS, rows_that_fit(self._device, widest))
            budget = _DEVICE_BLOCK_BYTES
        token_bytes = numbers * self._dtype.itemsize + 4 * vocab * (self._recipe.targets == "exact")
        return max(1, min(steps, budget // (n_runs * tokens * token_bytes)))

    def _block_of(self, step: int) -> range:
        first = step - (step - 1) % self._block_steps
        stop, last = first + self._block_steps, max(run.recipe.steps for run in self._runs)
        # On a CPU blocks are small. They stay whole, so that an extended run rounds the same way.
        if self._recipe.stream == "device" and not on_host(self._device) and step <= last:
            stop = min(stop, last + 1)
        return range(first, stop)

    def _draw_block(self, steps: range) -> list[Tensor]:
        """Tokens, targets and perhaps exact targets, each `[step, run, batch, pos, ...]`."""
        drawn_on = torch.device("cpu") if self._recipe.stream == "host" else self._device
        pinned = drawn_on.type == "cpu" and self._device.type == "cuda"
        shape, no_target = (len(steps), *self._shape), torch.nan if self._real else IGNORE
        sizes = [math.prod(shape + vector) for vector in self._vectors]

        def views(flat: Tensor) -> list[Tensor]:
            parts = zip(flat.split(sizes), self._vectors, strict=True)
            return [part.view(shape + vector) for part, vector in parts]

        both = torch.zeros(sum(sizes), dtype=self._dtype, device=drawn_on, pin_memory=pinned)
        pairs = views(both)
        pairs[1].fill_(no_target)
        widths = []
        for index, run in enumerate(self._runs):
            batch = self._sample(run, steps)
            widths.append(width := batch.tokens.shape[1])
            mask = batch.mask[..., None] if self._real else batch.mask
            # Real padding may hold anything, and 0 · NaN would reach the gradient.
            inputs = batch.tokens.where(mask, 0) if self._real else batch.tokens
            arrays = inputs, batch.targets.where(mask, no_target)
            for place, array in zip(pairs, arrays, strict=True):
                place[:, index, :, :width].copy_(array.unflatten(0, (len(steps), -1)))
        tokens, targets = views(both.to(self._device, non_blocking=pinned))
        if self._recipe.targets != "exact":
            return [tokens, targets]
        exact = tokens.new_zeros((*shape, len(self._vocab)), dtype=torch.float32)
        for index, width in enumerate(widths):
            own = slice(None), index, slice(None), slice(width)
            if self._real:
                exact[own] = self._bayes(index, tokens[own])
            else:
                exact[own] = self._exact_targets(index, tokens[own].long(), targets[own])
        return [tokens, targets, exact]

    def _sample(self, run: Training, steps: range) -> Batch:
        size, seed = run.recipe.batch_size, run.recipe.seed
        rows = range((steps.start - 1) * size, (steps.stop - 1) * size)
        if run.recipe.stream == "device":
            return _from_counters(run.task, seed, rows, self._device)
        seed = derive_seed(seed, "batches", (steps.start - 1) // self._block_steps)
        return _checked(run.task, run.task.sample(len(rows), seed=seed))

    def _bayes(self, run: int, tokens: Shaped[Tensor, "step batch pos ..."]) -> Tensor:
        with nullcontext() if on_host(self._device) else unchecked():
            predicted = self._runs[run].task.bayes(tokens.flatten(0, 1))
        return torch.unflatten(predicted, 0, tokens.shape[:2])

    def _exact_targets(
        self,
        run: int,
        tokens: Int[Tensor, "step batch pos"],
        targets: Int[Tensor, "step batch pos"],
    ) -> Float[Tensor, "step batch pos vocab"]:
        # Bayes is a distribution over the scored tokens. Where another comes next (the end of
        # a coin sequence) the sampled token stays, which keeps the gradient unbiased.
        scored = self._scored[run][targets.clamp(min=0).long()] & (targets != IGNORE)
        host, logits = on_host(self._device), self._bayes(run, tokens)
        # On a CPU exp is faster than softmax, and is enough if the task gives log-probabilities.
        if not host or (((bayes := logits.exp()).sum(dim=-1) - 1).abs().gt(1e-3) & scored).any():
            bayes = logits.softmax(dim=-1)
        return torch.where(scored[..., None], bayes.float(), targets[..., None] == self._vocab)


def _from_counters(task: Task, seed: int, rows: range, device: torch.device) -> Batch:
    """These sequences of the endless list that `seed` defines."""
    sampler = require_device_sampled(task)
    count = sampler.n_uniforms
    counters = torch.arange(rows.start * count, rows.stop * count, device=device)
    batch = sampler.sample_from(uniform(derive_seed(seed, "sequences"), counters).view(-1, count))
    if batch.tokens.shape != (shape := (len(rows), task.length, *_vector_shapes(task)[0])):
        raise MixlensError(
            f"{type(task).__name__}.sample_from returned tokens of shape "
            f"{list(batch.tokens.shape)}, not {list(shape)}: pad them to the task's length"
        )
    return _checked(task, batch) if on_host(device) else batch


def _vector_shapes(task: Task) -> list[tuple[int, ...]]:
    """The shapes of one token and of one target."""
    return [(task.d_vocab,), (task.d_vocab_out,)] if is_real(task) else [(), ()]


def _checked(task: Task, batch: Batch) -> Batch:
    actual = [list(array.shape) for array in (batch.tokens, batch.targets)]
    if actual != (needed := [[*batch.mask.shape, *shape] for shape in _vector_shapes(task)]):
        raise MixlensError(
            f"{type(task).__name__} drew tokens and targets of the shapes {actual}, not {needed}: "
            "real ones have a last axis, and their task has the attribute output = ml.Gaussian()"
        )
    if is_real(task):
        return batch
    # In a block's small type, a token outside the vocabulary could pass for another.
    require_tokens(batch.tokens * batch.mask, task.d_vocab)
    require_tokens(batch.targets * (batch.mask & (batch.targets != IGNORE)), task.d_vocab_out)
    return batch


class Piece(NamedTuple):
    """`rows` are places in the batch. `shapes` has each run's own numbers of rows and positions,
    which are those that it would have alone: the rest is padding."""

    tokens: Shaped[Tensor, "run row pos ..."]
    wanted: Float[Tensor, "run row pos vocab"]
    counted: Bool[Tensor, "run row pos"]
    rows: Int[Tensor, "#run row"]
    shapes: list[tuple[int, int]]


def by_rows(examples: Examples, size: int) -> Iterator[Piece]:
    """Pieces of about `size` tokens for each run, whose shapes don't depend on the data."""
    runs, batch, length = examples.counted.shape
    rows, count = torch.arange(batch, device=examples.tokens.device)[None], max(1, size // length)
    whole = examples.tokens, examples.wanted, examples.counted, rows
    for tokens, wanted, counted, places in zip(*(x.split(count, 1) for x in whole), strict=True):
        yield Piece(tokens, wanted, counted, places, [(places.shape[1], length)] * runs)


def by_length(examples: Examples, size: int) -> Iterator[Piece]:
    """The same with rows of similar length together, so that little padding is computed."""
    if examples.counted[..., -1].all():
        yield from by_rows(examples, size)
        return
    (runs, batch, longest), device = examples.counted.shape, examples.tokens.device
    ends = examples.counted * torch.arange(1, longest + 1, device=device)
    lengths, order = ends.amax(dim=2).sort(descending=True, stable=True)
    run = torch.arange(runs, device=device)[:, None]
    each_run = (_cuts(own, size) for own in lengths.tolist())
    for cuts in itertools.zip_longest(*each_run, fillvalue=(0, 0, 0)):
        _, count, length = map(max, zip(*cuts, strict=True))
        starts, counts, _ = torch.tensor(cuts, device=device).T[..., None]
        places = torch.arange(count, device=device)
        rows = order.gather(1, (starts + places).clamp(max=batch - 1))
        chosen = run, rows, slice(length)
        counted = examples.counted[chosen] & (places < counts)[..., None]
        wanted = examples.wanted[chosen] * counted[..., None]
        yield Piece(examples.tokens[chosen], wanted, counted, rows, [cut[1:] for cut in cuts])


def _cuts(lengths: list[int], size: int) -> Iterator[tuple[int, int, int]]:
    """The first row, the number of rows and the length of each piece of rows sorted by length."""
    start = 0
    while start < len(lengths) and (length := lengths[start]):
        count = min(max(1, size // length), len(lengths) - start)
        yield start, count, length
        start += count
