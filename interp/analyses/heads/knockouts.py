"""How much a metric changes when heads or MLPs are knocked out."""

from typing import Annotated, Any

import numpy as np
import xarray as xr
from annotated_types import Ge

from mixlens.interp.analyses.heads.breakdown import Breakdown, ByPosition
from mixlens.interp.inputs.batches import Data, Tokens, tokenised
from mixlens.interp.inputs.parts import Parts
from mixlens.interp.inputs.positions import Positions, select
from mixlens.interp.interventions.cutting import removal_of
from mixlens.interp.interventions.experiment import Experiment
from mixlens.interp.interventions.knockout import require_parts
from mixlens.interp.interventions.placed import placed_sets, text_of
from mixlens.interp.interventions.prompts import AblationOptions
from mixlens.interp.lifting.declaring import analysis
from mixlens.interp.lifting.lift import Analysis, Source, lift
from mixlens.interp.predictors.calling import Caller
from mixlens.interp.predictors.metrics import Scoring
from mixlens.interp.results.provenance import make_result
from mixlens.interp.results.timeline import lasting_from
from mixlens.interp.stats import bootstrap
from mixlens.tasks.task import Task

TOLERANCE = 0.05


@analysis(options_of=AblationOptions, without=["keep"])
def ablate(
    model: Source,
    data: Data | None = None,
    parts: Parts = "all",
    *,
    at: Positions = None,
    by_position: ByPosition | None = None,
    groups: Tokens | None = None,
    tolerance: Annotated[float, Ge(0)] = TOLERANCE,
    **options: Any,
) -> xr.Dataset:
    """Knock out each set of heads and MLPs in turn: `effect[part]` = metric after − before.

    The metric is by default "loss", and with `answers` "logit_diff".

    Args:
        positions: the positions that are scored, such as "9:13", -1 or "50%:". By default all, and
            for "logit_diff" the last.
        by_position: also give the effect on each "scored" position, which takes no further pass; or
            the effect of a knockout at each single "ablated" position within `at`; or "both".
            Positions count from each prompt's end if `positions`, or `at`, does.
        groups: a label for each prompt, to give the effects within each group too.
        tolerance: the harm, in the metric's units, that a part must be sure to do to be `necessary`.

    Returns:
        `effect[part]`, `baseline`, `effect_by_prompt[part, prompt]`, `baseline_by_prompt[prompt]` and
        `necessary[part]`. Pairs have `interaction`, their effect less those of their two parts. A
        series has `necessary_from[part]`, the step from which a part stays necessary. The options add
        `effect_by_position[part, position]`, `effect_by_ablated_position[part, at]`, and
        `effect_by_group[part, group]` with `baseline_by_group` and `n_prompts`. With `groups`, the
        effects by position have the dimension `group` too.

    Example:
        >>> model, task = ml.circuits.induction_model(), ml.MarkovMixture(n_states=4, length=24)
        >>> result = ml.ablate(model, task, ["0.0", "0.0 1.0"], n_sequences=16)
        >>> result["effect"].dims
        ('part',)
    """
    require_parts(parts)
    setup = AblationOptions(**options).tokenised(model)
    data = tokenised(data, model)

    def prepare(own: Task | None) -> Analysis:
        prompts = setup.prompts(data, own, "loss")
        batch, scored, settings = prompts.batch, prompts.scoring, prompts.settings
        select(at, batch.mask, "at")  # checks the positions
        breakdown = Breakdown(prompts, at, by_position, groups)

        def analyse(predictor: Any) -> xr.Dataset:
            sets = placed_sets(parts, Caller(predictor).backend.cfg)
            singles = [frozenset([p]) for pair in sets.values() if len(pair) == 2 for p in pair]
            every = list(dict.fromkeys([*sets.values(), *singles]))
            removals = [removal_of(each, at) for each in every]
            experiment = Experiment(predictor, setup, prompts.reference, removals)
            places = {each: place for place, each in enumerate(every)}
            shown = [places[each] for each in sets.values()]
            before, change, more = breakdown.run(experiment, removals, shown)
            changes = dict(zip(every, np.moveaxis(change, 2, 0), strict=True))
            variables = _effects([*sets.values()], before, changes, scored, tolerance, experiment)
            coords = {"part": list(sets), "prompt": np.arange(len(batch))} | breakdown.coords
            record = (
                settings
                | breakdown.settings
                | {"parts": {name: text_of(each) for name, each in sets.items()}}
            )
            notes = experiment.replacements.warnings() + breakdown.warnings
            return make_result("ablate", variables | more, coords, settings=record, warnings=notes)

        return analyse

    result = lift(model, prepare)
    if "step" in result.dims:
        result["necessary_from"] = lasting_from(result["necessary"], result["effect"].notnull())
    return result


def _effects(
    sets: list[frozenset[Any]],
    before: bootstrap.Array,
    changes: dict[frozenset[Any], bootstrap.Array],
    metric: Scoring,
    tolerance: float,
    experiment: Experiment,
) -> dict[str, Any]:
    """Each of the `changes` is `[prompt, repeat]`."""
    sizes, seed = metric.chosen.sum(dim=1).numpy(), experiment.options.seed
    sums = np.stack([changes[parts] for parts in sets], axis=2)
    effect = experiment.mean(sums, sizes)
    variables = effect.variables("effect", ["part"])
    variables |= bootstrap.mean(before, sizes, seed=seed).variables("baseline")
    rises, falls = effect.low > tolerance, effect.high < -tolerance
    variables["necessary"] = "part", {1: rises, -1: falls, 0: rises | falls}[metric.harm]
    if any(len(parts) == 2 for parts in sets):
        unpaired = sums[..., 0] * np.nan
        alone = [
            sum(changes[frozenset([part])] for part in parts) if len(parts) == 2 else unpaired
            for parts in sets
        ]
        interaction = experiment.mean(sums - np.stack(alone, axis=2), sizes)
        variables |= interaction.variables("interaction", ["part"])
    per_position = np.where(sizes > 0, 1 / sizes.clip(min=1), np.nan)
    variables["effect_by_prompt"] = ("part", "prompt"), sums[:, 0].T * per_position
    variables["baseline_by_prompt"] = "prompt", before * per_position
    return variables


@analysis(options_of=ablate)
def knockout(model: Source, data: Data | None = None, **options: Any) -> xr.Dataset:
    """Knock out each attention head in turn, and measure how much the metric changes.

    The metric is by default "loss", and with `answers` "logit_diff".

    Returns:
        `effect[layer, head]`, the metric after − before, with a 95% interval; `necessary[layer, head]`;
        `baseline`; and the other variables of `ablate`, with `layer` and `head` in place of `part`.

    Example:
        >>> model, task = ml.circuits.induction_model(), ml.MarkovMixture(n_states=4, length=24)
        >>> ml.knockout(model, task, n_sequences=16)["effect"].dims
        ('layer', 'head')
    """
    return by_head(ablate(model, data, "heads", **options))


def by_head(result: xr.Dataset) -> xr.Dataset:
    """The dimension `part` of single heads, as `layer` and `head` in its place."""
    places = np.array([str(name).split(".") for name in result["part"].values], dtype=int)
    layers, heads = (np.arange(column.max() + 1) for column in places.T)
    names = [[f"{layer}.{head}" for head in heads] for layer in layers]
    fill = {name: False for name, array in result.items() if array.dtype == bool}
    result = result.reindex(part=np.ravel(names), fill_value=fill)
    grid = xr.DataArray(names, {"layer": layers, "head": heads})
    return result.sel(part=grid).drop_vars("part")
