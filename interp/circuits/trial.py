"""One model on one set of prompts, on which circuits are run and scored.

An ablation can leave a model confidently wrong. If the empty circuit has a loss of 20 and guessing
has 2.5, a circuit that merely guesses has a faithfulness of 0.88. So wherever the empty circuit is
worse than chance, verdicts and searches also measure from chance.

Counterfactuals that flip the answer are worse than chance by design, and a guess recovers about half
of the gap to them. They count as inflating a ratio only if a guess would pass for faithful.
"""

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cache, cached_property, partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mixlens.errors import MixlensError
from mixlens.interp.bootstrap import Array, Estimate, weighted_sums
from mixlens.interp.calling import Chunk
from mixlens.interp.circuits.circuit import Circuit, CircuitLike, elements_of, source_of, spared
from mixlens.interp.groups import Statistic, twin_of, twinned
from mixlens.interp.interventions.cutting import Removal, removal_of
from mixlens.interp.interventions.edges import EMBED, Cut, Element, Member, bare, place_of, placed
from mixlens.interp.interventions.experiment import Experiment, Pass
from mixlens.interp.interventions.prompts import Prompts
from mixlens.interp.scoring import normalised
from mixlens.interp.verdicts import Criterion, Measured, exactly, jackknife
from mixlens.tasks.task import Predictor

