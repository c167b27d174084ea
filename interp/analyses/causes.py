"""Decomposing a model again after its attention is clamped or its weights are grafted."""

from functools import cached_property, partial
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
import xarray as xr
from annotated_types import Ge, Le
from jaxtyping import Bool, Float
from torch import Tensor

from mixlens.interp import bootstrap
from mixlens.interp.analyses.blend import Blend
from mixlens.interp.analyses.decomposition import (
    EPSILON,
    POOR_FIT,
    SPACE,
    Decomposer,
    Epsilon,
    SingleSpace,
)
from mixlens.interp.analyses.mechanisms import Mechanisms
from mixlens.interp.analyses.refitting import IntactFit, solver_of
from mixlens.interp.bootstrap import LEVEL, Array, Estimate, critical_t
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

# Below this weight, the share that a clamp keeps is a ratio of noise, and is reported as NaN.
_LEAST_WEIGHT = 0.05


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

        def share_kept(weights: Array, r2: Array) -> Array:
            summed = weights @ fit.together
            with np.errstate(divide="ignore", invalid="ignore"):
                return summed[:, 1:] / summed[:, :1]

        def analyse(unedited: Any) -> xr.Dataset:
            layers = sorted({head.layer for head in heads(Caller(unedited).backend.cfg)})
            clamped = [Clamp(f"{layer}.*", pattern=pattern).apply(unedited) for layer in layers]
            intact = IntactFit(base, base.fitted.predictions(Caller(unedited)))
            blends = [Blend(fit, base.fitted.predictions(Caller(each))) for each in clamped]
            refit = intact.refit([solver_of([intact.blend, *blends])], len(layers), share_kept)
            judged = fit.together @ intact.weight.value >= _LEAST_WEIGHT
            kept = refit.derived.mapped(lambda share: np.where(judged, share, np.nan))
            variables = refit.weight.variables("weight_after", ["layer", "mechanism"])
            variables |= kept.variables("kept", ["layer", "mechanism"])
            variables |= intact.fit_variables(refit, "layer")
            notes = list(intact.warnings)
            if variables["poor_fit"][1].any():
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


def _random_change(seed: int, draw: int, name: str, own: Tensor, donated: Tensor) -> Tensor:
    """Weights as far from the model's as the donor's are, in a random direction."""
    noise = torch.from_numpy(stream(seed, f"graft {name}", draw).standard_normal(own.shape))
    distance = float((donated.cpu().double() - own.cpu().double()).square().sum().sqrt())
    return own + (noise * distance / noise.square().sum().sqrt()).to(own.dtype).to(own.device)


class _Scores(NamedTuple):
    """Whether a model still works: its summed loss on each fitted sequence, and its OOD KL."""

    loss: Array
    ood_kl: Estimate


