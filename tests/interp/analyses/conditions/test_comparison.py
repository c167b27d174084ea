import io

import numpy as np
import pytest
import scipy.stats
import xarray as xr

import mixlens as ml
from mixlens.interp.results import with_provenance
from tests.planning import plan_study

END = {"step": "last", "mechanism": "BICL"}


def planted(seeds=8):
    """The case "strong" adds 0.3 to BICL at the last step. Seeds differ much more than cases do."""
    rng = np.random.default_rng(0)
    coords = {"case": ["none", "weak", "strong"], "seed": range(seeds), "step": [0, 10, 100]}
    coords["mechanism"] = ["BICL", "BLBA", "ULBA"]
    noise = rng.normal(size=(seeds, 3, 3)) + rng.normal(0, 0.003, (3, seeds, 3, 3))
    weight = xr.DataArray(noise, coords)
    weight.loc["strong", :, 100, "BICL"] += 0.3
    weight.loc[..., "ULBA"] = 0
    r2 = weight.sel(mechanism="BLBA", drop=True) ** 2
    variables = {"weight": weight, "weight_low": weight - 1, "r2": r2, "explained": r2 >= 0}
    variables["status"] = xr.full_like(r2, "ok", dtype=object)
    variables["run_status"] = xr.full_like(r2.isel(step=0, drop=True), "finished", dtype=object)
    return with_provenance(xr.Dataset(variables), axes=["case", "seed"])


def test_only_the_planted_difference_is_reported():
    change = ml.compare(planted(), "case")
    assert ml.provenance(change)["settings"]["variables"] == ["weight", "r2"]
    verdict = change["weight_verdict"].to_series()
    assert verdict[verdict.isin(["higher", "lower"])].to_dict() == {
        ("strong", 100, "BICL"): "higher"
    }
    assert (change["r2_verdict"] == "inconclusive").all()
    floor = change.sel(mechanism="ULBA")
    assert (floor["weight_verdict"] == "tied").all()
    assert floor["weight_low"].isnull().all()
    assert change["summary"].item().startswith("case changes the result in 1 of 18 tests.\n")
    assert change["warnings"].item() == ""


def test_one_question_with_a_chosen_baseline_is_scipys_test():
    result = planted()
    only = END | {"case": ["weak", "strong"]}
    change = ml.compare(result, "case", variables="weight", baseline="strong", only=only)
    weak, strong = result["weight"].loc[["weak", "strong"], :, 100, "BICL"].values
    expected = scipy.stats.ttest_rel(weak, strong)
    ends = change["weight_low"].item(), change["weight_high"].item()
    assert ends == pytest.approx(expected.confidence_interval())
    assert change["weight_baseline"].item() == pytest.approx(strong.mean())
    assert change["summary"].item().startswith("case = weak lowers weight of BICL by 0.")


def test_no_finding_is_not_called_no_difference():
    change = ml.compare(planted().sel(case=["none", "weak"]), "case")
    assert "can't tell" in change["summary"].item()
    tied = ml.compare(planted()["weight"].sel(mechanism="ULBA"), "case")
    assert tied["summary"].item().startswith("Can't tell")


def test_rounding_is_no_effect():
    values = xr.DataArray(np.linspace(1, 2, 10), dims="seed")
    runs = xr.concat([values, values * (1 + 1e-7)], "stack")
    assert ml.compare(runs, "stack")["value_verdict"].item() == "tied"


def test_failed_runs_are_left_out_and_counted():
    result = planted()
    result["run_status"].loc["strong", 1] = "diverged"
    result["weight"].loc["weak", 2] = np.inf
    change = ml.compare(result, "case", variables="weight", only=END)
    assert change["weight_pairs"].values.tolist() == [7, 7]
    assert change["weight_verdict"].values.tolist() == ["inconclusive", "higher"]
    assert change["warnings"].item().startswith("2 of 16 pairs are left out, of seed 1, 2,")


