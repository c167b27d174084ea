"""Heads, MLPs and neurons, and the text that names sets of them."""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mixlens.errors import MixlensError
from mixlens.models.during import ENDS
from mixlens.models.forward.backend import Site, has_mlp, heads_in

MAX_SETS = 20_000


@dataclass(frozen=True)
class Part:
    """One head of a layer, or with `head` None the layer's MLP, or one `neuron` of that."""

    layer: int
    head: int | None = None
    neuron: int | None = None

    @property
    def site(self) -> Site:
        if self.neuron is not None:
            return Site("post", self.layer)
        return Site("mlp_out" if self.head is None else "z", self.layer)

    @property
    def index(self) -> int | None:
        """Its place at its site, along the axis after the positions. A whole MLP has none."""
        return self.head if self.neuron is None else self.neuron

    def __lt__(self, other: "Part") -> bool:
        """In the order of the forward pass."""
        first, second = (
            (p.layer, p.head is None, p.index is None, p.index or 0) for p in (self, other)
        )
        return first < second

    def __str__(self) -> str:
        index = "" if self.index is None else f".{self.index}"
        return f"mlp{self.layer}{index}" if self.head is None else f"{self.layer}{index}"


PartSet = str | tuple[int, int] | Iterable[Any]
"""Text such as "0.1 1.2 mlp1", "*.3" (that index in every layer), "1.*", "mlp*" or "all but 0.1"
(every other head); or a pair (layer, head); or a list of these. A knockout also takes neurons:
"mlp1.17", "mlp1.0:16" (0 to 15) or "mlp1.*"."""

Parts = str | Sequence[str] | Mapping[str, str] | Iterable[Any]
"""Several sets: one set, a family's name such as "heads", a list of either, or sets by name."""

_WORD = re.compile(
    r"(?P<layer>\d+|\*)\.(?P<head>\d+|\*)|mlp(?P<mlp>\d+|\*)(?:\.(?P<neurons>\d+:\d+|\d+|\*))?"
)
_ALL_BUT = "all but "


def heads(cfg: Any) -> list[Part]:
    return [
        Part(layer, head) for layer in range(cfg.n_layers) for head in range(heads_in(cfg, layer))
    ]


def mlps(cfg: Any) -> list[Part]:
    return [Part(layer) for layer in range(cfg.n_layers) if has_mlp(cfg, layer)]


def on_grid(cfg: Any, values: Iterable[int], *, of_mlps: bool = False) -> np.ndarray:
    """A value for each of `heads` as `[layer, head]`, or for each of `mlps`. -1 is no such part."""
    grid = np.full((cfg.n_layers,) if of_mlps else (cfg.n_layers, cfg.n_heads), -1)
    for part, value in zip(mlps(cfg) if of_mlps else heads(cfg), values, strict=True):
        grid[(part.layer,) if of_mlps else (part.layer, part.head)] = value
    return grid


def without_gaps(variables: Mapping[str, Any], grid: np.ndarray) -> dict[str, Any]:
    """Variables `(dims, values)` that were read at `on_grid`, blank where there is no part."""
    if (grid >= 0).all():
        return dict(variables)
    blanked = {}
    for name, (dims, values) in variables.items():
        copy = np.array(values)
        copy[grid < 0] = {"b": False, "f": np.nan}.get(copy.dtype.kind, "")
        blanked[name] = dims, copy
    return blanked


def is_pair(spec: object) -> bool:
    return isinstance(spec, tuple | list) and len(spec) == 2 and all(map(_is_index, spec))


def _is_index(value: object) -> bool:
    return hasattr(value, "__index__") and not getattr(value, "ndim", 0)


def as_text(spec: Any) -> str:
    """One set of parts in its text form, checked for all that doesn't depend on a model."""
    if is_pair(spec):
        spec = f"{int(spec[0])}.{int(spec[1])}"
    elif isinstance(spec, Iterable) and not isinstance(spec, str):
        texts = list(map(as_text, sorted(spec) if isinstance(spec, set | frozenset) else spec))
        if len(texts) > 1 and any(text.startswith(_ALL_BUT) for text in texts):
            raise MixlensError(
                f'"all but" can\'t be joined with other parts, as in {texts!r:.80}: write one text, '
                'such as "all but 0.1 0.2"'
            )
        spec = " ".join(texts)
    elif not isinstance(spec, str | Part):
        # As a number, head 1.10 would be head 1.1.
        raise MixlensError(f'{spec!r} doesn\'t name a part: write a head as text, "layer.head"')
    text = " ".join(str(spec).lower().replace(",", " ").split())
    for word in text.removeprefix(_ALL_BUT).split():
        if not _WORD.fullmatch(word):
            raise MixlensError(
                f"{word!r} doesn't name a part: write 0.1 for layer 0's head 1, *.1 for that "
                "index in every layer, or mlp0 (its neurons are mlp0.17 or mlp0.0:16)"
            )
    return text


def split_ends(spec: Any) -> tuple[list[str], Any]:
    """Which of "embed" and "unembed" a set names, and the rest of it, which is not yet checked."""
    if isinstance(spec, str):
        words = spec.lower().replace(",", " ").split()
        return [end for end in ENDS if end in words], " ".join(w for w in words if w not in ENDS)
    if not isinstance(spec, list | tuple | set | frozenset) or is_pair(spec):
        return [], spec
    items = [split_ends(item) for item in spec]
    rest = [other for _, other in items if not isinstance(other, str) or other]
    ends = [end for end in ENDS if any(end in named for named, _ in items)]
    return ends, sorted(rest, key=str) if isinstance(spec, set | frozenset) else rest


