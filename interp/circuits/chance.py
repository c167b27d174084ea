"""What guessing scores, and ratios whose baseline is worse than that.

An ablation can leave a model confidently wrong. If the empty circuit has a loss of 20 and guessing
has 2.5, a circuit that merely guesses has a faithfulness of 0.88. So wherever the empty circuit is
worse than chance, verdicts and searches also measure from chance.

Counterfactuals that flip the answer are worse than chance by design, and a guess recovers about half
of the gap to them. They count as inflating a ratio only if a guess would pass for faithful.
"""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mixlens.interp.circuits.trial import Scores, Trial
from mixlens.interp.interventions.experiment import Pass
from mixlens.interp.interventions.prompts import Prompts
from mixlens.interp.predictors.calling import Chunk
from mixlens.interp.predictors.scoring import normalised
from mixlens.interp.stats.bootstrap import Array
from mixlens.interp.stats.jackknife import Measured, exactly
from mixlens.interp.stats.verdicts import Criterion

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
