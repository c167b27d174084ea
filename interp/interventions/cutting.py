"""Ablating edges: each reader sees a stand-in for some of what earlier parts wrote."""

from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mixlens.errors import MixlensError
from mixlens.interp.interventions.edges import Cut, Graph, require_additive
from mixlens.interp.interventions.replacements import Replacements, Values, replace_parts
from mixlens.interp.predictors.calling import Caller, Chunk, EditedModel, LayeredModel, Tap, chained
from mixlens.models.forward.sites import Edits, Site, Trace
from mixlens.models.lens import HookedTransformer

Where = Bool[Tensor, "batch pos"] | None


def intact_pass(caller: Caller, graph: Graph, chunk: Chunk) -> tuple[Tensor, Trace]:
    """The logits, and a trace that also holds what each part wrote."""
    layers = (Site("resid_pre", layer) for layer in range(graph.cfg.n_layers))
    return caller.recorded(chunk, [*graph.writers, *layers])


def whole_parts(graph: Graph, cut: Cut) -> Bool[Tensor, "source"]:
    """The parts of which every edge is cut."""
    whole = (cut == graph.exists).all(dim=1)
    whole[0] = False
    return whole


def needs_edges(graph: Graph, cut: Cut) -> bool:
    return bool(cut[~whole_parts(graph, cut)].any())


def cut_edits(
    model: Any,
    graph: Graph,
    cut: Cut,
    values: Values,
    where: Where = None,
    intact: Trace | None = None,
) -> Edits:
    """Edits that ablate `cut`. A part that loses all its edges is simply knocked out.

    With the `intact` trace of these tokens, the pass can start at the first reader of a cut edge.
    """
    whole = whole_parts(graph, cut)
    parts = [graph.parts[row] for row in whole[1:].nonzero()[:, 0].tolist()]
    edits, rest = replace_parts(parts, values, where), cut & ~whole[:, None]
    if not rest.any():
        return edits
    edited = isinstance(model, EditedModel)
    known = intact if intact and not parts and not edited else {}
    transformer = model.model if edited else model
    return chained(edits, edge_edits(transformer, graph, rest.float(), values, where, known))


def edge_edits(
    model: HookedTransformer,
    graph: Graph,
    shares: Float[Tensor, "source input"],
    values: Values,
    where: Where = None,
    known: Trace | None = None,
) -> Edits:
    """Each input reads the residual stream + Σ over sources of share × (stand-in − output)."""
    require_additive(graph.cfg, "edges")
    used, known = shares != 0, known or {}
    readers = {site: found for site, found in graph.readers.items() if used[:, found].any()}
    grouped = (graph.cfg.n_key_value_heads or graph.cfg.n_heads) < graph.cfg.n_heads
    if grouped and any(site.kind in ("k_input", "v_input") for site in readers):
        raise MixlensError(
            "this model's heads share keys and values, so an edge into k or v isn't one head's: "
            "use whole heads"
        )
    rows = {
        site: [row for row in found if used[row].any()] for site, found in graph.writers.items()
    }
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


class CutModel(LayeredModel):
    """A model, itself perhaps edited, without some edges."""

    def __init__(
        self,
        base: Any,
        graph: Graph,
        cut: Cut,
        replacements: Replacements,
        draw: int,
        name: str = "a circuit",
    ) -> None:
        super().__init__(base, name)
        self._graph, self._cut, self._replacements, self._draw = graph, cut, replacements, draw
        self.floats_per_token = graph.floats_per_token * needs_edges(graph, cut)

    def own_edits(self, chunk: Chunk) -> Edits:
        values = self._replacements.values(chunk, self._draw)
        return cut_edits(self.model, self._graph, self._cut, values)
