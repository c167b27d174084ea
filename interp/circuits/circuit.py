"""A circuit as a value."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

from mixlens.errors import MixlensError, first_line
from mixlens.interp.inputs.batches import Data
from mixlens.interp.inputs.options import DESCRIPTIONS
from mixlens.interp.inputs.parts import Part, PartSet, as_text, resolve
from mixlens.interp.interventions.cutting import Removal
from mixlens.interp.interventions.edges import Edge, Element, Graph, depth, in_order, inputs_named
from mixlens.interp.interventions.experiment import applied
from mixlens.interp.interventions.prompts import AblationOptions
from mixlens.interp.interventions.replacements import Ablation
from mixlens.interp.predictors.calling import Caller
from mixlens.signatures import documented
from mixlens.tasks.task import Predictor

_PART = re.compile(r"(\d+)\.(\d+)|mlp(\d+)")

CircuitLike: TypeAlias = "Circuit | str | Iterable[Any]"


@dataclass(frozen=True, init=False, repr=False)
class Circuit:
    """A set of heads, MLPs and edges. Running it ablates all else but the embedding.

    Write "0.1 1.2 mlp1" for parts, and "0.1->1.2.k 1.2->mlp1 mlp1->logits" for edges, which go into
    a head's q, k or v ("1.2" is all three), an MLP or the logits. A part stands for all the edges
    that leave it, so the two may be mixed. Circuits have `|`, `&`, `-`, `^`, `<=` and `in`.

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

    def __init__(self, elements: CircuitLike = "", *, model: Any = None) -> None:
        cfg = None if model is None else Caller(model).transformer.cfg
        named = set(elements_of(elements, cfg))
        parts = frozenset(element for element in named if isinstance(element, Part))
        edges = (e for e in named if isinstance(e, Edge) and e.source not in parts)
        object.__setattr__(self, "parts", parts)
        object.__setattr__(self, "edges", frozenset(edges))
        if cfg is not None:
            Graph(cfg).cut(named)

    @classmethod
    def full(cls, model: Any) -> "Circuit":
        """All heads and MLPs of a model.

        Args:
            model: a `HookedTransformer`.
        """
        return cls(Graph(Caller(model).transformer.cfg).parts)

    def as_edges(self, model: Any) -> "Circuit":
        """The same circuit, with each part written as the edges that leave it.

        Args:
            model: the `HookedTransformer` whose edges are meant.
        """
        graph = Graph(Caller(model).transformer.cfg)
        return Circuit(graph.edges(graph.cut(self)))

    @property
    def heads(self) -> list[Part]:
        """The heads whose output it uses."""
        sources = self.parts | {edge.source for edge in self.edges}
        return sorted(part for part in sources if part.head is not None)

    @documented(DESCRIPTIONS)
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
            model: a `HookedTransformer`, perhaps with a knockout applied.
            data: a task, a batch, tokens or text: the default reference. For counterfactual ablation,
                the prompts that the predictor will be given. A task gives those that analyses sample.
            seed: keys noise and donors, together with `draw`, the sequence's row and the position.
            draw: which draw this is. Average metrics over draws, never logits.
        """
        options = AblationOptions(
            ablation=ablation, reference=reference, pad_token=pad_token, bos=bos, seed=seed
        )
        graph = Graph(Caller(model).transformer.cfg)
        removal = Removal.of(graph, graph.outside(graph.cut([*self, *spared(keep, graph.cfg)])))
        name = f"{self!r:.200} with {ablation} ablation"
        return applied(model, removal, options, data, draw, name)

    def to_json(self) -> str:
        """`{"parts": [...], "edges": [...]}`, each in its text form."""
        parts, edges = (str(Circuit(group)).split() for group in (self.parts, self.edges))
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

    def __iter__(self) -> Iterator[Element]:
        elements: list[Element] = [*self.parts, *self.edges]
        return iter(sorted(elements, key=in_order))

    def __len__(self) -> int:
        return len(self.parts) + len(self.edges)

    def __contains__(self, elements: Any) -> bool:
        return Circuit(elements) <= self

    def _holds(self, element: Element) -> bool:
        if isinstance(element, Part):
            return element in self.parts
        return element in self.edges or element.source in self.parts

    def __le__(self, other: CircuitLike) -> bool:
        return all(map(Circuit(other)._holds, self))

    def __lt__(self, other: CircuitLike) -> bool:
        return self <= other and self != Circuit(other)

    def __or__(self, other: CircuitLike) -> "Circuit":
        return Circuit([self, other])

    def __and__(self, other: CircuitLike) -> "Circuit":
        other = Circuit(other)
        return Circuit([*filter(other._holds, self), *filter(self._holds, other)])

    def __sub__(self, other: CircuitLike) -> "Circuit":
        other = Circuit(other)
        for edge in (edge for edge in other.edges if edge.source in self.parts):
            raise MixlensError(
                f"which edges remain of {edge.source} without {edge} depends on the model: "
                "use as_edges(model) first"
            )
        return Circuit([element for element in self if not other._holds(element)])

    def __xor__(self, other: CircuitLike) -> "Circuit":
        return (self - other) | (Circuit(other) - self)

    def __str__(self) -> str:
        return " ".join(map(str, self))

    def __repr__(self) -> str:
        return f"Circuit({str(self)!r})"


def require_circuit(circuit: Any) -> None:
    """Check a circuit's text as far as no model is needed, which is unless it has wildcards."""
    if isinstance(circuit, str) and "*" not in circuit and "all" not in circuit.lower():
        Circuit(circuit)


