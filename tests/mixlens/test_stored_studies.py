"""Folders that earlier releases' studies wrote open whole, and continue without training again.

The fixtures are built-in studies, shrunk to seconds. Never write one again: add the next release's.
"""

import shutil
from pathlib import Path

import pytest
import xarray as xr

import mixlens as ml

FIXTURES = Path(__file__).resolve().parent.parent / "fixtures"
STEPS = {"markov-full": 40, "coins": 40, "dyck": 300}
WRITERS_FOLDER = "/home/writer"


def unpacked(name, tmp_path):
    shutil.unpack_archive(FIXTURES / "v1" / "studies" / f"{name}.zip", tmp_path / name)
    return tmp_path / name


def checkpoints(folder):
    paths = list(folder.glob("runs/*/step_*.safetensors"))
    assert paths
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in paths}


def contents(folder):
    return {path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", STEPS)
def test_stored_runs_and_results_open(name, tmp_path):
    folder = unpacked(name, tmp_path)
    sweep = ml.open_sweep(folder)
    assert sweep.axes["seed"] == [0, 1]
    for point in sweep.points:
        series = sweep.series(**point)
        assert (series.status, series.steps[-1]) == ("finished", STEPS[name])
    files = list(folder.glob("results/*.nc"))
    for file in files:
        xr.testing.assert_equal(ml.load_result(file), xr.load_dataset(file, engine="h5netcdf"))
    assert ml.write_report(folder).read_text().count('<section id="result-') == len(files) > 2


@pytest.mark.slow
@pytest.mark.parametrize("name", STEPS)
def test_a_stored_study_continues_without_training(name, tmp_path, cli):
    folder = unpacked(name, tmp_path)
    trained, stored = checkpoints(folder), contents(folder)
    names = {file.name for file in folder.glob("results/*.nc")}
    done = cli("study", folder, "--jobs", 1)
    assert done.status == 0, done.err
    assert checkpoints(folder) == trained
    assert stored <= contents(folder)
    assert {file.name for file in folder.glob("earlier/1/results/*.nc")} == names


@pytest.mark.slow
def test_a_stored_run_is_extended_as_its_release_did_it(tmp_path, cli):
    """300 steps of Muon amplify rounding to a KL of 0.02, so no fresh run can be the reference."""
    folder = unpacked("dyck", tmp_path)
    trained = checkpoints(folder)
    assert cli("train", folder, "--jobs", 1, "--set", "steps=305").status == 0
    assert trained.items() <= checkpoints(folder).items()
    for seed in (0, 1):
        series = ml.open_sweep(folder).series(seed=seed)
        released = ml.load_checkpoint(
            FIXTURES / f"v1/studies/dyck-extended/seed={seed}.safetensors"
        )
        assert ml.kl(series.load(305), series.task, reference=released)["kl"] < 1e-6


@pytest.fixture
def with_init(tmp_path):
    """The demo from given weights, with an analysis more, and with absolute paths in its files."""
    shutil.unpack_archive(FIXTURES / "studies" / "markov-with-init.zip", tmp_path)
    return tmp_path / "markov"


def test_a_report_repeats_no_path_of_a_stored_study(with_init):
    assert WRITERS_FOLDER in (with_init / "study.toml").read_text()
    assert WRITERS_FOLDER not in ml.write_report(with_init).read_text()
    assert WRITERS_FOLDER not in str(
        ml.provenance(ml.load_result(with_init / "results/knockout.nc"))
    )


@pytest.mark.slow
def test_todays_preset_continues_a_stored_study_and_loses_nothing(with_init, tmp_path):
    study = with_init / "study.toml"
    study.write_text(study.read_text().replace(WRITERS_FOLDER, tmp_path.as_posix()))
    (with_init / "figures/knockout.svg").write_text("<svg>retouched</svg>")
    mine = shutil.copy(with_init / "figures/knockout.png", with_init / "figures/fig2.png")
    trained, stored = checkpoints(with_init), contents(with_init)
    small = {"length": 12, "n_states": 3, "steps": 20, "batch_size": 4, "sweep.n_chains": [2]}
    small |= {"checkpoints_per_decade": 1, "first_checkpoint": 10, "sweep.seed": [0]}
    small |= {"init": str(tmp_path / "start.safetensors")}
    small |= {"analyses": {"decomposition": {"n_sequences": 24}}}
    done = ml.run_study("markov", with_init, overrides=small, jobs=1, progress=False)
    assert (done.failures, list(done.results)) == ([], ["decomposition", "knockout"])
    assert ml.provenance(done.results["knockout"])["settings"]["ablation"] == "noise"
    assert checkpoints(with_init) == trained
    assert stored <= contents(with_init)
    assert Path(mine).is_file()
    kept = ml.load_result(done.earlier / "results/decomposition.nc")
    assert ml.provenance(kept)["settings"]["positions"] == "50%:"
    assert str(tmp_path) not in study.read_text()
