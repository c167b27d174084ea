"""Hypotheses about a circuit's place in the model, after Shi et al. 2024 (arXiv 2410.13032)."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cache, partial
from typing import Annotated

import numpy as np
from annotated_types import Ge, Gt, Le, Lt

from mixlens.errors import MixlensError, brief
from mixlens.interp import bootstrap
from mixlens.interp.bootstrap import Array
from mixlens.interp.circuits.baselines import Ratio, Scale, faithfulness_over_chance, share_of_lead
from mixlens.interp.circuits.circuit import Circuit, source_of
from mixlens.interp.circuits.hypotheses import Hypothesis
from mixlens.interp.circuits.trial import Trial
from mixlens.interp.inputs.positions import select
from mixlens.interp.interventions.edges import Edge, Element, Member, bare, place_of, placed
from mixlens.interp.interventions.prompts import Prompts
from mixlens.interp.verdicts import (
    Criterion,
    Measured,
    dependence,
    dependence_of,
    exactly,
    imbalance,
    lead,
    weakest,
)
from mixlens.seeds import stream
from mixlens.signatures import Count, Fraction, Positive
from mixlens.tasks.task import require_size

# Where a knockout is worse than chance, its rivals must leave this much of the lead over chance.
_LEFT_BY_RIVALS = 0.5

Kind = tuple[str | None, bool]
"""A member's positions, and whether it is a neuron. A rival has as many of each as the circuit."""
_ANY: Kind = "any", False


def _faithful(trial: Trial, score: Array, least: float) -> Ratio:
    from_chance, scale = None, Scale.of(trial)
    if scale.inflated:
        measured = faithfulness_over_chance(trial, score)
        margin = 0 if scale.counterfactual else least
        from_chance = Criterion("faithfulness measured from chance", measured, above=margin)
    ratio = trial.faithfulness(score)
    return Ratio("faithfulness", ratio, above=least, from_chance=from_chance, refutes=True)


@dataclass(frozen=True)
class Faithful(Hypothesis):
    """The circuit alone has a faithfulness above `faithfulness`.

    If the empty circuit is worse than chance, that must also hold when measured from chance.
    Counterfactuals are meant to be worse, so against them the circuit need only beat a guess.

    Attributes:
        circuit: a `Circuit` or its text; or a `Role` or `Discovered`, which name it anew for each
            checkpoint, from data that the test doesn't use.
        faithfulness: the least faithfulness of the circuit alone.

    Example:
        >>> model, task = ml.circuits.induction_model(), ml.MarkovMixture(n_states=4, length=24)
        >>> claim = ml.circuits.Faithful("0.0 1.0 mlp1")
        >>> ml.circuits.check(claim, model, task, n_sequences=20)["effect_name"].item()
        'faithfulness'
    """

    _: KW_ONLY
    faithfulness: Fraction = 0.8

    def criteria(self, circuit: Circuit, trial: Trial) -> Iterator[Criterion]:
        yield _faithful(trial, trial.alone(circuit).score, self.faithfulness)


class _AgainstTheModel(Hypothesis):
    def prepare(self, prompts: Prompts) -> None:
        if prompts.scoring.name == "kl":
            raise MixlensError(
                f"{type(self).__name__} needs the model's own score, and its KL from itself is 0: "
                "use the metric loss, kl_truth or logit_diff"
            )


