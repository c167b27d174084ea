"""Where jobs run: in this process, in local worker processes, or on a Dask cluster."""

import os
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import loky
import torch

from mixlens.errors import MixlensError, brief, first_line, require_integer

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
