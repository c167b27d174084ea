"""Which heads carry which mechanism: knock each out, and decompose again.

Where the mechanisms no longer fit, `KnockoutReader` names the statistic that the model still reads.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import torch
import xarray as xr
from annotated_types import Ge, Le
from jaxtyping import Float
from numpy.typing import NDArray
from torch import Tensor

from mixlens.errors import MixlensError
from mixlens.interp import bootstrap
from mixlens.interp.analyses.decomposition import (
    EPSILON,
    MIN_R2,
    POOR_FIT,
    SPACE,
    Decomposer,
    Epsilon,
    SingleSpace,
)
from mixlens.interp.analyses.mechanisms import Fit, Mechanisms, scored_positions
from mixlens.interp.analyses.refitting import IntactFit, Solver
from mixlens.interp.analyses.statistics_fitting import (
    MAX_NOISE,
    NONE_OF_THESE,
    NOTHING,
    UNIFORM_KL,
    Reading,
    StatisticsFitter,
)
from mixlens.interp.analyses.statistics_fitting import MIN_R2 as SUFFICIENT_R2
from mixlens.interp.analyses.statistics_inputs import MAX_SYMBOLS, Statistics
from mixlens.interp.bootstrap import Array, Estimate
from mixlens.interp.calling import Caller, Chunk
from mixlens.interp.declaring import analysis
from mixlens.interp.inputs.batches import scored_by
from mixlens.interp.inputs.options import DRAWS, N_SEQUENCES, Draws, Seed, Sequences
from mixlens.interp.inputs.parts import Parts, heads, mlps, on_grid, without_gaps
from mixlens.interp.inputs.positions import Positions
from mixlens.interp.interventions.cutting import Removal, removal_of
from mixlens.interp.interventions.edges import placed_sets
from mixlens.interp.interventions.experiment import Experiment
from mixlens.interp.interventions.knockout import require_parts
from mixlens.interp.interventions.prompts import AblationOptions
from mixlens.interp.interventions.replacements import UnpairedAblation
from mixlens.interp.lift import Analysis, Source, lift, task_or_default
from mixlens.interp.results import make_result
from mixlens.interp.scoring import normalised, scoring
from mixlens.seeds import stream
from mixlens.signatures import Positive
from mixlens.tasks.task import Task, require_size

MOST_EXACT_HEADS = 8
# A part carries a mechanism of at least LEAST_WEIGHT if its knockout removes LEAST_LOST of it.
LEAST_WEIGHT, LEAST_LOST = 0.1, 1 / 3
Coalition = frozenset[int]
"""Parts that are knocked out together, by their places in the list of those that are reported."""
Describe = Literal["all", "poor_fits", "none"]

# A large statistic is fitted worse than a small one on a small sample, so the small one would be
# named. The sample has at least N_SEQUENCES sequences and this many scored positions.
_FEWEST_POSITIONS = 2048
# Two draws of a random ablation are enough to tell its noise from the rest.
_DRAWS = 2
# Short of sufficing, the smallest statistic is named whose R² is within _NEAR_BEST of the best,
# unless the intervals leave room for another to be _FAR_BETTER.
_NEAR_BEST, _FAR_BETTER = 0.02, 0.05

UNKNOWN = "unknown"


class Described(NamedTuple):
    """A statistic's name, and its held-out R² with both ends of the interval."""

    reads: str = ""
    r2: Sequence[float] = (math.nan,) * 3


