"""Whether a new result may take the place of the one of that name in a folder."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any

import numpy as np
import xarray as xr

from mixlens.errors import MixlensError
from mixlens.interp.lifting.lift import weights_digest
from mixlens.interp.results.files import load_result
from mixlens.interp.results.provenance import provenance
from mixlens.models.runs.series import Series
from mixlens.models.runs.sweep import Sweep
from mixlens.report.trained import model_key, models_of, sources_of
from mixlens.studies.measuring import Measurement
from mixlens.written import OutputFolder

_OTHER_SOURCE = "holds the result of another model, run or sweep"


def earlier_result(out: OutputFolder, name: str) -> xr.Dataset | None:
    """The result that would be replaced unasked. It refuses files that mixlens must leave alone."""
    main = f"results/{name}.nc"
    out.require_room(name, [main, f"results/{name}.csv", *(out.recorded(name) or {})])
    file = out.path / main
    if out.overwrite or not file.is_file() or not file.stat().st_size:
        return None
    return load_result(file)


def refusal(out: OutputFolder, name: str, what: str) -> MixlensError:
    return MixlensError(
        f"{out.path / 'results' / name}.nc {what}: choose another --out, or add --overwrite to "
        "replace it"
    )


def require_same_models(
    out: OutputFolder, name: str, earlier: xr.Dataset, models: Collection[str]
) -> None:
    """`models` are the keys of those that the new result will have, as `model_key` gives them."""
    if not provenance(earlier) or not models_of(earlier) <= set(models):
        raise refusal(out, name, _OTHER_SOURCE)


def require_same_source(
    out: OutputFolder, name: str, earlier: xr.Dataset, source: Any, analysis: Measurement
) -> None:
    """Refuse unless `source` is the same model, series or sweep, with no fewer checkpoints."""
    if not isinstance(source, Series | Sweep):
        return require_same_models(out, name, earlier, [str(weights_digest(source))])
    if isinstance(source, Sweep) != ("runs" in (provenance(earlier).get("source") or {})):
        raise refusal(out, name, _OTHER_SOURCE)
    runs = _runs_of(source)
    steps = {each["last"]["step"] for each in sources_of(earlier) if "last" in each}
    require_same_models(out, name, earlier, {key for run in runs for key in _keys(run, steps)})
    before = int((earlier["status"] != "missing").sum()) if "status" in earlier else 0
    if (now := sum(analysis.count(len(run)) for run in runs)) < before:
        raise refusal(out, name, f"has {before} checkpoints, and this command analyses {now}")


def _runs_of(source: Series | Sweep) -> list[Series]:
    if isinstance(source, Series):
        return [source]
    runs = []
    for point in source.points:
        with suppress(MixlensError):  # the analysis reports it
            runs.append(source.series(**point))
    return runs


def _keys(run: Series, steps: Collection[int]) -> set[str]:
    """A run without a record is known by its weights at the step where the earlier result ended."""
    if run._record:
        return {model_key({"run": run._record["settings"]})}
    keys = {model_key({"path": run._name})}
    for step in set(steps) & set(run.steps):
        with suppress(MixlensError):
            keys.add(str(weights_digest(run.load(step))))
    return keys


def holds_all(result: xr.Dataset, earlier: xr.Dataset) -> bool:
    """Whether `result` has every number of `earlier`, in the same place and up to rounding."""
    for name, before in earlier.data_vars.items():
        if before.dtype.kind != "f":
            continue
        if name not in result or result[name].dims != before.dims:
            return False
        try:
            after = result[name].reindex_like(before)
        except ValueError:  # an unlabelled dimension has another size
            return False
        same = np.isclose(after.values.astype(float), before.values, rtol=1e-5, atol=1e-7)
        if not (same | np.isnan(before.values)).all():
            return False
    return True
