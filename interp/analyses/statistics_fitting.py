"""Fitting any predictor's probabilities on one batch from each statistic of the context."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import scipy
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from mixlens.bars import track
from mixlens.errors import MixlensError
from mixlens.interp import bootstrap
from mixlens.interp.analyses.points import thinned
from mixlens.interp.analyses.statistics_inputs import (
    COMBINED,
    Statistics,
    contexts_of,
    named_statistics,
)
from mixlens.interp.analyses.statistics_regression import (
    Regression,
    Screen,
    Split,
    Target,
    fit_atoms,
    fit_network,
    inputs_of,
)
from mixlens.interp.bootstrap import Array, Estimate
from mixlens.interp.groups import Intervals
from mixlens.interp.verdicts import Verdict, above, below, until_supported
from mixlens.models.precision import full_precision
from mixlens.seeds import derive_seed, stream
from mixlens.tasks.statistics import Features, Statistic, joined
from mixlens.tasks.task import Batch, Task, require_tokens

NOTHING, NONE_OF_THESE = "nothing", "none of these"
MIN_R2 = 0.9
UNIFORM_KL = 1e-3
"""A predictor whose mean KL from the uniform distribution is below this reads nothing."""
MAX_NOISE = 0.9
MIN_SEQUENCES = 8

_POINTS, POINTS_OF_A_SEQUENCE, _SCREENED_POINTS = 2**14, 16, 1536
# A window or a lag is fitted in full only if it gains this share of the variance in the screen.
_SCREEN_GAIN = 0.005
_COARSE_STEPS = 8
_KEPT_NUMBERS = 2**26


def lowest_sufficient(best: Array) -> Array:
    """A statistic suffices if it leaves at most 1.25 times what the best leaves, plus 0.01."""
    return np.maximum(MIN_R2, 1 - 1.25 * (1 - best) - 0.01)


def named_in(answer: str, names: Iterable[str]) -> list[str]:
    """Those of `names` that an answer such as "successors or bigram" holds."""
    return [name for name in names if f" or {name} or " in f" or {answer} or "]


@dataclass(frozen=True)
class Reading:
    """What one predictor reads. `r2` and `parameters` are in the order of `names`.

    Attributes:
        reads: the answer that the estimates give, without regard to their intervals.
        possible: every answer that the intervals leave open, which `description` puts into words.
    """

    names: list[str]
    r2: Estimate
    best_r2: Estimate
    parameters: list[float]
    noise: Estimate
    uniform_kl: float
    reads: str
    possible: list[str]
    description: str

    @property
    def explained(self) -> bool:
        return self.reads != NONE_OF_THESE


@dataclass
class _Fits:
    """One predictor's target, each statistic's own fits of it, and the parameters chosen."""

    target: Target
    own: dict[str, list[Target]] = field(default_factory=dict)
    best: dict[str, Target] = field(default_factory=dict)
    parameters: dict[str, float] = field(default_factory=dict)


class StatisticsFitter:
    """Prepared once for a task and a batch. `read` then says what any predictor reads.

    If it is `reused`, it keeps its regressions for the next predictor. They are most of its memory.

    Attributes:
        chosen: the positions at which predictions are needed: those given, or a sample of them.
        null: what a predictor that knows nothing expects of each output.
    """

    def __init__(
        self,
        task: Task,
        batch: Batch,
        chosen: Bool[Tensor, "batch pos"],
        statistics: Statistics = None,
        *,
        reused: bool = True,
        seed: int = 0,
    ) -> None:
        require_tokens(batch.tokens[batch.mask], task.d_vocab)
        rng, self.seed = stream(seed, "statistics"), seed
        self.output, self._reused = batch.output, reused
        self.null = 0.0 if self.output.real else 1 / len(task.scored_tokens)
        sequences = torch.from_numpy(rng.permutation(chosen.any(dim=1).nonzero()[:, 0].numpy()))
        if (n := len(sequences)) < MIN_SEQUENCES:
            raise MixlensError(
                f"only {n} different sequences have a selected position, which is too few to fit "
                f"some and hold out others: give at least {MIN_SEQUENCES}, and better several hundred"
            )
        self.chosen = thinned(chosen, max(_POINTS, POINTS_OF_A_SEQUENCE * n), rng)
        self._sequence, positions = self.chosen[sequences].nonzero(as_tuple=True)
        self.contexts = contexts_of(task, batch, sequences[self._sequence], positions)
        self._statistics, self.names = named_statistics(task, self.contexts, statistics)
        fitted, tuning = (int((self._sequence < n * part // 8).sum()) for part in (5, 6))
        runs = slice(fitted), slice(fitted, tuning), slice(tuning, None)
        self.split = Split(self.contexts.last, *runs)
        self.held_out_rows = sequences[n * 6 // 8 :]
        self._screened = torch.from_numpy(rng.permutation(tuning)[:_SCREENED_POINTS])
        self._few = self.contexts[self._screened]
        self._plain = {
            name: statistic.features(self.contexts)
            for name, statistic in self._statistics.items()
            if statistic.parameters is None
        }
        self._screens: dict[tuple[str, float], Screen] = {}
        self._regressions: dict[tuple[str, float | None], Regression] = {}

    def at_points(self, values: Float[Tensor, "batch pos scored"]) -> Target:
        return values[self.contexts.rows, self.contexts.positions].float()

    def kl_from_null(self, expected: Float[Tensor, "*shape scored"]) -> float:
        return float(self._kl_at_points(expected).mean())

    def _kl_at_points(self, expected: Float[Tensor, "*shape scored"]) -> Float[Tensor, "*shape"]:
        if self.output.real:
            return self.output.divergence(expected, 0 * expected)
        return expected.xlogy(expected * expected.shape[-1]).sum(dim=-1)

    @full_precision()
    def read(
        self,
        probabilities: Float[Tensor, "batch pos scored"],
        *,
        repeated: Float[Tensor, "batch pos scored"] | None = None,
        learn: bool = False,
        ceiling: tuple[str, float] | None = None,
        within_groups: tuple[Intervals, Sequence[Tensor]] | None = None,
    ) -> Reading:
        """Fit probabilities or means at the `chosen` positions, and name the statistic that suffices.

        Args:
            repeated: a noisy predictor's probabilities under another draw of its noise. R² is then
                that of its mean over the noise.
            learn: where ridge regression falls short, go on with regressors that take seconds.
            ceiling: a statistic, and the R² that no function of it can pass.
            within_groups: an ablation's intervals, and one or two draws of its probabilities with
                each group's own means. The intervals then hold the error of the means.
        """
        seen = self.at_points(probabilities)
        first = seen - self.null
        second = first if repeated is None else self.at_points(repeated) - self.null
        uniform_kl = self.kl_from_null(seen)
        noise = self._mean_ratio((first - second).square() / 2, (first**2 + second**2) / 2)
        fits = _Fits((first + second) / 2)
        if noise.value > MAX_NOISE:
            second = first  # The mean over the noise is too small to divide by.
        for name in track(self._statistics, "statistics"):
            fits.own[name] = self._ridge_fits(name, fits)
            fits.best[name] = self._stacked(name, fits)
        if learn and uniform_kl >= UNIFORM_KL and noise.value <= MAX_NOISE:
            self._learn(fits, lambda fit: self._tuning_r2(fit, first, second), ceiling)
        singles = [name for name in self.names if name != COMBINED]
        fits.best[COMBINED] = self._blend([fits.best[name] for name in singles], fits.target)
        named = [fits.best[name] for name in self.names]
        statistic = self._held_out_r2(named, first, second)
        measured = bootstrap.estimate(statistic, len(self.held_out_rows), seed=self.seed)
        if within_groups is not None and noise.value <= MAX_NOISE:
            # The fits are at their optimum, so to first order other means don't change them.
            intervals, draws = within_groups
            moved = (self.at_points(draws[index]) - self.null for index in (0, -1))
            both = statistic, self._held_out_r2(named, *moved)
            measured = intervals.widened(measured, both, self.held_out_rows)
        n = len(self.names)
        r2 = measured.at(np.s_[: n + 1]).mapped(lambda x: x.clip(0, 1))
        margins, kl = measured.at(np.s_[n + 1 :]), self._kl_interval(seen, uniform_kl)
        without_intervals = (Estimate.around(each.value) for each in (kl, noise, margins))
        [reads] = until_supported(self._answers(*without_intervals))
        possible = self._distinct(until_supported(self._answers(kl, noise, margins)), r2, reads)
        meanings = (self._described(name, r2.value[:-1], fits, noise) for name in possible)
        description = ", or else ".join(meanings)
        if 0.005 <= noise.value <= MAX_NOISE and reads != NOTHING:
            description += f", with noise that makes up {noise.value:.0%} of the variance"
        parameters = [fits.parameters.get(name, math.nan) for name in self.names]
        each, best = r2.at(np.s_[:-1]), r2.at(-1)
        return Reading(
            self.names, each, best, parameters, noise, uniform_kl, reads, possible, description
        )

    def _kl_interval(self, seen: Target, mean: float) -> Estimate:
        """The mean KL from the null. It gets an interval only near `UNIFORM_KL`, where that matters."""
        if not UNIFORM_KL / 4 < mean < 4 * UNIFORM_KL:
            return Estimate.around(mean)
        kl = self._kl_at_points(seen)
        sums, sizes = (self._by_sequence(x) for x in (kl, torch.ones_like(kl)))
        return bootstrap.mean(sums, sizes, seed=self.seed)

    def _answers(
        self, kl: Estimate, noise: Estimate, margins: Estimate
    ) -> Iterator[tuple[str, Verdict]]:
        """In the order in which they are tried. A margin is an R² less the lowest that suffices."""
        yield NOTHING, below(kl, UNIFORM_KL)
        yield NONE_OF_THESE, above(noise, MAX_NOISE)
        for index, name in enumerate(self.names):
            if not np.isnan(margins.value[index]):
                yield name, above(margins.at(index), 0)
        yield NONE_OF_THESE, "supported"

    def _distinct(self, answers: list[str], r2: Estimate, reads: str) -> list[str]:
        """The open answers, less any statistic that fits no better than a smaller one among them."""
        scores, kept, best = dict(zip(self.names, r2.value[:-1], strict=True)), [], -math.inf
        for answer in dict.fromkeys(answers):
            if answer in (reads, answers[-1]) or scores.get(answer, math.inf) > best + _SCREEN_GAIN:
                kept.append(answer)
                best = scores.get(answer, best)
        return kept

    def _described(self, answer: str, r2: Array, fits: _Fits, noise: Estimate) -> str:
        if answer == NOTHING:
            return f"nothing: it predicts {'0' if self.output.real else 'the uniform distribution'}"
        if answer != NONE_OF_THESE:
            return self._meaning(answer, fits)
        if noise.value > MAX_NOISE:
            return "noise, which no statistic of the context can predict"
        closest = next(n for n, v in zip(self.names, r2, strict=True) if not v < r2.max() - 0.02)
        return f"none of these statistics (the closest is {self._meaning(closest, fits)})"

    def _meaning(self, name: str, fits: _Fits) -> str:
        if name == COMBINED:
            return "several of the statistics together"
        statistic, parameter = self._statistics[name], fits.parameters.get(name)
        if parameter is None:
            return statistic.meaning
        if math.isfinite(parameter):
            return statistic.meaning.format(f"{parameter:.3g}" if parameter % 1 else int(parameter))
        return self._meaning(statistic.limit or statistic.includes[0], fits)

    def _ridge_fits(self, name: str, fits: _Fits) -> list[Target]:
        statistic, parameter = self._statistics[name], None
        if statistic.parameters is not None:
            parameter = fits.parameters[name] = self._search(name, statistic, fits)
            if not math.isfinite(parameter):
                return []
        # A least-recently-used cache, limited by size. An evicted regression is rebuilt identically.
        regression = self._regressions.pop((name, parameter), None)
        if regression is None:
            features = self._features(name, parameter)
            regression = Regression(features, self.split, self._generator(name), self.output.real)
        if self._reused:
            self._regressions[name, parameter] = regression
        searched = [key for key in self._regressions if key[1] is not None]
        while sum(self._regressions[key].size for key in searched) > _KEPT_NUMBERS:
            del self._regressions[searched.pop(0)]
        return [regression(fits.target)]

    def _features(self, name: str, parameter: float | None) -> Features:
        parts = [self._plain[part] for part in self._parts(name)]
        features = self._statistics[name].features
        own = self._plain[name] if parameter is None else features(self.contexts, parameter)
        return joined([*parts, own])

    def _parts(self, name: str) -> list[str]:
        """All that a statistic includes, the smallest first."""
        direct = self._statistics[name].includes
        parts = {part for each in direct for part in (each, *self._parts(each))}
        return [part for part in self._plain if part in parts]

    def _generator(self, name: str) -> torch.Generator:
        return torch.Generator().manual_seed(derive_seed(self.seed, f"statistic {name}"))

    def _search(self, name: str, statistic: Statistic, fits: _Fits) -> float:
        """The best parameter. Where none helps it is infinite for a window, and NaN for a lag."""
        assert statistic.parameters is not None
        values, target = statistic.parameters(self.contexts), fits.target[self._screened]
        total = float(target.square().sum())
        if statistic.limit is None:
            target = target - fits.best[statistic.includes[0]][self._screened]

        def error(parameter: float) -> float:
            if (name, parameter) not in self._screens:
                own = statistic.features(self._few, parameter)
                token = F.one_hot(self._few.last).float()
                columns = token if statistic.limit else torch.cat([token, own.values], dim=1)
                self._screens[name, parameter] = Screen(columns, torch.stack([*own.guesses], -1))
            return self._screens[name, parameter].error(target)

        if statistic.limit is None:
            errors: Mapping[float, float] = {value: error(value) for value in values}
            default, to_beat = math.nan, float(target.square().sum())
        else:
            errors = _coarse_to_fine(values, error)
            default, to_beat = math.inf, error(math.inf)
        best = min(errors, key=errors.__getitem__, default=default)
        return best if errors and errors[best] < to_beat - _SCREEN_GAIN * total else default

    def _stacked(self, name: str, fits: _Fits) -> Target:
        """Blend a statistic's own fits with those of the statistics that it includes."""
        statistic = self._statistics[name]
        if not fits.own[name]:
            return fits.best[statistic.limit or statistic.includes[0]]
        parts = [fits.best[part] for part in statistic.includes]
        return self._blend([*fits.own[name], *parts], fits.target)

    def _blend(self, candidates: Sequence[Target], target: Target) -> Target:
        """The blend with non-negative weights that is best on the tuning sequences."""
        distinct = list({id(fit): fit for fit in candidates}.values())
        if len(distinct) == 1:
            return distinct[0]
        columns = torch.stack([fit[self.split.tuning].flatten() for fit in distinct], dim=1)
        wanted = target[self.split.tuning].flatten()
        weights = scipy.optimize.nnls(
            columns.double().numpy(), wanted.double().numpy(), maxiter=999
        )[0]
        return torch.einsum("f,f...->...", torch.tensor(weights).float(), torch.stack(distinct))

    def _learn(
        self, fits: _Fits, r2_of: Callable[[Target], float], ceiling: tuple[str, float] | None
    ) -> None:
        """Improve the fits, if they fall short. Decided on the tuning sequences alone."""
        r2 = {name: r2_of(fits.best[name]) for name in self._statistics}
        best = max(r2.values())
        largest, bound = ceiling if ceiling and ceiling[0] in r2 else (None, 0.0)
        if best >= max(MIN_R2 + 0.01, (bound if bound >= MIN_R2 else 1) - 0.05):
            return
        if largest and bound >= max(MIN_R2, best):
            # A smaller statistic that does nearly as well is learned from fewer sequences.
            smaller = [name for name in self._parts(largest) if r2[name] >= r2[largest] - 0.05]
            queue = [*smaller[:1], largest]
        else:
            near = [name for name in r2 if fits.own[name] and r2[name] >= max(0.1, best - 0.1)]
            queue = sorted(near, key=lambda name: -r2[name])[:2]
        queue += [name for name in self.names if name in r2 and self._statistics[name].given]
        done = {"token"}
        while queue:
            if (name := queue.pop(0)) in done:
                continue
            done.add(name)
            self._improve(name, fits, r2_of)
            # A smaller statistic gets the same chance, or the larger would be named unfairly.
            if (gained := r2_of(fits.best[name])) > r2[name] + 0.01 and gained >= MIN_R2:
                queue += self._statistics[name].includes
        for name in self._statistics:
            fits.best[name] = self._stacked(name, fits)

    def _improve(self, name: str, fits: _Fits, r2_of: Callable[[Target], float]) -> None:
        features, generator = self._features(name, fits.parameters.get(name)), self._generator(name)
        if features.counts is not None:
            fits.own[name].append(fit_atoms(*features.counts, fits.target, self.split, generator))
        start = self._stacked(name, fits)
        if r2_of(start) < 0.98:
            inputs = inputs_of(features, generator)
            fits.own[name].append(fit_network(inputs, start, fits.target, self.split, generator))
        fits.best[name] = self._stacked(name, fits)

    def _tuning_r2(self, fit: Target, first: Target, second: Target) -> float:
        fit, first, second = (x[self.split.tuning] for x in (fit, first, second))
        return float(1 - ((first - fit) * (second - fit)).sum() / (first * second).sum())

    def _by_sequence(self, values: Tensor, points: slice = slice(None)) -> bootstrap.Array:
        index = self._sequence[points] - self._sequence[points][0]
        sums = torch.zeros(int(index[-1]) + 1, *values.shape[1:], dtype=torch.float64)
        return sums.index_add_(0, index, values.double()).numpy()

    def _mean_ratio(self, above: Target, below: Target) -> Estimate:
        if not above.any():
            return Estimate.around(0.0)
        sums = (self._by_sequence(values.sum(dim=1)) for values in (above, below))
        return bootstrap.mean(*sums, seed=self.seed).mapped(lambda share: share.clip(max=1))

    def _held_out_r2(
        self, fits: Sequence[Target], first: Target, second: Target
    ) -> Callable[[Array], Array]:
        """From counts of the held-out sequences: each fit's R², the best, and each fit's margin.

        Noise that the two draws don't share cancels out.
        """
        points = self.split.held_out
        stacked = torch.stack([0 * first[points], *(fit[points] for fit in fits)])
        products = ((first[points] - stacked) * (second[points] - stacked)).sum(dim=-1)
        errors = self._by_sequence(products.T, points)

        def statistic(counts: bootstrap.Array) -> bootstrap.Array:
            sums = counts @ errors
            total = np.where(sums[:, :1] > 1e-9, sums[:, :1], np.nan)
            r2 = (1 - sums[:, 1:] / total).clip(0, 1)
            best = r2.max(axis=1, keepdims=True)
            return np.hstack([r2, best, r2 - lowest_sufficient(best)])

        return statistic


def _coarse_to_fine(
    values: Sequence[float], error: Callable[[float], float]
) -> Mapping[float, float]:
    """The errors met in a search for the lowest: on a geometric grid, then by halving the gaps."""
    if not values:
        return {}
    grid = np.searchsorted(values, np.geomspace(values[0], values[-1], _COARSE_STEPS))
    errors = {index: error(values[index]) for index in set(grid.clip(max=len(values) - 1).tolist())}
    while True:
        best, tried = min(errors, key=errors.__getitem__), sorted(errors)
        place = tried.index(best)
        halves = {(best + other) // 2 for other in tried[max(0, place - 1) : place + 2]}
        new = halves - errors.keys()
        if not new:
            return {values[index]: value for index, value in errors.items()}
        errors |= {index: error(values[index]) for index in new}
