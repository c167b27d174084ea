"""Figures of what is below a head. They show one seed, as heads differ between seeds."""

from functools import partial
from typing import Any

import xarray as xr

from mixlens.catalogue.entry import Figures
from mixlens.catalogue.layout import panels
from mixlens.interp import plots
from mixlens.interp.axes import first_seed

_MOST_HEADS = 12
_LAYOUT: dict[str, Any] = {"size": (3.8, 3.2), "share": False}


def table_figures(name: str, result: xr.Dataset) -> Figures:
    """A panel for each head, or of many heads for the one whose table varies most."""
    result, dims = first_seed(result)
    dims += ["part"] * (result.sizes["part"] <= _MOST_HEADS)
    result = result.isel(offset=0, missing_dims="ignore")
    note = f"the head whose table varies most, of {result.sizes['part']}" * ("part" not in dims)
    yield from panels(name, result, dims, [getattr(plots, name)], note=note, **_LAYOUT)


def composition_figures(result: xr.Dataset) -> Figures:
    draws = [partial(plots.composition, kind=kind) for kind in result["kind"].values.tolist()]
    yield from panels("composition", *first_seed(result), draws, across=True, **_LAYOUT)


def logit_figures(result: xr.Dataset) -> Figures:
    draws = [plots.logits_by_part, plots.logits_by_depth]
    yield from panels(
        "logits", *first_seed(result), draws, size=(5.4, 4.6), share=False, across=True
    )
