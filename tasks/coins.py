"""A mixture of biased coins."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from mixlens.errors import MixlensError, require_integer
from mixlens.seeds import stream
from mixlens.signatures import Count
from mixlens.tasks.mixture import BuiltInMixture, PosteriorPredictive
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
from mixlens.tasks.task import IGNORE, Batch, Predictor, require_sample_size

SOS, EOS, PAD, TAILS, HEADS = range(5)


class CoinMixture(BuiltInMixture):
    """Each sequence is SOS (0), flips of one coin (tails 3, heads 4) and EOS (1). PAD is 2.

    Only flips are scored, so P(heads) is renormalised over the two coin tokens. Each OOD sequence
    has a fresh coin, whose bias is uniform between 0 and 1.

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
    stored = ("biases", "prior", "min_flips", "max_flips")
    component_noun = "coin"
    about = (
        "Each sequence is the flips of one of a few biased coins. The model isn't told which, and "
        "predicts the next flip. It is then tested on coins that it never saw."
    )
    papers = (
        "Ujváry et al., “Implicit Bayesian Inference is an Insufficient Explanation of Language "
        "Model Behavior in Compositional Tasks”",
    )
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
        self.biases = torch.tensor(array)
        self.prior = torch.tensor(component_prior(prior, len(array)))
        self.component_names = [f"bias {bias:g}" for bias in array.tolist()]
        self.min_flips, self.max_flips = int(min_flips), int(max_flips)
        self.length = self.max_flips + 1

    def __repr__(self) -> str:
        return f"CoinMixture(biases={self.biases.tolist()}, max_flips={self.max_flips})"

    @property
    def distributions(self) -> Float[Tensor, "coin 2"]:
        """Each coin's probabilities of tails and of heads."""
        return _sides(self.biases)

    def component_log_probs(
        self, tokens: Int[Tensor, "batch pos"]
    ) -> Float[Tensor, "batch pos coin 5"]:
        return _over_tokens(moved(self.biases, tokens.device)).expand(*tokens.shape, -1, -1)

    def log_likelihoods(self, tokens: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos coin"]:
        return _log_likelihoods(self.biases, _flip_counts(tokens))

    def windowed(self, window: int) -> Predictor:
        """Bayes on the last `window` flips.

        Args:
            window: how many of the latest flips count.
        """
        require_integer("window", window, 1)
        return CoinBayes(self, window=int(window))

    def mechanisms(self) -> dict[str, Predictor]:
        """Bayes and the generalist. Add `tempered(t)` or `windowed(w)` through `mechanisms=`."""
        return {"bayes": self.bayes, "generalist": Generalist()}

    def statistics(self) -> dict[str, Statistic]:
        """What `statistics_used` tries, by name. "unigram" is the count of heads and of tails."""
        return generic_statistics(self.d_vocab, Pool.of_draws(self.distributions, self.prior))

    def reordered(
        self, tokens: Int[Tensor, "batch pos"], ends: Int[Tensor, "batch"], *, seed: int = 0
    ) -> Int[Tensor, "batch pos"]:
        """Prompts with their flips in a uniformly random order.

        Args:
            tokens: the prompts, as in `batch.tokens`.
            ends: `[batch]`, the position in each prompt from which on the flips stay in place.
            seed: the random seed.
        """
        prompts, rng = tokens.numpy().copy(), stream(seed, "reordered")
        for prompt, end in zip(prompts, ends.tolist(), strict=True):
            rng.shuffle(prompt[1:end])
        return torch.from_numpy(prompts)

    @property
    def n_uniforms(self) -> int:
        """How many uniform numbers `sample_from` takes for one sequence."""
        return 2 + self.length

    def sample_from(self, uniforms: Float[Tensor, "batch uniform"]) -> Batch:
        """Training sequences as a function of random numbers, on their device, without `truth`.

        Args:
            uniforms: `[batch, n_uniforms]`, independent and uniform in [0, 1).
        """
        coin = self._pick_components(uniforms[:, 0])
        lengths = moved(self._length_thresholds, uniforms.device)
        heads = uniforms[:, 2:] < moved(self.biases, uniforms.device)[coin, None]
        batch = self._make_batch(*_tokens_and_targets(heads), component=coin)
        return _ended(batch, self.min_flips + pick(lengths, uniforms[:, 1:2]))

    def prompts(
        self, n: int, length: int, *, bias: ArrayLike | None = None, seed: int = 0
    ) -> Batch:
        """Prompts of SOS and exactly `length` flips.

        Args:
            n: the number of prompts.
            length: the number of flips.
            bias: the probability of heads, for all prompts or for each. By default each prompt's
                is uniform between 0 and 1.
            seed: the random seed.
        """
        require_integer("length", length, 1)
        require_sample_size(n, length + 1, self.d_vocab)
        rng = stream(seed, "prompts")
        biases = rng.random(n) if bias is None else _probabilities("bias", bias)
        if len(biases) not in (1, n):
            raise MixlensError(f"bias has {len(biases)} entries: give one, or one for each of {n}")
        heads = biases[:, None]
        return self._batch_of(rng.random((n, length + 1)) < heads, heads)

    def markov_prompts(
        self, n: int, length: int, *, stay: tuple[float, float] = (0.7, 0.8), seed: int = 0
    ) -> Batch:
        """Prompts whose flips follow a two-state Markov chain, from its stationary distribution.

        Args:
            n: the number of prompts.
            length: the number of flips.
            stay: the probabilities of a repeat, P(tails | tails) and P(heads | heads).
            seed: the random seed.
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
        return self._batch_of(uniform < heads, heads)

    def fresh_distributions(self, n: int, *, seed: int = 0) -> Float[Tensor, "coin 2"]:
        """The probabilities of tails and of heads of coins whose biases are uniform.

        Args:
            n: the number of coins.
            seed: the random seed.
        """
        return _sides(torch.from_numpy(stream(seed, "fresh").random(n)))

    def draws(
        self, n: int, distributions: Float[Tensor, "batch 2"] | None = None, *, seed: int = 0
    ) -> Int[Tensor, "batch pos"]:
        """The tokens of prompts of the full length.

        Args:
            n: the number of prompts.
            distributions: `[n, 2]`, what each is drawn from; by default a fresh coin.
            seed: the random seed.
        """
        bias = None if distributions is None else distributions[:, 1].numpy()
        return self.prompts(n, self.max_flips, bias=bias, seed=seed).tokens

    def _make_bayes(self, temperature: float) -> Predictor:
        return CoinBayes(self, temperature)

    def _draw_sequences(self, component: NDArray[np.int64], rng: np.random.Generator) -> Batch:
        return self._draw_from(self.biases.numpy()[component], rng)

    def _draw_ood(self, n: int, rng: np.random.Generator) -> Batch:
        return self._draw_from(rng.random(n), rng)

    def _draw_from(self, biases: Array, rng: np.random.Generator) -> Batch:
        n, heads = len(biases), biases[:, None]
        batch = self._batch_of(rng.random((n, self.length)) < heads, heads)
        return _ended(batch, torch.from_numpy(rng.integers(self.min_flips, self.length, (n, 1))))

    def _batch_of(self, flips: NDArray[np.bool_], heads: Array) -> Batch:
        """`heads` is the true probability of each flip, or broadcasts to it."""
        truth = _over_tokens(torch.tensor(heads)).expand(*flips.shape, -1).contiguous()
        return self._make_batch(*_tokens_and_targets(torch.from_numpy(flips)), truth=truth)

    @cached_property
    def _length_thresholds(self) -> Float[Tensor, "n_flips"]:
        return thresholds(np.ones(self.length - self.min_flips))


@dataclass(frozen=True, eq=False)
class CoinBayes(PosteriorPredictive):
    """The posterior mean of the bias, given the last `window` flips; None is all of them."""

    task: CoinMixture
    window: int | None = None
    causal: ClassVar[bool] = True

    def _predict(self, tokens: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos 5"]:
        biases = moved(self.task.biases, tokens.device)
        weights = self._weights(_log_likelihoods(biases, _flip_counts(tokens, self.window)), tokens)
        # A coin predicts the same after every token, so the mixture is one matrix product.
        return F.pad((weights @ _sides(biases).float()).log_(), (TAILS, 0), value=-torch.inf)


@dataclass(frozen=True)
class Generalist:
    """The share of heads so far: (heads + s) / (flips + 2s)."""

    pseudocount: float = 1.0
    causal: ClassVar[bool] = True

    def __call__(self, tokens: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos 5"]:
        counts = _flip_counts(tokens).double() + self.pseudocount
        return _over_tokens(counts[1] / counts.sum(dim=0))


def _flip_counts(
    tokens: Int[Tensor, "batch pos"], window: int | None = None
) -> Int[Tensor, "2 batch pos"]:
    """Tails and heads so far, or among the last `window` tokens."""
    if checking() and len(unknown := tokens[(tokens < SOS) | (tokens > HEADS)]):
        raise MixlensError(f"token {int(unknown[0])} is not a coin's: tails is 3 and heads is 4")
    counts = torch.stack([tokens == TAILS, tokens == HEADS]).cumsum(dim=2)
    if window is None or window >= tokens.shape[1]:
        return counts
    return counts - F.pad(counts[..., :-window], (window, 0))


def _log_likelihoods(
    biases: Float[Tensor, "coin"], counts: Int[Tensor, "2 batch pos"]
) -> Float[Tensor, "batch pos coin"]:
    """tails · log(1 − bias) + heads · log bias."""
    biases = moved(biases, counts.device)[:, None, None]
    # A side that never came up counts 0, even for a coin that rules it out.
    tails, heads = (
        (count * side.log()).nan_to_num_(0, neginf=-torch.inf)
        for count, side in zip(counts.double(), (1 - biases, biases), strict=True)
    )
    return torch.movedim(tails.add_(heads), 0, -1)


def _sides(heads: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape 2"]:
    return torch.stack([1 - heads, heads], dim=-1)


def _over_tokens(heads: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape 5"]:
    """P(heads) as log-probabilities of the five tokens."""
    return F.pad(_sides(heads).log().float(), (TAILS, 0), value=-torch.inf)


def _probabilities(name: str, values: ArrayLike) -> Array:
    array = np.atleast_1d(as_array(name, values))
    if array.ndim != 1 or not array.size or not ((array >= 0) & (array <= 1)).all():
        raise MixlensError(f"{name} must be probabilities between 0 and 1, not {values!r:.60}")
    return array


def _tokens_and_targets(flips: Bool[Tensor, "batch pos"]) -> tuple[Tensor, Tensor]:
    targets = flips.long() + TAILS
    return F.pad(targets[:, :-1], (1, 0), value=SOS), targets


def _ended(batch: Batch, flips: Int[Tensor, "batch 1"]) -> Batch:
    """The batch, changed in place so that EOS follows this many flips."""
    past = torch.arange(batch.tokens.shape[1], device=flips.device) > flips
    batch.mask.masked_fill_(past, False)
    batch.tokens.masked_fill_(past, PAD)
    batch.targets.masked_fill_(past, IGNORE).scatter_(1, flips, EOS)
    return batch
