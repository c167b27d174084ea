"""The weights that a run starts from."""

import torch
from jaxtyping import Float
from torch import Tensor

from mixlens.models.config import ModelConfig, lens_fields
from mixlens.models.lens import HookedTransformer, empty_model
from mixlens.seeds import derive_seed
from mixlens.tasks.task import Task


def build_model(
    task: Task, model: ModelConfig | None = None, *, seed: int = 0
) -> HookedTransformer:
    """An untrained `HookedTransformer` for `task`: step 0 of the run with this seed.

    Args:
        task: sets the vocabulary, and by default the longest prompt.
        model: the architecture; `ModelConfig()` by default.
        seed: draws the initial weights.

    Returns:
        The model, on the CPU and in eval mode.

    Example:
        >>> model = ml.build_model(ml.MarkovMixture(), ml.ModelConfig(d_model=16))
        >>> model.W_E.shape
        torch.Size([4, 16])
    """
    model = ModelConfig.parse(model or {}, "model")
    built = empty_model(lens_fields(model, task))
    with torch.no_grad():
        for name, parameter in built.named_parameters():
            if ".W_" in name:
                generator = torch.Generator().manual_seed(derive_seed(seed, name))
                parameter.normal_(std=model.initializer_range, generator=generator)
            if name.endswith(("W_O", "W_out")) and model.scale_output_init:
                parameter /= (2 * model.n_layers) ** 0.5
            if name.endswith("W_O") and model.heads == "averaged":
                parameter.copy_(parameter[:1] / model.n_heads)
        # Small logits: the model starts at the uniform distribution, whatever its width.
        built.unembed.W_U *= min(1, 0.02 / model.initializer_range)
        if model.tie_word_embeddings:
            built.unembed.W_U.copy_(built.embed.W_E.T)
        if model.positional_embedding_type == "sinusoidal":
            built.pos_embed.W_pos.copy_(sinusoids(*built.pos_embed.W_pos.shape))
        elif model.positional_embedding_type == "none":
            built.pos_embed.W_pos.zero_()
    return built


def sinusoids(length: int, width: int) -> Float[Tensor, "pos d_model"]:
    column = torch.arange(width)
    angles = torch.arange(length)[:, None] / 10_000 ** (column // 2 * 2 / width)
    return torch.where(column % 2 == 0, angles.sin(), angles.cos())
