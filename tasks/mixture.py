"""A mixture defined by its components alone. Bayes and tempered Bayes follow from them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from jaxtyping import Float, Int
from numpy.typing import ArrayLike
from torch import Tensor

from mixlens.errors import MixlensError, require_integer
from mixlens.seeds import stream
from mixlens.tasks.capabilities import Mixed
from mixlens.tasks.devices import checking, in_chunks, moved
from mixlens.tasks.distributions import component_prior, require_positive
from mixlens.tasks.task import (
    Batch,
    Predictor,
    require_sample_size,
    require_tokens,
    with_common_args,
)

_MIN_LOG_WEIGHT = -60.0


class Component(Protocol):
    """One source of sequences in a `Mixture`: any object with these two methods.

    `log_probs` gets its tokens on the CPU, unless the component has a true attribute `any_device`.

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

    @with_common_args
    def sample(self, n: int, length: int, rng: np.random.Generator) -> ArrayLike:
        """Draw tokens, `[n, length]`.

        Args:
            length: the number of tokens in each sequence.
            rng: the numpy generator to draw from. Use no other source of randomness.
        """

    @with_common_args
    def log_probs(self, tokens: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos+1 vocab"]:
        """Entry t is the distribution of token t, given those before it.

        The first entry is that of the first token, and the last that of the token to come.
        """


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
        return in_chunks(self._predict, width, tokens)

    def _weights(self, tokens: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos component"]:
        logs = posterior(self.task, tokens, self.temperature).float()
        # Without a floor, a token that only an improbable component allows would get probability 0.
        return torch.where(logs.isneginf(), 0, logs.clamp(min=_MIN_LOG_WEIGHT).exp())

    def _predict(self, tokens: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos vocab"]:
        weights = self._weights(tokens)
        # A component that is ruled out may predict anything, NaN included.
        predictions = self.task.component_log_probs(tokens).exp().nan_to_num_(0)
        mixed = sum(weights[..., i, None] * part for i, part in enumerate(predictions.unbind(2)))
        return torch.as_tensor(mixed).log()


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
        components: by name. Each has `sample(n, length, rng)` and `log_probs(tokens)`.
        d_vocab: the number of tokens.
        length: the number of positions in a sequence.
        prior: the probability of each component; uniform by default.
        ood: the components of out-of-distribution sequences, by name; by default tokens are
            drawn uniformly.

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
        components: Mapping[str, Component],
        *,
        d_vocab: int,
        length: int,
        prior: ArrayLike | None = None,
        ood: Mapping[str, Component] | None = None,
    ) -> None:
        ood = {"uniform": _Uniform(d_vocab)} if ood is None else ood
        require_integer("d_vocab", d_vocab, 2)
        require_integer("length", length, 2)
        for name, given in (("components", components), ("ood", ood)):
            if not isinstance(given, Mapping) or not given:
                raise MixlensError(f"{name} must map at least one name to a component")
        self.components, self._ood = dict(components), dict(ood)
        self.component_names = [str(name) for name in components]
        self.prior = torch.tensor(component_prior(prior, len(components)))
        self.d_vocab = self.d_vocab_out = int(d_vocab)
        self.length, self.scored_tokens = int(length), tuple(range(d_vocab))

    @property
    def bayes(self) -> Predictor:
        """The posterior predictive."""
        return self.tempered(1.0)

    @with_common_args
    def tempered(self, temperature: float) -> Predictor:
        """Bayes with its likelihoods raised to 1 / temperature."""
        return PosteriorPredictive(self, temperature)

    def mechanisms(self) -> dict[str, Predictor]:
        """The candidate algorithms, by name: only Bayes, unless a subclass adds more."""
        return {"bayes": self.bayes}

    @with_common_args
    def sample(self, n: int, *, seed: int = 0) -> Batch:
        """Sequences from the components.

        Returns:
            A `Batch`, with the component and the true next-token distribution of each sequence.
        """
        return self._draw(self.components, self.prior.numpy(), n, stream(seed, "sample"))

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
        each = [self._checked_log_probs(c, tokens)[:, 1:] for c in self.components.values()]
        return torch.stack(each, dim=2)

    @with_common_args
    def log_likelihoods(
        self, tokens: Int[Tensor, "batch pos"]
    ) -> Float[Tensor, "batch pos component"]:
        """log p(x₀…xₜ | component).

        Returns:
            `[batch, pos, component]`.
        """
        steps = [
            self._checked_log_probs(component, tokens)[:, :-1].gather(2, tokens[..., None])
            for component in self.components.values()
        ]
        totals = torch.cat(steps, dim=2).double().cumsum(dim=1)
        return totals.masked_fill(totals.isneginf().cumsum(dim=1) > 0, -np.inf)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.component_names}, length={self.length})"

    def _checked_log_probs(self, component: Component, tokens: Tensor) -> Tensor:
        require_tokens(tokens, self.d_vocab)
        given = tokens if getattr(component, "any_device", False) else tokens.cpu()
        log_probs = torch.as_tensor(component.log_probs(given)).float().to(tokens.device)
        if log_probs.shape != (wanted := (len(tokens), tokens.shape[1] + 1, self.d_vocab)):
            raise MixlensError(
                f"{type(component).__name__}.log_probs returned the shape {list(log_probs.shape)}, not "
                f"{list(wanted)}: it has an entry for each token and one for the token to come"
            )
        return log_probs

    def _draw(
        self,
        components: Mapping[str, Component],
        prior: np.ndarray | None,
        n: int,
        rng: np.random.Generator,
    ) -> Batch:
        require_sample_size(n, self.length, self.d_vocab)
        chosen = torch.from_numpy(rng.choice(len(components), size=n, p=prior))
        tokens = torch.empty((n, self.length + 1), dtype=torch.long)
        truth = torch.empty((n, self.length, self.d_vocab))
        for index, component in enumerate(components.values()):
            if len(rows := (chosen == index).nonzero()[:, 0]):
                drawn = torch.as_tensor(np.array(component.sample(len(rows), self.length + 1, rng)))
                if drawn.shape != (wanted := (len(rows), self.length + 1)):
                    raise MixlensError(
                        f"{type(component).__name__}.sample returned the shape "
                        f"{list(drawn.shape)}, not {list(wanted)}"
                    )
                tokens[rows] = drawn.long()
                truth[rows] = self._checked_log_probs(component, tokens[rows, :-1])[:, 1:]
        mask = torch.ones((n, self.length), dtype=torch.bool)
        return Batch(tokens[:, :-1], tokens[:, 1:], mask, chosen, truth, self.scored_tokens, self)
