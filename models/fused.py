"""The fused forward pass: a pure function of a `HookedTransformer`'s own parameters and config.

Queries, keys and values come from one matrix product, no attention matrix is kept, and logits are
computed only where they are asked for. `hooked.py` takes the models that `supports` turns down.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mixlens.models.attention import attend
from mixlens.models.mlp import ACTIVATIONS, mlp
from mixlens.models.sites import Edits, Site, Trace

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
        turn = self._turn(tokens.shape[1], tokens.device)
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
            resid = resid + at(after[0], self._linear(z, f"blocks.{layer}.attn", "O"))
            if not cfg.attn_only:
                resid = resid + at(after[1], self._mlp(layer, resid))
        resid = resid.flatten(0, -2) if select is None else resid[select]
        return self._linear(self._norm("ln_final", resid), "unembed", "U")

    def _embed(self, tokens: Tensor) -> Tensor:
        resid = F.embedding(tokens, self._weights["embed.W_E"])
        if self._cfg.positional_embedding_type == "standard":
            resid = resid + self._weights["pos_embed.W_pos"][: tokens.shape[1]]
        return resid

    def _attend(self, layer: int, resid: Tensor, turn: Tensor | None) -> Tensor:
        qkv = F.linear(self._norm(f"blocks.{layer}.ln1", resid), *self._qkv[layer])
        qkv = qkv.unflatten(-1, (3, self._cfg.n_heads, self._cfg.d_head))
        return attend(qkv, turn, causal=self._cfg.attention_dir == "causal")

    def _mlp(self, layer: int, resid: Tensor) -> Tensor:
        normed = self._norm(f"blocks.{layer}.ln2", resid).flatten(0, -2)
        names = "W_in", "b_in", "W_out", "b_out"
        W_in, b_in, W_out, b_out = (self._weights[f"blocks.{layer}.mlp.{name}"] for name in names)
        return mlp(normed, W_in, b_in, W_out, b_out, self._cfg.act_fn).view_as(resid)

    def _linear(self, x: Tensor, module: str, name: str) -> Tensor:
        weight = self._weights[f"{module}.W_{name}"].flatten(0, -2)
        return F.linear(x, weight.T, self._weights[f"{module}.b_{name}"])

    def _norm(self, module: str, x: Tensor) -> Tensor:
        kind, shape = self._cfg.normalization_type, x.shape[-1:]
        if kind is None:
            return x
        gain, bias = self._weights.get(f"{module}.w"), self._weights.get(f"{module}.b")
        if kind.startswith("RMS"):
            return F.rms_norm(x, shape, gain, self._cfg.eps)
        return F.layer_norm(x, shape, gain, bias, self._cfg.eps)

    def _pack(self, layer: int) -> tuple[Float[Tensor, "qkv d_model"], Float[Tensor, "qkv"]]:
        """One matrix and one bias, with the queries scaled and rotary partners side by side."""
        cfg = self._cfg
        scale = float(cfg.attn_scale) if cfg.use_attn_scale else 1.0
        scale *= layer + 1 if cfg.scale_attn_by_inverse_layer_idx else 1
        packed = []
        for kind in "Wb":
            q, k, v = (self._weights[f"blocks.{layer}.attn.{kind}_{name}"] for name in "QKV")
            qk = torch.stack([q / scale, k])
            if cfg.positional_embedding_type == "rotary" and not cfg.rotary_adjacent_pairs:
                # Reordering q and k alike leaves their products as they are.
                pairs = torch.arange(cfg.rotary_dim).view(2, -1).T.flatten()
                order = torch.cat([pairs, torch.arange(cfg.rotary_dim, cfg.d_head)])
                qk = qk.index_select(-1, order.to(qk.device))
            packed.append(torch.cat([qk, v[None]]))
        return packed[0].mT.flatten(0, 2), packed[1].flatten()

    def _turn(self, length: int, device: torch.device) -> Float[Tensor, "pos pair 2"] | None:
        cfg = self._cfg
        if cfg.positional_embedding_type != "rotary":
            return None
        pair = torch.arange(cfg.d_head // 2, dtype=cfg.dtype, device=device)
        period = cfg.rotary_base ** (pair / (cfg.rotary_dim / 2))
        angles = torch.arange(length, dtype=cfg.dtype, device=device)[:, None] / period
        angles = angles * (pair < cfg.rotary_dim // 2)
        return torch.stack([angles.cos(), angles.sin()], dim=-1)
