"""Where a study's jobs run: in this process, in worker processes, or on a Dask cluster."""

import contextlib
import os
import signal
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

import loky
import torch

from mixlens.interp.workers import InProcess, cluster_executor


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
