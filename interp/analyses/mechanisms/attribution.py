"""Which heads carry which mechanism: knock each out, and decompose again."""

import itertools
import math
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
import torch
import xarray as xr
from annotated_types import Ge, Gt, Le, Lt

from mixlens.errors import MixlensError
from mixlens.interp.analyses.algorithms.statistics_inputs import MAX_SYMBOLS, Statistics
from mixlens.interp.analyses.mechanisms.decomposition import (
    EPSILON,
    MIN_R2,
    SPACE,
    Decomposer,
    Fit,
    SingleSpace,
    allowing_for_floor,
    with_intervals,
)
from mixlens.interp.analyses.mechanisms.outputs import Mechanisms
from mixlens.interp.analyses.mechanisms.reads_after import (
    UNKNOWN,
    Described,
    KnockoutReader,
    reads_variables,
)
from mixlens.interp.inputs.options import DRAWS, N_SEQUENCES, Draws, Seed, Sequences
from mixlens.interp.inputs.parts import Part, heads, mlps, on_grid, without_gaps
from mixlens.interp.inputs.positions import Positions
from mixlens.interp.interventions.cutting import Removal
from mixlens.interp.interventions.experiment import Experiment
from mixlens.interp.interventions.prompts import AblationOptions
from mixlens.interp.interventions.replacements import UnpairedAblation
from mixlens.interp.lifting.declaring import analysis
from mixlens.interp.lifting.lift import Analysis, Source, lift, task_or_default
from mixlens.interp.predictors.calling import Chunk
from mixlens.interp.predictors.metrics import scoring
from mixlens.interp.predictors.scoring import normalised
from mixlens.interp.results.provenance import make_result
from mixlens.interp.stats import bootstrap
from mixlens.interp.stats.bootstrap import Array, Estimate
from mixlens.seeds import stream
from mixlens.signatures import Positive
from mixlens.tasks.task import Task, require_size

MOST_EXACT_HEADS = 8
Coalition = frozenset[Part]
Describe = Literal["all", "poor_fits", "none"]


def _shapley_terms(
    players: list[Part], orders: int, seed: int
) -> list[dict[tuple[Part, Coalition], float]]:
    """The share of each (player, those gone before it): one exact table, or one for each order."""
    n = len(players)
    if n <= MOST_EXACT_HEADS:
        subsets = (c for size in range(n) for c in itertools.combinations(players, size))
        pairs = ((p, frozenset(gone)) for gone in subsets for p in players if p not in gone)
        return [{(p, gone): 1 / (n * math.comb(n - 1, len(gone))) for p, gone in pairs}]
    rng = stream(seed, "shapley")
    drawn = [[players[index] for index in rng.permutation(n)] for _ in range(orders)]
    return [{(p, frozenset(order[:i])): 1.0 for i, p in enumerate(order)} for order in drawn]


class _Refits:
    """The decomposition without each set of parts, as a function of the resampled sequences.

    Attributes:
        intact: the log-probabilities of the first set, which is empty.
        kept: what `reader` keeps of the predictions without each of the next `n_singles` sets.
    """

    def __init__(
        self,
        fit: Fit,
        experiment: Experiment,
        sets: list[Coalition],
        reader: KnockoutReader | None,
        n_singles: int,
    ) -> None:
        data, self._fit, self.index = fit.data, fit, {s: i for i, s in enumerate(sets)}
        shape = len(experiment.repeats) * len(sets), len(experiment.draws), len(data.batch)
        require_size("the fits of all knockouts", 2 * math.prod(shape) * len(data.outputs))
        self._cross, self._norm = np.zeros((*shape, len(data.outputs))), np.zeros(shape)
        self.intact = torch.zeros_like(data.outputs[0])
        self.kept = reader.empty(n_singles, len(experiment.draws)) if reader else torch.zeros(0, 0)
        passes = experiment.run(data.batch, data.chosen, [*map(Removal, sets)], experiment.repeats)
        for (chunk, *_), ablated in passes:
            for index, draw, logits in ablated:
                where, placed = (index, draw, chunk.rows.numpy()), self._placed(chunk, logits)
                self._cross[where], self._norm[where] = fit.moments(placed, chunk.rows)
                if index == 0:
                    self.intact[chunk.rows] = placed
                elif reader and index <= n_singles and draw < self.kept.shape[1]:
                    reader.keep(self.kept[index - 1, draw], chunk.rows, placed)

    def _placed(self, chunk: Chunk, logits: torch.Tensor) -> torch.Tensor:
        data = self._fit.data
        placed = torch.zeros(len(chunk.rows), *data.outputs.shape[2:], dtype=torch.float32)
        placed[data.counted[chunk.rows]] = normalised(logits, data.batch).float()
        return placed

    def __call__(self, counts: Array, grouped: bool = False) -> Array:
        """Weights and then R², `[resample, set, mechanism + 1]`, averaged over draws."""
        repeat = np.s_[len(self.index) :] if grouped else np.s_[: len(self.index)]
        solved = [
            np.mean([self._fit.solve(pair, counts) for pair in zip(*moments, strict=True)], axis=0)
            for moments in zip(self._cross[repeat], self._norm[repeat], strict=True)
        ]
        return np.stack(solved, axis=1)


