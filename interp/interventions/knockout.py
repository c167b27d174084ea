"""A knockout as a value, and the predictor that comes of applying it."""

import warnings
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import xarray as xr

from mixlens.errors import MixlensError, MixlensWarning, require_choice, require_integer
from mixlens.interp.inputs.batches import Data, as_batch, tokenised
from mixlens.interp.inputs.parts import Part, PartSet, as_text, named_sets, resolve
from mixlens.interp.inputs.positions import Positions, describe
from mixlens.interp.interventions.replacements import (
    ABLATIONS,
    RANDOM,
    UNPAIRED,
    Ablation,
    Replacements,
    acting_positions,
    replace_parts,
)
from mixlens.interp.predictors.calling import Caller, Chunk, LayeredModel
from mixlens.interp.results.joining import stack
from mixlens.models.forward.sites import Edits
from mixlens.seeds import derive_seed
from mixlens.tasks.task import Batch, Predictor


@dataclass(frozen=True)
class Knockout:
    """Replace the output of some heads (`z`, before `W_O`) and MLPs. Biases of attention stay.

    Attributes:
        parts: such as "0.1 1.2 mlp1", "*.3" for that index in every layer, or "all but 0.1".
        ablation: "noise" is N(0, 1); "zero"; "mean" is per position over the reference; "resample"
            takes another sequence of the reference, "counterfactual" the one in the same row.
        at: the positions at which it acts; by default all.
        seed: keys noise and donors, together with `draw`, the sequence's row and the position.
        draw: which draw this is. Average metrics over draws, never logits.
    """

    parts: PartSet
    _: KW_ONLY
    ablation: Ablation = "noise"
    at: Positions = None
    seed: int = 0
    draw: int = 0

    def __post_init__(self) -> None:
        require_choice("ablation", self.ablation, ABLATIONS)
        require_integer("seed", self.seed, 0)
        require_integer("draw", self.draw, 0)
        object.__setattr__(self, "parts", as_text(self.parts))
        object.__setattr__(self, "at", _frozen(describe(self.at)))

    def apply(
        self, model: Any, reference: Data | None = None, *, pad_token: int | None = None
    ) -> Predictor:
        """A new predictor; `model` is left as it is. Means and donors come from `reference`."""
        caller = Caller(model)
        parts = resolve(self.parts, caller.transformer.cfg)
        batch = None
        if reference is not None:
            seed = derive_seed(self.seed, "reference")
            batch = as_batch(tokenised(reference, model), seed=seed, pad_token=pad_token)
        sites = [part.site for part in parts]
        replacements = Replacements(caller, self.ablation, batch, sites, self.seed)
        for message in replacements.warnings():
            warnings.warn(message, MixlensWarning, stacklevel=2)
        return KnockedOut(model, parts, replacements, self.at, self.draw, repr(self))


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


class KnockedOut(LayeredModel):
    """A model, itself perhaps edited, without some parts. Many may share one `Replacements`."""

    def __init__(
        self,
        base: Any,
        parts: frozenset[Part],
        replacements: Replacements,
        at: Positions = None,
        draw: int = 0,
        name: str | None = None,
    ) -> None:
        described = f"Knockout({as_text(parts)!r}, ablation={replacements.ablation!r})"
        super().__init__(base, name or described)
        self._parts, self.replacements, self.at, self._draw = parts, replacements, at, draw

    def own_edits(self, chunk: Chunk) -> Edits:
        values = self.replacements.values(chunk, self._draw)
        return replace_parts(self._parts, values, acting_positions(self.at, chunk))


INTACT = "intact"


def knocked_out(
    model: Any, parts: Any, ablation: str, reference: Batch | None, *, draws: int, seed: int
) -> dict[str, list[Predictor]]:
    """The model as "intact", and then without each set of `parts`: a predictor for each draw."""
    if parts is None:
        return {INTACT: [model]}
    require_integer("draws", draws, 1)
    caller = Caller(model)
    sets = named_sets(parts, caller.transformer.cfg)
    if INTACT in sets:
        raise MixlensError(f"{INTACT!r} stands for the model itself: rename that set of parts")
    sites = [part.site for found in sets.values() for part in found]
    shared = Replacements(caller, ablation, reference, sites, seed)
    each = range(draws if ablation in RANDOM else 1)
    return {INTACT: [model]} | {
        name: [KnockedOut(model, found, shared, draw=draw) for draw in each]
        for name, found in sets.items()
    }


@dataclass(frozen=True)
class KnockoutOptions:
    """The arguments by which an analysis is repeated under knockouts."""

    knockouts: Any
    ablation: str
    draws: int
    seed: int

    def __post_init__(self) -> None:
        # An analysis gives its own prompts as the reference, which makes no counterfactuals.
        require_choice("ablation", self.ablation, UNPAIRED)

    @property
    def settings(self) -> dict[str, Any]:
        return {"seed": self.seed} if self.knockouts is None else dict(vars(self))

    def each(
        self, model: Any, reference: Batch, analyse: Callable[[list[Predictor]], xr.Dataset]
    ) -> xr.Dataset:
        """`analyse` gets a predictor for each draw. Knockouts add the dimension `part`."""
        options = {"draws": self.draws, "seed": self.seed}
        predictors = knocked_out(model, self.knockouts, self.ablation, reference, **options)
        results = {name: analyse(draws) for name, draws in predictors.items()}
        return results[INTACT] if self.knockouts is None else stack(results, "part", list(results))
