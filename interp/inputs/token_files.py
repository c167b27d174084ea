"""Prompts, labels and answers from a file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

from mixlens.errors import MixlensError, require_choice
from mixlens.files import PathLike
from mixlens.interp.inputs import masks
from mixlens.interp.inputs.column_names import Kind, plain
from mixlens.interp.inputs.formats import open_table
from mixlens.interp.inputs.tables import Reading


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
        >>> from dataclasses import replace
from pathlib import Path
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
        reading = masks.without_padding(table, reading)
    if kind in ("tokens", "reference"):
        masks.require_nothing_dropped(table, reading)
    return reading
