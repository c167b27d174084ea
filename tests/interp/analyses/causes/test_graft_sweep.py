import copy

import numpy as np
import pytest
import torch
import xarray as xr

import mixlens as ml
from mixlens.catalogue.analyses import ANALYSES
from mixlens.interp.analyses.causes import _random_change
from mixlens.studies.measuring import Measurement
from tests.planning import plan_study

TASK = ml.MarkovMixture(4, length=48)
QUICK = {"n_sequences": 24, "positions": "50%:"}


@pytest.mark.parametrize("lost", ["mlp1", "0.0"])
@pytest.mark.parametrize("mechanism", ["BLBA", "BICL"])
def test_only_the_lost_part_brings_the_planted_mechanism_back(mechanism, lost):
    induction = ml.circuits.induction_model(length=48, inert=1)
    donor = induction if mechanism == "BICL" else ml.circuits.retrieval_model(TASK)
    broken = copy.deepcopy(donor)
    (broken.blocks[1].mlp.W_out if lost == "mlp1" else broken.blocks[0].attn.W_O[0]).data.zero_()
    result = ml.graft_sweep(donor, TASK, into=broken, parts=["mlp1", "0.0"], **QUICK)
    right = result.sel(part=lost, mechanism=mechanism)
    assert right["weight_after"] > 0.9
    assert right["weight_change_low"] > 0.5
    assert right["excess"] > 0.4
    assert right["loss_change_high"] < 0
    assert right["r2_after"] > 0.95
    for name in ("weight_change", "control_change"):
        assert (result[f"{name}_low"] >= -result["weight_high"] - 1e-6).all()
        assert (result[f"{name}_high"] <= 1 - result["weight_low"] + 1e-6).all()
    assert (result["excess_high"] <= result["weight_after_high"] + 1e-6).all()
    wrong = result.drop_sel(part=lost)
    for name in ("weight_change_low", "weight_change_high", "excess_high", "loss_change"):
        assert abs(wrong[name]).max() < 1e-6


def test_another_pools_rows_are_marked_as_a_broken_model():
    model = ml.circuits.retrieval_model(TASK)
    donor = ml.circuits.retrieval_model(ml.MarkovMixture(4, length=48, seed=1))
    result = ml.graft_sweep(donor, TASK, into=model, controls=False, **QUICK)
    assert result["part"].values.tolist() == ["embed", "0.*", "mlp0", "1.*", "mlp1", "unembed"]
    assert result["part"][result["poor_fit"]].values.tolist()[-1] == "mlp1"
    assert result["loss_change_low"].sel(part="mlp1") > 0.1
    assert not result["poor_fit"].sel(part="mlp0")
    assert "poor fit" in result["warnings"].item()
    assert "excess" not in result
    assert ml.plots.grafts(result).get_ylabel() == "grafted (* poor fit)"


def test_a_sweep_equals_decomposing_each_graft(tiny_study):
    sweep, options = tiny_study.sweep.thinned(2), {"n_sequences": 20, "positions": "4:"}
    parts = {"ends": "embed unembed", "last": "mlp1"}
    result = ml.graft_sweep(sweep, parts=parts, draws=2, **options).sel(n_chains=8).squeeze()
    run = sweep.series(n_chains=8)
    first, last = run.steps
    intact = ml.decompose(run.load(), run.task, controls=False, **options)
    for name, part in parts.items():
        grafted, own = (
            ml.graft(run.load(), run.load(first), part),
            result.sel(step=first, part=name),
        )
        fit = ml.decompose(grafted, run.task, controls=False, **options)
        np.testing.assert_allclose(
            own["weight_change"], fit["weight"] - intact["weight"], atol=1e-6
        )
        np.testing.assert_allclose(
            [own["r2_after"], own["ood_kl_after"]], [fit["r2"], fit["ood_kl"]]
        )
        loss = ml.loss(grafted, run.task, **options)["loss"]
        np.testing.assert_allclose(own["loss"] + own["loss_change"], loss, atol=1e-5)
    assert abs(result["weight_change_high"].sel(step=last)).max() == 0
    assert "BICL" in ml.plots.grafts(result).get_ylabel()


def test_the_cache_knows_the_receiving_checkpoint(tmp_path):
    model = {"n_layers": 1, "d_model": 8, "n_heads": 1}
    run = ml.train(ml.MarkovMixture(2, length=8), tmp_path, steps=2, model=model)
    options = {"parts": "mlp0", "n_sequences": 20, "controls": False}
    cached = Measurement.parse(ANALYSES["grafts"], options)
    assert abs(cached.run(run)["loss_change"].sel(step=0)) > 0
    (tmp_path / "step_000002.safetensors").unlink()
    shorter = ml.open_series(tmp_path)
    result = cached.run(shorter)
    xr.testing.assert_allclose(
        result["loss_change"], ml.graft_sweep(shorter, **options)["loss_change"]
    )
    assert ml.provenance(result)["settings"]["into"]["step"] == shorter.steps[-1]


def test_the_control_moves_as_far_as_the_graft_in_another_direction():
    own, donated = torch.randn(2, 30, 40, generator=torch.Generator().manual_seed(0))
    moves = [(_random_change(0, draw, "W", own, donated) - own).flatten() for draw in (0, 1)]
    torch.testing.assert_close(moves[0].norm(), (donated - own).norm())
    for other in (moves[1], (donated - own).flatten()):
        assert abs(torch.cosine_similarity(moves[0], other, dim=0)) < 0.15


def test_bad_input_is_refused(tiny_study):
    run = tiny_study.sweep.series(n_chains=8)
    with pytest.raises(ml.MixlensError, match="has no step 31"):
        ml.graft_sweep(run, into=31)
    with pytest.raises(ml.MixlensError, match="give a run, or a model as into"):
        ml.graft_sweep(run.load(), run.task, n_sequences=4)
    study = {"task": {"length": 8}, "analyses": {"grafts": {"parts": ["unembed", "mlp7"]}}}
    with pytest.raises(ml.MixlensError, match="there is no mlp7"):
        plan_study(study)


@pytest.mark.filterwarnings("ignore::mixlens.MixlensWarning")
def test_interventions_of_a_run_and_of_its_training_act_on_the_grafts(tmp_path):
    task, model = ml.MarkovMixture(2, length=8), {"d_model": 8, "n_heads": 2}
    during = [ml.Clamp("0.0", pattern="previous_token")]
    run = ml.train(task, tmp_path, steps=2, model=model, during=during)
    without, options = ml.Knockout("1.1", ablation="zero"), {"n_sequences": 20}
    grafted = ml.graft(run.load(), run.load(0), "0.*")
    for source, expected in [(run, grafted), (without.apply(run), without.apply(grafted))]:
        result = ml.graft_sweep(source, parts="0.*", controls=False, **options).sel(step=0)
        loss = ml.loss(expected, task, **options)["loss"]
        np.testing.assert_allclose(result["loss"] + result["loss_change"], [loss], atol=1e-6)
    ml.graft_sweep(run.load(0), task, into=run.load(), parts="mlp0", controls=False, **options)
    with pytest.raises(ml.MixlensError, match="then apply any intervention"):
        ml.graft_sweep(without.apply(run.load(0)), task, into=run.load(), **options)
