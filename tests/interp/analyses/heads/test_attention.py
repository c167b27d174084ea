import numpy as np
import pytest
import torch
import xarray as xr

import mixlens as ml


def plain_attention(model, prompt):
    _, cache = model.run_with_cache(torch.as_tensor(prompt)[None])
    return cache.stack_activation("pattern")[:, 0].numpy()


@pytest.mark.parametrize("direction", ["causal", "bidirectional"])
def test_each_query_is_averaged_over_the_prompts_that_reach_it(random_model, direction):
    model = random_model(attention_dir=direction)
    prompts = [[1, 2, 3, 4, 5], [6, 0], [2, 2, 1], [0, 1, 0, 1, 0, 3], [5, 5, 5]]
    maps = ml.attention_maps(model, prompts, length=4, n_sequences=4)
    sums = np.zeros((2, 2, 4, 4))
    for prompt in prompts[:4]:
        sums[..., : len(prompt), : len(prompt)] += plain_attention(model, prompt)[..., :4, :4]
    np.testing.assert_allclose(maps["mean_attention"], sums / [[4], [4], [3], [2]], atol=1e-6)
    first = plain_attention(model, prompts[0])[..., :4, :4]
    np.testing.assert_allclose(maps["attention"], first, atol=1e-6)


def test_more_sequences_add_the_mean_and_leave_the_first_prompt(random_model):
    model, task = random_model(), ml.MarkovMixture(2, 3, length=8)
    one, five = (ml.attention_maps(model, task, n_sequences=n, seed=1) for n in (1, 5))
    xr.testing.assert_equal(five.drop_vars("mean_attention"), one)
    each = [plain_attention(model, prompt) for prompt in task.sample(5, seed=1).tokens]
    np.testing.assert_allclose(five["mean_attention"], np.mean(each, axis=0), atol=1e-6)
    assert ml.provenance(five)["settings"]["n_sequences"] == 5


def test_padding_is_in_no_mean(random_model):
    model, prompts = random_model(attention_dir="bidirectional"), [[1, 2, 3], [4, 5], [2]]
    padded = torch.tensor([[1, 2, 3, 0], [4, 5, 0, 0], [2, 0, 0, 0]])
    xr.testing.assert_allclose(
        ml.attention_maps(model, padded, pad_token=0, n_sequences=3),
        ml.attention_maps(model, prompts, n_sequences=3),
    )


def test_a_task_names_its_tokens(random_model):
    model, dyck = random_model(d_vocab=9), ml.DyckMixture(max_brackets=12)
    maps = ml.attention_maps(model, dyck, n_sequences=20)
    first, *brackets = maps["word"].values.tolist()
    assert (first, "".join(brackets)) == ("SOS", dyck.to_text(maps["token"].values[None])[0])
    assert maps["shared_word"].values.tolist()[:2] == ["SOS", ""]
    heads = ml.attention_maps(model, ml.CoinMixture([1.0], max_flips=4), length=2, n_sequences=1)
    assert heads["word"].values.tolist() == ["SOS", "H"]
    assert "word" not in ml.attention_maps(model, ml.MarkovMixture(2, 3, length=8))
    with pytest.raises(ml.MixlensError, match="n_sequences above 1"):
        ml.plots.attention_map(heads, layer=0, head=0, variable="mean_attention")
    with pytest.raises(ml.MixlensError, match="head is 2: choose from 0 to 1"):
        ml.plots.attention_map(heads, layer=0, head=2)
