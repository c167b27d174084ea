"""Running jobs side by side: in this process, in local processes, or on a Dask cluster."""

import os
import signal
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Executor, Future, as_completed, wait
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import loky
import torch

from mixlens.bars import quiet
from mixlens.errors import MixlensError, brief, first_line, require_integer

Job = TypeVar("Job")
T = TypeVar("T")

_CONNECT_SECONDS = 10
# loky restarts a worker that has grown by 300 MB, which ours do without any leak.
_ENVIRONMENT = {"LOKY_MAX_MEMORY_LEAK_SIZE": "1e15"}


@dataclass(frozen=True)
class Workers:
    """`count` workers behind an executor. Without one, jobs run in this process.

    Attributes:
        client: the Dask client, if the workers are a cluster's.
        lanes: groups of workers that `map` gives one job at a time, such as those that share a GPU.
    """

    executor: Executor | None = None
    count: int = 1
    client: Any = None
    lanes: Sequence["Workers"] = ()

    def submit(self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        """Start `function(*arguments)`. In this process it is done before this returns."""
        if self.executor is not None:
            # As a closure, so that Dask doesn't look for tasks of its own among the arguments.
            return self.executor.submit(lambda: quiet()(function)(*arguments))
        future: Future[T] = Future()
        try:
            future.set_result(function(*arguments))
        except MixlensError as error:
            future.set_exception(error)
        return future

    def map(
        self, function: Callable[..., T], jobs: Sequence[Job], *shared: Any
    ) -> Iterator[tuple[Job, T]]:
        """Each job with `function(job, *shared)`, as soon as that is done.

        In this process, a job runs when the caller asks for the next result.
        """
        if self.executor is None:
            return ((job, function(job, *shared)) for job in jobs)
        if self.lanes:
            return self._map_in_lanes(function, jobs, *shared)
        running = {self.submit(function, job, *shared): job for job in jobs}
        return ((running[future], future.result()) for future in as_completed(running))

    def _map_in_lanes(
        self, function: Callable[..., T], jobs: Sequence[Job], *shared: Any
    ) -> Iterator[tuple[Job, T]]:
        waiting, free = deque(jobs), list(self.lanes)
        running: dict[Future[T], tuple[Job, Workers]] = {}
        while waiting or running:
            while waiting and free:
                job, lane = waiting.popleft(), free.pop()
                running[lane.submit(function, job, *shared)] = job, lane
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                job, lane = running.pop(future)
                free.append(lane)
                yield job, future.result()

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
def start_workers(
    jobs: int = 1, client: Any = None, *, all_gpus: bool = False
) -> Iterator[Workers]:
    """The workers of a Dask client or scheduler address, or else `jobs` local processes.

    Local workers need no `__main__` guard in a script, and never outlive this process. With
    `all_gpus` they take the CUDA devices in turn as their "cuda". Otherwise they touch none.
    """
    require_integer("jobs", jobs, 1)
    with ExitStack() as stack:
        workers = Workers()
        if client is not None:
            client = _connect(client, stack)
            stack.callback((pool := client.get_executor(pure=False)).shutdown, wait=False)
            workers = Workers(pool, max(1, len(client.nthreads())), client)
        elif jobs > 1:
            seats = None  # a folder in which each worker claims a number, and so a GPU
            if all_gpus and torch.cuda.device_count() > 1:
                seats = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            setup = os.getpid(), seats, max(1, torch.get_num_threads() // jobs)
            pool = loky.ProcessPoolExecutor(
                jobs, initializer=_set_up_worker, initargs=setup, env=_ENVIRONMENT
            )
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


def _set_up_worker(parent: int, seats: str | None, threads: int) -> None:
    """Make a local worker end with its parent, and give it its share of the cores and a GPU."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C

    def follow_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()
    torch.set_num_threads(threads)
    if seats is not None:
        torch.cuda.set_device(take_seat(seats) % torch.cuda.device_count())
