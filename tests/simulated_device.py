"""A second device on a machine that has none, with the rules of CUDA and of Apple's MPS."""

from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten
NAME = "meta"
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)


class Remote(torch.Tensor):
    """Claims to be on the meta device, but has values."""

    def __new__(cls, values):
        with torch.inference_mode(values.is_inference()):
            remote = torch.Tensor._make_wrapper_subclass(
                cls, values.shape, strides=values.stride(), dtype=values.dtype, device=NAME
            )
        remote.held = values
        return remote

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise AssertionError("used outside second_device()")


class _Operations(TorchDispatchMode):
    """Only copies, indices and single numbers may come from the other device."""

    def __init__(self, float64):
        super().__init__()
        self.float64, self.largest_to_host = float64, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)]
        assert all(isinstance(x, Remote) or x.is_cpu for x in tensors), function
        remote = any(isinstance(x, Remote) for x in tensors)
        if function.overloadpacket in INDEXING:
            tensors = [x for x in (args[0], *args[2:]) if torch.is_tensor(x)]
        if remote and function is not aten.copy_.default:
            assert all(isinstance(x, Remote) or x.ndim == 0 for x in tensors), function
        involved = remote
        if (generator := kwargs.get("generator")) is not None:
            assert not remote, function
            assert kwargs.get("device", generator.device).type == "cpu", function
        if kwargs.get("device") is not None:
            if remote and kwargs["device"].type == "cpu":
                self.largest_to_host = max(self.largest_to_host, args[0].numel())
            remote, kwargs["device"] = kwargs["device"].type == NAME, torch.device("cpu")
        given = args
        args, kwargs = tree_map(lambda x: x.held if isinstance(x, Remote) else x, (args, kwargs))
        out = function(*args, **kwargs)
        # On MPS, even a copy to the CPU that also converts to float64 fails or writes nothing.
        dtypes = {x.dtype for x in tree_leaves(out) if torch.is_tensor(x)}
        if (involved or remote) and torch.float64 in dtypes and not self.float64:
            raise TypeError(f"MPS has no float64: {function}")
        if args and out is args[0] and function._schema.is_mutable:
            return given[0]
        return tree_map(lambda x: Remote(x) if remote and torch.is_tensor(x) else x, out)


class _PythonValues(TorchFunctionMode):
    """Lists and numbers reach a device below the dispatcher, where the meta device loses them."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        on_device = bool(args) and isinstance(args[0], Remote)
        if function in (torch.tensor, torch.as_tensor) and kwargs.get("device") is not None:
            device = kwargs.pop("device")
            return function(*args, **kwargs).to(device)
        if on_device and function is torch.Tensor.new_tensor:
            return torch.tensor(args[1], **{"dtype": args[0].dtype} | kwargs).to(NAME)
        if on_device and function is torch.Tensor.tolist:
            return args[0].held.tolist()
        if on_device and function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            index = tuple(torch.as_tensor(i) if hasattr(i, "__len__") else i for i in index)
            values = (torch.as_tensor(value) for value in args[2:])
            return function(args[0], index, *values)
        return function(*args, **kwargs)


@contextmanager
def second_device(*, float64=False):
    """Within this block the device `NAME` computes. Yields the size of its `largest_to_host`."""
    with _PythonValues(), _Operations(float64) as operations:
        yield operations