def require_no_neurons(text: str) -> None:
    for match in _WORD.finditer(text):
        if match["neurons"]:
            raise MixlensError(
                f"{match[0]} names neurons, which can't be grafted, kept, changed in training or "
                f'named after "all but": name the whole mlp{match["mlp"]} here'
            )


def resolve(
    spec: PartSet, cfg: Any, *, all_has_mlps: bool = False, neurons: bool = False
) -> frozenset[Part]:
    """The parts of one set in a model with this config.

    In a knockout "all but" ranges over the heads. In what is kept, as in a circuit, `all_has_mlps`.
    Only a caller that can handle `neurons` gets any.
    """
    text, parts = as_text(spec), set()
    if not neurons or text.startswith(_ALL_BUT):
        require_no_neurons(text)
    for match in _WORD.finditer(text):
        layers = _range(match["layer"] or match["mlp"], cfg.n_layers, match[0], "layers")
        kind, count = ("MLP", has_mlp) if match["mlp"] else ("attention", heads_in)
        if match["mlp"] and cfg.attn_only:
            reason = getattr(cfg, "no_mlps", "") or "this model is attention only"
            raise MixlensError(f"there is no {match[0]}: {reason}")
        layers = [layer for layer in layers if count(cfg, layer)]
        if not layers:
            raise MixlensError(f"there is no {match[0]}: that layer has no {kind}")
        if match["neurons"] and cfg.d_mlp is None:
            raise MixlensError(
                f"there is no {match[0]}: this model's MLPs don't all end in one linear layer of the "
                "same width, so name whole MLPs"
            )
        for layer in layers:
            if match["neurons"]:
                neurons_named = _range(match["neurons"], cfg.d_mlp, match[0], "neurons")
                parts |= {Part(layer, neuron=neuron) for neuron in neurons_named}
            elif match["mlp"]:
                parts.add(Part(layer))
            else:
                named = _range(match["head"], heads_in(cfg, layer), match[0], "heads")
                parts |= {Part(layer, head) for head in named}
    if not text.startswith(_ALL_BUT):
        return frozenset(parts)
    other_mlps = [part for part in mlps(cfg) if part not in parts]
    if not all_has_mlps and 0 < len(other_mlps) < len(mlps(cfg)):
        raise MixlensError(
            f'{text!r} names an MLP, but in a knockout "all but" means every other head: list the '
            f'parts to knock out, such as "*.* {other_mlps[0]}" for all heads and that MLP'
        )
    return frozenset(heads(cfg) + other_mlps if all_has_mlps else heads(cfg)) - parts


def _range(word: str, count: int, part: str, unit: str) -> Iterable[int]:
    first, _, stop = f"0:{count}".partition(":") if word == "*" else word.partition(":")
    chosen = range(int(first), int(stop or int(first) + 1))
    if not chosen:
        raise MixlensError(f"{part} is empty: a range such as 0:16 stops before its second number")
    if chosen.stop > count:
        raise MixlensError(f"there is no {part}: the model has {count} {unit} (0 to {count - 1})")
    return chosen


def _family(name: str, cfg: Any) -> Iterable[str] | None:
    indices = [f"*.{head}" for head in range(cfg.n_heads)]
    with_mlps = mlps(cfg) or [Part(0)]  # for which `resolve` says why there is none
    return {
        "heads": map(str, heads(cfg)),
        "mlps": map(str, with_mlps),
        "neurons": (f"{mlp}.{n}" for mlp in with_mlps for n in range(cfg.d_mlp or 1)),
        "all": map(str, sorted(heads(cfg) + mlps(cfg))),
        "layers": (f"{layer}.*" for layer in range(cfg.n_layers) if heads_in(cfg, layer)),
        "indices": indices,
        "all-but-one": (f"{_ALL_BUT}{head}" for head in heads(cfg)),
        "all-but-one-index": (f"{_ALL_BUT}{index}" for index in indices),
        "pairs": (f"{a} {b}" for a, b in itertools.combinations(heads(cfg), 2)),
    }.get(name)


def named_sets(parts: Any, cfg: Any, *, neurons: bool = False) -> dict[str, frozenset[Part]]:
    """Sets of parts by label, from one set, a family's name, a list of either, or a mapping."""
    if isinstance(parts, Mapping):
        labelled = {str(name): as_text(spec) for name, spec in parts.items()}
    else:
        single = isinstance(parts, str) or is_pair(parts) or not isinstance(parts, Iterable)
        labelled = {}
        for spec in [parts] if single else parts:
            family = _family(spec, cfg) if isinstance(spec, str) else None
            texts = [as_text(spec)] if family is None else itertools.islice(family, MAX_SETS + 1)
            labelled |= {text: text for text in texts}
    if not labelled:
        raise MixlensError("there are no parts to knock out: name at least one")
    if len(labelled) > MAX_SETS:
        raise MixlensError(f"parts has more than the limit of {MAX_SETS:,} sets: name fewer")
    return {label: resolve(text, cfg, neurons=neurons) for label, text in labelled.items()}
