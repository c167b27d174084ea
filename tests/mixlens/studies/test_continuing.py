"""A folder that is written into again loses nothing unasked, and names no folder of this machine."""

import shutil

import pytest
import tomli_w
import torch

import mixlens as ml
from mixlens.models.loading.stored import read_tensors
from mixlens.models.training.trainer import Trainer
from mixlens.studies import running
from mixlens.studies.measuring import Measurement

STUDY = {
    "task": {"n_chains": 2, "length": 8},
    "model": {"n_layers": 1, "d_model": 8, "n_heads": 2},
    "train": {"steps": 3, "batch_size": 2, "first_checkpoint": 2, "checkpoints_per_decade": 1},
    "sweep": {"seed": [0]},
    "analyses": {"loss": {"n_sequences": 20}},
}
MIDDLE = "runs/seed=0/step_000002.safetensors"


def run(out, study=STUDY, overwrite=False, **overrides):
    options = {"jobs": 1, "progress": False, "overwrite": overwrite}
    return ml.run_study(study, out, overrides=overrides, **options)


def snapshot(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and "cache" not in path.parts)
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def forbid(monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, lambda *_, **__: pytest.fail(f"{name} was called"))


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return run(tmp_path_factory.mktemp("finished")).out


@pytest.fixture
def out(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "out")


@pytest.fixture
def no_figures(monkeypatch):
    """They take most of a tiny study's time."""
    monkeypatch.setattr("mixlens.studies.running.draw", lambda *_, **__: {})


@pytest.mark.parametrize(
    ("source", "flags", "cause"),
    [
        ("runs/seed=0", [], "another model, run or sweep"),
        (MIDDLE, [], "another model, run or sweep"),
        (".", ["--checkpoints", 1], "has 3 checkpoints, and this command analyses 1"),
        (".", ["--seed", 1], "is the study's result"),
    ],
)
def test_a_command_does_not_replace_a_studys_result(out, cli, monkeypatch, source, flags, cause):
    before = snapshot(out)
    forbid(monkeypatch, Measurement, "run")
    done = cli("loss", out / source, *flags, "--out", out)
    assert (done.status, cause in done.err, "--overwrite" in done.err) == (2, True, True)
    assert snapshot(out) == before


def test_overwriting_spares_the_users_own_files(out, cli):
    for suffix in ("png", "svg"):
        shutil.copy(out / f"figures/loss.{suffix}", out / f"figures/fig2.{suffix}")
    (out / "results/loss.notes.csv").write_text("my,notes\n")
    mine = {k: v for k, v in snapshot(out).items() if "fig2" in k or "notes" in k}
    assert cli("loss", out / MIDDLE, "--n-sequences", 20, "--out", out, "--overwrite").status == 0
    assert "step" not in ml.load_result(out / "results/loss.nc").dims
    assert mine.items() <= snapshot(out).items()
    page = ml.write_report(out).read_text()
    assert ("loss.svg" in page, "fig2" in page, "loss.notes" in page) == (True, False, False)


@pytest.mark.usefixtures("no_figures")
def test_other_options_keep_the_earlier_result(finished, tmp_path, cli):
    command = "loss", finished / "runs/seed=0", "--n-sequences", 20, "--out", tmp_path
    assert (cli(*command).status, cli(*command).status) == (0, 0)
    first = snapshot(tmp_path / "results")
    assert not (tmp_path / "earlier").exists()
    assert "earlier" in cli(*command, "--seed", 1).err
    assert snapshot(tmp_path / "earlier/1/results") == first != snapshot(tmp_path / "results")


@pytest.mark.usefixtures("no_figures")
def test_series_with_one_name_are_told_apart_by_their_weights(finished, tmp_path, cli):
    files = sorted(finished.glob("runs/*/step_*"))
    (tmp_path / "task.toml").write_text(tomli_w.dumps(STUDY["task"]))

    def analysed(folder, file, step):
        (tmp_path / folder / "checkpoints").mkdir(parents=True, exist_ok=True)
        shutil.copy(file, tmp_path / folder / f"checkpoints/{step}.safetensors")
        flags = "--task", tmp_path / "task.toml", "--n-sequences", 20, "--out", tmp_path / "out"
        return cli("loss", tmp_path / folder / "checkpoints", *flags).status

    assert analysed("a", files[0], 1) == 0
    assert analysed("b", files[1], 1) == 2
    assert analysed("a", files[1], 2) == 0


@pytest.mark.parametrize("name", ["figures/loss.svg", "report.html", "results/findings.csv"])
def test_a_changed_file_stops_a_study_before_it_trains(out, monkeypatch, name):
    (out / name).write_text("mine")
    before = snapshot(out)
    forbid(monkeypatch, Trainer, "step")
    with pytest.raises(ml.MixlensError, match="has changed since mixlens wrote it"):
        run(out, steps=4)
    assert snapshot(out) == before


