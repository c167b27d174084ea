"""An empty circuit that is worse than chance must not make a poor circuit look good."""

import math

import numpy as np
import pytest
import torch
import xarray as xr

import mixlens as ml
from mixlens.interp import circuits as c
from mixlens.models.lens import empty_model

KINDS = c.Faithful, c.Sufficiency, c.Necessity, c.Minimality
NO_CARRY = "0.1 0.2 1.0 1.1 1.2"
TOKENS = np.random.default_rng(0).integers(4, size=(60, 3))
COPYING = {"labels": TOKENS[:, -1], "positions": -1, "ablation": "zero", "metric": "loss"}


def copier(strengths, wrong=30.0):
    """Head h adds `strengths[h]` to the logit of the token read. A bias takes `wrong` off it.

    Each head attends to its own position. So a set of heads gives the right token the logit
    Σ strengths − wrong, and the other three tokens 0.
    """
    shape = {"n_layers": 1, "d_model": 11, "d_head": 4, "n_heads": len(strengths), "n_ctx": 3}
    model = empty_model(shape | {"d_vocab": 4, "attn_only": True, "normalization_type": None})
    eye = torch.eye(4)
    attention = model.blocks[0].attn
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
        model.W_E[:, :4], model.W_pos[:, 8:] = eye, torch.eye(3)
        attention.W_Q[:, 8:, :3] = attention.W_K[:, 8:, :3] = 10 * torch.eye(3)
        attention.W_V[:, :4] = eye
        attention.W_O[:, :, 4:8] = torch.tensor(strengths)[:, None, None] * eye
        model.W_U[:4], model.W_U[4:8] = -wrong * eye, eye
    return model


def loss_at(logit):
    return math.log(1 + 3 * math.exp(-logit))


@pytest.fixture(scope="module")
def planted():
    """Without 0.2 the right token has a logit of 0.5, and without 0.3 nothing changes."""
    return copier([15.25, 15.25, 8.0, 0.0])


def test_raw_scores_and_both_ratios_match_the_closed_form(planted):
    result = c.faithfulness("0.0 0.1", planted, TOKENS, **COPYING)
    circuit, model, empty, chance = map(loss_at, (0.5, 8.5, -30, 0))
    expected = {"score": circuit, "model_score": model, "empty_score": empty}
    expected["chance_score"] = chance
    checked = ml.check(c.Faithful("0.0 0.1"), planted, TOKENS, **COPYING)
    assert {name: checked[name].item() for name in expected} == pytest.approx(expected, abs=1e-4)
    expected["faithfulness"] = (circuit - empty) / (model - empty)
    expected["faithfulness_over_chance"] = (circuit - chance) / (model - chance)
    assert {name: result[name].item() for name in expected} == pytest.approx(expected, abs=1e-4)
    assert "worse than chance" in result["warnings"].item()


def test_only_the_whole_planted_circuit_earns_support(planted):
    claims = [kind(circuit) for circuit in ("0.0 0.1 0.2", "0.0 0.1") for kind in KINDS]
    result = ml.check(claims, planted, TOKENS, **COPYING)
    expected = ["supported"] * 4 + ["refuted"] * 2 + ["inconclusive"] * 2
    assert result["verdict"].values.tolist() == expected
    assert all("worse than chance (1.39)" in reason for reason in result["reason"].values[4:])
    for method in ("exhaustive", "gradients"):
        assert c.discover(planted, TOKENS, method=method, **COPYING)["circuit"] == "0.0 0.1 0.2"


def test_a_metric_of_ones_own_is_held_to_chance_too(planted):
    def log_probability(logits, targets):
        return logits.log_softmax(-1).gather(1, targets[:, None])[:, 0]

    result = ml.check(
        c.Faithful("0.0 0.1"), planted, TOKENS, **COPYING | {"metric": log_probability}
    )
    circuit, model, chance = map(loss_at, (0.5, 8.5, 0))
    judged = pytest.approx((circuit - chance) / (model - chance), abs=1e-4)
    assert (result["verdict"], result["effect_name"]) == (
        "refuted",
        "faithfulness measured from chance",
    )
    assert (result["effect"].item(), result["value"].item()) == (judged, judged)


@pytest.mark.parametrize("metric", ["logit_diff", "loss"])
def test_counterfactuals_that_flip_the_answer_are_not_held_to_chance(metric):
    """The circuit has 0.87 of the logit difference's gap, which is 0.74 when measured from 0."""
    model, others = copier([4.35, 0.65, 0.0], wrong=0.0), (TOKENS + 1) % 4
    options = {"ablation": "counterfactual", "reference": others, "positions": -1, "metric": metric}
    pairs = list(zip(TOKENS[:, -1].tolist(), others[:, -1].tolist(), strict=True))
    options |= {"labels": TOKENS[:, -1]} if metric == "loss" else {"answers": pairs}
    claims = [c.Faithful("0.0"), c.Sufficiency("0.0"), c.Necessity("0.0"), c.Faithful("0.1")]
    result = ml.check(claims, model, TOKENS, **options)
    assert result["verdict"].values.tolist() == ["supported"] * 3 + ["refuted"]
    assert c.faithfulness("0.0", model, TOKENS, **options)["warnings"] == ""
    if metric == "logit_diff":
        assert result["effect"][0].item() == pytest.approx(0.87, abs=1e-4)


