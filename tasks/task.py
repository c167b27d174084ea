"""What a task is: the `Task` protocol, its batches, and what only some tasks offer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Protocol, runtime_checkable

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mixlens.errors import MixlensError, require_integer

Predictor = Callable[[Int[Tensor, "batch pos"]], Float[Tensor, "batch pos vocab"]]
"""Tokens to logits; position t predicts token t+1. One with a true attribute `causal` promises
that it never looks ahead, and may be given padded prompts."""

IGNORE = -100
"""The target of a position that no loss counts."""

MAX_ELEMENTS = 2**29
"""The most numbers in one array of a task: 2 GiB in single precision."""


@dataclass(frozen=True, eq=False, repr=False)
class Batch:
    """Sequences, padded on the right, with what generated them.

    Attributes:
        tokens: what a predictor reads.
        targets: the output token that each position should predict, or -100.
        mask: which tokens are real.
        component: the index of the generating component; -1 for one outside the mixture.
        truth: that component's next-token log-probabilities. This is not `task.bayes`, which has
            to infer the component.
        scored_tokens: the output tokens over which predictions are renormalised; None for all.
        task: the task that wrote them, if known.
    """

    tokens: Int[Tensor, "batch pos"]
    targets: Int[Tensor, "batch pos"]
    mask: Bool[Tensor, "batch pos"]
    component: Int[Tensor, "batch"] | None = None
    truth: Float[Tensor, "batch pos vocab"] | None = None
    scored_tokens: tuple[int, ...] | None = None
    task: "Task | None" = None

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, rows: slice | Tensor) -> "Batch":
        arrays = {name: value for name, value in vars(self).items() if torch.is_tensor(value)}
        return replace(self, **{name: value[rows] for name, value in arrays.items()})  # type: ignore[arg-type]

    def __repr__(self) -> str:
        return f"Batch({len(self)} sequences of up to {self.tokens.shape[1]} tokens)"


@runtime_checkable
class Task(Protocol):
    """A distribution over sequences that knows its own truth."""

    @property
    def d_vocab(self) -> int:
        """The number of input tokens."""

    @property
    def d_vocab_out(self) -> int:
        """The number of output tokens."""

    @property
    def length(self) -> int:
        """The most positions in a training sequence."""

    @property
    def scored_tokens(self) -> tuple[int, ...]:
        """The output tokens that the truth and the mechanisms are distributions over."""

    @property
    def bayes(self) -> Predictor:
        """The posterior predictive."""

    def mechanisms(self) -> Mapping[str, Predictor]:
        """The candidate algorithms, by name."""

    def sample(self, n: int, *, seed: int = 0) -> Batch:
        """Sequences from the training distribution."""

    def sample_ood(self, n: int, *, seed: int = 0) -> Batch:
        """Sequences from components outside the mixture."""


def require_task(task: object) -> Task:
    if not isinstance(task, Task):
        members = [name for name in vars(Task) if not name.startswith("_")]
        missing = ", ".join(name for name in members if not hasattr(task, name))
        raise MixlensError(f"expected a task, but a {type(task).__name__} has no {missing}")
    return task


def require_size(what: str, elements: int) -> None:
    if elements > MAX_ELEMENTS:
        raise MixlensError(
            f"{what} would hold {elements:,} numbers, past the limit of {MAX_ELEMENTS:,}: "
            "make it smaller"
        )


def require_sample_size(n: int, length: int, width: int) -> None:
    require_integer("the number of sequences", n, 1)
    require_size(f"a sample of {n:,} sequences of length {length:,}", n * length * width)
