"""A model as a weighted blend of mechanisms: `decompose`, `phase_diagram` and `residuals`.

`mechanisms.py` holds the mechanisms' predictions and the regression on them, and `blend.py` turns
one model's regression into weights with intervals and controls.
"""

import copy
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Annotated, Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
import xarray as xr
from annotated_types import Gt, Lt
from torch import Tensor

from mixlens.errors import MixlensError
from mixlens.interp import bootstrap
from mixlens.interp.analyses.blend import Blend, Controls, Scale, placebo_outputs
from mixlens.interp.analyses.loss import outside_mass
from mixlens.interp.analyses.mechanisms import (
    Fit,
    MechanismData,
    Mechanisms,
    named_mechanisms,
    own_prompts,
    require_same_tokens,
    sample_for,
)
from mixlens.interp.bootstrap import Array, Estimate
from mixlens.interp.calling import Caller
from mixlens.interp.computing import chosen_device
from mixlens.interp.declaring import analysis
from mixlens.interp.inputs.batches import Data, describe_data
from mixlens.interp.inputs.options import N_SEQUENCES, Seed, SeveralSequences
from mixlens.interp.inputs.positions import Positions, describe
from mixlens.interp.lift import Analysis, Source, lift, task_or_default
from mixlens.interp.results import make_result, stack
from mixlens.models.series import Series
from mixlens.models.sweep import Sweep
from mixlens.seeds import derive_seed
from mixlens.signatures import Positive
from mixlens.tasks.capabilities import Tempered
from mixlens.tasks.output import output_of
from mixlens.tasks.storage import describe_task
from mixlens.tasks.task import Batch, Predictor, Task, require_task

SingleSpace = Literal["logit", "probability", "prediction"]
Space = Literal[SingleSpace, "both"]
Epsilon = Annotated[float, Gt(0), Lt(1)]

SPACE: SingleSpace = "probability"
EPSILON = 1e-3
# A fit explains a predictor when R² reaches MIN_R2. Near the uniform distribution there is next to
# nothing to explain and R² is noise, so a held-out KL below CLOSE_KL counts too.
MIN_R2 = 0.8
CLOSE_KL = 0.01
POOR_FIT = f"the mechanisms are a poor fit to the model (R² is below {MIN_R2})"
_SEQUENCES_FOR_OUTSIDE = 20
_NO_OOD = "the task's out-of-distribution prompts lack these positions, so the OOD KLs are NaN"


