"""Planted algorithms are named, planted falsehoods aren't, and the ceiling matches enumeration."""

import itertools
from collections import Counter, defaultdict

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import mixlens as ml
from mixlens.interp.analyses.statistics import StatisticsReader
from tests import planted_algorithms as planted

TASK = ml.MarkovMixture(8, 3, length=32)
FOUR = ["token", "unigram", "successors", "bigram"]
QUICK = {"n_sequences": 120, "learn": False}


def misnamed(task, **options):
    read = StatisticsReader(task, **options)
    named = {
        name: (read(f)["reads"].item(), right)
        for name, (f, right) in planted.planted_algorithms(task).items()
    }
    return {name: pair for name, pair in named.items() if pair[0] != pair[1]}


def test_the_four_mechanisms_are_named():
    task = ml.MarkovMixture(32, length=48)
    read = StatisticsReader(task, statistics=FOUR, n_sequences=300)
    named = {name: read(f)["reads"].item() for name, f in task.mechanisms().items()}
    assert named == {"UICL": "unigram", "ULBA": "unigram", "BICL": "successors", "BLBA": "bigram"}


@pytest.mark.slow
def test_planted_algorithms_are_named():
    assert misnamed(ml.MarkovMixture(32, length=48), n_sequences=300) == {}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
def test_planted_algorithms_are_named_with_the_defaults(seed):
    assert misnamed(ml.MarkovMixture(32, seed=seed), seed=seed) == {}


def test_windows_lags_orders_and_blends_are_recovered():
    read = StatisticsReader(TASK, **QUICK)
    for predictor, name, parameter in [
        (planted.counting(3, window=11), "windowed successors", 11),
        (planted.counting(3, (), decay=0.5**0.25), "recency-weighted unigram", 4),
        (planted.lagged_row(TASK.matrices[0], 7), "lagged token", 7),
        (planted.counting(3, (3,)), "lagged successors", 3),
        (planted.counting(3, (0, 1, 2)), "n-gram successors", 4),
    ]:
        used = read(predictor)
        assert (used["reads"], used["parameter"].sel(statistic=name)) == (name, parameter)
        assert str(parameter) in used["description"].item()
    both = planted.blend(
        (0.6, planted.counting(3, (0, 1))), (0.4, planted.lagged_row(torch.eye(3) + 0.3, 5))
    )
    assert read(both)["reads"] == "combined"


def test_the_ceiling_matches_enumeration():
    task, predictor = ml.MarkovMixture(3, 2, length=7), planted.counting(2, window=3)
    prompts = torch.tensor(list(itertools.product(range(2), repeat=7)))
    p = (task.log_likelihoods(prompts)[:, -1].exp() @ task.prior).numpy()
    y = predictor(prompts)[:, -1].softmax(-1)[:, 0].numpy() - 0.5
    classes = defaultdict(list)
    for index, prompt in enumerate(prompts.tolist()):
        classes[prompt[0], frozenset(Counter(itertools.pairwise(prompt)).items())].append(index)
    exact = sum((p[rows] @ y[rows]) ** 2 / p[rows].sum() for rows in classes.values()) / (p @ y**2)
    options = {"positions": -1, "statistics": ["bigram"], "learn": False, "n_sequences": 200}
    runs = [ml.statistics_used(predictor, task, seed=seed, **options) for seed in range(8)]
    assert exact < 0.9
    assert np.mean([run["ceiling"] for run in runs]) == pytest.approx(exact, abs=0.03)
    assert sum(bool(run["ceiling_low"] <= exact <= run["ceiling_high"]) for run in runs) >= 6


def test_uniform_and_unexplained_predictors():
    read = StatisticsReader(TASK, statistics=FOUR, **QUICK)
    assert read(lambda tokens: torch.zeros(*tokens.shape, 3))["reads"] == "nothing"
    used = read(planted.counting(3, window=4))
    assert (used["reads"], used["explained"]) == ("none of these", False)
    assert "no statistic explains" in used["warnings"].item()
    assert (used["r2_low"] <= used["r2"]).all()
    assert (used["r2"] <= used["r2_high"]).all()


