"""What the field calls the columns of a table of prompts."""

import re
from collections.abc import Iterable
from typing import Literal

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
LENGTHS = ("length", "lengths", "len", "seq_len", "seq_lens", "seq_length", "n_tokens")
CONTEXTS = ("system", "system_prompt", "instruction", "context", "prefix", "suffix")
_MARKS = re.compile(
    r"(.*_)?masks?(_.*)?|((sample|loss|token)_)?weights?|(token_type|segment|position)_ids"
)
_INDEX = re.compile(r"|#|unnamed:_0[.\d]*|level_\d|__index_level_\d__|(.*_)?(id|index|idx|row|no)")


def plain(name: object) -> str:
    """A column's name in the form that is compared: "Input IDs " is input_ids."""
    return "_".join(str(name).lower().replace("-", " ").split())


def marks_tokens(name: str) -> bool:
    """Whether a column of this name masks, weights or places the tokens of another."""
    return bool(_MARKS.fullmatch(name))


def is_known(name: str) -> bool:
    return name in ANY_READ or name in LENGTHS or marks_tokens(name)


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
