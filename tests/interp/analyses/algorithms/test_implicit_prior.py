import numpy as np
import pytest
import torch
import xarray as xr

import mixlens as ml
from mixlens.interp.analyses.implicit_prior import (
    PriorFitter,
    memorisation_threshold,
    memorised_components,
)
from mixlens.interp.analyses.prior_fit import Descent
from mixlens.interp.analyses.prior_prompts import draw_prompts, transition_counts
from tests.planted_algorithms import (
    blend,
    foreign_to,
    forgetful_bayes,
    planted_algorithms,
    sharpened,
    third_of,
)

QUICK = {"n_sequences": 400, "fit_steps": 200}


@pytest.mark.parametrize("window", [None, 1, 3, 30])
def test_counts_match_a_loop(window):
    states = torch.randint(3, (4, 12), generator=torch.Generator().manual_seed(0))
    states[:, 0] = -1
    positions = torch.tensor([[0, 1, 5, 5, 10]] * 4)
    counts = transition_counts(states, positions, 3, window)
    for (row, place), last in np.ndenumerate(positions.numpy()):
        expected = torch.zeros(4, 3)
        for t in range(1, last + 1)[-window if window else 0 :]:
            expected[states[row, t - 1], states[row, t]] += 1
        assert torch.equal(counts[row, place], expected)


