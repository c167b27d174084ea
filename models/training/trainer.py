"""A stack of runs in training: their weights, their optimiser, and one step.

`Trainer.step` is the place to start. On a GPU the step is recorded as a CUDA graph and replayed.
"""

import gc
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import partial

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mixlens.errors import MixlensError, MixlensWarning, first_line
from mixlens.memory import exhausted_memory
from mixlens.models.during import forward_changes, interventions
from mixlens.models.during_edits import ForwardChanges, bits, uniform
from mixlens.models.forward.backend import Edits, Site
from mixlens.models.forward.fused import FusedPass
from mixlens.models.forward.kernels.native import kernel
from mixlens.models.forward.patterns import chained
from mixlens.models.precision import matmul_precision, task_device
from mixlens.models.training import data
from mixlens.models.training.data import Examples, Feed, Piece
from mixlens.models.training.optimiser import Optimiser, frozen_in, missed_before
from mixlens.models.training.stack import Training, initial_model, stack_key
from mixlens.seeds import derive_seed
from mixlens.tasks.output import output_of

Step = Callable[..., Tensor]
Recorder = Callable[[Callable[[], object], torch.device], Callable[[], object]]
"""Records the operations of a function, and returns what repeats them on the same memory."""

_WARM_UP_STEPS = 3


def free_gpu_memory() -> None:
    """Give back what finished trainers took. Each refers to itself, so it must be collected."""
    if torch.cuda.is_initialized():
        gc.collect()
        # After a failed capture, some versions of torch refuse this for the rest of the process.
        with suppress(RuntimeError):
            torch.cuda.empty_cache()


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def cuda_graph(function: Callable[[], object], device: torch.device) -> Callable[[], object]:
    free_gpu_memory()  # an earlier graph that is collected during this capture would break it
    with torch.cuda.device(device):
        # Compiling, and the libraries' set-up on first use, must be over before the capture.
        current, side = torch.cuda.current_stream(), torch.cuda.Stream()
        side.wait_stream(current)
        try:
            with torch.cuda.stream(side):
                for _ in range(_WARM_UP_STEPS):
                    function()
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
                function()
        finally:
            # A capture that fails leaves its own stream current.
            torch.cuda.set_stream(current)
            current.wait_stream(side)
    return graph.replay


def captured(
    step: Step, example: Sequence[Tensor], state: Sequence[Tensor], record: Recorder
) -> Step:
    """A replay of `step`, or with a warning `step` itself if it can't be recorded.

    `step` takes tensors shaped as those of `example`, changes `state` in place, and returns each
    run's loss. Recording leaves `state` as it was.
    """
    inputs, before = ([array.clone() for array in arrays] for arrays in (example, state))
    losses = state[0].new_empty(len(state[0]))
    try:
        replay = record(lambda: losses.copy_(step(*inputs)), losses.device)
    except RuntimeError as error:
        warnings.warn(
            f"The training step could not be captured as a CUDA graph ({first_line(error)}). "
            "Training goes on with the plain step, which is slower and gives the same runs up to "
            "rounding.",
            MixlensWarning,
            stacklevel=1,
        )
        return step
    finally:
        for array, old in zip(state, before, strict=True):
            array.copy_(old)

    def replayed(*arrays: Tensor) -> Tensor:
        for own, array in zip(inputs, arrays, strict=True):
            own.copy_(array)
        replay()
        return losses.clone()

    return replayed


