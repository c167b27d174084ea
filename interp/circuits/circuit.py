"""A circuit as a value."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

from mixlens.errors import MixlensError, first_line
from mixlens.interp.calling import Caller
from mixlens.interp.inputs.batches import Data
from mixlens.interp.inputs.parts import Part, PartSet, as_text, resolve
from mixlens.interp.inputs.positions import fixed_indices
from mixlens.interp.interventions.cutting import removal_of
from mixlens.interp.interventions.edges import (
    EMBED,
    Edge,
    Element,
    Graph,
    Member,
    Placed,
    bare,
    depth,
    in_order,
    inputs_named,
    place_of,
    placed,
    whole,
    words_by_place,
)
from mixlens.interp.interventions.experiment import applied
from mixlens.interp.interventions.prompts import AblationOptions
from mixlens.interp.interventions.replacements import Ablation
from mixlens.tasks.task import Predictor

_PART = re.compile(r"(\d+)\.(\d+)|mlp(\d+)(?:\.(\d+)(?::(\d+))?)?")

NO_EMBED = "no-embed"
"""The word of a circuit that keeps none of the embedding's edges."""
_LONGEST_SPLIT = 10_000
_MOST_NEURONS = 10**6

CircuitLike: TypeAlias = "Circuit | str | Iterable[Any]"


