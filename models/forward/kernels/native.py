"""C kernels, compiled on first use for the processor at hand.

Without a compiler, or with `MIXLENS_NATIVE=0`, there are none, and callers use torch's.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mixlens.errors import MixlensError
from mixlens.files import write_bytes

_FOLDER = Path(__file__).parent
_FLAGS = ["-O2", "-march=native", "-ffp-contract=fast", "-fno-strict-aliasing", "-fno-math-errno"]


def kernel(name: str, like: Tensor, *macros: str) -> Any:
    """The function `name` of `name`.c, if it can work on tensors like this one; else None."""
    if not like.is_cpu or like.dtype != torch.float32 or os.environ.get("MIXLENS_NATIVE") == "0":
        return None
    return _load(name, macros)


def address(tensor: Tensor | None) -> ctypes.c_void_p:
    return ctypes.c_void_p(None if tensor is None else tensor.data_ptr())


@functools.cache
def _load(name: str, macros: tuple[str, ...]) -> Any:
    for threading in (["-fopenmp"], []):
        command = [os.environ.get("CC", "cc"), *_FLAGS, *threading, *macros]
        with contextlib.suppress(OSError, RuntimeError, subprocess.SubprocessError):
            return getattr(_library(_FOLDER / f"{name}.c", command), name)
    return None


def _output(*command: str) -> bytes:
    return subprocess.run(command, check=True, capture_output=True, timeout=120).stdout


def _library(source: Path, command: list[str]) -> ctypes.CDLL:
    # The compiler's macros name the processor's instructions, so machines can share a home folder.
    macros = sorted(_output(*command, "-E", "-dM", str(source)).splitlines())
    code = [file.read_bytes() for file in (source, _FOLDER / "vectors.h")]
    key = hashlib.sha256(repr((command, macros, code)).encode()).hexdigest()[:24]
    cached = Path(
        os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "mixlens", f"{key}.so"
    )
    with contextlib.suppress(OSError):
        return ctypes.CDLL(str(cached))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        built = Path(folder, "kernel.so")
        _output(*command, "-shared", "-fPIC", str(source), "-lm", "-o", str(built))
        with contextlib.suppress(MixlensError):
            write_bytes(cached, built.read_bytes())
        return ctypes.CDLL(str(built))
