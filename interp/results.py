"""Results: making one with the record of how it was computed, joining, saving and loading."""

import io
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from mixlens.errors import MixlensError, first_line, join_warnings
from mixlens.files import PathLike, check_format, without_folders, write_bytes
from mixlens.models.run_folder import versions
from mixlens.models.sweep import AxisValue, Point, axes_of, folder_name
from mixlens.settings import plain
from mixlens.written import SAVED_BY_USER

FORMAT_VERSION = 1
ATTRIBUTE = "mixlens"


def with_provenance(result: xr.Dataset, **entries: Any) -> xr.Dataset:
    """Add to the JSON attribute that holds what is needed to compute a result again."""
    record = {"format_version": FORMAT_VERSION, **provenance(result), **plain(entries)}
    return result.assign_attrs({ATTRIBUTE: json.dumps(record, default=str)})


def provenance(result: xr.Dataset | xr.DataArray) -> dict[str, Any]:
    """The analysis, its settings, its data, its source and the versions behind a result.

    Args:
        result: the result of any analysis.

    Returns:
        A dictionary: the name of the "analysis"; its "settings", with the task and a digest of the
        data; the "source", a predictor or runs; and the "versions" of the packages. It is empty for
        data that mixlens didn't make.

    Example:
        >>> task = ml.MarkovMixture(4, 3, length=16)
        >>> record = ml.provenance(ml.loss(task.bayes, task, n_sequences=10))
        >>> record["analysis"], record["settings"]["n_sequences"]
        ('loss', 10)
    """
    record: dict[str, Any] = json.loads(result.attrs.get(ATTRIBUTE, "{}"))
    return record


def loss_name(result: xr.Dataset) -> str:
    """What the loss on a result's data is. Only real-valued data record their output."""
    data = provenance(result).get("settings", {}).get("data") or {}
    return "squared error" if "output" in data else "loss (nats)"


def make_result(
    analysis: str,
    variables: Mapping[str, Any],
    coords: Mapping[str, Any] | None = None,
    *,
    settings: Mapping[str, Any] | None = None,
    warnings: Iterable[str] = (),
) -> xr.Dataset:
    """One predictor's result. `settings` are what its options don't tell, such as the data's digest.

    Warnings are a variable, since `concat` drops attributes.
    """
    result = xr.Dataset({**variables, "warnings": join_warnings(warnings)}, coords)
    return with_provenance(result, analysis=analysis, settings=settings or {})


def with_settings(result: xr.Dataset, options: Mapping[str, Any]) -> xr.Dataset:
    """Record a call's options. What the analysis recorded itself is more exact, and stays."""
    record = provenance(result)
    for entry in (record, *(record.get("source") or {}).get("runs", {}).values()):
        entry["settings"] = {**options, **entry.get("settings", {})}
    return with_provenance(result, **record)


def with_source(result: xr.Dataset, source: Any) -> xr.Dataset:
    return with_provenance(result, source=source, versions=versions())


def combine(points: Sequence[Point], outcomes: Sequence[xr.Dataset | MixlensError]) -> xr.Dataset:
    """The results of a sweep's runs along its axes. A run that failed is NaN, and says why."""
    results = [outcome for outcome in outcomes if isinstance(outcome, xr.Dataset)]
    if not results:
        assert isinstance(outcomes[0], MixlensError)
        raise outcomes[0]
    taken = {*results[0].variables, *results[0].dims}
    # NetCDF allows no slash in a name.
    names = {axis: f"run_{axis}" if axis in taken else axis.replace("/", "_") for axis in points[0]}
    points = [{names[axis]: value for axis, value in point.items()} for point in points]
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
    if "part" in result.coords:
        return result[name]
    parts = {}
    for layer in result["layer"].values:
        of_layer = result.sel(layer=layer, drop=True)
        for head in result["head"].values:
            parts[f"{layer}.{head}"] = of_layer[name].sel({"head": head}, drop=True)
        if f"mlp_{name}" in result:
            parts[f"mlp{layer}"] = of_layer[f"mlp_{name}"]
    return xr.concat(list(parts.values()), "part").assign_coords(part=list(parts))


def save_result(result: xr.Dataset, path: PathLike) -> None:
    """Write a result as NetCDF, with its provenance. An interrupted write leaves no partial file.

    Args:
        result: the result of any analysis.
        path: the file to write, usually ending in `.nc`. An existing one is replaced.

    Example:
        >>> task = ml.MarkovMixture(4, 3, length=16)
        >>> ml.save_result(ml.loss(task.bayes, task, n_sequences=10), "loss.nc")
    """
    write_bytes(Path(path), netcdf_bytes(result.assign_attrs({SAVED_BY_USER: 1})))


def netcdf_bytes(result: xr.Dataset) -> bytes:
    # HDF5 crashes when a disk fills up, so it writes only to memory.
    buffer = io.BytesIO()
    result.to_netcdf(buffer, engine="h5netcdf")
    return buffer.getvalue()


def load_result(path: PathLike) -> xr.Dataset:
    """Read a result that `save_result`, a study or a command wrote.

    Args:
        path: the NetCDF file.

    Returns:
        The result as it was saved, in memory, with its `provenance`.

    Example:
        >>> task = ml.MarkovMixture(4, 3, length=16)
        >>> ml.save_result(ml.loss(task.bayes, task, n_sequences=10), "loss.nc")
        >>> ml.load_result("loss.nc")["loss_by_position"].dims
        ('position',)
    """
    try:
        result = xr.load_dataset(path, engine="h5netcdf")
    except (OSError, ValueError) as error:
        raise MixlensError(f"can't read the result {path}: {first_line(error)}") from error
    result.attrs.pop(SAVED_BY_USER, None)
    check_format(Path(path), provenance(result).get("format_version", 1), FORMAT_VERSION)
    return _without_paths(result)


def _without_paths(result: xr.Dataset) -> xr.Dataset:
    """Stored results may name their writer's folders, which a report or a comparison would repeat."""
    for name in {"status", "run_status", "warnings"} & set(result.data_vars):
        texts = result[name].values
        shortened = {text: without_folders(str(text)) for text in set(texts.flat)}
        if any(old != new for old, new in shortened.items()):
            result[name] = result[name].copy(data=np.vectorize(shortened.get)(texts))
    if source := provenance(result).get("source"):
        result = with_provenance(result, source=_shortened(source))
    return result


def _shortened(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: item if key == "settings" else _shortened(item) for key, item in value.items()}
    return without_folders(value) if isinstance(value, str) else value
