"""Between our names and those of the bridge that `TransformerBridge.boot_native` builds.

A bridge keeps flat `nn.Linear` matrices. It also accepts settings that it then ignores: it always
rotates adjacent pairs, and always scales its attention scores. Nothing here imports it.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mixlens.errors import MixlensError, joined
from mixlens.models.forward.fused import adjacent_order
from mixlens.models.lens_config import INERT, REAL_INPUT, LensConfig, score_divisor

NATIVE = "TransformerLensNative"
"""The `architecture` in its config. Any other bridge wraps a Hugging Face model."""

_READ = {
    *("n_layers", "d_model", "d_head", "n_ctx", "d_vocab", "d_vocab_out", "n_heads", "d_mlp"),
    *("attn_only", "act_fn", "normalization_type", "eps", "attention_dir", "attn_scale"),
    *("positional_embedding_type", "rotary_dim", "rotary_base", "dtype", "n_key_value_heads"),
    *("gated_mlp", "final_rms", "attn_scores_soft_cap", "output_logits_soft_cap", REAL_INPUT),
}
# These act only together with another field, or through weights that a bridge has no place for.
_IDLE = {"original_architecture", "window_size", "attn_types", "uses_rms_norm"}
_CHOICES = {
    "act_fn": ("relu", "gelu", "gelu_new", "silu", "solu", "solu_ln"),
    "positional_embedding_type": ("standard", "rotary", "shortformer"),
}
_NORMS = {name.lower(): name for name in ("LN", "LNPre", "RMS", "RMSPre")}


def settings_in_effect(settings: Mapping[str, Any]) -> dict[str, Any]:
    """From the settings of a bridge, the fields of a `LensConfig` for what it computes."""
    fields = {name: value for name, value in settings.items() if name in _READ | INERT}
    if not settings.get("use_attn_scale", True) or fields.get("attn_scale", 1) <= 0:
        fields.pop("attn_scale", None)
    for name in _CHOICES.keys() & fields.keys():
        fields[name] = str(fields[name]).lower().replace("swish", "silu")
    if norm := fields.get("normalization_type"):
        fields["normalization_type"] = _NORMS.get(norm.lower(), norm)
    return fields | {"rotary_adjacent_pairs": True}


def bridge_settings(cfg: LensConfig) -> dict[str, Any]:
    """The arguments of `TransformerBridgeConfig`, or a refusal if no bridge computes this model."""
    if cfg.attn_only or cfg.act_fn == "gelu_pytorch_tanh":
        cfg = replace(cfg, act_fn="gelu_new" if not cfg.attn_only else "relu")
    folded = {"use_attn_scale", "scale_attn_by_inverse_layer_idx", "rotary_adjacent_pairs"}
    settings = {name: value for name, value in cfg.stated().items() if name not in _IDLE | folded}
    lacking = [
        f"{name} = {value!r}"
        for name, value in settings.items()
        if name not in _READ | INERT
        or value not in _CHOICES.get(name, [value])
        or (name == "rotary_base" and value != int(value))
    ]
    if lacking:
        raise MixlensError(
            f"TransformerLens 4 can't build a model with {joined(lacking)}: install version 3, by "
            "pip install 'transformer-lens<4'"
        )
    if not cfg.use_attn_scale or cfg.attn_scale == 1:  # a bridge refuses to leave scores unscaled
        settings.pop("attn_scale", None)
    settings.pop(REAL_INPUT, None)
    return settings | {"rotary_adjacent_pairs": cfg.positional_embedding_type == "rotary"}


def with_scale_of(
    target: LensConfig, cfg: LensConfig, weights: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Weights whose queries give under `target` the attention scores that they give under `cfg`."""
    scaled = dict(weights)
    for layer in range(cfg.n_layers):
        factor = score_divisor(target, layer) / score_divisor(cfg, layer)
        for name in (f"blocks.{layer}.attn.W_Q", f"blocks.{layer}.attn.b_Q"):
            scaled[name] = weights[name] * factor
    return scaled


