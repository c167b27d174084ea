"""A mixture of urns: the balls-and-urns task of Wurgaft et al. (2025)."""

from functools import cached_property
from typing import ClassVar, Self

import numpy as np
import torch
from jaxtyping import Float, Int
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from mixlens.errors import MixlensError, require_choice, require_integer
from mixlens.seeds import stream
from mixlens.signatures import AtLeastTwo, Count, NonNegative, Positive
from mixlens.tasks.capabilities import shuffled_tokens, with_tokens
from mixlens.tasks.components import Table
from mixlens.tasks.markov_mechanisms import UnigramICL
from mixlens.tasks.mixture import BuiltInMixture, CheckedBayes
from mixlens.tasks.sampling import (
    component_prior,
    dirichlet,
    distributions,
    moved,
    pick,
    require_positive,
    thresholds,
)
from mixlens.tasks.state_tokens import OnTokens, StateTokens
from mixlens.tasks.statistics import Pool, Statistic, generic_statistics
from mixlens.tasks.task import Batch, Predictor, require_sample_size, require_size, require_tokens

_N_URNS, _N_COLOURS = 64, 8
_PAPER = "Wurgaft et al. 2025"


class UrnMixture(BuiltInMixture):
    """Each sequence is independent draws from one of `n_urns` distributions over colours.

    Token i is colour i, and there is no start token. Each OOD sequence has a fresh urn.

    Args:
        n_urns: the number of urns; 64 by default. With one seed, a larger mixture extends a
            smaller one.
        n_colours: the number of colours, m; 8 by default.
        length: the number of positions in a sequence. Each has a target.
        seed: the random seed of the urns.
        alpha: each urn is drawn from Dirichlet(`alpha`). Smaller values give fewer colours.
        urns: `[urn, colour]`, your own urns in place of random ones. They may hold zeros.
        prior: the probability of each urn; uniform by default.

    Attributes:
        urns: `[urn, colour]`.

    Example:
        >>> task = ml.UrnMixture(urns=[[0.2, 0.8], [0.8, 0.2]])
        >>> for name, mechanism in task.mechanisms().items():
        ...     print(name, mechanism(torch.tensor([[1]])).exp())
        retrieval tensor([[[0.3200, 0.6800]]])
        generalist tensor([[[0.3333, 0.6667]]])
    """

    kind = "urns"
    stored = ("urns", "prior", "length", "alpha")
    component_noun = "urn"
    about = (
        "Each sequence is independent draws of colours from one of a fixed pool of urns. The model "
        "isn't told which, and predicts the next colour. It can recognise an urn that it has "
        "memorised, or count the colours in the prompt."
    )
    papers = ("Wurgaft et al. 2025 (arXiv 2506.17859)",)
    terms: ClassVar = {"n_urns": "the number of urns in the training pool."}
    roles: ClassVar = {
        "generalist": "generalist",
        "retrieval": "retrieval",
        "diversity": ["n_urns", "n"],
        "threshold_paper": _PAPER,
        "transience_paper": _PAPER,
        "overtaking_paper": _PAPER,
    }
    sufficient_statistic = "unigram"

    def __init__(
        self,
        n_urns: Count | None = None,
        n_colours: AtLeastTwo | None = None,
        length: AtLeastTwo = 128,
        *,
        seed: NonNegative = 0,
        alpha: Positive = 1.0,
        urns: ArrayLike | None = None,
        prior: ArrayLike | None = None,
    ) -> None:
        require_positive("alpha", alpha)
        self.alpha = float(alpha)
        if urns is None:
            n = _N_URNS if n_urns is None else n_urns
            m = _N_COLOURS if n_colours is None else n_colours
            require_integer("n_urns", n, 1)
            require_integer("n_colours", m, 2)
            require_size("n_urns × n_colours (32 times over)", 32 * n * m)
            urns = dirichlet(stream(seed, "urns"), alpha, (n, m))
        array = distributions("urns", urns)
        if array.ndim != 2 or array.shape[1] < 2:
            raise MixlensError(
                f"urns has shape {array.shape}: give [urn, colour], with two colours or more"
            )
        for axis, (name, size) in enumerate({"n_urns": n_urns, "n_colours": n_colours}.items()):
            if size not in (None, array.shape[axis]):
                raise MixlensError(
                    f"{name} is {size}, but urns has {array.shape[axis]}: leave it out"
                )
        require_integer("length", length, 2)
        self.urns, (self.n_urns, self.n_colours) = torch.tensor(array), array.shape
        self.prior = torch.tensor(component_prior(prior, self.n_urns))
        self.d_vocab = self.d_vocab_out = self.n_colours
        self.length, self.scored_tokens = int(length), tuple(range(self.n_colours))
        self._log_urns = self.urns.log().float()

    def __repr__(self) -> str:
        return f"UrnMixture(n_urns={self.n_urns}, n_colours={self.n_colours}, length={self.length})"

    @property
    def distributions(self) -> Float[Tensor, "urn colour"]:
        """The urns."""
        return self.urns

    def component_log_probs(
        self, tokens: Int[Tensor, "batch pos"]
    ) -> Float[Tensor, "batch pos urn colour"]:
        require_tokens(tokens, self.d_vocab)
        require_size("each component's predictions", tokens.numel() * self.urns.numel())
        return self._log_urns.to(tokens.device, copy=True).expand(*tokens.shape, -1, -1)

    def log_likelihoods(self, tokens: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos urn"]:
        require_tokens(tokens, self.d_vocab)
        return moved(self._log_urns, tokens.device).T[tokens.long()].double().cumsum(dim=1)

    def mechanisms(self) -> dict[str, Predictor]:
        """The two candidate algorithms, by name.

        "retrieval" is `bayes`, the posterior mean over the training urns. "generalist" is that over
        all urns: (count + alpha) / (t + m · alpha) after t draws.
        """
        counting, first = UnigramICL(self.d_vocab, self.alpha), torch.zeros(self.d_vocab)
        generalist = OnTokens(counting, StateTokens(self.scored_tokens), first)
        return {"retrieval": self.bayes, "generalist": generalist}

    def statistics(self) -> dict[str, Statistic]:
        """What `statistics_used` tries, by name. "unigram" is the count of each colour."""
        used = self.prior > 0
        return generic_statistics(self.d_vocab, Pool.of_draws(self.urns[used], self.prior[used]))

    def reordered(
        self, tokens: Int[Tensor, "batch pos"], ends: Int[Tensor, "batch"], *, seed: int = 0
    ) -> Int[Tensor, "batch pos"]:
        """Prompts with their draws in a uniformly random order.

        Args:
            tokens: the prompts, as in `batch.tokens`.
            ends: `[batch]`, the position in each prompt from which on the draws stay in place.
            seed: the random seed.
        """
        mask = torch.arange(tokens.shape[1]) <= ends[:, None]
        return shuffled_tokens(self, Batch(tokens, tokens, mask), seed)

    @property
    def n_uniforms(self) -> int:
        """How many uniform numbers `sample_from` takes for one sequence."""
        return 2 + self.length

    def sample_from(self, uniforms: Float[Tensor, "batch uniform"]) -> Batch:
        """Training sequences as a function of random numbers, on their device, without `truth`.

        Args:
            uniforms: `[batch, n_uniforms]`, independent and uniform in [0, 1).
        """
        urn = self._pick_components(uniforms[:, 0])
        balls = pick(moved(self._urn_thresholds, uniforms.device)[urn], uniforms[:, 1:])
        return self._make_batch(balls[:, :-1], balls[:, 1:], component=urn)

    def prompts(self, n: int, length: int, *, seed: int = 0) -> Batch:
        """Prompts of any length that each have a fresh urn.

        Args:
            n: the number of prompts.
            length: the number of draws.
            seed: the random seed.
        """
        require_integer("length", length, 1)
        require_sample_size(n, length, self.d_vocab)
        rng = stream(seed, "prompts")
        return self._draw_from(self._draw_urns(n, rng), length, rng)

    def fresh_urns(self, n: int, *, seed: int = 0) -> Float[Tensor, "urn colour"]:
        """Urns outside the mixture, from Dirichlet(`alpha`): `[urn, colour]`.

        Args:
            n: the number of urns.
            seed: the random seed.
        """
        return self._draw_urns(n, stream(seed, "fresh"))

    fresh_distributions = fresh_urns

    def draws(
        self, n: int, distributions: Float[Tensor, "batch colour"] | None = None, *, seed: int = 0
    ) -> Int[Tensor, "batch pos"]:
        """The tokens of prompts of the full length.

        Args:
            n: the number of prompts.
            distributions: `[n, colour]`, what each is drawn from; by default a fresh urn.
            seed: the random seed.
        """
        if distributions is None:
            return self.sample_ood(n, seed=seed).tokens
        return _balls(distributions, self.length, stream(seed, "prior_pool"))

    def with_fresh_components(self, *, seed: int = 0) -> Self:
        """The same task with as many other urns, from Dirichlet(`alpha`).

        Args:
            seed: the random seed.
        """
        return self._replace(urns=self._draw_urns(self.n_urns, stream(seed, "placebo")))

    def counterfactuals(self, batch: Batch, kind: str = "component", *, seed: int = 0) -> Batch:
        """For each prompt, another of the same length, as in `ml.counterfactuals`.

        Args:
            batch: the prompts, as from `sample`.
            kind: "component" draws it from another training urn, chosen by the prior. The counts
                are not matched, since they are all that tells urns apart. "shuffled" permutes the
                draws before the last, which changes neither mechanism's last prediction.
            seed: the random seed.
        """
        require_choice("the kind of counterfactual", kind, ["component", "shuffled"])
        if kind == "shuffled":
            return with_tokens(batch, shuffled_tokens(self, batch, seed))
        if batch.component is None:
            raise MixlensError("plain tokens have no known urn: give a task, or your own pairs")
        rng, others = stream(seed, "counterfactuals"), []
        for urn in batch.component.tolist():
            if not (weights := self.prior.numpy() * (np.arange(self.n_urns) != urn)).any():
                raise MixlensError('this task has no other urn: use "shuffled"')
            others.append(int(rng.choice(self.n_urns, p=weights / weights.sum())))
        return with_tokens(batch, _balls(self.urns[others], batch.tokens.shape[1], rng))

    def _make_bayes(self, temperature: float) -> Predictor:
        table = Table(0, self._log_urns[:, None])
        return CheckedBayes(self, temperature, table.bayes(self.prior, temperature))

    def _draw_sequences(self, component: NDArray[np.int64], rng: np.random.Generator) -> Batch:
        return self._draw_from(self.urns[component], self.length, rng)

    def _draw_ood(self, n: int, rng: np.random.Generator) -> Batch:
        return self._draw_from(self._draw_urns(n, rng), self.length, rng)

    def _draw_urns(self, n: int, rng: np.random.Generator) -> Float[Tensor, "urn colour"]:
        return torch.from_numpy(dirichlet(rng, self.alpha, (n, self.n_colours)))

    def _draw_from(
        self, urns: Float[Tensor, "batch colour"], length: int, rng: np.random.Generator
    ) -> Batch:
        balls = _balls(urns, length + 1, rng)
        truth = urns.log().float()[:, None].repeat(1, length, 1)
        return self._make_batch(balls[:, :-1], balls[:, 1:], truth=truth)

    @cached_property
    def _urn_thresholds(self) -> Float[Tensor, "urn colour"]:
        return thresholds(self.urns)


def _balls(
    urns: Float[Tensor, "batch colour"], count: int, rng: np.random.Generator
) -> Int[Tensor, "batch count"]:
    uniforms = rng.random((len(urns), count), dtype=np.float32)
    return pick(thresholds(urns), torch.from_numpy(uniforms))
