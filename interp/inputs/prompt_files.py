"""Prompts, labels and answers from a file of any format."""

import csv
import datetime
import io
import json
import pickle
import re
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import numpy as np
import pandas as pd
import torch

from mixlens.errors import MixlensError, brief, first_line, require_choice
from mixlens.files import MAX_TEXT_BYTES, PathLike, parse_structured, read_text
from mixlens.interp.inputs import columns as names
from mixlens.interp.inputs import tables
from mixlens.interp.inputs.columns import (
    SEPARATORS,
    SPREADSHEET_ERROR,
    Kind,
    counts_up,
    is_known,
    is_numeric,
    plain,
)
from mixlens.interp.inputs.tables import Reading, Table, by_name, require_cells
from mixlens.models.loading.stored import require_safe_pickles
from mixlens.tasks.task import MAX_ELEMENTS, require_size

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


def open_table(path: Path, kind: Kind, wanted: list[str], trust: bool) -> Table:
    try:
        match suffix := path.suffix.lower():
            case ".npy" | ".npz":
                return _as_table(_numpy(path), path, wanted)
            case ".pt" | ".pth":
                return _as_table(_torch(path, trust), path, wanted)
            case ".json" | ".jsonl" | ".ndjson":
                return _json(path, wanted)
            case ".parquet":
                return _parquet(path)
            case ".xlsx":
                return parse_text(_sheet_as_csv(path), path, kind, wanted)
            case ".xls" | ".xlsm" | ".ods" | ".arrow" | ".feather" | ".pkl" | ".gz" | ".zip":
                raise MixlensError(
                    f"can't read {suffix}: save {path} as CSV, xlsx, Parquet or JSON"
                )
        return parse_text(read_text(path), path, kind, wanted)
    except MixlensError:
        raise
    except Exception as error:  # A damaged file makes its library raise almost anything.
        cause = first_line(error).split(". ")[0]
        raise MixlensError(f"can't read {path} ({cause}): save it again") from error


def _require_bytes(path: Path, size: int, limit: int = MAX_TEXT_BYTES) -> None:
    if size > limit:
        raise MixlensError(f"{path} is past the limit of {limit >> 20:,} MiB: save fewer prompts")


def _unpacked_size(path: Path) -> int:
    with zipfile.ZipFile(path) as archive:
        return sum(member.file_size for member in archive.infolist())


def _json(path: Path, wanted: list[str]) -> Table:
    text = read_text(path)
    try:
        if path.suffix.lower() == ".json":
            return _as_table(parse_structured(text, "json", path), path, wanted)
    except MixlensError as error:
        # Hugging Face's datasets write JSON lines under the name .json.
        if "Extra data" not in str(error):
            raise
    rows = {}
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if line.strip():
                rows[number] = json.loads(line)
        except ValueError:
            raise MixlensError(f"line {number} of {path} is not valid JSON: correct it") from None
    table = _as_table(list(rows.values()), path, wanted)
    return replace(table, rows=list(rows), unit="line") if table.rows else table


def _numpy(path: Path) -> Any:
    try:
        content = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(content, np.ndarray):
            require_size(str(path), content.size)
            return np.array(content)
        with content:
            _require_bytes(path, _unpacked_size(path), 8 * MAX_ELEMENTS)
            return dict(content)
    except ValueError as error:
        if "object" not in str(error).lower():
            raise
    raise MixlensError(f"{path} holds Python objects: save ragged prompts as JSON")


def _torch(path: Path, trust: bool) -> Any:
    require_safe_pickles(path, trust)
    try:
        return torch.load(path, map_location="cpu", weights_only=not trust)
    except pickle.UnpicklingError:
        if trust:
            raise
    raise MixlensError(
        f"{path} holds more than tensors and lists, and opening it could run any code: save it again "
        "with only those or, if you trust its author, pass trust=True (--trust)"
    )


def _parquet(path: Path) -> Table:
    from pyarrow.parquet import ParquetFile

    with ParquetFile(path) as file:
        groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
        _require_bytes(path, sum(group.total_byte_size for group in groups))
        chunks = (group.column(index) for group in groups for index in range(group.num_columns))
        require_cells(path, sum(chunk.num_values for chunk in chunks))
        table = file.read()
    columns = [column.to_pylist() for column in table.columns]
    return Table(path, by_name(path, table.column_names, columns), range(table.num_rows))


def _sheet_as_csv(path: Path) -> str:
    """The only sheet that holds anything. `pd.read_excel` would fill it before a check of its size."""
    import openpyxl

    _require_bytes(path, _unpacked_size(path))
    sheets = {}
    with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book:
        for sheet in book.worksheets:
            sheet.reset_dimensions()
            rows, width = [], 1
            for row in sheet.iter_rows(values_only=True):
                rows.append(list(map(_as_shown, row)))
                require_cells(path, len(rows) * (width := max(width, len(row))))
            while rows and all(value is None for value in rows[-1]):
                rows.pop()
            if rows:
                sheets[sheet.title] = rows
    if len(sheets) > 1:
        raise MixlensError(f"{path} has the sheets {brief(sheets)}: save one of them by itself")
    frame = pd.DataFrame(*sheets.values(), dtype=object)
    return str(frame.to_csv(header=False, index=False, lineterminator="\n"))


