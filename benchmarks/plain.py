"""The model that a careful researcher would write in torch: packed QKV and fused attention."""

from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn


def _linear(weight: Tensor, bias: Tensor) -> nn.Linear:
    layer = nn.Linear(*weight.shape)
    layer.load_state_dict({"weight": weight.T, "bias": bias})
    return layer


class _Block(nn.Module):
    def __init__(self, block: Any) -> None:
        super().__init__()
        attn, mlp, self.cfg = block.attn, block.mlp, block.cfg
        packed = torch.stack([attn.W_Q, attn.W_K, attn.W_V]).movedim(2, 0).flatten(1)
        self.qkv = _linear(packed, torch.stack([attn.b_Q, attn.b_K, attn.b_V]).flatten())
        self.out = _linear(attn.W_O.flatten(0, 1), attn.b_O)
        self.ln1, self.ln2 = (nn.LayerNorm(self.cfg.d_model, self.cfg.eps) for _ in range(2))
        self.mlp = nn.Sequential(
            _linear(mlp.W_in, mlp.b_in), nn.ReLU(True), _linear(mlp.W_out, mlp.b_out)
        )
        self.turn = (attn.rotary_cos, attn.rotary_sin) if hasattr(attn, "rotary_cos") else None

    def forward(self, x: Float[Tensor, "batch pos d"]) -> Float[Tensor, "batch pos d"]:
        qkv = self.qkv(self.ln1(x)).unflatten(-1, (3, self.cfg.n_heads, -1)).permute(2, 0, 3, 1, 4)
        qk, v = qkv.split([2, 1])
        if self.turn:
            (cos, sin), (a, b) = (t[: x.shape[1]] for t in self.turn), qk.chunk(2, dim=-1)
            qk = qk * cos + torch.cat([-b, a], dim=-1) * sin
        z = F.scaled_dot_product_attention(*qk, v.squeeze(0), is_causal=True)
        x = x + self.out(z.transpose(1, 2).flatten(2))
        return x + self.mlp(self.ln2(x))


class PlainModel(nn.Module):
    """With the weights of an untrained `HookedTransformer`."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.embed = nn.Embedding.from_pretrained(model.W_E.detach().clone(), freeze=False)
        self.positions = model.W_pos.detach() if hasattr(model, "pos_embed") else None
        final = nn.LayerNorm(model.cfg.d_model, model.cfg.eps), _linear(model.W_U, model.b_U)
        self.layers = nn.Sequential(*map(_Block, model.blocks), *final)

    def forward(self, tokens: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos vocab"]:
        x = self.embed(tokens)
        return self.layers(x if self.positions is None else x + self.positions[: x.shape[1]])