class _Attributor:
    def __init__(
        self,
        base: Decomposer,
        options: AblationOptions,
        shapley: bool,
        orders: int,
        describe: Describe,
        statistics: Statistics,
    ) -> None:
        self._base, self._shapley, self._orders = base, shapley, orders
        self._options, self._reference = options, base.fitted.batch
        # Means come from in-distribution sequences, and exist only as far as those reach.
        ood, longest = base.ood, int(self._reference.mask.sum(dim=1).max())
        chosen = ood.chosen & (torch.arange(ood.chosen.shape[1]) < longest)
        self._ood_kl = replace(scoring("kl_truth", ood.batch, None), chosen=chosen)
        self._describe, self._reader, self._notes = describe, None, list[str]()
        try:
            if describe != "none":
                prompts = self._reference, base.fitted.chosen
                self._reader = KnockoutReader(base.task, *prompts, statistics, base.seed)
        except MixlensError as error:
            # The weights need no statistics, so the limits of those don't stop the analysis.
            if statistics is not None and len(base.task.scored_tokens) <= MAX_SYMBOLS:
                raise
            self._notes = [f"reads_after is empty, because {str(error).replace('; ', ', ')}"]

    def __call__(self, model: Any) -> tuple[dict[str, Any], list[str]]:
        experiment, seed = Experiment(model, self._options, self._reference), self._base.seed
        cfg, [fit] = experiment.graph.cfg, self._base.fits
        players = heads(cfg)
        singles = [frozenset([part]) for part in players + mlps(cfg)]
        tables = _shapley_terms(players, self._orders, seed) if self._shapley else []
        coalitions = [s for t in tables for player, gone in t for s in (gone, gone | {player})]
        sets = list(dict.fromkeys([frozenset(), *singles, *coalitions]))
        refits = _Refits(fit, experiment, sets, self._reader, len(singles))
        # Each Shapley value is a fixed linear function of the fits.
        shares = np.zeros((len(tables), len(players), len(sets)))
        for share, table in zip(shares, tables, strict=True):
            for (player, gone), part in table.items():
                share[players.index(player), refits.index[gone | {player}]] += part
                share[players.index(player), refits.index[gone]] -= part

        def statistic(counts: Array, grouped: bool = False) -> Array:
            solved = refits(counts, grouped)
            changes = solved[:, 1 : 1 + len(singles)] - solved[:, :1]
            changes[..., -1] += solved[:, :1, -1]
            values = [shares.mean(axis=0) @ solved] if tables else []
            return np.concatenate([solved[:, :1], changes, *values], axis=1)

        fitted = bootstrap.estimate(statistic, len(self._reference), seed=seed)
        if (groups := experiment.replacements.groups) and len(experiment.repeats) > 1:
            rows = range(len(self._reference))
            fitted = groups.widened(fitted, statistic, partial(statistic, grouped=True), rows)
            fitted = fitted.mapped(lambda ends: ends.clip(-1, 1))
            r2_after = fitted.low[1 : 1 + len(singles), -1]
            r2_after.clip(min=0, out=r2_after)
        batch, removals = self._base.ood.batch, [*map(Removal, singles)]
        _, sums = experiment.sums(batch, self._ood_kl, removals, repeats=experiment.repeats)
        ood = experiment.mean(sums.unflatten(1, (-1, len(singles))), self._ood_kl.chosen.sum(dim=1))
        solve = partial(fit.solve, fit.moments(refits.intact))
        intact = with_intervals(solve, len(self._reference), seed)
        weight, notes = intact.at(np.s_[:-1]), list[str]()
        if fit.space == "logit":
            weight, notes = allowing_for_floor(weight, refits.intact, self._base.other_floors)
        variables = weight.variables("weight", ["mechanism"]) | intact.at(-1).variables("r2")
        poor, described = (
            fitted.value[1 : 1 + len(singles), -1] < MIN_R2,
            [Described()] * len(singles),
        )
        if self._reader:
            for place in np.flatnonzero(poor | (self._describe == "all")):
                described[place] = self._reader(refits.kept[place])
        grid, of_mlps = on_grid(cfg, range(len(players))), np.arange(len(players), len(singles))
        of_mlps = on_grid(cfg, of_mlps, of_mlps=True) if of_mlps.size else of_mlps
        places = {"": (grid, ["layer", "head"]), "mlp_": (of_mlps, ["layer"])}
        for prefix, (index, dims) in places.items():
            if index.size:
                own = _of_parts(fitted.at(1 + index), ood.at(index), dims)
                own |= reads_variables(described, index, dims)
                variables |= {
                    prefix + name: value for name, value in without_gaps(own, index).items()
                }
        if tables:
            dims = ["layer", "head", "mechanism"]
            own = fitted.at((1 + len(singles) + grid, np.s_[:-1])).variables("shapley", dims)
            by_order = (shares @ refits(np.ones((1, len(self._reference))))[0])[:, grid, :-1]
            own["shapley_error"] = dims, by_order.std(axis=0) / max(1, len(tables) - 1) ** 0.5
            variables |= without_gaps(own, grid)
        notes += experiment.replacements.warnings() + self._base.confusions(fit) + self._notes
        if (poor & [each.reads in ("", UNKNOWN) for each in described]).any():
            advice = ", or raise n_sequences" * bool(self._reader)
            fits = (
                "neither the mechanisms nor a statistic fit"
                if self._reader
                else "no mechanisms fit"
            )
            notes.append(
                f"after some knockouts {fits} the model (R² is below {MIN_R2}): don't rely on "
                f"the changes marked poor_fit{advice}"
            )
        return variables, notes


