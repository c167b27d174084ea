"""What a task is: the `Task` protocol and its batches."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Protocol, runtime_checkable

import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from mixlens.errors import MixlensError, require_integer
from mixlens.tasks.output import IGNORE as IGNORE
from mixlens.tasks.output import Gaussian, Output, output_of
from mixlens.tasks.sampling import checking

Predictor = Callable[[Shaped[Tensor, "batch pos ..."]], Float[Tensor, "batch pos vocab"]]
"""Tokens to logits; position t predicts token t+1. One with a true attribute `causal` promises
that it never looks ahead, and may be given padded prompts. For a `Gaussian` output it returns
means instead of logits."""

MAX_ELEMENTS = 2**29
"""The most numbers in one array of a task: 2 GiB in single precision."""


@dataclass(frozen=True, eq=False, repr=False)
class Batch:
    """Sequences, padded on the right, with what generated them.

    With a `Gaussian` output the values are real. `tokens` is `[batch, pos, d_vocab]`, and `targets`
    and `truth`, the mean without noise, are `[batch, pos, d_vocab_out]`. A position without a
    target holds NaN in `targets`, and any finite number in `truth`. `scored_tokens` lists all the
    outputs: `(0,)` for one. In regression `tokens` is `[batch, 2 · n_pairs, dimension + 1]`: x is
    `(0, x)` and has y as its target, and y is `(y, 0, …)` and has none.

    Attributes:
        tokens: `[batch, pos]`, the input of a predictor.
        targets: the output token that each position should predict, or -100.
        mask: true at tokens, false at padding.
        component: the index of the generating component; -1 for one outside the mixture.
        truth: that component's next-token log-probabilities. This is not `task.bayes`, which has
            to infer the component.
        scored_tokens: the output tokens over which predictions are renormalised; None for all.
        task: the task that generated them, if known.

    Example:
        >>> batch = ml.MarkovMixture(length=8).sample(5)
        >>> batch[:2]
        Batch(2 sequences of up to 8 tokens)
    """

    tokens: Int[Tensor, "batch pos"] | Float[Tensor, "batch pos d_in"]
    targets: Int[Tensor, "batch pos"] | Float[Tensor, "batch pos d_out"]
    mask: Bool[Tensor, "batch pos"]
    component: Int[Tensor, "batch"] | None = None
    truth: Float[Tensor, "batch pos vocab"] | None = None
    scored_tokens: tuple[int, ...] | None = None
    task: "Task | None" = None

    @property
    def output(self) -> Output:
        """How predictions are read: as the task says, or else as `Gaussian()` if targets are real."""
        output = output_of(self.task)
        return Gaussian() if self.targets.ndim == 3 and not output.real else output

    @property
    def has_target(self) -> Bool[Tensor, "batch pos"]:
        """The positions that a loss counts."""
        return self.output.has_target(self.targets) & self.mask

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, rows: slice | Tensor) -> "Batch":
        arrays = {name: value for name, value in vars(self).items() if torch.is_tensor(value)}
        return replace(self, **{name: value[rows] for name, value in arrays.items()})  # type: ignore[arg-type]

    def __repr__(self) -> str:
        return f"Batch({len(self)} sequences of up to {self.tokens.shape[1]} tokens)"


@runtime_checkable
class Task(Protocol):
    """A distribution over sequences, with their true next-token probabilities.

    Any object with these members is a task. `ml.testing.check_task` tests one, and `ml.Mixture`
    builds one from its components. A task with real-valued targets also has the attribute
    `output = ml.Gaussian(variance)`, and `Batch` describes its arrays.

    Example:
        >>> isinstance(ml.CoinMixture(), ml.Task)
        True
    """

    @property
    def d_vocab(self) -> int:
        """The number of input tokens, or the width of a real-valued one."""

    @property
    def d_vocab_out(self) -> int:
        """The number of output tokens, or the width of a real-valued target."""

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
        """Sequences from the training distribution.

        Args:
            n: the number of sequences.
            seed: the random seed. The same seed gives the same sequences.

        Returns:
            A `Batch`, with the component and the true next-token distribution of each sequence.
        """

    def sample_ood(self, n: int, *, seed: int = 0) -> Batch:
        """Sequences from components outside the mixture.

        Args:
            n: the number of sequences.
            seed: the random seed.

        Returns:
            A `Batch` whose `component` is -1.
        """


def require_task(task: object) -> Task:
    if not isinstance(task, Task):
        members = [name for name in vars(Task) if not name.startswith("_")]
        missing = ", ".join(name for name in members if not hasattr(task, name))
        raise MixlensError(f"expected a task, but a {type(task).__name__} has no {missing}")
    return task


def require_tokens(tokens: Tensor, d_vocab: int) -> None:
    """`tokens` are indices, or real vectors along a last axis."""
    if tokens.is_floating_point() and tokens.ndim > 1:
        if (width := tokens.shape[-1]) != d_vocab:
            raise MixlensError(f"a token has {width} numbers, but this task's have {d_vocab}")
    elif checking() and len(unknown := tokens[(tokens < 0) | (tokens >= d_vocab)]):
        raise MixlensError(f"token {int(unknown[0])} is not this task's: use 0 to {d_vocab - 1}")


def require_discrete(what: str, data: "Task | Batch", advice: str) -> None:
    """Refuse, by its name, what is defined only for tokens."""
    if output_of(data).real or (isinstance(data, Batch) and data.tokens.ndim == 3):
        raise MixlensError(f"{what} needs discrete tokens, and these are real-valued: {advice}")


def require_size(what: str, elements: int) -> None:
    if elements > MAX_ELEMENTS:
        raise MixlensError(
            f"{what} would hold {elements:,} numbers, past the limit of {MAX_ELEMENTS:,}: "
            "make it smaller"
        )


def require_sample_size(n: int, length: int, width: int) -> None:
    require_integer("the number of sequences", n, 1)
    require_size(f"a sample of {n:,} sequences of length {length:,}", n * length * width)
