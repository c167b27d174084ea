import json
import os
import stat

import pytest
import torch
import torch.nn.functional as F

import mixlens as ml
from mixlens.models.config import checkpoint_steps, rate_factor
from mixlens.models.training import trainer as trainer_module
from mixlens.models.training.data import Feed
from mixlens.models.training.optimiser import orthogonalise
from mixlens.models.training.stack import Training
from mixlens.models.training.trainer import Trainer
from tests.both_versions import with_every_hook

TASK = ml.MarkovMixture(2, 3, length=16)
SMALL = {"d_model": 16, "n_heads": 2}


def same_weights(a, b):
    return all(torch.equal(value, b.state_dict()[name]) for name, value in a.state_dict().items())


@pytest.mark.parametrize("recipe", [{}, {"targets": "sampled"}, {"optimizer": "muon"}])
def test_training_approaches_bayes(tmp_path, recipe):
    series = ml.train(TASK, tmp_path, steps=120, model=SMALL, checkpoints_per_decade=1, **recipe)
    kl = ml.kl(series, reference="bayes")["kl"]
    assert series.steps == [0, 10, 100, 120]
    assert kl[-1] < kl[0] / 4


@pytest.mark.parametrize(("tied", "d_vocab"), [(False, None), (True, None), (True, 200)])
def test_steps_equal_a_stock_training_loop(monkeypatch, tied, d_vocab):
    monkeypatch.setattr(trainer_module, "_MICRO_TOKENS", 48)
    config = ml.ModelConfig(
        **SMALL, positional_embedding_type="learned", tie_word_embeddings=tied, d_vocab=d_vocab
    )
    recipe = ml.TrainConfig(targets="sampled", grad_clip=0.05, weight_decay=3.0)
    runs = [Training(TASK, config, recipe)]
    trainer, feed = Trainer(runs), Feed(runs, torch.device("cpu"))
    model = with_every_hook(ml.build_model(TASK, config))
    named = dict(model.named_parameters())
    W_E, W_U = named["embed.W_E"], named["unembed.W_U"]
    trained = {k: v for k, v in named.items() if not (tied and k == "unembed.W_U")}
    groups = [
        {"params": [v for k, v in trained.items() if (".W_" in k) == big], "weight_decay": 3 * big}
        for big in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, 3e-3, (0.9, 0.99))
    for step in range(1, 6):
        examples = feed.examples(step)
        if tied:
            W_U.data, W_U.grad = W_E.detach().T.clone(), None
        logits = model.run_with_hooks(examples.tokens[0])
        loss = F.cross_entropy(logits.mT, examples.wanted[0].argmax(-1))
        optimizer.zero_grad()
        loss.backward()
        if tied:
            W_E.grad += W_U.grad.T
        torch.nn.utils.clip_grad_norm_(trained.values(), 0.05)
        optimizer.step()
        assert trainer.step(step).item() == pytest.approx(loss.item(), abs=1e-5)
    ours = trainer.tensors(0)
    name = "blocks.1.mlp.W_in"
    torch.testing.assert_close(ours[name], named[name], atol=2e-5, rtol=0)
    assert ours["unembed.W_U"].equal(ours["embed.W_E"].T) == tied


def test_scaled_start_of_the_output_matrices():
    plain, scaled = (ml.build_model(TASK, SMALL | {"scale_output_init": s}) for s in (False, True))
    assert scaled.W_O.equal(plain.W_O / 2)
    assert scaled.W_out.equal(plain.W_out / 2)
    assert scaled.W_in.equal(plain.W_in)


def test_a_shared_embedding_moves_all_tokens_alike():
    plain, moved = (ml.build_model(TASK, SMALL | {"shared_embedding": s}) for s in (0.0, 0.5))
    shift = moved.W_E - plain.W_E
    torch.testing.assert_close(shift, shift[:1].expand_as(shift))
    assert shift[0].norm().item() == pytest.approx(0.5)


def test_a_larger_vocabulary_is_kept_when_training_goes_on_from_a_model(tmp_path):
    first = ml.train(TASK, tmp_path / "a", steps=2, model=SMALL | {"d_vocab": 20})
    second = ml.train(TASK, tmp_path / "b", steps=2, init=first.load(2))
    assert second.load(2).W_U.shape == (16, 20)
    with pytest.raises(ml.MixlensError, match="d_vocab is 2, but the task has 3 tokens"):
        ml.build_model(TASK, {"d_vocab": 2})


def test_a_run_from_before_a_setting_has_its_default(tmp_path):
    ml.train(TASK, tmp_path, steps=2, model=SMALL)
    record = json.loads((tmp_path / "run.json").read_text())
    del record["settings"]["train"]["stream"]
    (tmp_path / "run.json").write_text(json.dumps(record))
    with pytest.raises(ml.MixlensError, match="stream = 'host', not 'device'"):
        ml.train(TASK, tmp_path, steps=3, model=SMALL, stream="device")
    assert ml.train(TASK, tmp_path, steps=3, model=SMALL).steps == [0, 2, 3]