def _of_parts(fitted: Estimate, ood: Estimate, dims: list[str]) -> dict[str, Any]:
    r2 = fitted.at((..., -1))
    variables = fitted.at((..., np.s_[:-1])).variables("weight_change", [*dims, "mechanism"])
    variables |= r2.variables("r2_after", dims) | ood.variables("ood_kl_change", dims)
    variables["poor_fit"] = dims, r2.value < MIN_R2
    return variables


@analysis()
def attribute(
    model: Source,
    task: Task | None = None,
    *,
    ablation: UnpairedAblation = "mean",
    space: SingleSpace = SPACE,
    shapley: bool = False,
    orders: Annotated[int, Ge(2), Le(10**5)] = 16,
    describe: Describe = "all",
    statistics: Statistics = None,
    mechanisms: Mechanisms = None,
    tempered: Positive | None = None,
    positions: Positions = None,
    epsilon: Annotated[float, Gt(0), Lt(1)] = EPSILON,
    draws: Draws = DRAWS,
    n_sequences: Sequences = N_SEQUENCES,
    seed: Seed = 0,
) -> xr.Dataset:
    """Knock out each head and MLP and `decompose` again. A part carries the weight that falls.

    For neurons, `decompose` the model with and without a `Knockout` of them.

    Args:
        ablation: what replaces a part's output, as in `ablate`, but not a counterfactual.
        orders: how many random orders estimate the Shapley values of a model with over 8 heads.
        shapley: also average each head's effect over all orders of knocking heads out, which shares
            the credit among redundant heads. Exact up to 8 heads, and else from `orders` orders.
        describe: for which knockouts to find what the model still reads: "all", those after which
            the mechanisms are "poor_fits", or "none".
        statistics: the names of the statistics to try for that, or your own by name, as in
            `statistics_used`. Fewer are faster.

    Returns:
        `weight_change[layer, head, mechanism]`, after − before; `r2_after[layer, head]` with the flag
        `poor_fit`; the measured `ood_kl_change[layer, head]`; the same for MLPs, as `mlp_…[layer]`;
        the intact `weight` and `r2`. `shapley[layer, head, mechanism]` sums to the change without
        any head, and `shapley_error` is its standard error over sampled orders.

        `reads_after[layer, head]`, the statistic of the context that the knocked-out model reads, as
        in `statistics_used`, and its held-out `reads_r2`. It is "mostly …" if that R² is between 0.8
        and 0.9, "unknown" below, and "" where it wasn't asked for. R² is a lower bound that rises
        with `n_sequences`, and with few sequences a larger statistic may go unnoticed.

    Example:
        >>> model, task = ml.circuits.induction_model(), ml.MarkovMixture(n_states=4, length=24)
        >>> ml.attribute(model, task, n_sequences=16)["weight_change"].dims
        ('layer', 'head', 'mechanism')
    """
    options: Any = {"space": space, "mechanisms": mechanisms, "tempered": tempered, "seed": seed}
    options |= {"positions": positions, "epsilon": epsilon, "n_sequences": n_sequences}

    def prepare(own: Task | None) -> Analysis:
        base = Decomposer(task_or_default(task, own), **options)
        setup = AblationOptions(ablation=ablation, draws=draws, seed=seed)
        attributor = _Attributor(base, setup, shapley, orders, describe, statistics)
        settings = base.settings

        def analyse(predictor: Any) -> xr.Dataset:
            variables, notes = attributor(predictor)
            layers, indices = map(np.arange, variables["r2_after"][1].shape)
            coords: Any = {"layer": layers, "head": indices, "mechanism": base.names}
            coords["space"] = base.fits[0].space
            return make_result("attribute", variables, coords, settings=settings, warnings=notes)

        return analyse

    return lift(model, prepare)
