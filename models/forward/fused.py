"""The fused forward pass: a pure function of a `HookedTransformer`'s own parameters and config.

Queries, keys and values come from one matrix product, no attention matrix is kept, and logits are
computed only where they are asked for. `hooked.py` takes the models that `supports` turns down.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mixlens.models.forward.kernels.attention import attend
from mixlens.models.forward.kernels.dense import ACTIVATIONS, NO_NORM, Linear, Norm, dense
from mixlens.models.forward.sites import Edits, Site, Trace

_CHOICES: dict[str, tuple[object, ...]] = {
    "act_fn": tuple(ACTIVATIONS),
    "normalization_type": ("LN", "LNPre", "RMS", "RMSPre", None),
    "positional_embedding_type": ("standard", "rotary"),
    "attention_dir": ("causal", "bidirectional"),
    "original_architecture": (None, "GPT2LMHeadModel"),
    "dtype": (torch.float32, torch.float64),
}
# Fields that this pass reads, or that don't change the logits. Any other must be at its default.
_FREE = {
    *("d_model", "d_head", "n_layers", "n_ctx", "n_heads", "d_mlp", "d_vocab", "d_vocab_out"),
    *("attn_only", "eps", "use_attn_scale", "attn_scale", "scale_attn_by_inverse_layer_idx"),
    *("rotary_dim", "rotary_base", "rotary_adjacent_pairs"),
    *("use_attn_result", "use_split_qkv_input", "use_attn_in", "use_hook_mlp_in"),
    *("use_hook_tokens", "device", "model_name", "seed", "n_params", "layer_norm_folding"),
    *("init_mode", "init_weights", "initializer_range", "tie_word_embeddings"),
    *("tokenizer_name", "tokenizer_prepends_bos", "default_prepend_bos", "trust_remote_code"),
    *("from_checkpoint", "checkpoint_index", "checkpoint_label_type", "checkpoint_value"),
}


def supports(cfg: Any) -> bool:
    if cfg.positional_embedding_type == "rotary" and (cfg.d_head % 2 or cfg.rotary_dim % 2):
        return False
    return all(
        getattr(cfg, field.name) in _CHOICES.get(field.name, (field.default,))
        for field in dataclasses.fields(cfg)
        if field.name not in _FREE and not (field.name == "act_fn" and cfg.attn_only)
    )


class FusedPass:
    """Packs the parameters once; each call is then a forward pass through which gradients flow."""

    def __init__(self, parameters: Mapping[str, Tensor], cfg: Any) -> None:
        self._weights, self._cfg = parameters, cfg
        self._qkv = [self._pack(layer) for layer in range(cfg.n_layers)]

    def __call__(
        self,
        tokens: Int[Tensor, "batch pos"],
        select: Bool[Tensor, "batch pos"] | None = None,
        edits: Edits | None = None,
        trace: Trace | None = None,
    ) -> Float[Tensor, "selected vocab"]:
        """Logits at the selected positions (by default all), in row order.

        An unedited pass fills `trace`. An edited one starts from it, at the first layer touched.
        """
        cfg, edits = self._cfg, edits or {}
        known = trace if edits and trace else {}
        record = trace if trace is not None and not edits else None
        first = min(site.layer for site in edits) if known else 0
        turn = None
        if cfg.positional_embedding_type == "rotary":
            rotary = cfg.d_head, cfg.rotary_dim, cfg.rotary_base
            turn = _turns(tokens.shape[1], *rotary, cfg.dtype, tokens.device)
        if select is not None and select.all():
            select = None

        def at(site: Site, activation: Tensor) -> Tensor:
            if record is not None and site.kind in ("resid_pre", "z"):
                record[site] = activation
            return edits[site](activation) if site in edits else activation

        resid = known[Site("resid_pre", first)] if known else self._embed(tokens)
        for layer in range(first, cfg.n_layers):
            resid = at(Site("resid_pre", layer), resid)
            if known and layer == first and Site("resid_pre", layer) not in edits:
                z = known[Site("z", layer)]
            else:
                z = self._attend(layer, resid, turn)
            z = at(Site("z", layer), z).flatten(-2)
            after = Site("attn_out", layer), Site("mlp_out", layer)
            if select is not None and layer == cfg.n_layers - 1 and not edits.keys() & after:
                # No position reads another from here on, so the unscored ones can go.
                resid, z, select = resid[select], z[select], None
            attn_out = dense(z, NO_NORM, self._linear(f"blocks.{layer}.attn", "O"))
            resid = resid + at(after[0], attn_out)
            if not cfg.attn_only:
                resid = resid + at(after[1], self._mlp(layer, resid))
        resid = resid.flatten(0, -2) if select is None else resid[select]
        return dense(resid, self._norm("ln_final"), self._linear("unembed", "U"))

    def _embed(self, tokens: Tensor) -> Tensor:
        resid = F.embedding(tokens, self._weights["embed.W_E"])
        if self._cfg.positional_embedding_type == "standard":
            resid = resid + self._weights["pos_embed.W_pos"][: tokens.shape[1]]
        return resid

    def _attend(self, layer: int, resid: Tensor, turn: Tensor | None) -> Tensor:
        qkv = dense(resid, self._norm(f"blocks.{layer}.ln1"), self._qkv[layer])
        qkv = qkv.unflatten(-1, (3, self._cfg.n_heads, self._cfg.d_head))
        return attend(qkv, turn, causal=self._cfg.attention_dir == "causal")

    def _mlp(self, layer: int, resid: Tensor) -> Tensor:
        first, second = (self._linear(f"blocks.{layer}.mlp", name) for name in ("in", "out"))
        return dense(resid, self._norm(f"blocks.{layer}.ln2"), first, second, self._cfg.act_fn)

    def _linear(self, module: str, name: str) -> Linear:
        weight = self._weights[f"{module}.W_{name}"].flatten(0, -2)
        return weight, self._weights[f"{module}.b_{name}"]

    def _norm(self, module: str) -> Norm:
        gain, bias = self._weights.get(f"{module}.w"), self._weights.get(f"{module}.b")
        return Norm(self._cfg.normalization_type, self._cfg.eps, gain, bias)

    def _pack(self, layer: int) -> Linear:
        """One matrix and one bias, with the queries scaled and rotary partners side by side."""
        cfg, prefix = self._cfg, f"blocks.{layer}.attn"
        scale = float(cfg.attn_scale) if cfg.use_attn_scale else 1.0
        scale *= layer + 1 if cfg.scale_attn_by_inverse_layer_idx else 1
        W, b = (torch.stack([self._weights[f"{prefix}.{k}_{n}"] for n in "QKV"]) for k in "Wb")
        halves = cfg.positional_embedding_type == "rotary" and not cfg.rotary_adjacent_pairs
        maps = _head_maps(cfg.d_head, cfg.rotary_dim if halves else 0, scale, W.dtype, W.device)
        packed = torch.bmm(torch.cat([W, b[:, :, None]], dim=2).flatten(1, 2), maps)
        weight, bias = packed.unflatten(1, (cfg.n_heads, -1)).movedim(2, 0).split(cfg.d_model)
        return weight.flatten(1), bias.flatten()


@functools.lru_cache(maxsize=256)
@torch.inference_mode(False)
def _head_maps(
    d_head: int, rotary_dim: int, scale: float, dtype: torch.dtype, device: torch.device
) -> Float[Tensor, "3 d_head d_head"]:
    """What packing does to q, k and v. Reordering q and k alike leaves their products as they are."""
    pairs = torch.arange(rotary_dim).view(2, rotary_dim // 2).T.flatten()
    same = torch.eye(d_head, dtype=dtype)
    reorder = same[:, torch.cat([pairs, torch.arange(rotary_dim, d_head)])]
    return torch.stack([reorder / scale, reorder, same]).to(device)


@functools.lru_cache(maxsize=16)
@torch.inference_mode(False)
def _turns(
    length: int, d_head: int, rotary_dim: int, base: int, dtype: torch.dtype, device: torch.device
) -> Float[Tensor, "pos pair 2"]:
    pair = torch.arange(d_head // 2, dtype=dtype, device=device)
    period = base ** (pair / (rotary_dim / 2))
    angles = torch.arange(length, dtype=dtype, device=device)[:, None] / period
    angles = angles * (pair < rotary_dim // 2)
    return torch.stack([angles.cos(), angles.sin()], dim=-1)
