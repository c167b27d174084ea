import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import xarray as xr

import mixlens as ml
from mixlens.interp.analyses import attribution
from mixlens.interp.analyses.attribution import describe_reading
from mixlens.interp.bootstrap import Estimate
from mixlens.interp.results import by_part
from mixlens.models.planted import induction_model

TASK = ml.MarkovMixture(64, 3, length=40)
PLANTED = {"BICL": ["0.0", "1.0", "mlp1"], "BLBA": ["0.0", "mlp0", "1.0", "mlp1"]}
SMALL = {"positions": "50%:", "n_sequences": 40}


def test_planted_parts_carry_the_weight_and_inert_ones_none():
    result = ml.attribute(induction_model(3, length=40, inert=1), TASK, describe="none", **SMALL)
    change = result["weight_change"].sel(mechanism="BICL")
    assert result["weight_change"].dims == ("layer", "head", "mechanism")
    assert result["weight"].sel(mechanism="BICL") > 0.95
    assert (change.sel({"head": 0}) < -0.8).all()
    assert result["mlp_weight_change"].sel(layer=1, mechanism="BICL") < -0.8
    np.testing.assert_allclose(change.sel({"head": 1}), 0, atol=1e-4)
    np.testing.assert_allclose(result["ood_kl_change"].sel({"head": 1}), 0, atol=1e-4)
    assert (result["ood_kl_change"].sel({"head": 0}) > 0.05).all()
    assert not result["poor_fit"].sel({"head": 1}).any()
    labels = [tick.get_text() for tick in ml.plots.attribution(result).get_yticklabels()]
    parts = ["head 0.0", "head 0.1", "mlp0", "head 1.0", "head 1.1", "mlp1"]
    assert [label.rstrip("*") for label in labels] == parts


@pytest.mark.parametrize("mechanism", ["BICL", "BLBA"])
def test_exactly_the_planted_parts_carry_the_planted_mechanism(mechanism):
    task, model = TASK, induction_model(3, length=40, inert=1)
    if mechanism == "BLBA":
        task = ml.MarkovMixture(4, 3, length=40)
        model = ml.circuits.retrieval_model(task)
    result = ml.attribute(model, task, describe="none", n_sequences=40)
    table = ml.summary(result).table.set_index("part")
    carriers = table["carries"][table["carries"] != ""].to_dict()
    assert carriers == dict.fromkeys(PLANTED[mechanism], mechanism)
    assert by_part(result, "lost").drop_sel(mechanism=mechanism).isnull().all()
    ax, column = ml.plots.attribution(result), list(result["mechanism"]).index(mechanism)
    framed = [tuple(np.round(patch.get_center())) for patch in ax.patches]
    assert framed == [(column, table.index.get_loc(part)) for part in carriers]


def test_a_knockout_that_leaves_no_mechanism_has_removed_it():
    # Head 1.1 cancels a bias. Without it the induction circuit is whole, but drowned.
    model = induction_model(3, length=40, inert=1)
    attention, direction = model.blocks[1].attn, model.W_U.detach().T.pinverse()[:, 0]
    with torch.no_grad():
        attention.W_V[1], attention.b_V[1], attention.W_O[1] = 0, 0, 0
        attention.b_V[1, 0], attention.W_O[1, 0] = 1, -direction
        attention.b_O.add_(direction)
    result = ml.attribute(model, TASK, ablation="zero", describe="none", **SMALL)
    own = result.sel({"layer": 1, "head": 1, "mechanism": "BICL"})
    without = ml.decompose(ml.Knockout("1.1", ablation="zero").apply(model), TASK, **SMALL)
    left = without["weight"].sel(mechanism="BICL") * without["r2"]
    np.testing.assert_allclose(own["lost"], 1 - left / (own["weight"] * own["r2"]), atol=1e-3)
    assert own["weight_change"] > -1 / 3
    assert own["poor_fit"]
    assert own["carries"]
    assert result["warnings"] == ""


def test_intervals_of_changes_stay_within_what_is_possible():
    task = ml.MarkovMixture(8, 3, length=16)
    result = ml.attribute(induction_model(3, length=16), task, describe="none", n_sequences=20)
    intact = ml.decompose(induction_model(3, length=16), task, controls=False, n_sequences=20)
    low, high = (by_part(result, f"weight_change_{end}") for end in ("low", "high"))
    assert (low >= -intact["weight_high"] - 1e-6).all()
    assert (high <= 1 - intact["weight_low"] + 1e-6).all()
    assert (
        (low <= by_part(result, "weight_change")) & (by_part(result, "weight_change") <= high)
    ).all()
    assert (by_part(result, "ood_kl_change_low") >= -intact["ood_kl_high"] - 1e-6).all()
    assert by_part(result, "r2_after_low").min() >= 0
    assert by_part(result, "lost_high").max() <= 1


