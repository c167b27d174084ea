import numpy as np
import pytest
import torch

import mixlens as ml
from mixlens.tasks.mixture import posterior


@pytest.mark.parametrize("n_chains", [2, 3, 5])
def test_a_planted_posterior_is_found_at_its_depth(random_model, n_chains):
    task, model, read = ml.MarkovMixture(n_chains, length=20), random_model(d_vocab=4), []
    directions = 30 * torch.randn(n_chains, 16, generator=torch.Generator().manual_seed(0))
    model.embed.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0]))
    model.blocks[1].hook_resid_post.add_hook(
        lambda x, hook: x + posterior(task, read[-1]).exp().float() @ directions
    )
    result = ml.probe(model, task, n_sequences=200)
    assert result["r2"][2] > 0.99
    assert result["r2"][:2].max() < 0.7
    assert result["r2_control"].max() < 0.1
    np.testing.assert_allclose(result["decoded"], result["exact"], atol=0.1)
    assert (
        len(ml.plots.probe_simplex(result).collections[-1].get_offsets()) == result.sizes["point"]
    )


def test_it_is_scored_on_held_out_sequences(random_model):
    """With as many features as points, any target is fitted exactly."""
    task = ml.MarkovMixture(3, length=20)
    result = ml.probe(random_model(d_vocab=4, d_model=64), task, positions=-1, n_sequences=40)
    assert result["r2"][-1] < 0.9
    with pytest.raises(ml.MixlensError, match="nothing to find"):
        ml.probe(random_model(d_vocab=4), ml.MarkovMixture(1, length=20))
