"""A run in a stack is the run alone; and all of the GPU's path that a CPU can run."""

import gc
import json
import weakref
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx

import mixlens as ml
from mixlens.models.during_edits import bits
from mixlens.models.forward import fused
from mixlens.models.forward.backend import Site
from mixlens.models.loading.stored import read_tensors
from mixlens.models.training import loop
from mixlens.models.training import trainer as trainer_module
from mixlens.models.training.data import Piece
from mixlens.models.training.loop import train_stack
from mixlens.models.training.stack import Training, stack_key
from mixlens.models.training.trainer import Dropout, Trainer

TASKS = {
    "markov": [ml.MarkovMixture(n, 3, length=12) for n in (2, 5, 9)],
    "coins": [ml.CoinMixture(b, max_flips=12) for b in ([0.1, 0.6], [0.2, 0.9], [0.3, 0.5, 0.7])],
    "dyck": [
        ml.DyckMixture(["()[]", "(){}"], max_brackets=10, noise=noise)
        for noise in ("none", "informative", "uninformative")
    ],
    "hidden markov": [ml.HiddenMarkovMixture.mess3(alpha=a, length=10) for a in (0.6, 0.7, 0.8)],
}
OWN = [
    {"seed": 0},
    {"seed": 1, "lr": 1e-2, "muon_lr": 3e-2, "weight_decay": 0.5, "grad_clip": 0.01},
    {"seed": 2, "betas": [0.8, 0.9], "grad_clip": 0, "warmup_steps": 3},
]


def runs_of(task="markov", model=None, folder=Path(), **shared):
    model = ml.ModelConfig(d_model=8, n_heads=2, **model or {})
    return [
        Training(each, model, ml.TrainConfig(batch_size=6, **own, **shared), folder / str(number))
        for number, (each, own) in enumerate(zip(TASKS[task], OWN, strict=True))
    ]


def trained(runs, steps=4):
    trainer = Trainer(runs)
    losses = torch.stack([trainer.step(step) for step in range(1, steps + 1)])
    return losses, [trainer.tensors(index) for index in range(len(runs))]


def assert_same_weights(ours, theirs, atol=2e-5):
    # No loss depends on a key's bias, so its gradient is rounding error, which AdamW scales up.
    for name in (name for name in ours if not name.endswith("b_K")):
        torch.testing.assert_close(ours[name], theirs[name], atol=atol, rtol=0, msg=name)


def assert_same_training(ours, theirs):
    torch.testing.assert_close(ours[0], theirs[0], atol=1e-5, rtol=0)
    for a, b in zip(ours[1], theirs[1], strict=True):
        assert_same_weights(a, b)


def alone(runs):
    losses, weights = zip(*(trained([run]) for run in runs), strict=True)
    return torch.cat(losses, dim=1), [own for (own,) in weights]


@pytest.mark.parametrize("stream", ["host", "device"])
@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@pytest.mark.parametrize("task", TASKS)
def test_a_stacked_run_is_the_run_alone(monkeypatch, task, optimizer, stream):
    monkeypatch.setattr(trainer_module, "_MICRO_TOKENS", 40)
    runs = runs_of(task, optimizer=optimizer, stream=stream, dropout=0.2)
    stacked = trained(runs)
    assert_same_training(stacked, alone(runs))
    assert (stacked[1][0]["embed.W_E"] - stacked[1][1]["embed.W_E"]).abs().max() > 0.01


@pytest.mark.parametrize(
    "model",
    [
        {"positional_embedding_type": "learned", "tie_word_embeddings": True},
        {"positional_embedding_type": "sinusoidal", "heads": "averaged"},
        {"attn_only": True, "normalization_type": "RMS", "rotary_adjacent_pairs": True},
    ],
)
def test_a_stack_in_plain_torch_is_its_runs_alone_in_the_kernels(monkeypatch, model):
    runs = runs_of(model=model, targets="sampled")
    expected = alone(runs)
    monkeypatch.setenv("MIXLENS_NATIVE", "0")
    monkeypatch.setattr(fused, "_LARGEST_ONE_HOT", 0)
    assert_same_training(trained(runs), expected)


def test_runs_of_other_shapes_share_no_stack():
    run = runs_of()[0]
    others = [runs_of(dropout=0.1)[0], runs_of(model={"n_layers": 1})[0], runs_of("coins")[0]]
    assert len({stack_key(each) for each in [run, *others]}) == 4
    with pytest.raises(ml.MixlensError, match="one shape"):
        Trainer([run, others[0]])


def stored(run, step):
    return read_tensors(run.folder / f"step_{step:06d}.safetensors")[0]


def with_recipe(run, **changes):
    return replace(run, recipe=run.recipe.model_copy(update=changes))