class KnockoutReader:
    """Keeps a few of each knocked-out model's predictions, and names the statistic behind them.

    Attributes:
        shares_sample: whether the sequences that the weights are fitted on are enough. Then `keep`
            can take the predictions that are made for those. Otherwise `predictions` makes its own.
    """

    def __init__(self, base: Decomposer, statistics: Statistics) -> None:
        task, batch, chosen = base.task, base.fitted.batch, base.fitted.chosen
        n = max(N_SEQUENCES, math.ceil(_FEWEST_POSITIONS * len(batch) / int(chosen.sum())))
        self.shares_sample = n <= len(batch)
        if not self.shares_sample:
            batch = scored_by(task, task.sample(n, seed=base.seed))
            chosen = scored_positions(batch, base.positions)
        self._batch, self._width = batch, len(task.scored_tokens)
        self._fitter = StatisticsFitter(task, batch, chosen, statistics, seed=base.seed)
        kept = self._fitter.chosen
        self._point = kept.flatten().cumsum(0).view_as(kept) - 1

    def empty(self, knockouts: int, draws: int) -> Float[Tensor, "knockout draw point scored"]:
        shape = knockouts, min(draws, _DRAWS), int(self._fitter.chosen.sum()), self._width
        require_size("the predictions of all knockouts", math.prod(shape))
        return torch.zeros(shape, dtype=torch.float32)

    def keep(
        self,
        into: Float[Tensor, "draw point scored"],
        draw: int,
        chunk: Chunk,
        predicted: Float[Tensor, "selected scored"],
    ) -> None:
        if draw < len(into):
            kept = chunk.take(self._fitter.chosen)
            into[draw, chunk.take(self._point)[kept]] = self._batch.output.expected(predicted[kept])

    def predictions(
        self, model: Any, options: AblationOptions, removals: list[Removal]
    ) -> Float[Tensor, "knockout draw point scored"]:
        """After each removal, on the reader's own sample, which also gives the means and donors."""
        options = replace(options, draws=min(options.draws, _DRAWS))
        experiment = Experiment(model, options, self._batch, removals)
        kept = self.empty(len(removals), len(experiment.draws))
        for intact, ablated in experiment.run(self._batch, self._fitter.chosen, removals):
            for index, draw, logits in ablated:
                self.keep(kept[index], draw, intact.chunk, normalised(logits, self._batch).float())
        return kept

    def __call__(self, draws: Float[Tensor, "draw point scored"]) -> Described:
        if self._fitter.kl_from_null(draws) < UNIFORM_KL:
            return Described(NOTHING)
        placed = draws.new_zeros(len(draws), *self._fitter.chosen.shape, self._width)
        placed[:, self._fitter.chosen] = draws
        reading = self._fitter.read(placed[0], repeated=placed[1] if len(draws) > 1 else None)
        return describe_reading(reading)


def describe_reading(reading: Reading) -> Described:
    """The statistic that suffices, or else the one that mostly does, if the sample can tell."""
    r2, reads = np.nan_to_num(reading.r2.value), reading.reads
    if reads not in (*reading.names, NONE_OF_THESE):
        return Described(reads)
    index = int((r2 >= r2.max() - _NEAR_BEST).argmax())
    # A large statistic that just passes the bar isn't named over a small one that just misses it.
    if reads != NONE_OF_THESE and r2[index] >= SUFFICIENT_R2:
        index = reading.names.index(reads)
    elif (
        r2[index] >= MIN_R2
        and reading.best_r2.high <= r2[index] + _FAR_BETTER
        and reading.noise.value <= MAX_NOISE
    ):
        reads = f"mostly {reading.names[index]}"
    else:
        # More sequences might yet fit it, so this is weaker than "none of these".
        index, reads = int(r2.argmax()), UNKNOWN
    return Described(reads, [float(x) for x in reading.r2.at(index)])