def test_shapley_finds_what_redundancy_hides():
    model = induction_model(3, length=40, redundant=True)
    # The error of the means takes more sequences than `SMALL` has.
    options = SMALL | {"shapley": True, "describe": "none", "n_sequences": 120}
    result = ml.attribute(model, TASK, **options).sel(mechanism="BICL", layer=0)
    assert (abs(result["weight_change"][:2]) < 0.1).all()
    assert not result["carries"].any()
    assert (result["shapley_high"][:2] < -0.1).all()


def test_equals_knocking_out_and_decomposing_by_hand(random_model, monkeypatch):
    model, batch = random_model(d_vocab=3, n_layers=1, n_heads=3), TASK.sample(40)

    def fit(gone):
        without = ml.Knockout([(0, head) for head in gone], ablation="mean").apply(model, batch)
        return ml.decompose(without, TASK, **SMALL)

    fits = {c: fit(c) for size in range(4) for c in itertools.combinations(range(3), size)}
    result = ml.attribute(model, TASK, shapley=True, describe="none", **SMALL).sel(layer=0)
    expected = np.zeros((3, 5))
    for order in itertools.permutations(range(3)):
        for index, head in enumerate(order):
            after, before = (fits[tuple(sorted(order[:n]))]["weight"] for n in (index + 1, index))
            expected[head] += (after - before).values / 6
    np.testing.assert_allclose(result["shapley"], expected, atol=1e-4)
    for name, key in {"weight_change": "weight", "ood_kl_change": "ood_kl"}.items():
        np.testing.assert_allclose(result[name][1], fits[1,][key] - fits[()][key], atol=1e-4)
    np.testing.assert_allclose(result["r2_after"][1], fits[1,]["r2"], atol=1e-4)
    monkeypatch.setattr(attribution, "MOST_EXACT_HEADS", 2)
    sampled = ml.attribute(model, TASK, shapley=True, describe="none", orders=200, **SMALL).sel(
        layer=0
    )
    assert (abs(sampled["shapley"] - expected) <= 4 * sampled["shapley_error"] + 1e-4).all()


def test_weights_by_context_follow_a_planted_switch():
    parts = TASK.mechanisms()

    def switching(tokens):
        early = (torch.arange(tokens.shape[1]) < 16)[:, None]
        return torch.where(early, parts["BLBA"](tokens), parts["BICL"](tokens))

    result = ml.decompose_by_context(switching, TASK, n_sequences=60)
    assert result["context"].values.tolist() == [2, 4, 8, 16, 32, 40]
    assert result["leader"].values.tolist() == ["BLBA"] * 4 + ["BICL"] * 2
    assert {"BLBA", "BICL"} <= {
        t.get_text() for t in ml.plots.phase_diagram(result, x="context").texts
    }
    curve = ml.kl_by_context(switching, TASK, n_sequences=60)
    kl = curve["kl"]
    np.testing.assert_allclose(
        curve["early_rise"], kl[:, 4:16].mean("context") - kl[:, :4].mean("context"), atol=1e-6
    )
    np.testing.assert_allclose(
        curve["late_fall"], kl[:, 10:20].mean("context") - kl[:, 30:].mean("context"), atol=1e-6
    )


def test_residuals_point_at_the_missing_mechanism():
    def quirky(tokens):
        bonus = (
            torch.tensor([2.0, 0, 0])
            * ((tokens == 2) & (torch.arange(tokens.shape[1]) >= 30))[..., None]
        )
        return TASK.bayes(tokens) + bonus

    result = ml.residuals(quirky, TASK, n_sequences=100)
    assert result["fit_kl_by_position"][30:].min() > 5 * result["fit_kl_by_position"][:30].max()
    assert result["residual"].sel(token=2, next=0) == result["residual"].max()
    fixed = ml.residuals(quirky, TASK, mechanisms=lambda task: task.mechanisms() | {"mine": quirky})
    assert fixed["fit_kl_by_token"].max() < 2e-3


@pytest.mark.parametrize("transition_tokens", [False, True])
def test_probes_tell_the_four_mechanisms_apart(transition_tokens):
    task = ml.MarkovMixture(32, 4, length=200, transition_tokens=transition_tokens)
    found = {name: ml.markov_probes(m, task) for name, m in task.mechanisms().items()}
    assert [bool(found[name]["bigram_utilisation"] < 1e-3) for name in found] == [True, False] * 2
    assert found["BLBA"]["retrieval_proximity"] > 0.95
    assert found["BICL"]["retrieval_proximity"] == pytest.approx(0.5, abs=0.1)


