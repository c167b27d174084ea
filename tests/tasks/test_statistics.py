"""Counts against loops, guesses against the mechanisms, and reorderings against enumeration."""

import itertools
from collections import Counter

import numpy as np
import pytest
import scipy.stats
import torch

import mixlens as ml
from mixlens.interp.analyses.statistics_inputs import contexts_of
from mixlens.tasks.markov import reordered_path


def everywhere(task, n=4):
    batch = task.sample(n)
    return batch, contexts_of(task, batch, *batch.mask.nonzero(as_tuple=True))


def test_counts_match_loops():
    batch, contexts = everywhere(ml.MarkovMixture(2, 3, length=12))
    pairs, lagged = contexts.counts(torch.ones(5), 2), contexts.successors([0, 2])
    for point, (row, t) in enumerate(batch.mask.nonzero().tolist()):
        x, table, following = batch.tokens[row].tolist(), torch.zeros(3, 3), torch.zeros(3)
        for i in range(max(1, t - 4), t + 1):
            table[x[i - 1], x[i]] += 1
        for i in range(2, t):
            following[x[i + 1]] += x[i] == x[t] and x[i - 2] == x[t - 2]
        assert torch.equal(pairs[point], table)
        assert torch.equal(lagged[point], following)


@pytest.mark.parametrize(
    ("task", "pairs"),
    [
        (
            ml.MarkovMixture(5, 3, length=20, transition_tokens=True),
            {"ULBA": "unigram", "UICL": "unigram", "BICL": "successors", "BLBA": "bigram"},
        ),
        (ml.CoinMixture(max_flips=20), {"bayes": "unigram", "generalist": "unigram"}),
    ],
)
def test_each_mechanism_is_among_the_guesses_of_its_statistic(task, pairs):
    batch, contexts = everywhere(task)
    flips = contexts.last < contexts.n_scored
    for mechanism, statistic in pairs.items():
        wanted = task.mechanisms()[mechanism](batch.tokens)[batch.mask][:, task.scored_tokens].exp()
        guesses = task.statistics()[statistic].features(contexts).guesses
        assert min((guess - wanted)[flips].abs().max() for guess in guesses) < 1e-4


@pytest.mark.parametrize(
    "path", [(0, 1, 1, 2, 0, 1, 0, 2, 2), (0, 1, 0, 2, 1, 2, 0, 0), (1, 0, 0, 1, 0, 2)]
)
def test_reorderings_are_uniform_over_all_paths_with_the_same_transitions(path):
    transitions = Counter(itertools.pairwise(path))
    paths = ((path[0], *rest) for rest in itertools.product(range(3), repeat=len(path) - 1))
    allowed = {other for other in paths if Counter(itertools.pairwise(other)) == transitions}
    rng = np.random.default_rng(0)
    drawn = Counter(tuple(reordered_path(path, rng)) for _ in range(200 * len(allowed)))
    assert len(allowed) > 1
    assert set(drawn) == allowed
    assert scipy.stats.chisquare(list(drawn.values())).pvalue > 1e-3


@pytest.mark.parametrize(
    "task",
    [
        ml.MarkovMixture(3, 3, length=16, token_ids=[5, 2, 3], bos=0),
        ml.MarkovMixture(3, 3, length=16, transition_tokens=True),
        ml.CoinMixture(min_flips=15, max_flips=15),
    ],
)
def test_reordering_keeps_the_likelihoods_and_the_rest_of_the_prompt(task):
    tokens, ends = task.sample(16).tokens, torch.arange(16)
    other = task.reordered(tokens, ends)
    after = torch.arange(16) > ends[:, None]
    assert torch.equal(other[after], tokens[after])
    assert not torch.equal(other, tokens)
    before, now = (task.log_likelihoods(x)[ends, ends] for x in (tokens, other))
    torch.testing.assert_close(now, before)
