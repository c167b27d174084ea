"""A mixture of Markov chains."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from mixlens.errors import MixlensError, require_integer
from mixlens.seeds import stream
from mixlens.signatures import AtLeastTwo, Count, NonNegative, Positive
from mixlens.tasks.built_in import BuiltInTask
from mixlens.tasks.distributions import (
    Array,
    as_array,
    component_prior,
    distributions,
    draw,
    long_run,
    require_positive,
)
from mixlens.tasks.drawing import Walks
from mixlens.tasks.markov.mechanisms import (
    GENERALIST,
    BigramICL,
    Retrieval,
    UnigramICL,
    log_likelihoods,
)
from mixlens.tasks.markov.reordering import reordered_path
from mixlens.tasks.state_tokens import OnTokens, StateTokens
from mixlens.tasks.statistics import Pool, Statistic, generic_statistics
from mixlens.tasks.task import Batch, Predictor, require_sample_size, require_size, with_common_args


class MarkovMixture(BuiltInTask):
    """Each sequence follows one of `n_chains` transition matrices, from its stationary distribution.

    Args:
        n_chains: the number of matrices. With one seed, a larger mixture extends a smaller one.
        n_states: the number of states, k.
        length: the number of positions in a sequence, a start token included. Each has a target.
        seed: the random seed of the matrices.
        alpha: each row is drawn from Dirichlet(`alpha`). Smaller values give sparser rows.
        transition_tokens: write the input at t as (xₜ + 1)·k + xₜ₋₁, so that it shows the last move.
        options: `prior`, `initial`, `ood`, `token_ids` and `bos`, as in `from_matrices`.

    Attributes:
        matrices: `[chain, from, to]`.
        prior: `[chain]`.
        stationary: `[chain, state]`, the long-run share of each state.

    Example:
        >>> task = ml.MarkovMixture(n_chains=8, n_states=3, length=20)
        >>> task.sample(5)
        Batch(5 sequences of up to 20 tokens)
        >>> list(task.mechanisms())
        ['ULBA', 'BLBA', 'UICL', 'BICL']
    """

    kind = "markov"
    roles: ClassVar = {"generalist": GENERALIST, "diversity": ["n_chains", "n"]}
    sufficient_statistic = "bigram"

    def __init__(
        self,
        n_chains: Count = 64,
        n_states: AtLeastTwo = 4,
        *,
        length: AtLeastTwo = 96,
        seed: NonNegative = 0,
        alpha: Positive = 1.0,
        transition_tokens: bool = False,
        **options: Any,
    ) -> None:
        require_integer("n_chains", n_chains, 1)
        require_integer("n_states", n_states, 2)
        require_positive("alpha", alpha)
        require_size("n_chains × n_states² (eight times over)", 8 * n_chains * n_states**2)
        matrices = _dirichlet(stream(seed, "matrices"), n_chains, n_states, alpha)
        options |= {"length": length, "alpha": alpha, "transition_tokens": transition_tokens}
        vars(self).update(vars(self.from_matrices(matrices, **options)))

    matrices: Tensor
    prior: Tensor
    stationary: Tensor
    length: int
    _initial: Array | None
    _ood: Array | None
    _alpha: float
    _state_tokens: StateTokens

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
        """
        self = cls.__new__(cls)
        array = _transition_matrices("matrices", matrices)
        n, k, _ = array.shape
        if token_ids is not None and len(token_ids) != k:
            raise MixlensError(f"token_ids has {len(token_ids)} tokens: give one for each of {k}")
        ids = tuple(range(k)) if token_ids is None else tuple(np.asarray(token_ids).tolist())
        self._state_tokens = StateTokens(ids, bos, transition_tokens)
        require_integer("length", length, 2)
        require_positive("alpha", alpha)
        self.length, self._alpha = int(length), float(alpha)
        self._initial = None if initial is None else distributions("initial", initial)
        if self._initial is not None and self._initial.shape not in [(k,), (n, k)]:
            raise MixlensError(f"initial has shape {self._initial.shape}: give ({k},) or {(n, k)}")
        self._ood = None if ood is None else _transition_matrices("ood", ood)
        if self._ood is not None and self._ood.shape[-1] != k:
            raise MixlensError(f"ood has {self._ood.shape[-1]} states: give matrices with {k}")
        self.matrices = torch.tensor(array)
        self.prior = torch.tensor(component_prior(prior, n))
        self.stationary = torch.tensor(long_run(array, self._initial))
        return self

    @property
    def n_chains(self) -> int:
        return len(self.matrices)

    @property
    def n_states(self) -> int:
        return self.matrices.shape[-1]

    @property
    def d_vocab(self) -> int:
        return self._state_tokens.d_vocab

    @property
    def d_vocab_out(self) -> int:
        return self._state_tokens.d_vocab_out

    @property
    def scored_tokens(self) -> tuple[int, ...]:
        return self._state_tokens.ids

    def __repr__(self) -> str:
        sizes = f"n_chains={self.n_chains}, n_states={self.n_states}, length={self.length}"
        return f"MarkovMixture({sizes})"

    def encode(self, states: Int[Tensor, "batch state_pos"]) -> Int[Tensor, "batch pos"]:
        """States as the tokens that a predictor reads.

        Args:
            states: `[batch, pos]`, each from 0 to k-1.
        """
        return self._state_tokens.encode(states)

    @with_common_args
    def decode(self, tokens: Int[Tensor, "batch pos"]) -> Int[Tensor, "batch state_pos"]:
        """The states that `tokens` stand for.

        Returns:
            `[batch, pos]`, without the start token.
        """
        return self._state_tokens.decode(tokens)

    @with_common_args
    def sample(self, n: int, *, seed: int = 0) -> Batch:
        """Sequences from the training matrices.

        Returns:
            A `Batch`, with the component and the true next-token distribution of each sequence.
        """
        self._require_sample_size(n)
        rng = stream(seed, "sample")
        chain = rng.choice(self.n_chains, size=n, p=self.prior.numpy())
        return self._walk(self.matrices.numpy()[chain], self._start[chain], chain, rng)

    @property
    def n_uniforms(self) -> int:
        """How many uniform numbers `sample_from` takes for one sequence."""
        return 2 + self.length - self._state_tokens.offset

    @with_common_args
    def sample_from(self, uniforms: Float[Tensor, "batch uniform"]) -> Batch:
        """Training sequences as a function of random numbers, on their device.

        Returns:
            A `Batch` without `truth`.
        """
        chain, first, rest = self._walks(uniforms)
        return self._batch(torch.cat([first, rest], dim=1), chain)

    @with_common_args
    def sample_ood(self, n: int, *, seed: int = 0) -> Batch:
        """Sequences from matrices outside the mixture.

        Returns:
            A `Batch` whose `component` is -1.
        """
        self._require_sample_size(n)
        rng = stream(seed, "sample_ood")
        if self._ood is None:
            matrices = _dirichlet(rng, n, self.n_states, self._alpha)
        else:
            matrices = self._ood[rng.integers(len(self._ood), size=n)]
        if self._initial is not None and self._initial.ndim == 1:
            start = np.tile(self._initial, (n, 1))
        else:
            start = long_run(matrices, np.full(self.n_states, 1 / self.n_states))
        return self._walk(matrices, start, np.full(n, -1), rng)

    @with_common_args
    def fresh_matrices(self, n: int, *, seed: int = 0) -> Float[Tensor, "chain state state"]:
        """Matrices outside the mixture, each row from Dirichlet(`alpha`).

        Args:
            n: the number of matrices.

        Returns:
            `[chain, from, to]`.
        """
        return torch.tensor(_dirichlet(stream(seed, "fresh"), n, self.n_states, self._alpha))

    @with_common_args
    def with_fresh_components(self, *, seed: int = 0) -> Self:
        """The same task with as many other matrices, each row from Dirichlet(`alpha`)."""
        matrices = _dirichlet(stream(seed, "placebo"), self.n_chains, self.n_states, self._alpha)
        return self.from_dict(self.to_dict() | {"matrices": matrices})

    @cached_property
    def bayes(self) -> Predictor:
        """The posterior predictive, which is BLBA."""
        return self.tempered(1.0)

    @with_common_args
    def tempered(self, temperature: float) -> Predictor:
        """BLBA with its likelihoods raised to 1 / temperature."""
        require_positive("temperature", temperature)
        return self._retrieval("BLBA", torch.tensor(self._start), self.matrices, temperature)

    def mechanisms(self, *, pseudocount: float = 1.0) -> dict[str, Predictor]:
        """The four candidate algorithms, by name.

        ULBA and BLBA average the training matrices, weighted by the likelihood of the context's
        unigrams or bigrams. UICL and BICL predict from the context's own unigram or bigram counts.

        Args:
            pseudocount: what UICL adds to each count. 0 gives the unsmoothed UICL of the paper.
        """
        if pseudocount:
            require_positive("pseudocount", pseudocount)
        k = self.n_states
        uniform = torch.full((k,), 1 / k).log()
        unigrams = self.stationary[:, None, :].expand(-1, k, -1)
        return {
            "ULBA": self._retrieval("ULBA", self.stationary, unigrams, 1.0),
            "BLBA": self.bayes,
            "UICL": OnTokens(UnigramICL(k, pseudocount), self._state_tokens, uniform),
            "BICL": OnTokens(BigramICL(k), self._state_tokens, uniform),
        }

    def statistics(self) -> dict[str, Statistic]:
        """What `statistics_used` tries, by name: "token", "unigram", "successors", "bigram" and more."""
        arrays = self.matrices, self.stationary, torch.tensor(self._start), self.prior
        return generic_statistics(self.n_states, Pool(*(x[self.prior > 0] for x in arrays)))

    @with_common_args
    def reordered(
        self, tokens: Int[Tensor, "batch pos"], ends: Int[Tensor, "batch"], *, seed: int = 0
    ) -> Int[Tensor, "batch pos"]:
        """Prompts drawn uniformly from those with the same first state and transition counts.

        Args:
            ends: `[batch]`, the last position of each prompt that is reordered. The rest stays.
        """
        paths, rng = self.decode(tokens).tolist(), stream(seed, "reordered")
        for path, size in zip(paths, (ends + 1 - self._state_tokens.offset).tolist(), strict=True):
            path[:size] = reordered_path(path[:size], rng) if size else []
        return self.encode(torch.tensor(paths, dtype=torch.long))

    @property
    def component_names(self) -> list[str]:
        return [f"chain {index}" for index in range(self.n_chains)]

    @with_common_args
    def component_log_probs(
        self, tokens: Int[Tensor, "batch pos"]
    ) -> Float[Tensor, "batch pos chain vocab"]:
        """What each chain predicts after each token.

        Returns:
            Log-probabilities, `[batch, pos, component, vocab]`.
        """
        require_size("each chain's predictions", tokens.numel() * self.n_chains * self.d_vocab_out)
        offset = self._state_tokens.offset
        first = torch.tensor(self._start).float().expand(len(tokens), offset, -1, -1)
        rows = self.matrices.float().transpose(0, 1)[self.decode(tokens)]
        return self._state_tokens.spread(torch.cat([first, rows], dim=1).log())

    @with_common_args
    def log_likelihoods(self, tokens: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos chain"]:
        """log p(x₀…xₜ | chain).

        Returns:
            `[batch, pos, component]`.
        """
        require_size("each chain's likelihoods", 2 * tokens.numel() * self.n_chains)
        states = self.decode(tokens)
        first = torch.tensor(self._start).T[states[:, :1]]
        steps = self.matrices.permute(1, 2, 0)[states[:, :-1], states[:, 1:]]
        totals = torch.cat([first, steps], dim=1).log().cumsum(1)
        return F.pad(totals, (0, 0, self._state_tokens.offset, 0))

    def to_dict(self) -> dict[str, Any]:
        """All that defines the task, as JSON."""
        return {
            "matrices": self.matrices.tolist(),
            "prior": self.prior.tolist(),
            "length": self.length,
            "initial": None if self._initial is None else self._initial.tolist(),
            "token_ids": list(self._state_tokens.ids),
            "bos": None if self._state_tokens.bos is None else int(self._state_tokens.bos),
            "ood": None if self._ood is None else self._ood.tolist(),
            "alpha": self._alpha,
            "transition_tokens": self._state_tokens.transitions,
        }

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        """The task that `to_dict` described.

        Args:
            data: what `to_dict` returned.
        """
        return cls.from_matrices(**data)

    @property
    def _start(self) -> Array:
        start = self.stationary.numpy() if self._initial is None else self._initial
        return np.broadcast_to(start, self.stationary.shape)

    @cached_property
    def _walks(self) -> Walks:
        return Walks(self.prior, self._start, self.matrices)

    def _require_sample_size(self, n: int) -> None:
        require_sample_size(n, self.length, max(self.d_vocab_out, self.n_states**2 // self.length))

    def _retrieval(self, name: str, start: Tensor, steps: Tensor, temperature: float) -> Predictor:
        used = self.prior > 0
        mechanism = Retrieval(
            name,
            self.matrices[used].float(),
            self.prior[used].log().float(),
            log_likelihoods(start[used]).T.contiguous(),
            log_likelihoods(steps[used]).permute(1, 2, 0).contiguous(),
            temperature,
        )
        return OnTokens(mechanism, self._state_tokens, (self.prior @ start).log().float())

    def _walk(
        self, matrices: Array, start: Array, component: NDArray[np.int64], rng: np.random.Generator
    ) -> Batch:
        n, offset = len(matrices), self._state_tokens.offset
        states = np.empty((n, self.length + 1 - offset), dtype=np.int64)
        truth = np.empty((*states.shape, self.n_states), dtype=np.float32)
        rows, following = np.arange(n), start
        for t in range(states.shape[1]):
            truth[:, t], states[:, t] = following, draw(following, rng)
            following = matrices[rows, states[:, t]]
        logs = self._state_tokens.spread(torch.from_numpy(truth[:, 1 - offset :]).log())
        return self._batch(torch.from_numpy(states), torch.from_numpy(component), logs)

    def _batch(self, states: Tensor, component: Tensor, truth: Tensor | None = None) -> Batch:
        targets = self._state_tokens.outputs(states[:, 1 - self._state_tokens.offset :])
        tokens, mask = self.encode(states[:, :-1]), torch.ones_like(targets, dtype=torch.bool)
        return Batch(tokens, targets, mask, component, truth, self.scored_tokens, self)


def _dirichlet(rng: np.random.Generator, n: int, k: int, alpha: float) -> Array:
    # A small alpha underflows to exact zeros, which could split a chain in two.
    return np.maximum(rng.dirichlet(np.full(k, alpha), size=(n, k)), 1e-12)


def _transition_matrices(name: str, values: ArrayLike) -> Array:
    array = as_array(name, values)
    array = array[None] if array.ndim == 2 else array
    if array.ndim != 3 or array.shape[1] != array.shape[2] or array.shape[1] < 2:
        raise MixlensError(
            f"{name} has shape {array.shape}: give [chain, from, to], with two states or more"
        )
    return distributions(name, array)
