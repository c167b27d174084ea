"""Prompts of one length, and what a predictor and the Bayesian candidates say at their end."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from mixlens.errors import MixlensError, require_integer
from mixlens.interp.calling import Caller, normalised
from mixlens.interp.intervals import Array
from mixlens.interp.positions import select
from mixlens.tasks.task import Batch, Mixed, Task, require_size

Lengths = int | Sequence[int]
_PER_DOUBLING = 32
_ROWS = 32


def as_lengths(length: Any) -> list[int]:
    lengths = list(length) if isinstance(length, Sequence | np.ndarray) else [length]
    for value in lengths or [length]:
        require_integer("length", value, 2)
    return sorted(set(map(int, lengths)))


def prompts_of(task: Task, n: int, length: int, seed: int) -> Batch:
    """The task's own `prompts(n, length, seed=)` if it has them, else the start of its sequences."""
    if hasattr(task, "prompts") and "length" in inspect.signature(task.prompts).parameters:
        batch: Batch = task.prompts(n, length, seed=seed)
        return batch
    batch = task.sample(n, seed=seed)
    if not (long_enough := batch.mask.sum(dim=1) >= length).any():
        longest = int(batch.mask.sum(dim=1).max())
        raise MixlensError(f"length is {length}, but the task's sequences have up to {longest}")
    batch = batch[long_enough]
    cut = {name: getattr(batch, name)[:, :length] for name in ("tokens", "targets", "mask")}
    return replace(batch, truth=None, scored_tokens=tuple(task.scored_tokens), **cut)


def final_probabilities(predictor: Any, batch: Batch) -> Float[Tensor, "batch scored"]:
    caller = predictor if isinstance(predictor, Caller) else Caller(predictor)
    chunks = list(caller.chunks(batch, select(-1, batch.mask)))
    found = torch.cat([normalised(caller(chunk), batch.scored_tokens).exp() for chunk in chunks])
    return found[torch.cat([chunk.rows for chunk in chunks]).argsort()].double()


@dataclass(frozen=True)
class Candidates:
    """Bayes at each temperature, and on each window of the last tokens, at the prompts' end."""

    temperatures: Array
    tempered: Float[Tensor, "batch temperature scored"]
    windowed: Float[Tensor, "batch window scored"]

    @classmethod
    def of(cls, task: Mixed, batch: Batch, length: int) -> "Candidates":
        """Windows run from 1 to `length`, and temperatures from 1/4 to 8 × `length`."""
        scored = list(batch.scored_tokens or ())
        doublings = np.arange(-2 * _PER_DOUBLING, np.log2(8 * length) * _PER_DOUBLING)
        temperatures = 2 ** (doublings / _PER_DOUBLING)
        require_size("the candidates' predictions", 8 * len(batch) * (length + 500) * len(scored))
        parts = []
        for tokens in batch.tokens.split(_ROWS):
            so_far = F.pad(task.log_likelihoods(tokens).double(), (0, 0, 1, 0)).flip(1)
            if not so_far.isfinite().all():
                raise MixlensError(
                    "a component rules some prompt out, so windows of it have no likelihood to "
                    "compare: use causal_profile"
                )
            total = so_far[:, :1]
            tempered = total / torch.from_numpy(temperatures)[:, None]
            evidence = torch.cat([tempered, total - so_far[:, 1 : length + 1]], dim=1)
            predictions = task.component_log_probs(tokens)[:, -1][..., scored].double().exp()
            parts.append((evidence + task.prior.log()).softmax(dim=-1) @ predictions)
        return cls(temperatures, *torch.cat(parts).split([len(temperatures), length], dim=1))

    @property
    def bayes_index(self) -> int:
        return 2 * _PER_DOUBLING


def squared_errors(
    candidates: Float[Tensor, "batch candidate scored"], draws: Sequence[Tensor]
) -> Array:
    """`[batch, candidate]`: the mean over tokens and draws of the squared error in probability."""
    errors = [(candidates - draw[:, None]).square().mean(dim=-1) for draw in draws]
    return torch.stack(errors).mean(dim=0).numpy()
