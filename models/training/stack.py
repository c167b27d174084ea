"""A run to be trained, the weights that it starts from, and which runs can be trained as one."""

import dataclasses
import os
import warnings
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from mixlens.errors import MixlensError, MixlensWarning
from mixlens.models.config import ModelConfig, TrainConfig, lens_fields, resolve
from mixlens.models.during import interventions
from mixlens.models.forward import fused
from mixlens.models.forward.hooked import forward_pass
from mixlens.models.lens import LensModel, config_of, is_transformer, lens_model, parameters_of
from mixlens.models.lens_config import INERT, LensConfig
from mixlens.models.loading.origin import origin_of
from mixlens.models.loading.reader import Reader, callers_level
from mixlens.models.loading.stored import tensors_digest
from mixlens.models.run_folder import identity
from mixlens.models.transformer import Transformer
from mixlens.seeds import derive_seed
from mixlens.tasks.output import is_real
from mixlens.tasks.task import Task


def build_model(task: Task, model: ModelConfig | None = None, *, seed: int = 0) -> LensModel:
    """An untrained model for `task`: step 0 of the run with this seed.

    Args:
        task: sets the vocabulary, and by default the longest prompt.
        model: the architecture; `ModelConfig()` by default.
        seed: draws the initial weights.

    Returns:
        A `HookedTransformer`, or on TransformerLens 4 a bridge, on the CPU and in eval mode.

    Example:
        >>> model = ml.build_model(ml.MarkovMixture(), ml.ModelConfig(d_model=16))
        >>> model.W_E.shape
        torch.Size([4, 16])
    """
    return lens_model(initial_model(task, ModelConfig.parse(model or {}, "model"), seed=seed))


def initial_model(task: Task, model: ModelConfig, *, seed: int = 0) -> Transformer:
    built = Transformer(LensConfig(**lens_fields(model, task)))
    weights = parameters_of(built)
    with torch.no_grad():
        for name, parameter in weights.items():
            if ".W_" in name:
                generator = torch.Generator().manual_seed(derive_seed(seed, name))
                parameter.normal_(std=model.initializer_range, generator=generator)
            if name.endswith(("W_O", "W_out")) and model.scale_output_init:
                parameter /= (2 * model.n_layers) ** 0.5
            if name.endswith("W_O") and model.heads == "averaged":
                parameter.copy_(parameter[:1] / model.n_heads)
        # Small logits: the model starts at the uniform distribution, whatever its width.
        weights["unembed.W_U"] *= min(1, 0.02 / model.initializer_range)
        if model.shared_embedding:
            generator = torch.Generator().manual_seed(derive_seed(seed, "shared embedding"))
            shared = torch.randn(model.d_model, generator=generator)
            weights["embed.W_E"] += model.shared_embedding * shared / shared.norm()
        if model.tie_word_embeddings:
            weights["unembed.W_U"].copy_(weights["embed.W_E"].T)
        if model.positional_embedding_type == "sinusoidal":
            weights["pos_embed.W_pos"].copy_(sinusoids(*weights["pos_embed.W_pos"].shape))
        elif model.positional_embedding_type == "none":
            weights["pos_embed.W_pos"].zero_()
    return built


