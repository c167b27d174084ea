"""The fused forward pass: a pure function of a transformer's parameters and config, with every site.

Queries, keys and values come from one matrix product, an attention pattern is made only for an edit
that reads it, and logits are computed only where they are asked for. `hooked.py` takes the models
that `supports` turns down.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mixlens.models.forward.backend import Edits, Pointwise, Site, SiteKind, Trace
from mixlens.models.forward.kernels.attention import KeyValueCache, attend, rotate
from mixlens.models.forward.kernels.dense import ACTIVATIONS, NO_NORM, Linear, Norm, dense
from mixlens.models.forward.patterns import FixedPatterns
from mixlens.models.lens_config import INERT, REAL_INPUT, LensConfig, score_divisor

_ACTIVATIONS = {name: function for name, (_, function) in ACTIVATIONS.items()}
_ACTIVATIONS["solu"] = lambda x: x * x.softmax(dim=-1)
_CHOICES: dict[str, tuple[object, ...]] = {
    "act_fn": tuple(_ACTIVATIONS),
    "normalization_type": ("LN", "LNPre", "RMS", "RMSPre", None),
    "positional_embedding_type": ("standard", "rotary"),
    "attention_dir": ("causal", "bidirectional"),
    "original_architecture": (None, "GPT2LMHeadModel"),
    "dtype": (torch.float32, torch.float64),
}
# The fields that this pass reads. Any other that changes the logits must be at its default.
_READ = {
    *("d_model", "d_head", "n_layers", "n_ctx", "n_heads", "d_mlp", "d_vocab", "d_vocab_out"),
    *("attn_only", "eps", "use_attn_scale", "attn_scale", "scale_attn_by_inverse_layer_idx"),
    *("rotary_dim", "rotary_base", "rotary_adjacent_pairs", REAL_INPUT),
}
_INPUTS: tuple[SiteKind, ...] = ("q_input", "k_input", "v_input")
_BEFORE_Z: tuple[SiteKind, ...] = ("resid_pre", *_INPUTS, "pattern")
# Up to this vocabulary a stack embeds by a product, whose gradient is faster than a look-up's.
_LARGEST_ONE_HOT = 128

LayerEdits = Mapping[SiteKind, Callable[[Tensor], Tensor]]


def supports(cfg: Any) -> bool:
    """Whether this pass computes the model of a `LensConfig` or a `HookedTransformerConfig`."""
    rotary = cfg.positional_embedding_type == "rotary"
    if rotary and (cfg.d_head % 2 or cfg.rotary_dim % 2 or cfg.rotary_dim > cfg.d_head):
        return False
    return all(
        getattr(cfg, field.name) in _CHOICES.get(field.name, (field.default,))
        for field in dataclasses.fields(cfg)
        if field.name not in _READ | INERT and not (field.name == "act_fn" and cfg.attn_only)
    )


class FusedPass:
    """Packs the parameters once; each call is then a forward pass through which gradients flow.

    For a stack of runs, every parameter has a leading axis of runs. The batch then holds equally
    many rows for each run in turn, and all its positions are selected.
    """

    def __init__(self, parameters: Mapping[str, Tensor], cfg: LensConfig) -> None:
        self._weights, self._cfg = parameters, cfg
        self._qkv = [self._pack(layer) for layer in range(cfg.n_layers)]

    def __call__(
        self,
        tokens: Int[Tensor, "batch pos"],
        select: Bool[Tensor, "batch pos"] | None = None,
        edits: Edits | None = None,
        trace: Trace | None = None,
        past: Sequence[KeyValueCache] = (),
    ) -> Float[Tensor, "selected vocab"]:
        """Logits at the selected positions (by default all), in row order.

        An unedited pass fills `trace`. An edited one starts from it, at the first layer touched.
        With `past`, a cache for each layer, the tokens continue the strings that it holds.
        """
        cfg, edits = self._cfg, edits or {}
        known = trace if edits and trace else {}
        record = trace if trace is not None and not edits else None
        first = min(site.layer for site in edits) if known else 0
        turn, start = None, past[0].length if past else 0
        if cfg.positional_embedding_type == "rotary":
            rotary = cfg.d_head, cfg.rotary_dim, cfg.rotary_base
            turn = _turns(start + tokens.shape[1], *rotary, cfg.dtype, tokens.device)[start:]
        if select is not None and select.all():
            select = None

        def at(site: Site, activation: Tensor) -> Tensor:
            if record is not None and site.kind in ("resid_pre", "z"):
                record[site] = activation
            return edits[site](activation) if site in edits else activation

        resid = known[Site("resid_pre", first)] if known else self._embed(tokens, start)
        for layer in range(first, cfg.n_layers):
            resid = at(Site("resid_pre", layer), resid)
            own = {site.kind: edit for site, edit in edits.items() if site.layer == layer}
            last = layer == cfg.n_layers - 1
            if known and layer == first and not own.keys() & _BEFORE_Z:
                z = known[Site("z", layer)]
            else:
                wanted = select if last and record is None and _pointwise(own) else None
                qkv = self._project(layer, resid, own)
                z = self._attend(qkv, turn, past[layer] if past else None, wanted, own)
            z = at(Site("z", layer), z).flatten(-2)
            if select is not None and last and own.keys() <= {*_BEFORE_Z, "z"}:
                # No position reads another from here on, so the unscored ones can go.
                resid, z, select = resid[select], z[select], None
            attn_out = dense(z, NO_NORM, self._linear(f"blocks.{layer}.attn", "O"))
            resid = resid + at(Site("attn_out", layer), attn_out)
            if not cfg.attn_only:
                resid = at(Site("resid_mid", layer), resid)
                mlp_out = self._mlp(layer, at(Site("mlp_in", layer), resid), own.get("post"))
                resid = resid + at(Site("mlp_out", layer), mlp_out)
            resid = at(Site("resid_post", layer), resid)
        resid = resid.flatten(0, -2) if select is None else resid[select]
        return dense(resid, self._norm("ln_final"), self._linear("unembed", "U"))

    def _embed(self, tokens: Tensor, start: int) -> Tensor:
        W_E = self._weights["embed.W_E"]
        if tokens.is_floating_point():
            rows = tokens.to(W_E.dtype).unflatten(0, (*W_E.shape[:-2], -1))
            resid = dense(rows, NO_NORM, (W_E, torch.zeros_like(W_E[..., 0, :])))
        else:
            resid = F.embedding(tokens, W_E) if W_E.ndim == 2 else _embed_runs(tokens, W_E)
        if self._cfg.positional_embedding_type == "standard":
            W_pos = self._weights["pos_embed.W_pos"]
            resid = resid + W_pos[..., None, start : start + tokens.shape[1], :]
        return resid.flatten(0, -3)

    def _project(
        self, layer: int, resid: Tensor, edits: LayerEdits
    ) -> Float[Tensor, "batch pos 3 head d_head"]:
        norm, heads = self._norm(f"blocks.{layer}.ln1"), self._cfg.n_heads
        qkv: Tensor = dense(resid, norm, self._qkv[layer]).unflatten(-1, (3, heads, -1))
        if not any(kind in edits for kind in _INPUTS):  # torch 2.11 can't compile `keys() &`
            return qkv
        # Each head reads a stream of its own, so the heads are computed like the runs of a stack.
        weight, bias = (x.unflatten(-1, (3, heads, -1)) for x in self._qkv[layer])
        gain, shift = (x if x is None else x.expand(heads, -1) for x in (norm.gain, norm.bias))
        norm, projected = norm._replace(gain=gain, bias=shift), list(qkv.unbind(2))
        for index, kind in enumerate(_INPUTS):
            if kind in edits:
                streams = edits[kind](resid[:, :, None].expand(-1, -1, heads, -1)).movedim(2, 0)
                linear = weight[:, index].transpose(0, 1), bias[index]
                projected[index] = dense(streams, norm, linear).movedim(0, 2)
        return torch.stack(projected, dim=2)

    def _attend(
        self,
        qkv: Tensor,
        turn: Tensor | None,
        cache: KeyValueCache | None,
        wanted: Tensor | None,
        edits: LayerEdits,
    ) -> Float[Tensor, "batch pos head d_head"]:
        causal, edit = self._cfg.attention_dir == "causal", edits.get("pattern")
        if cache is not None:
            if edit is not None:
                raise ValueError("a pass with a key-value cache has no pattern to edit")
            return cache.attend(qkv, turn)
        unedited = functools.partial(attend, qkv, turn, causal=causal, wanted=wanted)
        if edit is None:
            return unedited()
        if isinstance(edit, FixedPatterns):
            return edit.outputs(qkv[:, :, 2], unedited)
        pattern: Tensor = edit(_pattern(qkv, turn, causal=causal))
        return (pattern @ qkv[:, :, 2].transpose(1, 2)).transpose(1, 2)

    def _mlp(self, layer: int, resid: Tensor, edit: Callable[[Tensor], Tensor] | None) -> Tensor:
        first, second = (self._linear(f"blocks.{layer}.mlp", name) for name in ("in", "out"))
        norm, act_fn = self._norm(f"blocks.{layer}.ln2"), self._cfg.act_fn
        if edit is None and act_fn in ACTIVATIONS:
            return dense(resid, norm, first, second, act_fn)
        neurons = _ACTIVATIONS[act_fn](dense(resid, norm, first))
        return dense(neurons if edit is None else edit(neurons), NO_NORM, second)

    def _linear(self, module: str, name: str) -> Linear:
        weight, bias = (self._weights[f"{module}.{kind}_{name}"] for kind in "Wb")
        return weight.flatten(bias.ndim - 1, -2), bias

    def _norm(self, module: str) -> Norm:
        gain, bias = self._weights.get(f"{module}.w"), self._weights.get(f"{module}.b")
        return Norm(self._cfg.normalization_type, self._cfg.eps, gain, bias)

    def _pack(self, layer: int) -> Linear:
        """One matrix and one bias, with the queries scaled and rotary partners side by side."""
        cfg, prefix = self._cfg, f"blocks.{layer}.attn"
        W = torch.stack([self._weights[f"{prefix}.W_{name}"] for name in "QKV"], dim=-4)
        b = torch.stack([self._weights[f"{prefix}.b_{name}"] for name in "QKV"], dim=-3)
        halves = cfg.positional_embedding_type == "rotary" and not cfg.rotary_adjacent_pairs
        turned, divisor = cfg.rotary_dim if halves else 0, score_divisor(cfg, layer)
        maps = _head_maps(cfg.d_head, turned, divisor, W.dtype, W.device)
        packed = torch.cat([W, b.unsqueeze(-2)], dim=-2).flatten(-3, -2) @ maps
        by_input = packed.unflatten(-2, (cfg.n_heads, -1)).movedim(-2, -4).flatten(-3)
        weight, bias = by_input.split(cfg.d_model, dim=-2)
        return weight, bias.squeeze(-2)


def _pointwise(edits: LayerEdits) -> bool:
    """Whether no edit looks at the heads' outputs at a position that isn't scored."""
    later = (edit for kind, edit in edits.items() if kind not in _BEFORE_Z)
    return all(isinstance(edit, Pointwise) for edit in later)


def _pattern(
    qkv: Float[Tensor, "batch pos 3 head d_head"], turn: Tensor | None, *, causal: bool
) -> Float[Tensor, "batch head query key"]:
    (batch, length, _, heads, _), (q, k, _) = qkv.shape, qkv.unbind(2)
    if turn is not None:
        q, k = rotate(q, turn), rotate(k, turn)
    hidden = qkv.new_full((length, length), -torch.inf if causal else 0).triu_(1)
    pattern = qkv.new_empty(batch, heads, length, length)
    for head in range(heads):  # so that only one head's scores are held beside the result
        pattern[:, head] = torch.baddbmm(hidden, q[:, :, head], k[:, :, head].mT).softmax(dim=-1)
    return pattern


def _embed_runs(
    tokens: Int[Tensor, "rows pos"], W_E: Float[Tensor, "run vocab d_model"]
) -> Float[Tensor, "run batch pos d_model"]:
    runs, vocab, d_model = W_E.shape
    tokens = tokens.unflatten(0, (runs, -1))
    if vocab > _LARGEST_ONE_HOT:
        first_rows = vocab * torch.arange(runs, device=tokens.device)
        return F.embedding(tokens + first_rows[:, None, None], W_E.flatten(0, 1))
    one_hot = (tokens[..., None] == torch.arange(vocab, device=tokens.device)).to(W_E.dtype)
    return dense(one_hot, NO_NORM, (W_E, W_E.new_zeros(runs, d_model))).to(W_E.dtype)


def _kept_on_cpu(table: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Cache a table whose last argument is its device. A CUDA graph must own all that it reads."""
    kept = functools.lru_cache(maxsize=64)(torch.inference_mode(False)(table))

    def get(*arguments: Any) -> Tensor:
        fresh = arguments[-1].type != "cpu" or torch.compiler.is_compiling()
        return table(*arguments) if fresh else kept(*arguments)

    return get


