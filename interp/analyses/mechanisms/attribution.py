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

from mixlens.interp.analyses.mechanisms.decomposition import EPSILON, MIN_R2, Decomposer, Fit
from mixlens.interp.analyses.mechanisms.outputs import Mechanisms
from mixlens.interp.inputs.options import DRAWS, N_SEQUENCES, Draws, Seed, Sequences
from mixlens.interp.inputs.parts import Part, heads, mlps
from mixlens.interp.inputs.positions import Positions
from mixlens.interp.interventions.cutting import Removal
from mixlens.interp.interventions.experiment import Experiment
from mixlens.interp.interventions.prompts import AblationOptions
from mixlens.interp.interventions.replacements import UnpairedAblation
from mixlens.interp.lifting.declaring import analysis
from mixlens.interp.lifting.lift import Analysis, Source, lift, task_or_default
from mixlens.interp.predictors.calling import Chunk, normalised
from mixlens.interp.predictors.metrics import scoring
from mixlens.interp.results.provenance import make_result
from mixlens.interp.stats import bootstrap
from mixlens.interp.stats.bootstrap import Array, Estimate
from mixlens.seeds import stream
from mixlens.signatures import Positive
from mixlens.tasks.task import Task, require_size

MOST_EXACT_HEADS = 8
Coalition = frozenset[Part]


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
    """The decomposition without each set of parts, as a function of the resampled sequences."""

    def __init__(self, fit: Fit, experiment: Experiment, sets: list[Coalition]) -> None:
        data, self._fit, self.index = fit.data, fit, {s: i for i, s in enumerate(sets)}
        shape = len(experiment.repeats) * len(sets), len(experiment.draws), len(data.batch)
        require_size("the fits of all knockouts", 2 * math.prod(shape) * len(data.outputs))
        self._cross, self._norm = np.zeros((*shape, len(data.outputs))), np.zeros(shape)
        passes = experiment.run(data.batch, data.chosen, [*map(Removal, sets)], experiment.repeats)
        for (chunk, *_), ablated in passes:
            for index, draw, logits in ablated:
                where, placed = (index, draw, chunk.rows.numpy()), self._placed(chunk, logits)
                self._cross[where], self._norm[where] = fit.moments(placed, chunk.rows)

    def _placed(self, chunk: Chunk, logits: torch.Tensor) -> torch.Tensor:
        data = self._fit.data
        placed = torch.zeros(len(chunk.rows), *data.outputs.shape[2:], dtype=torch.float32)
        placed[data.counted[chunk.rows]] = normalised(logits, data.batch.scored_tokens).float()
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
        self, base: Decomposer, options: AblationOptions, shapley: bool, orders: int
    ) -> None:
        self._base, self._shapley, self._orders = base, shapley, orders
        self._options, self._reference = options, base.fitted.batch
        # Means come from in-distribution sequences, and exist only as far as those reach.
        ood, longest = base.ood, int(self._reference.mask.sum(dim=1).max())
        chosen = ood.chosen & (torch.arange(ood.chosen.shape[1]) < longest)
        self._ood_kl = replace(scoring("kl_truth", ood.batch, None), chosen=chosen)

    def __call__(self, model: Any) -> tuple[dict[str, Any], list[str]]:
        experiment, seed = Experiment(model, self._options, self._reference), self._base.seed
        cfg, [fit] = experiment.graph.cfg, self._base.fits
        players = heads(cfg)
        singles = [frozenset([part]) for part in players + mlps(cfg)]
        tables = _shapley_terms(players, self._orders, seed) if self._shapley else []
        coalitions = [s for t in tables for player, gone in t for s in (gone, gone | {player})]
        sets = list(dict.fromkeys([frozenset(), *singles, *coalitions]))
        refits = _Refits(fit, experiment, sets)
        # Each Shapley value is a fixed linear function of the fits.
        shares = np.zeros((len(tables), len(players), len(sets)))
        for share, table in zip(shares, tables, strict=True):
            for (player, gone), weight in table.items():
                share[players.index(player), refits.index[gone | {player}]] += weight
                share[players.index(player), refits.index[gone]] -= weight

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
        variables = fitted.at((0, np.s_[:-1])).variables("weight", ["mechanism"])
        variables |= fitted.at((0, -1)).variables("r2")
        grid = np.arange(len(players)).reshape(cfg.n_layers, cfg.n_heads)
        of_mlps = np.arange(grid.size, len(singles))
        places = {"": (grid, ["layer", "head"]), "mlp_": (of_mlps, ["layer"])}
        for prefix, (index, dims) in places.items():
            if index.size:
                variables |= _of_parts(prefix, fitted.at(1 + index), ood.at(index), dims)
        if tables:
            dims = ["layer", "head", "mechanism"]
            variables |= fitted.at((1 + len(singles) + grid, np.s_[:-1])).variables("shapley", dims)
            by_order = (shares @ refits(np.ones((1, len(self._reference))))[0])[:, grid, :-1]
            variables["shapley_error"] = dims, by_order.std(axis=0) / max(1, len(tables) - 1) ** 0.5
        notes = experiment.replacements.warnings() + self._base.confusions(fit)
        if (fitted.value[1 : 1 + len(singles), -1] < MIN_R2).any():
            notes.append(
                f"after some knockouts the mechanisms are a poor fit (R² is below {MIN_R2}), so don't "
                "rely on the changes in weight that poor_fit marks"
            )
        return variables, notes


