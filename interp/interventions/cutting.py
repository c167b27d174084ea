"""What an ablation removes, whole parts or single edges, as edits of a forward pass."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mixlens.errors import MixlensError
from mixlens.interp.calling import Chunk
from mixlens.interp.inputs.parts import Part
from mixlens.interp.inputs.positions import Positions
from mixlens.interp.interventions.edges import (
    Cut,
    Edge,
    Element,
    Graph,
    Member,
    Placed,
    bare,
    place_of,
    require_additive,
    whole,
)
from mixlens.interp.interventions.replacements import Values, acting_positions, replace_parts
from mixlens.models.forward.backend import Backend, Edits, Site, Trace
from mixlens.models.forward.patterns import Tap, chained

Where = Bool[Tensor, "batch pos"] | None


@dataclass(frozen=True)
class PositionMasks:
    """Turns positions into masks of one chunk, each once. A mask of the whole batch is cut to it."""

    chunk: Chunk
    _masks: dict[Any, Where] = field(default_factory=dict)

    def __call__(self, at: Positions) -> Where:
        if isinstance(at, Tensor) and at.dtype == torch.bool:
            return at[self.chunk.rows, : self.chunk.tokens.shape[1]]
        key = at if isinstance(at, str) else id(at)
        if key not in self._masks:
            self._masks[key] = acting_positions(at, self.chunk)
        return self._masks[key]


@dataclass(frozen=True, eq=False)
class Removal:
    """The `parts` and the further `edges` that are ablated together, `at` some positions."""

    parts: Collection[Part]
    at: Positions = None
    edges: Cut | None = None

    @classmethod
    def of(cls, graph: Graph, cut: Cut) -> Self:
        """A part that loses all its edges is knocked out, which is faster than cutting them."""
        lost = (cut == graph.exists).all(dim=1)
        parts = [graph.sources[row] for row in lost.nonzero()[:, 0].tolist()]
        edges = cut & ~lost[:, None]
        return cls(parts, edges=edges if edges.any() else None)

    @property
    def places(self) -> list[str]:
        """The positions that its parts and edges have of their own."""
        return []

    def edits(
        self,
        backend: Backend,
        graph: Graph,
        values: Values,
        masks: PositionMasks,
        intact: Trace | None = None,
    ) -> Edits:
        """The edits that put `values` in place of what is ablated, in the chunk of `masks`.

        With the `intact` trace of these tokens, a pass can start at the first cut edge's reader.
        """
        where = masks(self.at)
        if where is not None and not where.any():
            return {}
        edits = replace_parts(self.parts, values, where)
        return _with_edges(edits, backend, graph, self.edges, values, where, intact)


@dataclass(frozen=True, eq=False, kw_only=True)
class PlacedRemoval(Removal):
    """A removal that differs between positions. `parts` and `edges` are all that it may ablate.

    At each position it is the `removal_of` those `members` that hold there.
    """

    members: Collection[Member]
    within: Cut | None

    @property
    def places(self) -> list[str]:
        return sorted({member.at for member in self.members if isinstance(member, Placed)})

    def edits(
        self,
        backend: Backend,
        graph: Graph,
        values: Values,
        masks: PositionMasks,
        intact: Trace | None = None,
    ) -> Edits:
        own, real = self.places, masks.chunk.mask
        holds = [real if mask is None else mask & real for mask in map(masks, [self.at, *own])]
        # Positions are of one kind if the same members hold at them.
        kinds, kind_at = torch.stack(holds, dim=-1).flatten(0, 1).unique(dim=0, return_inverse=True)
        kind_at, cuts = kind_at.view(real.shape), {}
        kinds_of: dict[Part, list[int]] = {}
        for kind, (acts, *flags) in enumerate(kinds.tolist()):
            if acts:
                here = {None, *(at for at, flag in zip(own, flags, strict=True) if flag)}
                holding = {bare(member) for member in self.members if place_of(member) in here}
                removal = removal_of(holding, graph=graph, within=self.within)
                for part in removal.parts:
                    kinds_of.setdefault(part, []).append(kind)
                if removal.edges is not None:
                    cuts[kind] = removal.edges
        together: dict[tuple[int, ...], list[Part]] = {}
        for part, its_kinds in kinds_of.items():
            together.setdefault(tuple(its_kinds), []).append(part)
        edits: Edits = {}
        for shared, parts in together.items():
            where = torch.isin(kind_at, torch.tensor(shared))
            edits = chained(edits, replace_parts(parts, values, where))
        if not cuts:
            return edits
        by_kind = [cuts.get(kind, torch.zeros_like(graph.exists)) for kind in range(len(kinds))]
        return _with_edges(
            edits, backend, graph, torch.stack(by_kind)[kind_at], values, None, intact
        )


def removal_of(
    members: Iterable[Member],
    at: Positions = None,
    *,
    graph: Graph | None = None,
    within: Cut | None = None,
) -> Removal:
    """Ablate these members, or else all but them `within` some edges. Edges need the `graph`."""
    members = list(members)
    elements = {bare(member) for member in members}
    parts = {element.source if isinstance(element, Edge) else element for element in elements}
    has_edges = any(isinstance(element, Edge) for element in elements)
    if any(isinstance(member, Placed) for member in members):
        if graph is not None and within is not None:
            parts |= set(graph.sources)
        edges = graph.exists if graph is not None and has_edges else None
        return PlacedRemoval(parts, at, edges, members=members, within=within)
    if graph is None or (within is None and not has_edges):
        return Removal(parts, at)
    neurons = {part for part in parts if part.neuron is not None}
    if within is None:
        cut = graph.cut(elements - neurons)
    else:
        cut, neurons = within & ~graph.cut(elements), _other_neurons(elements, graph, within)
    removal = Removal.of(graph, cut)
    return Removal([*removal.parts, *neurons], at, removal.edges)


def _other_neurons(kept: set[Element], graph: Graph, within: Cut) -> set[Part]:
    """Those that aren't kept, in the MLPs of which only some neurons are."""
    divided = {whole(part) for part in kept if isinstance(part, Part)} - kept
    for edge in (each for each in kept if isinstance(each, Edge) and each.source in divided):
        raise MixlensError(
            f"{edge} carries all neurons of {edge.source}, but the circuit also names some of them, "
            "which stand for all their edges: name either its neurons or its edges"
        )
    free = (mlp for mlp in divided if within[graph.row(mlp)].any())
    return {neuron for mlp in free for neuron in graph.neurons(mlp) if neuron not in kept}


