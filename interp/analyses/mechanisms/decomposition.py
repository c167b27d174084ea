"""A predictor as a weighted blend of mechanisms."""

import copy
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Annotated, Any, Literal

import numpy as np
import torch
import xarray as xr
from annotated_types import Gt, Lt
from jaxtyping import Float
from torch import Tensor

from mixlens.errors import MixlensError
from mixlens.interp.analyses.mechanisms.outputs import (
    UNIFORM,
    MechanismData,
    Mechanisms,
    named_mechanisms,
)
from mixlens.interp.inputs.options import N_SEQUENCES, Seed, SeveralSequences
from mixlens.interp.inputs.positions import Positions, describe
from mixlens.interp.lifting.declaring import analysis
from mixlens.interp.lifting.lift import Source, lift, task_or_default
from mixlens.interp.predictors.calling import Caller
from mixlens.interp.results.joining import stack
from mixlens.interp.results.provenance import make_result
from mixlens.interp.stats import bootstrap
from mixlens.interp.stats.bootstrap import Array, Estimate
from mixlens.interp.stats.simplex import confounded, nearest_blend
from mixlens.models.runs.series import Series
from mixlens.models.runs.sweep import Sweep
from mixlens.seeds import derive_seed
from mixlens.signatures import Positive
from mixlens.tasks.capabilities import Tempered
from mixlens.tasks.storage import describe_task
from mixlens.tasks.task import Batch, Task, require_task

SPACES = ("logit", "probability")
SingleSpace = Literal["logit", "probability"]
Space = Literal[SingleSpace, "both"]
Epsilon = Annotated[float, Gt(0), Lt(1)]

EPSILON = 1e-3
# A fit explains a predictor when R² reaches MIN_R2. Near the uniform distribution there is next to
# nothing to explain and R² is noise, so a held-out KL below CLOSE_KL counts too.
MIN_R2 = 0.8
CLOSE_KL = 0.01
_EPSILON_SHIFT = 0.05
# As good as no floor, while a probability of 0 still has a finite logarithm.
_LOWEST_FLOOR = 1e-9
_ALL = slice(None)


@dataclass(frozen=True)
class Fit:
    """The regression of predictions on the mechanisms' outputs, in one space."""

    data: MechanismData
    space: str
    epsilon: float

    def coordinates(
        self, log_probs: Float[Tensor, "*shape scored"]
    ) -> Float[Tensor, "*shape scored"]:
        """Centred, so that the uniform distribution is the origin."""
        values = log_probs.double()
        values = values.clamp(min=np.log(self.epsilon)) if self.space == "logit" else values.exp()
        return values - values.mean(dim=-1, keepdim=True)

    def blend(self, weights: Array, outputs: Tensor) -> Float[Tensor, "batch pos scored"]:
        """The log-probabilities of the mechanisms' `outputs`, mixed in this space."""
        w = torch.tensor(weights, dtype=outputs.dtype)
        if self.space == "logit":
            floored = outputs.clamp(min=np.log(self.epsilon))
            return torch.log_softmax(torch.tensordot(w, floored, 1), -1)
        return torch.log(torch.tensordot(w, outputs.exp(), 1))

    @cached_property
    def design(self) -> Float[Tensor, "batch mechanism entry"]:
        return torch.stack([self._flat(output) for output in self.data.outputs], dim=1)

    @cached_property
    def gram(self) -> Array:
        """Inner products of the mechanisms, for each sequence."""
        return (self.design @ self.design.mT).numpy()

    def moments(
        self, predicted: Float[Tensor, "batch pos scored"], rows: Tensor | slice = _ALL
    ) -> tuple[Array, Array]:
        """All that the fit needs of a predictor, for each sequence of `rows`: x·y and y·y."""
        y = self._flat(predicted, rows)
        return (self.design[rows] @ y[..., None])[..., 0].numpy(), y.square().sum(dim=1).numpy()

    def solve(self, moments: tuple[Array, Array], counts: Array) -> Array:
        """The weights and then R², `[resample, mechanism + 1]`."""
        gram, cross, norm = (np.tensordot(counts, x, axes=1) for x in (self.gram, *moments))
        weights, error = nearest_blend(gram, cross, norm)
        r2 = np.where(norm > 1e-12, 1 - error / norm.clip(min=1e-12), 1.0)
        return np.column_stack([weights, r2.clip(min=0)])

    def weights(self, predicted: Tensor) -> Array:
        everything = np.ones((1, len(predicted)))
        weights: Array = self.solve(self.moments(predicted), everything)[0, :-1]
        return weights

    def _flat(self, log_probs: Tensor, rows: Tensor | slice = _ALL) -> Tensor:
        return (self.coordinates(log_probs) * self.data.counted[rows][..., None]).flatten(1)


