"""What the field calls the columns of a table of prompts."""

import re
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
PROMPT_NAMES = tuple(name for group in PROMPTS + REFERENCE for name in group)
RIGHT: Ranked = (
    _names("correct right answer", _ANSWER_IDS),
    ("answers", "answer", *_names("correct right", _WORDS)),
)
WRONG: Ranked = (
    _names("incorrect wrong wrong_answer", _ANSWER_IDS),
    _names("incorrect wrong", _WORDS),
)
LABELS: Ranked = (("labels", "label"), ("targets", "target"))
MASK = "attention_mask"
OTHER_MASKS = ("mask", "masks", "attn_mask", "attention_masks", "pad_mask", "padding_mask")
"""These may mark the padding or the real tokens."""

_KNOWN = {
    name
    for ranked in (PROMPTS, REFERENCE, RIGHT, WRONG, LABELS)
    for group in ranked
    for name in group
}
_INDEX = re.compile(r"|#|unnamed:_\d+|level_\d|__index_level_\d__|(.*_)?(id|index|idx|row|no)")


def plain(name: object) -> str:
    """A column's name in the form that is compared: "Input IDs " is input_ids."""
    return "_".join(str(name).lower().replace("-", " ").replace("\ufeff", "").split())


def is_known(name: str) -> bool:
    return name in _KNOWN or name.endswith(MASK) or name in ("token_type_ids", "position_ids")


def is_index(name: str) -> bool:
    """Whether a column of this name numbers the rows."""
    return not is_known(name) and bool(_INDEX.fullmatch(name))


def holds_ids(name: str) -> bool:
    """Whether the name says that the column holds token ids, and not text."""
    return name.endswith(("tokens", "toks", "ids", "idx", "_id", "_token", MASK))


def masks_for(name: str) -> list[str]:
    """The names that the attention mask of a column may have, the most specific first."""
    stem = re.sub(r"_?(input_ids|token_ids|tokens|toks)$", "", name)
    return [f"{stem}_{MASK}", f"{MASK}_{stem}", MASK]


def numbered(names: list[str]) -> dict[str, list[int]]:
    """The places of columns such as t0, t1, t2, by what precedes their number."""
    families: dict[str, list[int]] = {}
    for place, name in enumerate(names):
        if (stem := name.rstrip("0123456789")) != name and not is_index(name):
            families.setdefault(stem, []).append(place)
    return {stem: places for stem, places in families.items() if len(places) > 1}
