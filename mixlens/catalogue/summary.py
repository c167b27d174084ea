"""`Summary`: a sentence over a short table, for the terminal, a notebook, the report and LaTeX.

A long table is shortened for the screen. No number is ever cut, and every omission is named.
"""

import html
import math
import re
import textwrap
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from mixlens.errors import brief, require_choice
from mixlens.report.wording import acronyms_spelled_out

WIDTH = 100
MOST_ROWS = 60
_THINNED, _ROWS_IF_THINNED = ("step", "context", "distance"), 30
_RANKED_BY = ("effect", "attribution", "specialization")
_MOST_LINES = 90  # for further blocks of columns, after the first two
_TEXT_WIDTH, _LABELS_WIDTH, _MOST_CHARACTERS, _GAP = 38, 58, 300, 2
_MOST_SHARED, _MOST_INTERVALS = 12, 4
_INTERVAL = " [low, high]"
_ELSEWHERE = "All rows are in `.table`, in a command's --json and in the CSV files."

Columns = dict[str, list[str]]
"""A table as text: the cells under each heading."""


@dataclass(frozen=True, eq=False, repr=False)
class Summary:
    """What a result says. `print` it, or let a notebook show it.

    Attributes:
        text: the answer in words. An empty line separates paragraphs, and the first is the finding.
        table: the numbers behind it. The terminal and HTML show up to 60 of its rows.
        labels: the columns that say what a row is about, such as `step` or `head`.
    """

    text: str
    table: pd.DataFrame
    labels: Collection[object] = ()

    @property
    def paragraphs(self) -> list[str]:
        return self.text.split("\n\n")

    def __repr__(self) -> str:
        return self.to_string()

    def to_string(self, *, all_rows: bool = False) -> str:
        """The summary in 100 columns, with its acronyms spelled out."""
        table = table_text(self.table, self.labels, all_rows=all_rows)
        paragraphs = [*self.paragraphs, acronyms_spelled_out(self.text, table)]
        return "\n\n".join([*(wrapped(words) for words in paragraphs if words), table])

    def _repr_html_(self) -> str:
        words = f'<p style="white-space: pre-wrap">{html.escape(self.text)}</p>'
        return words + self.table_html()

    def table_html(self) -> str:
        """The table alone, with all text escaped."""
        columns, shared, omitted = _for_screen(self.table, self.labels)
        if len(self.table) == 1:
            table = pd.DataFrame(columns).T.to_html(header=False, border=0)
        else:
            table = pd.DataFrame(columns).to_html(index=False, border=0)
        before = f"<p>{html.escape(shared)}</p>" if shared else ""
        after = f"<p>{html.escape(_left_out(omitted))}</p>" if omitted else ""
        return f"{before}{table}{after}"

    def to_latex(self, columns: Sequence[str] | None = None) -> str:
        """Every row of the table as a `tabular`, for a document that loads `booktabs`.

        An estimate and its interval are rounded to the first digit of half of the interval's width,
        or to the second if the first is 1. Other numbers have three digits, counted from their
        column's largest. None has more than six decimals.

        Args:
            columns: those of `table` to keep, in this order. Each comes with its interval.
        """
        from mixlens.catalogue.latex import tabular

        frame = self.table.rename(columns=str)
        for name in columns or ():
            require_choice("a column", name, list(frame))
        wanted = [name + end for name in columns or () for end in ("", "_low", "_high")]
        return tabular(frame.filter(list(dict.fromkeys(wanted))) if columns else frame, self.labels)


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


