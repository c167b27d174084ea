"""What a circuit is measured from: the empty circuit, or chance.

An ablation can leave a model confidently wrong. If the empty circuit has a loss of 20 and guessing
has 2.5, a circuit that merely guesses has a faithfulness of 0.88. So wherever the empty circuit is
worse than chance, verdicts and searches also measure from chance.

Counterfactuals that flip the answer are worse than chance by design, and a guess recovers about half
of the gap to them. They count as inflating a ratio only if a guess would pass for faithful.
"""

from dataclasses import KW_ONLY, dataclass

import numpy as np

from mixlens.interp.bootstrap import Array
from mixlens.interp.circuits.circuit import Circuit
from mixlens.interp.circuits.trial import NOTHING, Trial
from mixlens.interp.verdicts import Criterion, Measured, exactly

# A baseline beyond chance by less than this share of the model's lead over chance gets no warning.
_NEGLIGIBLE = 0.05
# The share of the gap to counterfactuals that a guess may recover: the default margin of `Faithful`.
_MOST_BY_GUESSING = 0.8
# A difference between two scores below this is rounding.
_ROUNDING = 1e-5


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


def has_gap(trial: Trial) -> bool:
    """Whether the empty circuit scores differently from the model, as faithfulness needs."""
    floor = trial.empty.score
    return bool(
        np.isfinite(floor).all() and abs(trial.average(trial.intact.score - floor)) > NOTHING
    )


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
        scores = trial.intact, trial.empty, trial.chance
        model, empty, guess = (float(trial.average(each.score)) for each in scores)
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


def raw_scores(trial: Trial, circuit: Circuit) -> dict[str, Measured]:
    """What goes with every ratio: the metric of the circuit, the model, the empty circuit, chance."""
    named = {
        "score": trial.alone(circuit),
        "model_score": trial.intact,
        "empty_score": trial.empty,
        "chance_score": trial.chance,
    }
    return {name: trial.mean(scores.score) for name, scores in named.items()}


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
