"""Markov chains of any order as tables, and the algorithms that a transformer may run on them.

A context is numbered in base k, the oldest state first. A sequence's first states have shorter
contexts. Tables list those after the full ones, from the longest down to the empty context.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from mixlens.errors import MixlensError, require_integer
from mixlens.tasks.sampling import (
    FEW_ROWS,
    MIN_LOG_WEIGHT,
    Array,
    as_array,
    distributions,
    draw,
    in_chunks,
    long_run,
    mixed_rows,
    moved,
    on_host,
)
from mixlens.tasks.task import require_size

MAX_ORDER, MAX_CONTEXTS = 7, 256
_TABLE_ELEMENTS, _TILE, _GROUPED_TILE = 2**20, 2**17, 2**19
# Log-weights are moved back to a largest of 0 after this many positions, so that they round little.
_LONGEST_SUM = 1024

GENERALIST = "BICL"
"""The mechanism that is right for a first-order chain outside the mixture."""


def require_order(order: int, n_states: int, n_chains: int) -> None:
    require_integer("order", order, 1)
    if order > MAX_ORDER:
        raise MixlensError(f"order is {order}, past the limit of {MAX_ORDER}: lower it")
    if order > 1:
        if (size := int(n_states) ** int(order)) > MAX_CONTEXTS:
            raise MixlensError(
                f"order {order} with {n_states} states has {size:,} contexts, past the limit of "
                f"{MAX_CONTEXTS}: lower the order, or use fewer states"
            )
        require_size("n_chains × contexts² (eight times over)", 8 * n_chains * size**2)


def transition_matrices(name: str, values: ArrayLike, order: int) -> Array:
    """A user's matrices as `[chain, context, to]`. They may have an axis for each past state."""
    array = as_array(name, values)
    shape, k = array.shape, array.shape[-1] if array.ndim else 0
    require_order(order, k, 0)
    for one_chain in ((k**order, k), (k,) * (order + 1)):
        if k >= 2 and one_chain in (shape, shape[1:]):
            return distributions(name, array.reshape(-1, k**order, k))
    wanted = "[chain, from, to], with two states or more"
    if order > 1:
        wanted = f"[chain, k^{order}, k] or [chain{', k' * (order + 1)}], for k states"
    elif len(shape) > 3 or (len(shape) > 1 and shape[-2] > k > 1):
        wanted += ", or set order if a row belongs to several past states"
    raise MixlensError(
        f"{name} has shape {shape if len(shape) != 2 else (1, *shape)}: give {wanted}"
    )


def ngram_index(states: Int[Tensor, "batch pos"], k: int, n: int) -> Int[Tensor, "batch pos"]:
    """The place in a table of the `n` states that end at each position, or of all there are."""
    index = states if n else 0 * states
    for back in range(1, n):
        # Before the start stands k, which skips the table's k^(back + 1) longer n-grams.
        index = index + k**back * F.pad(states, (back, 0), value=k)[:, : states.shape[1]]
    return index


def between_contexts(matrices: Array) -> Array:
    """The same chains as first-order ones, `[chain, context, next context]`."""
    n, size, k = matrices.shape
    contexts, moves = np.arange(size)[:, None], np.zeros((n, size, size))
    moves[:, contexts, (contexts * k + np.arange(k)) % size] = matrices
    return moves


def long_run_contexts(matrices: Array, initial: Array | None) -> Array:
    """The long-run share of each context, `[chain, context]`."""
    n, size, k = matrices.shape
    if size == k:
        return long_run(matrices, initial)
    if initial is None:
        return long_run(between_contexts(matrices), None, stop_early=True)
    starts, step = np.broadcast_to(initial, (n, size)), _TABLE_ELEMENTS // size**2
    chunks = ((matrices[i : i + step], starts[i : i + step]) for i in range(0, n, step))
    return np.concatenate([long_run(between_contexts(m), s, stop_early=True) for m, s in chunks])


def conditionals(joint: Array, k: int) -> list[Array]:
    """Factorise a distribution over contexts. Item m is `[chain, m earlier states, next state]`.

    After states that the chain rules out, the next is uniform.
    """
    tables = []
    while joint.shape[1] > k:
        table = joint.reshape(len(joint), -1, k)
        joint = table.sum(axis=-1)
        totals = joint[..., None]
        tables.append(np.divide(table, totals, out=np.full(table.shape, 1 / k), where=totals > 0))
    return [joint[:, None], *reversed(tables)]


