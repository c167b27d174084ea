"""The numbers behind the report's phase diagram, as JSON: a record for each checkpoint."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from mixlens.errors import split_warnings
from mixlens.interp.axes import diversity_names, is_seed
from mixlens.interp.plots.phases import UNEXPLAINED_R2
from mixlens.interp.plots.style import colours
from mixlens.interp.results import by_part, provenance
from mixlens.models.sweep import Point
from mixlens.report.trained import models_of
from mixlens.report.wording import spelled_out

_ENDS = ("", "_low", "_high")
_FIT = ("weight", "weight_low", "weight_high", "r2", "leader", "explained")
_KL = ("id_kl", "ood_kl", "predicted_ood_kl")
_CONTROLS = ("weight_free", "weight_placebo", "failed_control")
_MOST_CONTEXTS = 48


def _json(array: xr.DataArray) -> Any:
    """Strict JSON, rounded once: to the decimals that the page shows."""
    values = array.values
    if values.dtype.kind != "f":
        return values.tolist()
    digits = 3 if "kl" in str(array.name).split("_") else 2
    rounded = [round(x, digits) if math.isfinite(x) else None for x in values.ravel().tolist()]
    return np.array(rounded, dtype=object).reshape(values.shape).tolist()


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


def _context(run: xr.Dataset) -> dict[str, Any]:
    places = np.geomspace(1, run.sizes["context"], _MOST_CONTEXTS).round().astype(int) - 1
    run = run.isel(context=np.unique(places))
    fixed = run["mechanism_kl"].isel(step=0).transpose("data", "mechanism", "context")
    names = {name: _json(run[name]) for name in ("step", "data", "context", "mechanism")}
    kl = run["kl"].transpose("step", "data", "context")
    return names | {"kl": _json(kl), "fixed": _json(fixed)}


def _attribution(run: xr.Dataset) -> dict[str, Any]:
    changes = [name + end for name in ("weight_change", "ood_kl_change") for end in _ENDS]
    flags = [name for name in ("poor_fit", "carries") if name in run]
    arrays = {name: by_part(run, name).rename(name) for name in (*changes, *flags)}
    record = {name: _json(array.transpose("step", "part", ...)) for name, array in arrays.items()}
    record |= {name: _json(run[name]) for name in ("step", "mechanism", "space")}
    record |= {f"weight{end}": _json(run[f"weight{end}"].transpose("step", ...)) for end in _ENDS}
    settings = provenance(run).get("settings", {})
    record |= {name: settings.get(name, "") for name in ("ablation", "n_sequences")}
    return record | {"part": _json(arrays["poor_fit"]["part"])}


def _short(names: list[str]) -> list[str]:
    """Labels that fit a cell: the first letters, or the last where those are alike."""
    starts = [name if len(name) <= 5 else f"{name[:4]}." for name in names]
    alike = [starts.count(start) > 1 for start in starts]
    return [f"…{n[-4:]}" if same else s for n, s, same in zip(names, starts, alike, strict=True)]


def explorer_data(results: Mapping[str, xr.Dataset]) -> dict[str, Any] | None:
    fit = results.get("decomposition")
    if fit is None or "step" not in fit.dims:
        return None
    # A folder may hold the results of commands on different models.
    results = {name: r for name, r in results.items() if models_of(r) & models_of(fit)}
    fit = fit if "space" in fit.dims else fit.expand_dims("space")
    axes = {axis: fit[axis].values.tolist() for axis in provenance(fit).get("axes", [])}
    diversity = diversity_names(fit)
    order = sorted(axes, key=lambda a: (len(axes[a]) == 1, a not in diversity, is_seed(a)))
    runs = []
    for values in itertools.product(*axes.values()):
        point = dict(zip(axes, values, strict=True))
        if (run := _of_run(fit, point, "r2")) is None:
            continue
        run = run.assign({name: run[name].broadcast_like(run["r2"]) for name in _KL})
        run["unexplained"] = ~run["explained"].astype(bool) & (run["r2"] < UNEXPLAINED_R2)
        names = [*_FIT, *_KL, "unexplained", *(name for name in _CONTROLS if name in run)]
        record = {name: _json(run[name].transpose("space", "step", ...)) for name in names}
        warnings = run["warnings"].transpose("space", "step").values
        record["warnings"] = [[split_warnings(cell) for cell in row] for row in warnings]
        context = _of_run(results.get("context"), point, "kl")
        attribution = _of_run(results.get("attribution"), point, "r2")
        record |= {"point": [str(value) for value in values], "step": _json(run["step"])}
        record |= {"context": context and _context(context)}
        runs.append(record | {"attribution": attribution and _attribution(attribution)})
    palette = colours(fit["mechanism"].values)
    return {
        "axes": [{"name": a, "values": list(map(str, v))} for a, v in axes.items()],
        "vertical": list(axes).index(order[0]) if order else -1,
        "spaces": _json(fit["space"]),
        "mechanisms": list(palette),
        "spelled_out": list(map(spelled_out, palette)),
        "short": _short(list(palette)),
        "colours": list(palette.values()),
        "runs": runs,
    }
