import itertools
import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mixlens as ml
from mixlens.tasks.storage import load_task, save_task, task_digest


@given(seed=st.integers(0, 1000), tokens=st.lists(st.integers(0, 1), min_size=1, max_size=4))
def test_filter_equals_summing_over_hidden_paths(seed, tokens):
    rng = np.random.default_rng(seed)
    moves = rng.dirichlet(np.ones(6), (2, 3)).reshape(2, 3, 2, 3).transpose(0, 2, 1, 3)
    start, prior = rng.dirichlet(np.ones(3)), np.array([0.3, 0.7])
    joint = np.zeros((2, 3))
    for process, path in itertools.product(
        range(2), itertools.product(range(3), repeat=len(tokens) + 1)
    ):
        steps = moves[process, tokens, path[:-1], path[1:]]
        joint[process, path[-1]] += prior[process] * start[path[0]] * steps.prod()
    joint /= joint.sum()
    task, prompt = ml.HiddenMarkovMixture(moves, prior, initial=start), torch.tensor([tokens])
    np.testing.assert_allclose(task.belief(prompt)[0, -1], joint.ravel(), atol=1e-6)
    following = np.einsum("pi,pxij->x", joint, moves)
    np.testing.assert_allclose(task.bayes(prompt)[0, -1].exp(), following, atol=1e-6)


def test_conforms_and_survives_storage(tmp_path):
    task = ml.HiddenMarkovMixture.mess3([0.05, 0.4], [0.85, 1.0], length=12)
    ml.testing.check_task(task)
    save_task(task, tmp_path / "task.json")
    assert task_digest(load_task(tmp_path / "task.json")) == task_digest(task)
    with pytest.raises(ml.MixlensError, match="sums to 2"):
        ml.HiddenMarkovMixture(2 * task.processes)


def test_real_mess3_series(real):
    folder, task = real / "mess3-series", ml.HiddenMarkovMixture.mess3(length=10)
    tokens, expected = (
        np.load(folder / "tokens.npy"),
        json.loads((folder / "expected.json").read_text()),
    )
    beliefs = task.belief(torch.from_numpy(tokens).long())
    np.testing.assert_allclose(beliefs, np.load(folder / "beliefs.npy"), atol=1e-6)
    assert ml.loss(task.bayes, tokens)["loss"] == pytest.approx(expected["bayes_loss"], abs=1e-4)
    series = ml.open_series(folder, folder / "config.json", task)
    published = [expected[f"{step}.pt"]["kl_bayes_model"] for step in series.steps]
    # The published figures leave out the last position, which has no next token.
    kl = ml.kl(series, tokens, reference="bayes", positions=slice(-1))["kl"]
    np.testing.assert_allclose(kl, published, rtol=5e-3)
    result = ml.probe(series, data=tokens).isel(depth=-1)
    assert result["r2"][-1] > 0.99 > result["r2"][0]
    assert (result["r2_control"] < 0.05).all()
