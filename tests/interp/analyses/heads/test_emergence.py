import numpy as np
import pytest
import torch
import torch.nn.functional as F

import mixlens as ml

TASK = ml.MarkovMixture(4, 3, length=16)


@pytest.fixture(scope="module")
def wide():
    return ml.build_model(TASK, {"d_vocab": 30, "shared_embedding": 2.0, "d_model": 8})


def test_the_loss_counts_what_unused_tokens_take(wide):
    batch, result = TASK.sample_ood(20, seed=0), ml.emergence(wide, TASK, n_sequences=20)
    with torch.no_grad():
        logits = wide(batch.tokens)
    np.testing.assert_allclose(
        result["ood_loss"], F.cross_entropy(logits.mT, batch.targets), atol=1e-5
    )
    np.testing.assert_allclose(
        result["outside"], logits.softmax(-1)[..., 3:].sum(-1).mean(), atol=1e-5
    )
    assert result["unused_tokens"] == 27
    np.testing.assert_allclose(result["shared_norm"], 2, atol=0.3)
    assert "published_loss" not in result
    assert "27 unused tokens" in ml.summary(result).text


@pytest.mark.parametrize("analyse", [ml.loss, ml.kl])
def test_scores_are_over_the_tasks_tokens_with_the_rest_reported(wide, analyse):
    with torch.no_grad():
        logits = wide(TASK.sample(20, seed=0).tokens)
    result = analyse(wide, TASK, n_sequences=20)
    cut = analyse(lambda tokens: wide(tokens)[..., :3], TASK, n_sequences=20)
    name = analyse.__name__
    np.testing.assert_allclose(result[name], cut[name], atol=1e-5)
    np.testing.assert_allclose(
        result["outside"], logits.softmax(-1)[..., 3:].sum(-1).mean(), atol=1e-5
    )
    assert "outside" not in cut


def test_a_decomposition_reports_the_mass_that_it_leaves_out():
    def leaky(tokens):
        return F.pad(TASK.bayes(tokens).log_softmax(-1), (0, 3))

    result = ml.decompose(leaky, TASK, n_sequences=20)
    assert result["leader"] == "BLBA"
    np.testing.assert_allclose(result["outside"], 0.75, atol=1e-6)


def test_only_the_planted_induction_model_has_an_induction_head():
    task = ml.MarkovMixture()
    models = ml.circuits.induction_model(), ml.build_model(task)
    planted, untrained = (ml.emergence(model, task, n_sequences=20) for model in models)
    assert planted["induction_low"] > 0.5 > 0.05 > untrained["induction_high"]
    assert planted["outside"] == 0


def test_the_papers_task_has_the_published_points():
    task = ml.MarkovMixture(64, 10, length=512)
    model = ml.build_model(task, {"n_layers": 1, "n_heads": 1, "d_model": 4})
    points = ml.emergence(model, task, n_sequences=2)["published_loss"]
    np.testing.assert_equal(points.sel(published_step=[49, 80, 1000]).values, [3.03, 2.37, 2.10])
