import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mixlens as ml
from mixlens.interp.analyses.behaviour import behaviour, information_sharing, sharing_bound
from mixlens.tasks.dyck.mixture import DyckMixture

COINS = ml.CoinMixture(min_flips=30, max_flips=60)
CHAINS = ml.MarkovMixture(2, 4, length=32)
DYCK = DyckMixture(max_brackets=16)


@pytest.mark.parametrize(
    ("task", "predictor", "verdict"),
    [
        (COINS, COINS.bayes, "extrapolated Bayes"),
        (COINS, COINS.tempered(30), "reweighted components"),
        (COINS, COINS.mechanisms()["generalist"], "generalist"),
        (CHAINS, CHAINS.bayes, "extrapolated Bayes"),
        (CHAINS, CHAINS.mechanisms()["ULBA"], "reweighted components"),
        (CHAINS, CHAINS.mechanisms()["BICL"], "generalist"),
        (CHAINS, CHAINS.mechanisms()["UICL"], "none"),
        (DYCK, DYCK.mechanisms()["generalist"], "generalist"),
        (DYCK.with_noise("uninformative"), DYCK.generalized(), "extrapolated Bayes"),
        (DYCK.with_noise("uninformative"), DYCK.mechanisms()["vote"], "reweighted components"),
    ],
)
def test_each_mechanism_shows_its_own_behaviour(task, predictor, verdict):
    assert behaviour(predictor, task, n_sequences=40)["verdict"] == verdict


def test_the_best_reweighting_of_coins_is_the_nearest_bias():
    logits = torch.tensor([0, 0, 0, 0.1, 0.9]).log()
    result = behaviour(lambda tokens: logits.expand(*tokens.shape, -1), COINS, n_sequences=5)
    exact = 0.9 * math.log(0.9 / 0.6) + 0.1 * math.log(0.1 / 0.4)
    assert result["distance"].sel(behaviour="reweighted components") == pytest.approx(
        exact, abs=2e-3
    )
    assert result["in_support"] == 1
    assert "id_distance is past" in result["warnings"].item()


def test_bayes_is_undefined_outside_the_support():
    data = DYCK.from_text(["([{", "([", "()", "{}[]"])
    result = behaviour(DYCK.mechanisms()["vote"], DYCK, data=data, n_sequences=5)
    assert result["in_support"] == 0.75
    assert result["distance"].isnull().values.tolist() == [True, False, False]
    assert "undefined" in result["warnings"].item()


def test_many_components_make_the_reweighting_vacuous():
    task = ml.MarkovMixture(64, 3, length=12)
    assert "can pass for" in behaviour(task.bayes, task, n_sequences=10)["warnings"].item()


def test_table_1():
    test = [1 / 3, 0, 1 / 3, 1 / 3]
    first = [[0.495, 0.495, 0.005, 0.005], [0.005, 0.005, 0.495, 0.495]]
    # The paper's last row sums to 0.995.
    second = [[0.6, 0.1, 0.1, 0.2], np.array([0.004, 0.001, 0.495, 0.495]) / 0.995]
    found = [sharing_bound(test, rows) for rows in (first, second)]
    for rows, bound in zip((first, second), found, strict=True):
        each = [sum(math.log(1 / 3 / row[i]) for i in (0, 2, 3)) / 3 for row in rows]
        mixed = sum(math.log(2 / 3 / (rows[0][i] + rows[1][i])) for i in (0, 2, 3)) / 3
        assert bound == pytest.approx((mixed, np.mean(each), min(each), np.mean(each) - min(each)))
    assert found[0].kl == pytest.approx(math.log(4 / 3))
    assert found[1].kl < found[0].kl
    assert found[1].sharing < found[0].sharing


@given(st.integers(0, 10**6), st.integers(1, 5))
def test_the_bound_holds_and_is_tight_when_all_is_shared(seed, n):
    rng = np.random.default_rng(seed)
    (test, *rows), weights = rng.dirichlet(np.ones(4), n + 1), rng.dirichlet(np.ones(n))
    found = sharing_bound(test, rows, weights)
    assert found.kl <= found.bound + 1e-12
    same = sharing_bound(test, [rows[0]] * n, weights)
    assert (same.kl, same.sharing) == pytest.approx((same.bound, 0))


def test_an_impossible_token_gives_no_nan():
    assert sharing_bound([0.5, 0.5], [[1, 0], [0, 1]]) == (0, math.inf, math.inf, 0)
    assert sharing_bound([0.5, 0.5], [[1, 0], [0.5, 0.5]], [0, 1]) == (0, 0, 0, 0)


@pytest.mark.parametrize("task", [CHAINS, DYCK.with_noise("informative")], ids=repr)
def test_the_bound_of_a_task_is_on_its_bayes_predictor(task):
    result = information_sharing(task, n_sequences=20)
    direct = ml.kl(task.bayes, task, ood=True, n_sequences=20)["kl"].item()
    assert result["kl"] == pytest.approx(direct, abs=1e-5)
    assert (
        result["kl"] < result["bound"] == pytest.approx((result["best"] + result["sharing"]).item())
    )


def test_bad_input():
    with pytest.raises(ml.MixlensError, match="undefined"):
        information_sharing(DYCK)
    with pytest.raises(ml.MixlensError, match="generalist can't be"):
        behaviour(COINS.bayes, COINS, generalist="BICL")
    with pytest.raises(ml.MixlensError, match=r"\[component, token\]"):
        sharing_bound([0.5, 0.5], [[0.2, 0.3, 0.5]])