@dataclass(frozen=True, init=False, repr=False)
class Circuit:
    """A set of heads, MLPs, neurons and edges. Running it ablates all else.

    Write "0.1 1.2 mlp1" for parts, and "0.1->1.2.k 1.2->mlp1 mlp1->logits" for edges, which go into
    a head's q, k or v ("1.2" is all three), an MLP or the logits. A part stands for all the edges
    that leave it, so the two may be mixed. Circuits have `|`, `&`, `-`, `^`, `<=` and `in`.
    Where a group of heads shares its keys and values, those are "1.kv0.k" and "1.kv0.v".
    "mlp1.17" or "mlp1.0:16" keeps those neurons of an MLP, with all their edges.

    "0.0@11 1.2->logits@9:13" keeps those only at these positions, which are written as `positions`
    are everywhere: "@-1" is each prompt's last token, and "@3,5" and "@50%:" work too.

    The embedding's edges stay intact, unless the circuit names one, as "embed->1.2.k". Then it keeps
    only those that it names: "embed" is all of them, and "no-embed" none.

    Args:
        elements: the text form, or a list of words or of pairs (layer, head).
        model: checks the names, and lets the text hold "1.*", "mlp*" or "all but 0.1", which is
            every other head and all MLPs.

    Example:
        >>> ml.Circuit("0.1 1.2") - "1.2" | "mlp0->logits"
        Circuit('0.1 mlp0->logits')
    """

    parts: frozenset[Part]
    edges: frozenset[Edge]
    placed: frozenset[Placed]
    """The parts and edges that it keeps at some positions only."""
    ablates_embedding: bool

    def __init__(self, elements: CircuitLike = "", *, model: Any = None) -> None:
        cfg = None if model is None else Caller(model).backend.cfg
        words = set(_named(elements, cfg))
        named = {word for word in words if not isinstance(word, str)}
        kept = [member for member in named if not any(wider in named for wider in _wider(member))]
        for field, kind in (("parts", Part), ("edges", Edge), ("placed", Placed)):
            object.__setattr__(self, field, frozenset(m for m in kept if isinstance(m, kind)))
        opts_in = NO_EMBED in words or EMBED in map(source_of, named)
        object.__setattr__(self, "ablates_embedding", opts_in)
        if cfg is not None:
            Graph(cfg).cut(map(bare, named))

    @classmethod
    def full(cls, model: Any) -> "Circuit":
        """All heads and MLPs of a model.

        Args:
            model: a model with heads.
        """
        return cls(Graph(Caller(model).backend.cfg).parts)

    def as_edges(self, model: Any) -> "Circuit":
        """The same circuit, with each head and MLP written as the edges that leave it.

        Args:
            model: the model whose edges are meant.
        """
        graph = Graph(Caller(model).backend.cfg)
        by_place: dict[str | None, list[Element]] = {}
        neurons = {member for member in self if source_of(member).neuron is not None}
        for member in set(self) - neurons:
            by_place.setdefault(place_of(member), []).append(bare(member))
        cuts = {at: graph.cut(elements) for at, elements in by_place.items()}
        edges = (placed(edge, at) for at, cut in cuts.items() for edge in graph.edges(cut))
        return self._like([*neurons, *edges])

    @property
    def heads(self) -> list[Part]:
        """The heads whose output it uses."""
        return sorted(part for part in set(map(source_of, self)) if part.head is not None)

    def apply(
        self,
        model: Any,
        data: Data | None = None,
        *,
        ablation: Ablation = "mean",
        keep: PartSet | None = None,
        reference: Data | None = None,
        pad_token: int | None = None,
        bos: bool | None = None,
        seed: int = 0,
        draw: int = 0,
    ) -> Predictor:
        """A new predictor that runs this circuit alone; `model` is left as it is.

        Args:
            model: a model with heads, perhaps with a knockout applied.
            data: a task, a batch, tokens or text: the default reference. For counterfactual
                ablation, the prompts that the predictor will be given. A task gives those that
                analyses sample.
            ablation: what replaces a part's output: "mean", "resample", "counterfactual",
                "matched_noise", "noise" or "zero", as in `knockout`.
            keep: parts that are never ablated; "mlps" is all MLPs.
            reference: the data that means and resampled outputs come from; by default `data`. For
                counterfactual ablation, one prompt for each prompt, or the task's "component" or
                "shuffled".
            pad_token: padding to remove from the prompts; -1 for none. By default the tokenizer's
                own.
            bos: whether text gets the tokenizer's start token, and whether padded tokens keep one.
                By default as the tokenizer or the model does.
            seed: keys noise and donors, together with `draw`, the sequence's row and the position.
            draw: which draw this is. Average metrics over draws, never logits.
        """
        options = AblationOptions(
            ablation=ablation, reference=reference, pad_token=pad_token, bos=bos, seed=seed
        )
        graph = Graph(Caller(model).backend.cfg)
        free = graph.outside(graph.cut(spared(keep, graph.cfg)), embedding=self.ablates_embedding)
        graph.cut(map(bare, self))  # checks the names
        removal = removal_of(self, graph=graph, within=free)
        name = f"{self!r:.200} with {ablation} ablation"
        return applied(model, removal, options, data, draw, name)

    def to_json(self) -> str:
        """`{"parts": [...], "edges": [...]}`, each in its text form."""
        words = str(self).split()
        parts, edges = ([w for w in words if ("->" in w) == is_edge] for is_edge in (False, True))
        return json.dumps({"parts": parts, "edges": edges})

    @classmethod
    def from_json(cls, text: str) -> "Circuit":
        """The inverse of `to_json`.

        Args:
            text: what `to_json` returned.
        """
        try:
            content = json.loads(text)
        except (TypeError, ValueError, RecursionError) as error:
            raise MixlensError(f"this circuit isn't valid JSON: {first_line(error)}") from error
        if not isinstance(content, dict) or content.keys() - {"parts", "edges"}:
            raise MixlensError('a circuit in JSON is {"parts": [...], "edges": [...]}')
        return cls(list(content.values()))

    def __iter__(self) -> Iterator[Member]:
        members: list[Member] = [*self.parts, *self.edges, *self.placed]
        return iter(sorted(members, key=_in_order))

    def __len__(self) -> int:
        return len(self.parts) + len(self.edges) + len(self.placed)

    def __contains__(self, elements: Any) -> bool:
        return Circuit(elements) <= self

    def _like(self, members: Iterable[Member], *others: "Circuit") -> "Circuit":
        """These members, which ablate the embedding if this circuit or one of the `others` does."""
        ablates = any(circuit.ablates_embedding for circuit in (self, *others))
        return Circuit([*members, NO_EMBED] if ablates else members)

    @cached_property
    def _places(self) -> dict[Element, set[str | None]]:
        places: dict[Element, set[str | None]] = {}
        for member in self:
            places.setdefault(bare(member), set()).add(place_of(member))
        return places

    def _divided(self, members: Iterable[Member]) -> tuple[list[Member], list[Member]]:
        """What this circuit holds of these, and what it doesn't. Slices are split where needed.

        A member without positions can't be split, so it stays among the rest.
        """
        held: list[Member] = []
        rest: list[Member] = []
        for member in members:
            element, at = bare(member), place_of(member)
            own = {
                at
                for key in (element, whole(source_of(element)))
                for at in self._places.get(key, ())
            }
            if own & {None, at}:
                held.append(member)
            elif not own or at is None:
                held += [placed(element, place) for place in own]
                rest.append(member)
            else:
                wanted, *spans = _comparable(element, [at, *filter(None, own)])
                if not any(index in span for span in spans for index in wanted):
                    rest.append(member)
                    continue
                for index in wanted:
                    into = held if any(index in span for span in spans) else rest
                    into.append(Placed(element, str(index)))
        return held, rest

    def __le__(self, other: CircuitLike) -> bool:
        return not Circuit(other)._divided(self)[1]

    def __lt__(self, other: CircuitLike) -> bool:
        return self <= other and not Circuit(other) <= self

    def __or__(self, other: CircuitLike) -> "Circuit":
        return Circuit([self, other])

    def __and__(self, other: CircuitLike) -> "Circuit":
        other = Circuit(other)
        return self._like([*other._divided(self)[0], *self._divided(other)[0]], other)

    def __sub__(self, other: CircuitLike) -> "Circuit":
        other = Circuit(other)
        rest = self._like(other._divided(self)[1], other)
        for piece in rest._divided(other)[0] + other._divided(rest)[0]:
            if isinstance(bare(piece), Edge) and source_of(piece) in rest._places:
                raise MixlensError(
                    f"which edges remain of {source_of(piece)} without {piece} depends on the "
                    "model: use as_edges(model) first"
                )
            if (mlp := whole(source_of(piece))) != source_of(piece) and mlp in rest._places:
                raise MixlensError(
                    f"which neurons remain of {mlp} without {piece} depends on the model: "
                    f'subtract from Circuit("{mlp}.*", model=model)'
                )
            raise MixlensError(
                f"which positions remain of {bare(piece)} without {piece} depends on the prompts: "
                "write those that remain"
            )
        return rest

    def __xor__(self, other: CircuitLike) -> "Circuit":
        return (self - other) | (Circuit(other) - self)

    def __str__(self) -> str:
        words = [NO_EMBED] if self.ablates_embedding and EMBED not in map(source_of, self) else []
        for element in self._places:
            places = sorted(filter(None, self._places[element]), key=_by_index)
            indices = ",".join(at for at in places if ":" not in at)
            marks = [*filter(None, [indices]), *(at for at in places if ":" in at)]
            words += [f"{element}@{at}" for at in marks] or [str(element)]
        return " ".join(words)

    def __repr__(self) -> str:
        return f"Circuit({str(self)!r})"


