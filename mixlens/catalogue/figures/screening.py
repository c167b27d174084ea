"""The figure of `screen`."""

import xarray as xr

from mixlens.catalogue.layout import Figures, panels
from mixlens.interp import plots
from mixlens.interp.axes import run_axes


def screen_figures(result: xr.Dataset) -> Figures:
    runs = run_axes(result, seeds=None)
    yield from panels("screen", result, runs, [plots.screen], size=(4.0, 4.8), share=False)
