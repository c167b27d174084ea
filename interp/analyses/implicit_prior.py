"""The prior under which a model is Bayesian, and the training components that it has memorised.

`prior_prompts.py` draws the prompts, and `prior_fit.py` fits the prior to the predictions on them.
"""

import math
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
import scipy
import torch
import xarray as xr
from annotated_types import Ge, Le
from jaxtyping import Float, Int
from numpy.typing import NDArray
from torch import Tensor

from mixlens.errors import MixlensError
from mixlens.interp import bootstrap
from mixlens.interp.analyses.points import point_numbers, predictions_at
from mixlens.interp.analyses.prior_fit import (
    BATCH,
    Descent,
    Evidence,
    Prior,
    fit_prior,
    starting_atoms,
)
from mixlens.interp.analyses.prior_prompts import (
    Matrices,
    Prompts,
    WithPrior,
    draw_prompts,
    fresh_components,
    placebo_size,
    require_prior,
    states_of,
    total_variation,
    training_components,
    transition_counts,
)
from mixlens.interp.axes import lasting_from, require
from mixlens.interp.bootstrap import Array, Estimate
from mixlens.interp.declaring import analysis
from mixlens.interp.inputs.options import Seed
from mixlens.interp.lift import Analysis, Source, lift, task_or_default
from mixlens.interp.results import make_result, provenance
from mixlens.seeds import derive_seed, stream
from mixlens.tasks.capabilities import Chains, Flips
from mixlens.tasks.storage import describe_task
from mixlens.tasks.task import Predictor, Task, require_size, require_tokens

Predictions = Float[Tensor, "batch chosen next"]

MIN_R2 = 0.8
NULL_RATIO = 0.8
"""A memorised component's distance is below this share of that for a predictor that only counts."""
PLACEBO_RATIO = 0.5
"""It is also below this share of the median distance of components that were not trained on."""
FALSE_SHARE = 0.1
"""Placebo components pass the threshold at most this often, relative to training components."""
CHANCE = 0.05
"""At most this share of fresh components lie as near to the atoms as a memorised one."""
MIN_USE = 0.1
"""The atoms near a component count once they hold this much of an equal share of the posterior."""

_HELD_OUT = 0.15
_MOST_ATOMS = 2048
_N_FRESH = 1000
_CHUNK = 64
# The mean squared distance from the uniform distribution below which there is nothing to explain.
_NEAR_UNIFORM = 1e-3


def memorisation_threshold(
    distance: Float[Tensor, "component"],
    null: Float[Tensor, "component"],
    fresh: Float[Tensor, "fresh"],
    placebo: Float[Tensor, "placebo"],
    placebo_to_pool: Float[Tensor, "placebo"],
) -> Float[Tensor, "component"]:
    """The distance below which each training component is memorised.

    Args:
        distance: of the training components from the atoms.
        null: the same, in the fit to a predictor that only counts.
        fresh: of components that wrote no prompts.
        placebo: of those that wrote prompts but were not trained on. There may be none.
        placebo_to_pool: their distance from the nearest training component.
    """
    typical = (placebo if len(placebo) else fresh).median()
    limit = min(PLACEBO_RATIO * typical, fresh.quantile(CHANCE))
    threshold = (NULL_RATIO * null).clamp(max=limit)
    # A placebo that is all but a training component would be memorised along with it.
    placebo, bound = placebo[placebo_to_pool > limit], limit
    # The share of placebos that pass estimates the share of unknown components that would.
    for passing, bound in reversed(list(enumerate(placebo.sort().values))):
        called = (distance < threshold.minimum(bound)).float().mean()
        if passing / len(placebo) <= FALSE_SHARE * called:
            break
    return threshold.minimum(bound)


def memorised_components(
    distance: Array, threshold: Array, exact: float = 0.0
) -> NDArray[np.bool_]:
    """The components within their threshold, if they are too many or too exact to be chance.

    Each unknown component passes with a probability of up to `CHANCE`, so a few loose matches show
    nothing. Of so few, those count that are within half their threshold and nearer than `exact`.
    """
    near, n = distance < threshold, len(distance)
    if near.all() or scipy.special.bdtrc(near.sum() - 1, n, CHANCE) < CHANCE:
        return near
    return distance < np.minimum(threshold / 2, exact)


