import itertools

import numpy as np
import pytest
import torch
from matplotlib import pyplot

import mixlens as ml
from mixlens.interp.analyses.component_scores import ComponentScores
from mixlens.interp.analyses.specialization import _summary, specialization
from mixlens.interp.groups import Intervals
from mixlens.interp.plots import components as plots
from mixlens.interp.plots.components import interval_region, shares
from mixlens.models.lens import empty_model
from mixlens.tasks.dyck.mixture import DyckMixture

DYCK = DyckMixture(["()", "[]", "{}"], max_brackets=24)


def blank(**sizes):
    plain = {"n_layers": 1, "attn_only": True, "normalization_type": None, "use_attn_scale": False}
    model = empty_model(plain | sizes).requires_grad_(False)
    for parameter in model.parameters():
        parameter.zero_()
    return model, model.blocks[0].attn


@pytest.fixture(scope="module")
def closers():
    """Head i closes the open brackets of type i, and head 3 ends every string."""
    model, attention = blank(n_heads=4, d_head=1, d_model=18, d_vocab=9, n_ctx=25)
    model.W_E[:, :9], model.W_U[9:] = torch.eye(9), torch.eye(9)
    for head in range(3):
        attention.W_V[head, 3 + 2 * head], attention.W_V[head, 4 + 2 * head] = 1, -1
        attention.W_O[head, 0, 9 + 4 + 2 * head] = 100
    attention.b_V[3], attention.W_O[3, 0, 9 + 1] = 1, 1
    model.b_U[0] = 0.01  # without any head's vote, a token that no grammar has, and no tie
    return model


def chains(stays, *, shared):
    """Each chain has two states of its own. Head i supplies chain i, and the last `shared` of all."""
    n, length = len(stays), 8
    k = 2 * n
    matrices, initial = np.tile(np.eye(k), (n, 1, 1)), np.kron(np.eye(n), [0.5, 0.5])
    model, attention = blank(
        n_heads=n + 1, d_head=max(k, length), d_model=2 * k + length, d_vocab=k, n_ctx=length
    )
    model.W_E[:, :k], model.W_U[k : 2 * k] = torch.eye(k), torch.eye(k)
    model.W_pos[:, 2 * k :] = torch.eye(length)
    attention.W_Q[:, 2 * k :, :length] = attention.W_K[:, 2 * k :, :length] = 6 * torch.eye(length)
    attention.W_O[:, :k, k : 2 * k] = torch.eye(k)
    for i, stay in enumerate(stays):
        own = slice(2 * i, 2 * i + 2)
        matrices[i, own, own] = block = np.array([[stay, 1 - stay], [1 - stay, stay]])
        logits = torch.tensor(block).log().float() + 5
        attention.W_V[i, own, own], attention.W_V[n, own, own] = (
            (1 - shared) * logits,
            shared * logits,
        )
    return model, ml.MarkovMixture.from_matrices(matrices, initial=initial, length=length)


def assert_each_head_serves_its_own(result):
    names = result["component"].values.tolist()
    for head, name in enumerate(names):
        part = result.sel(part=f"0.{head}")
        assert part["serves"] == name
        assert part["specialization"] > part["null"]
        shift = part["barycentric"] - result["barycentric"].sel(part="intact")
        assert shift.sel(component=name) < -0.02
        assert (shift.drop_sel(component=name) > 0).all()
    assert not result["specialized"].sel(part=f"0.{len(names)}")


@pytest.mark.parametrize("ablation", ["zero", "noise"])
def test_planted_dyck_heads(closers, ablation):
    result = specialization(closers, DYCK, ablation=ablation)
    assert (result["score"].sel(part="intact") == 1).all()
    assert_each_head_serves_its_own(result)


def test_a_head_that_breaks_everything_has_no_position(closers):
    result = specialization(closers, DYCK, ablation="zero")
    np.testing.assert_array_equal(result["score"][1:4], 1 - np.eye(3))
    assert result["barycentric"].sel(part="0.3").isnull().all()
    assert result["total"].sel(part="0.3") == 0
    legend = plots.specialization(result).get_legend()
    assert legend.get_texts()[-1].get_text() == "head 0.3: 0.00\nno position"


@pytest.mark.parametrize("n", [2, 3, 5])
def test_planted_markov_heads(n):
    model, task = chains([0.9] * n, shared=0.3)
    result = specialization(model, task, ablation="zero")
    assert_each_head_serves_its_own(result)
    assert result["harm"].sel(part=f"0.{n}").min() > 0.02


