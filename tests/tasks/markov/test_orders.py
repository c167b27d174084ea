"""Chains of a higher order, against exact fractions and against first-order chains."""

import itertools
import math
from collections import Counter
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
import torch

import mixlens as ml
from mixlens.tasks import sampling as devices
from mixlens.tasks.markov_mechanisms import mechanism_names
from mixlens.tasks.storage import load_task, save_task, task_digest
from mixlens.tasks.task_files import build_task, parse_task

TASK = ml.MarkovMixture(4, 3, length=32, order=2, alpha=0.5)


def strings(k, n):
    return list(itertools.product(range(k), repeat=n))


def grams(xs, n):
    return [tuple(xs[i : i + n]) for i in range(len(xs) - n + 1)]


class ExactChain:
    """A chain in fractions, whose stationary distribution comes from Gaussian elimination."""

    def __init__(self, k, order, rng, start=None):
        self.k, self.order, contexts = k, order, strings(k, order)
        counts = {c: rng.integers(1, 9, k).tolist() for c in contexts}
        self.rows = {c: [Fraction(x, sum(row)) for x in row] for c, row in counts.items()}
        system = [
            [(a[1:] == b[:-1]) * self.rows[a][b[-1]] - (a == b) for a in contexts] + [0]
            for b in contexts[1:]
        ] + [[Fraction(1)] * (len(contexts) + 1)]
        system = np.array(system, dtype=object)
        for i in range(len(contexts)):
            pivot = next(j for j in range(i, len(contexts)) if system[j, i])
            system[[i, pivot]] = system[[pivot, i]]
            row = system[i] / system[i, i]
            system -= np.outer(system[:, i], row)
            system[i] = row
        self.stationary = dict(zip(contexts, system[:, -1], strict=True))
        self.start = dict(zip(contexts, start, strict=True)) if start else self.stationary

    def probability(self, xs, start=None):
        head = sum(p for c, p in (start or self.start).items() if c[: len(xs)] == xs[: self.order])
        return head * math.prod(self.rows[g[:-1]][g[-1]] for g in grams(xs, self.order + 1))

    def likelihood(self, xs, order):
        if order == self.order:
            return self.probability(xs)
        ends = [xs[max(0, t - order) : t + 1] for t in range(len(xs))]
        share = self.probability
        return math.prod(share(g, self.stationary) / share(g[:-1], self.stationary) for g in ends)

    def following(self, xs):
        return [self.probability((*xs, j)) / self.probability(xs) for j in range(self.k)]


@pytest.mark.parametrize(
    ("k", "order", "size", "start"),
    [(3, 2, 4, None), (2, 3, 6, None), (2, 2, 5, [Fraction(x, 10) for x in (1, 2, 3, 4)])],
)
@pytest.mark.parametrize("host", ["cpu", None])
def test_every_mechanism_equals_brute_force(k, order, size, start, host, monkeypatch):
    monkeypatch.setattr(devices, "HOST", host)
    rng, prior = np.random.default_rng(0), [Fraction(1, 4), Fraction(3, 4)]
    chains = [ExactChain(k, order, rng, start) for _ in prior]
    matrices = [list(chain.rows.values()) for chain in chains]
    task = ml.MarkovMixture.from_matrices(matrices, prior, order=order, initial=start)
    prompts = strings(k, size)[::3]
    tokens, mechanisms = torch.tensor(prompts), task.mechanisms()

    def check(actual, exact):
        expected = [[exact(xs[:t]) for t in range(1, size + 1)] for xs in prompts]
        np.testing.assert_allclose(actual.exp(), np.array(expected, dtype=float), rtol=1e-4)

    def retrieved(xs, lower):
        weights = [p * chain.likelihood(xs, lower) for p, chain in zip(prior, chains, strict=True)]
        return (
            np.array(weights) @ np.array([chain.following(xs) for chain in chains]) / sum(weights)
        )

    def counted(xs, lower):
        context = xs[max(0, len(xs) - lower) :]
        counts = [grams(xs, lower + 1).count((*context, j)) + 1 for j in range(k)]
        return [Fraction(count, sum(counts)) for count in counts]

    def joint(xs):
        return sum(p * chain.probability(xs) for p, chain in zip(prior, chains, strict=True))

    assert len(mechanisms) == 2 * (order + 1)
    for lower in range(order + 1):
        for name, exact in zip(mechanism_names(lower), (retrieved, counted), strict=True):
            check(mechanisms[name](tokens), lambda xs: exact(xs, lower))  # noqa: B023
    check(task.bayes(tokens), lambda xs: [joint((*xs, j)) / joint(xs) for j in range(k)])
    check(task.log_likelihoods(tokens), lambda xs: [chain.probability(xs) for chain in chains])
    check(task.component_log_probs(tokens), lambda xs: [chain.following(xs) for chain in chains])


