"""A file of any format as a `Table`. Libraries read the bytes, and never run a file's code."""

import datetime
import json
import pickle
import zipfile
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from mixlens.errors import MixlensError, brief, first_line
from mixlens.files import MAX_TEXT_BYTES, parse_structured, read_text
from mixlens.interp.inputs.column_names import Kind, is_known, plain
from mixlens.interp.inputs.tables import Table, by_name, require_cells
from mixlens.interp.inputs.text_tables import parse_text
from mixlens.models.loading.stored import require_safe_pickles
from mixlens.tasks.task import MAX_ELEMENTS, require_size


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