def _of_parts(prefix: str, fitted: Estimate, ood: Estimate, dims: list[str]) -> dict[str, Any]:
    r2 = fitted.at((..., -1))
    variables = fitted.at((..., np.s_[:-1])).variables("weight_change", [*dims, "mechanism"])
    variables |= r2.variables("r2_after", dims) | ood.variables("ood_kl_change", dims)
    variables["poor_fit"] = dims, r2.value < MIN_R2
    return {prefix + name: value for name, value in variables.items()}


@analysis()
def attribute(
    model: Source,
    task: Task | None = None,
    *,
    ablation: UnpairedAblation = "mean",
    space: Literal["logit", "probability"] = "logit",
    shapley: bool = False,
    orders: Annotated[int, Ge(2), Le(10**5)] = 16,
    mechanisms: Mechanisms = None,
    tempered: Positive | None = None,
    positions: Positions = None,
    epsilon: Annotated[float, Gt(0), Lt(1)] = EPSILON,
    draws: Draws = DRAWS,
    n_sequences: Sequences = N_SEQUENCES,
    seed: Seed = 0,
) -> xr.Dataset:
    """Knock out each head and MLP and `decompose` again. A part carries the weight that falls.

    Args:
        ablation: what replaces a part's output, as in `ablate`, but not a counterfactual.
        orders: how many random orders estimate the Shapley values of a model with over 8 heads.
        shapley: also average each head's effect over all orders of knocking heads out, which shares
            the credit among redundant heads. Exact up to 8 heads, and else from `orders` orders.

    Returns:
        `weight_change[layer, head, mechanism]`, after − before; `r2_after[layer, head]` with the flag
        `poor_fit`; the measured `ood_kl_change[layer, head]`; the same for MLPs, as `mlp_…[layer]`;
        the intact `weight` and `r2`. `shapley[layer, head, mechanism]` sums to the change without
        any head, and `shapley_error` is its standard error over sampled orders.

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
        attributor, settings = _Attributor(base, setup, shapley, orders), base.settings

        def analyse(predictor: Any) -> xr.Dataset:
            variables, notes = attributor(predictor)
            layers, indices = map(np.arange, variables["r2_after"][1].shape)
            coords = {"layer": layers, "head": indices, "mechanism": base.names, "space": space}
            return make_result("attribute", variables, coords, settings=settings, warnings=notes)

        return analyse

    return lift(model, prepare)
