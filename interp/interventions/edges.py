"""The edges between a model's parts, their graph, and parts or edges at some positions only."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool
from torch import Tensor

from mixlens.errors import MixlensError
from mixlens.interp.inputs.parts import MAX_SETS, Part, as_text, heads, mlps, named_sets, resolve
from mixlens.interp.inputs.positions import written
from mixlens.models.forward.backend import Shape, Site

_LETTERS = "qkv"
_LAST = 2**31
_INPUT = re.compile(r"(\d+)\.(\d+)(?:\.([qkv]{1,3}))?|mlp(\d+)|logits")
_SHARED_INPUT = re.compile(r"(\d+)\.kv(\d+)(?:\.([kv]{1,2}))?")
_POST_NORM = ("Olmo2ForCausalLM", "Olmo3ForCausalLM")


@dataclass(frozen=True)
class _Embedding(Part):
    """The token and position embeddings together, as a source before the first layer."""

    @property
    def site(self) -> Site:
        return Site("resid_pre", 0)

    def __str__(self) -> str:
        return "embed"


EMBED = _Embedding(-1)


@dataclass(frozen=True)
class _KeyValueHead(Part):
    """The keys and values that a group of query heads shares. It reads, but writes nothing."""

    def __str__(self) -> str:
        return f"{self.layer}.kv{self.head}"


class Input(NamedTuple):
    """A reader of the residual stream: a head's q, k or v, an MLP, or with no part the logits."""

    part: Part | None = None
    letter: str = ""

    def __str__(self) -> str:
        return "logits" if self.part is None else f"{self.part}.{self.letter}".rstrip(".")


class Edge(NamedTuple):
    """What one part writes, as one reader sees it."""

    source: Part
    target: Input

    def __str__(self) -> str:
        return f"{self.source}->{self.target}"


Element = Part | Edge
Cut = Bool[Tensor, "source input"]
"""The edges that are ablated. Source 0 is the embedding."""


def whole(part: Part) -> Part:
    """A neuron's MLP, or any other part itself."""
    return part if part.neuron is None else Part(part.layer)


def depth(part: Part | None) -> int:
    """Attention and MLP layers counted together. The logits come last."""
    return _LAST if part is None else 2 * part.layer + (part.head is None)


def in_order(element: Element) -> tuple[int, ...]:
    """A key that sorts as the forward pass does."""
    if isinstance(element, Part):
        return depth(element), element.index or 0
    part, letter = element.target
    head = 0 if part is None else part.head or 0
    return *in_order(element.source), depth(part), head, _LETTERS.find(letter)


def inputs_named(word: str) -> list[Input]:
    """From "logits", "mlp1", "1.2.k", "1.2.qk", or "1.2" for all three; or "1.kv0.k" or "1.kv0"."""
    if shared := _SHARED_INPUT.fullmatch(word):
        head = _KeyValueHead(int(shared[1]), int(shared[2]))
        return [Input(head, letter) for letter in shared[3] or "kv"]
    match = _INPUT.fullmatch(word)
    if match is None:
        raise MixlensError(
            f"{word!r} doesn't name an input: write 1.2.q, 1.2.k, 1.2.v, mlp1 or logits, and "
            "1.kv0.k or 1.kv0.v where heads share keys and values"
        )
    if match[1] is None:
        return [Input(None if match[4] is None else Part(int(match[4])))]
    return [Input(Part(int(match[1]), int(match[2])), letter) for letter in match[3] or _LETTERS]


def require_additive(cfg: Any, what: str) -> None:
    if isinstance(cfg, Shape):
        if cfg.not_additive:
            raise MixlensError(
                f"{what} need heads and MLPs that add up in the residual stream, but "
                f"{cfg.not_additive}: patch or knock out whole heads instead"
            )
    elif cfg.use_normalization_before_and_after or cfg.original_architecture in _POST_NORM:
        raise MixlensError(
            f"{what} need heads that add up in the residual stream, and this model normalises "
            "their sum: patch or knock out whole heads instead"
        )


