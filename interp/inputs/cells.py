"""Whole numbers, and lists of them, as programs and spreadsheets write them in a cell."""

import re
from collections.abc import Callable, Sequence

from mixlens.errors import MixlensError

Where = Callable[[int], str]
"""Names a row for a message, as "line 3 of a.csv"."""

_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?|true|false", re.IGNORECASE)
_WRAPPERS = re.compile(
    r"\b(tensor|array|np\.u?int\d+|np\.float\d+)(?=\()|\b(dtype|device)=[\w.:']+"
)
_BRACKETS = str.maketrans("[]()", "    ")
_TYPOGRAPHY = str.maketrans({"\u2212": "-", "\u200b": None, "\ufeff": None})
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}([,\s]\d{3})+(\.0+)?")
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+")
_THREE_ZEROS = re.compile(r"-?\d+[.,]000")
_HARD_SPACE = re.compile(r"\d[\xa0\u202f\u2009]\d{3}(?!\d)")


def tidy(cell: str) -> str:
    return cell.translate(_TYPOGRAPHY).strip().strip("'\"=")


def is_number(word: str) -> bool:
    return bool(_NUMBER.fullmatch(word))


def is_bracketed(cell: str) -> bool:
    return tidy(cell).startswith(("[", "(", "tensor(", "array("))


def _words(cell: str) -> list[str]:
    cell = _WRAPPERS.sub("", cell).translate(_BRACKETS)
    return cell.replace(",", " ").split()


def is_numeric(cell: str) -> bool:
    """Whether a cell holds one or more numbers and nothing else."""
    words = _words(tidy(cell))
    return (
        bool(words) and all(word == "..." or is_number(word) for word in words) and words != ["..."]
    )


def is_numeric_line(line: str) -> bool:
    return is_numeric(re.sub(r"""[;|"'=]""", " ", line))


def counts_up(values: Sequence[object], *starts: int) -> bool:
    """Whether these are the numbers from one of `starts` upward, as row numbers are."""
    words = [str(value).strip() for value in values]
    return any(all(word == str(n) for n, word in enumerate(words, start)) for start in starts)


def _whole(word: str, where: str) -> int:
    if len(word) < 16 and word.isdecimal():
        return int(word)
    if word == "...":
        raise MixlensError(
            f"{where} has '...', where a long array was cut short: save it again after .tolist()"
        )
    if is_number(word):
        value = float({"true": "1", "false": "0"}.get(word.lower(), word))
        if value.is_integer() and abs(value) < 2**53:
            return int(value)
    shown = repr(word[:40]) if word else "an empty cell"
    raise MixlensError(f"{where} has {shown} where a whole number belongs: correct or remove it")


def _two_readings(where: str, cell: str) -> MixlensError:
    return MixlensError(
        f"{where} has {cell[:40]!r}, which can be read in two ways: write a number in digits "
        "alone, and a list in brackets"
    )


def _require_plain_thousands(rows: list[list[str]], where: Where) -> None:
    """1.000 is one only where every number has three decimals."""
    if not all(_THREE_ZEROS.fullmatch(word) for row in rows for word in row):
        for index, row in enumerate(rows):
            for word in filter(_THREE_ZEROS.fullmatch, row):
                raise _two_readings(where(index), word)


def number_rows(rows: list[list[str]], where: Where, *, decimal_comma: bool) -> list[list[int]]:
    """Rows with one number in each cell. Empty cells at the end make a row shorter."""
    rows = [[tidy(cell) for cell in row] for row in rows]
    _require_plain_thousands(rows, where)
    numbers = []
    for index, row in enumerate(rows):
        while len(row) > 1 and not row[-1]:
            row.pop()
        words = [re.sub(r",0+$", "", cell) for cell in row] if decimal_comma else row
        place = where(index)
        numbers.append([_whole(word, place) for word in words])
    return numbers


def number_lists(
    cells: Sequence[str], where: Where, *, decimal_comma: bool = False, labels: bool = False
) -> list[list[int]]:
    """One column in which each cell holds a number or a list of them."""
    cells = [tidy(cell) for cell in cells]

    def may_be_one_number(cell: str) -> bool:
        grouped = _THOUSANDS.fullmatch(cell) and (labels or " " not in cell)
        return bool(grouped or _DECIMAL_COMMA.fullmatch(cell))

    rows = [_words(cell) for cell in cells]
    pairs = list(zip(cells, rows, strict=True))
    has_lists = any(len(words) > 1 and not may_be_one_number(cell) for cell, words in pairs)
    if decimal_comma and all(re.fullmatch(r"-?\d+,0+", cell) for cell in cells):
        return number_rows([[cell] for cell in cells], where, decimal_comma=True)
    for index, cell in enumerate(cells):
        if _HARD_SPACE.search(cell) or (not has_lists and may_be_one_number(cell)):
            raise _two_readings(where(index), cell)
        unclosed = cell.count("[") != cell.count("]") or cell.count("(") != cell.count(")")
        if unclosed or re.search(r"\][\s,]*\[|[,\[]\s*,", cell):
            raise MixlensError(
                f"{where(index)} has {cell[:40]!r}, which is not one list of whole numbers: "
                "correct or remove it"
            )
    return number_rows([row or [""] for row in rows], where, decimal_comma=False)
