"""The columns of a table of prompts: what the field calls them, and what they hold."""

import ast
import re
import reprlib
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, Literal

import numpy as np
import torch

from mixlens.errors import MixlensError
from mixlens.interp.inputs.batches import are_real
from mixlens.tasks.task import require_size

Kind = Literal["tokens", "labels", "reference", "answers", "groups"]
Ranked = tuple[tuple[str, ...], ...]
"""Groups of names, the preferred group first. Two columns of one group are ambiguous."""


def _names(stems: str, endings: str) -> tuple[str, ...]:
    return tuple(f"{stem}_{end}".strip("_") for stem in stems.split() for end in endings.split())


_IDS = "tokens toks input_ids token_ids"
_TEXTS = "_ prompt prompts text sentence"
_CORRUPT = "corrupted corrupt counterfactual counterfactuals reference"
_WORDS = "_ answer answers"
_ANSWER_IDS = "idx id ids token tokens token_id"

PROMPT_IDS = _names("_ clean", _IDS)
PROMPT_TEXTS = (*_names("clean", _TEXTS), "prompt", "prompts", "text", "texts", "sentence")
PROMPTS: Ranked = (PROMPT_IDS, ("inputs",), PROMPT_TEXTS)
REFERENCE: Ranked = (_names(_CORRUPT, _IDS), _names(_CORRUPT, _TEXTS))
RIGHT: Ranked = (
    _names("correct right answer", _ANSWER_IDS),
    ("answers", "answer", *_names("correct right", _WORDS)),
)
WRONG: Ranked = (
    _names("incorrect wrong wrong_answer", _ANSWER_IDS),
    _names("incorrect wrong", _WORDS),
)
LABELS: Ranked = (("labels", "label"), ("targets", "target"))
GROUPS: Ranked = (("group", "groups"),)

ANY_PROMPTS = {name for group in PROMPTS + REFERENCE for name in group}
ANY_TEXTS = {*PROMPT_TEXTS, *REFERENCE[1]} - {"prompts", "reference"}
ANY_RIGHT = {name for group in RIGHT for name in group}
ANY_READ = {
    name for group in PROMPTS + REFERENCE + RIGHT + WRONG + LABELS + GROUPS for name in group
}

# Columns that change what the prompts mean.
MASK = "attention_mask"
LENGTH = re.compile(r"(.*_)?(len|lens|lengths?)|(n|num)_tokens")
LAST_POSITION = re.compile(r"(end|last)_(pos|position|idx|index)")
CONTEXTS = ("system", "system_prompt", "instruction", "context", "prefix", "suffix")
_MARKS = re.compile(
    r".*masks?(_.*)?|(is_)?pad(ding)?|((sample|loss|token)_)?weights?"
    r"|(token_type|segment|position)_ids"
)
_INDEX = re.compile(r"|#|unnamed:_0[.\d]*|level_\d|__index_level_\d__|(.*_)?(id|index|idx|row|no)")


def plain(name: object) -> str:
    """A column's name in the form that is compared: "Input IDs " is input_ids."""
    return "_".join(str(name).lower().replace("-", " ").split())


def marks_tokens(name: str) -> bool:
    """Whether a column of this name masks, weights or places the tokens of another."""
    return bool(_MARKS.fullmatch(name))


def ends_prompts(name: str) -> bool:
    """Whether a column of this name says where each prompt ends."""
    return bool(LENGTH.fullmatch(name) or LAST_POSITION.fullmatch(name))


def is_known(name: str) -> bool:
    return name in ANY_READ or ends_prompts(name) or marks_tokens(name)


def is_index(name: str) -> bool:
    """Whether a column of this name numbers the rows."""
    return not is_known(name) and bool(_INDEX.fullmatch(name))


def holds_ids(name: str) -> bool:
    """Whether the name says that the column holds token ids, and not text."""
    return name.endswith(("tokens", "toks", "ids", "idx", "_id", "_token"))


def masks_for(name: str) -> list[str]:
    """The names that the attention mask of a column may have, the most specific first."""
    stem = re.sub(r"_?(input_ids|token_ids|tokens|toks)$", "", name)
    return [f"{stem}_{MASK}", f"{MASK}_{stem}", MASK]


def numbered(names: Iterable[str]) -> list[str]:
    """The first run of names such as t0, t1, t2, which hold one position each."""
    by_stem: dict[str, list[str]] = {}
    for name in names:
        stem = name.rstrip("0123456789")
        is_word = stem[:1].isalpha() and stem != "unnamed:_" and not is_index(name)
        if stem != name and (is_word or not stem):
            by_stem.setdefault(stem, []).append(name)
    return next((run for run in by_stem.values() if len(run) > 1), [])


