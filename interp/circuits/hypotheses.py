"""What a hypothesis is, and those about what a circuit does."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, Literal

import numpy as np

from mixlens.errors import MixlensError, brief, require_choice
from mixlens.interp.analyses.attention import Pattern, named_patterns, pattern_sums, patterns_on
from mixlens.interp.analyses.blend import Blend
from mixlens.interp.analyses.component_scores import N_PROMPTS, Components, ComponentScores
from mixlens.interp.analyses.decomposition import EPSILON
from mixlens.interp.analyses.mechanisms import Fit, MechanismData, named_mechanisms
from mixlens.interp.analyses.specialization import MARGIN, MIN_HEADROOM, selectivity
from mixlens.interp.bootstrap import Array
from mixlens.interp.calling import Caller
from mixlens.interp.circuits.circuit import Circuit, CircuitLike, require_circuit
from mixlens.interp.circuits.trial import Trial
from mixlens.interp.groups import twinned
from mixlens.interp.inputs.batches import scored_by
from mixlens.interp.inputs.options import SeveralSequences
from mixlens.interp.inputs.parts import as_text
from mixlens.interp.interventions.cutting import Removal
from mixlens.interp.interventions.experiment import Experiment
from mixlens.interp.interventions.prompts import Prompts
from mixlens.interp.lift import task_or_default
from mixlens.interp.verdicts import MIN_SEQUENCES, Criterion, Measured, exactly, jackknife, weakest
from mixlens.signatures import Checked, Fraction, Positive

Finder = Callable[[Trial], Circuit]
"""Names a circuit from a trial on the discovery data, as `Role` and `Discovered` do."""


@dataclass(frozen=True)
class Hypothesis(Checked):
    """A claim about a circuit. For a kind of your own, subclass this and write `criteria`.

    Attributes:
        circuit: a `Circuit` or its text; or a `Role` or `Discovered`, which name it anew for each
            checkpoint, from data that the test doesn't use.

    Example:
        >>> model, task = ml.circuits.induction_model(), ml.MarkovMixture(n_states=4, length=24)
        >>> class Harmless(ml.circuits.Hypothesis):
        ...     def criteria(self, circuit, trial):
        ...         kl = trial.mean(trial.without(circuit).kl)
        ...         yield ml.circuits.Criterion("KL without it", kl, below=0.01)
        >>> ml.circuits.check(Harmless("1.*"), model, task, n_sequences=20)["verdict"].item()
        'refuted'
    """

    circuit: "CircuitLike | Finder"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_circuit(self.circuit)
        if not callable(self.circuit) and not isinstance(self.circuit, str):
            object.__setattr__(self, "circuit", Circuit(self.circuit))

    def _prepare(self, prompts: Prompts) -> Any:
        """Do the work and the checks that need no model."""

    def _prepared(self, prompts: Prompts) -> Any:
        return prompts.once(repr(self), lambda: self._prepare(prompts))

    def criteria(self, circuit: Circuit, trial: Trial) -> Iterable[Criterion]:
        """All that must hold, measured on the test data. The first gives the `effect`.

        Args:
            circuit: the circuit, as it is named in this model.
            trial: runs circuits on the model and the test data.
        """
        raise MixlensError(f"{type(self).__name__} needs a method criteria(circuit, trial)")


def pattern_table(trial: Trial, patterns: Mapping[str, Pattern]) -> tuple[Array, Array]:
    """Numerators `[prompt, pattern, layer, head]` and denominators of the attention scores."""
    prompts = trial.prompts
    table = pattern_sums(trial.model, trial.batch, prompts.scoring.chosen, patterns, trial.task)
    sums, sizes = (array[prompts.rows, :-1].double().numpy() for array in table)
    return sums, sizes


@dataclass(frozen=True)
class Role(Checked):
    """All heads with a chance-corrected score of `threshold` or more for one of these `patterns`.

    Head numbers differ between seeds, and a role doesn't. If no head has it, a hypothesis is refuted.

    Attributes:
        patterns: as in `pattern_scores`.
        plus: parts that are in the circuit too, such as "mlp1".
        threshold: the least score of a head with the role.

    Example:
        >>> claim = ml.circuits.Faithful(ml.circuits.Role("induction", plus="0.0"))
        >>> claim.circuit.threshold
        0.3
    """

    patterns: str | Sequence[str] | Mapping[str, Pattern] = ("previous_token", "induction")
    _: KW_ONLY
    threshold: Fraction = 0.3
    plus: str = ""

    def __post_init__(self) -> None:
        super().__post_init__()
        patterns: Any = self.patterns
        if not isinstance(patterns, str | Sequence | Mapping) or not patterns:
            raise MixlensError(f'a role needs patterns such as "induction", not {patterns!r}')
        named_patterns(patterns)
        object.__setattr__(self, "plus", as_text(self.plus))
        if isinstance(patterns, list):
            object.__setattr__(self, "patterns", tuple(patterns))

    def __call__(self, trial: Trial) -> Circuit:
        sums, sizes = (x.sum(axis=0) for x in pattern_table(trial, named_patterns(self.patterns)))
        sizes = sizes[:, None, None]
        passes = ((sums >= self.threshold * sizes) & (sizes > 0)).any(axis=0)
        heads = list(zip(*passes.nonzero(), strict=True))
        return Circuit([heads, self.plus if heads else ""], model=trial.model)


@dataclass(frozen=True)
class Implements(Hypothesis):
    """The circuit alone matches one of the task's mechanisms, and without it that mechanism is gone.

    Attributes:
        circuit: a `Circuit` or its text; or a `Role` or `Discovered`, which name it anew for each
            checkpoint, from data that the test doesn't use.
        mechanism: its name.
        drop: the least fall in its weight, as `decompose` fits it, when the circuit is knocked out.
        kl: the bound on KL(mechanism ‖ circuit alone), in nats.
        space: in which the weights are fitted.

    Example:
        >>> model, task = ml.circuits.induction_model(), ml.MarkovMixture(n_states=4, length=24)
        >>> claim = ml.circuits.Implements("0.0 1.0 mlp1", "BICL")
        >>> ml.circuits.check(claim, model, task, n_sequences=20)["effect_name"].item()
        'drop in weight'
    """

    mechanism: str
    _: KW_ONLY
    drop: Fraction = 0.5
    kl: Positive = 0.05
    space: Literal["logit", "probability"] = "probability"

    def _prepare(self, prompts: Prompts) -> tuple[Fit, int]:
        """The regression on the task's mechanisms, and the place of this one among them."""
        task = task_or_default(None, prompts.batch.task, "a task as the data")
        named, batch = named_mechanisms(task, None), scored_by(task, prompts.batch)
        require_choice("mechanism", self.mechanism, names := [*named, batch.output.null_name])
        compute = partial(MechanismData.compute, named, batch, prompts.scoring.chosen)
        fit = Fit(
            prompts.once("mechanisms", compute), batch.output.spaces_for(self.space)[0], EPSILON
        )
        return fit, names.index(self.mechanism)

    def criteria(self, circuit: Circuit, trial: Trial) -> Iterator[Criterion]:
        (fit, index), rows = self._prepared(trial.prompts), trial.prompts.rows
        data, experiment = fit.data, trial.experiment
        without, alone = map(trial.removal, (trial.cut(circuit), trial.all_but(circuit)))
        predicted = data.predictions(Caller(trial.model))
        fit = Blend(fit, predicted).fit
        intact = fit.moments(predicted)

        def predictions(removal: Removal, grouped: bool) -> Iterator[Any]:
            return map(
                data.predictions, map(Caller, experiment.predictors(removal, grouped=grouped))
            )

        def weights(knocked: list[tuple[Array, Array]], counts: Array) -> Array:
            every = np.zeros((len(counts), len(rows)))
            every[:, rows.numpy()] = counts
            solved = [fit.solve(each, every)[:, index] for each in [intact, *knocked]]
            return np.stack([solved[0], np.mean(solved[1:], axis=0)])

        def distances(grouped: bool) -> Array:
            kls = (data.kl_by_position(data.outputs[index], q) for q in predictions(alone, grouped))
            means: Array = (
                np.mean([kl.sum(dim=1)[rows].numpy() for kl in kls], axis=0) / trial.sizes
            )
            return means

        n = len(trial.sizes)
        moments = [
            list(map(fit.moments, predictions(without, each))) for each in experiment.repeats
        ]
        before, after = weights(moments[0], np.ones((1, n)))[:, 0]

        def fall(knocked: list[tuple[Array, Array]], counts: Array) -> Array:
            return np.asarray(np.subtract(*weights(knocked, counts)))

        drop = trial._measured([partial(fall, each) for each in moments])
        note = f"from {before:.2f} to {after:.2f}"
        yield Criterion("drop in weight", drop, above=self.drop, note=note)
        distance = distances(False)
        if len(experiment.repeats) > 1:
            distance = twinned(distance, partial(distances, True), n)
        yield Criterion("KL from the mechanism", trial.mean(distance), below=self.kl)