def test_conditions_that_end_at_different_steps():
    result = planted()
    result["weight"].loc["weak", :, 100], result["status"].loc["weak", :, 100] = np.nan, "missing"
    shared = ml.compare(result, "case", variables="weight")
    assert (shared["weight_verdict"].loc["weak", 100] == "untested").all()
    assert "compare only step last" in shared["warnings"].item()
    ends = ml.compare(result, "case", variables="weight", only=END)
    bicl = result["weight"].sel(mechanism="BICL").mean("seed")
    assert ends["weight"][0] == pytest.approx(bicl.loc["weak", 10] - bicl.loc["none", 100])
    assert "step = last" in ends["summary"].item()


def test_a_second_axis_of_seeds_adds_no_pairs():
    change = ml.compare(planted().expand_dims({"task.seed": [0, 1]}), "case")
    assert change["r2_pairs"].sizes["task.seed"] == 2
    assert (change["r2_pairs"] == 8).all()


def test_a_poor_fit_gives_a_difference_of_weights_and_no_verdict():
    result = planted()
    result["explained"].loc["strong", 0, 100] = False
    change = ml.compare(result, "case").sel(case="strong", step=100, mechanism="BICL")
    assert change["weight"].item() == pytest.approx(0.3, abs=0.01)
    assert (change["weight_verdict"], change["r2_verdict"]) == ("poor fit", "inconclusive")
    assert "2 where the mechanisms fit a run poorly" in " ".join(change["summary"].item().split())


def test_heads_that_show_nothing_get_advice():
    result = planted().rename(mechanism="head").sel(case=["none", "weak"])
    assert 'result.max("head")' in ml.compare(result, "case")["summary"].item()


@pytest.mark.parametrize(("cases", "needed"), [(["none", "strong"], 6), (slice(None), 7)])
def test_too_few_seeds_give_differences_and_say_how_many_would_do(cases, needed):
    few, enough = (
        ml.compare(planted(seeds).sel(case=cases), "case", variables="weight", only=END)
        for seeds in (needed - 1, needed)
    )
    assert enough["weight_verdict"].sel(case="strong") == "higher"
    assert (few["weight_verdict"] == "untested").all()
    assert few["weight"].sel(case="strong").item() == pytest.approx(0.3, abs=0.01)
    assert f"takes {needed} seeds, and there are {needed - 1}" in few["summary"].item()


def test_three_seeds_that_split_by_chance_are_no_effect():
    rng = np.random.default_rng(0)
    values = rng.integers(2, size=(2, 3, 200)) + rng.normal(0, 0.02, (2, 3, 200))
    values[..., 0] = [[0.0, 0.0, 0.0], [1.0, 1.0001, 0.9999]]
    change = ml.compare(xr.DataArray(values, dims=["case", "seed", "cell"]), "case")
    assert (change["value_verdict"] == "untested").all()
    ml.plots.comparison(change).figure.savefig(io.BytesIO())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"axis": "cases"}, "did you mean case"),
        ({"axis": "seed"}, "one seed"),
        ({"only": {"seed": 0}}, "one seed"),
        ({"only": {"case": "none"}}, "has one value"),
        ({"only": {"step": 5}}, "choose from 0, 10, 100"),
        ({"only": {"step": []}}, "at least one"),
        ({"only": "last"}, "must map"),
        ({"baseline": 0.1}, "choose from none"),
        ({"variables": "explained"}, "no number"),
        ({"variables": "weights"}, "did you mean weight"),
        ({"alpha": 5}, "alpha must be"),
        ({"result": planted().where(lambda x: x["case"] == "none")}, "no seed has"),
        ({"result": [1, 2]}, "takes a result"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ml.MixlensError, match=message):
        ml.compare(**{"result": planted(), "axis": "case", **options})


