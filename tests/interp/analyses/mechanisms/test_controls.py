"""The controls of a decomposition, and its choice of prompts, on planted predictors."""

import numpy as np
import pytest
import scipy.optimize
import torch
from matplotlib.collections import PathCollection
from matplotlib.figure import Figure

import mixlens as ml
from mixlens.interp.results import stack

TASK = ml.MarkovMixture(16, 4, length=48)
MECHANISMS = TASK.mechanisms()
SPACES = ["logit", "probability"]
QUICK = {"n_sequences": 60, "positions": "50%:"}


def blend(space, weights, sharpness=None, mechanisms=MECHANISMS):
    def predictor(tokens):
        parts = {n: (sharpness or {}).get(n, 1) * mechanisms[n](tokens) for n in weights}
        if space == "logit":
            return sum(weights[n] * logits for n, logits in parts.items())
        return sum(weights[n] * logits.softmax(-1) for n, logits in parts.items()).log()

    return predictor


def of(result, variable, mechanism):
    return result[variable].sel(mechanism=mechanism).item()


@pytest.mark.parametrize("space", SPACES)
@pytest.mark.parametrize("factor", [0.5, 1.5, 3.0])
def test_a_rescaled_mechanism_is_itself_with_that_sharpness(space, factor):
    predictor = blend("logit", {"BICL": factor})
    result = ml.decompose(predictor, TASK, space=space, scale="free", **QUICK)
    assert of(result, "weight", "BICL") == pytest.approx(1, abs=0.005)
    assert of(result, "sharpness", "BICL") == pytest.approx(factor, rel=0.005)
    assert np.isnan(of(result, "sharpness", "BLBA"))
    assert result["fit_kl"] < 1e-3
    batch = TASK.sample_ood(60)
    predicted = predictor(batch.tokens).log_softmax(-1)
    if space == "logit":
        predicted = predicted.clamp(min=np.log(1e-3)).log_softmax(-1)
    kl = (batch.truth.exp() * (batch.truth - predicted)).sum(-1)[:, 24:].mean()
    assert result["predicted_ood_kl"].item() == pytest.approx(kl.item(), rel=0.02)
    assert result["survives"].all()


@pytest.mark.parametrize(
    ("weights", "factor"),
    [({"BICL": 1}, 1.1), ({"BICL": 1}, 1.5), ({"ULBA": 1}, 3), ({"BICL": 0.5, "BLBA": 0.5}, 2)],
)
def test_overconfidence_gives_no_weight_to_another_mechanism(weights, factor):
    sharp = next(iter(weights))
    predictor = blend("probability", weights, {sharp: factor})
    result = ml.decompose(predictor, TASK, n_sequences=40)
    planted = [weights.get(name, 0) for name in result["mechanism"].values]
    np.testing.assert_allclose(result["weight"], planted, atol=0.004)
    assert of(result, "sharpness", sharp) == pytest.approx(factor, rel=0.01)
    assert result["warnings"] == ""
    assert ml.residuals(predictor, TASK, n_sequences=40)["fit_kl_by_token"].max() < 1e-4


def test_intervals_cover_both_fits_where_the_sample_could_choose_either():
    def predictor(tokens):  # overconfident, with a quirk that no mechanism fits
        return 1.3 * MECHANISMS["BICL"](tokens) + 1.1 * torch.nn.functional.one_hot(tokens, 4)

    auto, *fits = (
        ml.decompose(predictor, TASK, scale=scale, controls=False, n_sequences=20)
        for scale in ("auto", "fixed", "free")
    )
    assert abs(fits[0]["weight"] - fits[1]["weight"]).max() > 0.05
    for fit in fits:
        assert (auto["weight_low"] <= fit["weight_low"]).all()
        assert (auto["weight_high"] >= fit["weight_high"]).all()


def test_an_amplified_regression_mechanism_is_itself():
    task = ml.RegressionMixture(n_tasks=16, dimension=3, n_pairs=8)
    result = ml.decompose(lambda x: 1.5 * task.mechanisms()["ridge"](x), task, n_sequences=40)
    np.testing.assert_allclose(result["weight"], [0, 1, 0], atol=0.004)


@pytest.mark.parametrize("weights", [{"BICL": 1.0}, {"BICL": 0.5}, {"BICL": 0.7, "BLBA": 0.3}])
def test_a_predictor_that_is_not_overconfident_keeps_the_mechanisms_as_they_are(weights):
    auto, fixed = (
        ml.decompose(blend("logit", weights), TASK, scale=scale, controls=False, **QUICK)
        for scale in ("auto", "fixed")
    )
    values = ["sharpened", "weight", "r2", "fit_kl", "predicted_ood_kl"]
    assert auto[values].equals(fixed[values])


