"""Large arrays at chosen positions, computed a few prompts at a time.

An array over positions and components has a billion entries at the Markov paper's scale. So an
analysis first thins its positions to as many as it can hold, and then keeps only those.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mixlens.bars import bar
from mixlens.interp.calling import Caller
from mixlens.interp.scoring import normalised
from mixlens.tasks.capabilities import Mixed
from mixlens.tasks.mixture import posterior
from mixlens.tasks.sampling import rows_that_fit
from mixlens.tasks.task import Batch, Predictor

Chosen = Bool[Tensor, "batch pos"]


def thinned(chosen: Chosen, most: int, rng: np.random.Generator) -> Chosen:
    """All the chosen positions if they are at most `most`, and else a random sample of about that.

    Each is kept with the same probability, so a mean over them estimates the mean over all, and an
    interval over sequences includes the error of this sample. No sequence loses all its positions.
    """
    draws = torch.from_numpy(rng.random(chosen.shape)).masked_fill(~chosen, math.inf)
    share = most / int(chosen.sum())
    return chosen & ((draws < share) | (draws == draws.amin(dim=1, keepdim=True)))


def point_numbers(chosen: Chosen) -> Int[Tensor, "batch pos"]:
    """Where each chosen position stands in `array[chosen]`."""
    return chosen.flatten().cumsum(dim=0).view(chosen.shape) - 1


def at_points(
    function: Callable[[Tensor, Chosen], Tensor], batch: Batch, chosen: Chosen, width: int
) -> Float[Tensor, "selected *more"]:
    """`function(tokens, chosen)`, which gives a value for each chosen position, over a whole batch.

    It gets prompts of equal length, since padding could make a prompt impossible, and few enough of
    them for arrays of `width` numbers a token.
    """
    lengths, numbers = batch.mask.sum(dim=1) * chosen.any(dim=1), point_numbers(chosen)
    out = None
    for length in lengths[lengths > 0].unique().tolist():
        equal = (lengths == length).nonzero()[:, 0]
        for rows in equal.split(rows_that_fit(chosen.device, length * width)):
            values = function(batch.tokens[rows, :length], chosen[rows, :length])
            if out is None:
                out = values.new_empty(int(chosen.sum()), *values.shape[1:])
            out[numbers[rows][chosen[rows]]] = values
    assert out is not None
    return out


def predictions_at(
    predictor: Predictor, batch: Batch, chosen: Chosen
) -> Float[Tensor, "selected scored"]:
    """`log_probs(...)[chosen]`, with no array over all positions."""
    caller, numbers = Caller(predictor), point_numbers(chosen)
    out = torch.empty(int(chosen.sum()), len(batch.scored_tokens or ()), dtype=torch.float32)
    with bar("running the model", int(chosen.any(dim=1).sum())) as progress:
        for chunk in caller.chunks(batch, chosen):
            out[chunk.take(numbers)] = normalised(caller(chunk), batch).float()
            progress.advance(len(chunk.rows))
    return out


def log_joint(task: Mixed, tokens: Tensor, chosen: Chosen) -> Float[Tensor, "selected component"]:
    """The logarithm of each component's prior times its likelihood."""
    return task.log_likelihoods(tokens)[chosen].double() + task.prior.log()


def posterior_at(task: Mixed, batch: Batch, chosen: Chosen) -> Float[Tensor, "selected component"]:
    """The probability of each component."""

    def probabilities(tokens: Tensor, some: Chosen) -> Tensor:
        values = log_joint(task, tokens, some).softmax(dim=-1)
        if values[:, 0].isnan().any():
            posterior(task, tokens)  # raises, and names the prompt that is impossible
        # Products of smaller weights are denormal numbers, which are slow.
        return torch.threshold_(values.float(), 1e-15, 0.0)

    return at_points(probabilities, batch, chosen, len(task.prior))
