"""Figures and tables of attention patterns, and of the two signs that need no fit."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import pandas as pd
import xarray as xr

from mixlens.catalogue.entry import Figures
from mixlens.catalogue.layout import panels
from mixlens.interp import plots
from mixlens.interp.axes import first_seed, in_space, last_checkpoint, run_axes, slices
from mixlens.interp.plots.style import condition
from mixlens.interp.tables import table

_MOST_MAPS = 24
_NOTES = ["warnings", "status", "run_status"]


def with_decomposition(result: xr.Dataset, others: Mapping[str, xr.Dataset]) -> xr.Dataset:
    if "decomposition" not in others:
        return result
    fit = in_space(others["decomposition"], None)
    return result.merge(fit[["ood_kl", "predicted_ood_kl", "weight", "explained"]], join="left")


def pattern_figures(result: xr.Dataset) -> Figures:
    result, runs = first_seed(result)
    names = "previous_token", "induction", "current_token"
    draws = [
        partial(plots.pattern_scores, pattern=name) for name in names if name in result["pattern"]
    ]
    if "ood_kl" in result:
        draws.append(partial(plots.ood_prediction))
    yield from panels("patterns", result, runs, draws)


def attention_table(result: xr.Dataset) -> pd.DataFrame:
    return table(_middle_run(result).drop_vars(_NOTES, errors="ignore"), "attention")


def attention_figures(result: xr.Dataset) -> Figures:
    """The maps of the first prompt, and those of the mean if the result has it."""
    [(_, run)] = slices(part := _middle_run(result), runs := first_seed(part)[1])
    dims = ["step"] * ("step" in run.dims)
    # A panel has room for each token's label, up to about 60 of them.
    side = min(7.5, max(2.8, 0.11 * run.sizes["query"] + (1.3 if "word" in run else 0.5)))
    for name, variable in (("attention", "attention"), ("attention_mean", "mean_attention")):
        if variable not in run:
            continue
        maps = last_checkpoint(run, variable)[variable]
        unusual = abs(maps - maps.mean(["layer", "head"])).mean(["query", "key"])
        heads = unusual.to_series().dropna()
        draws = [
            partial(plots.attention_map, layer=layer, head=head, variable=variable)
            for layer, head in sorted(heads.nlargest(_MOST_MAPS).index)
        ]
        subset = f"the {len(draws)} of {len(heads)} heads that differ most from the average head"
        notes = [condition(run, runs), subset * (len(draws) < len(heads))]
        options: Any = {"size": (side, side), "share": False, "across": True, "most_pages": 2}
        yield from panels(name, run, dims, draws, note="; ".join(filter(None, notes)), **options)


def _middle_run(result: xr.Dataset) -> xr.Dataset:
    """The figure and the table show one run; the result has all."""
    result, runs = first_seed(result)
    return result.isel({axis: [(result.sizes[axis] - 1) // 2] for axis in runs})


def markov_probe_figures(result: xr.Dataset) -> Figures:
    if "step" in result.dims:
        yield from panels("probes", result, run_axes(result), [plots.markov_probes])
