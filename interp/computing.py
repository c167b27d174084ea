"""Where analyses compute: on which device, on which workers, and with which cache."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from mixlens.interp.cache import Cache
from mixlens.interp.workers import Workers, start_workers
from mixlens.models.lens import is_lens_model
from mixlens.models.precision import Precision, task_device, using_precision
from mixlens.signatures import require_valid


@dataclass(frozen=True)
class Computing:
    """How series and sweeps are analysed just now. None of it changes a result but by rounding.

    Attributes:
        cache: the key under which each checkpoint's result is kept; None keeps nothing.
        on_checkpoint: called after each checkpoint, in place of a progress bar.
    """

    workers: Workers = field(default_factory=Workers)
    device: str | None = None
    precision: Precision = "float32"
    cache: Cache | None = None
    on_checkpoint: Callable[[], None] | None = None


current: ContextVar[Computing] = ContextVar("computing", default=Computing())  # noqa: B039


@contextmanager
def adjusted(**changes: Any) -> Iterator[None]:
    """Within this block, these fields of the current `Computing` are changed."""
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
        device: "cuda", "cuda:N", "mps" or "cpu", to which each checkpoint is moved once it is loaded.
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
    with start_workers(
        1 if jobs is None else jobs, client, all_gpus=(device or outer.device) == "cuda"
    ) as workers:
        chosen = outer.workers if client is None and jobs is None else workers
        device, precision = device or outer.device, precision or outer.precision
        with adjusted(workers=chosen, device=device, precision=precision):
            yield


def chosen_device() -> str:
    """Where predictions are compared with those of a task's mechanisms."""
    return str(task_device(current.get().device or "cpu"))


def on_device(model: Any, device: str | None) -> Any:
    if device is None or not isinstance(model, torch.nn.Module):
        return model
    lens: Any = model
    return lens.to(device, print_details=False) if is_lens_model(model) else lens.to(device)
