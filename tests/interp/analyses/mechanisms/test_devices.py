"""A decomposition keeps its large arrays on the device."""

import numpy as np
import pytest

import mixlens as ml
from mixlens.interp.analyses.decomposition import Decomposer
from tests.simulated_device import Remote, second_device

TASK = ml.MarkovMixture(4, 3, length=40)


def predictor(tokens):
    return 0.7 * TASK.mechanisms()["BICL"](tokens) + 0.3 * TASK.bayes(tokens)


@pytest.mark.parametrize("scale", ["fixed", "free"])
def test_only_sums_over_positions_reach_the_host(scale):
    options = {"space": "both", "scale": scale, "n_sequences": 20}
    expected = Decomposer(TASK, **options)(predictor)
    with second_device(float64=True) as device:
        decomposer = Decomposer(TASK, None, "meta", **options)
        result = decomposer(predictor)
    assert isinstance(decomposer.fitted.outputs, Remote)
    assert device.largest_to_host <= 20 * 10 * 10  # inner products of mechanisms and placebos
    for name in ("weight", "weight_low", "weight_placebo", "r2", "fit_kl", "ood_kl"):
        np.testing.assert_allclose(result[name], expected[name], atol=1e-3)
