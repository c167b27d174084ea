"""A hypothesis of one's own may choose what to measure from the scores."""

import numpy as np
import pytest

import mixlens as ml
from mixlens.interp.circuits import Criterion, Hypothesis, Trial
from mixlens.interp.interventions.prompts import AblationOptions

TASK = ml.MarkovMixture(4, 4, length=10)
OPTIONS = {"reference": TASK.sample(8, seed=5), "n_sequences": 60}
ENDS = ["effect", "effect_low", "effect_high"]


@pytest.fixture(scope="module")
def model(random_model):
    return random_model(d_vocab=4)


def interval(model, measure, **options):
    class Own(Hypothesis):
        def criteria(self, circuit, trial):
            yield Criterion("it", measure(trial), above=0)

    return ml.check(Own("mlp0"), model, TASK, **OPTIONS, **options)[ENDS].to_array().values


@pytest.mark.parametrize("statistic", [lambda kl: kl, lambda kl: kl > 0.02], ids=["mean", "count"])
@pytest.mark.parametrize("side", [-1, 1])
def test_a_close_choice_gets_the_interval_of_what_was_chosen(model, statistic, side):
    def chosen(trial):
        mean = trial.without("mlp0").kl.mean()
        threshold = trial.once("threshold", lambda: mean * (1 + side * 1e-4))
        if mean > threshold:
            trial.mean(trial.intact.score)  # so the number of intervals depends on the choice too
        return trial.mean(statistic(trial.without("mlp0" if mean > threshold else "1.0").kl))

    def named(trial):
        return trial.mean(statistic(trial.without("mlp0" if side < 0 else "1.0").kl))

    np.testing.assert_allclose(interval(model, chosen), interval(model, named), atol=1e-8)


def test_the_interval_is_that_of_the_whole_repeat_within_groups(model):
    trial = Trial(model, AblationOptions(**OPTIONS).prompts(TASK, None, "loss", "test"))
    cuts = [trial.cut("mlp0")]
    scores = (trial._scores(cuts, grouped=grouped)[0, :, 0] for grouped in (False, True))
    statistics = [lambda counts, x=x: counts @ x / counts.sum(axis=1) for x in scores]
    over_prompts = trial.mean(trial.without("mlp0").score)
    expected = trial.experiment.intervals.widen(over_prompts, statistics, range(60))(0.05)
    found = interval(model, lambda trial: trial.mean(trial.without("mlp0").score))
    np.testing.assert_allclose(found, np.array(expected), atol=1e-6)
    assert found[2] - found[1] > over_prompts(0.05).high - over_prompts(0.05).low


def test_ties_between_scores_keep_a_count_within_reason(model):
    def unharmed(trial):
        return trial.mean(trial.without("1.0").score >= trial.intact.score)

    value, low, high = interval(model, unharmed, metric="accuracy")
    assert -2 < low < value < high < 3
