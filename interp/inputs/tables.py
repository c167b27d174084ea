"""A table of prompts from any format: which column is what."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from mixlens.errors import MixlensError, brief, suggest
from mixlens.interp.inputs import columns as names
from mixlens.interp.inputs.columns import (
    Kind,
    Ranked,
    Where,
    answer,
    as_list,
    checked,
    is_list,
    is_numeric,
    is_row,
    parse_integers,
    parse_lists,
    parse_words,
    texts,
)

MAX_CELLS = 2**25

_NAMES: dict[Kind, Ranked] = {
    "tokens": names.PROMPTS,
    "reference": names.REFERENCE + names.PROMPTS,
    "labels": names.LABELS + names.RIGHT,
    "groups": names.GROUPS,
}


def require_cells(path: Path, n_cells: int) -> None:
    if n_cells > MAX_CELLS:
        raise MixlensError(f"{path} is past the limit of {MAX_CELLS:,} cells: save fewer prompts")


@dataclass(frozen=True)
class Reading:
    """What was read from a file, from which columns, and how much padding was removed."""

    values: Any
    columns: tuple[str, ...] = ()
    padding: int = 0


def by_name(path: Path, header: Sequence[object], columns: Sequence[Any]) -> dict[str, Any]:
    table = {}
    for name, column in zip(map(names.plain, header), columns, strict=True):
        if name in table:
            raise MixlensError(f"{path} has two columns called {name[:40]}: rename one")
        table[name] = column
    return table


@dataclass(frozen=True)
class Table:
    """Columns by their plain names. A file without a header is one column called "".

    Attributes:
        rows: the number of each row in a message. A mapping of arrays, whose entries need not be
            of one length, has no rows.
        typed: whether cells have types of their own. In a text file or a sheet each is a string.
    """

    path: Path
    columns: dict[str, Any]
    rows: Sequence[int] | None = None
    unit: str = "entry"
    typed: bool = True

    def read(self, kind: Kind, wanted: list[str]) -> Reading:
        for name in wanted:
            if name not in self.columns:
                header = [heading[:40] for heading in self.columns if heading][:50]
                advice = suggest(name[:100], header) if header else "add a header"
                raise MixlensError(f"{self.path} has no column {name!r}: {advice}")
        if kind == "answers":
            chosen = wanted or self.answer_columns() or self.unnamed(kind)
            return Reading(self.answers(chosen), tuple(filter(None, chosen)))
        chosen = wanted or self.named(_NAMES[kind], kind) or self.unnamed(kind)
        if len(chosen) > 1:
            values: Any = self.positions(chosen, kind)
        elif kind == "groups":
            values = group_names(self.columns[chosen[0]], self.where(chosen[0]))
        else:
            values = self.labels(chosen[0]) if kind == "labels" else self.prompts(chosen[0])
        return Reading(values, tuple(filter(None, chosen)))

    def where(self, name: str = "") -> Where:
        place = f"of {self.path} (column {name})" if name else f"of {self.path}"
        return lambda row: f"{self.unit} {self.rows[row] if self.rows else row} {place}"

    def ask_for_column(self, problem: str, kind: Kind) -> MixlensError:
        flag = {"tokens": "NAME", "answers": "answers=RIGHT,WRONG"}.get(kind, f"{kind}=NAME")
        return MixlensError(
            f"{self.path} {problem}: correct its header, or say which to read with column= "
            f"(--column {flag})"
        )

    def named(self, ranked: Ranked, kind: Kind) -> list[str]:
        """The column with the best of these names, if there is one."""
        for group in ranked:
            chosen = [name for name in self.columns if name in group]
            if len(chosen) > 1:
                problem = f"has the columns {brief(chosen)}, which could all be the {kind}"
                raise self.ask_for_column(problem, kind)
            if chosen:
                return chosen
        return []

    def answer_columns(self) -> list[str]:
        right = self.named(names.RIGHT + names.LABELS, "answers")
        wrong = self.named(names.WRONG, "answers")
        if wrong and not right:
            raise self.ask_for_column("has wrong answers and no column of right ones", "answers")
        # If the file has both, take the words: the ids may be another tokenizer's.
        words = self.named(names.RIGHT[1:], "answers") + self.named(names.WRONG[1:], "answers")
        return words if len(words) == 2 else right + wrong

    def unnamed(self, kind: Kind) -> list[str]:
        """Without a familiar name: an array by itself, or numbered columns such as t0, t1, t2."""
        if list(self.columns) == [""] and not (self.rows and kind == "groups"):
            return [""]
        known = set(filter(names.is_known, self.columns))
        rest = [name for name in self.columns if name not in known and not names.is_index(name)]
        is_alone = len(rest) == 1 and (self.typed or rest == ["0"])
        chosen = rest if is_alone else names.numbered(rest)
        # Beside prompts or labels, an unfamiliar column may be anything, such as a score.
        beside = known & names.ANY_PROMPTS if kind in ("tokens", "reference") else known
        numeric = set(filter(self.has_numbers, rest))
        if beside or kind == "groups" or not numeric or not numeric <= {*chosen}:
            listed = brief((name[:40] for name in self.columns), 10)
            usual = {"tokens": "prompt or tokens", "reference": "corrupted"}.get(kind, kind)
            found = f"has the columns {listed}" if listed else "has no header"
            raise self.ask_for_column(f"{found}, and needs a column called {usual}", kind)
        if chosen != sorted(chosen, key=lambda name: (len(name), name)):
            raise self.ask_for_column(f"has the columns {brief(chosen)} out of order", kind)
        return chosen

    def has_numbers(self, name: str) -> bool:
        column = self.columns[name]
        if not self.typed:
            return any(map(is_numeric, column))
        return is_row(column) and any(not isinstance(cell, str | None) for cell in column)

    def positions(self, chosen: list[str], kind: Kind) -> list[list[int]]:
        if not self.rows or kind == "groups":
            raise self.ask_for_column(f"must hold its {kind} in one of {brief(chosen)}", kind)
        columns, where = [self.columns[name] for name in chosen], self.where()
        if self.typed:
            columns = [["" if cell is None else str(cell) for cell in column] for column in columns]
        rows = zip(*columns, strict=True)
        return [parse_integers(list(row), where(index)) for index, row in enumerate(rows)]

    def values(self, name: str, *, ids: bool, expect_text: bool, single: bool = False) -> Any:
        """A column with its numbers parsed. `ids` says that it holds nothing else.

        With `expect_text`, only numbers in brackets are ids. `single` is that of `parse_lists`.
        """
        column, where = self.columns[name], self.where(name)
        ids = ids or not (name or self.typed)
        strings = isinstance(column, list) and column and all(isinstance(c, str) for c in column)
        if self.typed and not (ids and strings):
            return column
        # If half of the cells are numbers, the rest are damaged and not of another type.
        if ids or 2 * sum(map(is_list if expect_text else is_numeric, column)) >= len(column):
            return parse_lists(column, where, single=single)
        if all(map(is_numeric, column)):
            raise MixlensError(
                f"{where(0)} has {column[0][:40]!r}, which may be text or token ids: put ids in "
                "brackets or in a column such as tokens or answer_id, and save such text as JSON"
            )
        return texts(column, where)

    def prompts(self, name: str) -> Any:
        ids = names.holds_ids(name)
        values = self.values(name, ids=ids, expect_text=name in names.ANY_TEXTS)
        return checked(values, self.where(name), allow_text=True)

    def numbers(self, name: str, *, single: bool = False) -> Any:
        values = self.values(name, ids=not self.typed, expect_text=False, single=single)
        return checked(values, self.where(name), allow_text=False)

    def labels(self, name: str) -> Any:
        if name not in names.ANY_RIGHT:
            return self.numbers(name, single=True)
        where = self.where(name)
        return [answer(cell, where(row)) for row, cell in enumerate(self.side(name))]

    def side(self, name: str) -> list[Any]:
        """A column of answers: for each prompt an id, a word, or a list of those."""
        where, ids = self.where(name), name.endswith(("idx", "id", "ids"))
        words = not (self.typed or names.holds_ids(name)) and self.has_text_prompts()
        column = as_list(
            self.values(name, ids=ids, expect_text=words, single=name not in ("", "answers"))
        )
        column = column if isinstance(column, list) else [column]
        if not column:
            raise MixlensError(f"{where(0)} is empty: give an answer for each prompt")
        if not self.typed and any(str(cell).startswith(("['", '["')) for cell in column):
            return [parse_words(cell, where(row)) for row, cell in enumerate(column)]
        return column

    def has_text_prompts(self) -> bool:
        if self.columns.keys() & names.PROMPT_IDS or names.numbered(self.columns):
            return False
        candidates = self.columns.keys() & names.ANY_PROMPTS or self.columns.keys()
        return not all(is_numeric(self.columns[name][0]) for name in candidates)

    def answers(self, chosen: list[str]) -> list[Any]:
        """[right, wrong] for each prompt, or once for all. A list of one answer is that answer."""
        if len(chosen) > 2:
            raise self.ask_for_column(f"has {brief(chosen)}, and answers take two", "answers")
        sides, where = [self.side(name) for name in chosen], self.where()
        if len(sides[0]) != len(sides[-1]):
            raise MixlensError(f"{self.path} must have as many wrong answers as right ones")
        rows = list(zip(*sides, strict=True)) if sides[1:] else sides[0]
        # In a mapping, two answers are one pair for all prompts, unless there are two prompts.
        prompts = [self.columns[name] for name in self.columns.keys() & names.ANY_PROMPTS]
        once = not (
            self.rows or any(map(is_row, rows)) or any(is_row(p) and len(p) == 2 for p in prompts)
        )
        pairs = []
        for index, row in enumerate([rows] if once else rows):
            if not is_row(row) or len(row) != 2:
                raise MixlensError(
                    f"{where(index)} is not one right and one wrong answer: add a column "
                    "wrong_answer, name both with --column answers=RIGHT,WRONG, or score the right "
                    "ones alone with --labels and --positions -1"
                )
            pair = [answer(side, where(index)) for side in row]
            pairs.append([side[0] if len(side) == 1 else side for side in pair])
        return pairs[0] if once else pairs


def group_names(labels: Any, where: Where) -> list[str]:
    """The name of each prompt's group, as text."""
    labels = labels.tolist() if hasattr(labels, "tolist") else labels
    if not isinstance(labels, list | tuple | range):
        raise MixlensError(f"groups can't be {labels!r:.40}: give a label for each prompt")
    labels = [label.tolist() if hasattr(label, "tolist") else label for label in labels]
    for row, label in enumerate(labels):
        if not isinstance(label, str | int | float) or label != label or not str(label).strip():
            raise MixlensError(f"{where(row)} has {label!r:.40}: give each prompt one group's name")
    return [str(label) for label in labels]


