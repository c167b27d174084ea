"""Results as tables, for the terminal, JSON and CSV."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import pandas as pd
import xarray as xr

from mixlens.errors import split_warnings

MAX_TABLE_ROWS = 10**6
_PART = r"(?:\d+\.\d+|mlp\d+)"
_LISTED_PARTS = rf"{_PART}(?:, {_PART})+(?: and \d+ more)?"


def table(result: xr.Dataset, variable: str) -> pd.DataFrame:
    """One row for each entry of `variable`, with every variable that has no further dimension."""
    dims = result[variable].dims
    names = [name for name in result.data_vars if set(result[name].dims) <= set(dims)]
    chosen = result[sorted(names, key=lambda name: not str(name).startswith(variable))]
    if not dims:
        row = {name: array.values.item() for name, array in chosen.variables.items()}
        return pd.DataFrame([row])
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
    """Each distinct warning and abnormal status of a result, once, with how much it affects."""
    lines = []
    for name in (name for name in ("run_status", "status", "warnings") if name in result):
        values, status = result[name], result.get("status")
        if name == "run_status":
            unit = "runs"
        elif status is not None and set(values.dims) == set(status.dims):
            unit = "checkpoints"
        else:
            unit = "fits" if "weight" in result else "results"
        texts = values.values.ravel()
        if status is not None and set(status.dims) <= set(values.dims) and name != "run_status":
            # A sweep's grid has cells at steps that a run never saved. They aren't checkpoints.
            texts = values.values[(status != "missing").broadcast_like(values).values]
        cells = [split_warnings(text) if name == "warnings" else [text] for text in map(str, texts)]
        if name == "warnings":
            cells = _folded(
                cells, result["mechanism"].values.ravel() if "mechanism" in result else ()
            )
        parts = (part for cell in cells for part in dict.fromkeys(cell))
        counts = Counter(part for part in parts if part not in ("", "ok", "finished", "missing"))
        for text, count in counts.most_common():
            share = f"in {count} of {len(texts)} {unit}"
            counted = f"{share}, {text}" if name == "warnings" else f"{text} ({share})"
            lines.append(counted if len(texts) > 1 else text)
    return lines


def _folded(cells: list[list[str]], mechanisms: Iterable[object]) -> list[list[str]]:
    """Give one text to the warnings that differ only in a mechanism's name or a list of parts."""
    names = [re.escape(str(name)) for name in mechanisms]
    varying = re.compile(rf"(?<!\w)({'|'.join([_LISTED_PARTS, *names])})(?!\w)")
    alike: dict[tuple[str, str], list[str]] = {}
    for text in dict.fromkeys(text for cell in cells for text in cell):
        if len(pieces := varying.split(text)) == 3:
            alike.setdefault((pieces[0], pieces[2]), []).append(pieces[1])
    common: dict[str, str] = {}
    for (before, after), words in alike.items():
        lists = len(words) > 1 and any(re.fullmatch(_LISTED_PARTS, word) for word in words)
        joined = "several parts" if lists else " or ".join(words)
        common |= {before + word + after: before + joined + after for word in words}
    return [[common.get(text, text) for text in cell] for cell in cells]


def records(frame: pd.DataFrame) -> list[dict[str, Any]]:
    """Rows for strict JSON: a number that is not finite becomes null."""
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
