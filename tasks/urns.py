"""A mixture of urns: the balls-and-urns task of Wurgaft et al. (2025)."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import torch
from jaxtyping import Float, Int
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from mixlens.errors import MixlensError, require_choice, require_integer
from mixlens.seeds import stream
from mixlens.signatures import AtLeastTwo, Count, NonNegative, Positive
from mixlens.tasks.capabilities import shuffled_tokens, with_tokens
from mixlens.tasks.components import Batched, Table
from mixlens.tasks.markov_mechanisms import UnigramICL
from mixlens.tasks.mixture import Mixture
from mixlens.tasks.sampling import distributions, moved, pick, require_positive, thresholds
from mixlens.tasks.state_tokens import OnTokens, StateTokens
from mixlens.tasks.statistics import Pool, Statistic, generic_statistics
from mixlens.tasks.task import (
    Batch,
    BuiltInTask,
    Predictor,
    require_sample_size,
    require_size,
    with_common_args,
)

_N_URNS, _N_COLOURS = 64, 8
_PAPER = "Wurgaft et al. 2025"


@dataclass(frozen=True, eq=False)
class _Urns:
    urns: Float[Tensor, "urn colour"]
    any_device: ClassVar[bool] = True

    def __len__(self) -> int:
        return len(self.urns)

    @cached_property
    def _thresholds(self) -> Float[Tensor, "urn colour"]:
        return thresholds(self.urns)

    def balls(
        self, components: Int[Tensor, "batch"], uniforms: Float[Tensor, "batch pos"]
    ) -> Int[Tensor, "batch pos"]:
        return pick(moved(self._thresholds, uniforms.device)[components], uniforms)

    def sample(
        self, components: NDArray[np.int64], length: int, rng: np.random.Generator
    ) -> ArrayLike:
        uniforms = rng.random((len(components), length), dtype=np.float32)
        return self.balls(torch.from_numpy(components), torch.from_numpy(uniforms))

    def log_probs(
        self, components: Int[Tensor, "batch"], tokens: Int[Tensor, "batch pos"]
    ) -> Float[Tensor, "batch pos+1 colour"]:
        logs = moved(self.urns, tokens.device)[components].log().float()
        return logs[:, None].expand(-1, tokens.shape[1] + 1, -1)


class UrnMixture(Mixture, BuiltInTask):
    """Each sequence is independent draws from one of `n_urns` distributions over colours.

    Token i is colour i, and there is no start token.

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
        self._alpha = float(alpha)
        if urns is None:
            n = _N_URNS if n_urns is None else n_urns
            m = _N_COLOURS if n_colours is None else n_colours
            require_integer("n_urns", n, 1)
            require_integer("n_colours", m, 2)
            require_size("n_urns × n_colours (32 times over)", 32 * n * m)
            urns = _dirichlet(stream(seed, "urns"), n, m, alpha)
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
        self.urns = torch.tensor(array)
        self._pool = _Urns(self.urns)
        super().__init__(self._pool, d_vocab=array.shape[1], length=length, prior=prior)
        self._prior_thresholds = thresholds(self.prior)
        self._order_table = Table(0, self.urns.log().float()[:, None])
        self.component_names = [f"urn {index}" for index in range(len(array))]

    @property
    def n_urns(self) -> int:
        return len(self.urns)

    @property
    def n_colours(self) -> int:
        return self.d_vocab

    def __repr__(self) -> str:
        return f"UrnMixture(n_urns={self.n_urns}, n_colours={self.n_colours}, length={self.length})"

    def mechanisms(self) -> dict[str, Predictor]:
        """The two candidate algorithms, by name.

        "retrieval" is `bayes`, the posterior mean over the training urns. "generalist" is that over
        all urns: (count + alpha) / (t + m · alpha) after t draws.
        """
        counting, first = UnigramICL(self.d_vocab, self._alpha), torch.zeros(self.d_vocab)
        generalist = OnTokens(counting, StateTokens(self.scored_tokens), first)
        return {"retrieval": self.bayes, "generalist": generalist}

    def statistics(self) -> dict[str, Statistic]:
        """What `statistics_used` tries, by name. "unigram" is the count of each colour."""
        urns, prior = self.urns[self.prior > 0], self.prior[self.prior > 0]
        pool = Pool(urns[:, None].expand(-1, self.d_vocab, -1), urns, urns, prior)
        return generic_statistics(self.d_vocab, pool)

    @with_common_args
    def reordered(
        self, tokens: Int[Tensor, "batch pos"], ends: Int[Tensor, "batch"], *, seed: int = 0
    ) -> Int[Tensor, "batch pos"]:
        """Prompts with their draws in a uniformly random order.

        Args:
            ends: `[batch]`, the position in each prompt from which on the draws stay in place.
        """
        mask = torch.arange(tokens.shape[1]) <= ends[:, None]
        return shuffled_tokens(self, Batch(tokens, tokens, mask), seed)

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
        urn = pick(moved(self._prior_thresholds, uniforms.device), uniforms[:, 0])
        balls = self._pool.balls(urn, uniforms[:, 1:])
        mask = torch.ones_like(balls[:, 1:], dtype=torch.bool)
        return Batch(balls[:, :-1], balls[:, 1:], mask, urn, None, self.scored_tokens, self)

    @with_common_args
    def sample_ood(self, n: int, *, seed: int = 0) -> Batch:
        """Sequences that each have a fresh urn, from Dirichlet(`alpha`).

        Returns:
            A `Batch` whose `component` is -1.
        """
        return self._of_fresh_urns(n, self.length, stream(seed, "sample_ood"))

    @with_common_args
    def prompts(self, n: int, length: int, *, seed: int = 0) -> Batch:
        """Prompts of any length that each have a fresh urn.

        Args:
            length: the number of draws.
        """
        require_integer("length", length, 1)
        return self._of_fresh_urns(n, length, stream(seed, "prompts"))

    @with_common_args
    def fresh_urns(self, n: int, *, seed: int = 0) -> Float[Tensor, "urn colour"]:
        """Urns outside the mixture, from Dirichlet(`alpha`): `[urn, colour]`.

        Args:
            n: the number of urns.
        """
        return torch.tensor(_dirichlet(stream(seed, "fresh"), n, self.d_vocab, self._alpha))

    @with_common_args
    def with_fresh_components(self, *, seed: int = 0) -> Self:
        """The same task with as many other urns, from Dirichlet(`alpha`)."""
        urns = _dirichlet(stream(seed, "placebo"), self.n_urns, self.d_vocab, self._alpha)
        return self.from_dict(self.to_dict() | {"urns": urns})

    @with_common_args
    def counterfactuals(self, batch: Batch, kind: str = "component", *, seed: int = 0) -> Batch:
        """For each prompt, another of the same length, as in `ml.counterfactuals`.

        Args:
            batch: the prompts, as from `sample`.
            kind: "component" draws it from another training urn, chosen by the prior. The counts
                are not matched, since they are all that tells urns apart. "shuffled" permutes the
                draws before the last, which changes neither mechanism's last prediction.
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
            others.append(rng.choice(self.n_urns, p=weights / weights.sum()))
        tokens = self._checked_components.sample(torch.tensor(others), batch.tokens.shape[1], rng)
        return with_tokens(batch, tokens)

    def to_dict(self) -> dict[str, Any]:
        """All that defines the task, as JSON."""
        arrays = {"urns": self.urns.tolist(), "prior": self.prior.tolist()}
        return arrays | {"length": self.length, "alpha": self._alpha}

    def _of_fresh_urns(self, n: int, length: int, rng: np.random.Generator) -> Batch:
        require_sample_size(n, length, self.d_vocab)
        urns = _Urns(torch.from_numpy(_dirichlet(rng, n, self.d_vocab, self._alpha)))
        batch = self._batch_from(Batched("urns", urns, self.d_vocab), torch.arange(n), length, rng)
        return replace(batch, component=torch.full((n,), -1))


def _dirichlet(rng: np.random.Generator, n: int, m: int, alpha: float) -> NDArray[np.float64]:
    # A small alpha underflows to exact zeros, which would leave Bayes undefined on fresh urns.
    return np.maximum(rng.dirichlet(np.full(m, alpha), size=n), 1e-12)
