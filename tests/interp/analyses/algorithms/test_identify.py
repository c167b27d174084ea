import pytest
import torch

import mixlens as ml
from mixlens.interp.analyses.identify import Identifier
from tests.planted_algorithms import blend, counting, hashed, lagged_row, planted_algorithms

TASK = ml.MarkovMixture(12, 4, length=64)
PLANTED = planted_algorithms(TASK)
FOUR = ["token", "unigram", "successors", "bigram"]


@pytest.fixture(scope="module")
def identify():
    return Identifier(TASK, statistics=FOUR, n_sequences=400)


def test_an_overconfident_learner_is_no_retrieval(identify):
    result = identify(PLANTED["sharpened BICL"][0])
    assert result["algorithm"] == "overconfident BICL"
    assert float(result["sharpness"].sel(mechanism="BICL")) == pytest.approx(1.5, abs=0.05)
    assert result["weight"].sel(mechanism="BLBA") < 0.005
    for words in ("1.5 times", "memorised none of the 12"):
        assert words in result["answer"].item()


@pytest.mark.slow
def test_a_foreign_pool_is_not_memorised(identify):
    result = identify(PLANTED["Bayes over a foreign pool"][0])
    assert result["algorithm"] == "Bayes over a prior of its own"
    assert (result["n_memorised"], result["memorised"].any()) == (0, False)
    assert "memorised none of the 12" in result["answer"].item()


def test_tempered_bayes_is_no_blend(identify):
    result = identify(PLANTED["tempered BLBA"][0])
    assert result["algorithm"] == "tempered Bayes over the training pool"
    assert float(result["temperature"]) == pytest.approx(4, rel=0.15)


def test_a_hash_is_none_of_these():
    result = ml.identify(hashed(4), TASK, statistics=["token"], prior=False, n_sequences=100)
    assert (result["algorithm"], result["reads"]) == ("none of these", "none of these")
    assert result["r2"] < 0.1
    assert result["answer"].item().startswith("The model fits none of these")


@pytest.mark.parametrize(
    ("statistic", "remedy"), [("bigram", "more sequences are needed"), ("token", 'add "bigram"')]
)
def test_a_high_ceiling_is_said_to_suffice(statistic, remedy):
    def parity_of_the_zeros(tokens):
        return 3.0 * torch.nn.functional.one_hot((tokens == 0).cumsum(dim=1) % 2, 4)

    options = {"statistics": [statistic], "positions": "50%:", "prior": False, "n_sequences": 24}
    result = ml.identify(parity_of_the_zeros, TASK, **options)
    assert result["r2"] < 0.9 < result["ceiling"]
    answer = result["answer"].item()
    assert "The ceiling shows that the bigram counts suffice" in answer
    assert remedy in answer
    assert "none of these" not in answer.lower()


def test_a_prior_that_misses_retrieved_chains_is_doubted():
    task = ml.MarkovMixture(3, 3, length=2)
    result = ml.identify(task.bayes, task, statistics=FOUR, n_sequences=100)
    assert (result["algorithm"], result["n_memorised"]) == ("BLBA", 0)
    assert "may have missed" in result["answer"].item()
    for plot in (ml.plots.recovered_matrices, ml.plots.memorisation):
        with pytest.raises(ml.MixlensError, match="result of implicit_prior"):
            plot(result)


def test_the_uniform_distribution_gets_one_sentence(identify):
    result = identify(lambda tokens: torch.zeros(*tokens.shape, 4))
    assert (result["algorithm"], result["answer"].item().count(".")) == ("uniform", 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "algorithm", "memorised"),
    [
        *[(name, name, 0) for name in ("UICL", "BICL")],
        *[(name, name, 12) for name in ("ULBA", "BLBA")],
        ("mean matrix", "function of token", 0),
        ("windowed BICL", "function of windowed successors", 0),
        ("trigram ICL", "function of trigram successors", 0),
        ("lag-2 matrix", "function of lagged token", 0),
        ("Bayes over a third", "Bayes over part of the training pool", 4),
        ("Bayes over a foreign pool", "Bayes over a prior of its own", 0),
        ("hash", "none of these", 0),
    ],
)
def test_planted_algorithms_with_the_defaults(name, algorithm, memorised):
    result = ml.identify(PLANTED[name][0], TASK)
    assert (result["algorithm"].item(), int(result["n_memorised"])) == (algorithm, memorised)


