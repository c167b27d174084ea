"""One model on one set of prompts, on which circuits are run and scored."""

import copy
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mixlens.interp.bootstrap import LEVEL, Array, Estimate, weighted_sums
from mixlens.interp.calling import Chunk
from mixlens.interp.circuits.circuit import Circuit, CircuitLike, elements_of, source_of, spared
from mixlens.interp.circuits.repeating import ALL_THE_WAY, Repeats, moved
from mixlens.interp.groups import Statistic
from mixlens.interp.inputs.parts import Part
from mixlens.interp.interventions.cutting import PlacedRemoval, Removal, removal_of
from mixlens.interp.interventions.edges import EMBED, Cut, Member, bare, placed
from mixlens.interp.interventions.experiment import Experiment, Pass
from mixlens.interp.interventions.prompts import Prompts
from mixlens.interp.scoring import kl_from
from mixlens.interp.verdicts import Measured, jackknife
from mixlens.models.forward.backend import Site
from mixlens.tasks.task import Predictor, require_size

# A change in a score below this is rounding.
NOTHING = 1e-7
# The logit of a token that the task doesn't score. It is finite, so that no metric gives NaN.
_UNSCORED = -100.0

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
        self._kept: dict[Hashable, Any] = {}  # shared with the copies of this trial
        self.graph = self.experiment.graph
        self.spared = self.graph.cut(spared(prompts.options.keep, self.graph.cfg))
        self.sizes = prompts.scoring.chosen.sum(dim=1)[prompts.rows].numpy()
        self.ablates_embedding = False
        # `measure` sets these three in the copies that it makes.
        self._step = 0.0
        self._statistics: list[Statistic] = []
        self._repeats: Repeats | None = None

    @property
    def experiment(self) -> Experiment:
        """What runs the model."""
        return self.experiment_for([])

    def experiment_for(self, parts: Iterable[Part]) -> Experiment:
        """The experiment, which gets replacements for neurons when it first needs them.

        Args:
            parts: those that will be ablated.
        """
        known: set[Site] = self.once("sites of neurons", set)
        needed = {part.site for part in parts if part.neuron is not None}
        if "experiment" not in self._kept or not needed <= known:
            known |= needed
            options, reference = self.prompts.options, self.prompts.reference
            self._kept["experiment"] = Experiment(
                self.model, options, reference, reuse=True, sites=sorted(known)
            )
        experiment: Experiment = self._kept["experiment"]
        return experiment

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

        To find that error, `function` is called again with slightly other scores, once an interval
        is read after it has returned. One that it reads itself has only the error over prompts.
        `check` calls a hypothesis's `criteria` this way.

        Args:
            function: computes with scores, and returns intervals such as those of `mean`.
        """
        if len(self.experiment.repeats) == 1:
            return function(self)

        def call_again(step: float) -> list[Statistic]:
            again = copy.copy(self)
            again._step, again._statistics = step, []
            function(again)
            return again._statistics

        first, repeats = copy.copy(self), Repeats(call_again, len(self.sizes))
        first._statistics, first._repeats = repeats.first, repeats
        result = function(first)
        repeats.ready = True
        return result

    @property
    def grouped(self) -> bool:
        """Whether `predictors` take their means or donors from groups, as in a call of `measure`."""
        return self._step == ALL_THE_WAY

    def once(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Compute a value on first use, and share it between all calls in `measure`.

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
        return self.once("intact", lambda: self.without([]))

    @property
    def empty(self) -> Scores:
        """The scores of the empty circuit."""
        return self.once(("empty", self._step, self.ablates_embedding), lambda: self.alone([]))

    @property
    def chance(self) -> Scores:
        """The scores of uniform predictions over the scored tokens, or of predicting 0."""

        def scores() -> Scores:
            sums = chance_sums(self.prompts, self.passes())[self.prompts.rows]
            return Scores(*sums.T.numpy() / self.sizes)

        return self.once("chance", scores)

    def average(self, values: Array) -> Any:
        """The value of `mean`, without an interval.

        Args:
            values: `[prompt, ...]`.
        """
        return self.sizes @ np.asarray(values) / self.sizes.sum()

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
            if below.low > NOTHING or below.high < -NOTHING:
                return estimate
            value = estimate.value if abs(below.value) > NOTHING else estimate.value * np.nan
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
        repeats, index = self._repeats, len(self._statistics)
        self._statistics.append(statistic)
        intervals, rows = self.experiment.intervals, np.flatnonzero(self.prompts.rows)

        @cache
        def widened(repeats: Repeats) -> Measured:
            return intervals.widen(over_prompts(), [statistic, repeats.within_groups(index)], rows)

        return lambda alpha: (widened(repeats) if repeats and repeats.ready else over_prompts())(
            alpha
        )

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
        self.graph.cut(map(bare, members))  # checks the names
        return removal_of(members, graph=self.graph, within=within)

    def candidates(
        self, *, edges: bool, at: Sequence[str | None] = (None,), neurons: Collection[int] = ()
    ) -> list[Member]:
        """What a circuit may or may not hold.

        Args:
            edges: list edges instead of heads and MLPs.
            at: list each once for each of these positions, such as `["0:9", "9"]`. None is all.
            neurons: the layers whose neurons are listed in place of their MLP, or of its edges.
        """
        free = self.free_edges()
        parts = [part for part, row in self.graph.rows.items() if free[row].any()]
        divided = [part for part in parts if part in map(Part, neurons)]
        for mlp in divided:
            free[self.graph.row(mlp)] = False
        whole = self.graph.edges(free) if edges else [part for part in parts if part not in divided]
        elements = [*whole, *(neuron for mlp in divided for neuron in self.graph.neurons(mlp))]
        return [placed(element, place) for place in at for element in elements]

    def predictors(self, cut: Removal) -> list[Predictor]:
        """The model without `cut`, once for each draw.

        Args:
            cut: what to ablate, from `cut(circuit)` or `all_but(circuit)`.
        """
        return self.experiment_for(cut.parts).predictors(cut, grouped=self.grouped)

    def run(self, cuts: Iterable[Removal]) -> Scores:
        """The scores `[prompt, cut]` with each of `cuts` ablated in turn.

        A cut that this trial has run before isn't run again.

        Args:
            cuts: each from `cut(circuit)` or `all_but(circuit)`.
        """
        cuts = list(cuts)
        scores = self._scores(cuts, grouped=False)
        if self._step:
            scores = moved(scores, self._scores(cuts, grouped=True), self._step, self.sizes)
        return Scores(*scores)

    def _scores(self, cuts: list[Removal], *, grouped: bool) -> Array:
        """`[field, prompt, cut]`."""
        keys = [(grouped, _key(cut)) for cut in cuts]
        new = {key: cut for key, cut in zip(keys, cuts, strict=True) if key not in self._kept}
        if new:
            self._kept.update(zip(new, self._run(list(new.values()), grouped), strict=True))
        by_cut = np.array([self._kept[key] for key in keys])
        return by_cut.reshape(len(cuts), len(self.sizes), len(Scores._fields)).T

    def _run(self, cuts: list[Removal], grouped: bool) -> Array:
        """`[cut, prompt, field]`."""
        experiment = self.experiment_for(part for cut in cuts for part in cut.parts)
        shape = len(cuts), len(self.batch), len(Scores._fields)
        require_size("the effects on each prompt", 2 * math.prod(shape))
        sums, share = torch.zeros(shape, dtype=torch.float64), 1 / len(experiment.draws)
        for intact, ablated in experiment.run(
            self.batch, self.prompts.scoring.chosen, cuts, [grouped]
        ):
            scores_of = _scorer(self.prompts, intact.chunk, intact.logits)
            rows = intact.chunk.places()[0]
            for index, _, logits in ablated:
                sums[index].index_add_(0, rows, scores_of(logits), alpha=share)
        means: Array = sums[:, self.prompts.rows].numpy() / self.sizes[:, None]
        return means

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
    score = prompts.scoring.for_chunk(chunk, intact)
    is_kl = prompts.scoring.name == "kl" and not callable(prompts.options.metric)
    kl_of = None if is_kl else kl_from(prompts.batch, intact)
    before = score(intact).double()

    def scores_of(logits: Tensor) -> Tensor:
        after = score(logits).double()
        kl = after if kl_of is None else kl_of(logits)
        return torch.stack([after, (after - before).abs(), kl], dim=1)

    return scores_of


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


def variables_of(measured: Mapping[str, Measured], *dims: str) -> dict[str, Any]:
    """The variables of a result: each value by name, with its 95% interval."""
    each = (at(1 - LEVEL).variables(name, list(dims)) for name, at in measured.items())
    return {name: variable for variables in each for name, variable in variables.items()}