@pytest.mark.parametrize("recipe", [{}, {"optimizer": "muon", "dropout": 0.1, "warmup_steps": 20}])
def test_extended_run_equals_one_that_ran_through(tmp_path, recipe):
    whole = ml.train(TASK, tmp_path / "a", steps=25, model=SMALL, **recipe)
    ml.train(TASK, tmp_path / "b", steps=12, model=SMALL, **recipe)
    done = []
    parts = ml.train(TASK, tmp_path / "b", steps=25, model=SMALL, progress=done.append, **recipe)
    assert min(done) == 12
    assert same_weights(whole.load(25), parts.load(25))


def test_another_run_is_never_overwritten(tmp_path):
    ml.train(TASK, tmp_path, steps=5, model=SMALL)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    for task, recipe, message in [
        (TASK, {"steps": 5, "lr": 0.1}, "train.lr = 0.003, not 0.1"),
        (TASK, {"steps": 2}, "trained to step 5"),
        (ml.MarkovMixture(2, 3, length=16, seed=1), {"steps": 5}, "another task"),
    ]:
        with pytest.raises(ml.MixlensError, match=message):
            ml.train(task, tmp_path, model=SMALL, **recipe)
    assert before == {file: file.read_bytes() for file in tmp_path.iterdir()}


def test_divergence_is_reported_with_its_step(tmp_path):
    with pytest.raises(ml.DivergedError, match=r"step \d+"):
        ml.train(TASK, tmp_path, steps=50, lr=1e30, model=SMALL)
    series = ml.open_series(tmp_path)
    assert series.status.startswith("failed: diverged at step")
    assert series.steps == [0]


@pytest.mark.parametrize("kind", ["learned", "sinusoidal", "none"])
def test_only_learned_positions_move(tmp_path, kind):
    series = ml.train(TASK, tmp_path, steps=3, model=SMALL | {"positional_embedding_type": kind})
    before, after = series.load(0).W_pos, series.load(3).W_pos
    assert torch.equal(before, after) == (kind != "learned")
    if kind == "sinusoidal":
        angle = torch.tensor(5 / 10_000 ** (2 / 16))
        torch.testing.assert_close(after[5, 2:4], torch.stack([angle.sin(), angle.cos()]))
    assert after.any() == (kind != "none")


@pytest.mark.hooked_transformer
def test_checkpoint_opens_in_plain_transformer_lens(tmp_path):
    from safetensors import safe_open
    from safetensors.torch import load_file
    from transformer_lens import HookedTransformer, HookedTransformerConfig

    rotary = {"rotary_base": 50, "rotary_adjacent_pairs": True}
    series = ml.train(TASK, tmp_path, steps=3, model=SMALL | rotary)
    path = tmp_path / "step_000003.safetensors"
    with safe_open(path, "pt") as file:
        config = json.loads(file.metadata()["config"])
    model = HookedTransformer(HookedTransformerConfig(**config, device="cpu"))
    model.load_state_dict(load_file(path))
    tokens = TASK.sample(2).tokens
    assert rotary.items() <= vars(series.load(3).cfg).items()
    assert torch.equal(model(tokens), series.load(3)(tokens))


def test_training_leaves_the_process_as_it_was_and_honours_the_umask(tmp_path):
    state, threads, umask = torch.get_rng_state(), torch.get_num_threads(), os.umask(0o027)
    try:
        ml.train(TASK, tmp_path, steps=2, model=SMALL, dropout=0.1, threads=2).load(2)
    finally:
        os.umask(umask)
    assert torch.equal(state, torch.get_rng_state())
    assert torch.get_num_threads() == threads
    assert {stat.S_IMODE(file.stat().st_mode) for file in tmp_path.iterdir()} == {0o640}


def test_schedules_and_grid():
    cosine = ml.TrainConfig(schedule="cosine", warmup_steps=10, horizon=110)
    assert [rate_factor(cosine, s) for s in (5, 60, 500)] == pytest.approx([0.5, 0.55, 0.1])
    assert rate_factor(ml.TrainConfig(schedule="inverse_sqrt", warmup_steps=10), 40) == 0.5
    short, long = (checkpoint_steps(ml.TrainConfig(steps=steps)) for steps in (150, 9000))
    assert short[:-1] == long[: len(short) - 1]


def test_muon_keeps_singular_vectors_and_levels_singular_values():
    x = torch.randn(1, 6, 20, generator=torch.Generator().manual_seed(0))
    u, _, vh = torch.linalg.svd(x, full_matrices=False)
    inner = (u.mT @ orthogonalise(x) @ vh.mT)[0]
    assert (inner - inner.diag().diag()).abs().max() < 1e-4
    assert (inner.diag() - 1).abs().max() < 0.35


@pytest.mark.gpu
def test_cuda_training_follows_the_cpu(tmp_path):
    runs = [ml.train(TASK, tmp_path / d, steps=10, model=SMALL, device=d) for d in ("cpu", "cuda")]
    tokens = TASK.sample(4).tokens
    torch.testing.assert_close(*(run.load(10)(tokens) for run in runs), atol=1e-3, rtol=1e-3)
