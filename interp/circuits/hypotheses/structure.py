"""Hypotheses about a circuit's place in the model, after Shi et al. 2024 (arXiv 2410.13032)."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated

import numpy as np
from annotated_types import Ge, Gt, Le, Lt

from mixlens.errors import MixlensError, brief
from mixlens.interp.circuits.chance import (
    Ratio,
    Scale,
    average,
    chance,
    faithfulness_over_chance,
    share_of_lead,
    up_to_chance,
)
from mixlens.interp.circuits.circuit import Circuit
from mixlens.interp.circuits.hypotheses.hypothesis import FIELDS, Hypothesis
from mixlens.interp.circuits.trial import Trial
from mixlens.interp.interventions.edges import Element
from mixlens.interp.interventions.prompts import Prompts
from mixlens.interp.stats.bootstrap import Array
from mixlens.interp.stats.jackknife import Measured, dependence, exactly, imbalance, lead, weakest
from mixlens.interp.stats.verdicts import Criterion
from mixlens.seeds import stream
from mixlens.signatures import Count, Fraction, Positive, documented
from mixlens.tasks.task import require_size

# Where a knockout is worse than chance, its rivals must leave this much of the lead over chance.
_LEFT_BY_RIVALS = 0.5


def _faithful(trial: Trial, score: Array, least: float) -> Ratio:
    from_chance = None
    if Scale.of(trial).inflated:
        measured = faithfulness_over_chance(trial, score)
        from_chance = Criterion("faithfulness measured from chance", measured, above=least)
    ratio = trial.faithfulness(score)
    return Ratio("faithfulness", ratio, above=least, from_chance=from_chance, refutes=True)


@documented(FIELDS)
@dataclass(frozen=True)
class Faithful(Hypothesis):
    """The circuit alone has a faithfulness above `faithfulness`.

    If the empty circuit is worse than chance, that must also hold when measured from chance.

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
    def _prepare(self, prompts: Prompts) -> None:
        if prompts.scoring.name == "kl":
            raise MixlensError(
                f"{type(self).__name__} needs the model's own score, and its KL from itself is 0: "
                "use the metric loss, kl_truth or logit_diff"
            )


@documented(FIELDS)
@dataclass(frozen=True)
class Equivalence(_AgainstTheModel):
    """The circuit alone behaves as the model does.

    Attributes:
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
        self._prepare(trial.prompts)
        alone = trial.alone(circuit)
        change = alone.score - trial.intact.score
        signs = imbalance((change > self.tie).sum(), (change < -self.tie).sum(), len(change))
        yield Criterion("KL from the model", trial.mean(alone.kl), below=self.kl)
        yield Criterion("imbalance of signs", signs, below=self.tolerance)


@documented(FIELDS)
@dataclass(frozen=True)
class Independence(_AgainstTheModel):
    """With the circuit knocked out, a prompt's score says nothing of the model's score on it.

    Attributes:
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
        self._prepare(trial.prompts)
        model, rest = trial.intact.score, trial.without(circuit).score
        note = ""
        if not np.isfinite([model, rest]).all() or np.ptp(model) <= self.tie:
            measured = exactly(np.nan)
            note = "the model's score is constant, or a score is infinite"
        else:
            measured = exactly(0) if np.ptp(rest) <= self.tie else dependence(model, rest)
        yield Criterion("dependence", measured, below=self.dependence, note=note)


@dataclass(frozen=True)
class _AgainstRivals(Hypothesis):
    """A lead over rivals, in distance from the model, as a share of the empty circuit's distance."""

    _: KW_ONLY
    quantile: Fraction = 0.9
    lead: Positive = 0.01
    n_random: Annotated[int, Ge(1), Le(10_000)] = 150

    def _split(self, circuit: Circuit, trial: Trial) -> tuple[list[Element], list[Element]]:
        """The candidates inside and outside the circuit: edges if it names any, or else parts."""
        held = set(circuit.as_edges(trial.model) if circuit.edges else circuit)
        pool = trial.candidates(edges=bool(circuit.edges))
        return [e for e in pool if e in held], [e for e in pool if e not in held]

    def _sets(
        self, pool: Sequence[Element], size: int, trial: Trial
    ) -> tuple[list[Sequence[Element]], bool]:
        """All subsets of this size, or else a sample of them; and whether it is a sample."""
        if math.comb(len(pool), size) <= self.n_random:
            return list(itertools.combinations(pool, size)), False
        rng = stream(trial.prompts.options.seed, "random circuits")
        draws = (rng.choice(len(pool), size, replace=False) for _ in range(self.n_random))
        return [[pool[index] for index in draw] for draw in draws], True

    def _lead(self, trial: Trial, leads: Array, sampled: bool) -> Measured:
        return lead(trial.share(leads, trial.empty.distance), self.quantile, sampled=sampled)

    def _lead_from_chance(self, trial: Trial, leads: Array, sampled: bool) -> Measured:
        shares = share_of_lead(trial, leads, chance(trial).distance)
        return lead(shares, self.quantile, sampled=sampled)


