"""Parts and edges at some positions only, and their text, such as "0.0@11 1.2@9:13"."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from mixlens.errors import MixlensError
from mixlens.interp.inputs.parts import MAX_SETS, Part, as_text, named_sets, resolve
from mixlens.interp.inputs.positions import written
from mixlens.interp.interventions.edges import Element

# A comma separates words, unless a further position follows it, as in "0.0@3,5".
_SEPARATOR = re.compile(r"\s+|,(?!-?\d+(?![\d.]))")


class Placed(NamedTuple):
    """A part or an edge `at` some positions. An edge writes and reads at the same position."""

    element: Element
    at: str

    def __str__(self) -> str:
        return f"{self.element}@{self.at}"


Member = Element | Placed
"""What a circuit or a knockout is a set of."""


def bare(member: Member) -> Element:
    return member.element if isinstance(member, Placed) else member


def place_of(member: Member) -> str | None:
    """Its positions; None is everywhere."""
    return member.at if isinstance(member, Placed) else None


def placed(element: Element, at: str | None) -> Member:
    return element if at is None else Placed(element, at)


def words_by_place(text: str) -> dict[str | None, list[str]]:
    """The words of a text without their "@", by the positions that followed it."""
    words: dict[str | None, list[str]] = {}
    for word in filter(None, _SEPARATOR.split(text.lower())):
        name, marked, at = word.partition("@")
        if marked and (not name or "->" in at):
            raise MixlensError(
                f"{word!r} is misspelt: put the positions last, without a space, as in 0.1@3 or "
                "0.1->logits@3"
            )
        place = written(at, f"the position in {word}") if marked else None
        words.setdefault(place, []).extend(name.split(","))
    if "all" in words.get(None, []) and len(words) > 1:
        raise MixlensError(f'"all but" takes no positions, as in {text!r:.60}: list the parts')
    return words


def _has_places(spec: Any) -> bool:
    if isinstance(spec, list | tuple | set | frozenset):
        return any(map(_has_places, spec))
    return isinstance(spec, str) and "@" in spec


def placed_text(spec: Any) -> str:
    """`as_text` for a set whose parts may have positions."""
    if not _has_places(spec):
        return as_text(spec)
    text = spec if isinstance(spec, str) else " ".join(sorted(map(placed_text, spec)))
    by_place = words_by_place(text).items()
    return " ".join(
        f"{word}@{at}" if at else word for at, words in by_place for word in as_text(words).split()
    )


def resolve_placed(spec: Any, cfg: Any) -> frozenset[Part | Placed]:
    """`resolve` for a set whose parts may have positions."""
    by_place = words_by_place(placed_text(spec)).items()
    return frozenset(
        part if at is None else Placed(part, at)
        for at, words in by_place
        for part in resolve(" ".join(words), cfg, neurons=True)
    )


def placed_sets(parts: Any, cfg: Any) -> dict[str, frozenset[Part | Placed]]:
    """`named_sets` for sets whose parts may have positions."""
    named = isinstance(parts, Mapping)
    if not _has_places(list(parts.values()) if named else parts):
        return dict(named_sets(parts, cfg, neurons=True))
    if named:
        return {str(name): resolve_placed(spec, cfg) for name, spec in parts.items()}
    sets: dict[str, frozenset[Part | Placed]] = {}
    for spec in [parts] if isinstance(parts, str) else parts:
        if _has_places(spec):
            sets[placed_text(spec)] = resolve_placed(spec, cfg)
        else:
            sets |= named_sets([spec], cfg, neurons=True)
        if len(sets) > MAX_SETS:
            raise MixlensError(f"parts has more than the limit of {MAX_SETS:,} sets: name fewer")
    return sets


def text_of(parts: Iterable[Part | Placed]) -> str:
    """The inverse of `resolve_placed`."""
    return " ".join(map(str, sorted(parts, key=lambda part: (bare(part), place_of(part) or ""))))