def test_runs_join_and_leave_a_stack_at_their_own_steps(tmp_path):
    shared = {"optimizer": "muon", "dropout": 0.1, "first_checkpoint": 4}
    whole, parts = (runs_of("dyck", folder=tmp_path / name, **shared) for name in "ab")
    ends, seen = [9, 6, 9], []
    for run, steps in zip(whole, ends, strict=True):
        train_stack([with_recipe(run, steps=steps)], seen.append)
    train_stack([with_recipe(run, steps=3) for run in parts[:2]], seen.append)
    train_stack([with_recipe(parts[0], steps=7)], seen.append)
    seen.clear()
    runs = [with_recipe(run, steps=steps) for run, steps in zip(parts, ends, strict=True)]
    assert train_stack(runs, seen.append) == [None] * 3
    assert seen == sorted(seen)
    for a, b, steps in zip(whole, parts, ends, strict=True):
        assert_same_weights(stored(a, steps), stored(b, steps), atol=1e-4)
        assert ml.open_series(b.folder).status == "finished"
        assert ml.open_series(b.folder).steps[-1] == steps


def test_a_run_that_diverges_or_is_refused_fails_alone(tmp_path):
    good, wild, refused = runs_of(folder=tmp_path, steps=12, optimizer="muon")
    refused.folder.mkdir()
    (refused.folder / "notes.txt").write_text("mine")
    errors = train_stack([with_recipe(wild, lr=1e30), good, refused], lambda step: None)
    assert isinstance(errors[0], ml.DivergedError)
    assert errors[1] is None
    assert "holds other files" in str(errors[2])
    record = json.loads((wild.folder / "run.json").read_text())
    assert (record["status"], record["stack"]) == ("failed", 2)
    assert f"diverged at step {record['step']}" in str(errors[0])
    assert_same_weights(stored(good, 12), trained([good], 12)[1][0], atol=1e-4)


def test_a_stack_gives_its_memory_back_while_its_errors_are_kept(monkeypatch, tmp_path):
    def watched(runs):
        trainers.add(trainer := Trainer(runs))
        return trainer

    def refuses():
        raise RuntimeError("captures_underway.empty() INTERNAL ASSERT FAILED")

    trainers = weakref.WeakSet()
    monkeypatch.setattr(loop, "Trainer", watched)
    gc.disable()
    try:
        wild = with_recipe(runs_of(folder=tmp_path, steps=12)[0], lr=1e30)
        errors = train_stack([wild], lambda step: None)
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.cuda, "empty_cache", refuses)
        trainer_module.free_gpu_memory()
    finally:
        gc.enable()
    assert isinstance(errors[0], ml.DivergedError)
    assert not trainers


def test_divergence_keeps_its_step_when_it_is_asked_for_later():
    runs = [with_recipe(runs_of()[0], lr=1e30), runs_of()[1]]
    trainer = Trainer(runs)
    finite = [bool(trainer.step(step)[0].isfinite()) for step in range(1, 9)]
    assert trainer.diverged(8, weights=True) == [finite.index(False) + 1, 0]


def traced(function, device):
    """As a CUDA graph does, this fixes every Python value and refuses to read a tensor's."""
    function()
    return make_fx(function)()


@pytest.mark.parametrize("task", ["markov", "dyck"])
def test_a_replayed_step_is_the_plain_step(monkeypatch, task):
    monkeypatch.setenv("MIXLENS_NATIVE", "0")
    runs = runs_of(task, {"n_layers": 1}, optimizer="muon", stream="device", dropout=0.2)
    expected = trained(runs)
    monkeypatch.setitem(trainer_module._RECORDERS, "cpu", traced)
    trainer = Trainer(runs)
    losses = [trainer.step(1)]
    monkeypatch.delattr(trainer_module, "FusedPass")  # from here on only the recording can run
    losses += [trainer.step(step) for step in (2, 3, 4)]
    assert_same_training((torch.stack(losses), [trainer.tensors(i) for i in range(3)]), expected)


def test_a_failed_capture_falls_back_to_the_plain_step(monkeypatch):
    def fails(function, device):
        function()
        raise RuntimeError("operation not permitted when stream is capturing")

    expected = trained(runs_of())
    monkeypatch.setitem(trainer_module._RECORDERS, "cpu", fails)
    with pytest.warns(ml.MixlensWarning, match="could not be captured.*not permitted"):
        assert_same_training(trained(runs_of()), expected)


@pytest.mark.parametrize("task", TASKS)
def test_a_step_never_waits_for_the_device(monkeypatch, task):
    """Tensors on `meta` have no values, so reading one or mixing in the CPU's fails."""
    monkeypatch.setattr(trainer_module, "require_device", lambda name: torch.device("meta"))
    monkeypatch.setitem(trainer_module._RECORDERS, "meta", lambda function, device: function)
    runs = runs_of(task, {"n_layers": 1}, optimizer="muon", stream="device", dropout=0.1)
    losses = Trainer(runs).step(1)
    assert (losses.device.type, losses.shape) == ("meta", (3,))