@dataclass(frozen=True)
class _Sized(_AgainstRivals):
    _: KW_ONLY
    size: Count | None = None

    def _size(self, inside: Sequence[Element], pool: Sequence[Element]) -> int:
        if (self.size or 0) > len(pool):
            raise MixlensError(f"size is {self.size}, but there are {len(pool)} to draw from")
        return self.size or min(len(inside), len(pool))


def _rivals_note(sets: Sequence[Sequence[Element]], sampled: bool) -> str:
    return f"against {len(sets)} {'random ' * sampled}of size {len(sets[0])}"


@documented(FIELDS)
@dataclass(frozen=True)
class Sufficiency(_Sized):
    """The circuit alone is faithful, and is nearer to the model than most other circuits are.

    Both are needed, since half of the true circuit already beats random ones.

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
        pool, alone = inside + outside, trial.alone(circuit)
        yield _faithful(trial, alone.score, self.faithfulness)
        sets, sampled = self._sets(pool, self._size(inside, pool), trial)
        if sets := [rival for rival in sets if set(rival) != set(inside)]:
            leads = trial.run(map(trial.all_but, sets)).distance - alone.distance[:, None]
            measured, note = self._lead(trial, leads, sampled), _rivals_note(sets, sampled)
            yield Criterion("lead over other circuits", measured, above=self.lead, note=note)


@documented(FIELDS)
@dataclass(frozen=True)
class Necessity(_Sized):
    """Knocking the circuit out does more harm than knocking out most sets from the rest of the model.

    Harm is the distance from the model. Harm beyond chance shows only that an ablation breaks the
    model. So if this knockout and the empty circuit are both worse than chance, the other knockouts
    must also leave over half of the model's lead over chance.

    Example:
        >>> model, task = ml.circuits.induction_model(), ml.MarkovMixture(n_states=4, length=24)
        >>> claim = ml.circuits.Necessity("0.0 1.0 mlp1")
        >>> ml.circuits.check(claim, model, task, n_sequences=20)["effect_name"].item()
        'harm beyond other knockouts'
    """

    def criteria(self, circuit: Circuit, trial: Trial) -> Iterator[Criterion]:
        inside, outside = self._split(circuit, trial)
        sets, sampled = self._sets(outside, self._size(inside or list(circuit), outside), trial)
        harm, rivals = trial.without(circuit).distance, trial.run(map(trial.cut, sets)).distance
        guess, from_chance = chance(trial).distance, None
        if Scale.of(trial).inflated and average(trial, harm) > average(trial, guess):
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
        own, worst = average(trial, harm), average(trial, rivals).max()
        moves = f"knocking it out moves the metric {trial.prompts.scoring.name} by {own:.3g}"
        whole = min(average(trial, each.distance) for each in (trial.empty, chance(trial)))
        if (
            not trial.mean(harm)(0.05).low > self.lead * whole > 0
            or own - worst > self.lead * whole
        ):
            return moves
        return (
            f"the circuit is needed, since {moves}, but no more than its rivals, whose knockouts "
            f"move it by up to {worst:.3g}"
        )


@documented(FIELDS)
@dataclass(frozen=True)
class Minimality(_AgainstRivals):
    """Each part or edge of the circuit matters more than a redundant one would.

    Taking it out must move the circuit away from the model by more than adding one from outside
    moves it. The effect is that of the weakest. If the empty circuit is worse than chance, that must
    also hold when no distance counts for more than that of chance.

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
        extras, sampled = self._sets(outside, min(1, len(outside)), trial)
        require_size("a test of minimality", 16 * len(trial.sizes) * len(inside) * len(extras))
        smaller = ([other for other in inside if other != element] for element in inside)
        whole = trial.alone(inside).distance[:, None]
        fewer = trial.run(map(trial.all_but, smaller)).distance
        more = trial.run(trial.all_but([*inside, *extra]) for extra in extras).distance
        each = self._lead(trial, _importance(trial, whole, fewer, more), sampled)
        from_chance = None
        if Scale.of(trial).inflated:
            capped = (up_to_chance(trial, distances) for distances in (whole, fewer, more))
            least = weakest(self._lead_from_chance(trial, _importance(trial, *capped), sampled))
            from_chance = Criterion(f"the {name}, up to chance,", least, above=self.lead)
        values = each(0.05).value
        note = brief(f"{inside[index]}: {values[index]:z.3f}" for index in values.argsort())
        yield Ratio(name, weakest(each), above=self.lead, note=note, from_chance=from_chance)


def _importance(trial: Trial, whole: Array, fewer: Array, more: Array) -> Array:
    """`[prompt, removed, added]`: the distance that a removal adds, less an addition's change."""
    added = (more - whole) * np.sign(average(trial, more - whole))
    leads: Array = (fewer - whole)[:, :, None] - added[:, None]
    return leads
