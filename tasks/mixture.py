"""What all mixtures share, and `Mixture`, which a user makes of components.

`BaseMixture` chooses components by their prior, seeds and batches the samples, and gives Bayes.
`BuiltInMixture` adds what files and reports need. A task's own file holds the rest.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from mixlens.errors import MixlensError, brief, require_integer
from mixlens.seeds import stream
from mixlens.tasks.capabilities import Mixed
from mixlens.tasks.components import (
    Component,
    ComponentPool,
    Components,
    Separate,
    checked_components,
    tabulated,
)
from mixlens.tasks.sampling import (
    MIN_LOG_WEIGHT,
    checking,
    component_prior,
    in_chunks,
    moved,
    on_host,
    pick,
    require_positive,
    thresholds,
)
from mixlens.tasks.task import Batch, Predictor, require_sample_size, require_tokens
from mixlens.tasks.variables import Variable, derived_variables

_FEW_COMPONENTS = 64


class BaseMixture(ABC):
    """A task in which each sequence comes from one of several components.

    A subclass sets the attributes, and says how sequences are drawn and what each component
    predicts. It may replace `_make_bayes` by a faster form of the same formula. That is also the
    target of training, so a change in its rounding changes how a stored run continues.

    Attributes:
        prior: `[component]`, the probability of each component.
        component_noun: what one component is called, such as "chain".
    """

    prior: Float[Tensor, "component"]
    d_vocab: int
    d_vocab_out: int
    length: int
    scored_tokens: tuple[int, ...]
    component_noun: ClassVar[str] = "component"

    @cached_property
    def component_names(self) -> list[str]:
        """In the order of `batch.component`."""
        return [f"{self.component_noun} {index}" for index in range(len(self.prior))]

    def __repr__(self) -> str:
        names = brief(map(repr, self.component_names), _FEW_COMPONENTS)
        return f"{type(self).__name__}([{names}], length={self.length})"

    def sample(self, n: int, *, seed: int = 0) -> Batch:
        """Sequences from the training components.

        Args:
            n: the number of sequences.
            seed: the random seed. The same seed gives the same sequences.

        Returns:
            A `Batch`, with the component and the true next-token distribution of each sequence.
        """
        self._require_sample_size(n)
        rng = stream(seed, "sample")
        component = self._draw_components(n, rng)
        return replace(self._draw_sequences(component, rng), component=torch.from_numpy(component))

    def sample_components(self, components: ArrayLike, *, seed: int = 0) -> Batch:
        """One sequence from each of these training components, whatever their prior.

        Args:
            components: `[batch]`, indices that may repeat.
            seed: the random seed.
        """
        chosen = np.arange(len(self.prior))[np.asarray(components)]
        self._require_sample_size(len(chosen))
        batch = self._draw_sequences(chosen, stream(seed, "sample_components"))
        return replace(batch, component=torch.from_numpy(chosen))

    def sample_ood(self, n: int, *, seed: int = 0) -> Batch:
        """Sequences from components outside the mixture. The task's description says which.

        Args:
            n: the number of sequences.
            seed: the random seed.

        Returns:
            A `Batch` whose `component` is -1.
        """
        self._require_sample_size(n)
        return self._draw_ood(n, stream(seed, "sample_ood"))

    @property
    def bayes(self) -> Predictor:
        """The posterior predictive."""
        return self.tempered(1.0)

    def tempered(self, temperature: float) -> Predictor:
        """Bayes with its likelihoods raised to 1 / temperature.

        Args:
            temperature: above 0. 1 is exact Bayes, and more makes each token count for less.
        """
        require_positive("temperature", temperature)
        return self._make_bayes(temperature)

    def mechanisms(self) -> dict[str, Predictor]:
        """The candidate algorithms, by name: only Bayes, unless a subclass adds more."""
        return {"bayes": self.bayes}

    def variables(self) -> dict[str, Variable]:
        """What `interchange` can look for: the "posterior" over components, and Bayes's "answer"."""
        return derived_variables(self)

    @abstractmethod
    def component_log_probs(
        self, tokens: Int[Tensor, "batch pos"]
    ) -> Float[Tensor, "batch pos component vocab"]:
        """What each component predicts after each token.

        Args:
            tokens: the prompts, as in `batch.tokens`.

        Returns:
            Log-probabilities, `[batch, pos, component, vocab]`; for real-valued targets, means.
        """

    @abstractmethod
    def log_likelihoods(
        self, tokens: Int[Tensor, "batch pos"]
    ) -> Float[Tensor, "batch pos component"]:
        """log p(x₀…xₜ | component), up to a term that the components share.

        Args:
            tokens: the prompts, as in `batch.tokens`.

        Returns:
            `[batch, pos, component]`.
        """

    @abstractmethod
    def _draw_sequences(self, component: NDArray[np.int64], rng: np.random.Generator) -> Batch:
        """One sequence from each of these training components."""

    @abstractmethod
    def _draw_ood(self, n: int, rng: np.random.Generator) -> Batch:
        """`n` sequences from outside the mixture."""

    def _draw_components(self, n: int, rng: np.random.Generator) -> NDArray[np.int64]:
        return rng.choice(len(self.prior), size=n, p=self.prior.numpy())

    def _pick_components(self, uniforms: Float[Tensor, "batch"]) -> Int[Tensor, "batch"]:
        """`_draw_components` as a function of random numbers, on their device."""
        return pick(moved(self._prior_thresholds, uniforms.device), uniforms)

    @cached_property
    def _prior_thresholds(self) -> Float[Tensor, "component"]:
        return thresholds(self.prior)

    def _require_sample_size(self, n: int) -> None:
        require_sample_size(n, self.length, self.d_vocab)

    def _make_bayes(self, temperature: float) -> Predictor:
        return PosteriorPredictive(self, temperature)

    def _make_batch(
        self,
        tokens: Tensor,
        targets: Tensor,
        *,
        mask: Bool[Tensor, "batch pos"] | None = None,
        component: Int[Tensor, "batch"] | None = None,
        truth: Float[Tensor, "batch pos vocab"] | None = None,
    ) -> Batch:
        """By default no position is padding, and no sequence is of a training component."""
        if mask is None:
            mask = tokens.new_ones(tokens.shape[:2], dtype=torch.bool)
        if component is None:
            component = torch.full((len(tokens),), -1)
        return Batch(tokens, targets, mask, component, truth, self.scored_tokens, self)


