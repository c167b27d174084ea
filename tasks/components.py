"""The components of an `ml.Mixture`.

A user gives them as `Component`s or as one `ComponentPool`. `Separate` and `Batched` wrap those two
forms in one interface, and check what they return. A `Table` holds their predictions, where these
depend on only the last few tokens.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from mixlens.errors import MixlensError
from mixlens.seeds import stream
from mixlens.tasks.markov_mechanisms import Retrieval, ngram_index
from mixlens.tasks.sampling import MIN_LOG_WEIGHT, in_chunks, moved, rows_that_fit
from mixlens.tasks.task import Predictor, require_size, require_tokens

_FEWEST_CHECKED = 64
_UNIFORM_PROMPTS = 256  # for each component, as far as they fit one array
_LOWEST_LOG_PROB, _ROUNDING = -60.0, 1e-4
# With two tokens, the contexts of this order are already past the limit on an array.
_MAX_ORDER = 30


class Component(Protocol):
    """One source of sequences in a `Mixture`: any object with these two methods.

    Each is called by itself, which is slow for more than a few dozen: write those as one
    `ComponentPool`. `log_probs` gets its tokens on the CPU, unless the component has a true
    attribute `any_device`.

    Example:
        >>> class FairDie:
        ...     def sample(self, n, length, rng):
        ...         return rng.integers(6, size=(n, length))
        ...
        ...     def log_probs(self, tokens):
        ...         return torch.full((len(tokens), tokens.shape[1] + 1, 6), 1 / 6).log()
        >>> ml.Mixture({"fair": FairDie()}, d_vocab=6, length=8).sample(3)
        Batch(3 sequences of up to 8 tokens)
    """

    def sample(self, n: int, length: int, rng: np.random.Generator) -> ArrayLike:
        """Draw tokens, `[n, length]`.

        Args:
            n: the number of sequences.
            length: the number of tokens in each sequence.
            rng: the numpy generator to draw from. Use no other source of randomness.
        """

    def log_probs(self, tokens: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos+1 vocab"]:
        """Entry t is the distribution of token t, given those before it.

        The first entry is that of the first token, and the last that of the token to come.

        Args:
            tokens: `[batch, pos]`, the prompts.
        """


class ComponentPool(Protocol):
    """All the components of a `Mixture` in one object, whose `len` is their number.

    Its methods are those of a `Component`, and are told which component each row belongs to.
    `log_probs` gets its arguments on the CPU, unless the pool has a true attribute `any_device`.

    Example:
        >>> class Coins:
        ...     heads = torch.linspace(0.1, 0.9, 1000)
        ...
        ...     def __len__(self):
        ...         return len(self.heads)
        ...
        ...     def sample(self, components, length, rng):
        ...         heads = self.heads.numpy()[components, None]
        ...         return rng.random((len(components), length)) < heads
        ...
        ...     def log_probs(self, components, tokens):
        ...         sides = torch.stack([1 - self.heads, self.heads], dim=1)[components]
        ...         return sides.log()[:, None].expand(-1, tokens.shape[1] + 1, -1)
        >>> ml.Mixture(Coins(), d_vocab=2, length=8, order=0).sample(3)
        Batch(3 sequences of up to 8 tokens)
    """

    def __len__(self) -> int: ...

    def sample(
        self, components: NDArray[np.int64], length: int, rng: np.random.Generator
    ) -> ArrayLike:
        """Draw one sequence from each of `components`: `[batch, length]`.

        Args:
            components: a numpy array `[batch]` of indices, which may repeat.
            length: the number of tokens in each sequence.
            rng: the numpy generator to draw from. Use no other source of randomness.
        """

    def log_probs(
        self, components: Int[Tensor, "batch"], tokens: Int[Tensor, "batch pos"]
    ) -> Float[Tensor, "batch pos+1 vocab"]:
        """Entry `[b, t]` is the distribution of token t of row b under `components[b]`.

        The first entry is that of the first token, and the last that of the token to come.

        Args:
            components: a tensor `[batch]` of indices, which may repeat.
            tokens: `[batch, pos]`, the prompts.
        """


class Batched:
    """A `ComponentPool`, with checks on what it returns."""

    def __init__(self, name: str, pool: Any, d_vocab: int) -> None:
        _require_pool(name, pool)
        self._pool, self._d_vocab = pool, d_vocab
        self.names = [f"component {index}" for index in range(len(pool))]

    def sample(
        self, chosen: Int[Tensor, "batch"], length: int, rng: np.random.Generator
    ) -> Int[Tensor, "batch pos"]:
        drawn = self._pool.sample(chosen.numpy().copy(), length, rng)
        return _checked_tokens(self._pool, self._d_vocab, drawn, (len(chosen), length))

    def log_probs(
        self, chosen: Int[Tensor, "batch"], tokens: Int[Tensor, "batch pos"]
    ) -> Float[Tensor, "batch pos+1 vocab"]:
        """Each row under its own component."""
        return _checked_log_probs(self._pool, self._d_vocab, chosen, tokens)

    def each(
        self, tokens: Int[Tensor, "batch pos"]
    ) -> Float[Tensor, "batch pos+1 component vocab"]:
        """Each row under every component."""
        n = len(self.names)
        require_size("each component's predictions", tokens.numel() * n * self._d_vocab)
        chosen = torch.arange(n, device=tokens.device).repeat(len(tokens))
        logs = self.log_probs(chosen, tokens.repeat_interleave(n, dim=0))
        return torch.unflatten(logs, 0, (len(tokens), n)).transpose(1, 2)

    def of_tokens(self, tokens: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos component"]:
        """The log-probability of each token under every component."""
        return self._in_chunks(lambda rows: self._evidence(rows)[0], tokens).mT

    def bayes(self, prior: Float[Tensor, "component"], temperature: float) -> Predictor:
        """The posterior predictive. It is NaN once every component has ruled the prompt out."""
        predict = partial(self._predict, prior.log().float()[:, None], temperature)
        return partial(self._in_chunks, predict)

    def _predict(self, log_prior: Tensor, temperature: float, tokens: Tensor) -> Tensor:
        steps, after = self._evidence(tokens)
        # A component that is ruled out may predict anything, NaN included.
        steps.nan_to_num_(-torch.inf, -torch.inf, -torch.inf)
        # A term that the components share changes no weight, and small sums round less.
        joint = steps.sub_(steps.amax(dim=1, keepdim=True)).cumsum_(dim=2).div_(temperature)
        joint += moved(log_prior, tokens.device)
        weights = joint.sub_(joint.amax(dim=1, keepdim=True)).clamp_(min=MIN_LOG_WEIGHT).exp_()
        if _same_at_every_position(after):
            mixed = weights.mT @ after[:, :, 0].exp().nan_to_num_(0, 0)
        else:
            mixed = after.exp().nan_to_num_(0, 0).mul_(weights[..., None]).sum(dim=1)
        return mixed.div_(weights.sum(dim=1)[..., None]).log_()

    def _evidence(
        self, tokens: Int[Tensor, "batch pos"]
    ) -> tuple[Float[Tensor, "batch component pos"], Float[Tensor, "batch component pos vocab"]]:
        """The log-probability of each token, and the prediction after it."""
        logs = self.each(tokens).transpose(1, 2)
        index = tokens[:, None].expand(-1, len(self.names), -1)
        if _same_at_every_position(logs):
            return logs[:, :, 0].gather(2, index), logs[:, :, 1:]
        return logs[:, :, :-1].gather(3, index[..., None])[..., 0], logs[:, :, 1:]

    def _in_chunks(self, function: Callable[[Tensor], Tensor], tokens: Tensor) -> Tensor:
        return in_chunks(function, tokens.shape[1] * len(self.names) * self._d_vocab, tokens)


class Separate:
    """`Component`s by name, called one at a time."""

    def __init__(self, name: str, components: Mapping[str, Component], d_vocab: int) -> None:
        if not components:
            raise MixlensError(f"{name} must map at least one name to a component")
        self._components, self._d_vocab = list(components.values()), d_vocab
        self.names = [str(name) for name in components]

    def sample(
        self, chosen: Int[Tensor, "batch"], length: int, rng: np.random.Generator
    ) -> Int[Tensor, "batch pos"]:
        tokens = torch.empty((len(chosen), length), dtype=torch.long)
        for component, rows in self._groups(chosen):
            drawn = component.sample(len(rows), length, rng)
            tokens[rows] = _checked_tokens(component, self._d_vocab, drawn, (len(rows), length))
        return tokens

    def log_probs(
        self, chosen: Int[Tensor, "batch"], tokens: Int[Tensor, "batch pos"]
    ) -> Float[Tensor, "batch pos+1 vocab"]:
        logs = torch.empty((len(tokens), tokens.shape[1] + 1, self._d_vocab))
        for component, rows in self._groups(chosen):
            logs[rows] = _checked_log_probs(component, self._d_vocab, tokens[rows])
        return logs

    def each(
        self, tokens: Int[Tensor, "batch pos"]
    ) -> Float[Tensor, "batch pos+1 component vocab"]:
        logs = [_checked_log_probs(each, self._d_vocab, tokens) for each in self._components]
        return torch.stack(logs, dim=2)

    def of_tokens(self, tokens: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos component"]:
        logs = (_checked_log_probs(each, self._d_vocab, tokens) for each in self._components)
        return torch.cat([each[:, :-1].gather(2, tokens[..., None]) for each in logs], dim=2)

    def _groups(self, chosen: Int[Tensor, "batch"]) -> list[tuple[Component, Tensor]]:
        """The components that occur, in their order, each with its rows."""
        indices, counts = chosen.unique(return_counts=True)
        rows = chosen.argsort(stable=True).split(counts.tolist())
        return [(self._components[i], own) for i, own in zip(indices.tolist(), rows, strict=True)]


Components = Batched | Separate


def checked_components(name: str, given: object, d_vocab: int) -> Components:
    if isinstance(given, Mapping):
        return Separate(name, given, d_vocab)
    return Batched(name, given, d_vocab)


def _require_pool(name: str, pool: Any) -> None:
    kind = type(pool).__name__
    if missing := [x for x in ("__len__", "sample", "log_probs") if not hasattr(pool, x)]:
        raise MixlensError(
            f"{name} must map at least one name to a component, or be an ml.ComponentPool, but a "
            f"{kind} has no {', '.join(missing)}"
        )
    if not len(pool):
        raise MixlensError(f"{name} is a {kind} of length 0: give it at least one component")
    methods = {"sample": ["components", "length", "rng"], "log_probs": ["components", "tokens"]}
    for method, arguments in methods.items():
        try:
            inspect.signature(getattr(pool, method)).bind(*arguments)
        except TypeError:
            raise MixlensError(
                f"{kind}.{method} must take ({', '.join(arguments)}), as in ml.ComponentPool"
            ) from None


def _checked_tokens(
    source: object, d_vocab: int, drawn: ArrayLike, wanted: tuple[int, int]
) -> Tensor:
    if (array := np.asarray(drawn)).shape != wanted:
        raise MixlensError(
            f"{type(source).__name__}.sample returned the shape {list(array.shape)}, "
            f"not {list(wanted)}"
        )
    require_tokens(tokens := torch.from_numpy(array.astype(np.int64)), d_vocab)
    return tokens


def _checked_log_probs(source: Any, d_vocab: int, *arguments: Tensor) -> Tensor:
    """`source.log_probs(*arguments)`, of which the last is the tokens."""
    tokens = arguments[-1]
    given = arguments if getattr(source, "any_device", False) else (x.cpu() for x in arguments)
    log_probs = torch.as_tensor(source.log_probs(*given))
    if log_probs.shape != (wanted := (len(tokens), tokens.shape[1] + 1, d_vocab)):
        raise MixlensError(
            f"{type(source).__name__}.log_probs returned the shape {list(log_probs.shape)}, not "
            f"{list(wanted)}: it has an entry for each token and one for the token to come"
        )
    if _same_at_every_position(log_probs):
        return log_probs[:, :1].float().to(tokens.device).expand(wanted)
    return log_probs.float().to(tokens.device)


def _same_at_every_position(log_probs: Float[Tensor, "*rows pos vocab"]) -> bool:
    """Whether the array was expanded along its positions, so that one of them stands for all."""
    return log_probs.stride(-2) == 0


@dataclass(frozen=True, eq=False)
class Table:
    """What each component predicts after each context of up to `order` tokens, the empty one last."""

    order: int
    log_probs: Float[Tensor, "component context vocab"]

    def contexts(self, tokens: Int[Tensor, "batch pos"]) -> Int[Tensor, "batch pos+1"]:
        """The context before each token, and after the last."""
        _, n_contexts, d_vocab = self.log_probs.shape
        return F.pad(ngram_index(tokens, d_vocab, self.order), (1, 0), value=n_contexts - 1)

    def require_agreement(
        self,
        components: Components,
        chosen: Int[Tensor, "batch"],
        tokens: Int[Tensor, "batch pos"],
        actual: Float[Tensor, "batch pos+1 vocab"],
    ) -> None:
        """Refuse an order that is too low for the `actual` predictions of the `chosen` components."""
        rows = chosen[:, None] * self.log_probs.shape[1] + self.contexts(tokens)
        stated = F.embedding(rows, self.log_probs.flatten(0, 1))
        if torch.equal(stated, actual):
            return
        gaps = stated.clamp(min=_LOWEST_LOG_PROB) - actual.clamp(min=_LOWEST_LOG_PROB)
        # A component that has ruled a prompt out may predict anything after it.
        impossible = stated[:, :-1].gather(2, tokens[..., None])[..., 0].isneginf()
        wrong = ~(gaps.abs() <= _ROUNDING).all(dim=-1) & (F.pad(impossible, (1, 0)).cumsum(1) == 0)
        if wrong.any():
            row, position = wrong.nonzero()[0].tolist()
            raise MixlensError(
                f"order is {self.order}, but what {components.names[chosen[row]]} predicts for token "
                f"{position} depends on its position or on more than the last {self.order} tokens: "
                "raise order, or leave it out"
            )

    def bayes(self, prior: Float[Tensor, "component"], temperature: float) -> Retrieval:
        """The posterior predictive. It is NaN once every component has ruled the prompt out."""
        logs, log_prior = self.log_probs[prior > 0], prior[prior > 0].log().float()
        rows = logs[:, :-1] if self.order else logs
        tables = rows.exp(), log_prior, logs[:, -1].T, rows.permute(1, 2, 0)
        return Retrieval("bayes", *tables, temperature, self.order, self.order)


def tabulated(components: Components, order: int, d_vocab: int, length: int) -> Table:
    """The components' table, checked against them on their own sequences and on uniform ones."""
    n, cpu = len(components.names), torch.device("cpu")
    n_contexts = sum(d_vocab**size for size in range(min(order, _MAX_ORDER) + 1))
    require_size(f"the table of order {order} (four times over)", 4 * n * n_contexts * d_vocab)
    table = Table(order, torch.empty((n, n_contexts, d_vocab)))
    places = d_vocab ** torch.arange(max(order, 1))
    prompts = torch.arange(d_vocab**order)[:, None] // places % d_vocab
    for some in prompts.split(rows_that_fit(cpu, n * (order + 2) * d_vocab)):
        contexts, logs = (x[:, : order + 1] for x in (table.contexts(some), components.each(some)))
        table.log_probs[:, contexts] = logs.permute(2, 0, 1, 3)
    # A component that has ruled a context out may predict anything after it, NaN included.
    table.log_probs.masked_fill_(table.log_probs.isnan(), -torch.inf)

    rng, size = stream(0, "order"), rows_that_fit(cpu, length * d_vocab)
    for chosen in (torch.arange(max(n, _FEWEST_CHECKED)) % n).split(size):
        tokens = components.sample(chosen, length + 1, rng)[:, :-1]
        table.require_agreement(components, chosen, tokens, components.log_probs(chosen, tokens))
    # Bayes also reads contexts that a component seldom draws, in the sequences of the others.
    for chosen in (torch.arange(max(n, min(size, _UNIFORM_PROMPTS * n))) % n).split(size):
        tokens = torch.from_numpy(rng.integers(d_vocab, size=(len(chosen), length)))
        table.require_agreement(components, chosen, tokens, components.log_probs(chosen, tokens))
    return table
