"""The four algorithms that a transformer may run on a Markov mixture, as functions of states."""

import math
from dataclasses import dataclass, field
from functools import cached_property

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from mixlens.tasks.devices import in_chunks, moved, on_host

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
        events = torch.cat([k * k + states[:, :1], states[:, :-1] * k + states[:, 1:]], dim=1)
        if on_host(states.device):
            out = self._in_tiles(events, states)
        else:
            out = in_chunks(self._at_once, states.shape[1] * max(n, k * k), events, states)
        return out.div_(out.sum(dim=-1, keepdim=True)).log_()

    @cached_property
    def _gains(self) -> Float[Tensor, "event chain"]:
        """What a transition, or a first state, adds to the log-weights. The latter holds the prior."""
        gains = torch.cat([self.evidence.flatten(0, 1), self.start])
        # A term that the chains share changes no weight, and small sums round less.
        gains = (gains - gains.amax(dim=1, keepdim=True)) / self.temperature
        gains[-len(self.start) :] += self.log_prior
        return gains

    def _in_tiles(self, events: Tensor, states: Tensor) -> Float[Tensor, "batch pos state"]:
        """For a CPU: in pieces that stay in the cache, and in bits, since exp2 is faster than exp."""
        n, k, _ = self.matrices.shape
        gains, matrices = self._gains / math.log(2), self.matrices.flatten(1)
        out = matrices.new_empty((*states.shape, k))
        size = _CHUNK_ELEMENTS // max(n, k * k)
        rows = max(1, min(len(states), size))
        for top in range(0, len(states), rows):
            running = gains.new_zeros(n)
            for left in range(0, states.shape[1], span := max(1, size // rows)):
                tile = slice(top, top + rows), slice(left, left + span)
                bits = F.embedding(events[tile].T.contiguous(), gains)
                # This loop is several times as fast as cumsum over so wide an array.
                for gain in bits:
                    running = gain.add_(running)
                running = bits.sub_(bits.amax(dim=-1, keepdim=True))[-1].clone()
                averaged = bits.clamp_(min=_MIN_LOG_WEIGHT / math.log(2)).exp2_() @ matrices
                out[tile] = _row_of(averaged.transpose(0, 1), states[tile], k)
        return out

    def _at_once(self, events: Tensor, states: Tensor) -> Float[Tensor, "batch pos state"]:
        """For a GPU: in few launches, and few passes over the weights."""
        gains, matrices = (moved(table, states.device) for table in (self._gains, self.matrices))
        weights = F.embedding(events, gains).cumsum_(dim=1).softmax(dim=-1)
        floor = math.exp(_MIN_LOG_WEIGHT) * matrices.sum(dim=0).flatten()
        return _row_of(F.linear(weights, matrices.flatten(1).T, floor), states, matrices.shape[1])


def _row_of(
    matrices: Float[Tensor, "batch pos state*state"], states: Int[Tensor, "batch pos"], k: int
) -> Float[Tensor, "batch pos state"]:
    index = states[..., None, None].expand(-1, -1, 1, k)
    return torch.gather(matrices.unflatten(2, (k, k)), 2, index)[:, :, 0]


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
