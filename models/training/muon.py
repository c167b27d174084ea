"""Muon: momentum whose update is the nearest orthogonal matrix.

`torch.optim.Muon` takes only two-dimensional parameters and iterates in bfloat16, which most CPUs
emulate. This one joins the heads of an attention matrix and iterates on all matrices of a shape.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from jaxtyping import Float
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


def _input_first(name: str, parameter: Any) -> Any:
    """A view whose first axis is `d_model`."""
    if name.endswith(("W_O", "W_out")):
        return parameter.movedim(-1, 0)
    return parameter.movedim(-2, 0)


class Muon(torch.optim.Optimizer):
    def __init__(self, matrices: Mapping[str, Tensor], *, lr: float, weight_decay: float) -> None:
        super().__init__(list(matrices.values()), {"lr": lr, "weight_decay": weight_decay})
        self._by_size: dict[int, list[tuple[str, Tensor]]] = defaultdict(list)
        for name, matrix in matrices.items():
            self._by_size[matrix.numel()].append((name, matrix))

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        lr, decay = self.param_groups[0]["lr"], self.param_groups[0]["weight_decay"]
        for matrices in self._by_size.values():
            x = torch.stack([_input_first(name, p.grad).flatten(1) for name, p in matrices])
            # The momentum of all matrices of a size is kept under the first of them.
            state = self.state[matrices[0][1]]
            state.setdefault("momentum", torch.zeros_like(x)).lerp_(x, 1 - _MOMENTUM)
            x = x.lerp_(state["momentum"], _MOMENTUM)
            x = orthogonalise(x) if x.shape[1] <= x.shape[2] else orthogonalise(x.mT).mT
            # This scale gives the update AdamW's usual size, 0.2 for each entry.
            rate = lr * 0.2 * max(x.shape[1:]) ** 0.5
            for (name, matrix), update in zip(matrices, x, strict=True):
                view = _input_first(name, matrix.mul_(1 - lr * decay) if decay else matrix)
                view.sub_(update.view(view.shape), alpha=rate)