def adjacent_order(d_head: int, rotary_dim: int, device: torch.device) -> Int[Tensor, "d_head"]:
    """An order of a head's dimensions that puts partners from the two halves side by side."""
    column = torch.arange(d_head, device=device)
    return torch.where(column < rotary_dim, column // 2 + column % 2 * (rotary_dim // 2), column)


@_kept_on_cpu
def _head_maps(
    d_head: int, rotary_dim: int, scale: float, dtype: torch.dtype, device: torch.device
) -> Float[Tensor, "3 d_head d_head"]:
    """What packing does to q, k and v. Reordering q and k alike leaves their products as they are."""
    column = torch.arange(d_head, device=device)
    source = adjacent_order(d_head, rotary_dim, device)
    reorder, same = ((column[:, None] == rows).to(dtype) for rows in (source, column))
    return torch.stack([reorder / scale, reorder, same])


@_kept_on_cpu
def _turns(
    length: int, d_head: int, rotary_dim: int, base: int, dtype: torch.dtype, device: torch.device
) -> Float[Tensor, "pos pair 2"]:
    pair = torch.arange(d_head // 2, dtype=dtype, device=device)
    period = base ** (pair / (rotary_dim / 2))
    angles = torch.arange(length, dtype=dtype, device=device)[:, None] / period
    angles = angles * (pair < rotary_dim // 2)
    return torch.stack([angles.cos(), angles.sin()], dim=-1)
