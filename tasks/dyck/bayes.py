"""The predictors of a Dyck mixture: Bayes, its generalizations, and the generalist."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mixlens.errors import MixlensError
from mixlens.tasks.dyck.automaton import Reader, Rules, log_probability, read, read_on_device
from mixlens.tasks.dyck.strings import EOS, PAD, SOS, Alphabet
from mixlens.tasks.sampling import checking, in_chunks, moved, on_host
from mixlens.tasks.task import require_size, require_tokens

Weighting = Literal["posterior", "tempered", "vote"]
WEIGHTINGS: tuple[str, ...] = get_args(Weighting)
PAPER_TEMPERATURE = 0.01

Step = Callable[[Int[Tensor, "batch pos"], Int[Tensor, "row"]], Float[Tensor, "row vocab"]]


def _require_prompts(tokens: Tensor, d_vocab: int) -> None:
    if not torch.is_tensor(tokens) or tokens.ndim != 2 or tokens.is_floating_point():
        raise MixlensError("expected tokens [batch, pos]: for text, use task.from_text(…).tokens")
    require_tokens(tokens, d_vocab)
    if not tokens.shape[1] or (checking() and (tokens[:, 0] != SOS).any()):
        raise MixlensError(f"each prompt of this task must begin with the token {SOS}")


def read_all(
    rules: Rules, tokens: Int[Tensor, "batch pos"], *, stop_if_impossible: bool = False
) -> tuple[Float[Tensor, "batch component pos vocab"], Float[Tensor, "batch component pos"]]:
    """Each component's next-token probabilities and log-likelihood."""
    n, d_vocab = len(rules.table), rules.table.shape[-1]
    _require_prompts(tokens, d_vocab)
    require_size("each component's predictions", tokens.numel() * n * d_vocab)
    rows = tokens.long()[:, None].expand(-1, n, -1).flatten(0, 1)
    which = torch.arange(n, device=tokens.device).repeat(len(tokens))
    if on_host(tokens.device):
        reading = read(rules, which.numpy(), rows.numpy(), stop_if_impossible=stop_if_impossible)
        following, likelihood = map(torch.from_numpy, reading)
    else:
        following, likelihood = read_on_device(rules, which, rows)
    return following.unflatten(0, (-1, n)), likelihood.unflatten(0, (-1, n))


def _predict(rules: Rules, tokens: Tensor, predict: Callable[[Tensor], Tensor]) -> Tensor:
    """`predict(tokens)`, on a device in chunks whose readings fit. `read` bounds its own memory."""
    if not torch.is_tensor(tokens) or tokens.ndim != 2 or on_host(tokens.device):
        return predict(tokens)
    n, length = len(rules.table), tokens.shape[1]
    width = rules.table.shape[-1] + (length // 2 if rules.push else 0)
    return in_chunks(predict, n * length * width, tokens)


def as_log_probs(following: Float[Tensor, "*shape vocab"]) -> Float[Tensor, "*shape vocab"]:
    """Past a string's end, where nothing was predicted, EOS is certain."""
    following[..., EOS] += following @ following.new_ones(following.shape[-1]) == 0
    if not on_host(following.device):
        return following.log()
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
        def predict(tokens: Tensor) -> Tensor:
            return self._blend(*read_all(self.rules, tokens, stop_if_impossible=True), tokens)

        return _predict(self.rules, tokens, predict)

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
        joint = likelihood / self.temperature + moved(self.prior, likelihood.device).log()[:, None]
        if self.temperature == np.inf:
            joint = likelihood.where(likelihood.isneginf(), 0)
        if checking() and len(undefined := joint.amax(dim=1).isneginf().nonzero()):
            row, position = undefined[0].tolist()
            end = tokens.shape[1] - joint.shape[2] + position + 1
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
        rules = self.rules
        return _predict(rules, tokens, lambda part: as_log_probs(read_all(rules, part)[0][:, 0]))

    def __repr__(self) -> str:
        return "Generalist()"
