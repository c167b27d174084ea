"""Every form of a user's components gives the same task."""

import itertools

import numpy as np
import pytest
import torch

import mixlens as ml
from mixlens.tasks import sampling as devices
from mixlens.tasks.storage import task_digest

PRIOR = [0.5, 0.2, 0.3, 0.0]


class Chains:
    """Chains of any order, in which 3 stands for a token before the start."""

    def __init__(self, order, n=4):
        self.order, self.largest = order, 0
        self.rows = np.random.default_rng(0).dirichlet(np.ones(3), (n, *[4] * order))

    def __len__(self):
        return len(self.rows)

    def after(self, components, tokens):
        padded = np.c_[np.full((len(tokens), self.order), 3), tokens]
        return self.rows[(components, *padded[:, tokens.shape[1] :].T)]

    def sample(self, components, length, rng):
        tokens = np.empty((len(components), 0), dtype=int)
        for _ in range(length):
            tokens = np.c_[tokens, rng.multinomial(1, self.after(components, tokens)).argmax(1)]
        return tokens

    def log_probs(self, components, tokens):
        self.largest = max(self.largest, tokens.numel())
        if not self.order:
            logs = torch.tensor(self.rows[components.numpy()]).log()
            return logs[:, None].expand(-1, tokens.shape[1] + 1, -1)
        ends = range(tokens.shape[1] + 1)
        each = [self.after(components.numpy(), tokens.numpy()[:, :end]) for end in ends]
        return torch.tensor(np.stack(each, axis=1)).log()


class OneOf:
    def __init__(self, pool, index):
        self.pool, self.index = pool, index

    def sample(self, n, length, rng):
        return self.pool.sample(np.full(n, self.index), length, rng)

    def log_probs(self, tokens):
        return self.pool.log_probs(torch.full((len(tokens),), self.index), tokens)


def mixture(pool, separate=False, **options):
    given = {str(i): OneOf(pool, i) for i in range(len(pool))} if separate else pool
    return ml.Mixture(given, d_vocab=3, length=6, **options)


@pytest.mark.parametrize("order", [0, 1, 2])
@pytest.mark.parametrize(("separate", "tabulated"), [*itertools.product([False, True], repeat=2)])
def test_every_form_conforms_and_matches_enumeration(order, separate, tabulated):
    pool = Chains(order)
    task = mixture(
        pool, separate, prior=PRIOR, ood=Chains(1, 2), order=order if tabulated else None
    )
    ml.testing.check_task(task, n_sequences=300)
    prompts = np.array(list(itertools.product(range(3), repeat=4)))
    for temperature in (1, 3):
        predicted = task.tempered(temperature)(torch.tensor(prompts)).exp()
        likelihoods = np.ones((4, len(prompts)))
        for t in range(4):
            before, after = (
                np.stack([pool.after(np.full(81, i), prompts[:, :end]) for i in range(4)])
                for end in (t, t + 1)
            )
            likelihoods *= before[:, np.arange(81), prompts[:, t]]
            weights = np.array(PRIOR)[:, None] * likelihoods ** (1 / temperature)
            exact = np.einsum("cb,cbv->bv", weights / weights.sum(axis=0), after)
            np.testing.assert_allclose(predicted[:, t], exact, atol=1e-5)
    logs = task.log_likelihoods(torch.tensor(prompts))[:, -1]
    np.testing.assert_allclose(logs.exp().T, likelihoods, rtol=1e-4)


@pytest.mark.parametrize("order", [None, 0])
def test_ruled_out_components_count_for_nothing_and_an_impossible_prompt_is_named(order):
    pool = Chains(0, 2)
    pool.rows = np.array([[1 - 1e-9, 1e-9, 0], [0, 1, 0]])
    bayes = mixture(pool, order=order).bayes
    assert bayes(torch.tensor([[1] * 30 + [0]]))[0, -1].exp().tolist() == pytest.approx(
        [1, 0, 0], abs=1e-6
    )
    with pytest.raises(ml.MixlensError, match=r"undefined on the prompt \[0, 2\]"):
        bayes(torch.tensor([[0, 0, 0], [0, 2, 1]]))


@pytest.mark.parametrize("order", [None, 1])
def test_a_pool_is_called_in_bounded_chunks(order, monkeypatch):
    pool = Chains(1, 50)
    tokens = mixture(pool).sample(40).tokens
    whole = mixture(pool).bayes(tokens)
    monkeypatch.setattr(devices, "_HOST_ELEMENTS", 2000)
    pool.largest, task = 0, mixture(pool, order=order)
    torch.testing.assert_close(task.bayes(tokens), whole)
    assert task.log_likelihoods(tokens).shape == (40, 6, 50)
    assert 0 < 3 * pool.largest <= 2000


def faulty(**methods):
    return type("Faulty", (Chains,), methods)(1)


@pytest.mark.parametrize(
    ("pool", "order", "message"),
    [
        ([OneOf(Chains(0), 0)], None, "or be an ml.ComponentPool, but a list has no sample"),
        (Chains(0, 0), None, "length 0"),
        (faulty(log_probs=lambda self, tokens: 0), None, r"must take \(components, tokens\)"),
        (faulty(log_probs=lambda self, c, t: torch.zeros(3)), None, r"returned the shape \[3\]"),
        (faulty(sample=lambda self, c, n, rng: [0] * n), None, r"returned the shape \[7\]"),
        (faulty(sample=lambda *given: Chains.sample(*given) + 1), None, "token 3 is not"),
        (
            faulty(log_probs=lambda s, c, t: Chains.log_probs(s, 0 * c, t)),
            None,
            "sampler disagrees",
        ),
        (Chains(1), 0, "order is 0, but what component 0 predicts .* raise order"),
        (Chains(2), 1, "or on more than the last 1 tokens"),
        (Chains(0), -1, "order must be a whole number"),
        (Chains(0), 10**9, "past the limit"),
    ],
)
def test_faults_are_named(pool, order, message):
    with pytest.raises(ml.MixlensError, match=message):
        ml.testing.check_task(mixture(pool, order=order))


class Rare(Chains):
    """Independent draws, but for the last component after 0, 0."""

    def log_probs(self, components, tokens):
        logs = super().log_probs(components, tokens).clone()
        twice = (
            (tokens[:, 1:] == 0) & (tokens[:, :-1] == 0) & (components[:, None] == len(self) - 1)
        )
        logs[:, 2:][twice] = logs[:, 2:][twice].flip(-1)
        return logs


def test_a_dependence_that_a_components_own_sequences_lack_is_found():
    pool = Rare(0, 100)
    pool.rows[-1] = [1e-7, 0.5, 0.5 - 1e-7]
    with pytest.raises(ml.MixlensError, match="what component 99 predicts"):
        mixture(pool, order=1)


def test_every_sample_is_checked_against_the_order():
    task = mixture(pool := Chains(0), order=0)
    pool.rows = pool.rows[::-1].copy()
    with pytest.raises(ml.MixlensError, match="order is 0"):
        task.sample(8)


def test_the_digest_of_a_pool_covers_components_that_its_sample_misses():
    pool, other = Chains(0, 1000), Chains(0, 1000)
    other.rows[500] = [0.2, 0.3, 0.5]
    assert torch.equal(mixture(pool).sample(64).truth, mixture(other).sample(64).truth)
    assert task_digest(mixture(pool)) != task_digest(mixture(other))
    assert task_digest(mixture(pool)) == task_digest(mixture(pool, order=0))
