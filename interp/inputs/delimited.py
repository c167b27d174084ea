"""Text files: a table with a header, bare rows of numbers, or a text prompt on each line.

The layout and the dialect are decided once for a file, and the csv module then parses it.
"""

import csv
import io
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from mixlens.errors import MixlensError, MixlensWarning
from mixlens.files import MAX_TEXT_BYTES, read_text
from mixlens.interp.inputs import cells as cell_values
from mixlens.interp.inputs import column_names as names
from mixlens.interp.inputs.cells import counts_up, is_bracketed, is_numeric, is_numeric_line
from mixlens.interp.inputs.column_names import Kind, plain
from mixlens.interp.inputs.tables import Table

_DELIMITERS = "\t;|, "
_HEADER_LINES = 20
_COMMENT = re.compile(r"\s*#(?!N/A|DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!)")
_MISSING = re.compile(r"[-+]?(nan|inf|infinity)|<?n/?a>?|null|none|#.+|[-?]", re.IGNORECASE)
_NAME = re.compile(r"[\w.:#-]*")

Line = tuple[int, str]
Record = tuple[int, list[str]]


def _split(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line.strip(" ")], delimiter=delimiter, skipinitialspace=True), [])


def _all_names(cells: list[str]) -> bool:
    return all(_NAME.fullmatch(cell.strip()) or names.is_known(plain(cell)) for cell in cells)


def _trimmed(cells: list[str]) -> list[str]:
    end = len(cells)
    while end > 1 and not cells[end - 1].strip():
        end -= 1
    return cells[:end]


def read_delimited(
    path: Path, kind: Kind, wanted: list[str]
) -> Table | list[list[int]] | list[str]:
    """A `Table` if the file has a header. `wanted` are the columns that the user named."""
    limit = csv.field_size_limit(MAX_TEXT_BYTES)
    try:
        return _TextFile(path, kind, wanted, read_text(path).split("\n")).read()
    except csv.Error as error:
        raise MixlensError(f"can't read {path} as a table: {error}") from error
    finally:
        csv.field_size_limit(limit)