@dataclass(eq=False)
class Decomposer:
    """The work of `decompose` that is the same for every model. Call it with a model.

    It samples the fitted, held-out and out-of-distribution sequences, and computes the mechanisms'
    predictions on them. The options are those of `decompose`.
    """

    task: Task
    data: Data | None = None
    device: str = "cpu"
    _: KW_ONLY
    space: Space = SPACE
    mechanisms: Mechanisms = None
    tempered: Positive | None = None
    positions: Positions = None
    epsilon: Epsilon = EPSILON
    reverse: bool = False
    scale: Scale = "auto"
    controls: bool = True
    n_sequences: SeveralSequences = N_SEQUENCES
    seed: Seed = 0

    def __post_init__(self) -> None:
        task, n, seed = require_task(self.task), self.n_sequences, self.seed
        if not 0 < self.epsilon < 1 / len(task.scored_tokens):
            raise MixlensError(
                f"epsilon can't be {self.epsilon!r}: choose a floor such as {EPSILON}"
            )
        self._mechanisms = self._predictors(task)
        self.names = [*self._mechanisms, output_of(task).null_name]
        source = task if self.data is None else self.data
        if isinstance(source, Task):
            require_same_tokens(source.scored_tokens, task)
            fitted = self._outputs(sample_for(self._mechanisms, source, n, seed), self.positions)
        else:
            fitted, self.held_out = self._outputs(own_prompts(source, task), self.positions).halves(
                seed
            )
        self._use(fitted)
        self.settings: dict[str, Any] = {
            "task": describe_task(task),
            "space": self.space,
            "mechanisms": self.names,
            "tempered": self.tempered,
            "positions": describe(self.positions),
            "epsilon": self.epsilon,
            "reverse": self.reverse,
            "n_sequences": n,
            "seed": seed,
        }
        if self.data is not None:
            self.settings["data"] = describe_data(self.data, fitted.batch)

    def _predictors(self, task: Task) -> dict[str, Predictor]:
        predictors = named_mechanisms(task, self.mechanisms)
        if self.tempered is not None:
            if not isinstance(task, Tempered):
                raise MixlensError("tempered needs a task with a method tempered(temperature)")
            predictors["tempered"] = task.tempered(self.tempered)
        return predictors

    def _outputs(self, batch: Batch, positions: Positions, ood: bool = False) -> MechanismData:
        return MechanismData.of_sample(
            self._mechanisms, self.task, batch, positions, ood=ood, device=self.device
        )

    def _use(self, fitted: MechanismData) -> None:
        self.fitted = fitted
        self.fits = [
            Fit(fitted, name, self.epsilon) for name in fitted.output.spaces_for(self.space)
        ]
        self._controls: dict[str, Controls] = {}
        self._of_mechanisms: dict[str, Any] = {}

    @cached_property
    def held_out(self) -> MechanismData:
        """This and `ood` are computed on first use, since a refit after an edit needs neither."""
        source = self.data if isinstance(self.data, Task) else self.task
        batch = source.sample(self.n_sequences, seed=derive_seed(self.seed, "held_out"))
        return self._outputs(batch, self.positions)

    @cached_property
    def ood(self) -> MechanismData:
        batch = self.task.sample_ood(self.n_sequences, seed=self.seed)
        try:
            return self._outputs(batch, self.positions, ood=True)
        except MixlensError:
            if self.data is None:
                raise
            # The positions were chosen for the user's prompts, and the task's have none of them.
            return self._outputs(batch, None, ood=True).within(0, 0)[0]

    @property
    def parts(self) -> tuple[MechanismData, MechanismData, MechanismData]:
        return self.fitted, self.held_out, self.ood

    @cached_property
    def _placebo(self) -> MechanismData:
        """Computed on first use, since only the controls need it."""
        return placebo_outputs(self.task, self._predictors, self.fitted, self.seed)

    def within(self, start: int, stop: int) -> tuple["Decomposer", Sequence[Tensor]] | None:
        """The same decomposition on a range of positions, with each part's columns in that range."""
        parts, columns = zip(*(part.within(start, stop) for part in self.parts), strict=True)
        # A user's prompts may be longer than the task's, and the OOD KL is NaN beyond those.
        if not all(kept.any() for kept in columns[: 3 if self.data is None else 2]):
            return None
        other = copy.copy(self)
        other._use(parts[0])
        other.held_out, other.ood = parts[1:]
        if self.controls:
            other._placebo = self._placebo.within(start, stop)[0]
        return other, columns

    def with_free_sharpness(self) -> "Decomposer":
        """The same samples and mechanisms, for a fit with `scale="free"` and no controls."""
        other = copy.copy(self)
        other.scale, other.controls = "free", False
        return other

    def __call__(self, predictor: Any) -> xr.Dataset:
        caller = Caller(predictor, onto=self.device)
        result = self.of_predictions(*(part.predictions(caller) for part in self.parts))
        return result.assign(self._outside(caller))

    def _outside(self, caller: Caller) -> dict[str, float]:
        """The mean probability of a model's tokens beyond the task's, if it has any."""
        if caller.model is not None and caller.backend.cfg.d_vocab_out == self.task.d_vocab_out:
            return {}
        few, masses = self.task.sample(_SEQUENCES_FOR_OUTSIDE, seed=self.seed), []
        for chunk in caller.chunks(few, few.mask):
            if (logits := caller(chunk)).shape[-1] <= self.task.d_vocab_out:
                return {}
            masses.append(outside_mass(logits, self.task))
        return {"outside": torch.cat(masses).mean().item()}

    def of_predictions(self, fitted: Tensor, held_out: Tensor, ood: Tensor) -> xr.Dataset:
        """The result, from a model's predictions on each of the three `parts`."""
        notes = self.ood.undefined(ood) if self.ood.counted.any() else [_NO_OOD]
        by_space = {}
        for fit in self.fits:
            blend = Blend(fit, fitted, self.scale)
            expected = self.kl(self.ood, blend.on(self.ood)).variables("predicted_ood_kl")
            by_space[fit.space] = self._report(fit, blend, fitted, held_out, notes).assign(expected)
        if len(by_space) == 1:
            result = by_space[self.fits[0].space].assign_coords(space=self.fits[0].space)
        else:
            result = stack(by_space, "space", list(by_space))
            result["spaces_agree"] = len(set(result["leader"].values)) == 1
        measured = self.kl(self.held_out, held_out).variables("id_kl")
        measured |= self.kl(self.ood, ood).variables("ood_kl")
        self._of_mechanisms = self._of_mechanisms or {
            f"mechanism_{name}_kl": ("mechanism", self.kl(part, part.outputs).value)
            for name, part in (("id", self.held_out), ("ood", self.ood))
        }
        return result.assign(measured | self._of_mechanisms)

    def in_distribution(self, fitted: Tensor, held_out: Tensor) -> xr.Dataset:
        """The weights and their controls in the one space, which need no OOD sample."""
        [fit] = self.fits
        return self._report(fit, Blend(fit, fitted, self.scale), fitted, held_out, [])

    def kl(self, part: MechanismData, predicted: Tensor) -> Estimate:
        """The mean KL between the truth and these predictions; NaN where the truth is unknown."""
        if part.batch.truth is None or not part.counted.any():
            return Estimate.around(np.full(predicted.shape[:-3], np.nan))
        pair = (predicted, part.truth) if self.reverse else (part.truth, predicted)
        return part.mean_kl(*pair, self.seed)

    def _report(
        self, fit: Fit, blend: Blend, fitted: Tensor, held_out: Tensor, notes: list[str]
    ) -> xr.Dataset:
        weight, r2, sharpness, warnings = blend.fitted(fitted, self.names, self.seed)
        fit_kl = self.held_out.mean_kl(held_out, blend.on(self.held_out), self.seed)
        explained = bool(r2.value >= MIN_R2 or fit_kl.value <= CLOSE_KL)
        if not explained:
            warnings.append(
                f"{POOR_FIT}, so their weights mean little: go by which statistics of the context "
                "the model reads"
            )
        variables = weight.variables("weight", ["mechanism"])
        if sharpness is not None:
            variables |= sharpness.variables("sharpness", ["mechanism"])
        variables |= r2.variables("r2") | fit_kl.variables("fit_kl")
        variables |= {"leader": self._leader(fit, weight.value), "explained": explained}
        variables["sharpened"] = blend.free is not None
        settings = self.settings
        if self.controls:
            if fit.space not in self._controls:
                self._controls[fit.space] = Controls(fit, self._placebo, self.names, self.seed)
            of_controls, failures = self._controls[fit.space](fitted, weight.value, blend.free)
            variables, warnings = variables | of_controls, warnings + failures
            if self._placebo.warnings:
                settings = settings | {"no_placebo": self._placebo.warnings[0]}
        coords = {"mechanism": self.names}
        return make_result(
            "decompose", variables, coords, settings=settings, warnings=warnings + notes
        )

    def _leader(self, fit: Fit, weight: Array) -> str:
        """The mechanism with most weight. Those that can't be told apart lead together."""
        group = fit.together[(fit.together @ weight).argmax()]
        return " or ".join(self.names[index] for index in np.flatnonzero(group))


