"""A mixture of hidden Markov processes, with exact filtering."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import torch
from jaxtyping import Float, Int
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from mixlens.errors import MixlensError
from mixlens.seeds import stream
from mixlens.signatures import AtLeastTwo
from mixlens.tasks.markov_mechanisms import BigramICL, UnigramICL
from mixlens.tasks.mixture import BuiltInMixture, Mixture, posterior
from mixlens.tasks.sampling import (
    Array,
    Walks,
    as_array,
    distributions,
    draw,
    in_chunks,
    long_run,
    moved,
    on_host,
)
from mixlens.tasks.state_tokens import OnTokens, StateTokens
from mixlens.tasks.task import Batch, Predictor
from mixlens.tasks.variables import Variable

_FRESH_PROCESSES = 32


class HiddenMarkovMixture(Mixture, BuiltInMixture):
    """Each sequence is what one of several hidden Markov processes emits. There is no start token.

    Args:
        processes: `[process, token, from, to]`: the probability of a move together with the token
            that it emits. Over tokens and `to` it sums to 1.
        prior: the probability of each process; uniform by default.
        length: the number of positions in a sequence.
        initial: the distribution of the state before the first token; by default the stationary one.
        ood: the processes of OOD sequences; by default 32 random ones.

    Example:
        >>> task = ml.HiddenMarkovMixture.mess3(alpha=0.8)
        >>> task.belief(torch.tensor([[0]]))[0, -1].numpy().round(2)
        array([0.8, 0.1, 0.1])
    """

    kind = "hmm"
    stored = ("processes", "prior", "length", "initial", "ood")
    component_noun = "process"
    about = (
        "Each sequence comes from a process whose state is hidden. To predict the next token, the "
        "model has to keep track of which state is likely."
    )
    papers = ("Shai et al. 2024 (arXiv 2405.15943)",)
    default_analyses = ("probe", "decomposition")

    def __init__(
        self,
        processes: ArrayLike,
        prior: ArrayLike | None = None,
        *,
        length: AtLeastTwo = 32,
        initial: ArrayLike | None = None,
        ood: ArrayLike | None = None,
    ) -> None:
        moves = _process_array("processes", processes)
        _, vocab, k, _ = moves.shape
        if ood is None:
            drawn = stream(0, "processes").dirichlet(np.full(vocab * k, 0.5), (_FRESH_PROCESSES, k))
            ood = drawn.reshape(-1, k, vocab, k).transpose(0, 2, 1, 3)
        if (others := _process_array("ood", ood)).shape[1] != vocab:
            raise MixlensError(f"ood has {others.shape[1]} tokens: give processes with {vocab}")
        start = None if initial is None else distributions("initial", initial)
        if start is not None and start.shape != (k,):
            raise MixlensError(f"initial has shape {start.shape}: give one number for each of {k}")
        starts = long_run(moves.sum(axis=1), None) if start is None else [start] * len(moves)
        even = np.full(others.shape[2], 1 / others.shape[2])
        self._processes = list(map(_Process, moves, starts))
        outside = map(_Process, others, long_run(others.sum(axis=1), even))
        super().__init__(
            {f"process {index}": process for index, process in enumerate(self._processes)},
            d_vocab=vocab,
            length=length,
            prior=prior,
            ood={str(index): process for index, process in enumerate(outside)},
        )
        self.processes, self.initial, self.ood = torch.tensor(moves), start, others

    @classmethod
    def mess3(
        cls,
        x: float | Sequence[float] = 0.05,
        alpha: float | Sequence[float] = 0.85,
        *,
        prior: ArrayLike | None = None,
        length: AtLeastTwo = 32,
        initial: ArrayLike | None = None,
        ood: ArrayLike | None = None,
    ) -> Self:
        """The Mess3 process, of three hidden states and three tokens. Lists give a mixture.

        Args:
            x: the probability of moving to each of the two other states; above 0, at most 0.5.
            alpha: the probability that the new state emits its own token.
            prior: the probability of each process; uniform by default.
            length: the number of positions in a sequence.
            initial: the distribution of the first hidden state; by default the stationary one.
            ood: the processes of OOD sequences; by default 32 random ones.
        """
        rates = as_array("x", x).reshape(-1, 1, 1)
        fidelities = as_array("alpha", alpha).reshape(-1, 1, 1)
        if len({len(rates), len(fidelities)} - {1}) > 1:
            raise MixlensError(f"x has {len(rates)} values and alpha {len(fidelities)}: match them")
        if not ((rates > 0) & (rates <= 0.5) & (fidelities >= 0) & (fidelities <= 1)).all():
            raise MixlensError("x must lie above 0 and up to 0.5, and alpha between 0 and 1")
        same = np.eye(3, dtype=bool)
        moves = np.where(same, 1 - 2 * rates, rates)
        emits = np.where(same, fidelities, (1 - fidelities) / 2)
        return cls(
            moves[:, None] * emits[:, :, None], prior, length=length, initial=initial, ood=ood
        )

    @property
    def n_uniforms(self) -> int:
        """How many uniform numbers `sample_from` takes for one sequence."""
        return 3 + self.length

    def sample_from(self, uniforms: Float[Tensor, "batch uniform"]) -> Batch:
        """Training sequences as a function of random numbers, on their device, without `truth`.

        Args:
            uniforms: `[batch, n_uniforms]`, independent and uniform in [0, 1).
        """
        process, _, options = self._walks(uniforms)
        tokens = options // self.processes.shape[-1]
        return self._make_batch(tokens[:, :-1], tokens[:, 1:], component=process)

    @cached_property
    def _walks(self) -> Walks:
        starts, options = zip(*((p.initial, p.options) for p in self._processes), strict=True)
        return Walks(self.prior, starts, options)

    @property
    def belief_names(self) -> list[str]:
        states = [f"state {index}" for index in range(self.processes.shape[-1])]
        if len(self.component_names) == 1:
            return states
        return [f"{name}, {state}" for name in self.component_names for state in states]

    def belief(self, tokens: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos belief"]:
        """The posterior over process and hidden state after each token, as in `belief_names`.

        Args:
            tokens: the prompts, as in `batch.tokens`.

        Returns:
            Probabilities, `[batch, pos, belief]`.
        """
        weights = posterior(self, tokens.cpu()).exp()
        beliefs = torch.stack([p.beliefs(tokens.cpu())[:, 1:] for p in self._processes], dim=2)
        return (weights[..., None] * beliefs).flatten(2)

    def variables(self) -> dict[str, Variable]:
        """The "belief" after the last token, beside the variables that every mixture has."""
        emissions = self.processes.sum(dim=3).mT.flatten(0, 1)
        belief = Variable(lambda tokens: self.belief(tokens)[:, -1], lambda tokens: emissions)
        return {"belief": belief, **super().variables()}

    def mechanisms(self) -> dict[str, Predictor]:
        """Bayes, and counting the context's unigrams (UICL) or bigrams (BICL)."""
        state_tokens, first = StateTokens(self.scored_tokens), torch.zeros(self.d_vocab)
        return super().mechanisms() | {
            "UICL": OnTokens(UnigramICL(self.d_vocab), state_tokens, first),
            "BICL": OnTokens(BigramICL(self.d_vocab), state_tokens, first),
        }