def test_a_task_without_a_prior_gets_a_shorter_answer():
    task = ml.HiddenMarkovMixture.mess3(length=12)
    result = ml.identify(task.bayes, task, statistics=["belief"], n_sequences=100)
    assert (result["algorithm"].item(), result["reads"].item()) == ("bayes", "belief")
    assert "n_memorised" not in result
    assert "memorised" not in result["answer"].item()


def test_too_many_states_leave_out_the_statistics():
    task = ml.MarkovMixture(2, 40, length=60)
    result = ml.identify(counting(40, ()), task, prior=False, n_sequences=20)
    assert result["algorithm"] == "UICL"
    assert "statistics_used was left out" in result["answer"].item()
    with pytest.raises(ml.MixlensError, match="past the limit"):
        ml.identify(counting(40, ()), task, statistics=["token"], n_sequences=20)


def test_a_mechanism_that_reads_no_known_statistic_is_named():
    mechanisms = {"hash": hashed(4), "BICL": TASK.mechanisms()["BICL"]}
    options = {"statistics": ["token"], "prior": False, "n_sequences": 100}
    result = ml.identify(hashed(4), TASK, mechanisms=mechanisms, **options)
    assert (result["algorithm"], result["reads"], result["warnings"]) == ("hash", "hash", "")
    assert result["r2"].item() == pytest.approx(1)
    assert "none of these" not in result["answer"].item()


@pytest.mark.parametrize(
    ("share", "algorithms"),
    [
        (0.8, ["blend of UICL and BICL"]),
        (0.9, ["BICL", "blend of UICL and BICL"]),
        (0.98, ["BICL"]),
    ],
)
def test_a_weight_at_the_threshold_gives_both_names(share, algorithms):
    """A little of a hash leaves the weights with an interval, as a trained model's have."""
    mechanisms = {name: TASK.mechanisms()[name] for name in ("UICL", "BICL")}
    exact = blend((1 - share, mechanisms["UICL"]), (share, mechanisms["BICL"]))
    noise = hashed(4)

    def model(tokens):
        return exact(tokens) + 0.1 * noise(tokens)

    options = {"statistics": ["successors"], "prior": False, "n_sequences": 80}
    result = ml.identify(model, TASK, mechanisms=mechanisms, **options)
    assert result["algorithm"].item().split(" or ") == algorithms


def test_a_statistic_at_the_threshold_is_named_with_the_next_for_every_seed():
    """Counts of states leave about 1% unexplained, which is where they cease to suffice."""
    four, share = TASK.mechanisms(), 0.12
    model, options = blend((share, four["BICL"]), (1 - share, four["UICL"])), {"prior": False}
    options |= {"statistics": ["unigram", "successors"], "n_sequences": 80}
    reads = {ml.identify(model, TASK, seed=seed, **options)["reads"].item() for seed in range(2)}
    assert reads == {"unigram or successors"}


def test_a_model_near_one_mechanism_mostly_runs_it():
    model = blend((0.85, TASK.mechanisms()["BICL"]), (0.15, lagged_row(torch.eye(4) + 0.1, 0)))
    result = ml.identify(model, TASK, statistics=FOUR, prior=False, n_sequences=200)
    assert result["algorithm"].item() == "mostly BICL (function of successors)"


def test_bad_positions_are_refused():
    with pytest.raises(ml.MixlensError, match="position"):
        ml.identify(TASK.bayes, TASK, positions="500:", n_sequences=20)


@pytest.mark.slow
def test_retrieval_that_holds_the_chain_is_told_from_retrieval_that_does_not():
    task = ml.MarkovMixture(3, 3, length=32)
    identify = Identifier(
        task, statistics=["token"], prior=False, positions="50%:", n_sequences=100
    )
    holds = identify(ml.circuits.retrieval_model(task))
    assert (holds["retrieval"], holds["swap_score_low"] > 0.9) == ("holds the chain", True)
    assert "It holds which chain" in holds["answer"].item()
    # The same predictions, from logits that the stream has no part in.
    hollow = ml.build_model(task)
    hollow.register_forward_hook(lambda _, args, logits: task.bayes(args[0]) + 0 * logits)
    assert identify(hollow)["retrieval"] == "no chain variable"
    for other in (task.bayes, ml.circuits.induction_model(3, length=32)):
        assert "retrieval" not in identify(other)
