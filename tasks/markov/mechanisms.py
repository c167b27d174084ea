"""The four algorithms that a transformer may run on a Markov mixture, as functions of states."""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

GENERALIST = "BICL"
"""The mechanism that is right for a chain outside the mixture."""

_CHUNK_ELEMENTS = 2**17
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
        table = table / self.temperature
        events = torch.cat([k * k + states[:, :1], states[:, :-1] * k + states[:, 1:]], dim=1)
        out = torch.empty((*states.shape, k), device=states.device)
        size = _CHUNK_ELEMENTS * (1 if states.is_cpu else 256) // max(n, k * k)
        rows = max(1, min(len(states), size))
        for top in range(0, len(states), rows):
            running = self.log_prior.to(states.device)
            for left in range(0, states.shape[1], span := max(1, size // rows)):
                tile = slice(top, top + rows), slice(left, left + span)
                log_weights = F.embedding(events[tile].T, table)
                # On a CPU this loop is several times as fast as cumsum over so wide an array.
                for gain in log_weights:
                    running = gain.add_(running)
                log_weights = log_weights - log_weights.amax(dim=-1, keepdim=True)
                running = log_weights[-1].clone()
                averaged = log_weights.clamp_(min=_MIN_LOG_WEIGHT).exp_() @ matrices
                now = states[tile].T[..., None] * k + torch.arange(k, device=states.device)
                out[tile] = averaged.gather(2, now).transpose(0, 1)
        return (out / out.sum(dim=-1, keepdim=True)).log()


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
