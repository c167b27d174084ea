"""Is a predictor tempered Bayes, or Bayes on a window, and how far back does a token matter?"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
import xarray as xr
from annotated_types import Ge
from jaxtyping import Float
from torch import Tensor

from mixlens.bars import track
from mixlens.errors import MixlensError
from mixlens.interp import bootstrap
from mixlens.interp.analyses.attention import pattern_sums
from mixlens.interp.analyses.loss import load_prompts
from mixlens.interp.bootstrap import Array, Estimate
from mixlens.interp.calling import Caller
from mixlens.interp.declaring import analysis, with_notes
from mixlens.interp.groups import Intervals
from mixlens.interp.inputs.batches import Data
from mixlens.interp.inputs.options import (
    DRAWS,
    N_SEQUENCES,
    Draws,
    Seed,
    Sequences,
    SeveralSequences,
    Token,
)
from mixlens.interp.inputs.parts import Parts, heads
from mixlens.interp.inputs.positions import select
from mixlens.interp.interventions.knockout import KnockoutOptions
from mixlens.interp.interventions.replacements import UnpairedAblation
from mixlens.interp.interventions.values import Ablated
from mixlens.interp.lengths import LENGTH, default_length
from mixlens.interp.lift import Analysis, Source, lift, task_or_default
from mixlens.interp.results import make_result, stack
from mixlens.interp.scoring import Length, Lengths, as_lengths, final_probabilities, prompts_of
from mixlens.models.forward.backend import Site
from mixlens.seeds import stream
from mixlens.tasks.capabilities import Encoded, Mixed, counterfactuals, symbols_of, tokens_of
from mixlens.tasks.sampling import MIN_LOG_WEIGHT, rows_that_fit
from mixlens.tasks.storage import describe_task
from mixlens.tasks.task import Batch, Predictor, Task, require_discrete, require_size, require_task

_PER_DOUBLING = 32  # candidate temperatures in each doubling


@dataclass(frozen=True)
class Candidates:
    """Bayes at each temperature, and on each window of the last tokens, at the prompts' end."""

    temperatures: Array
    tempered: Float[Tensor, "batch temperature scored"]
    windowed: Float[Tensor, "batch window scored"]

    @classmethod
    def of(cls, task: Mixed, batch: Batch, length: int) -> "Candidates":
        """Windows run from 1 to `length`, and temperatures from 1/4 to 8 × `length`."""
        scored = list(batch.scored_tokens or ())
        doublings = np.arange(-2 * _PER_DOUBLING, np.log2(8 * length) * _PER_DOUBLING)
        temperatures = 2 ** (doublings / _PER_DOUBLING)
        require_size("the candidates' predictions", 8 * len(batch) * (length + 500) * len(scored))
        parts = []
        width = len(task.prior) * max(len(temperatures) + length, length * len(scored))
        for tokens in torch.split(batch.tokens, rows_that_fit(batch.tokens.device, width)):
            so_far = F.pad(task.log_likelihoods(tokens).double(), (0, 0, 1, 0)).flip(1)
            if not so_far.isfinite().all():
                raise MixlensError(
                    "a component rules some prompt out, so windows of it have no likelihood to "
                    "compare: use causal_profile"
                )
            total = so_far[:, :1]
            tempered = total / torch.from_numpy(temperatures)[:, None]
            evidence = torch.cat([tempered, total - so_far[:, 1 : length + 1]], dim=1)
            predictions = task.component_log_probs(tokens)[:, -1][..., scored].double().exp()
            evidence += task.prior.log()
            weights = evidence.sub_(evidence.amax(dim=-1, keepdim=True)).clamp_(min=MIN_LOG_WEIGHT)
            parts.append(weights.exp_() @ predictions / weights.sum(dim=-1, keepdim=True))
        return cls(temperatures, *torch.cat(parts).split([len(temperatures), length], dim=1))

    @property
    def bayes_index(self) -> int:
        return 2 * _PER_DOUBLING


def squared_errors(
    candidates: Float[Tensor, "batch candidate scored"], draws: Sequence[Tensor]
) -> Array:
    """`[batch, candidate]`: the mean over tokens and draws of the squared error in probability."""
    errors = [(candidates - draw[:, None]).square().mean(dim=-1) for draw in draws]
    return torch.stack(errors).mean(dim=0).numpy()


N_DISTANCES = 128
N_PROFILED = 64
# Single precision moves a probability by less than this.
_NOTHING = 1e-6


