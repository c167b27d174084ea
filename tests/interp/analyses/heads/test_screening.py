"""`screen` against plain autograd and against real knockouts."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import xarray as xr
from transformers import GPT2Config, GPT2LMHeadModel

import mixlens as ml

TASK = ml.MarkovMixture(4, 4, length=10)
TOKENS = TASK.sample(24).tokens


@pytest.fixture(scope="module")
def gpt2():
    config = GPT2Config(
        vocab_size=4, n_positions=16, n_embd=8, n_layer=2, n_head=2, initializer_range=0.3
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return GPT2LMHeadModel(config).eval()


@pytest.mark.parametrize(
    ("parts", "module", "width"), [("neurons", "mlp", 1), ("heads", "attn", 4)]
)
def test_first_order_equals_plain_autograd(gpt2, parts, module, width):
    seen = []
    projections = [getattr(block, module).c_proj for block in gpt2.transformer.h]
    hooks = [each.register_forward_pre_hook(lambda _, x: seen.append(x[0])) for each in projections]
    loss = F.cross_entropy(gpt2(TOKENS).logits[:, :-1].mT, TOKENS[:, 1:])
    for hook in hooks:
        hook.remove()
    terms = [
        (x.mean(dim=0) - x) * g for x, g in zip(seen, torch.autograd.grad(loss, seen), strict=True)
    ]
    expected = torch.stack(terms)[:, :, 2:5].sum(dim=(1, 2)).view(-1, width).sum(dim=1).detach()

    result = ml.screen(gpt2, TOKENS, parts=parts, at="2:5", positions=":", confirm=0, batch_size=7)
    np.testing.assert_allclose(result["first_order"], expected, atol=1e-6)
    assert result["effect"].isnull().all()
    assert all(weight.grad is None for weight in gpt2.parameters())


def test_the_strongest_get_the_effects_of_knockout(random_model):
    model = random_model(d_vocab=4)
    result = ml.screen(model, TASK, parts=["mlp1.2:9", "all"], confirm=5, n_sequences=24)
    confirmed = result.dropna("part")
    assert set(confirmed["part"].values) == set(
        abs(result["estimate"]).to_series().nlargest(5).index
    )
    exact = ml.knockout(model, TASK, parts=confirmed["part"].values.tolist(), n_sequences=24)
    for name in ("effect", "effect_low", "effect_high", "baseline"):
        np.testing.assert_allclose(confirmed[name], exact[name], atol=1e-5)
    assert "other 8 parts have only estimates" in ml.summary(result).text
    assert len(ml.summary(result).table) == 5


@pytest.mark.parametrize("metric", ["loss", "kl", "kl_truth"])
def test_the_second_order_finds_the_effects_on_a_model_at_its_optimum(random_model, metric):
    """The labels are the model's own samples, so every first-order term is only noise."""
    model, batch = random_model(d_vocab=4), TASK.sample(400)
    with torch.no_grad():
        own = model(batch.tokens).log_softmax(dim=-1)
    drawn = own.exp().flatten(0, 1).multinomial(1, generator=torch.Generator().manual_seed(0))
    data = ml.Batch(batch.tokens, drawn.view(400, -1), batch.mask, truth=own)
    result = ml.screen(model, data, parts="mlp1.0:8", confirm=8, metric=metric, positions=":")
    error, of_first_order = (
        abs(result[x] - result["effect"]).sum() for x in ("estimate", "first_order")
    )
    assert error < 0.3 * of_first_order


def test_the_second_order_of_a_squared_error():
    task = ml.RegressionMixture()
    model = ml.build_model(task, ml.ModelConfig(n_layers=1, d_model=16))
    batch = task.sample(200)
    with torch.no_grad():
        data = replace(batch, targets=model(batch.tokens))
    result = ml.screen(model, data, parts="mlp0.0:8", confirm=8)
    error, of_first_order = (
        abs(result[x] - result["effect"]).sum() for x in ("estimate", "first_order")
    )
    assert error < 0.5 * of_first_order


def test_a_neuron_that_writes_nothing_has_no_effect_and_batching_none(random_model):
    model = random_model(d_vocab=4)
    with torch.no_grad():
        model.blocks[0].mlp.W_out[3] = 0
    run = partial(ml.screen, model, TOKENS, metric="kl", positions=-1, confirm=0)
    estimate = run()["estimate"]
    assert estimate.sel(part="mlp0.3") == 0 < estimate.sel(part="mlp0.4")
    xr.testing.assert_allclose(estimate, run(batch_size=5)["estimate"], atol=1e-7)


@pytest.mark.parametrize("metric", ["accuracy", lambda logits, targets: logits.numpy()[:, 0]])
def test_a_metric_without_a_gradient_is_refused(random_model, metric):
    with pytest.raises(ml.MixlensError, match="has no gradient"):
        ml.screen(random_model(d_vocab=4), TASK, metric=metric, n_sequences=20)


@pytest.mark.slow
def test_the_command_confirms_each_runs_own(cli, tiny_study):
    rows = cli("screen", tiny_study.out, "--confirm", 3, "--n-sequences", 20, "--json").json()
    assert len([row for row in rows if row["effect"] is not None]) == 2 * 3