def test_a_circuit_that_loses_to_a_guess_is_not_faithful_against_counterfactuals():
    options = COPYING | {"ablation": "counterfactual", "reference": (TOKENS + 1) % 4}
    result = ml.check(c.Faithful("0.0"), copier([14.0, 16.0], wrong=0.0), TOKENS, **options)
    assert result["score"] > result["chance_score"]
    assert result["verdict"] == "refuted"
    assert (
        c.faithfulness("0.0", copier([14.0, 16.0], wrong=0.0), TOKENS, **options)["faithfulness"]
        > 0.9
    )


def test_a_model_that_is_no_better_than_chance_supports_nothing():
    result = ml.check([kind("0.0") for kind in KINDS], copier([29.0, 0.0]), TOKENS, **COPYING)
    assert set(result["verdict"].values) == {"inconclusive"}
    assert "no better than chance" in result["reason"][0].item()


def test_built_in_hypotheses_allow_for_chance_without_a_warning(planted):
    options = COPYING | {"ablation": "resample"}
    result = ml.check([kind("0.0 0.1 0.2") for kind in KINDS], planted, TOKENS, **options)
    assert set(result["against_chance"].values) != {""}
    assert result["warnings"] == ""


def test_a_baseline_that_beats_chance_changes_nothing():
    result = c.faithfulness("0.0", copier([2.0, 3.0], wrong=-1.0), TOKENS, **COPYING)
    assert result["faithfulness_over_chance"] == result["faithfulness"]
    assert "chance" not in result["warnings"].item()


def test_seeds_do_not_pool_an_inflated_ratio():
    models = copier([20.0, 20.0, 0.0]), copier([15.25, 15.25, 8.0])
    good, bad = (ml.check(c.Necessity("0.0 0.1"), model, TOKENS, **COPYING) for model in models)
    for runs, verdict in (([good, good, bad], "inconclusive"), ([good] * 3, "supported")):
        sweep = xr.concat(runs, "seed").assign_coords(seed=[0, 1, 2])
        assert c.across_seeds(sweep)["verdict"] == verdict


def test_a_needed_head_is_told_from_an_idle_one(planted):
    result = ml.check([c.Necessity("0.0"), c.Necessity("0.3")], planted, TOKENS, **COPYING)
    assert set(result["verdict"].values) == {"refuted"}
    assert ["is needed" in reason for reason in result["reason"].values] == [True, False]


def test_denoising_comes_with_chance():
    options = {"labels": TOKENS[:, -1], "positions": -1, "metric": "loss", "direction": "denoising"}
    result = c.patch(copier([5.0, 5.0], wrong=0.0), TOKENS, (TOKENS + 1) % 4, **options)
    assert result["chance"].item() == pytest.approx(math.log(4))
    assert "worse than chance" in result["warnings"].item()


@pytest.fixture
def arena(real):
    folder = real / "arena-sum"
    model = ml.load_checkpoint(folder / "sum_model.pt", folder / "config.json")
    return model, np.load(folder / "tokens.npy")


def test_an_adder_without_its_carry_head_passes_nothing(arena):
    claims = [kind(NO_CARRY) for kind in KINDS]
    claims += [c.Faithful(f"0.0 {NO_CARRY}")]
    result = ml.check(claims, *arena, positions="9:13")
    expected = ["refuted"] * 2 + ["inconclusive"] * 2 + ["supported"]
    assert result["verdict"].values.tolist() == expected
    assert all("worse than chance (2.48)" in reason for reason in result["reason"].values[:4])
    needed = ml.check(c.Necessity("0.1"), *arena, positions="9:13")
    assert needed["verdict"].item() == "refuted"
    assert "is needed" in (reason := needed["reason"].item())
    assert "by 16.7, but no more than its rivals" in reason
    assert result["score"][0].item() == pytest.approx(0.0065 + 1.7486, abs=1e-3)


def test_discovery_keeps_the_adders_carry_head(arena):
    assert c.discover(*arena, positions="9:13")["circuit"] == f"0.0 {NO_CARRY}"
    result = c.faithfulness(NO_CARRY, *arena, positions="9:13", metric="loss")
    assert result["faithfulness"].item() == pytest.approx(0.91, abs=0.01)
    assert result["faithfulness_over_chance"].item() == pytest.approx(0.294, abs=0.002)
    assert "worse than chance" in result["warnings"].item()


def test_commands_show_the_raw_scores(cli, real, tmp_path):
    folder, claims = real / "arena-sum", tmp_path / "claims.toml"
    claims.write_text(
        f'positions = "9:13"\n[[hypothesis]]\nkind = "faithful"\ncircuit = "{NO_CARRY}"'
    )
    files = ["--config", folder / "config.json", "--tokens", folder / "tokens.npy"]
    commands = {
        "hypothesis": [claims],
        "discover": ["--positions", "9:13"],
        "faithfulness": ["--positions", "9:13", "--circuit", NO_CARRY],
    }
    for command, words in commands.items():
        shown = cli(command, folder / "sum_model.pt", *words, *files)
        assert all(f"{name}_score" in shown.out for name in ("model", "empty", "chance"))