# A change in a score below this is rounding.
_NOTHING = 1e-7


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
        # For `_criteria`: all values that intervals were asked for, here and within groups.
        self._asked: list[list[Array]] = []
        self._asked_within_groups: Callable[[], list[list[Array]]] | None = None
        self._grouped = False

    def _criteria(self, measure: Callable[["Trial"], Iterable[Criterion]]) -> list[Criterion]:
        """What a hypothesis yields.

        Values that come from `Scores` by numpy's operators carry their twins within groups. For any
        others, the hypothesis is run a second time, with every ablation within groups.
        """

        def within_groups() -> list[list[Array]]:
            other = copy.copy(self)
            other._grouped, other._asked = True, []
            vars(other).pop("empty", None)
            list(measure(other))
            return other._asked

        self._asked, self._asked_within_groups = [], cache(within_groups)
        try:
            return list(measure(self))
        finally:
            self._asked, self._asked_within_groups = [], None

    def _with_embedding(self, ablated: bool) -> "Trial":
        """The trial for circuits that ablate the embedding, as their empty circuit then does too."""
        if ablated == self.ablates_embedding:
            return self
        other = copy.copy(self)
        other.ablates_embedding = ablated
        vars(other).pop("empty", None)
        return other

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

    @cached_property
    def intact(self) -> Scores:
        """The scores of the model itself."""
        return self.without("")

    @cached_property
    def empty(self) -> Scores:
        """The scores of the empty circuit."""
        return self.alone("")

    def mean(self, values: Array) -> Measured:
        """The mean of a value for each prompt, in which each scored position counts once.

        The interval includes the sampling error of the ablation's means or donors.

        Args:
            values: `[prompt, ...]`, such as a field of `Scores`.
        """
        return self._ratio(values, None)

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

    def _ratio(self, values: Array, of: Array | None) -> Measured:
        def statistic(above: Array, below: Array | None = None) -> Statistic:
            sums = self._weighted(above)
            whole = self._weighted(np.ones(len(self.sizes)) if below is None else below)
            whole = whole.reshape(-1, *[1] * (sums.ndim - 1))
            return lambda counts: weighted_sums(counts, sums) / weighted_sums(counts, whole)

        repeats = self._repeats([values] if of is None else [values, of])
        return self._measured([statistic(*each) for each in repeats])

    def _repeats(self, given: list[Array]) -> list[list[Array]]:
        """These values, and then the same within groups if means or donors have an error."""
        self._asked.append(given)
        if self._grouped or len(self.experiment.repeats) == 1:
            return [given]
        twins = [twin_of(each) for each in given]
        if all(twins) or self._asked_within_groups is None:
            pairs = zip(twins, given, strict=True)
            return [given, [twin() if twin else each for twin, each in pairs]]
        again = self._asked_within_groups()[len(self._asked) - 1 :]
        if not again or [*map(np.shape, again[0])] != [*map(np.shape, given)]:
            raise MixlensError(
                "this hypothesis measured other things when it was run again with other means or "
                "donors, so their error can't be found: make the same calls of trial.mean and "
                "trial.share whatever the scores are"
            )
        return [given, again[0]]

    def _measured(
        self, statistics: Sequence[Statistic], over_prompts: Measured | None = None
    ) -> Measured:
        """An interval over prompts, by default a jackknife, widened by the error of the means."""
        rows = np.flatnonzero(self.prompts.rows)
        measured = over_prompts or jackknife(statistics[0], len(rows))
        return self.experiment.intervals.widen(measured, statistics, rows)

    def _weighted(self, values: Array) -> Array:
        weighted: Array = (np.asarray(values, dtype=np.float64).T * self.sizes).T
        return weighted

    def _free(self, embedding: bool = False) -> Cut:
        """The edges that a circuit may lack."""
        return self.graph.outside(self.spared, embedding=embedding or self.ablates_embedding)

    def cut(self, circuit: CircuitLike) -> Cut | Removal:
        return self._cut(list(elements_of(circuit, self.graph.cfg)), None)

    def _cut(self, members: list[Member], within: Cut | None) -> Cut | Removal:
        """A mask of edges, which callers may combine, unless some members have positions."""
        named = self.graph.cut(map(bare, members))
        if any(map(place_of, members)):
            return removal_of(members, graph=self.graph, within=within)
        return named if within is None else within & ~named

    def removal(self, cut: Cut | Removal) -> Removal:
        return cut if isinstance(cut, Removal) else Removal.of(self.graph, cut)

    def all_but(self, circuit: CircuitLike) -> Cut | Removal:
        if isinstance(circuit, str):
            circuit = Circuit(circuit, model=self.model)
        members = list(elements_of(circuit, self.graph.cfg))
        opts_in = isinstance(circuit, Circuit) and circuit.ablates_embedding
        return self._cut(members, self._free(opts_in or EMBED in map(source_of, members)))

    def candidates(self, *, edges: bool, at: Sequence[str | None] = (None,)) -> list[Member]:
        """What a circuit may or may not hold.

        Args:
            edges: list edges instead of heads and MLPs.
            at: list each once for each of these positions, such as `["0:9", "9"]`. None is all.
        """
        free = self._free()
        parts = [part for part, row in self.graph.rows.items() if free[row].any()]
        elements: Sequence[Element] = self.graph.edges(free) if edges else parts
        return [placed(element, place) for place in at for element in elements]

    def predictors(self, cut: Cut | Removal) -> list[Predictor]:
        """The model without `cut`, once for each draw.

        Args:
            cut: what to ablate, from `cut(circuit)` or `all_but(circuit)`.
        """
        return self.experiment.predictors(self.removal(cut), grouped=self._grouped)

    def run(self, cuts: Iterable[Cut | Removal]) -> Scores:
        """The scores `[prompt, cut]` with each of `cuts` ablated in turn.

        Args:
            cuts: each from `cut(circuit)` or `all_but(circuit)`.
        """
        removals = list(map(self.removal, cuts))
        score = partial(_scores, self.experiment, self.prompts, removals)
        scores = score(grouped=self._grouped)
        if self._grouped or len(self.experiment.repeats) == 1:
            return Scores(*scores)
        # The second experiment is run only if an interval is asked for, which a search never does.
        grouped = cache(partial(score, grouped=True))
        both = twinned(scores, grouped, len(self.sizes))
        return Scores(both[0], both[1], both[2])

    def passes(self, floats_per_token: int = 0) -> Iterable[Pass]:
        """Each chunk's intact pass. Those of small data are computed once.

        Args:
            floats_per_token: the memory to leave for edits.
        """
        return self.experiment.passes(self.batch, self.prompts.scoring.chosen, floats_per_token)


