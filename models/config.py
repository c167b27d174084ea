"""What to build and how to train it. The defaults are a recipe for two CPU cores."""

import math
import os
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from mixlens.errors import MixlensError
from mixlens.models.during import Intervention
from mixlens.models.lens_config import REAL_INPUT
from mixlens.settings import SettingError, Settings
from mixlens.signatures import Count, Positive
from mixlens.tasks.output import is_real
from mixlens.tasks.task import Task

BelowOne = Annotated[float, Field(ge=0, lt=1)]


class ModelConfig(Settings):
    """An architecture, in `HookedTransformerConfig`'s names.

    Attributes:
        n_layers: the number of transformer blocks.
        d_model: the width of the residual stream.
        n_heads: the number of attention heads in each block.
        d_head: the width of a head: `d_model / n_heads` by default, and `d_model` for averaged
            heads.
        d_mlp: the number of neurons in an MLP; `4 · d_model` by default.
        n_ctx: the longest prompt; the task's length by default.
        d_vocab: the number of input and of output tokens; the task's by default. Further ones never
            occur, and training pushes their logits down.
        attn_only: leave out the MLPs.
        act_fn: the activation function of the MLPs.
        normalization_type: LayerNorm ("LN"), RMSNorm ("RMS") or "none", before each attention
            layer, each MLP and the unembedding.
        eps: added to the variance in each normalisation.
        positional_embedding_type: "rotary" rotates queries and keys. "learned" trains `W_pos`, and
            "standard" is TransformerLens's name for it. "sinusoidal" and "none" are a frozen
            `W_pos`.
        rotary_base: pair j of a head rotates by `rotary_base ** (-2j / d_head)` radians a position.
        rotary_adjacent_pairs: rotate neighbouring dimensions together, as GPT-J does, in place of
            pairing the two halves of a head.
        heads: "concatenated" heads each have their own output matrix, as usual. "averaged" heads
            share one, scaled by 1 / n_heads.
        initializer_range: the standard deviation of each initial matrix.
        scale_output_init: start `W_O` and `W_out`, which write to the residual stream, smaller by
            a factor of √(2 · n_layers), as GPT-2 does.
        tie_word_embeddings: train one matrix as both `W_E` and, transposed, `W_U`. The task must
            have the same input and output tokens, unless `d_vocab` is set.
        shared_embedding: the norm of one random vector that is added to every token's initial
            embedding.

    Example:
        >>> config = ml.ModelConfig(n_layers=1, attn_only=True)
        >>> ml.build_model(ml.MarkovMixture(), config).cfg.d_head
        8
    """

    n_layers: Count = 2
    d_model: Count = 32
    n_heads: Count = 4
    d_head: Count | None = None
    d_mlp: Count | None = None
    n_ctx: Count | None = None
    d_vocab: Count | None = None
    attn_only: bool = False
    act_fn: Literal["relu", "gelu", "gelu_new", "silu"] = "relu"
    normalization_type: Literal["LN", "RMS", "none"] = "LN"
    eps: Positive = 1e-5
    positional_embedding_type: Literal["rotary", "learned", "standard", "sinusoidal", "none"] = (
        "rotary"
    )
    rotary_base: Annotated[int, Field(ge=2)] = 10_000
    rotary_adjacent_pairs: bool = False
    heads: Literal["concatenated", "averaged"] = "concatenated"
    initializer_range: Positive = 0.1
    scale_output_init: bool = False
    tie_word_embeddings: bool = False
    shared_embedding: Annotated[float, Field(ge=0)] = 0.0

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.d_head is None and self.heads == "concatenated" and self.d_model % self.n_heads:
            raise SettingError(
                f"n_heads is {self.n_heads}, which doesn't divide d_model = {self.d_model}: "
                "change one of them, or set d_head"
            )
        if self.positional_embedding_type == "rotary" and _head_width(self) % 2:
            raise SettingError(
                f"d_head is {_head_width(self)}, but rotary positions turn pairs: make it even"
            )
        return self


def _head_width(model: ModelConfig) -> int:
    return model.d_head or model.d_model // (1 if model.heads == "averaged" else model.n_heads)