@dataclass
class _TextFile:
    path: Path
    kind: Kind
    wanted: list[str]
    lines: list[str]
    stated_delimiter: str = ""

    @property
    def is_csv(self) -> bool:
        return self.path.suffix.lower() in (".csv", ".tsv")

    def at(self, number: int) -> str:
        return f"line {number} of {self.path}"

    def filled(self, after: int = 0) -> Iterator[Line]:
        """The lines below line `after` that hold more than separators, with their numbers."""
        numbered = enumerate(islice(self.lines, after, None), after + 1)
        return ((number, line) for number, line in numbered if line.strip().strip(_DELIMITERS))

    def uncommented(self, after: int = 0) -> Iterator[Line]:
        return (line for line in self.filled(after) if not _COMMENT.match(line[1]))

    def read(self) -> Table | list[list[int]] | list[str]:
        if stated := re.fullmatch(r"sep=([\t;|,])", self.lines[0]):
            self.stated_delimiter, self.lines[0] = stated[1], ""
        if not (first := next(self.filled(), None)):
            raise MixlensError(f"{self.path} holds no {self.kind}: write a line for each prompt")
        if first[1].startswith("```") and [*self.filled()][-1][1].strip() == "```":
            raise MixlensError(f"{self.at(first[0])} opens a code fence: delete both ``` lines")
        if header := self.named_header():
            return self.table(*header)
        start = next((n for n, line in self.uncommented() if is_numeric_line(line)), None)
        return self.text_prompts() if start is None else self.numbers(start)

    def named_header(self) -> tuple[int, list[str], str] | None:
        """The line, cells and delimiter of a header with a name that we know or were given."""
        top = list(islice(self.uncommented(), _HEADER_LINES))
        first = top[0][0] if top else 0
        comment = [(first - 1, self.lines[first - 2].strip()[1:])] if first > 1 else []
        comment = comment if comment and _COMMENT.match(self.lines[first - 2]) else []
        candidates = []
        for number, line in top:
            candidates.append((number, line))
            if is_numeric_line(line):
                break
        for by_index in (False, True):
            for number, line in [*candidates, *comment]:
                for delimiter in self.stated_delimiter or _DELIMITERS:
                    cells = _trimmed(_split(line, delimiter))
                    if len(cells) > 1 and self.is_header(number, cells, delimiter, first, by_index):
                        return number, cells, delimiter
                name = plain(cell_values.tidy(line.strip(_DELIMITERS)))
                if number >= first and (names.is_known(name) or name in self.wanted):
                    below = next(self.uncommented(number), (0, ""))[1]
                    # In a list of words, the first may happen to be "right" or "label".
                    heads_text = self.is_csv or name in (*names.PROMPT_NAMES, *self.wanted)
                    if (number == first and heads_text) or is_numeric_line(below):
                        return number, [name], ""
        return None

    def is_header(
        self, number: int, cells: list[str], delimiter: str, first: int, by_index: bool
    ) -> bool:
        header = [plain(cell_values.tidy(cell)) for cell in cells]
        known = [names.is_known(name) or name in self.wanted for name in header]
        numbers = [name for name in header if is_numeric(name)]
        if by_index:
            positions = bool(names.numbered(header)) and not numbers
            if not (names.is_index(header[0]) or positions) or not counts_up(numbers, 0, 1):
                return False
        elif not any(known):
            return False
        below = next(self.uncommented(number), (0, ""))[1]
        wraps = below.count('"') % 2 == 1  # The row goes on, inside quotes, on the next line.
        fits = wraps or len(_split(below, delimiter)) - len(cells) in (0, 1)
        if delimiter == " " or number < first:
            # Prose has spaces too, and so has a comment. Ask for more than one familiar word.
            in_family = {place for places in names.numbered(header).values() for place in places}
            familiar = sum(
                known[place] or place in in_family or names.is_index(name)
                for place, name in enumerate(header)
            )
            ends_in_number = is_numeric(below.strip().rpartition(" ")[2])
            data = '"' in below or ends_in_number or is_numeric_line(below)
            likely = fits and data and 2 * familiar >= len(cells) and number >= first
            has_id = fits and bool(re.fullmatch(r"(.*_)?(id|idx|index)", header[0]))
            is_table = familiar == len(cells) or likely or (has_id and is_numeric_line(below))
            return _all_names(cells) and is_table
        prose = f"{delimiter} " in self.lines[number - 1] and not is_numeric_line(below)
        if prose and (by_index or not _all_names(cells)):
            return fits and 2 * sum(known) >= len(cells)
        return _all_names(cells) or fits or (self.is_csv and number == first)

    def records(self, after: int, delimiter: str, skip_spaces: bool) -> list[Record]:
        lines = self.lines[after:]
        lines = [line.rstrip(" ") for line in lines] if delimiter == " " else lines
        source = io.StringIO("\n".join(lines))
        reader = csv.reader(source, delimiter=delimiter, skipinitialspace=skip_spaces, strict=True)
        records, number = [], after + 1
        try:
            for cells in reader:
                # A lone "" is how a missing value is written in a table of one column.
                if any(map(str.strip, cells)) or (
                    len(cells) == 1 and '"' in self.lines[number - 1]
                ):
                    records.append((number, cells))
                number = after + reader.line_num + 1
        except csv.Error as error:
            raise MixlensError(
                f'{self.at(number)} has a stray quote ({error}): close it, and write "" for a quote '
                "inside a cell"
            ) from None
        return records

    def skip_titles(self, before: int) -> None:
        """Lines above the table are left out with a warning, unless one looks like damaged data."""
        titles = [line for line in self.uncommented() if line[0] < before]
        for number, line in titles:
            self.require_no_data(number, line)
        if titles:
            warnings.warn(
                f"left out {len(titles)} line(s) of text above the table in {self.path}, from "
                f"{titles[0][1][:40]!r} on: start them with # if they are comments",
                MixlensWarning,
                stacklevel=2,
            )

    def require_no_data(self, number: int, line: str) -> None:
        words = [word for word in re.split(r"""[\s,;|"\[\]]+""", line) if word] or [""]
        odd = [word for word in words if not is_numeric(word)]
        if 2 * len(odd) <= len(words) or all(map(_MISSING.fullmatch, odd)) or odd == [""]:
            shown = repr(odd[0][:40]) if odd and odd[0] else "an empty cell"
            raise MixlensError(f"{self.at(number)} has {shown}: leave only whole numbers")

    def table(self, number: int, header: list[str], delimiter: str) -> Table:
        self.skip_titles(number)
        if not next(self.filled(number), None):
            raise MixlensError(f"{self.path} has a header and no rows: add a line for each prompt")
        header = [plain(cell_values.tidy(cell)) for cell in header]
        if len(header) == 1:
            return self.one_column(number, header[0])
        line = self.lines[number - 1].strip()
        spaced = delimiter == " " or line.count(f"{delimiter} ") >= len(header) - 1
        records = self.records(number, delimiter, spaced)
        # A row that starts with # is data if it has a cell for each column.
        records = [r for r in records if len(r[1]) >= len(header) or not _COMMENT.match(r[1][0])]
        if all(len(_trimmed(cells)) > len(header) for _, cells in records[:1]) and (
            self.has_row_names(records, len(header)) and not names.is_index(header[0])
        ):
            header = ["", *header]
        # Unnamed row numbers may also stand last, but not after tokens that fill several cells.
        may_spill = header[-1] in (*names.PROMPT_IDS, "labels", "prompts") or names.numbered(header)
        numbered = all(len(row) == len(header) + 1 and row[-1].isdecimal() for _, row in records)
        if line.endswith(delimiter) and numbered and not may_spill:
            header = [*header, ""]
        rows = [self.fitted(record, header, delimiter) for record in records]
        if not rows:
            raise MixlensError(f"{self.path} has a header and no rows: add a line for each prompt")
        if rows[-1][0].strip().lower() in ("total", "totals") and not names.is_known(header[0]):
            raise MixlensError(f"{self.at(records[-1][0])} holds totals: delete it")
        padded = spaced and any(f"{delimiter}  " in line for line in self.lines[number:])
        columns = [list(column) for column in zip(*rows, strict=True)]
        lines = [number for number, _ in records]
        return Table(self.path, header, columns, lines, delimiter, lost_spaces=padded)

    def has_row_names(self, records: list[Record], width: int) -> bool:
        """R writes a name or number before each row, and no heading above them."""
        if any(len(cells) != width + 1 for _, cells in records):
            return False
        quoted = all(re.match(r'"\d+"', self.lines[number - 1]) for number, _ in records)
        return quoted or counts_up([cells[0] for _, cells in records], 0, 1)

    def fitted(self, record: Record, header: list[str], delimiter: str) -> list[str]:
        """A row with one cell for each column."""
        (number, cells), width = record, len(header)
        if len(_trimmed(cells)) > width and header[-1] in (*names.PROMPT_IDS, "prompts"):
            # Under "id,tokens", all cells after the first are the tokens.
            rest = _trimmed(cells)[width - 1 :]
            if all(map(is_numeric, rest)) and all(map(is_numeric, cells[: width - 1])):
                return [*cells[: width - 1], ", ".join(rest)]
        positions = bool(names.numbered(header))
        is_short = len(cells) < width and (delimiter == " " and not positions)
        # Filling a row is limited, so that memory stays in proportion to the file.
        if len(_trimmed(cells)) > width or is_short or width - len(cells) > 64 * len(cells):
            raise MixlensError(
                f"{self.at(number)} has {len(cells)} cell(s) and the header {width}: give each "
                f"column one, and put a cell that holds {delimiter!r} in double quotes"
            )
        if all(re.fullmatch(r"\s*(:?-{3,}:?\s*)?", cell) for cell in cells) or (
            len(cells) == width and all(plain(c) == h for c, h in zip(cells, header, strict=True))
        ):
            raise MixlensError(f"{self.at(number)} is a rule or a second header: delete it")
        return cells[:width] + [""] * (width - len(cells))

    def one_column(self, number: int, name: str) -> Table:
        body = list(self.uncommented(number))
        heading = self.lines[number - 1].rstrip(" ")
        numeric = 2 * sum(is_numeric_line(line) for _, line in body) > len(body)
        if name in names.PROMPT_TEXTS and name != "prompts":
            numeric = numeric and all(is_numeric_line(line) for _, line in body)
        if numeric or (body and names.holds_ids(name)):
            records, delimiter = self.number_records(number)
            # R quotes its row names and no numbers. Other writers may quote every cell.
            quotes_all = all(re.search(r'"[-+.\w]+"\s*$', self.lines[n - 1]) for n, _ in records)
            from_r = heading.startswith('"') and all(line[0] == '"' for _, line in body)
            # With spaces as separators, pandas's empty heading leaves only a leading space.
            from_pandas = delimiter == " " and heading.startswith(" ")
            if self.has_row_names(records, 1) and (from_pandas or (from_r and not quotes_all)):
                records = [(n, cells[1:]) for n, cells in records]
            elif (
                len(records) > 1 and self.has_row_names(records, 1) and name not in names.PROMPT_IDS
            ):
                raise self.row_numbers()
            lines = [n for n, _ in records]
            cells = self.as_cells(records, delimiter, name in names.LABELS[0])
            if name == "prompt" and delimiter != " " and self.is_csv and len(records[0][1]) > 2:
                cells = [f"[{cell}]" for cell in cells]  # Text with a separator would be quoted.
            return Table(self.path, [name], [cells], lines, delimiter)
        if not self.is_csv and not any(line.startswith('"') for _, line in body):
            records = [
                (n, [line]) for n, line in enumerate(self.lines, 1) if n > number and line.strip()
            ]
        else:
            by_suffix = "\t" if self.path.suffix.lower() == ".tsv" else ","
            delimiter = heading[-1] if heading[-1] in _DELIMITERS else by_suffix
            records = self.records(number, self.stated_delimiter or delimiter, False)
            if heading[-1] not in _DELIMITERS:
                for n, cells in (record for record in records if len(record[1]) > 1):
                    raise MixlensError(
                        f"{self.at(n)} has {len(cells)} cells and the header one: put text that "
                        f"holds {delimiter!r} in double quotes"
                    )
            records = [(r[0], self.fitted(r, [name], delimiter)) for r in records]
        if not records:
            raise MixlensError(f"{self.path} has a header and no rows: add a line for each prompt")
        return Table(self.path, [name], [[r[1][0] for r in records]], [r[0] for r in records], ",")

    def number_records(self, after: int) -> tuple[list[Record], str]:
        """The rows of numbers below line `after`, without comments, and their delimiter."""
        self.lines = ["" if _COMMENT.match(line) else line for line in self.lines]
        body = "\n".join(self.lines[after:])
        if body.lstrip().startswith(("[", "(", "tensor(", "array(")):
            return self.printed_lists(after), ","
        unquoted = re.sub(r'"[^"]*"', "", body)
        delimiter = self.stated_delimiter or next((d for d in _DELIMITERS if d in unquoted), ",")
        records = [(n, _trimmed(cells)) for n, cells in self.records(after, delimiter, True)]
        if not records:
            raise MixlensError(f"{self.path} holds no {self.kind}: write a line for each prompt")
        return records, delimiter

    def printed_lists(self, after: int) -> list[Record]:
        """Lists as Python prints them, perhaps wrapped over lines, perhaps inside one more list."""
        body = "\n".join(self.lines[after:])
        opening, closing = "[]" if "[" in body else "()"
        records: list[Record] = []
        depth, number, start, first, end = 0, after + 1, None, 0, 0
        for mark in re.finditer(f"[\\{opening}\\{closing}\n]|\\Z", body):
            outside = body[end : mark.start()] if start is None or mark[0] == opening else ""
            stray = re.sub(r"tensor|array|dtype=[\w.]+|[\s,;()]", "", outside)
            depth += (mark[0] == opening) - (mark[0] == closing)
            beside = mark[0] == opening and depth == 1 and records and first == number
            if stray or beside or not 0 <= depth <= 2 or (depth and not mark[0]):
                raise MixlensError(
                    f"{self.at(number)} is not one list of whole numbers: write one list for each "
                    "prompt, or a header that names the columns"
                )
            if mark[0] == opening:
                start, first = mark.start(), number
            elif mark[0] == closing and start is not None:
                records.append((first, [body[start : mark.end()]]))
                start = None
            number, end = number + (mark[0] == "\n"), mark.end()
        return records

    def as_cells(self, records: list[Record], delimiter: str, labels: bool) -> list[str]:
        """Each row as one cell, whether its numbers had a cell each or shared one."""
        if all(len(cells) == 1 for _, cells in records):
            return [cells[0] for _, cells in records]
        rows = cell_values.number_rows(
            [cells for _, cells in records],
            lambda row: self.at(records[row][0]),
            decimal_comma=delimiter != ",",
        )
        if self.kind == "labels" and delimiter == "," and all(row[1:] == [0] for row in rows):
            return [f"{row[0]},0" for row in rows]  # Perhaps a decimal comma, and so refused.
        if (labels or self.kind == "labels") and any(len(row) == 1 for row in rows):
            # Unquoted, 1,000 is two cells. Beside single labels, refuse it as in one cell.
            joined = [",".join(cell.strip() for cell in cells) for _, cells in records]
            if all(re.fullmatch(r"\d+(,\d{3})*", cell) for cell in joined):
                return joined
        return [", ".join(map(str, row)) for row in rows]

    def row_numbers(self) -> MixlensError:
        return MixlensError(
            f"the first column of {self.path} counts up: if these are row numbers, delete them or "
            f"head them 'id'; if not, write each row as a list in brackets"
        )

    def under_unfamiliar_header(self, start: int) -> Table | None:
        """Text above the numbers on line `start` is a header, a title, or perhaps a text prompt."""
        above = [line for line in self.uncommented() if line[0] < start]
        if not above:
            return None
        (number, line), below = above[-1], self.lines[start - 1].strip()
        self.require_no_data(number, line)
        delimiter = next((d for d in _DELIMITERS if d in line.strip(" ")), ",")
        header = _trimmed(_split(line, delimiter))
        missing = len(_split(below, delimiter)) - len(header)
        several_rows = next(self.uncommented(start), None) is not None
        # Labels and answers are never prose, and prose has spaces and no quotes or brackets.
        no_prose = self.kind in ("labels", "answers") or below[0] in '"['
        no_prose = no_prose or (" " not in below and several_rows)
        if len(header) == 1 and _all_names(header):
            is_header = no_prose or several_rows or self.is_csv
        elif delimiter == " ":
            letters = all(len(name) == 1 for name in header)
            is_header = letters or (no_prose and missing in (0, 1) and " " in below)
        else:
            is_dialect = no_prose or self.is_csv or ", " not in line
            is_header = len(header) > 1 and is_dialect and (missing in (0, 1) or _all_names(header))
        if is_header:
            return self.table(number, header, delimiter)
        if not (no_prose or (self.is_csv and start > number + 1)):
            raise MixlensError(
                f"{self.path} has text on line {number} ({line[:40]!r}) and numbers on line "
                f"{start}: start a title with #, or save text prompts as a JSON list"
            )
        self.skip_titles(start)
        return None

    def numbers(self, start: int) -> Table | list[list[int]]:
        """A file without a familiar name, whose first line of numbers is line `start`."""
        if table := self.under_unfamiliar_header(start):
            return table
        records, delimiter = self.number_records(start - 1)
        cells = self.as_cells(records, delimiter, False)
        rows = cell_values.number_lists(
            cells,
            lambda row: self.at(records[row][0]),
            decimal_comma=delimiter != ",",
            labels=self.kind == "labels",
        )
        if len(rows) > 1 and not is_bracketed(cells[0]):
            one_label = len(rows[0]) == 1 and self.kind == "labels" and not is_bracketed(cells[1])
            if counts_up(rows[0], 0) and not one_label:
                raise MixlensError(
                    f"{self.at(start)} counts 0, 1, …: delete it if it is a header, and put a line "
                    f"'{self.kind}' above it if it is not"
                )
            starts = (0, 1) if len(rows) > 2 else (0,)
            if min(map(len, rows)) > 1 and counts_up([row[0] for row in rows], *starts):
                raise self.row_numbers()
        return rows

    def text_prompts(self) -> list[str]:
        """A prompt on each line, unless the lines look like a table with unfamiliar columns."""
        if self.kind == "labels":
            raise MixlensError(
                f"{self.path} holds no labels: write whole numbers, a line for each prompt"
            )
        lines = [(n, line) for n, line in enumerate(self.lines, 1) if line.strip()]
        if self.kind == "answers":
            raise MixlensError(
                f"{self.path} has words and no familiar header: head its columns 'answer' and "
                "'wrong_answer', or name them with column= (--column answers=RIGHT,WRONG)"
            )
        for delimiter in "\t;|,":
            if self.looks_like_table(lines, delimiter):
                raise MixlensError(
                    f"{self.path} looks like a table, from {lines[0][1][:60]!r} on: name the column "
                    "of prompts with column= (--column), or save the prompts as a JSON list"
                )
        if not self.is_csv:
            return [line for _, line in lines]
        if len(lines) > 1 and _all_names([lines[0][1].strip('"')]):
            raise MixlensError(
                f"{self.at(lines[0][0])} is the one word {lines[0][1][:40]!r}: if it is a header, "
                "name it with column= (--column); if it is a prompt, put a line 'prompt' above it"
            )
        if not any(line.startswith('"') for _, line in lines):
            return [line for _, line in lines]
        records = self.records(0, "\t" if self.path.suffix.lower() == ".tsv" else ",", False)
        for number, _ in (r for r in records if len(r[1]) > 1 or not r[1][0].strip()):
            raise MixlensError(
                f"{self.at(number)} is not one cell of text: add a header that names the columns"
            )
        return [cells[0] for _, cells in records]

    def looks_like_table(self, lines: list[Line], delimiter: str) -> bool:
        rows = [_split(line, delimiter) for _, line in lines]
        if len(rows) < 2 or len(rows[0]) < 2:
            return False
        # In prose a space follows each comma.
        tight = not lines[0][1].count(f"{delimiter} ") and bool(rows[0][-1])
        aligned = len({len(row) for row in rows}) == 1
        if _all_names(rows[0]) and not is_numeric(rows[0][0]):
            return (tight or aligned) and (self.is_csv or (tight and aligned))
        if not aligned:
            return self.is_csv and tight and min(map(len, rows)) > 1
        last_words = all(len(row[-1].split()) == 1 for row in rows)
        return (self.is_csv and (tight or last_words)) or (delimiter == "\t" and last_words)
