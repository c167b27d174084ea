"""Which heads serve which component of a mixture."""

from functools import partial
from typing import Any, Final, Literal

import numpy as np
import xarray as xr

from mixlens.errors import MixlensError, brief
from mixlens.interp import bootstrap
from mixlens.interp.analyses.component_scores import N_PROMPTS, Components, ComponentScores
from mixlens.interp.analyses.grammar import (
    THRESHOLD,
    Rule,
    Threshold,
    grammar_accuracy,
    select_runs,
)
from mixlens.interp.axes import lasting_from
from mixlens.interp.bootstrap import Array
from mixlens.interp.declaring import analysis
from mixlens.interp.groups import Intervals
from mixlens.interp.inputs.options import DRAWS, Draws, Seed, SeveralSequences, Share
from mixlens.interp.inputs.parts import Parts
from mixlens.interp.inputs.positions import Positions
from mixlens.interp.interventions.knockout import INTACT, KnockoutOptions
from mixlens.interp.interventions.replacements import UnpairedAblation
from mixlens.interp.lift import Analysis, Source, lift, task_or_default
from mixlens.interp.results import combine, make_result, provenance, stack, with_provenance
from mixlens.models.series import Series
from mixlens.models.sweep import Point, Sweep
from mixlens.seeds import stream
from mixlens.tasks.task import Task

MARGIN = 0.1
MIN_HEADROOM = 0.02
_ALPHA = 1 - bootstrap.LEVEL
_SHUFFLES = 999


@analysis()
def specialization(
    model: Source,
    task: Task | None = None,
    *,
    parts: Parts = "heads",
    ablation: UnpairedAblation = "mean",
    score: Literal["grammar", "kl"] | None = None,
    components: Components = None,
    positions: Positions = None,
    draws: Draws = DRAWS,
    margin: Share = MARGIN,
    n_sequences: SeveralSequences | None = None,
    seed: Seed = 0,
) -> xr.Dataset:
    """Knock out each head, and score what is left against each component of the task.

    A part's `harm` to a component is (intact − score) / (intact − floor), cut off at ±1, where the
    floor is the score of knowing nothing. Its `selectivity` for a component is that harm less the
    mean harm to the others, and its `specialization` the greatest selectivity: 0 for a part that
    serves all alike, and 1 for one without which a single component is lost.

    Args:
        model: a model with heads, perhaps with interventions applied; or a `Series` or a `Sweep`,
            which add the dimension `step` and the sweep's axes.
        task: the task that the model was trained on. A series or a sweep knows its own.
        parts: the sets of heads and MLPs, as in `ablate`. "indices" is the paper's: each head index
            in every layer.
        ablation: what replaces a part's output, as in `ablate`, but not a counterfactual.
        score: "grammar" is the share of OOD prompts whose greedy completion obeys a component's
            rules. "kl", the default for a task without grammars, is exp(−KL(truth ‖ model)) on each
            component's own sequences, with KL averaged over `positions`.
        components: some of the task's, by name or index; by default all.
        positions: the positions that are scored, such as "9:13", -1, "3,5" or "50%:", or a list for
            each prompt, as [[4], [6]]. By default all.
        draws: how many draws of noise or of resampled outputs are averaged.
        margin: the least harm and selectivity of a part that is called specialized.
        n_sequences: the OOD prompts, or the sequences of each component. By default 64, or as
            few as 20 where all would have over 786,432 tokens. Past 1,048,576 tokens, unless you
            name `components`, only the likeliest are scored, and a warning says so.
        seed: seeds the sampled data, any noise, and the resampling behind the intervals.

    Returns:
        By `[part, component]`, with the part "intact" first: `score`; `barycentric`, the scores
        divided by their sum, NaN where all are 0; `harm`; `selectivity`. By `[part]`: `total`, the
        mean score; `specialization`; `null`, its 95th percentile when each sequence's components are
        shuffled; `p_value`, with Holm's correction for the number of parts; `specialized`; and
        `serves`, the components that it is specialized for. A series has `specialized_from[part]`.

    Example:
        >>> model, task = ml.circuits.induction_model(), ml.MarkovMixture(n_states=4, length=24)
        >>> ml.specialization(model, task, components=[0, 1], n_sequences=8)["harm"].dims
        ('part', 'component')
    """
    if parts is None:
        raise MixlensError('there are no parts to knock out: name some, such as "heads"')
    knockouts = KnockoutOptions(parts, ablation, draws, seed)

    def prepare(own: Task | None) -> Analysis:
        scoring = ComponentScores(
            task_or_default(task, own),
            score=score,
            components=components,
            positions=positions,
            ablation=ablation,
            n_sequences=n_sequences,
            seed=seed,
        )
        names = scoring.names
        if len(names) < 2:
            raise MixlensError(f"specialization compares components, but there is only {names[0]}")

        def analyse(predictor: Any) -> xr.Dataset:
            experiment, removals = knockouts.experiment(predictor, scoring.reference, scoring.units)
            scores = list(scoring.under(experiment, list(removals.values())))
            variables, notes = _summary(scores, scoring.floor, names, margin, experiment.intervals)
            notes += experiment.replacements.warnings()
            if scoring.left_out:
                notes.append(
                    f"only the {len(names)} likeliest of {len(names) + scoring.left_out:,} components "
                    "are scored, since all would take too long: name others in components"
                )
            coords, record = {"part": [INTACT, *removals], "component": names}, scoring.settings
            return make_result("specialization", variables, coords, settings=record, warnings=notes)

        return analyse

    result = lift(model, prepare)
    if "step" in result.dims:
        result["specialized_from"] = lasting_from(result["specialized"], result["total"].notnull())
    return result


