"""The figure of `emergence`."""

from functools import partial

import xarray as xr

from mixlens.catalogue.layout import Figures, panels
from mixlens.interp import plots


def emergence_figures(result: xr.Dataset) -> Figures:
    if "step" in result.dims:
        draws = [partial(plots.emergence, variable=name) for name in ("ood_loss", "induction")]
        yield from panels("emergence", result, [], draws, size=(4.0, 3.0), across=True)
