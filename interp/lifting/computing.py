"""Where analyses compute: on which device, and on which workers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from mixlens.interp.lifting.cache import Cache
from mixlens.interp.lifting.executors import Workers, start_workers
from mixlens.models.lens import is_hooked_transformer


@dataclass(frozen=True)
class Computing:
    """How series and sweeps are analysed just now. None of it changes a result but by rounding."""

    workers: Workers = field(default_factory=Workers)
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
def computing(
    *, client: Any = None, device: str | None = None, jobs: int | None = None
) -> Iterator[None]:
    """Within this block, analyse the checkpoints of series and sweeps in parallel, or on a GPU.

    Args:
        client: a `dask.distributed.Client` or a scheduler's address. Its workers must see the
            checkpoints under the same path.
        device: "cuda", "cuda:N" or "cpu", to which each checkpoint is moved once it is loaded.
        jobs: without a client, how many local processes share the checkpoints. Each takes some
            seconds to start, once for the block.

    Example:
        >>> with ml.computing(jobs=2):
        ...     ml.loss(ml.circuits.induction_model(), ml.MarkovMixture())["loss"].dims
        ()
    """
    outer = current.get()
    with start_workers(1 if jobs is None else jobs, client) as workers:
        chosen = outer.workers if client is None and jobs is None else workers
        with adjusted(workers=chosen, device=device or outer.device):
            yield


def chosen_device() -> str:
    return current.get().device or "cpu"


def on_device(model: Any, device: str | None) -> Any:
    if device is None or not isinstance(model, torch.nn.Module):
        return model
    lens: Any = model
    return lens.to(device, print_details=False) if is_hooked_transformer(model) else lens.to(device)
