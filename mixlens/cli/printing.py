"""Results on stdout, as tables or JSON; notes on stderr."""

import json
import math
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

import pandas as pd
import xarray as xr
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from mixlens.interp.results import records
from mixlens.studies.analyses.analysis import Finding

_COLOURS = {"reproduced": "green", "not reproduced": "red", "inconclusive": "yellow"}


def note(message: object) -> None:
    print(message, file=sys.stderr)


def print_json(frame: pd.DataFrame) -> None:
    lines = [json.dumps(record, allow_nan=False) for record in records(frame)]
    print("[\n" + ",\n".join(lines) + "\n]")


def _cell(value: object) -> Text:
    if not isinstance(value, float):
        return Text(str(value))
    return Text("" if math.isnan(value) else f"{value:.4f}")


def print_table(frame: pd.DataFrame) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for name in frame.columns:
        numeric = pd.api.types.is_numeric_dtype(frame[name])
        table.add_column(Text(str(name)), justify="right" if numeric else "left", no_wrap=True)
    for row in frame.itertuples(index=False):
        table.add_row(*map(_cell, row))
    Console(width=10_000).print(table)


def print_findings(findings: Sequence[Finding]) -> None:
    console = Console(soft_wrap=True)
    for finding in findings:
        where = f" ({finding.where})" if finding.where else ""
        verdict = (f"[{finding.verdict}]", _COLOURS[finding.verdict])
        console.print(Text.assemble(verdict, f" {finding.claim}{where}"))
        for line in finding.measured.splitlines():
            console.print(Text(f"    {line}"))


def print_files(out: Path, figures: Iterable[Path]) -> None:
    print(f"\nTables: {out / 'results'}\nFigures (PNG and SVG):")
    for path in figures:
        print(f"  {path}")


def note_trouble(result: xr.Dataset) -> None:
    """Each distinct warning and abnormal status of a result, once."""
    for name in {"run_status", "status", "warnings"} & set(map(str, result.data_vars)):
        texts = [str(text) for text in result[name].values.flat]
        parts = [
            part for text in texts for part in (text.split("; ") if name == "warnings" else [text])
        ]
        counts = pd.Series(
            [p for p in parts if p not in ("", "ok", "finished", "missing")]
        ).value_counts()
        for text, count in counts.items():
            note(f"warning: {text}" + (f" ({count} of {len(texts)})" if len(texts) > 1 else ""))
