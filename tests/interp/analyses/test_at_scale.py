"""The shortcuts that keep analyses small and fast give what the plain computation gives."""

import numpy as np
import pytest
import scipy
import torch

import mixlens as ml
from mixlens.interp.analyses import attention, behaviour, component_scores, prior_fit, probes
from mixlens.interp.analyses.points import thinned
from mixlens.interp.analyses.reweighting import GAP, nearest_reweighting
from mixlens.tasks.output import Categorical
from mixlens.tasks.sampling import FEW_ROWS, mixed_rows

TASK = ml.MarkovMixture(3, 4, length=24)


@pytest.mark.parametrize(("n", "k"), [(1, 3), (3, 8), (30, 6)])
def test_the_nearest_reweighting_is_that_of_a_general_solver(n, k):
    rng = np.random.default_rng(0)
    p, q = (0.999 * rng.dirichlet(np.full(k, 0.3), size) + 0.001 / k for size in (6, (6, n)))
    found = nearest_reweighting(torch.tensor(p), torch.tensor(q))
    for target, components, distance in zip(p, q, found, strict=True):
        best = scipy.optimize.minimize(
            lambda w, p, q: scipy.special.rel_entr(p, w @ q).sum(),
            np.full(n, 1 / n),
            args=(target, components),
            bounds=[(0, 1)] * n,
            constraints={"type": "eq", "fun": lambda w: w.sum() - 1},
            tol=1e-10,
        )
        assert best.fun - 1e-6 <= distance <= best.fun + GAP


def test_thinning_keeps_every_position_alike_and_every_sequence():
    chosen = torch.arange(100) < torch.tensor([1, 100]).repeat(500)[:, None]
    assert thinned(chosen, 10**6, np.random.default_rng(0)).equal(chosen)
    kept = thinned(chosen, 10_100, np.random.default_rng(0))
    assert (kept <= chosen).all()
    assert kept.any(dim=1).all()
    assert kept[1::2].double().mean(dim=0) == pytest.approx(0.2, abs=0.07)


def test_a_sample_of_positions_estimates_the_same_reweighting(monkeypatch):
    def measured():
        result = ml.behaviour(TASK.mechanisms()["BICL"], TASK, n_sequences=30)
        return result.sel(behaviour="reweighted components")

    whole = measured()
    monkeypatch.setattr(behaviour, "_MOST_ENTRIES", 12 * 200)
    sample = measured()
    assert ml.provenance(sample)["settings"]["n_reweighted"] < 250
    assert sample["distance_low"] < whole["distance"] < sample["distance_high"]


def test_a_probe_on_a_sample_of_positions_finds_the_planted_direction(random_model, monkeypatch):
    monkeypatch.setattr(probes, "_MOST_POINTS", 400)
    model = random_model(d_vocab=4, positional_embedding_type="rotary")
    result = ml.probe(model, TASK, labels=lambda tokens: (tokens == 2).float(), n_sequences=60)
    assert ml.provenance(result)["settings"]["n_points"] < 500
    read = model.W_E.detach().numpy() @ result["direction"].values[0, 0]
    np.testing.assert_allclose(read - read[0], [0, 0, 1, 0], atol=0.02)


def test_components_that_no_sequence_has_do_not_spoil_the_task_vectors(random_model):
    task = ml.MarkovMixture(40, 4, length=24, alpha=0.2)
    with pytest.warns(ml.MixlensWarning, match="mostly noise"):
        result = ml.task_vectors(random_model(d_vocab=4), task, n_sequences=40)
    assert result["task_r2"].min() > -2


def test_specialization_cuts_its_default_down_and_says_so(random_model, monkeypatch):
    monkeypatch.setattr(component_scores, "_MANY_TOKENS", 0)
    monkeypatch.setattr(component_scores, "_MOST_TOKENS", 2 * 20 * 24)
    monkeypatch.setattr(component_scores, "_FEW_POOLS", 0)
    task = ml.MarkovMixture(3, 4, length=24, prior=[0.2, 0.3, 0.5])
    with pytest.warns(ml.MixlensWarning):
        result = ml.specialization(random_model(d_vocab=4), task, parts="0.0", ablation="zero")
    assert result["component"].values.tolist() == ["chain 1", "chain 2"]
    assert "only the 2 likeliest of 3" in result["warnings"].item()
    assert ml.provenance(result)["settings"]["n_sequences"] == 20