class BuiltInMixture(BaseMixture):
    """The base of the tasks that `storage.BUILT_IN` lists.

    The constructor's signature gives the keys, types and defaults of a study's table `[task]`. An
    `ArrayLike` argument may there be a list, or the name of a file of numbers.

    Attributes:
        kind: the task's name in files.
        stored: the constructor's arguments that define the task. Each is also an attribute.
        default_analyses: what a study runs if its file names no analyses.
        about: how a report describes the task, for a reader who doesn't know it.
        papers: what a report cites for the task.
        terms: definitions of the task's own words, for a report's glossary.
    """

    kind: ClassVar[str]
    stored: ClassVar[tuple[str, ...]]
    default_analyses: ClassVar[tuple[str, ...]] = ("decomposition", "context")
    about: ClassVar[str] = ""
    papers: ClassVar[tuple[str, ...]] = ()
    terms: ClassVar[Mapping[str, str]] = {}

    def to_dict(self) -> dict[str, Any]:
        """All that defines the task, as JSON."""
        return {name: np.asarray(getattr(self, name)).tolist() for name in self.stored}

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        """The task that `to_dict` described.

        Args:
            data: what `to_dict` returned.
        """
        return cls(**data)

    def _replace(self, **arguments: object) -> Self:
        """The same task, but for some of its `stored` arguments."""
        return self.from_dict(self.to_dict() | arguments)


