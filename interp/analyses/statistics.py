"""What a model reads of its context, found without candidate algorithms: `statistics_used`.

This file samples the prompts, runs the model and measures the ceiling. `statistics_inputs.py` lists
the statistics, `statistics_regression.py` regresses on one of them, and `statistics_fitting.py`
compares those regressions and names the smallest statistic that suffices.
"""

import math
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np
import torch
import xarray as xr
from jaxtyping import Bool, Float
from torch import Tensor

from mixlens.interp import bootstrap
from mixlens.interp.analyses.statistics_fitting import (
    MAX_NOISE,
    MIN_R2,
    POINTS_OF_A_SEQUENCE,
    Reading,
    StatisticsFitter,
)
from mixlens.interp.analyses.statistics_inputs import (
    Statistics,
    require_few_points,
    require_few_symbols,
)
from mixlens.interp.bootstrap import Estimate
from mixlens.interp.calling import Caller
from mixlens.interp.declaring import analysis, with_notes
from mixlens.interp.groups import Statistic
from mixlens.interp.inputs.batches import Data, as_batch, describe_data, prompt_numbers, scored_by
from mixlens.interp.inputs.options import Seed, SeveralSequences
from mixlens.interp.inputs.parts import Parts
from mixlens.interp.inputs.positions import Positions, describe, select
from mixlens.interp.interventions.knockout import KnockoutOptions
from mixlens.interp.interventions.replacements import UnpairedAblation
from mixlens.interp.interventions.values import Ablated
from mixlens.interp.lift import Analysis, Source, lift, task_or_default
from mixlens.interp.results import make_result
from mixlens.interp.scoring import log_probs, with_target_if_any
from mixlens.models.series import Series
from mixlens.models.sweep import Sweep
from mixlens.tasks.capabilities import Exchangeable
from mixlens.tasks.output import output_of
from mixlens.tasks.storage import describe_task
from mixlens.tasks.task import Batch, Task, require_task

N_FOR_STATISTICS = 1000
# How many prompts are reordered to measure the ceiling, and how many are repeated to detect noise.
_REORDERED, _REPEATED = 200, 8
# Two calls that differ by less than this share of the variance differ only by rounding.
_ROUNDING = 1e-4


def _each_prompt_once(batch: Batch, chosen: Bool[Tensor, "batch pos"]) -> Bool[Tensor, "batch pos"]:
    """Use only the first row of a repeated prompt, so that it is not both fitted and held out."""
    numbers = prompt_numbers(batch)
    first = torch.from_numpy(np.unique(numbers.numpy(), return_index=True)[1])
    return torch.zeros_like(chosen).index_add_(0, first[numbers], chosen)


def _expected(caller: Caller, batch: Batch, chosen: Tensor) -> Float[Tensor, "batch pos scored"]:
    return batch.output.expected(log_probs(caller, batch, chosen))


