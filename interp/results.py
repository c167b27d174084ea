"""Results as `xarray.Dataset`s: their provenance, their tables, and their files."""

import json
import math
import re
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd
import xarray as xr

from mixlens.errors import MixlensError, first_line
from mixlens.files import PathLike, check_format, write_bytes
from mixlens.models.run_folder import versions
from mixlens.settings import plain

FORMAT_VERSION = 1
ATTRIBUTE = "mixlens"
MAX_TABLE_ROWS = 10**6


def with_provenance(result: xr.Dataset, **entries: Any) -> xr.Dataset:
    """Add to the JSON attribute that holds what is needed to compute a result again."""
    record = {"format_version": FORMAT_VERSION, **provenance(result), **plain(entries)}
    return result.assign_attrs({ATTRIBUTE: json.dumps(record, default=str)})


def provenance(result: xr.Dataset | xr.DataArray) -> dict[str, Any]:
    """The analysis, its settings, its data, its source and the versions behind a result."""
    record: dict[str, Any] = json.loads(result.attrs.get(ATTRIBUTE, "{}"))
    return record


def finished(
    analysis: str,
    variables: Mapping[str, Any],
    coords: Mapping[str, Any] | None = None,
    *,
    settings: Mapping[str, Any],
    warnings: Iterable[str] = (),
) -> xr.Dataset:
    """One predictor's result. Warnings are a variable, since `concat` drops attributes."""
    result = xr.Dataset({**variables, "warnings": "; ".join(warnings)}, coords)
    return with_provenance(result, analysis=analysis, settings=settings)


def stamped(result: xr.Dataset, source: Any) -> xr.Dataset:
    return with_provenance(result, source=source, versions=versions())


def table(result: xr.Dataset, variable: str) -> pd.DataFrame:
    """One row for each entry of `variable`, with every variable that has no further dimension."""
    dims = result[variable].dims
    names = [name for name in result.data_vars if set(result[name].dims) <= set(dims)]
    chosen = result[sorted(names, key=lambda name: not str(name).startswith(variable))]
    if not dims:
        return pd.DataFrame(
            [{name: array.values.item() for name, array in chosen.variables.items()}]
        )
    frame = chosen.to_dataframe(dim_order=dims).reset_index()
    return frame[frame["status"] != "missing"] if "status" in frame else frame


def further_tables(result: xr.Dataset, shown: str) -> Iterator[tuple[str, pd.DataFrame]]:
    """For the variables that `table(result, shown)` has no room for, a table for each shape."""
    covered = [set(result[shown].dims)]
    for name in sorted(map(str, result.data_vars), key=lambda name: -result[name].ndim):
        dims = set(result[name].dims)
        if not any(dims <= other for other in covered):
            covered.append(dims)
            own = [key for key, array in result.items() if set(array.dims) == dims]
            if result[name].size <= MAX_TABLE_ROWS:
                yield name, table(result[own], name).dropna(subset=own, how="all")


def troubles(result: xr.Dataset) -> list[str]:
    """Each distinct warning and abnormal status of a result, once, with how often it occurs."""
    found = []
    for name in (name for name in ("run_status", "status", "warnings") if name in result):
        texts = [str(text) for text in result[name].values.flat]
        parts = [p for text in texts for p in (text.split("; ") if name == "warnings" else [text])]
        counts = Counter(part for part in parts if part not in ("", "ok", "finished", "missing"))
        for text, count in counts.most_common():
            found.append(text + (f" ({count} of {len(texts)})" if len(texts) > 1 else ""))
    return found


def records(frame: pd.DataFrame) -> list[dict[str, Any]]:
    """Rows for strict JSON: null stands for what is not finite."""
    return [
        {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()}
        for row in frame.to_dict("records")
    ]


def csv_text(frame: pd.DataFrame) -> str:
    """CSV in which text that a spreadsheet would run as a formula is kept text by an apostrophe."""

    def inert(value: object) -> object:
        return f"'{value}" if isinstance(value, str) and re.match(r"[=+\-@\t\r]", value) else value

    text = frame.select_dtypes(exclude=["number", "bool"]).columns
    safe = frame.assign(**{name: frame[name].map(inert) for name in text}).rename(columns=inert)
    return str(safe.to_csv(index=False, lineterminator="\n"))


def save_result(result: xr.Dataset, path: PathLike) -> None:
    """Write a result as NetCDF, whole or not at all."""
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder, "result.nc")
        result.to_netcdf(scratch, engine="h5netcdf")
        write_bytes(Path(path), scratch.read_bytes())


def load_result(path: PathLike) -> xr.Dataset:
    """Read a result that `save_result`, a study or a command wrote."""
    try:
        result = xr.load_dataset(path, engine="h5netcdf")
    except (OSError, ValueError) as error:
        raise MixlensError(f"can't read the result {path}: {first_line(error)}") from error
    check_format(Path(path), provenance(result).get("format_version", 1), FORMAT_VERSION)
    return result