class Mixture(BaseMixture):
    """A task from components that can sample and give likelihoods. Subclass it to add mechanisms.

    Args:
        components: a `Component` for each name, with `sample(n, length, rng)` and
            `log_probs(tokens)`. For more than a few dozen, one `ComponentPool` is much faster.
        d_vocab: the number of tokens.
        length: the number of positions in a sequence.
        prior: the probability of each component; uniform by default.
        ood: the components of out-of-distribution sequences, in either form; by default tokens
            are drawn uniformly.
        order: how many of the last tokens a component's prediction depends on: 0 for independent
            draws, 1 for Markov chains. The predictions are then tabulated once, which makes Bayes
            as fast as a built-in task's. It is checked on sequences of each component and on
            uniform ones, and again on every sequence that `sample` draws.

    Example:
        >>> class Coin:
        ...     def __init__(self, heads):
        ...         self.p = torch.tensor([1 - heads, heads], dtype=torch.float64)
        ...
        ...     def sample(self, n, length, rng):
        ...         return rng.choice(2, (n, length), p=self.p.numpy())
        ...
        ...     def log_probs(self, tokens):
        ...         return self.p.log().expand(len(tokens), tokens.shape[1] + 1, 2)
        >>> task = ml.Mixture({"low": Coin(0.2), "high": Coin(0.8)}, d_vocab=2, length=8)
        >>> task.bayes(torch.tensor([[1]])).exp()
        tensor([[[0.3200, 0.6800]]])
    """

    def __init__(
        self,
        components: Mapping[str, Component] | ComponentPool,
        *,
        d_vocab: int,
        length: int,
        prior: ArrayLike | None = None,
        ood: Mapping[str, Component] | ComponentPool | None = None,
        order: int | None = None,
    ) -> None:
        ood = {"uniform": _Uniform(d_vocab)} if ood is None else ood
        require_integer("d_vocab", d_vocab, 2)
        require_integer("length", length, 2)
        self._checked_components = checked_components("components", components, d_vocab)
        self._checked_ood = checked_components("ood", ood, d_vocab)
        self.components = dict(components) if isinstance(components, Mapping) else components
        self.component_names = list(self._checked_components.names)
        self.prior = torch.tensor(component_prior(prior, len(components)))
        self.d_vocab = self.d_vocab_out = int(d_vocab)
        self.length, self.scored_tokens = int(length), tuple(range(d_vocab))
        self._order_table = None
        if order is not None:
            require_integer("order", order, 0)
            self._order_table = tabulated(
                self._checked_components, int(order), self.d_vocab, self.length
            )

    def component_log_probs(
        self, tokens: Int[Tensor, "batch pos"]
    ) -> Float[Tensor, "batch pos component vocab"]:
        require_tokens(tokens, self.d_vocab)
        return self._checked_components.each(tokens)[:, 1:]

    def log_likelihoods(
        self, tokens: Int[Tensor, "batch pos"]
    ) -> Float[Tensor, "batch pos component"]:
        require_tokens(tokens, self.d_vocab)
        totals = self._checked_components.of_tokens(tokens).double().cumsum(dim=1)
        return totals.masked_fill(totals.isneginf().cumsum(dim=1) > 0, -np.inf)

    def _draw_sequences(self, component: NDArray[np.int64], rng: np.random.Generator) -> Batch:
        return self._draw_from(self._checked_components, torch.from_numpy(component), rng)

    def _draw_ood(self, n: int, rng: np.random.Generator) -> Batch:
        chosen = rng.choice(len(self._checked_ood.names), size=n)
        return self._draw_from(self._checked_ood, torch.from_numpy(chosen), rng)

    def _draw_from(
        self, components: Components, chosen: Int[Tensor, "batch"], rng: np.random.Generator
    ) -> Batch:
        tokens = components.sample(chosen, self.length + 1, rng)
        logs = components.log_probs(chosen, tokens[:, :-1])
        if self._order_table and components is self._checked_components:
            self._order_table.require_agreement(components, chosen, tokens[:, :-1], logs)
        return self._make_batch(tokens[:, :-1], tokens[:, 1:], truth=logs[:, 1:].contiguous())

    def _make_bayes(self, temperature: float) -> Predictor:
        source = self._order_table or self._checked_components
        if isinstance(source, Separate):
            return super()._make_bayes(temperature)
        return CheckedBayes(self, temperature, source.bayes(self.prior, temperature))


