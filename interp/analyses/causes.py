"""Decomposing a model again after its attention is clamped or its weights are grafted."""

from functools import cached_property, partial
from typing import Annotated, Any, NamedTuple

import numpy as np
import scipy.special
import torch
import xarray as xr
from annotated_types import Ge, Le
from torch import Tensor

from mixlens.interp import bootstrap
from mixlens.interp.analyses.blend import Blend, Fitted, allowing_for_confounds, possible_change
from mixlens.interp.analyses.decomposition import (
    EPSILON,
    MIN_R2,
    POOR_FIT,
    SPACE,
    Decomposer,
    Epsilon,
    SingleSpace,
)
from mixlens.interp.analyses.mechanisms import Fit, Mechanisms
from mixlens.interp.bootstrap import Array, Estimate
from mixlens.interp.calling import Caller, LayeredModel
from mixlens.interp.declaring import analysis
from mixlens.interp.inputs.options import DRAWS, N_SEQUENCES, Seed, SeveralSequences
from mixlens.interp.inputs.parts import Parts, heads
from mixlens.interp.inputs.positions import Positions
from mixlens.interp.interventions.clamp import Clamp
from mixlens.interp.interventions.grafting import (
    donor_notes,
    graft_sets,
    require_graftable,
    with_weights,
)
from mixlens.interp.lift import Analysis, Paired, Partner, Source, lift, task_or_default
from mixlens.interp.results import make_result
from mixlens.models.forward.patterns import PatternName
from mixlens.seeds import stream
from mixlens.signatures import NonNegative, Positive
from mixlens.tasks.task import Predictor, Task, require_discrete

# Of a smaller weight, the share that is kept is noise.
_LEAST_WEIGHT = 0.05


def _after_clamps(
    fit: Fit, intact: Blend, clamped: list[Blend], seed: int
) -> tuple[Estimate, Estimate, Estimate]:
    """The weights `[layer, mechanism]`, R² `[layer]`, and the share of each weight that is kept."""

    def statistic(counts: Array) -> Array:
        after = np.stack([blend.solve(counts) for blend in clamped], axis=1)
        before = intact.solve(counts)[:, None, :-1]
        with np.errstate(divide="ignore", invalid="ignore"):
            kept = (after[..., :-1] @ fit.together) / (before @ fit.together)
        return np.concatenate([after, kept], axis=-1)

    fits, n = bootstrap.estimate(statistic, len(fit.gram), seed=seed), len(fit.together)
    weight = allowing_for_confounds(fits.at(np.s_[:, :n]), fit)
    return weight, fits.at(np.s_[:, n]), fits.at(np.s_[:, n + 1 :])


