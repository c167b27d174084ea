"""A knockout as a value, and repeating an analysis under knockouts."""

import re
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from types import SimpleNamespace
from typing import Any

import xarray as xr
from jaxtyping import Int
from torch import Tensor

from mixlens.errors import MixlensError
from mixlens.interp.calling import Caller
from mixlens.interp.inputs.batches import Data
from mixlens.interp.inputs.options import Draws, Seed
from mixlens.interp.inputs.parts import Parts, PartSet, named_sets
from mixlens.interp.inputs.positions import Positions
from mixlens.interp.interventions.cutting import Removal, removal_of
from mixlens.interp.interventions.edges import placed_sets, placed_text, resolve_placed
from mixlens.interp.interventions.experiment import Experiment, applied
from mixlens.interp.interventions.prompts import AblationOptions
from mixlens.interp.interventions.replacements import Ablation, UnpairedAblation
from mixlens.interp.interventions.values import Ablated, apply_to, frozen_positions
from mixlens.interp.results import stack
from mixlens.models.during import Steps, as_steps, require_no_steps
from mixlens.signatures import Checked
from mixlens.tasks.task import Batch, Predictor, Task

INTACT = "intact"


@dataclass(frozen=True)
class Knockout(Checked):
    """Replace the output of some heads (`z`, before `W_O`), MLPs and neurons. Attention's biases stay.

    Attributes:
        parts: such as "0.1 1.2 mlp1", "*.3" for that index in every layer, or "all but 0.1" for
            every other head. "0.1@9:13" is knocked out at those positions only. Neurons, after
            their activation function, are "mlp1.17" or "mlp1.0:16".
        ablation: what replaces the output, as in `ablate`. In training there is no fixed model to
            take a mean from, so `train(during=...)` needs "zero" or "noise".
        at: the positions that are knocked out, written as `positions` are. By default all.
        seed: keys noise and donors, together with `draw`, the sequence's row and the position.
        draw: which draw this is. Average metrics over draws, never logits.
        steps: (start, stop), for `train(during=...)`: it acts in the updates from step `start` to
            step `stop`. A `stop` of None is never reached. By default it acts in all.

    Example:
        >>> model, task = ml.circuits.induction_model(), ml.MarkovMixture(n_states=4, length=24)
        >>> without = ml.Knockout("1.0").apply(model, task)
        >>> without(torch.tensor([[0, 1, 2, 0]])).shape[:2]
        torch.Size([1, 4])
    """

    parts: PartSet
    _: KW_ONLY
    ablation: Ablation = "mean"
    at: Positions = None
    seed: Seed = 0
    draw: int = 0
    steps: Steps = None

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "parts", placed_text(self.parts))
        object.__setattr__(self, "at", frozen_positions(self.at))
        object.__setattr__(self, "steps", as_steps(self.steps))

    def as_table(self) -> dict[str, Any]:
        """As a study file and a run's record hold it."""
        options = "ablation", "at", "seed", "draw", "steps"
        return {"knockout": self.parts, **{name: getattr(self, name) for name in options}}

    def apply(
        self,
        model: Any,
        reference: Data | None = None,
        *,
        pad_token: int | None = None,
        bos: bool | None = None,
    ) -> Any:
        """A new predictor without these parts.

        Args:
            model: a model with heads, perhaps with interventions applied. It is left as it is. A
                `Series` or a `Sweep` gives another, which knocks out the parts of each checkpoint
                as it loads it, by default with the run's task as the reference.
            reference: the task, tokens or text that means and resampled outputs come from. Only
                "zero" and "noise" need none. For counterfactual ablation, the counterfactuals
                themselves, one for each prompt that the predictor will be given; or a task, which
                makes them for the prompts that analyses sample with `seed`.
            pad_token: padding to remove from the prompts; -1 for none. By default the tokenizer's
                own.
            bos: whether text gets the tokenizer's start token, and whether padded tokens keep one.
                By default as the tokenizer or the model does.
        """
        require_no_steps(self.steps)
        options = AblationOptions(
            ablation=self.ablation,
            reference=reference,
            pad_token=pad_token,
            bos=bos,
            seed=self.seed,
        )

        def edit(one: Any, task: Task | None) -> Predictor:
            removal = removal_of(resolve_placed(self.parts, Caller(one).backend.cfg), self.at)
            own = replace(options, reference=task) if reference is None else options
            return applied(one, removal, own, None, self.draw, repr(self))

        plain = reference is None and pad_token is None and bos is None
        return apply_to(model, edit, repr(self), cacheable=plain)


def require_parts(parts: Any) -> None:
    """Check the spelling of sets of parts and of their families, which needs no model."""
    listed = parts if isinstance(parts, list) else [parts]
    for spec in parts.values() if isinstance(parts, Mapping) else listed:
        if isinstance(spec, str) and re.fullmatch("[a-z-]+", spec):
            shape = SimpleNamespace(n_layers=1, n_heads=2, d_mlp=1, attn_only=False)
            named_sets(spec, shape, neurons=True)
        elif isinstance(spec, str):
            placed_text(spec)


@dataclass(frozen=True)
class KnockoutOptions(Checked):
    """The arguments by which an analysis is repeated under knockouts."""

    knockouts: Parts | None
    ablation: UnpairedAblation
    draws: Draws
    seed: Seed

    def __post_init__(self) -> None:
        super().__post_init__()
        require_parts(self.knockouts)

    def ablated(
        self, model: Any, reference: Batch, units: Int[Tensor, "row"] | None = None
    ) -> tuple[dict[str, Ablated], list[str]]:
        """The model as "intact", and then without each set of parts; and the ablation's warnings.

        `Replacements.values` explains `units`.
        """
        intact = {INTACT: Ablated(None, self.seed, [[model]])}
        if self.knockouts is None:
            return intact, []
        experiment, removals = self.experiment(model, reference, units)
        without = {name: experiment.ablated(each, units) for name, each in removals.items()}
        return intact | without, experiment.replacements.warnings()

    def experiment(
        self, model: Any, reference: Batch, units: Int[Tensor, "row"] | None = None
    ) -> tuple[Experiment, dict[str, Removal]]:
        """The experiment behind `ablated`, and its removals by name."""
        sets = placed_sets(self.knockouts, Caller(model).backend.cfg)
        if INTACT in sets:
            raise MixlensError(f"{INTACT!r} stands for the model itself: rename that set of parts")
        removals = {name: removal_of(parts) for name, parts in sets.items()}
        options = AblationOptions(ablation=self.ablation, draws=self.draws, seed=self.seed)
        return Experiment(model, options, reference, list(removals.values()), units=units), removals

    def each(
        self,
        model: Any,
        reference: Batch,
        analyse: Callable[[Ablated], xr.Dataset],
        units: Int[Tensor, "row"] | None = None,
    ) -> tuple[xr.Dataset, list[str]]:
        """The results, by `part` if there are knockouts, and the ablation's warnings."""
        models, notes = self.ablated(model, reference, units)
        results = {name: analyse(ablated) for name, ablated in models.items()}
        if self.knockouts is None:
            return results[INTACT], notes
        return stack(results, "part", list(results)), notes
