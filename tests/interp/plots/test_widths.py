"""Every plot holds at the widths of a paper, on its own axes and on the user's, and as a PDF."""

import doctest
import inspect
import re
from unittest.mock import patch

import numpy as np
import pytest
import xarray as xr
from matplotlib import pyplot
from matplotlib.figure import Figure

import mixlens as ml
from tests.figure_faults import figure_faults

PLOTS = [name for name in ml.plots.__all__ if name not in ("save", "ternary_axes")]
MECHANISMS = ["ULBA", "BLBA", "TLBA", "UICL", "BICL", "TICL", "uniform"]


def crowded():
    """A decomposition with seven mechanisms, 16 rows, poor fits and three seeds."""
    steps = [0, *np.geomspace(10, 1e5, 12).astype(int)]
    coords = {"n_chains": 2 ** np.arange(16), "seed": range(3), "step": steps}
    shape, rng = (16, 3, 13), np.random.default_rng(0)
    weight = xr.DataArray(rng.dirichlet([0.2] * 7, shape), coords | {"mechanism": MECHANISMS})
    r2 = xr.DataArray(0.6 + 0.4 * rng.random(shape), coords)
    fit = {"weight": weight, "leader": weight.idxmax("mechanism"), "r2": r2, "explained": r2 > 0.8}
    return xr.Dataset(fit, {"space": "logit"})


def test_the_check_finds_planted_faults():
    figure = Figure((13, 2))
    for x, words in [(0.01, "one"), (0.02, "two"), (0.5, "free"), (0.99, "edge")]:
        figure.text(x, 0.9, words)
    figure.text(0.3, 0.9, "small", size=4)
    ax = figure.add_subplot()
    ax.set_axis_off()
    ax.legend(ax.plot([0, 1]), ["line"])
    assert figure_faults(figure) == [
        "'two' overprints 'one'",
        "'edge' is cut",
        "'small' is tiny",
        "a legend covers a panel",
        "13.0 × 2.0 inches",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("name", PLOTS)
def test_the_example_of_each_plot_holds(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plot = getattr(ml.plots, name)
    with patch.object(ml.plots, name) as recorder:
        exec(doctest.script_from_examples(inspect.getdoc(plot)), {"ml": ml})
    given, options = recorder.call_args
    figure = plot(*given, **options).figure
    assert figure.get_figwidth() == 5.5
    assert figure_faults(figure) == []
    figure, ax = pyplot.subplots(figsize=(3.25, 2.6))
    plot(*given, **options, ax=ax)
    assert figure_faults(figure) == []


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["ours", "constrained", "tight_layout", "subfigure"])
def test_crowded_plots_hold_in_a_column_under_any_layout(layout):
    result = crowded()
    heads = result["weight"].isel(seed=0, mechanism=0).rename(n_chains="layer", step="head")
    for plot, drawn in [
        (ml.plots.phase_diagram, result),
        (ml.plots.weights, result.isel(n_chains=[0, 1])),
        (ml.plots.weights, result.isel(n_chains=0, step=0)),
        (ml.plots.head_map, heads),
    ]:
        if layout == "ours":
            figure = plot(drawn).figure
            figure.set_size_inches(3.25, 2.6)
        else:
            engine = None if layout == "tight_layout" else "constrained"
            figure = Figure((3.25, 2.6), layout=engine)
            holder = figure.subfigures() if layout == "subfigure" else figure
            plot(drawn, ax=holder.add_subplot())
        if layout == "tight_layout":
            figure.tight_layout()
        assert figure_faults(figure) == [], plot.__name__
        assert (figure.axes[0].bbox.size / figure.dpi > [3.25 / 2, 1]).all()


def test_margins_and_a_legend_that_the_user_sets_are_kept():
    figure, ax = pyplot.subplots(figsize=(3.25, 2.6))
    ml.plots.weights(crowded().isel(n_chains=0), ax=ax)
    figure.subplots_adjust(left=0.4)
    legend = ax.legend(loc="center")
    figure.draw_without_rendering()
    assert ax.get_position().x0 == pytest.approx(0.4)
    assert ax.get_legend() is legend


@pytest.mark.slow
def test_a_pdf_has_the_width_asked_for_and_truetype_text(tmp_path):
    ax = ml.plots.phase_diagram(crowded().isel(n_chains=[0, 1], seed=0))
    ax.figure.savefig(tmp_path / "before.png")
    narrow = ml.plots.save(ax, tmp_path / "new/narrow.pdf", width=3.25).read_bytes()
    assert re.search(rb"/MediaBox \[ 0 0 234 ", narrow)
    ax.figure.savefig(tmp_path / "plain.pdf")
    for pdf in (narrow, (tmp_path / "plain.pdf").read_bytes()):
        assert b"/FontFile2" in pdf
        assert b"/Type3" not in pdf
    # matplotlib would draw text that has an outline as shapes.
    assert not any(text.get_path_effects() for text in ax.texts)
    ax.figure.savefig(tmp_path / "after.png")
    before, after = (pyplot.imread(tmp_path / f"{name}.png") for name in ("before", "after"))
    assert abs(before - after).mean() < 0.01


@pytest.mark.parametrize(
    ("file", "width", "words"),
    [("a.pdf", 85, "give 2 to 50 inches"), ("a.pdf", "3", "inches"), ("a", 3, "end it with .pdf")],
)
def test_save_refuses_with_a_remedy(tmp_path, file, width, words):
    with pytest.raises(ml.MixlensError, match=words):
        ml.plots.save(Figure(), tmp_path / file, width=width)