def _shapley_shares(
    n: int, sets: list[Coalition], orders: int, seed: int
) -> tuple[list[Coalition], Array]:
    """`sets` and the further sets to knock out, and each one's coefficient in each Shapley value.

    The players are the first `n` parts. A Shapley value is a fixed linear function of the fits. The
    coefficients are `[order, player, set]`: exact ones, as a single order, for few players, and
    otherwise those of each random order.
    """
    players = range(n)
    # Each table gives the share of (a player, those knocked out before it).
    tables: list[dict[tuple[int, Coalition], float]]
    if n <= MOST_EXACT_HEADS:
        subsets = (c for size in range(n) for c in itertools.combinations(players, size))
        pairs = ((p, frozenset(gone)) for gone in subsets for p in players if p not in gone)
        tables = [{(p, gone): 1 / (n * math.comb(n - 1, len(gone))) for p, gone in pairs}]
    else:
        rng = stream(seed, "shapley")
        drawn = [rng.permutation(n).tolist() for _ in range(orders)]
        tables = [{(p, frozenset(order[:i])): 1.0 for i, p in enumerate(order)} for order in drawn]
    needed = [s for table in tables for player, gone in table for s in (gone, gone | {player})]
    index = {each: i for i, each in enumerate(dict.fromkeys([*sets, *needed]))}
    shares = np.zeros((len(tables), n, len(index)))
    for row, table in zip(shares, tables, strict=True):
        for (player, gone), share in table.items():
            row[player, index[gone | {player}]] += share
            row[player, index[gone]] -= share
    return list(index), shares


def _knock_out(
    fit: Fit,
    experiment: Experiment,
    removals: list[Removal],
    reader: KnockoutReader | None,
    n_singles: int,
) -> tuple[list[Solver], Float[Tensor, "knockout draw point scored"] | None]:
    """Run the model after each removal. The first removes nothing, and the single parts follow.

    Returns:
        For each of the experiment's repeats, a solver that averages the fits over the draws; and
        the predictions that `reader` keeps of the single knockouts.
    """
    data, n_draws = fit.data, len(experiment.draws)
    shape = len(experiment.repeats), len(removals), n_draws, len(data.batch)
    require_size("the fits of all knockouts", 2 * math.prod(shape) * len(data.outputs))
    # Each sequence's products with the mechanisms, and last with itself.
    moments = np.zeros((*shape, len(data.outputs) + 1))
    kept = reader.empty(n_singles, n_draws) if reader else None
    weights = experiment.repeat_weights(data.chosen)
    for grouped, into in zip(experiment.repeats, moments, strict=True):
        chosen = data.chosen & (weights > 0)[:, None] if grouped else data.chosen
        for (chunk, *_), ablated in experiment.run(data.batch, chosen, removals, [grouped]):
            for index, draw, logits in ablated:
                predicted = normalised(logits, data.batch).float()
                placed = predicted.new_zeros(len(chunk.rows), *data.outputs.shape[2:])
                placed.masked_scatter_(data.counted[chunk.rows, :, None], predicted)
                into[index, draw, chunk.rows.numpy()] = np.column_stack(
                    fit.moments(placed, chunk.rows)
                )
                if reader and kept is not None and not grouped and 1 <= index <= n_singles:
                    reader.keep(kept[index - 1], draw, chunk, predicted)
    moments[1:] = moments[0] + weights.numpy()[:, None] * (moments[1:] - moments[0])

    def solve(repeat: Array, counts: Array) -> Array:
        solved = [[fit.solve((x[:, :-1], x[:, -1]), counts) for x in draws] for draws in repeat]
        return np.stack([np.mean(draws, axis=0) for draws in solved], axis=1)

    return [partial(solve, repeat) for repeat in moments], kept