def _with_edges(
    edits: Edits,
    backend: Backend,
    graph: Graph,
    cut: Bool[Tensor, "*batch_pos source input"] | None,
    values: Values,
    where: Where,
    intact: Trace | None,
) -> Edits:
    if cut is None:
        return edits
    known = None if edits else intact
    return chained(edits, edge_edits(backend, graph, cut.float(), values, where, known))


def edge_edits(
    backend: Backend,
    graph: Graph,
    shares: Float[Tensor, "*batch_pos source input"],
    values: Values,
    where: Where = None,
    known: Trace | None = None,
    *,
    frozen: bool = False,
) -> Edits:
    """Each input reads the residual stream + Σ over sources of share × (replacement − output).

    Outputs that come before all cut edges are taken from `known`, and with `frozen` all are.
    """
    require_additive(graph.cfg, "edges")
    used, known = graph.exists, known or {}
    if not shares.requires_grad:
        used = (shares != 0).reshape(-1, *graph.exists.shape).any(dim=0)
    readers = {site: cols for site, cols in graph.readers.items() if used[:, cols].any()}
    is_used = used.any(dim=1).tolist()
    rows = {site: [row for row in own if is_used[row]] for site, own in graph.writers.items()}
    shifts = _Shifts({site: own for site, own in rows.items() if own})
    # Before the pass, as a back end may have to call the projection to find its matrix.
    W_O = {site: backend.W_O(site.layer) for site in shifts.rows if site.kind == "z"}
    totals: dict[Site, Float[Tensor, "input batch pos d_model"]] = {}

    def note(site: Site, output: Tensor) -> None:
        shift = values(site)[:, -output.shape[1] :].to(output) - output
        if where is not None:
            acts = where[:, -output.shape[1] :, None].to(output)
            shift = shift * (acts[..., None] if site.kind == "z" else acts)
        if site.kind == "z":
            heads = [row - graph.writers[site][0] for row in rows[site]]
            shift = torch.einsum("bphe,hed->hbpd", shift[:, :, heads], W_O[site][heads])
        shifts.put(site, shift.reshape(-1, *shift.shape[-3:]))

    def read(site: Site, resid: Tensor) -> Tensor:
        if site not in totals:
            # A layer's queries, keys and values have the same sources, and share one product.
            qkv = [Site(kind, site.layer) for kind in ("q_input", "k_input", "v_input")]
            sites = [each for each in qkv if each in readers] if site in qkv else [site]
            columns = [column for each in sites for column in readers[each]]
            last = int(used[:, columns].any(dim=1).nonzero().max())
            summed = shifts.weighted(shares[..., columns], last)
            totals.update(zip(sites, summed.split([len(readers[s]) for s in sites]), strict=True))
        total = totals.pop(site).to(resid)
        return (total.movedim(0, 2) if resid.ndim == 4 else total[0]) + resid

    edits: dict[Site, Any] = {site: partial(read, site) for site in readers}
    first_reader = min(site.layer for site in readers)
    for site in shifts.rows:
        if site in known and (frozen or site.layer < first_reader):
            note(site, known[site])
        else:
            edits[site] = Tap(partial(note, site))
    return edits


