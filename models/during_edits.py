"""The clamps and knockouts of a run as edits of a forward pass, with their random numbers.

The numbers come from SplitMix64 (Steele, Lea and Flood 2014): `bits(key, counter)` is output number
`counter` of the stream that `key` seeds. Unlike a `torch.Generator` it has no state, so a number is
the same on any device, however many are drawn with it, and drawing can be compiled or captured in a
CUDA graph. Dropout and the batches that are drawn on a device use it too.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mixlens.models.during import Intervention
from mixlens.models.forward.backend import Edits, Site
from mixlens.models.forward.patterns import PatternName, clamp_edits
from mixlens.seeds import derive_seed
from mixlens.tasks.sampling import standard_normal

# The algorithm's unsigned constants, as the signed integers with the same bits.
_GAMMA = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = (30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64)


def _top_bits(x: Tensor, count: int) -> Tensor:
    return x.bitwise_right_shift(64 - count).bitwise_and_(2**count - 1)


def bits(
    key: Int[Tensor, "*#shape"] | int, counter: Int[Tensor, "*#shape"]
) -> Int[Tensor, "*shape"]:
    """64 random bits for each counter, which can serve as the key of a further stream."""
    x = key + (counter + 1) * _GAMMA
    for shift, multiplier in _ROUNDS:
        x = (x ^ _top_bits(x, 64 - shift)) * multiplier
    return x ^ _top_bits(x, 64 - 31)


def uniform(
    key: Int[Tensor, "*#shape"] | int, counter: Int[Tensor, "*#shape"]
) -> Float[Tensor, "*shape"]:
    """Uniform on [0, 1), in steps of 2⁻²⁴. A key comes from `derive_seed` or from `bits`."""
    return _top_bits(bits(key, counter), 24).float() * 2.0**-24


_Knocked = tuple[Bool[Tensor, "..."], Int[Tensor, "run"] | None]
"""The entries that a knockout replaces at a site, and the key of each run's noise, if it has any."""


class ForwardChanges:
    """For a stack of runs with these `seeds`. Making the edits never waits for the device."""

    def __init__(
        self, active: Sequence[Intervention], cfg: Any, seeds: Sequence[int], device: Any
    ) -> None:
        self._clamps: list[tuple[int, list[int], PatternName]] = []
        self._knocked: dict[Site, list[_Knocked]] = {}
        self._dtype = torch.promote_types(cfg.dtype, torch.float32)
        # Kept as a tensor: compiled, a range would put a 64-bit constant into a 32-bit index.
        noisy = any(each.ablation == "noise" for each in active)
        width = max(cfg.d_model, cfg.n_heads * cfg.d_head)
        self._entries = torch.arange(cfg.n_ctx * width if noisy else 0, device=device)
        for each in active:
            parts = each.keys(cfg)
            for layer in range(cfg.n_layers):
                named = [(layer, head) in parts for head in range(cfg.n_heads)]
                if each.kind == "clamp":
                    heads = [head for head in range(cfg.n_heads) if named[head]]
                    if heads:
                        self._clamps.append((layer, heads, each.pattern))
                    continue
                masks = {Site("z", layer): named, Site("mlp_out", layer): [(layer, None) in parts]}
                for site in masks:
                    if not any(masks[site]):
                        continue
                    indices = each.seed, each.draw, layer
                    keys = [derive_seed(seed, f"noise {site.kind}", *indices) for seed in seeds]
                    key = torch.tensor(keys, device=device) if each.ablation == "noise" else None
                    mask = torch.tensor(masks[site], device=device)[:, None]
                    self._knocked.setdefault(site, []).append((mask, key))

    def edits(
        self, tokens: Int[Tensor, "rows pos"], rows: Int[Tensor, "#run row"], step: Int[Tensor, ""]
    ) -> Edits:
        """`rows` are places in the batch. With the step and the position they key the noise."""
        knockouts = {
            site: partial(self._replaced, own, rows, step) for site, own in self._knocked.items()
        }
        return {**clamp_edits(self._clamps, tokens, self._dtype), **knockouts}

    def _replaced(
        self, knockouts: Sequence[_Knocked], rows: Tensor, step: Tensor, x: Tensor
    ) -> Tensor:
        for mask, key in knockouts:
            if key is None:
                x = x.masked_fill(mask, 0)
                continue
            entries = self._entries[: math.prod(x.shape[1:])]
            drawn = uniform(bits(bits(key, step)[:, None], rows)[..., None], entries)
            x = torch.where(mask, standard_normal(drawn).view(x.shape).to(x.dtype), x)
        return x