def sinusoids(length: int, width: int) -> Float[Tensor, "pos d_model"]:
    column = torch.arange(width)
    angles = torch.arange(length)[:, None] / 10_000 ** (column // 2 * 2 / width)
    return torch.where(column % 2 == 0, angles.sin(), angles.cos())


_ROTARY = {"rotary_dim", "rotary_base", "rotary_adjacent_pairs"}
_INITIAL = {"initializer_range", "scale_output_init", "shared_embedding"}
_TRAINING_ONLY = {"heads", "tie_word_embeddings", *_INITIAL}


class Given(NamedTuple):
    """A copy of a model's parameters on the CPU."""

    weights: dict[str, Tensor]
    digest: str


def starting_point(
    init: Any, task: Task, model: Any, recipe: TrainConfig
) -> tuple[ModelConfig, Given | None]:
    """The architecture and the given weights, from `init` and the settings under `model`."""
    if init is None:
        return ModelConfig.parse(model, "model"), None
    if isinstance(init, str | os.PathLike):
        reader = Reader()
        reader.warn((loaded := reader.open_to_train(init)).notes)
        init = loaded.model_with_origin()
    if not is_transformer(init):
        raise MixlensError(
            "init must be a TransformerLens model or a checkpoint's path, not "
            f"{init!r:.60}: give interventions under during, and a series' model by load()"
        )
    labels = [each.label() for each in interventions(recipe.during)]
    for each in origin_of(init).active:
        if each.label() not in labels:
            raise MixlensError(
                f"init was trained with {each.label()}: give that under during too, or start from "
                "the weights alone, which its series gives by bare().load()"
            )
    stated = model.model_dump(exclude_unset=True) if isinstance(model, ModelConfig) else model
    if not isinstance(stated, Mapping):
        raise MixlensError(f"model must be a table of settings, not {model!r:.60}")
    stated = {key: value for key, value in stated.items() if value is not None}
    config = _architecture(init, task, stated)
    parameters = parameters_of(init).items()
    weights = {name: value.detach().to("cpu", copy=True) for name, value in parameters}
    for name, weight in weights.items():
        if not weight.isfinite().all():
            raise MixlensError(f"init's {name} is not finite: start from an earlier checkpoint")
    for key, value, sign, holds in _constraints(weights, config):
        if getattr(config, key) == value and not holds:
            raise MixlensError(f"model.{key} is {value!r}, but in init it is not so that {sign}")
        if holds and key not in stated:
            warnings.warn(
                f"In init {sign}, and training won't keep it so. To keep it, set model.{key} = "
                f"{value!r}. To train it freely, set it to {getattr(config, key)!r}.",
                MixlensWarning,
                stacklevel=callers_level(),
            )
    return config, Given(weights, tensors_digest(weights))


def _architecture(init: LensModel, task: Task, stated: Mapping[str, Any]) -> ModelConfig:
    cfg = config_of(init)
    if cfg.real_input != is_real(task):
        reads, needed = ("real", "discrete") if cfg.real_input else ("discrete", "real")
        raise MixlensError(
            f"init reads {reads} tokens, but the task's are {needed}: give a task with the model's "
            "tokens"
        )
    larger = cfg.d_vocab == cfg.d_vocab_out > min(task.d_vocab, task.d_vocab_out)
    for key in ("d_vocab", "d_vocab_out"):
        size, needed_size = getattr(cfg, key), getattr(task, key)
        if size < needed_size or (size > needed_size and (is_real(task) or not larger)):
            raise MixlensError(
                f"init has {key} = {size}, but the task has {needed_size}: "
                "give a task with the model's tokens"
            )
    if cfg.n_ctx < task.length:
        raise MixlensError(
            f"init has n_ctx = {cfg.n_ctx}, but the task's sequences have {task.length} positions: "
            "shorten them"
        )
    unused = set() if cfg.positional_embedding_type == "rotary" else set(_ROTARY)
    unused |= {"act_fn", "d_mlp"} if cfg.attn_only else set()
    own = {
        key: getattr(cfg, key) for key in ModelConfig.model_fields.keys() - _TRAINING_ONLY - unused
    }
    own["d_vocab"] = cfg.d_vocab if larger else None
    own["normalization_type"] = own["normalization_type"] or "none"
    try:
        ModelConfig.parse(own, "its cfg")
    except MixlensError as error:
        raise MixlensError(f"mixlens can't train init: {error}") from None
    config = ModelConfig.parse(own | dict(stated), "model")
    built = LensConfig(**lens_fields(config, task))
    ignored = INERT | unused | {"original_architecture"}
    differing = [
        field.name
        for field in dataclasses.fields(built)
        if field.name not in ignored and getattr(cfg, field.name) != getattr(built, field.name)
    ]
    for key in differing:
        if key in stated:
            raise MixlensError(
                f"model.{key} is {stated[key]!r}, but init has {getattr(cfg, key)!r}: leave it out"
            )
    if differing:
        key = differing[0]
        raise MixlensError(
            f"mixlens can't train init, which has {key} = {getattr(cfg, key)!r}: its trainer knows "
            f"only {getattr(built, key)!r}"
        )
    if not isinstance(forward_pass(init), fused.FusedPass):
        raise MixlensError(
            "init has hooks or was changed by hand, and training would leave that out: give the "
            "plain model, and its interventions under during"
        )
    return config


def _constraints(
    weights: Mapping[str, Tensor], config: ModelConfig
) -> Iterator[tuple[str, object, str, bool]]:
    """Each setting that constrains weights, its sign in them, and whether these have that sign."""
    tied = weights["unembed.W_U"].equal(weights["embed.W_E"].T)
    yield "tie_word_embeddings", True, "W_U is W_E transposed", tied
    if config.n_heads > 1:
        outputs = [value for name, value in weights.items() if name.endswith("W_O")]
        same = all(bool((W_O[:1] == W_O).all()) for W_O in outputs)
        yield "heads", "averaged", "the heads of each layer have the same W_O", same
    if (W_pos := weights.get("pos_embed.W_pos")) is not None:
        key, waves = "positional_embedding_type", sinusoids(*W_pos.shape)
        yield key, "sinusoidal", "W_pos holds sinusoids", W_pos.equal(waves)
        yield key, "none", "W_pos is zero", not W_pos.any()


_SHARED = {"batch_size", "targets", "optimizer", "dropout", "stream", "precision", "compile"}


@dataclass(frozen=True)
class Training:
    """`folder` is needed only to save the run. `init` holds the weights that it was given."""

    task: Task
    model: ModelConfig
    recipe: TrainConfig
    folder: Path = Path()
    init: Given | None = None

    def identity(self) -> dict[str, Any]:
        digest = None if self.init is None else self.init.digest
        return identity(self.task, self.model, self.recipe, digest)


def stack_key(run: Training) -> Hashable:
    """Equal for runs that can share a stack: those whose steps are the same operations.

    Their tasks, seeds, initial weights, rates, schedules, decay, clipping and steps may differ.
    """
    task = run.task
    return (
        (task.d_vocab, task.d_vocab_out, task.length, is_real(task)),
        resolve(run.model, task).model_dump_json(exclude=_INITIAL),
        run.recipe.model_dump_json(include={*_SHARED, "during", "device", "threads"}),
    )
