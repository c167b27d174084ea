import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mixlens as ml


def stationary(matrix):
    values, vectors = np.linalg.eig(matrix.T)
    vector = vectors[:, np.argmin(abs(values - 1))].real
    return vector / vector.sum()


def by_definition(name, matrices, prior, xs):
    k, pairs = matrices.shape[-1], list(itertools.pairwise(xs))
    if name == "UICL":
        return [(xs.count(j) + 1) / (len(xs) + k) for j in range(k)]
    if name == "BICL":
        return [(pairs.count((xs[-1], j)) + 1) / (xs[:-1].count(xs[-1]) + k) for j in range(k)]
    weights = []
    for p, matrix in zip(prior, matrices, strict=True):
        pi = stationary(matrix)
        bigram = pi[xs[0]] * math.prod(matrix[a, b] for a, b in pairs)
        weights.append(p * (bigram if name == "BLBA" else math.prod(pi[x] for x in xs)))
    return np.array(weights) @ matrices[:, xs[-1]] / sum(weights)


@given(st.integers(1, 3), st.integers(2, 3), st.integers(0, 99))
def test_mechanisms_equal_enumeration(n, k, seed):
    prior = np.random.default_rng(seed).dirichlet(np.ones(n))
    task = ml.MarkovMixture(n, k, seed=seed, prior=prior)
    strings = list(itertools.product(range(k), repeat=4))
    for name, mechanism in task.mechanisms().items():
        exact = [
            [by_definition(name, task.matrices.numpy(), prior, xs[:t]) for t in range(1, 5)]
            for xs in strings
        ]
        np.testing.assert_allclose(mechanism(torch.tensor(strings)).exp(), exact, atol=1e-5)


def test_sampler_draws_strings_with_their_joint_probability():
    task = ml.MarkovMixture(2, 2, length=2, seed=3, prior=[0.3, 0.7])
    batch = task.sample(40_000)
    strings = torch.cat([batch.tokens, batch.targets[:, -1:]], dim=1)
    for a, b, c in itertools.product(range(2), repeat=3):
        chains = zip(task.prior.numpy(), task.matrices.numpy(), strict=True)
        joint = sum(p * stationary(m)[a] * m[a, b] * m[b, c] for p, m in chains)
        share = (strings == torch.tensor([a, b, c])).all(dim=1).float().mean()
        assert share == pytest.approx(joint, abs=0.01)


def test_long_contexts_keep_their_precision():
    task = ml.MarkovMixture(300, 10, length=512)
    tokens = task.sample_ood(3).tokens
    logs = task.matrices.log()[:, tokens[:, :-1], tokens[:, 1:]].sum(-1)
    weights = (logs + task.stationary.log()[:, tokens[:, 0]]).softmax(0)
    exact = torch.einsum("cb,cbj->bj", weights, task.matrices[:, tokens[:, -1]])
    np.testing.assert_allclose(task.bayes(tokens)[:, -1].exp(), exact, atol=1e-4)


def test_ood_never_redraws_the_training_matrices():
    task = ml.MarkovMixture(5, 3, seed=0)
    rows = task.sample_ood(5, seed=0).truth.exp().reshape(-1, 1, 3)
    assert (rows - task.matrices.reshape(-1, 3)).abs().amax(-1).min() > 1e-4


def test_transition_tokens_follow_the_formula():
    task = ml.MarkovMixture(2, 3, transition_tokens=True)
    states = torch.tensor([[2, 0, 1, 1]])
    assert task.encode(states).tolist() == [[2, 5, 6, 7]]
    assert torch.equal(task.decode(task.encode(states)), states)
    assert torch.equal(task.bayes(task.encode(states)), ml.MarkovMixture(2, 3).bayes(states))


def test_context_that_every_chain_rules_out_gives_no_nan():
    task = ml.MarkovMixture.from_matrices([[[0, 1], [1, 0]], [[0, 1], [0.5, 0.5]]])
    for mechanism in task.mechanisms(pseudocount=0).values():
        assert not mechanism(torch.tensor([[0, 0, 0, 1, 1]])).isnan().any()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"matrices": [[[0.5, 0.5], [0.5, 0.4]]]}, r"matrices\[0, 1\] sums to 0.9"),
        ({"matrices": [[[0.9, 0.3], [0.1, 0.7]]]}, "transpose"),
        ({"matrices": [[[1.5, -0.5], [0.5, 0.5]]]}, "between 0 and 1"),
        ({"matrices": [[[1, 0], [0, 1]]]}, "reducible.*initial"),
        ({"matrices": [[[1, 0], [1]]]}, "equal length"),
        ({"matrices": [[[0.5, 0.5]]]}, "shape"),
        ({"prior": [0.5, 0.5]}, "prior has 2 entries"),
        ({"bos": 1}, "bos is 1"),
        ({"token_ids": [3, 3]}, "repeats"),
        ({"length": 0}, "length"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ml.MixlensError, match=message):
        ml.MarkovMixture.from_matrices(**{"matrices": [[[0.5, 0.5], [0.5, 0.5]]]} | arguments)


@pytest.mark.parametrize("token", [-1, 4])
def test_mechanisms_refuse_foreign_tokens(token):
    with pytest.raises(ml.MixlensError, match=f"token {token}"):
        ml.MarkovMixture(2, 4).bayes(torch.tensor([[0, token]]))
