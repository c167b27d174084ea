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
# A weight's gradient is a small sum over very many rows. Pieces of rows keep a GPU busy with it.
_ROWS_IN_A_PIECE = 4096


class Norm(NamedTuple):
    """`kind` is a `normalization_type` of TransformerLens."""

    kind: str | None = None
    eps: float = 0.0
    gain: Float[Tensor, "*run d_in"] | None = None
    bias: Float[Tensor, "*run d_in"] | None = None


NO_NORM = Norm()
Linear = tuple[Float[Tensor, "*run d_in d_out"], Float[Tensor, "*run d_out"]]


def dense(
    x: Float[Tensor, "*shape d_in"],
    norm: Norm,
    first: Linear,
    second: Linear | None = None,
    act_fn: str = "relu",
) -> Float[Tensor, "*shape d_out"]:
    """first(norm(x)), or second(activation(first(norm(x)))).

    The parameters may all have a leading axis of runs. The rows of `x`, flattened, are then run
    0's, run 1's and so on, in equal numbers. Under `torch.autocast` only the products have the
    lower precision: the norm and the result have that of the parameters.
    """
    code, activation = ACTIVATIONS[act_fn]
    rms = (norm.kind or "").startswith("RMS")
    *stack, d_in, d_hidden = first[0].shape
    if stack and x.shape[:-1].numel() % stack[0]:
        raise ValueError(f"{stack[0]} runs can't share the rows of {x.shape} equally")
    small = d_in * d_hidden <= _LARGEST_NATIVE_MATRIX and min(d_in, d_hidden) > 1
    if (function := kernel("dense", x) if small else None) and x.numel():
        settings = bool(norm.kind) + rms, ctypes.c_float(norm.eps), code
        arrays = x, norm.gain, norm.bias, *first, *(second or (None, None))
        packed = [array if array is None else array.contiguous() for array in arrays]
        out: Tensor = _Native.apply(function, settings, *packed)  # type: ignore[no-untyped-call]
        return out
    runs = stack[0] if stack else 1
    out = x.reshape(runs, x.shape[:-1].numel() // runs, d_in)
    if norm.kind:
        standardise = F.rms_norm if rms else F.layer_norm
        out = standardise(out.to(first[0].dtype), (d_in,), eps=norm.eps)
        out = out if norm.gain is None else out * norm.gain.unsqueeze(-2)
        out = out if norm.bias is None else out + norm.bias.unsqueeze(-2)
    out = _linear(out, *first)
    out = out if second is None else _linear(activation(out), *second)
    return out.reshape(*x.shape[:-1], out.shape[-1])


def _linear(
    x: Float[Tensor, "run row d_in"], weight: Tensor, bias: Tensor
) -> Float[Tensor, "run row d_out"]:
    if weight.ndim == 2:
        return F.linear(x, weight.T, bias).to(weight.dtype)
    (runs, rows, d_in), d_out = x.shape, weight.shape[-1]
    pieces = max(1, rows // _ROWS_IN_A_PIECE)
    while rows % pieces:
        pieces -= 1
    # As one more row of the matrix, a bias gets its gradient without another read of the output's.
    inside = d_out > d_in
    if inside:
        x, weight = F.pad(x, (0, 1), value=1.0), torch.cat([weight, bias[:, None]], dim=1)
    spare = -x.shape[-1] % 8  # a GPU's fast products need aligned rows
    x = F.pad(x, (0, spare)) if spare else x
    padded = F.pad(weight, (0, -d_out % 8, 0, spare))
    padded = padded[:, None].expand(-1, pieces, -1, -1).flatten(0, 1)
    out = torch.bmm(x.reshape(runs * pieces, rows // pieces, x.shape[-1]), padded)
    out = out.view(runs, rows, padded.shape[-1])[..., :d_out]
    return out.to(weight.dtype) if inside else out + bias[:, None]


def _launch(
    function: Any, settings: Any, arrays: Any, out: Any, grad_out: Any = None, grads: Any = ()
) -> None:
    x, (*stack, d_in, d_hidden), second = arrays[0], arrays[3].shape, arrays[5]
    runs = stack[0] if stack else 1
    given, into = ((ctypes.c_void_p * 7)(*map(address, tensors)) for tensors in (arrays, grads))
    rows = ctypes.c_long(x.numel() // d_in // runs)
    sizes = runs, rows, d_in, d_hidden, 0 if second is None else d_in
    pointers = given, address(out), address(grad_out), into
    if function(*pointers, *sizes, *settings, torch.get_num_threads()):
        raise MemoryError("no memory left for a dense layer")


class _Native(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Any, settings: Any, *arrays: Any) -> Tensor:
        x, (*stack, d_in, d_hidden) = arrays[0], arrays[3].shape
        # The kernel trusts these, so an edit or a parameter of another shape must stop here.
        sizes = (d_in,), (d_in,), (d_in, d_hidden), (d_hidden,), (d_hidden, d_in), (d_in,)
        shapes = (*x.shape[:-1], d_in), *((*stack[:1], *size) for size in sizes)
        for array, shape in zip(arrays, shapes, strict=True):
            expected = shape, x.dtype, True
            if array is not None and (array.shape, array.dtype, array.is_cpu) != expected:
                raise ValueError(f"expected {x.dtype} {shape}, not {array.dtype} {array.shape}")
        out: Tensor = x.new_empty(*x.shape[:-1], d_hidden if arrays[5] is None else d_in)
        _launch(function, settings, arrays, out)
        ctx.call = function, settings
        ctx.save_for_backward(*arrays)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        arrays, (function, settings) = ctx.saved_tensors, ctx.call
        grads = [array if array is None else torch.empty_like(array) for array in arrays]
        _launch(function, settings, arrays, None, grad_out.contiguous(), grads)
        return None, None, *grads
