"""Which of three behaviours a predictor shows out of distribution."""

from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
import xarray as xr
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike
from torch import Tensor

from mixlens.errors import MixlensError, require_choice
from mixlens.interp import bootstrap
from mixlens.interp.analyses.decomposition import CLOSE_KL, EPSILON
from mixlens.interp.analyses.points import at_points, log_joint, predictions_at, thinned
from mixlens.interp.analyses.reweighting import nearest_reweighting
from mixlens.interp.declaring import analysis
from mixlens.interp.inputs.batches import Tokens, as_batch, describe_data
from mixlens.interp.inputs.options import Seed, Sequences
from mixlens.interp.inputs.positions import Positions, select
from mixlens.interp.lift import Analysis, Source, lift, task_or_default
from mixlens.interp.results import make_result, with_source
from mixlens.interp.scoring import truth_of
from mixlens.seeds import stream
from mixlens.signatures import Positive
from mixlens.tasks.capabilities import Mixed, roles_of
from mixlens.tasks.mixture import posterior
from mixlens.tasks.output import Categorical
from mixlens.tasks.sampling import component_prior, distributions, in_chunks
from mixlens.tasks.storage import describe_task
from mixlens.tasks.task import Batch, Predictor, Task, require_discrete, require_task

REWEIGHTED = "reweighted components"
BEHAVIOURS = ("extrapolated Bayes", REWEIGHTED, "generalist")
N_SEQUENCES = 100
_MOST_ENTRIES = 2**25
_FEWEST_FOR_A_WARNING = 500
_NOT_BAYES = (
    "the model isn't Bayesian on its training data (id_distance is past the tolerance), as all three "
    "behaviours assume, so train it further before you rely on the verdict"
)


def mixed_task(name: str, task: Task | None, own: Task | None = None) -> Any:
    used = require_task(task_or_default(task, own))
    require_discrete(name, used, "use decompose")
    if not isinstance(used, Mixed):
        raise MixlensError(
            f"a {type(used).__name__} doesn't say what its components predict: give it "
            "component_names, prior, component_log_probs and log_likelihoods"
        )
    return used


def ood_batch(task: Task, data: Batch | Tokens | None, n: int, seed: int) -> Batch:
    if isinstance(data, Task):
        raise MixlensError("data must be a batch or tokens: draw one with sample or sample_ood")
    batch = task.sample_ood(n, seed=seed) if data is None else as_batch(data)
    return replace(batch, scored_tokens=tuple(task.scored_tokens))


def _affordable(task: Any, chosen: Bool[Tensor, "batch pos"], seed: int) -> Tensor:
    """As many of the chosen positions as every component's predictions can be held for."""
    most = _MOST_ENTRIES // (len(task.prior) * len(task.scored_tokens))
    return thinned(chosen, most, stream(seed, "reweighting"))


def _components(
    task: Any, tokens: Tensor, chosen: Bool[Tensor, "batch pos"]
) -> Float[Tensor, "selected component scored"]:
    """Each component's log-probabilities."""
    predicted: Tensor = task.component_log_probs(tokens)[chosen][..., list(task.scored_tokens)]
    # A component that is ruled out may predict anything, NaN included.
    predicted = predicted.nan_to_num(0, neginf=-np.inf).log_softmax(dim=-1)
    return predicted.nan_to_num(-np.log(predicted.shape[-1]), neginf=-np.inf)