@pytest.mark.parametrize(
    ("evidence", "rows", "free_start"),
    [
        ("transitions", 3, False),
        ("transitions", 3, True),
        ("unigram", 3, False),
        ("unigram", 1, False),
    ],
)
def test_the_gradient_matches_autograd(evidence, rows, free_start):
    generator = torch.Generator().manual_seed(0)
    atoms = torch.randn(rows, 3, 5, generator=generator).softmax(1)
    counts = torch.randint(3, (20, 4, 3), generator=generator).float()
    row = torch.randint(rows, (20,), generator=generator)
    targets = torch.randn(20, 3, generator=generator).softmax(1)
    descent = Descent(evidence, atoms, counts, row, targets, atoms[0] if free_start else None)
    log_start = descent.prior().states.log()
    values = descent.values.clone().requires_grad_()
    logs = values[:-6].view(-1, 3, 5).log_softmax(1)
    if free_start:
        scores = torch.einsum("bij,ija->ba", counts, logs)
    elif evidence == "transitions":
        scores = torch.einsum("bij,ija->ba", counts, torch.cat([logs, log_start[None]]))
    else:
        scores = counts.sum(1) @ logs[-1]
    posterior = (values[-6:-1] + scores / values[-1].exp()).softmax(1)
    predicted = torch.einsum("ba,bja->bj", posterior, logs.exp()[row])
    ((predicted - targets).square().sum() / 2).backward()
    gradient = descent.gradient(slice(None), log_start)
    torch.testing.assert_close(gradient, values.grad, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(("n", "k"), [(3, 4), (40, 4), (2, 2)])
def test_each_prompt_follows_the_chain_that_it_is_said_to(n, k):
    task = ml.MarkovMixture(n, k, length=400)
    prompts = draw_prompts(task, 1000, fresh=False, seed=0)
    for source, matrix in enumerate(torch.cat([task.matrices, prompts.placebo])):
        seen = prompts.counts[prompts.source == source, -1, :k].sum(0)
        assert (seen - seen.sum(1, keepdim=True) * matrix).abs().sum() < 0.1 * seen.sum()


def test_placebos_as_near_as_the_training_components_lower_the_threshold():
    far, placebo = torch.ones(32), torch.tensor([0.03, 0.04] + [0.3] * 30)
    for near, called in [(2, 0), (32, 32)]:
        distance = torch.tensor([0.05] * near + [0.3] * (32 - near))
        assert (distance < memorisation_threshold(distance, far, far, placebo, far)).sum() == called


@pytest.mark.slow
@pytest.mark.parametrize(("n", "seeds"), [(16, [0]), (32, range(5))])
def test_planted_predictors_have_memorised_what_they_know(n, seeds):
    knowing = ["ULBA", "BLBA", "tempered BLBA", "windowed BLBA", "Bayes over a third", "blend"]
    ignorant = ["UICL", "BICL", "sharpened BICL", "windowed BICL", "recency-weighted BICL"]
    ignorant += ["trigram ICL", "lag-2 ICL", "Bayes over a foreign pool"]
    called = {name: [] for name in knowing + ignorant}
    for seed in seeds:
        task = ml.MarkovMixture(n, seed=seed)
        planted = {name: predictor for name, (predictor, _) in planted_algorithms(task).items()}
        planted["blend"] = blend((0.5, planted["BLBA"]), (0.5, planted["BICL"]))
        fit = PriorFitter(task, seed=seed)
        for name, calls in called.items():
            calls.append(fit(planted[name])["memorised"].values)
    known = dict.fromkeys(knowing, n) | {"Bayes over a third": third_of(task).n_chains}
    false = []
    for name, calls in called.items():
        right, wrong = np.split(np.array(calls), [known.get(name, 0)], axis=1)
        assert (
            right.sum()
            >= (0.8 if name in ("ULBA", "windowed BLBA", "blend") else 0.95) * right.size
        ), name
        assert len(seeds) == 1 or wrong.sum() <= 0.05 * wrong.size, name
        false.extend(wrong.flat)
    assert np.mean(false) <= 0.05


def test_it_recovers_the_weights_and_the_temperature():
    task = ml.MarkovMixture(3, prior=[0.6, 0.3, 0.1], length=48)
    result = ml.implicit_prior(task.tempered(3.0), task)
    assert result["evidence"] == "transitions"
    assert result["temperature"].item() == pytest.approx(3, rel=0.05)
    assert 0.99 < result["r2_low"] <= result["r2"] <= result["r2_high"] <= 1
    apart = (task.matrices[:, None] - torch.tensor(result["matrices"].values)).abs().sum(3).mean(2)
    mass = (apart / 2 < 0.1).double().numpy() @ result["weight"].values
    assert mass == pytest.approx([0.6, 0.3, 0.1], abs=0.03)
    assert result["distance"].values == pytest.approx(
        apart[range(3), result["nearest_atom"].values] / 2, abs=1e-6
    )


def test_the_training_pool_has_no_part_in_a_fit_on_fresh_prompts():
    task, other = ml.MarkovMixture(6), ml.MarkovMixture(9, seed=1)
    own, foreign = (
        ml.implicit_prior(task.bayes, t, prompts="fresh", **QUICK) for t in (task, other)
    )
    xr.testing.assert_equal(own["matrices"], foreign["matrices"])
    assert (own["n_memorised"], foreign["n_memorised"]) == (6, 0)


@pytest.mark.parametrize(
    "options", [{"transition_tokens": True}, {"bos": 0, "token_ids": [5, 2, 3]}]
)
def test_the_fitted_predictor_reads_the_tasks_tokens(options):
    task = ml.MarkovMixture(3, 3, length=48, **options)
    result = ml.implicit_prior(task.bayes, task, **QUICK)
    assert result["n_memorised"] == 3
    fitted, tokens = ml.prior_predictor(result, task), task.sample(20).tokens
    exact = ml.MarkovMixture.from_matrices(
        result["matrices"].values, result["weight"].values, **options
    )
    expected = exact.tempered(result["temperature"].item())(tokens)
    torch.testing.assert_close(fitted(tokens).exp(), expected.exp(), atol=1e-3, rtol=0)
    mechanisms = {"fitted": fitted, "BICL": task.mechanisms()["BICL"]}
    assert (
        ml.decompose(task.bayes, task, mechanisms=mechanisms, n_sequences=30)["leader"] == "fitted"
    )
    with pytest.raises(ml.MixlensError, match="fitted on chains of 3 states"):
        ml.prior_predictor(result, ml.CoinMixture())
    with pytest.raises(ml.MixlensError, match="which has temperature"):
        ml.prior_predictor(result.drop_vars("temperature"), task)


def test_a_confident_learner_has_not_memorised_matrices_with_zeros():
    rng = np.random.default_rng(0)
    cycles = [
        np.eye(5)[np.roll(order, 1)][order.argsort()] for order in rng.random((6, 5)).argsort()
    ]
    matrices = [0.8 * cycle + 0.2 * cycle @ cycle for cycle in cycles]
    task = ml.MarkovMixture.from_matrices(np.unique(matrices, axis=0))
    fit = PriorFitter(task)
    assert fit(task.bayes)["memorised"].all()
    assert not fit(sharpened(task.mechanisms()["BICL"], 1.3))["memorised"].any()


@pytest.mark.parametrize("prompts", ["training", "fresh"])
def test_coins(prompts):
    task = ml.CoinMixture([0.1, 0.6, 0.85], max_flips=64)
    fit = PriorFitter(task, prompts=prompts)
    two = ml.CoinMixture([0.1, 0.85]).bayes
    result = fit(two)
    assert result["memorised"].values.tolist() == [True, False, True]
    tokens = task.sample(10).tokens
    fitted = ml.prior_predictor(result, task)
    torch.testing.assert_close(fitted(tokens).exp(), two(tokens).exp(), atol=0.02, rtol=0)
    assert fit(task.mechanisms()["generalist"])["n_memorised"] == 0
    lines = ml.plots.recovered_matrices(result).get_lines()
    assert [line.get_xdata()[0] for line in lines] == [0.1, 0.85, 0.6]


def test_a_poor_fit_or_a_uniform_predictor_has_memorised_nothing():
    task = ml.MarkovMixture(4)
    fit, noise = PriorFitter(task, **QUICK), planted_algorithms(task)["hash"][0]
    noisy = fit(blend((0.6, task.bayes), (0.4, noise)))
    assert "poor fit" in noisy["warnings"].item()
    assert noisy["n_memorised"] == 0
    uniform = fit(lambda tokens: torch.zeros(*tokens.shape, 4))
    assert uniform["n_memorised"] == 0


def test_a_predictor_that_forgets_is_fitted_on_its_window():
    task = ml.MarkovMixture(4)
    forgetful, tokens = forgetful_bayes(task, window=8), task.sample(10).tokens
    result = ml.implicit_prior(forgetful, task, **QUICK)
    assert (result["window"], result["n_memorised"]) == (8, 4)
    assert "last 8 tokens" in result["warnings"].item()
    fitted = ml.prior_predictor(result, task)
    assert (fitted(tokens).exp() - forgetful(tokens).exp()).abs().mean() < 0.02


def test_a_pool_larger_than_the_prior_is_warned_of():
    task = ml.MarkovMixture(80)
    result = ml.implicit_prior(ml.MarkovMixture(4).bayes, task, n_atoms=12, **QUICK)
    assert result["memorised"].values.nonzero()[0].tolist() == [0, 1, 2, 3]
    assert "12 atoms for 80" in result["warnings"].item()


@pytest.mark.parametrize(
    ("loose", "exact", "called"), [(3, 0, 0), (10, 0, 0), (12, 0, 12), (3, 2, 2), (10, 2, 12)]
)
def test_a_few_loose_matches_are_chance(loose, exact, called):
    """At 5% each, 12 or more of 128 pass in 3% of fits, and 11 or more in 6%."""
    distance = np.array([0.09] * loose + [0.01] * exact + [0.3] * (128 - loose - exact))
    assert memorised_components(distance, np.full(128, 0.1), exact=0.03).sum() == called


@pytest.mark.slow
def test_chains_that_the_predictor_never_saw_are_not_memorised():
    task = ml.MarkovMixture(128)
    result = ml.implicit_prior(foreign_to(task).bayes, task)
    assert (result["explained"], result["n_memorised"]) == (True, 0)


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        (ml.DyckMixture(), {}, "Markov chains or of coins"),
        (ml.CoinMixture(), {"evidence": "transitions"}, "no transitions"),
        (ml.MarkovMixture(4), {"prompts": "ood"}, "prompts"),
        (ml.MarkovMixture(4), {"n_atoms": 0}, "n_atoms"),
        (ml.MarkovMixture(4, 300), {}, "past the limit"),
    ],
)
def test_refusals(task, options, message):
    with pytest.raises(ml.MixlensError, match=message):
        ml.implicit_prior(lambda tokens: tokens, task, **options)


