"""Running a task on a GPU: tables that move once, bounded memory, and no waits for the host."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

HOST = "cpu"
_HOST_ELEMENTS, _DEVICE_ELEMENTS = 2**21, 2**27

_copies: Any = WeakIdKeyDictionary()
_checking = ContextVar("checking", default=True)


def on_host(device: torch.device) -> bool:
    """Whether small operations are cheap, and code may branch on the values of a tensor."""
    return device.type == HOST


def moved(table: Tensor | NDArray[Any], device: torch.device) -> Tensor:
    """A table that never changes, on `device`. It is copied there once, and freed with `table`."""
    if isinstance(table, Tensor) and table.device == device:
        return table
    copies: dict[torch.device, Tensor] = _copies.setdefault(table, {})
    if device not in copies:
        copies[device] = torch.asarray(table, device=device, copy=True)
    return copies[device]


def rows_that_fit(device: torch.device, width: int) -> int:
    """How many rows of `width` numbers one temporary array may have."""
    return max(1, (_HOST_ELEMENTS if on_host(device) else _DEVICE_ELEMENTS) // max(1, width))


def in_chunks(function: Callable[..., Tensor], width: int, *arrays: Tensor) -> Tensor:
    """`function(*arrays)`, where it treats each row by itself and needs `width` numbers for one."""
    size = rows_that_fit(arrays[0].device, width)
    if len(arrays[0]) <= size:
        return function(*arrays)
    chunks = zip(*(array.split(size) for array in arrays), strict=True)
    return torch.cat([function(*chunk) for chunk in chunks])


@contextmanager
def unchecked() -> Iterator[None]:
    """Skip the checks of prompts, each of which waits for the device. For a task's own samples."""
    previous = _checking.set(False)
    try:
        yield
    finally:
        _checking.reset(previous)


def checking() -> bool:
    return _checking.get()