def _scores(
    experiment: Experiment, prompts: Prompts, removals: list[Removal], grouped: bool
) -> Array:
    """No method of `Trial`: scores that referred to their trial would keep it, and its model, alive."""
    metric, rows = prompts.scoring, prompts.rows
    _, sums = experiment.sums(prompts.batch, metric, removals, full=True, repeats=[grouped])
    scores: Array = (sums[rows].movedim(-1, 0) / metric.chosen.sum(dim=1)[rows, None]).numpy()
    return scores


# A baseline beyond chance by less than this share of the model's lead over chance gets no warning.
_NEGLIGIBLE = 0.05
# The share of the gap to counterfactuals that a guess may recover: the default margin of `Faithful`.
_MOST_BY_GUESSING = 0.8
# A difference between two scores below this is rounding.
_ROUNDING = 1e-5
# The logit of a token that the task doesn't score. It is finite, so that no metric gives NaN.
_UNSCORED = -100.0

_CHANCE: WeakKeyDictionary[Trial, Scores] = WeakKeyDictionary()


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
    metric, batch, scored = prompts.scoring, prompts.batch, prompts.batch.scored_tokens
    sums = torch.zeros(len(batch), 3, dtype=torch.float64)
    for chunk, logits, *_ in passes:
        uniform, score = torch.zeros_like(logits), metric.for_chunk(chunk, logits)
        # Built-in metrics normalise over the scored tokens themselves, and a user's can't.
        if scored is not None and callable(prompts.options.metric):
            uniform += _UNSCORED
            uniform[:, list(scored)] = 0
        value = score(uniform).double()
        kl = batch.output.divergence(normalised(logits, batch), normalised(uniform, batch))
        columns = value, (value - score(logits)).abs(), kl
        sums.index_add_(0, chunk.places()[0], torch.stack(columns, dim=1))
    return sums


def chance(trial: Trial) -> Scores:
    """The scores of uniform predictions over the scored tokens, or of predicting 0."""
    if trial not in _CHANCE:
        sums = chance_sums(trial.prompts, trial.passes())[trial.prompts.rows]
        # Adding the model's KL from itself, which is 0, gives these arrays a twin, so that no
        # hypothesis is run a second time for their sake.
        zero = trial.intact.kl
        _CHANCE[trial] = Scores(*(zero + field for field in sums.T.numpy() / trial.sizes))
    return _CHANCE[trial]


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
        scores = trial.intact, trial.empty, chance(trial)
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
    return chance(trial).score if scale.inflated and scale.model_beats_chance else trial.empty.score


def share_of_lead(trial: Trial, values: Array, lead: Array) -> Measured:
    """`values` as a share of the model's `lead` over chance; NaN if it has none."""
    return trial.share(values, lead * Scale.of(trial).model_beats_chance)


def faithfulness_over_chance(trial: Trial, score: Array) -> Measured:
    """Faithfulness, from the better of the empty circuit and chance."""
    scale = Scale.of(trial)
    if not scale.chance_beats_baseline:
        return trial.faithfulness(score)
    if not scale.model_beats_chance:
        return exactly(np.nan)
    guess = chance(trial).score
    return trial.share(score - guess, trial.intact.score - guess)


def up_to_chance(trial: Trial, distances: Array) -> Array:
    """Distances `[prompt, set]`, with chance's in place of any set's that is further on average."""
    limit = chance(trial).distance
    return np.where(average(trial, distances) > average(trial, limit), limit[:, None], distances)


def raw_scores(trial: Trial, circuit: Scores, alpha: float) -> dict[str, Any]:
    """The variables that go with every ratio: the metric of circuit, model, empty circuit, chance."""
    named = {"score": circuit, "model_score": trial.intact, "empty_score": trial.empty}
    variables: dict[str, Any] = {}
    for name, scores in (named | {"chance_score": chance(trial)}).items():
        variables |= trial.mean(scores.score)(alpha).variables(name)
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