def test_a_shared_head_is_no_specialist_for_the_chain_with_the_most_to_lose():
    model, task = chains([0.99, 0.8, 0.5], shared=1)
    shared = specialization(model, task, ablation="zero").sel(part="0.3")
    assert np.ptp(shared["score"].values) > 0.1
    np.testing.assert_allclose(shared["harm"], 1, atol=1e-5)
    assert not shared["specialized"]


@pytest.mark.parametrize("n", [3, 5])
def test_each_arrow_leads_away_from_the_corner_with_its_component_s_label(n):
    result = specialization(*chains([0.9] * n, shared=0), ablation="zero")
    ax = plots.specialization(result, ax=pyplot.figure().add_subplot())
    ax.figure.draw_without_rendering()
    labels = [ax.taxis.label, ax.laxis.label, ax.raxis.label] if n == 3 else ax.texts[:n]
    corners = {label.get_text(): label.get_window_extent().get_points().mean(0) for label in labels}
    arrows = [text for text in ax.texts if hasattr(text, "xyann")]
    assert len(arrows) == n
    for head, arrow in enumerate(arrows):
        start, end = ax.transData.transform([arrow.xyann, arrow.xy])
        away = {
            k: np.linalg.norm(end - at) - np.linalg.norm(start - at) for k, at in corners.items()
        }
        assert max(away, key=away.get) == f"chain {head}"


def test_three_coins_score_their_divergence():
    task = ml.CoinMixture((0.1, 0.5, 0.8), max_flips=12)
    logits = torch.tensor([9.0, 9, 9, 0, np.log(3)]).float()
    scores = ComponentScores(task, n_sequences=5)([lambda tokens: logits.expand(*tokens.shape, -1)])
    exact = [(0.75 / p) ** p * (0.25 / (1 - p)) ** (1 - p) for p in (0.1, 0.5, 0.8)]
    np.testing.assert_allclose(scores, [exact] * 5, rtol=1e-5)


def test_a_component_no_better_than_chance_is_not_judged(random_model):
    task = ml.CoinMixture((0.1, 0.5, 0.8), max_flips=12)
    result = specialization(random_model(d_vocab=5), task, n_sequences=8, draws=1)
    assert result["harm"].sel(component="bias 0.5").isnull().all()
    assert "bias 0.5" in result["warnings"].item()
    assert result["barycentric"].sum("component").values == pytest.approx(1)


def test_the_null_holds_its_level():
    rng, alarms = np.random.default_rng(0), 0
    for seed in range(20):
        scores = rng.random((24, 4, 3)) < np.array([0.95, 0.6, 0.5, 0.3])[:, None]
        variables, _ = _summary([scores * 1.0], np.zeros(3), list("abc"), 0, Intervals(None, seed))
        alarms += variables["specialized"][1].any()
    assert alarms <= 3


def test_shares_and_their_regions():
    np.testing.assert_array_equal(shares([[2, 2, 0], [0, 0, 0]]), [[0.5, 0.5, 0], [np.nan] * 3])
    region = interval_region(np.full(3, 0.2), np.full(3, 0.5))
    assert set(map(tuple, region.round(9))) == set(itertools.permutations([0.2, 0.3, 0.5]))


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"components": ["()"]}, "there is only"),
        ({"components": ["<>", 0]}, "no component '<>'"),
        ({"positions": -1}, "scored whole"),
        ({"ablation": "counterfactual"}, "ablation can't be"),
        ({"parts": "0.7"}, "there is no 0.7"),
        ({"margin": 2}, "margin must"),
        ({"task": ml.CoinMixture(), "score": "grammar"}, "no grammars"),
        ({"task": None}, "give a task"),
    ],
)
def test_bad_input(closers, options, complaint):
    with pytest.raises(ml.MixlensError, match=complaint):
        specialization(closers, **{"task": DYCK} | options)


def test_mean_ablation_needs_no_reference_of_full_length(closers):
    task = DyckMixture(["()", "[]", "{}"], max_brackets=24, close=0.8, end=0.8)
    assert ComponentScores(task).reference.mask.sum(dim=1).max() < task.length
    result = specialization(closers, task, ablation="mean", parts="0.0")
    assert (result["score"].sel(part="intact") == 1).all()
    assert result["score"].sel(part="0.0", component="()") < 0.5
