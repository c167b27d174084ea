"""Results on stdout, as tables or JSON; notes on stderr."""

import json
import math
import sys
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path

import pandas as pd
import xarray as xr
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from mixlens.interp.results.tables import records, troubles
from mixlens.studies.claims.finding import Finding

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


def print_words(paragraphs: Iterable[str]) -> None:
    """Wrapped to 100 columns, with an empty line after each. A line keeps its indentation."""
    for paragraph in paragraphs:
        for line in paragraph.splitlines():
            indent = "    " * line.startswith(" ")
            print(textwrap.fill(line, 100, subsequent_indent=indent, break_on_hyphens=False))
        print(flush=True)


def print_findings(findings: Sequence[Finding]) -> None:
    console = Console(soft_wrap=True)
    for finding in findings:
        where = f" ({finding.where})" if finding.where else ""
        verdict = (f"[{finding.label}]", _COLOURS.get(finding.verdict, "cyan"))
        console.print(Text.assemble(verdict, f" {finding.claim}{where}"))
        for line in [*finding.measured.splitlines(), f"rule: {finding.rule}"]:
            console.print(Text(f"    {line}"))


def print_files(out: Path, figures: Iterable[Path]) -> None:
    print(f"Tables: {out / 'results'}\nFigures (PNG and SVG):")
    for path in figures:
        print(f"  {path}")
    print(f"Report: {out / 'report.html'}")


def note_trouble(result: xr.Dataset) -> None:
    for text in troubles(result):
        note(f"warning: {text}")
