"""Finding the modules through which a layer's heads and its MLP read the residual stream."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor

from mixlens.models.forward.modules.layers import Layer, Survey
from mixlens.models.forward.modules.probing import Call, close, has_matrix
from mixlens.models.precision import dtype_of


@dataclass(frozen=True)
class Readers:
    """The names of those modules, as far as they were found. `inputs.py` checks them before use.

    Attributes:
        projections: the linear layers that make queries, keys and values, with their widths.
        norm: what turns the stream into their input; None if they take the stream itself.
        n_key_value_heads: as many as the projections have room for.
        mlp: the module whose input only the MLP reads: its own norm, or else the MLP itself.
        shared_norm: whether that input is the output of `norm`.
    """

    projections: tuple[tuple[str, int], ...] = ()
    norm: str | None = None
    n_key_value_heads: int = 0
    mlp: str | None = None
    shared_norm: bool = False


def readers_of(seen: Survey, layer: Layer, *, parallel: bool) -> Readers:
    """By which modules took which values in the intact pass, of a block that adds to the stream."""
    if layer.block is None or layer.heads is None:
        return Readers()
    probe, block, heads = seen.probe, seen.call(layer.block), seen.call(layer.heads)

    def same(a: Tensor | None, b: Tensor | None) -> bool:
        a, b = probe.by_position(a), probe.by_position(b)
        return a is not None and b is not None and close(a, b, dtype_of(probe.model))

    calls = [c for c in seen.intact.calls if block.holds(c) and not c.holds(heads)]
    calls = [c for c in calls if len(seen.intact.of(c.name)) == 1 and c.output is not None]
    mlp = None if layer.mlp is None else seen.call(layer.mlp)
    before = [c for c in calls if c.end < heads.start and not (mlp and mlp.holds(c))]
    matrices = _outermost(c for c in before if has_matrix(c.module))
    if not matrices:
        return Readers()
    normed = matrices[0].given
    norm = next((c for c in before if same(c.given, block.given) and same(c.output, normed)), None)
    if norm is None and not same(normed, block.given):
        return Readers()
    projections = [c for c in matrices if same(c.given, normed)]
    widths = [c.output.numel() // probe.tokens.shape[:2].numel() for c in projections]  # type: ignore[union-attr]
    n_shared, rest = divmod(sum(widths) - layer.n_heads * layer.d_head, 2 * layer.d_head)
    if rest or n_shared < 1 or layer.n_heads % n_shared or any(w % layer.d_head for w in widths):
        return Readers()

    stream, later = probe.by_position(block.given), [c for c in calls if c.start > heads.end]
    if parallel:
        taken = [*projections, *filter(None, [norm])]
        later = [c for c in calls if not any(own.holds(c) or c.holds(own) for own in taken)]
    else:
        stream = stream + probe.by_position(heads.output)  # type: ignore[operator]
    entry = next((c for c in later if same(c.given, stream)), None)
    shared = entry is None and mlp is not None and parallel and same(mlp.given, normed)
    return Readers(
        tuple(zip((c.name for c in projections), widths, strict=True)),
        None if norm is None else norm.name,
        n_shared,
        layer.mlp if shared else None if entry is None else entry.name,
        shared,
    )


def _outermost(calls: Iterable[Call]) -> list[Call]:
    """A linear layer with adapters calls several others."""
    kept: list[Call] = []
    for call in calls:
        if not kept or not kept[-1].holds(call):
            kept.append(call)
    return kept
