from dataclasses import replace

import pytest
import torch

import mixlens as ml
from mixlens.tasks.storage import load_task, save_task, task_digest
from mixlens.testing import check_task

CYCLE = [[0, 1, 0], [0, 0, 1], [1, 0, 0]]
SPARSE = [[0.5, 0.5, 0], [0, 0.2, 0.8], [0.6, 0, 0.4]]
ABSORBING = [[1, 0, 0], [0, 1, 0], [0.3, 0.3, 0.4]]
markov = ml.MarkovMixture.from_matrices

TASKS = {
    "markov": ml.MarkovMixture(8, 3, length=20),
    "markov prior": ml.MarkovMixture(2, 4, length=12, prior=[0.9, 0.1], alpha=0.3),
    "markov transitions": ml.MarkovMixture(4, 3, length=12, transition_tokens=True),
    "markov tokens": ml.MarkovMixture(4, 3, length=12, token_ids=[7, 2, 4], bos=0),
    "markov periodic": markov([CYCLE, SPARSE], length=12, ood=[ABSORBING]),
    "markov reducible": markov([ABSORBING, SPARSE], length=12, initial=[0.2, 0.2, 0.6]),
}


@pytest.mark.parametrize("name", TASKS)
def test_task_conforms(name):
    assert check_task(TASKS[name]) is None


@pytest.mark.parametrize("name", TASKS)
def test_task_survives_storage(name, tmp_path):
    save_task(TASKS[name], tmp_path / "task.json")
    loaded = load_task(tmp_path / "task.json")
    assert task_digest(loaded) == task_digest(TASKS[name])
    for sampler in ("sample", "sample_ood"):
        a, b = (getattr(task, sampler)(9, seed=3) for task in (loaded, TASKS[name]))
        assert torch.equal(a.tokens, b.tokens)
        assert torch.equal(a.truth, b.truth)


class WrongTruth(ml.MarkovMixture):
    def sample(self, n, *, seed=0):
        batch = super().sample(n, seed=seed)
        return replace(batch, truth=(batch.truth * 1.2).log_softmax(-1))


class Peeking(ml.MarkovMixture):
    def mechanisms(self):
        return {"peek": lambda tokens: self.bayes(tokens).flip(1)}


class Unnormalised(ml.MarkovMixture):
    def mechanisms(self):
        return {"raw": lambda tokens: self.bayes(tokens) + 1}


class Unseeded(ml.MarkovMixture):
    def sample(self, n, *, seed=0):
        return super().sample(n, seed=int(torch.randint(10**9, ())))


@pytest.mark.parametrize(
    ("cls", "complaint"),
    [
        (WrongTruth, "sampler disagrees"),
        (Peeking, "peek looks ahead"),
        (Unnormalised, "raw isn't normalised"),
        (Unseeded, "same seed"),
    ],
)
def test_suite_catches_planted_faults(cls, complaint):
    with pytest.raises(ml.MixlensError, match=complaint):
        check_task(cls(4, 3, length=20))