class _Attributor:
    """The work of `attribute` that is the same for every model. Call it with a model."""

    def __init__(
        self,
        base: Decomposer,
        options: AblationOptions,
        parts: Parts | None,
        shapley: bool,
        orders: int,
        describe: Describe,
        statistics: Statistics,
    ) -> None:
        self._base, self._parts, self._shapley, self._orders = base, parts, shapley, orders
        self._options, self._reference = options, base.fitted.batch
        # Means come from in-distribution sequences, and exist only as far as those reach.
        ood, longest = base.ood, int(self._reference.mask.sum(dim=1).max())
        chosen = ood.chosen & (torch.arange(ood.chosen.shape[1]) < longest)
        self._ood_kl = replace(scoring("kl_truth", ood.batch, None), chosen=chosen)
        self._describe, self._reader, self._settings = describe, None, base.settings
        try:
            if describe != "none":
                self._reader = KnockoutReader(base, statistics)
        except MixlensError as error:
            # The weights need no statistics, so the limits of those don't stop the analysis.
            if statistics is not None and len(base.task.scored_tokens) <= MAX_SYMBOLS:
                raise
            self._settings = base.settings | {"no_statistics": str(error)}

    def __call__(self, model: Any) -> xr.Dataset:
        base, cfg = self._base, Caller(model).backend.cfg
        on_a_grid = self._parts is None
        named = placed_sets([*map(str, heads(cfg) + mlps(cfg))] if on_a_grid else self._parts, cfg)
        members, n = list(named.values()), len(named)
        n_players = len(heads(cfg)) if on_a_grid else n
        sets = [Coalition(), *(Coalition([place]) for place in range(n))]
        if self._shapley:
            sets, shares = _shapley_shares(n_players, sets, self._orders, base.seed)
        removals = [removal_of({part for i in each for part in members[i]}) for each in sets]
        singles = removals[1 : 1 + n]

        experiment = Experiment(model, self._options, self._reference, singles)
        intact = IntactFit(base, base.fitted.predictions(experiment.caller))
        reader = self._reader if self._reader and self._reader.shares_sample else None
        solvers, kept = _knock_out(intact.blend.fit, experiment, removals, reader, n)

        def lost_and_shapley(weights: Array, r2: Array) -> Array:
            accounted = weights @ intact.fit.together * r2
            before, after = accounted[:, :1], accounted[:, 1 : 1 + n]
            with np.errstate(divide="ignore", invalid="ignore"):
                lost = np.where(after > 0, 1 - after / before, 1)
            if not self._shapley:
                return lost
            return np.concatenate([lost, shares.mean(axis=0) @ weights], axis=1)

        refit = intact.refit(solvers, n, lost_and_shapley, experiment.replacements.groups)
        lost, carries = _carried(refit.derived.at(np.s_[:n]), intact)
        estimates = {
            "weight_change": refit.change,
            "lost": lost,
            "r2_after": refit.r2,
            "ood_kl_change": self._ood_change(experiment, singles),
        }
        flags = {"carries": carries, "poor_fit": refit.r2.value < MIN_R2}
        described = self._described(model, singles, kept, flags["poor_fit"])

        grid = np.arange(n)
        axes: dict[str, Any] = {"part": list(named)}
        if on_a_grid:
            grid = on_grid(cfg, range(n_players))
            axes = {"layer": np.arange(cfg.n_layers), "head": np.arange(cfg.n_heads)}
        variables = intact.variables() | _of_parts(estimates, flags, described, grid, list(axes))
        if n > n_players:
            mlp_grid = on_grid(cfg, range(n_players, n), of_mlps=True)
            of_mlps = _of_parts(estimates, flags, described, mlp_grid, ["layer"])
            variables |= {f"mlp_{name}": value for name, value in of_mlps.items()}
        if self._shapley:
            weights = solvers[0](np.ones((1, len(self._reference))))[0, :, :-1]
            values = refit.derived.at(np.s_[n:])
            variables |= _shapley_variables(values, shares @ weights, grid, [*axes, "mechanism"])
        notes = [*intact.warnings, *experiment.replacements.warnings()]
        if intact.r2.value < MIN_R2:
            notes.append(
                f"{POOR_FIT} before any knockout, so no part is said to carry one: go by each "
                "part's effect on the OOD KL, and by what the model reads without it"
            )
        coords = axes | {"mechanism": base.names, "space": intact.fit.space}
        return make_result("attribute", variables, coords, settings=self._settings, warnings=notes)

    def _ood_change(self, experiment: Experiment, singles: list[Removal]) -> Estimate:
        batch, sizes = self._base.ood.batch, self._ood_kl.chosen.sum(dim=1)
        intact, sums = experiment.effects(batch, self._ood_kl, singles, experiment.repeats)
        value, low, high = experiment.mean(sums[..., 0].numpy(), sizes)
        # A KL can't fall below 0.
        most = bootstrap.mean(intact[:, 0], sizes, seed=self._base.seed).high
        return Estimate(value, np.maximum(low, -most), high)

    def _described(
        self, model: Any, singles: list[Removal], kept: Tensor | None, poor: NDArray[np.bool_]
    ) -> list[Described]:
        """What the model reads without each part. Without `kept` predictions it is run again."""
        described = [Described()] * len(singles)
        places = np.flatnonzero(poor | (self._describe == "all"))
        if self._reader is None or not places.size:
            return described
        if kept is None:
            removals = [singles[place] for place in places]
            predictions = self._reader.predictions(model, self._options, removals)
        else:
            predictions = kept[places]
        for place, draws in zip(places, predictions, strict=True):
            described[place] = self._reader(draws)
        return described