@dataclass(eq=False)
class Decomposer:
    """The options of `decompose`, and all its work that needs no predictor. Call it with one.

    Args:
        space: blend in "logit" or in "probability" space, or in "both", which adds
            the dimension `space`.
        reverse: report KL(predictor ‖ truth) instead of KL(truth ‖ predictor).
        n_sequences: the size of each of the three samples: fitted, held-out and out-of-distribution.
    """

    task: Task
    _: KW_ONLY
    space: Space = "logit"
    mechanisms: Mechanisms = None
    tempered: Positive | None = None
    positions: Positions = None
    epsilon: Epsilon = EPSILON
    reverse: bool = False
    n_sequences: SeveralSequences = N_SEQUENCES
    seed: Seed = 0

    def __post_init__(self) -> None:
        options = dict(vars(self))
        task, n, seed = require_task(self.task), self.n_sequences, self.seed
        if not 0 < self.epsilon < 1 / len(task.scored_tokens):
            raise MixlensError(
                f"epsilon can't be {self.epsilon!r}: choose a floor such as {EPSILON}"
            )
        predictors = named_mechanisms(task, self.mechanisms)
        if self.tempered is not None:
            if not isinstance(task, Tempered):
                raise MixlensError("tempered needs a task with a method tempered(temperature)")
            predictors["tempered"] = task.tempered(self.tempered)
        self.names = [*predictors, UNIFORM]

        def data(batch: Batch, ood: bool = False) -> MechanismData:
            return MechanismData.of_sample(predictors, task, batch, self.positions, ood=ood)

        self._use(
            data(task.sample(n, seed=seed)),
            data(task.sample(n, seed=derive_seed(seed, "held_out"))),
            data(task.sample_ood(n, seed=seed), ood=True),
        )
        self.settings = options | {"task": describe_task(task), "mechanisms": self.names}
        self.settings["positions"] = describe(self.positions)

    def _use(self, fitted: MechanismData, held_out: MechanismData, ood: MechanismData) -> None:
        self.fitted, self.held_out, self.ood = self.parts = fitted, held_out, ood
        spaces = SPACES if self.space == "both" else [self.space]
        self.fits = [Fit(fitted, name, self.epsilon) for name in spaces]
        floors = self.epsilon * 10, self.epsilon / 10, min(_LOWEST_FLOOR, self.epsilon / 10)
        self._other_floors = [Fit(fitted, "logit", floor) for floor in floors]
        self._of_mechanisms = {
            f"mechanism_{name}_kl": ("mechanism", self.kl(part, part.outputs).value)
            for name, part in (("id", held_out), ("ood", ood))
        }

    def on(self, parts: Sequence[MechanismData]) -> "Decomposer":
        """The same decomposition on other fitted, held-out and OOD data."""
        other = copy.copy(self)
        other._use(*parts)
        return other

    def __call__(self, predictor: Any) -> xr.Dataset:
        caller = Caller(predictor)
        return self.of_predictions(*(part.predictions(caller) for part in self.parts))

    def confusions(self, fit: Fit) -> list[str]:
        groups = ([self.names[i] for i in group] for group in confounded(fit.gram.sum(axis=0)))
        advice = "so only the sum of their weights is meaningful"
        return [f"{' and '.join(g)} can't be told apart on this data, {advice}" for g in groups]

    def of_predictions(self, fitted: Tensor, held_out: Tensor, ood: Tensor) -> xr.Dataset:
        notes = self.ood.undefined(ood)
        by_space = {fit.space: self._in_space(fit, fitted, held_out, notes) for fit in self.fits}
        if len(by_space) == 1:
            result = by_space[self.fits[0].space].assign_coords(space=self.fits[0].space)
        else:
            result = stack(by_space, "space", SPACES)
            result["spaces_agree"] = len(set(result["leader"].values)) == 1
        measured = self.kl(self.held_out, held_out).variables("id_kl")
        measured |= self.kl(self.ood, ood).variables("ood_kl")
        return result.assign(measured | self._of_mechanisms)

    def kl(self, part: MechanismData, predicted: Tensor) -> Estimate:
        pair = (predicted, part.truth) if self.reverse else (part.truth, predicted)
        return part.mean_kl(*pair, self.seed)

    def _in_space(self, fit: Fit, fitted: Tensor, held_out: Tensor, notes: list[str]) -> xr.Dataset:
        moments = fit.moments(fitted)
        solved = bootstrap.estimate(lambda c: fit.solve(moments, c), len(fitted), seed=self.seed)
        weight, r2 = solved.at(np.s_[:-1]), solved.at(-1)
        warnings, leader = self.confusions(fit), self.names[int(weight.value.argmax())]
        for group in confounded(fit.gram.sum(axis=0)):
            weight.low[group], weight.high[group] = 0, min(1, weight.high[group].sum())
            if weight.value[group].sum() > np.delete(weight.value, group).max(initial=0):
                leader = " or ".join(self.names[index] for index in group)
        if fit.space == "logit":
            weight, of_floor = self.allowing_for_floor(weight, fitted)
            warnings += of_floor
        blend = fit.blend(weight.value, self.held_out.outputs)
        fit_kl = self.held_out.mean_kl(held_out, blend, self.seed)
        explained = bool(r2.value >= MIN_R2 or fit_kl.value <= CLOSE_KL)
        if not explained:
            warnings.append(
                f"the mechanisms are a poor fit to the model (R² is below {MIN_R2}), so don't rely on "
                "their weights, and look for a missing mechanism with residuals"
            )
        predicted = self.kl(self.ood, fit.blend(weight.value, self.ood.outputs))
        variables = weight.variables("weight", ["mechanism"]) | r2.variables("r2")
        variables |= fit_kl.variables("fit_kl") | predicted.variables("predicted_ood_kl")
        variables |= {"leader": leader, "explained": explained}
        coords, settings = {"mechanism": self.names}, self.settings
        return make_result(
            "decompose", variables, coords, settings=settings, warnings=warnings + notes
        )

    def allowing_for_floor(self, weight: Estimate, fitted: Tensor) -> tuple[Estimate, list[str]]:
        """Logit-space weights with intervals that also hold under lower floors, and any warning."""
        shifts = np.stack([other.weights(fitted) - weight.value for other in self._other_floors])
        tenfold, lowered = shifts[:2], shifts[1:]
        low = (weight.low + lowered.min(axis=0, initial=0)).clip(min=0)
        high = (weight.high + lowered.max(axis=0, initial=0)).clip(max=1)
        message = (
            f"a weight moves by over {_EPSILON_SHIFT} if epsilon, the floor under probabilities, "
            "changes tenfold, so compare with the fit in probability space"
        )
        moves = abs(tenfold).max() > _EPSILON_SHIFT
        return Estimate(weight.value, low, high), [message] if moves else []


