import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import mixlens as ml

TASK = ml.MarkovMixture(4, 7, length=12)
RAGGED = st.lists(st.lists(st.integers(0, 5), min_size=2, max_size=9), min_size=1, max_size=6)


def test_loss_and_kl_equal_torch(random_model):
    model, batch = random_model(), TASK.sample(30)
    logs = model(batch.tokens).log_softmax(-1).detach()
    losses = F.nll_loss(logs.mT, batch.targets, reduction="none")
    np.testing.assert_allclose(ml.loss(model, batch)["loss_by_position"], losses.mean(0), atol=1e-5)
    for options, pair in [
        ({}, (logs, batch.truth)),
        ({"reverse": True}, (batch.truth, logs)),
        ({"reference": "bayes"}, (logs, TASK.bayes(batch.tokens))),
    ]:
        expected = F.kl_div(*pair, log_target=True, reduction="none").sum(-1)[:, 6:].mean()
        result = ml.kl(model, TASK, n_sequences=30, positions="50%:", **options)
        assert result["kl"] == pytest.approx(expected.item(), abs=1e-5)
        assert result["kl_low"] < result["kl"] < result["kl_high"]


@given(prompts=RAGGED, direction=st.sampled_from(["causal", "bidirectional"]), left=st.booleans())
def test_padded_prompts_score_as_one_at_a_time(random_model, prompts, direction, left):
    model, other = random_model(attention_dir=direction), random_model(seed=1)
    pads = [[6] * (9 - len(prompt)) for prompt in prompts]
    padded = [pad + p if left else p + pad for p, pad in zip(prompts, pads, strict=True)]
    logs = [[m(torch.tensor([p]))[0, -2].log_softmax(-1) for p in prompts] for m in (model, other)]
    loss = -np.mean([q[p[-1]].item() for q, p in zip(logs[0], prompts, strict=True)])
    kl = np.mean([(p.exp() * (p - q)).sum().item() for p, q in zip(*logs, strict=True)])
    for data, options in [(prompts, {}), (np.array(padded), {"pad_token": 6})]:
        result = ml.loss(model, data, positions=-2, labels=[p[-1] for p in prompts], **options)
        assert result["loss"] == pytest.approx(loss, abs=1e-5)
        found = ml.kl(other, data, reference=model, positions=-2, **options)["kl"]
        assert found == pytest.approx(kl, abs=1e-5)


def test_positions_for_each_prompt(random_model):
    model, tokens = random_model(), torch.tensor([[1, 2, 3, 4], [4, 3, 2, 1]])
    losses = model(tokens, return_type="loss", loss_per_token=True)
    expected = (losses[0, 0] + losses[0, 2] + losses[1, 1]).item() / 3
    assert ml.loss(model, tokens, positions=[[0, 2], [1]])["loss"] == pytest.approx(expected)


def test_context_curves_match_kl_by_position():
    bicl = TASK.mechanisms()["BICL"]
    result = ml.kl_by_context(bicl, TASK, n_sequences=30).sel(data="ood")
    expected = ml.kl(bicl, TASK, ood=True, n_sequences=30)["kl_by_position"]
    assert result["context"].values.tolist() == list(range(1, 13))
    np.testing.assert_allclose(result["kl"], expected, atol=1e-6)
    np.testing.assert_allclose(result["mechanism_kl"].sel(mechanism="BICL"), expected, atol=1e-6)