def all_rows(matrices: Array, start: Array) -> Array:
    """The next state's distribution after every context, short ones too: `[chain, row, to]`."""
    return np.concatenate([matrices, *conditionals(start, matrices.shape[-1])[::-1]], axis=1)


def marginal_rows(long_run_shares: Array, k: int, order: int) -> Array:
    """`all_rows` of the chains of a lower `order` that have the same long-run n-gram frequencies."""
    tables = conditionals(long_run_shares, k)[order::-1]
    # Order 0 is written as order 1 with equal rows.
    return np.concatenate(tables if order else tables * (k + 1), axis=1)


def walk(
    rows: Array, order: int, length: int, rng: np.random.Generator
) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """A sequence from each chain's `all_rows`, and the distribution that drew each of its states."""
    n, _, k = rows.shape
    states, truth = (
        np.empty((n, length), dtype=np.int64),
        np.empty((n, length, k), dtype=np.float32),
    )
    chains, following, context = np.arange(n), rows[:, -1], np.zeros(n, dtype=np.int64)
    for t in range(length):
        truth[:, t], states[:, t] = following, draw(following, rng)
        context = states[:, t] if order == 1 else (context * k + states[:, t]) % k**order
        if t + 1 < order:  # a short context, whose rows follow those of all longer ones
            following = rows[chains, context + sum(k**size for size in range(t + 2, order + 1))]
        else:
            following = rows[chains, context]
    return states, truth


def mechanism_names(order: int) -> tuple[str, str]:
    """Retrieval and in-context learning from the counts of n-grams, where n is `order` + 1."""
    prefix = "UBT"[order] if order < 3 else order + 1
    return f"{prefix}LBA", f"{prefix}ICL"


def roles_at(order: int) -> dict[str, Any]:
    """What claims and plots need to know of chains of this order."""
    retrieval, generalist = mechanism_names(order)
    roles = {"generalist": [generalist], "diversity": ["n_chains", "n"]}
    # The Markov paper's own claims are about the first order. The others get the general two.
    papers = {f"{name}_paper": ["Park et al. 2024"] for name in ("threshold", "transience")}
    return roles if order == 1 else roles | {"retrieval": [retrieval]} | papers


