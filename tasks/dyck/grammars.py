"""Dyck grammars: checking strings against them."""

from dataclasses import dataclass

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from mixlens.tasks.dyck.brackets import EOS, FIRST, SOS, Types


@dataclass(frozen=True)
class Grammar:
    """Balanced brackets of some types. Not `nested`, each type need only balance by itself."""

    types: Types
    nested: bool = True

    def accepts(
        self, tokens: Int[Tensor, "batch pos"], *, ignore_others: bool = False
    ) -> Bool[Tensor, "batch"]:
        """Whether each row is SOS, a string of the language, and EOS; what follows EOS is ignored.

        With `ignore_others`, brackets of other types are deleted first.
        """
        body = tokens[:, 1:]
        inside = (body == EOS).cumsum(dim=1) == 0
        kind, step = (body - FIRST) // 2, 1 - 2 * ((body - FIRST) % 2)
        own = inside & torch.isin(kind, torch.tensor(self.types))
        legal = (body >= FIRST) if ignore_others else own
        right = (tokens[:, 0] == SOS) & (body == EOS).any(dim=1) & (legal | ~inside).all(dim=1)
        groups = [own] if self.nested else [own & (kind == each) for each in self.types]
        for group in groups:
            right &= _matched(step * group, kind)
        return right

    def hopeless(self, prefixes: Int[Tensor, "batch pos"], room: int) -> Bool[Tensor, "batch"]:
        """Rows that `room` more brackets can't complete, even ignoring other types. May miss some."""
        body, openers = prefixes[:, 1:, None], FIRST + 2 * torch.tensor(self.types)
        depth = ((body == openers).int() - (body == openers + 1).int()).cumsum(dim=1)
        broken = ((depth < 0) | (body < FIRST)).flatten(1).any(dim=1)
        return broken | (depth[:, -1].sum(dim=1) > room)


def _matched(step: Int[Tensor, "batch pos"], kind: Int[Tensor, "batch pos"]) -> Tensor:
    """`step` is 1 at an opener, −1 at a closer and 0 at what doesn't count."""
    depth = step.cumsum(dim=1)
    balanced = (depth >= 0).all(dim=1) & (step.sum(dim=1) == 0)
    # Sorted by level, each opener stands right before its own closer.
    level = (depth + (step < 0)).masked_fill(step == 0, step.shape[1] + 1)
    kinds = kind.masked_fill(step == 0, -1).gather(1, level.argsort(dim=1, stable=True))
    return balanced & (kinds[:, :-1:2] == kinds[:, 1::2]).all(dim=1)
