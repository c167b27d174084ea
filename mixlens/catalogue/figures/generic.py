"""The figure of an entry that names none of its own."""

from functools import partial

import xarray as xr

from mixlens.catalogue.layout import Figures, Panels
from mixlens.interp.plots.curves import any_variable


def variable_figures(name: str, variable: str, result: xr.Dataset) -> Figures:
    draw = partial(any_variable, variable=variable)
    return Panels(name, [draw], size=(4.4, 3.2), share=False)(result)