def log_likelihoods(probabilities: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    """Logarithms with 1e-30 for zero. After a context that every chain rules out, the chains with
    the fewest impossible transitions then lead, as they do in the limit of smoothed matrices."""
    return probabilities.clamp(min=1e-30).log().float()


@dataclass(frozen=True, eq=False)
class Retrieval:
    """Average the training matrices under a posterior: Σᵢ wᵢ Tᵢ[xₜ, ·].

    log wᵢ = log priorᵢ + (start[x₀, i] + Σⱼ evidence[xⱼ₋₁, xⱼ, i]) / temperature + constant.
    BLBA's evidence is log Tᵢ[xⱼ₋₁, xⱼ], which makes it exact Bayes; ULBA's is log πᵢ[xⱼ].

    In chains of a higher `order` a row of Tᵢ belongs to that many states, and a row of the evidence
    to `evidence_order` states. Both also have rows for the shorter contexts at the start.
    """

    name: str
    matrices: Float[Tensor, "chain row state"] = field(repr=False)
    log_prior: Float[Tensor, "chain"] = field(repr=False)
    start: Float[Tensor, "state chain"] = field(repr=False)
    evidence: Float[Tensor, "evidence_row state chain"] = field(repr=False)
    temperature: float = 1.0
    order: int = field(default=1, repr=False)
    evidence_order: int = field(default=1, repr=False)

    @classmethod
    def of(
        cls,
        rows: Float[Tensor, "chain row state"],
        order: int,
        evidence: Float[Tensor, "chain evidence_row state"],
        evidence_order: int,
        prior: Float[Tensor, "chain"],
        temperature: float,
    ) -> "Retrieval":
        """From two tables of probabilities, each with a last row for the first state."""
        used = prior > 0
        return cls(
            mechanism_names(evidence_order)[0],
            rows[used, :-1].float(),
            prior[used].log().float(),
            log_likelihoods(evidence[used, -1]).T.contiguous(),
            log_likelihoods(evidence[used, :-1]).permute(1, 2, 0).contiguous(),
            temperature,
            order,
            max(1, evidence_order),
        )

    def __call__(self, states: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos state"]:
        n, n_rows, k = self.matrices.shape
        events, contexts = (
            ngram_index(states, k, m) for m in (self.evidence_order + 1, self.order)
        )
        if not self.evidence_order:  # the first state has rows of its own, which hold the prior
            events = torch.cat([k + states[:, :1], states[:, 1:]], dim=1)
        if on_host(states.device):
            out = self._in_tiles(events, contexts)
        else:
            out = in_chunks(self._at_once, states.shape[1] * max(n, n_rows * k), events, contexts)
        return out.div_(out.sum(dim=-1, keepdim=True)).log_()

    @cached_property
    def _gains(self) -> Float[Tensor, "event chain"]:
        """What a transition, or a first state, adds to the log-weights. The latter holds the prior."""
        gains = torch.cat([self.evidence.flatten(0, 1), self.start])
        # A term that the chains share changes no weight, and small sums round less.
        gains = (gains - gains.amax(dim=1, keepdim=True)) / self.temperature
        gains[-len(self.start) :] += self.log_prior
        return gains

    @cached_property
    def _tables(self) -> Float[Tensor, "row state chain"]:
        tables = self.matrices.permute(1, 2, 0)
        return tables if len(tables) <= FEW_ROWS else tables.contiguous()

    def _in_tiles(self, events: Tensor, contexts: Tensor) -> Float[Tensor, "batch pos state"]:
        """For a CPU: in pieces that stay in the cache, and in bits, since exp2 is faster than exp."""
        n, n_rows, k = self.matrices.shape
        gains, out = self._gains / math.log(2), self.matrices.new_empty((*contexts.shape, k))
        size = _TILE // max(n, n_rows * k) if n_rows <= FEW_ROWS else _GROUPED_TILE // max(n, k)
        rows = max(1, min(len(contexts), size))
        span = max(1, min(size // rows, _LONGEST_SUM))
        for top in range(0, len(contexts), rows):
            running = gains.new_zeros(n)
            for left in range(0, contexts.shape[1], span):
                tile = slice(top, top + rows), slice(left, left + span)
                bits = F.embedding(events[tile].T.contiguous(), gains)
                # This loop is several times as fast as cumsum over so wide an array.
                for gain in bits:
                    running = gain.add_(running)
                running = bits.sub_(bits.amax(dim=-1, keepdim=True))[-1].clone()
                weights = bits.clamp_(min=MIN_LOG_WEIGHT / math.log(2)).exp2_()
                out[tile] = mixed_rows(weights, self._tables, contexts[tile].T).transpose(0, 1)
        return out

    def _at_once(self, events: Tensor, contexts: Tensor) -> Float[Tensor, "batch pos state"]:
        """For a GPU: in few launches, and few passes over the weights."""
        gains, matrices = (moved(table, contexts.device) for table in (self._gains, self.matrices))
        weights = F.embedding(events, gains).cumsum_(dim=1).softmax(dim=-1)
        floor = math.exp(MIN_LOG_WEIGHT) * matrices.sum(dim=0)[contexts]
        return mixed_rows(weights, matrices.permute(1, 2, 0), contexts).add_(floor)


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
        return NgramICL(self.n_states, 1)(states)


@dataclass(frozen=True)
class NgramICL:
    """Predict what followed the last `order` states c: (count of c→j + 1) / (count of c→any + k)."""

    n_states: int
    order: int

    def __call__(self, states: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos state"]:
        # Sorted by context, a position's counts are a running sum since its context's first place.
        contexts, order = ngram_index(states, self.n_states, self.order).sort(dim=1, stable=True)
        every = torch.arange(self.n_states, device=states.device)[:, None, None]
        arrivals = (states.roll(-1, dims=1).gather(1, order) == every).float()
        before = arrivals.cumsum(dim=2) - arrivals
        first = torch.searchsorted(contexts, contexts).expand_as(before)
        counts = arrivals.scatter_(2, order.expand_as(before), before - before.gather(2, first) + 1)
        return (counts / counts.sum(dim=0)).log().movedim(0, -1)