def test_bfloat16_follows_float32_and_keeps_float32_weights():
    (exact, _), (rounded, weights) = (trained(runs_of(precision=p)) for p in ("tf32", "bfloat16"))
    assert 0 < (exact - rounded).abs().max() < 0.01
    assert weights[0]["embed.W_E"].dtype == torch.float32


def test_a_run_in_float32_ignores_the_users_tf32_and_autocast(tmp_path):
    task, seen = ml.MarkovMixture(2, 3, length=8), []
    plain = ml.train(task, tmp_path / "plain", steps=2).load()
    torch.set_float32_matmul_precision("high")
    try:
        with torch.autocast("cpu", torch.bfloat16):
            run = ml.train(
                task,
                tmp_path / "run",
                steps=2,
                progress=lambda _: seen.append(torch.get_float32_matmul_precision()),
            )
        assert (set(seen), torch.get_float32_matmul_precision()) == ({"highest"}, "high")
    finally:
        torch.set_float32_matmul_precision("highest")
    assert run.load().W_in.equal(plain.W_in)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_step_compiles_as_one_graph(monkeypatch, backend):
    shared = {"stream": "device", "dropout": 0.2}
    expected = trained(runs_of("dyck", {"n_layers": 1}, **shared))
    monkeypatch.setattr(torch, "compile", partial(torch.compile, fullgraph=True, backend=backend))
    trainer = Trainer(runs_of("dyck", {"n_layers": 1}, compile=True, **shared))
    losses = [trainer.step(1)]
    with torch._dynamo.config.patch(error_on_recompile=True):
        losses += [trainer.step(step) for step in (2, 3, 4)]
    assert trainer._compiled is not None
    assert_same_training((torch.stack(losses), [trainer.tensors(i) for i in range(3)]), expected)


def test_more_shapes_are_compiled_than_torch_allows_a_function():
    graphs = []

    def counted(graph, inputs):
        graphs.append(graph)
        return graph

    def double(x):
        return 2 * x

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "compile", partial(torch.compile, backend=counted))
        for size in range(1, 13):
            trainer_module._compile(double)(torch.ones(size))
    assert len(graphs) == 12


@pytest.mark.parametrize("capturing", [False, True])
def test_memory_and_capture_are_not_blamed_on_compilation(monkeypatch, capturing):
    error = RuntimeError("stream is capturing") if capturing else torch.OutOfMemoryError("memory")

    def fails(*arguments):
        raise error

    monkeypatch.setattr(torch, "compile", lambda function, **options: fails)
    monkeypatch.setattr(trainer_module, "is_capturing", lambda device: capturing)
    with pytest.raises(RuntimeError, match=str(error)):
        trained(runs_of(compile=True))


@pytest.mark.parametrize("error", [RuntimeError, AssertionError])
def test_a_failed_compilation_falls_back_to_the_plain_step(monkeypatch, error):
    def fails(*arguments):
        raise error("no working C++ compiler")

    monkeypatch.setattr(torch, "compile", lambda function, **options: fails)
    with pytest.warns(ml.MixlensWarning, match="could not be compiled.*no working C"):
        assert_same_training(trained(runs_of(compile=True)), trained(runs_of()))
    with pytest.raises(ml.MixlensError, match='set stream = "device"'):
        ml.TrainConfig(compile=True, dropout=0.1)


def test_computed_dropout_has_its_rate_and_independent_masks():
    dropout = Dropout(runs_of(stream="device", dropout=0.25), torch.device("cpu"))
    piece, ones = Piece(None, None, None, torch.arange(50)[None], []), torch.ones(150, 12, 8)
    sites = Site("attn_out", 0), Site("mlp_out", 0)
    edits = [dropout.edits(piece, torch.tensor(step)) for step in (1, 2)]
    masks = torch.cat([own[site](ones).view(3, -1) for own in edits for site in sites])
    assert masks.unique().tolist() == pytest.approx([0, 4 / 3])
    assert (masks == 0).float().mean().item() == pytest.approx(0.25, abs=0.01)
    assert (masks.corrcoef() - torch.eye(12)).abs().max() < 0.06


@given(st.integers(0, 2**63 - 1), st.integers(0, 2**62))
def test_counters_are_splitmix64(key, counter):
    x = (key + (counter + 1) * 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    assert int(bits(key, torch.tensor(counter))) % 2**64 == x ^ x >> 31


@pytest.mark.gpu
@pytest.mark.filterwarnings("error::mixlens.MixlensWarning")
@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("task", TASKS)
def test_a_captured_stack_follows_the_cpu(task, compile):
    shared = {"optimizer": "muon", "stream": "device", "dropout": 0.1}
    shared["during"] = [
        {"knockout": "0.1", "ablation": "noise"},
        {"clamp": "1.0", "pattern": "uniform"},
    ]
    losses, _ = trained(runs_of(task, device="cuda", compile=compile, **shared))
    torch.testing.assert_close(losses.cpu(), trained(runs_of(task, **shared))[0], atol=1e-3, rtol=0)
