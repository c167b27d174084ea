"""Attention over packed queries, keys and values, by the fastest kernel for the shape.

Narrow causal heads on a CPU go through `attention.c`, which is compiled on first use. Everything
else, and any machine without a C compiler, takes torch's `scaled_dot_product_attention`.
"""

import ctypes
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from mixlens.models.forward.kernels.native import address, kernel

_WIDEST_NATIVE_HEAD = 32


def attend(
    qkv: Float[Tensor, "batch pos 3 head d_head"],
    turn: Float[Tensor, "pos pair 2"] | None,
    *,
    causal: bool,
) -> Float[Tensor, "batch pos head d_head"]:
    """softmax(q·k) v, for scaled queries. `turn` holds (cos, sin) for each adjacent pair."""
    if causal and native_kernel(qkv.shape[-1], qkv):
        packed = qkv.contiguous(), None if turn is None else turn.contiguous()
        z: Tensor = _Native.apply(*packed)  # type: ignore[no-untyped-call]
        return z
    qk, v = qkv.split([2, 1], dim=2)
    if turn is not None:
        pairs = torch.view_as_complex(qk.unflatten(-1, (-1, 2)))
        qk = torch.view_as_real(pairs * torch.view_as_complex(turn)[:, None, None]).flatten(-2)
    q, k, v = (x.transpose(1, 2) for x in (*qk.unbind(2), v.squeeze(2)))
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=1.0).transpose(1, 2)


def native_kernel(d_head: int, like: Tensor) -> Any:
    """The compiled function for this head width, or None where torch's kernel is used."""
    return kernel("attention", like, f"-DD={d_head}") if d_head <= _WIDEST_NATIVE_HEAD else None


def _launch(qkv: Tensor, *others: Tensor | None) -> None:
    batch, length, _, heads, d_head = qkv.shape
    pointers, sizes = map(address, (qkv, *others)), map(ctypes.c_long, (batch, length, heads))
    if native_kernel(d_head, qkv)(*pointers, *sizes, torch.get_num_threads()):
        raise MemoryError("no memory left for attention")


class _Native(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, turn: Tensor | None) -> Tensor:
        batch, length, _, heads, d_head = qkv.shape
        if turn is not None and (turn.shape, turn.dtype) != ((length, d_head // 2, 2), qkv.dtype):
            raise ValueError(f"rotary table {turn.shape} doesn't fit queries {qkv.shape}")
        z = qkv.new_empty(batch, length, heads, d_head)
        lse = qkv.new_empty(batch, heads, length) if ctx.needs_input_grad[0] else None
        _launch(qkv, turn, z, lse, None, None)
        ctx.save_for_backward(qkv, turn, z, lse)
        return z

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_z: Tensor) -> tuple[Tensor, None]:
        qkv, turn, z, lse = ctx.saved_tensors
        grad = torch.empty_like(qkv)
        _launch(qkv, turn, z, lse, grad_z.contiguous(), grad)
        return grad, None