@analysis()
def clamp_layers(
    model: Source,
    task: Task | None = None,
    *,
    pattern: PatternName = "uniform",
    space: SingleSpace = SPACE,
    mechanisms: Mechanisms = None,
    positions: Positions = None,
    n_sequences: SeveralSequences = N_SEQUENCES,
    seed: Seed = 0,
) -> xr.Dataset:
    """Clamp the attention of each layer in turn, and `decompose` again.

    Args:
        model: a transformer; or a `Series` or a `Sweep`, which add the dimension `step` and the
            sweep's axes to the result.
        task: the task that the model was trained on. A series or a sweep knows its own.
        pattern: how all of the layer's heads attend, as in `Clamp`.
        space: whether probabilities or logits are blended, as in `decompose`.
        mechanisms: the candidate algorithms: the names of some of the task's, predictors by name,
            or a function from a run's task to those. By default all of the task's.
        positions: the positions that are scored, such as "9:13", -1 or "50%:". By default all.
        n_sequences: how many sequences to sample.
        seed: seeds the sampled data, any noise, and the resampling behind the intervals.

    Returns:
        The intact `weight[mechanism]` and `r2`. Under each clamp, `weight_after[layer, mechanism]`
        and `r2_after[layer]`, with the flag `poor_fit` below 0.8. `kept[layer, mechanism]` is
        after / before, with intervals paired by sequence, and NaN for a weight under 0.05.

    Example:
        >>> task = ml.MarkovMixture(n_chains=4, length=48)
        >>> model = ml.circuits.retrieval_model(task)
        >>> result = ml.clamp_layers(model, task, positions="50%:", n_sequences=30)
        >>> round(result["kept"].sel(layer=1, mechanism="BLBA").item(), 2)
        1.0
    """

    def prepare(own: Task | None) -> Analysis:
        base = Decomposer(
            task_or_default(task, own),
            space=space,
            mechanisms=mechanisms,
            positions=positions,
            n_sequences=n_sequences,
            seed=seed,
        )
        [fit] = base.fits
        if pattern == "induction":
            require_discrete(
                "the pattern induction", fit.data.batch, "use uniform or previous_token"
            )

        def analyse(intact: Any) -> xr.Dataset:
            layers = sorted({head.layer for head in heads(Caller(intact).backend.cfg)})
            clamped = [Clamp(f"{layer}.*", pattern=pattern).apply(intact) for layer in layers]
            predicted = base.fitted.predictions(Caller(intact))
            blend = Blend(fit, predicted)
            weight, r2, _, notes = blend.fitted(predicted, base.names, seed)
            blends = [Blend(fit, base.fitted.predictions(Caller(each))) for each in clamped]
            after, r2_after, kept = _after_clamps(fit, blend, blends, seed)
            known = np.where(fit.together @ weight.value >= _LEAST_WEIGHT, 1, np.nan)
            dims, poor = ["layer", "mechanism"], np.minimum(r2_after.value, r2.value) < MIN_R2
            variables = after.variables("weight_after", dims)
            variables |= kept.mapped(lambda share: share * known).variables("kept", dims)
            variables |= weight.variables("weight", ["mechanism"])
            variables |= r2.variables("r2") | r2_after.variables("r2_after", ["layer"])
            variables["poor_fit"] = "layer", poor
            if poor.any():
                notes.append(
                    f"before or after some clamps {POOR_FIT}: don't take the weights that are "
                    "marked as poor fits for mechanisms that the model runs"
                )
            coords = {
                "layer": layers,
                "mechanism": base.names,
                "space": fit.space,
                "pattern": pattern,
            }
            settings = base.settings
            return make_result("clamp_layers", variables, coords, settings=settings, warnings=notes)

        return analyse

    return lift(model, prepare)


class _Measured(NamedTuple):
    """One model's blend, its summed loss for each sequence, and its OOD KL."""

    blend: Blend
    loss: Array
    ood_kl: Estimate | None


def _random_change(seed: int, draw: int, name: str, own: Tensor, donated: Tensor) -> Tensor:
    """Weights as far from the model's as the donor's are, in a random direction."""
    noise = torch.from_numpy(stream(seed, f"graft {name}", draw).standard_normal(own.shape))
    distance = float((donated.double() - own.double()).square().sum().sqrt())
    return own + (noise * distance / noise.square().sum().sqrt()).to(own)


