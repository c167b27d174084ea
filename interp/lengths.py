"""A default length of prompts, shortened to fit the task's sequences and the model's context."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from mixlens.errors import MixlensError
from mixlens.interp.calling import Caller
from mixlens.interp.inputs.options import N_SEQUENCES
from mixlens.models.loading.origin import origin_of
from mixlens.models.series import Series
from mixlens.models.sweep import Sweep, open_runs
from mixlens.tasks.capabilities import Grammatical, Prompted
from mixlens.tasks.task import Task

LENGTH, RESPONSE_LENGTHS = 100, (10, 100)
"""What `length=None` stands for, where the task and the model have room for it."""
_SHORTEST = 2


class Limit(NamedTuple):
    """What bounds the length of a prompt. None is unknown."""

    task: Task | None
    n_ctx: int | None


def default_length(length: Any, source: Any, task: Task | None, **sampling: int) -> Any:
    """A default, as `shortened` for a model, a series or a sweep."""
    return shortened(length, limits_of(source, task), **sampling)


def limits_of(source: Any, task: Task | None) -> Iterator[Limit]:
    """One for each run that can be read. The analysis itself reports the others."""
    if isinstance(source, Series | Sweep):
        for run in (run for run in open_runs(source) if isinstance(run, Series)):
            for step in reversed(run.steps):
                with suppress(MixlensError):
                    yield from limits_of(run.read(step).model, task or run.task)
                    break
    else:
        caller = Caller(source)
        n_ctx = None if caller.model is None else caller.backend.cfg.n_ctx
        yield Limit(origin_of(source).own_task if task is None else task, n_ctx)


def shortened(
    length: Any,
    limits: Iterable[Limit],
    *,
    completion: int = 0,
    n_sequences: int = N_SEQUENCES,
    seed: int = 0,
) -> Any:
    """One length or several, cut to what fits every run, so that a sweep's runs can be compared."""
    wanted = int(np.max(length))
    distinct = {(id(limit.task), limit.n_ctx): limit for limit in limits}.values()
    rooms = (_room(wanted, limit, completion, n_sequences, seed) for limit in distinct)
    if not _SHORTEST <= (room := min(rooms, default=wanted)) < wanted:
        return np.array(length).tolist()
    return np.unique(np.minimum(length, room)).tolist() if np.ndim(length) else room


def _room(wanted: int, limit: Limit, completion: int, n: int, seed: int) -> int:
    task, n_ctx = limit
    if not isinstance(task, Task):
        return wanted
    added = completion
    if isinstance(task, Prompted) and not isinstance(task, Grammatical):
        added += task.prompts(1, _SHORTEST, seed=seed).tokens.shape[1] - _SHORTEST
    elif (lengths := task.sample(n, seed=seed).mask.sum(dim=1)).max() < wanted:
        # Shorter sequences are left out, so the median keeps at least half of them.
        wanted = int(lengths.median())
    return wanted if n_ctx is None else min(wanted, n_ctx - added)