def source_of(member: Member) -> Part:
    element = bare(member)
    return element.source if isinstance(element, Edge) else element


def _wider(member: Member) -> set[Member]:
    """The other members that would include this one: all its positions, or its source whole."""
    source = whole(source_of(member))
    return {bare(member), source, placed(source, place_of(member))} - {member}


def _by_index(at: str) -> tuple[bool, int, str]:
    return ":" in at, 0 if ":" in at else int(at), at


def _in_order(member: Member) -> tuple[Any, ...]:
    return in_order(bare(member)), _by_index(place_of(member) or ":")


def _comparable(element: Element, places: list[str]) -> list[range]:
    """The indices of each of these, which must all count from the same end."""
    spans = [span for at in places if (span := fixed_indices(at)) is not None]
    fit = [span for span in spans if span.stop - span.start <= _LONGEST_SPLIT]
    if len(fit) < len(places) or len({span.start < 0 for span in spans}) > 1:
        raise MixlensError(
            f"how the positions {' and '.join(places):.80} of {element} overlap depends on the "
            "prompts: count all from the same end, and give slices both bounds"
        )
    return spans


def require_circuit(circuit: Any) -> None:
    """Check a circuit's text as far as no model is needed, which is unless it has wildcards."""
    if isinstance(circuit, str) and "*" not in circuit and "all" not in circuit.lower():
        Circuit(circuit)