@dataclass(frozen=True)
class Equivalence(_AgainstTheModel):
    """The circuit alone behaves as the model does.

    Attributes:
        circuit: a `Circuit` or its text; or a `Role` or `Discovered`, which name it anew for each
            checkpoint, from data that the test doesn't use.
        kl: the bound on KL(model ‖ circuit), in nats.
        tolerance: the bound on |P(the circuit outscores the model on a prompt) − ½|.
        tie: scores that differ by no more agree, and count as half a win.

    Example:
        >>> model, task = ml.circuits.induction_model(), ml.MarkovMixture(n_states=4, length=24)
        >>> claim = ml.circuits.Equivalence("0.0 1.0 mlp1")
        >>> ml.circuits.check(claim, model, task, n_sequences=20)["effect_name"].item()
        'KL from the model'
    """

    _: KW_ONLY
    kl: Positive = 0.01
    tolerance: Annotated[float, Gt(0), Lt(0.5)] = 0.1
    tie: Positive = 1e-3

    def criteria(self, circuit: Circuit, trial: Trial) -> Iterator[Criterion]:
        self.prepare(trial.prompts)
        alone = trial.alone(circuit)
        signs = self._imbalance(circuit, trial)
        yield Criterion("KL from the model", trial.mean(alone.kl), below=self.kl)
        yield Criterion("imbalance of signs", signs, below=self.tolerance)

    def _signs(self, circuit: Circuit, trial: Trial) -> Array:
        """For each prompt: 1 if the circuit outscores the model, −1 for the reverse, 0 for a tie."""
        change = trial.alone(circuit).score - trial.intact.score
        return np.where(abs(change) > self.tie, np.sign(change), 0)

    def _imbalance(self, circuit: Circuit, trial: Trial) -> Measured:
        signs = self._signs(circuit, trial)
        wins, losses = int((signs > 0).sum()), int((signs < 0).sum())
        half = trial.once((repr(self), circuit), lambda: 0.5 if wins >= losses else -0.5)
        statistic, _ = bootstrap.ratio(half * signs)
        widened = trial.interval(statistic, partial(imbalance, wins, losses, len(signs)))
        return lambda alpha: widened(alpha).mapped(lambda ends: ends.clip(0, 0.5))


@dataclass(frozen=True)
class Independence(_AgainstTheModel):
    """With the circuit knocked out, a prompt's score says nothing of the model's score on it.

    Attributes:
        circuit: a `Circuit` or its text; or a `Role` or `Discovered`, which name it anew for each
            checkpoint, from data that the test doesn't use.
        dependence: the bound on HSIC, normalised to lie between 0 and 1.
        tie: scores with no wider a range are constant, and so depend on nothing.

    Example:
        >>> model, task = ml.circuits.induction_model(), ml.MarkovMixture(n_states=4, length=24)
        >>> claim = ml.circuits.Independence("0.0 1.0 mlp1")
        >>> ml.circuits.check(claim, model, task, n_sequences=20)["effect_name"].item()
        'dependence'
    """

    _: KW_ONLY
    dependence: Fraction = 0.1
    tie: Positive = 1e-3

    def criteria(self, circuit: Circuit, trial: Trial) -> Iterator[Criterion]:
        self.prepare(trial.prompts)
        model, rest = trial.intact.score, trial.without(circuit).score
        note = ""
        if not np.isfinite([model, rest]).all() or np.ptp(model) <= self.tie:
            measured = exactly(np.nan)
            note = "the model's score is constant, or a score is infinite"
        elif np.ptp(rest) <= self.tie:
            measured = exactly(0)
        else:
            measured = _dependence(trial, model, rest)
        yield Criterion("dependence", measured, below=self.dependence, note=note)


def _dependence(trial: Trial, model: Array, rest: Array) -> Measured:
    of_first, n = dependence_of(model, rest)
    widened = trial.interval(
        lambda counts: of_first(counts[:, :n]), partial(dependence, model, rest)
    )
    return lambda alpha: widened(alpha).mapped(lambda ends: ends.clip(0, 1))


def _kind(member: Member) -> Kind:
    return place_of(member), source_of(member).neuron is not None


