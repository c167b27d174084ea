"""Cross-entropy and KL divergence at the scored positions of a batch."""

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mixlens.errors import MixlensError
from mixlens.interp.predictors.calling import Chunk, normalised
from mixlens.tasks.task import IGNORE, Batch


def divergence(
    p: Float[Tensor, "*shape v"], q: Float[Tensor, "*shape v"]
) -> Float[Tensor, "*shape"]:
    """KL(p ‖ q) from log-probabilities. What p rules out adds nothing."""
    terms = torch.where(q.isneginf(), torch.inf, p.exp() * (p - q))
    # Posteriors are floored near 1e-26, and that floor must not make a divergence infinite.
    return torch.where(p.exp() > 1e-20, terms, 0).sum(dim=-1)


def with_target(batch: Batch, chosen: Bool[Tensor, "batch pos"]) -> Bool[Tensor, "batch pos"]:
    """Of the chosen positions, those whose target is scored."""
    chosen = chosen & (batch.targets != IGNORE)
    if batch.scored_tokens is not None:
        chosen &= torch.isin(batch.targets, torch.tensor(batch.scored_tokens))
    if not chosen.any():
        raise MixlensError(
            "no scored position has a target (a prompt's last token has no next one): "
            "choose earlier positions, give labels, or use the metric kl"
        )
    return chosen


def with_target_if_any(
    batch: Batch, chosen: Bool[Tensor, "batch pos"], *, scored: bool = False
) -> Bool[Tensor, "batch pos"]:
    """Of the chosen positions those with a target, perhaps a `scored` one; all if none has any.

    A model isn't trained where the target is -100, so what it predicts there means nothing.
    """
    trained = chosen & (batch.targets != IGNORE)
    if not trained.any():
        return chosen
    return with_target(batch, chosen) if scored else trained


def target_columns(batch: Batch, chunk: Chunk, width: int) -> Int[Tensor, "selected"]:
    """Where each target lies among the `width` scored log-probabilities."""
    targets = chunk.take(batch.targets)
    if batch.scored_tokens is not None:
        return (targets[:, None] == torch.tensor(batch.scored_tokens)).int().argmax(dim=1)
    if (highest := int(targets.max())) >= width:
        raise MixlensError(
            f"the target {highest} is outside the model's {width} outputs (0 to {width - 1}); "
            "a classifier needs labels"
        )
    return targets


def cross_entropy(batch: Batch, logits: Tensor, chunk: Chunk) -> Float[Tensor, "selected"]:
    predicted = normalised(logits, batch.scored_tokens)
    return -predicted.gather(1, target_columns(batch, chunk, predicted.shape[1])[:, None])[:, 0]


def truth_of(batch: Batch) -> Float[Tensor, "batch pos scored"]:
    if batch.truth is None:
        raise MixlensError("plain tokens have no known truth: give a task, or a batch from one")
    scored = batch.scored_tokens
    return batch.truth if scored is None else batch.truth[..., list(scored)]