def spared(keep: PartSet | None, cfg: Any) -> frozenset[Part]:
    if isinstance(keep, str) and keep == "mlps":
        keep = "" if cfg.attn_only else "mlp*"
    return resolve("" if keep is None else keep, cfg, all_has_mlps=True)


def elements_of(spec: Any, cfg: Any) -> Iterator[Member]:
    """The parts and edges that `spec` names. Wildcards need `cfg`."""
    return (member for member in _named(spec, cfg) if not isinstance(member, str))


def _named(spec: Any, cfg: Any) -> Iterator[Member | str]:
    """The members, and `NO_EMBED` if the embedding's other edges are ablated."""
    if isinstance(spec, Part | Edge | Placed):
        yield spec
    elif isinstance(spec, Circuit):
        yield from spec
        if spec.ablates_embedding:
            yield NO_EMBED
    elif isinstance(spec, str):
        for at, words in words_by_place(re.sub(r"\s*->\s*", "->", spec)).items():
            if at is None and NO_EMBED in words:
                yield NO_EMBED
                words = [word for word in words if word != NO_EMBED]
            places = [at] if at is None else at.split(",")
            yield from (placed(e, place) for e in _elements(words, cfg) for place in places)
    elif isinstance(spec, Iterable):
        items = list(spec)
        if len(items) == 2 and all(hasattr(item, "__index__") for item in items):
            items = [as_text(items)]
        for item in items:
            yield from _named(item, cfg)
    else:
        as_text(spec)  # says why this is no part


def _elements(words: list[str], cfg: Any) -> Iterator[Element]:
    if words[:2] == ["all", "but"] and any("->" in word or word == "embed" for word in words):
        raise MixlensError(
            '"all but" takes heads and MLPs, not edges: subtract those from '
            "Circuit.full(model).as_edges(model)"
        )
    if "embed" in words:
        yield EMBED
    yield from _parts(" ".join(w for w in words if "->" not in w and w != "embed"), cfg)
    for word in (word for word in words if "->" in word):
        yield from _edges(word, cfg)


def _parts(text: str, cfg: Any) -> Iterable[Part]:
    text = as_text(text)
    if cfg is not None:
        return resolve(text, cfg, all_has_mlps=True, neurons=True)
    if "*" in text or text.startswith("all"):
        raise MixlensError(f"what {text!r} holds depends on the model: give Circuit model=")
    parts = []
    for layer, head, mlp, first, stop in _PART.findall(text):
        if not first:
            parts.append(Part(int(mlp)) if mlp else Part(int(layer), int(head)))
        elif 0 < int(stop or int(first) + 1) - int(first) <= _MOST_NEURONS:
            neurons = range(int(first), int(stop or int(first) + 1))
            parts += [Part(int(mlp), neuron=neuron) for neuron in neurons]
        else:
            raise MixlensError(
                f"mlp{mlp}.{first}:{stop} must hold 1 to {_MOST_NEURONS:,} neurons: a range such as "
                "0:16 stops before its second number"
            )
    return parts


def _edges(word: str, cfg: Any) -> Iterator[Edge]:
    source, _, targets = word.partition("->")
    if not source:
        raise MixlensError(f"{word} needs a source: a head, an MLP or embed")
    for part in [EMBED] if source == "embed" else _parts(source, cfg):
        if part.neuron is not None:
            raise MixlensError(
                f"{word} names neurons, but edges leave whole MLPs: write {whole(part)}->{targets}, "
                f"or {source} for all their edges"
            )
        for target in inputs_named(targets):
            if depth(part) >= depth(target.part):
                raise MixlensError(
                    f"there is no edge {part}->{target}: an edge leads to a later layer"
                )
            yield Edge(part, target)