class _Grafter:
    """The work of `graft_sweep` on one recipient. Call it with each donor."""

    def __init__(self, base: Decomposer, parts: Parts | None, draws: int) -> None:
        self._base, [self._fit], self._parts, self._draws = base, base.fits, parts, draws
        self._recipient: tuple[IntactFit, _Scores] | None = None

    def __call__(self, donor: Any, into: Partner) -> xr.Dataset:
        base = self._base
        # A run's interventions act on the grafted model. Those on a mere donor are refused.
        if into.step is not None or not isinstance(donor, LayeredModel):
            donor = Caller(donor).backend.model
        require_graftable(into.model, donor)
        sets = graft_sets(self._parts, Caller(into.model).backend.cfg)
        if self._recipient is None:
            predicted, scores = self._measure(into.edit(into.model))
            self._recipient = IntactFit(base, predicted), scores
        intact, scores_before = self._recipient

        grafts, controls, scores_after = [], [], []
        for parts in sets.values():
            predicted, scores = self._measure(into.edit(with_weights(into.model, donor, parts)))
            grafts.append(Blend(self._fit, predicted))
            scores_after.append(scores)
            for draw in range(self._draws):
                moved = with_weights(
                    into.model, donor, parts, partial(_random_change, base.seed, draw)
                )
                caller = Caller(into.edit(moved), onto=base.device)
                controls.append(Blend(self._fit, base.fitted.predictions(caller)))

        variables = self._weights(intact, grafts, controls) | self._losses(
            scores_before, scores_after
        )
        notes = [*donor_notes(into.model, donor), *intact.warnings]
        if variables["poor_fit"][1].any():
            notes.append(
                f"before or after some grafts {POOR_FIT}: don't take the changes that are marked "
                "as poor fits for a mechanism that has come back"
            )
        coords = {"part": list(sets), "mechanism": base.names, "space": self._fit.space}
        return make_result("graft_sweep", variables, coords, settings=base.settings, warnings=notes)

    def _weights(
        self, intact: IntactFit, grafts: list[Blend], controls: list[Blend]
    ) -> dict[str, Any]:
        """`controls` are the random moves of the first set of parts, then those of the next."""
        n, dims = len(grafts), ["part", "mechanism"]

        def against_controls(weights: Array, r2: Array) -> Array:
            """`n` rows each of the controls' mean change, the graft's excess, and their spread."""
            before, grafted, moved = np.split(weights, [1, 1 + n], axis=1)
            if not controls:
                return moved  # no rows
            by_draw = moved.reshape(len(weights), n, self._draws, -1)
            mean, spread = by_draw.mean(axis=2), by_draw.std(axis=2, ddof=1)
            return np.concatenate([mean - before, grafted - mean, spread], axis=1)

        refit = intact.refit([solver_of([intact.blend, *grafts, *controls])], n, against_controls)
        variables = refit.change.variables("weight_change", dims)
        variables |= refit.weight.variables("weight_after", dims) | intact.fit_variables(
            refit, "part"
        )
        if not controls:
            return variables
        control, excess, spread = (refit.derived.at(np.s_[i * n : (i + 1) * n]) for i in range(3))
        # The mean of a few random directions has an error of its own.
        reach = critical_t(1 - LEVEL, self._draws - 1) * spread.value / self._draws**0.5
        control, excess = (each.minus(Estimate.around(0, reach)) for each in (control, excess))
        control = intact.possible_change(control, intact.weight)
        # The excess is minus the change from the grafted model to the mean control.
        excess = intact.possible_change(excess.negated(), refit.weight).negated()
        return (
            variables | control.variables("control_change", dims) | excess.variables("excess", dims)
        )

    def _measure(self, model: Any) -> tuple[Float[Tensor, "batch pos scored"], _Scores]:
        """A model's predictions on the fitted sequences, and its scores."""
        base, caller = self._base, Caller(model, onto=self._base.device)
        predicted = base.fitted.predictions(caller)
        targets, known = self._targets
        losses = base.fitted.output.loss(predicted.cpu(), targets)
        loss = losses.where(known, 0).double().sum(dim=1).numpy()
        return predicted, _Scores(loss, base.kl(base.ood, base.ood.predictions(caller)))

    @cached_property
    def _targets(self) -> tuple[Tensor, Bool[Tensor, "batch pos"]]:
        """Each target, as a real value or an index among the scored tokens; and where there is one."""
        data = self._fit.data
        used = data.chosen.any(dim=0)
        targets, known = data.batch.targets[:, used], data.batch.has_target[:, used]
        if not data.output.real:
            matches = targets[..., None] == torch.tensor(data.batch.scored_tokens)
            targets, known = matches.int().argmax(dim=-1), matches.any(dim=-1)
        return targets, known & data.counted

    def _losses(self, before: _Scores, after: list[_Scores]) -> dict[str, Any]:
        mean = partial(bootstrap.mean, sizes=self._targets[1].sum(dim=1), seed=self._base.seed)
        changes = np.stack([each.loss - before.loss for each in after], axis=1)
        ood_kl_after = Estimate(*np.array([each.ood_kl for each in after]).T)
        variables = mean(before.loss).variables("loss") | before.ood_kl.variables("ood_kl")
        variables |= mean(changes).variables("loss_change", ["part"])
        return variables | ood_kl_after.variables("ood_kl_after", ["part"])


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
            runs are each grafted into themselves; or one transformer. Interventions on a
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
