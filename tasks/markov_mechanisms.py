"""The four algorithms that a transformer may run on a Markov mixture, as functions of states."""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

_CHUNK_ELEMENTS = 2**18
# Posterior weights are kept above e^-60, where exp is fast and products stay normal numbers.
_MIN_LOG_WEIGHT = -60.0


def log_likelihoods(probabilities: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    """Logarithms with 1e-30 for zero. After a context that every chain rules out, the chains with
    the fewest impossible transitions then lead, as they do in the limit of smoothed matrices."""
    return probabilities.clamp(min=1e-30).log().float()


@dataclass(frozen=True, eq=False)
class Retrieval:
    """Average the training matrices under a posterior: Σᵢ wᵢ Tᵢ[xₜ, ·].

    log wᵢ = log priorᵢ + (start[x₀, i] + Σⱼ evidence[xⱼ₋₁, xⱼ, i]) / temperature + constant.
    BLBA's evidence is log Tᵢ[xⱼ₋₁, xⱼ], which makes it exact Bayes; ULBA's is log πᵢ[xⱼ].
    """

    name: str
    matrices: Float[Tensor, "chain state state"] = field(repr=False)
    log_prior: Float[Tensor, "chain"] = field(repr=False)
    start: Float[Tensor, "state chain"] = field(repr=False)
    evidence: Float[Tensor, "state state chain"] = field(repr=False)
    temperature: float = 1.0

    def __call__(self, states: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos state"]:
        n, k, _ = self.matrices.shape
        matrices = self.matrices.flatten(1).to(states.device)
        table = torch.cat([self.evidence.flatten(0, 1), self.start]).to(states.device)
        events = torch.cat([k * k + states[:, :1], states[:, :-1] * k + states[:, 1:]], dim=1)
        out = torch.empty((*states.shape, k), device=states.device)
        rows = max(1, _CHUNK_ELEMENTS // (states.shape[1] * max(n, k * k)))
        for chunk, now, into in zip(*(x.split(rows) for x in (events, states, out)), strict=True):
            averaged = (self._weights(F.embedding(chunk, table)) @ matrices).unflatten(-1, (k, k))
            into.copy_(averaged.take_along_dim(now[..., None, None], dim=2).squeeze(2))
        return (out / out.sum(dim=-1, keepdim=True)).log()

    def _weights(self, gains: Float[Tensor, "batch pos chain"]) -> Float[Tensor, "batch pos chain"]:
        """The posterior, up to a factor at each position. Overwrites `gains`."""
        log_weights = gains.cumsum_(dim=1).div_(self.temperature)
        log_weights += self.log_prior.to(gains.device)
        log_weights -= log_weights.amax(dim=-1, keepdim=True)
        return log_weights.clamp_(min=_MIN_LOG_WEIGHT).exp_()


@dataclass(frozen=True)
class UnigramICL:
    """Predict each state as often as it has occurred: (count of j + s) / (t + 1 + k·s)."""

    n_states: int
    pseudocount: float = 1.0

    def __call__(self, states: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos state"]:
        counts = F.one_hot(states, self.n_states).cumsum(dim=1) + float(self.pseudocount)
        return (counts / counts.sum(dim=-1, keepdim=True)).log()


@dataclass(frozen=True)
class BigramICL:
    """Predict what followed this state before: (count of xₜ→j + 1) / (count of xₜ→any + k)."""

    n_states: int

    def __call__(self, states: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos state"]:
        arrivals = F.one_hot(states[:, 1:], self.n_states).float()
        counts = torch.ones((*states.shape, self.n_states), device=states.device)
        for state in range(self.n_states):
            here = (states == state)[..., None]
            counts[:, 1:] += here[:, 1:] * (here[:, :-1] * arrivals).cumsum(dim=1)
        return (counts / counts.sum(dim=-1, keepdim=True)).log()