@dataclass(frozen=True)
class Attends(Hypothesis):
    """Each head of the circuit follows an attention pattern, in the intact model.

    Attributes:
        circuit: a `Circuit` or its text; or a `Role` or `Discovered`, which name it anew for each
            checkpoint, from data that the test doesn't use.
        pattern: a name or a function, as in `pattern_scores`.
        score: the least chance-corrected score. The effect is that of the weakest head.

    Example:
        >>> model, task = ml.circuits.induction_model(), ml.MarkovMixture(n_states=4, length=24)
        >>> claim = ml.circuits.Attends("0.0", "previous_token")
        >>> ml.circuits.check(claim, model, task, n_sequences=20)["effect_name"].item()
        'score of the weakest head'
    """

    pattern: str | Pattern
    _: KW_ONLY
    score: Fraction = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        self._patterns()

    def _patterns(self) -> Mapping[str, Pattern]:
        return {"own": self.pattern} if callable(self.pattern) else named_patterns([self.pattern])

    def _prepare(self, prompts: Prompts) -> None:
        patterns_on(prompts.batch, self._patterns())

    def criteria(self, circuit: Circuit, trial: Trial) -> Iterator[Criterion]:
        name, heads = "score of the weakest head", circuit.heads
        if circuit.placed:
            raise MixlensError(
                f"Attends scores each head at all scored positions, so it can't take {circuit!s:.60}: "
                "leave out the @, and give positions="
            )
        if not heads:
            yield Criterion(name, exactly(0), above=self.score, note="the circuit has no head")
            return
        sums, sizes = pattern_table(trial, self._patterns())
        sums = np.stack([sums[:, 0, head.layer, head.head] for head in heads], axis=1)
        each = jackknife(lambda counts: (counts @ sums) / (counts @ sizes), len(sums))
        values = each(0.05).value
        note = brief(f"{heads[index]}: {values[index]:z.2f}" for index in values.argsort())
        yield Criterion(name, weakest(each), above=self.score, note=note)


