"""Models of real tokens: the forward pass, training, and their files."""

import copy
import json
import pickle
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import mixlens as ml
from mixlens.models.forward.fused import FusedPass
from mixlens.models.forward.hooked import forward_pass
from mixlens.models.lens import empty_model, is_hooked_transformer, parameters_of, set_parameters
from mixlens.models.loading.stored import read_tensors
from mixlens.models.training.data import Feed
from mixlens.models.training.stack import Training
from mixlens.models.training.trainer import Trainer

TASK = ml.RegressionMixture(3, 2, 4)
MODEL = ml.ModelConfig(d_model=8, n_heads=2, positional_embedding_type="learned")
FIXTURE = Path(__file__).parents[2] / "fixtures" / "regression-run-v3"
CPU = torch.device("cpu")


class Ragged(ml.RegressionMixture):
    """Sequences of unequal length, whose padding is NaN."""

    def sample(self, n, *, seed=0):
        batch = super().sample(n, seed=seed)
        mask = torch.arange(self.length) <= torch.arange(n)[:, None] % self.length
        return replace(batch, tokens=batch.tokens.where(mask[..., None], torch.nan), mask=mask)


def in_plain_lens(config, weights, tokens):
    """The recipe of docs/formats.md, with TransformerLens's own class."""
    model = empty_model({key: value for key, value in config.items() if key != "real_input"})
    set_parameters(model, {name: weights[name] for name in parameters_of(model)})
    return model(tokens @ model.W_E + model.W_pos[: tokens.shape[1]], start_at_layer=0)


@pytest.mark.parametrize("positions", ["learned", "rotary"])
def test_both_passes_embed_by_a_product_and_then_run_transformer_lens(positions):
    model = ml.build_model(TASK, MODEL.model_copy(update={"positional_embedding_type": positions}))
    tokens = TASK.sample(3).tokens[:, :7]
    resid = tokens @ model.W_E + (model.W_pos[:7] if positions == "learned" else 0)
    expected = model(resid, start_at_layer=0)
    fast = forward_pass(model)
    assert isinstance(fast, FusedPass)
    torch.testing.assert_close(fast(tokens).view(3, 7, 1), expected)
    pickled = [pickle.loads(pickle.dumps(model))] if is_hooked_transformer(model) else []
    for same in (model, copy.deepcopy(model), *pickled):
        torch.testing.assert_close(same(tokens), expected)
    with pytest.raises(ml.MixlensError, match=r"reads real tokens, \[batch, pos, 3\]"):
        model(torch.zeros(1, 4, dtype=torch.long))


@pytest.mark.parametrize(
    ("task", "targets", "stream"),
    [(TASK, "exact", "device"), (TASK, "sampled", "host"), (Ragged(3, 2, 4), "exact", "host")],
)
def test_training_is_adamw_on_the_squared_error_at_each_x(task, targets, stream):
    recipe = ml.TrainConfig(targets=targets, stream=stream, grad_clip=0, batch_size=8)
    run = Training(task, MODEL, recipe)
    trainer, feed, model = Trainer([run]), Feed([run], CPU), ml.build_model(task, MODEL)
    optimiser = torch.optim.AdamW(model.parameters(), recipe.lr, recipe.betas, weight_decay=0)
    lengths = torch.arange(1, 9)[:, None] if isinstance(task, Ragged) else torch.full((8, 1), 8)
    for step in (1, 2, 3):
        tokens = feed.examples(step).tokens[0]
        wanted = task.bayes(tokens)[:, ::2] if targets == "exact" else tokens[:, 1::2, :1]
        loss = (model(tokens)[:, ::2] - wanted)[torch.arange(0, 8, 2) < lengths].square().mean()
        assert trainer.step(step).item() == pytest.approx(loss.item(), rel=1e-4)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()


def test_each_run_of_a_stack_trains_as_it_would_alone():
    tasks = TASK, ml.RegressionMixture(9, 2, 4, noise_variance=1.0)
    runs = [Training(t, MODEL, ml.TrainConfig(seed=i, dropout=0.1)) for i, t in enumerate(tasks)]
    together, alone = Trainer(runs), [Trainer([run]) for run in runs]
    for step in (1, 2, 3):
        expected = torch.cat([trainer.step(step) for trainer in alone])
        torch.testing.assert_close(together.step(step), expected)


