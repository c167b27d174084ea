"""The numbers behind the report's phase diagram, as JSON: a record for each run."""

import base64
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from mixlens import interp
from mixlens.errors import split_warnings
from mixlens.interp.analyses.implicit_prior import component_noun
from mixlens.interp.axes import diversity_names, is_seed
from mixlens.interp.results import by_part, provenance
from mixlens.models.sweep import Point
from mixlens.report.trained import models_of
from mixlens.report.wording import without_advice

Record = dict[str, Any]

_ENDS = ("", "_low", "_high")
_FIT = ("weight", "weight_low", "weight_high", "r2", "leader", "explained", "failed_control")
_KL = ("id_kl", "ood_kl", "predicted_ood_kl")
_MOST_CONTEXTS = 48
_MOST_WEIGHTS = 1_500_000
"""Of attention, over all runs and checkpoints. Each takes one byte."""


def _json(array: xr.DataArray) -> Any:
    """Strict JSON, rounded once: to the decimals that the page shows."""
    values = array.values
    if values.dtype.kind != "f":
        return values.tolist()
    digits = 3 if {"kl", "distance", "threshold"} & set(str(array.name).split("_")) else 2
    rounded = [round(x, digits) if math.isfinite(x) else None for x in values.ravel().tolist()]
    return np.array(rounded, dtype=object).reshape(values.shape).tolist()


def _record(run: xr.Dataset, *names: str, first: tuple[str, ...] = ("step",)) -> Record:
    """Those of the variables that the run has, with the dimensions `first` in front."""
    run = run.transpose(*first, ...)
    return {name: _json(run[name]) for name in names if name in run}


def _of_run(result: xr.Dataset | None, point: Point, variable: str) -> xr.Dataset | None:
    """One run's measured checkpoints."""
    if result is None or "step" not in result.dims:
        return None
    if provenance(result).get("axes", []) != list(point):
        return None
    if any(value not in result[axis] for axis, value in point.items()):
        return None
    run = result.sel(point).dropna("step", how="all", subset=[variable])
    return run if run.sizes["step"] else None


def _fit(run: xr.Dataset) -> Record:
    run = run.assign({name: run[name].broadcast_like(run["r2"]) for name in _KL})
    run["unexplained"] = ~run["explained"].astype(bool) & (
        run["r2"] < interp.plots.phases.UNEXPLAINED_R2
    )
    record = _record(run, "step", *_FIT, *_KL, "unexplained", first=("space", "step"))
    record["warnings"] = [
        [split_warnings(without_advice(cell)) for cell in row]
        for row in run["warnings"].transpose("space", "step").values
    ]
    return record


def _attention(run: xr.Dataset, most: int) -> Record | None:
    """Each head's weights in per cent, a byte each, at as many checkpoints as `most` bytes allow."""
    run = run.dropna("query", how="all", subset=["attention"])
    maps = run["attention"].isel(key=slice(run.sizes["query"])).stack(part=("layer", "head"))
    maps = maps.dropna("part", how="all").transpose("step", "part", "query", "key")
    if not (count := min(len(maps), most // maps[0].size)):
        return None
    maps = maps[np.unique(np.linspace(len(maps) - 1, 0, count).round().astype(int))]
    percents = (100 * maps.fillna(0).values).round().clip(0, 255).astype(np.uint8)
    last = run.isel(step=-1)
    if "word" in last and all(words := last["word"].values.tolist()):
        tokens = [word.replace(" ", "␣").replace("\n", r"\n") for word in words]
    else:  # real-valued tokens have no names
        tokens = [f"{x:.0f}" for x in last["token"].values] if "token" in last else []
    return {
        "step": _json(maps["step"]),
        "heads": [f"{layer}.{head}" for layer, head in maps["part"].values],
        "length": maps.sizes["query"],
        "tokens": tokens,
        "percents": [base64.b64encode(each.tobytes()).decode() for each in percents],
    }


def _prior(run: xr.Dataset) -> Record:
    run = run.dropna("component", how="all", subset=["distance"])
    names = "step", "component", "distance", "threshold", "memorised", "explained", "r2"
    return _record(run, *names) | {"noun": component_noun(run)}


def _context(run: xr.Dataset) -> Record:
    places = np.geomspace(1, run.sizes["context"], _MOST_CONTEXTS).round().astype(int) - 1
    run = run.isel(context=np.unique(places))
    run["mechanism_kl"] = run["mechanism_kl"].isel(step=0, drop=True)
    order = "step", "data", "mechanism", "context"
    return _record(run, *order, "kl", "mechanism_kl", first=order)


def _by_part(attribution: xr.Dataset) -> xr.Dataset:
    """With heads and MLPs along one dimension."""
    changes = [name + end for name in ("weight_change", "ood_kl_change") for end in _ENDS]
    names = [name for name in (*changes, "poor_fit", "carries") if name in attribution]
    parts = {name: by_part(attribution, name) for name in names}
    return attribution.drop_dims(["layer", "head"], errors="ignore").assign(parts)


def _attribution(run: xr.Dataset) -> Record:
    names = [str(name) for name in run.data_vars if "part" in run[name].dims]
    names += ["step", "part", "mechanism", "space", *(f"weight{end}" for end in _ENDS)]
    ablation = provenance(run).get("settings", {}).get("ablation", "")
    return _record(run, *names, first=("step", "part")) | {"ablation": ablation}


def explorer_data(results: Mapping[str, xr.Dataset]) -> Record | None:
    fit = results.get("decomposition")
    if fit is None or "step" not in fit.dims:
        return None
    # A folder may hold the results of commands on different models.
    results = {name: r for name, r in results.items() if models_of(r) & models_of(fit)}
    if "attribution" in results:
        results["attribution"] = _by_part(results["attribution"])
    fit = fit if "space" in fit.dims else fit.expand_dims("space")
    axes = {axis: fit[axis].values.tolist() for axis in provenance(fit).get("axes", [])}
    points = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    panels: dict[str, tuple[str, Callable[[xr.Dataset], Record | None]]] = {
        "attention": ("attention", lambda run: _attention(run, _MOST_WEIGHTS // len(points))),
        "prior": ("r2", _prior),
        "attribution": ("r2", _attribution),
        "context": ("kl", _context),
    }
    runs = []
    for point in points:
        if (run := _of_run(fit, point, "r2")) is not None:
            record = _fit(run) | {"point": list(map(str, point.values()))}
            for name, (variable, to_record) in panels.items():
                measured = _of_run(results.get(name), point, variable)
                record[name] = None if measured is None else to_record(measured)
            runs.append(record)
    diversity, palette = diversity_names(fit), interp.plots.style.colours(fit["mechanism"].values)
    order = sorted(axes, key=lambda a: (len(axes[a]) == 1, a not in diversity, is_seed(a)))
    return {
        "axes": [{"name": a, "values": list(map(str, v))} for a, v in axes.items()],
        "vertical": list(axes).index(order[0]) if order else -1,
        "spaces": _json(fit["space"]),
        "mechanisms": list(palette),
        "colours": list(palette.values()),
        "runs": runs,
    }