@dataclass(eq=False)
class PriorFitter:
    """The work of `implicit_prior` that is the same for every model. Call it with a model."""

    task: Task
    _: KW_ONLY
    prompts: Literal["training", "fresh"] = "training"
    evidence: Literal["best", "transitions", "unigram"] = "best"
    n_atoms: Annotated[int, Ge(1), Le(_MOST_ATOMS)] | None = None
    n_sequences: Annotated[int, Ge(200), Le(10**6)] | None = None
    fit_steps: Annotated[int, Ge(100), Le(10**6)] = 600
    seed: Seed = 0

    def __post_init__(self) -> None:
        self._task = task = require_prior(self.task)
        self._one_row = not isinstance(task, Chains)
        if self._one_row and self.evidence == "transitions":
            raise MixlensError(
                'a coin has no transitions, nor has an urn: leave evidence at "best"'
            )
        both: tuple[Evidence, ...] = ("unigram",) if self._one_row else ("transitions", "unigram")
        self._forms = both if self.evidence == "best" else (self.evidence,)
        self._pool = training_components(task)
        sources = len(self._pool) + placebo_size(len(self._pool))
        fresh, seed = self.prompts == "fresh", derive_seed(self.seed, "implicit_prior")
        self._atoms = self.n_atoms or (64 if fresh else min(max(48, sources), _MOST_ATOMS))
        n = self.n_sequences or (2000 if fresh else max(1000, 8 * min(sources, _MOST_ATOMS)))
        require_size("the distances from prompts to atoms", 2 * max(n, sources) * self._atoms)
        self._data = data = draw_prompts(task, n, fresh=fresh, seed=seed)
        self._fresh = fresh_components(task, _N_FRESH, seed)
        self._n_fitted = int((1 - _HELD_OUT) * len(data.batch))
        order = stream(seed, "order").permutation(self._n_fitted * data.rows.shape[1])
        # The descent takes the positions in this order, and never gets further.
        reached = torch.from_numpy(order[: BATCH * self.fit_steps])
        self._order = reached // data.rows.shape[1], reached % data.rows.shape[1]
        self._settings = {"task": describe_task(task), "n_atoms": self._atoms, "n_sequences": n}

    def _starting_atoms(
        self, data: Prompts, predictions: Predictions
    ) -> Float[Tensor, "row next atom"]:
        shape, n = (self._pool.shape[1], self._atoms), self._n_fitted
        rng = stream(self.seed, "atoms")
        return starting_atoms(predictions[:n], data.rows[:n], data.source[:n], shape, rng)

    @torch.inference_mode()
    def _fit(self, data: Prompts, predictions: Predictions, *forms: Evidence) -> Prior:
        atoms = self._starting_atoms(data, predictions)
        counts, rows, targets = (x[self._order] for x in (data.counts, data.rows, predictions))
        return fit_prior(forms, atoms, counts, rows, targets, self.fit_steps)

    def _best_window(self, predictions: Predictions) -> int:
        """The number of recent tokens from which the starting atoms predict best."""
        data, atoms = self._data, self._starting_atoms(self._data, predictions)
        tried = tuple(index[: 4 * BATCH] for index in self._order)

        def error(window: int) -> float:
            counts = data.recent_counts(window, tried[0], data.positions[tried][:, None])[:, 0]
            problem = atoms, counts, data.rows[tried], predictions[tried]
            return min(Descent(form, *problem).first_error for form in self._forms)

        # Windows start at 6 tokens. In shorter ones, atoms could be a lookup table of contexts.
        half_octaves = range(5, max(6, int(2 * math.log2(self.task.length))))
        return min(sorted({round(2 ** (i / 2)) for i in half_octaves}), key=error)

    def _use(self, data: Prompts, prior: Prior) -> Float[Tensor, "atom"]:
        """Each atom's mean posterior, over the prompts' middle and last positions."""
        counts = data.counts[:, [data.counts.shape[1] // 2, -1]].flatten(0, 1)
        sums = [prior.posterior(part).sum(dim=0) for part in counts.split(8 * _CHUNK)]
        return torch.stack(sums).sum(dim=0) / len(counts)

    def _nearest(self, components: Matrices, prior: Prior, use: Tensor) -> tuple[Tensor, Tensor]:
        """The distance from each component to the nearest atom in use, and that atom."""
        distances, order = total_variation(components, prior.matrices.permute(2, 0, 1)).sort(dim=1)
        passed = (use[order].cumsum(dim=1) < MIN_USE / len(self._pool)).sum(dim=1, keepdim=True)
        return distances.gather(1, passed)[:, 0], order.gather(1, passed)[:, 0]

    @cached_property
    def _null_distance(self) -> Float[Tensor, "component"]:
        prior = self._fit(self._data, self._data.counting_predictions(), self._forms[0])
        return self._nearest(self._pool, prior, self._use(self._data, prior))[0]

    def _held_out_r2(
        self, data: Prompts, prior: Prior, predictions: Predictions
    ) -> tuple[Estimate, bool]:
        """R² against the uniform distribution, and whether the predictor is all but uniform."""
        counts, rows, held = (x[self._n_fitted :] for x in (data.counts, data.rows, predictions))
        error = (prior.predict(counts, rows) - held).double().square().sum(dim=(1, 2))
        total = (held.double() - 1 / held.shape[-1]).square().sum(dim=(1, 2)).clamp(min=1e-12)
        r2 = bootstrap.mean((total - error).numpy(), total.numpy(), seed=self.seed)
        return r2.mapped(lambda x: x.clip(min=0)), bool(total.sum() / rows.numel() < _NEAR_UNIFORM)

    def _predictions(self, predictor: Any) -> Predictions:
        batch, positions = self._data.batch, self._data.positions
        select = torch.zeros_like(batch.mask).scatter_(1, positions, True)
        places = point_numbers(select).gather(1, positions)
        return predictions_at(predictor, batch, select)[places].exp_()

    def __call__(self, predictor: Any) -> xr.Dataset:
        data, predictions = self._data, self._predictions(predictor)
        prior, window = self._fit(data, predictions, *self._forms), None
        r2, uniform = self._held_out_r2(data, prior, predictions)
        if r2.value < MIN_R2 and not uniform:
            # A model that uses only recent tokens may still have memorised components.
            size = self._best_window(predictions)
            recent = data.within(size)
            forgetful = self._fit(recent, predictions, *self._forms)
            better, _ = self._held_out_r2(recent, forgetful, predictions)
            if better.value >= MIN_R2 and better.low > r2.high:
                data, prior, window, r2 = recent, forgetful, size, better
        prior = _heaviest_first(prior)
        use = self._use(data, prior)
        distance, nearest = self._nearest(self._pool, prior, use)
        of_fresh = self._nearest(self._fresh, prior, use)[0]
        of_placebo, null = self._nearest(data.placebo, prior, use)[0], self._null_distance
        to_pool = total_variation(data.placebo, self._pool).amin(dim=1)
        threshold = memorisation_threshold(distance, null, of_fresh, of_placebo, to_pool)
        placebo = (of_placebo if len(of_placebo) else of_fresh).median()
        explained = bool(r2.value >= MIN_R2) and not uniform
        # By chance, the nearest of n unknown components comes this near in 5% of fits.
        exact = float(of_fresh.quantile(CHANCE / len(self._pool)))
        memorised = memorised_components(distance.numpy(), threshold.numpy(), exact) & explained
        of_components = {
            "distance": distance.double(),
            "null_distance": null.double(),
            "threshold": threshold.double(),
            "memorised": torch.from_numpy(memorised),
            "nearest_atom": nearest,
        }
        variables: dict[str, Any] = {k: ("component", v.numpy()) for k, v in of_components.items()}
        variables |= r2.variables("r2") | {
            "explained": explained,
            "window": float(window or np.nan),
        }
        variables |= {"n_memorised": int(memorised.sum()), "placebo_distance": float(placebo)}
        variables |= {"use": ("atom", use.double().numpy()), **self._described(prior)}
        numbered = [f"component {index}" for index in range(len(self._pool))]
        names = list(getattr(self.task, "component_names", numbered))
        coords: dict[str, Any] = {"component": names, "atom": np.arange(self._atoms)}
        if not self._one_row:
            coords |= dict.fromkeys(["state", "next_state"], np.arange(self._pool.shape[1]))
        elif "urns" in variables:
            coords["colour"] = np.arange(self._pool.shape[2])
        warnings = self._warnings(explained, uniform, window)
        return make_result(
            "implicit_prior", variables, coords, settings=self._settings, warnings=warnings
        )

    def _described(self, prior: Prior) -> dict[str, Any]:
        atoms, pool = prior.matrices.permute(2, 0, 1).double().numpy(), self._pool.numpy().copy()
        shared = {
            "weight": ("atom", prior.weight.double().numpy()),
            "temperature": prior.temperature,
            "evidence": prior.evidence,
        }
        if self._one_row and not isinstance(self._task, Flips):
            return shared | {
                "urns": (("atom", "colour"), atoms[:, 0]),
                "true_urns": (("component", "colour"), pool[:, 0]),
            }
        if self._one_row:
            biases = {
                "biases": ("atom", atoms[:, 0, 1]),
                "true_biases": ("component", pool[:, 0, 1]),
            }
            return shared | biases
        return shared | {
            "matrices": (("atom", "state", "next_state"), atoms),
            "state_probabilities": (("atom", "state"), prior.states.T.double().numpy()),
            "true_matrices": (("component", "state", "next_state"), pool),
        }

    def _warnings(self, explained: bool, uniform: bool, window: int | None) -> list[str]:
        warnings, n = [], len(self._pool)
        if not explained and not uniform:
            warnings.append(
                f"Bayes with a free prior is a poor fit to the model (R² is below {MIN_R2}), so no "
                "component is called memorised and the fitted prior means little: fit it with more "
                "atoms, sequences and steps, or go by what the model reads of its context"
            )
        if window is not None:
            warnings.append(
                f"Bayes with a free prior fits the model only on about the last {window} tokens, so "
                "the prior and its R² describe a predictor that forgets the rest of its context: "
                "read them as that"
            )
        if n > self._atoms:
            warnings.append(
                f"the prior has {self._atoms} atoms for {n} training components, so memorised "
                "components may be missed: raise n_atoms"
            )
        return warnings


def component_noun(result: xr.Dataset) -> str:
    """What the atoms of a fitted prior are."""
    return "coin" if "biases" in result else "urn" if "urns" in result else "chain"


def _heaviest_first(prior: Prior) -> Prior:
    order = prior.weight.argsort(descending=True, stable=True)
    arrays = prior.matrices[..., order], prior.states[..., order], prior.weight[order]
    return Prior(prior.evidence, *arrays, prior.temperature)


@analysis()
def implicit_prior(
    model: Source,
    task: Task | None = None,
    *,
    prompts: Literal["training", "fresh"] = "training",
    evidence: Literal["best", "transitions", "unigram"] = "best",
    n_atoms: Annotated[int, Ge(1), Le(_MOST_ATOMS)] | None = None,
    n_sequences: Annotated[int, Ge(200), Le(10**6)] | None = None,
    fit_steps: Annotated[int, Ge(100), Le(10**6)] = 600,
    seed: Seed = 0,
) -> xr.Dataset:
    """Fit the prior under which a predictor is Bayesian, and say which components it has memorised.

    The prior is a set of weighted atoms, each a transition matrix, an urn or a coin's bias, and
    the likelihood has a temperature. All are fitted to the predictor's outputs by gradient descent.

    Atoms drift towards whatever wrote the prompts, so a small distance alone proves nothing. A
    training component is memorised if the fit is good and the component is nearer to an atom than
    it is in the same fit to a predictor that only counts; than placebo components, which write
    prompts too but were not trained on; and than 95% of fresh components. Up to 5% of unknown
    components pass all that, so if no more pass than chance allows, only very close matches count.

    Args:
        model: a model or any function from tokens to logits; or a `Series` or a `Sweep`, which add
            the dimension `step` and the sweep's axes to the result.
        task: a mixture of Markov chains, coins or urns. A series or a sweep knows its own.
        prompts: "training" takes prompts from the training components, and as many each from 16 to
            32 placebo components. "fresh" takes out-of-distribution prompts alone, so that nothing
            of the training pool enters the fit.
        evidence: what the posterior over atoms is computed from: "transitions", as in BLBA;
            "unigram", the counts of states, as in ULBA; or the "best" of both. Coins and urns have
            only "unigram".
        n_atoms: the number of matrices, urns or biases in the prior. By default one for each
            training and placebo component and at least 48, or 64 on fresh prompts.
        n_sequences: about how many prompts are drawn, of which 15% are held out. By default 8 for
            each training and placebo component and at least 1,000, or 2,000 fresh ones.
        fit_steps: the number of steps of gradient descent, each on 256 positions.
        seed: seeds the sampled data, any noise, and the resampling behind the intervals.

    Returns:
        The prior, heaviest atom first: `matrices[atom, state, next_state]` (for coins,
        `biases[atom]`, and for urns, `urns[atom, colour]`), `weight[atom]`, `temperature`, the form
        of `evidence`, and
        `state_probabilities[atom, state]`, which weigh the first state, or in the unigram form every
        state. `use[atom]` is the mean posterior on the prompts. Atoms may repeat one another.

        The fit: `r2` on held-out prompts, in probability space against the uniform distribution,
        with a 95% interval; and `explained`, whether it reaches 0.8. `window` is NaN, unless
        that takes evidence from only so many recent tokens.

        For each training `component`: `distance`, the mean total variation of its rows from those
        of `nearest_atom`, passing over atoms that are hardly used; `null_distance`, the same for the
        predictor that only counts; `memorised`, whether the fit is `explained` and the distance is
        below `threshold`, beyond chance; and `true_matrices`, `true_biases` or `true_urns`. Also
        `n_memorised`, and `placebo_distance`, the median distance of untrained components.

        Over a series, `memorised_from[component]` is the step from which a component stays
        memorised, or NaN.

    Example:
        >>> task = ml.MarkovMixture(n_chains=4)
        >>> int(ml.implicit_prior(task.bayes, task)["n_memorised"])
        4
    """

    def prepare(own: Task | None) -> Analysis:
        return PriorFitter(
            task_or_default(task, own),
            prompts=prompts,
            evidence=evidence,
            n_atoms=n_atoms,
            n_sequences=n_sequences,
            fit_steps=fit_steps,
            seed=seed,
        )

    result = lift(model, prepare)
    if "step" not in result.dims:
        return result
    return result.assign(memorised_from=lasting_from(result["memorised"], result["r2"].notnull()))


@dataclass(frozen=True, eq=False)
class _FittedBayes:
    prior: Prior
    task: WithPrior
    window: int | None
    causal: ClassVar[bool] = True

    def __call__(self, tokens: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos vocab"]:
        require_tokens(tokens, self.task.d_vocab)
        scored, predictions = list(self.task.scored_tokens), []
        for states in states_of(self.task, tokens.cpu()).split(_CHUNK):
            positions = torch.arange(states.shape[1]).expand_as(states)
            counts = transition_counts(states, positions, len(scored), self.window)
            rows = states if len(self.prior.matrices) > 1 else torch.zeros_like(states)
            predictions.append(self.prior.predict(counts, rows))
        logits = torch.full((*tokens.shape, self.task.d_vocab_out), -torch.inf, dtype=torch.float32)
        logits[..., scored] = torch.cat(predictions).log()
        return logits.to(tokens.device)

    def __repr__(self) -> str:
        return f"Bayes over a fitted prior of {len(self.prior.weight)} atoms"


def prior_predictor(result: xr.Dataset, task: Task) -> Predictor:
    """Bayes under a fitted prior, as a predictor that can serve as a mechanism.

    Args:
        result: of `implicit_prior`, for one predictor. Of a series or a sweep, select one
            checkpoint with `result.sel`.
        task: the task that the prior was fitted on, which says how states are written as tokens.

    Returns:
        A function from tokens to log-probabilities.

    Example:
        >>> task = ml.MarkovMixture(n_chains=4)
        >>> fitted = ml.prior_predictor(ml.implicit_prior(task.bayes, task), task)
        >>> mechanisms = {"fitted": fitted, "BICL": task.mechanisms()["BICL"]}
        >>> ml.decompose(task.bayes, task, mechanisms=mechanisms)["leader"].item()
        'fitted'
    """
    if not isinstance(result, xr.Dataset) or provenance(result).get("analysis") != "implicit_prior":
        raise MixlensError("prior_predictor needs a result of implicit_prior")
    one_row = [name for name in ("biases", "urns") if name in result]
    atoms = one_row or ["matrices", "state_probabilities"]
    for name in (*atoms, "weight", "temperature", "evidence", "window"):
        require(result, name, "implicit_prior")
    known = require_prior(task)
    for dim in result["temperature"].dims:
        if result.sizes[dim] > 1:
            example = {dim: result[dim].values.tolist()[-1]}
            raise MixlensError(
                f"this result holds several priors: choose one, as in .sel({example})"
            )
        result = result.squeeze(dim)
    if result["temperature"].isnull():
        raise MixlensError("this checkpoint has no fitted prior: choose one whose status is ok")
    # A sweep pads its runs to the most atoms and states of any.
    result = result.dropna("atom", subset=["weight"])
    if "biases" in result:
        heads = torch.tensor(result["biases"].values)
        states = torch.stack([1 - heads, heads])
        matrices = states[None]
    elif "urns" in result:
        states = torch.tensor(result["urns"].dropna("colour").values).T
        matrices = states[None]
    else:
        k = int(result["state_probabilities"].notnull().any("atom").sum())
        matrices = torch.tensor(result["matrices"].values).permute(1, 2, 0)[:k, :k]
        states = torch.tensor(result["state_probabilities"].values).T[:k]
    if matrices.shape[:2] != training_components(known).shape[1:]:
        fitted_on = {
            "chain": f"chains of {len(states)} states",
            "urn": f"urns of {len(states)} colours",
            "coin": "coins",
        }[component_noun(result)]
        raise MixlensError(
            f"this prior was fitted on {fitted_on}: give that task, not {task!r:.80}"
        )
    arrays = matrices.float(), states.float(), torch.tensor(result["weight"].values).float()
    prior = Prior(result["evidence"].item(), *arrays, float(result["temperature"]))
    return _FittedBayes(prior, known, int(result["window"]) if result["window"].notnull() else None)
