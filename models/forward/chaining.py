"""Making one set of edits after another."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from mixlens.errors import MixlensError
from mixlens.models.forward.patterns import FixedPatterns
from mixlens.models.forward.sites import Edits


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
