"""Results on stdout, as words, tables or JSON; notes and warnings on stderr."""

import json
import re
import sys
import textwrap
from collections.abc import Iterable

import pandas as pd
import xarray as xr

from mixlens.catalogue.entry import Entry, call, recorded
from mixlens.cli.tables import WIDTH, table_text
from mixlens.interp.tables import records, table
from mixlens.report.wording import wording


def note(message: object) -> None:
    sys.stdout.flush()  # so that both streams keep their order in one log
    print(message, file=sys.stderr)


def print_json(frame: pd.DataFrame) -> None:
    lines = [json.dumps(record, allow_nan=False) for record in records(frame)]
    print("[\n" + ",\n".join(lines) + "\n]")


def wrapped(text: str, indent: str = "") -> str:
    """To 100 columns. An indented line continues further in, and [a, b] and a = b stay whole."""
    lines = []
    for line in text.splitlines():
        own = line[: len(line) - len(line.lstrip())]
        joined = re.sub(r"(?<=\d), (?=[\d.e+-]+\])", ",\0", line).replace(" = ", "\0=\0")
        further = own + "  " if own else indent
        lines.append(
            textwrap.fill(joined, WIDTH, subsequent_indent=further, break_on_hyphens=False)
        )
    return "\n".join(lines).replace("\0", " ")


def print_words(paragraphs: Iterable[str]) -> None:
    """With an empty line after each."""
    for paragraph in paragraphs:
        print(wrapped(paragraph), end="\n\n", flush=True)


def print_terms(said: Iterable[str], coming: Iterable[str]) -> None:
    """Spell out the acronyms of both texts, also in names such as ood_kl, unless `said` has."""
    before = " ".join(said)
    words = {word.lower() for word in re.findall(r"[^\W_]+", " ".join([before, *coming]))}
    words |= {"r²"} if "r2" in words else set()
    terms = [
        f"{term} = {re.split(r'[:.]( |$)', definition)[0]}"
        for term, definition in wording()["terms"].items()
        if (term == "R²" or sum(map(str.isupper, term)) > 1) and term.lower() in words
        if not re.search(rf"{term} (\(|is the )", before)
    ]
    print_words([f"Terms: {'; '.join(terms)}."] * bool(terms))


def warn(texts: Iterable[str]) -> None:
    """In a log each has one line, for grep."""
    for text in texts:
        line = f"warning: {text}"
        note(wrapped(line, "    ") if sys.stderr.isatty() else line)


def print_result(
    entry: Entry, result: xr.Dataset, *, as_json: bool, rows: pd.DataFrame | None = None
) -> None:
    options = recorded(result)
    if as_json:
        return print_json(entry.main_table(result, options) if rows is None else rows)
    print_words(words := list(call(entry.words, result, options)))
    frame = entry.summary(result) if rows is None and entry.summary else rows
    if frame is None:
        notes = ["warnings", "status", "run_status"]
        frame = entry.main_table(result, options).drop(columns=notes, errors="ignore")
    labels = {*result.coords, *result.dims, "part", "model", "variable"}
    text = table_text(frame, labels, all_rows=rows is not None)
    print_terms(words, [text])
    print(text)


def print_table(result: xr.Dataset, variable: str) -> None:
    print(table_text(table(result, variable), list(result.coords)))
