"""Results on stdout, as a summary or as JSON; notes and warnings on stderr."""

import json
import sys
from collections.abc import Iterable
from dataclasses import replace

import pandas as pd
import xarray as xr

from mixlens.catalogue.entry import Entry
from mixlens.catalogue.summary import table_text, wrapped
from mixlens.interp.tables import records, table


def note(message: object) -> None:
    sys.stdout.flush()  # so that both streams keep their order in one log
    print(message, file=sys.stderr)


def print_json(frame: pd.DataFrame) -> None:
    lines = [json.dumps(record, allow_nan=False) for record in records(frame)]
    print("[\n" + ",\n".join(lines) + "\n]")


def print_words(paragraphs: Iterable[str]) -> None:
    """With an empty line after each."""
    for paragraph in paragraphs:
        print(wrapped(paragraph), end="\n\n", flush=True)


def warn(texts: Iterable[str]) -> None:
    """In a log each has one line, for grep."""
    for text in texts:
        line = f"warning: {text}"
        note(wrapped(line, "    ") if sys.stderr.isatty() else line)


def print_result(
    entry: Entry, result: xr.Dataset, *, as_json: bool, rows: pd.DataFrame | None = None
) -> None:
    """The summary, or the main table as JSON. `rows` replace the table, and are all shown."""
    if as_json:
        print_json(next(entry.export(result))[1] if rows is None else rows)
    elif rows is None:
        print(entry.summarise(result))
    else:
        print(replace(entry.summarise(result), table=rows).to_string(all_rows=True))


def print_table(result: xr.Dataset, variable: str) -> None:
    print(table_text(table(result, variable), list(result.coords)))
