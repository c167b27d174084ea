"""Intervals against simulations with a known truth."""

import numpy as np

from mixlens.interp import bootstrap
from mixlens.interp.groups import Groups


def test_groups_are_balanced_and_depend_only_on_the_row():
    groups = Groups.for_reference(300, seed=0)
    labels = groups.of(range(300))
    assert np.ptp(np.bincount(labels)) == 1
    assert groups.of([7, 2]).tolist() == labels[[7, 2]].tolist()


def test_groups_cover_a_truth_that_depends_on_an_estimated_mean():
    """A prompt's effect is its own term plus 3 × the reference's mean, and the truth is 0."""
    rng, n, plain, widened = np.random.default_rng(0), 100, [], []
    for seed in range(100):
        own, reference = rng.normal(size=(2, n))
        groups = Groups.for_reference(n, seed)
        labels = groups.of(range(n))
        means = np.bincount(labels, reference) / np.bincount(labels)
        narrow = bootstrap.mean(own + 3 * reference.mean(), seed=seed)
        whole, rows = bootstrap.ratio(own + 3 * reference.mean())
        wide = groups.widened(narrow, whole, bootstrap.ratio(own + 3 * means[labels])[0], rows)
        assert wide.value == narrow.value
        plain.append(narrow.low <= 0 <= narrow.high)
        widened.append(wide.low <= 0 <= wide.high)
    assert np.mean(plain) < 0.7 < 0.9 <= np.mean(widened)


def test_ten_normal_values_get_an_honest_interval():
    samples = np.random.default_rng(0).normal(size=(10, 2000))
    _, low, high = bootstrap.mean(samples, seed=0)
    assert 0.93 <= ((low <= 0) & (high >= 0)).mean() <= 0.99
