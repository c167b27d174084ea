import matplotlib.pyplot as plt
import pytest
import xarray as xr

import mixlens as ml
from tests.planted_algorithms import hashed


@pytest.fixture(scope="module")
def over_training():
    task = ml.MarkovMixture(8, 3, length=16)
    options = {"statistics": ["unigram", "successors"], "learn": False, "n_sequences": 80}
    predictors = task.mechanisms()["UICL"], hashed(3), task.mechanisms()["BICL"]
    results = [ml.statistics_used(predictor, task, **options) for predictor in predictors]
    yield xr.concat(results, "step").assign_coords(step=[10, 100, 1000])
    plt.close("all")


def test_the_diagram_names_its_regions_from_left_to_right(over_training):
    ax = ml.plots.statistics_diagram(over_training)
    labels = [label.get_text() for label in sorted(ax.texts, key=lambda t: t.get_position()[0])]
    assert labels == ["unigram", "none of these", "successors"]
    assert [len(c.get_paths()) for c in ax.collections if c.get_hatch()] == [1]


def test_seeds_that_disagree_are_shown_as_that(over_training):
    backwards = over_training.isel(step=[2, 1, 0]).assign_coords(step=over_training["step"])
    both = xr.concat([over_training, backwards], "seed").assign_coords(seed=[0, 1])
    ax = ml.plots.statistics_diagram(both.expand_dims(n_chains=[8]), y="n_chains")
    labels = {label.get_text() for label in ax.texts}
    assert labels == {"undecided", "none of these"}


def test_curves_and_bars_show_the_r2(over_training):
    lines = ml.plots.statistics_used(over_training).get_lines()
    assert [line.get_label() for line in lines] == ["unigram", "successors", "ceiling of bigram"]
    last = over_training.isel(step=-1)
    ax = ml.plots.statistics_used(last)
    assert [bar.get_width() for bar in ax.patches] == pytest.approx(last["r2"].values)
    assert ax.get_title() == "reads successors"
