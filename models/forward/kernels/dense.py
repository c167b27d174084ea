"""The layers that treat each position by itself: a norm, then one linear layer or an MLP."""

import ctypes
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from mixlens.models.forward.kernels.native import address, kernel

_GELU_TANH = 2, partial(F.gelu, approximate="tanh")
ACTIVATIONS: dict[str, tuple[int, Any]] = {
    "relu": (0, F.relu_),
    "gelu": (1, F.gelu),
    "gelu_new": _GELU_TANH,
    "gelu_pytorch_tanh": _GELU_TANH,
    "silu": (3, F.silu),
}
"""Each one's number in `dense.c`, and torch's function."""

# Past this a matrix leaves the cache, and BLAS is faster.
_LARGEST_NATIVE_MATRIX = 2**16


class Norm(NamedTuple):
    """`kind` is a `normalization_type` of TransformerLens."""

    kind: str | None = None
    eps: float = 0.0
    gain: Float[Tensor, "d_in"] | None = None
    bias: Float[Tensor, "d_in"] | None = None


NO_NORM = Norm()
Linear = tuple[Float[Tensor, "d_in d_out"], Float[Tensor, "d_out"]]


def dense(
    x: Float[Tensor, "*shape d_in"],
    norm: Norm,
    first: Linear,
    second: Linear | None = None,
    act_fn: str = "relu",
) -> Float[Tensor, "*shape d_out"]:
    """first(norm(x)), or second(activation(first(norm(x))))."""
    code, activation = ACTIVATIONS[act_fn]
    rms = (norm.kind or "").startswith("RMS")
    small = first[0].numel() <= _LARGEST_NATIVE_MATRIX and min(first[0].shape) > 1
    if small and x.numel() and kernel("dense", x):
        settings = bool(norm.kind) + rms, ctypes.c_float(norm.eps), code
        arrays = x, norm.gain, norm.bias, *first, *(second or (None, None))
        packed = [array if array is None else array.contiguous() for array in arrays]
        out: Tensor = _Native.apply(settings, *packed)  # type: ignore[no-untyped-call]
        return out
    if rms:
        x = F.rms_norm(x, x.shape[-1:], norm.gain, norm.eps)
    elif norm.kind:
        x = F.layer_norm(x, x.shape[-1:], norm.gain, norm.bias, norm.eps)
    x = F.linear(x, first[0].T, first[1])
    return x if second is None else F.linear(activation(x), second[0].T, second[1])


def _launch(settings: Any, arrays: Any, out: Any, grad_out: Any = None, grads: Any = ()) -> None:
    x, (d_in, d_hidden), second = arrays[0], arrays[3].shape, arrays[5]
    given, into = ((ctypes.c_void_p * 7)(*map(address, tensors)) for tensors in (arrays, grads))
    sizes = ctypes.c_long(x.numel() // d_in), d_in, d_hidden, 0 if second is None else d_in
    pointers = given, address(out), address(grad_out), into
    if kernel("dense", x)(*pointers, *sizes, *settings, torch.get_num_threads()):
        raise MemoryError("no memory left for a dense layer")


class _Native(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: Any, *arrays: Any) -> Tensor:
        x, (d_in, d_hidden) = arrays[0], arrays[3].shape
        # The kernel trusts these, so an edit or a parameter of another shape must stop here.
        shapes = (d_in,), (d_in,), (d_in, d_hidden), (d_hidden,), (d_hidden, d_in), (d_in,)
        for array, shape in zip(arrays, ((*x.shape[:-1], d_in), *shapes), strict=True):
            expected = shape, x.dtype, True
            if array is not None and (array.shape, array.dtype, array.is_cpu) != expected:
                raise ValueError(f"expected {x.dtype} {shape}, not {array.dtype} {array.shape}")
        out: Tensor = x.new_empty(*x.shape[:-1], d_hidden if arrays[5] is None else d_in)
        _launch(settings, arrays, out)
        ctx.settings = settings
        ctx.save_for_backward(*arrays)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        arrays = ctx.saved_tensors
        grads = [array if array is None else torch.empty_like(array) for array in arrays]
        _launch(ctx.settings, arrays, None, grad_out.contiguous(), grads)
        return None, *grads
