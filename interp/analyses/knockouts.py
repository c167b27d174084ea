"""How much a metric changes when heads, MLPs or neurons are knocked out.

`knockout` reads the prompts once. For each checkpoint it then runs an `Experiment`, and averages
its changes in the metric over the prompts.
"""

import hashlib
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
import torch
import xarray as xr
from annotated_types import Ge
from jaxtyping import Bool
from torch import Tensor

from mixlens.errors import MixlensError, brief
from mixlens.interp import bootstrap
from mixlens.interp.axes import lasting_from
from mixlens.interp.bootstrap import MIN_SEQUENCES, TOO_FEW, Array, Estimate
from mixlens.interp.calling import Caller
from mixlens.interp.declaring import analysis
from mixlens.interp.inputs.batches import Data, Tokens, tokenised
from mixlens.interp.inputs.options import (
    DRAWS,
    N_SEQUENCES,
    Counterfactual,
    Draws,
    Seed,
    Sequences,
    Token,
)
from mixlens.interp.inputs.parts import MAX_SETS, Parts
from mixlens.interp.inputs.positions import Positions, describe, select
from mixlens.interp.inputs.tables import group_names
from mixlens.interp.interventions.cutting import removal_of
from mixlens.interp.interventions.edges import placed_sets, text_of
from mixlens.interp.interventions.experiment import Experiment
from mixlens.interp.interventions.knockout import require_parts
from mixlens.interp.interventions.prompts import AblationOptions, Prompts
from mixlens.interp.interventions.replacements import Ablation
from mixlens.interp.lift import Analysis, Source, lift
from mixlens.interp.results import make_result
from mixlens.interp.scoring import Metric, Scoring
from mixlens.signatures import Count
from mixlens.tasks.task import Predictor, Task

ByPosition = Literal["scored", "ablated", "both"]
MAX_GROUPS = 100
TOLERANCE = 0.05