@dataclass(frozen=True)
class _Uniform:
    d_vocab: int

    def sample(self, n: int, length: int, rng: np.random.Generator) -> ArrayLike:
        return rng.integers(self.d_vocab, size=(n, length))

    def log_probs(self, tokens: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos+1 vocab"]:
        return torch.zeros(len(tokens), tokens.shape[1] + 1, self.d_vocab).log_softmax(dim=-1)


def posterior(
    task: Mixed, tokens: Int[Tensor, "batch pos"], temperature: float = 1.0
) -> Float[Tensor, "batch pos component"]:
    """Log-probabilities of the components after each token, likelihoods raised to 1/temperature."""
    return _bayes_rule(task.prior, task.log_likelihoods(tokens), temperature, tokens)


def _bayes_rule(
    prior: Float[Tensor, "component"],
    log_likelihoods: Float[Tensor, "batch pos component"],
    temperature: float,
    tokens: Int[Tensor, "batch pos"],
) -> Float[Tensor, "batch pos component"]:
    # torch reduces slowly over a short last axis, so the components go first.
    evidence = log_likelihoods.movedim(-1, 0).double().contiguous()
    joint = evidence / temperature + moved(prior, evidence.device).log()[:, None, None]
    if checking() and len(impossible := joint.amax(dim=0).isneginf().nonzero()):
        row, position = impossible[0].tolist()
        raise MixlensError(
            f"Bayes is undefined on the prompt {tokens[row, : position + 1].tolist()!s:.80}: "
            "every component gives it likelihood zero"
        )
    return joint.log_softmax(dim=0).movedim(0, -1)


@dataclass(frozen=True, eq=False)
class PosteriorPredictive:
    """Σᵢ wᵢ pᵢ(· | x), with wᵢ ∝ priorᵢ · pᵢ(x)^(1 / temperature)."""

    task: BaseMixture
    temperature: float = 1.0

    def __call__(self, tokens: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos vocab"]:
        width = tokens.shape[1] * len(self.task.prior) * self.task.d_vocab_out
        if len(self.task.prior) > _FEW_COMPONENTS and on_host(tokens.device):
            width //= 8  # larger chunks, since each costs some calls for each component
        return in_chunks(self._predict, width, tokens)

    def _predict(self, tokens: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos vocab"]:
        weights = self._weights(self.task.log_likelihoods(tokens), tokens)
        # A component that is ruled out may predict anything, NaN included.
        predictions = self.task.component_log_probs(tokens).exp().nan_to_num_(0)
        mixed = sum(weights[..., i, None] * part for i, part in enumerate(predictions.unbind(2)))
        return torch.as_tensor(mixed).log()

    def _weights(
        self,
        log_likelihoods: Float[Tensor, "batch pos component"],
        tokens: Int[Tensor, "batch pos"],
    ) -> Float[Tensor, "batch pos component"]:
        logs = _bayes_rule(self.task.prior, log_likelihoods, self.temperature, tokens).float()
        return torch.where(logs.isneginf(), 0, logs.clamp(min=MIN_LOG_WEIGHT).exp())


@dataclass(frozen=True, eq=False)
class CheckedBayes:
    """The Bayes of a table or a pool, with a clear error where that would return NaN."""

    task: BaseMixture
    temperature: float
    predict: Predictor = field(repr=False)

    def __call__(self, tokens: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos vocab"]:
        require_tokens(tokens, self.task.d_vocab)
        logs = self.predict(tokens.long())
        if checking() and len(impossible := logs[:, -1:, 0].isnan().nonzero()):
            posterior(self.task, tokens[impossible[:1, 0]])  # raises, and names the prompt
        return logs
