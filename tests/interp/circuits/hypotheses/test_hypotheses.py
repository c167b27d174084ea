from dataclasses import dataclass

import numpy as np
import pytest
import scipy.stats
import torch

import mixlens as ml
from mixlens.interp import circuits as c
from mixlens.interp import verdicts as evidence
from mixlens.interp import verdicts as judge

TASK = ml.MarkovMixture(64, length=48)
TRUE, MISSING, EXTRA, INERT = "0.0 1.0 mlp1", "1.0 mlp1", "0.0 0.1 1.0 mlp1", "0.1 1.1"
EDGES = "0.0->1.0.k 1.0->mlp1 mlp1->logits"


@pytest.fixture(scope="module")
def model():
    return c.induction_model(length=48, inert=1)


def verdicts(claims, model, data=TASK, **options):
    return ml.check(claims, model, data, **options)["verdict"].values.tolist()


def test_true_hypotheses_are_supported(model):
    kinds = c.Faithful, c.Equivalence, c.Minimality, c.Sufficiency, c.Necessity
    claims = [kind(TRUE) for kind in kinds] + [
        c.Implements(TRUE, "BICL"),
        c.Implements(EDGES, "BICL"),
    ]
    claims += [c.Attends("0.0", "previous_token"), c.Attends("1.0", "induction", score=0.25)]
    assert verdicts(claims, model, n_sequences=100) == ["supported"] * len(claims)
    # Not under mean ablation: the means keep the mixture's token frequencies, and some dependence.
    for ablation in ("zero", "resample"):
        assert verdicts(c.Independence(TRUE), model, ablation=ablation) == "supported"


def test_false_hypotheses_are_refuted(model):
    claims = [kind(MISSING) for kind in (c.Faithful, c.Equivalence, c.Sufficiency)]
    claims += [c.Implements(MISSING, "BICL"), c.Minimality(EXTRA), c.Minimality("")]
    claims += [c.Implements(TRUE, name) for name in ("UICL", "BLBA")]
    claims += [c.Necessity(INERT), c.Independence(INERT), c.Attends("0.0 0.1", "previous_token")]
    claims += [
        c.Equivalence(c.Role("duplicate_token", threshold=0.9)),
        c.Specializes(TRUE, 0, among=[1, 2], n_sequences=1000),
    ]
    assert verdicts(claims, model, n_sequences=100) == ["refuted"] * len(claims)


def test_edges_are_tested_one_by_one(model):
    claims = [c.Minimality(EDGES), c.Necessity(EDGES, quantile=0.7, n_random=30)]
    claims += [c.Minimality(f"{EDGES} 0.0->1.0.q"), c.Faithful(EDGES.replace(".k", ".v"))]
    assert verdicts(claims, model, n_sequences=24) == ["supported"] * 2 + ["refuted"] * 2


def test_a_redundant_head_is_not_necessary_and_both_are_not_minimal():
    model = c.unigram_model(length=48, redundant=True)
    either, both = model.planted.circuits, "0.* mlp0 1.0 mlp1"
    claims = [*map(c.Minimality, either), *(c.Implements(one, "UICL") for one in either)]
    claims += [c.Minimality(both), c.Necessity("0.0", quantile=0.1), c.Implements(both, "BICL")]
    assert verdicts(claims, model, n_sequences=300) == ["supported"] * 4 + ["refuted"] * 3


def test_a_planted_specialist_specializes():
    """Each chain keeps to two states of its own, and head 1.h counts those of chain h."""
    low, high = [0.9, 0.1, 0, 0], [0, 0, 0.9, 0.1]
    task = ml.MarkovMixture.from_matrices([[low] * 4, [high] * 4], length=24)
    model = c.unigram_model(length=24, inert=1)
    attention = model.blocks[1].attn
    with torch.no_grad():
        for matrix in (attention.W_Q, attention.W_K, attention.W_V, attention.W_O):
            matrix[1] = matrix[0]
        attention.W_O[0, 2:], attention.W_O[1, :2] = 0, 0
    claims = [c.Specializes(head, chain) for head in ("1.0", "1.1") for chain in (0, "chain 1")]
    found = verdicts(claims, model, task, ablation="zero", n_sequences=30)
    assert found == ["supported", "refuted", "refuted", "supported"]


def test_circuits_are_named_on_other_data(model):
    named = [c.Role(plus="mlp1"), c.Discovered(), c.Discovered(edges=True)]
    tokens = TASK.sample(60).tokens
    found = ml.check([c.Faithful(circuit) for circuit in named], model, tokens)
    assert found["circuit"].values.tolist() == [TRUE, TRUE, EDGES]
    assert (found["verdict"] == "supported").all()
    assert "15 distinct" in ml.check(c.Faithful(named[0]), model, tokens[:30])["warnings"].item()


def test_too_little_data_is_inconclusive(model):
    claims = [
        c.Equivalence(TRUE),
        c.Implements(TRUE, "BICL"),
        c.Independence(TRUE),
        c.Minimality(EXTRA),
    ]
    with pytest.raises(ml.MixlensError, match="only 2 differ"):
        verdicts(claims, model, n_sequences=2)
    for n in (3, 10):
        assert set(verdicts(claims, model, n_sequences=n)) == {"inconclusive"}
    assert verdicts(c.Faithful(TRUE), model, TASK.sample(3).tokens.repeat(20, 1)) == "inconclusive"
    assert verdicts(c.Sufficiency(TRUE, n_random=5), model, n_sequences=30) == "inconclusive"


