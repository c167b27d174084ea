"""Paired tests against scipy's, and their level and power by simulation."""

import itertools
import runpy
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
from hypothesis import given, settings
from hypothesis import strategies as st

from mixlens.interp.analyses.comparison import paired_tests
from mixlens.interp.verdicts import over_seeds

RUNS = runpy.run_path(Path(__file__).parents[3] / "benchmarks/compare.py")["RUNS"]


@pytest.mark.parametrize("seeds", [6, 8, 15])
def test_a_clear_difference_has_students_interval(seeds):
    a, b = np.random.default_rng(seeds).normal([[5], [0]], size=(2, seeds))
    ours, theirs = paired_tests((a - b)[:, None], 0.05), scipy.stats.ttest_rel(a, b)
    assert np.ravel(ours.mean[1:]) == pytest.approx(theirs.confidence_interval())
    assert np.ravel(ours.mean) == pytest.approx(np.ravel(over_seeds(a - b)))


def test_a_family_takes_the_larger_of_bonferronis_p_value_and_scipys_permutation_test():
    noise = np.random.default_rng(0).normal(0, 0.05, (7, 6))
    differences = np.sign(np.random.default_rng(1).normal(0.5, 1, (7, 6))) + noise
    student = scipy.stats.ttest_1samp(differences, 0)
    largest = scipy.stats.permutation_test(
        (np.ones(7),),
        lambda signs: abs(scipy.stats.ttest_1samp(signs[:, None] * differences, 0).statistic).max(),
        permutation_type="samples",
    ).null_distribution
    swapped = (largest[:, None] >= abs(student.statistic) - 1e-9).mean(axis=0)
    expected = np.maximum(6 * student.pvalue, swapped).clip(max=1)
    assert paired_tests(differences, 0.05).p_value == pytest.approx(expected)


def test_equal_differences_get_the_sign_test_and_zeros_no_interval():
    for seeds in (6, 10):
        tests = paired_tests(np.tile([0.1, 0.0], (seeds, 1)), 0.05)
        assert tests.p_value[0] == pytest.approx(scipy.stats.binomtest(seeds, seeds).pvalue)
        assert tests.mean.low[0] > 0
        assert np.isnan([tests.p_value[1], tests.mean.low[1], tests.mean.high[1]]).all()


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.sampled_from(list(RUNS)), st.integers(2, 13), st.integers(1, 30), st.integers(0, 99))
def test_an_interval_excludes_zero_exactly_when_p_is_below_alpha(kind, seeds, cells, seed):
    rng = np.random.default_rng(seed)
    differences = np.subtract(*RUNS[kind](rng, (2, seeds, cells))) + rng.choice([0, 1, 9], cells)
    differences[rng.random(differences.shape) < 0.1] = np.nan
    for alpha in (0.01, 0.05, 0.2):
        mean, p_value, pairs = paired_tests(differences, alpha)
        assert ((mean.low > 0) | (mean.high < 0)).tolist() == (p_value <= alpha).tolist()
        assert pairs.tolist() == np.isfinite(differences).sum(axis=0).tolist()


def test_a_missing_seed_does_not_hide_a_clear_difference():
    differences = np.random.default_rng(0).normal([10, 0], 0.1, (7, 2))
    differences[1, 0] = np.nan
    assert paired_tests(differences, 0.05).p_value[0] == pytest.approx(2 / 2**6)


@pytest.mark.parametrize(("alpha", "needed"), [(0.05, 6), (0.01, 8), (0.25, 3), (1e-4, 15)])
def test_too_few_seeds_get_a_mean_and_no_test(alpha, needed):
    differences = np.random.default_rng(0).normal(10, 0.1, (needed, 2))
    differences[0, 1] = np.nan
    mean, p_value, _ = paired_tests(differences, alpha)
    assert mean.value == pytest.approx(np.nanmean(differences, axis=0))
    assert (mean.low[0] > 0, p_value[0] <= alpha) == (True, True)
    assert np.isnan([mean.low[1], mean.high[1], p_value[1]]).all()


@pytest.mark.parametrize("cells", [1, 200])
@pytest.mark.parametrize("kind", RUNS)
def test_of_all_ways_to_label_the_same_runs_at_most_5_percent_give_a_finding(kind, cells):
    """If conditions don't differ, each labelling is as likely, so this bounds the level exactly."""
    differences = np.subtract(*RUNS[kind](np.random.default_rng(0), (2, 7, cells)))
    differences[0, 1::2] = np.nan
    signs = np.array([*itertools.product([1], *[[1, -1]] * 6)])
    findings = [(paired_tests(s[:, None] * differences, 0.05).p_value <= 0.05).any() for s in signs]
    assert np.mean(findings) <= 0.05


def test_power_is_near_that_of_bonferronis_t_test():
    rng, planted = np.random.default_rng(0), 2.0 * (np.arange(50) == 0)
    found = [paired_tests(rng.normal(planted, 1, (10, 50)), 0.05).mean.low[0] for _ in range(300)]
    bonferroni = scipy.stats.nct.sf(scipy.stats.t.isf(0.025 / 50, 9), 9, 2 * 10**0.5)
    assert np.mean(np.array(found) > 0) == pytest.approx(bonferroni, abs=0.06)