def test_noise_is_named_and_left_out():
    bicl = TASK.mechanisms()["BICL"]

    def noise(tokens):
        """Keyed by the row, as that of a knockout is."""
        return torch.randn(*tokens.shape, 3, generator=torch.Generator().manual_seed(0))

    read = StatisticsReader(TASK, statistics=FOUR, **QUICK)
    pure = read(noise)
    assert (pure["reads"], pure["description"].item()[:5]) == ("none of these", "noise")
    noisy = read(planted.blend((0.5, bicl), (0.5, noise)))
    tokens = TASK.sample(500).tokens
    signal, added = ((f(tokens).softmax(-1) - 1 / 3).square().mean() for f in (bicl, noise))
    assert noisy["reads"] == "successors"
    assert noisy["noise"].item() == pytest.approx(float(added / (added + signal)), abs=0.05)
    assert read(bicl)["noise"] == 0


def test_repeated_prompts_count_once():
    tokens, options = TASK.sample(12).tokens, {"statistics": FOUR, "learn": False}
    once, repeated = (
        ml.statistics_used(planted.hashed(3), TASK, data=data, **options)["best_r2"].item()
        for data in (tokens, tokens.repeat(30, 1))
    )
    assert repeated == pytest.approx(once, abs=1e-4)
    with pytest.raises(ml.MixlensError, match="only 4 different sequences"):
        ml.statistics_used(TASK.bayes, TASK, data=tokens[:4].repeat(30, 1))


def test_a_prompt_may_be_only_the_start_token():
    task = ml.MarkovMixture(3, 3, length=24, bos=1, token_ids=[5, 0, 3])
    prompts = [row[: 1 + i % 20].tolist() for i, row in enumerate(task.sample(120).tokens)]
    used = ml.statistics_used(planted.counting(6, ()), task, data=prompts, statistics=FOUR)
    assert used["reads"] == "unigram"


def test_it_learns_under_inference_mode_and_leaves_the_random_state():
    predictor, options = planted.counting(3, window=4), {"statistics": "unigram", "n_sequences": 40}
    state = torch.get_rng_state()
    with torch.inference_mode():
        inside = ml.statistics_used(predictor, TASK, **options)
    assert torch.equal(torch.get_rng_state(), state)
    assert inside["best_r2"] == ml.statistics_used(predictor, TASK, **options)["best_r2"] < 0.9


def test_knockouts_add_a_dimension(random_model):
    model, task = (
        random_model(d_vocab=3, d_vocab_out=3, n_ctx=16),
        ml.MarkovMixture(2, 3, length=12),
    )
    options = {"knockouts": ["0.0"], "statistics": FOUR, **QUICK}
    assert (ml.statistics_used(model, task, **options)["noise"] == 0).all()
    used = ml.statistics_used(model, task, ablation="noise", **options)
    assert used["noise"].sel(part="intact") == 0 < used["noise"].sel(part="0.0")


def test_a_knockouts_intervals_hold_the_error_of_its_means(random_model):
    model = random_model(d_vocab=3, d_vocab_out=3, n_ctx=16)
    task, options = ml.MarkovMixture(2, 3, length=12), {"statistics": ["token"], **QUICK}
    used = ml.statistics_used(model, task, knockouts=["0.0"], **options).sel(part="0.0")
    without = ml.Knockout("0.0").apply(model, task.sample(QUICK["n_sequences"]))
    fixed = ml.statistics_used(without, task, **options)
    for name in ("best_r2", "ceiling"):
        assert used[name].item() == pytest.approx(fixed[name].item(), abs=1e-4)
        assert used[f"{name}_low"] <= fixed[f"{name}_low"] + 1e-4
        assert used[f"{name}_high"] >= fixed[f"{name}_high"] - 1e-4
    assert used["best_r2_high"] - used["best_r2_low"] > fixed["best_r2_high"] - fixed["best_r2_low"]