def test_a_chain_that_ignores_the_older_state_is_a_first_order_one():
    first = ml.MarkovMixture(5, 3, length=12, bos=3)
    rows = first.matrices[:, None].expand(-1, 3, -1, -1)
    second = ml.MarkovMixture.from_matrices(rows, length=12, bos=3, order=2)
    tokens = first.sample(20).tokens
    assert second.sample(20).tokens.equal(tokens)
    for name, mechanism in (first.mechanisms() | {"TLBA": first.bayes}).items():
        torch.testing.assert_close(second.mechanisms()[name](tokens), mechanism(tokens))


XOR = [[1, 0], [0, 1], [0, 1], [1, 0]]


@pytest.mark.parametrize(
    "task",
    [
        ml.MarkovMixture(3, 3, length=10, order=2, transition_tokens=True),
        ml.MarkovMixture(3, 2, length=10, order=3, bos=0, token_ids=[5, 2], alpha=0.1),
        ml.MarkovMixture(3, 2, length=2, order=4),
        ml.MarkovMixture.from_matrices(XOR, length=8, order=2, initial=[0, 0.5, 0.5, 0], ood=XOR),
    ],
    ids=repr,
)
def test_the_task_conforms_and_is_stored(task, tmp_path):
    ml.testing.check_task(task, n_sequences=400)
    save_task(task, tmp_path / "task.json")
    assert load_task(tmp_path / "task.json").sample(9).tokens.equal(task.sample(9).tokens)


def test_sampling_and_mechanisms_never_wait_for_the_host():
    with devices.unchecked():
        tokens = TASK.sample_from(torch.empty(5, TASK.n_uniforms, device="meta")).tokens
        assert {m(tokens).shape for m in TASK.mechanisms().values()} == {(5, 32, 3)}


def test_a_table_gives_the_order_and_the_first_is_not_stored():
    table = {"order": 2, "n_chains": 4, "n_states": 3, "length": 32, "alpha": 0.5}
    given = table | {"matrices": TASK.matrices.tolist()}
    assert {task_digest(build_task(parse_task(t))) for t in (table, given)} == {task_digest(TASK)}
    assert "order" not in ml.MarkovMixture(order=1).to_dict()


def test_reordering_is_uniform_among_prompts_with_the_same_trigrams():
    task, prompt = ml.MarkovMixture(2, 2, order=2), (0, 0, 0, 1, 0, 1, 1, 0, 0, 1)
    alike = [xs for xs in strings(2, 10) if sorted(grams(xs, 3)) == sorted(grams(prompt, 3))]
    alike = {xs for xs in alike if xs[:2] == prompt[:2]}
    tokens = torch.tensor([prompt] * 200 * len(alike))
    drawn = Counter(map(tuple, task.reordered(tokens, torch.full([len(tokens)], 9)).tolist()))
    assert set(drawn) == alike
    assert len(alike) > 2
    assert all(abs(count - 200) < 60 for count in drawn.values())
    assert task.reordered(tokens[:3], torch.arange(3)).equal(tokens[:3])


