"""A mixture of Markov chains."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from mixlens.errors import MixlensError, require_integer
from mixlens.seeds import stream
from mixlens.signatures import AtLeastTwo, Count, NonNegative, Positive
from mixlens.tasks.markov_mechanisms import (
    BigramICL,
    NgramICL,
    Retrieval,
    UnigramICL,
    all_rows,
    between_contexts,
    conditionals,
    long_run_contexts,
    marginal_rows,
    mechanism_names,
    ngram_index,
    require_order,
    roles_at,
    transition_matrices,
    walk,
)
from mixlens.tasks.mixture import BuiltInMixture
from mixlens.tasks.sampling import (
    Array,
    Walks,
    component_prior,
    dirichlet,
    distributions,
    require_positive,
)
from mixlens.tasks.state_tokens import OnTokens, StateTokens
from mixlens.tasks.statistics import (
    Contexts,
    Features,
    Pool,
    Statistic,
    generic_statistics,
    ngram_name,
)
from mixlens.tasks.task import Batch, Predictor, require_sample_size, require_size
from mixlens.tasks.variables import Variable

State = TypeVar("State")

_TEMPERATURES = 8.0, 4.0, 2.0, 1.0


class MarkovMixture(BuiltInMixture):
    """Each sequence follows one of `n_chains` transition matrices, from its stationary distribution.

    Args:
        n_chains: the number of matrices. With one seed, a larger mixture extends a smaller one.
        n_states: the number of states, k.
        length: the number of positions in a sequence, a start token included. Each has a target.
        seed: the random seed of the matrices.
        alpha: each row is drawn from Dirichlet(`alpha`). Smaller values give sparser rows.
        transition_tokens: write the input at t as (xₜ + 1)·k + xₜ₋₁, so that it shows the last move.
        order: how many of the last states the next one depends on: its context. At most 7, and
            above 1 there may be at most 256 contexts, k^`order`.
        prior: the probability of each chain; uniform by default.
        initial: the distribution of the first state, in place of the stationary one.
        ood: the matrices of OOD sequences. By default each sequence gets a fresh one.
        token_ids: the token of each state; 0 to k-1 by default.
        bos: a token that starts each sequence.

    Attributes:
        matrices: `[chain, from, to]`. Above order 1, `from` is a context in base k, oldest first.
        stationary: `[chain, state]`, the long-run share of each state.

    Example:
        >>> task = ml.MarkovMixture(n_chains=8, n_states=3, length=20)
        >>> task.sample(5)
        Batch(5 sequences of up to 20 tokens)
        >>> list(task.mechanisms())
        ['ULBA', 'BLBA', 'UICL', 'BICL']
        >>> list(ml.MarkovMixture(8, 3, order=2).mechanisms())
        ['ULBA', 'BLBA', 'TLBA', 'UICL', 'BICL', 'TICL']
    """

    kind = "markov"
    stored = (
        "matrices",
        "prior",
        "length",
        "initial",
        "token_ids",
        "bos",
        "ood",
        "alpha",
        "transition_tokens",
        "order",
    )
    component_noun = "chain"
    about = (
        "Each sequence is drawn from one of a fixed pool of Markov chains. The model isn't told "
        "which, and predicts the next state. It can recognise a chain that it has memorised, or "
        "learn the transitions from the prompt."
    )
    papers = (
        "Park et al., “Understanding the Transient Nature of In-Context Learning: The Window of "
        "Generalization” (long version: arXiv 2412.01003)",
        "for chains of higher order, Edelman et al. 2024 (arXiv 2402.11004)",
    )
    terms: ClassVar = {"n_chains": "the number of Markov chains in the training pool."}

    def __init__(
        self,
        n_chains: Count = 64,
        n_states: AtLeastTwo = 4,
        *,
        length: AtLeastTwo = 96,
        seed: NonNegative = 0,
        alpha: Positive = 1.0,
        transition_tokens: bool = False,
        order: Count = 1,
        prior: ArrayLike | None = None,
        initial: ArrayLike | None = None,
        ood: ArrayLike | None = None,
        token_ids: Sequence[NonNegative] | None = None,
        bos: NonNegative | None = None,
    ) -> None:
        require_integer("n_chains", n_chains, 1)
        require_integer("n_states", n_states, 2)
        require_positive("alpha", alpha)
        require_size("n_chains × n_states² (eight times over)", 8 * n_chains * n_states**2)
        require_order(order, n_states, n_chains)
        matrices = dirichlet(stream(seed, "matrices"), alpha, (n_chains, n_states**order, n_states))
        self._set_up(
            matrices, prior, length, initial, ood, token_ids, bos, alpha, transition_tokens, order
        )

    @classmethod
    def from_matrices(
        cls,
        matrices: ArrayLike,
        prior: ArrayLike | None = None,
        *,
        length: AtLeastTwo = 96,
        initial: ArrayLike | None = None,
        ood: ArrayLike | None = None,
        token_ids: Sequence[NonNegative] | None = None,
        bos: NonNegative | None = None,
        alpha: Positive = 1.0,
        transition_tokens: bool = False,
        order: Count = 1,
    ) -> Self:
        """A mixture of your own matrices, which may hold zeros or be periodic.

        Args:
            matrices: `[chain, from, to]`, with rows that sum to 1.
            prior: the probability of each chain; uniform by default.
            length: the number of positions in a sequence, a start token included.
            initial: the distribution of the first state, `[state]` or `[chain, state]`. The default
                is the stationary one; a chain that has several needs this.
            ood: the matrices of OOD sequences. By default each sequence gets a fresh one.
            token_ids: the token of each state; 0 to k-1 by default.
            bos: a token that starts each sequence.
            alpha: the Dirichlet concentration of fresh matrices.
            transition_tokens: write the input at t as (xₜ + 1)·k + xₜ₋₁.
            order: how many of the last states the next one depends on. `from` is then those states
                as a number in base k, the oldest first, or one axis for each of them. `initial` is
                over such numbers too: the distribution of the first `order` states.
        """
        self = cls.__new__(cls)  # the constructor would draw matrices
        self._set_up(
            matrices, prior, length, initial, ood, token_ids, bos, alpha, transition_tokens, order
        )
        return self

    def _set_up(
        self,
        matrices: ArrayLike,
        prior: ArrayLike | None,
        length: int,
        initial: ArrayLike | None,
        ood: ArrayLike | None,
        token_ids: Sequence[int] | None,
        bos: int | None,
        alpha: float,
        transition_tokens: bool,
        order: int,
    ) -> None:
        array = transition_matrices("matrices", matrices, order)
        n, size, k = array.shape
        require_order(order, k, n)
        self.n_chains, self.n_states, self.order = n, k, int(order)
        self.roles, self.sufficient_statistic = roles_at(self.order), ngram_name(self.order + 1)

        if token_ids is not None and len(token_ids) != k:
            raise MixlensError(f"token_ids has {len(token_ids)} tokens: give one for each of {k}")
        ids = tuple(range(k)) if token_ids is None else tuple(np.asarray(token_ids).tolist())
        self._state_tokens = StateTokens(ids, bos, transition_tokens)
        self.token_ids = self.scored_tokens = ids
        self.bos, self.transition_tokens = bos, transition_tokens
        self.d_vocab, self.d_vocab_out = self._state_tokens.d_vocab, self._state_tokens.d_vocab_out

        require_integer("length", length, 2)
        require_positive("alpha", alpha)
        self.length, self.alpha = int(length), float(alpha)
        self.initial = None if initial is None else distributions("initial", initial)
        if self.initial is not None and self.initial.shape not in [(size,), (n, size)]:
            raise MixlensError(
                f"initial has shape {self.initial.shape}: give ({size},) or {(n, size)}"
            )
        self.ood = None if ood is None else transition_matrices("ood", ood, order)
        if self.ood is not None and self.ood.shape[-1] != k:
            raise MixlensError(f"ood has {self.ood.shape[-1]} states: give matrices with {k}")
        self.matrices = torch.tensor(array)
        self.prior = torch.tensor(component_prior(prior, n))
        self._long_run = long_run_contexts(array, self.initial)
        self.stationary = torch.tensor(conditionals(self._long_run, k)[0][:, 0])

    def __repr__(self) -> str:
        sizes = f"n_chains={self.n_chains}, n_states={self.n_states}, length={self.length}"
        order = f", order={self.order}" if self.order > 1 else ""
        return f"MarkovMixture({sizes}{order})"

    def encode(self, states: Int[Tensor, "batch state_pos"]) -> Int[Tensor, "batch pos"]:
        """States as the tokens that a predictor reads.

        Args:
            states: `[batch, pos]`, each from 0 to k-1.
        """
        return self._state_tokens.encode(states)

    def decode(self, tokens: Int[Tensor, "batch pos"]) -> Int[Tensor, "batch state_pos"]:
        """The states that `tokens` stand for.

        Args:
            tokens: the prompts, as in `batch.tokens`.

        Returns:
            `[batch, pos]`, without the start token.
        """
        return self._state_tokens.decode(tokens)

    @property
    def n_uniforms(self) -> int:
        """How many uniform numbers `sample_from` takes for one sequence."""
        return 2 + self.length - self._state_tokens.offset

    def sample_from(self, uniforms: Float[Tensor, "batch uniform"]) -> Batch:
        """Training sequences as a function of random numbers, on their device, without `truth`.

        Args:
            uniforms: `[batch, n_uniforms]`, independent and uniform in [0, 1).
        """
        chain, first, rest = self._walks(uniforms)
        k, size = self.n_states, self.n_uniforms - 1
        if self.order > 1:  # the walk is over contexts, and the first holds several states
            first = torch.cat([first // k**back % k for back in range(self.order)][::-1], dim=1)
            rest = rest % k
        return self._batch_of(torch.cat([first, rest], dim=1)[:, :size], component=chain)

    def fresh_matrices(self, n: int, *, seed: int = 0) -> Float[Tensor, "chain context state"]:
        """Matrices outside the mixture, each row from Dirichlet(`alpha`).

        Args:
            n: the number of matrices.
            seed: the random seed.

        Returns:
            `[chain, from, to]`.
        """
        return torch.tensor(self._draw_matrices(n, stream(seed, "fresh")))

    def with_fresh_components(self, *, seed: int = 0) -> Self:
        """The same task with as many other matrices, each row from Dirichlet(`alpha`).

        Args:
            seed: the random seed.
        """
        return self._replace(matrices=self._draw_matrices(self.n_chains, stream(seed, "placebo")))

    @cached_property
    def bayes(self) -> Predictor:
        """The posterior predictive, which is BLBA at order 1 and TLBA at order 2."""
        return self.tempered(1.0)

    def mechanisms(self, *, pseudocount: float = 1.0) -> dict[str, Predictor]:
        """The candidate algorithms by name: two for each order from 0 to the task's.

        ULBA and BLBA average the training matrices, weighted by the likelihood of the context's
        unigrams or bigrams. UICL and BICL predict from the context's own unigram or bigram counts.
        Order 2 adds TLBA and TICL, which use trigrams; order 3 adds 4LBA and 4ICL, and so on.

        Args:
            pseudocount: what UICL adds to each count. 0 gives the unsmoothed UICL of the paper.
        """
        if pseudocount:
            require_positive("pseudocount", pseudocount)
        k, orders = self.n_states, range(self.order + 1)
        uniform = torch.full((k,), 1 / k).log()
        counters: list[Predictor] = [UnigramICL(k, pseudocount), BigramICL(k)]
        counters += [NgramICL(k, order) for order in orders[2:]]
        predictors = [*map(self._retrieval, orders[:-1]), self.bayes]
        predictors += [OnTokens(counter, self._state_tokens, uniform) for counter in counters]
        retrieving, counting = zip(*map(mechanism_names, orders), strict=True)
        return dict(zip(retrieving + counting, predictors, strict=True))

    def statistics(self) -> dict[str, Statistic]:
        """What `statistics_used` tries, by name: "token", "unigram", "successors", "bigram" and more."""
        if self.order > 1:
            return higher_order_statistics(self.scored_tokens, self.order, self._retrieval)
        arrays = self.matrices, self.stationary, torch.tensor(self._start), self.prior
        return generic_statistics(self.n_states, Pool(*(x[self.prior > 0] for x in arrays)))

    def variables(self) -> dict[str, Variable]:
        """The "posterior" over chains, and Bayes's "answer". Neither visits every position."""
        return super().variables() | {"posterior": Variable(self._last_posterior, self._last_rows)}

    def _last_posterior(self, tokens: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch chain"]:
        events = ngram_index(self.decode(tokens), self.n_states, self.order + 1)
        table = self._rows.flatten(1).T.log().float().contiguous()
        starts = torch.arange(len(events)) * events.shape[1]
        evidence = F.embedding_bag(events.flatten(), table, starts, mode="sum")
        return (evidence + self.prior.log().float()).softmax(dim=1)

    def _last_rows(self, tokens: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch chain state"]:
        return self._rows.float().transpose(0, 1)[self._row_indices(tokens)[:, -1]]

    def _row_indices(self, tokens: Int[Tensor, "batch pos"]) -> Int[Tensor, "batch pos"]:
        """Which of a chain's `_rows` predicts at each position."""
        rows = ngram_index(self.decode(tokens), self.n_states, self.order)
        return F.pad(rows, (self._state_tokens.offset, 0), value=-1)

    def reordered(
        self, tokens: Int[Tensor, "batch pos"], ends: Int[Tensor, "batch"], *, seed: int = 0
    ) -> Int[Tensor, "batch pos"]:
        """Prompts drawn uniformly from those with the same first state and transition counts.

        Above order 1 they share their first `order` states, and the transitions between contexts.

        Args:
            tokens: the prompts, as in `batch.tokens`.
            ends: `[batch]`, the last position of each prompt that is reordered. The rest stays.
            seed: the random seed.
        """
        paths, rng = self.decode(tokens).tolist(), stream(seed, "reordered")
        for path, size in zip(paths, (ends + 1 - self._state_tokens.offset).tolist(), strict=True):
            path[:size] = reordered_states(path[:size], self.order, rng)
        return self.encode(torch.tensor(paths, dtype=torch.long))

    def component_log_probs(
        self, tokens: Int[Tensor, "batch pos"]
    ) -> Float[Tensor, "batch pos chain vocab"]:
        require_size("each chain's predictions", tokens.numel() * self.n_chains * self.d_vocab_out)
        logs = F.embedding(self._row_indices(tokens) % len(self._log_rows), self._log_rows)
        return self._state_tokens.spread(logs.unflatten(-1, (self.n_chains, -1)))

    def log_likelihoods(self, tokens: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos chain"]:
        require_size("each chain's likelihoods", 2 * tokens.numel() * self.n_chains)
        events = ngram_index(self.decode(tokens), self.n_states, self.order + 1)
        # The chains go first, since a running sum is several times as fast along the last axis.
        steps = self._log_events.gather(1, events.flatten().expand(self.n_chains, -1))
        totals = steps.view(self.n_chains, *events.shape).cumsum_(dim=2).movedim(0, -1)
        return F.pad(totals, (0, 0, 1, 0)) if self._state_tokens.offset else totals

    def to_dict(self) -> dict[str, Any]:
        data = super().to_dict()
        if self.order == 1:  # first-order tasks are stored without it, and so keep their digests
            del data["order"]
        return data

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        return cls.from_matrices(**data)

    @property
    def _start(self) -> Array:
        """The distribution of the first `order` states."""
        start = self._long_run if self.initial is None else self.initial
        return np.broadcast_to(start, self._long_run.shape)

    @cached_property
    def _rows(self) -> Float[Tensor, "chain row state"]:
        return torch.tensor(all_rows(self.matrices.numpy(), self._start))

    @cached_property
    def _log_rows(self) -> Float[Tensor, "row chain*state"]:
        return self._rows.float().log().transpose(0, 1).flatten(1).contiguous()

    @cached_property
    def _log_events(self) -> Float[Tensor, "chain row*state"]:
        return self._rows.log().flatten(1)

    @cached_property
    def _walks(self) -> Walks:
        return Walks(self.prior, self._start, between_contexts(self.matrices.numpy()))

    def _require_sample_size(self, n: int) -> None:
        matrix, kept = self.matrices[0].numel(), self._state_tokens.numbers_kept
        require_sample_size(n, self.length, max(kept, matrix // self.length))

    def _make_bayes(self, temperature: float) -> Predictor:
        return self._retrieval(self.order, temperature)

    def _retrieval(self, order: int, temperature: float = 1.0) -> Predictor:
        evidence = self._rows
        if order < self.order:
            evidence = torch.tensor(marginal_rows(self._long_run, self.n_states, order))
        mechanism = Retrieval.of(self._rows, self.order, evidence, order, self.prior, temperature)
        first = self.prior @ evidence[:, -1].contiguous()
        return OnTokens(mechanism, self._state_tokens, first.log().float())

    def _draw_sequences(self, component: NDArray[np.int64], rng: np.random.Generator) -> Batch:
        return self._draw_from(self._rows.numpy()[component], rng)

    def _draw_ood(self, n: int, rng: np.random.Generator) -> Batch:
        if self.ood is None:
            matrices = self._draw_matrices(n, rng)
        else:
            matrices = self.ood[rng.integers(len(self.ood), size=n)]
        if self.initial is not None and self.initial.ndim == 1:
            start = np.tile(self.initial, (n, 1))
        else:
            n_contexts = matrices.shape[1]
            start = long_run_contexts(matrices, np.full(n_contexts, 1 / n_contexts))
        return self._draw_from(all_rows(matrices, start), rng)

    def _draw_matrices(self, n: int, rng: np.random.Generator) -> Array:
        return dirichlet(rng, self.alpha, (n, *self.matrices.shape[1:]))

    def _draw_from(self, rows: Array, rng: np.random.Generator) -> Batch:
        offset = self._state_tokens.offset
        states, truth = walk(rows, self.order, self.length + 1 - offset, rng)
        logs = self._state_tokens.spread(torch.from_numpy(truth[:, 1 - offset :]).log())
        return self._batch_of(torch.from_numpy(states), truth=logs)

    def _batch_of(
        self, states: Tensor, *, component: Tensor | None = None, truth: Tensor | None = None
    ) -> Batch:
        tokens = self.encode(states[:, :-1])
        targets = self._state_tokens.outputs(states[:, 1 - self._state_tokens.offset :])
        return self._make_batch(tokens, targets, component=component, truth=truth)


def reordered_states(states: Sequence[int], order: int, rng: np.random.Generator) -> list[int]:
    """A uniform draw from the sequences with the same first `order` states and (order + 1)-grams."""
    contexts = list(zip(*(states[start:] for start in range(order)), strict=False))
    path = reordered_path(contexts, rng) if contexts else []
    return [*states[: order - 1], *(context[-1] for context in path)]


def reordered_path(states: Sequence[State], rng: np.random.Generator) -> list[State]:
    """A uniform draw from the paths with the same first state and the same transition counts.

    Such a path is an Eulerian trail. The last exits from the states form a tree that leads to the
    final state, and the other exits may come in any order (the BEST theorem). Wilson's algorithm
    draws that tree uniformly, by random walks whose loops are erased.
    """
    exits: dict[State, list[State]] = {state: [] for state in states}
    for state, following in pairwise(states):
        exits[state].append(following)
    in_tree, last_exit = {states[-1]}, {}
    for first in exits:
        state = first
        while state not in in_tree:
            last_exit[state] = int(rng.integers(len(exits[state])))
            state = exits[state][last_exit[state]]
        state = first
        while state not in in_tree:
            in_tree.add(state)
            state = exits[state][last_exit[state]]
    for state, following_states in exits.items():
        kept = [following_states.pop(last_exit[state])] if state in last_exit else []
        rng.shuffle(following_states)
        following_states[:0] = kept
    path = [states[0]]
    while exits[path[-1]]:
        path.append(exits[path[-1]].pop())
    return path


def higher_order_statistics(
    scored: Sequence[int], order: int, retrieval: Callable[[int, float], Predictor]
) -> dict[str, Statistic]:
    """The generic statistics. The counts of each order also guess as its retrieval mechanism does.

    `retrieval(order, temperature)` gives that mechanism.
    """

    def with_guesses(features: Callable[..., Features], lower: int, contexts: Contexts) -> Features:
        real = torch.arange(contexts.tokens.shape[1]) < contexts.lengths[:, None]
        tokens, points = contexts.tokens.where(real, scored[0]), (contexts.rows, contexts.positions)
        guesses = [
            retrieval(lower, t)(tokens)[points][:, list(scored)].exp() for t in _TEMPERATURES
        ]
        own = features(contexts)
        return replace(own, guesses=[*own.guesses, *guesses])

    statistics = generic_statistics(len(scored), order=order)
    for lower in range(order + 1):
        plain = statistics[name := ngram_name(lower + 1)]
        statistics[name] = replace(plain, features=partial(with_guesses, plain.features, lower))
    return statistics