class _Grafter:
    """Grafts each donor's parts into one recipient, and decomposes on one prepared fit."""

    def __init__(self, base: Decomposer, parts: Any, draws: int) -> None:
        self._base, [self._fit], self._parts, self._draws = base, base.fits, parts, draws
        self._intact: tuple[_Measured, Fitted] | None = None

    @cached_property
    def _targets(self) -> tuple[Tensor, Tensor]:
        """Real targets or the columns of tokens, and which counted positions have one."""
        data = self._fit.data
        used = data.chosen.any(dim=0)
        targets, known = data.batch.targets[:, used], data.batch.has_target[:, used]
        if not data.output.real:
            matches = targets[..., None] == torch.tensor(data.batch.scored_tokens)
            targets, known = matches.int().argmax(dim=-1), matches.any(dim=-1)
        return targets, known & data.counted

    def _measure(self, model: Any, *, ood: bool = True) -> tuple[_Measured, Tensor]:
        """And the model's predictions on the fitted sequences."""
        base, caller = self._base, Caller(model, onto=self._fit.data.device)
        predicted = base.fitted.predictions(caller)
        targets, known = self._targets
        losses = base.fitted.output.loss(predicted.cpu(), targets)
        loss = losses.where(known, 0).double().sum(dim=1).numpy()
        ood_kl = base.kl(base.ood, base.ood.predictions(caller)) if ood else None
        return _Measured(Blend(self._fit, predicted), loss, ood_kl), predicted

    def __call__(self, donor: Any, into: Partner) -> xr.Dataset:
        base, seed = self._base, self._base.seed
        # A run's interventions act on the grafted model. Those on a mere donor are refused.
        if into.step is not None or not isinstance(donor, LayeredModel):
            donor = Caller(donor).backend.model
        require_graftable(into.model, donor)
        sets = graft_sets(self._parts, into.model.cfg)
        if self._intact is None:
            intact, predicted = self._measure(into.edit(into.model))
            self._intact = intact, intact.blend.fitted(predicted, base.names, seed)
        intact, before = self._intact
        changes = [partial(_random_change, seed, draw) for draw in range(self._draws)]
        rows = []  # for each set of parts, the graft and then its controls
        for parts in sets.values():
            changed = partial(with_weights, into.model, donor, parts)
            controls = [self._measure(into.edit(changed(new)), ood=False)[0] for new in changes]
            rows.append([self._measure(into.edit(changed()))[0], *controls])
        variables = self._fits(intact, before, rows)
        variables |= self._losses(intact, [row[0] for row in rows])
        notes = [*donor_notes(into.model, donor), *before.warnings]
        if variables["poor_fit"][1].any():
            notes.append(
                f"before or after some grafts {POOR_FIT}: don't take the changes that are marked "
                "as poor fits for a mechanism that has come back"
            )
        coords = {"part": list(sets), "mechanism": base.names, "space": self._fit.space}
        return make_result("graft_sweep", variables, coords, settings=base.settings, warnings=notes)

    def _fits(
        self, intact: _Measured, fitted: Fitted, rows: list[list[_Measured]]
    ) -> dict[str, Any]:
        def statistic(counts: Array) -> Array:
            """`[resample, quantity, part, mechanism + 1]`, where the last entry is R²."""
            solved = np.array([[each.blend.solve(counts) for each in row] for row in rows])
            after, *controls = solved.transpose(1, 2, 0, 3)
            before = intact.blend.solve(counts)[:, None]
            quantities = [after, after - before]
            if controls:
                mean, spread = np.mean(controls, axis=0), np.std(controls, axis=0, ddof=1)
                quantities += [mean - before, after - mean, spread]
            return np.stack(quantities, axis=1)

        fits = bootstrap.estimate(statistic, len(intact.loss), seed=self._base.seed)
        after, change, *of_controls = (fits.at(np.s_[i, :, :-1]) for i in range(len(fits.value)))
        fit, dims, r2 = self._fit, ["part", "mechanism"], fits.at(np.s_[0, :, -1])
        after = allowing_for_confounds(after, fit)
        variables = possible_change(change, fitted.weight, fit).variables("weight_change", dims)
        variables |= after.variables("weight_after", dims)
        variables |= fitted.weight.variables("weight", ["mechanism"])
        variables |= fitted.r2.variables("r2") | r2.variables("r2_after", ["part"])
        variables["poor_fit"] = "part", np.minimum(r2.value, fitted.r2.value) < MIN_R2
        if of_controls:
            control, excess, spread = of_controls
            control, excess = (self._with_draws(each, spread.value) for each in (control, excess))
            control = possible_change(control, fitted.weight, fit)
            # The excess is minus the change from the grafted model to the mean control.
            excess = possible_change(excess.negated(), after, fit).negated()
            variables |= control.variables("control_change", dims)
            variables |= excess.variables("excess", dims)
        return variables

    def _with_draws(self, estimate: Estimate, spread: Array) -> Estimate:
        """The mean of a few random directions has an error of its own, which Student's t adds."""
        t = scipy.special.stdtrit(self._draws - 1, (1 + bootstrap.LEVEL) / 2)
        (value, low, high), error = estimate, t * spread / self._draws**0.5
        below, above = np.hypot(value - low, error), np.hypot(high - value, error)
        return Estimate(value, value - below, value + above)

    def _losses(self, intact: _Measured, grafts: list[_Measured]) -> dict[str, Any]:
        mean = partial(bootstrap.mean, sizes=self._targets[1].sum(dim=1), seed=self._base.seed)
        changes = np.stack([each.loss - intact.loss for each in grafts], axis=1)
        ood = Estimate(*np.array([each.ood_kl for each in (intact, *grafts)]).T)
        variables = mean(intact.loss).variables("loss") | ood.at(0).variables("ood_kl")
        variables |= mean(changes).variables("loss_change", ["part"])
        return variables | ood.at(np.s_[1:]).variables("ood_kl_after", ["part"])