def test_a_run_resumes_keeps_its_clamp_and_starts_another(tmp_path):
    during = [ml.Clamp("0.0", pattern="previous_token"), ml.Freeze("embed")]
    options = {"model": MODEL, "during": during, "batch_size": 4}
    whole = ml.train(TASK, tmp_path / "whole", steps=4, **options)
    ml.train(TASK, tmp_path / "parts", steps=2, **options)
    ml.train(TASK, tmp_path / "parts", steps=4, **options)
    last = [load_file(tmp_path / name / "step_000004.safetensors") for name in ("whole", "parts")]
    assert all(last[0][key].equal(last[1][key]) for key in last[0])
    assert last[0]["embed.W_E"].equal(ml.build_model(TASK, MODEL).W_E)
    with pytest.warns(ml.MixlensWarning, match="was trained with"):
        ml.load_checkpoint(tmp_path / "whole" / "step_000004.safetensors")
    start = ml.train(TASK, tmp_path / "next", init=whole.bare().load(4), steps=1).load(0)
    assert start.W_U.equal(last[0]["unembed.W_U"])


def test_a_stored_run_of_version_3_opens_here_and_by_hand():
    file, tokens = FIXTURE / "step_000002.safetensors", TASK.sample(2).tokens
    weights, header = read_tensors(file)
    assert header["format_version"] == "3"
    expected = in_plain_lens(json.loads(header["config"]), weights, tokens)
    series = ml.open_series(FIXTURE)
    assert series.task.weights.equal(TASK.weights)
    for model in (ml.load_checkpoint(file), series.load(2)):
        torch.testing.assert_close(model(tokens), expected)


def test_inspect_says_that_the_input_is_real(cli):
    [record] = cli("inspect", FIXTURE / "step_000002.safetensors", "--json").json()
    assert record["real_input"] is True


def test_a_bare_state_dict_opens_with_real_input_in_its_config(tmp_path):
    model, tokens = ml.build_model(TASK, MODEL), TASK.sample(2).tokens
    torch.save(model.state_dict(), tmp_path / "model.pt")
    config = {"n_layers": 2, "d_model": 8, "n_heads": 2, "act_fn": "relu", "real_input": True}
    assert ml.load_checkpoint(tmp_path / "model.pt", config)(tokens).equal(model(tokens))


@pytest.mark.slow
def test_a_trained_model_learns_the_pool(tmp_path):
    task = ml.RegressionMixture(weights=[[2.0], [-2.0]], n_pairs=4)
    options = {
        "optimizer": "muon",
        "batch_size": 32,
        "targets": "sampled",
        "first_checkpoint": 2000,
    }
    run = ml.train(task, tmp_path, model={"d_model": 16, "n_heads": 2}, steps=2000, **options)
    weight = ml.decompose(run, n_sequences=200)["weight"]
    assert weight.sel(step=0, mechanism="zero") > 0.9
    assert weight.sel(step=2000, mechanism="dMMSE") > 0.7


def test_a_token_tasks_checkpoint_says_nothing_of_real_input(tmp_path):
    ml.train(ml.MarkovMixture(2, length=4), tmp_path, model=MODEL, steps=0)
    header = read_tensors(tmp_path / "step_000000.safetensors")[1]
    assert header["format_version"] == "1"
    assert "real_input" not in header["config"] + header["settings"]


def test_what_needs_discrete_tokens_is_refused(tmp_path):
    discrete = ml.build_model(ml.MarkovMixture(2, 3), MODEL)
    with pytest.raises(
        ml.MixlensError, match="init reads discrete tokens, but the task's are real"
    ):
        ml.train(TASK, tmp_path, init=discrete)
    with pytest.raises(ml.MixlensError, match="looks for repeated tokens"):
        ml.train(TASK, tmp_path, during=[ml.Clamp("0.0", pattern="induction")])
    task = ml.RegressionMixture(3, 2, 4)
    del task.output
    with pytest.raises(ml.MixlensError, match=r"output = ml\.Gaussian"):
        Feed([Training(task, MODEL, ml.TrainConfig())], CPU).examples(1)