Where = Callable[[int], str]
"""Names a row for a message, as "line 3 of a.csv"."""

SEPARATORS = "\t;|,"
SPREADSHEET_ERROR = re.compile(r"#(N/A|DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!|DATE!)")

_EXACT = 2**53  # floats hold every whole number below this
_NUMERIC = re.compile(r'(?=\D*\d)(?:[\d\s,;|."\[\]()]|(?<!\d)-(?=\d)|(?<=\d)[eE][-+]?(?=\d))+')
_PRINTED = re.compile(r"(?:tensor|array|np\.\w{1,9})\((\[[^()]*\]|[-\w.]+)(?:,[^()\]]*)?\)")
_LIST = re.compile(r'\s*"?[\[(]{1,2}([^\[\]()]*)[\])]{1,2}"?[\s,;]*')
_ONE_OR_THOUSAND = re.compile(r"-?[1-9]\d{0,2}[.,]000")
_NUMBER_OR_LIST = re.compile(r'"?(-?\d+,\d+|-?\d{1,3}([, ]\d{3})+)"?[\s,;]*')
_TWO_READINGS = (
    "which can be read in two ways: write a number in digits alone, and a list in brackets"
)


def _unwrapped(cell: str) -> str:
    """tensor([1, 2]) or [np.int64(1), 2] as [1, 2]."""
    return _PRINTED.sub(r"\1", cell) if "(" in cell else cell


def is_numeric(cell: str) -> bool:
    """Whether a cell is written as one or more numbers."""
    return bool(_NUMERIC.fullmatch(_unwrapped(cell)))


def is_list(cell: str) -> bool:
    """Whether a cell is written as numbers in brackets."""
    return bool(_LIST.fullmatch(_unwrapped(cell))) and is_numeric(cell)


def counts_up(values: Sequence[object], *starts: int) -> bool:
    """Whether these are the numbers from one of `starts` upward, as row numbers are."""
    return any(
        all(str(value).strip() == str(n) for n, value in enumerate(values, start))
        for start in starts
    )


def _integer(value: Any, where: str) -> int:
    value = as_list(value)
    is_number = isinstance(value, int | float | np.integer | np.floating)
    if is_number and abs(value) < _EXACT and value == int(value):
        return value if isinstance(value, bool) else int(value)
    shown = "an empty cell" if value in (None, "") else reprlib.repr(value)
    if value == "...":
        raise MixlensError(f"{where} has '...', an array cut short: save it after .tolist()")
    raise MixlensError(f"{where} has {shown} where a whole number belongs: correct or remove it")


def _parse_integer(word: str, where: str) -> int:
    """A whole number, also as 12.0, 12,0, 1.2e1 or True."""
    word = re.sub(r'^"(.*)"$', r"\1", word.strip())
    if _ONE_OR_THOUSAND.fullmatch(word):
        raise MixlensError(f"{where} has {word!r}, {_TWO_READINGS}")
    try:
        number = float({"true": "1", "false": "0"}.get(word.lower(), re.sub(r",0+$", "", word)))
    except ValueError:
        return _integer(word, where)
    return _integer(number, where)


def parse_integers(words: list[str], where: str) -> list[int]:
    """One number for each word. Empty words at the end make a row shorter."""
    while len(words) > 1 and not words[-1].strip(' "'):
        words.pop()
    with suppress(ValueError):  # Plain digits are most common, and ten times as fast this way.
        numbers = list(map(int, words))
        if max(map(abs, numbers)) < _EXACT:
            return numbers
    return [_parse_integer(word, where) for word in words]


def _parse_list(cell: str, where: str) -> list[int]:
    cell = _unwrapped(cell)
    if inside := _LIST.fullmatch(cell) or re.fullmatch(r'"([^"]*)"', cell):
        cell = inside[1]
    separator = next((mark for mark in SEPARATORS if mark in cell), ",")
    words = cell.rstrip(f" {separator}").split(separator)
    return parse_integers(words if words[1:] else re.split(r"[ \n]+", words[0].strip()), where)


