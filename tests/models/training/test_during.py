"""Interventions in training, against a stock TransformerLens loop with plain hooks."""

import json
import shutil
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

import mixlens as ml
from mixlens.interp.inputs.parts import resolve
from mixlens.models.during import interventions
from mixlens.models.during_edits import ForwardChanges
from mixlens.models.forward.backend import Site
from mixlens.models.loading.stored import read_tensors
from mixlens.models.training import trainer as trainer_module
from mixlens.models.training.data import Feed
from mixlens.models.training.optimiser import orthogonalise
from mixlens.models.training.stack import Training, stack_key
from mixlens.models.training.trainer import Trainer
from mixlens.studies.document import parse_assignment, run_document
from tests.both_versions import state_dict_3, with_every_hook
from tests.planning import plan_study

TASK = ml.MarkovMixture(2, 3, length=10)
SMALL = {"d_model": 8, "n_heads": 2}
FIXTURE = Path(__file__).parents[2] / "fixtures" / "clamped-run-v2"
CLAMP = ml.Clamp("0.0", pattern="previous_token", steps=(0, 3))
MIXED = [
    ml.Clamp("0.0", pattern="induction", steps=(0, 2)),
    ml.Knockout("0.1 mlp0", ablation="noise", steps=(1, None)),
    ml.Freeze("0.0 embed", steps=(0, 2)),
]


def run_of(during, model=None, **recipe):
    config = ml.ModelConfig(**SMALL | (model or {}))
    return Training(TASK, config, ml.TrainConfig(batch_size=4, during=during, **recipe))


def trained(runs, steps=4):
    trainer = Trainer(runs)
    losses = torch.stack([trainer.step(step) for step in range(1, steps + 1)])
    return losses, [trainer.tensors(index) for index in range(len(runs))]


def assert_same_weights(ours, theirs):
    # No loss depends on a key's bias, so its gradient is rounding error, which AdamW scales up.
    for name in (name for name in ours if not name.endswith("b_K")):
        torch.testing.assert_close(ours[name], theirs[name], atol=3e-5, rtol=0, msg=name)


def previous_token(pattern, hook):
    pattern, places = pattern.clone(), torch.arange(pattern.shape[-1])
    pattern[:, 0] = F.one_hot((places - 1).clamp(min=0), len(places)).float()
    return pattern


def without_head_1(z, hook):
    return z * torch.tensor([1.0, 0.0])[:, None]


CLAMP_HOOK = ("blocks.0.attn.hook_pattern", previous_token)


def test_gradients_and_steps_equal_a_stock_loop(monkeypatch):
    during = [
        CLAMP,
        ml.Knockout("1.1", ablation="zero", steps=(2, 5)),
        ml.Knockout("mlp0", ablation="zero", steps=(5, None)),
        ml.Freeze("mlp1", steps=(0, 4)),
        ml.Freeze("embed 1.*", steps=(1, 3)),
    ]
    run = run_of(during, targets="sampled", grad_clip=0.05, weight_decay=3.0)
    trainer, feed = Trainer([run]), Feed([run], torch.device("cpu"))
    seen, update = [], trainer._optimiser.update

    def watched(grads, *others):
        seen.append(trainer._optimiser.named(grads[0].clone()))
        update(grads, *others)

    monkeypatch.setattr(trainer._optimiser, "update", watched)
    model = with_every_hook(ml.build_model(TASK, run.model))
    named = dict(model.named_parameters())
    groups = [
        {"params": [v for k, v in named.items() if (".W_" in k) == big], "weight_decay": 3 * big}
        for big in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, 3e-3, (0.9, 0.99))
    for done in range(7):
        hooks = [CLAMP_HOOK] * (done < 3)
        hooks += [("blocks.1.attn.hook_z", without_head_1)] * (2 <= done < 5)
        hooks += [("blocks.0.hook_mlp_out", lambda out, hook: out * 0)] * (done >= 5)
        frozen = ("blocks.1.mlp", "blocks.1.ln2") * (done < 4)
        frozen += ("embed", "blocks.1.attn", "blocks.1.ln1") * (1 <= done < 3)
        for name, parameter in named.items():
            parameter.requires_grad_(not name.startswith(frozen))
        examples = feed.examples(done + 1)
        logits = model.run_with_hooks(examples.tokens[0], fwd_hooks=hooks)
        loss = F.cross_entropy(logits.mT, examples.wanted[0].argmax(-1))
        optimizer.zero_grad()
        loss.backward()
        assert trainer.step(done + 1).item() == pytest.approx(loss.item(), abs=1e-5)
        for name, parameter in named.items():
            if parameter.grad is not None:
                torch.testing.assert_close(seen[-1][name], parameter.grad, atol=1e-5, rtol=1e-3)
        torch.nn.utils.clip_grad_norm_(named.values(), 0.05)
        optimizer.step()
    assert_same_weights(named, trainer.tensors(0))


