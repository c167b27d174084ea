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


TOKENS = torch.randint(4, (60, 10), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def induction():
    return ml.circuits.induction_model(length=12)


def test_the_previous_token_is_found_after_its_head_and_an_earlier_one_is_not(induction):
    previous = ml.probe(induction, data=TOKENS, labels=TOKENS.roll(1, 1), positions="2:")
    assert previous["accuracy"][1] == 1
    assert max(previous["accuracy"][0], *previous["accuracy_control"]) < 0.5
    assert previous["accuracy_majority"] == pytest.approx(0.25, abs=0.07)
    assert ml.plots.probe(previous).get_ylabel() == "held-out accuracy"
    earlier = ml.probe(induction, data=TOKENS, labels=lambda x: x.roll(2, 1), positions="3:")
    assert earlier["accuracy"][1] < 0.4


def test_the_chain_is_found_where_the_retrieval_model_pools_it():
    task = ml.MarkovMixture(3, 4, length=48)
    batch = task.sample(100, seed=0)
    names = np.array(task.component_names)[posterior(task, batch.tokens)[:, -1].argmax(dim=1)]
    result = ml.probe(ml.circuits.retrieval_model(task), data=batch, labels=names, positions=-1)
    assert result["accuracy"][2] > 0.9
    assert result["accuracy"][0] < 0.7


def test_values_taken_from_transformer_lens_cache_are_found_at_their_depth(random_model):
    model = random_model()
    stream = model.run_with_cache(TOKENS)[1]["resid_post", 0]
    for labels in (stream[..., 3], stream[..., :2].numpy()):
        result = ml.probe(model, data=TOKENS, labels=labels)
        assert result["r2"][1] > 0.9999 > result["r2"][0]
        assert "accuracy" not in result


def test_ragged_prompts_get_the_same_labels_in_every_form(random_model):
    model = random_model()
    prompts = [row[: 8 + index % 3].tolist() for index, row in enumerate(TOKENS)]
    padded = [[6] * (10 - len(row)) + row for row in prompts]
    labels = [[-100, *row[:-1]] for row in prompts]
    options = {"label_type": "values"}
    results = [
        ml.probe(model, data=prompts, labels=labels, **options),
        ml.probe(model, data=padded, pad_token=6, labels=labels, **options),
        ml.probe(model, data=prompts, labels=lambda x: x.roll(1, 1), positions="1:", **options),
    ]
    for result in results[1:]:
        np.testing.assert_allclose(result["r2"], results[0]["r2"], atol=1e-5)
    with pytest.raises(ml.MixlensError, match="prompt 0 has 8 tokens"):
        ml.probe(model, data=padded, pad_token=6, labels=padded)


def test_labels_of_prompts_cannot_be_memorised_even_if_prompts_repeat(random_model):
    model, labels = random_model(d_model=64), np.random.default_rng(0).normal(size=60)
    result = ml.probe(model, data=TOKENS, labels=labels)
    assert (result["r2"].max() < 0.1, result["warnings"].item()) == (True, "")
    twice = ml.probe(model, data=TOKENS.repeat(2, 1), labels=np.tile(labels, 2), positions=-1)
    assert twice["r2"].max() < 0.1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": [0, 1]}, "2 labels or rows of them for 60 prompts"),
        ({"labels": TOKENS[:, :7]}, r"10 tokens.*shape \[7\]"),
        ({"labels": [0.5] * 59 + [np.nan]}, "prompt 59 .* NaN"),
        ({"labels": [["a"] * 9 + [np.nan]] * 60}, "must be numbers or text"),
        ({"labels": ["a", "b"] * 29 + ["c"] * 2}, "class c is too rare"),
        ({"labels": [1] * 60}, "nothing to find"),
        ({"labels": [-100] * 60}, "nothing to probe"),
        ({"labels": lambda tokens: 3}, "must be an array"),
        ({"labels": TOKENS, "target": "belief"}, "leave one out"),
        ({"labels": TOKENS, "data": ml.MarkovMixture()}, "needs its prompts"),
    ],
)
def test_bad_labels_are_refused(induction, options, message):
    with pytest.raises(ml.MixlensError, match=message):
        ml.probe(induction, **{"data": TOKENS} | options)


def test_the_control_finds_nothing_where_few_sequences_share_a_position():
    task = ml.MarkovMixture(3, length=100)
    tokens = task.sample(8).tokens
    result = ml.probe(ml.circuits.retrieval_model(task), data=tokens, labels=tokens.float())
    assert result["r2"][0] > 0.99
    assert result["r2_control"].max() < 0.15