def test_the_users_own_study_file_stays_as_it_is(tmp_path):
    text = "# my notes\n" + tomli_w.dumps({"format_version": 1} | STUDY | {"analyses": {}})
    (tmp_path / "study.toml").write_text(text)
    for _ in range(2):
        assert run(tmp_path, tmp_path / "study.toml").earlier is None
        assert (tmp_path / "study.toml").read_text() == text


def test_the_users_own_manifest_is_refused(tmp_path):
    (tmp_path / "sweep.toml").write_text('format_version = 1\n[[run]]\npath = "x"\nn = 1\n')
    before = snapshot(tmp_path)
    with pytest.raises(ml.MixlensError, match=r"sweep\.toml wasn't written by mixlens"):
        run(tmp_path)
    assert snapshot(tmp_path) == before


def test_the_users_own_result_and_table_are_refused(finished, tmp_path, cli):
    ml.save_result(ml.load_result(finished / "results/loss.nc"), tmp_path / "results/loss.nc")
    (tmp_path / "results/loss.csv").write_text("my table")
    before = snapshot(tmp_path)
    done = cli("loss", finished, "--out", tmp_path)
    assert (done.status, "wasn't written by mixlens" in done.err) == (2, True)
    assert snapshot(tmp_path) == before


def test_report_leaves_the_users_own_page(out, cli):
    shutil.rmtree(out / ".written")
    (out / "report.html").write_text("mine")
    assert (cli("report", out).status, (out / "report.html").read_text()) == (2, "mine")
    assert cli("report", out, "--overwrite").status == 0


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ({"lr": 0.1}, "train.lr = 0.003, not 0.1"),
        ({"n_chains": 3}, "another task"),
        ({"sweep.lr": [0.003]}, "with the axes"),
    ],
)
def test_another_study_is_refused_though_its_seeds_are_new(out, other, cause):
    before = snapshot(out)
    with pytest.raises(ml.MixlensError, match=cause):
        run(out, **other, **{"sweep.seed": [5]})
    assert snapshot(out) == before


def test_results_are_not_replaced_where_their_runs_were_deleted(out):
    shutil.rmtree(out / "runs")
    with pytest.raises(ml.MixlensError, match="another model, run or sweep"):
        run(out, lr=0.1)


@pytest.mark.usefixtures("no_figures")
def test_overwrite_gives_the_study_as_it_is_and_keeps_the_runs(out):
    done = run(out, overwrite=True, lr=0.1, **{"sweep.seed": [5]})
    assert done.sweep.axes == {"seed": [5]}
    assert (out / MIDDLE).is_file()


@pytest.mark.slow
@pytest.mark.usefixtures("no_figures")
@pytest.mark.parametrize("sweep", [{"seed": [0]}, {}])
def test_the_first_command_again_drops_nothing(tmp_path, monkeypatch, sweep):
    study = STUDY | {"sweep": sweep}
    first = run(tmp_path, study).sweep.series().path
    more = {"sweep.seed": [0, 1, 2], "analyses.kl": {"n_sequences": 20, "reference": "bayes"}}
    larger = run(tmp_path, study, steps=4, **more)
    assert larger.sweep.series(seed=0).path == first
    before = snapshot(tmp_path)
    forbid(monkeypatch, Trainer, "step")
    again = run(tmp_path, study)
    assert again.results["kl"]["kl"].shape == again.results["loss"]["loss"].shape
    assert (again.results["loss"].sizes["seed"], again.results["loss"]["step"][-1]) == (3, 4)
    assert snapshot(tmp_path) == before


