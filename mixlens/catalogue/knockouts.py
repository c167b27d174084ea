"""Figures and tables of knockouts and of patching."""

from functools import partial
from typing import Any

import pandas as pd
import xarray as xr

from mixlens.catalogue.entry import Figures
from mixlens.catalogue.layout import panels
from mixlens.interp import plots
from mixlens.interp.analyses.knockouts import ablate, knockout
from mixlens.interp.axes import run_axes
from mixlens.interp.declaring import analysis
from mixlens.interp.inputs.batches import Data
from mixlens.interp.inputs.parts import Parts
from mixlens.interp.lift import Source
from mixlens.interp.tables import table


@analysis(options_of=ablate)
def heads_or_parts(
    model: Source, data: Data | None = None, *, parts: Parts | None = None, **options: Any
) -> xr.Dataset:
    """Knock out each head, or the given parts, and report how the metric changes."""
    if parts is None:
        return knockout(model, data, **options)
    return ablate(model, data, parts, **options)


def knockout_summary(result: xr.Dataset) -> pd.DataFrame:
    hidden = ["baseline_low", "baseline_high", "warnings", "status", "run_status"]
    finest = ["effect_by_ablated_position", "effect_by_position", "effect_by_group", "effect"]
    shown = next(name for name in finest if name in result)
    if shown != "effect":
        result = result[[f"{shown}{end}" for end in ("", "_low", "_high")]]
    return table(result.drop_vars(hidden, errors="ignore"), shown)


def patch_figures(name: str, result: xr.Dataset) -> Figures:
    runs = run_axes(result, seeds=None) + ["direction"] * ("direction" in result.dims)
    yield from panels(name, result, runs, [plots.patching_map], size=(4.6, 3.6), share=False)


def knockout_figures(result: xr.Dataset) -> Figures:
    # Head 0.1 of one seed has nothing to do with head 0.1 of another.
    runs = run_axes(result, seeds=None)
    draw = plots.effects if "part" in result.dims else plots.head_map
    n_parts = result.sizes.get("part") or result.sizes["layer"] * result.sizes["head"]
    size = (3.6, 2.8) if runs and n_parts <= 12 else (5.6, 5.0 if "part" in result.dims else 4.2)
    large: Any = {"size": (5.6, 3.0 if n_parts <= 12 else 4.2), "share": False}
    yield from panels("knockout", result, runs, [draw], size=size, share=False)
    if "group" in result.dims:
        yield from panels("knockout_by_group", result, runs, [plots.effects_by_group], **large)
    for variable in ("effect_by_position", "effect_by_ablated_position"):
        if variable in result:
            maps = [partial(plots.effects_by_position, variable=variable)]
            rows = runs + ["group"] * ("group" in result.dims)
            yield from panels(variable.replace("effect", "knockout"), result, rows, maps, **large)
    if "step" in result.dims:
        draws = [plots.effects_over_training]
        yield from panels("knockout_over_training", result, runs, draws, size=size, share=False)
