"""An interchange as a value: each prompt gets its donor's coordinates in a subspace of the stream."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mixlens.errors import MixlensError
from mixlens.interp.calling import Caller, Chunk, LayeredModel
from mixlens.interp.inputs.batches import Tokens, as_batch, tokenised
from mixlens.interp.inputs.options import Token
from mixlens.interp.inputs.positions import Positions, select, select_in
from mixlens.interp.inputs.text import as_list
from mixlens.interp.interventions.stream import (
    Basis,
    Vectors,
    frozen_subspace,
    require_depth,
    site_after,
    sources_of,
    span,
)
from mixlens.interp.interventions.values import (
    apply_to,
    as_tuples,
    frozen_positions,
    with_digests,
)
from mixlens.models.forward.backend import Edits, Site
from mixlens.models.forward.patterns import Tap
from mixlens.signatures import Checked
from mixlens.tasks.task import Batch, Task, require_size

Mask = Bool[Tensor, "batch pos"]
Streams = Float[Tensor, "batch slot d_model"]
"""Each prompt's residual stream at its swapped positions, in their order, and then zeros."""


@dataclass(frozen=True, repr=False)
class Swap(Checked):
    """Change the residual stream from h to h + (h_donor − h) R Rᵀ, where R spans a subspace.

    Attributes:
        after: the depth: "embed", "1.*" for the stream after the heads of layer 1, or "mlp1".
        basis: vectors that span the subspace, `[d_model, rank]` or `[d_model]`, such as the `basis`
            of `interchange`. They needn't be orthogonal or independent.
        donors: one prompt for each prompt that the predictor will be given, in their order, or one
            for all: a `Batch`, tokens, or text for a model with a tokenizer.
        at: the positions that are swapped, such as -1 or "9:13". By default all. Each prompt and
            each donor counts them in its own length, and the two must have equally many.
        pad_token: padding to remove from the donors; -1 for none. By default the tokenizer's own.
        bos: whether donors that are text get the start token. By default as the tokenizer does.

    Example:
        >>> model, tokens = ml.circuits.induction_model(), torch.tensor([[0, 1, 0], [0, 2, 0]])
        >>> everything = torch.eye(model.cfg.d_model)
        >>> swapped = ml.Swap("1.*", everything, tokens.flip(0), at=-1).apply(model)
        >>> torch.allclose(swapped(tokens)[:, -1], model(tokens.flip(0))[:, -1], atol=1e-3)
        True
    """

    after: str
    basis: Vectors
    donors: Batch | Tokens
    _: KW_ONLY
    at: Positions = None
    pad_token: Token | None = None
    bos: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_depth(self.after)
        donors: Any = self.donors
        if isinstance(donors, Task):
            raise MixlensError(
                "donors are prompts, one for each prompt: give task.sample(n, seed=1)"
            )
        if isinstance(donors, Batch):
            donors = [row[real] for row, real in zip(donors.tokens, donors.mask, strict=True)]
        object.__setattr__(self, "donors", as_tuples(as_list(donors)))
        object.__setattr__(self, "basis", frozen_subspace("basis", self.basis))
        object.__setattr__(self, "at", frozen_positions(self.at))

    def apply(self, model: Any) -> Any:
        """A new predictor, whose prompts get their donors' coordinates.

        Args:
            model: a model with heads, perhaps with interventions applied, which then act on the
                donors too. It is left as it is. A `Series` or a `Sweep` gives another, which runs
                the donors on each checkpoint as it loads it.
        """
        return apply_to(model, lambda one, _: SwappedModel(one, self), repr(self), cacheable=True)

    def __repr__(self) -> str:
        return with_digests(self, "basis", "donors")


class SwappedModel(LayeredModel):
    """A predictor: a model, itself perhaps edited, under a `Swap`."""

    def __init__(self, base: Any, swap: Swap) -> None:
        caller = Caller(base)
        cfg = caller.backend.cfg
        super().__init__(base, repr(swap))
        self._site, self._basis = (
            site_after(swap.after, cfg),
            span("basis", swap.basis, cfg.d_model),
        )
        self._at = ":" if swap.at is None else swap.at
        donors = as_batch(tokenised(swap.donors, base), pad_token=swap.pad_token, bos=swap.bos)
        where = select(self._at, donors.mask, "at")
        self._counts, self._streams = (
            where.sum(dim=1),
            streams_at(caller, donors, where, self._site),
        )
        # These taps read nothing. They tell a cut of edges that it would cross a projection.
        self._taps = {s: Tap(lambda _: None, projected=True) for s in sources_of(self._site, cfg)}

    def own_edits(self, chunk: Chunk) -> Edits:
        n = len(self._counts)
        donors = chunk.rows if n > 1 else torch.zeros_like(chunk.rows)
        if donors.max() >= n:
            raise MixlensError(f"there are more prompts than the {n} donors: give one for each")
        where = select_in(self._at, chunk.rows, chunk.lengths, "at")
        require_matched(where.sum(dim=1), self._counts[donors])
        where = where[:, : chunk.tokens.shape[1]]
        return {**self._taps, self._site: swapping(self._basis, self._streams[donors], where)}


def require_matched(of_prompts: Tensor, of_donors: Tensor) -> None:
    """The arguments count the swapped positions of each pair."""
    for row in (of_prompts != of_donors).nonzero()[:1]:
        raise MixlensError(
            f"at names {int(of_prompts[row])} positions of a prompt and {int(of_donors[row])} of its "
            'donor: name equally many in each, as with -1 or "-3:"'
        )


def streams_at(caller: Caller, batch: Batch, where: Mask, site: Site) -> Streams:
    """The stream of each prompt at the positions `where`, on the CPU."""
    counts = where.sum(dim=1)
    shape = len(batch), int(counts.max()), caller.backend.cfg.d_model
    require_size("the donors' residual streams", shape[0] * shape[1] * shape[2])
    streams, slots = torch.zeros(shape), where.cumsum(dim=1) - 1
    for chunk in caller.chunks(batch, where & (slots == counts[:, None] - 1)):
        own = where[chunk.rows, : chunk.tokens.shape[1]]
        rows, positions = own.nonzero(as_tuple=True)
        stream = caller.recorded(chunk, [site])[1][site]
        rows = chunk.rows[rows]
        streams[rows, slots[rows, positions]] = stream[own.to(stream.device)].float().cpu()
    if not streams.isfinite().all():
        raise MixlensError("the model's residual stream holds NaN or infinity")
    return streams


def swapping(basis: Basis, donors: Streams, where: Mask) -> Callable[[Tensor], Tensor]:
    """The edit of a chunk's stream. Gradients flow into `basis`."""
    rows, positions = where.nonzero(as_tuple=True)
    theirs = donors[rows, where.cumsum(dim=1)[rows, positions] - 1]

    def edit(x: Float[Tensor, "batch pos d_model"]) -> Float[Tensor, "batch pos d_model"]:
        places, onto = (rows.to(x.device), positions.to(x.device)), basis.to(x)
        own = x[places]
        return x.index_put(places, own + (theirs.to(x) - own) @ onto @ onto.T)

    return edit
