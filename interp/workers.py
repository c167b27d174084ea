"""Where analyses compute: on which device, and whether on the workers of a Dask cluster."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from mixlens.errors import MixlensError, brief, first_line
from mixlens.interp.cache import Cache
from mixlens.models.lens import is_hooked_transformer

_CONNECT_SECONDS = 10


class InProcess(Executor):
    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_result(fn(*args, **kwargs))
        return future


@dataclass(frozen=True)
class Computing:
    """How series and sweeps are analysed just now. None of it changes a result but by rounding."""

    client: Any = None
    device: str | None = None
    cache: Cache | None = None
    on_checkpoint: Callable[[], None] | None = None
    show_progress: bool = False
    task_of_model: Any = None


current: ContextVar[Computing] = ContextVar("computing", default=Computing())  # noqa: B039


@contextmanager
def adjusted(**changes: Any) -> Iterator[None]:
    token = current.set(replace(current.get(), **changes))
    try:
        yield
    finally:
        current.reset(token)


@contextmanager
def computing(*, client: Any = None, device: str | None = None) -> Iterator[None]:
    """Within this block, analyse the checkpoints of series and sweeps elsewhere.

    Args:
        client: a `dask.distributed.Client` or a scheduler's address. Its workers must see the
            checkpoints under the same path.
        device: "cuda", "cuda:N" or "cpu", to which each checkpoint is moved once it is loaded.
    """
    outer = current.get()
    with (
        connected(client) as cluster,
        adjusted(client=cluster or outer.client, device=device or outer.device),
    ):
        yield


def on_device(model: Any, device: str | None) -> Any:
    if device is None or not isinstance(model, torch.nn.Module):
        return model
    lens: Any = model
    return (
        lens.to(device, print_details=False) if is_hooked_transformer(model) else model.to(device)
    )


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
