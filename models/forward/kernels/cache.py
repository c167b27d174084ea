"""Causal attention for strings that grow, from the keys and values of the positions so far."""

import torch
from jaxtyping import Float
from torch import Tensor

from mixlens.models.forward.kernels.attention import attend, rotate


class KeyValueCache:
    """One layer's keys and values for at most `longest` positions. No gradients flow through it.

    Attributes:
        length: the number of positions that it holds.
    """

    def __init__(self, longest: int) -> None:
        self.length, self._longest = 0, longest

    def attend(
        self,
        qkv: Float[Tensor, "batch new 3 head d_head"],
        turn: Float[Tensor, "new pair 2"] | None,
    ) -> Float[Tensor, "batch new head d_head"]:
        """`attend` for the next positions, which the cache then holds too."""
        batch, new, _, heads, d_head = qkv.shape
        start, end = self.length, self.length + new
        q, k, v = qkv.unbind(2)
        if turn is not None:
            q, k = rotate(q, turn), rotate(k, turn)
        if start == 0:  # positions come last, so that products with narrow heads fill vectors
            self._keys, self._values = qkv.new_empty(2, batch, heads, d_head, self._longest)
        keys, values = self._keys[..., :end], self._values[..., :end]
        keys[..., start:], values[..., start:] = k.movedim(1, -1), v.movedim(1, -1)
        self.length = end
        if start == 0:
            return attend(qkv, turn, causal=True)
        scores = q.transpose(1, 2) @ keys
        if new > 1:
            scores[..., start:] += scores.new_full((new, new), -torch.inf).triu(1)
        z: Tensor = values @ scores.softmax(dim=-1).mT
        return z.movedim(-1, 1)