def test_a_frozen_head_is_held_and_muon_sees_only_the_others():
    recipe = {"optimizer": "muon", "weight_decay": 0.5}
    trainer, name = (
        Trainer([run_of([ml.Freeze("0.0", steps=(2, 4))], **recipe)]),
        "blocks.0.attn.W_V",
    )
    weights, momenta = [], []
    for step in range(1, 6):
        trainer.step(step)
        weights.append(trainer.tensors(0))
        momenta.append(trainer.state(0, step)["0/0/momentum"])
    for key in ("W_Q", "W_K", "W_V", "W_O", "b_Q", "b_V"):
        own = [each[f"blocks.0.attn.{key}"][0] for each in weights]
        assert [a.equal(own[1]) for a in own] == [False, True, True, True, False]
    assert not weights[2]["blocks.0.ln1.w"].equal(weights[1]["blocks.0.ln1.w"])
    place = [key for key in weights[0] if "attn.W_" in key].index(name)
    before, after = (momentum[place] for momentum in momenta[1:3])
    assert before[:, :4].equal(after[:, :4])
    gradient = (after - 0.95 * before)[:, 4:] / 0.05
    alone = orthogonalise((0.05 * gradient + 0.95 * after[:, 4:]).T[None])[0].T
    expected = weights[1][name][1] * (1 - 0.01 * 0.5) - 0.01 * 0.2 * 8**0.5 * alone
    torch.testing.assert_close(weights[2][name][1], expected, atol=1e-5, rtol=0)


def test_all_but_freezes_every_other_weight():
    run = run_of([ml.Freeze("all but mlp1")], {"positional_embedding_type": "learned"})
    first, last = state_dict_3(ml.build_model(TASK, run.model)), trained([run], 2)[1][0]
    changed = {name.rpartition(".")[0] for name in first if not first[name].equal(last[name])}
    assert changed == {"blocks.1.mlp", "blocks.1.ln2"}


@pytest.mark.parametrize("text", ["0.1, MLP1", "*.1", "1.* mlp*", "*.*", "all but 0.1 1.*"])
def test_a_table_names_the_parts_that_an_analysis_would(text):
    cfg, [stored] = (
        ml.ModelConfig(n_layers=12, n_heads=2),
        interventions([{"knockout": text, "ablation": "zero"}]),
    )
    assert stored.keys(cfg) == {(part.layer, part.head) for part in resolve(text, cfg)}


def test_noise_is_standard_normal_and_keyed_by_run_step_and_row():
    cfg, ones = ml.build_model(TASK, SMALL).cfg, torch.ones(200, 10, 2, 4)
    changes = ForwardChanges(
        interventions([ml.Knockout("0.1", ablation="noise")]), cfg, [0, 1], "cpu"
    )
    tokens, rows, site = torch.zeros(200, 10).long(), torch.arange(100)[None], Site("z", 0)
    drawn = [changes.edits(tokens, rows, torch.tensor(step))[site](ones) for step in (1, 2)]
    assert drawn[0][:, :, 0].eq(1).all()
    noise = torch.cat([z[:, :, 1].reshape(2, -1) for z in drawn])
    assert (noise.cov() - torch.eye(4)).abs().max() < 0.08
    assert (noise.abs() > 1.96).float().mean().item() == pytest.approx(0.05, abs=0.01)
    few = changes.edits(tokens[:2, :4], torch.tensor([[7]]), torch.tensor(1))[site](ones[:2, :4])
    assert few.equal(drawn[0][[7, 107], :4])


def stack_of(**shared):
    own = [{"seed": 0}, {"seed": 1, "betas": [0.8, 0.9], "weight_decay": 0.5}]
    return [run_of(MIXED, {"n_layers": 1}, optimizer="muon", **shared, **each) for each in own]


def test_a_stacked_run_is_the_run_alone(monkeypatch):
    runs = stack_of(dropout=0.1, stream="device")
    losses, weights = trained(runs)
    monkeypatch.setattr(trainer_module, "_MICRO_TOKENS", 20)
    for index, run in enumerate(runs):
        own = trained([run])
        torch.testing.assert_close(losses[:, index], own[0][:, 0])
        assert_same_weights(weights[index], own[1][0])
    assert stack_key(run_of(MIXED)) != stack_key(run_of(MIXED[:2]))


def test_a_replayed_step_is_the_plain_step(monkeypatch):
    monkeypatch.setenv("MIXLENS_NATIVE", "0")
    during = [replace(each, steps=(0, 2)) for each in MIXED]
    runs, recordings = [run_of(during, {"n_layers": 1}, stream="device")], []
    expected = trained(runs)

    def traced(function, device):
        recordings.append(make_fx(function)())
        return recordings[-1]

    monkeypatch.setitem(trainer_module._RECORDERS, "cpu", traced)
    losses, weights = trained(runs)
    torch.testing.assert_close(losses, expected[0])
    assert_same_weights(weights[0], expected[1][0])
    assert len(recordings) == 2


