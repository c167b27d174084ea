"""Computing in float32, whatever the precision of a model's weights and the process's settings.

Half precision and TF32 round by more than the effect of most heads.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from typing import Any, Literal

import torch
import torch.nn.functional as F
from threadpoolctl import threadpool_limits
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

Precision = Literal["float32", "own"]
"""With "own", a model runs as the user's code would run it."""

_precision: ContextVar[Precision] = ContextVar("precision", default="float32")
_HALVES = (torch.float16, torch.bfloat16)
# These only describe or rearrange a tensor, so a copy of all of it would be wasted.
_DESCRIBING = {"__get__", "__len__", "data_ptr", "dim", "numel", "size", "view"}


@contextmanager
def using_precision(precision: Precision) -> Iterator[None]:
    """Choose what `full_precision` and `Widening` do within this block."""
    token = _precision.set(precision)
    try:
        yield
    finally:
        _precision.reset(token)


@contextmanager
def full_precision() -> Iterator[None]:
    """Without autocast and TF32, unless the user asked for them. It is also a decorator."""
    with ExitStack() as stack:
        if _precision.get() == "float32":
            stack.enter_context(matmul_precision("highest"))
            for device in ("cpu", "cuda", "mps", "xpu"):
                if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
                    stack.enter_context(torch.autocast(device, enabled=False))
        yield


@contextmanager
def matmul_precision(level: Literal["highest", "high"]) -> Iterator[None]:
    """Products of float32 numbers are exact, or with "high" in TF32. The user's settings return.

    Torch has an older switch and, from 2.9, one for each kernel. Setting the older sets the newer
    too, and it can't be read once only the newer have been set.
    """
    backends: Any = torch.backends
    kernels = [backends.cuda.matmul]
    for library in (backends.cudnn, backends.mkldnn):
        kernels += [getattr(library, name, None) for name in ("matmul", "conv", "rnn")]
    newer = [(each, each.fp32_precision) for each in kernels if hasattr(each, "fp32_precision")]
    matmul, cudnn = "highest", True
    with suppress(RuntimeError):
        matmul = torch.get_float32_matmul_precision()
    with suppress(RuntimeError):
        cudnn = backends.cudnn.allow_tf32
    torch.set_float32_matmul_precision(level)
    backends.cudnn.allow_tf32 = level == "high"
    if level == "highest":
        for kernel, _ in newer:
            kernel.fp32_precision = "ieee"
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(matmul)
        backends.cudnn.allow_tf32 = cudnn
        for kernel, before in newer:
            kernel.fp32_precision = "none"  # which follows `torch.backends.fp32_precision`
            if kernel.fp32_precision != before:
                kernel.fp32_precision = before


def task_device(device: torch.device | str) -> torch.device:
    """Where a task samples and predicts for a model on `device`.

    That takes float64, so it is the device itself, or the CPU for one that has none, such as MPS.
    """
    try:
        return torch.empty(0, dtype=torch.float64, device=device).device
    except TypeError:
        return torch.device("cpu")


def widened(value: Any) -> Any:
    """A tensor or a dtype of half precision as float32, also in a list. Others stay as they are."""
    if type(value) in (list, tuple):
        return type(value)(map(widened, value))
    if _precision.get() == "own":
        return value
    if isinstance(value, Tensor):
        return value.float() if value.dtype in _HALVES else value
    return torch.float32 if isinstance(value, torch.dtype) and value in _HALVES else value


def dtype_of(model: nn.Module) -> torch.dtype:
    """The precision in which a model computes."""
    real = (weight.dtype for weight in model.parameters() if weight.is_floating_point())
    dtype: torch.dtype = widened(next(real, torch.float32))
    return dtype


def needs_widening(model: nn.Module) -> bool:
    return _precision.get() == "float32" and any(x.dtype in _HALVES for x in model.parameters())


class Widening(TorchFunctionMode):
    """Gives each torch function float32 in place of half precision.

    A weight is copied for one operation, so a model takes the memory of only one more matrix.

    Attributes:
        saw_half_weights: whether a function was given a parameter in half precision.
    """

    saw_half_weights = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if any(isinstance(x, nn.Parameter) and x.dtype in _HALVES for x in args):
            self.saw_half_weights = True
        if name in _DESCRIBING or _precision.get() == "own":
            return func(*args, **kwargs)
        if func in (Tensor.half, Tensor.bfloat16):
            return args[0].float()
        if func in (F.embedding, Tensor.__getitem__):
            return widened(func(*args, **kwargs))
        in_place = name in ("__setitem__", "__set__") or (name.endswith("_") and name[-2] != "_")
        kept = args[:1] if in_place else ()
        options = {key: value if key == "out" else widened(value) for key, value in kwargs.items()}
        return func(*kept, *widened(args[len(kept) :]), **options)


@contextmanager
def threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        with threadpool_limits(count, user_api="blas"):
            yield
    finally:
        torch.set_num_threads(before)