def test_pattern_scores_are_corrected_for_chance(random_model):
    model, task = random_model(d_vocab=2), ml.MarkovMixture(8, 2, length=30)
    for block in model.blocks:
        block.attn.W_Q.data.zero_(), block.attn.b_Q.data.zero_()
    uniform = ml.pattern_scores(model, task, positions=-1)
    np.testing.assert_allclose(uniform["score"], 0, atol=1e-5)
    np.testing.assert_allclose(uniform["distance"], 14.5, atol=1e-4)
    built, tokens = induction_model(3, length=40), TASK.sample(1).tokens
    planted, row = ml.pattern_scores(built, tokens, positions=-1)["score"], tokens[0].tolist()
    keys = [key for key in range(1, 40) if row[key - 1] == row[-1]]
    raw, chance = (
        built.run_with_cache(tokens)[1]["pattern", 1][0, 0, -1, keys].sum(),
        len(keys) / 40,
    )
    assert planted.sel(pattern="previous_token")[0, 0] > 0.99
    assert planted.sel(pattern="induction")[1, 0] == pytest.approx(
        (raw.item() - chance) / (1 - chance), abs=1e-5
    )
    maps = ml.attention_maps(model, task, length=5)["attention"]
    np.testing.assert_allclose(maps[0, 0, 3], [0.25] * 4 + [0], atol=1e-6)


def test_boundaries_of_a_planted_diagram():
    leaders = [
        [list("uRRRR"), list("uRRRR")],
        [list("uIIRR"), list("uuIIR")],
        [list("uIIII"), list("uIII-")],
    ]
    coords = {"n_chains": [4, 16, 64], "seed": [0, 1], "step": [0, 10, 20, 40, 80]}
    leader = xr.DataArray(leaders, coords)
    r2 = xr.ones_like(leader, dtype=float).where(leader != "-")
    result = xr.Dataset(
        {"leader": leader, "r2": r2, "explained": r2 > 0}, {"mechanism": ["I", "R"]}
    )
    found = ml.phase_boundaries(result, mechanism="I")
    np.testing.assert_equal(found["start_by"].values, [[np.nan] * 2, [10, 20], [10, 10]])
    windows = np.sqrt([[np.nan] * 2, [800, 3200], [6400, 1600]]) - np.sqrt(
        [[1, 1], [50, 200], [50, 50]]
    )
    np.testing.assert_allclose(found["window"], windows)
    assert found["window_is_lower_bound"].sum("seed").values.tolist() == [0, 0, 2]
    assert (found["threshold_mean"], found["first_appearance_mean"]) == (64, 16)
    assert found["end_sd"].sel(n_chains=16) == pytest.approx(np.std(np.sqrt([800, 3200]), ddof=1))
    status = xr.DataArray([["finished"] * 2] * 2 + [["finished", "failed"]], dims=leader.dims[:2])
    failed = ml.phase_boundaries(result.assign(run_status=status), mechanism="I")
    np.testing.assert_equal(failed["threshold"].values, [64, np.nan])


def test_says_what_a_knocked_out_model_reads():
    model = induction_model(3, length=40, inert=1)
    options = SMALL | {"n_sequences": 100, "statistics": ["token", "unigram", "successors"]}
    result = ml.attribute(model, TASK, **options)
    assert (result["reads_after"].sel({"head": 1}) == "successors").all()
    assert (result["reads_r2"].sel({"head": 1}) > 0.95).all()
    # Without either head of the induction circuit, nothing links a token to its successors.
    assert not result["reads_after"].sel({"head": 0}).str.contains("successors").any()
    [edge] = ml.plots.attribution(result).child_axes
    assert edge.get_yticklabels()[1].get_text() == "successors"

    poor = ml.attribute(model, TASK, describe="poor_fits", **options)
    xr.testing.assert_equal(poor["reads_after"], result["reads_after"].where(poor["poor_fit"], ""))
    xr.testing.assert_equal(poor["weight_change"], result["weight_change"])


