import pytest
import torch

import mixlens as ml
from mixlens.models.lens import config_of
from mixlens.models.transformer import Transformer
from tests.both_versions import state_dict_3


@pytest.fixture
def folder(random_model, tmp_path):
    for name, seed in {"10": 0, "20": 0, "100": 1, "final": 2}.items():
        torch.save(state_dict_3(random_model(seed, d_vocab_out=3)), tmp_path / f"{name}.pt")
    (tmp_path / "config.json").write_text('{"n_layers": 2, "d_model": 16, "act_fn": "relu"}')
    (tmp_path / "30.pt").write_text("version https://git-lfs.github.com/spec/v1\n")
    return tmp_path


def test_series(cli, folder):
    done = cli("inspect", folder, "--json")
    [record] = done.json()
    assert (done.status, done.err) == (0, "")
    assert (record["steps"], record["left_out"]) == ([10, 20, 30, 100], ["final.pt"])
    assert (record["n_layers"], record["d_vocab_out"], record["task"]) == (2, 3, None)
    assert record["problems"][0] == "step 20: same weights as step 10"
    assert "30.pt is a Git LFS pointer" in record["problems"][1]
    lines = cli("inspect", folder).out.splitlines()
    assert max(len(line) for line in lines if str(folder) not in line) <= 100
    text = " ".join(map(str.strip, lines))
    assert all(part in text for part in ("10, 20, 30, 100", "final.pt", "Git LFS"))


def test_one_file_with_a_config_and_a_task(cli, folder):
    (folder / "a.yaml").write_text("n_layers: 2\nd_model: 16\nact_fn: gelu\nlr: 1e-3")
    (folder / "task.toml").write_text("n_chains = 5\nn_states = 3\nlength = 8")
    flags = ["--config", folder / "a.yaml", "--task", folder / "task.toml", "--json"]
    [record] = cli("inspect", folder / "10.pt", *flags).json()
    assert (record["act_fn"], record["warnings"], record["unused_keys"]) == ("gelu", [], ["lr"])
    assert record["task"] == repr(ml.MarkovMixture(5, 3, length=8))


def test_sweep_with_a_run_that_failed(cli, tmp_path):
    ml.train(ml.MarkovMixture(2, 3, length=8), tmp_path / "n=2", steps=2, model={"d_model": 8})
    (tmp_path / "n=4").mkdir()
    good, bad = cli("inspect", tmp_path, "--json").json()
    assert (good["run"], good["steps"], good["warnings"]) == ("n=2", [0, 2], [])
    assert "n_chains=2" in good["task"]
    assert bad["status"].startswith("failed")


def test_bad_input_is_one_line_and_trust_opens_a_pickle(cli, folder, random_model):
    torch.save(Transformer(config_of(random_model())), folder / "whole.pt")
    (folder / "empty").mkdir()
    for name, message in {
        "whole.pt": "--trust",
        "30.pt": "git lfs",
        "no": "exist",
        "empty": "no checkpoint",
    }.items():
        done = cli("inspect", folder / name)
        assert (done.status, done.out, done.err.count("\n")) == (2, "", 1)
        assert message in done.err
    assert cli("inspect", folder / "whole.pt", "--trust", "--json").json()[0]["d_mlp"] == 24
