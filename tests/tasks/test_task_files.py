"""Task files in which a setting would be lost are refused."""

import pytest

import mixlens as ml
from mixlens.tasks.task_files import open_task


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        ("# n_chains = 4\n", "is empty"),
        ("length = 8\n[task]\nn_chains = 4", "length outside its table"),
        ("[task]\nlength = 8\n[sweep]\nn_chains = [2, 4]", "depends on its sweep"),
        ("[task]\nlength = 8\n[sweep.size]\nfew = { task.n_chains = 2 }", "depends on its sweep"),
        ('extends = "markov"\n[task]\nlength = 8', "study that it extends"),
    ],
)
def test_settings_that_would_be_lost(tmp_path, text, cause):
    (tmp_path / "task.toml").write_text(text)
    with pytest.raises(ml.MixlensError, match=cause):
        open_task(tmp_path / "task.toml")


def test_a_study_with_one_task(tmp_path):
    (tmp_path / "study.toml").write_text("[task]\nlength = 8\n[sweep]\nseed = [0, 1]")
    assert open_task(tmp_path / "study.toml").length == 8
