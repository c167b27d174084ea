"""What a file of weights holds, ours or another's, read without running its code."""

import hashlib
import json
import pickle
import re
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from mixlens.errors import MixlensError, brief, first_line
from mixlens.files import check_format, write_bytes

FORMAT_VERSION = 3
"""The newest that is read. A file has the lowest that describes it: 2 is for a run with a clamp or
a knockout, and 3 for real tokens, which an older reader would take for indices."""
REAL_INPUT_VERSION = 3


def tensors_digest(tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(name.encode())
        digest.update(tensors[name].flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


def write_tensors(path: Path, tensors: Mapping[str, Tensor], **metadata: object) -> None:
    copies = {name: value.detach().cpu().contiguous().clone() for name, value in tensors.items()}
    header = {"format_version": 1, **metadata, "tensors_digest": tensors_digest(copies)}
    write_bytes(path, safetensors.torch.save(copies, {k: str(v) for k, v in header.items()}))


def read_tensors(
    path: Path, only: Collection[str] | None = None
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors and the header. A whole file is checked against its digest, if it has one."""
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            names, header = file.keys(), file.metadata() or {}
            tensors = {k: file.get_tensor(k) for k in names if only is None or k in only}
    except (OSError, safetensors.SafetensorError) as error:
        raise MixlensError(f"{path} is truncated or damaged: {first_line(error)}") from error
    if (
        only is None
        and "tensors_digest" in header
        and header["tensors_digest"] != tensors_digest(tensors)
    ):
        raise MixlensError(
            f"{path} is damaged or was edited, since its tensors don't have the digest in its "
            "header: restore it, or save edited weights without the header's tensors_digest"
        )
    return tensors, header


def save_checkpoint(
    path: Path,
    tensors: Mapping[str, Tensor],
    config: Mapping[str, Any],
    step: int,
    task: str,
    **more: object,
) -> None:
    write_tensors(path, tensors, config=json.dumps(config), step=step, task_digest=task, **more)


WEIGHT_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".pkl", ".pickle", ".tar")
USE_A_LOADER = "in Python, open it with your own code, by open_series(path, loader=...)"
_OLD_TORCH_MAGIC = b"\x80\x02\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19"
_SAFE_TORCH = (2, 10)


class _Fields:
    """Replaces a config class: it takes the attributes, and has no code to run."""


class _Dtype:
    """Replaces numpy's dtype, which would also admit arrays of objects."""

    def __init__(self, code: str, *_: object) -> None:
        if not re.fullmatch(r"[biufU]\d+", code):
            raise _Refused(f"a numpy array of the type {code}")
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array:
    """Replaces a numpy array, such as a run's losses or its epochs."""

    def __init__(self, *_: object) -> None:
        self.values: Any = np.empty(0)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, fortran, data = state
        flat = np.frombuffer(data, dtype.dtype)
        self.values = flat.reshape(shape, order="F" if fortran else "C")

    def tolist(self) -> Any:
        return self.values.tolist()


class _Text(str):
    """Replaces a subclass of `str`, such as torch's version."""


def _nothing(*_: object) -> None:
    """Replaces what says nothing of the model, such as the time at which it was saved."""


def _scalar(dtype: _Dtype, data: bytes) -> Any:
    return np.frombuffer(data, dtype.dtype).item()


def _path(*parts: str) -> str:
    return "/".join(parts)


# The names that a pickle may use. Each gets a harmless replacement, never the real object.
_REPLACEMENTS: dict[str, Any] = {
    "transformer_lens.config.hooked_transformer_config.HookedTransformerConfig": _Fields,
    "transformer_lens.config.HookedTransformerConfig.HookedTransformerConfig": _Fields,
    "transformer_lens.HookedTransformerConfig.HookedTransformerConfig": _Fields,
    "transformer_lens.config.transformer_bridge_config.TransformerBridgeConfig": _Fields,
    "easy_transformer.EasyTransformerConfig.EasyTransformerConfig": _Fields,
    "argparse.Namespace": _Fields,
    "types.SimpleNamespace": _Fields,
    "torch.torch_version.TorchVersion": _Text,
    **{
        f"{module}.{pure}{system}Path": _path
        for module in ("pathlib", "pathlib._local")
        for pure in ("", "Pure")
        for system in ("Posix", "Windows")
    },
    **{f"datetime.{name}": _nothing for name in ("datetime", "date", "timedelta", "timezone")},
    "numpy.dtype": _Dtype,
    "numpy.ndarray": _Array,
    **{f"numpy.{core}.multiarray.scalar": _scalar for core in ("core", "_core")},
    **{f"numpy.{core}.multiarray._reconstruct": _Array for core in ("core", "_core")},
}


class _Refused(Exception):
    """Names what a pickle wanted that is not on the list."""


class _ConfigUnpickler(pickle.Unpickler):
    """For `pickle.dump(config)`, whose protocol torch's safe reader doesn't know."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return name
        plain = {"collections.OrderedDict": OrderedDict, "torch.device": _path}
        if (replacement := (_REPLACEMENTS | plain).get(f"{module}.{name}")) is None:
            raise _Refused(f"{module}.{name}")
        return replacement


def pickles_are_safe() -> bool:
    # Compare the release alone, since versions such as 2.10.0a0+git sort below 2.10.
    release = tuple(int(part) for part in re.findall(r"\d+", str(torch.__version__))[:2])
    return release >= _SAFE_TORCH


def require_safe_pickles(path: Path, trust: bool) -> None:
    """Refuse to unpickle `path` without trust where torch's safe reader is known to be unsafe."""
    if not trust and not pickles_are_safe():
        raise MixlensError(
            f"{path} is a pickle, and on torch {torch.__version__} a pickle can run any code even "
            "with weights_only (CVE-2026-24747): upgrade to torch 2.10 or later, or, if you trust "
            "its author, pass trust=True (--trust)"
        )


def read_stored(path: Path, *, trust: bool) -> Any:
    """The object in a safetensors file, a file of `torch.save` or a pickle, on the CPU."""
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise MixlensError(f"can't read {path}: {error.strerror or error}") from error
    if start.startswith(b"version https://git-lfs"):
        raise MixlensError(f"{path} is a Git LFS pointer, not the file itself: run git lfs pull")
    if start[4:9] == b"\0\0\0\0{":
        return _read_safetensors(path)
    if not start.startswith((b"PK", b"\x80")):
        if not start:
            raise MixlensError(f"{path} is empty: fetch it again")
        raise MixlensError(f"{path} is not a file of torch.save or safetensors: {USE_A_LOADER}")
    if start.startswith(b"PK"):
        _require_torch_archive(path)
    require_safe_pickles(path, trust)
    try:
        with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
            warnings.simplefilter("ignore")
            return _read_pickle(path, start, trust)
    except _Refused as refused:
        raise MixlensError(
            f"{path} is a pickle that needs {refused}, and opening it could run any code: "
            "if you trust its author, pass trust=True (--trust)"
        ) from None
    except (ImportError, AttributeError) as error:
        raise MixlensError(f"{path} needs its author's code: {first_line(error)}") from error
    except Exception as error:  # Damaged bytes make an unpickler raise almost anything.
        cause = first_line(error).split(". ")[0]
        raise MixlensError(f"{path} is truncated or damaged ({cause}): fetch it again") from error


def _require_torch_archive(path: Path) -> None:
    """Refuse a sound zip file of another format. A damaged one is left for torch to report."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
    except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile):
        return
    files = {name.rpartition("/")[2] for name in names}
    if "constants.pkl" in files:
        raise MixlensError(f"{path} is a TorchScript program: save the model's state_dict instead")
    if "data.pkl" not in files:
        packed = any(name.endswith(WEIGHT_SUFFIXES) for name in names)
        raise MixlensError(
            f"{path} is not a file of torch.save, but a zip archive of {brief(names, 3) or 'nothing'}"
            f": {'unpack it, and open the checkpoint inside' if packed else USE_A_LOADER}"
        )


def _read_safetensors(path: Path) -> dict[str, Any]:
    tensors, metadata = read_tensors(path)
    if "task_digest" in metadata:
        check_format(path, metadata.get("format_version"), FORMAT_VERSION)
    return {**metadata, "model": tensors}


def _read_pickle(path: Path, start: bytes, trust: bool) -> Any:
    zipped = start.startswith(b"PK")
    by_torch = zipped or start.startswith(_OLD_TORCH_MAGIC)
    try:
        if by_torch:
            return _safe_torch_load(path, zipped)
        with path.open("rb") as file:
            return _ConfigUnpickler(file).load()
    except _Refused:
        if not trust:
            raise
    if by_torch:
        return torch.load(path, map_location="cpu", weights_only=False, mmap=zipped)
    with path.open("rb") as file:
        return pickle.load(file)


def _safe_torch_load(path: Path, zipped: bool) -> Any:
    # Suspend the caller's safe globals: the real numpy.dtype conflicts with its replacement.
    allowed = torch.serialization.get_safe_globals()
    try:
        torch.serialization.clear_safe_globals()
        torch.serialization.add_safe_globals([(cls, name) for name, cls in _REPLACEMENTS.items()])
        # Mapped, a file with hundreds of state dicts is read only where it is used.
        return torch.load(path, map_location="cpu", weights_only=True, mmap=zipped)
    except pickle.UnpicklingError as error:
        wanted = re.search(r"GLOBAL (\S+)", str(error))
        raise _Refused(wanted[1] if wanted else "more than tensors and plain data") from error
    finally:
        torch.serialization.clear_safe_globals()
        torch.serialization.add_safe_globals(allowed)