def without_padding(table: Table, reading: Reading) -> Reading:
    """Prompts or labels, without the positions at which their attention mask is 0."""
    values, name = reading.values, next(iter(reading.columns), "")
    mask_name = _mask_of(table, name)
    if mask_name is None or isinstance(values[0], str):
        return reading
    masks, where = table.numbers(mask_name), table.where(mask_name)
    one_prompt = not is_row(masks[0])
    rows, masks = ([values], [masks]) if one_prompt else (values, masks)
    if name not in names.ANY_PROMPTS and all(not is_row(row) or len(row) == 1 for row in rows):
        return reading  # One label for each prompt.
    if len(rows) != len(masks):
        raise MixlensError(
            f"{table.path} has {len(rows)} rows of {name} and {len(masks)} of {mask_name}: give "
            "one mask for each prompt"
        )
    kept, padding = [], 0
    for index, (row, mask) in enumerate(zip(rows, map(as_list, masks), strict=True)):
        if mask.count(0) + mask.count(1) != len(mask) or 1 not in mask:
            raise MixlensError(f"{where(index)} must be 1 for tokens and 0 for padding: correct it")
        length = len(row) if is_row(row) else 1
        if is_row(row) and length == len(mask):
            real = list(map(bool, mask))
            row = list(compress(row, real)) if isinstance(row, list) else row[real]
            padding += mask.count(0)
        elif length != mask.count(1):
            raise MixlensError(
                f"{where(index)} has {len(mask)} values for {length} of {name}: give one for each "
                "position"
            )
        kept.append(row)
    return Reading(kept[0] if one_prompt else kept, reading.columns, padding)


