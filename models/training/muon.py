"""Muon: momentum whose update is the nearest orthogonal matrix.

`torch.optim.Muon` takes only two-dimensional parameters and iterates in bfloat16, which most CPUs
emulate. This one joins the heads of an attention matrix, and iterates on all matrices of a size in
all runs at once.
"""

from collections.abc import Mapping

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

_MOMENTUM = 0.95
_QUINTIC = 3.4445, -4.7750, 2.0315


def orthogonalise(x: Float[Tensor, "matrix short long"]) -> Float[Tensor, "matrix short long"]:
    """Five Newton-Schulz steps, which move each singular value near 1."""
    a, b, c = _QUINTIC
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Muon:
    """For matrices of one size. `columns` says where each one's entries lie in a run's vector."""

    def __init__(self, columns: Mapping[str, Int[Tensor, "..."]], runs: int) -> None:
        input_first = [
            index.movedim(-1 if name.endswith(("W_O", "W_out")) else -2, 0).flatten(1)
            for name, index in columns.items()
        ]
        index = torch.stack(input_first)
        self.columns = index.flatten()
        self.momentum = torch.zeros(runs, *index.shape, device=index.device)

    def update(
        self, grads: Float[Tensor, "run parameter"], frozen: Bool[Tensor, "parameter"] | None = None
    ) -> Float[Tensor, "run column"]:
        """The step at a learning rate of 1, for `self.columns`.

        Frozen heads are zeros in their matrix, so the others are orthogonalised as if alone.
        """
        x = grads.gather(1, self.columns.expand(len(grads), -1)).view_as(self.momentum)
        x = x.lerp_(self.momentum.lerp_(x, 1 - _MOMENTUM), _MOMENTUM)
        if frozen is not None:
            x.masked_fill_(frozen[self.columns].view(x.shape[1:]), 0)
        x = x.flatten(0, 1)
        x = orthogonalise(x) if x.shape[1] <= x.shape[2] else orthogonalise(x.mT).mT
        # This scale gives the update AdamW's usual size, 0.2 for each entry.
        size: float = 0.2 * max(x.shape[1:]) ** 0.5
        return x.reshape(len(grads), -1) * size
