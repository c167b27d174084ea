"""Steering as a value: add a vector to what some parts write, or project a subspace out of it."""

import math
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mixlens.errors import MixlensError
from mixlens.interp.calling import Caller, Chunk, LayeredModel
from mixlens.interp.inputs.parts import Part, PartSet, as_text, resolve
from mixlens.interp.inputs.positions import Positions
from mixlens.interp.interventions.edges import depth, require_additive
from mixlens.interp.interventions.replacements import acting_positions
from mixlens.interp.interventions.stream import (
    EMBED,
    Vectors,
    frozen_vectors,
    orthonormal,
    site_after,
    sources_of,
)
from mixlens.interp.interventions.values import apply_to, frozen_positions, with_digests
from mixlens.models.forward.backend import Edits, Site, heads_in
from mixlens.models.forward.patterns import Tap
from mixlens.signatures import Checked


@dataclass(frozen=True, repr=False)
class Steer(Checked):
    """Change what some parts write to the residual stream, from w to w − P w + scale · vector.

    w has `d_model` numbers. For heads it is the sum of their `z @ W_O`, without the bias `b_O`, so
    the vector is added once however many heads are named. P projects onto `project_out`.

    Attributes:
        parts: heads of one layer, such as "1.2" or "1.*"; one MLP, such as "mlp0"; or "embed".
        vector: what is added, `[d_model]`: a tensor, an array or a `DataArray`.
        scale: multiplies `vector`.
        project_out: a vector, or several `[..., d_model]` whose span is removed before `vector` is
            added. They needn't be orthogonal or independent: a direction whose singular value is
            below 1e-5 of the largest isn't part of the span.
        stream: let w be the whole residual stream just after these parts have written to it, which
            is where `task_vectors` fits. Heads must then be a whole layer.
        at: the positions that are steered, such as "9:13", -1 or "50%:". By default all.

    Example:
        >>> model, tokens = ml.circuits.induction_model(), torch.tensor([[0, 1, 2, 0]])
        >>> steered = ml.Steer("1.*", torch.ones(model.cfg.d_model), scale=0.1, at=-1).apply(model)
        >>> (steered(tokens) - model(tokens)).abs().amax(dim=-1) > 1e-3
        tensor([[False, False, False,  True]])
    """

    parts: PartSet
    vector: Vectors | None = None
    _: KW_ONLY
    scale: float = 1.0
    project_out: Vectors | None = None
    stream: bool = False
    at: Positions = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.vector is None and self.project_out is None:
            raise MixlensError("give Steer a vector to add, vectors to project_out, or both")
        if not math.isfinite(self.scale):
            raise MixlensError(f"scale must be finite, not {self.scale}")
        if self.vector is None and self.scale != 1:
            raise MixlensError("scale multiplies the vector that is added: give one, or no scale")
        embed = isinstance(self.parts, str) and self.parts == EMBED
        frozen: dict[str, Any] = {"parts": EMBED if embed else as_text(self.parts)}
        frozen |= {"scale": float(self.scale), "at": frozen_positions(self.at)}
        if self.vector is not None:
            if len(rows := frozen_vectors("vector", self.vector)) > 1:
                raise MixlensError(f"vector holds {len(rows)} vectors: choose the one to add")
            frozen["vector"] = rows[0]
        if self.project_out is not None:
            frozen["project_out"] = frozen_vectors("project_out", self.project_out)
            if not any(map(any, frozen["project_out"])):
                raise MixlensError("project_out is all zeros: give at least one direction")
        for name, value in frozen.items():
            object.__setattr__(self, name, value)

    def apply(self, model: Any) -> Any:
        """A new predictor that is steered.

        Args:
            model: a model with heads, perhaps with interventions applied. It is left as it is.
                A `Series` or a `Sweep` gives another, which steers each checkpoint as it loads it.
        """
        return apply_to(model, lambda one, _: SteeredModel(one, self), repr(self), cacheable=True)

    def __repr__(self) -> str:
        """Vectors are shown by a digest of their numbers."""
        return with_digests(self, "vector", "project_out")