class Dropout:
    """On the embeddings and on each attention and MLP output.

    The host stream draws from a generator that is seeded at each step. The device stream computes
    each entry from its place and the step, and so can be compiled and captured.
    """

    def __init__(self, runs: Sequence[Training], device: torch.device) -> None:
        recipe, layers = runs[0].recipe, range(runs[0].model.n_layers)
        self.uses_generators = bool(recipe.dropout) and recipe.stream == "host"
        self._rate, self._length, self._device = recipe.dropout, runs[0].task.length, device
        self._seeds = [run.recipe.seed for run in runs]
        self._keys = torch.tensor([derive_seed(s, "dropout") for s in self._seeds], device=device)
        outputs = [Site(kind, layer) for layer in layers for kind in ("attn_out", "mlp_out")]
        self._sites = [Site("resid_pre", 0), *outputs] if recipe.dropout else []
        self._site_numbers = torch.arange(len(self._sites), device=device)[:, None]
        self._generators: list[torch.Generator] = []

    def begin(self, step: int) -> None:
        if self.uses_generators:
            seeds = (derive_seed(seed, "dropout", step) for seed in self._seeds)
            self._generators = [torch.Generator(self._device).manual_seed(seed) for seed in seeds]

    def edits(self, piece: Piece, step: Int[Tensor, ""]) -> Edits:
        if self.uses_generators or not self._sites:
            return dict.fromkeys(self._sites, partial(self._generated, piece.shapes))
        keys = bits(bits(self._keys, step), self._site_numbers)
        drops = [partial(self._computed, key, piece.rows) for key in keys.unbind()]
        return dict(zip(self._sites, drops, strict=True))

    def _generated(
        self, shapes: list[tuple[int, int]], x: Float[Tensor, "rows pos d_model"]
    ) -> Tensor:
        drawn = torch.zeros(x.shape, device=x.device)
        each_run = zip(drawn.chunk(len(shapes)), shapes, self._generators, strict=True)
        for own, (count, length), generator in each_run:
            shape = count, length, x.shape[-1]
            own[:count, :length] = torch.rand(shape, generator=generator, device=x.device)
        return x * drawn.ge_(self._rate).div_(1 - self._rate)

    def _computed(
        self,
        key: Int[Tensor, "run"],
        rows: Int[Tensor, "#run row"],
        x: Float[Tensor, "rows pos d_model"],
    ) -> Tensor:
        _, length, width = x.shape
        entries = torch.arange(length * width, device=x.device)
        drawn = uniform(key[:, None, None], rows[..., None] * self._length * width + entries)
        return x * (drawn.view(x.shape) >= self._rate) / (1 - self._rate)


# A run's batch is cut into pieces of about this many tokens, which stay in the CPU's cache.
_MICRO_TOKENS = 2**12
_GPU_TOKENS = 2**20
_MOST_COMPILATIONS = 256
_RECORDERS: dict[str, Recorder] = {"cuda": cuda_graph}


def require_device(name: str) -> torch.device:
    try:
        device = torch.device(name)
    except RuntimeError:
        raise MixlensError(f"device can't be {name!r}: use cpu, cuda, cuda:N or mps") from None
    counts = {"cuda": torch.cuda.device_count, "mps": torch.mps.device_count}
    if device.type in counts and (device.index or 0) >= counts[device.type]():
        raise MixlensError(f"device is {name}, but torch sees no such GPU here: use cpu")
    return device


