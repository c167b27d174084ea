import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mixlens as ml
from mixlens.testing import check_task

TASK = ml.CoinMixture()


def heads(predictor, flips):
    return predictor(torch.tensor([[0, *(3 + flip for flip in flips)]]))[0, -1].exp()[4].item()


def test_published_values():
    flips = [1] * 30 + [0] * 70
    assert heads(TASK.bayes, flips) == pytest.approx(0.123436, abs=1e-6)
    assert heads(TASK.tempered(10), flips) == pytest.approx(0.312628, abs=1e-6)


def test_bayes_loss_on_the_markov_chain():
    """Exactly, over the number of heads and the last flip."""
    chain, start = np.array([[0.7, 0.3], [0.2, 0.8]]), np.array([0.4, 0.6])
    assert -(start @ (chain * np.log(chain))).sum() == pytest.approx(0.544587, abs=1e-6)
    mass = np.zeros((101, 2))
    mass[0, 0], mass[1, 1] = start
    for _ in range(99):
        moved = mass @ chain
        mass = np.stack([moved[:, 0], np.roll(moved[:, 1], 1)], axis=1)
    p = np.array([heads(TASK.bayes, [1] * h + [0] * (100 - h)) for h in range(101)])
    nll = -((mass @ chain) * np.log(np.stack([1 - p, p], axis=1))).sum()
    assert nll == pytest.approx(0.673149, abs=2e-6)
    assert -start @ np.log([0.4, heads(TASK.bayes, [1, 0, 1, 0, 1] * 200)]) == pytest.approx(
        0.673012, abs=1e-6
    )
    result = ml.markov_test(TASK.bayes, TASK, n_sequences=4000)
    for name, exact in {"model": nll, "chain": 0.544587}.items():
        scores = result.sel(predictor=name)
        assert abs(scores["nll"] - exact) < 1.5 * (scores["nll_high"] - scores["nll"])
    np.testing.assert_allclose(result["transition"].sel(predictor="chain"), chain, atol=1e-6)


@given(
    window=st.integers(1, 6),
    tenths=st.lists(st.integers(1, 9), min_size=1, max_size=3, unique=True),
)
def test_mechanisms_match_enumeration(window, tenths):
    biases, prior = [Fraction(t, 10) for t in tenths], [Fraction(t, sum(tenths)) for t in tenths]
    task = ml.CoinMixture(list(map(float, biases)), list(map(float, prior)))

    def joint(flips):
        pairs = zip(biases, prior, strict=True)
        return sum(p * math.prod(b if flip else 1 - b for flip in flips) for b, p in pairs)

    for flips in itertools.product((0, 1), repeat=4):
        for predictor, seen in ((task.bayes, flips), (task.windowed(window), flips[-window:])):
            assert heads(predictor, flips) == pytest.approx(
                joint((*seen, 1)) / joint(seen), abs=1e-6
            )
        assert heads(task.mechanisms()["generalist"], flips) == pytest.approx((sum(flips) + 1) / 6)


@pytest.mark.parametrize("biases", [(0.1, 0.6), (0.0, 0.5, 1.0)])
def test_conforms_and_ends_each_sequence(biases):
    task = ml.CoinMixture(biases, min_flips=3, max_flips=12)
    check_task(task)
    batch = task.sample(500)
    lengths = batch.mask.sum(dim=1)
    assert set(lengths.tolist()) == set(range(4, 14))
    assert (batch.targets[torch.arange(500), lengths - 1] == 1).all()
    assert ((batch.tokens == 2) == ~batch.mask).all()


def test_decompose_and_knockout_work_unchanged(random_model):
    task = ml.CoinMixture(max_flips=30)
    parts = task.mechanisms()

    def blend(tokens):
        return (0.7 * parts["bayes"](tokens).exp() + 0.3 * parts["generalist"](tokens).exp()).log()

    weights = ml.decompose(blend, task, space="probability", n_sequences=50)["weight"]
    np.testing.assert_allclose(weights, [0.7, 0.3, 0], atol=0.01)
    model, batch = random_model(d_vocab=5), task.sample(20)
    flips = batch.targets > 2
    loss = torch.nn.functional.cross_entropy(
        model(batch.tokens)[flips][:, 3:], batch.targets[flips] - 3
    )
    assert ml.knockout(model, batch)["baseline"] == pytest.approx(loss.item(), abs=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ml.CoinMixture((0.1, 1.2)), "between 0 and 1"),
        (lambda: ml.CoinMixture((0.1, 0.1)), "repeats"),
        (lambda: ml.CoinMixture(prior=[0.5, 0.6]), "sums to 1.1"),
        (lambda: heads(ml.CoinMixture((0.0, 1.0)).bayes, [0, 1]), "undefined"),
        (lambda: TASK.bayes(torch.tensor([[0, 9]])), "token 9"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ml.MixlensError, match=message):
        call()
