"""A mixture of biased coins."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from mixlens.errors import MixlensError, require_integer
from mixlens.seeds import stream
from mixlens.signatures import Count
from mixlens.tasks.mixture import PosteriorPredictive
from mixlens.tasks.sampling import (
    Array,
    as_array,
    checking,
    component_prior,
    moved,
    pick,
    thresholds,
)
from mixlens.tasks.statistics import Pool, Statistic, generic_statistics
from mixlens.tasks.task import (
    IGNORE,
    Batch,
    BuiltInTask,
    Predictor,
    require_sample_size,
    with_common_args,
)

SOS, EOS, PAD, TAILS, HEADS = range(5)


def _flip_counts(
    tokens: Int[Tensor, "batch pos"], window: int | None = None
) -> Int[Tensor, "2 batch pos"]:
    """Tails and heads so far, or among the last `window` tokens."""
    for token in tokens[(tokens < SOS) | (tokens > HEADS)][:1] if checking() else ():
        raise MixlensError(f"token {int(token)} is not a coin's: tails is 3 and heads is 4")
    counts = torch.stack([tokens == TAILS, tokens == HEADS]).cumsum(dim=2)
    if window is None or window >= tokens.shape[1]:
        return counts
    return counts - F.pad(counts[..., :-window], (window, 0))


def _over_tokens(heads: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape 5"]:
    """P(heads) as log-probabilities of the five tokens."""
    return F.pad(torch.stack([1 - heads, heads], dim=-1).log().float(), (3, 0), value=-torch.inf)


def _probabilities(name: str, values: ArrayLike) -> Array:
    array = np.atleast_1d(as_array(name, values))
    if array.ndim != 1 or not array.size or not ((array >= 0) & (array <= 1)).all():
        raise MixlensError(f"{name} must be probabilities between 0 and 1, not {values!r:.60}")
    return array


@dataclass(frozen=True)
class Generalist:
    """The share of heads so far: (heads + s) / (flips + 2s)."""

    pseudocount: float = 1.0
    causal: ClassVar[bool] = True

    def __call__(self, tokens: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos 5"]:
        counts = _flip_counts(tokens).double() + self.pseudocount
        return _over_tokens(counts[1] / counts.sum(dim=0))


class _Coins:
    """The coins as hypotheses about the last `window` flips; None is all of them."""

    def __init__(self, biases: Tensor, prior: Tensor, window: int | None = None) -> None:
        self.biases, self.prior, self._window = biases, prior, window

    def __repr__(self) -> str:
        return f"Coins({self.biases.tolist()}, window={self._window})"

    @property
    def component_names(self) -> list[str]:
        return [f"bias {bias:g}" for bias in self.biases.tolist()]

    @with_common_args
    def component_log_probs(
        self, tokens: Int[Tensor, "batch pos"]
    ) -> Float[Tensor, "batch pos coin 5"]:
        """What each coin predicts after each token.

        Returns:
            Log-probabilities, `[batch, pos, component, vocab]`.
        """
        return _over_tokens(moved(self.biases, tokens.device)).expand(*tokens.shape, -1, -1)

    @with_common_args
    def log_likelihoods(self, tokens: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos coin"]:
        """heads · log bias + tails · log(1 − bias).

        Returns:
            `[batch, pos, component]`.
        """
        counts = _flip_counts(tokens, self._window).double()
        biases = moved(self.biases, tokens.device)[:, None, None]
        # A side that never came up counts 0, even for a coin that rules it out.
        tails, heads = (
            (count * side.log()).nan_to_num_(0, neginf=-torch.inf)
            for count, side in zip(counts, (1 - biases, biases), strict=True)
        )
        return torch.movedim(tails.add_(heads), 0, -1)


class CoinBayes(PosteriorPredictive):
    """A coin predicts the same after every token, so the mixture is one matrix product."""

    task: _Coins

    def _predict(self, tokens: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos 5"]:
        biases = moved(self.task.biases, tokens.device)
        sides = self._weights(tokens) @ torch.stack([1 - biases, biases], dim=1).float()
        return F.pad(sides.log_(), (TAILS, 0), value=-torch.inf)


class CoinMixture(_Coins, BuiltInTask):
    """Each sequence is SOS (0), flips of one coin (tails 3, heads 4) and EOS (1). PAD is 2.

    Only flips are scored, so P(heads) is renormalised over the two coin tokens.

    Args:
        biases: each coin's probability of heads.
        prior: the probability of each coin; uniform by default.
        min_flips: the fewest flips in a sequence.
        max_flips: the most. Each sequence's number of flips is uniform between the two.

    Example:
        >>> task = ml.CoinMixture([0.2, 0.8])
        >>> after_one_head = task.bayes(torch.tensor([[0, 4]]))[0, -1].exp()
        >>> round(after_one_head[4].item(), 2)
        0.68
    """

    kind = "coins"
    default_analyses = ("response", "span", "markov_test")
    d_vocab = d_vocab_out = 5
    scored_tokens = (TAILS, HEADS)
    token_names = ("SOS", "EOS", "PAD", "T", "H")
    sufficient_statistic = "unigram"

    def __init__(
        self,
        biases: Sequence[float] = (0.1, 0.6),
        prior: ArrayLike | None = None,
        *,
        min_flips: Count = 1,
        max_flips: Count = 256,
    ) -> None:
        array = _probabilities("biases", biases)
        if len(set(array)) < len(array):
            raise MixlensError(f"biases repeats a coin in {array.tolist()}: weight it with prior")
        require_integer("min_flips", min_flips, 1)
        require_integer("max_flips", max_flips, min_flips)
        super().__init__(torch.tensor(array), torch.tensor(component_prior(prior, len(array))))
        self.min_flips, self.max_flips = int(min_flips), int(max_flips)

    @property
    def length(self) -> int:
        return self.max_flips + 1

    def __repr__(self) -> str:
        return f"CoinMixture(biases={self.biases.tolist()}, max_flips={self.max_flips})"

    @property
    def bayes(self) -> Predictor:
        """The posterior mean of the bias."""
        return self.tempered(1.0)

    @with_common_args
    def tempered(self, temperature: float) -> Predictor:
        """Bayes with its likelihoods raised to 1 / temperature."""
        return CoinBayes(self, temperature, causal=True)

    def windowed(self, window: int) -> Predictor:
        """Bayes on the last `window` flips.

        Args:
            window: how many of the latest flips count.
        """
        require_integer("window", window, 1)
        return CoinBayes(_Coins(self.biases, self.prior, int(window)), causal=True)

    def mechanisms(self) -> dict[str, Predictor]:
        """Bayes and the generalist. Add `tempered(t)` or `windowed(w)` through `mechanisms=`."""
        return {"bayes": self.bayes, "generalist": Generalist()}

    def statistics(self) -> dict[str, Statistic]:
        """What `statistics_used` tries, by name. "unigram" is the count of heads and of tails."""
        flips = torch.stack([1 - self.biases, self.biases], dim=1)
        pool = Pool(flips[:, None].expand(-1, 2, -1), flips, flips, self.prior)
        return generic_statistics(self.d_vocab, pool)

    @with_common_args
    def reordered(
        self, tokens: Int[Tensor, "batch pos"], ends: Int[Tensor, "batch"], *, seed: int = 0
    ) -> Int[Tensor, "batch pos"]:
        """Prompts with their flips in a uniformly random order.

        Args:
            ends: `[batch]`, the position in each prompt from which on the flips stay in place.
        """
        prompts, rng = tokens.numpy().copy(), stream(seed, "reordered")
        for prompt, end in zip(prompts, ends.tolist(), strict=True):
            rng.shuffle(prompt[1:end])
        return torch.from_numpy(prompts)

    @with_common_args
    def sample(self, n: int, *, seed: int = 0) -> Batch:
        """Sequences from the training coins.

        Returns:
            A `Batch`, with the component and the true next-token distribution of each sequence.
        """
        require_sample_size(n, self.length, self.d_vocab)
        rng = stream(seed, "sample")
        coin = rng.choice(len(self.biases), size=n, p=self.prior.numpy())
        return self._of_any_length(self.biases.numpy()[coin], coin, rng)

    @property
    def n_uniforms(self) -> int:
        """How many uniform numbers `sample_from` takes for one sequence."""
        return 2 + self.length

    @with_common_args
    def sample_from(self, uniforms: Float[Tensor, "batch uniform"]) -> Batch:
        """Training sequences as a function of random numbers, on their device.

        Returns:
            A `Batch` without `truth`.
        """
        coins, lengths = (moved(table, uniforms.device) for table in self._thresholds)
        coin, flips = pick(coins, uniforms[:, 0]), self.min_flips + pick(lengths, uniforms[:, 1:2])
        heads = uniforms[:, 2:] < moved(self.biases, uniforms.device)[coin, None]
        return _ended(_of_flips(self, heads, coin), flips)

    @with_common_args
    def sample_ood(self, n: int, *, seed: int = 0) -> Batch:
        """Sequences whose biases are uniform between 0 and 1.

        Returns:
            A `Batch` whose `component` is -1.
        """
        require_sample_size(n, self.length, self.d_vocab)
        rng = stream(seed, "sample_ood")
        return self._of_any_length(rng.random(n), np.full(n, -1), rng)

    @with_common_args
    def prompts(
        self, n: int, length: int, *, bias: ArrayLike | None = None, seed: int = 0
    ) -> Batch:
        """Prompts of SOS and exactly `length` flips.

        Args:
            length: the number of flips.
            bias: the probability of heads, for all prompts or for each. By default each prompt's
                is uniform between 0 and 1.
        """
        require_integer("length", length, 1)
        require_sample_size(n, length + 1, self.d_vocab)
        rng = stream(seed, "prompts")
        biases = rng.random(n) if bias is None else _probabilities("bias", bias)
        if len(biases) not in (1, n):
            raise MixlensError(f"bias has {len(biases)} entries: give one, or one for each of {n}")
        heads = biases[:, None]
        return _batch(self, rng.random((n, length + 1)) < heads, heads, np.full(n, -1))

    @with_common_args
    def markov_prompts(
        self, n: int, length: int, *, stay: tuple[float, float] = (0.7, 0.8), seed: int = 0
    ) -> Batch:
        """Prompts whose flips follow a two-state Markov chain, from its stationary distribution.

        Args:
            length: the number of flips.
            stay: the probabilities of a repeat, P(tails | tails) and P(heads | heads).
        """
        require_integer("length", length, 1)
        require_sample_size(n, length + 1, self.d_vocab)
        if len(kept := _probabilities("stay", stay)) != 2 or kept.sum() == 2:
            raise MixlensError("stay must be P(T | T) and P(H | H), not both of them 1")
        after = np.array([1 - kept[0], kept[1]])
        uniform = stream(seed, "markov_prompts").random((n, length + 1))
        heads = np.full(uniform.shape, after[0] / (2 - kept.sum()))
        for t in range(length):
            heads[:, t + 1] = after[(uniform[:, t] < heads[:, t]).astype(int)]
        return _batch(self, uniform < heads, heads, np.full(n, -1))

    def to_dict(self) -> dict[str, Any]:
        """All that defines the task, as JSON."""
        lengths = {"min_flips": self.min_flips, "max_flips": self.max_flips}
        return {"biases": self.biases.tolist(), "prior": self.prior.tolist(), **lengths}

    @cached_property
    def _thresholds(self) -> tuple[Tensor, Tensor]:
        """Of the coins, and of the numbers of flips."""
        return thresholds(self.prior), thresholds(np.ones(self.length - self.min_flips))

    def _of_any_length(
        self, biases: Array, component: NDArray[np.int64], rng: np.random.Generator
    ) -> Batch:
        n, heads = len(biases), biases[:, None]
        batch = _batch(self, rng.random((n, self.length)) < heads, heads, component)
        return _ended(batch, torch.from_numpy(rng.integers(self.min_flips, self.length, (n, 1))))


def _batch(
    task: CoinMixture, flips: NDArray[np.bool_], heads: Array, component: NDArray[np.int64]
) -> Batch:
    """`heads` is the true probability of each flip, or broadcasts to it."""
    batch = _of_flips(task, torch.from_numpy(flips), torch.from_numpy(component))
    truth = _over_tokens(torch.tensor(heads)).expand(*flips.shape, -1).contiguous()
    return replace(batch, truth=truth)


def _of_flips(task: CoinMixture, flips: Bool[Tensor, "batch pos"], component: Tensor) -> Batch:
    targets = flips.long() + TAILS
    tokens = F.pad(targets[:, :-1], (1, 0), value=SOS)
    return Batch(tokens, targets, torch.ones_like(flips), component, None, (TAILS, HEADS), task)


def _ended(batch: Batch, flips: Int[Tensor, "batch 1"]) -> Batch:
    """The batch, changed in place so that EOS follows this many flips."""
    past = torch.arange(batch.tokens.shape[1], device=flips.device) > flips
    batch.mask.masked_fill_(past, False)
    batch.tokens.masked_fill_(past, PAD)
    batch.targets.masked_fill_(past, IGNORE).scatter_(1, flips, EOS)
    return batch
