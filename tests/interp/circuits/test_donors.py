"""Patching from a donor model."""

import copy

import numpy as np
import pytest
import torch
import xarray as xr

import mixlens as ml

TOKENS = torch.randint(7, (9, 6), generator=torch.Generator().manual_seed(0))
PARTS = {"embed": "0.hook_resid_pre", "0.1": "0.attn.hook_z", "mlp1": "1.hook_mlp_out"}


def difference(logits):
    return (logits[:, -1, 2] - logits[:, -1, 5]).mean().item()


@pytest.mark.parametrize("direction", ["noising", "denoising"])
def test_patching_from_a_donor_matches_hooks(random_model, direction):
    model, donor = random_model(0), random_model(1)
    options = {"answers": [2, 5], "at": "3:", "direction": "both", "batch_size": 4}
    result = ml.circuits.patch(model, TOKENS, donor=donor, parts=list(PARTS), **options)
    assert result["counterfactual"] == pytest.approx(difference(donor(TOKENS)), abs=1e-5)
    run, other = (model, donor) if direction == "noising" else (donor, model)
    cache = other.run_with_cache(TOKENS)[1]
    for part, name in PARTS.items():

        def swap(x, hook, place=np.s_[:, 3:, 1] if part == "0.1" else np.s_[:, 3:]):
            x[place] = cache[hook.name][place]

        patched = run.run_with_hooks(TOKENS, fwd_hooks=[(f"blocks.{name}", swap)])
        effect = result["effect"].sel(direction=direction, part=part)
        assert effect == pytest.approx(difference(patched) - difference(run(TOKENS)), abs=1e-5)


def test_only_the_lost_head_restores_a_planted_model():
    task = ml.MarkovMixture(4, length=32)
    donor = ml.circuits.retrieval_model(task)
    broken = copy.deepcopy(donor)
    broken.blocks[1].attn.W_V.data[0] = 0
    options = {"donor": donor, "metric": "loss", "n_sequences": 20}
    share = ml.circuits.patch(broken, task, **options)["share"]
    np.testing.assert_allclose(share, [[0, 0], [1, 0]], atol=1e-3)
    direct = ml.circuits.path_patch(broken, task, receivers="logits", **options)["share"]
    np.testing.assert_allclose(direct, 0, atol=1e-3)  # the head acts only through MLP 1


def test_ragged_prompts_equal_one_at_a_time(random_model):
    model, options = random_model(0), {"donor": random_model(1), "positions": -1}
    prompts = [[1, 2, 3, 4, 5], [6, 0], [3, 3, 1]]
    alone = [ml.circuits.patch(model, [prompt], **options)["effect"] for prompt in prompts]
    together = ml.circuits.patch(model, prompts, **options)["effect"]
    np.testing.assert_allclose(together, np.mean(alone, axis=0), atol=1e-5)


def test_a_step_of_the_run_is_a_donor(tiny_study):
    run = tiny_study.sweep.series(n_chains=8).thinned(2)
    result = ml.circuits.patch(run, donor=0, n_sequences=20)
    expected = ml.circuits.patch(run.load(), run.task, donor=run.load(0), n_sequences=20)
    xr.testing.assert_allclose(result["effect"].isel(step=-1, drop=True), expected["effect"])
    assert abs(result["effect"].sel(step=0)).max() < 1e-6 < abs(expected["effect"]).max()
    recorded = [ml.provenance(each)["settings"]["donor"] for each in (result, expected)]
    assert recorded[0] == recorded[1] | {"step": 0}


def test_bad_donors_are_refused(random_model):
    model = random_model()
    for message, options in {
        "leave out counterfactuals": {"donor": model, "counterfactuals": TOKENS},
        "n_layers is 2 against 1": {"donor": random_model(n_layers=1)},
        "give a run, or a model as donor": {"donor": 3},
        "TransformerLens model": {"donor": lambda tokens: tokens},
    }.items():
        with pytest.raises(ml.MixlensError, match=message):
            ml.circuits.patch(model, TOKENS, **options)