def test_overconfidence_that_reads_as_retrieval_in_logit_space_is_marked():
    predictor = blend("logit", {"BICL": 1.5})
    result = ml.decompose(predictor, TASK, space="logit", **QUICK)
    assert of(result, "weight", "BLBA") > 0.1
    assert of(result, "weight_free", "BLBA") < 0.005
    assert result["survives"].to_series().to_dict() == {
        n: n != "BLBA" for n in result.mechanism.values
    }
    assert "sharpness" in of(result, "failed_control", "BLBA")
    assert "the weight of BLBA may only reflect" in result["warnings"].item()
    plain = ml.decompose(predictor, TASK, space="logit", controls=False, **QUICK)
    assert "survives" not in plain
    assert plain.drop_vars("warnings").equals(result[list(plain)].drop_vars("warnings"))


@pytest.mark.parametrize("space", SPACES)
@pytest.mark.parametrize("n_chains", [1, 16, 512])
def test_a_true_blend_survives(space, n_chains):
    task = ml.MarkovMixture(n_chains, 4, length=48)
    weights = {"BLBA": 0.3, "ULBA": 0.3, "BICL": 0.4}
    predictor = blend(space, weights, mechanisms=task.mechanisms())
    assert ml.decompose(predictor, task, space=space, **QUICK)["survives"].all()


def test_the_free_fit_is_the_least_squares_fit():
    planted = blend("probability", {"BLBA": 0.4, "BICL": 0.6}, {"BLBA": 0.6, "BICL": 2})

    def predictor(tokens):
        return planted(tokens) + 0.3 * torch.nn.functional.one_hot(tokens, 4)

    names, tokens = ["BLBA", "BICL"], TASK.sample(60).tokens
    logits, target = [MECHANISMS[n](tokens).double() for n in names], predictor(tokens).softmax(-1)

    def error(x):
        parts = (x[i] * ((x[2 + i] * logits[i]).softmax(-1) - 0.25) for i in range(2))
        return float((sum(parts) + 0.25 - target).square().sum())

    limit = {"type": "ineq", "fun": lambda x: 1 - x[0] - x[1]}
    bounds = [(0, 1)] * 2 + [(1 / 8, 8)] * 2
    best = scipy.optimize.minimize(error, [0.5, 0.5, 1, 1], bounds=bounds, constraints=limit).x
    options = {"scale": "free", "mechanisms": names, "n_sequences": 60}
    result = ml.decompose(predictor, TASK, **options).sel(mechanism=names)
    np.testing.assert_allclose([*result["weight"], *result["sharpness"]], best, rtol=0.02)
    for name in ("weight", "sharpness"):
        assert (result[f"{name}_low"] < result[name]).all()
        assert (result[name] < result[f"{name}_high"]).all()


def test_retrieval_from_a_foreign_pool_fails_the_placebo():
    task = ml.MarkovMixture(256, 4, length=48)
    foreign = task.with_fresh_components(seed=7).mechanisms()["ULBA"]
    result = ml.decompose(foreign, task, **QUICK)
    assert of(result, "weight", "ULBA") > 0.3
    assert of(result, "failed_control", "ULBA") == "placebo"
    fresh = task.with_fresh_components(seed=0).mechanisms()
    direct = ml.decompose(foreign, task, mechanisms=fresh, **QUICK)
    pooled = {"mechanism": ["ULBA", "BLBA"]}
    expected = direct["weight"].sel(pooled)
    np.testing.assert_allclose(result["weight_placebo"].sel(pooled), expected, atol=1e-6)


def test_outputs_and_not_names_tell_which_mechanisms_use_the_pool():
    swapped = {"BLBA": MECHANISMS["BICL"], "mine": MECHANISMS["BLBA"]}
    result = ml.decompose(TASK.bayes, TASK, mechanisms=swapped, **QUICK)
    assert result["weight_placebo"].notnull().values.tolist() == [False, True, False]


def test_a_sample_of_many_positions_gives_nearly_the_whole_free_fit():
    options = {"n_sequences": 1000}
    sampled = ml.decompose(TASK.tempered(3), TASK, **options)["weight_free"]
    whole = ml.decompose(TASK.tempered(3), TASK, scale="free", controls=False, **options)["weight"]
    assert 0 < abs(sampled - whole).max() < 0.02