@analysis()
def behaviour(
    model: Source,
    task: Task | None = None,
    *,
    data: Batch | Tokens | None = None,
    generalist: str | Predictor | None = None,
    positions: Positions = None,
    tolerance: Positive = CLOSE_KL,
    n_sequences: Sequences = N_SEQUENCES,
    seed: Seed = 0,
) -> xr.Dataset:
    """Test Definitions 2 to 4 of the Bayes paper: how far a predictor is from each behaviour.

    A distance is KL(predictor ‖ behaviour) in nats, averaged over positions, with both sides blended
    with a thousandth of the uniform distribution. "extrapolated Bayes" is the posterior predictive,
    and NaN if some prompt is impossible. "reweighted components" is the nearest blend of the
    components' predictions, fitted afresh at each position. Past 2²⁵ of those predictions
    (positions × components × tokens) it is fitted at a random sample of the positions, and its
    interval includes the error of that sample.

    Args:
        model: a model or any function from tokens to logits; or a `Series` or a `Sweep`, which add
            the dimension `step` and the sweep's axes.
        task: the task that the model was trained on. A series or a sweep knows its own.
        data: a `Batch` or tokens; by default the task's out-of-distribution (OOD) sequences.
        generalist: the solution that knows no training component, as a predictor or a mechanism's
            name; by default the task's own.
        positions: the positions that are scored, such as "9:13", -1, "3,5" or "50%:", or a list for
            each prompt, as [[4], [6]]. By default all.
        tolerance: the distance within which the predictor shows a behaviour.
        n_sequences: how many sequences to sample from a task.
        seed: seeds the sampled data, any noise, and the resampling behind the intervals.

    Returns:
        `distance[behaviour]`; `verdict`, the behaviours whose whole interval is within `tolerance`
        ("reweighted components" only if no other is, since it can imitate them); `in_support`, the
        share of sequences that the mixture can generate; `id_distance`, from Bayes on training data.

    Example:
        >>> task = ml.MarkovMixture(4, 3, length=16)
        >>> ml.behaviour(task.bayes, task, n_sequences=5)["verdict"].item()
        'extrapolated Bayes'
    """

    def prepare(own: Task | None) -> Analysis:
        used = mixed_task("behaviour", task, own)
        ood = _Prompts(used, ood_batch(used, data, n_sequences, seed), positions, seed)
        trained = ood_batch(used, used.sample(n_sequences, seed=seed), 0, 0)
        inside, in_support = _Prompts(used, trained, positions, seed), ood.in_support()
        inside_bayes, blends = inside.bayes(), _Reweightings(ood)
        bayes = ood.bayes() if in_support == 1 else None
        rival = _generalist(used, generalist)
        general = None if rival is None else ood.predictions(rival)
        caveats = cache(lambda: _caveats(in_support, blends, general, tolerance))
        drawn = {"task": describe_task(used), "data": describe_data(None, ood.batch)}
        settings: dict[str, Any] = drawn | {"generalist": f"{generalist or rival!s:.200}"}
        settings["n_reweighted"] = int(blends.kept.sum())

        def analyse(predictor: Any) -> xr.Dataset:
            p = ood.predictions(predictor)
            to_bayes, to_general = _kl(p, bayes), _kl(p, general)
            to_reweighted = torch.zeros_like(to_bayes)
            # Bayes is itself a reweighting.
            to_reweighted[blends.kept] = blends.distances(p).fmin(to_bayes[blends.kept])
            every = torch.ones_like(blends.kept)
            distance = ood.mean(
                torch.stack([to_bayes, to_reweighted, to_general], dim=1),
                torch.stack([every, blends.kept, every], dim=1),
            )
            to_inside = _kl(inside.predictions(predictor), inside_bayes)
            id_distance = inside.mean(to_inside, torch.ones_like(to_inside))
            variables = distance.variables("distance", ["behaviour"])
            variables |= id_distance.variables("id_distance")
            variables |= {"verdict": _verdict(distance, tolerance), "in_support": in_support}
            warnings = [*caveats(), _NOT_BAYES] if id_distance.value > tolerance else caveats()
            coords = {"behaviour": list(BEHAVIOURS)}
            return make_result("behaviour", variables, coords, settings=settings, warnings=warnings)

        return analyse

    return lift(model, prepare)


class _Prompts:
    """A batch and its selected positions, at which predictions are floored probabilities."""

    def __init__(self, task: Any, batch: Batch, positions: Positions, seed: int) -> None:
        self.task, self.batch, self.seed = task, batch, seed
        self.chosen = select(positions, batch.mask)
        self._rows = self.chosen.nonzero()[:, 0]

    def in_support(self) -> float:
        """The share of the sequences that some component can generate."""

        def possible(tokens: Tensor, chosen: Tensor) -> Tensor:
            return log_joint(self.task, tokens, chosen).amax(dim=-1) > -np.inf

        # A prompt that is impossible stays so, and so its last selected position decides.
        last = self.chosen & (self.chosen.flip(1).cumsum(dim=1).flip(1) == 1)
        return float(at_points(possible, self.batch, last, len(self.task.prior)).double().mean())

    def predictions(self, predictor: Predictor) -> Float[Tensor, "selected scored"]:
        return _floored(predictions_at(predictor, self.batch, self.chosen).double())

    def bayes(self) -> Float[Tensor, "selected scored"]:
        """It reads no further than the last selected position, after which it may be undefined."""
        read = replace(self.batch, mask=self.chosen.flip(1).cumsum(dim=1).flip(1) > 0)
        return _floored(predictions_at(self.task.bayes, read, self.chosen).double())

    def mean(self, values: Float[Tensor, "selected *more"], counted: Tensor) -> bootstrap.Estimate:
        empty = values.new_zeros(len(self.batch), *values.shape[1:])
        sums, sizes = (empty.index_add(0, self._rows, x.to(empty)) for x in (values, counted))
        return bootstrap.mean(sums, sizes, seed=self.seed)


