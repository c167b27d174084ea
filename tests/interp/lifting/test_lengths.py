"""A default length adapts to the task and the model, and a given one doesn't."""

import pytest
import xarray as xr

import mixlens as ml
from tests.planning import plan_study

SPAN = {"n_sequences": 8, "n_distances": 0}


def test_a_default_gives_what_the_longest_length_that_fits_does(random_model):
    coins = ml.CoinMixture(max_flips=12)
    model = random_model(d_vocab=coins.d_vocab, n_ctx=20)
    cases = [
        (ml.attention_span, SPAN, 19),
        (ml.markov_test, {"n_sequences": 8}, 19),
        (ml.response_curve, {"n_sequences": 2, "biases": [0.5], "completion": 3}, [10, 16]),
    ]
    for function, options, length in cases:
        result = function(model, coins, **options)
        xr.testing.assert_identical(result, function(model, coins, length=length, **options))
        with pytest.raises(ml.MixlensError, match="n_ctx is 20"):
            function(model, coins, length=100, **options)
    assert ml.attention_span(coins.bayes, coins, **SPAN)["length"] == 100


def test_a_study_stores_one_length_that_fits_all_its_runs():
    study = {"sweep": {"task.length": [12, 9]}, "analyses": {"span": SPAN}}
    assert plan_study(study).analyses["span"].options["length"] == 9
    with pytest.raises(ml.MixlensError, match="length is 100"):
        plan_study(study, {"analyses.span.length": 100})


def test_the_command_says_what_it_used(cli, tiny_study):
    run = tiny_study.sweep.series(n_chains=8).path
    words = "span", run, "--n-sequences", 8, "--n-distances", 0, "--checkpoints", 1
    ran = cli(*words)
    assert "at length 16" in ran.out
    assert cli(*words, "--length", 100).status == 2
    assert (
        cli("response", run).err == "error: this needs a task of coin flips, not a MarkovMixture\n"
    )