def spared(keep: PartSet | None, cfg: Any) -> frozenset[Part]:
    if isinstance(keep, str) and keep == "mlps":
        keep = "" if cfg.attn_only else "mlp*"
    return resolve("" if keep is None else keep, cfg, all_has_mlps=True)


def elements_of(spec: Any, cfg: Any) -> Iterator[Element]:
    """The parts and edges that `spec` names. Wildcards need `cfg`."""
    if isinstance(spec, Part | Edge):
        yield spec
    elif isinstance(spec, str):
        words = re.sub(r"\s*->\s*", "->", spec.lower().replace(",", " ")).split()
        if words[:2] == ["all", "but"] and any("->" in word for word in words):
            raise MixlensError(
                '"all but" takes heads and MLPs, not edges: subtract those from '
                "Circuit.full(model).as_edges(model)"
            )
        yield from _parts(" ".join(word for word in words if "->" not in word), cfg)
        for word in (word for word in words if "->" in word):
            yield from _edges(word, cfg)
    elif isinstance(spec, Iterable):
        items = list(spec)
        if len(items) == 2 and all(hasattr(item, "__index__") for item in items):
            items = [as_text(items)]
        for item in items:
            yield from elements_of(item, cfg)
    else:
        as_text(spec)  # says why this is no part


def _parts(text: str, cfg: Any) -> Iterable[Part]:
    text = as_text(text)
    if cfg is not None:
        return resolve(text, cfg, all_has_mlps=True)
    if "*" in text or text.startswith("all"):
        raise MixlensError(f"what {text!r} holds depends on the model: give Circuit model=")
    named = _PART.findall(text)
    return [Part(int(mlp)) if mlp else Part(int(layer), int(head)) for layer, head, mlp in named]


def _edges(word: str, cfg: Any) -> Iterator[Edge]:
    source, _, targets = word.partition("->")
    if source in ("", "embed"):
        raise MixlensError(
            f"{word} needs a head or an MLP as its source: the embedding is never cut"
        )
    for part in _parts(source, cfg):
        for target in inputs_named(targets):
            if depth(part) >= depth(target.part):
                raise MixlensError(
                    f"there is no edge {part}->{target}: an edge leads to a later layer"
                )
            yield Edge(part, target)