def test_a_shuffled_prompt_keeps_its_last_context():
    batch = TASK.sample(20)
    shuffled = ml.counterfactuals(TASK, batch, "shuffled").tokens
    assert shuffled[:, -2:].equal(batch.tokens[:, -2:])
    assert not shuffled[:, -3].equal(batch.tokens[:, -3])


def test_a_planted_blend_is_recovered():
    planted = {"ULBA": 0.1, "BLBA": 0.15, "TLBA": 0.25, "UICL": 0.05, "BICL": 0.15, "TICL": 0.3}
    mechanisms = TASK.mechanisms()

    def blend(tokens):
        return sum(w * mechanisms[name](tokens).exp() for name, w in planted.items()).log()

    fit = ml.decompose(blend, TASK, space="probability", controls=False, n_sequences=100)
    assert fit["weight"].values == pytest.approx([*planted.values(), 0], abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("order", "name", "reads"),
    [
        (2, "ULBA", "unigram"),
        (2, "BLBA", "bigram"),
        (2, "TLBA", "trigram"),
        (2, "BICL", "successors"),
        (2, "TICL", "trigram successors"),
        (3, "4LBA", "4-gram"),
        (3, "4ICL", "4-gram successors"),
    ],
)
def test_identify_names_each_mechanism_and_its_statistic(order, name, reads):
    task = ml.MarkovMixture(32, 5 - order, length=32, order=order, alpha=0.5)
    result = ml.identify(task.mechanisms()[name], task, n_sequences=200)
    assert (result["algorithm"].item(), result["reads"].item()) == (name, reads)
    assert result["ceiling"].item() == pytest.approx(1, abs=1e-3)
    assert "implicit_prior was left out" in result["answer"].item()


@pytest.mark.parametrize("name", ["markov_probes", "implicit_prior"])
def test_first_order_analyses_refuse_by_name(name):
    with pytest.raises(ml.MixlensError, match=f"{name} is defined for first-order chains"):
        getattr(ml, name)(TASK.bayes, TASK)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ml.MarkovMixture(order=0), "order"),
        (lambda: ml.MarkovMixture(order=2.0), "order"),
        (lambda: ml.MarkovMixture(order=10**9), "past the limit of 7"),
        (lambda: ml.MarkovMixture(2, 10, order=3), "1,000 contexts, past the limit"),
        (lambda: ml.MarkovMixture(10**5, 4, order=4), "past the limit"),
        (lambda: ml.MarkovMixture.from_matrices(XOR), "set order"),
        (lambda: ml.MarkovMixture.from_matrices(XOR, order=3), r"give \[chain, k\^3, k\]"),
        (lambda: ml.MarkovMixture.from_matrices(XOR, order=2), "reducible"),
        (lambda: ml.MarkovMixture(2, 2, order=2, initial=[0.5, 0.5]), r"give \(4,\)"),
        (lambda: ml.circuits.retrieval_model(TASK), "first-order"),
    ],
)
def test_bad_input_is_refused(make, message):
    with pytest.raises(ml.MixlensError, match=message):
        make()


@pytest.mark.slow
def test_a_sweep_over_the_order_judges_each_by_its_own_mechanisms(tmp_path):
    study = {"task": {"n_states": 2, "n_chains": 2, "length": 8}, "train": {"steps": 2}}
    study |= {"sweep": {"order": [1, 2]}, "analyses": {"decomposition": {"n_sequences": 20}}}
    findings = ml.run_study(study, tmp_path, jobs=1, progress=False).findings
    transience = {f.where: f.claim for f in findings if "transient" in f.claim}
    assert "BICL leads" in transience["order = 1"]
    assert "TICL leads" in transience["order = 2"]
    boundaries = pd.read_csv(tmp_path / "results" / "decomposition.boundaries.csv")
    assert boundaries["order"].tolist() == [1, 2]
