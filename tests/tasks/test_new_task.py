"""A new built-in task is its own file and one entry."""

import re

import pytest

import mixlens as ml
from mixlens.tasks.storage import BUILT_IN

STUDY = """
task = { kind = "spinners", length = 8 }
model = { n_layers = 1, d_model = 16 }
train = { steps = 2 }
sweep = { n_spinners = [2] }
analyses = { loss = { n_sequences = 20 } }
"""


@pytest.fixture(autouse=True)
def spinners(root):
    """The example of the architecture page."""
    section = (root / "docs/architecture.md").read_text().partition("## Adding a task")[2]
    exec("\n".join(re.findall(r"```python\n(.*?)```", section, re.S)), {"__name__": __name__})
    yield BUILT_IN["spinners"]
    del BUILT_IN["spinners"]


def test_it_conforms(spinners):
    ml.testing.check_task(spinners(), n_sequences=200)


@pytest.mark.slow
def test_it_has_a_study_table_commands_and_a_place_in_the_report(spinners, cli, tmp_path):
    study, out = tmp_path / "study.toml", tmp_path / "out"
    study.write_text(STUDY)
    ml.run_study(study, out, jobs=1, progress=False)
    assert spinners.about in (out / "report.html").read_text(encoding="utf-8")

    (run,) = (out / "runs").iterdir()
    assert ml.open_series(run).task.to_dict() == {"n_spinners": 2, "length": 8}
    assert "SpinnerMixture" in cli("inspect", run).out
    assert cli("decompose", run, "--n-sequences", 20).status == 0


def test_its_signature_checks_the_table(cli, tmp_path):
    study = tmp_path / "study.toml"
    study.write_text(STUDY.replace("length = 8", "length = 1"))
    assert "task.length can't be 1" in cli("study", study, "--out", tmp_path / "out").err
