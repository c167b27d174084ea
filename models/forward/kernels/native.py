"""C kernels, compiled on first use for the processor at hand.

Without a compiler, or with `MIXLENS_NATIVE=0`, there are none, and callers use torch's. A compiler
that is installed but fails has the same effect, with one warning.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import shutil
import subprocess
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mixlens.errors import MixlensError, MixlensWarning, first_line
from mixlens.files import write_bytes

_FOLDER = Path(__file__).parent
# Clang before version 15 knows only the first of these on Arm.
_PROCESSOR = "-mcpu=native" if platform.machine() in ("arm64", "aarch64") else "-march=native"
_FLAGS = ["-O2", _PROCESSOR, "-ffp-contract=fast", "-fno-strict-aliasing", "-fno-math-errno"]
_failed_compilers: set[str] = set()


def kernel(name: str, like: Tensor, *macros: str) -> Any:
    """The function `name` of `name`.c, if it can work on tensors like this one; else None.

    There is none under `torch.compile`, which can't trace C, or `torch.autocast`.
    """
    if torch.compiler.is_compiling() or not like.is_cpu or like.dtype != torch.float32:
        return None
    if torch.is_autocast_enabled("cpu") or os.environ.get("MIXLENS_NATIVE") == "0":
        return None
    return _load(name, macros)


def address(tensor: Tensor | None) -> ctypes.c_void_p:
    return ctypes.c_void_p(None if tensor is None else tensor.data_ptr())


def compiler() -> list[str]:
    """The command that compiles C; empty if it isn't installed."""
    name = os.environ.get("CC") or "cc"
    words = [name] if shutil.which(name) else name.split()  # as in CC="ccache gcc"
    return words if words and shutil.which(words[0]) else []


@functools.cache
def _load(name: str, macros: tuple[str, ...]) -> Any:
    if not (command := compiler()):
        return None
    try:
        library = _library(_FOLDER / f"{name}.c", [*command, *_FLAGS, *macros])
        ctypes.c_void_p.in_dll(library, "parallel").value = _torch_threads()
        return getattr(library, name)
    except (OSError, ValueError, RuntimeError, subprocess.SubprocessError) as error:
        lines = (getattr(error, "stderr", None) or b"").decode(errors="replace").splitlines()
        errors = [line for line in lines if "error" in line.lower()]
        reason = (errors or lines or [first_line(error)])[0].strip()[:300]
    if command[0] not in _failed_compilers:
        _failed_compilers.add(command[0])
        warnings.warn(
            f"{command[0]} could not build mixlens's {name}.c ({reason}), so torch's slower kernels "
            "are used: set CC to another C compiler, or MIXLENS_NATIVE=0 to silence this warning",
            MixlensWarning,
            stacklevel=2,
        )
    return None


@functools.cache
def _torch_threads() -> int | None:
    """The address of the function that starts torch's threads, which `threads.h` explains."""
    if start := getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None):
        return ctypes.cast(start, ctypes.c_void_p).value
    warnings.warn(
        "mixlens's C kernels use one core, because this build of torch has neither GNU's nor LLVM's "
        "OpenMP: for one large model, MIXLENS_NATIVE=0 may be faster",
        MixlensWarning,
        stacklevel=2,
    )
    return None


def _output(*command: str) -> bytes:
    return subprocess.run(command, check=True, capture_output=True, timeout=120).stdout


def _library(source: Path, command: list[str]) -> ctypes.CDLL:
    # The compiler's macros name the processor's instructions, so machines can share a home folder.
    macros = sorted(_output(*command, "-E", "-dM", str(source)).splitlines())
    code = [file.read_bytes() for file in (source, *sorted(_FOLDER.glob("*.h")))]
    key = hashlib.sha256(repr((command, macros, code)).encode()).hexdigest()[:24]
    cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    cached = Path(cache, "mixlens", f"{key}.so")
    checksum = cached.with_suffix(".sha256")
    with contextlib.suppress(OSError):
        # Loading a truncated library would kill the process.
        if checksum.read_bytes() == _checksum(cached):
            return ctypes.CDLL(str(cached))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        built = Path(folder, "kernel.so")
        _output(*command, "-shared", "-fPIC", str(source), "-lm", "-o", str(built))
        with contextlib.suppress(MixlensError):
            write_bytes(cached, built.read_bytes())
            write_bytes(checksum, _checksum(built))
        return ctypes.CDLL(str(built))


def _checksum(file: Path) -> bytes:
    return hashlib.sha256(file.read_bytes()).hexdigest().encode()
