"""Interventions in training, the weights that they act on, and the form in which runs store them."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self, get_args

from mixlens.errors import MixlensError, brief, require_choice, require_integer
from mixlens.models.forward.backend import PartKey
from mixlens.models.forward.patterns import PatternName
from mixlens.settings import plain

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


Steps = tuple[int, int | None] | None

ENDS = ("embed", "unembed")
_OPTIONS = {"freeze": (), "knockout": ("ablation", "seed", "draw"), "clamp": ("pattern",)}


def as_steps(steps: Any) -> Steps:
    """A checked range of steps. A file has no None, and writes `[start]` for a range without end."""
    if steps is None:
        return None
    if not isinstance(ends := plain(steps), list) or len(ends) not in (1, 2):
        raise MixlensError(f"steps must be (start, stop), such as (0, 500), not {steps!r:.60}")
    start, stop = ends[0], ends[1] if len(ends) == 2 else None
    require_integer("the start of steps", start, 0)
    if stop is not None:
        require_integer("the stop of steps", stop, start + 1)
    return start, stop


def require_no_steps(steps: Steps) -> None:
    if steps is not None:
        raise MixlensError("steps is for train(during=...): leave it out to apply this to a model")


@dataclass(frozen=True)
class Intervention:
    """A `Freeze`, a `Knockout` or a `Clamp` that training can do and a run can store."""

    kind: str
    parts: str
    start: int = 0
    stop: int | None = None
    pattern: PatternName = "uniform"
    ablation: str = "mean"
    seed: int = 0
    draw: int = 0

    @classmethod
    def parse(cls, value: Any) -> Self:
        """From one of the three values, or from a table such as `{"freeze": "mlp1"}`."""
        table = value.as_table() if hasattr(value, "as_table") else value
        kinds = [kind for kind in _OPTIONS if kind in table] if isinstance(table, Mapping) else []
        if len(kinds) != 1:
            raise MixlensError(
                f"{value!r:.60} can't be done in training: give a Freeze, a Knockout or a Clamp, "
                "or a table with one of the keys freeze, knockout and clamp"
            )
        [kind], options = kinds, {key: item for key, item in table.items() if item is not None}
        if not isinstance(text := options.pop(kind, ""), str):
            raise MixlensError(f'{kind} must name parts as text, such as "0.1 1.*", not {text!r}')
        parts = " ".join(text.lower().replace(",", " ").split())
        start, stop = as_steps(options.pop("steps", None)) or (0, None)
        if "at" in options:
            raise MixlensError(f"a {kind} in training acts at every position: leave out at")
        for key in options:
            require_choice(f"a key of a {kind}", key, ["steps", *_OPTIONS[kind]])
        return cls(kind, parts, start, stop, **options)

    def __post_init__(self) -> None:
        if self.parts in ("", "all but"):
            raise MixlensError(f"a {self.kind} names no parts: name at least one")
        if callable(self.pattern):
            raise MixlensError(
                "a run can't store a clamp whose pattern is a function: use one of "
                + ", ".join(get_args(PatternName))
            )
        require_choice("pattern", self.pattern, get_args(PatternName))
        if self.kind == "knockout" and self.ablation not in ("zero", "noise"):
            raise MixlensError(
                f"a knockout in training can't have the ablation {self.ablation!r}, as there is no "
                'fixed model to take means or donors from: give it the ablation "zero" or "noise"'
            )
        require_integer("seed", self.seed, 0)
        require_integer("draw", self.draw, 0)

    def stored(self) -> dict[str, Any]:
        """What `parse` reads, with the defaults written out. It suits both JSON and TOML."""
        steps = [self.start] if self.stop is None else [self.start, self.stop]
        options = {key: getattr(self, key) for key in _OPTIONS[self.kind]}
        return {self.kind: self.parts, **options, "steps": steps}

    def acts_in(self, step: int) -> bool:
        """Whether it acts in the update that leads to `step`."""
        return self.start < step and (self.stop is None or step <= self.stop)

    def keys(self, cfg: Any) -> set[PartKey]:
        """Its parts in a model with this config."""
        layers, others = range(cfg.n_layers), self.parts.startswith("all but ")
        known: dict[str, PartKey] = {f"{n}.{h}": (n, h) for n in layers for h in range(cfg.n_heads)}
        # In a knockout, "all but" means every other head.
        if self.kind == "freeze" or (self.kind == "knockout" and not others):
            known |= {f"mlp{n}": (n, None) for n in layers if not cfg.attn_only}
        if self.kind == "freeze":
            known |= {end: end for end in ENDS}
        named: set[PartKey] = set()
        for word in self.parts.removeprefix("all but ").split():
            form = re.escape(word).replace(r"\*", r"\d+")
            if not (keys := {key for name, key in known.items() if re.fullmatch(form, name)}):
                raise MixlensError(
                    f"{self.label()} can't take {word} in training: name some of {brief(known, 14)}"
                )
            named |= keys
        return set(known.values()) - named if others else named

    def label(self) -> str:
        how = {"clamp": f" to {self.pattern}", "knockout": f" by {self.ablation}"}
        return f"the {self.kind} of {self.parts}{how.get(self.kind, '')}"

    def __str__(self) -> str:
        until = "on" if self.stop is None else f"to {self.stop}"
        return f"{self.label()} from step {self.start} {until}"


def interventions(stored: Iterable[Any] | None) -> list[Intervention]:
    return [Intervention.parse(each) for each in stored or ()]


def forward_changes(during: Iterable[Intervention], step: int) -> tuple[Intervention, ...]:
    """The clamps and knockouts of the update that led to `step`; at step 0, of the first update."""
    return tuple(each for each in during if each.kind != "freeze" and each.acts_in(max(step, 1)))


def format_version(stored: Iterable[Any] | None) -> int:
    """A run that was clamped or knocked out has version 2: its weights alone aren't the model."""
    return 2 if any(each.kind != "freeze" for each in interventions(stored)) else 1
