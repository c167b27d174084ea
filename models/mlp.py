"""The MLP of the fused pass, a few rows at a time on a CPU.

The hidden layer is the largest activation of a small transformer, and moving it to memory and back
costs more than computing it. So it exists only for one tile of rows, inside the cache, and the
backward pass computes it again.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

_TILE_ELEMENTS = 2**17
_MIN_TILE_ROWS = 64


class Activation(NamedTuple):
    """`forward(x)` may overwrite x where `backward(gradient, x)` still works on what is left."""

    forward: Callable[[Tensor], Tensor]
    backward: Callable[[Tensor, Tensor], Tensor]


def _gelu(approximate: str) -> Activation:
    backward = partial(torch.ops.aten.gelu_backward, approximate=approximate)
    return Activation(partial(F.gelu, approximate=approximate), backward)


def _relu_backward(gradient: Tensor, x: Tensor) -> Tensor:
    torch.ops.aten.threshold_backward.grad_input(gradient, x, 0, grad_input=gradient)
    return gradient


ACTIVATIONS = {
    "relu": Activation(F.relu_, _relu_backward),
    "gelu": _gelu("none"),
    "gelu_new": _gelu("tanh"),
    "gelu_pytorch_tanh": _gelu("tanh"),
    "silu": Activation(F.silu, torch.ops.aten.silu_backward),
}


def mlp(
    x: Float[Tensor, "row d_model"],
    W_in: Float[Tensor, "d_model d_mlp"],
    b_in: Float[Tensor, "d_mlp"],
    W_out: Float[Tensor, "d_mlp d_model"],
    b_out: Float[Tensor, "d_model"],
    act_fn: str,
) -> Float[Tensor, "row d_model"]:
    rows = _TILE_ELEMENTS * torch.get_num_threads() // len(b_in)
    if x.device.type != "cpu" or not _MIN_TILE_ROWS <= rows < len(x):
        return torch.addmm(b_out, ACTIVATIONS[act_fn].forward(torch.addmm(b_in, x, W_in)), W_out)
    out: Tensor = _Tiled.apply(x, W_in, b_in, W_out, b_out, ACTIVATIONS[act_fn], rows)
    return out


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        x, W_in, b_in, W_out, b_out, ctx.activation, ctx.rows = arguments
        ctx.save_for_backward(x, W_in, b_in, W_out)
        out: Tensor = x.new_empty(x.shape)
        scratch = x.new_empty(ctx.rows, len(b_in))
        for tile, into in zip(x.split(ctx.rows), out.split(ctx.rows), strict=True):
            hidden = torch.addmm(b_in, tile, W_in, out=scratch[: len(tile)])
            torch.addmm(b_out, ctx.activation.forward(hidden), W_out, out=into)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        x, W_in, b_in, W_out = ctx.saved_tensors
        grad_x, scratch = x.new_empty(x.shape), x.new_empty(2, ctx.rows, len(b_in))
        grad_W_in, grad_b_in, grad_W_out = (w.new_zeros(w.shape) for w in (W_in, b_in, W_out))
        tiles = (array.split(ctx.rows) for array in (x, grad_out, grad_x))
        for tile, gradient, into in zip(*tiles, strict=True):
            hidden = torch.addmm(b_in, tile, W_in, out=scratch[0, : len(tile)])
            grad_W_out.addmm_(ctx.activation.forward(hidden).T, gradient)
            grad_hidden = torch.mm(gradient, W_out.T, out=scratch[1, : len(tile)])
            grad_hidden = ctx.activation.backward(grad_hidden, hidden)
            grad_W_in.addmm_(tile.T, grad_hidden)
            grad_b_in += grad_hidden.sum(dim=0)
            torch.mm(grad_hidden, W_in.T, out=into)
        return grad_x, grad_W_in, grad_b_in, grad_W_out, grad_out.sum(dim=0), None, None
