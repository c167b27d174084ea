"""Which weights of a `HookedTransformer` belong to a set of its parts."""

import re
from collections.abc import Collection, Iterable
from typing import Any

PartKey = tuple[int, int | None] | str
"""(layer, head), (layer, None) for the layer's MLP, "embed" or "unembed"."""

_ENDS = {"embed": "embed", "pos_embed": "embed", "ln_final": "unembed", "unembed": "unembed"}
_BLOCK = re.compile(r"blocks\.(\d+)\.(\w+)\.(.+)")
_BY_HEAD = re.compile(r"W_[QKVO]|b_[QKV]")
_BY_GROUP = re.compile(r"_[Wb]_[KV]")


def part_weights(
    parts: Collection[PartKey], names: Iterable[str], cfg: Any
) -> dict[str, slice | list[int]]:
    """For each of the parameters `names` that the parts have a share in, its index on axis 0.

    A part comes with the norm that only it reads: "unembed" with the final norm. "embed" includes
    the learned positions. What heads share (their norm, `b_O`, a key or value of grouped queries)
    goes with them only when all that share it are named.
    """
    indices = {name: _index(name, parts, cfg) for name in names}
    return {name: index for name, index in indices.items() if index}


def _index(name: str, parts: Collection[PartKey], cfg: Any) -> slice | list[int]:
    if not (block := _BLOCK.fullmatch(name)):
        return slice(None) if _ENDS.get(name.partition(".")[0]) in parts else []
    layer, module, leaf = int(block[1]), block[2], block[3]
    if module in ("mlp", "ln2", "ln2_post"):
        return slice(None) if (layer, None) in parts else []
    named = [(layer, head) in parts for head in range(cfg.n_heads)]
    if all(named):
        return slice(None)
    if _BY_GROUP.fullmatch(leaf):
        size = cfg.n_heads // cfg.n_key_value_heads
        return [g for g in range(cfg.n_key_value_heads) if all(named[g * size : (g + 1) * size])]
    return [head for head in range(cfg.n_heads) if named[head] and _BY_HEAD.fullmatch(leaf)]
