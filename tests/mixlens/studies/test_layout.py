"""Figures fit a page, share their keys, and print no text over another."""

from functools import partial

import numpy as np
import pytest
import xarray as xr

import mixlens as ml
from mixlens.catalogue.analyses import ANALYSES
from mixlens.catalogue.figures import files
from mixlens.catalogue.layout import panels
from mixlens.interp.results import make_result, with_provenance
from tests.figure_faults import figure_faults

pytestmark = pytest.mark.filterwarnings("error:Glyph", "error:constrained_layout")
MECHANISMS = ["ULBA", "BLBA", "TLBA", "UICL", "BICL", "TICL", "uniform"]
LONG = [f"learned positions with a narrow MLP, variant {letter}" for letter in "abc"]


def noise(**coords):
    shape = [len(values) for values in coords.values()]
    return xr.DataArray(np.random.default_rng(0).random(shape), coords)


def result_of(axes=(), **variables):
    return with_provenance(make_result("planted", variables, {}), axes=list(axes))


def line(run, ax, name="a", colour="red"):
    ax.plot([0, 1], label=name, color=colour)
    ax.legend()
    return ax


def test_maps_share_one_bar_and_one_signed_scale():
    scale = xr.DataArray([0.1, -0.4, np.nan], {"n_chains": [1, 4, 16]})
    result = result_of(value=scale * xr.ones_like(noise(layer=[0], head=[0, 1])))
    draw = partial(ml.plots.head_map, variable="value")
    [(_, figure)] = panels("x", result, ["n_chains"], [draw], share=False)
    maps = figure.axes
    assert [len(ax.child_axes) for ax in maps] == [0, 0, 1]
    assert [ax.get_title() for ax in maps] == ["1 chain", "4 chains", "16 chains"]
    assert {(*ax.images[0].get_clim(), ax.images[0].get_cmap().name) for ax in maps} == {
        (-0.4, 0.4, "RdBu_r")
    }
    assert [ax.texts[0].get_color() == "white" for ax in maps] == [False, True, False]


@pytest.mark.parametrize(
    ("keys", "legends"),
    [
        ([("a", "red"), ("b", "blue")], [["a", "b"]]),
        ([("a", "red"), ("a", "blue")], [["a"], ["a"]]),
        ([("a", "red"), ("b", "red")], [["a"], ["b"]]),
    ],
)
def test_legends_merge_only_where_they_agree(keys, legends):
    def draw(run, ax):
        return line(run, ax, *keys[run["k"].item()])

    [(_, figure)] = panels("x", result_of(value=noise(k=[0, 1])), ["k"], [draw])
    shown = [ax.get_legend().get_texts() for ax in figure.axes if ax.get_legend()]
    assert [[text.get_text() for text in texts] for texts in shown] == legends


def test_many_runs_go_on_further_pages_and_a_subset_is_stated():
    result, dims = result_of(value=noise(n_chains=[2, 3, 4], seed=range(8))), ["n_chains", "seed"]
    pages = dict(panels("x", result, dims, [line], size=(6, 7), most_pages=2))
    assert list(pages) == ["x", "x_2"]
    titles = [ax.get_title() for page in pages.values() for ax in page.axes]
    assert titles == [f"{n} chains, seed {seed}" for n in (2, 3, 4) for seed in (0, 1)]
    stated = "6 of 24 cases are shown: the first 2 of 8 seeds; part 2 of 2"
    assert pages["x_2"].get_suptitle() == stated


def test_words_stay_text():
    words = ["$x", "^$", " a", "\n", "\t", "漢", "w" * 200]
    places = range(len(words))
    maps = result_of(attention=noise(layer=[0], head=[0], query=places, key=places))
    ax = ml.plots.attention_map(maps.assign(word=("query", words)), layer=0, head=0)
    assert figure_faults(ax.figure) == []
    shown = [r"\$x", r"^\$", "␣a", r"\n", r"\t", r"\u6f22", "wwwwwww…wwwwww"]
    assert [tick.get_text() for tick in ax.get_xticklabels() if tick.get_visible()] == shown


def test_a_file_keeps_the_labels_that_have_room():
    """An SVG file has other dots per inch than the layout before it."""
    parts = [f"a long name {letter}" for letter in "abc"]
    draw = partial(ml.plots.head_map, variable="value")
    result = result_of(value=noise(layer=[0], head=parts))
    [(_, figure)] = panels("x", result, [], [draw], size=(3.3, 2), share=False)
    files._lay_out(figure)
    svg = files._render(figure, "svg", "x").decode()
    assert [name for name in parts if f">{name}<" in svg] == parts


def large(name):
    """12 × 12 heads, 64 components, seven mechanisms and long names."""
    heads, runs = {"layer": range(12), "head": range(12)}, {"variant": LONG}
    if name == "knockout":
        return result_of(runs, effect=noise(**runs, **heads) - 0.5)
    if name == "attribution":
        change = noise(**runs, **heads, mechanism=MECHANISMS) - 0.5
        return result_of(runs, weight_change=change, poor_fit=noise(**runs, **heads) > 0.5)
    if name == "attention":
        maps = noise(**heads, query=range(24), key=range(24))
        return result_of(attention=maps, word=("query", [f" word{i}" for i in range(24)]))
    if name == "specialization":
        parts = ["intact", *(f"{i}.{j}" for i in range(12) for j in range(12))]
        score = noise(part=parts, component=[f"chain {index}" for index in range(64)])
        share, total = score / score.sum("component"), score.mean("component")
        serves = xr.full_like(total, "chain 10, chain 11, chain 12 and chain 13", dtype=object)
        shares = {f"barycentric{end}": share for end in ("", "_low", "_high")}
        return result_of(
            score=score, harm=1 - score, total=total, specialization=total, serves=serves, **shares
        )
    cell = {**runs, "n_chains": [2**power for power in range(16)], "step": [0, *3 ** np.arange(12)]}
    weight, r2 = noise(**cell, mechanism=MECHANISMS) ** 8, 0.4 + noise(**cell)
    fit = result_of(["variant", "n_chains"], weight=weight / weight.sum("mechanism"), r2=r2)
    return fit.assign(explained=r2 > 0.8).expand_dims(space=["logit", "probability"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["knockout", "attribution", "attention", "specialization", "control"]
)
def test_large_results_stay_legible(name):
    figures = dict(ANALYSES[name].figures(large(name)))
    assert figures
    for stem, figure in figures.items():
        assert figure_faults(figure) == [], stem
    if name in ("attribution", "attention"):
        ax = figures[name].axes[0]
        assert "of 144" in ax.get_ylabel() + figures[name].get_suptitle()
        assert sum(tick.get_visible() for tick in ax.get_yticklabels()) == 24