class Profiler:
    """Prompts, and for each distance the same prompts with that one symbol changed."""

    def __init__(self, batch: Batch, task: Task | None, n_distances: int, seed: int) -> None:
        self._batch, self._task, self._seed = batch, task, seed
        self._symbols, self._changeable = symbols_of(task, batch.tokens)
        self._ends = batch.mask.sum(dim=1) - 1 - (batch.tokens.shape[1] - self._symbols.shape[1])
        real = torch.arange(self._symbols.shape[1]) <= self._ends[:, None]
        if task is None:
            self._alphabet = self._symbols[real].unique()
        else:
            scored = torch.tensor(task.scored_tokens).sort().values
            self._alphabet = torch.arange(len(scored)) if isinstance(task, Encoded) else scored
        if len(self._alphabet) < 2 or not (self._changeable & real).any():
            raise MixlensError("the prompts hold a single kind of token: there is none to change")
        longest = int((self._ends - self._changeable.int().argmax(dim=1)).max()) + 1
        spaced = np.geomspace(1, longest, n_distances).round().astype(int) - 1
        self.distances = np.arange(longest) if longest <= n_distances else np.unique(spaced)

    def _changed(self, distance: int) -> tuple[Batch, torch.Tensor]:
        rows, places = torch.arange(len(self._batch)), (self._ends - distance).clamp(min=0)
        counted = (self._ends >= distance) & self._changeable[rows, places]
        size, old = len(self._alphabet), self._symbols[rows, places]
        rng = stream(self._seed, "change", distance)
        shift = torch.from_numpy(rng.integers(1, size, len(rows)))
        new = self._alphabet[(torch.searchsorted(self._alphabet, old) + shift) % size]
        symbols = self._symbols.index_put((rows, places), torch.where(counted, new, old))
        return replace(self._batch, tokens=tokens_of(self._task, symbols)), counted

    def _sums(self, draws: Sequence[Predictor]) -> tuple[torch.Tensor, torch.Tensor]:
        """How far the predictions move, and how many were counted, `[prompt, distance]`."""
        sums = torch.zeros(len(self._batch), len(self.distances), dtype=torch.float64)
        sizes = torch.zeros_like(sums)
        for caller in map(Caller, draws):
            before = final_probabilities(caller, self._batch)
            for index, distance in enumerate(track(self.distances.tolist(), "distances")):
                changed, counted = self._changed(distance)
                moved = (final_probabilities(caller, changed) - before).abs().sum(dim=1) / 2
                sums[:, index] += moved * counted
                sizes[:, index] += counted
        return sums, sizes

    def __call__(self, ablated: Ablated) -> xr.Dataset:
        sums, sizes = zip(*map(self._sums, ablated.repeats), strict=True)
        influence = ablated.mean(sums, sizes[0]).mapped(lambda ends: ends.clip(0, 1))
        reach = float((self.distances + 1)[influence.value > _NOTHING].max(initial=0))
        variables = influence.variables("influence", ["distance"])
        variables |= {"reach": reach, "reach_is_lower_bound": reach > self.distances[-1]}
        return xr.Dataset(variables, {"distance": self.distances})