def parity(tokens):
    return (tokens == 0).cumsum(dim=1) % 2


def test_users_and_their_tasks_add_statistics():
    class WithParity(ml.Mixture):
        def statistics(self):
            return {"parity": parity}

    class Die:
        def sample(self, n, length, rng):
            return rng.integers(3, size=(n, length))

        def log_probs(self, tokens):
            return torch.zeros(len(tokens), tokens.shape[1] + 1, 3).log_softmax(-1)

    def predictor(tokens):
        return 2.0 * F.one_hot(parity(tokens), 3)

    assert ml.statistics_used(predictor, TASK, **QUICK)["reads"] == "none of these"
    assert (
        ml.statistics_used(predictor, TASK, statistics={"mine": parity}, **QUICK)["reads"] == "mine"
    )
    own = ml.statistics_used(predictor, WithParity({"die": Die()}, d_vocab=3, length=32), **QUICK)
    assert own["reads"] == "parity"
    assert np.isnan(own["ceiling"])


@pytest.mark.parametrize(
    "options", [{"transition_tokens": True}, {"token_ids": [4, 2, 3], "bos": 0}]
)
def test_encoded_states_are_decoded(options):
    task = ml.MarkovMixture(8, 3, length=24, **options)
    used = ml.statistics_used(task.mechanisms()["BICL"], task, **QUICK)
    assert used["reads"] == "successors"
    assert used["ceiling"].item() == pytest.approx(1, abs=1e-4)


def test_coins_and_ragged_prompts():
    task = ml.CoinMixture(max_flips=40)
    used = ml.statistics_used(task.windowed(6), task, **QUICK)
    assert used["description"] == "how often each token occurred, among the last 6 tokens"
    prompts = [row[: 5 + i % 20].tolist() for i, row in enumerate(TASK.sample(120).tokens)]
    used = ml.statistics_used(TASK.mechanisms()["UICL"], TASK, data=prompts, learn=False)
    assert used["reads"] == "unigram"
    assert np.isnan(used["ceiling"])


def test_any_token_task_gets_the_generic_statistics():
    task = ml.DyckMixture()

    def repeating(tokens):
        return F.one_hot(tokens, task.d_vocab).cumsum(dim=1).add(1).log()

    assert ml.statistics_used(repeating, task, statistics=FOUR, **QUICK)["reads"] == "unigram"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"statistics": ["bigrams"]}, "bigram"),
        ({"statistics": []}, "no statistics"),
        ({"statistics": {"token": parity}}, "name of its own"),
        ({"statistics": {"mine": lambda tokens: tokens[0]}}, "must map tokens"),
        ({"statistics": {"mine": lambda tokens: tokens / 0}}, "NaN or infinity"),
        ({"n_sequences": 4}, "at least 8"),
        ({"n_sequences": 10**7}, "past the limit"),
        ({"task": ml.MarkovMixture(2, 100)}, "limit of 32"),
        ({"data": [[0, 1, 7]] * 10}, "token 7"),
    ],
)
def test_bad_input_is_refused(options, message):
    with pytest.raises(ml.MixlensError, match=message):
        ml.statistics_used(TASK.bayes, **{"task": TASK, "n_sequences": 20} | options)


def test_a_result_does_not_depend_on_what_was_read_before():
    options = {"statistics": ["windowed successors", "lagged token"], **QUICK}
    read, predictor = StatisticsReader(TASK, **options), planted.counting(3, window=9)
    alone = StatisticsReader(TASK, **options)(predictor)
    read(planted.counting(3, window=14))
    np.testing.assert_allclose(read(predictor)["r2"], alone["r2"], atol=1e-6)
