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

    def prepare(self, prompts: Prompts) -> Any:
        """Do the work and the checks that need no model. `prepared` gives what this returns.

        Args:
            prompts: the test data, with the options of `check`.
        """

    def prepared(self, prompts: Prompts) -> Any:
        """The value of `prepare`, which is computed once for all checkpoints.

        Args:
            prompts: the test data, as `trial.prompts`.
        """
        return prompts.once(repr(self), lambda: self.prepare(prompts))

    def criteria(self, circuit: Circuit, trial: Trial) -> Iterable[Criterion]:
        """All that must hold, measured on the test data. The first gives the `effect`.

        It is called several times to find the error of the ablation's means, so keep no state in
        it. It may choose what to measure from the scores.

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

    def prepare(self, prompts: Prompts) -> tuple[Fit, int]:
        # The regression on the task's mechanisms, and the index of this one among them.
        task = task_or_default(None, prompts.batch.task, "a task as the data")
        named, batch = named_mechanisms(task, None), scored_by(task, prompts.batch)
        names = [*named, batch.output.null_name]
        require_choice("mechanism", self.mechanism, names)
        compute = partial(MechanismData.compute, named, batch, prompts.scoring.chosen)
        fit = Fit(
            prompts.once("mechanisms", compute), batch.output.spaces_for(self.space)[0], EPSILON
        )
        return fit, names.index(self.mechanism)

    def criteria(self, circuit: Circuit, trial: Trial) -> Iterator[Criterion]:
        (regression, index), rows = self.prepared(trial.prompts), trial.prompts.rows.numpy()
        data = regression.data

        def fit_intact() -> tuple[Fit, tuple[Array, Array]]:
            predicted = data.predictions(Caller(trial.model))
            fit = Blend(regression, predicted).fit
            return fit, fit.moments(predicted)

        def of_each_draw(cut: Removal, compute: Callable[[Any], Any]) -> list[Any]:
            return [compute(data.predictions(Caller(draw))) for draw in trial.predictors(cut)]

        def kl(predicted: Any) -> Any:
            return data.kl_by_position(data.outputs[index], predicted).sum(dim=1).numpy()[rows]

        def ablate() -> tuple[list[Any], list[Array]]:
            without = of_each_draw(trial.cut(circuit), fit.moments)
            return without, of_each_draw(trial.all_but(circuit), kl)

        fit, intact = trial.once(("intact fit", self.space), fit_intact)
        knocked, kls = trial.once((repr(self), circuit, trial.grouped), ablate)

        def weights(counts: Array) -> tuple[Array, Array]:
            """The mechanism's weight in each resample, before and after the knockout."""
            of_all_rows = np.zeros((len(counts), len(rows)))
            of_all_rows[:, rows] = counts
            before, *after = (fit.solve(x, of_all_rows)[:, index] for x in [intact, *knocked])
            return before, np.mean(after, axis=0)

        (before,), (after,) = weights(np.ones((1, len(trial.sizes))))
        drop = trial.interval(lambda counts: np.subtract(*weights(counts)))
        note = f"from {before:.2f} to {after:.2f}"
        yield Criterion("drop in weight", drop, above=self.drop, note=note)
        distance = trial.mean(np.mean(kls, axis=0) / trial.sizes)
        yield Criterion("KL from the mechanism", distance, below=self.kl)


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

    def prepare(self, prompts: Prompts) -> None:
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

    def prepare(self, prompts: Prompts) -> tuple[ComponentScores, int]:
        # The scores of the components, and the index of this one among them.
        task = task_or_default(None, prompts.batch.task, "a task as the data")
        setup = prompts.options
        if setup.ablation == "counterfactual":
            raise MixlensError("Specializes draws sequences without counterfactuals: use mean")
        scores = partial(
            ComponentScores, task, score=self.score, ablation=setup.ablation, seed=setup.seed
        )
        (name,) = scores(components=[self.component], n_sequences=2).names
        among = None if self.among is None else [self.component, *self.among]
        scoring = scores(components=among, n_sequences=self.n_sequences, positions=setup.positions)
        if name not in scoring.names or len(scoring.names) < 2:
            raise MixlensError(
                f"{name} needs a prior above 0 and another component to compare with"
            )
        return scoring, scoring.names.index(name)

    def criteria(self, circuit: Circuit, trial: Trial) -> Iterator[Criterion]:
        scoring, index = self.prepared(trial.prompts)
        removal = trial.cut(circuit)
        experiment = Experiment(trial.model, trial.prompts.options, scoring.reference, [removal])
        knocked, intact = experiment.ablated(removal, scoring.units), scoring([trial.model])
        losses = [intact - scoring(each) for each in knocked.repeats]
        headroom = intact - scoring.floor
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
