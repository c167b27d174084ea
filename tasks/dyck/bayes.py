"""The predictors of a Dyck mixture: Bayes, its generalizations, and the generalist."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mixlens.errors import MixlensError
from mixlens.tasks.dyck.automaton import Reader, log_probability, read
from mixlens.tasks.dyck.brackets import EOS, PAD, SOS, Alphabet
from mixlens.tasks.dyck.rules import Rules
from mixlens.tasks.task import require_size, require_tokens

Weighting = Literal["posterior", "tempered", "vote"]
WEIGHTINGS: tuple[str, ...] = get_args(Weighting)
PAPER_TEMPERATURE = 0.01

Step = Callable[[Int[Tensor, "batch pos"], Int[Tensor, "row"]], Float[Tensor, "row vocab"]]


def _require_prompts(tokens: Tensor, d_vocab: int) -> None:
    if not torch.is_tensor(tokens) or tokens.ndim != 2 or tokens.is_floating_point():
        raise MixlensError("expected tokens [batch, pos]: for text, use task.from_text(…).tokens")
    require_tokens(tokens, d_vocab)
    if not tokens.shape[1] or (tokens[:, 0] != SOS).any():
        raise MixlensError(f"each prompt of this task must begin with the token {SOS}")


def read_all(
    rules: Rules, tokens: Int[Tensor, "batch pos"], *, stop_if_impossible: bool = False
) -> tuple[Float[Tensor, "batch component pos vocab"], Float[Tensor, "batch component pos"]]:
    """Each component's next-token probabilities and log-likelihood."""
    n, d_vocab = len(rules.table), rules.table.shape[-1]
    _require_prompts(tokens, d_vocab)
    require_size("each component's predictions", tokens.numel() * n * d_vocab)
    rows, which = tokens.cpu().long().numpy().repeat(n, axis=0), np.tile(np.arange(n), len(tokens))
    reading = read(rules, which, rows, stop_if_impossible=stop_if_impossible)
    following, likelihood = (torch.from_numpy(array).unflatten(0, (-1, n)) for array in reading)
    return following, likelihood


def as_log_probs(following: Float[Tensor, "*shape vocab"]) -> Float[Tensor, "*shape vocab"]:
    """Past a string's end, where nothing was predicted, EOS is certain."""
    following[..., EOS] += following @ torch.ones(following.shape[-1]) == 0
    with np.errstate(divide="ignore"):  # torch's logarithm of 0 is many times slower
        return torch.from_numpy(np.log(following.numpy()))


# Neither predictor says that it is `causal`: plain prompts are padded with their last token, which
# here can make a possible prompt impossible.
@dataclass(frozen=True, eq=False, repr=False)
class WeightedComponents:
    """Σᵢ wᵢ pᵢ(· | x), with wᵢ ∝ priorᵢ · pᵢ(x)^(1 / temperature).

    At an infinite temperature, every component that the prompt hasn't ruled out has an equal vote.
    """

    name: str
    rules: Rules
    prior: Float[Tensor, "component"]
    alphabet: Alphabet
    temperature: float = 1.0

    def __call__(self, tokens: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos vocab"]:
        following, likelihood = read_all(self.rules, tokens, stop_if_impossible=True)
        return self._blend(following, likelihood, tokens).to(tokens.device)

    def stepwise(self, n: int, longest: int) -> Step:
        """A step function for decoding. It keeps its state, so each token is read only once."""
        size, d_vocab = len(self.prior), self.rules.table.shape[-1]
        reader = Reader(self.rules, np.tile(np.arange(size), n), longest)
        every = np.arange(n * size)
        likelihood, ended = np.zeros(n * size), np.zeros(n * size, dtype=bool)

        def step(tokens: Tensor, rows: Tensor) -> Tensor:
            _require_prompts(tokens, d_vocab)
            for column in tokens.numpy().T[reader.count + 1 :].repeat(size, axis=1):
                likelihood[~ended] += log_probability(reader.following(every), column)[~ended]
                ended[:] |= (column == EOS) | (column == PAD)
                reader.advance(every, column)
            arrays = (reader.following(every) * ~ended[:, None]).astype(np.float32), likelihood
            following, totals = (torch.from_numpy(x).unflatten(0, (n, size, 1)) for x in arrays)
            return self._blend(following[rows], totals[rows], tokens[rows])[:, 0]

        return step

    def _blend(
        self,
        following: Float[Tensor, "batch component last vocab"],
        likelihood: Float[Tensor, "batch component last"],
        tokens: Int[Tensor, "batch pos"],
    ) -> Float[Tensor, "batch last vocab"]:
        joint = likelihood / self.temperature + self.prior.log()[:, None]
        if self.temperature == np.inf:
            joint = likelihood.where(likelihood.isneginf(), 0)
        for row, position in (joint.amax(dim=1) == -np.inf).nonzero()[:1].tolist():
            end = position + 1 - joint.shape[2] or None
            prompt = self.alphabet.write(tokens[row].tolist()[:end])
            raise MixlensError(
                f"Bayes is undefined on the prompt {prompt!r:.80}: every component gives it "
                "likelihood zero. task.generalized() allows for brackets that a component lacks"
            )
        weights = joint.softmax(dim=1).float()[..., None]
        return as_log_probs(following.mul_(weights).sum(dim=1))

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False, repr=False)
class Generalist:
    """One nested language over all the types. It skips a closer that doesn't match."""

    rules: Rules

    def __call__(self, tokens: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos vocab"]:
        return as_log_probs(read_all(self.rules, tokens)[0][:, 0]).to(tokens.device)

    def __repr__(self) -> str:
        return "Generalist()"