@analysis()
def decompose(
    model: Source,
    task: Task | None = None,
    data: Data | None = None,
    *,
    space: Space = SPACE,
    mechanisms: Mechanisms = None,
    tempered: Positive | None = None,
    positions: Positions = None,
    epsilon: Epsilon = EPSILON,
    reverse: bool = False,
    scale: Scale = "auto",
    controls: bool = True,
    n_sequences: SeveralSequences = N_SEQUENCES,
    seed: Seed = 0,
) -> xr.Dataset:
    """Fit a predictor as a blend of the task's mechanisms and the uniform distribution.

    The weights are non-negative, sum to 1, and minimise the squared error on in-distribution
    sequences, between probabilities or between centred logits. Positions whose target is -100 don't
    count, as in `loss`, unless `positions` selects no others. No such blend is more confident than
    its mechanisms, so for an overconfident predictor their sharpness is fitted too: see `scale`.

    On a real-valued task the predictions themselves are blended, the mechanism "zero" takes the
    place of the uniform distribution, and a KL is a squared difference over twice the noise variance.

    Args:
        model: a model or any function from tokens to logits; or a `Series` or a `Sweep`, which add
            the dimension `step` and the sweep's axes to the result.
        task: the task that the model was trained on. A series or a sweep knows its own.
        data: the prompts to fit on, in place of the task's own: another task to sample; or a
            `Batch` or tokens, of which a random half is fitted and the rest held out. `id_kl` is
            then measured on those held out, and is NaN for plain tokens, whose true distribution is
            unknown. Out-of-distribution prompts still come from `task`.
        space: blend in "probability" space; in "logit" space, as the Markov paper does; or in
            "both", which adds the dimension `space`. A real-valued task has the one space
            "prediction", whichever is asked for.
        mechanisms: the candidate algorithms: the names of some of the task's, predictors by name,
            or a function from a run's task to those. By default all of the task's.
        tempered: add Bayes at this temperature as the mechanism "tempered". It is a control, since
            tempered retrieval can pass for in-context learning.
        positions: the positions that are fitted and scored, such as "9:13", -1, "3,5" or "50%:"; or
            a list of indices for each prompt, as [[4], [6]]. By default all.
        epsilon: the floor under probabilities before their logarithm is taken.
        reverse: report KL(model ‖ truth) instead of KL(truth ‖ model).
        scale: "fixed" takes the mechanisms as they are. "free" also fits their sharpness, a factor
            on the logits between 1/8 and 8: one for each in probability space, and one for all in
            logit space, where only the product of a weight and a sharpness can be measured.
            Real-valued predictions share one factor too. "auto" is "free" for a model that is more
            confident than any blend can be, and else "fixed". In logit space it is always "fixed".
        controls: also fit with a free sharpness and with a placebo pool, and mark each weight that
            doesn't survive them.
        n_sequences: the size of each of the three samples: fitted, held-out and
            out-of-distribution.
        seed: seeds the sampled data, any noise, and the resampling behind the intervals.

    Returns:
        `weight[mechanism]`; `r2` against the uniform distribution; `fit_kl`, KL(predictor ‖ fit) on
        held-out sequences; `leader`, the mechanism with most weight; `explained`, whether R² is at
        least 0.8 or `fit_kl` at most 0.01. The KL from the truth in and out of distribution: the
        predictor's `id_kl` and `ood_kl`, the blend's `predicted_ood_kl`, and `mechanism_id_kl` and
        `mechanism_ood_kl`. Variables that end in `_low` and `_high` bound 95% intervals. In logit
        space those of the weights also cover the fit with `epsilon` lowered to 1e-9. An OOD KL that
        needs a mechanism which is undefined there is NaN, and `warnings` says why.

        The controls: `weight_free[mechanism]`, `sharpness[mechanism]` and `r2_free`, of the fit with
        a free sharpness; `weight_placebo[mechanism]`, the weight when the task's components are
        swapped for ones that the model never saw, NaN for a mechanism that doesn't use them or a task
        that can't draw others; `survives[mechanism]`; and `failed_control[mechanism]`, which is "",
        "sharpness", "placebo" or "sharpness and placebo". A weight of 0.05 or more fails if a free
        sharpness fits better and takes over half of it away, or if the placebo gets a third of it
        with less than twice the squared error.

        `sharpened` says whether `weight`, and all that follows from it, is that of the fit with a
        free sharpness. Then `sharpness` has intervals too. If the model has more tokens than the
        task, `outside` is their mean probability, which the fit leaves out.

    Example:
        >>> task = ml.MarkovMixture(4, 3, length=16)
        >>> fit = ml.decompose(task.mechanisms()["BICL"], task, n_sequences=30)
        >>> fit["leader"].item(), round(fit["r2"].item(), 2)
        ('BICL', 1.0)
        >>> def overconfident(tokens):
        ...     return 1.5 * task.mechanisms()["BICL"](tokens)
        >>> fit = ml.decompose(overconfident, task, n_sequences=30).sel(mechanism="BICL")
        >>> round(fit["weight"].item(), 2), round(fit["sharpness"].item(), 1)
        (1.0, 1.5)
    """

    def prepare(own: Task | None) -> Analysis:
        return Decomposer(
            task_or_default(task, own),
            data,
            chosen_device(),
            space=space,
            mechanisms=mechanisms,
            tempered=tempered,
            positions=positions,
            epsilon=epsilon,
            reverse=reverse,
            scale=scale,
            controls=controls,
            n_sequences=n_sequences,
            seed=seed,
        )

    return lift(model, prepare)


