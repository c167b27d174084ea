"""The samplers and predictors that run on a GPU, here on the CPU and on the meta device."""

import gc
import weakref
from dataclasses import replace

import numpy as np
import pytest
import scipy.stats
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import mixlens as ml
from mixlens.tasks import sampling as devices
from mixlens.tasks.capabilities import require_device_sampled
from mixlens.tasks.sampling import Walks, pick, thresholds
from mixlens.testing import check_task

CYCLE = [[0, 1, 0], [0, 0, 1], [1, 0, 0]]
SPARSE = [[0.5, 0.5, 0], [0, 0.2, 0.8], [0.6, 0, 0.4]]
META = torch.device("meta")


def tasks(length):
    markov = {"length": length, "prior": [0.3, 0.7]}
    dyck = {"components": ["()", "[]"], "prior": [0.3, 0.7], "max_brackets": length + 1}
    return {
        "markov": ml.MarkovMixture(2, 3, **markov),
        "transitions": ml.MarkovMixture(2, 3, transition_tokens=True, **markov),
        "token_ids": ml.MarkovMixture(2, 3, token_ids=[7, 2, 4], bos=0, **markov),
        "sparse": ml.MarkovMixture.from_matrices([CYCLE, SPARSE], initial=[0.9, 0, 0.1], **markov),
        "coins": ml.CoinMixture([0, 0.3, 1], [0.2, 0.7, 0.1], min_flips=2, max_flips=length),
        "hmm": ml.HiddenMarkovMixture.mess3([0.05, 0.4], 0.8, initial=[0.1, 0.2, 0.7], **markov),
        "urns": ml.UrnMixture(urns=[[0.5, 0.5, 0], [0.1, 0.2, 0.7]], **markov),
        "dyck": ml.DyckMixture(**dyck),
        "uninformative": ml.DyckMixture(**dyck, noise="uninformative", noise_rate=0.05),
        "informative": ml.DyckMixture(**dyck, noise="informative", noise_rate=0.3),
    }


TINY, SMALL = tasks(3), tasks(13)


def uniforms(n, count):
    return torch.rand(n, count, generator=torch.Generator().manual_seed(0))


def probabilities(task, batch):
    """Of each whole sequence, by the task's likelihood on the host."""
    lengths = batch.mask.sum(dim=1, keepdim=True)
    last = batch.targets.gather(1, lengths - 1)
    likelihoods = task.log_likelihoods(batch.tokens)[range(len(batch)), lengths[:, 0] - 1].exp()
    if isinstance(task, ml.CoinMixture):
        return likelihoods @ task.prior / (task.max_flips - task.min_flips + 1)
    rows = range(len(batch)), lengths[:, 0] - 1, slice(None), last[:, 0]
    return (likelihoods * task.component_log_probs(batch.tokens)[rows].exp()) @ task.prior


@pytest.mark.parametrize("name", TINY)
def test_each_sequence_is_drawn_as_often_as_its_likelihood_says(name):
    task, n = TINY[name], 40_000
    batch = task.sample_from(uniforms(n, task.n_uniforms))
    whole = torch.cat([batch.tokens, batch.targets], dim=1).numpy()
    _, firsts, counts = np.unique(whole, axis=0, return_index=True, return_counts=True)
    expected = n * probabilities(task, batch[torch.tensor(firsts)]).numpy()
    assert expected.min() > 0
    common = expected > 10
    counts, expected = counts[common], expected[common]
    rest = (counts.sum() - expected.sum()) ** 2 / max(n - expected.sum(), 1)
    assert expected.sum() > 0.9 * n
    statistic = ((counts - expected) ** 2 / expected).sum() + rest
    assert scipy.stats.chi2.sf(statistic, len(counts)) > 1e-4


@pytest.mark.parametrize("name", SMALL)
def test_the_suite_passes_on_the_paths_that_a_gpu_takes(name, monkeypatch):
    monkeypatch.setattr(devices, "HOST", None)
    assert check_task(SMALL[name], n_sequences=300) is None


