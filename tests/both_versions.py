"""What tests need of a `HookedTransformer`, on either version of TransformerLens."""

import copy

import torch
import torch.nn.functional as F
from transformer_lens.hook_points import HookPoint

from mixlens.models import lens
from mixlens.models.transformer import Transformer

ACTIVATIONS = {"relu": F.relu, "gelu": F.gelu, "silu": F.silu}


def state_dict_3(model):
    """The state dict that a `HookedTransformer` with these weights has."""
    if lens.is_hooked_transformer(model):
        return model.state_dict()
    weights = {name: value.detach() for name, value in lens.parameters_of(model).items()}
    return weights | dict(Transformer(lens.config_of(model)).named_buffers())


def rotated_in(model, cache, layer, letter):
    """The queries or keys `[batch, pos, head, d_head]` after any rotation, which a bridge hides."""
    vectors = cache[letter, layer]
    if model.cfg.positional_embedding_type != "rotary":
        return vectors
    if lens.is_hooked_transformer(model):
        return cache[f"rot_{letter}", layer]
    return model.original_model.rotary.apply_rope(*[vectors.transpose(1, 2)] * 2)[0].transpose(1, 2)


def scores_in(model, cache, layer):
    """The attention scores. A bridge's `hook_attn_scores` shows the pattern instead."""
    if lens.is_hooked_transformer(model):
        return cache["attn_scores", layer]
    q, k = (rotated_in(model, cache, layer, letter).transpose(1, 2) for letter in "qk")
    return q @ k.repeat_interleave(q.shape[1] // k.shape[1], 1).mT / model.blocks[layer].attn.scale


def with_every_hook(model):
    """A copy, for `run_with_hooks`, `run_with_cache` by full names, and `named_parameters`.

    A bridge has no working hooks on each head's inputs and result, and its `hook_resid_mid` is only
    the MLP's input. So a naive transformer takes its place, once their logits agree.
    """
    if lens.is_hooked_transformer(model):
        model = copy.deepcopy(model)
        model.cfg.use_attn_in = False
        model.cfg.use_split_qkv_input = model.cfg.use_attn_result = model.cfg.use_hook_mlp_in = True
        return model
    naive, tokens = Naive(model), torch.arange(min(model.cfg.n_ctx, 7))[None] % model.cfg.d_vocab
    torch.testing.assert_close(naive.run_with_hooks(tokens), model(tokens), atol=1e-4, rtol=1e-5)
    return naive


class Naive:
    def __init__(self, bridge):
        self.cfg, self.b_O, own = lens.config_of(bridge), bridge.b_O, lens.parameters_of(bridge)
        self.weights = {name: x.detach().clone().requires_grad_() for name, x in own.items()}

    def named_parameters(self):
        return self.weights.items()

    def run_with_cache(self, tokens):
        cache = {}
        keep = (lambda name: True, lambda x, hook: cache.update({hook.name: x.detach()}))
        return self.run_with_hooks(tokens, fwd_hooks=[keep]), cache

    def run_with_hooks(self, tokens, fwd_hooks=()):
        def at(name, x):
            point = HookPoint()
            point.name = name
            for wanted, function in fwd_hooks:
                if wanted == name or (callable(wanted) and wanted(name)):
                    edited = function(x, hook=point)
                    x = x if edited is None else edited
            return x

        cfg, w = self.cfg, self.weights
        resid = w["embed.W_E"][tokens]
        positions = w["pos_embed.W_pos"][: tokens.shape[1]] if "pos_embed.W_pos" in w else 0
        if cfg.positional_embedding_type == "standard":
            resid, positions = resid + positions, 0
        for layer in range(cfg.n_layers):
            resid = self.block(f"blocks.{layer}.", resid, positions, at)
        return self.norm("ln_final", resid) @ w["unembed.W_U"] + w["unembed.b_U"]

    def block(self, block, resid, positions, at):
        cfg = self.cfg
        w = {name.removeprefix(block).replace("._", "."): x for name, x in self.weights.items()}
        resid, qkv = at(f"{block}hook_resid_pre", resid), []
        for letter in "QKV":
            weight, bias = w[f"attn.W_{letter}"], w[f"attn.b_{letter}"]
            streams = torch.stack([resid] * len(weight), dim=2)
            read = self.norm(f"{block}ln1", at(f"{block}hook_{letter.lower()}_input", streams))
            read = read.transpose(1, 2) + (0 if letter == "V" else positions)
            projected = read @ weight + bias[:, None]
            qkv.append(projected.repeat_interleave(cfg.n_heads // len(weight), dim=1))
        q, k, v = qkv
        if cfg.positional_embedding_type == "rotary":
            q, k = self.rotated(q), self.rotated(k)
        scores = q @ k.mT / cfg.attn_scale
        if cfg.attention_dir == "causal":
            scores = scores + torch.full_like(scores, -torch.inf).triu(1)
        z = at(f"{block}attn.hook_pattern", scores.softmax(dim=-1)) @ v
        z = at(f"{block}attn.hook_z", z.transpose(1, 2).clone())
        result = at(f"{block}attn.hook_result", torch.einsum("bphe,hed->bphd", z, w["attn.W_O"]))
        resid = resid + at(f"{block}hook_attn_out", result.sum(dim=2) + w["attn.b_O"])
        if not cfg.attn_only:
            resid = at(f"{block}hook_resid_mid", resid)
            read = self.norm(f"{block}ln2", at(f"{block}hook_mlp_in", resid.clone()))
            post = ACTIVATIONS[cfg.act_fn](read @ w["mlp.W_in"] + w["mlp.b_in"])
            written = at(f"{block}mlp.hook_post", post) @ w["mlp.W_out"] + w["mlp.b_out"]
            resid = resid + at(f"{block}hook_mlp_out", written)
        return at(f"{block}hook_resid_post", resid)

    def norm(self, name, x):
        if (kind := self.cfg.normalization_type) is None:
            return x
        x = (F.layer_norm if kind.startswith("LN") else F.rms_norm)(
            x, x.shape[-1:], eps=self.cfg.eps
        )
        return x * self.weights.get(f"{name}.w", 1) + self.weights.get(f"{name}.b", 0)

    def rotated(self, x):
        half, turned = self.cfg.rotary_dim // 2, x.clone()
        for j in range(half):
            a, b = (2 * j, 2 * j + 1) if self.cfg.rotary_adjacent_pairs else (j, j + half)
            angle = torch.arange(x.shape[2]) * self.cfg.rotary_base ** (-j / half)
            turned[..., a] = x[..., a] * angle.cos() - x[..., b] * angle.sin()
            turned[..., b] = x[..., b] * angle.cos() + x[..., a] * angle.sin()
        return turned
