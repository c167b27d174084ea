"""Sweeps of other people's runs, by the names of their folders or by a manifest."""

import json
import pickle
import warnings

import numpy as np
import pytest
import torch

import mixlens as ml
from mixlens.models.sweep import folder_name, open_sweep
from tests.both_versions import state_dict_3

pytestmark = pytest.mark.filterwarnings("error::mixlens.errors.MixlensWarning")

MANIFEST = """
config = "relu.json"
[[run]]
path = 'runs\\few'
task = "few.toml"
n = 2
[[run]]
path = "runs/many"
config = "gelu.yaml"
task = "many.toml"
n = "16"
"""


@pytest.mark.parametrize(
    ("name", "point"),
    [
        ("n=64/seed=0", {"n": 64, "seed": 0}),
        ("rmlp=0.25_n_chains=4", {"rmlp": 0.25, "n_chains": 4}),
        ("lr=1e-3-pos=rope-wd=-1", {"lr": 1e-3, "pos": "rope", "wd": -1}),
        ("n=4, kind=no_mlp/step=10", {"n": 4, "kind": "no_mlp"}),
        (folder_name({"a b": "x=1,y/2", "n": 3}), {"a b": "x=1,y/2", "n": 3}),
    ],
)
def test_axes_from_folder_names(tmp_path, name, point):
    (tmp_path / name).mkdir(parents=True)
    assert open_sweep(tmp_path).points == [point]


def test_manifest_with_configs_and_tasks(random_model, tmp_path):
    warnings.filterwarnings("ignore", ".*poor fit")  # the models are random
    runs = {"few": (2, "relu", [1, 5]), "many": (16, "gelu", [5, 9])}
    for name, (n, act_fn, steps) in runs.items():
        (tmp_path / "runs" / name).mkdir(parents=True)
        for step in steps:
            torch.save(state_dict_3(random_model(step)), tmp_path / f"runs/{name}/{step}.pt")
        np.save(tmp_path / f"{name}.npy", ml.MarkovMixture(n, 3).matrices)
        (tmp_path / f"{name}.toml").write_text(f'matrices = "{name}.npy"\nlength = 12')
        config = json.dumps({"n_layers": 2, "d_model": 16, "act_fn": act_fn})
        (tmp_path / {"relu": "relu.json", "gelu": "gelu.yaml"}[act_fn]).write_text(config)
    (tmp_path / "runs.toml").write_text(MANIFEST)
    sweep = pickle.loads(pickle.dumps(open_sweep(tmp_path / "runs.toml")))
    result = ml.phase_diagram(sweep, n_sequences=20)
    assert result["r2"].notnull().values.tolist() == [[True, True, False], [False, True, True]]
    for n, act_fn, _ in runs.values():
        task = ml.MarkovMixture(n, 3, length=12)
        alone = ml.decompose(random_model(5, act_fn=act_fn), task, n_sequences=20)["weight"]
        np.testing.assert_allclose(result["weight"].sel(n=n, step=5), alone, atol=1e-6)
    with pytest.warns(ml.MixlensWarning, match="given task.*n_chains=16.*trained on.*n_chains=2"):
        assert open_sweep(tmp_path / "runs.toml", task=task).series(n=2).task is task


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("n_layers = 2", "not a manifest"),
        ("confg = 'a'\n[[run]]\npath = 'a'", "did you mean config"),
        ("[[run]]\npath = 'a'\ntask = {n_chains = 2}", "task must name a file"),
        ("[[run]]\npath = 'a'\nn = nan", "axis n"),
        ("[[run]]\npath = 'a'\nn = 1\n[[run]]\npath = 'b'\nn = 1", "both have"),
        ("[[run]]\npath = 'a'\nn = 1\n[[run]]\npath = 'b'\nk = 1", "give each the same"),
    ],
)
def test_bad_manifests(tmp_path, text, message):
    (tmp_path / "sweep.toml").write_text(text)
    with pytest.raises(ml.MixlensError, match=message):
        open_sweep(tmp_path)
