"""A new built-in task is its own file and one entry."""

import numpy as np
import pytest
import torch

import mixlens as ml
from mixlens.signatures import AtLeastTwo, Count
from mixlens.tasks.mixture import BuiltInMixture, Mixture
from mixlens.tasks.storage import BUILT_IN


class Spinner:
    def __init__(self, odds):
        self.odds = odds

    def sample(self, n, length, rng):
        return rng.choice(3, (n, length), p=self.odds)

    def log_probs(self, tokens):
        return torch.tensor(self.odds).log().expand(len(tokens), tokens.shape[1] + 1, -1)


class SpinnerMixture(Mixture, BuiltInMixture):
    kind = "spinners"
    stored = ("n_spinners", "length")
    component_noun = "spinner"
    about = "Each sequence is the turns of one of several spinners."

    def __init__(self, n_spinners: Count = 4, length: AtLeastTwo = 16):
        odds = np.random.default_rng(0).dirichlet(np.ones(3), n_spinners)
        spinners = {f"spinner {index}": Spinner(each) for index, each in enumerate(odds)}
        super().__init__(spinners, d_vocab=3, length=length)
        self.n_spinners = n_spinners


STUDY = """
task = { kind = "spinners", length = 8 }
model = { n_layers = 1, d_model = 16 }
train = { steps = 2 }
sweep = { n_spinners = [2] }
analyses = { loss = { n_sequences = 20 } }
"""


@pytest.fixture(autouse=True)
def one_entry(monkeypatch):
    monkeypatch.setitem(BUILT_IN, "spinners", SpinnerMixture)


def test_it_conforms():
    ml.testing.check_task(SpinnerMixture(), n_sequences=200)


def test_it_has_a_study_table_commands_and_a_place_in_the_report(cli, tmp_path):
    study, out = tmp_path / "study.toml", tmp_path / "out"
    study.write_text(STUDY)
    ml.run_study(study, out, jobs=1, progress=False)
    assert SpinnerMixture.about in (out / "report.html").read_text(encoding="utf-8")

    (run,) = (out / "runs").iterdir()
    assert ml.open_series(run).task.to_dict() == {"n_spinners": 2, "length": 8}
    assert "SpinnerMixture" in cli("inspect", run).out
    assert cli("decompose", run, "--n-sequences", 20).status == 0


def test_its_signature_checks_the_table(cli, tmp_path):
    study = tmp_path / "study.toml"
    study.write_text(STUDY.replace("length = 8", "length = 1"))
    assert "task.length can't be 1" in cli("study", study, "--out", tmp_path / "out").err