@analysis(options_of=Decomposer)
def decompose(predictor: Source, task: Task | None = None, **options: Any) -> xr.Dataset:
    """Fit a predictor as a blend of the task's mechanisms and the uniform distribution.

    The weights are non-negative, sum to 1, and minimise the squared error on in-distribution
    sequences, between centred logits or between probabilities. Positions whose target is -100 don't
    count, as in `loss`, unless `positions` selects no others.

    Returns:
        `weight[mechanism]`; `r2` against the uniform distribution; `fit_kl`, KL(predictor ‖ fit) on
        held-out sequences; `leader`, the mechanism with most weight; `explained`, whether R² is at
        least 0.8 or `fit_kl` at most 0.01. The KL from the truth in and out of distribution: the
        predictor's `id_kl` and `ood_kl`, the blend's `predicted_ood_kl`, and `mechanism_id_kl` and
        `mechanism_ood_kl`. Variables that end in `_low` and `_high` bound 95% intervals. In logit
        space those of the weights also cover the fit with `epsilon` lowered to 1e-9. An OOD KL that
        needs a mechanism which is undefined there is NaN, and `warnings` says why.

    Example:
        >>> task = ml.MarkovMixture(4, 3, length=16)
        >>> fit = ml.decompose(task.mechanisms()["BICL"], task, n_sequences=30)
        >>> fit["leader"].item(), round(fit["r2"].item(), 2)
        ('BICL', 1.0)
    """
    return lift(predictor, lambda own: Decomposer(task_or_default(task, own), **options))


@analysis(options_of=decompose)
def phase_diagram(sweep: Sweep | Series, task: Task | None = None, **options: Any) -> xr.Dataset:
    """`decompose` at each checkpoint of each run. `plots.phase_diagram` draws the result.

    Args:
        sweep: a `Sweep` of runs, or the `Series` of one run's checkpoints.

    Returns:
        The variables of `decompose` along the sweep's axes and `step`, such as
        `weight[<axes>, step, mechanism]`; each checkpoint's `status` and each run's `run_status`.

    Example:
        >>> task = ml.MarkovMixture(4, 3, length=16)
        >>> run = ml.train(task, "run", steps=1, model={"n_layers": 1, "d_model": 8, "n_heads": 1})
        >>> ml.phase_diagram(run, n_sequences=10)["weight"].dims
        ('step', 'mechanism')
    """
    if not isinstance(sweep, Sweep | Series):
        raise MixlensError("a phase diagram needs a Sweep or a Series: use decompose for one model")
    return decompose(sweep, task, **options)