def test_a_sweep_says_from_when_each_chain_is_memorised(tmp_path):
    for n in (3, 5):
        (folder := tmp_path / f"n={n}").mkdir()
        for step in (1, 2, 3):
            (folder / f"step_{step}.pt").write_text(str(step))
    task = ml.MarkovMixture(3, length=48)
    knows = {1: [0, 1], 2: [0], 3: [0, 1]}

    def load(path):
        chains = task.matrices[knows[int(path.read_text())]]
        return ml.MarkovMixture.from_matrices(chains).bayes

    series = ml.open_series(tmp_path / "n=3", task=task, loader=load)
    result = ml.implicit_prior(series, **QUICK)
    np.testing.assert_equal(result["memorised_from"].values, [1, 3, np.nan])
    alone = ml.implicit_prior(series.thinned(1), **QUICK)
    xr.testing.assert_equal(alone["matrices"], result["matrices"].sel(step=[3]))
    with pytest.raises(ml.MixlensError, match="choose one"):
        ml.prior_predictor(result, task)

    dots = ml.plots.memorisation(result).collections[0].get_offsets()
    assert dots.tolist() == [[0, 0], [1, 0], [2, 0], [0, 1], [2, 1]]
    true, recovered = ml.plots.recovered_matrices(result, most=1).collections
    np.testing.assert_allclose(true.get_array(), recovered.get_array(), atol=0.03)

    sweep = ml.implicit_prior(ml.open_sweep(tmp_path, task=lambda n: task, loader=load), **QUICK)
    assert set(sweep["memorised_from"].dims) == {"n", "component"}
    for line in ml.plots.memorisation(sweep).get_lines():
        assert line.get_ydata() == pytest.approx([2 / 3, 1 / 3, 2 / 3])
    with pytest.raises(ml.MixlensError, match="choose one n"):
        ml.plots.recovered_matrices(sweep)