@analysis()
def causal_profile(
    model: Source,
    data: Data | None = None,
    *,
    length: Length | None = None,
    knockouts: Parts | None = None,
    ablation: UnpairedAblation = "mean",
    draws: Draws = DRAWS,
    n_distances: Annotated[int, Ge(2)] = N_DISTANCES,
    pad_token: Token | None = None,
    bos: bool | None = None,
    n_sequences: Sequences = N_PROFILED,
    seed: Seed = 0,
) -> xr.Dataset:
    """Change one token to another, and see how far the prediction at the prompt's end moves.

    It needs no Bayesian model. The new token is drawn from the task's symbols, or from the tokens
    that occur in `data`.

    Args:
        model: a model or any function from tokens to logits; or a `Series` or a `Sweep`, which add
            the dimension `step` and the sweep's axes.
        data: a task to sample, a `Batch`, tokens, real-valued prompts, or text for a model with a
            tokenizer. By default a series' own task.
        length: the length of the prompts drawn from a task; by default its own sequences are used.
        knockouts: repeat the analysis without each of these sets of parts, written as in `ablate`.
            It adds the dimension `part`, with "intact" first.
        ablation: what replaces a part's output: "mean", "resample", "matched_noise", "noise" or
            "zero", as in `knockout`.
        draws: how many draws of noise or of resampled outputs are averaged.
        n_distances: the most distances to try. In a longer prompt they are spaced logarithmically.
        pad_token: padding to remove from the prompts; -1 for none. By default the tokenizer's own.
        bos: whether text gets the tokenizer's start token, and whether padded tokens keep one. By
            default as the tokenizer or the model does.
        n_sequences: how many sequences to sample from a task.
        seed: seeds the sampled data, any noise, and the resampling behind the intervals.

    Returns:
        `influence[distance]`, the total variation distance, where distance 0 is the last token;
        `reach`, how many tokens back the furthest change with any influence lay, and
        `reach_is_lower_bound` if that was the furthest tried; `beyond_training`, whether the prompts
        are longer than the task's sequences.

    Example:
        >>> bigram = lambda tokens: torch.eye(3)[tokens]  # reads only the last token
        >>> ml.causal_profile(bigram, [[0, 1, 2, 1], [2, 2, 0, 1]])["reach"].item()
        1.0
    """
    ablations = KnockoutOptions(knockouts, ablation, draws, seed)
    if length is not None and not isinstance(data, Task | None):
        raise MixlensError("length draws new prompts: give a task, or cut yours to length")
    sample = None if length is None else lambda task: prompts_of(task, n_sequences, length, seed)

    def prepare(own: Task | None) -> Analysis:
        batch, settings = load_prompts(
            data,
            model,
            own,
            sample,
            n_sequences=n_sequences,
            seed=seed,
            pad_token=pad_token,
            bos=bos,
        )
        require_discrete("causal_profile", batch, "use patch with counterfactual prompts")
        task = batch.task
        profiler = Profiler(batch, task, n_distances, seed)
        beyond = task is not None and batch.tokens.shape[1] > task.length
        shared = make_result("causal_profile", {"beyond_training": beyond}, settings=settings)

        def analyse(predictor: Any) -> xr.Dataset:
            result, notes = ablations.each(predictor, batch, profiler)
            return with_notes(shared.merge(result), notes)

        return analyse

    return lift(model, prepare)


MIN_R2 = 0.9
_ROUNDING = 1e-10
_FITTED = {
    **dict.fromkeys(["rmse_bayes", "rmse_tempered", "rmse_windowed"], (0, np.inf)),
    **dict.fromkeys(["r2_tempered", "r2_windowed"], (0, 1)),
    "tempering_gain": (0, np.inf),
    "window_advantage": (-np.inf, np.inf),
    "order_effect": (0, np.inf),
}
"""The statistics of a fit, with the values that each can take."""


class _Errors(NamedTuple):
    """Squared errors `[prompt, candidate]`, and for each draw what shuffling a prompt changes.

    `spread` is the error of the mean prediction, and `order` the squared size of that change.
    """

    tempered: Array
    windowed: Array
    spread: Array
    order: Array
    moved: list[torch.Tensor]


