"""One model on one set of prompts, on which circuits are run and scored.

An ablation can leave a model confidently wrong. If the empty circuit has a loss of 20 and guessing
has 2.5, a circuit that merely guesses has a faithfulness of 0.88. So wherever the empty circuit is
worse than chance, verdicts and searches also measure from chance.

Counterfactuals that flip the answer are worse than chance by design, and a guess recovers about half
of the gap to them. They count as inflating a ratio only if a guess would pass for faithful.
"""

import copy
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cache, partial
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mixlens.errors import MixlensError
from mixlens.interp.bootstrap import LEVEL, Array, Estimate, weighted_sums
from mixlens.interp.calling import Chunk
from mixlens.interp.circuits.circuit import Circuit, CircuitLike, elements_of, source_of, spared
from mixlens.interp.groups import Statistic
from mixlens.interp.interventions.cutting import PlacedRemoval, Removal, removal_of
from mixlens.interp.interventions.edges import EMBED, Cut, Element, Member, bare, place_of, placed
from mixlens.interp.interventions.experiment import Experiment, Pass
from mixlens.interp.interventions.prompts import Prompts
from mixlens.interp.scoring import normalised
from mixlens.interp.verdicts import Criterion, Measured, exactly, jackknife
from mixlens.tasks.task import Predictor, require_size

# A change in a score below this is rounding.
_NOTHING = 1e-7
_OTHER_CALLS = (
    "this hypothesis measured other things when it was run again with other means or donors, so "
    "their error can't be found: make the same calls of trial.mean and trial.share whatever the "
    "scores are"
)

T = TypeVar("T")


class Scores(NamedTuple):
    """For each prompt, means over its scored positions and over the draws of the ablation.

    Attributes:
        score: the metric.
        distance: |metric − the intact model's|.
        kl: KL(intact model ‖ this one), in nats.

    Example:
        >>> ml.circuits.Scores._fields
        ('score', 'distance', 'kl')
    """

    score: Array
    distance: Array
    kl: Array