def resolve(model: ModelConfig, task: Task) -> ModelConfig:
    """The same architecture, with each size that was left to its default filled in."""
    if model.n_ctx is not None and model.n_ctx < task.length:
        raise SettingError(
            f"model.n_ctx is {model.n_ctx}, but the task's sequences have {task.length} positions: "
            "raise it, or leave it out"
        )
    if model.d_vocab is not None and is_real(task):
        raise SettingError("model.d_vocab is set, but the task's tokens are real: leave it out")
    if model.d_vocab is not None and model.d_vocab < (used := max(task.d_vocab, task.d_vocab_out)):
        raise SettingError(
            f"model.d_vocab is {model.d_vocab}, but the task has {used} tokens: raise it, or leave "
            "it out"
        )
    if model.tie_word_embeddings and model.d_vocab is None and task.d_vocab != task.d_vocab_out:
        raise SettingError(
            f"model.tie_word_embeddings is set, but the task has {task.d_vocab} input tokens and "
            f"{task.d_vocab_out} output tokens: leave it out"
        )
    sizes = {
        "d_head": _head_width(model),
        "d_mlp": model.d_mlp or 4 * model.d_model,
        "n_ctx": model.n_ctx or task.length,
    }
    return model.model_copy(update=sizes)


def lens_fields(model: ModelConfig, task: Task) -> dict[str, Any]:
    """The arguments of `HookedTransformerConfig`, and `real_input` if the task's tokens are real."""
    rotary, norm = model.positional_embedding_type == "rotary", model.normalization_type
    training_only = {"heads", "scale_output_init", "tie_word_embeddings", "shared_embedding"}
    return resolve(model, task).model_dump(exclude=training_only) | {
        "d_vocab": model.d_vocab or task.d_vocab,
        "d_vocab_out": model.d_vocab or task.d_vocab_out,
        "positional_embedding_type": "rotary" if rotary else "standard",
        "normalization_type": None if norm == "none" else norm,
        **({REAL_INPUT: True} if is_real(task) else {}),
    }