@dataclass(frozen=True, eq=False)
class _Process:
    """`moves[x, i, j]` is the probability of going from state i to j while emitting x."""

    moves: Array
    initial: Array
    any_device: ClassVar[bool] = True

    @property
    def options(self) -> Array:
        """`[from, token · k + to]`."""
        return self.moves.transpose(1, 0, 2).reshape(len(self.initial), -1)

    def sample(self, n: int, length: int, rng: np.random.Generator) -> NDArray[np.int64]:
        k, options = len(self.initial), self.options
        state, tokens = draw(np.tile(self.initial, (n, 1)), rng), np.empty((n, length), np.int64)
        for t in range(length):
            tokens[:, t], state = np.divmod(draw(options[state], rng), k)
        return tokens

    def beliefs(self, tokens: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos+1 state"]:
        """The posterior over states at the start and after each token. Zero after an impossible one."""
        # Small operations are faster in numpy, and a GPU is slow at products of tiny matrices.
        host, k = on_host(tokens.device), len(self.initial)
        arrays: list[Any] = [moved(table, tokens.device) for table in (self.moves, self.initial)]
        moves, initial = (array.numpy() if host else array for array in arrays)

        def forward(tokens: Tensor) -> Tensor:
            out = tokens.new_empty((len(tokens), tokens.shape[1] + 1, k), dtype=torch.float64)
            beliefs: Any = out.numpy() if host else out
            beliefs[:, 0] = initial
            for t, token in enumerate(tokens.numpy().T if host else tokens.long().T):
                if host:
                    joint = np.einsum("bi,bij->bj", beliefs[:, t], moves[token])
                else:
                    joint = (beliefs[:, t, :, None] * moves[token]).sum(dim=1)
                beliefs[:, t + 1] = joint / joint.sum(axis=1, keepdims=True).clip(min=1e-300)
            return out

        return in_chunks(forward, k * max(k, tokens.shape[1]), tokens)

    def log_probs(self, tokens: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos+1 vocab"]:
        return (self.beliefs(tokens) @ moved(self.moves, tokens.device).sum(dim=2).T).log()


def _process_array(name: str, values: ArrayLike) -> Array:
    array = as_array(name, values)
    array = array[None] if array.ndim == 3 else array
    if array.ndim != 4 or array.shape[2] != array.shape[3] or array.shape[1] < 2 or not array.size:
        raise MixlensError(f"{name} has shape {array.shape}: give [process, token, from, to]")
    by_state = array.transpose(0, 2, 1, 3)
    flat = distributions(f"{name} by [process, from]", by_state.reshape(*by_state.shape[:2], -1))
    return flat.reshape(by_state.shape).transpose(0, 2, 1, 3)