class Trial:
    """What a hypothesis measures with: it runs circuits, and puts intervals on their scores.

    Attributes:
        model: the intact model.
        task: the task, if one is known.
        batch: the prompts.

    Example:
        >>> model, task = ml.circuits.induction_model(), ml.MarkovMixture(n_states=4, length=24)
        >>> def needed(trial):  # names the heads whose removal changes the predictions
        ...     parts = trial.candidates(edges=False)
        ...     return ml.Circuit([p for p in parts if trial.without([p]).kl.mean() > 0.01])
        >>> result = ml.circuits.check(ml.circuits.Faithful(needed), model, task, n_sequences=20)
        >>> result["effect_name"].item()
        'faithfulness'
    """

    def __init__(self, model: Any, prompts: Prompts) -> None:
        self.model, self.prompts = model, prompts
        self.batch, self.task = prompts.batch, prompts.batch.task
        self.experiment = Experiment(model, prompts.options, prompts.reference, reuse=True)
        self.graph = self.experiment.graph
        self.spared = self.graph.cut(spared(prompts.options.keep, self.graph.cfg))
        self.sizes = prompts.scoring.chosen.sum(dim=1)[prompts.rows].numpy()
        self.ablates_embedding = False
        self._kept: dict[Hashable, Any] = {}  # shared with the copies of this trial
        # `measure` sets these three in the copies that it makes.
        self._ungrouped: Trial | None = None
        self._statistics: list[Statistic] = []
        self._statistics_within_groups: Callable[[], list[Statistic]] | None = None

    def with_embedding(self, ablated: bool) -> Self:
        """The trial for circuits that ablate the embedding, as their empty circuit then does too.

        Args:
            ablated: whether they do.
        """
        other = copy.copy(self)
        other.ablates_embedding = ablated
        return other

    def measure(self, function: Callable[["Trial"], T]) -> T:
        """Call `function(trial)`, so that its intervals include the error of means or donors.

        To find that error, `function` is called a second time, with a trial whose prompts take
        their means or donors from their own group of the reference (see `interp.groups`). Each
        interval of the first call is widened by the corresponding statistic of the second. So both
        must ask for the same intervals in the same order: base any decision on `trial.ungrouped`.

        `check` calls a hypothesis's `criteria` this way. Elsewhere, as in a function that names a
        circuit, an interval has only the error over prompts.

        Args:
            function: computes with scores, and puts intervals on the results.
        """
        if len(self.experiment.repeats) == 1:
            return function(self)

        @cache
        def within_groups() -> list[Statistic]:
            second = copy.copy(self)
            second._ungrouped, second._statistics = self, []
            function(second)
            return second._statistics

        first = copy.copy(self)
        first._statistics, first._statistics_within_groups = [], within_groups
        result = function(first)
        if first._statistics and len(first._statistics) != len(within_groups()):
            raise MixlensError(_OTHER_CALLS)
        return result

    @property
    def grouped(self) -> bool:
        """Whether this is the trial of the second call in `measure`."""
        return self._ungrouped is not None

    @property
    def ungrouped(self) -> "Trial":
        """The trial with the means or donors of the whole reference: usually this one."""
        return self._ungrouped or self

    def once(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Compute a value on first use, and share it between both calls in `measure`.

        Args:
            key: names the value.
            compute: gives it.
        """
        if key not in self._kept:
            self._kept[key] = compute()
        value: T = self._kept[key]
        return value

    def alone(self, circuit: CircuitLike) -> Scores:
        """The scores with all else ablated.

        Args:
            circuit: a `Circuit` or its text.
        """
        return Scores(*(array[:, 0] for array in self.run([self.all_but(circuit)])))

    def without(self, circuit: CircuitLike) -> Scores:
        """The scores with the circuit ablated, and nothing else.

        Args:
            circuit: a `Circuit` or its text.
        """
        return Scores(*(array[:, 0] for array in self.run([self.cut(circuit)])))

    @property
    def intact(self) -> Scores:
        """The scores of the model itself."""
        return self.once("intact", lambda: self.ungrouped.without([]))

    @property
    def empty(self) -> Scores:
        """The scores of the empty circuit."""
        return self.once(("empty", self.grouped, self.ablates_embedding), lambda: self.alone([]))

    @property
    def chance(self) -> Scores:
        """The scores of uniform predictions over the scored tokens, or of predicting 0."""

        def scores() -> Scores:
            sums = chance_sums(self.prompts, self.passes())[self.prompts.rows]
            return Scores(*sums.T.numpy() / self.sizes)

        return self.once("chance", scores)

    def mean(self, values: Array) -> Measured:
        """The mean of a value for each prompt, in which each scored position counts once.

        The interval includes the sampling error of the ablation's means or donors.

        Args:
            values: `[prompt, ...]`, such as a field of `Scores`.
        """
        return self._ratio(values, np.ones(len(self.sizes)))

    def share(self, values: Array, of: Array) -> Measured:
        """A ratio of means. Its interval is unbounded if the mean of `of` may be zero.

        Args:
            values: the numerator, `[prompt, ...]`.
            of: the denominator, `[prompt]`.
        """
        ratio = self._ratio(values, of)
        denominator = self.mean(of)

        def at(alpha: float) -> Estimate:
            estimate, below = ratio(alpha), denominator(alpha)
            if below.low > _NOTHING or below.high < -_NOTHING:
                return estimate
            value = estimate.value if abs(below.value) > _NOTHING else estimate.value * np.nan
            return Estimate(value, np.full_like(value, -np.inf), np.full_like(value, np.inf))

        return at

    def faithfulness(self, score: Array) -> Measured:
        """(score − the empty circuit's) / (the model's − the empty circuit's), of their means.

        Args:
            score: `[prompt, ...]`, such as `alone(circuit).score`.
        """
        floor = self.empty.score
        return self.share((score.T - floor).T, self.intact.score - floor)

    def _ratio(self, values: Array, of: Array) -> Measured:
        sums, whole = ((np.asarray(x, dtype=np.float64).T * self.sizes).T for x in (values, of))
        whole = whole.reshape(-1, *[1] * (sums.ndim - 1))
        return self.interval(
            lambda counts: weighted_sums(counts, sums) / weighted_sums(counts, whole)
        )

    def interval(
        self, statistic: Statistic, over_prompts: Callable[[], Measured] | None = None
    ) -> Measured:
        """Any statistic of the prompts, with an interval that includes the error of the means.

        Args:
            statistic: maps which prompts count, `[resample, prompt]`, to `[resample, ...]`.
            over_prompts: makes its interval over prompts alone. By default that is a jackknife.
        """
        over_prompts = cache(over_prompts or partial(jackknife, statistic, len(self.sizes)))
        self._statistics.append(statistic)
        if self._statistics_within_groups is None:
            # Computed only if it is read, which the second call in `measure` seldom does.
            return lambda alpha: over_prompts()(alpha)
        seconds, index = self._statistics_within_groups(), len(self._statistics) - 1
        every = np.ones((1, len(self.sizes)))
        with np.errstate(invalid="ignore", divide="ignore"):
            if index >= len(seconds) or seconds[index](every).shape != statistic(every).shape:
                raise MixlensError(_OTHER_CALLS)
        rows = np.flatnonzero(self.prompts.rows)
        return self.experiment.intervals.widen(over_prompts(), [statistic, seconds[index]], rows)

    def free_edges(self, embedding: bool = False) -> Cut:
        """The edges that a circuit may lack, as a mask `[source, input]`.

        Args:
            embedding: include the embedding's, even if this trial doesn't ablate it.
        """
        return self.graph.outside(self.spared, embedding=embedding or self.ablates_embedding)

    def cut(self, circuit: CircuitLike) -> Removal:
        """The ablation of a circuit, to give to `run` or `predictors`.

        Args:
            circuit: a `Circuit` or its text.
        """
        return self._removal(list(elements_of(circuit, self.graph.cfg)), None)

    def all_but(self, circuit: CircuitLike) -> Removal:
        """The ablation of everything else, to give to `run` or `predictors`.

        Args:
            circuit: a `Circuit` or its text.
        """
        if isinstance(circuit, str):
            circuit = Circuit(circuit, model=self.model)
        members = list(elements_of(circuit, self.graph.cfg))
        opts_in = isinstance(circuit, Circuit) and circuit.ablates_embedding
        return self._removal(members, self.free_edges(opts_in or EMBED in map(source_of, members)))

    def _removal(self, members: list[Member], within: Cut | None) -> Removal:
        named = self.graph.cut(map(bare, members))
        if any(map(place_of, members)):
            return removal_of(members, graph=self.graph, within=within)
        return Removal.of(self.graph, named if within is None else within & ~named)

    def candidates(self, *, edges: bool, at: Sequence[str | None] = (None,)) -> list[Member]:
        """What a circuit may or may not hold.

        Args:
            edges: list edges instead of heads and MLPs.
            at: list each once for each of these positions, such as `["0:9", "9"]`. None is all.
        """
        free = self.free_edges()
        parts = [part for part, row in self.graph.rows.items() if free[row].any()]
        elements: Sequence[Element] = self.graph.edges(free) if edges else parts
        return [placed(element, place) for place in at for element in elements]

    def predictors(self, cut: Removal) -> list[Predictor]:
        """The model without `cut`, once for each draw.

        Args:
            cut: what to ablate, from `cut(circuit)` or `all_but(circuit)`.
        """
        return self.experiment.predictors(cut, grouped=self.grouped)

    def run(self, cuts: Iterable[Removal]) -> Scores:
        """The scores `[prompt, cut]` with each of `cuts` ablated in turn.

        A cut that this trial has run before isn't run again.

        Args:
            cuts: each from `cut(circuit)` or `all_but(circuit)`.
        """
        keyed = [((self.grouped, _key(cut)), cut) for cut in cuts]
        new = {key: cut for key, cut in keyed if key not in self._kept}
        if new:
            self._kept.update(zip(new, np.stack(self.run_anew(new.values())).T, strict=True))
        by_cut = np.array([self._kept[key] for key, _ in keyed])
        return Scores(*by_cut.reshape(len(keyed), len(self.sizes), len(Scores._fields)).T)

    def run_anew(self, cuts: Iterable[Removal]) -> Scores:
        """`run`, without keeping the scores: for a search, which tries very many cuts once each.

        Args:
            cuts: each from `cut(circuit)` or `all_but(circuit)`.
        """
        removals, batch, metric = list(cuts), self.batch, self.prompts.scoring
        shape = len(removals), len(batch), len(Scores._fields)
        require_size("the effects on each prompt", 2 * math.prod(shape))
        sums, share = torch.zeros(shape, dtype=torch.float64), 1 / len(self.experiment.draws)
        for intact, ablated in self.experiment.run(batch, metric.chosen, removals, [self.grouped]):
            scores_of = _scorer(self.prompts, intact.chunk, intact.logits)
            rows = intact.chunk.places()[0]
            for index, _, logits in ablated:
                sums[index].index_add_(0, rows, scores_of(logits), alpha=share)
        return Scores(*sums[:, self.prompts.rows].numpy().T / self.sizes[:, None])

    def passes(self, floats_per_token: int = 0) -> Iterable[Pass]:
        """Each chunk's intact pass. Those of small data are computed once.

        Args:
            floats_per_token: the memory to leave for edits.
        """
        return self.experiment.passes(self.batch, self.prompts.scoring.chosen, floats_per_token)


def _key(cut: Removal) -> Hashable:
    """Equal for cuts that ablate the same."""
    if isinstance(cut, PlacedRemoval):
        members, mask = cut.members, cut.within
    else:
        members, mask = cut.parts, cut.edges
    return frozenset(members), None if mask is None else np.packbits(mask.numpy()).tobytes()


def _scorer(
    prompts: Prompts, chunk: Chunk, intact: Float[Tensor, "selected vocab"]
) -> Callable[[Tensor], Float[Tensor, "selected 3"]]:
    """From any logits of a chunk to the fields of `Scores` at each scored position."""
    batch, score = prompts.batch, prompts.scoring.for_chunk(chunk, intact)
    before, expected = score(intact).double(), normalised(intact, batch)

    def scores_of(logits: Tensor) -> Tensor:
        after = score(logits).double()
        kl = batch.output.divergence(expected, normalised(logits, batch))
        return torch.stack([after, (after - before).abs(), kl], dim=1)

    return scores_of


# A baseline beyond chance by less than this share of the model's lead over chance gets no warning.
_NEGLIGIBLE = 0.05
# The share of the gap to counterfactuals that a guess may recover: the default margin of `Faithful`.
_MOST_BY_GUESSING = 0.8
# A difference between two scores below this is rounding.
_ROUNDING = 1e-5
# The logit of a token that the task doesn't score. It is finite, so that no metric gives NaN.
_UNSCORED = -100.0


@dataclass(frozen=True)
class Ratio(Criterion):
    """A criterion that is measured relative to the empty circuit.

    Attributes:
        from_chance: what must hold as well, because the empty circuit is worse than chance.
        refutes: whether failing that refutes the hypothesis. Otherwise it only prevents support.
        explanation: words that follow the numbers, if the criterion itself isn't met.
    """

    _: KW_ONLY
    from_chance: Criterion | None = None
    refutes: bool = False
    explanation: str = ""


def chance_sums(
    prompts: Prompts, passes: Iterable[Pass | tuple[Chunk, Tensor]]
) -> Float[Tensor, "batch 3"]:
    """The fields of `Scores` for uniform predictions, summed over each prompt's positions."""
    scored = prompts.batch.scored_tokens
    sums = torch.zeros(len(prompts.batch), 3, dtype=torch.float64)
    for chunk, logits, *_ in passes:
        uniform = torch.zeros_like(logits)
        # Built-in metrics normalise over the scored tokens themselves, and a user's can't.
        if scored is not None and callable(prompts.options.metric):
            uniform += _UNSCORED
            uniform[:, list(scored)] = 0
        sums.index_add_(0, chunk.places()[0], _scorer(prompts, chunk, logits)(uniform))
    return sums


def has_gap(trial: Trial) -> bool:
    """Whether the empty circuit scores differently from the model, as faithfulness needs."""
    floor = trial.empty.score
    return bool(
        np.isfinite(floor).all() and abs(average(trial, trial.intact.score - floor)) > _NOTHING
    )


def average(trial: Trial, values: Array) -> Any:
    """The mean over scored positions of `[prompt, ...]`, without an interval."""
    return trial.sizes @ np.asarray(values) / trial.sizes.sum()


@dataclass(frozen=True)
class Scale:
    """The mean scores of the model, of a ratio's baseline and of chance.

    Attributes:
        harm: the sign of a change for the worse. If it is 0, the model is taken to beat chance.
        counterfactual: whether the baseline is the model's score on counterfactuals.
    """

    model: float
    baseline: float
    chance: float
    harm: int
    counterfactual: bool

    @classmethod
    def of(cls, trial: Trial) -> "Scale":
        scores = trial.intact, trial.ungrouped.empty, trial.chance
        model, empty, guess = (float(average(trial, each.score)) for each in scores)
        counterfactual = trial.prompts.options.ablation == "counterfactual"
        return cls(model, empty, guess, trial.prompts.scoring.harm, counterfactual)

    def _worse_by(self, score: float, than: float) -> float:
        return (score - than) * (self.harm or float(np.sign(self.chance - self.model)))

    @property
    def model_beats_chance(self) -> bool:
        return self._worse_by(self.chance, self.model) > _ROUNDING

    @property
    def chance_beats_baseline(self) -> bool:
        return self._worse_by(self.baseline, self.chance) > _ROUNDING

    @property
    def inflated(self) -> bool:
        """Whether a ratio to the baseline must also be measured from chance."""
        by_guessing, gap = (self._worse_by(self.baseline, x) for x in (self.chance, self.model))
        by_design = self.counterfactual and by_guessing < _MOST_BY_GUESSING * gap
        return self.chance_beats_baseline and not by_design

    @property
    def worth_a_warning(self) -> bool:
        lead = self._worse_by(self.chance, self.model)
        return self.inflated and self._worse_by(self.baseline, self.chance) > _NEGLIGIBLE * lead


def better_baseline(trial: Trial) -> Array:
    """Each prompt's score under the empty circuit, or under chance if that one inflates ratios."""
    scale = Scale.of(trial)
    return trial.chance.score if scale.inflated and scale.model_beats_chance else trial.empty.score


def share_of_lead(trial: Trial, values: Array, lead: Array) -> Measured:
    """`values` as a share of the model's `lead` over chance; NaN if it has none."""
    return trial.share(values, lead if Scale.of(trial).model_beats_chance else 0 * lead)


def faithfulness_over_chance(trial: Trial, score: Array) -> Measured:
    """Faithfulness, from the better of the empty circuit and chance."""
    scale = Scale.of(trial)
    if not scale.chance_beats_baseline:
        return trial.faithfulness(score)
    if not scale.model_beats_chance:
        return exactly(np.nan)
    guess = trial.chance.score
    return trial.share(score - guess, trial.intact.score - guess)


def raw_scores(trial: Trial, circuit: Circuit) -> dict[str, Any]:
    """The variables that go with every ratio: the metric of circuit, model, empty circuit, chance."""
    named = {
        "score": trial.alone(circuit),
        "model_score": trial.intact,
        "empty_score": trial.empty,
        "chance_score": trial.chance,
    }
    variables: dict[str, Any] = {}
    for name, scores in named.items():
        variables |= trial.mean(scores.score)(1 - LEVEL).variables(name)
    return variables


def baseline_warnings(trial: Trial, advice: str) -> list[str]:
    scale = Scale.of(trial)
    if not scale.worth_a_warning:
        return []
    null = f"{trial.prompts.batch.output.null_name} predictions"
    if not scale.model_beats_chance:
        return [
            f"neither the model nor the empty circuit scores better than chance ({null}), "
            "so a ratio between them supports nothing: read the raw scores"
        ]
    return [
        f"the empty circuit scores worse than chance ({null}), which inflates "
        f"faithfulness and other ratios to it: {advice}"
    ]