def _carried(lost: Estimate, intact: IntactFit) -> tuple[Estimate, NDArray[np.bool_]]:
    """The shares lost of the mechanisms that the intact model runs, and which parts carry each."""
    runs = (intact.fit.together @ intact.weight.value >= LEAST_WEIGHT) & (intact.r2.value >= MIN_R2)
    runs[-1] = False  # The null is the lack of a mechanism.
    lost = lost.mapped(lambda share: np.where(runs, share.clip(max=1), np.nan))
    return lost, (lost.value >= LEAST_LOST) & (lost.low > 0)


def _shapley_variables(
    values: Estimate, by_order: Array, grid: NDArray[np.int64], dims: list[str]
) -> dict[str, Any]:
    variables = values.mapped(lambda value: value.clip(-1, 1)).at(grid).variables("shapley", dims)
    error = by_order[:, grid].std(axis=0) / max(1, len(by_order) - 1) ** 0.5
    return without_gaps(variables | {"shapley_error": (dims, error)}, grid)


def _of_parts(
    estimates: dict[str, Estimate],
    flags: dict[str, NDArray[np.bool_]],
    described: list[Described],
    grid: NDArray[np.int64],
    dims: list[str],
) -> dict[str, Any]:
    """Variables `[part]` or `[part, mechanism]`, with the parts laid out along `dims` as in `grid`."""
    dims_by_rank = {1: dims, 2: [*dims, "mechanism"]}
    variables: dict[str, Any] = {}
    for name, estimate in estimates.items():
        variables |= estimate.at(grid).variables(name, dims_by_rank[estimate.value.ndim])
    variables |= {name: (dims_by_rank[flag.ndim], flag[grid]) for name, flag in flags.items()}
    variables["reads_after"] = dims, np.array([each.reads for each in described])[grid]
    reads_r2 = Estimate(*np.array([each.r2 for each in described]).T).at(grid)
    return without_gaps(variables | reads_r2.variables("reads_r2", dims), grid)