def selectivity(harm: Array) -> Array:
    """Each component's harm less the mean harm to the others, over the last axis."""
    harm, n = harm.clip(-1, 1), harm.shape[-1]
    excess: Array = harm - (harm.sum(axis=-1, keepdims=True) - harm) / max(1, n - 1)
    return excess


def _summary(
    repeats: list[Array], floor: Array, names: list[str], margin: float, intervals: Intervals
) -> tuple[dict[str, Any], list[str]]:
    """Each of the `repeats` is `scores[sequence, part, component]`. Part 0 is the intact model."""
    scores, seed = repeats[0], intervals.seed
    headroom = scores[:, 0].mean(axis=0) - floor
    judged = headroom >= MIN_HEADROOM
    warnings = []
    if not judged.all():
        warnings.append(
            f"the model is no better than chance on {(~judged).sum()} of {len(names)} components "
            f"({brief(np.array(names)[~judged])}), so no harm to them is measured: analyse a later "
            "checkpoint, or leave them out of components"
        )
    judged &= judged.sum() > 1

    def statistics(scores: Array, counts: Array) -> Array:
        mean = bootstrap.weighted_sums(counts, scores) / counts.sum(axis=1)[:, None, None]
        with np.errstate(invalid="ignore"):
            shares = mean / mean.sum(axis=-1, keepdims=True)
        harm, excess = np.full((2, *mean.shape), np.nan)
        lost = (mean[:, :1] - mean) / (mean[:, :1] - floor).clip(min=1e-9)
        harm[..., judged] = lost[..., judged]
        excess[..., judged] = selectivity(harm[..., judged])
        total, peak = mean.mean(axis=-1), np.fmax.reduce(excess, -1)
        overall = [np.broadcast_to(each[..., None], mean.shape) for each in (total, peak)]
        return np.stack([mean, shares, harm.clip(-1, 1), excess, *overall], axis=1)

    estimates = intervals.estimate([partial(statistics, x) for x in repeats], range(len(scores)))
    least, most = np.array([(0, 1), (0, 1), (-1, 1), (-2, 2), (0, 1), (0, 2)]).T[..., None, None]
    estimates = estimates.mapped(lambda ends: ends.clip(least, most))
    variables: dict[str, Any] = {}
    for index, name in enumerate(["score", "barycentric", "harm", "selectivity"]):
        variables |= estimates.at(index).variables(name, ["part", "component"])
    for index, name in enumerate(["total", "specialization"], 4):
        variables |= estimates.at(np.s_[index, :, 0]).variables(name, ["part"])
    harm, excess, index_value = estimates.value[2], estimates.value[3], estimates.value[5, :, 0]
    null, p_value = np.full((2, scores.shape[1]), np.nan)
    if judged.any():
        losses = (scores[:, :1] - scores[:, 1:])[..., judged] / headroom[judged]
        null[1:], p_value[1:] = _against_shuffles(losses, index_value[1:], seed)
    # Shuffles hold the means fixed. The interval of the selectivity has their error too.
    sure = (p_value <= _ALPHA)[:, None] & (estimates.low[3] > 0)
    serves = sure & (excess >= np.maximum(null, margin)[:, None]) & (harm >= margin)
    variables |= {"null": ("part", null), "p_value": ("part", p_value)}
    variables["specialized"] = "part", serves.any(axis=1)
    variables["serves"] = "part", [" and ".join(np.array(names)[row]) for row in serves]
    return variables, warnings