@analysis()
def knockout(
    model: Source,
    data: Data | None = None,
    *,
    parts: Parts | None = None,
    at: Positions = None,
    by_position: ByPosition | None = None,
    groups: Tokens | None = None,
    tolerance: Annotated[float, Ge(0)] = TOLERANCE,
    ablation: Ablation = "mean",
    metric: Metric | None = None,
    positions: Positions = None,
    labels: Tokens | None = None,
    answers: Tokens | None = None,
    reference: Data | Counterfactual | None = None,
    pad_token: Token | None = None,
    bos: bool | None = None,
    batch_size: Count | None = None,
    draws: Draws = DRAWS,
    n_sequences: Sequences = N_SEQUENCES,
    seed: Seed = 0,
) -> xr.Dataset:
    """Knock out each head in turn, or the given parts, and measure how much the metric changes.

    The metric is by default "loss", and with `answers` "logit_diff".

    Args:
        model: a model with heads, perhaps with interventions applied; or a `Series` or a `Sweep`,
            which add the dimension `step` and the sweep's axes.
        data: a task to sample, a `Batch`, tokens, real-valued prompts, or text for a model with a
            tokenizer. By default a series' own task.
        parts: in place of each head, the sets to knock out in turn: one, a list, or a mapping from
            names. A set is text such as "0.1 mlp1", "*.3" (head 3 of every layer), "all but 0.1",
            "mlp1.17" (a neuron) or "0.1@9:13" (at those positions only). A list may hold the
            families "heads", "mlps", "all" (both), "neurons", "layers", "indices" (each head index
            in every layer), "all-but-one", "all-but-one-index" and "pairs".
        at: the positions that are knocked out, written as `positions` are. By default all.
        by_position: also give the effect on each "scored" position, which takes no further pass; or
            the effect of a knockout at each single "ablated" position within `at`; or "both".
            Positions count from each prompt's end if `positions`, or `at`, does.
        groups: a label for each prompt, to give the effects within each group too.
        tolerance: the harm, in the metric's units, that a part must be sure to do to be
            `necessary`.
        ablation: what replaces the output. "mean" is its mean at that position over the reference,
            "resample" its output on another sequence of the reference, "counterfactual" its output
            on the prompt's counterfactual, "matched_noise" Gaussian noise with its own mean and
            variance, and "zero" 0. "noise" is N(0, 1), as in the Bayes paper, so its effect depends
            on the output's scale.
        metric: "loss"; "kl" from the intact model; "kl_truth" from the generating component;
            "accuracy"; "logit_diff" or "prob_diff", the right `answers` less the wrong ones; or a
            function from logits `[n, vocab]` and targets `[n]` to `[n]`.
        positions: the positions that are scored, such as "9:13", -1 or "50%:". By default all, and
            for "logit_diff" the last.
        labels: targets in place of the next tokens: `[prompt, position]` with -100 (if real-valued,
            NaN) for none, or one for each prompt where `positions` names a single position.
        answers: the pair (right, wrong) for "logit_diff" and "prob_diff", or a pair for each
            prompt. Each side is a token, a word, or a list of them.
        reference: the data that means and resampled outputs come from; by default `data`. For
            counterfactual ablation, one prompt for each prompt, or the task's "component" or
            "shuffled".
        pad_token: padding to remove from the prompts; -1 for none. By default the tokenizer's own.
        bos: whether text gets the tokenizer's start token, and whether padded tokens keep one. By
            default as the tokenizer or the model does.
        batch_size: prompts in one forward pass; by default what fits the memory. It changes no
            result.
        draws: how many draws of noise or of resampled outputs are averaged.
        n_sequences: how many sequences to sample from a task.
        seed: seeds the sampled data, any noise, and the resampling behind the intervals.

    Returns:
        `effect[layer, head]`, the metric after − before, with a 95% interval; `necessary`;
        `effect_by_prompt`; and the intact `baseline` and `baseline_by_prompt`. With `parts`, the
        dimension `part` takes the place of `layer` and `head`.

        Pairs have `interaction`, their effect less those of their two parts. A series has
        `necessary_from`, the step from which a part stays necessary. The options add
        `effect_by_position[…, position]`, `effect_by_ablated_position[…, at]`, and
        `effect_by_group[…, group]` with `baseline_by_group` and `n_prompts`. With `groups`, the
        effects by position have the dimension `group` too.

    Example:
        >>> model, task = ml.circuits.induction_model(), ml.MarkovMixture(n_states=4, length=24)
        >>> ml.knockout(model, task, n_sequences=16)["effect"].dims
        ('layer', 'head')
    """
    options = AblationOptions.of(model, locals())
    sets = "heads" if parts is None else parts
    require_parts(sets)
    data = tokenised(data, model)

    def prepare(own: Task | None) -> Analysis:
        prompts = options.prompts(data, own, "loss")
        select(at, prompts.batch.mask, "at")  # checks the positions
        breakdown = _Breakdown(prompts, at, by_position, groups)
        return partial(_knock_out, prompts, sets, at, tolerance, breakdown)

    result = lift(model, prepare)
    if "step" in result.dims:
        result["necessary_from"] = lasting_from(result["necessary"], result["effect"].notnull())
    return by_head(result) if parts is None else result


def ablate(
    model: Source, data: Data | None = None, parts: Parts = "all", **options: Any
) -> xr.Dataset:
    """`knockout` of sets of parts, by default of each head and each MLP.

    Args:
        model: a model with heads, or a `Series` or a `Sweep`.
        data: a task to sample, or prompts. By default a series' own task.
        parts: the sets to knock out in turn, such as `["0.1 mlp1", "*.3", "mlps"]`.
        **options: those of `knockout`, such as `ablation`, `metric` and `positions`.

    Returns:
        `effect[part]`, the metric after − before, and the other variables of `knockout`.

    Example:
        >>> model, task = ml.circuits.induction_model(), ml.MarkovMixture(n_states=4, length=24)
        >>> result = ml.ablate(model, task, ["0.0", "0.0 1.0"], n_sequences=16)
        >>> result["effect"].dims
        ('part',)
    """
    return knockout(model, data, parts=parts, **options)


