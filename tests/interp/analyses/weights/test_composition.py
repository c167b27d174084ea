import numpy as np
import pytest
import torch

import mixlens as ml
from mixlens.models.lens import is_hooked_transformer


def lens_scores(model):
    n = model.cfg.n_heads
    scores = torch.stack([model.all_composition_scores(kind) for kind in "QKV"]).detach()
    scores = scores.flatten(3).flatten(1, 2)[:, :-n, n:]
    return scores.where(scores != 0, torch.nan)


@pytest.mark.parametrize("fields", [{}, {"n_heads": 4, "n_key_value_heads": 2}, {"d_head": 20}])
def test_scores_are_those_of_transformer_lens(random_model, fields):
    model = random_model(n_layers=3, **fields)
    raw = ml.composition_scores(model, fold_norms=False, draws=40)
    np.testing.assert_allclose(raw["score"], lens_scores(model), atol=1e-5)


def test_folding_is_that_of_transformer_lens(random_model):
    model = random_model()
    ours = ml.composition_scores(model, draws=40)["score"]
    assert abs(ours - lens_scores(model).numpy()).max() > 0.01
    (model.process_weights_ if is_hooked_transformer(model) else model.process_weights)()
    np.testing.assert_allclose(ours, lens_scores(model), atol=1e-5)


def test_the_baseline_holds_most_scores_of_random_heads(random_model):
    result = ml.composition_scores(random_model(n_heads=16))
    inside = (result["baseline_low"] < result["score"]) & (
        result["score"] < result["baseline_high"]
    )
    assert 0.92 < inside.mean() < 0.98
    assert result["baseline"].mean() == pytest.approx(result["score"].mean().item(), rel=0.02)


def test_only_the_planted_composition_stands_out():
    result = ml.composition_scores(ml.circuits.induction_model(inert=1)).sel(reader="1.0")
    above = (result["score"] > result["baseline_high"]).to_series()
    assert above[above].index.tolist() == [("K", "0.0")]
    # In retrieval, head 1.0 reads head 0.0 only through an MLP, and has no QK matrix.
    retrieval = ml.composition_scores(ml.circuits.retrieval_model(ml.MarkovMixture(4, 4)))
    np.testing.assert_equal(retrieval["score"].values[:, 0, 0], [np.nan, np.nan, 0])


def test_one_layer_is_refused(random_model):
    with pytest.raises(ml.MixlensError, match="two layers"):
        ml.composition_scores(random_model(n_layers=1))