def _against_shuffles(losses: Array, observed: Array, seed: int) -> tuple[Array, Array]:
    """The null's 95th percentile and Holm's p-value, for `losses[sequence, part, component]`."""
    n, parts, width = losses.shape
    # So many that the correction leaves the smallest p-value well below the level.
    count = max(_SHUFFLES, round(4 * parts / _ALPHA))
    rng, labels = stream(seed, "shuffled components"), np.tile(np.arange(width), (n, 1))
    by_row, null = np.ascontiguousarray(losses.transpose(0, 2, 1)), np.empty((count, parts))
    for draw in null:
        harm = by_row[np.arange(n)[:, None], rng.permuted(labels, axis=1)].mean(axis=0)
        draw[:] = selectivity(harm.T).max(axis=-1)
    raw = (1 + (null >= observed - 1e-9).sum(axis=0)) / (1 + count)
    order, holm = np.argsort(raw), np.empty(parts)
    holm[order] = np.maximum.accumulate(raw[order] * np.arange(parts, 0, -1)).clip(max=1)
    return np.quantile(null, bootstrap.LEVEL, axis=0), holm


ABLATIONS: Final = ("noise", "mean")
_OF_THE_RUN = ("selected_step", "kept", "rule", "run_status")


@analysis()
def best_specialization(
    model: Source,
    task: Task | None = None,
    *,
    rule: Rule = "ood",
    threshold: Threshold = THRESHOLD,
    parts: Parts = "indices",
    components: Components = None,
    draws: Draws = DRAWS,
    margin: Share = MARGIN,
    n_sequences: SeveralSequences = N_PROMPTS,
    seed: Seed = 0,
) -> xr.Dataset:
    """Knock out the heads of each Dyck run's best checkpoint, with noise and with their means.

    Args:
        model: a model with heads, perhaps with interventions applied; or a `Series` or a `Sweep`,
            which add the dimension `step` and the sweep's axes.
        task: the task that the model was trained on. A series or a sweep knows its own.
        rule: how `select_runs` chooses the checkpoint. "ood" is the paper's: the best nested
            accuracy on the OOD prompts.
        threshold: a run is `kept` if that checkpoint's ID validation accuracy is above this.
        parts: the sets of heads and MLPs, as in `ablate`. "indices" is the paper's: each head index
            in every layer.
        components: some of the task's, by name or index; by default all.
        draws: how many draws of noise or of resampled outputs are averaged.
        margin: the least harm and selectivity of a part that is called specialized.
        n_sequences: the OOD prompts, or the sequences of each component.
        seed: seeds the sampled data, any noise, and the resampling behind the intervals.

    Returns:
        The variables of `specialization` with the dimension `ablation` in place of `step`, and the
        `selected_step`, `kept` and `rule` of `select_runs`.
    """

    def of_run(run: Any) -> xr.Dataset:
        accuracy = grammar_accuracy(run, task, baselines=False, n_sequences=n_sequences, seed=seed)
        if not accuracy:  # of an `UntrainedRun`
            return accuracy
        chosen = select_runs(accuracy, rule=rule, threshold=threshold)
        if isinstance(run, Series):
            step = int(chosen["selected_step"])
            run = run.at([step])
        results = {}
        for ablation in ABLATIONS:
            result = specialization(
                run,
                task,
                parts=parts,
                ablation=ablation,
                components=components,
                draws=draws,
                margin=margin,
                n_sequences=n_sequences,
                seed=seed,
            )
            result = result.drop_vars(["specialized_from", "status"], errors="ignore")
            results[ablation] = (
                result.squeeze("step", drop=True) if "step" in result.dims else result
            )
        joined = stack(results, "ablation", ABLATIONS)
        joined = joined.assign({name: chosen[name] for name in _OF_THE_RUN if name in chosen})
        settings = provenance(joined)["settings"] | {"ablation": ABLATIONS}
        return with_provenance(joined, analysis="best_specialization", settings=settings)

    def at(sweep: Sweep, point: Point) -> xr.Dataset | MixlensError:
        try:
            return of_run(sweep.series(**point))
        except MixlensError as error:
            return error

    if isinstance(model, Sweep):
        return combine(model.points, [at(model, point) for point in model.points])
    return of_run(model)
