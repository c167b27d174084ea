"""Folders of checkpoints as training scripts leave them."""

import gc
import json
import pickle
import weakref

import numpy as np
import pytest
import torch

import mixlens as ml
from mixlens.models.sweep import open_any
from tests.both_versions import state_dict_3

pytestmark = pytest.mark.filterwarnings("error::mixlens.errors.MixlensWarning")

CONFIG = {"n_layers": 1, "d_model": 16, "act_fn": "gelu"}
STEPS = [0, 6400, 64000, 915200]


@pytest.fixture(scope="module")
def marked(random_model):
    """A state dict that tells its step."""
    state = state_dict_3(random_model(n_layers=1))
    return lambda step: state | {"unembed.b_U": torch.arange(7.0) + step}


@pytest.fixture
def write(tmp_path, marked):
    def write(pattern, steps=STEPS):
        paths = [tmp_path / pattern.format(step, i=9 - i, n=i) for i, step in enumerate(steps)]
        for path, step in zip(paths, steps, strict=True):
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.save(marked(step), path)
        return paths

    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    return write


def marks(series):
    return {step: int(series.load(step).b_U[0].item()) for step in series.steps}


@pytest.mark.parametrize(
    "pattern",
    [
        *("{}.pt", "model_{}.pt", "{}/model.pt", "model.iter_{}.pt", "ckpt_step={}.pth"),
        *("checkpoints/model_{:015d}.pth", "step={}/weights.bin", "gpt2_4L_{}.pth.tar"),
        *("epoch={n}-step={}.ckpt", "seed3_{}_loss0.{i}.pt", "opt_125m_{}.pt", "model{}.PT"),
    ],
)
def test_ordered_by_number(write, tmp_path, pattern):
    write(pattern)
    series = pickle.loads(pickle.dumps(open_any(str(tmp_path))[0]))
    assert series.steps == STEPS
    assert marks(series) == {step: step for step in STEPS}
    assert series.load().cfg.act_fn == "gelu"


def test_abbreviated_numbers(write, tmp_path):
    for name, step in {"500": 500, "1.5k": 1500, "1e4": 10_000, "2M": 2_000_000}.items():
        write(f"step_{name}.pt", [step])
    assert marks(ml.open_series(tmp_path)) == {n: n for n in (500, 1500, 10_000, 2_000_000)}


def test_other_files_are_left_out_and_listed(write, tmp_path):
    write("{}.pt", [10, 20])
    for pattern in ("final.pt", "best_{}.pt", "optimizer_{}.pt"):
        write(pattern, [30])
    torch.save({"weight": torch.ones(2)}, tmp_path / "probe_40.pt")
    for step in (1, 2, 3):
        torch.save({"resid": torch.ones(2)}, tmp_path / f"acts_{step}.pt")
    with pytest.warns(ml.MixlensWarning, match="out best_30.pt, final.pt, for") as caught:
        series = ml.open_series(tmp_path)
    assert marks(series) == {10: 10, 20: 20}
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        (["a_{}.pt", "b_{}.pt"], "two series"),
        (["seed1_step{}.pt", "seed2_step{}.pt"], "several numbers change"),
        (["{}.pt", "0{}.pt"], "both step 0"),
        (["run{i}/step{}.pt"], "several runs"),
        (["model-{i}-of-9.bin"], "no checkpoints with a step"),
        (["4/{}.pt", "64/{}.pt"], "several numbers change"),
        (["model_seed{}.pt"], "no checkpoints with a step"),
    ],
)
def test_ambiguous_folders_are_refused(write, tmp_path, patterns, message):
    for pattern in patterns:
        write(pattern)
    with pytest.raises(ml.MixlensError, match=message):
        ml.open_series(tmp_path)


def test_an_epoch_that_falls_as_the_step_rises_shows_two_runs(write, tmp_path):
    write("epoch={n}-step={}.ckpt", [100, 200])
    assert ml.open_series(tmp_path).steps == [100, 200]
    write("epoch={n}-step={}.ckpt", [60, 120, 180])
    with pytest.raises(ml.MixlensError, match="several runs"):
        ml.open_series(tmp_path)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("step={}-v1.ckpt", "several runs"),
        ("step={} (copy).ckpt", "two runs"),
        ("last-v1.ckpt", "several runs"),
    ],
)
def test_a_rerun_into_the_same_folder_is_refused(write, tmp_path, name, message):
    write("step={}.ckpt", [100, 200, 300])
    write("last.ckpt", [300])
    write(name, [100])
    with pytest.raises(ml.MixlensError, match=message):
        ml.open_series(tmp_path)


def test_bad_files_are_named_and_the_rest_is_used(write, marked, tmp_path):
    paths = write("{}.pt", range(7))
    paths[1].write_bytes(paths[0].read_bytes())
    paths[2].write_bytes(paths[2].read_bytes()[:3000])
    paths[3].write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n")
    torch.save(marked(torch.nan), paths[4])
    paths[6].write_bytes(b"")
    series = ml.open_series(tmp_path, task=ml.MarkovMixture(2, 3, length=8))
    with pytest.warns(ml.MixlensWarning):
        result = ml.loss(series, n_sequences=9)
    ml.save_result(result, tmp_path / "loss.nc")
    assert str(tmp_path.parent).encode() not in (tmp_path / "loss.nc").read_bytes()
    expected = ["ok", "same weights as step 0", "2.pt is truncated", "3.pt is a Git LFS pointer"]
    expected += ["4.pt: it has NaN or infinite weights, in unembed.b_U", "ok", "6.pt is empty"]
    for status, part in zip(result["status"].values, expected, strict=True):
        assert part in status
    assert np.flatnonzero(result["loss"].notnull()).tolist() == [0, 1, 5]


