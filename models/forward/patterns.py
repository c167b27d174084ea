"""Attention patterns that follow from the tokens alone, and the edit that clamps heads to them.

Nothing here waits for the device, so a compiled training step can build its clamps from its tokens.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mixlens.errors import MixlensError
from mixlens.models.forward.backend import Edits, Site

PatternName = Literal["uniform", "previous_token", "induction"]
Keys = Callable[[Int[Tensor, "batch pos"]], Bool[Tensor, "#batch query key"]]
"""From prompts to the keys at which each query is meant to look."""


def distances(tokens: Int[Tensor, "batch pos"]) -> Int[Tensor, "1 query key"]:
    """How far each key lies before each query."""
    places = torch.arange(tokens.shape[1], device=tokens.device)
    return (places[:, None] - places)[None]


def previous_token(tokens: Int[Tensor, "batch pos"]) -> Bool[Tensor, "1 query key"]:
    return distances(tokens) == 1


def duplicate_token(tokens: Int[Tensor, "batch pos"]) -> Bool[Tensor, "batch query key"]:
    """The earlier occurrences of the query's token."""
    if tokens.ndim == 3:
        raise MixlensError(
            "the pattern induction needs discrete tokens, since real-valued ones never recur: use "
            "uniform or previous_token"
        )
    return (tokens[:, :, None] == tokens[:, None, :]) & (distances(tokens) > 0)


def induction(tokens: Int[Tensor, "batch pos"]) -> Bool[Tensor, "batch query key"]:
    """The positions after the earlier occurrences of the query's token."""
    return F.pad(duplicate_token(tokens)[..., :-1], (1, 0))


def _so_far(tokens: Int[Tensor, "batch pos"]) -> Bool[Tensor, "1 query key"]:
    return distances(tokens) >= 0


_KEYS: dict[str, Keys] = {
    "uniform": _so_far,
    "previous_token": previous_token,
    "induction": induction,
}


def named_pattern(
    name: PatternName, tokens: Int[Tensor, "batch pos"], dtype: torch.dtype = torch.float32
) -> Float[Tensor, "#batch query key"]:
    """Equal weights on the pattern's keys. A query that has none attends as in "uniform"."""
    keys = _KEYS[name](tokens)
    weights = (keys | (_so_far(tokens) & ~keys.any(dim=-1, keepdim=True))).to(dtype)
    return weights / weights.sum(dim=-1, keepdim=True)


class Clamped(NamedTuple):
    """Some heads of a layer, their pattern, and the queries at which it holds (None is all)."""

    heads: Sequence[int]
    pattern: Float[Tensor, "#batch query key"]
    where: Bool[Tensor, "#batch #query"] | None = None

    def chosen(self, new: Tensor, old: Tensor) -> Float[Tensor, "batch query width"]:
        new = new.to(old).expand_as(old)
        return new if self.where is None else new.where(self.where[..., None], old)


@dataclass(frozen=True)
class FixedPatterns:
    """An edit at a "pattern" site that needs no pattern of the model's own. Later clamps win."""

    clamps: tuple[Clamped, ...]

    def __call__(
        self, pattern: Float[Tensor, "batch head query key"]
    ) -> Float[Tensor, "batch head query key"]:
        by_head = list(pattern.unbind(1))
        for clamp in self.clamps:
            for head in clamp.heads:
                by_head[head] = clamp.chosen(clamp.pattern, by_head[head])
        return torch.stack(by_head, dim=1)

    def outputs(
        self, v: Float[Tensor, "batch pos head d_head"], attend: Callable[[], Tensor]
    ) -> Float[Tensor, "batch pos head d_head"]:
        """z = pattern @ v for the clamped heads. `attend` gives the others', if there are any."""
        always = {head for clamp in self.clamps if clamp.where is None for head in clamp.heads}
        values = v.unbind(2)
        by_head = list(values if len(always) == len(values) else attend().unbind(2))
        for clamp in self.clamps:
            together = torch.cat([values[head] for head in clamp.heads], dim=-1)
            z = clamp.pattern.to(v.dtype).squeeze(0) @ together
            for head, own in zip(clamp.heads, z.split(v.shape[-1], dim=-1), strict=True):
                by_head[head] = clamp.chosen(own, by_head[head])
        return torch.stack(by_head, dim=2)


def clamp_edits(
    clamps: Iterable[tuple[int, Sequence[int], PatternName]],
    tokens: Int[Tensor, "batch pos"],
    dtype: torch.dtype = torch.float32,
    where: Bool[Tensor, "#batch #query"] | None = None,
) -> Edits:
    """The edits for each (layer, heads, name of a pattern), on these tokens."""
    return pattern_edits(
        (layer, Clamped(heads, named_pattern(name, tokens, dtype), where))
        for layer, heads, name in clamps
    )


def pattern_edits(clamps: Iterable[tuple[int, Clamped]]) -> Edits:
    """The edits for each (layer, clamp)."""
    by_layer: dict[int, list[Clamped]] = {}
    for layer, clamp in clamps:
        by_layer.setdefault(layer, []).append(clamp)
    return {Site("pattern", layer): FixedPatterns(tuple(own)) for layer, own in by_layer.items()}


@dataclass(frozen=True)
class Tap:
    """An edit after which `read` sees what the site passes on, even when more edits are chained.

    Attributes:
        projected: a `Steer` projects what this site writes, so its edges can't be cut.
    """

    read: Callable[[Tensor], None]
    edit: Callable[[Tensor], Tensor] = lambda activation: activation
    projected: bool = False

    def __call__(self, activation: Tensor) -> Tensor:
        edited: Tensor = self.edit(activation)
        self.read(edited)
        return edited


def _merged(a: Tap, b: Tap, edit: Callable[[Tensor], Tensor]) -> Tap:
    if not a.projected and not b.projected:
        raise MixlensError("this model's edges are cut already: start from the intact model")
    if a.projected != b.projected:
        raise MixlensError(
            "an edge can't be cut where a Steer projects what its source writes: use whole heads "
            "and MLPs, or a Steer that only adds"
        )
    return replace(b, edit=Tap(a.read, edit))


def chained(first: Edits, second: Edits) -> Edits:
    """Both edits; where they share a site, one after the other."""

    def both(a: Callable[[Tensor], Tensor], b: Callable[[Tensor], Tensor]) -> Any:
        if isinstance(a, FixedPatterns) and isinstance(b, FixedPatterns):
            return FixedPatterns(a.clamps + b.clamps)
        if isinstance(a, Tap) and isinstance(b, Tap):
            return _merged(a, b, both(a.edit, b.edit))
        if isinstance(a, Tap):
            return replace(a, edit=both(a.edit, b))
        return replace(b, edit=both(a, b.edit)) if isinstance(b, Tap) else lambda x: b(a(x))

    shared = {site: both(first[site], second[site]) for site in first if site in second}
    return {**first, **second, **shared}