@pytest.mark.parametrize("n_sequences", [4, 300])
def test_what_is_read_equals_knocking_out_by_hand_on_enough_sequences(random_model, n_sequences):
    task = ml.MarkovMixture(8, 3, length=8)
    model, batch = random_model(d_vocab=3, n_layers=1), task.sample(300)
    result = ml.attribute(model, task, statistics=["token"], n_sequences=n_sequences)
    for part, r2 in {"0.1": result["reads_r2"][0, 1], "mlp0": result["mlp_reads_r2"][0]}.items():
        without = ml.Knockout(part, ablation="mean").apply(model, batch)
        used = ml.statistics_used(without, task, statistics=["token"], learn=False, n_sequences=300)
        np.testing.assert_allclose(r2, used["r2"].item(), atol=1e-3)


@pytest.mark.parametrize(
    ("r2", "best_high", "reads"),
    [
        ([0.71, 0.88, 0.89], 0.91, "mostly unigram"),
        ([0.81, 0.88, 0.89], 0.91, "mostly unigram"),
        ([0.71, 0.89, 0.905], 0.92, "mostly unigram"),
        ([0.71, 0.85, 0.95], 0.96, "bigram"),
        ([0.81, 0.78, 0.77], 0.93, "unknown"),
        ([0.5, 0.7, 0.7], 0.72, "unknown"),
    ],
)
def test_a_statistic_is_mostly_read_only_if_no_other_may_be_far_better(r2, best_high, reads):
    reading = SimpleNamespace(
        names=["token", "unigram", "bigram"],
        reads="bigram" if r2[-1] >= 0.9 else "none of these",
        r2=Estimate(*np.array([r2] * 3)),
        best_r2=Estimate(max(r2), 0.4, best_high),
        noise=Estimate(0, 0, 0),
    )
    assert describe_reading(reading).reads == reads


def test_no_part_carries_a_mechanism_that_fits_poorly(random_model):
    model, task = random_model(d_vocab=3, n_layers=1), ml.MarkovMixture(8, 3, length=16)
    with torch.no_grad():
        model.blocks[0].attn.W_O.zero_()
        model.pos_embed.W_pos.zero_()
        model.unembed.W_U.mul_(5)
    result = ml.attribute(model, task, statistics=["token"], **SMALL)
    assert not by_part(result, "carries").any()
    assert (result["reads_after"] == "token").all()
    assert "poor fit to the model (R² is below 0.8) before any" in result["warnings"].item()
    noisy = ml.attribute(model, task, statistics=["token"], ablation="noise", draws=1, **SMALL)
    assert noisy["mlp_reads_after"].item() == "unknown"


def test_too_many_tokens_for_statistics_leave_the_weights(random_model):
    task = ml.MarkovMixture(2, 33, length=8)
    result = ml.attribute(random_model(d_vocab=33, n_layers=1), task, n_sequences=20)
    assert result["weight_change"].notnull().all()
    assert (result["reads_after"] == "").all()
    assert "33 different tokens" in ml.provenance(result)["settings"]["no_statistics"]


@pytest.mark.parametrize("case", ["default", "logit", "one chain", "overconfident"])
def test_every_analysis_gives_the_intact_weights_of_decompose(case):
    task = ml.MarkovMixture(1 if case == "one chain" else 4, 3, length=16)
    model, options = induction_model(3, length=16), {"n_sequences": 24}
    if case == "logit":
        options["space"] = "logit"
    if case == "overconfident":
        model.unembed.W_U.data.mul_(2)
    expected = ml.decompose(model, task, controls=False, **options)
    assert expected["sharpened"] == (case == "overconfident")
    for result in (
        ml.attribute(model, task, ablation="zero", describe="none", **options),
        ml.clamp_layers(model, task, **options),
        ml.graft_sweep(model, task, into=model, parts="mlp1", controls=False, **options),
    ):
        assert result["space"] == expected["space"]
        for name in ("weight", "weight_low", "weight_high", "r2"):
            np.testing.assert_allclose(result[name], expected[name], atol=1e-4)


def test_sets_of_neurons_equal_knocking_out_and_decomposing_by_hand(random_model):
    model, parts = random_model(d_vocab=TASK.d_vocab), ["mlp0.0:8", "mlp1.3 0.1"]
    options = {"ablation": "zero", "describe": "none", "n_sequences": 20}
    result = ml.attribute(model, TASK, parts=parts, shapley=True, **options)

    def change(text):
        without = ml.Knockout(text, ablation="zero").apply(model)
        return (
            ml.decompose(without, TASK, controls=False, n_sequences=20)["weight"] - result["weight"]
        )

    np.testing.assert_allclose(result["weight_change"], [change(each) for each in parts], atol=1e-5)
    np.testing.assert_allclose(result["shapley"].sum("part"), change(" ".join(parts)), atol=1e-5)
    assert ml.summary(result).table["part"].tolist() == parts
