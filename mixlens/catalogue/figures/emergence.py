"""The figure of `emergence`."""

from functools import partial

import xarray as xr

from mixlens.catalogue.layout import Figures, panels
from mixlens.interp import plots


def emergence_figures(result: xr.Dataset) -> Figures:
    if "step" in result.dims:
        draws = [plots.emergence, partial(plots.emergence, variable="induction")]
        yield from panels("emergence", result, [], draws, size=(4.0, 3.0), across=True)
