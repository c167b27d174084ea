import numpy as np
import pytest
import torch
import torch.nn.functional as F

import mixlens as ml
from mixlens.seeds import stream
from mixlens.tasks.mixture import posterior

TASK = ml.MarkovMixture(4, length=96)


@pytest.fixture(scope="module")
def planted():
    model = ml.circuits.retrieval_model(TASK)
    return model, ml.task_vectors(model, TASK, positions="50%:", n_sequences=100)


def test_the_fit_equals_least_squares_on_transformer_lens_activations(random_model):
    model, task = random_model(), ml.MarkovMixture(3, length=10)
    result = ml.task_vectors(model, task, n_sequences=40)
    tokens = task.sample(40).tokens
    cache, places = model.run_with_cache(tokens)[1], torch.eye(10).expand(40, -1, -1)
    design = torch.cat([places, F.one_hot(tokens), posterior(task, tokens).exp()], dim=2).numpy()
    order = stream(0, "task vectors").permutation(40)
    for after, name in {"0.*": "0.hook_resid_mid", "mlp1": "1.hook_resid_post"}.items():
        resid, errors = cache[f"blocks.{name}"].double().numpy(), []
        for width in (10, 14, 17):
            x, y = design[..., :width], resid
            w = np.linalg.lstsq(*(np.concatenate(a[order[::2]]) for a in (x, y)), rcond=1e-9)[0]
            errors.append(((y - x @ w)[order[1::2]] ** 2).sum())
        own = result.sel(after=after)
        np.testing.assert_allclose(own["vector"], w[-3:] - w[-3:].mean(axis=0), atol=1e-4)
        expected = 1 - errors[2] / np.array(errors[:2])
        np.testing.assert_allclose([own["r2"], own["task_r2"]], expected, atol=1e-5)


def test_the_vector_appears_where_it_was_planted_and_not_in_the_control(planted):
    model, result = planted
    assert result["task_r2"].sel(after="embed") == 0
    assert result["task_r2_high"].sel(after=["0.*", "mlp0"]).max() < 0.2
    assert result["task_r2_low"].sel(after="1.*") > 0.3
    assert result["task_r2_control"].max() < 0.05
    # What head 1.0 adds to chain i's vector favours chain i in the head's own output.
    added = result["vector"].sel(after="1.*").values @ model.W_O[1, 0, :4].detach().numpy().T
    assert (added - added.mean(axis=1, keepdims=True)).argmax(axis=1).tolist() == [0, 1, 2, 3]
    assert len(ml.plots.task_vectors(result).get_xticks()) == 5


def test_ragged_sequences_and_rare_components(random_model):
    task = ml.CoinMixture(max_flips=12)
    result = ml.task_vectors(random_model(attn_only=True), task, n_sequences=8)
    assert result["after"].values.tolist() == ["embed", "0.*", "1.*"]
    assert np.isfinite(result["vector"]).all()
    assert np.isfinite(result["task_r2"]).all()
    assert "task vectors are mostly noise" in result["warnings"].item()


@pytest.mark.parametrize(
    ("n_chains", "n", "message"), [(1, 20, "at least two"), (3, 3, "more seq")]
)
def test_bad_input_is_refused(random_model, n_chains, n, message):
    with pytest.raises(ml.MixlensError, match=message):
        ml.task_vectors(random_model(), ml.MarkovMixture(n_chains, length=8), n_sequences=n)


@pytest.mark.parametrize(("source", "target"), [(0, 1), (2, 3), (3, 0)])
def test_a_difference_of_vectors_steers_to_another_chain_and_a_random_one_does_not(
    planted, source, target
):
    model, result = planted
    theta, batch = result["vector"].sel(after="1.*"), TASK.sample(48, seed=1)
    tokens, vector = batch.tokens[batch.component == source], theta[target] - theta[source]
    wanted = TASK.matrices[target][tokens]

    def distance(vector):
        logits = ml.Steer("1.*", vector).apply(model)(tokens)
        return (wanted * (wanted.log() - logits.log_softmax(-1))).sum(-1)[:, 48:].mean()

    unsteered = distance(0 * vector)
    assert distance(vector) < 0.1 * unsteered
    random = np.random.default_rng(0).normal(size=(5, len(vector)))
    random *= np.linalg.norm(vector) / np.linalg.norm(random, axis=1, keepdims=True)
    assert np.mean([distance(each) for each in random]) > 0.7 * unsteered


@pytest.mark.parametrize("after", ["0.*", "mlp0", "mlp1"])
def test_vectors_that_are_projected_out_are_gone(random_model, after):
    model, task = random_model(), ml.MarkovMixture(3, length=10)
    before = ml.task_vectors(model, task, n_sequences=40)["vector"].sel(after=after)
    without = ml.Steer(after, project_out=before, stream=True).apply(model)
    left = ml.task_vectors(without, task, n_sequences=40)["vector"].sel(after=after)
    assert abs(left).max() < 1e-3 * abs(before).max()
