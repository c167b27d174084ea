"""Where analyses compute: on which device, on which workers, and with which cache."""

import contextlib
import functools
import hashlib
import importlib
import io
import itertools
import json
import os
import signal
import tempfile
import threading
import time
import zipfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import loky
import numpy as np
import torch
import xarray as xr

from mixlens.errors import MixlensError, brief, first_line, require_integer
from mixlens.files import write_bytes
from mixlens.models.lens import is_hooked_transformer
from mixlens.models.precision import Precision, using_precision
from mixlens.models.run_folder import versions
from mixlens.signatures import require_valid


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def source_files() -> list[Path]:
    """Every source file of mixlens. Python says where each layer lies, wherever this file moves."""
    layers = ("mixlens", "mixlens.interp", "mixlens.models", "mixlens.tasks")
    folders = [Path(importlib.import_module(name).__path__[0]).resolve() for name in layers]
    files = (file for folder in folders for file in sorted(folder.rglob("*")))
    return [file for file in files if file.suffix in (".py", ".c", ".h")]


@functools.cache
def _code() -> str:
    """Part of every key, so that no result outlives a change to the code that computed it."""
    return _digest(versions(), *(hashlib.sha256(f.read_bytes()).digest() for f in source_files()))


class Cache:
    """For one analysis with settings that are plain data, and so never for a user's callable."""

    def __init__(self, *settings: object) -> None:
        self._settings, self._uses = settings, itertools.count()

    def next_key(self) -> str:
        """An analysis may go over a series several times, and each pass has its own results."""
        return _digest(self._settings, next(self._uses))


def cached_result(folder: Path, key: object, compute: Callable[[], xr.Dataset]) -> xr.Dataset:
    path = folder / "cache" / f"{_digest(_code(), key)}.npz"
    with contextlib.suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        return _read(path)
    result = compute()
    with contextlib.suppress(MixlensError):
        write_bytes(path, _packed(result))
    return result


def _packed(result: xr.Dataset) -> bytes:
    variables = result.variables
    names = [(name, value.dims, name in result.coords) for name, value in variables.items()]
    arrays = [v.values.astype(str) if v.dtype == object else v.values for v in variables.values()]
    buffer = io.BytesIO()
    np.savez(buffer, json.dumps([names, result.attrs]), *arrays)
    return buffer.getvalue()


def _read(path: Path) -> xr.Dataset:
    with np.load(path, allow_pickle=False) as file:
        header, *arrays = file.values()
    names, attrs = json.loads(header.item())
    groups: dict[bool, dict[str, Any]] = {False: {}, True: {}}
    for (name, dims, is_coordinate), values in zip(names, arrays, strict=True):
        groups[is_coordinate][name] = dims, values
    return xr.Dataset(groups[False], groups[True], attrs)


T = TypeVar("T")

_CONNECT_SECONDS = 10


@dataclass(frozen=True)
class Workers:
    """`count` workers behind an executor. Without one, a job runs here, as it is submitted."""

    executor: Executor | None = None
    count: int = 1
    client: Any = None

    def submit(self, job: Callable[[], T]) -> Future[T]:
        if self.executor is not None:
            # As a closure, so that Dask doesn't look for tasks of its own among the arguments.
            return self.executor.submit(lambda: job())
        future: Future[T] = Future()
        try:
            future.set_result(job())
        except MixlensError as error:
            future.set_exception(error)
        return future

    def require_shared(self, paths: Iterable[Path]) -> None:
        """Make sure that each worker of a cluster sees these files."""
        if self.client is None:
            return
        names = [str(path.absolute()) for path in paths]
        unseen = self.client.run(lambda: [name for name in names if not os.path.exists(name)])
        if blind := {worker: missing for worker, missing in unseen.items() if missing}:
            raise unshared(next(iter(blind.values()))[0], f"the worker {brief(blind, 3)}")


def unshared(path: object, who: str = "a worker") -> MixlensError:
    return MixlensError(f"{who} can't see {path}: use a folder that all workers share, by one path")