def test_the_figure_fills_the_differences_that_hold():
    change = ml.compare(planted().assign_coords(case=["none", "$\\x$", "strong"]), "case")
    ax = ml.plots.comparison(change, most=3)
    assert len(ax.get_yticks()) == 3
    assert ax.lines[-1].get_xdata().tolist() == pytest.approx([0.3], abs=0.01)
    ax.figure.savefig(io.BytesIO())
    ax = ml.plots.comparison(change.sel(case="strong", mechanism="BICL"))
    assert np.isfinite(ax.lines[-2].get_ydata()).tolist() == [False, False, True]


def test_the_command(cli, tmp_path):
    result = planted().assign_coords(case=[0.0, 0.01, 0.1])
    ml.save_result(result, tmp_path / "results/decomposition.nc")
    flags = ["--variables", "weight", "--baseline", "0"]
    flags += ["--only", "step=last", "--only", "mechanism=BICL,BLBA"]
    done = cli("compare", tmp_path, "case", *flags, "--out", tmp_path)
    assert done.out.startswith("case changes weight in 1 of 4 tests.\n")
    assert max(map(len, done.out.splitlines())) <= 100
    assert (tmp_path / "figures/comparison_weight.png").exists()
    saved = ml.load_result(tmp_path / "results/comparison.nc")
    rows = cli("compare", tmp_path, "case", *flags, "--json").json()
    assert [row["difference"] for row in rows] == saved["weight"].values.ravel().tolist()
    assert "name the axis" in cli("compare", tmp_path).err


STUDY = {
    "task": {"length": 8},
    "train": {"steps": 2},
    "sweep": {"weight_decay": [0.0, 0.1], "seed": [0, 1]},
    "analyses": {"loss": {"n_sequences": 20}, "comparison": {"axis": "weight_decay"}},
}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"sweep.seed": [0]}, "one seed"),
        ({"analyses.comparison.axis": "lr"}, "axis can't be 'lr'"),
        ({"analyses.comparison.baseline": 1}, "has no value 1"),
        ({"analyses.kl": {}}, "which result"),
        ({"analyses.comparison.colour": 1}, "colour"),
    ],
)
def test_a_study_refuses_a_comparison_before_training(overrides, message):
    with pytest.raises(ml.MixlensError, match=message):
        plan_study(STUDY, overrides)


@pytest.mark.slow
def test_a_study_makes_its_comparison_and_the_command_repeats_it(cli, tmp_path):
    asked = {"analyses.comparison.variables": "loss", "analyses.comparison.only": {"step": "last"}}
    done = ml.run_study(STUDY, tmp_path, overrides=asked, jobs=1, progress=False)
    plain, decayed = done.results["loss"]["loss"].isel(step=-1).values
    assert done.results["comparison"]["loss"].item() == pytest.approx((decayed - plain).mean())
    assert tmp_path / "figures/comparison_loss.png" in done.figures
    answer = cli("compare", tmp_path).out.partition("\n\n")[0]
    assert answer in cli("study", tmp_path, "--jobs", 1).out
    failed = cli("study", tmp_path, "--jobs", 1, "--set", "analyses.comparison.variables=nope")
    assert (failed.status, "a variable can't be 'nope'" in failed.err) == (1, True)


@pytest.mark.parametrize("options", [{}, {"baseline": "true"}, {"only": {"tied": [True, False]}}])
def test_an_axis_of_true_and_false_is_no_mask(options):
    values = [[1.0, 1.3, 0.8], [0.79, 1.1, 0.61]]
    runs = xr.DataArray(values, {"tied": [False, True], "seed": [0, 1, 2]}, name="loss")
    change = ml.compare(runs, "tied", **options)
    assert change["tied"].item() == (not options)
    assert change["loss"].item() == pytest.approx(0.2 if options else -0.2)


def test_a_seed_that_is_there_twice_is_not_two_pairs():
    with pytest.raises(ml.MixlensError, match="seed has a value twice"):
        ml.compare(planted().isel(seed=[0, 1, 0, 1]), "case")


def test_an_axis_with_the_name_of_a_column_is_refused():
    with pytest.raises(ml.MixlensError, match="its own column baseline"):
        ml.compare(planted().rename(case="baseline"), "baseline")
