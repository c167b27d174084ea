"""The weights by part of a model whose parameters have TransformerLens's names."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mixlens.errors import MixlensError
from mixlens.models.forward.backend import HeadInputs
from mixlens.models.lens import is_hooked_transformer, is_native_bridge
from mixlens.models.lens_config import LensConfig, score_divisor
from mixlens.models.precision import widened
from mixlens.models.transformer import rotary_angles

# With these settings, scores or values are no longer linear in what a head reads.
_NONLINEAR = ("use_qk_norm", "clip_qkv", "use_logn_attn", "use_dynamic_ntk_rope")
_CAPS = ("attn_scores_soft_cap", "output_logits_soft_cap")


def norm_of(parameters: Mapping[str, Tensor], cfg: LensConfig, name: str) -> SimpleNamespace:
    if (kind := cfg.normalization_type) is None:
        return SimpleNamespace()
    own = {x: parameters[f"{name}.{x}"].detach() for x in "wb" if f"{name}.{x}" in parameters}
    centres = kind.startswith("LN") and not (name == "ln_final" and cfg.final_rms)
    return SimpleNamespace(**own, eps=cfg.eps, centres=centres)


def head_inputs(parameters: Mapping[str, Tensor], cfg: LensConfig, layer: int) -> HeadInputs:
    def by_head(name: str) -> Tensor:
        grouped = f"blocks.{layer}.attn._{name}"
        own = parameters[grouped if grouped in parameters else f"blocks.{layer}.attn.{name}"]
        return torch.repeat_interleave(widened(own.detach()), cfg.n_heads // len(own), dim=0)

    W, b = ({letter: by_head(f"{kind}_{letter}") for letter in "QKV"} for kind in "Wb")
    return HeadInputs(norm_of(parameters, cfg, f"blocks.{layer}.ln1"), W, b)


def score_matrices(
    model: Any, cfg: LensConfig, layer: int, query: int, keys: Sequence[int]
) -> Float[Tensor, "key d_head d_head"]:
    unusual = [name for name in _NONLINEAR if getattr(cfg, name)]
    unusual += [name for name in _CAPS if getattr(cfg, name) > 0]
    if any("q_norm" in name for name, _ in model.named_modules()):
        unusual.append("q_norm")
    if cfg.positional_embedding_type not in ("standard", "rotary"):
        unusual.append(f"{cfg.positional_embedding_type} positions")
    if unusual:
        raise MixlensError(
            f"QK and OV tables don't support a model with {unusual[0]}: measure its heads on "
            "prompts with attention_maps and logit_attribution"
        )
    local = cfg.use_local_attn and cfg.attn_types and cfg.attn_types[layer] == "local"
    if local and query - min(keys) >= (cfg.window_size or 0):
        raise MixlensError(
            f"the heads of layer {layer} see offsets below {cfg.window_size}: use those"
        )
    of_query, *of_keys = (_turned(model, cfg, layer, place) for place in (query, *keys))
    return of_query @ torch.stack(of_keys).mT / score_divisor(cfg, layer)


def _turned(model: Any, cfg: LensConfig, layer: int, place: int) -> Float[Tensor, "d_head d_head"]:
    """R such that a query or a key at this position is rotated to `x @ R`."""
    turned = torch.eye(cfg.d_head)
    if cfg.positional_embedding_type != "rotary":
        return turned
    if is_hooked_transformer(model):  # which may have scaled frequencies
        rotate = model.blocks[layer].attn.apply_rotary
        return torch.clone(rotate(turned[:, None, None], place)[:, 0, 0].cpu())
    axes = torch.arange(cfg.rotary_dim or cfg.d_head)
    first, second = axes.view(-1, 2).T if cfg.rotary_adjacent_pairs else axes.view(2, -1)
    if is_native_bridge(model):  # and so may this
        rotary = model.original_model.rotary
        cos, sin = (x[place, ::2].cpu().float() for x in (rotary.cos_cached, rotary.sin_cached))
    else:
        angles = rotary_angles(replace(cfg, dtype=torch.float32), place + 1)[place, first]
        cos, sin = angles.cos(), angles.sin()
    turned[first, first] = turned[second, second] = cos
    turned[first, second], turned[second, first] = sin, -sin
    return turned