@dataclass(eq=False)
class StatisticsReader:
    """The work of `statistics_used` that is the same for every model. Call it with a model.

    One that isn't `reused` for further models needs half the memory.
    """

    task: Task
    _: KW_ONLY
    reused: bool = True
    statistics: Statistics = None
    data: Data | None = None
    positions: Positions = None
    learn: bool = True
    knockouts: Parts | None = None
    ablation: UnpairedAblation = "mean"
    n_sequences: SeveralSequences = N_FOR_STATISTICS
    seed: Seed = 0

    def __post_init__(self) -> None:
        task = require_task(self.task)
        self._knockouts = KnockoutOptions(self.knockouts, self.ablation, 1, self.seed)
        source = task if self.data is None else self.data
        require_few_symbols(len(task.scored_tokens))
        if isinstance(source, Task):
            whole = self.positions is None and not output_of(task).real
            size = self.n_sequences * (min(source.length, POINTS_OF_A_SEQUENCE) if whole else 1)
            require_few_points(size, source.length, len(task.scored_tokens))
        batch = as_batch(source, n_sequences=self.n_sequences, seed=self.seed, task=task)
        self.batch = batch = scored_by(task, batch)
        chosen = select(self.positions, batch.mask)
        if isinstance(source, Task | Batch) or batch.output.real:
            chosen = with_target_if_any(batch, chosen)
        # A task's own sample repeats a prompt just as often as new samples would.
        if not isinstance(source, Task):
            chosen = _each_prompt_once(batch, chosen)
        reused = self.reused or self.knockouts is not None
        self.fitter = StatisticsFitter(
            task, batch, chosen, self.statistics, reused=reused, seed=self.seed
        )
        self._sufficient = source.sufficient_statistic if isinstance(source, Exchangeable) else ""
        # A knockout's noise depends on the row of the batch, so a repeated prompt gets another row.
        contexts = self.fitter.contexts
        order = torch.randperm(len(contexts), generator=torch.Generator().manual_seed(self.seed))
        points = order[: min(_REORDERED, len(batch))]
        points = points[contexts.rows[points] != torch.arange(len(points))]
        self._rows, self._ends = contexts.rows[points], contexts.positions[points]
        self._same = self._reordered = batch[self._rows]
        if isinstance(source, Exchangeable):
            tokens = source.reordered(self._same.tokens, self._ends, seed=self.seed)
            self._reordered = replace(self._same, tokens=tokens)
        self.settings = {
            "task": describe_task(task),
            "data": describe_data(source, batch),
            "statistics": self.fitter.names,
            "positions": describe(self.positions),
        }

    @property
    def few_held_out(self) -> list[str]:
        """The warning, if any, of intervals over too few sequences."""
        if (n := len(self.fitter.held_out_rows)) >= bootstrap.MIN_SEQUENCES:
            return []
        enough = 4 * bootstrap.MIN_SEQUENCES
        return [
            f"the {n} held-out sequences are {bootstrap.TOO_FEW}: use {enough} sequences or more"
        ]

    def __call__(self, predictor: Any) -> xr.Dataset:
        result, notes = self._knockouts.each(predictor, self.batch, self._analyse)
        return with_notes(result, notes)

    def _draws(self, caller: Caller, seen: Tensor, noisy: bool) -> list[Tensor]:
        """The predictions that were `seen`, and for a noisy predictor those under other noise."""
        if not noisy:
            return [seen]
        moved = torch.arange(len(seen)).roll(1)
        again = _expected(caller, self.batch[moved], self.fitter.chosen[moved])
        return [seen, again.roll(-1, dims=0)]

    def _analyse(self, ablated: Ablated) -> xr.Dataset:
        callers = [Caller(predictor) for [predictor] in ablated.repeats]
        seen = [_expected(caller, self.batch, self.fitter.chosen) for caller in callers]
        noisy = self._is_noisy(callers[0], seen[0])
        draws = [self._draws(*pair, noisy) for pair in zip(callers, seen, strict=True)]
        ceiling = self._ceiling(ablated, callers, draws)
        reading = self.fitter.read(
            seen[0],
            repeated=draws[0][1] if noisy else None,
            learn=self.learn,
            ceiling=(self._sufficient, float(ceiling.value)) if self._sufficient else None,
            within_groups=(ablated, draws[1]) if len(draws) > 1 else None,
        )
        variables = reading.r2.variables("r2", ["statistic"]) | reading.best_r2.variables("best_r2")
        variables |= {
            "reads": " or ".join(reading.possible),
            "description": reading.description,
            "explained": reading.explained,
            "parameter": ("statistic", reading.parameters),
            f"{self.batch.output.null_name}_kl": reading.uniform_kl,
            "ceiling_of": self._sufficient,
        }
        if reading.noise.value > MAX_NOISE:
            ceiling = Estimate.around(math.nan)
        variables |= ceiling.variables("ceiling") | reading.noise.variables("noise")
        return make_result(
            "statistics_used",
            variables,
            {"statistic": reading.names},
            settings=self.settings,
            warnings=self._warnings(reading, ceiling),
        )

    def _at_ends(self, caller: Caller, batch: Batch) -> Float[Tensor, "batch scored"]:
        ends = torch.arange(batch.mask.shape[1]) == self._ends[: len(batch), None]
        return _expected(caller, batch, ends)[ends]

    def _is_noisy(self, caller: Caller, seen: Tensor) -> bool:
        before = seen[self._rows, self._ends][:_REPEATED]
        change = (self._at_ends(caller, self._same[:_REPEATED]) - before).square().sum()
        return bool(change > _ROUNDING * (before - self.fitter.null).square().sum() + 1e-10)

    def _ceiling(
        self, ablated: Ablated, callers: list[Caller], draws: list[list[Tensor]]
    ) -> Estimate:
        """1 − ½ E‖y − y′‖² / E‖y − uniform‖², where y′ is the prediction on a reordered prompt."""
        if not self._sufficient:
            return Estimate.around(math.nan)
        at_ends = [[x[self._rows, self._ends] for x in repeat] for repeat in draws]
        if len(draws) > 1 and len(draws[1]) == 1:
            # A group's mean depends on the row, so a prompt and its reordering must share a row.
            at_ends[1] = [self._at_ends(callers[1], self._same)]
        ratios = [self._kept_share(c, x[0], x[-1]) for c, x in zip(callers, at_ends, strict=True)]
        return ablated.estimate(ratios, np.arange(len(self._rows))).mapped(lambda x: x.clip(0, 1))

    def _kept_share(self, caller: Caller, first: Tensor, second: Tensor) -> Statistic:
        """The share of the variance that reordering leaves, from counts of the prompts."""
        uniform, other = self.fitter.null, self._at_ends(caller, self._reordered)
        # Both products leave out the noise, which the two draws don't share.
        products = (first - other) * (second - other) - (first - second).square() / 2
        changes = products.sum(dim=1).double().numpy() / 2
        sizes = ((first - uniform) * (second - uniform)).sum(dim=1).double().numpy()
        return lambda counts: (
            1 - counts @ changes / np.where(counts @ sizes > 1e-9, counts @ sizes, np.nan)
        )

    def _warnings(self, reading: Reading, ceiling: Estimate) -> list[str]:
        warnings = self.few_held_out
        if reading.noise.value > MAX_NOISE:
            warnings.append(
                "the predictor answers the same prompt differently in each row, and this noise is "
                f"over {MAX_NOISE:.0%} of its variance: for a knockout, use mean ablation"
            )
        elif not reading.explained:
            advice = "use more sequences, or add a statistic of your own"
            if ceiling.low >= MIN_R2:
                tried = self._sufficient in reading.names
                remedy = "use more sequences" if tried else "try it too"
                advice = f"the statistic {self._sufficient} could reach that, so {remedy}"
            warnings.append(f"no statistic explains the predictions at an R² of {MIN_R2}: {advice}")
        return warnings


