"""Text that holds a table with a header, rows of token ids, or a prompt on each line."""

import csv
import io
import re
from pathlib import Path
from typing import Any

import pandas as pd

from mixlens.errors import MixlensError, brief, first_line
from mixlens.interp.inputs import column_names as names
from mixlens.interp.inputs.cells import SEPARATORS, SPREADSHEET_ERROR, counts_up, is_numeric
from mixlens.interp.inputs.column_names import Kind, plain
from mixlens.interp.inputs.tables import Table, by_name, require_cells

_COMMENT = re.compile(rf"(?!{SPREADSHEET_ERROR.pattern})\s*#(?![{SEPARATORS}])|sep=.$")
_LIKE_A_HEADER = re.compile(r'"?\w+"?([;|,]"?\w+"?)+$|[^\t]+\t')


def parse_text(text: str, path: Path, kind: Kind, wanted: list[str]) -> Table:
    """The table in a file's text. `wanted` are the columns that the user named."""
    filled = {number: line for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    lines = {
        number: line
        for number, line in filled.items()
        if line.strip(f"{SEPARATORS} ") and not _COMMENT.match(line)
    }
    if not filled:
        raise MixlensError(f"{path} holds no {kind}: write a line for each prompt")
    (start, first), *below = (lines or filled).items()
    is_table = path.suffix.lower() in (".csv", ".tsv", ".xlsx") or kind not in (
        "tokens",
        "reference",
    )
    comment = filled.get(start - 1, "").lstrip("# ")  # numpy writes its header as a comment.
    if is_numeric(first) and (separator := _separator(comment, wanted, is_table=False)):
        return _table([comment, *text.split("\n")[start - 1 :]], start - 1, separator, path)
    separator = _separator(first, wanted, is_table)
    name = plain(first.strip(f'" {SEPARATORS}'))
    # In a list of words, the first may happen to be "right" or "label".
    one_column = name in wanted or name in (names.ANY_READ if is_table else names.ANY_PROMPTS)
    if one_column and first[0] not in SEPARATORS:
        top = below[0][1] if below else ""
        if name not in names.ANY_TEXTS and is_numeric(top) and '"' not in top:
            return _number_rows(dict(below), name, path)
        if separator in (None, " "):
            separator = "," if path.suffix.lower() in (".csv", ".xlsx") else "\t"
    if separator:
        return _table(text.split("\n")[start - 1 :], start, separator, path)
    for number, line in below[:20]:
        if _separator(line, wanted, is_table=False) or plain(line) in names.ANY_PROMPTS:
            raise MixlensError(
                f"line {number} of {path} looks like a header ({line[:40]!r}): delete the lines "
                "above it. If it is a prompt, save the prompts as a JSON list"
            )
    if any(map(is_numeric, re.split(f"[{SEPARATORS}]", first) if is_table else [first])):
        return _number_rows({start: first, **dict(below)}, "", path)
    if is_table or _LIKE_A_HEADER.match(first):
        raise MixlensError(
            f"line {start} of {path} ({first[:60]!r}) names no column of {brief(wanted) or kind}: "
            "put a header such as 'prompt' or 'label' above it, or name the column with column= "
            "(--column)"
        )
    if number := next((number for number, line in below if is_numeric(line)), 0):
        raise MixlensError(
            f"{path} has text on line {start} and numbers on line {number}: start a title with #, "
            "or save text prompts as a JSON list"
        )
    return Table(path, {"": list(filled.values())}, list(filled), "line")


def _separator(line: str, wanted: list[str], is_table: bool) -> str | None:
    """What separates the names in a line, if it is a header with a name that we know."""
    for separator in (mark for mark in f"{SEPARATORS} " if mark in line.strip(" ")):
        header = [plain(word.strip('" ')) for word in line.strip(" ").split(separator)]
        words = [name for name in header if not name.isdigit()]
        known = {*filter(names.is_known, words), *names.numbered(words), *wanted} & {*words}
        all_familiar = all(map(names.is_index, {*words} - known))
        # pandas writes ",0,1,2" above unnamed columns, and a sentence may hold a familiar word.
        counted = names.is_index(header[0]) and counts_up(list(filter(None, header[1:])), 0)
        may_be_prose = separator == " " or (f"{separator} " in line and not is_table)
        if (counted and any(header[1:])) or (known and (all_familiar or not may_be_prose)):
            return separator
    return None


def _number_rows(lines: dict[int, str], name: str, path: Path) -> Table:
    """Lines that each hold all the numbers of one prompt."""
    rows = [re.findall(rf'[^\s"{SEPARATORS}]+', line) for line in lines.values()]
    if name not in names.ANY_PROMPTS and len(rows) > 1 and max(map(len, rows[:2])) > 1:
        if not name and counts_up(rows[0], 0):
            raise MixlensError(
                f"line {min(lines)} of {path} counts 0, 1, …: delete it if it is a header, and if "
                "not, put a header such as 'tokens' above it"
            )
        firsts = [row[0] if len(row) > 1 else None for row in rows]
        if counts_up(firsts, 0) or (len(rows) > 2 and counts_up(firsts, 1)):
            raise MixlensError(
                f"the first column of {path} counts up: if these are row numbers, delete them or "
                "head them 'id', and if not, write each row as a list in brackets"
            )
    return Table(path, {name: list(lines.values())}, list(lines), "line", typed=False)


def _table(lines: list[str], start: int, separator: str, path: Path) -> Table:
    """The table in these lines, of which the first is its header and line `start` of the file."""
    heading, *parsed = _parse_csv(lines, start, separator, path)
    unit = "row" if path.suffix.lower() == ".xlsx" else "line"
    rows: dict[int, list[str]] = {}
    number = start + 1
    for row in parsed:
        cells = [cell or "" for cell in row]
        content, is_short = "".join(cells), row[-1] is None
        # A lone "" is a missing value in a table of one column, and no blank line.
        if (content.strip() or row == [""]) and not (is_short and _COMMENT.match(content)):
            is_rule = re.fullmatch(r"[-: ]{6,}", content)
            is_header = not rows and len(row) > 1 and {*map(plain, cells)} <= names.ANY_READ
            if cells == heading or is_header or is_rule or (is_short and separator == " "):
                raise MixlensError(
                    f"{unit} {number} of {path} is a second header or lacks a value: correct it"
                )
            rows[number] = cells
        number += 1 if unit == "row" else 1 + content.count("\n")
    if not rows:
        raise MixlensError(f"{path} has a header and no rows: add a line for each prompt")
    header, columns = [], []
    for place, (name, *column) in enumerate(zip(heading, *rows.values(), strict=True)):
        if name or any(column):
            header.append(name or f"unnamed: {place}")
            columns.append(column)
    *above, last = columns[0]
    is_index = names.is_index(plain(header[0]))
    if is_index and above and all(map(is_numeric, above)) and not is_numeric(last):
        raise MixlensError(
            f"{unit} {max(rows)} of {path} has {last[:40]!r} below row numbers: number the row if it "
            "is a prompt, or delete it"
        )
    return Table(path, by_name(path, header, columns), list(rows), unit, typed=False)


def _parse_csv(lines: list[str], start: int, separator: str, path: Path) -> list[list[Any]]:
    """The cells of each row. One that a short row lacks is None."""
    n_separators = lines[0].count(separator)
    require_cells(path, len(lines) * (n_separators + 1))
    lines = [line.rstrip(" ") for line in lines] if separator == " " else lines
    text = "\n" * (start - 1) + "\n".join(lines)
    spaced = 0 < n_separators == lines[0].count(f"{separator} ")
    if spaced and re.search(rf"[{separator}]  +[^\W\d]", text):
        raise MixlensError(
            f"{path} has spaces after its separators, so it is unclear where its text starts: save "
            "it without them"
        )
    source, limit = io.StringIO(text), csv.field_size_limit(len(text) + 1)
    try:
        frame = pd.read_csv(
            source,
            sep=separator,
            engine="python",  # The C engine silently drops a stray quote.
            header=None,
            skiprows=start - 1,
            skipinitialspace=spaced or separator == " ",
            skip_blank_lines=False,
            dtype=object,
            na_filter=False,
        )
    except pd.errors.ParserError as error:
        if "fields in line" in str(error):
            raise MixlensError(
                f"{path} has more cells than headings ({first_line(error).split('. ')[0]}): head "
                f"every column, and put text that holds {separator!r} in double quotes"
            ) from None
        number = text.count("\n", 0, source.tell() - 1) + 1
        raise MixlensError(
            f'{path} has a stray quote on line {number} or above: close it, and write "" for a '
            "quote inside a cell"
        ) from None
    finally:
        csv.field_size_limit(limit)
    return list(frame.to_numpy().tolist())
