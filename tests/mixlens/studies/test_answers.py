"""The sentences that answer an analysis's question, on planted results."""

import numpy as np
import pytest
import xarray as xr

import mixlens as ml
from mixlens.errors import MixlensError
from mixlens.interp.results import combine, make_result, stack


def said(result):
    return ml.summary(result).text


def heads(*effects):
    variables = {"effect": (("layer", "head"), [list(effects)]), "baseline": 1.5}
    settings = {"metric": "loss", "ablation": "mean"}
    return make_result("ablate", variables, {"layer": [0], "head": [0, 1]}, settings=settings)


def series(*results, status="finished"):
    """None is a checkpoint that failed."""
    steps = [10 * (i + 1) for i in range(len(results))]
    known = {step: r for step, r in zip(steps, results, strict=True) if r is not None}
    states = ["ok" if step in known else "failed: damaged" for step in steps]
    return stack(known, "step", steps).assign(status=("step", states), run_status=status)


def seeds(*runs):
    return combine([{"seed": seed} for seed in range(len(runs))], runs)


def test_each_seed_is_answered_at_its_own_last_checkpoint():
    early, late = heads(0.1, -2e-5), heads(0.0, -0.7)
    runs = series(early, late), series(early, None), series(early, status="unfinished")
    text = said(seeds(*runs, MixlensError("diverged")))
    both = "+0.1 for head 0.0 and -2e-05 for head 0.1, from 1.5 when intact"
    assert text.splitlines() == [
        "The largest changes in loss under mean ablation:",
        "  seed = 0, step 20: -0.7 for head 0.1, from 1.5 when intact",
        f"  seed = 1, step 10, the last with a result: {both}",
        f"  seed = 2, step 10 of an unfinished run: {both}",
        "  seed = 3: no result",
    ]
    assert said(heads(np.nan, np.nan)).endswith("ablation: no result.")
    assert said(seeds(*[series(late)] * 11)).endswith("\n  and 3 more runs")
    grid = combine([{"n": n, "seed": s} for n in (1, 2) for s in range(5)], [series(late)] * 10)
    titles = [line.partition(", step")[0] for line in said(grid).splitlines()[1:]]
    assert titles == ["  n = 1, seed = 0", "  n = 2, seed = 0", "  and 8 more runs"]


def test_the_parts_that_carry_the_leader_are_named_unless_the_fit_is_poor():
    def answer(r2, lost):
        lost = xr.DataArray(np.outer(lost, [1, 0])[None], dims=("layer", "head", "mechanism"))
        variables = {"weight": ("mechanism", [0.9, 0.1]), "r2": r2}
        variables |= {"lost": lost, "carries": lost > 1 / 3, "weight_change": -lost}
        variables |= dict.fromkeys(["r2_after", "poor_fit"], lost.max("mechanism"))
        coords = {"layer": [0], "head": [0, 1, 2], "mechanism": ["BICL", "uniform"]}
        return said(make_result("attribute", variables, coords))

    assert answer(0.9, [0.9, 0.1, 0.5]).endswith("learning) is carried by heads 0.0, 0.2.")
    assert "no part carries BICL" in answer(0.9, [0.1, 0.1, 0.1])
    assert "no answer, as the mechanisms fit the model poorly" in answer(0.5, [0.9, 0.1, 0.5])


def test_coins_leave_out_a_seed_that_did_not_finish():
    task = ml.CoinMixture([0.1, 0.6])
    bayes, even = (
        ml.response_curve(p, task, length=50, biases=[0, 1], n_sequences=2)
        for p in (task.bayes, task.tempered(1e6))
    )
    text = said(seeds(series(bayes), series(even, status="unfinished")))
    assert "(1 finished seed): after 50 flips it goes from 0.10 to 0.60" in text
    assert "misses the bias by 0.250 outside" in text
    assert "inside" not in text


@pytest.mark.parametrize(
    ("validation", "expected"), [(0.9, "40% by the “nested”"), (0.3, "weren't learnt")]
)
def test_grammar_gives_no_test_score_of_a_model_that_learnt_nothing(validation, expected):
    variables = {"accuracy": ("language", [0.95, 0.4]), "validation": validation}
    variables |= dict.fromkeys(["chance", "compositionality"], ("language", [np.nan, 0.1]))
    result = make_result("grammar_accuracy", variables, {"language": ["training", "nested"]})
    for shape in (result, series(result, result), seeds(series(result), MixlensError("diverged"))):
        text = said(shape)
        assert expected in text
        assert ("40%" in text) == (validation > 0.8)