@analysis()
def graft_sweep(
    model: Source,
    task: Task | None = None,
    *,
    parts: Parts | None = None,
    into: NonNegative | Predictor | None = None,
    controls: bool = True,
    draws: Annotated[int, Ge(2), Le(1000)] = DRAWS,
    space: SingleSpace = SPACE,
    mechanisms: Mechanisms = None,
    tempered: Positive | None = None,
    positions: Positions = None,
    epsilon: Epsilon = EPSILON,
    n_sequences: SeveralSequences = N_SEQUENCES,
    seed: Seed = 0,
) -> xr.Dataset:
    """Graft each part from each step of a run into one checkpoint, and `decompose` again.

    Args:
        model: the donors: a `Series`, whose `step` in the result is the donor's; a `Sweep`, whose
            runs are each grafted into themselves; or one `HookedTransformer`. Interventions on a
            run, and those that were on when the recipient was trained, act on each grafted model.
        task: the task that the model was trained on. A series or a sweep knows its own.
        parts: the sets that are grafted in turn, as in `ablate`. They may hold "embed" and
            "unembed". By default those two, each layer's heads together, and each MLP.
        into: the step that receives the parts, by default the run's last. In Python, also a model.
        controls: also move each part's weights as far as the graft does, in random directions.
        draws: how many random directions the control averages.
        space: whether probabilities or logits are blended, as in `decompose`.
        mechanisms: the candidate algorithms: the names of some of the task's, predictors by name,
            or a function from a run's task to those. By default all of the task's.
        tempered: add Bayes at this temperature as the mechanism "tempered". It is a control, since
            tempered retrieval can pass for in-context learning.
        positions: the positions that are scored, such as "9:13", -1 or "50%:". By default all.
        epsilon: the floor under probabilities before their logarithm is taken.
        n_sequences: how many sequences to sample.
        seed: seeds the sampled data, any noise, and the resampling behind the intervals.

    Returns:
        `weight_change[part, mechanism]`, after − before, with intervals paired by sequence;
        `weight_after`; and the recipient's own `weight[mechanism]`, `r2`, `loss` and `ood_kl`.
        `r2_after[part]`, `loss_change[part]` and `ood_kl_after[part]` show whether the grafted model
        still works. `poor_fit[part]` marks an R² below 0.8, before or after.

        The control: `control_change[part, mechanism]`, the mean change under random moves, and
        `excess`, the graft's change less that. Their intervals include the error of the draws.

    Example:
        >>> run = ml.train(ml.MarkovMixture(4, 3, length=16), "run", steps=10)
        >>> ml.graft_sweep(run, parts="mlp1", n_sequences=20)["weight_change"].dims
        ('step', 'part', 'mechanism')
    """

    def prepare(own: Task | None) -> _Grafter:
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
        return _Grafter(base, parts, draws if controls else 0)

    return lift(model, Paired(prepare, "into", into, weights_only=True))
