"""The back end of a `HookedTransformer`: the fused pass where that is exact, and else the stock one."""

from functools import cached_property

import torch
from torch import Tensor

from mixlens.models.forward.backend import Backend, Unembedding
from mixlens.models.forward.fused import FusedPass, takes
from mixlens.models.forward.hooked import HookedPass, forward_pass, is_stock
from mixlens.models.forward.sites import Edits, Trace
from mixlens.models.lens import HookedTransformer
from mixlens.models.precision import full_precision, widened


class LensBackend(Backend):
    """`hooked` keeps to the stock pass, through which gradients reach every edit."""

    def __init__(self, model: HookedTransformer, *, hooked: bool = False) -> None:
        self.model, self.cfg, self.unhooked = model, model.cfg, is_stock(model)
        if hooked:
            self.fastest = self._hooked

    @cached_property
    def fastest(self) -> FusedPass | HookedPass:
        """Made on first use: packing and checking it is slow, and many callers need only `cfg`."""
        with torch.no_grad(), full_precision():
            return forward_pass(self.model)

    @cached_property
    def _hooked(self) -> HookedPass:
        return HookedPass(self.model)

    def __call__(
        self,
        tokens: Tensor,
        select: Tensor | None = None,
        edits: Edits | None = None,
        trace: Trace | None = None,
    ) -> Tensor:
        forward = self.fastest if takes(edits or {}) else self._hooked
        with full_precision():
            return forward(tokens, select, edits, trace)

    def may_cut(self, prompt: Tensor, lengths: Tensor) -> bool:
        # A user's hook may read "the last position", so it never sees padding either.
        return self.cfg.attention_dir == "causal" and self.unhooked

    def floats_per_token(self, length: int, *, edited: bool) -> int:
        cfg = self.cfg
        floats = 2 * (cfg.d_mlp or 0) + (8 + 2 * cfg.n_layers) * cfg.d_model
        if edited or not isinstance(self.fastest, FusedPass):
            results = cfg.d_head * cfg.d_model * cfg.use_attn_result
            floats += cfg.n_heads * ((4 + 2 * cfg.n_layers) * length + results)
        return int(floats)

    def W_O(self, layer: int) -> Tensor:
        return torch.detach(widened(self.model.blocks[layer].attn.W_O))

    def b_O(self, layer: int) -> Tensor:
        return torch.detach(widened(self.model.blocks[layer].attn.b_O))

    def unembedding(self) -> Unembedding:
        return Unembedding(getattr(self.model, "ln_final", None), self.model.W_U, self.model.b_U)