def _apart(trial: Trial) -> Callable[[Sequence[Member], Sequence[Member]], list[Member]]:
    """A function that gives those of a pool that share no position with the same part or edge."""
    mask = cache(lambda at: select(at, trial.batch.mask, "the positions after @"))
    overlap = cache(lambda first, second: bool((mask(first) & mask(second)).any()))

    def apart(pool: Sequence[Member], taken: Sequence[Member]) -> list[Member]:
        places: dict[Element, list[str | None]] = {}
        for member in taken:
            places.setdefault(bare(member), []).append(place_of(member))
        return [
            m for m in pool if not any(overlap(place_of(m), at) for at in places.get(bare(m), ()))
        ]

    return apart


@dataclass(frozen=True)
class _AgainstRivals(Hypothesis):
    """A lead over rivals, in distance from the model, as a share of the empty circuit's distance."""

    _: KW_ONLY
    quantile: Fraction = 0.9
    lead: Positive = 0.01
    n_random: Annotated[int, Ge(1), Le(10_000)] = 150

    def _split(self, circuit: Circuit, trial: Trial) -> tuple[list[Member], list[Member]]:
        """The candidates inside and outside the circuit: edges if it names any, or else parts.

        They have the positions that its own members have. An MLP of which it names neurons is
        replaced by all its neurons.
        """
        edges = any(isinstance(bare(member), Edge) for member in circuit)
        held = list(circuit.as_edges(trial.model) if edges else circuit)
        places = [*dict.fromkeys(map(place_of, held))] or [None]
        layers = {part.layer for part in map(source_of, held) if part.neuron is not None}
        pool = trial.candidates(edges=edges, at=places, neurons=layers)
        own = set(held)
        return [member for member in pool if member in own], _apart(trial)(pool, held)

    def _sets(
        self, pool: Sequence[Member], sizes: Mapping[Kind, int], trial: Trial
    ) -> tuple[list[Sequence[Member]], bool]:
        """All subsets with so many of each kind, or a sample of them; and whether it is a sample."""
        apart = _apart(trial)
        pools = {kind: [m for m in pool if kind in (_kind(m), _ANY)] for kind in sizes}
        sizes = {kind: min(size, len(pools[kind])) for kind, size in sizes.items()}
        sampled = math.prod(math.comb(len(pools[k]), n) for k, n in sizes.items()) > self.n_random
        rng = stream(trial.prompts.options.seed, "random circuits")

        def choices(free: list[Member], size: int) -> Iterable[Sequence[Member]]:
            size = min(size, len(free))
            if not sampled:
                return itertools.combinations(free, size)
            return [[free[index] for index in rng.choice(len(free), size, replace=False)]]

        sets: list[Sequence[Member]] = [[]] * (self.n_random if sampled else 1)
        for kind, size in sizes.items():
            sets = [[*old, *new] for old in sets for new in choices(apart(pools[kind], old), size)]
        return sets, sampled

    def _lead(self, trial: Trial, leads: Array, sampled: bool) -> Measured:
        return lead(trial.share(leads, trial.empty.distance), self.quantile, sampled=sampled)

    def _lead_from_chance(self, trial: Trial, leads: Array, sampled: bool) -> Measured:
        shares = share_of_lead(trial, leads, trial.chance.distance)
        return lead(shares, self.quantile, sampled=sampled)


@dataclass(frozen=True)
class _Sized(_AgainstRivals):
    _: KW_ONLY
    size: Count | None = None

    def _sizes(self, inside: Sequence[Member], pool: Sequence[Member]) -> dict[Kind, int]:
        """How many members a rival has of each kind."""
        if self.size is None:
            return Counter(map(_kind, inside))
        if any(any(_kind(member)) for member in [*inside, *pool]):
            raise MixlensError(
                "the rivals of a circuit with positions or neurons have its own number of parts at "
                "each position, and of neurons: leave out size"
            )
        if self.size > len(pool):
            raise MixlensError(f"size is {self.size}, but there are {len(pool)} to draw from")
        return {(None, False): self.size}


def _rivals_note(sets: Sequence[Sequence[Member]], sampled: bool) -> str:
    rivals = f"{len(sets)} random" if sampled else len(sets)
    return f"against {rivals} of size {len(sets[0])}"