@dataclass(frozen=True, eq=False)
class Graph:
    """The parts, inputs and edges of a model with this config."""

    cfg: Any

    @cached_property
    def parts(self) -> list[Part]:
        return sorted(heads(self.cfg) + mlps(self.cfg))

    @cached_property
    def sources(self) -> list[Part]:
        return [EMBED, *self.parts]

    @cached_property
    def inputs(self) -> list[Input]:
        letters = {part: [""] if part.head is None else _LETTERS for part in self.parts}
        inputs = (self._input_of(part, letter) for part in self.parts for letter in letters[part])
        return [*dict.fromkeys(inputs), Input()]

    @cached_property
    def group(self) -> int:
        """How many query heads share their keys and values."""
        copied = getattr(self.cfg, "ungroup_grouped_query_attention", False)
        return int(
            1 if copied else self.cfg.n_heads // (self.cfg.n_key_value_heads or self.cfg.n_heads)
        )

    def _input_of(self, part: Part, letter: str) -> Input:
        if part.head is None or letter == "q" or self.group == 1:
            return Input(part, letter)
        return Input(_KeyValueHead(part.layer, part.head // self.group), letter)

    @cached_property
    def rows(self) -> dict[Part, int]:
        return {part: row for row, part in enumerate(self.sources)}

    @cached_property
    def columns(self) -> dict[Input, int]:
        return {target: column for column, target in enumerate(self.inputs)}

    @cached_property
    def exists(self) -> Cut:
        written = torch.tensor([*map(depth, self.sources)])
        read = torch.tensor([depth(target.part) for target in self.inputs])
        # An MLP that runs beside its layer's attention doesn't see it.
        return written[:, None] < (read - read % 2 if self.cfg.parallel_attn_mlp else read)

    @cached_property
    def writers(self) -> dict[Site, list[int]]:
        """The sources at each site, by head."""
        by_site: dict[Site, list[int]] = {}
        for part, row in self.rows.items():
            by_site.setdefault(part.site, []).append(row)
        return by_site

    @cached_property
    def readers(self) -> dict[Site, list[int]]:
        """The inputs at each site, by head."""
        by_site: dict[Site, list[int]] = {}
        for (part, letter), column in self.columns.items():
            kind: Any = "resid_post" if part is None else f"{letter}_input" if letter else "mlp_in"
            layer = self.cfg.n_layers - 1 if part is None else part.layer
            by_site.setdefault(Site(kind, layer), []).append(column)
        return by_site

    @property
    def floats_per_token(self) -> int:
        """The memory for cutting edges: each part's output, and each head's own inputs."""
        return int(self.cfg.d_model * (len(self.parts) + 8 * self.cfg.n_heads))

    def row(self, part: Part) -> int:
        """That of a neuron is its MLP's."""
        source = whole(part)
        beyond = part.neuron is not None and part.neuron >= (self.cfg.d_mlp or 0)
        if beyond or source not in self.rows:
            resolve(str(part), self.cfg, neurons=True)  # says what the model has instead
        return self.rows[source]

    def neurons(self, mlp: Part) -> list[Part]:
        return sorted(resolve(f"{mlp}.*", self.cfg, neurons=True))

    def column(self, target: Input) -> int:
        if target in self.columns:
            return self.columns[target]
        part, n_shared = target.part, self.cfg.n_heads // self.group
        assert part is not None
        if isinstance(part, _KeyValueHead):
            self.row(Part(part.layer, 0))
            reason = f"each layer has {n_shared} key-value heads (kv0 to kv{n_shared - 1})"
            if self.group == 1:
                reason = (
                    f"each head has its own keys and values, as in {part.layer}.0.{target.letter}"
                )
            raise MixlensError(f"there is no {target}: in this model {reason}")
        self.row(part)
        first = (part.head or 0) // self.group * self.group
        raise MixlensError(
            f"there is no {target}, as heads {part.layer}.{first} to {part.layer}."
            f"{first + self.group - 1} share their keys and values: write "
            f"{self._input_of(part, target.letter)}, which acts on all of them, or {part}.q for "
            "this head's queries"
        )

    def edges(self, cut: Cut) -> list[Edge]:
        return [Edge(self.sources[row], self.inputs[col]) for row, col in cut.nonzero().tolist()]

    def cut(self, elements: Any) -> Cut:
        """These parts and edges. A part stands for all the edges that leave it, or its MLP."""
        cut, rows, edges = torch.zeros_like(self.exists), set(), []
        for element in elements:
            if isinstance(element, Part):
                rows.add(self.row(element))
            else:
                edges.append((self.row(element.source), self.column(element.target)))
        cut[list(rows)] = self.exists[list(rows)]
        cut[tuple(torch.tensor(edges, dtype=torch.long).view(-1, 2).T)] = True
        for edge in self.edges(cut & ~self.exists)[:1]:
            raise MixlensError(f"there is no {edge}: this model's MLPs run beside attention")
        return cut

    def outside(self, kept: Cut, *, embedding: bool = False) -> Cut:
        """All but these edges. Those of the `embedding` are among them only if asked for."""
        cut = self.exists & ~kept
        cut[0] &= embedding
        return cut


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