class _Shifts:
    """Each source's replacement − output, stacked in the order in which a forward pass writes them.

    Args:
        rows: for each site, in that order, the numbers of its sources in the graph.
    """

    def __init__(self, rows: Mapping[Site, list[int]]) -> None:
        self.rows, self._order = rows, [row for own in rows.values() for row in own]
        self._stack = torch.empty(0)
        self._shifts: dict[Site, Tensor] = {}

    def put(self, site: Site, shift: Float[Tensor, "source batch pos d_model"]) -> None:
        if self._stack.shape[1:] != shift.shape[1:]:
            self._stack = shift.new_empty(len(self._order), *shift.shape[1:])
        start = self._order.index(self.rows[site][0])
        stored = self._stack[start : start + len(shift)].copy_(shift.detach())
        self._shifts[site] = shift if shift.requires_grad else stored.detach()

    def weighted(
        self, shares: Float[Tensor, "*batch_pos source input"], last: int
    ) -> Float[Tensor, "input batch pos d_model"]:
        """Σ share × shift, over the sources up to the site that holds source number `last`."""
        sites = [site for site, own in self.rows.items() if own[0] <= last]
        rows = [row for site in sites for row in self.rows[site]]
        stack = self._stack[: len(rows)]
        total: Tensor = _Weighted.apply(  # type: ignore[no-untyped-call]
            shares[..., rows, :].to(stack), stack, *(self._shifts[site] for site in sites)
        )
        return total


class _Weighted(torch.autograd.Function):
    """A weighted sum of `torch.cat(shifts)`, which is given as `stack` so that no layer copies it."""

    @staticmethod
    def forward(ctx: Any, shares: Tensor, stack: Tensor, *shifts: Tensor) -> Tensor:
        # `save_for_backward` would object to the later writes to other rows of the same tensor.
        ctx.shares, ctx.stack, ctx.sizes = shares, stack, list(map(len, shifts))
        ctx.axes = "si" if shares.ndim == 2 else "bpsi"
        return torch.einsum(f"{ctx.axes},sbpd->ibpd", shares, stack)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        of_shares = torch.einsum(f"sbpd,ibpd->{ctx.axes}", ctx.stack, gradient)
        if not any(ctx.needs_input_grad[2:]):
            return of_shares, None, *[None] * len(ctx.sizes)
        of_stack = torch.einsum(f"{ctx.axes},ibpd->sbpd", ctx.shares, gradient)
        return of_shares, None, *of_stack.split(ctx.sizes)
