"""What a hypothesis is, and the ways in which it can name its circuit."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from mixlens.errors import MixlensError
from mixlens.interp.analyses.heads.attention import Pattern, named_patterns, pattern_sums
from mixlens.interp.circuits.circuit import Circuit, CircuitLike, require_circuit
from mixlens.interp.circuits.trial import Trial
from mixlens.interp.inputs.parts import as_text
from mixlens.interp.interventions.prompts import Prompts
from mixlens.interp.stats.bootstrap import Array
from mixlens.interp.stats.verdicts import Criterion
from mixlens.signatures import Checked, Fraction, documented

Finder = Callable[[Trial], Circuit]
"""Names a circuit from a trial on the discovery data, as `Role` and `Discovered` do."""

FIELDS = {
    "circuit": "a `Circuit` or its text, which may hold wildcards; or a `Role` or `Discovered`, which "
    "name it anew for each checkpoint, from data that the test doesn't use.",
    "faithfulness": "the least faithfulness of the circuit alone.",
    "quantile": "the share of the rival circuits that it must lead.",
    "lead": "the least lead, as a share of the empty circuit's distance from the model.",
    "size": "the number of parts or edges in each rival; by default the circuit's own.",
    "n_random": "how many rivals are drawn. If there are no more than this, all are run.",
}
"""The descriptions of the fields that several hypotheses share."""


@documented(FIELDS)
@dataclass(frozen=True)
class Hypothesis(Checked):
    """A claim about a circuit. For a kind of your own, subclass this and write `criteria`.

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