@pytest.mark.parametrize("name", SMALL)
def test_a_gpu_predicts_and_draws_as_the_host_does_even_in_chunks(name, monkeypatch):
    task = SMALL[name]
    numbers = uniforms(20, task.n_uniforms)
    own, ood = task.sample_from(numbers), task.sample_ood(20)
    cases = [(task.bayes, own), *((each, ood) for each in task.mechanisms().values())]
    expected = [predictor(batch.tokens) for predictor, batch in cases]
    monkeypatch.setattr(devices, "HOST", None)
    monkeypatch.setattr(devices, "_DEVICE_ELEMENTS", 1000)
    assert torch.equal(task.sample_from(numbers).targets, own.targets)
    for (predictor, batch), logs in zip(cases, expected, strict=True):
        actual = predictor(batch.tokens)
        assert torch.equal(actual.isneginf(), logs.isneginf())
        torch.testing.assert_close(actual.exp(), logs.exp(), atol=2e-5, rtol=0)


class NoCopiesFromTheHost(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        for value in torch.utils._pytree.tree_leaves((args, kwargs)):
            assert not (torch.is_tensor(value) and value.is_cpu and value.ndim), function
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", TINY)
def test_nothing_waits_for_the_host_and_tables_move_once(name):
    task = TINY[name]
    predictors = [task.bayes, *task.mechanisms().values()]

    def outputs():
        batch = task.sample_from(torch.empty(5, task.n_uniforms, device=META))
        with devices.unchecked():
            return [batch.targets, batch.mask, *(each(batch.tokens) for each in predictors)]

    outputs()
    with NoCopiesFromTheHost():
        assert all(x.is_meta and x.shape[:2] == (5, task.length) for x in outputs())
    with pytest.raises(ml.MixlensError, match="token"):
        task.bayes(torch.tensor([[0, 99]]))


@pytest.mark.parametrize("length", [1, 2, 3, 7, 8, 21])
def test_composed_moves_equal_a_loop_over_positions(length):
    rng, numbers = np.random.default_rng(0), uniforms(30, 2 + length)
    start, options = rng.dirichlet(np.ones(3), 2), rng.dirichlet(np.ones(6), (2, 3))
    chains, firsts, taken = Walks([0.4, 0.6], start, options)(numbers)
    for row, u in enumerate(numbers.tolist()):
        chain = int(u[0] >= 0.4)
        state = (start[chain].cumsum() <= u[1]).sum()
        assert (chains[row], firsts[row]) == (chain, state)
        for t in range(length):
            option = (options[chain, state].cumsum() <= u[2 + t]).sum()
            assert taken[row, t] == option
            state = option % 3


def test_the_extreme_uniforms_pick_no_impossible_option():
    bounds = thresholds([0, *[0.1] * 10, 0])
    assert pick(bounds, torch.tensor([0, 1 - 2**-24])).tolist() == [1, 10]


def test_a_moved_table_is_freed_with_its_original():
    table = np.ones(3)
    copy = weakref.ref(devices.moved(table, META))
    assert devices.moved(table, META) is copy()
    del table
    gc.collect()
    assert copy() is None


class Skewed(ml.MarkovMixture):
    def sample_from(self, uniforms):
        return super().sample_from(uniforms**1.2)


class ReadsOtherRows(ml.MarkovMixture):
    def sample_from(self, uniforms):
        return super().sample_from(uniforms.flip(0))


class TooShort(ml.CoinMixture):
    def sample_from(self, uniforms):
        uniforms[:, 1] /= 2
        return super().sample_from(uniforms)


class OwnSample(ml.MarkovMixture):
    def sample(self, n, *, seed=0):
        return replace(super().sample(n, seed=seed), component=None)


@pytest.mark.parametrize(
    ("task", "complaint"),
    [
        (Skewed(4, 3, length=20), "sample_from disagrees with bayes"),
        (ReadsOtherRows(4, 3, length=20), "its own row"),
        (TooShort(max_flips=20), "differ in their lengths"),
    ],
)
def test_the_suite_catches_a_wrong_device_sampler(task, complaint):
    with pytest.raises(ml.MixlensError, match=complaint):
        check_task(task)


def test_a_task_without_its_own_device_sampler_is_refused():
    with pytest.raises(ml.MixlensError, match="OwnSample has its own sample but only inherits"):
        require_device_sampled(OwnSample(2))
    with pytest.raises(ml.MixlensError, match=r'a Mixture lacks.*stream = "host"'):
        require_device_sampled(ml.Mixture(TINY["hmm"].components, d_vocab=3, length=4))
