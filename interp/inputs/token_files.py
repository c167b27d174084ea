"""Tokens, labels and prompts from files, as programs, editors and spreadsheets save them."""

import csv
import json
import pickle
import re
import warnings
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from mixlens.errors import MixlensError, MixlensWarning, brief, first_line
from mixlens.files import PathLike, read_structured, read_text
from mixlens.tasks.task import require_size

_KEYS = {
    "tokens": ("tokens", "input_ids", "toks", "inputs", "prompts", "text"),
    "labels": ("labels", "label", "targets", "target", "answers"),
}
_INDEX_COLUMNS = {"", "unnamed: 0", "id", "index", "idx", "row"}
_COMMENT = re.compile(r"\s*#(?!N/A|DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!)")
_MISSING = re.compile(r"[-+]?(nan|inf)|n/?a|null|none|#.*", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|true|false", re.IGNORECASE)


def read_tokens(path: PathLike, *, kind: Literal["tokens", "labels"] = "tokens") -> Any:
    """Read prompts, or with `kind="labels"` their labels, for any analysis.

    `.npy`, `.npz` and `.pt` hold an array, JSON nested lists, and JSON lines, CSV or text a prompt
    on each line. Of a mapping the entry "tokens" or "input_ids" is taken, or "labels". A file
    without a line of numbers holds text prompts, one on each line.

    Args:
        path: the file. Its extension says which format it has.
        kind: which entry or column to take from a file that holds both "tokens" and "labels".

    Returns:
        An array, lists of token ids, or a list of texts, to pass as `data` or `labels`.

    Example:
        >>> from pathlib import Path
        >>> _ = Path("prompts.json").write_text("[[3, 1, 4], [1, 5]]")
        >>> ml.read_tokens("prompts.json")
        [[3, 1, 4], [1, 5]]
    """
    path = Path(path)
    if not path.is_file():
        raise MixlensError(f"{path} {'is a folder' if path.is_dir() else 'does not exist'}")
    readers = {".npy": _numpy, ".npz": _numpy, ".pt": _torch, ".pth": _torch, ".jsonl": _json_lines}
    reader = (readers | {".json": read_structured}).get(path.suffix.lower())
    return _whole(_entry(reader(path), path, kind) if reader else _delimited(path, kind))


def _numpy(path: Path) -> Any:
    try:
        content = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(content, np.ndarray):
            require_size(str(path), content.size)
            return np.array(content)
        return dict(content)
    except (OSError, ValueError, EOFError) as error:
        ragged = "it holds Python objects: save ragged prompts as JSON"
        reason = ragged if "bject" in str(error) else "is it damaged?"
        raise MixlensError(f"can't read {path} as an array ({reason})") from error


def _torch(path: Path) -> Any:
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise MixlensError(
            f"{path} must hold only tensors and lists: save it again with only those"
        ) from None
    except Exception as error:  # a damaged archive can raise almost anything
        raise MixlensError(f"can't read {path}: {first_line(error)}") from error


def _json_lines(path: Path) -> Any:
    rows = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        try:
            rows += [json.loads(line)] if line.strip() else []
        except (ValueError, RecursionError):
            raise MixlensError(f"line {number} of {path} is not valid JSON") from None
    return rows


def _entry(content: Any, path: Path, kind: str) -> Any:
    if isinstance(content, list) and content and all(isinstance(row, dict) for row in content):
        return [_entry(row, path, kind) for row in content]
    if not isinstance(content, dict):
        return content
    names = [name for name in _KEYS[kind] if name in content] or list(content) * (len(content) == 1)
    if not names:
        raise MixlensError(f"{path} has the entries {brief(content)}: call one of them {kind}")
    values = content[names[0]]
    if "attention_mask" not in content or _shape(values) != _shape(content["attention_mask"]):
        return values
    # A tokenizer's output marks its padding.
    if np.ndim(values[0]) == 0:
        return np.asarray(values)[np.asarray(content["attention_mask"], dtype=bool)]
    pairs = zip(values, content["attention_mask"], strict=True)
    return [np.asarray(row)[np.asarray(mask, dtype=bool)] for row, mask in pairs]


def _shape(rows: Any) -> Any:
    return [np.shape(row) for row in rows] if hasattr(rows, "__len__") else None


def _whole(content: Any) -> Any:
    """Whole numbers that were stored as floats, as `numpy.savetxt` and spreadsheets do."""
    if isinstance(content, list | tuple):
        return [_whole(item) for item in content]
    if isinstance(content, float):
        return int(content) if content.is_integer() and abs(content) < 2**53 else content
    array = content.detach().numpy() if getattr(content, "dtype", 0) == torch.float32 else content
    if isinstance(array, np.ndarray) and array.dtype.kind == "f" and (abs(array) < 2**24).all():
        return array.astype(np.int64) if (array == array.round()).all() else array
    return array.tolist() if isinstance(array, np.ndarray) and array.dtype.kind == "U" else array


def _cells(line: str) -> list[str]:
    line = re.sub(r"[\[\]()\u200b\ufeff]", "", line.replace("\u2212", "-").replace("\xa0", " "))
    separator = next((mark for mark in ";\t|," if mark in line), None)
    if separator is None:
        return line.replace('"', " ").split()
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    cells = [re.sub(r"^(-?\d+),0+$", r"\1", cell.strip().strip("'\"=")) for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _words(cells: list[str]) -> list[str]:
    """A cell may hold a whole list, as pandas writes one."""
    return [word for cell in cells for word in re.split(r",\s+|\s+", cell)]


def _delimited(path: Path, kind: str) -> Any:
    lines = [line for line in enumerate(read_text(path).split("\n"), 1) if line[1].strip()]
    try:
        rows = [(n, _cells(line)) for n, line in lines if not _COMMENT.match(line)]
    except csv.Error as error:
        raise MixlensError(f"can't read {path}: {error}") from error
    rows = [(number, cells) for number, cells in rows if cells]
    numeric = [all(map(_NUMBER.fullmatch, _words(cells))) for _, cells in rows]
    start = numeric.index(True) if any(numeric) else len(rows)
    # A header that names our column says where the data starts, whatever other columns hold.
    keys = set(_KEYS[kind])
    named = (i for i in range(start) if keys & {cell.lower() for cell in rows[i][1]})
    above = next(named, None)
    if above is not None and rows[above + 1 :]:
        heading = [cell.lower() for cell in rows[above][1]]
        first = _words(_columns(rows[above + 1][1], heading, kind))
        start = above + 1 if any(numeric) or all(map(_NUMBER.fullmatch, first)) else start
    if start == len(rows):
        if kind == "labels" or not lines:
            raise MixlensError(
                f"{path} holds no {kind}: write whole numbers, a line for each prompt"
            )
        if above == 0:
            raise MixlensError(
                f"{path} is a table without tokens: save text prompts one on each line"
            )
        return [line for _, line in lines]
    header = [cell.lower() for cell in rows[start - 1][1]] if start else []
    _check_header(path, rows[:start], rows[start][1])
    table = []
    for number, cells in rows[start:]:
        words = _words(_columns(cells, header, kind))
        for word in (word for word in words if not _NUMBER.fullmatch(word)):
            raise MixlensError(
                f"line {number} of {path} has {word or 'an empty cell'!r} among its {kind}: "
                "leave only whole numbers"
            )
        table.append([_value(word) for word in words])
    counting = len(table[0]) > 2 and table[0] == list(range(len(table[0])))
    if counting and not header and len(table) > 1:
        raise MixlensError(
            f"the first line of {path} counts 0, 1, 2, …: delete it if it is a header, and put a "
            f"line '{kind}' above it if it is not"
        )
    return table


def _check_header(path: Path, above: list[tuple[int, list[str]]], first: list[str]) -> None:
    """Lines above the numbers are titles and a header, unless one looks like damaged data."""
    for number, cells in above:
        numbers = [cell for cell in cells if _NUMBER.fullmatch(cell)]
        counting = numbers == [str(index) for index in range(len(numbers))]
        if (2 * len(numbers) > len(cells) and not counting) or all(map(_MISSING.fullmatch, cells)):
            odd = next(cell for cell in cells if cell not in numbers) or "an empty cell"
            raise MixlensError(f"line {number} of {path} has {odd!r}: leave only whole numbers")
    if len(above) > 1:
        message = f"left out the {len(above)} lines of text above {brief(first, 3)} in {path}"
        warnings.warn(message, MixlensWarning, stacklevel=2)


def _columns(cells: list[str], header: list[str], kind: str) -> list[str]:
    """Without the row numbers, and without the column of the other kind."""
    if len(header) < 2:
        return cells
    for name in (name for name in _KEYS[kind] if header.count(name) == 1):
        if len(cells) <= len(header):
            return cells[header.index(name) : header.index(name) + 1]
    others = {name for key, names in _KEYS.items() if key != kind for name in names}
    dropped = {i for i, name in enumerate(header) if name in others or name in _INDEX_COLUMNS}
    return [cell for index, cell in enumerate(cells) if index not in dropped]


def _value(word: str) -> float:
    return float({"true": "1", "false": "0"}.get(word.lower(), word))
