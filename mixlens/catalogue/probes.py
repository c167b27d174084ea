"""Figures of the linear probe, and of the loss and KL by position."""

from functools import partial
from typing import Any

import xarray as xr

from mixlens.catalogue.entry import Figures
from mixlens.catalogue.layout import panels
from mixlens.interp import plots
from mixlens.interp.axes import first_seed, last_checkpoint, run_axes


def probe_figures(result: xr.Dataset) -> Figures:
    yield from panels("probe", result, run_axes(result), [plots.probe], size=(4.8, 3.4))
    if "exact" in result and result["exact"].notnull().any("point").all("corner").any():
        draws = [partial(plots.probe_simplex, points=name) for name in ("exact", "decoded")]
        options: Any = {"size": (4.8, 4.6), "share": False, "across": True}
        yield from panels("probe_simplex", *first_seed(result), draws, **options)


def position_figures(result: xr.Dataset) -> Figures:
    name = "loss" if "loss" in result else "kl"
    yield from panels(name, last_checkpoint(result, name), run_axes(result), [plots.by_position])