def test_the_uniform_distribution_has_no_sharpness():
    def uniform(tokens):
        return torch.zeros(*tokens.shape, 4)

    result = ml.decompose(uniform, TASK, space="both", scale="free", **QUICK)
    np.testing.assert_allclose(result["weight"].sel(mechanism="uniform"), 1, atol=1e-4)
    assert result["sharpness"].isnull().all()


def test_each_range_of_contexts_has_the_controls_of_those_positions():
    predictor = blend("logit", {"BICL": 1.5})
    ranges = ml.decompose_by_context(predictor, TASK, n_sequences=30).sel(context=32)
    direct = ml.decompose(predictor, TASK, positions="16:32", n_sequences=30)
    for name in ("weight_free", "weight_placebo"):
        np.testing.assert_allclose(ranges[name], direct[name], atol=1e-6)


def test_data_chooses_the_prompts():
    def switching(tokens):
        early = torch.arange(tokens.shape[1])[:, None] < 8
        return torch.where(early, MECHANISMS["UICL"](tokens), MECHANISMS["BICL"](tokens))

    short = ml.MarkovMixture(5, 4, length=8, seed=3)
    batch = short.sample(50)
    ragged = [row[: 3 + i % 6] for i, row in enumerate(batch.tokens.tolist())]
    for data, has_truth in ((short, True), (batch, True), (ragged, False)):
        result = ml.decompose(switching, TASK, data, n_sequences=20)
        assert of(result, "weight", "UICL") == pytest.approx(1, abs=1e-4)
        assert result["fit_kl"] < 1e-5
        assert result["ood_kl"] > 0
        assert result["id_kl"].notnull() == has_truth


def test_held_out_prompts_are_not_the_fitted_ones():
    seen, batch = [], TASK.sample(9)

    def recording(tokens):
        seen.append({tuple(row) for row in tokens.tolist()})
        return MECHANISMS["BICL"](tokens)

    ml.decompose(recording, TASK, batch, n_sequences=2)
    given = {tuple(row) for row in batch.tokens.tolist()}
    fitted, held_out = (rows for rows in seen if rows <= given and len(rows) > 3)
    assert not fitted & held_out
    assert fitted | held_out == given


def test_prompts_may_be_longer_than_the_tasks():
    task, tokens = ml.MarkovMixture(4, 4, length=8), TASK.sample(20).tokens[:, :17]
    result = ml.decompose_by_context(MECHANISMS["BICL"], task, tokens, n_sequences=20)
    assert result["ood_kl"].notnull().values.tolist() == [True, True, True, False]
    late = ml.decompose(MECHANISMS["BICL"], task, tokens, positions=[[12]] * 20, n_sequences=8)
    assert of(late, "weight", "BICL") == pytest.approx(1, abs=1e-4)
    assert late["ood_kl"].isnull()
    assert "lack these positions" in late["warnings"].item()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([[0, 1, 2]] * 3, "at least 4"),
        ([[0, 1, 7]] * 8, "token 7"),
        (ml.MarkovMixture(4, 3, length=8), "vocabulary"),
        (ml.MarkovMixture(4, 3, length=8).sample(8), "vocabulary"),
    ],
)
def test_unusable_data_is_refused(data, message):
    with pytest.raises(ml.MixlensError, match=message):
        ml.decompose(TASK.bayes, TASK, data)


def test_figures_and_the_table_mark_what_fails_and_accept_results_without_controls():
    predictors = [MECHANISMS["BICL"], blend("logit", {"BICL": 1.5})]
    fits = {
        step: ml.decompose(p, TASK, space="logit", **QUICK) for step, p in enumerate(predictors, 1)
    }
    result = stack(fits, "step", [1, 2])
    older = result.drop_vars(["failed_control", "survives", "weight_free", "weight_placebo"])

    def marks(plot, result):
        ax = plot(result, ax=Figure().add_subplot())
        return [
            line for line in ax.get_legend().get_texts() if "control" in line.get_text()
        ] if ax.get_legend() else [], ax

    keys, ax = marks(ml.plots.weights, result)
    [crosses] = [c for c in ax.collections if isinstance(c, PathCollection)]
    assert keys
    assert crosses.get_offsets()[:, 0].tolist() == [2]
    assert not marks(ml.plots.weights, older)[0]
    assert not marks(ml.plots.phase_diagram, older)[0]
    assert marks(ml.plots.weights, fits[2])[0]
    assert not marks(ml.plots.weights, fits[1])[0]
    column = ml.summary(result).table["failed_control"].tolist()
    assert column[0] == ""
    assert column[1].startswith("BLBA (sharpness")
    assert "failed_control" not in ml.summary(older).table