@dataclass(frozen=True)
class Specializes(Hypothesis):
    """Knocking the circuit out harms one component of the task, and harms it more than the others.

    Harm and selectivity are those of `specialization`, on sequences drawn for this test.

    Attributes:
        circuit: a `Circuit` or its text; or a `Role` or `Discovered`, which name it anew for each
            checkpoint, from data that the test doesn't use.
        component: its name or index.
        selectivity: the least harm to it, less the mean harm to the others.
        harm: the least harm to it, as a share of the model's lead over knowing nothing.
        among: the components that it is compared with; by default all.
        score: "grammar" or "kl", as in `specialization`.
        n_sequences: the OOD prompts, or the sequences of each component.

    Example:
        >>> model, task = ml.circuits.induction_model(), ml.MarkovMixture(n_states=4, length=24)
        >>> claim = ml.circuits.Specializes("1.0", 0, among=[1], n_sequences=20)
        >>> ml.circuits.check(claim, model, task, n_sequences=20)["effect_name"].item()
        'selectivity'
    """

    component: str | int
    _: KW_ONLY
    selectivity: Fraction = MARGIN
    harm: Fraction = MARGIN
    among: Components = None
    score: Literal["grammar", "kl"] | None = None
    n_sequences: SeveralSequences = N_PROMPTS

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.among is not None:
            listed = self.among if isinstance(self.among, list | tuple | range) else [self.among]
            object.__setattr__(self, "among", tuple(listed))

    def _prepare(self, prompts: Prompts) -> tuple[ComponentScores, int]:
        """The scores of the components, and the place of this one among them."""
        task = task_or_default(None, prompts.batch.task, "a task as the data")
        setup = prompts.options
        if setup.ablation == "counterfactual":
            raise MixlensError("Specializes draws sequences without counterfactuals: use mean")
        options: Any = {"score": self.score, "ablation": setup.ablation, "seed": setup.seed}
        (name,) = ComponentScores(task, components=[self.component], n_sequences=2, **options).names
        options |= {"n_sequences": self.n_sequences, "positions": setup.positions}
        among = None if self.among is None else [self.component, *self.among]
        scoring = ComponentScores(task, components=among, **options)
        if name not in scoring.names or len(scoring.names) < 2:
            raise MixlensError(
                f"{name} needs a prior above 0 and another component to compare with"
            )
        return scoring, scoring.names.index(name)

    def criteria(self, circuit: Circuit, trial: Trial) -> Iterator[Criterion]:
        scoring, index = self._prepared(trial.prompts)
        removal = trial.removal(trial.cut(circuit))
        experiment = Experiment(trial.model, trial.prompts.options, scoring.reference, [removal])
        knocked, intact = experiment.ablated(removal, scoring.units), scoring([trial.model])
        losses, headroom = (
            [intact - scoring(each) for each in knocked.repeats],
            intact - scoring.floor,
        )
        judged = headroom.mean(axis=0) >= MIN_HEADROOM
        place, note = int(judged[:index].sum()), ""

        def measured(of_harms: Callable[[Array], Array]) -> Measured:
            def statistic(lost: Array, counts: Array) -> Array:
                harms = (counts @ lost[:, judged]) / (counts @ headroom[:, judged])
                return of_harms(harms)[:, place]

            statistics, n = [partial(statistic, lost) for lost in losses], len(intact)
            return knocked.widen(jackknife(statistics[0], n), statistics, range(n))

        excess = harm = exactly(np.nan)
        if len(intact) < MIN_SEQUENCES:
            note = f"n_sequences is below {MIN_SEQUENCES}"
        elif judged[index] and judged.sum() > 1:
            excess, harm = measured(selectivity), measured(lambda harms: harms)
        else:
            note = "the model is no better than chance on this component, or on all the others"
        yield Criterion("selectivity", excess, above=self.selectivity, note=note)
        yield Criterion("harm", harm, above=self.harm)
