"""The prompts on which an implicit prior is fitted, and the components that generate them.

Some come from placebo components, which no model was trained on. Every component is a matrix
`[row, next]`; that of a coin or an urn has one row.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from mixlens.errors import MixlensError
from mixlens.seeds import derive_seed, stream
from mixlens.tasks.capabilities import Chains, IndependentDraws, Redrawn, require_chains
from mixlens.tasks.sampling import rows_that_fit
from mixlens.tasks.task import Batch, require_size

Matrices = Float[Tensor, "component row next"]
WithPrior = Chains | IndependentDraws

_FEWEST_PLACEBOS, _MOST_PLACEBOS = 16, 32
_RENAMINGS = 10
_DISTINCT = 0.1
_SAMPLED_TOKENS = 2**20


def require_prior(task: object) -> WithPrior:
    if not isinstance(task, WithPrior):
        raise MixlensError(
            f"an implicit prior needs a mixture of urns, of Markov chains or of coins, not a "
            f"{type(task).__name__}: for other tasks, use statistics_used or decompose"
        )
    return require_chains(task, "implicit_prior") if isinstance(task, Chains) else task


def training_components(task: WithPrior) -> Matrices:
    return task.matrices if isinstance(task, Chains) else task.distributions[:, None]


def fresh_components(task: WithPrior, n: int, seed: int) -> Matrices:
    if isinstance(task, Chains):
        return task.fresh_matrices(n, seed=seed)
    return task.fresh_distributions(n, seed=seed)[:, None]


def total_variation(first: Matrices, second: Matrices) -> Float[Tensor, "first second"]:
    """The mean over rows of the total variation distance, for each pair."""
    return torch.cdist(first.flatten(1).float(), second.flatten(1).float(), p=1) / (
        2 * first.shape[1]
    )


def states_of(task: WithPrior, tokens: Int[Tensor, "batch pos"]) -> Int[Tensor, "batch pos"]:
    """The state, colour or flip at each position, and -1 at any other token."""
    if isinstance(task, Chains):
        states = task.decode(tokens)
        return F.pad(states, (tokens.shape[1] - states.shape[1], 0), value=-1)
    state_of_token = torch.full((task.d_vocab,), -1)
    state_of_token[list(task.scored_tokens)] = torch.arange(len(task.scored_tokens))
    return state_of_token[tokens]


def transition_counts(
    states: Int[Tensor, "batch pos"],
    positions: Int[Tensor, "batch chosen"],
    k: int,
    window: int | None = None,
) -> Float[Tensor, "batch chosen source next"]:
    """The counts of transitions up to each of the sorted `positions`, or of the last `window`.

    There are k + 1 sources: the last stands for the start, and so holds the first state.
    """
    n, chosen = positions.shape
    counts = torch.zeros(n, chosen + 1, k + 1, k, dtype=torch.float32)
    size = rows_that_fit(states.device, 4 * states.shape[1])
    for into, some, at in zip(*(x.split(size) for x in (counts, states, positions)), strict=True):
        sources = F.pad(some[:, :-1], (1, 0), value=-1) % (k + 1)
        cells, real = sources * k + some.clamp(min=0), (some >= 0).float()
        times = torch.arange(some.shape[1]).repeat(len(some), 1)
        # A transition counts from its own time on, until the window has passed it.
        for delay, sign in [(0, 1)] if window is None else [(0, 1), (window, -1)]:
            first = torch.searchsorted(at.contiguous(), times + delay)
            into.flatten(1).scatter_add_(1, first * (k + 1) * k + cells, sign * real)
    for index in range(1, chosen):  # several times as fast as cumsum along a middle axis
        counts[:, index] += counts[:, index - 1]
    return counts[:, :-1]


@dataclass(frozen=True)
class Prompts:
    """Prompts in random order, with a few positions of each.

    Attributes:
        rows: the row of a component's matrix that predicts the next token at each position.
        source: the component that wrote each prompt, counting the training components and then
            those of `placebo`; -1 for a fresh one.
        placebo: components that no model was trained on, with as many prompts each as those of
            the training pool. Fresh prompts have none.
    """

    batch: Batch
    positions: Int[Tensor, "batch chosen"]
    counts: Float[Tensor, "batch chosen source next"]
    rows: Int[Tensor, "batch chosen"]
    source: Int[Tensor, "batch"]
    placebo: Matrices

    def within(self, window: int) -> "Prompts":
        """The same prompts, with the counts of the last `window` tokens only."""
        return replace(self, counts=self.recent_counts(window, slice(None), self.positions))

    def recent_counts(
        self, window: int, prompts: Tensor | slice, positions: Int[Tensor, "prompt chosen"]
    ) -> Float[Tensor, "prompt chosen source next"]:
        states = states_of(require_prior(self.batch.task), self.batch.tokens[prompts])
        return transition_counts(states, positions, self.counts.shape[-1], window)

    def counting_predictions(self) -> Float[Tensor, "batch chosen next"]:
        """Bayes under a flat prior, which knows no component: BICL, or the generalist."""
        if isinstance(self.batch.task, Chains):
            seen = self.counts.take_along_dim(self.rows[..., None, None], dim=2)[:, :, 0]
        else:
            seen = self.counts.sum(dim=2)
        return F.normalize(seen + 1, p=1, dim=-1)


def placebo_size(n_components: int) -> int:
    return min(max(n_components, _FEWEST_PLACEBOS), _MOST_PLACEBOS)


def draw_prompts(task: WithPrior, n: int, *, fresh: bool, seed: int) -> Prompts:
    k = len(task.scored_tokens)
    chosen = min(max(16, 5 * k), 48)
    require_size(f"the transition counts of {n:,} prompts", 4 * n * chosen * (k + 1) * k)
    if fresh:
        none = training_components(task)[:0]
        tokens, source, placebo = _fresh_tokens(task, n, seed), torch.full((n,), -1), none
    elif isinstance(task, Chains):
        tokens, source, placebo = _of_chains(task, n, seed)
    else:
        tokens, source, placebo = _of_draws(task, n, seed)
    rng = stream(seed, "prior_positions")
    order = torch.from_numpy(rng.permutation(len(tokens)))
    tokens, source = tokens[order], source[order]
    states, length = states_of(task, tokens), tokens.shape[1]
    spread = (np.arange(chosen) + rng.random((len(tokens), chosen))) / chosen
    if isinstance(task, Chains):
        first = max(1, length // 8)
        positions = torch.from_numpy(first + spread * (length - first)).long()
        rows = states.gather(1, positions)
    else:
        # A few flips settle which coin it is, so early positions say most about the prior.
        positions = torch.from_numpy(1 + spread**2 * (length - 1)).long()
        rows = torch.zeros_like(positions)
    mask = torch.ones_like(tokens, dtype=torch.bool)
    batch = Batch(tokens, tokens, mask, scored_tokens=task.scored_tokens, task=task)
    return Prompts(batch, positions, transition_counts(states, positions, k), rows, source, placebo)


def _fresh_tokens(task: WithPrior, n: int, seed: int) -> Tensor:
    if isinstance(task, Chains):
        return task.sample_ood(n, seed=seed).tokens
    return task.draws(n, seed=seed)


def _of_chains(task: Chains, n: int, seed: int) -> tuple[Tensor, Tensor, Matrices]:
    size = len(task.matrices)
    total = size + placebo_size(size)
    tokens, sources, matrices = [], [], task.matrices[:0]
    while len(matrices) < total:
        own_seed = derive_seed(seed, "prior_pool", len(matrices))
        chains, names = _next_pool(task, matrices, own_seed)
        for batch in _samples(chains, math.ceil(n * size / total), own_seed):
            assert batch.component is not None
            source = batch.component + len(matrices)
            tokens.append(task.encode(names[task.decode(batch.tokens[source < total])]))
            sources.append(source[source < total])
        matrices = torch.cat([matrices, _renamed(chains.matrices, names)])
    return torch.cat(tokens), torch.cat(sources), matrices[size:total]


def _samples(task: Chains, n: int, seed: int) -> Iterator[Batch]:
    """`n` sequences in pieces, since their true distributions are large and aren't needed."""
    size = max(1, _SAMPLED_TOKENS // task.length)
    for start in range(0, n, size):
        own_seed = derive_seed(seed, "piece", start) if start else seed
        yield task.sample(min(size, n - start), seed=own_seed)


def _renamed(matrices: Matrices, names: Int[Tensor, "state"]) -> Matrices:
    """The chains in which state i is called `names[i]`."""
    return matrices[:, names.argsort()][:, :, names.argsort()]


def _next_pool(task: Chains, earlier: Matrices, seed: int) -> tuple[Chains, Int[Tensor, "state"]]:
    """A task, and new names for its states: first the training pool itself, then placebo pools.

    Renaming the states gives chains as sparse and as easy to learn as the training chains, whatever
    those were drawn from. Where it gives nothing new, the chains are drawn afresh.
    """
    rng, same = stream(seed, "renaming"), torch.arange(task.matrices.shape[1])
    if not len(earlier):
        return task, same
    for _ in range(_RENAMINGS):
        names = torch.from_numpy(rng.permutation(len(same)))
        renamed = _renamed(task.matrices[:_MOST_PLACEBOS], names)
        if total_variation(renamed, earlier).amin(dim=1).median() > _DISTINCT:
            return task, names
    if not isinstance(task, Redrawn):
        raise MixlensError(
            "placebo chains need a task with the method with_fresh_components: add it, or pass "
            'prompts="fresh"'
        )
    return require_chains(task.with_fresh_components(seed=seed)), same


def _of_draws(task: IndependentDraws, n: int, seed: int) -> tuple[Tensor, Tensor, Matrices]:
    size = placebo_size(len(task.distributions))
    placebo = fresh_components(task, size, derive_seed(seed, "placebo"))
    pool = torch.cat([task.distributions, placebo[:, 0]])
    source = torch.arange(n) % len(pool)
    return task.draws(n, pool[source], seed=seed), source, placebo