@dataclass(frozen=True)
class Sufficiency(_Sized):
    """The circuit alone is faithful, and is nearer to the model than most other circuits are.

    Both are needed, since half of the true circuit already beats random ones.

    Attributes:
        circuit: a `Circuit` or its text; or a `Role` or `Discovered`, which name it anew for each
            checkpoint, from data that the test doesn't use.
        quantile: the share of the rival circuits that it must lead.
        lead: the least lead, as a share of the empty circuit's distance from the model.
        n_random: how many rivals are drawn. If there are no more than this, all are run.
        size: the number of parts or edges in each rival; by default the circuit's own.
        faithfulness: the least faithfulness of the circuit alone.

    Example:
        >>> model, task = ml.circuits.induction_model(), ml.MarkovMixture(n_states=4, length=24)
        >>> claim = ml.circuits.Sufficiency("0.0 1.0 mlp1")
        >>> ml.circuits.check(claim, model, task, n_sequences=20)["effect_name"].item()
        'faithfulness'
    """

    _: KW_ONLY
    faithfulness: Fraction = 0.8

    def criteria(self, circuit: Circuit, trial: Trial) -> Iterator[Criterion]:
        inside, outside = self._split(circuit, trial)
        # A rival may also hold one of the circuit's parts at other, overlapping positions.
        moved = [placed(bare(m), at) for at in Counter(map(place_of, inside)) for m in inside]
        pool, alone = list(dict.fromkeys(inside + outside + moved)), trial.alone(circuit)
        yield _faithful(trial, alone.score, self.faithfulness)
        sets, sampled = self._sets(pool, self._sizes(inside, pool), trial)
        sets = [rival for rival in sets if set(rival) != set(inside)]
        if sets:
            leads = trial.run(map(trial.all_but, sets)).distance - alone.distance[:, None]
            measured, note = self._lead(trial, leads, sampled), _rivals_note(sets, sampled)
            yield Criterion("lead over other circuits", measured, above=self.lead, note=note)


@dataclass(frozen=True)
class Necessity(_Sized):
    """Knocking the circuit out does more harm than knocking out most sets from the rest of the model.

    Harm is the distance from the model. Harm beyond chance shows only that an ablation breaks the
    model. So if this knockout and the empty circuit are both worse than chance, the other knockouts
    must also leave over half of the model's lead over chance.

    Attributes:
        circuit: a `Circuit` or its text; or a `Role` or `Discovered`, which name it anew for each
            checkpoint, from data that the test doesn't use.
        quantile: the share of the rival circuits that it must lead.
        lead: the least lead, as a share of the empty circuit's distance from the model.
        n_random: how many rivals are drawn. If there are no more than this, all are run.
        size: the number of parts or edges in each rival; by default the circuit's own.

    Example:
        >>> model, task = ml.circuits.induction_model(), ml.MarkovMixture(n_states=4, length=24)
        >>> claim = ml.circuits.Necessity("0.0 1.0 mlp1")
        >>> ml.circuits.check(claim, model, task, n_sequences=20)["effect_name"].item()
        'harm beyond other knockouts'
    """

    def criteria(self, circuit: Circuit, trial: Trial) -> Iterator[Criterion]:
        inside, outside = self._split(circuit, trial)
        sets, sampled = self._sets(outside, self._sizes(inside or list(circuit), outside), trial)
        harm, rivals = trial.without(circuit).distance, trial.run(map(trial.cut, sets)).distance
        guess, from_chance = trial.chance.distance, None
        mean_harm = trial.average(harm)
        if Scale.of(trial).inflated and mean_harm > trial.average(guess):
            left = self._lead_from_chance(trial, guess[:, None] - rivals, sampled)
            name = "the share of the model's lead over chance that other knockouts leave"
            from_chance = Criterion(name, left, above=_LEFT_BY_RIVALS)
        yield Ratio(
            "harm beyond other knockouts",
            self._lead(trial, harm[:, None] - rivals, sampled),
            above=self.lead,
            note=_rivals_note(sets, sampled),
            from_chance=from_chance,
            explanation=self._explanation(trial, harm, rivals),
        )

    def _explanation(self, trial: Trial, harm: Array, rivals: Array) -> str:
        """A circuit can fail because it does nothing, or because its rivals are needed too."""
        own, worst = trial.average(harm), trial.average(rivals).max()
        moves = f"knocking it out moves the metric {trial.prompts.scoring.name} by {own:.3g}"
        whole = min(trial.average(each.distance) for each in (trial.empty, trial.chance))
        if (
            not trial.mean(harm)(0.05).low > self.lead * whole > 0
            or own - worst > self.lead * whole
        ):
            return moves
        return (
            f"the circuit is needed, since {moves}, but no more than its rivals, whose knockouts "
            f"move it by up to {worst:.3g}"
        )