class TrainConfig(Settings):
    """A training recipe: the keyword arguments of `train`, and the `[train]` table of a study.

    Only the stopping point depends on `steps`, so a run can be extended.

    Attributes:
        steps: the number of updates.
        batch_size: the number of fresh sequences in each update.
        seed: draws the initial weights, the batches and dropout.
        targets: "exact" is the Bayes distribution, which has the same expected gradient as the
            "sampled" next token and less noise.
        optimizer: "adamw"; or "muon", which orthogonalises the updates of the blocks' matrices and
            leaves the other parameters to AdamW.
        lr: AdamW's peak learning rate.
        muon_lr: Muon's peak learning rate.
        betas: AdamW's decay rates for the mean of the gradient and of its square.
        weight_decay: applies to matrices, not to biases and gains.
        schedule: the learning rate after the warm-up. "cosine" falls to a tenth of its peak at step
            `horizon`, and "inverse_sqrt" falls as 1 / √step.
        warmup_steps: the learning rate rises linearly over this many steps.
        horizon: the step at which the cosine schedule ends.
        grad_clip: the largest gradient norm; 0 turns clipping off.
        dropout: the rate of dropout on the embeddings and on each attention and MLP output.
        first_checkpoint: the first step after 0 that is saved.
        checkpoints_per_decade: how many log-spaced checkpoints are saved for each tenfold increase
            in steps. Step 0 and the last step are always saved.
        device: "cpu", "cuda", "cuda:N", or "mps" for the GPU of a Mac.
        threads: the number of CPU threads. The last bits of the weights depend on it.
        stream: "host" draws the batches with the task's own sampler, on the CPU. "device" draws
            them where the model is, which keeps a GPU busy. The two give different sequences and
            dropout masks from the same distributions.
        precision: of the matrix products. "tf32" is float32 with a GPU's faster rounding, and the
            same as "float32" on a CPU. Under "bfloat16" the weights, the residual stream, the
            norms and the loss stay in float32.
        compile: pass the step through `torch.compile`, which takes some tens of seconds and pays
            on a GPU.
        init: the path of a checkpoint that gives the starting weights and the architecture.
        during: `Freeze`, `Knockout` and `Clamp` values, or tables such as `{"clamp": "0.0",
            "pattern": "previous_token", "steps": [0, 500]}`. They are kept as such tables.

    Example:
        >>> recipe = ml.TrainConfig(steps=500, schedule="cosine", horizon=500)
        >>> recipe.lr
        0.003
    """

    steps: Annotated[int, Field(ge=0, le=10**9)] = 3000
    batch_size: Count = 16
    seed: Annotated[int, Field(ge=0)] = 0
    targets: Literal["exact", "sampled"] = "exact"
    optimizer: Literal["adamw", "muon"] = "adamw"
    lr: Positive = 3e-3
    muon_lr: Positive = 1e-2
    betas: Annotated[list[BelowOne], Field(min_length=2, max_length=2)] = [0.9, 0.99]  # noqa: RUF012
    weight_decay: Annotated[float, Field(ge=0)] = 0.0
    schedule: Literal["constant", "cosine", "inverse_sqrt"] = "constant"
    warmup_steps: Annotated[int, Field(ge=0)] = 0
    horizon: Count | None = None
    grad_clip: Annotated[float, Field(ge=0)] = 1.0
    dropout: BelowOne = 0.0
    first_checkpoint: Count = 10
    checkpoints_per_decade: Annotated[int, Field(ge=1, le=1000)] = 8
    device: Annotated[str, Field(pattern=r"^(cpu|mps|cuda(:\d+)?)$")] = "cpu"
    threads: Annotated[int, Field(ge=1, le=1024)] = 1
    stream: Literal["host", "device"] = "host"
    precision: Literal["float32", "tf32", "bfloat16"] = "float32"
    compile: bool = False
    init: str | None = None
    during: list[dict[str, Any]] | None = None

    @field_validator("init", mode="before")
    @classmethod
    def _as_text(cls, init: Any) -> Any:
        return os.fspath(init) if isinstance(init, os.PathLike) else init

    @field_validator("during", mode="before")
    @classmethod
    def _as_tables(cls, during: Any) -> Any:
        if during is None:
            return None
        listed = during if isinstance(during, list) else [during]
        try:
            return [Intervention.parse(each).stored() for each in listed] or None
        except MixlensError as error:
            raise SettingError(f"during: {error}") from None

    @model_validator(mode="after")
    def _check_schedule(self) -> Self:
        if self.schedule == "cosine" and (self.horizon or 0) <= self.warmup_steps:
            raise SettingError("horizon must say, past warmup_steps, where the cosine ends: set it")
        if self.schedule == "inverse_sqrt" and not self.warmup_steps:
            raise SettingError("warmup_steps is 0, but inverse_sqrt decays from its end: set it")
        return self

    @model_validator(mode="after")
    def _check_compile(self) -> Self:
        if self.compile and self.dropout and self.stream == "host":
            raise SettingError(
                'compile is set, but the dropout of stream = "host" can\'t be compiled: '
                'set stream = "device"'
            )
        return self


def rate_factor(recipe: TrainConfig, step: int) -> float:
    """The share of the peak learning rate in the update that leads to `step`."""
    if step <= recipe.warmup_steps:
        return step / recipe.warmup_steps
    if recipe.schedule == "inverse_sqrt":
        return math.sqrt(recipe.warmup_steps / step)
    if recipe.schedule == "cosine" and recipe.horizon:
        done = min(1, (step - recipe.warmup_steps) / (recipe.horizon - recipe.warmup_steps))
        return 0.55 + 0.45 * math.cos(math.pi * done)
    return 1.0


def checkpoint_steps(recipe: TrainConfig) -> list[int]:
    steps, index = {0, recipe.steps}, 0
    per_decade = recipe.checkpoints_per_decade
    while (step := round(recipe.first_checkpoint * 10 ** (index / per_decade))) < recipe.steps:
        steps.add(step)
        index += 1
    return sorted(steps)