def test_a_step_never_waits_for_the_device(monkeypatch):
    monkeypatch.setattr(trainer_module, "require_device", lambda name: torch.device("meta"))
    monkeypatch.setitem(trainer_module._RECORDERS, "meta", lambda function, device: function)
    trainer = Trainer(stack_of(stream="device"))
    assert [trainer.step(step).device.type for step in (2, 3)] == ["meta"] * 2


@pytest.mark.slow
def test_a_step_compiles_as_one_graph_between_the_ends_of_ranges(monkeypatch):
    expected = trained(stack_of(stream="device", dropout=0.1))[0]
    monkeypatch.setattr(
        torch, "compile", partial(torch.compile, fullgraph=True, backend="aot_eager")
    )
    torch._dynamo.reset()
    trainer = Trainer(stack_of(stream="device", dropout=0.1, compile=True))
    losses = [trainer.step(step) for step in (1, 2, 3)]
    with torch._dynamo.config.patch(error_on_recompile=True):
        losses.append(trainer.step(4))
    assert trainer._compiled is not None
    torch.testing.assert_close(torch.stack(losses), expected)


def weights_at(folder, step):
    return read_tensors(folder / f"step_{step:06d}.safetensors")[0]


def test_a_run_resumes_exactly_before_at_and_after_the_end_of_a_range(tmp_path):
    init = ml.build_model(TASK, SMALL | {"n_layers": 1}, seed=5)
    before = {name: value.clone() for name, value in state_dict_3(init).items()}
    train = partial(ml.train, TASK, init=init, during=MIXED, batch_size=4, optimizer="muon")
    train(tmp_path / "whole", steps=5)
    for steps in (1, 2, 3):
        train(tmp_path / "parts", steps=steps)
    [run] = plan_study(run_document(tmp_path / "parts"), {"steps": 5}).runs
    with warnings.catch_warnings(action="error", category=ml.MixlensWarning):
        ml.train(TASK, tmp_path / "parts", model=run.model, **run.recipe.model_dump())
    whole, parts = (weights_at(tmp_path / name, 5) for name in ("whole", "parts"))
    assert all(value.equal(parts[name]) for name, value in whole.items())
    for weights in (state_dict_3(init), weights_at(tmp_path / "whole", 0)):
        assert all(value.equal(weights[name]) for name, value in before.items())
    with pytest.raises(ml.MixlensError, match=r"train\.init"):
        train(tmp_path / "whole", init=ml.build_model(TASK, SMALL | {"n_layers": 1}), steps=6)
    with pytest.raises(ml.MixlensError, match=r"train\.during"):
        train(tmp_path / "whole", during=None, steps=6)


def test_a_plain_run_is_stored_as_ever_and_takes_no_interventions(tmp_path):
    ml.train(TASK, tmp_path, model=SMALL, steps=1, during=[])
    record = json.loads((tmp_path / "run.json").read_text())
    assert record["format_version"] == 1
    assert read_tensors(tmp_path / "step_000001.safetensors")[1]["format_version"] == "1"
    assert not {"init", "during"} & record["settings"]["train"].keys()
    with pytest.raises(ml.MixlensError, match=r"train\.during = None"):
        ml.train(TASK, tmp_path, model=SMALL, steps=2, during=[ml.Freeze("mlp1")])


@pytest.mark.parametrize(
    ("value", "model", "message"),
    [
        (ml.Knockout("0.1", ablation="mean"), {}, "ablation 'mean'"),
        (ml.Knockout("0.1", ablation="zero", at=-1), {}, "leave out at"),
        (ml.Clamp("0.1", pattern=lambda tokens: tokens), {}, "pattern is a function"),
        (ml.Freeze("2.0"), {}, "can't take 2.0"),
        (ml.Freeze("embed"), {"tie_word_embeddings": True}, "share a matrix"),
        (ml.Freeze("0.0"), {"heads": "averaged"}, "share a matrix"),
        ({"clamp": "mlp0"}, {}, "can't take mlp0"),
        ({"freeze": "mlp0", "pattern": "uniform"}, {}, "a key of a freeze"),
        ({"freeze": "mlp0", "steps": [3, 3]}, {}, "at least 4"),
        ("mlp0", {}, "can't be done in training"),
    ],
)
def test_what_training_cant_do_is_refused_before_it_starts(tmp_path, value, model, message):
    with pytest.raises(ml.MixlensError, match=message):
        ml.train(TASK, tmp_path / "run", model=model, during=[value])
    assert not (tmp_path / "run").exists()


