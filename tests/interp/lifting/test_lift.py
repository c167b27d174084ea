import os
import shutil

import numpy as np
import pytest
import xarray as xr

import mixlens as ml
from mixlens.interp.lift import lift

SMALL = {"d_model": 8, "n_heads": 2}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Three of four combinations, with different steps."""
    folder = tmp_path_factory.mktemp("sweep")
    for n, seed, steps in [(2, 0, 3), (10, 0, 5), (10, 1, 5)]:
        task = ml.MarkovMixture(n, 3, length=8)
        ml.train(task, folder / f"n={n}" / f"seed={seed}", steps=steps, seed=seed, model=SMALL)
    return folder


def test_sweep_equals_one_checkpoint_at_a_time(folder):
    sweep = ml.open_sweep(folder)
    result = ml.phase_diagram(sweep, n_sequences=20)
    assert result["weight"].dims == ("n", "seed", "step", "mechanism")
    assert result["n"].values.tolist() == [2, 10]
    for point in sweep.points:
        series = sweep.series(**point)
        for step in series.steps:
            alone = ml.decompose(series.load(step), series.task, n_sequences=20)
            np.testing.assert_array_equal(result["weight"].sel(**point, step=step), alone["weight"])
    assert result["weight"].sel(n=2, seed=0, step=5).isnull().all()
    assert result["status"].sel(n=2).values.tolist() == [["ok", "ok", "missing"], ["missing"] * 3]
    assert len(ml.plots.phase_diagram(result).collections) >= 2


def test_damaged_files_and_runs_are_named_and_the_rest_is_used(folder, tmp_path):
    shutil.copytree(folder, tmp_path / "copy")
    file = tmp_path / "copy/n=10/seed=1/step_000005.safetensors"
    file.write_bytes(file.read_bytes()[:500])
    for file in (tmp_path / "copy/n=2/seed=0").iterdir():
        file.unlink()
    result = ml.loss(ml.open_sweep(tmp_path / "copy"), n_sequences=10)
    assert "step_000005" in result["status"].sel(n=10, seed=1, step=5).item()
    assert result["run_status"].sel(n=2, seed=0).item().startswith("failed")
    assert result["loss"].count() == 3


def test_result_survives_saving_with_its_provenance(folder, tmp_path):
    result = ml.decompose(
        ml.open_sweep(folder), space="both", positions=slice(4, None), n_sequences=9
    )
    ml.save_result(result, tmp_path / "result.nc")
    xr.testing.assert_identical(ml.load_result(tmp_path / "result.nc"), result)
    settings = ml.provenance(result)["settings"]
    assert (settings["positions"], settings["n_sequences"]) == ("4:", 9)


@pytest.mark.slow
def test_local_jobs_change_no_number(tiny_study):
    alone = ml.loss(tiny_study.sweep, n_sequences=9)
    with ml.computing(jobs=2):
        shared = ml.loss(tiny_study.sweep, n_sequences=9)
        elsewhere = lift(tiny_study.sweep, lambda _: lambda _: xr.Dataset({"pid": os.getpid()}))
    xr.testing.assert_allclose(shared, alone)
    assert os.getpid() not in elsewhere["pid"]
