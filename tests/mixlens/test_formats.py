"""What an earlier release stored still opens. Never regenerate a fixture: add the next version's."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import mixlens as ml
from mixlens.tasks.task_files import open_task

VERSIONS = sorted((Path(__file__).parent.parent / "fixtures").glob("v*"))


@pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)
def test_stored_files_open_whole(folder, tmp_path):
    expected = json.loads((folder / "expected.json").read_text())
    series = ml.open_sweep(folder / "study").series()
    logits = series.load()(torch.tensor([[0, 1, 1]]))[0, -1].detach()
    np.testing.assert_allclose(logits, expected["logits"], atol=1e-6)
    stored = ml.load_result(folder / "study/results/decomposition.nc")
    np.testing.assert_allclose(stored["weight"].values.ravel(), expected["weight"])
    assert ml.provenance(stored)["analysis"] == "decompose"
    for kind in ("coins", "dyck", "hmm"):
        found = open_task(folder / f"{kind}.json").bayes(torch.tensor(expected[kind]["tokens"]))
        np.testing.assert_allclose(found.exp()[0, -1], expected[kind]["bayes"], atol=1e-6)
    copy, steps = shutil.copytree(folder / "study", tmp_path / "study"), []
    longer = ml.run_study(copy, overrides={"steps": 3, "analyses": {}}, jobs=1, progress=False)
    assert longer.sweep.series().steps == [0, 2, 3]
    run = longer.sweep.series()
    settings = json.loads((run.path / "run.json").read_text())["settings"]
    ml.train(
        run.task,
        run.path,
        model=settings["model"],
        progress=steps.append,
        steps=4,
        **settings["train"],
    )
    assert steps == [3, 4]


def test_a_later_version_is_refused(tmp_path):
    (tmp_path / "task.json").write_text('{"format_version": 99, "kind": "coins", "data": {}}')
    with pytest.raises(ml.MixlensError, match="upgrade"):
        open_task(tmp_path / "task.json")
