"""Hypotheses about a circuit's place in the model, after Shi et al. 2024 (arXiv 2410.13032)."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np

from mixlens.errors import MixlensError, brief, require_integer
from mixlens.interp.circuits.circuit import Circuit
from mixlens.interp.circuits.hypotheses.hypothesis import Hypothesis
from mixlens.interp.circuits.margins import margin
from mixlens.interp.circuits.trial import Trial
from mixlens.interp.interventions.edges import Element
from mixlens.interp.stats.bootstrap import Array
from mixlens.interp.stats.jackknife import Measured, dependence, exactly, imbalance, lead, weakest
from mixlens.interp.stats.verdicts import Criterion
from mixlens.seeds import stream
from mixlens.tasks.task import require_size

_MOST_RANDOM = 10_000


@dataclass(frozen=True)
class Faithful(Hypothesis):
    """The circuit alone has a faithfulness above `faithfulness`."""

    _: KW_ONLY
    faithfulness: float = margin(0.8, below=1)

    def criteria(self, circuit: Circuit, trial: Trial) -> Iterator[Criterion]:
        found = trial.faithfulness(trial.alone(circuit).score)
        yield Criterion("faithfulness", found, above=self.faithfulness)


def _model_scores(trial: Trial, claim: Hypothesis) -> Array:
    if trial.prompts.scoring.name == "kl":
        raise MixlensError(
            f"{type(claim).__name__} needs the model's own score, and its KL from itself is 0: "
            "use the metric loss, kl_truth or logit_diff"
        )
    return trial.intact.score


@dataclass(frozen=True)
class Equivalence(Hypothesis):
    """The circuit alone behaves as the model does.

    Attributes:
        kl: the bound on KL(model ‖ circuit), in nats.
        tolerance: the bound on |P(the circuit outscores the model on a prompt) − ½|.
        tie: scores that differ by no more agree, and count as half a win.
    """

    _: KW_ONLY
    kl: float = margin(0.01)
    tolerance: float = margin(0.1, below=0.5)
    tie: float = margin(1e-3)

    def criteria(self, circuit: Circuit, trial: Trial) -> Iterator[Criterion]:
        alone = trial.alone(circuit)
        change = alone.score - _model_scores(trial, self)
        signs = imbalance((change > self.tie).sum(), (change < -self.tie).sum(), len(change))
        yield Criterion("KL from the model", trial.mean(alone.kl), below=self.kl)
        yield Criterion("imbalance of signs", signs, below=self.tolerance)


@dataclass(frozen=True)
class Independence(Hypothesis):
    """With the circuit knocked out, a prompt's score says nothing of the model's score on it.

    Attributes:
        dependence: the bound on HSIC, normalised to lie between 0 and 1.
        tie: scores with no wider a range are constant, and so depend on nothing.
    """

    _: KW_ONLY
    dependence: float = margin(0.1, below=1)
    tie: float = margin(1e-3)

    def criteria(self, circuit: Circuit, trial: Trial) -> Iterator[Criterion]:
        model, rest = _model_scores(trial, self), trial.without(circuit).score
        note = ""
        if not np.isfinite([model, rest]).all() or np.ptp(model) <= self.tie:
            found, note = exactly(np.nan), "the model's score is constant, or a score is infinite"
        else:
            found = exactly(0) if np.ptp(rest) <= self.tie else dependence(model, rest)
        yield Criterion("dependence", found, below=self.dependence, note=note)


@dataclass(frozen=True)
class _AgainstRivals(Hypothesis):
    """A lead over rivals, in distance from the model, as a share of the empty circuit's distance."""

    _: KW_ONLY
    quantile: float = margin(0.9, below=1)
    lead: float = margin(0.01)
    n_random: int = 150

    def __post_init__(self) -> None:
        super().__post_init__()
        require_integer("n_random", self.n_random, 1)
        if self.n_random > _MOST_RANDOM:
            raise MixlensError(f"n_random is past the limit of {_MOST_RANDOM:,}: lower it")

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
        rng = stream(trial.prompts.seed, "random circuits")
        draws = (rng.choice(len(pool), size, replace=False) for _ in range(self.n_random))
        return [[pool[index] for index in draw] for draw in draws], True

    def _lead(self, trial: Trial, leads: Array, sampled: bool) -> Measured:
        return lead(trial.share(leads, trial.empty.distance), self.quantile, sampled=sampled)


