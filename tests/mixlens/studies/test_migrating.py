"""A study that was stored with the table `[analyses.swaps]` opens and continues."""

import shutil

import pytest

import mixlens as ml
from tests.planning import plan_study


def test_the_table_becomes_an_interchange_at_its_layer():
    swaps = {"layer": 0, "n_for_vectors": 20, "n_sequences": 30, "only": {"step": "last"}}
    comparison = {"of": "swaps", "axis": "n_chains", "variables": ["kl"], "only": {"row": ["B"]}}
    study = {"task": {"length": 8}, "sweep": {"n_chains": [2, 3], "seed": [0, 1]}}
    planned = plan_study(study | {"analyses": {"swaps": swaps, "comparison": comparison}})
    (new,) = planned.analyses.values()
    assert (new.options["after"], new.options["n_sequences"]) == ("0.*", 30)
    assert (new.only, planned.comparison["of"]) == ({"step": ["last"]}, "interchange")


@pytest.mark.slow
def test_a_stored_study_continues_and_keeps_its_result(cli, root, tmp_path):
    shutil.unpack_archive(root / "tests/fixtures/studies/markov-with-swaps.zip", tmp_path)
    old = ml.load_result(tmp_path / "results/swaps.nc")
    assert "kl" in ml.summary(old).text
    assert cli("report", tmp_path).status == 0
    assert cli("study", tmp_path, "--out", tmp_path, "--set", "train.steps=4").status == 0
    assert ml.load_result(tmp_path / "results/swaps.nc").identical(old)
    assert ml.load_result(tmp_path / "results/interchange.nc")["step"].values.tolist() == [4]
    assert "[analyses.interchange]" in (tmp_path / "study.toml").read_text()
    assert "not among the study" in (tmp_path / "report.html").read_text(encoding="utf-8")
