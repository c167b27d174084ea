import numpy as np
import pytest
from torch import nn

import mixlens as ml

TASK = ml.MarkovMixture(2, 4, length=8)


def test_a_predictor_whose_calls_differ_is_refused():
    model, rng = nn.Sequential(nn.Embedding(4, 4), nn.Dropout(0.5)), np.random.default_rng(0)
    for predictor in (lambda tokens: model(tokens), lambda tokens: rng.random((*tokens.shape, 4))):
        with pytest.raises(ml.MixlensError, match="two calls"):
            ml.decompose(predictor, TASK, n_sequences=20)
    itself = ml.loss(model, TASK, n_sequences=20)["loss"]
    assert model.training
    assert itself == ml.loss(lambda tokens: model.eval()(tokens), TASK, n_sequences=20)["loss"]