def _mask_of(table: Table, name: str) -> str | None:
    candidates = names.masks_for(name)
    if name not in names.ANY_PROMPTS:
        candidates += names.masks_for("clean")
    return next((mask for mask in candidates if mask in table.columns), None)


def require_nothing_dropped(table: Table, prompts: Reading) -> None:
    """Refuse a column that would make other prompts of these, unless its values change nothing."""
    exempt = {mask for name in table.columns for mask in names.masks_for(name)}
    exempt |= {*prompts.columns, "special_tokens_mask"}
    for name in table.columns:
        if name not in exempt and (advice := _objection(table, name, prompts)):
            raise MixlensError(
                f"{table.path} has a column {name}, which may change what its prompts mean: "
                f"{advice}. If it doesn't matter, rename or delete it"
            )


def _objection(table: Table, name: str, prompts: Reading) -> str | None:
    """What to do about a column, or nothing if the prompts are the same without it."""
    values = prompts.values
    if name in names.CONTEXTS and isinstance(values[0], str):
        given = as_list(table.columns[name])
        given = given if isinstance(given, list) else [given] * len(values)
        if any(
            text and str(text) not in prompt for text, prompt in zip(given, values, strict=False)
        ):
            return "join its text to each prompt"
    elif names.ends_prompts(name) and is_row(values[0]):
        widths = {len(row) for row in values}
        whole = {len(values[0]) - 1} if names.LAST_POSITION.fullmatch(name) else widths
        if len(widths) == 1 and not prompts.padding and _distinct(table, name) != whole:
            return "cut each prompt to its length, or give an attention_mask"
    elif name == "position_ids":
        rows = without_padding(table, Reading(table.numbers(name), (name,))).values
        rows = rows if is_row(rows[0]) else [rows]
        if any(as_list(row) != list(range(len(row))) for row in rows):
            return "positions count from 0 in each prompt, so give packed prompts a row each"
    elif names.marks_tokens(name) and len(_distinct(table, name)) != 1:
        if "pad" in name:
            return "give an attention_mask that is 0 for padding"
        if "mask" in name:
            return (
                "if it is 0 for padding, call it attention_mask, and if it marks what is scored, "
                "give labels that are -100 elsewhere"
            )
        return "mixlens has no segments, and weights all tokens alike"
    return None


def _distinct(table: Table, name: str) -> set[int]:
    """The whole numbers anywhere in a column. It is empty if the column holds anything else."""
    try:
        rows = table.numbers(name)
        return set(np.hstack([np.ravel(row) for row in rows]).tolist())
    except MixlensError:
        return set()
