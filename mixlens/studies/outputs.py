"""Writing an analysis's result, tables and figures, without losing another's."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from mixlens import catalogue
from mixlens.catalogue.entry import Entry, Results
from mixlens.errors import MixlensError
from mixlens.interp.lift import weights_digest
from mixlens.interp.results import load_result, netcdf_bytes, provenance
from mixlens.interp.tables import csv_text
from mixlens.models.series import Series
from mixlens.models.sweep import Sweep, open_runs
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
    runs = [run for run in open_runs(source) if isinstance(run, Series)]
    steps = {each["last"]["step"] for each in sources_of(earlier) if "last" in each}
    require_same_models(out, name, earlier, {key for run in runs for key in _keys(run, steps)})
    before = int((earlier["status"] != "missing").sum()) if "status" in earlier else 0
    if (now := sum(analysis.count(len(run)) for run in runs)) < before:
        raise refusal(out, name, f"has {before} checkpoints, and this command analyses {now}")


def _keys(run: Series, steps: Collection[int]) -> set[str]:
    """A run without a record is known by its weights at the step where the earlier result ended."""
    if run.record:
        return {model_key({"run": run.record["settings"]})}
    keys = {model_key({"path": run.name})}
    for step in set(steps) & set(run.steps):
        with suppress(MixlensError):
            keys.add(str(weights_digest(run.predictor(step))))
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


Files = dict[str, bytes]
"""The content of each file, by its path in the folder."""


def write_analysis(
    out: OutputFolder, entry: Entry, result: xr.Dataset, figures: Files
) -> list[Path]:
    """Write the result, its tables, its summary and its `figures`, and return the PNG files.

    If the result that was there has numbers that this one lacks, its files are kept in `earlier/`.
    """
    earlier, stem = earlier_result(out, entry.name), f"results/{entry.name}"
    files = {f"{stem}.nc": netcdf_bytes(result)}
    for name, frame in entry.export(result):
        files[f"{stem}.{name}.csv" if name else f"{stem}.csv"] = csv_text(frame).encode()
    files[f"{stem}.txt"] = f"{entry.summarise(result)}\n".encode()
    keep_earlier = earlier is not None and not holds_all(result, earlier)
    out.write(entry.name, files | figures, keep_earlier=keep_earlier)
    return [out.path / file for file in figures if file.endswith(".png")]


def draw(entry: Entry, result: xr.Dataset, others: Results) -> Files:
    """The figures of one analysis. Only the process that draws them imports matplotlib."""
    return catalogue.figures.files.figure_files(entry, result, others)