class _Fitter:
    """The prompts of one length, as they are and shuffled, with the candidates' predictions."""

    def __init__(self, task: Task, length: int, n: int, n_distances: int, seed: int) -> None:
        if not isinstance(task, Mixed) or len(task.component_names) < 2:
            raise MixlensError(
                "this task has no posterior over components to temper: use causal_profile"
            )
        self.batch, self._length, self._seed = prompts_of(task, n, length, seed), length, seed
        self._shuffled = counterfactuals(task, self.batch, "shuffled", seed=seed)
        self._plain = Candidates.of(task, self.batch, length)
        self._reordered = Candidates.of(task, self._shuffled, length)
        few = self.batch[:N_PROFILED]
        self._profiler = Profiler(few, task, n_distances, seed) if n_distances else None

    def __call__(self, ablated: Ablated) -> xr.Dataset:
        errors = list(map(self._errors, ablated.repeats))
        fitted = self._fit(errors, ablated)
        variables = {k: v for name in fitted for k, v in fitted[name].variables(name).items()}
        variables["explanation"] = explanation = self._explanation(fitted, errors, ablated)
        whole = explanation == "bayes" or fitted["span"].high >= self._length
        hottest = fitted["temperature"].high >= self._plain.temperatures[-1]
        variables["span_is_lower_bound"] = bool(whole)
        variables["temperature_is_lower_bound"] = bool(hottest)
        result = xr.Dataset(variables)
        if self._profiler is None:
            return result
        # Each prompt has noise of its own, so one draw leaves the profile unbiased.
        one_draw = replace(ablated, repeats=[draws[:1] for draws in ablated.repeats])
        return result.merge(self._profiler(one_draw))

    def _errors(self, draws: list[Predictor]) -> _Errors:
        seen = [final_probabilities(draw, self.batch) for draw in draws]
        pairs = zip(draws, seen, strict=True)
        moved = [final_probabilities(draw, self._shuffled) - before for draw, before in pairs]
        average = torch.stack(seen).mean(dim=(0, 1)).expand(len(self.batch), 1, -1)
        candidates = self._plain.tempered, self._plain.windowed, average
        tempered, windowed, spread = (squared_errors(each, seen) for each in candidates)
        return _Errors(tempered, windowed, spread, squared_errors(0 * average, moved), moved)

    def _fit(self, errors: list[_Errors], intervals: Intervals) -> dict[str, Estimate]:
        statistics = [partial(self._statistics, each) for each in errors]
        estimates = intervals.estimate(statistics, range(len(self.batch)))
        least, most = np.array([*_FITTED.values()]).T
        estimates = estimates.mapped(lambda ends: ends.clip(least, most))
        return {
            "temperature": intervals.choice(self._temperature, [each.tempered for each in errors]),
            "span": intervals.choice(self._span, [each.windowed for each in errors]),
            **{name: estimates.at(index) for index, name in enumerate(_FITTED)},
        }

    def _temperature(self, errors: Array) -> Array:
        """Where the posterior is saturated many candidates tie, and the nearest to Bayes counts."""
        temperatures = self._plain.temperatures
        mildest = np.where(_best(errors), abs(np.log(temperatures)), np.inf).argmin(axis=1)
        return np.asarray(temperatures[mildest])

    def _span(self, errors: Array) -> Array:
        """Of the windows that tie, the longest."""
        return np.asarray(self._length - _best(errors)[:, ::-1].argmax(axis=1), dtype=np.float64)

    def _statistics(self, errors: _Errors, counts: Array) -> Array:
        share = counts / counts.sum(axis=1, keepdims=True)
        by_temperature, variance = share @ errors.tempered, (share @ errors.spread)[:, 0]
        t, w = by_temperature.min(axis=1), (share @ errors.windowed).min(axis=1)
        r2 = [(1 - error / variance.clip(min=_ROUNDING)).clip(min=0) for error in (t, w)]
        r2 = [np.where(variance > _ROUNDING, values, 0) for values in r2]
        rmse = np.sqrt([by_temperature[:, self._plain.bayes_index], t, w])
        gains = rmse[0] - rmse[1], rmse[1] - rmse[2]
        return np.stack([*rmse, *r2, *gains, np.sqrt(share @ errors.order)[:, 0]], axis=1)

    def _explanation(
        self, fitted: dict[str, Estimate], errors: list[_Errors], intervals: Intervals
    ) -> str:
        """A candidate must fit, and beat the other at that or at predicting what shuffling does."""
        if max(fitted["r2_tempered"].value, fitted["r2_windowed"].value) < MIN_R2:
            return "neither"
        advantage, tiny = fitted["window_advantage"], np.sqrt(_ROUNDING)
        if fitted["tempering_gain"].low <= tiny and advantage.low <= tiny:
            return "bayes"
        t = int(np.searchsorted(self._plain.temperatures, fitted["temperature"].value))
        w = int(fitted["span"].value) - 1
        before, after = (
            torch.stack([part.tempered[:, t], part.windowed[:, w]], dim=1)
            for part in (self._plain, self._reordered)
        )
        misses = [squared_errors(after - before, each.moved) for each in errors]
        by_order = intervals.mean([each[:, 0] - each[:, 1] for each in misses])
        votes = {"windowed" for test in (advantage, by_order) if test.low > 0}
        votes |= {"tempered" for test in (advantage, by_order) if test.high < 0}
        if len(votes) != 1:
            return "neither" if votes else "undecided"
        winner = votes.pop()
        return winner if fitted[f"r2_{winner}"].value >= MIN_R2 else "neither"

    def head_distances(self, model: Any) -> dict[str, Any]:
        caller = Caller(model)
        own = [] if caller.model is None else heads(caller.backend.cfg)
        if not own or any(caller.backend.lacks(Site("pattern", head.layer)) for head in own):
            return {}
        few = self.batch[:N_PROFILED]
        means = bootstrap.mean(*pattern_sums(model, few, select(-1, few.mask), {}), seed=self._seed)
        return means.at(-1).variables("head_distance", ["layer", "head"])


