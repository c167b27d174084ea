"""Targets that a model sees, or that it wasn't trained on."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import mixlens as ml

pytestmark = pytest.mark.filterwarnings("ignore::mixlens.MixlensWarning")
STRINGS = torch.from_numpy(np.random.default_rng(0).integers(7, size=(24, 4)))
COPIES = STRINGS.repeat(1, 2)


def copier(confidence):
    """It names the token that stood three before, which is right at positions 3 to 6 of `COPIES`."""
    return lambda tokens: confidence * F.one_hot(F.pad(tokens, (3, 0))[:, :-3], 7).float()


def test_positions_that_were_not_trained_are_not_scored_by_default():
    with pytest.raises(ml.MixlensError, match='set positions to "3:7"'):
        ml.loss(copier(20), COPIES)
    assert ml.loss(copier(20), COPIES, positions="3:7")["loss"] < 1e-6
    expected = F.cross_entropy(copier(20)(COPIES)[:, :-1].mT, COPIES[:, 1:]).item()
    assert ml.loss(copier(20), COPIES, positions=":")["loss"] == pytest.approx(expected)


def test_trained_positions_may_count_from_the_end():
    rows = [[*STRINGS[row - 1, : row % 5].tolist(), *COPIES[row].tolist()] for row in range(24)]
    with pytest.raises(ml.MixlensError, match='set positions to "-5:-1"'):
        ml.loss(copier(20), rows)


def test_a_model_that_is_only_bad_is_measured():
    constant = F.pad(STRINGS, (0, 3), value=1)

    def stubborn(tokens):
        return 20 * F.one_hot(torch.ones_like(tokens), 7).float()

    for predictor, tokens in (copier(20), STRINGS), (stubborn, constant):
        assert ml.loss(predictor, tokens)["loss"] > 1.5 * math.log(7)


def test_a_series_keeps_all_of_its_steps_or_none(tmp_path):
    for step in (0, 20, 21):
        torch.save({}, tmp_path / f"model_{step}.pt")

    def series(confidences):
        return ml.open_series(tmp_path, loader=lambda path: copier(confidences[int(path.stem[6:])]))

    with pytest.raises(ml.MixlensError, match="3:7"):
        ml.loss(series({0: 0, 20: 1, 21: 20}), COPIES)
    assert ml.loss(series({0: 0, 20: 20, 21: 1}), COPIES)["loss"].notnull().all()


def test_a_diverged_last_checkpoint_fails_alone(tmp_path):
    for step in (0, 1):
        torch.save({}, tmp_path / f"model_{step}.pt")
    confidences = {"model_0": 1, "model_1": math.nan}
    series = ml.open_series(tmp_path, loader=lambda path: copier(confidences[path.stem]))
    assert ml.loss(series, COPIES)["loss"].notnull().values.tolist() == [True, False]


@pytest.mark.parametrize("n", [1, 2])
def test_one_or_two_prompts_show_the_trained_positions(random_model, n):
    with pytest.raises(ml.MixlensError, match="trained only"):
        ml.loss(copier(20), COPIES[:n])
    for seed in range(10):
        assert ml.loss(random_model(seed), COPIES[seed : seed + n])["loss"] > 0


def test_a_model_that_sees_the_next_token_needs_labels(random_model):
    model, labels = random_model(attention_dir="bidirectional"), COPIES.flip(1)
    for predictor in model, lambda tokens: model(tokens):
        with pytest.raises(ml.MixlensError, match="bidirectional"):
            ml.loss(predictor, COPIES)
    for targets in labels, COPIES:
        expected = F.cross_entropy(model(COPIES).mT, targets).item()
        assert ml.loss(model, COPIES, labels=targets)["loss"] == pytest.approx(expected, abs=1e-5)
    task = ml.MarkovMixture(2, 7, length=8)
    assert ml.loss(model, task, positions=-1, n_sequences=20)["loss"] > 0
    with pytest.raises(ml.MixlensError, match="bidirectional"):
        ml.knockout(model, task, n_sequences=20)


def test_a_predictor_that_reads_its_real_target_is_refused():
    task = ml.RegressionMixture(n_tasks=4, dimension=3, n_pairs=4)
    with pytest.raises(ml.MixlensError, match="make it causal"):
        ml.loss(lambda tokens: tokens[..., :1].roll(-1, 1), task, n_sequences=20)
    assert ml.loss(lambda tokens: task.bayes(tokens), task, n_sequences=20)["loss"] > 0


def test_the_adder_is_scored_where_it_was_trained(real):
    folder = real / "arena-sum"
    model = ml.load_checkpoint(folder / "sum_model.pt", folder / "config.json")
    for analysis in ml.loss, ml.knockout, ml.circuits.logit_attribution, ml.circuits.discover:
        with pytest.raises(ml.MixlensError, match='set positions to "9:13"'):
            analysis(model, np.load(folder / "tokens.npy"))
    with pytest.raises(ml.MixlensError, match='set positions to "9:13"'):
        ml.knockout(model, np.load(folder / "tokens.npy")[:60], metric="kl")
    with pytest.raises(ml.MixlensError, match="trained only"):
        ml.loss(model, np.load(folder / "tokens.npy")[:1])