class _Reweightings:
    """The components' predictions at the selected positions that are `kept`."""

    def __init__(self, prompts: _Prompts) -> None:
        task, batch = prompts.task, prompts.batch
        chosen = _affordable(task, prompts.chosen, prompts.seed)
        self.kept: Bool[Tensor, "selected"] = chosen[prompts.chosen]
        self._components = at_points(
            lambda tokens, some: _floored(_components(task, tokens, some).float()),
            batch,
            chosen,
            len(task.prior) * task.d_vocab_out,
        )
        self._order = stream(prompts.seed, "order").permutation(len(self._components))

    def distances(self, p: Float[Tensor, "selected scored"]) -> Float[Tensor, "kept"]:
        return nearest_reweighting(p[self.kept], self._components)

    def rough_distance(self, p: Float[Tensor, "selected scored"]) -> float:
        """The mean of `distances` over fewer positions."""
        some = self._order[: len(self._order) // 16 + _FEWEST_FOR_A_WARNING]
        return float(nearest_reweighting(p[self.kept][some], self._components[some]).mean())


def _floored(log_probs: Float[Tensor, "*shape scored"]) -> Float[Tensor, "*shape scored"]:
    return (1 - EPSILON) * log_probs.exp() + EPSILON / log_probs.shape[-1]


def _kl(p: Float[Tensor, "selected scored"], q: Tensor | None) -> Float[Tensor, "selected"]:
    """NaN if there is no `q`."""
    return p[:, 0] * np.nan if q is None else (p * (p / q).log()).sum(dim=-1).clamp(min=0)


def _generalist(task: Task, given: str | Predictor | None) -> Predictor | None:
    if callable(given):
        return given
    mechanisms = task.mechanisms()
    if given is None:
        names = (name for name in roles_of(task).generalist if name in mechanisms)
        return next((mechanisms[name] for name in names), None)
    require_choice("generalist", given, mechanisms)
    return mechanisms[given]


def _caveats(
    in_support: float, blends: _Reweightings, general: Tensor | None, tolerance: float
) -> list[str]:
    notes = []
    if in_support < 1:
        notes.append(
            f"{1 - in_support:.0%} of the data fit no training component, so the distance to "
            "Bayes is undefined: read the other distances, or give data that a component can make"
        )
    if general is None:
        notes.append(
            "the task has no mechanism that learns in context, so the distance to the generalist "
            "is NaN: give a predictor as generalist"
        )
    elif blends.rough_distance(general) <= tolerance:
        notes.append(
            "reweighted components can pass for the generalist on this data, so use data further "
            "from the training components to tell them apart"
        )
    return notes


def _verdict(distance: bootstrap.Estimate, tolerance: float) -> str:
    def among(flags: Any) -> list[str]:
        return [name for name, flag in zip(BEHAVIOURS, flags, strict=True) if flag]

    shown = among(distance.high <= tolerance)
    if shown:
        return " or ".join([name for name in shown if name != REWEIGHTED] or shown)
    return "inconclusive" if among(np.fmin(distance.low, distance.value) <= tolerance) else "none"


class SharingBound(NamedTuple):
    """`kl` ≤ `bound` = `best` + `sharing`, in nats.

    Attributes:
        kl: KL(test ‖ Σᵢ wᵢ pᵢ).
        bound: Σᵢ wᵢ KL(test ‖ pᵢ).
        best: minᵢ KL(test ‖ pᵢ).
        sharing: Σᵢ wᵢ E log(p_best / pᵢ), which is 0 when all the components agree.
    """

    kl: float
    bound: float
    best: float
    sharing: float


def _terms(
    test: Float[Tensor, "n vocab"],
    components: Float[Tensor, "n component vocab"],
    weights: Float[Tensor, "n component"],
) -> Float[Tensor, "n 4"]:
    """The fields of `SharingBound`, from logarithms of probabilities."""
    each = Categorical().divergence(test[:, None], components)
    kl = Categorical().divergence(test, (weights[..., None] + components).logsumexp(dim=1))
    weighted = torch.where(each.isinf(), each, weights.exp() * each)
    bound = weighted.where(weights.isfinite(), 0).sum(1)
    best = each.amin(dim=1)
    return torch.stack([kl, bound, best, torch.where(best.isinf(), 0, bound - best)], dim=1)


def sharing_bound(
    test: ArrayLike, components: ArrayLike, weights: ArrayLike | None = None
) -> SharingBound:
    """Bound the KL of a blend of components from the truth (Observation 2 of the Bayes paper).

    Args:
        test: `[token]`, the true next-token probabilities.
        components: `[component, token]`, those of each component.
        weights: `[component]`, the weight of each in the blend; equal by default.

    Returns:
        A named tuple, in nats: `kl`, KL(test ‖ blend); its upper `bound`, the weighted mean of the
        components' KLs; `best`, the least of those; and `sharing`, which is `bound` − `best`.

    Example:
        >>> terms = ml.sharing_bound([0.6, 0.4], [[0.9, 0.1], [0.1, 0.9]])
        >>> round(terms.kl, 3), round(terms.bound, 3)
        (0.02, 0.531)
    """
    p, q = distributions("test", test), distributions("components", components)
    if p.ndim != 1 or q.shape[1:] != p.shape:
        raise MixlensError(
            f"test has shape {p.shape} and components {q.shape}: give [token] and [component, token]"
        )
    logs = (torch.tensor(array).log()[None] for array in (p, q, component_prior(weights, len(q))))
    return SharingBound(*_terms(*logs)[0].tolist())


@analysis()
def information_sharing(
    task: Task,
    *,
    data: Batch | None = None,
    temperature: Positive = 1.0,
    positions: Positions = None,
    n_sequences: Sequences = N_SEQUENCES,
    seed: Seed = 0,
) -> xr.Dataset:
    """`sharing_bound` for a task's own Bayes predictor, averaged over OOD positions.

    A Dyck mixture needs noise for this: give `task.with_noise("informative")`. Past 2²⁵ predictions
    (positions × components × tokens) it takes a random sample of the positions, and the intervals
    include the error of that sample.

    Args:
        task: a mixture that can say what each of its components predicts.
        data: a batch with its truth; by default the task's out-of-distribution sequences.
        temperature: the temperature of the posterior that weights the components.
        positions: the positions that are scored, such as "9:13", -1, "3,5" or "50%:", or a list for
            each prompt, as [[4], [6]]. By default all.
        n_sequences: how many sequences to sample from a task.
        seed: seeds the sampled data, any noise, and the resampling behind the intervals.

    Returns:
        `kl`, `bound`, `best` and `sharing`, as in `sharing_bound`, with 95% intervals.

    Example:
        >>> terms = ml.information_sharing(ml.MarkovMixture(4, 3, length=16), n_sequences=10)
        >>> bool(terms["kl"] <= terms["bound"])
        True
    """
    used = mixed_task("information_sharing", task)
    batch = ood_batch(used, data, n_sequences, seed)
    chosen, truth = _affordable(used, select(positions, batch.mask), seed), truth_of(batch)
    width = len(used.prior) * used.d_vocab_out

    def of_rows(rows: Tensor) -> Float[Tensor, "selected 4"]:
        tokens, some = batch.tokens[rows], chosen[rows]
        weights = posterior(used, tokens, temperature)[some]
        return _terms(truth[rows][some].double(), _components(used, tokens, some).double(), weights)

    terms = in_chunks(of_rows, chosen.shape[1] * width, torch.arange(len(batch)))
    sums = terms.new_zeros(len(batch), 4).index_add_(0, chosen.nonzero()[:, 0], terms)
    means = bootstrap.mean(sums, chosen.sum(dim=1), seed=seed)
    variables: dict[str, Any] = {}
    for index, name in enumerate(SharingBound._fields):
        variables |= means.at(index).variables(name)
    settings = {"task": describe_task(used), "data": describe_data(None, batch)}
    return with_source(make_result("information_sharing", variables, settings=settings), None)