def parse_lists(cells: Sequence[str], where: Where, *, single: bool = False) -> list[list[int]]:
    """Cells of one or more numbers. Where a `single` one is usual, 1,200 isn't taken for two."""
    rows = [_parse_list(cell, where(row)) for row, cell in enumerate(cells)]
    several = [row for row, numbers in enumerate(rows) if single and len(numbers) > 1]
    if several and all(_NUMBER_OR_LIST.fullmatch(cells[row]) for row in several):
        raise MixlensError(f"{where(several[0])} has {cells[several[0]]!r:.40}, {_TWO_READINGS}")
    return rows


def parse_words(cell: str, where: str) -> list[Any]:
    """A list of words, as pandas writes one in a cell."""
    # numpy prints no commas, and Python would join the words into one.
    if cell.startswith("[") and not re.search(r"""[^\[, ]['"]\s+['"]""", cell):
        errors = ValueError, TypeError, SyntaxError, MemoryError, RecursionError
        with suppress(*errors), warnings.catch_warnings(action="ignore"):
            return list(ast.literal_eval(cell))
    raise MixlensError(f"{where} has {cell[:40]!r}: write a list of words as [' a', ' b']")


def texts(cells: Sequence[Any], where: Where) -> list[str]:
    for row, cell in enumerate(cells):
        if not isinstance(cell, str) or not cell:
            raise MixlensError(f"{where(row)} has no text: correct or remove it")
        if SPREADSHEET_ERROR.fullmatch(cell):
            raise MixlensError(
                f"{where(row)} has a spreadsheet's date or error ({cell}): format the cell as text, "
                "and type it again"
            )
    return list(cells)


def is_row(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def as_list(value: Any) -> Any:
    """An array or a tuple as a list. Anything else stays."""
    if isinstance(value, np.ndarray | torch.Tensor):
        require_size("an array", int(np.prod(value.shape, dtype=float)))
        return value.tolist()
    return list(value) if isinstance(value, tuple) else value


def answer(value: Any, where: str) -> list[int | str]:
    """The token ids or words that count as one answer."""
    items = as_list(value) if is_row(value) and len(value) else [value]
    return [item if isinstance(item, str) and item else _integer(item, where) for item in items]


def checked(values: Any, where: Where, *, allow_text: bool) -> Any:
    """Values with types of their own: texts, whole numbers, rows of those, or real-valued rows."""
    if are_real(values):
        return values
    if isinstance(values, np.ndarray) and values.dtype.kind == "U":
        values = values.tolist()
    if isinstance(values, np.ndarray | torch.Tensor) and values.ndim and len(values):
        return _whole_array(values, where)
    values = [values] if isinstance(values, str) else values
    if not isinstance(values, list | tuple) or not values:
        raise MixlensError(f"{where(0)} is empty or no list: give one entry for each prompt")
    if allow_text and any(isinstance(row, str) for row in values):
        return texts(values, where)
    require_size(where(0), sum(len(row) for row in values if isinstance(row, list | tuple)))
    rows = [_whole_row(row, where(index)) for index, row in enumerate(values)]
    for index, row in enumerate(rows):
        if is_row(row) != is_row(rows[0]):
            raise MixlensError(f"{where(index)} differs from the first: give each prompt a list")
    return rows


def _whole_row(row: Any, where: str) -> Any:
    if isinstance(row, np.ndarray | torch.Tensor):
        return _whole_array(row, lambda _: where)
    if isinstance(row, list | tuple):
        if set(map(type, row)) == {int} and max(map(abs, row)) < _EXACT:
            return list(row)
        return [_integer(item, where) for item in row]
    return _integer(row, where)


def _whole_array(array: Any, where: Where) -> Any:
    """Whole numbers may be stored as floats, as far as the type holds every one exactly."""
    require_size(where(0), int(np.prod(array.shape, dtype=float)))
    if isinstance(array, torch.Tensor):
        if not array.is_floating_point():
            return array
        limit, array = 2 / torch.finfo(array.dtype).eps, array.detach().double().numpy()
    elif array.dtype.kind in "iub":
        return array
    elif array.dtype.kind == "f":
        limit = 2 / float(np.finfo(array.dtype).eps)
    else:
        raise MixlensError(f"{where(0)} holds {array.dtype}: save whole numbers")
    flat = np.atleast_1d(array)
    if len(bad := np.argwhere((flat != flat.round()) | ~(abs(flat) < min(limit, _EXACT)))):
        raise MixlensError(
            f"{where(int(bad[0, 0]))} has {flat[tuple(bad[0])]}, which is no whole number or may "
            "have been rounded: save integers"
        )
    return array.astype(np.int64)