def test_a_kind_of_ones_own(model):
    @dataclass(frozen=True)
    class LowLoss(c.Hypothesis):
        def criteria(self, circuit, trial):
            both = trial.run([trial.cut(c.Circuit("0.0") | "1.0")]).score[:, 0]
            assert (both == trial.without("0.0 1.0").score).all()
            yield c.Criterion("loss", trial.mean(trial.alone(circuit).score), below=1.3)

    batch = TASK.sample(100)
    found = ml.check({"all": LowLoss(TRUE), "none": LowLoss("")}, model, batch)
    assert found["verdict"].values.tolist() == ["supported", "refuted"]
    assert found["effect"][0].item() == pytest.approx(
        ml.loss(model, batch)["loss"].item(), abs=1e-5
    )
    assert found["reason"][1].item().endswith("must be below 1.3")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: c.Faithful("0.2"), "2 heads"),
        (lambda: c.Implements(TRUE, "BICl"), "did you mean BICL"),
        (lambda: c.Attends(TRUE, "previous"), "previous_token"),
        (lambda: c.Equivalence(TRUE, kl=-1), "above 0"),
        (lambda: c.Necessity(TRUE, size=9), "3 to draw from"),
        (lambda: c.Specializes(TRUE, 64), "no component 64"),
        (lambda: TRUE, "expected hypotheses"),
    ],
)
def test_bad_hypotheses_are_named(model, make, message):
    with pytest.raises(ml.MixlensError, match=message):
        ml.check(make(), model, TASK, n_sequences=8)


def supports(measured, margin, *, above):
    return (judge.above if above else judge.below)(measured(0.05), margin) == "supported"


def mean(values):
    return evidence.jackknife(lambda c: c / c.sum(axis=1, keepdims=True) @ values, len(values))


def null_rivals(rng):
    # Exactly a tenth of all rivals are not led.
    leads = rng.normal(scipy.stats.norm.ppf(0.9), 1, 100) + rng.normal(0, 0.3, (30, 100))
    return supports(evidence.lead(mean(leads), 0.9, sampled=True), 0, above=True)


def null_signs(rng):
    wins, losses, _ = rng.multinomial(200, [0.35, 0.15, 0.5])
    return supports(evidence.imbalance(wins, losses, 200), 0.1, above=False)


def gaussian_hsic(rho):
    """HSIC of two standard normals with this correlation, in closed form."""
    variance = 2 * scipy.stats.norm.ppf(0.75) ** 2  # the squared median distance

    def expectation(covariance):
        return (
            np.linalg.det(np.eye(2) + np.array([[2, covariance], [covariance, 2]]) / variance)
            ** -0.5
        )

    return expectation(2 * rho) + expectation(0) - 2 * expectation(rho)


def correlated(rng, n, rho=0.45):
    x, noise = rng.normal(size=(2, n))
    return x, rho * x + np.sqrt(1 - rho**2) * noise


def test_dependence_matches_the_closed_form():
    found = evidence.dependence(*correlated(np.random.default_rng(0), 1000, rho=0.8))(0.05)
    assert found.low < gaussian_hsic(0.8) / gaussian_hsic(1) < found.high < found.low + 0.15


def null_dependence(rng):
    truth = gaussian_hsic(0.45) / gaussian_hsic(1)
    return supports(evidence.dependence(*correlated(rng, 100)), truth, above=False)


@pytest.mark.parametrize("n", [20, 100])
def test_false_support_for_a_long_tailed_mean_is_within_the_level(n):
    means = mean(np.random.default_rng(0).lognormal(size=(n, 10_000)))(0.05)
    assert np.mean(means.high < np.exp(0.5)) <= 0.05


NULLS = {
    "rivals": null_rivals,
    "signs": null_signs,
    "dependence": null_dependence,
}


@pytest.mark.parametrize("case", NULLS.values(), ids=NULLS)
def test_false_support_at_the_margin_is_within_the_level(case):
    rng = np.random.default_rng(0)
    assert np.mean([case(rng) for _ in range(300)]) <= 0.05


@pytest.mark.slow
def test_false_support_of_whole_checks_is_within_the_level(model):
    """Each margin is set to the quantity's true value, where a false claim is hardest to tell."""

    def claims(kl=0.05, faithfulness=0.5, drop=0.5, score=0.5):
        yield c.Implements(TRUE, "BICL", kl=kl)
        yield c.Faithful(TRUE.replace("0.0", ""), faithfulness=faithfulness)
        yield c.Implements(TRUE, "BICL", drop=drop)
        yield c.Attends("1.0", "induction", score=score)

    options = {"ablation": "zero"}
    truth = ml.check(list(claims()), model, TASK, n_sequences=6000, seed=10**6, **options)
    kl = truth["value"].sel(criterion="KL from the mechanism")[0].item()
    for claim in claims(kl, *truth["effect"].values[1:]):
        found = [
            verdicts(claim, model, n_sequences=30, seed=seed, **options) for seed in range(200)
        ]
        assert found.count("supported") <= 0.05 * 200