def test_an_init_that_cant_be_trained_as_it_is_is_refused(tmp_path):
    model = ml.build_model(TASK, SMALL)

    def refused(message, task=TASK, init=model, **options):
        with pytest.raises(ml.MixlensError, match=message):
            ml.train(task, tmp_path, init=init, steps=1, **options)

    refused("model.d_model is 16, but init has 8", model={"d_model": 16})
    refused("model.tie_word_embeddings is True", model={"tie_word_embeddings": True})
    refused("d_vocab = 3", ml.MarkovMixture(2, 4, length=10))
    refused("n_ctx = 10", ml.MarkovMixture(2, 3, length=20))
    refused("must be a TransformerLens model", init=ml.Clamp("0.0").apply(model))
    with model.hooks([CLAMP_HOOK]):
        refused("has hooks")
    model.cfg.attention_dir = "bidirectional"
    refused("attention_dir = 'bidirectional'")
    tied = ml.build_model(TASK, SMALL | {"tie_word_embeddings": True})
    with pytest.warns(ml.MixlensWarning, match="set model.tie_word_embeddings = True"):
        ml.train(TASK, tmp_path, init=tied, steps=0)


def test_a_stored_clamped_run_is_analysed_with_its_clamp_while_that_was_on(tmp_path):
    """The fixture was clamped by CLAMP, and has the steps 0, 3 and 4."""
    run, batch = ml.open_series(shutil.copytree(FIXTURE, tmp_path / "run")), TASK.sample(30)
    assert run.record["format_version"] == 2
    assert "the clamp of 0.0 to previous_token from step 0 to 3" in repr(run)
    clamped, bare = ml.loss(run, batch), ml.loss(run.bare(), batch)
    assert (clamped["loss"] == bare["loss"]).values.tolist() == [False, False, True]
    assert [ml.provenance(each)["source"].get("bare") for each in (clamped, bare)] == [None, True]
    plain = run.bare().load(3)
    by_hook = partial(plain.run_with_hooks, fwd_hooks=[CLAMP_HOOK])
    expected = pytest.approx(ml.loss(by_hook, batch)["loss"].item(), abs=1e-6)
    assert clamped["loss"].item(1) == expected != bare["loss"].item(1)
    with pytest.warns(ml.MixlensWarning, match="trained with the clamp"):
        model = ml.load_checkpoint(run.path / "step_000003.safetensors")
    assert ml.loss(model, batch)["loss"].item() == expected
    grafts = ml.graft_sweep(run.at([0, 3]), parts="mlp0", n_sequences=20, draws=2)
    assert "as_in_training" in str(ml.provenance(grafts)["settings"])
    assert ml.loss(ml.graft(model, plain, "mlp0"), batch)["loss"].item() == expected
    decode = partial(ml.decode, prompts=batch.tokens[:, :3], max_new_tokens=5, sample=True)
    assert decode(model).tokens.equal(decode(by_hook).tokens)
    assert not decode(model).tokens.equal(decode(plain).tokens)
    both = [CLAMP_HOOK, ("blocks.0.attn.hook_z", without_head_1)]
    torch.testing.assert_close(
        ml.Knockout("0.1", ablation="zero").apply(model)(batch.tokens),
        plain.run_with_hooks(batch.tokens, fwd_hooks=both),
    )
    with pytest.raises(ml.MixlensError, match="init was trained with the clamp"):
        ml.train(TASK, tmp_path / "next", init=model)
    with pytest.raises(ml.MixlensError, match="steps is for"):
        CLAMP.apply(plain)


def test_a_study_has_interventions_and_an_init_as_named_axes(tmp_path):
    shutil.copy(FIXTURE / "step_000004.safetensors", tmp_path / "start.safetensors")
    (tmp_path / "own.toml").write_text("""
        task = { n_chains = 2, n_states = 3, length = 10 }
        train = { steps = 1, batch_size = 2 }
        analyses = { behaviour = { n_sequences = 20 } }
        [sweep.condition]
        given = { init = "start.safetensors" }
        clamped = { init = "start.safetensors", during = [{ clamp = "0.*", steps = [0, 5] }] }
    """)
    done = ml.run_study(tmp_path / "own.toml", tmp_path / "out", jobs=1, progress=False)
    assert done.failures == []
    at_start = done.results["behaviour"].sel(step=0)
    assert not at_start["distance"][0].variable.equals(at_start["distance"][1].variable)
    first, again = plan_study(tmp_path / "own.toml"), plan_study(tmp_path / "out")
    assert [run.training(tmp_path).identity() for run in first.runs] == [
        run.training(tmp_path).identity() for run in again.runs
    ]
    change = dict([parse_assignment('during=[{freeze = "mlp0", steps = [2]}]')])
    runs = plan_study(tmp_path / "own.toml", change).runs
    assert [run.recipe.during for run in runs] == [[{"freeze": "mlp0", "steps": [2]}]] * 2
