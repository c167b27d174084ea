import io

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib import pyplot
from matplotlib.collections import PatchCollection

import mixlens as ml
from mixlens.interp.tables import csv_text


def planted(names=("BLBA", "BICL")):
    """The first mechanism leads at n=4 and the second at n=64, where the last step fits badly."""
    weight = np.zeros((2, 3, 2))
    weight[0, :, 0] = weight[1, :, 1] = 1
    r2 = np.array([[1, 1, 1], [1, 1, 0.2]])
    cell = ("n_chains", "step")
    return xr.Dataset(
        {"weight": ((*cell, "mechanism"), weight), "r2": (cell, r2), "explained": (cell, r2 > 0.8)},
        {"n_chains": [4, 64], "step": [0, 10, 100], "mechanism": list(names), "space": "logit"},
    )


def test_regions_are_labelled_where_they_lie():
    ax = ml.plots.phase_diagram(planted())
    where = {text.get_text(): text.get_position() for text in ax.texts}
    assert [round(where[name][1]) for name in ("BLBA", "BICL", "unexplained")] == [0, 1, 1]
    assert where["unexplained"][0] > 1.5 > where["BICL"][0]
    (hatched,) = (c for c in ax.collections if isinstance(c, PatchCollection))
    assert len(hatched.get_paths()) == 1


def test_disagreeing_spaces_are_marked():
    other = planted().assign_coords(space="probability").copy(deep=True)
    other["weight"][0, 1] = [0.4, 0.6]
    (dots,) = ml.plots.phase_diagram(xr.concat([planted(), other], "space")).lines
    assert dots.get_xdata().tolist() == [1.0]


def test_the_diagram_marks_only_what_changes_its_reading():
    result = planted()
    failed = xr.full_like(result["weight"], "", dtype=object)
    failed[0, 0, 1] = failed[1, 2, 1] = "placebo"  # not the leader; and a poor fit
    assert not ml.plots.phase_diagram(result.assign(failed_control=failed)).lines
    failed[0, 1, 0] = "placebo"
    ax = ml.plots.phase_diagram(result.assign(failed_control=failed))
    assert ax.lines[0].get_xydata().round().tolist() == [[1, 0]]
    assert "leader fails a control" in legend_of(ax)


def test_attribution_over_training_is_a_map_that_hatches_poor_fits():
    dims = ("step", "layer", "head")
    change = -np.arange(6).reshape(3, 1, 2) / 10
    result = xr.Dataset(
        {
            "weight_change": ((*dims, "mechanism"), change[..., None]),
            "poor_fit": (dims, change < -0.45),
            "r2_after": (dims, 1 + change),
        },
        {"step": [1, 10, 100], "layer": [0], "head": [0, 1], "mechanism": ["BICL"]},
    )
    ax = ml.plots.attribution(result, mechanism="BICL")
    mesh, hatched = ax.collections
    np.testing.assert_array_equal(mesh.get_array(), change[:, 0].T)
    assert [path.get_extents().min.tolist() for path in hatched.get_paths()] == [[1.5, 0.5]]
    assert [tick.get_text() for tick in ax.get_yticklabels()] == ["head 0.0", "head 0.1"]


def test_names_stay_text():
    result = planted(["$\\nope{x}$", "_<b>"])
    for ax in (ml.plots.phase_diagram(result), ml.plots.weights(result.sel(n_chains=4))):
        ax.figure.savefig(io.BytesIO())
        assert [t.get_text() for t in ax.get_legend().get_texts()][:2] == [r"\$\nope{x}\$", "_<b>"]
    assert csv_text(pd.DataFrame({"name": ["=1+1"], "x": [-1.0]})) == "name,x\n'=1+1,-1.0\n"


def test_curves_show_the_result_on_the_given_axes(tiny_study):
    result = tiny_study.results["decomposition"]
    run, ax = result.sel(n_chains=8), pyplot.subplot()
    assert ml.plots.ood_prediction(run, space="logit", ax=ax) is ax
    measured, predicted = (line.get_ydata() for line in ax.lines[:2])
    np.testing.assert_array_equal(measured, run["ood_kl"][0])
    np.testing.assert_array_equal(predicted, run["predicted_ood_kl"].sel(space="logit")[0])
    with pytest.raises(ml.MixlensError, match="choose one n_chains"):
        ml.plots.weights(result.isel(step=-1))


def legend_of(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_curves_tell_conditions_apart_by_dashes_and_mark_poor_fits():
    result = planted()
    ax = ml.plots.weights(result)
    assert legend_of(ax) == ["BLBA", "BICL", "4 chains", "64 chains", "poor fit"]
    drawn = [(x.get_linestyle(), x.get_ydata()[0]) for x in ax.lines if len(x.get_ydata())]
    assert drawn == [("-", 1), ("--", 0), ("-", 0), ("--", 1)]
    (rings,) = ax.collections
    assert rings.get_offsets().tolist() == [[100, 1]]
    assert "poor fit" not in legend_of(ml.plots.weights(result.sel(n_chains=4)))
    with pytest.raises(ml.MixlensError, match="room for 5 conditions: choose one lr"):
        ml.plots.weights(result.expand_dims(lr=[1, 2, 3]))


def test_kl_curves_take_conditions(tiny_study):
    result = tiny_study.results["decomposition"]
    for plot in (ml.plots.kl_over_training, ml.plots.ood_prediction):
        ax = plot(result)
        drawn = [line.get_ydata() for line in ax.lines if len(line.get_ydata())]
        np.testing.assert_array_equal(drawn[:2], result["ood_kl"].squeeze("seed"))
        assert "8 chains" in legend_of(ax)


def test_a_shallow_run_of_a_sweep_shows_its_own_deepest_probe():
    task = ml.MarkovMixture(3, length=16)
    result = ml.probe(ml.circuits.induction_model(), task, n_sequences=20)
    padded = result.reindex(depth=[0, 1, 2, 3])
    assert (
        f"R² {result['r2'].sel(depth=2).item():.3f}" in ml.plots.probe_simplex(padded).get_title()
    )