def _site(parts: list[Part], cfg: Any, *, stream: bool) -> Site:
    """Where the parts' output, or the stream after it, can be changed. No part is the embedding."""
    if not parts:
        return site_after(EMBED, cfg)
    layer, is_mlp = parts[0].layer, parts[0].head is None
    if not stream:
        require_additive(cfg, "steered outputs")
        return Site("mlp_out" if is_mlp else "attn_out", layer)
    if not is_mlp and len(parts) < heads_in(cfg, layer):
        raise MixlensError(f'all heads of a layer write to the stream together: name "{layer}.*"')
    return site_after(f"mlp{layer}" if is_mlp else f"{layer}.*", cfg)


class SteeredModel(LayeredModel):
    """A predictor: a model, itself perhaps edited, under a `Steer`."""

    def __init__(self, base: Any, steer: Steer) -> None:
        self._backend = Caller(base).backend
        cfg = self._backend.cfg
        super().__init__(base, repr(steer))
        parts = [] if steer.parts == EMBED else sorted(resolve(steer.parts, cfg))
        if steer.parts != EMBED and len(set(map(depth, parts))) != 1:
            raise MixlensError(
                f"a Steer takes heads of one layer or one MLP, not {steer.parts!r}: apply one Steer "
                "for each"
            )
        for name in ("vector", "project_out"):
            if (given := getattr(steer, name)) and np.shape(given)[-1] != cfg.d_model:
                raise MixlensError(
                    f"{name} has {np.shape(given)[-1]} numbers for each vector, but the model's "
                    f"d_model is {cfg.d_model}: give vectors of the residual stream"
                )
        self._at, self._site = steer.at, _site(parts, cfg, stream=steer.stream)
        self._shift = steer.scale * torch.tensor(steer.vector or 0, dtype=torch.float64)
        self._basis = None if steer.project_out is None else orthonormal(steer.project_out)
        self._heads: set[Part] = {part for part in parts if self._site.kind == "attn_out"}
        self._projected: set[Site] = set()
        if self._basis is None or not parts:
            return
        if steer.stream:
            self._projected = sources_of(self._site, cfg)
        elif self._heads:
            self._projected = {parts[0].site}
            if len(self._heads) < heads_in(cfg, parts[0].layer):
                self._require_unsteered()

    def _require_unsteered(self) -> None:
        """Some heads' output is computed from their `z`, which shows no earlier `Steer`."""
        base = self.base
        while isinstance(base, LayeredModel):
            if isinstance(base, SteeredModel) and base._heads & self._heads:
                raise MixlensError(
                    "these heads are steered already, so their own output can't be projected: give "
                    "one Steer both project_out and the vector"
                )
            base = base.base

    def own_edits(self, chunk: Chunk) -> Edits:
        where, layer = acting_positions(self._at, chunk), self._site.layer
        seen: dict[Site, Tensor] = {}

        def written(x: Tensor) -> Tensor:
            if not self._heads:
                return x
            if len(self._heads) == len(W_O := self._backend.W_O(layer)):
                return x - self._backend.b_O(layer).to(x)
            heads = [part.head or 0 for part in sorted(self._heads)]
            z = seen[Site("z", layer)][:, :, heads]
            return torch.einsum("bphe,hed->bpd", z.to(x), W_O[heads].to(x))

        def steered(x: Tensor) -> Tensor:
            new = x + self._shift.to(x)
            if self._basis is not None:
                basis = self._basis.to(x)
                new = new - written(x) @ basis @ basis.T
            return new if where is None else new.where(where[..., None].to(x.device), x)

        taps = {s: Tap(partial(seen.__setitem__, s), projected=True) for s in self._projected}
        return {**taps, self._site: steered}
