"""Figures of the differences between conditions."""

from functools import partial

import xarray as xr

from mixlens.catalogue.layout import Figures, panels
from mixlens.interp import plots
from mixlens.interp.results import provenance

_MOST_PANELS, _MOST_ROWS = 12, 20


def comparison_figures(result: xr.Dataset) -> Figures:
    """One for each variable that differs. Over training, each curve has a panel if they are few."""
    for name in provenance(result)["settings"]["variables"]:
        values, draw = result[name], partial(plots.comparison, variable=name)
        if not values.fillna(0).any():
            continue
        steps = values.sizes.get("step", 1)
        if steps > 1 and values.size <= _MOST_PANELS * steps:
            dims = [str(dim) for dim in values.dims if dim != "step" and values.sizes[dim] > 1]
            yield from panels(f"comparison_{name}", result, dims, [draw], size=(3.9, 3.0))
        else:
            size = 6.4, 1.6 + 0.25 * min(values.size, _MOST_ROWS)
            yield from panels(f"comparison_{name}", result, [], [draw], size=size, share=False)