@analysis()
def phase_diagram(
    sweep: Sweep | Series,
    task: Task | None = None,
    data: Data | None = None,
    *,
    space: Space = SPACE,
    mechanisms: Mechanisms = None,
    tempered: Positive | None = None,
    positions: Positions = None,
    epsilon: Epsilon = EPSILON,
    reverse: bool = False,
    scale: Scale = "auto",
    controls: bool = True,
    n_sequences: SeveralSequences = N_SEQUENCES,
    seed: Seed = 0,
) -> xr.Dataset:
    """`decompose` at each checkpoint of each run. `plots.phase_diagram` draws the result.

    Args:
        sweep: a `Sweep` of runs, or the `Series` of one run's checkpoints.
        task: the task that the model was trained on. A series or a sweep knows its own.
        data: the prompts to fit on in place of the task's own, as in `decompose`.
        space: blend in "probability" space; in "logit" space, as the Markov paper does; or in
            "both", which adds the dimension `space`.
        mechanisms: the candidate algorithms: the names of some of the task's, predictors by name,
            or a function from a run's task to those. By default all of the task's.
        tempered: add Bayes at this temperature as the mechanism "tempered". It is a control, since
            tempered retrieval can pass for in-context learning.
        positions: the positions that are scored, such as "9:13", -1 or "50%:". By default all.
        epsilon: the floor under probabilities before their logarithm is taken.
        reverse: report KL(model ‖ truth) instead of KL(truth ‖ model).
        scale: "fixed" takes the mechanisms as they are, "free" also fits their sharpness, and
            "auto" does so only for a model that is more confident than any blend.
        controls: also fit with a free sharpness and with a placebo pool, and mark each weight that
            doesn't survive them.
        n_sequences: the size of each of the three samples: fitted, held-out and
            out-of-distribution.
        seed: seeds the sampled data, any noise, and the resampling behind the intervals.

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
    return decompose(
        sweep,
        task,
        data,
        space=space,
        mechanisms=mechanisms,
        tempered=tempered,
        positions=positions,
        epsilon=epsilon,
        reverse=reverse,
        scale=scale,
        controls=controls,
        n_sequences=n_sequences,
        seed=seed,
    )


_Grouped = tuple[dict[str, Any], dict[str, Any]]
"""Variables and their coordinates."""


def _by_token(data: MechanismData, predicted: Tensor, blend: Tensor, seed: int) -> _Grouped:
    each = data.batch.tokens[:, data.chosen.any(dim=0)]
    tokens = each[data.counted].unique()
    places = torch.searchsorted(tokens, each).clamp(max=len(tokens) - 1)
    read = (F.one_hot(places, len(tokens)) * data.counted[..., None]).float().mT
    kl = torch.where(read > 0, data.kl_by_position(predicted, blend)[:, None], 0).sum(dim=2)
    left = bootstrap.mean(read @ (predicted.exp() - blend.exp()), read.sum(dim=2), seed=seed)
    variables = left.variables("residual", ["token", "next"])
    variables |= bootstrap.mean(kl, read.sum(dim=2), seed=seed).variables(
        "fit_kl_by_token", ["token"]
    )
    return variables, {"token": tokens.numpy(), "next": list(data.batch.scored_tokens or ())}


def _by_decile(data: MechanismData, predicted: Tensor, blend: Tensor, seed: int) -> _Grouped:
    seen, fitted = (data.output.expected(values[data.counted]) for values in (predicted, blend))
    inside = F.one_hot(fitted.argsort(dim=0).argsort(dim=0) * 10 // len(fitted), 10).float().mT
    empty, rows = inside.new_zeros(len(blend), *inside.shape[1:]), data.counted.nonzero()[:, 0]
    sums, sizes = (empty.index_add(0, rows, x) for x in (inside * (seen - fitted)[:, None], inside))
    variables = bootstrap.mean(sums, sizes, seed=seed).variables("residual", ["decile", "output"])
    return variables, {"decile": np.arange(1, 11), "output": list(data.batch.scored_tokens or ())}


@analysis()
def residuals(
    model: Source,
    task: Task | None = None,
    *,
    space: SingleSpace = SPACE,
    mechanisms: Mechanisms = None,
    positions: Positions = None,
    n_sequences: SeveralSequences = N_SEQUENCES,
    seed: Seed = 0,
) -> xr.Dataset:
    """What is left of a predictor after its fit by `decompose`, on held-out sequences.

    Args:
        model: a model or any function from tokens to logits; or a `Series` or a `Sweep`, which add
            the dimension `step` and the sweep's axes to the result.
        task: the task that the model was trained on. A series or a sweep knows its own.
        space: whether probabilities or logits are blended, as in `decompose`.
        mechanisms: the candidate algorithms: the names of some of the task's, predictors by name,
            or a function from a run's task to those. By default all of the task's.
        positions: the positions that are scored, such as "9:13", -1 or "50%:". By default all.
        n_sequences: how many sequences to sample.
        seed: seeds the sampled data, any noise, and the resampling behind the intervals.

    Returns:
        `fit_kl_by_position[position]`, KL(predictor ‖ fit); `fit_kl_by_token[token]`, the same by the
        token just read; `residual[token, next]`, the predictor's probability less the fit's.
        Real-valued data have no tokens to group by. There `residual[decile, output]` is the prediction
        less the fit, within each tenth of the fitted values from the lowest, 1, to the highest, 10.

    Example:
        >>> task = ml.MarkovMixture(4, 3, length=16)
        >>> left = ml.residuals(task.bayes, task, mechanisms=["UICL"], n_sequences=20)
        >>> left["residual"].dims
        ('token', 'next')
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
        data, [fit] = base.held_out, base.fits
        scored = np.flatnonzero(data.chosen.any(dim=0).numpy())
        grouped = _by_decile if data.output.real or data.batch.tokens.ndim == 3 else _by_token

        def analyse(predictor: Any) -> xr.Dataset:
            caller = Caller(predictor)
            blend = Blend(fit, base.fitted.predictions(caller)).on(data)
            predicted = data.predictions(caller)
            variables, coords = grouped(data, predicted, blend, seed)
            kl = bootstrap.mean(data.kl_by_position(predicted, blend), data.counted, seed=seed)
            variables |= kl.variables("fit_kl_by_position", ["position"])
            coords |= {"position": scored, "space": fit.space}
            return make_result("residuals", variables, coords, settings=base.settings)

        return analyse

    return lift(model, prepare)