@analysis()
def attribute(
    model: Source,
    task: Task | None = None,
    *,
    parts: Parts | None = None,
    ablation: UnpairedAblation = "mean",
    space: SingleSpace = SPACE,
    shapley: bool = False,
    orders: Annotated[int, Ge(2), Le(10**5)] = 16,
    describe: Describe = "all",
    statistics: Statistics = None,
    mechanisms: Mechanisms = None,
    tempered: Positive | None = None,
    positions: Positions = None,
    epsilon: Epsilon = EPSILON,
    draws: Draws = DRAWS,
    n_sequences: Sequences = N_SEQUENCES,
    seed: Seed = 0,
) -> xr.Dataset:
    """Knock out each head and MLP and `decompose` again, to find the parts that carry each mechanism.

    A mechanism accounts for its weight × R² of the predictions, so a knockout removes it by taking
    its weight, or by leaving a model that no blend fits. A part *carries* a mechanism if its knockout
    removes a third of that or more, with an interval that excludes 0. This is judged for each
    mechanism with a weight of 0.1 or more, in an intact fit with an R² of 0.8 or more. Parts that can
    replace each other carry nothing alone: see `shapley`.

    Args:
        model: a transformer; or a `Series` or a `Sweep`, which add the dimension `step` and the
            sweep's axes to the result.
        task: the task that the model was trained on. A series or a sweep knows its own.
        parts: in place of each head and MLP, the sets to knock out, as in `knockout`: such as
            `["mlp1.17", "mlp1.0:16", "0.1 1.2"]`. They are also the players of `shapley`.
        ablation: what replaces a part's output, as in `knockout`, but not a counterfactual.
        space: whether probabilities or logits are blended, as in `decompose`.
        shapley: also average each head's effect over all orders of knocking heads out, which shares
            the credit among redundant heads. Exact up to 8 heads, and else from `orders` orders.
        orders: how many random orders estimate the Shapley values of a model with over 8 heads.
        describe: for which knockouts to find what the model still reads: "all", those after which
            the mechanisms are "poor_fits", or "none".
        statistics: the names of the statistics to try for that, or your own by name, as in
            `statistics_used`. Fewer are faster.
        mechanisms: the candidate algorithms: the names of some of the task's, predictors by name,
            or a function from a run's task to those. By default all of the task's.
        tempered: add Bayes at this temperature as the mechanism "tempered". It is a control, since
            tempered retrieval can pass for in-context learning.
        positions: the positions that are scored, such as "9:13", -1 or "50%:". By default all.
        epsilon: the floor under probabilities before their logarithm is taken.
        draws: how many draws of noise or of resampled outputs the result is averaged over.
        n_sequences: how many sequences to sample.
        seed: seeds the sampled data, any noise, and the resampling behind the intervals.

    Returns:
        `carries[layer, head, mechanism]`, and `lost`, the share of the mechanism that the knockout
        removes, which is NaN for one that isn't judged. `weight_change[layer, head, mechanism]`,
        after − before; `r2_after[layer, head]`, with the flag `poor_fit` below 0.8, where the weights
        that rise mean little; the measured `ood_kl_change[layer, head]`. The same for MLPs, as
        `mlp_…[layer]`. The intact `weight` and `r2` are those of `decompose`, and any sharpness that
        it fits is kept for the knockouts. `shapley[layer, head, mechanism]` sums to the change
        without any head, and `shapley_error` is its standard error over sampled orders. With
        `parts`, the dimension `part` takes the place of `layer` and `head`.

        `reads_after[layer, head]`, the statistic of the context that the knocked-out model reads, as
        in `statistics_used`, and its held-out `reads_r2`. It is "mostly …" if that R² is between 0.8
        and 0.9; "unknown" below, or where the sample can't tell which statistic is best; and "" where
        it wasn't asked for, or the task is past the limits of `statistics_used`. However small
        `n_sequences` is, this is measured on at least 300 sequences and 2,048 scored positions.

    Example:
        >>> model, task = ml.circuits.induction_model(), ml.MarkovMixture(n_states=4, length=24)
        >>> result = ml.attribute(model, task, describe="none", n_sequences=30)
        >>> result["carries"].sel(mechanism="BICL").values.tolist()  # [layer][head]
        [[True], [True]]
    """
    require_parts(parts)

    def prepare(own: Task | None) -> Analysis:
        base = Decomposer(
            task_or_default(task, own),
            space=space,
            mechanisms=mechanisms,
            tempered=tempered,
            positions=positions,
            epsilon=epsilon,
            n_sequences=n_sequences,
            seed=seed,
        )
        options = AblationOptions(ablation=ablation, draws=draws, seed=seed)
        return _Attributor(base, options, parts, shapley, orders, describe, statistics)

    return lift(model, prepare)