def _names(cfg: LensConfig) -> dict[str, str]:
    """A bridge's name for each weight that a model may have, in a `HookedTransformer`'s order."""
    shared = "" if cfg.n_key_value_heads is None else "_"
    block = {
        **{"ln1.w": "ln1.weight", "ln1.b": "ln1.bias", "ln2.w": "ln2.weight", "ln2.b": "ln2.bias"},
        **{f"attn.W_{x}": f"attn.{x.lower()}.weight" for x in "QO"},
        **{f"attn.b_{x}": f"attn.{x.lower()}.bias" for x in "QO"},
        **{f"attn.{shared}W_{x}": f"attn.{x.lower()}.weight" for x in "KV"},
        **{f"attn.{shared}b_{x}": f"attn.{x.lower()}.bias" for x in "KV"},
        **{"mlp.W_in": "mlp.in.weight", "mlp.b_in": "mlp.in.bias"},
        **{"mlp.W_out": "mlp.out.weight", "mlp.b_out": "mlp.out.bias"},
        **{"mlp.W_gate": "mlp.gate.weight", "mlp.ln.w": "mlp.ln.weight", "mlp.ln.b": "mlp.ln.bias"},
    }
    names = {"embed.W_E": "embed.weight", "pos_embed.W_pos": "pos_embed.weight"}
    for layer in range(cfg.n_layers):
        names |= {f"blocks.{layer}.{own}": f"blocks.{layer}.{name}" for own, name in block.items()}
    names |= {"ln_final.w": "ln_final.weight", "ln_final.b": "ln_final.bias"}
    return names | {"unembed.W_U": "unembed.weight", "unembed.b_U": "unembed.bias"}


_TRANSPOSED = ("W_in", "W_out", "W_gate", "W_U")
_BY_HEAD = ("W_Q", "W_K", "W_V", "b_Q", "b_K", "b_V")


def _order(cfg: LensConfig, name: str, device: torch.device) -> Tensor:
    """The dimensions of a head in a bridge's order, in which rotary partners are neighbours."""
    halves = cfg.positional_embedding_type == "rotary" and not cfg.rotary_adjacent_pairs
    turned = (cfg.rotary_dim or 0) if halves and name.endswith(("Q", "K")) else 0
    return adjacent_order(cfg.d_head, turned, device)


def to_bridge(weights: Mapping[str, Tensor], cfg: LensConfig) -> dict[str, Tensor]:
    """Some or all weights of a model with this config, as entries of a bridge's state dict."""
    names, tensors = _names(cfg), {}
    for name, value in weights.items():
        if cfg.gated_mlp and name.endswith(("b_in", "b_out")):
            if value.any():
                raise MixlensError(
                    f"{name} isn't zero, and the gated MLPs of TransformerLens 4 have no biases: "
                    "install version 3, by pip install 'transformer-lens<4'"
                )
            continue
        if name.endswith(_BY_HEAD):
            value = value[..., _order(cfg, name, value.device)].movedim(-1, 1).flatten(0, 1)
        elif name.endswith(("W_O", *_TRANSPOSED)):
            value = value.flatten(0, -2).T
        tensors[names[name]] = value
    return tensors


def from_bridge(tensors: Mapping[str, Tensor], cfg: LensConfig) -> dict[str, Tensor]:
    """The inverse of `to_bridge`. A tensor that it doesn't know keeps its name."""
    weights, left = {}, dict(tensors)
    for name, theirs in _names(cfg).items():
        if (value := left.pop(theirs, None)) is None:
            continue
        if name.endswith(_BY_HEAD):
            value = value.unflatten(0, (-1, cfg.d_head)).movedim(1, -1)
            value = value[..., _order(cfg, name, value.device).argsort()]
        elif name.endswith("W_O"):
            value = value.T.unflatten(0, (-1, cfg.d_head))
        elif name.endswith(_TRANSPOSED):
            value = value.T
        weights[name] = value.contiguous()
        if cfg.gated_mlp and name.endswith(("W_in", "W_out")):
            weights[name.replace("W_", "b_")] = value.new_zeros(value.shape[-1])
    return weights | left
