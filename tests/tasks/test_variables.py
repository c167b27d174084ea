"""A prompt with its own value of a variable predicts as Bayes does."""

import pytest
import torch

import mixlens as ml
from mixlens.tasks.variables import derived_variables

TASKS = [
    ml.MarkovMixture(5, 3, length=9),
    ml.MarkovMixture(5, 2, length=9, order=2, token_ids=[2, 1], bos=0),
    ml.MarkovMixture.from_matrices(
        [[[0, 1], [1, 0]], [[0.5, 0.5], [0.1, 0.9]]], [0.3, 0.7], length=9
    ),
    ml.UrnMixture(4, length=9),
    ml.HiddenMarkovMixture.mess3([0.05, 0.3], length=9),
    ml.RegressionMixture(4, n_pairs=5),
]


@pytest.mark.parametrize("task", TASKS, ids=repr)
@pytest.mark.parametrize("length", [1, 7])
def test_each_variable_gives_the_bayes_prediction(task, length):
    tokens = task.sample(6).tokens[:, :length]
    bayes = task.bayes(tokens)[:, -1, list(task.scored_tokens)]
    expected = bayes if task.kind == "regression" else bayes.exp()
    assert set(task.variables()) == {"posterior", "answer", *["belief"][: task.kind == "hmm"]}
    for variable in [*task.variables().values(), *derived_variables(task).values()]:
        predicted = variable.value(tokens).float()[:, None] @ variable.predictions(tokens).float()
        assert torch.allclose(predicted[:, 0], expected, atol=1e-5)