@dataclass(frozen=True)
class _Sized(_AgainstRivals):
    _: KW_ONLY
    size: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.size is not None:
            require_integer("size", self.size, 1)

    def _size(self, inside: Sequence[Element], pool: Sequence[Element]) -> int:
        if (self.size or 0) > len(pool):
            raise MixlensError(f"size is {self.size}, but there are {len(pool)} to draw from")
        return self.size or min(len(inside), len(pool))


def _rivals_note(sets: Sequence[Sequence[Element]], sampled: bool) -> str:
    return f"against {len(sets)} {'random ' * sampled}of size {len(sets[0])}"


@dataclass(frozen=True)
class Sufficiency(_Sized):
    """The circuit alone is faithful, and is nearer to the model than most other circuits are.

    Attributes:
        faithfulness: the least. Beating random circuits isn't enough, since half a circuit does.
        quantile: the share of the other circuits that it must lead.
        lead: by at least this share of the empty circuit's distance from the model.
        size: of the other circuits; by default its own.
        n_random: how many are drawn. If there are no more than this, all are run.
    """

    _: KW_ONLY
    faithfulness: float = margin(0.8, below=1)

    def criteria(self, circuit: Circuit, trial: Trial) -> Iterator[Criterion]:
        inside, outside = self._split(circuit, trial)
        pool, alone = inside + outside, trial.alone(circuit)
        yield Criterion("faithfulness", trial.faithfulness(alone.score), above=self.faithfulness)
        sets, sampled = self._sets(pool, self._size(inside, pool), trial)
        if sets := [rival for rival in sets if set(rival) != set(inside)]:
            leads = trial.run(map(trial.all_but, sets)).distance - alone.distance[:, None]
            found, note = self._lead(trial, leads, sampled), _rivals_note(sets, sampled)
            yield Criterion("lead over other circuits", found, above=self.lead, note=note)


@dataclass(frozen=True)
class Necessity(_Sized):
    """Knocking the circuit out does more harm than knocking out most sets from the rest of the model.

    Harm is the distance from the model. The attributes are those of `Sufficiency`.
    """

    def criteria(self, circuit: Circuit, trial: Trial) -> Iterator[Criterion]:
        inside, outside = self._split(circuit, trial)
        sets, sampled = self._sets(outside, self._size(inside or list(circuit), outside), trial)
        leads = trial.without(circuit).distance[:, None] - trial.run(map(trial.cut, sets)).distance
        found, note = self._lead(trial, leads, sampled), _rivals_note(sets, sampled)
        yield Criterion("harm beyond other knockouts", found, above=self.lead, note=note)


@dataclass(frozen=True)
class Minimality(_AgainstRivals):
    """Each part or edge of the circuit matters more than a redundant one would.

    Taking it out must move the circuit away from the model by more than adding one from outside
    moves it. The effect is that of the weakest; the attributes are those of `Sufficiency`.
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
        own = trial.run(map(trial.all_but, smaller)).distance - whole
        added = trial.run(trial.all_but([*inside, *extra]) for extra in extras).distance - whole
        added *= np.sign(trial.sizes @ added)
        each = self._lead(trial, own[:, :, None] - added[:, None], sampled)
        values = each(0.05).value
        note = brief(f"{inside[index]}: {values[index]:z.3f}" for index in values.argsort())
        yield Criterion(name, weakest(each), above=self.lead, note=note)