@pytest.mark.usefixtures("no_figures")
def test_a_study_that_was_planned_too_long_can_be_cut(out, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(running, "_train_and_analyse", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            run(out, steps=10**9)
    assert run(out, steps=4).sweep.series().steps[-1] == 4


@pytest.mark.usefixtures("no_figures")
def test_an_edited_study_file_is_carried_out_and_left_as_it_is(out):
    text = "# mine\n" + (out / "study.toml").read_text().replace("steps = 3", "steps = 4")
    (out / "study.toml").write_text(text)
    assert run(None, out).sweep.series().steps[-1] == 4
    with pytest.raises(ml.MixlensError, match=r"study\.toml has changed"):
        run(None, out, steps=5)
    assert (out / "study.toml").read_text() == text


def test_continuing_imports_no_code_that_only_the_folder_names(out):
    extra = '[analyses.decomposition]\nextra = { mine = "no_such_module:make" }\n'
    (out / "study.toml").write_text((out / "study.toml").read_text() + extra)
    with pytest.raises(ml.MixlensError, match="names code to import"):
        run(out)


@pytest.mark.usefixtures("no_figures")
@pytest.mark.parametrize("damage", ["truncated", "flipped"])
@pytest.mark.parametrize("step", [2, 3])
def test_a_damaged_checkpoint_is_trained_again(out, finished, step, damage):
    name = f"runs/seed=0/step_00000{step}.safetensors"
    data = (out / name).read_bytes()
    (out / name).write_bytes(data[:900] if damage == "truncated" else data[:-4] + b"1234")
    assert (run(out).results["loss"]["status"] == "ok").all()
    mended, whole = (read_tensors(folder / name)[0] for folder in (out, finished))
    torch.testing.assert_close(mended, whole, rtol=0, atol=0)
    assert [file.name for file in out.glob("runs/*/earlier/*/*")] == [name.rpartition("/")[2]]


@pytest.mark.usefixtures("no_figures")
@pytest.mark.parametrize(
    ("name", "size", "cause"),
    [
        ("runs/seed=0/run.json", 200, "run.json is not valid JSON"),
        ("sweep.toml", 0, "sweep.toml is empty"),
        ("sweep.toml", 35, "sweep.toml is not valid TOML"),
    ],
)
def test_a_truncated_record_names_a_remedy_that_works(out, cli, name, size, cause):
    (out / name).write_bytes((out / name).read_bytes()[:size])
    done = cli("loss", out)
    assert (done.status, cause in done.err, "delete it and" in done.err) == (2, True, True)
    (out / name).unlink()
    weights = (out / MIDDLE).stat().st_mtime_ns
    assert (run(None, out).results["loss"]["status"] == "ok").all()
    assert (out / MIDDLE).stat().st_mtime_ns == weights


@pytest.mark.usefixtures("no_figures")
def test_a_truncated_task_file_is_written_again(out):
    whole = (file := out / "runs/seed=0/task.json").read_bytes()
    file.write_bytes(whole[:50])
    run(out)
    assert file.read_bytes() == whole


@pytest.mark.parametrize("allocate", [lambda: torch.empty(2**60), lambda: bytearray(2**60)])
def test_no_memory_left_has_a_cause_and_a_remedy(out, cli, monkeypatch, allocate):
    monkeypatch.setattr(Trainer, "step", lambda *_: allocate())
    monkeypatch.setattr(Measurement, "run", lambda *_, **__: allocate())
    for command in (["study", out, "--jobs", 1, "--set", "steps=4"], ["loss", out]):
        done = cli(*command)
        assert (done.status, "ran out of memory: give" in done.err) == (2, True)
    with pytest.raises(ml.MixlensError, match="ran out of memory: lower batch_size"):
        ml.train(ml.MarkovMixture(2, length=8), out / "more", steps=1)


@pytest.mark.slow
@pytest.mark.parametrize("table", ["train", "sweep"])
def test_no_file_names_a_folder_and_a_moved_study_continues(finished, tmp_path, cli, table):
    home = tmp_path / "Jane Doe"
    home.mkdir()
    start = str(shutil.copy(finished / MIDDLE, home / "start.safetensors"))
    study = STUDY | {"model": {}, "sweep": {"lr": [0.003, 1e30]}}
    study[table] = study[table] | {"init": start if table == "train" else [start]}
    (home / "study file.toml").write_text(tomli_w.dumps(study))
    (home / "task.toml").write_text("n_chains = 3\nlength = 8")
    done = run(home / "out", home / "study file.toml")
    assert len(done.failures) == 1
    assert run(home / "out", home / "study file.toml").sweep.points == done.sweep.points

    good, diverged = (done.sweep.series(lr=lr).path for lr in (0.003, 1e30))
    (good / "step_000002.safetensors").write_bytes(b"cut")
    (diverged / "run.json").write_text("{")
    flags = "--task", home / "task.toml", "--out", home / "command"
    assert "failed" in cli("loss", home / "out", *flags).err
    assert cli("report", home / "command").status == 0
    written = [path for folder in ("out", "command") for path in (home / folder).rglob("*")]
    for path in (path for path in written if path.is_file()):
        assert b"Doe" not in path.read_bytes(), path
        assert tmp_path.name.encode() not in path.read_bytes(), path

    (diverged / "run.json").unlink()
    moved = (home / "out").rename(tmp_path / "moved")
    shutil.rmtree(home)
    assert run(None, moved, steps=4).sweep.series(lr=0.003).steps == [0, 2, 3, 4]


def test_a_study_runs_in_a_relative_folder(finished, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run("out").results["loss"].equals(ml.load_result(finished / "results/loss.nc"))