class Trainer:
    """Trains runs with the same `stack_key` in step with each other. One run is a stack of one."""

    def __init__(self, runs: Sequence[Training]) -> None:
        if len({stack_key(run) for run in runs}) != 1:
            raise MixlensError("the runs of a stack must have one shape and one kind of step")
        self._model, self._recipe = runs[0].model, runs[0].recipe
        self._output, self._task_tokens = output_of(runs[0].task), runs[0].task.d_vocab
        self._device = device = require_device(self._recipe.device)
        self._optimiser = Optimiser(self._initial(runs), [run.recipe for run in runs])
        views = self._optimiser.named(self._optimiser.weights)
        self._trained = {name: view.detach().requires_grad_() for name, view in views.items()}
        self._feed, self._dropout = Feed(runs, task_device(device)), Dropout(runs, device)
        self._diverged = torch.zeros(len(runs), dtype=torch.long, device=device)
        can_record = device.type in _RECORDERS and not self._dropout.uses_generators
        self._static = can_record or self._recipe.compile
        self._compiled = _compile(self._losses) if self._recipe.compile else None
        self._can_record, self._seeds = can_record, [run.recipe.seed for run in runs]
        self._during = interventions(self._recipe.during)
        ends = {end for each in self._during for end in (each.start, each.stop) if end}
        self._ends, self._passed = sorted(ends), list[int]()
        self._step: Step | None
        self._switch(1)

    def step(self, step: int) -> Float[Tensor, "run"]:
        """Make the update that leads to `step`, and return the losses before it."""
        if (passed := [end for end in self._ends if end < step]) != self._passed:
            self._passed = passed
            self._switch(step)
        examples, number = self._feed.examples(step), self._diverged.new_full((), step)
        rates = self._optimiser.rates(step)
        drawn = examples.tokens, examples.wanted, examples.counted
        inputs = *(array.to(self._device) for array in drawn), rates, number
        self._dropout.begin(step)
        tf32 = self._recipe.precision != "float32" and self._device.type == "cuda"
        with matmul_precision("high") if tf32 else nullcontext():
            if self._step is None:
                state = [*self._optimiser.changing(), self._diverged]
                self._step = captured(self._update, inputs, state, _RECORDERS[self._device.type])
            return self._step(*inputs)  # `_update`, or on a GPU a recording of it

    def diverged(self, step: int, *, weights: bool) -> list[int]:
        """For each run the first step whose loss was not finite, or 0. It waits for the device.

        With `weights`, a run whose weights are not finite now has diverged by this step.
        """
        if weights:
            self._note_divergence(self._optimiser.weights.isfinite().all(dim=1), step)
        return self._diverged.tolist()

    def tensors(self, run: int) -> dict[str, Tensor]:
        """The state dict of one run's `Transformer`, on the CPU."""
        return self.state_dict_of(self.state(run, step=0))

    def state_dict_of(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The state dict of a `Transformer` with the weights in `state`, without a copy."""
        weights = {name: state[f"weight/{name}"] for name in self._trained}
        return self._state_dict | self._tied(weights)

    def state(self, run: int, step: int) -> dict[str, Tensor]:
        """All that `restore` needs to go on as if never stopped, in this stack or another."""
        return self._optimiser.state(run, step)

    def restore(self, run: int, state: Mapping[str, Tensor], step: int) -> None:
        self._optimiser.restore(run, state, step)

    def hardware(self) -> dict[str, str | int]:
        """What the last bits of the weights depend on, besides the settings."""
        plain = self._recipe.precision != "bfloat16" and not self._recipe.compile
        kernels = "native" if plain and kernel("dense", self._optimiser.weights) else "torch"
        return {"device": str(self._device), "kernels": kernels, "stack": len(self._diverged)}

    def _switch(self, step: int) -> None:
        """Set up the interventions of this update. Up to the next end of a range nothing changes."""
        active = forward_changes(self._during, step)
        self._changes = ForwardChanges(active, self._cfg, self._seeds, self._device)
        setting = self._during, self._model, self._optimiser
        self._optimiser.hold(frozen_in(step, *setting), missed_before(self._passed, *setting))
        self._step = None if self._can_record else self._update

    def _update(
        self, tokens: Tensor, wanted: Tensor, counted: Tensor, rates: Tensor, step: Tensor
    ) -> Float[Tensor, "run"]:
        """A step as tensor operations alone. With static pieces it never waits for the device."""
        cut = data.by_rows if self._static else data.by_length
        size = _MICRO_TOKENS if self._device.type == "cpu" else _GPU_TOKENS
        count = counted.sum(dim=(1, 2)).clamp(min=1)
        total, grads = torch.zeros_like(rates[0, :, 0]), torch.zeros_like(self._optimiser.weights)
        for piece in cut(Examples(tokens, wanted, counted), size):
            losses, own = self._gradients(piece, count, step)
            total += losses
            grads += own
        self._optimiser.update(grads, rates, step)
        self._note_divergence(total.isfinite(), step)
        return total

    def _note_divergence(self, finite: Tensor, step: Tensor | int) -> None:
        self._diverged += (~finite & (self._diverged == 0)) * step

    @torch.enable_grad()
    def _gradients(
        self, piece: data.Piece, count: Int[Tensor, "run"], step: Int[Tensor, ""]
    ) -> tuple[Float[Tensor, "run"], Float[Tensor, "run parameter"]]:
        try:
            losses = (self._compiled or self._losses)(piece, count, step)
            grads = torch.autograd.grad(losses.sum(), list(self._trained.values()))
        except Exception as error:  # the backward pass's compilers raise errors of their own types
            # A capture comes after the compilation, and the plain step needs even more memory.
            unrelated = exhausted_memory(error) or is_capturing(self._device)
            if self._compiled is None or unrelated:
                raise
            warnings.warn(
                f"The training step could not be compiled ({first_line(error)}). Training goes on "
                "without compilation, which is slower and gives the same runs up to rounding.",
                MixlensWarning,
                stacklevel=1,
            )
            self._compiled = None
            return self._gradients(piece, count, step)
        return losses.detach(), torch.cat([grad.flatten(1) for grad in grads], dim=1)

    def _losses(
        self, piece: data.Piece, count: Int[Tensor, "run"], step: Int[Tensor, ""]
    ) -> Float[Tensor, "run"]:
        weights = self._frozen | self._tied(self._trained)
        # Embedding is faster from the few rows that can occur.
        weights["embed.W_E"] = weights["embed.W_E"][:, : self._task_tokens]
        forward = FusedPass(weights, self._cfg)
        tokens = piece.tokens.flatten(0, 1)
        edits = chained(
            self._changes.edits(tokens, piece.rows, step), self._dropout.edits(piece, step)
        )
        if self._recipe.precision == "bfloat16":
            with torch.autocast(self._device.type, torch.bfloat16, cache_enabled=False):
                logits = forward(tokens, edits=edits).float()
        else:
            logits = forward(tokens, edits=edits)
        wanted, counted = piece.wanted.flatten(1, 2), piece.counted.flatten(1, 2)
        return self._output.training_loss(logits.view(*counted.shape, -1), wanted, counted) / count

    def _initial(self, runs: Sequence[Training]) -> dict[str, Float[Tensor, "run ..."]]:
        """What is trained, at step 0. This also keeps what isn't."""
        each_run = []
        for run in runs:
            built = initial_model(run.task, run.model, seed=run.recipe.seed)
            given = {} if run.init is None else run.init.weights
            each_run.append({k: given.get(k, v.detach()) for k, v in built.named_parameters()})
        self._cfg, self._state_dict = built.cfg, dict(built.state_dict())
        initial = {
            name: torch.stack([own[name] for own in each_run]).to(self._device)
            for name in each_run[0]
        }
        frozen = self._model.positional_embedding_type in ("sinusoidal", "none")
        self._frozen = {"pos_embed.W_pos": initial.pop("pos_embed.W_pos")} if frozen else {}
        if self._model.tie_word_embeddings:
            del initial["unembed.W_U"]
        for name in self._shared_outputs():
            initial[name] = initial[name][:, :1] * self._model.n_heads
        return initial

    def _tied(self, trained: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """A `Transformer`'s parameters, as a function of what is trained."""
        tensors, heads = dict(trained), self._model.n_heads
        for name in self._shared_outputs():
            shared = tensors[name] / heads
            tensors[name] = shared.expand(*shared.shape[:-3], heads, -1, -1)
        if self._model.tie_word_embeddings:
            tensors["unembed.W_U"] = tensors["embed.W_E"].mT
        return tensors

    def _shared_outputs(self) -> list[str]:
        if self._model.heads != "averaged":
            return []
        return [f"blocks.{layer}.attn.W_O" for layer in range(self._model.n_layers)]


def _compile(function: Step) -> Step:
    """Each shape of stack, and each change of interventions, compiles the same function again.

    By default torch does so 8 times in a process, and runs all later ones uncompiled.
    """
    config = torch._dynamo.config
    limit = "recompile_limit" if hasattr(config, "recompile_limit") else "cache_size_limit"
    compiled = torch.compile(function, dynamic=False)

    def call(*arguments: object) -> Tensor:
        with config.patch({limit: _MOST_COMPILATIONS}):
            return compiled(*arguments)

    return call