def _as_shown(value: Any) -> Any:
    # What was typed, such as "1/2", can't be told from the date that it was turned into.
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return "#DATE!"
    return value.replace("_x000D_", "") if isinstance(value, str) else value


def _are_records(content: Any) -> bool:
    is_list = isinstance(content, list) and bool(content)
    return is_list and all(isinstance(record, Mapping) for record in content)


def _as_table(content: Any, path: Path, wanted: list[str]) -> Table:
    """An array, a mapping of columns or records, in any of the layouts of pandas's `to_json`."""
    if isinstance(content, Mapping):
        content = _unnested(content, path, wanted)
    if isinstance(content, Mapping):
        return Table(path, by_name(path, list(content), list(content.values())))
    if not _are_records(content):
        return Table(path, {"": content})
    keys = list(dict.fromkeys(key for record in content for key in record))
    require_cells(path, len(content) * len(keys))
    columns = [[record.get(key) for record in content] for key in keys]
    return Table(path, by_name(path, keys, columns), range(len(content)))


def _unnested(content: Mapping[Any, Any], path: Path, wanted: list[str]) -> Any:
    """The records that a mapping holds, or else the mapping."""
    known = {key for key in content if is_known(plain(key)) or plain(key) in wanted}
    # auto-circuit keeps its records under "prompts", beside settings of its own.
    nested = [key for key, value in content.items() if _are_records(value)]
    if len(nested) == 1 and known <= {*nested}:
        return content[nested[0]]
    if "columns" in content and "data" in content:
        return [by_name(path, content["columns"], row) for row in content["data"]]
    if not _are_records(inner := list(content.values())):
        return content
    # In a mapping of mappings, the keys that are numbers name the rows.
    outside, inside = (all(plain(key).isdigit() for key in keys) for keys in (content, inner[0]))
    if outside and not inside:
        return inner
    unclear = (outside and len(inner) > 1) or not (known or inside)
    if unclear or any(column.keys() != inner[0].keys() for column in inner):
        raise MixlensError(f'{path} is not one table with names: save one, with orient="records"')
    return [{name: column[row] for name, column in content.items()} for row in inner[0]]


def read_tokens(
    path: PathLike,
    *,
    kind: Kind = "tokens",
    column: str | Sequence[str] | None = None,
    trust: bool = False,
) -> Any:
    """Read prompts, their labels, their counterfactuals or their answers, for any analysis.

    `.npy`, `.npz` and `.pt` hold arrays, `.json` and `.jsonl` lists or records, and `.csv`, `.tsv`,
    `.xlsx` and `.parquet` a table. Any other file holds a text prompt or a row of token ids on each
    line, or a table with a header. Text is Unicode. Padding that an `attention_mask` marks is
    removed. A file that could be read in two ways is refused.
    Floating-point numbers as `[prompt, position, width]` are real-valued prompts or labels.

    Args:
        path: the file. Its extension says which format it has.
        kind: what to take from a file with several columns. "tokens" are the prompts (`input_ids`,
            `tokens`, `prompt`, `text`, `clean`); "labels" their `labels` or `targets`; "reference"
            their `corrupted` partners, or else the prompts; "answers" the right and the wrong
            answers (`answers` and `wrong_answers`, `correct_idx` and `incorrect_idx`);
            "groups" the name of each prompt's `group`, as text.
        column: the column to read instead. For answers, the right and the wrong one, as
            "good,bad" or a pair. Several columns of prompts hold one position each.
        trust: open a `.pt` file even if that could run code. Only for files whose author you trust.

    Returns:
        An array, lists of token ids, or a list of texts, to pass as `data`, `labels` or `reference`.
        For answers, `[right, wrong]` for each prompt, each a token id, a word or a list of those.

    Example:
        >>> from pathlib import Path
        >>> _ = Path("prompts.json").write_text("[[3, 1, 4], [1, 5]]")
        >>> ml.read_tokens("prompts.json")
        [[3, 1, 4], [1, 5]]
        >>> _ = Path("pairs.csv").write_text("clean,answer,wrong_answer\\nThe sky is, blue, red")
        >>> ml.read_tokens("pairs.csv"), ml.read_tokens("pairs.csv", kind="answers")
        (['The sky is'], [[' blue', ' red']])
    """
    return read_file(Path(path), kind, column, trust).values


def read_file(path: Path, kind: Kind, column: str | Sequence[str] | None, trust: bool) -> Reading:
    """`read_tokens`, with the columns that it took."""
    require_choice("kind", kind, get_args(Kind))
    if not path.is_file():
        raise MixlensError(f"{path} {'is a folder' if path.is_dir() else 'does not exist'}")
    listed = column if isinstance(column, list | tuple) else str(column).split(",")
    wanted = [] if column is None else [plain(name) for name in listed]
    table = open_table(path, kind, wanted, trust)
    reading = table.read(kind, wanted)
    if kind in ("tokens", "reference", "labels"):
        reading = tables.without_padding(table, reading)
    if kind in ("tokens", "reference"):
        tables.require_nothing_dropped(table, reading)
    return reading
