import numpy as np
import pytest
import scipy.optimize
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import mixlens as ml
from mixlens.interp.analyses.mechanisms import nearest_blend

TASK = ml.MarkovMixture(16, 4, length=32)


def blend(task, weights, space):
    def predictor(tokens):
        parts = [mechanism(tokens) for mechanism in task.mechanisms().values()]
        stacked = torch.stack([*parts, torch.zeros_like(parts[0]).log_softmax(-1)], dim=-1)
        w = torch.tensor(weights, dtype=torch.float32)
        return stacked @ w if space == "logit" else (stacked.exp() @ w).log()

    return predictor


@settings(max_examples=10)
@given(st.integers(0, 999), st.sampled_from(["logit", "probability"]))
def test_planted_blend_is_recovered(seed, space):
    planted = np.random.default_rng(seed).dirichlet(np.full(5, 0.5))
    result = ml.decompose(blend(TASK, planted, space), TASK, space=space, n_sequences=100)
    np.testing.assert_allclose(result["weight"], planted, atol=0.02)
    assert result["r2"] > 0.99
    assert result["fit_kl"] < 1e-3
    assert result["predicted_ood_kl"] == pytest.approx(result["ood_kl"].item(), abs=0.01)


@given(st.integers(0, 999))
def test_simplex_solver_equals_a_general_optimiser(seed):
    rng = np.random.default_rng(seed)
    x, y = rng.normal(size=(4, 9)), rng.normal(size=9)
    weights, error = nearest_blend((x @ x.T)[None], (x @ y)[None], np.array([y @ y]))
    best = scipy.optimize.minimize(
        lambda w: np.sum((w @ x - y) ** 2),
        np.full(4, 0.25),
        bounds=[(0, 1)] * 4,
        constraints={"type": "eq", "fun": lambda w: w.sum() - 1},
        tol=1e-12,
    )
    np.testing.assert_allclose(weights[0], best.x, atol=1e-4)
    assert error[0] == pytest.approx(best.fun)


@pytest.mark.parametrize("seed", range(3))
def test_untrained_model_is_uniform(seed):
    result = ml.decompose(ml.build_model(TASK, seed=seed), TASK, space="both", n_sequences=60)
    assert (result["weight"].sel(mechanism="uniform") > 0.85).all()
    assert (result["leader"] == "uniform").all()


def test_one_chain_confounds_the_retrieval_mechanisms():
    task = ml.MarkovMixture(1, 4, length=32)
    result = ml.decompose(task.bayes, task)
    assert "ULBA and BLBA can't be told apart" in result["warnings"].item()
    assert result["leader"] == "ULBA or BLBA"
    assert result["weight_low"].sel(mechanism="BLBA") == 0
    assert result["weight_high"].sel(mechanism="ULBA") == pytest.approx(1, abs=1e-3)
    assert ml.decompose(TASK.bayes, TASK)["warnings"] == ""


def test_constant_added_to_logits_changes_nothing():
    predictor = blend(TASK, [0.1, 0.5, 0.0, 0.3, 0.1], "probability")
    shifted = ml.decompose(lambda x: predictor(x) + 7.0 * x[..., None], TASK, space="both")
    plain = ml.decompose(predictor, TASK, space="both")
    for name in ("weight", "r2", "ood_kl"):
        np.testing.assert_allclose(shifted[name], plain[name], atol=1e-4)


def test_zeros_in_the_matrices_do_not_mislead():
    matrices = ml.MarkovMixture(8, 4).matrices.clone()
    matrices[:, 0, 1] = 0
    task = ml.MarkovMixture.from_matrices(matrices / matrices.sum(-1, keepdim=True), length=32)
    result = ml.decompose(blend(task, [0, 0.995, 0, 0, 0.005], "probability"), task, space="both")
    assert (result["weight"].sel(mechanism="BLBA") > 0.9).all()
    assert "depend on the floor" in result["warnings"].sel(space="logit").item()
    partial = ["sharpness", "weight_placebo"]  # NaN for absent mechanisms, and those without a pool
    assert not any(v.isnull().any() for v in result.drop_vars(partial).values())
    assert not any(v.isnull().any() for v in result[partial].sel(mechanism="BLBA").values())
    assert result["mechanism_ood_kl"].sel(mechanism="BLBA") == np.inf


def test_tempered_control_unmasks_blunted_retrieval():
    fooled = ml.decompose(TASK.tempered(4), TASK)["weight"]
    controlled = ml.decompose(TASK.tempered(4), TASK, tempered=4)["weight"]
    assert fooled.sel(mechanism="BLBA") < 0.8
    assert controlled.sel(mechanism="tempered") > 0.99


def test_unrelated_predictor_is_unexplained():
    result = ml.decompose(lambda x: 3.0 * torch.eye(4)[(x + 1) % 4], TASK)
    assert not result["explained"]
    assert "poor fit" in result["warnings"].item()


@pytest.mark.slow
def test_intervals_cover_the_large_sample_weights():
    def fit(n, seed):
        result = ml.decompose(TASK.tempered(3), TASK, n_sequences=n, seed=seed)
        return result.sel(mechanism="BLBA")

    truth = fit(4000, 99)["weight"]
    covered = [r["weight_low"] <= truth <= r["weight_high"] for r in map(fit, [80] * 20, range(20))]
    assert sum(covered) >= 16


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"space": "logits"}, "did you mean logit"),
        ({"mechanisms": ["BIC"]}, "did you mean BICL"),
        ({"positions": slice(50, 60)}, "select nothing"),
        ({"epsilon": 0.0}, "epsilon"),
        ({"task": None}, "give a task"),
        ({"model": lambda x: torch.zeros(*x.shape, 2)}, "only 2 logits"),
        ({"model": lambda x: torch.zeros(len(x), 4)}, "must map tokens"),
        ({"model": lambda x: torch.full((*x.shape, 4), torch.nan)}, "NaN"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(ml.MixlensError, match=message):
        ml.decompose(**{"model": TASK.bayes, "task": TASK, "n_sequences": 8} | options)


@pytest.mark.parametrize("rare", [1e-4, 1e-6])
def test_intervals_cover_what_the_floor_moves(rare):
    matrices, planted = ml.MarkovMixture(12, 6).matrices.clone(), [0.1, 0.45, 0.1, 0.25, 0.1]
    matrices[:, 0, 1] = rare
    task = ml.MarkovMixture.from_matrices(matrices / matrices.sum(-1, keepdim=True), length=64)
    result = ml.decompose(blend(task, planted, "logit"), task, space="logit", n_sequences=100)
    assert abs(result["weight"] - planted).max() > 0.005  # the floor does move the weights
    assert ((result["weight_low"] <= planted) & (result["weight_high"] >= planted)).all()
    moved = abs(result["weight"] - planted).max()
    assert (result["weight_high"] - result["weight_low"]).max() < moved + 0.05


@pytest.mark.parametrize("repeated", [False, True])
def test_problems_solved_together_equal_those_solved_alone(repeated):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(200, 6, 9)), rng.normal(size=(200, 9))
    if repeated:
        x[:, 1] = x[:, 0]
    problems = x @ x.swapaxes(1, 2), np.einsum("pid,pd->pi", x, y), (y**2).sum(axis=1)
    alone = [nearest_blend(*(part[[i]] for part in problems))[0][0] for i in range(200)]
    np.testing.assert_allclose(nearest_blend(*problems)[0], alone, atol=1e-3 if repeated else 1e-9)
