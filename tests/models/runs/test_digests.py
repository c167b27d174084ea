"""A run's files are checked against its record, and a task that replaces its own is named."""

import shutil

import numpy as np
import pytest
import torch

import mixlens as ml
from mixlens.models.loading.stored import read_tensors, write_tensors
from mixlens.tasks.storage import load_task, save_task, stored_digest, task_digest

pytestmark = pytest.mark.filterwarnings("error::mixlens.errors.MixlensWarning")

TASK, OTHER = ml.MarkovMixture(2, 3, length=8), ml.MarkovMixture(5, 3, length=8)
SETTINGS = {"model": {"n_layers": 1, "d_model": 8}, "steps": 13}
MIDDLE = "step_000010.safetensors"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    ml.train(TASK, folder / "own", **SETTINGS)
    ml.train(OTHER, folder / "task", **SETTINGS)
    ml.train(TASK, folder / "seed", seed=1, **SETTINGS)
    return folder


@pytest.fixture
def run(runs, tmp_path):
    return shutil.copytree(runs / "own", tmp_path / "run")


def problems(cli, path):
    return " ".join(p for run in cli("inspect", path, "--json").json() for p in run["problems"])


@pytest.mark.parametrize(
    "task", [TASK, ml.CoinMixture(), ml.DyckMixture(), ml.HiddenMarkovMixture.mess3()]
)
def test_a_stored_task_keeps_its_digest(tmp_path, task):
    save_task(task, file := tmp_path / "task.json")
    assert task_digest(task) == stored_digest(file) == task_digest(load_task(file))


def test_another_runs_task(runs, run, cli):
    assert not problems(cli, run)
    shutil.copy(runs / "task/task.json", run)
    assert "task.json is not the task that this run was trained on" in problems(cli, run)
    for path in (run, run / MIDDLE):
        done = cli("decompose", path)
        assert (done.status, "task.json is not the task" in done.err) == (2, True)
    with pytest.warns(ml.MixlensWarning, match="task.json is not the task"):
        assert ml.open_series(run, task=TASK).task is TASK


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (f"task/{MIDDLE}", "another run, which has task.digest"),
        (f"seed/{MIDDLE}", "another run, which has train.seed = 1, not 0"),
        ("own/step_000013.safetensors", "holds step 13, not step 10"),
        (None, "damaged or was edited"),
    ],
)
def test_another_checkpoint(runs, run, cli, source, cause):
    if source:
        shutil.copy(runs / source, run / MIDDLE)
    else:
        data = bytearray((run / MIDDLE).read_bytes())
        data[-100] ^= 1
        (run / MIDDLE).write_bytes(data)
    assert cause in problems(cli, run)
    with pytest.warns(ml.MixlensWarning, match=cause):
        result = ml.loss(ml.open_series(run), n_sequences=50)
    assert np.isnan(result["loss"].values).tolist() == [False, True, False]
    assert cause in result["status"].sel(step=10).item()
    assert cause in cli("decompose", run / MIDDLE).err
    bad = (run / MIDDLE).read_bytes()
    with pytest.warns(ml.MixlensWarning, match=f"starts again from step 0.*{MIDDLE}"):
        mended = ml.train(TASK, run, **SETTINGS).load(10)
    assert torch.equal(mended.W_E, ml.load_checkpoint(runs / "own" / MIDDLE).W_E)
    assert (run / "earlier/1" / MIDDLE).read_bytes() == bad


def test_runs_of_the_first_release(root, cli, tmp_path):
    fixtures = shutil.copytree(root / "tests/fixtures/v1", tmp_path / "v1")
    run, other = (fixtures / f"sweeps/markov/n_chains={n},seed=0" for n in (2, 16))
    assert not problems(cli, run)
    shutil.copy(other / "step_000020.safetensors", run)
    assert "step 20: " in problems(cli, run)
    shutil.copy(other / "task.json", run)
    assert "task.json is not the task" in problems(cli, run)


def test_a_checkpoint_that_differs_from_the_resume_file(runs, run):
    shutil.copy(runs / "seed/resume.safetensors", run)
    with pytest.warns(ml.MixlensWarning, match="step 13 and resume.safetensors have different"):
        ml.open_series(run)


@pytest.mark.parametrize("source", ["seed", "task", None])
def test_an_unfit_resume_file(runs, run, tmp_path, source):
    if source:
        shutil.copy(runs / source / "resume.safetensors", run)
    else:
        (run / "resume.safetensors").write_bytes((run / "resume.safetensors").read_bytes()[:900])
    with pytest.warns(ml.MixlensWarning, match="starts again from step 0.*resume.safetensors"):
        ml.train(TASK, run, **SETTINGS | {"steps": 15})
    ml.train(TASK, tmp_path / "whole", **SETTINGS | {"steps": 15})
    ends = (read_tensors(path / "step_000015.safetensors")[0] for path in (run, tmp_path / "whole"))
    torch.testing.assert_close(*ends, rtol=0, atol=0)


def test_a_resume_file_that_lacks_a_tensor(run, tmp_path):
    state, header = read_tensors(run / "resume.safetensors")
    del state["weight/unembed.W_U"]
    write_tensors(run / "resume.safetensors", state, step=header["step"])
    with pytest.warns(ml.MixlensWarning, match="starts again from step 0.*is damaged"):
        ml.train(TASK, run, **SETTINGS | {"steps": 15})
    ml.train(TASK, tmp_path / "whole", **SETTINGS | {"steps": 15})
    ends = (read_tensors(path / "step_000015.safetensors")[0] for path in (run, tmp_path / "whole"))
    torch.testing.assert_close(*ends, rtol=0, atol=0)


def test_a_given_task_that_is_not_the_runs_own(run, cli, tmp_path):
    (tmp_path / "task.toml").write_text("n_chains = 5\nn_states = 3\nlength = 8")
    # The second time, the results come from the cache.
    for path in (run, run, run / MIDDLE):
        done = cli("decompose", path, "--task", tmp_path / "task.toml", "--n-sequences", 50)
        [line] = [line for line in done.err.splitlines() if "the given task" in line]
        assert repr(OTHER) in line
        assert repr(TASK) in line
    series = ml.open_series(run)
    for source in (series, series.load(), ml.load_checkpoint(run / MIDDLE)):
        assert "task" not in str(ml.loss(source, TASK, n_sequences=50)["warnings"].values)
        with pytest.warns(ml.MixlensWarning, match="the given task"):
            result = ml.loss(source, OTHER, n_sequences=50)
        assert "the given task" in str(result["warnings"].values)


def test_a_run_in_another_runs_place_of_a_study(runs, tmp_path):
    shutil.copytree(runs / "seed", tmp_path / "seed=0")
    (tmp_path / "study.toml").touch()
    with pytest.raises(ml.MixlensError, match="seed = 1, but the study lists it as seed = 0"):
        ml.open_sweep(tmp_path).series()