def test_sequences_of_given_components_follow_them():
    batch = TASK.sample_components([2, 0, 2])
    assert batch.component.tolist() == [2, 0, 2]
    rows = TASK.matrices[batch.component[:, None], batch.tokens]
    np.testing.assert_allclose(batch.truth.exp(), rows, atol=1e-6)


def test_pattern_scores_do_not_depend_on_the_blocks_of_queries(random_model, monkeypatch):
    model, options = random_model(d_vocab=4), {"positions": "3:20", "n_sequences": 20}
    whole = ml.pattern_scores(model, TASK, **options)
    monkeypatch.setattr(attention, "_BLOCK_ELEMENTS", 1000)
    blocks = ml.pattern_scores(model, TASK, **options)
    for name in ("score", "distance"):
        np.testing.assert_allclose(blocks[name], whole[name], atol=1e-5)


def test_markov_probes_of_a_model_are_those_of_its_plain_function(random_model):
    model = random_model(d_vocab=4)
    cached, plain = (
        ml.markov_probes(each, TASK, n_sequences=20) for each in (model, lambda x: model(x))
    )
    for name in ("bigram_utilisation", "retrieval_proximity"):
        np.testing.assert_allclose(cached[name], plain[name], atol=1e-5)


def test_the_prior_s_gradient_is_the_same_with_positions_grouped_by_row(monkeypatch):
    rng = np.random.default_rng(0)
    atoms, counts, targets = (
        torch.tensor(rng.random(shape)).float() for shape in ((4, 4, 5), (30, 5, 4), (30, 4))
    )
    rows = torch.tensor(rng.integers(3, size=30))
    descent = prior_fit.Descent("transitions", atoms, counts, rows, targets)
    arguments = slice(10, 30), descent.prior().states.log()
    expected = descent.gradient(*arguments)
    monkeypatch.setattr(prior_fit, "FEW_ROWS", 0)
    torch.testing.assert_close(descent.gradient(*arguments), expected)


@pytest.mark.parametrize("n_rows", [1, FEW_ROWS, FEW_ROWS + 1, 40])
def test_each_place_mixes_the_row_that_it_names(n_rows):
    generator = torch.Generator().manual_seed(n_rows)
    weights = torch.rand(3, 5, 7, generator=generator)
    tables = torch.rand(n_rows, 4, 7, generator=generator)
    rows = torch.randint(n_rows, (5, 3), generator=generator).T
    expected = torch.einsum("abc,abnc->abn", weights, tables[rows])
    torch.testing.assert_close(mixed_rows(weights, tables, rows), expected)


def test_a_prepared_divergence_has_the_value_and_the_gradient_of_kl():
    p = torch.tensor([[0.5, 0.5, 0.0], [0.2, 0.3, 0.5], [1.0, 0.0, 0.0], [0.5, 0.0, 0.5]])
    q = torch.tensor([[0.1, 0.6, 0.3], [0.2, 0.3, 0.5], [0.5, 0.5, 0.0], [0.5, 0.5, 0.0]])
    log_q = q.log().requires_grad_()
    kl = Categorical().divergence_from(p.log())(log_q)
    expected = scipy.special.rel_entr(p.numpy(), q.numpy()).sum(axis=1)
    np.testing.assert_allclose(kl.detach(), expected, atol=1e-6)
    kl[:3].sum().backward()
    torch.testing.assert_close(log_q.grad[:3], -p[:3])


def test_a_sample_of_positions_estimates_the_same_sharing(monkeypatch):
    whole = ml.information_sharing(TASK, n_sequences=200)
    monkeypatch.setattr(behaviour, "_MOST_ENTRIES", 3 * 4 * 1000)
    some = ml.information_sharing(TASK, n_sequences=200)
    names = [name for name in whole if f"{name}_low" in whole]
    assert any(some[name] != whole[name] for name in names)
    for name in names:
        assert some[f"{name}_low"] - 1e-6 <= whole[name] <= some[f"{name}_high"] + 1e-6


@pytest.mark.parametrize(
    "name",
    ["decompose", "decompose_logits", "kl_by_context", "statistics_used", "specialization"],
)
def test_what_cannot_fit_is_refused_before_its_sample_is_drawn(name, random_model, monkeypatch):
    task, sample = ml.MarkovMixture(64, 10, length=512), ml.MarkovMixture.sample

    def only_small(self, n, **options):
        assert n <= 300
        return sample(self, n, **options)

    monkeypatch.setattr(ml.MarkovMixture, "sample", only_small)
    with pytest.raises(ml.MixlensError, match="past the limit"):
        getattr(ml, name)(random_model(d_vocab=10), task, n_sequences=100_000)