@analysis()
def statistics_used(
    model: Source,
    task: Task | None = None,
    *,
    statistics: Statistics = None,
    data: Data | None = None,
    positions: Positions = None,
    learn: bool = True,
    knockouts: Parts | None = None,
    ablation: UnpairedAblation = "mean",
    n_sequences: SeveralSequences = N_FOR_STATISTICS,
    seed: Seed = 0,
) -> xr.Dataset:
    """Find what a predictor reads of its context, by regressing its output on statistics of it.

    Every statistic comes with the last token and the position. "token" is no more than those;
    "unigram" counts the tokens; "successors" also counts what followed the last token; "bigram"
    counts all transitions. Others count in a window or with fading weights, count longer n-grams,
    or look at a lagged token; "combined" blends them all. A statistic suffices if its R² is at least
    0.9, and it leaves unexplained at most 1.25 times what the best leaves, plus 0.01.

    Real tokens have "token" and the statistics that their task offers. R² is then measured between
    the predictions themselves and against 0, and `zero_kl` takes the place of `uniform_kl`.

    Args:
        model: a model or any function from tokens to logits; or a `Series` or a `Sweep`, which add
            the dimension `step` and the sweep's axes to the result.
        task: the task that the model was trained on. A series or a sweep knows its own.
        statistics: your own statistics by name, which are added to the task's: each a function from
            tokens `[batch, pos]` to features `[batch, pos, feature]` that doesn't look ahead. Or a
            list of names, to try only those. By default all of the task's.
        data: the prompts: a task to sample, a `Batch`, or tokens as `[prompt, position]` or as
            lists of unequal length. One that is repeated counts once. By default a sample of
            `task`.
        positions: the positions that are scored, such as "9:13", -1 or "50%:". By default all.
        learn: where ridge regression stays well below the ceiling, also fit a mixture of chains and
            a small MLP, which takes a few seconds.
        knockouts: repeat the analysis without each of these sets of parts, such as "0.1 mlp1" or
            "heads". It adds the dimension `part`, with "intact" first.
        ablation: what replaces a knocked-out part's output, as in `ablate`, but not a
            counterfactual.
        n_sequences: how many sequences to sample. A quarter of them are held out.
        seed: seeds the sampled data, any noise, and the resampling behind the intervals.

    Returns:
        `r2[statistic]`, on held-out sequences, between probabilities and against the uniform
        distribution: a lower bound on what the statistic can explain. `best_r2`, the highest.
        `reads`, the name of the smallest statistic that suffices; or "none of these"; or "nothing"
        if `uniform_kl`, the mean KL from the uniform distribution, is below 0.001. Where an interval
        spans the threshold between two answers it has both, as in "successors or bigram".
        `description`, the same in words. `explained`, false if no R² reaches 0.9.
        `parameter[statistic]`, the best window,
        half-life, lag or n. `ceiling`, the R² of the best possible function of the statistic
        `ceiling_of`; NaN unless the prompts are sampled from a task that can reorder them. `noise`,
        the share of the variance that changes when a prompt is repeated, which R² and the ceiling
        leave out. Variables that end in `_low` and `_high` bound 95% intervals.

    Example:
        >>> task = ml.MarkovMixture(8, 3, length=24)
        >>> used = ml.statistics_used(task.mechanisms()["BICL"], task, n_sequences=100)
        >>> used["reads"].item(), round(used["best_r2"].item(), 2)
        ('successors', 1.0)
    """

    def prepare(own: Task | None) -> Analysis:
        return StatisticsReader(
            task_or_default(task, own),
            reused=isinstance(model, Series | Sweep),
            statistics=statistics,
            data=data,
            positions=positions,
            learn=learn,
            knockouts=knockouts,
            ablation=ablation,
            n_sequences=n_sequences,
            seed=seed,
        )

    return lift(model, prepare)
