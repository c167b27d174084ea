"""Places in a forward pass where an activation can be read or replaced."""

from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

from torch import Tensor


class Site(NamedTuple):
    """`z` is `[batch, pos, head, d_head]`; the others are `[batch, pos, d_model]`."""

    kind: Literal["resid_pre", "z", "attn_out", "mlp_out"]
    layer: int

    @property
    def hook_name(self) -> str:
        return f"blocks.{self.layer}.{'attn.' if self.kind == 'z' else ''}hook_{self.kind}"


Edits = Mapping[Site, Callable[[Tensor], Tensor]]
"""Each function gets a site's activation, leaves it unchanged, and returns the one to use."""

Trace = dict[Site, Tensor]
"""Activations of an intact pass, from which an edited pass on the same tokens can start."""