def table_text(
    frame: pd.DataFrame, labels: Collection[object] = (), *, all_rows: bool = False
) -> str:
    """Columns that don't fit go into further blocks, each of which repeats the `labels`."""
    columns, shared, omitted = _for_screen(frame, labels, all_rows=all_rows)
    pieces: list[Table | Text] = [Text(shared)] if shared else []
    if len(frame) == 1:
        pieces.append(_pairs(columns))
    else:
        blocks = list(_blocks(columns, labels))
        most = max(2, _MOST_LINES // (max(map(len, columns.values()), default=0) + 3))
        pieces += [_grid(heads | body, _numeric(frame)) for heads, body in blocks[:most]]
        if rest := [name for _, body in blocks[most:] for name in body]:
            omitted.append(f"the {'columns' if len(rest) > 1 else 'column'} {brief(rest, 4)}")
    if omitted:
        pieces.append(Text(_left_out(omitted)))
    return "\n\n".join(map(_rendered, pieces))


def _left_out(omitted: list[str]) -> str:
    return f"Left out: {'; '.join(omitted)}. {_ELSEWHERE}"


def _for_screen(
    frame: pd.DataFrame, labels: Collection[object], *, all_rows: bool = False
) -> tuple[Columns, str, list[str]]:
    """The cells to show, a sentence for the columns that never vary, and what is left out."""
    frame = frame.rename(columns=str)
    keys = [name for name in frame if name in labels]
    shown, omitted = (frame, []) if all_rows else _fewer_rows(frame, keys)
    ends = [name for name in shown if name.endswith(("_low", "_high")) and name not in keys]
    if len(shown) > 1 and len(ends) > 2 * _MOST_INTERVALS:
        shown, omitted = shown.drop(columns=ends), [*omitted, "the intervals"]
    columns = _cells(shown, keys)
    if any(len(cell) > _MOST_CHARACTERS for cells in columns.values() for cell in cells):
        omitted.append("the ends of long texts")
        columns = {name: list(map(_shortened, cells)) for name, cells in columns.items()}
    if len(frame) == 1:
        if len(columns) > MOST_ROWS:
            omitted.append(f"{len(columns) - MOST_ROWS} more values")
        return dict(list(columns.items())[:MOST_ROWS]), "", omitted
    crowded = len(shown) > 10 or len(list(_blocks(columns, keys))) > 1
    constant = [name for name, cells in columns.items() if len(cells) > 1 and len(set(cells)) == 1]
    moved = [name for name in constant if crowded or name in keys][:_MOST_SHARED]
    shared = "; ".join(f"{name} = {columns.pop(name)[0].strip()}" for name in moved)
    rows = "row" if len(shown) == len(frame) else "row shown"
    return columns, f"In every {rows}: {shared}." if shared else "", omitted


def _fewer_rows(frame: pd.DataFrame, keys: list[str]) -> tuple[pd.DataFrame, list[str]]:
    """First fewer steps and the like, with each run's last. Then the largest effects, or the top."""
    frame, omitted = frame.reset_index(drop=True), []
    for axis in (axis for axis in _THINNED if axis in keys):
        if len(frame) <= MOST_ROWS or not pd.api.types.is_numeric_dtype(frame[axis]):
            continue
        values, others = np.unique(frame[axis]), [key for key in keys if key != axis]
        count = _ROWS_IF_THINNED * len(values) // len(frame)
        count = count if count > 2 else 1  # the first beside the last says little
        spread = values[np.linspace(len(values) - 1, 0, count).round().astype(int)]
        last = frame.groupby(others)[axis].transform("max") if others else values[-1]
        frame = frame[frame[axis].isin(spread) | (frame[axis] == last)]
        if n := len(values) - frame[axis].nunique():
            omitted.append(f"{n:,} of the {len(values):,} values of {axis}")
    if len(frame) > MOST_ROWS:
        by = next(
            (name for name in frame if name.startswith(_RANKED_BY) and name not in keys), None
        )
        if by is None or not pd.api.types.is_float_dtype(frame[by]):
            omitted.append(f"the last {len(frame) - MOST_ROWS:,} rows")
            return frame.head(MOST_ROWS), omitted
        omitted.append(f"the {len(frame) - MOST_ROWS:,} rows whose {by} is nearest to 0")
        frame = frame.loc[frame[by].abs().fillna(-1).nlargest(MOST_ROWS).index].sort_index()
    return frame, omitted


def _numeric(frame: pd.DataFrame) -> set[object]:
    return set(frame.select_dtypes(["number", "bool"]))


def _cells(frame: pd.DataFrame, keys: Collection[object]) -> Columns:
    """Each column that isn't empty, as text. A value and the ends of its interval share one."""
    columns = {name: _column(frame[name], exact=name in keys) for name in frame}
    joined = {}
    for name in list(columns):
        if name not in columns:
            continue
        if name not in keys and {f"{name}_low", f"{name}_high"} <= columns.keys():
            ends = zip(columns.pop(f"{name}_low"), columns.pop(f"{name}_high"), strict=True)
            joined[name] = [f"[{low}, {high}]" if low and high else "" for low, high in ends]
    texts = {}
    for name, cells in columns.items():
        if any(intervals := joined.get(name, [])):
            width, longest = max(map(len, cells)), max(map(len, intervals))
            pairs = zip(cells, intervals, strict=True)
            texts[name + _INTERVAL] = [f"{a:>{width}} {b:<{longest}}" for a, b in pairs]
        elif any(cells) or frame.empty:
            texts[name] = cells
    return texts


def _column(values: pd.Series, *, exact: bool) -> list[str]:
    known = values.dropna()
    whole = pd.api.types.is_float_dtype(values) and ((known % 1 == 0) & (known.abs() < 1e9)).all()

    def cell(value: object) -> str:
        if value is None or value is pd.NA or (isinstance(value, float) and math.isnan(value)):
            return ""
        if not isinstance(value, float) or exact:
            return " ".join(str(value).split())
        if whole or value == 0:
            return f"{value + 0:.0f}"
        return f"{value:.4f}" if 1e-3 <= abs(value) < 1e6 else f"{value:.1e}"

    return list(map(cell, values.tolist()))


def _shortened(text: str) -> str:
    if len(text) <= _MOST_CHARACTERS:
        return text
    return (text[:_MOST_CHARACTERS].rpartition(" ")[0] or text[:_MOST_CHARACTERS]) + " …"


def _width(name: str, cells: list[str]) -> int:
    """Longer texts wrap. A number with its interval has at most 40 characters, and never does."""
    longest = max(map(cell_len, cells), default=0)
    limit = longest if name.endswith(_INTERVAL) else _TEXT_WIDTH
    return max(min(longest, limit), min(cell_len(name), _TEXT_WIDTH))


def _blocks(columns: Columns, keys: Collection[object]) -> Iterator[tuple[Columns, Columns]]:
    """The labels, each time with as many of the other columns as fit beside them."""
    heads = {name: cells for name, cells in columns.items() if name in keys}

    def width(part: Columns) -> int:
        return sum(_width(name, cells) + _GAP for name, cells in part.items())

    if width(heads) > _LABELS_WIDTH:
        rows = (zip(heads, row, strict=True) for row in zip(*heads.values(), strict=True))
        heads = {"": [", ".join(f"{key} = {value}" for key, value in row) for row in rows]}
    body: Columns = {}
    for name in (name for name in columns if name not in keys):
        if body and width(heads) + width(body | {name: columns[name]}) > WIDTH + _GAP:
            yield heads, body
            body = {}
        body[name] = columns[name]
    yield heads, body


def _grid(columns: Columns, numeric: Collection[object]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 0, 0, 1))
    for name, cells in columns.items():
        right, width = name in numeric, _width(name, cells)
        table.add_column(
            Text(name), justify="right" if right else "left", width=width, overflow="fold"
        )
    for row in zip(*columns.values(), strict=True):
        table.add_row(*map(Text, row))
    return table


def _pairs(columns: Columns) -> Table:
    """A table of one row, turned on its side."""
    table = Table.grid(padding=(0, _GAP))
    table.add_column(max_width=_TEXT_WIDTH, overflow="fold")
    table.add_column(overflow="fold")
    for name, [value] in columns.items():
        table.add_row(Text(name), Text(value))
    return table


def _rendered(content: Table | Text) -> str:
    console = Console(width=WIDTH, color_system=None, force_jupyter=False, legacy_windows=False)
    with console.capture() as captured:
        console.print(content)
    return "\n".join(line.rstrip() for line in captured.get().splitlines())