def _knock_out(
    prompts: Prompts,
    parts: Parts,
    at: Positions,
    tolerance: float,
    breakdown: "_Breakdown",
    model: Predictor,
) -> xr.Dataset:
    """`knockout` for one model."""
    sets = placed_sets(parts, Caller(model).backend.cfg)
    breakdown.require_few_enough(len(sets))
    # The interaction of a pair also needs each of its two parts knocked out alone.
    singles = [frozenset([part]) for pair in sets.values() if len(pair) == 2 for part in pair]
    distinct = list(dict.fromkeys([*sets.values(), *singles]))
    removals = [removal_of(each, at) for each in distinct]

    subsets = "group" in breakdown.coords
    experiment = Experiment(model, prompts.options, prompts.reference, removals, subsets=subsets)
    baseline, change = experiment.effects(
        prompts.batch, prompts.scoring, removals, experiment.repeats, breakdown.columns
    )

    before = baseline.numpy().sum(axis=-1)
    changes = dict(zip(distinct, change.movedim(2, 0).numpy(), strict=True))
    variables = _effects([*sets.values()], before, changes, prompts.scoring, tolerance, experiment)
    variables |= breakdown.variables(experiment, [*sets.values()], before, changes)
    coords = {"part": list(sets), "prompt": np.arange(len(prompts.batch))} | breakdown.coords
    settings = prompts.settings | breakdown.settings
    settings["parts"] = {name: text_of(each) for name, each in sets.items()}
    warnings = experiment.replacements.warnings() + breakdown.warnings
    return make_result("ablate", variables, coords, settings=settings, warnings=warnings)


def _effects(
    sets: list[frozenset[Any]],
    before: Array,
    by_column: dict[frozenset[Any], Array],
    metric: Scoring,
    tolerance: float,
    experiment: Experiment,
) -> dict[str, Any]:
    """From the intact metric `before[prompt]`, and each set's change `[prompt, repeat, column]`."""
    sizes, seed = metric.chosen.sum(dim=1).numpy(), experiment.options.seed
    changes = {parts: change.sum(axis=-1) for parts, change in by_column.items()}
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


def by_head(result: xr.Dataset) -> xr.Dataset:
    """The dimension `part` of single heads, as `layer` and `head` in its place."""
    if not result:  # of an `UntrainedRun`
        return result
    places = np.array([str(name).split(".") for name in result["part"].values], dtype=int)
    layers, heads = (np.arange(column.max() + 1) for column in places.T)
    names = [[f"{layer}.{head}" for head in heads] for layer in layers]
    fill = {name: False for name, array in result.items() if array.dtype == bool}
    result = result.reindex(part=np.ravel(names), fill_value=fill)
    grid = xr.DataArray(names, {"layer": layers, "head": heads})
    return result.sel(part=grid).drop_vars("part")


class _Columns:
    """The `chosen` positions, numbered from each prompt's end if `positions` counts from there.

    Attributes:
        labels: the distinct numbers.
        index: each position's place among them.
        present: which prompt has which, `[prompt, label]`.
    """

    def __init__(
        self,
        positions: Positions,
        chosen: Bool[Tensor, "batch pos"],
        mask: Bool[Tensor, "batch pos"],
    ) -> None:
        numbers = torch.arange(mask.shape[1]).expand(mask.shape)
        if _from_the_end(describe(positions)):
            numbers = numbers - mask.sum(dim=1, keepdim=True)
        labels = numbers[chosen].unique()
        self.chosen, self.labels = chosen, labels.tolist()
        self.index = torch.searchsorted(labels, numbers.contiguous()).clamp(max=len(labels) - 1)
        counts = torch.zeros(len(mask), len(labels)).scatter_add(1, self.index, chosen.float())
        self.present = counts.double().numpy()


def _from_the_end(spec: Any) -> bool:
    if isinstance(spec, list):
        return all(map(_from_the_end, spec))
    return all(word.strip().startswith("-") for word in str(spec).split(","))


