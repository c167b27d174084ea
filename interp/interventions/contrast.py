"""Refusing an ablation that would replace each output by itself, so that every effect is 0."""

import torch
from jaxtyping import Bool, Shaped
from torch import Tensor

from mixlens.errors import MixlensError
from mixlens.interp.predictors.calling import Chunk
from mixlens.tasks.task import Batch


def require_contrast(
    ablation: str, prompts: Batch | Chunk, reference: Batch, n_positions: int
) -> None:
    """The reference must differ from the prompts somewhere in their first `n_positions`."""
    if n_positions > reference.mask.shape[1]:
        return
    own, others = (each.tokens[:, :n_positions] for each in (prompts, reference))
    masks = [each.mask[:, :n_positions] for each in (prompts, reference)]
    if ablation == "counterfactual":
        if own.shape == others.shape and _equal(own, others, masks[0]):
            raise MixlensError(
                "each counterfactual equals its prompt in all that the scored positions can see, so "
                "every effect would be 0: give a reference that differs from the prompts"
            )
        return
    tokens, mask = torch.cat([own, others]), torch.cat(masks)
    if _equal(tokens, tokens[mask.sum(dim=1).argmax()], mask):
        raise MixlensError(
            f"{ablation} ablation would replace each output by itself, and every effect would be 0, "
            "since the prompts and the reference are one and the same sequence in all that the scored "
            "positions can see: give several different prompts, or a reference of other prompts"
        )


def _equal(
    first: Shaped[Tensor, "batch pos *width"],
    second: Shaped[Tensor, "..."],
    mask: Bool[Tensor, "batch pos"],
) -> bool:
    return bool((first == second)[mask].all())