def test_opening_reads_no_weights(write, tmp_path, monkeypatch):
    write("{}.pt")
    with monkeypatch.context() as patch:
        patch.setattr(torch, "load", lambda *_, **__: pytest.fail("a file was read"))
        series = ml.open_series(tmp_path)
    assert marks(series) == {step: step for step in STEPS}


def test_a_series_keeps_no_model(write):
    series = ml.open_series(write("{}.pt"))
    weights = [weakref.ref(series.load(step).W_E) for step in STEPS]
    gc.collect()  # a bridge refers to itself
    assert [weight() for weight in weights] == [None] * len(STEPS)


def test_a_few_given_fields_correct_the_config_beside(write):
    cfg = ml.open_series(write("{}.pt"), {"attention_dir": "bidirectional"}).load().cfg
    assert (cfg.act_fn, cfg.attention_dir) == ("gelu", "bidirectional")


def test_lists_and_mappings(write):
    paths = write("m_{}.pt", [100, 20])
    assert marks(ml.open_series(paths)) == {20: 20, 100: 100}
    assert marks(ml.open_series({np.int64(7): str(paths[0]), 3: paths[1]})) == {3: 20, 7: 100}
    with pytest.warns(ml.MixlensWarning, match="numbered from 0"):
        series = ml.open_series([*paths, *write("final.pt", [5])])
    assert marks(series) == {0: 100, 1: 20, 2: 5}
    for source in ([], 3, {-1: paths[0]}, {"a": paths[0]}, [paths[0].with_name("9.pt")]):
        with pytest.raises(ml.MixlensError):
            ml.open_series(source)


def test_one_file_with_many_state_dicts(marked, tmp_path):
    path, states = tmp_path / "run.pth", [marked(step) for step in (99, 199)]
    for content in (
        {"checkpoints": states, "checkpoint_epochs": [99, 199], "losses": [0.5, 0.1]},
        {"state_dicts": states, "epochs": np.array([99, 199])},
        {99: states[0], 199: states[1]},
        [{"step": 99, "model": states[0]}, {"step": 199, "model": states[1]}],
    ):
        torch.save(content, path)
        series = open_any(str(path), config=CONFIG)[0]
        assert marks(series) == {99: 99, 199: 199}
        assert len(pickle.dumps(series)) < 2000
    torch.save({"model": marked(200), "config": CONFIG, "checkpoints": states}, path)
    with pytest.warns(ml.MixlensWarning, match="numbered from 0|outside the file's list"):
        assert marks(ml.open_series(path)) == {0: 99, 1: 199}
    with pytest.raises(ml.MixlensError, match="no longer holds step 99"):
        series.load(99)


@pytest.mark.slow
def test_a_loader_cannot_drop_a_clamp_of_training(tmp_path):
    task, during = ml.MarkovMixture(2, 3, length=8), [{"clamp": "0.0", "pattern": "previous_token"}]
    ml.train(task, tmp_path, steps=1, model={"d_model": 8}, during=during)
    series = ml.open_series(tmp_path, loader=lambda path: task.bayes)
    with pytest.raises(ml.MixlensError, match="trained with the clamp"):
        series.load()
    assert series.bare().load() == task.bayes


def test_a_loader_opens_anything(tmp_path):
    task = ml.MarkovMixture(1, 3, length=8)
    np.save(tmp_path / "table_2.npy", np.zeros((3, 3)))
    np.save(tmp_path / "table_10.npy", task.matrices[0].log())
    (tmp_path / "table_11.npy").write_text("cut short")

    def loader(path):
        table = torch.from_numpy(np.load(path))
        return lambda tokens: table[tokens]

    with pytest.warns(ml.MixlensWarning, match="loader failed"):
        result = ml.loss(ml.open_series(tmp_path, None, task, loader), n_sequences=20)
    bayes = ml.loss(task.bayes, task, n_sequences=20)["loss"].item()
    np.testing.assert_allclose(result["loss"], [np.log(3), bayes, np.nan], rtol=1e-5)
    assert "loader failed on" in result["status"].sel(step=11).item()


@pytest.mark.parametrize("config", ["config.json", "train_config.json"])
def test_mess3(real, tmp_path, config):
    folder = real / "mess3-series"
    for file in folder.glob("*.pt"):
        (tmp_path / file.name).symlink_to(file)
    series = ml.open_series(tmp_path, folder / config)
    assert series.steps == [6400, 64000, 640000, 915200, 3187200, 629209600]
    expected = json.loads((folder / "expected.json").read_text())
    tokens = torch.from_numpy(np.load(folder / "tokens.npy")).long()
    with torch.no_grad():
        for step in series.steps:
            loss = series.load(step)(tokens, return_type="loss").item()
            assert loss == pytest.approx(expected[f"{step}.pt"]["loss"], abs=1e-4)
