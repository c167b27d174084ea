"""Phase boundaries as bands over seeds, on diagrams whose boundaries are planted."""

import math

import numpy as np
import pytest
import xarray as xr
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

import mixlens as ml

NEVER = np.inf
STEPS = [0, 10, 100, 1000, 10_000]


def planted(starts, ends=NEVER, steps=STEPS):
    """BICL leads from `starts[n, seed]` until `ends`, UICL before it and BLBA after it."""
    starts = np.array(starts, dtype=float)
    runs = {"n_chains": 2 ** np.arange(2, 2 + len(starts)), "seed": range(starts.shape[1])}
    start, end = (xr.DataArray(np.broadcast_to(a, starts.shape), runs) for a in (starts, ends))
    step = xr.DataArray(steps, {"step": steps})
    leader = xr.where(start > step, "UICL", xr.where(end > step, "BICL", "BLBA"))
    names = ["UICL", "BICL", "BLBA"]
    weight = (leader == xr.DataArray(names, {"mechanism": names})).astype(float)
    r2 = xr.ones_like(leader, dtype=float)
    variables = {"leader": leader, "weight": weight, "r2": r2, "explained": r2 > 0}
    return xr.Dataset(variables, {"space": "probability"})


def band(edges, name):
    return [edges[f"{name}_{part}"].values.tolist() for part in ("low", "median", "high", "seeds")]


def test_a_seed_that_never_crosses_is_later_than_all_that_do():
    starts = [[NEVER] * 3, [NEVER, 10, NEVER], [10, 100, NEVER], [100, 10, 1000]]
    ends = [[NEVER] * 3, [NEVER, 100, NEVER], [1000, NEVER, NEVER], [NEVER] * 3]
    edges = ml.phase_boundaries(planted(starts, ends))
    first, second = (5 * 10) ** 0.5, (10 * 100) ** 0.5  # step 0 counts as half of step 10
    low, median, high = [NEVER, 0, 0, 0], [NEVER, NEVER, second, second], [NEVER] * 3 + [1000]
    np.testing.assert_allclose(band(edges, "start"), [low, median, high, [3] * 4])
    assert edges["start"].sel(n_chains=8, seed=1) == pytest.approx(first)
    assert edges["start_confidence"].values.tolist() == pytest.approx([1 - 2 / 8] * 4)
    low, high = [np.nan, 10, 100, NEVER], [np.nan, 100, NEVER, NEVER]
    median = [np.nan, second, 10 * second, NEVER]
    np.testing.assert_allclose(band(edges, "end"), [low, median, high, [0, 1, 2, 3]])
    assert band(edges, "threshold") == [8, 32, 32, 3]


def test_an_unfinished_run_is_not_taken_for_one_that_never_crosses():
    status = xr.DataArray([["finished", "finished", "failed"]], dims=["n_chains", "seed"])
    edges = ml.phase_boundaries(planted([[10, 100, NEVER]]).assign(run_status=status))
    np.testing.assert_allclose(band(edges, "start"), [[0], [50**0.5], [100], [2]])
    np.testing.assert_equal(band(edges, "threshold"), [np.nan, 4, 4, 2])


@pytest.mark.parametrize("seeds", [3, 8, 20])
def test_the_band_covers_the_median_as_often_as_it_says(seeds):
    # Each seed starts before the true median, 50, or never, with equal odds. In row k, k seeds start.
    starts = np.where(np.arange(seeds) < np.arange(seeds + 1)[:, None], 10, NEVER)
    edges = ml.phase_boundaries(planted(starts))
    covered = ((edges["start_low"] < 50) & (edges["start_high"] > 50)).values
    stated = edges["start_confidence"][0].item()
    assert sum(math.comb(seeds, k) for k in np.flatnonzero(covered)) / 2**seeds == pytest.approx(
        stated
    )
    assert (stated >= 0.95) == (seeds >= 6)


def drawn(result, **options):
    ax = ml.plots.phase_diagram(result, ax=Figure().add_subplot(), **options)
    return ax, {each.get_label(): each for each in ax.collections}


def test_the_diagram_draws_each_band_where_it_was_planted():
    ax, parts = drawn(planted([[NEVER, 10_000, NEVER], [100, 1000, 1000]]))
    boxes = [path.get_extents().extents.tolist() for path in parts["bands"].get_paths()]
    # x is the logarithm of the step. UICL starts at step 0 in both rows, which is no boundary.
    assert boxes == [[3, -0.5, 4, 0.5], [1, 0.5, 3, 1.5]]
    assert {tuple(line.ravel().round(9)) for line in parts["medians"].get_segments()} == {
        (2.5, 0.5, 2.5, 1.5)
    }
    assert [text.get_text() for text in ax.texts if "/" in text.get_text()] == ["1/3"]


@pytest.mark.parametrize("seeds", [1, 3])
@pytest.mark.parametrize(("crossing", "bracket"), [(600, (400, 800)), (50, (0, 200))])
def test_a_boundary_is_bracketed_and_lies_where_it_is_drawn(crossing, bracket, seeds):
    result = planted([[crossing] * seeds], steps=[0, 200, 400, 800, 1600])
    edges = ml.phase_boundaries(result).isel(n_chains=0, seed=0)
    assert (edges["start_after"], edges["start_by"]) == bracket
    assert (edges["start_low"], edges["start_high"]) == bracket
    assert bracket[0] < edges["start"] == edges["start_median"] < bracket[1]
    collections = drawn(result, y="n_chains")[0].collections
    [lines] = [each for each in collections if isinstance(each, LineCollection)]
    for line in lines.get_segments():
        assert 10 ** line[:, 0] == pytest.approx(edges["start"].item())
    assert lines.get_segments()


def test_a_bracket_reaches_over_a_checkpoint_without_a_result():
    result = planted([[600]], steps=[200, 400, 800])
    edges = ml.phase_boundaries(result.assign(r2=result["r2"].where(result["step"] != 400)))
    assert [edges[name].item() for name in ("start_after", "start", "start_by")] == [200, 400, 800]


def test_a_phase_that_began_before_the_first_checkpoint_has_no_bracket():
    edges = ml.phase_boundaries(planted([[100]], 600, steps=[200, 400, 800]))
    assert edges["start"] == 200
    assert edges["start_after"].isnull()
    assert edges["window_is_lower_bound"]


def test_no_bands_without_several_seeds_or_when_turned_off():
    result = planted([[10, 100], [100, 100]])
    assert "bands" in drawn(result)[1]
    assert "bands" not in drawn(result, bands=False)[1]
    assert "bands" not in drawn(result.isel(seed=[0]))[1]
    assert "bands" not in drawn(result.isel(n_chains=0), y="seed")[1]