@dataclass(frozen=True)
class Minimality(_AgainstRivals):
    """Each part or edge of the circuit matters more than a redundant one would.

    Taking it out must move the circuit away from the model by more than adding one from outside
    moves it. The effect is that of the weakest. If the empty circuit is worse than chance, that must
    also hold when no distance counts for more than that of chance.

    Attributes:
        circuit: a `Circuit` or its text; or a `Role` or `Discovered`, which name it anew for each
            checkpoint, from data that the test doesn't use.
        quantile: the share of the rival circuits that it must lead.
        lead: the least lead, as a share of the empty circuit's distance from the model.
        n_random: how many rivals are drawn. If there are no more than this, all are run.

    Example:
        >>> model, task = ml.circuits.induction_model(), ml.MarkovMixture(n_states=4, length=24)
        >>> claim = ml.circuits.Minimality("0.0 1.0 mlp1")
        >>> ml.circuits.check(claim, model, task, n_sequences=20)["effect_name"].item()
        'importance of the weakest'
    """

    def criteria(self, circuit: Circuit, trial: Trial) -> Iterator[Criterion]:
        inside, outside = self._split(circuit, trial)
        name = "importance of the weakest"
        if not inside:
            yield Criterion(name, exactly(0), above=self.lead, note="the circuit is empty")
            return
        extras, sampled = self._sets(outside, {_ANY: 1}, trial)
        require_size("a test of minimality", 16 * len(trial.sizes) * len(inside) * len(extras))
        smaller = ([other for other in inside if other != element] for element in inside)
        larger = ([*inside, *extra] for extra in extras)
        cuts = list(map(trial.all_but, [inside, *smaller, *larger]))
        distances = trial.run(cuts).distance
        each = self._lead(trial, _importance(trial, distances, len(inside)), sampled)
        from_chance = None
        if Scale.of(trial).inflated:
            limit = trial.chance.distance[:, None]
            beyond = trial.average(distances) > trial.average(limit)
            leads = _importance(trial, np.where(beyond, limit, distances), len(inside))
            least = weakest(self._lead_from_chance(trial, leads, sampled))
            from_chance = Criterion(f"{name} up to chance", least, above=self.lead)
        values = each(0.05).value
        note = brief(f"{inside[index]}: {values[index]:z.3f}" for index in values.argsort())
        yield Ratio(name, weakest(each), above=self.lead, note=note, from_chance=from_chance)


def _importance(trial: Trial, distances: Array, size: int) -> Array:
    """`[prompt, removed, added]`: the distance that a removal adds, less an addition's change.

    `distances[prompt, circuit]` are of the circuit, then without each of its `size` members, then
    with each addition.
    """
    whole, fewer, more = np.split(distances, [1, 1 + size], axis=1)
    added = (more - whole) * np.sign(trial.average(more - whole))
    leads: Array = (fewer - whole)[:, :, None] - added[:, None]
    return leads