def _best(errors: Array) -> np.ndarray:
    """Which candidates, along the last axis, have the least error up to rounding."""
    return np.asarray(errors <= errors.min(axis=-1, keepdims=True) + _ROUNDING)


@analysis()
def attention_span(
    model: Source,
    task: Task | None = None,
    *,
    length: Lengths | None = None,
    knockouts: Parts | None = None,
    ablation: UnpairedAblation = "mean",
    draws: Draws = DRAWS,
    n_distances: Annotated[int, Ge(0)] = N_DISTANCES,
    n_sequences: SeveralSequences = N_SEQUENCES,
    seed: Seed = 0,
) -> xr.Dataset:
    """Fit the prediction after each prompt with tempered Bayes, and with Bayes on the last tokens.

    Args:
        model: a model or any function from tokens to logits; or a `Series` or a `Sweep`, which add
            the dimension `step` and the sweep's axes.
        task: the task that the model was trained on. A series or a sweep knows its own.
        length: the tokens in a prompt; for coins, the flips. Several add the dimension `length`.
            By default 100, shortened to fit the task and the model.
        knockouts: repeat the analysis without each of these sets of parts, written as in `ablate`.
            It adds the dimension `part`, with "intact" first.
        ablation: what replaces a part's output: "mean", "resample", "matched_noise", "noise" or
            "zero", as in `knockout`.
        draws: how many draws of noise or of resampled outputs are averaged.
        n_distances: the most distances at which `causal_profile` changes a token; 0 leaves the
            profile out.
        n_sequences: how many sequences to sample from a task.
        seed: seeds the sampled data, any noise, and the resampling behind the intervals.

    Returns:
        `temperature` and `span`, the best window, with `span_is_lower_bound` where its interval
        reaches the whole prompt, and `temperature_is_lower_bound` where that reaches 8 × length.
        `rmse_bayes`, `rmse_tempered`, `rmse_windowed`, `r2_tempered` and
        `r2_windowed`; `tempering_gain` and `window_advantage`, the differences of those errors.
        `order_effect`, the RMS change when a prompt is shuffled. `explanation`: "bayes", "tempered",
        "windowed", "undecided" or "neither"; trust a fitted value only where it is named.
        `beyond_training`; the variables of `causal_profile`; and for a transformer
        `head_distance[layer, head]`, how far back the last position looks on average.

    Example:
        >>> task = ml.CoinMixture([0.1, 0.6])
        >>> fit = ml.attention_span(task.tempered(4), task, length=20, n_distances=0, n_sequences=50)
        >>> fit["explanation"].item(), fit["temperature"].item()
        ('tempered', 4.0)
    """
    if length is None:
        length = default_length(LENGTH, model, task, n_sequences=n_sequences, seed=seed)
    lengths = as_lengths(length)
    ablations = KnockoutOptions(knockouts, ablation, draws, seed)
    if n_distances == 1:
        raise MixlensError("n_distances must be at least 2, or 0 to leave the profile out")

    def prepare(own: Task | None) -> Analysis:
        used = require_task(task_or_default(task, own))
        require_discrete("attention_span", used, "use kl_by_context or pattern_scores")
        fitters = {n: _Fitter(used, n, n_sequences, n_distances, seed) for n in lengths}
        settings = {"task": describe_task(used), "length": lengths}

        def at_length(predictor: Any, fitter: _Fitter) -> xr.Dataset:
            beyond = {"beyond_training": fitter.batch.tokens.shape[1] > (own or used).length}
            result, notes = ablations.each(predictor, fitter.batch, fitter)
            variables = beyond | fitter.head_distances(predictor)
            shared = make_result("attention_span", variables, settings=settings, warnings=notes)
            heads = {dim: np.arange(size) for dim, size in shared.sizes.items()}
            return shared.assign_coords(heads).merge(result)

        def analyse(predictor: Any) -> xr.Dataset:
            # The longest goes first, so that one past the model's context is refused at once.
            results = {n: at_length(predictor, fitters[n]) for n in reversed(lengths)}
            if np.ndim(length) == 0:
                return results[lengths[0]].assign_coords(length=lengths[0])
            return stack(results, "length", lengths)

        return analyse

    return lift(model, prepare)
