"""Figures of response curves, attention spans and the Markov test."""

from functools import partial

import xarray as xr

from mixlens.catalogue.layout import Figures, Panels, panels
from mixlens.claims.bayes import headline, intact_of
from mixlens.interp import plots
from mixlens.interp.axes import run_axes

SIZE = 3.5, 2.9


def response_figures(result: xr.Dataset) -> Figures:
    axes, intact = run_axes(result), intact_of(result)
    draw = [plots.response_curve]
    yield from panels("response_by_length", intact, axes, draw, size=(4.6, 3.8))
    by_length = [*axes, "length"]
    yield from panels("response_against_bayes", intact, by_length, draw, size=SIZE, share=False)
    errors = [partial(plots.response_error, region=name) for name in ("inside", "outside")]
    yield from panels("response_error", intact, axes, errors, size=(5, 3.3), across=True)
    if "part" in result.dims:
        # Head numbers mean nothing across seeds, so each seed has a panel.
        each, at = axes + run_axes(result, seeds=True), headline(result, "p_heads")
        yield from panels("response_under_knockouts", at, each, draw, size=SIZE)
        if at["length"] != result["length"][-1]:
            longest = result.isel(length=-1)
            yield from panels("response_under_knockouts_long", longest, each, draw, size=SIZE)


def span_figures(result: xr.Dataset) -> Figures:
    runs = run_axes(result)
    axes = [*runs, "length"] if "length" in result.dims else runs
    fits = [partial(plots.span, variable=name) for name in ("span", "temperature")]
    several = "part" in result.dims or result.sizes.get("step", 1) > 1
    yield from panels("span", result, axes if several else runs, fits, size=SIZE)
    if "influence" in result:
        yield from panels("causal_profile", result, axes, [plots.causal_profile], size=(4.4, 3.4))
    if "head_distance" in result:
        draw = [partial(plots.head_map, variable="head_distance")]
        each = runs + run_axes(result, seeds=True)
        yield from panels("head_distance", headline(result, "span"), each, draw, share=False)


markov_test_figures = Panels("markov_test", [plots.markov_test], size=(4.6, 3.6), share=False)
profile_figures = Panels("profile", [plots.causal_profile], size=(4.4, 3.4))
