"""What a hypothesis is, and the ways in which it can name its circuit."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from mixlens.errors import MixlensError
from mixlens.interp.analyses.heads.attention import Pattern, named_patterns, pattern_sums
from mixlens.interp.circuits.circuit import Circuit, CircuitLike
from mixlens.interp.circuits.margins import Margins, margin
from mixlens.interp.circuits.trial import Trial
from mixlens.interp.inputs.parts import as_text
from mixlens.interp.stats.bootstrap import Array
from mixlens.interp.stats.verdicts import Criterion

Finder = Callable[[Trial], Circuit]
"""Names a circuit from a trial on the discovery data, as `Role` and `Discovered` do."""


@dataclass(frozen=True)
class Hypothesis(Margins):
    """A claim about a circuit. For a kind of your own, subclass this and write `criteria`.

    Attributes:
        circuit: a `Circuit` or its text, which may hold wildcards; or a `Role` or `Discovered`, which
            name it anew for each checkpoint, from data that the test doesn't use.
    """

    circuit: "CircuitLike | Finder"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not callable(self.circuit) and not isinstance(self.circuit, str):
            object.__setattr__(self, "circuit", Circuit(self.circuit))

    def criteria(self, circuit: Circuit, trial: Trial) -> Iterable[Criterion]:
        """All that must hold, measured on the test data. The first gives the `effect`."""
        raise MixlensError(f"{type(self).__name__} needs a method criteria(circuit, trial)")


def pattern_table(trial: Trial, patterns: Mapping[str, Pattern]) -> tuple[Array, Array]:
    """Numerators `[prompt, pattern, layer, head]` and denominators of the attention scores."""
    prompts = trial.prompts
    found = pattern_sums(trial.model, trial.batch, prompts.scoring.chosen, patterns, trial.task)
    sums, sizes = (array[prompts.rows, :-1].double().numpy() for array in found)
    return sums, sizes


@dataclass(frozen=True)
class Role(Margins):
    """All heads with a chance-corrected score of `threshold` or more for one of these `patterns`.

    Head numbers differ between seeds, and a role doesn't. If no head has it, a hypothesis is refuted.

    Attributes:
        patterns: as in `pattern_scores`.
        plus: parts that are in the circuit too, such as "mlp1".
    """

    patterns: str | Sequence[str] | Mapping[str, Pattern] = ("previous_token", "induction")
    _: KW_ONLY
    threshold: float = margin(0.3, below=1)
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
