"""How much a metric changes when heads or MLPs are knocked out."""

from typing import Annotated, Any

import numpy as np
import xarray as xr
from annotated_types import Ge

from mixlens.interp.inputs.batches import (
    Data,
    Tokens,
    as_batch,
    describe_data,
    single_tokens,
    tokenised,
)
from mixlens.interp.inputs.options import (
    DRAWS,
    N_SEQUENCES,
    Count,
    Counterfactual,
    Draws,
    Seed,
    Sequences,
    Token,
)
from mixlens.interp.inputs.parts import Part, Parts, as_text, named_sets
from mixlens.interp.inputs.positions import Positions, describe, select
from mixlens.interp.interventions.experiment import Knockouts, reference_batch, tokenised_reference
from mixlens.interp.interventions.replacements import Ablation
from mixlens.interp.lifting.declaring import analysis
from mixlens.interp.lifting.lift import Analysis, Source, lift, task_or_default
from mixlens.interp.predictors.calling import Caller
from mixlens.interp.predictors.metrics import Metric, Scoring, scoring
from mixlens.interp.results.provenance import make_result
from mixlens.interp.results.timeline import lasting_from
from mixlens.interp.stats import bootstrap
from mixlens.tasks.task import Task

TOLERANCE = 0.05


@analysis()
def ablate(
    model: Source,
    data: Data | None = None,
    parts: Parts = "all",
    *,
    ablation: Ablation = "noise",
    metric: Metric = "loss",
    positions: Positions = None,
    at: Positions = None,
    labels: Tokens | None = None,
    answers: Tokens | None = None,
    reference: Data | Counterfactual | None = None,
    pad_token: Token | None = None,
    batch_size: Count | None = None,
    draws: Draws = DRAWS,
    tolerance: Annotated[float, Ge(0)] = TOLERANCE,
    n_sequences: Sequences = N_SEQUENCES,
    seed: Seed = 0,
) -> xr.Dataset:
    """Knock out each set of heads and MLPs in turn: `effect[part]` = metric after − before.

    Args:
        data: a task, a batch, tokens, or text for a model with a tokenizer.
        parts: a list of sets such as "0.1 mlp1", or a mapping from names to sets. A list may hold
            the families "heads", "mlps", "all" (both), "layers", "indices" (each head index in
            every layer), "all-but-one", "all-but-one-index" and "pairs".
        ablation: as in `Knockout`.
        metric: "loss"; "kl" from the intact model; "kl_truth" from the generating component;
            "accuracy"; "logit_diff"; or a function from logits `[n, vocab]` and targets `[n]` to `[n]`.
        positions: the positions that are scored. By default all, and for "logit_diff" the last.
        at: the positions at which the knockout acts; by default all.
        labels: `[batch, pos]`, or `[batch]` with one position, in place of the next tokens.
        answers: the right and the wrong token, `[2]` or `[batch, 2]`.
        reference: where means and donors come from; by default `data`. For "counterfactual", one
            prompt for each prompt, or the task's own "component" or "shuffled".
        pad_token: is removed from the prompts wherever it stands.
        batch_size: prompts at a time; by default to a memory budget. It changes no result.
        draws: of noise or donors, over which the metric is averaged.
        tolerance: the harm, in the metric's units, that a part must be sure to do to be `necessary`.

    Returns:
        `effect[part]`, `baseline`, `effect_by_prompt[part, prompt]`, `baseline_by_prompt[prompt]` and
        `necessary[part]`. Pairs have `interaction`, their effect less those of their two parts. A
        series has `necessary_from[part]`, the step from which a part stays necessary.
    """
    data, answers = tokenised(data, model), single_tokens(answers, model)
    reference = tokenised_reference(ablation, reference, model)

    def prepare(own: Task | None) -> Analysis:
        source = task_or_default(data, own, "data")
        options: dict[str, Any] = {"n_sequences": n_sequences, "seed": seed, "pad_token": pad_token}
        batch = as_batch(source, labels=labels, positions=positions, task=own, **options)
        donors = reference_batch(ablation, reference, batch, batch.task, **options)
        scored, _ = scoring(metric, batch, positions, answers), select(at, batch.mask, "at")
        settings = {
            **{"data": describe_data(source, batch), "reference": describe_data(reference, donors)},
            **{"ablation": ablation, "metric": scored.name, "draws": draws, "seed": seed},
            **{"positions": describe(positions), "at": describe(at), "answers": describe(answers)},
            "tolerance": tolerance,
        }

        def analyse(predictor: Any) -> xr.Dataset:
            caller = Caller(predictor)
            sets = named_sets(parts, caller.transformer.cfg)
            pairs = [found for found in sets.values() if len(found) == 2]
            singles = [frozenset([part]) for pair in pairs for part in pair]
            every = list(dict.fromkeys([*sets.values(), *singles]))
            sweep = Knockouts.of(caller, every, ablation, donors, at=at, draws=draws, seed=seed)
            before, change = (x.numpy() for x in sweep.sums(batch, scored, batch_size))
            changes = dict(zip(every, change.T, strict=True))
            variables = _effects(list(sets.values()), before, changes, scored, tolerance, seed)
            coords = {"part": list(sets), "prompt": np.arange(len(batch))}
            record = settings | {"parts": {name: as_text(found) for name, found in sets.items()}}
            notes = sweep.replacements.warnings()
            return make_result("ablate", variables, coords, settings=record, warnings=notes)

        return analyse

    result = lift(model, prepare)
    if "step" in result.dims:
        result["necessary_from"] = lasting_from(result["necessary"], result["effect"].notnull())
    return result


def _effects(
    sets: list[frozenset[Part]],
    before: bootstrap.Array,
    changes: dict[frozenset[Part], bootstrap.Array],
    metric: Scoring,
    tolerance: float,
    seed: int,
) -> dict[str, Any]:
    sizes = metric.chosen.sum(dim=1).numpy()
    sums = np.stack([changes[parts] for parts in sets], axis=1)
    effect = bootstrap.mean(sums, sizes, seed=seed)
    variables = effect.variables("effect", ["part"])
    variables |= bootstrap.mean(before, sizes, seed=seed).variables("baseline")
    rises, falls = effect.low > tolerance, effect.high < -tolerance
    variables["necessary"] = "part", {1: rises, -1: falls, 0: rises | falls}[metric.harm]
    if any(len(parts) == 2 for parts in sets):
        alone = [
            sum(changes[frozenset([part])] for part in parts)
            if len(parts) == 2
            else before * np.nan
            for parts in sets
        ]
        interaction = bootstrap.mean(sums - np.stack(alone, axis=1), sizes, seed=seed)
        variables |= interaction.variables("interaction", ["part"])
    per_position = np.where(sizes > 0, 1 / sizes.clip(min=1), np.nan)
    variables["effect_by_prompt"] = ("part", "prompt"), sums.T * per_position
    variables["baseline_by_prompt"] = "prompt", before * per_position
    return variables


@analysis(options_of=ablate)
def knockout(model: Source, data: Data | None = None, **options: Any) -> xr.Dataset:
    """`ablate` for every head, as `effect[layer, head]`. It takes the options of `ablate`."""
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
