"""Where a study's jobs run: in this process, in worker processes, or on a Dask cluster."""

import contextlib
import os
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import loky
import torch

from mixlens.errors import MixlensError, brief, first_line


def default_jobs(devices: set[str], threads: int) -> int:
    """One for each GPU, or as many as the cores allow."""
    if devices != {"cpu"}:
        return max(1, torch.cuda.device_count()) if devices == {"cuda"} else 1
    return max(1, int(loky.cpu_count()) // threads)


@contextlib.contextmanager
def executor_for(workers: int, client: Any, shared: Path) -> Iterator[Executor]:
    """Local workers need no `__main__` guard in a script, and never outlive this process."""
    if client is not None:
        pool = cluster_executor(client, [shared])
        try:
            yield pool
        finally:
            pool.shutdown(wait=False)
        return
    if workers == 1:
        yield InProcess()
        return
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as seats:
        pool = loky.ProcessPoolExecutor(workers, initializer=_serve, initargs=(os.getpid(), seats))
        try:
            yield pool
        finally:
            pool.shutdown(kill_workers=True)


def take_seat(seats: str) -> int:
    """The lowest number that no other worker has taken."""
    seat = 0
    while True:
        try:
            Path(seats, str(seat)).mkdir()
            return seat
        except FileExistsError:
            seat += 1


def _serve(parent: int, seats: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle

    def follow_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()
    if (gpus := torch.cuda.device_count()) > 1:
        torch.cuda.set_device(take_seat(seats) % gpus)


_CONNECT_SECONDS = 10


class InProcess(Executor):
    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_result(fn(*args, **kwargs))
        return future


@contextmanager
def connected(client: Any) -> Iterator[Any]:
    """A client as it is, or one for an address, which is closed afterwards."""
    with ExitStack() as stack:
        if isinstance(client, str):
            try:
                from distributed import Client
            except ImportError:
                raise MixlensError(
                    "a scheduler needs Dask: install mixlens's extra [cluster]"
                ) from None
            try:
                opened: Any = Client
                client = stack.enter_context(
                    opened(client, timeout=_CONNECT_SECONDS, set_as_default=False)
                )
            except (OSError, ValueError) as error:
                raise MixlensError(
                    f"can't reach the scheduler {client}: {first_line(error)}"
                ) from None
        elif client is not None and not hasattr(client, "get_executor"):
            raise MixlensError(
                f"expected a Dask Client or a scheduler's address, not {client!r:.60}"
            )
        yield client


def cluster_executor(client: Any, shared: Iterable[Path]) -> Executor:
    """The cluster as an executor, once each of its workers is known to see the `shared` paths."""
    paths = [str(path.absolute()) for path in shared]
    unseen = client.run(lambda: [path for path in paths if not os.path.exists(path)])
    if blind := {worker: missing for worker, missing in unseen.items() if missing}:
        raise unshared(next(iter(blind.values()))[0], f"the worker {brief(blind, 3)}")
    executor: Executor = client.get_executor(pure=False)
    return executor


def unshared(path: object, who: str = "a worker") -> MixlensError:
    return MixlensError(f"{who} can't see {path}: use a folder that all workers share, by one path")
