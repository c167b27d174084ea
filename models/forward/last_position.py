"""Running one position of each prompt again, from one depth on, for many edits of its stream.

In a causal model such an edit changes no earlier position. So their keys and values are computed
once, and each further pass costs what a single token does.
"""

from collections.abc import Callable

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mixlens.models.forward.backend import Backend, Site, Trace
from mixlens.models.forward.fused import FusedPass
from mixlens.models.forward.kernels.attention import KeyValueCache, attend, rotate

Edit = Callable[[Tensor], Tensor]


def fused_pass_for(backend: Backend) -> FusedPass | None:
    """The pass that `LastPosition` needs, if the model has one."""
    forward = getattr(backend, "fastest", None)
    causal = backend.cfg.attention_dir == "causal"
    return forward if causal and isinstance(forward, FusedPass) else None


class LastPosition:
    """From an edit of the stream `[batch, 1, d_model]` at `site` to the logits there.

    `read` has one position of each prompt. Gradients flow into the edit.
    """

    def __init__(
        self,
        forward: FusedPass,
        n_layers: int,
        tokens: Int[Tensor, "batch pos"],
        read: Bool[Tensor, "batch pos"],
        site: Site,
    ) -> None:
        first_to_attend = site.layer + (site.kind != "resid_pre")
        layers = [
            _Attention(read, keeps=layer >= first_to_attend, is_last=layer == n_layers - 1)
            for layer in range(n_layers)
        ]
        trace: Trace = {}
        with torch.no_grad():
            forward(tokens, read, None, trace, layers)
        self._trace = {at: x[read][:, None] for at, x in trace.items() if at.layer == site.layer}
        self._forward, self._layers, self._site = forward, layers, site
        self._tokens = tokens[read][:, None]

    def __call__(self, edit: Edit) -> Float[Tensor, "batch vocab"]:
        return self._forward(self._tokens, None, {self._site: edit}, self._trace, self._layers)


class _Attention(KeyValueCache):
    """A cache that never grows. It sees whole prompts once, and then their one position."""

    def __init__(self, read: Bool[Tensor, "batch pos"], *, keeps: bool, is_last: bool) -> None:
        super().__init__(read.shape[1])
        self._read, self._keeps, self._wanted = read, keeps, read if is_last else None
        self._filled = False

    def attend(
        self,
        qkv: Float[Tensor, "batch pos 3 head d_head"],
        turn: Float[Tensor, "pos pair 2"] | None,
    ) -> Float[Tensor, "batch pos head d_head"]:
        if self._filled:
            return self._again(qkv)
        if self._keeps:
            self._keep(qkv, turn)
        return attend(qkv, turn, causal=True, wanted=self._wanted)

    def _keep(self, qkv: Tensor, turn: Tensor | None) -> None:
        _, k, v = qkv.unbind(2)
        k = k if turn is None else rotate(k, turn)
        # Positions come last, so that products with narrow heads fill vectors.
        self._keys, self._values = (x.movedim(1, -1).contiguous() for x in (k, v))
        self._turn = None if turn is None else turn[self._read.nonzero()[:, 1]]
        not_earlier = self._read.cumsum(dim=1)[:, None, None] > 0
        self._mask = qkv.new_zeros(not_earlier.shape).masked_fill(not_earlier, -torch.inf)
        self._filled = True

    def _again(self, qkv: Tensor) -> Tensor:
        q, k, v = qkv.unbind(2)
        if self._turn is not None:  # each prompt has its own position, and so its own angle
            q, k = (rotate(x.transpose(0, 1), self._turn).transpose(0, 1) for x in (q, k))
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        scores = torch.cat([q @ self._keys + self._mask, (q * k).sum(-1, keepdim=True)], dim=-1)
        pattern = scores.softmax(dim=-1)
        z: Tensor = pattern[..., :-1] @ self._values.mT + pattern[..., -1:] * v
        return z.transpose(1, 2)
