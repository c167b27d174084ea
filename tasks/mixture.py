"""A mixture defined by its components alone. Bayes and tempered Bayes follow from them."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from jaxtyping import Float, Int
from numpy.typing import ArrayLike
from torch import Tensor

from mixlens.errors import MixlensError, brief, require_integer
from mixlens.seeds import stream
from mixlens.tasks.capabilities import Mixed
from mixlens.tasks.components import (
    MIN_LOG_WEIGHT,
    Component,
    ComponentPool,
    Components,
    Separate,
    Table,
    checked_components,
    tabulated,
)
from mixlens.tasks.sampling import (
    checking,
    component_prior,
    in_chunks,
    moved,
    on_host,
    require_positive,
)
from mixlens.tasks.task import (
    Batch,
    Predictor,
    require_sample_size,
    require_tokens,
    with_common_args,
)

_FEW_COMPONENTS = 64


def posterior(
    task: Mixed, tokens: Int[Tensor, "batch pos"], temperature: float = 1.0
) -> Float[Tensor, "batch pos component"]:
    """Log-probabilities of the components after each token, likelihoods raised to 1/temperature."""
    # torch reduces slowly over a short last axis, so the components go first.
    likelihoods = task.log_likelihoods(tokens).movedim(-1, 0).double().contiguous()
    log_prior = moved(task.prior, likelihoods.device).log()
    joint = likelihoods / temperature + log_prior[:, None, None]
    for row, position in joint.amax(dim=0).isneginf().nonzero()[:1].tolist() if checking() else ():
        raise MixlensError(
            f"Bayes is undefined on the prompt {tokens[row, : position + 1].tolist()!s:.80}: "
            "every component gives it likelihood zero"
        )
    return joint.log_softmax(dim=0).movedim(0, -1)


@dataclass(frozen=True, eq=False)
class PosteriorPredictive:
    """Σᵢ wᵢ pᵢ(· | x), with wᵢ ∝ priorᵢ · pᵢ(x)^(1 / temperature).

    Set `causal` only if padding can't give a prompt likelihood zero under every component.
    """

    task: Mixed
    temperature: float = 1.0
    causal: bool = False

    def __post_init__(self) -> None:
        require_positive("temperature", self.temperature)

    def __call__(self, tokens: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos vocab"]:
        width = tokens.shape[1] * len(self.task.prior) * getattr(self.task, "d_vocab_out", 1)
        if len(self.task.prior) > _FEW_COMPONENTS and on_host(tokens.device):
            width //= 8  # larger chunks, since each costs some calls for each component
        return in_chunks(self._predict, width, tokens)

    def _weights(self, tokens: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos component"]:
        logs = posterior(self.task, tokens, self.temperature).float()
        # Without a floor, a token that only an improbable component allows would get probability 0.
        return torch.where(logs.isneginf(), 0, logs.clamp(min=MIN_LOG_WEIGHT).exp())

    def _predict(self, tokens: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos vocab"]:
        weights = self._weights(tokens)
        # A component that is ruled out may predict anything, NaN included.
        predictions = self.task.component_log_probs(tokens).exp().nan_to_num_(0)
        mixed = sum(weights[..., i, None] * part for i, part in enumerate(predictions.unbind(2)))
        return torch.as_tensor(mixed).log()


@dataclass(frozen=True, eq=False)
class _CheckedBayes:
    """The Bayes of a table or a pool, which gives NaN on impossible prompts, with clear errors."""

    task: "Mixture"
    temperature: float
    predict: Predictor = field(repr=False)

    def __call__(self, tokens: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos vocab"]:
        require_tokens(tokens, self.task.d_vocab)
        logs = self.predict(tokens.long())
        for row in logs[:, -1:, 0].isnan().nonzero()[:1, 0].tolist() if checking() else ():
            posterior(self.task, tokens[row, None])  # names the prompt that is impossible
        return logs


@dataclass(frozen=True)
class _Uniform:
    d_vocab: int

    def sample(self, n: int, length: int, rng: np.random.Generator) -> ArrayLike:
        return rng.integers(self.d_vocab, size=(n, length))

    def log_probs(self, tokens: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos+1 vocab"]:
        return torch.zeros(len(tokens), tokens.shape[1] + 1, self.d_vocab).log_softmax(dim=-1)


class Mixture:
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
        self._ood = checked_components("ood", ood, d_vocab)
        self.components = dict(components) if isinstance(components, Mapping) else components
        self.component_names = list(self._checked_components.names)
        self.prior = torch.tensor(component_prior(prior, len(components)))
        self.d_vocab = self.d_vocab_out = int(d_vocab)
        self.length, self.scored_tokens = int(length), tuple(range(d_vocab))
        self._order_table: Table | None = None
        self._order_is_declared = order is not None
        if order is not None:
            require_integer("order", order, 0)
            self._order_table = tabulated(
                self._checked_components, int(order), self.d_vocab, self.length
            )

    @property
    def bayes(self) -> Predictor:
        """The posterior predictive."""
        return self.tempered(1.0)

    @with_common_args
    def tempered(self, temperature: float) -> Predictor:
        """Bayes with its likelihoods raised to 1 / temperature."""
        require_positive("temperature", temperature)
        source = self._order_table or self._checked_components
        if isinstance(source, Separate):
            return PosteriorPredictive(self, temperature)
        return _CheckedBayes(self, temperature, source.bayes(self.prior, temperature))

    def mechanisms(self) -> dict[str, Predictor]:
        """The candidate algorithms, by name: only Bayes, unless a subclass adds more."""
        return {"bayes": self.bayes}

    @with_common_args
    def sample(self, n: int, *, seed: int = 0) -> Batch:
        """Sequences from the components.

        Returns:
            A `Batch`, with the component and the true next-token distribution of each sequence.
        """
        return self._draw(self._checked_components, self.prior.numpy(), n, stream(seed, "sample"))

    @with_common_args
    def sample_ood(self, n: int, *, seed: int = 0) -> Batch:
        """Sequences from the components `ood`.

        Returns:
            A `Batch` whose `component` is -1.
        """
        batch = self._draw(self._ood, None, n, stream(seed, "sample_ood"))
        assert batch.component is not None
        batch.component.fill_(-1)
        return batch

    @with_common_args
    def component_log_probs(
        self, tokens: Int[Tensor, "batch pos"]
    ) -> Float[Tensor, "batch pos component vocab"]:
        """What each component predicts after each token.

        Returns:
            Log-probabilities, `[batch, pos, component, vocab]`.
        """
        require_tokens(tokens, self.d_vocab)
        return self._checked_components.each(tokens)[:, 1:]

    @with_common_args
    def log_likelihoods(
        self, tokens: Int[Tensor, "batch pos"]
    ) -> Float[Tensor, "batch pos component"]:
        """log p(x₀…xₜ | component).

        Returns:
            `[batch, pos, component]`.
        """
        require_tokens(tokens, self.d_vocab)
        totals = self._checked_components.of_tokens(tokens).double().cumsum(dim=1)
        return totals.masked_fill(totals.isneginf().cumsum(dim=1) > 0, -np.inf)

    def __repr__(self) -> str:
        names = brief(map(repr, self.component_names), _FEW_COMPONENTS)
        return f"{type(self).__name__}([{names}], length={self.length})"

    def _draw(
        self, components: Components, prior: np.ndarray | None, n: int, rng: np.random.Generator
    ) -> Batch:
        require_sample_size(n, self.length, self.d_vocab)
        chosen = torch.from_numpy(rng.choice(len(components.names), size=n, p=prior))
        return self._batch_from(components, chosen, self.length, rng)

    def _batch_from(
        self, components: Components, chosen: Tensor, length: int, rng: np.random.Generator
    ) -> Batch:
        tokens = components.sample(chosen, length + 1, rng)
        logs = components.log_probs(chosen, tokens[:, :-1])
        if self._order_table and self._order_is_declared and components is self._checked_components:
            self._order_table.require_agreement(components, chosen, tokens[:, :-1], logs)
        truth = logs[:, 1:].contiguous()
        mask = torch.ones((len(chosen), length), dtype=torch.bool)
        return Batch(tokens[:, :-1], tokens[:, 1:], mask, chosen, truth, self.scored_tokens, self)
