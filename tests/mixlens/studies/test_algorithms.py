"""What studies and commands say of the algorithms that a model runs."""

import numpy as np
import pytest

import mixlens as ml
from mixlens.interp.results import make_result


def test_a_series_is_told_in_stretches():
    names = ["uniform", "BICL", "BICL", "BLBA"]
    variables = {"algorithm": ("step", names), "answer": ("step", ["a.", "b.", "c.", "d."])}
    told, _ = ml.summary(make_result("identify", variables, {"step": [0, 10, 20, 30]})).paragraphs
    assert told.splitlines() == [
        "  step 0: uniform",
        "  steps 10 to 20: BICL",
        "  step 30: BLBA",
        "At step 30: d.",
    ]


def test_says_between_which_checkpoints_chains_are_memorised():
    variables = {
        "evidence": ("step", ["transitions"] * 4),
        "explained": ("step", [True] * 4),
        "n_memorised": ("step", [0, 1, 2, 3]),
        "distance": (("step", "component"), np.zeros((4, 4))),
        "r2": ("step", [0.9] * 4),
        "memorised": (("step", "component"), np.tri(4, k=-1, dtype=bool)[:, [2, 3, 0, 1]]),
        "memorised_from": ("component", [30, np.nan, 10, 20]),
    }
    told = ml.summary(make_result("implicit_prior", variables, {"step": [0, 10, 20, 30]})).text
    assert told.endswith("3 of 4 at step 30, of which it had learnt 1 by step 10 and 2 by step 20")


def test_uniform_and_missing_checkpoints_are_not_counted():
    reads = ["nothing", "unigram", "none of these", "bigram", ""]
    variables = {"reads": ("step", reads), "explained": ("step", [True, True, False, True, False])}
    told = ml.summary(make_result("statistics_used", variables)).text
    assert "2 of the 3 checkpoints" in told


def test_the_command_prints_the_answer_first(cli, tiny_study, tmp_path):
    run = tiny_study.sweep.series(n_chains=8).path
    flags = "--no-prior", "--statistics", "token", "--n-sequences", 40, "--checkpoints", 1
    ran = cli("identify", run, *flags, "--out", tmp_path)
    assert ran.status == 0, ran.err
    answer = ml.load_result(tmp_path / "results/identify.nc")["answer"].item()
    paragraph = ran.out.partition("\n\n")[0]
    assert paragraph.split() == f"At step 30: {answer}".split()
    assert max(map(len, paragraph.splitlines())) <= 100


@pytest.mark.slow
def test_the_demo_draws_both_diagrams_and_says_what_is_memorised(cli, tmp_path):
    settings = "train.steps=30", "task.length=16", "model.d_model=16", "sweep.n_chains=[1, 8]"
    flags = [word for setting in settings for word in ("--set", setting)]
    ran = cli("study", "markov", "--out", tmp_path, "--jobs", 1, *flags)
    assert ran.status == 0, ran.err
    report = (tmp_path / "report.html").read_text()
    assert "checkpoints that differ from the uniform" in report
    assert "of 8 at step 30" in report
    for name in ("what_is_read", "recovered_prior"):
        assert (tmp_path / "figures" / f"{name}.png").is_file()