class _Breakdown:
    """The options `by_position` and `groups`: the effects at each position, and within each group.

    Attributes:
        columns: the column that each scored position is summed into, or None for a single one.
    """

    def __init__(
        self, prompts: Prompts, at: Positions, by_position: ByPosition | None, groups: Any
    ) -> None:
        self._prompts, mask, chosen = prompts, prompts.batch.mask, prompts.scoring.chosen
        self._sizes = chosen.sum(dim=1).double().numpy()
        self.coords: dict[str, Any] = {}
        self.settings: dict[str, Any] = {}
        self._scored = self._ablated = self._members = None
        if by_position in ("scored", "both"):
            positions = prompts.options.positions
            last = positions is None and prompts.options.answers is not None
            self._scored = _Columns(-1 if last else positions, chosen, mask)
            self.coords["position"] = self._scored.labels
        self.columns = None if self._scored is None else self._scored.index
        if by_position in ("ablated", "both"):
            self._ablated = _Columns(at, select(at, mask, "at"), mask)
            self.coords["at"] = self._ablated.labels
        if groups is not None:
            labels = group_names(groups, lambda row: f"entry {row} of groups")
            names = sorted(set(labels), key=lambda name: (len(name) if name.isdigit() else 0, name))
            if len(labels) != len(mask):
                raise MixlensError(
                    f"groups has {len(labels)} labels for {len(mask)} prompts: give one for each"
                )
            if len(names) > MAX_GROUPS:
                raise MixlensError(
                    f"there are {len(names):,} groups, past the limit of {MAX_GROUPS}: merge some, or "
                    "read effect_by_prompt"
                )
            self._members = np.array([[label == name for label in labels] for name in names])
            self.coords["group"] = names
            self.settings["groups"] = hashlib.sha256(repr(labels).encode()).hexdigest()[:16]

    @property
    def warnings(self) -> list[str]:
        """Name the groups and the positions whose intervals rest on few prompts."""
        scored, sparse = self._sizes > 0, []
        members = scored[None] if self._members is None else self._members & scored
        enough = members.sum(axis=1) >= MIN_SEQUENCES
        if self._members is not None:
            sparse += [
                f"group {name!r}" for name in np.array(self.coords["group"])[~enough].tolist()
            ]
        for columns in filter(None, (self._scored, self._ablated)):
            few = (members[enough] @ columns.present < MIN_SEQUENCES).any(axis=0)
            sparse += [f"position {label}" for label in np.array(columns.labels)[few]]
        message = (
            f"under {MIN_SEQUENCES} prompts count for {brief(dict.fromkeys(sparse))}, which is "
            f"{TOO_FEW} there: give more prompts"
        )
        return [message] if sparse else []

    def require_few_enough(self, n_sets: int) -> None:
        count = 0 if self._ablated is None else n_sets * len(self._ablated.labels)
        if count > MAX_SETS:
            raise MixlensError(
                f"knocking out by position takes {count:,} knockouts, past the limit of "
                f"{MAX_SETS:,}: name fewer parts, or fewer positions with at"
            )

    def variables(
        self,
        experiment: Experiment,
        sets: list[frozenset[Any]],
        before: Array,
        changes: dict[frozenset[Any], Array],
    ) -> dict[str, Any]:
        """From the intact metric `before[prompt]`, and each set's change `[prompt, repeat, column]`."""
        variables: dict[str, Any] = {}
        if self._ablated is not None:
            singly = self._at_each_position(experiment, sets, self._ablated)
            sizes = self._sizes[:, None] * self._ablated.present
            variables |= self._effect(experiment, singly, sizes, "effect_by_ablated_position", "at")
        if self._scored is not None:
            sums, sizes = np.stack([changes[each] for each in sets], axis=2), self._scored.present
            variables |= self._effect(experiment, sums, sizes, "effect_by_position", "position")
        if self._members is not None:
            sums = np.stack([changes[each].sum(axis=-1) for each in sets], axis=2)
            variables |= self._effect(experiment, sums, self._sizes, "effect_by_group")
            seed = experiment.options.seed
            each = [bootstrap.mean(before * m, self._sizes * m, seed=seed) for m in self._members]
            variables |= _stacked(each, 0).variables("baseline_by_group", ["group"])
            variables["n_prompts"] = "group", (self._members & (self._sizes > 0)).sum(axis=1)
        return variables

    def _at_each_position(
        self, experiment: Experiment, sets: list[frozenset[Any]], columns: _Columns
    ) -> Array:
        """The changes `[prompt, repeat, set, position]` from a knockout at a single position."""
        masks = [columns.chosen & (columns.index == i) for i in range(len(columns.labels))]
        removals = [removal_of(each, mask) for each in sets for mask in masks]
        batch, metric = self._prompts.batch, self._prompts.scoring
        _, change = experiment.effects(batch, metric, removals, experiment.repeats)
        return np.asarray(change).reshape(*change.shape[:2], len(sets), len(masks))

    def _effect(
        self, experiment: Experiment, sums: Array, sizes: Array, name: str, *dims: str
    ) -> dict[str, Any]:
        """From `sums[prompt, repeat, part, *dims]` and `sizes[prompt, *dims]`."""
        if self._members is None:
            return experiment.mean(sums, sizes[:, None]).variables(name, ["part", *dims])
        each = [
            experiment.mean(np.where(member, sums.T, 0).T, (sizes.T * member).T[:, None])
            for member in self._members
        ]
        return _stacked(each, 1).variables(name, ["part", "group", *dims])


def _stacked(estimates: list[Estimate], axis: int) -> Estimate:
    return Estimate(*(np.stack(arrays, axis=axis) for arrays in zip(*estimates, strict=True)))
