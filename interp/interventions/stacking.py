"""Several knockouts of a few short prompts in one forward pass, as further rows.

Such a pass spends much of its time in reading the weights, and the knockouts then share that.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import groupby, islice

import torch
from jaxtyping import Float
from torch import Tensor

from mixlens.interp.calling import Caller, Chunk
from mixlens.models.forward.backend import Edits, Pointwise, Site, Trace

_TOKENS, _LOGITS = 1536, 2**24


def copies_that_fit(chunk: Chunk, logits: Tensor, batch_size: int | None) -> int:
    asked = _TOKENS if batch_size is None else batch_size // len(chunk.rows)
    return max(1, min(asked, _TOKENS // chunk.mask.numel(), _LOGITS // logits.numel()))


def edited_logits(
    caller: Caller, chunk: Chunk, intact: Tensor, trace: Trace, edits: Iterable[Edits], most: int
) -> Iterator[Float[Tensor, "selected vocab"]]:
    """The logits under each of `edits`. Up to `most` neighbours with the same sites share a pass."""
    for sites, alike in groupby(edits, key=_pointwise_sites):
        while stack := list(islice(alike, most if sites else 1)):
            if len(stack) == 1:
                yield caller(chunk, stack[0], trace) if stack[0] else intact
                continue
            n, first = len(stack), min(site.layer for site in sites)
            copies = Chunk(**{name: torch.cat([x] * n) for name, x in vars(chunk).items()})
            # A pass starts at the stream before its first edit, if the model shows one.
            needed = [s for s in trace if s.layer == first or Site("resid_pre", first) not in trace]
            start = {site: torch.cat([trace[site]] * n) for site in needed}
            joint = {site: Pointwise(_by_copy, [each[site] for each in stack]) for site in sites}
            yield from caller(copies, joint, start).chunk(n)


def _pointwise_sites(edits: Edits) -> set[Site]:
    """None, if any edit keeps what it sees or mixes positions."""
    return set(edits) if all(isinstance(edit, Pointwise) for edit in edits.values()) else set()


def _by_copy(edits: list[Callable[[Tensor], Tensor]], x: Tensor) -> Tensor:
    return torch.cat([edit(rows) for edit, rows in zip(edits, x.chunk(len(edits)), strict=True)])
