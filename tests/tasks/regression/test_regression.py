"""The regression mixture against brute force."""

import numpy as np
import pytest
import scipy.stats
import torch

import mixlens as ml
from mixlens.tasks.regression import gram, moment, pairs_of
from mixlens.tasks.sampling import unchecked
from mixlens.tasks.storage import load_task, save_task, task_digest

TASK = ml.RegressionMixture(5, 2, 4, 0.3, 1)


def each_prediction(task, name):
    """The earlier x's and y's, the current x, and what the mechanism predicts."""
    tokens = task.sample_ood(3).tokens
    for row, means in zip(tokens.double().numpy(), task.mechanisms()[name](tokens), strict=True):
        x, y = row[::2, 1:], row[1::2, 0]
        yield from ((x[:t], y[:t], x[t], means[2 * t].item()) for t in range(task.n_pairs))


def test_dmmse_is_the_posterior_mean_over_the_pool():
    pool = TASK.weights.numpy()
    for xs, ys, x, predicted in each_prediction(TASK, "dMMSE"):
        densities = [scipy.stats.norm.pdf(ys, xs @ w, 0.3**0.5).prod() for w in pool]
        assert predicted == pytest.approx(np.average(pool @ x, weights=densities), abs=1e-5)


def test_ridge_is_the_posterior_mean_by_integration_over_the_gaussian_prior():
    grid = np.mgrid[-7:7:141j, -7:7:141j].reshape(2, -1).T
    prior = scipy.stats.norm.pdf(grid).prod(axis=1)
    for xs, ys, x, predicted in each_prediction(TASK, "ridge"):
        density = prior * scipy.stats.norm.pdf(ys, grid @ xs.T, 0.3**0.5).prod(axis=1)
        assert predicted == pytest.approx(np.average(grid @ x, weights=density), abs=1e-5)


def test_with_next_to_no_noise_ridge_is_least_squares_and_dmmse_finds_the_task():
    task = ml.RegressionMixture(5, 3, 6, 1e-8)
    for xs, ys, x, predicted in each_prediction(task, "ridge"):
        assert predicted == pytest.approx(x @ np.linalg.pinv(xs) @ ys, abs=1e-3)
    batch = task.sample(20)
    assert torch.allclose(task.bayes(batch.tokens)[:, 2:], batch.truth[:, 2:], atol=1e-5)


def test_the_likelihoods_count_a_pair_once_its_y_is_seen():
    tokens = TASK.sample(1).tokens
    x, y = tokens[0, ::2, 1:].double(), tokens[0, 1::2, 0]
    for position, actual in enumerate(TASK.log_likelihoods(tokens)[0]):
        seen = (position + 1) // 2
        errors = (x[:seen] @ TASK.weights.T - y[:seen, None]).square().sum(dim=0)
        assert torch.allclose(actual, errors / -0.6, atol=1e-4)


@pytest.mark.parametrize("task", [TASK, ml.RegressionMixture(1, 1, 1), ml.RegressionMixture()])
def test_it_conforms(task):
    ml.testing.check_task(task)


def test_both_samplers_draw_the_stated_distribution():
    uniforms = torch.rand(4000, TASK.n_uniforms, generator=torch.Generator().manual_seed(0))
    for batch in (TASK.sample(4000), TASK.sample_from(uniforms)):
        x, y = batch.tokens[:, ::2, 1:], batch.tokens[:, 1::2, 0]
        noise = y - (x * TASK.weights[batch.component, None]).sum(dim=-1)
        joint = torch.cat([x.flatten(1), noise / 0.3**0.5], dim=1)
        assert np.allclose(np.cov(joint.T), np.eye(12), atol=0.08)
        assert scipy.stats.kstest(joint.flatten(), "norm").pvalue > 1e-3
        assert scipy.stats.chisquare(batch.component.bincount()).pvalue > 1e-3
        assert not batch.tokens[:, ::2, 0].any()
        assert not batch.tokens[:, 1::2, 1:].any()
        assert batch.targets[:, ::2, 0].equal(y)


def test_sampling_and_bayes_never_wait_for_the_host():
    batch = TASK.sample_from(torch.empty(3, TASK.n_uniforms, device="meta"))
    with unchecked():  # as in training
        assert TASK.bayes(batch.tokens).shape == (3, 8, 1)


def test_a_larger_pool_extends_a_smaller_one_and_a_stored_task_is_the_same(tmp_path):
    assert ml.RegressionMixture(9, 2, seed=1).weights[:5].equal(TASK.weights)
    save_task(TASK, tmp_path / "task.json")
    assert task_digest(load_task(tmp_path / "task.json")) == task_digest(TASK)
    assert task_digest(TASK.with_fresh_components()) != task_digest(TASK)


def test_a_reordered_prompt_has_other_pairs_and_the_same_statistic():
    tokens, ends = TASK.sample(3).tokens, torch.tensor([0, 4, 6])
    mixed = TASK.reordered(tokens, ends)
    (x, y), (new_x, new_y) = pairs_of(tokens, 2), pairs_of(mixed, 2)
    at = torch.arange(3), ends // 2
    assert torch.allclose(gram(x)[at], gram(new_x)[at], atol=1e-5)
    assert torch.allclose(moment(x, y)[at], moment(new_x, new_y)[at], atol=1e-5)
    assert (mixed != tokens).any(dim=-1).sum(dim=1).tolist() == ends.tolist()


def test_counterfactuals_change_only_the_labels():
    batch = TASK.sample(40)
    original = batch.tokens.clone()
    other, shuffled = (ml.counterfactuals(TASK, batch, k).tokens for k in ("component", "shuffled"))
    assert batch.tokens.equal(original)
    assert other[:, ::2].equal(original[:, ::2])
    signal = (other - original)[:, 1::2, :1] + batch.truth[:, ::2]
    misfit = (original[:, ::2, 1:] @ TASK.weights.float().T - signal).abs().amax(dim=1)
    assert misfit.amin(dim=1).max() < 1e-5
    assert (misfit.argmin(dim=1) != batch.component).all()
    assert shuffled[:, ::2].equal(original[:, ::2])
    assert shuffled[:, 1:-1:2, 0].sort().values.equal(original[:, 1:-1:2, 0].sort().values)
    assert not shuffled.equal(original)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ml.RegressionMixture(0), "n_tasks"),
        (lambda: ml.RegressionMixture(noise_variance=0), "at least 1e-10, not 0: .* use 1e-6"),
        (lambda: ml.RegressionMixture(noise_variance=1e-13), "at least 1e-10"),
        (lambda: ml.decompose(TASK.bayes, TASK, TASK.sample(4).tokens[:, 1:]), "don't alternate"),
        (lambda: TASK.bayes(TASK.sample(4).tokens.flip(-1).numpy()), "don't alternate"),
        (lambda: ml.RegressionMixture(10**9), "past the limit"),
        (lambda: ml.RegressionMixture(3, weights=[[1.0]]), "n_tasks is 3, but the weights have 1"),
        (lambda: ml.RegressionMixture(weights=[1.0, 2.0]), r"of shape \[task, dimension\]"),
        (lambda: TASK.bayes(torch.zeros(2, 3, dtype=torch.long)), "tokens are real"),
        (lambda: TASK.prompt([[1.0, 2.0]], [1.0, 2.0]), "a y for each x"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ml.MixlensError, match=message):
        call()
