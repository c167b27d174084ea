"""What an ablation removes, whole parts or single edges, and the edits that remove it."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mixlens.errors import MixlensError
from mixlens.interp.inputs.parts import Part
from mixlens.interp.inputs.positions import Positions
from mixlens.interp.interventions.edges import Cut, Graph, require_additive
from mixlens.interp.interventions.replacements import Values, replace_parts
from mixlens.interp.predictors.calling import EditedModel, Tap, chained
from mixlens.models.forward.sites import Edits, Site, Trace
from mixlens.models.lens import HookedTransformer

Where = Bool[Tensor, "batch pos"] | None


@dataclass(frozen=True, eq=False)
class Removal:
    """The `parts` and the further `edges` that are ablated together, `at` some positions."""

    parts: Collection[Part]
    at: Positions = None
    edges: Cut | None = None

    @classmethod
    def of(cls, graph: Graph, cut: Cut) -> Self:
        """A part that loses all its edges is knocked out, which is faster than cutting them."""
        whole = (cut == graph.exists).all(dim=1)
        whole[0] = False
        parts = [graph.parts[row] for row in whole[1:].nonzero()[:, 0].tolist()]
        edges = cut & ~whole[:, None]
        return cls(parts, edges=edges if edges.any() else None)

    def edits(
        self, model: Any, graph: Graph, values: Values, where: Where, intact: Trace | None = None
    ) -> Edits:
        """With the `intact` trace of these tokens, a pass can start at the first cut edge's reader."""
        if where is not None and not where.any():
            return {}
        edits = replace_parts(self.parts, values, where)
        if self.edges is None:
            return edits
        if isinstance(model, EditedModel):
            model, intact = model.model, None
        known = None if self.parts else intact
        return chained(edits, edge_edits(model, graph, self.edges.float(), values, where, known))


def edge_edits(
    model: HookedTransformer,
    graph: Graph,
    shares: Float[Tensor, "source input"],
    values: Values,
    where: Where = None,
    known: Trace | None = None,
) -> Edits:
    """Each input reads the residual stream + Σ over sources of share × (replacement − output)."""
    require_additive(graph.cfg, "edges")
    used, known = shares != 0, known or {}
    readers = {site: cols for site, cols in graph.readers.items() if used[:, cols].any()}
    grouped = (graph.cfg.n_key_value_heads or graph.cfg.n_heads) < graph.cfg.n_heads
    if grouped and any(site.kind in ("k_input", "v_input") for site in readers):
        raise MixlensError(
            "this model's heads share keys and values, so an edge into k or v isn't one head's: "
            "use whole heads"
        )
    rows = {site: [row for row in own if used[row].any()] for site, own in graph.writers.items()}
    shifts: dict[Site, Float[Tensor, "source batch pos d_model"]] = {}

    def note(site: Site, output: Tensor) -> None:
        shift = values(site)[:, -output.shape[1] :].to(output) - output
        if site.kind == "z":
            heads = [row - graph.writers[site][0] for row in rows[site]]
            W_O = model.blocks[site.layer].attn.W_O.detach()[heads]
            shift = torch.einsum("bphe,hed->hbpd", shift[:, :, heads], W_O)
        shift = shift.reshape(-1, *shift.shape[-3:])
        if where is not None:
            shift = shift * where[:, -output.shape[1] :, None].to(output)
        shifts[site] = shift

    def read(site: Site, resid: Tensor) -> Tensor:
        columns = readers[site]
        total = sum(
            torch.tensordot(shares[rows[source]][:, columns].T.to(resid), shift, dims=1)
            for source, shift in shifts.items()
            if used[rows[source]][:, columns].any()
        )
        assert isinstance(total, Tensor)
        return resid + (total.movedim(0, 2) if resid.ndim == 4 else total[0])

    edits: dict[Site, Any] = {site: partial(read, site) for site in readers}
    first_reader = min(site.layer for site in readers)
    for site in (site for site in rows if rows[site]):
        if site in known and site.layer < first_reader:
            note(site, known[site])
        else:
            edits[site] = Tap(partial(note, site))
    return edits
