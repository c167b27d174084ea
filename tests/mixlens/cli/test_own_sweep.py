"""A sweep that a user's own code trained and saved, with a task for each run."""

import pytest

import mixlens as ml

MINE = """
import mixlens as ml

def make_task(n):
    return ml.MarkovMixture(n, 3, length=12)

def load_model(path):
    return make_task(int(path.read_text())).bayes
"""


@pytest.fixture
def mine(tmp_path, monkeypatch):
    for n in (2, 9):
        (folder := tmp_path / "runs" / f"n={n},seed=0").mkdir(parents=True)
        (folder / "100.pt").write_text(str(n))
    (tmp_path / "own_sweep_code.py").write_text(MINE)
    monkeypatch.chdir(tmp_path)
    exec(MINE, names := {})
    return names["make_task"], names["load_model"]


def test_each_run_is_analysed_on_its_own_task(mine):
    make_task, loader = mine
    for task in (make_task, lambda n, seed: make_task(n), lambda **axes: make_task(axes["n"])):
        sweep = ml.open_sweep("runs", task=task, loader=loader)
        assert abs(ml.kl(sweep, reference="bayes", n_sequences=20)["kl"]).max() < 1e-6
    with pytest.raises(ml.MixlensError, match="'size', but the axes are: n, seed"):
        ml.open_sweep("runs", task=lambda size: make_task(size), loader=loader).series(n=2)


def test_a_function_gets_true_false_and_none_as_themselves(mine, tmp_path):
    make_task, loader = mine
    (tmp_path / "runs/n=2,seed=0").rename(tmp_path / "runs/many=False,cap=None")
    (tmp_path / "runs/n=9,seed=0").rename(tmp_path / "runs/many=True,cap=None")
    task = lambda many, cap: make_task(cap or (9 if many else 2))  # noqa: E731
    sweep = ml.open_sweep("runs", task=task, loader=loader)
    assert [sweep.series(**point).task.n_chains for point in sweep.points] == [2, 9]


def test_one_task_for_runs_that_may_differ_in_it_is_refused(mine, tmp_path):
    make_task, loader = mine
    with pytest.raises(ml.MixlensError, match="differ in n"):
        ml.open_sweep("runs", task=make_task(2), loader=loader)
    with pytest.raises(ml.MixlensError, match="with a parameter n"):
        ml.open_sweep("runs", task=lambda size=2, seed=0: make_task(size), loader=loader)
    with pytest.raises(ml.MixlensError, match="differ in n"):
        ml.decompose(ml.open_sweep("runs", loader=loader), make_task(2))
    for folder in (tmp_path / "runs").iterdir():
        folder.rename(folder.with_name(folder.name.replace("n=", "lr=")))
    assert len(ml.open_sweep("runs", task=make_task(2), loader=loader)) == 2


@pytest.mark.parametrize("path", ["runs", "runs/n=9,seed=0", "runs/n=9,seed=0/100.pt"])
def test_commands_take_both_functions(mine, cli, path):
    code = ["--task", "own_sweep_code:make_task", "--loader", "own_sweep_code:load_model"]
    done = cli("kl", path, *code, "--reference", "bayes", "--n-sequences", "20", "--json")
    assert max(abs(row["kl"]) for row in done.json()) < 1e-6
    assert "MarkovMixture" in cli("inspect", path, *code).out
