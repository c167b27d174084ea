"""Our own model: a config and its weights, which the fused pass runs. It needs no TransformerLens.

Training, series and commands use it. A user who asks for a model gets `lens_model` of it.
"""

import torch
from jaxtyping import Float, Shaped
from torch import Tensor, nn

from mixlens.models.forward.fused import FusedPass
from mixlens.models.lens_config import LensConfig

# TransformerLens 3 stores the rotary tables up to this position, and extends them on demand.
_STORED_POSITIONS = 2048


class Transformer(nn.Module):
    """It has the state dict of a `HookedTransformer`, in the same order, and starts at zero.

    Args:
        cfg: one that `fused.supports`.
    """

    def __init__(self, cfg: LensConfig) -> None:
        super().__init__()
        self.cfg, self.real_input = cfg, cfg.real_input
        self.embed = _weights(cfg, W_E=(cfg.d_vocab, cfg.d_model))
        if cfg.positional_embedding_type == "standard":
            self.pos_embed = _weights(cfg, W_pos=(cfg.n_ctx, cfg.d_model))
        self.blocks = nn.ModuleList(_block(cfg) for _ in range(cfg.n_layers))
        self.ln_final = _norm(cfg)
        self.unembed = _weights(cfg, W_U=(cfg.d_model, cfg.d_vocab_out), b_U=(cfg.d_vocab_out,))
        self.eval()

    def forward(
        self, tokens: Shaped[Tensor, "batch pos *features"]
    ) -> Float[Tensor, "batch pos vocab"]:
        logits = FusedPass(dict(self.named_parameters()), self.cfg)(tokens)
        return logits.view(*tokens.shape[:2], -1)


def _weights(cfg: LensConfig, **shapes: tuple[int, ...]) -> nn.Module:
    module = nn.Module()
    for name, shape in shapes.items():
        start = torch.full(shape, float(name == "w"), dtype=cfg.dtype)  # a norm's gain is 1
        module.register_parameter(name, nn.Parameter(start))
    return module


def _norm(cfg: LensConfig) -> nn.Module:
    names = {"LN": ("w", "b"), "RMS": ("w",)}.get(cfg.normalization_type or "", ())
    return _weights(cfg, **dict.fromkeys(names, (cfg.d_model,)))


def _block(cfg: LensConfig) -> nn.Module:
    block, width, d_mlp = nn.Module(), cfg.d_model, cfg.d_mlp or 0
    block.ln1 = _norm(cfg)
    if not cfg.attn_only:
        block.ln2 = _norm(cfg)
    block.attn = _attention(cfg)
    if not cfg.attn_only:
        block.mlp = _weights(
            cfg, W_in=(width, d_mlp), b_in=(d_mlp,), W_out=(d_mlp, width), b_out=(width,)
        )
    return block


def _attention(cfg: LensConfig) -> nn.Module:
    read, bias = (cfg.n_heads, cfg.d_model, cfg.d_head), (cfg.n_heads, cfg.d_head)
    write, width = (cfg.n_heads, cfg.d_head, cfg.d_model), (cfg.d_model,)
    attention = _weights(
        cfg, W_Q=read, W_O=write, b_Q=bias, b_O=width, W_K=read, W_V=read, b_K=bias, b_V=bias
    )
    # We never read these. With them a checkpoint loads into a `HookedTransformer` as it is.
    attention.register_buffer("mask", torch.empty(0, 0, dtype=torch.bool))
    attention.register_buffer("IGNORE", torch.tensor(-torch.inf))
    if cfg.positional_embedding_type == "rotary":
        angles = rotary_angles(cfg, min(cfg.n_ctx, _STORED_POSITIONS))
        attention.register_buffer("rotary_sin", angles.sin())
        attention.register_buffer("rotary_cos", angles.cos())
    return attention


def rotary_angles(cfg: LensConfig, length: int) -> Float[Tensor, "pos rotary_dim"]:
    """By how much each dimension of a query or a key is turned."""
    pairs = (cfg.rotary_dim or cfg.d_head) // 2
    periods = cfg.rotary_base ** (torch.arange(pairs, dtype=cfg.dtype) / pairs)
    periods = periods.repeat_interleave(2) if cfg.rotary_adjacent_pairs else periods.repeat(2)
    return torch.arange(length, dtype=cfg.dtype)[:, None] / periods