def default_jobs(devices: set[str], threads: int) -> int:
    """One job for each GPU, or as many as the cores allow."""
    if devices != {"cpu"}:
        return max(1, torch.cuda.device_count()) if devices == {"cuda"} else 1
    return max(1, int(loky.cpu_count()) // threads)


@contextmanager
def start_workers(jobs: int = 1, client: Any = None) -> Iterator[Workers]:
    """The workers of a Dask client or scheduler address, or else `jobs` local processes.

    Local workers need no `__main__` guard in a script, and never outlive this process.
    """
    require_integer("jobs", jobs, 1)
    with ExitStack() as stack:
        workers = Workers()
        if client is not None:
            client = _connect(client, stack)
            stack.callback((pool := client.get_executor(pure=False)).shutdown, wait=False)
            workers = Workers(pool, max(1, len(client.nthreads())), client)
        elif jobs > 1:
            seats = None
            if torch.cuda.device_count() > 1:
                seats = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            setup = os.getpid(), seats, max(1, torch.get_num_threads() // jobs)
            pool = loky.ProcessPoolExecutor(jobs, initializer=_serve, initargs=setup)
            stack.callback(pool.shutdown, kill_workers=True)
            workers = Workers(pool, jobs)
        try:
            yield workers
        except Exception as error:
            if not isinstance(error, BrokenExecutor) and type(error).__name__ != "KilledWorker":
                raise
            raise MixlensError(
                "a worker was killed, perhaps because memory ran out: run the same command again "
                "to continue, with fewer --jobs"
            ) from error


def _connect(client: Any, stack: ExitStack) -> Any:
    """A client as it is, or a new one for an address, which `stack` closes."""
    if hasattr(client, "get_executor"):
        return client
    if not isinstance(client, str):
        raise MixlensError(f"expected a Dask Client or a scheduler's address, not {client!r:.60}")
    try:
        import distributed
    except ImportError:
        raise MixlensError("a scheduler needs Dask: install mixlens's extra [cluster]") from None
    try:
        connect: Any = distributed.Client
        return stack.enter_context(connect(client, timeout=_CONNECT_SECONDS, set_as_default=False))
    except (OSError, ValueError) as error:
        raise MixlensError(f"can't reach the scheduler {client}: {first_line(error)}") from None


def take_seat(seats: str) -> int:
    """The lowest number that no other worker has taken."""
    seat = 0
    while True:
        try:
            Path(seats, str(seat)).mkdir()
            return seat
        except FileExistsError:
            seat += 1


def _serve(parent: int, seats: str | None, threads: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C

    def follow_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()
    torch.set_num_threads(threads)
    if seats is not None:
        torch.cuda.set_device(take_seat(seats) % torch.cuda.device_count())


@dataclass(frozen=True)
class Computing:
    """How series and sweeps are analysed just now. None of it changes a result but by rounding."""

    workers: Workers = field(default_factory=Workers)
    device: str | None = None
    precision: Precision = "float32"
    cache: Cache | None = None
    on_checkpoint: Callable[[], None] | None = None
    show_progress: bool = False
    task_of_model: Any = None


current: ContextVar[Computing] = ContextVar("computing", default=Computing())  # noqa: B039


@contextmanager
def adjusted(**changes: Any) -> Iterator[None]:
    token = current.set(replace(current.get(), **changes))
    try:
        with using_precision(current.get().precision):
            yield
    finally:
        current.reset(token)


@contextmanager
def computing(
    *,
    client: Any = None,
    device: str | None = None,
    jobs: int | None = None,
    precision: Precision | None = None,
) -> Iterator[None]:
    """Within this block, analyse the checkpoints of series and sweeps in parallel, or on a GPU.

    Args:
        client: a `dask.distributed.Client` or a scheduler's address. Its workers must see the
            checkpoints under the same path.
        device: "cuda", "cuda:N" or "cpu", to which each checkpoint is moved once it is loaded.
        jobs: without a client, how many local processes share the checkpoints. Each takes some
            seconds to start, once for the block.
        precision: by default "float32": a model in float16 or bfloat16 computes in float32 and stays as
            it is, and autocast and TF32 are off. With "own" any model runs as your code would run
            it, which is faster on a GPU, but rounds by more than the effect of most heads.

    Example:
        >>> with ml.computing(jobs=2):
        ...     ml.loss(ml.circuits.induction_model(), ml.MarkovMixture())["loss"].dims
        ()
    """
    require_valid("precision", precision, Precision | None)
    outer = current.get()
    with start_workers(1 if jobs is None else jobs, client) as workers:
        chosen = outer.workers if client is None and jobs is None else workers
        device, precision = device or outer.device, precision or outer.precision
        with adjusted(workers=chosen, device=device, precision=precision):
            yield


def chosen_device() -> str:
    return current.get().device or "cpu"


def on_device(model: Any, device: str | None) -> Any:
    if device is None or not isinstance(model, torch.nn.Module):
        return model
    lens: Any = model
    return lens.to(device, print_details=False) if is_hooked_transformer(model) else lens.to(device)
