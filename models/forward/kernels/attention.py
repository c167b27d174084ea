"""Attention over packed queries, keys and values, by the fastest kernel for the shape.

Narrow causal heads on a CPU go through `attention.c`, which is compiled on first use. Everything
else, and any machine without a C compiler, takes torch's `scaled_dot_product_attention`.
"""

import ctypes
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from mixlens.models.forward.kernels.native import address, kernel

_WIDEST_NATIVE_HEAD = 32
_LARGEST_BATCH = 65_535  # CUDA's limit on the blocks of a grid


def attend(
    qkv: Float[Tensor, "batch pos 3 head d_head"],
    turn: Float[Tensor, "pos pair 2"] | None,
    *,
    causal: bool,
    wanted: Bool[Tensor, "batch pos"] | None = None,
) -> Float[Tensor, "batch pos head d_head"]:
    """softmax(q·k) v, for scaled queries. `turn` holds (cos, sin) for each adjacent pair.

    The result may be zero at positions that are not `wanted`.
    """
    d_head = qkv.shape[-1]
    if causal and (function := native_kernel(d_head, qkv)):
        packed = qkv.contiguous(), None if turn is None else turn.contiguous()
        wanted = None if wanted is None or qkv.requires_grad else wanted.contiguous()
        z: Tensor = _Native.apply(function, *packed, wanted)  # type: ignore[no-untyped-call]
        return z
    q, k, v = qkv.unbind(2)
    if turn is not None:
        q, k = rotate(q, turn).to(v.dtype), rotate(k, turn).to(v.dtype)
    if d_head % 8:  # flash attention needs a multiple of 8, and zeros change no product
        q, k, v = (F.pad(x, (0, -d_head % 8)) for x in (q, k, v))
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    fused = partial(F.scaled_dot_product_attention, is_causal=causal, scale=1.0)
    if len(qkv) <= _LARGEST_BATCH:
        z = fused(q, k, v)
    else:
        parts = zip(*(x.split(_LARGEST_BATCH) for x in (q, k, v)), strict=True)
        z = torch.cat([fused(*part) for part in parts])
    return z.transpose(1, 2)[..., :d_head]


def rotate(
    x: Float[Tensor, "batch pos head d_head"], turn: Float[Tensor, "pos pair 2"]
) -> Float[Tensor, "batch pos head d_head"]:
    """Turn each adjacent pair (a, b) into (a cos − b sin, b cos + a sin)."""
    pairs, (cos, sin) = x.unflatten(-1, (-1, 2)), turn[:, None].split(1, dim=-1)
    turned: Tensor = pairs * cos + pairs.flip(-1) * torch.cat([-sin, sin], dim=-1)
    return turned.flatten(-2)


def native_kernel(d_head: int, like: Tensor) -> Any:
    """The compiled function for this head width, or None where torch's kernel is used."""
    return kernel("attention", like, f"-DD={d_head}") if d_head <= _WIDEST_NATIVE_HEAD else None


def _launch(function: Any, qkv: Tensor, *others: Tensor | None) -> None:
    batch, length, _, heads, _ = qkv.shape
    pointers, sizes = map(address, (qkv, *others)), map(ctypes.c_long, (batch, length, heads))
    if function(*pointers, *sizes, torch.get_num_threads()):
        raise MemoryError("no memory left for attention")


class _Native(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, function: Any, qkv: Tensor, turn: Tensor | None, wanted: Tensor | None
    ) -> Tensor:
        batch, length, _, heads, d_head = qkv.shape
        if turn is not None and (turn.shape, turn.dtype) != ((length, d_head // 2, 2), qkv.dtype):
            raise ValueError(f"rotary table {turn.shape} doesn't fit queries {qkv.shape}")
        if wanted is not None and (wanted.shape, wanted.dtype) != ((batch, length), torch.bool):
            raise ValueError(f"{wanted.dtype} {wanted.shape} is no mask of queries {qkv.shape}")
        z = qkv.new_empty(batch, length, heads, d_head)
        softmax = qkv.new_empty(batch, heads, length, 2) if ctx.needs_input_grad[1] else None
        _launch(function, qkv, turn, wanted, z, softmax, None, None)
        ctx.function = function
        ctx.save_for_backward(qkv, turn, z, softmax)
        return z

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_z: Tensor) -> tuple[None, Tensor, None, None]:
        qkv, turn, z, softmax = ctx.saved_tensors
        grad = torch.empty_like(qkv)
        _launch(ctx.function, qkv, turn, None, z, softmax, grad_z.contiguous(), grad)
        return None, grad, None, None


class KeyValueCache:
    """One layer's keys and values for at most `longest` positions. No gradients flow through it.

    Attributes:
        length: the number of positions that it holds.
    """

    def __init__(self, longest: int) -> None:
        self.length, self._longest = 0, longest

    def attend(
        self,
        qkv: Float[Tensor, "batch new 3 head d_head"],
        turn: Float[Tensor, "new pair 2"] | None,
    ) -> Float[Tensor, "batch new head d_head"]:
        """`attend` for the next positions, which the cache then holds too."""
        batch, new, _, heads, d_head = qkv.shape
        start, end = self.length, self.length + new
        q, k, v = qkv.unbind(2)
        if turn is not None:
            q, k = rotate(q, turn), rotate(k, turn)
        if start == 0:  # positions come last, so that products with narrow heads fill vectors
            self._keys, self._values = qkv.new_empty(2, batch, heads, d_head, self._longest)
        keys, values = self._keys[..., :end], self._values[..., :end]
        keys[..., start:], values[..., start:] = k.movedim(1, -1), v.movedim(1, -1)
        self.length = end
        if start == 0:
            return attend(qkv, turn, causal=True)
        scores = q.transpose(1, 2) @ keys
        if new > 1:
            scores[..., start:] += scores.new_full((new, new), -torch.inf).triu(1)
        z: Tensor = values @ scores.softmax(dim=-1).mT
        return z.movedim(-1, 1)
