"""What to build and how to train it. The defaults are a recipe for two CPU cores."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from mixlens.settings import SettingError, Settings
from mixlens.tasks.task import Task

Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]


class ModelConfig(Settings):
    """An architecture, in `HookedTransformerConfig`'s names. The task sets the vocabulary.

    Attributes:
        d_head: `d_model / n_heads` by default; `d_model` for averaged heads.
        d_mlp: `4 · d_model` by default.
        n_ctx: the longest prompt; the task's length by default.
        positional_embedding_type: "sinusoidal" and "none" are a frozen `W_pos`; "standard" is
            TransformerLens's name for "learned".
        heads: "averaged" heads share one output matrix, scaled by 1 / n_heads.
        initializer_range: the standard deviation of each initial matrix.
    """

    n_layers: Count = 2
    d_model: Count = 32
    n_heads: Count = 4
    d_head: Count | None = None
    d_mlp: Count | None = None
    n_ctx: Count | None = None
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

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.d_head is None and self.heads == "concatenated" and self.d_model % self.n_heads:
            raise SettingError(
                f"n_heads is {self.n_heads}, which doesn't divide d_model = {self.d_model}: "
                "change one of them, or set d_head"
            )
        if self.positional_embedding_type == "rotary" and self._head_width() % 2:
            raise SettingError(
                f"d_head is {self._head_width()}, but rotary positions turn pairs: make it even"
            )
        return self

    def _head_width(self) -> int:
        return self.d_head or self.d_model // (1 if self.heads == "averaged" else self.n_heads)


def resolve(model: ModelConfig, task: Task) -> ModelConfig:
    """The same architecture, with each size that was left to its default filled in."""
    if model.n_ctx is not None and model.n_ctx < task.length:
        raise SettingError(
            f"model.n_ctx is {model.n_ctx}, but the task's sequences have {task.length} positions: "
            "raise it, or leave it out"
        )
    sizes = {
        "d_head": model._head_width(),
        "d_mlp": model.d_mlp or 4 * model.d_model,
        "n_ctx": model.n_ctx or task.length,
    }
    return model.model_copy(update=sizes)


def lens_fields(model: ModelConfig, task: Task) -> dict[str, Any]:
    """The arguments of `HookedTransformerConfig`."""
    rotary = model.positional_embedding_type == "rotary"
    return resolve(model, task).model_dump(exclude={"heads"}) | {
        "d_vocab": task.d_vocab,
        "d_vocab_out": task.d_vocab_out,
        "positional_embedding_type": "rotary" if rotary else "standard",
        "normalization_type": {"none": None}.get(
            model.normalization_type, model.normalization_type
        ),
    }


class TrainConfig(Settings):
    """A training recipe. Nothing but the end depends on `steps`, so a run can be extended.

    Attributes:
        seed: draws the initial weights, the batches and dropout.
        targets: "exact" is the Bayes distribution, which has the same expected gradient as the
            "sampled" next token and less noise.
        optimizer: "muon" orthogonalises the updates of the blocks' matrices, at the rate
            `muon_lr`, and leaves the rest to AdamW.
        weight_decay: applies to matrices, not to biases and gains.
        schedule: follows a linear warm-up. "cosine" reaches a tenth of `lr` at step `horizon`.
        grad_clip: the largest gradient norm; 0 turns clipping off.
        dropout: applies to the embeddings and to each attention and MLP output.
        checkpoints_per_decade: log-spaced from `first_checkpoint`. Step 0 and the last are added.
    """

    steps: Annotated[int, Field(ge=0, le=10**9)] = 3000
    batch_size: Count = 16
    seed: Annotated[int, Field(ge=0)] = 0
    targets: Literal["exact", "sampled"] = "exact"
    optimizer: Literal["adamw", "muon"] = "adamw"
    lr: Positive = 3e-3
    muon_lr: Positive = 1e-2
    betas: Annotated[list[Fraction], Field(min_length=2, max_length=2)] = [0.9, 0.99]  # noqa: RUF012
    weight_decay: Annotated[float, Field(ge=0)] = 0.0
    schedule: Literal["constant", "cosine", "inverse_sqrt"] = "constant"
    warmup_steps: Annotated[int, Field(ge=0)] = 0
    horizon: Count | None = None
    grad_clip: Annotated[float, Field(ge=0)] = 1.0
    dropout: Fraction = 0.0
    first_checkpoint: Count = 10
    checkpoints_per_decade: Annotated[int, Field(ge=1, le=1000)] = 8
    device: Annotated[str, Field(pattern=r"^(cpu|cuda(:\d+)?)$")] = "cpu"
    threads: Annotated[int, Field(ge=1, le=1024)] = 1

    @model_validator(mode="after")
    def _check_schedule(self) -> Self:
        if self.schedule == "cosine" and (self.horizon or 0) <= self.warmup_steps:
            raise SettingError("horizon must say, past warmup_steps, where the cosine ends: set it")
        if self.schedule == "inverse_sqrt" and not self.warmup_steps:
            raise SettingError("warmup_steps is 0, but inverse_sqrt decays from its end: set it")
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
