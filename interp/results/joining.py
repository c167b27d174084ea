"""Joining the results of checkpoints, runs or conditions along new dimensions."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from mixlens.errors import MixlensError
from mixlens.interp.results.provenance import provenance, with_provenance
from mixlens.models.runs.sweep import AxisValue, Point, axes_of, folder_name
from mixlens.paths import without_folders


def combine(points: Sequence[Point], outcomes: Sequence[xr.Dataset | MixlensError]) -> xr.Dataset:
    """The results of a sweep's runs along its axes. A run that failed is NaN, and says why."""
    results = [outcome for outcome in outcomes if isinstance(outcome, xr.Dataset)]
    if not results:
        assert isinstance(outcomes[0], MixlensError)
        raise outcomes[0]
    taken = {*results[0].variables, *results[0].dims}
    points = [{f"run_{k}" if k in taken else k: v for k, v in point.items()} for point in points]
    axes = axes_of(points)
    blank = xr.Dataset(attrs=results[0].attrs)
    runs = [
        blank.assign(run_status=without_folders(f"failed: {run}"))
        if isinstance(run, MixlensError)
        else run
        for run in outcomes
    ]
    result = _nest(list(zip(points, runs, strict=True)), axes)
    for name in {"status", "run_status"} & set(result.data_vars):
        result[name] = result[name].where(result[name] != "", "missing")
    pairs = zip(points, outcomes, strict=True)
    of_runs = {folder_name(p): provenance(r) for p, r in pairs if isinstance(r, xr.Dataset)}
    return with_provenance(result, axes=list(axes), source={"runs": of_runs})


def _nest(
    runs: Sequence[tuple[Point, xr.Dataset]], axes: Mapping[str, list[AxisValue]]
) -> xr.Dataset:
    if not axes:
        return runs[0][1]
    name, *rest = axes
    groups = {value: [run for run in runs if run[0][name] == value] for value in axes[name]}
    inner = {key: axes[key] for key in rest}
    nested = {value: _nest(group, inner) for value, group in groups.items() if group}
    return stack(nested, name, axes[name])


def blank_of(array: xr.DataArray | xr.Variable) -> Any:
    """The value that marks an absent entry of this type."""
    return {"b": False, "U": "", "O": ""}.get(array.dtype.kind, np.nan)


def stack(results: Mapping[Any, xr.Dataset], dim: str, labels: Sequence[Any]) -> xr.Dataset:
    """Join along a new dimension. What is absent is NaN, False or empty text."""
    parts = list(results.values())
    # `Dataset.variables` is many times as fast to read as the data arrays are.
    fill = {name: blank_of(part.variables[name]) for part in parts for name in part.data_vars}
    # An outer join would sort names, such as those of mechanisms, when runs differ in them.
    indexes = {}
    for name in {name for part in parts for name in part.indexes}:
        values = dict.fromkeys(v for part in parts for v in part.indexes.get(name, ()))
        indexes[name] = list(values) if isinstance(next(iter(values), ""), str) else sorted(values)
    template = max(parts, key=lambda part: len(part.data_vars))

    def whole(part: xr.Dataset) -> xr.Dataset:
        own = {k: v for k, v in indexes.items() if k in part.dims and list(part.indexes[k]) != v}
        return part.reindex(own, fill_value=fill) if own else part

    template = whole(template)
    filled = [whole(results[label]).variables if label in results else {} for label in labels]
    variables = {}
    for name in template.data_vars:
        array = template.variables[name]
        blank = np.full(array.shape, fill[name])
        layers = [part[name].values if name in part else blank for part in filled]
        variables[name] = (dim, *array.dims), np.stack(layers)
    return xr.Dataset(variables, {dim: list(labels), **template.coords}, template.attrs)


def by_part(result: xr.Dataset, name: str) -> xr.DataArray:
    """A variable of heads, and the same of MLPs if there is one, along one dimension `part`."""
    parts = {}
    for layer in result["layer"].values:
        of_layer = result.sel(layer=layer, drop=True)
        for head in result["head"].values:
            parts[f"{layer}.{head}"] = of_layer[name].sel({"head": head}, drop=True)
        if f"mlp_{name}" in result:
            parts[f"mlp{layer}"] = of_layer[f"mlp_{name}"]
    return xr.concat(list(parts.values()), "part").assign_coords(part=list(parts))
