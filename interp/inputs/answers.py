"""The right and the wrong answers of each prompt, each a set of tokens."""

import re
import warnings
from collections.abc import Sequence, Set
from functools import cache
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from mixlens.errors import MixlensError, MixlensWarning
from mixlens.interp.inputs.text import Language, as_list
from mixlens.tasks.task import Batch, require_size

Pair = tuple[list[Any], list[Any]]
"""The right and the wrong tokens or words."""

_CONTEXT = 4
"""So many of a prompt's last tokens decide which token a word after them is."""


def _plain(value: Any) -> Any:
    """Arrays and columns as lists. Tuples and sets stay, since they tell how answers are meant."""
    if hasattr(value := as_list(value), "tolist"):
        return value.tolist()
    if isinstance(value, list | tuple | Set):
        kind = tuple if isinstance(value, tuple) else set if isinstance(value, Set) else list
        return kind(map(_plain, value))
    return value


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple)


def _is_one_pair(answers: Sequence[Any], n: int) -> bool:
    """Whether `answers` is (right, wrong) for all prompts, and not a list of such pairs."""
    lists = [entry for entry in answers if _is_list(entry)]
    nested = any(_is_list(item) or isinstance(item, set) for entry in lists for item in entry)
    if len(answers) != 2 or nested:
        return False
    sizes = [len(entry) for entry in lists]
    as_sets = isinstance(answers, tuple) and all(isinstance(entry, list) for entry in lists)
    if sizes == [2, 2] and not as_sets:
        return False
    if n > 1 and (set(sizes) == {n} or (n == 2 and sizes == [1, 1])):
        raise MixlensError(
            f"answers could be two sets of tokens, or hold a token for each of the {n} prompts: "
            "write [(right, wrong)] for sets, or list(zip(right, wrong)) for a pair each"
        )
    return True


def answer_pairs(answers: Any, n: int) -> list[Pair]:
    """One pair for all `n` prompts, or a pair for each."""
    given = _plain(answers)
    given = [given] if _is_list(given) and _is_one_pair(given, n) else given
    advice = f"give the right and the wrong token, once or for each of {n} prompts"
    if not _is_list(given) or not all(_is_list(pair) and len(pair) == 2 for pair in given):
        raise MixlensError(f"answers are not pairs: {advice}")
    if len(given) not in (1, n):
        raise MixlensError(
            f"answers hold {len(given)} pairs: {advice}, or [(right, wrong)] for two sets of tokens"
        )
    return [(_side(right), _side(wrong)) for right, wrong in given]


def _side(given: Any) -> list[Any]:
    items = list(given) if _is_list(given) or isinstance(given, set) else [given]
    if not items:
        raise MixlensError("a set of answers is empty: give at least one right and one wrong token")
    for item in (item for item in items if type(item) not in (int, str)):
        raise MixlensError(f"answers must be integers or words, not {item!r:.60}")
    for item in (item for item in items if isinstance(item, int) and not 0 <= item < 2**62):
        raise MixlensError(f"the answer {item} is outside the model's outputs, which count from 0")
    return sorted(items, key=str) if isinstance(given, set) else items


class _Words:
    """Words as the tokens that they are in the text that each prompt and its word make together."""

    def __init__(self, batch: Batch, chosen: Bool[Tensor, "batch pos"], language: Language) -> None:
        self._tokens, self._language = batch.tokens, language
        self._ends = (chosen * torch.arange(1, chosen.shape[1] + 1)).amax(dim=1).tolist()
        self._token, self._encode = cache(self._after), cache(language.encode)
        self._context = cache(self._text_of)

    def __call__(self, row: int, answer: int | str) -> int:
        return self._token(self._context(row), answer) if isinstance(answer, str) else answer

    def _text_of(self, row: int) -> str:
        """How a prompt ends at its last scored position. A masked model's word follows nothing."""
        language, end = self._language, self._ends[row]
        if language.tokenizer is None or not language.causal:
            return ""
        last = self._tokens[row, max(0, end - _CONTEXT) : end].tolist()
        if end > 1 and last[-1] == language.end and language.tokenizer.encode("")[-1:] == last[-1:]:
            raise MixlensError(
                f"prompt {row} is scored after the end token that this tokenizer adds, where no "
                "answer follows: set positions to -2"
            )
        return str(language.tokenizer.decode(last, clean_up_tokenization_spaces=False))

    def _next(self, context: str, word: str) -> int | None:
        """The one known token that a word adds to a text, if it adds one and changes no other."""
        before, whole = self._encode(context), self._encode(context + word)
        adds_one = len(whole) == len(before) + 1 and whole[:-1] == before
        return whole[-1] if adds_one and not self._language.has_unknown(word, whole[-1:]) else None

    def _after(self, context: str, word: str) -> int:
        token, spaced = self._next(context, word), self._next(context, f" {word}")
        runs_on = _runs_on(context, word)
        # To many tokenizers a word by itself is the same as after a space.
        same_alone = spaced is not None and self._encode(word) == [spaced]
        if token is None and same_alone and (runs_on or not self._language.joins_spaces):
            token = spaced
        if runs_on and spaced not in (None, token):
            raise MixlensError(
                f"the answer {word!r} would run into the end of its prompt, {context!r}: write "
                f"{' ' + word!r} for the word in a sentence, or give the token's id if you mean it"
            )
        if token is None:
            raise MixlensError(f"the answer {word!r} {self._fault(context, word)}")
        return token

    def _fault(self, context: str, word: str) -> str:
        before, whole = self._encode(context), self._encode(context + word)
        if self._language.has_unknown(word, self._encode(word)):
            return "is outside the tokenizer's vocabulary: choose a word in it"
        if whole[: len(before)] != before:
            mend = "move the space to the answer" if context[-1] == " " else "leave that answer out"
            return (
                f"merges with the end of its prompt, {context!r}, into other tokens, so the model "
                f"never reads it there: {mend}"
            )
        spaced = f" {word.strip()}"
        advice = "" if self._next(context, spaced) is None else f", such as {spaced!r}"
        return f"is {len(whole) - len(before)} tokens: choose a single one{advice}"


def _runs_on(context: str, word: str) -> bool:
    """Whether a space seems to be missing, as between "to" and "Mary", and not "3." and "14"."""
    one_number = re.search(r"\d[,.:]?\Z", context) and word[:1].isdigit()
    return bool(re.search(r"\w[,.:;!?]?\Z", context) and word[:1].isalnum() and not one_number)


def answer_tokens(
    answers: Any, batch: Batch, chosen: Bool[Tensor, "batch pos"], language: Language
) -> list[Pair]:
    """One pair of sets of tokens for all prompts, or one for each. A repeated token counts once."""
    pairs, token = answer_pairs(answers, len(batch)), _Words(batch, chosen, language)
    has_words = any(isinstance(item, str) for right, wrong in pairs for item in right + wrong)
    shared, result = len(pairs) == 1, []
    for row, pair in enumerate(pairs * len(batch) if shared and has_words else pairs):
        right, wrong = (list(dict.fromkeys(token(row, item) for item in side)) for side in pair)
        result.append((right, wrong))
    if shared and all(pair == result[0] for pair in result):
        result = result[:1]
    if both := sum(not set(right).isdisjoint(wrong) for right, wrong in result):
        message = (
            f"{both} of {len(result)} pairs of answers have a token that is both right and wrong, "
            "which shrinks their difference: take it out of one side"
        )
        warnings.warn(message, MixlensWarning, stacklevel=2)
    return result


def label_tokens(
    labels: Any, batch: Batch, chosen: Bool[Tensor, "batch pos"], language: Language
) -> Any:
    """Labels with tokens for their words. A word can only be the one label of its prompt."""
    if not _is_list(labels):
        return labels
    rows = [row if _is_list(row) else [row] for row in labels]
    if not any(isinstance(label, str) for row in rows for label in row):
        return labels
    if len(rows) != len(batch) or any(len(row) != 1 for row in rows):
        raise MixlensError(
            f"labels that are words need one word for each of the {len(batch)} prompts: for a label "
            "at each position, give the tokens' ids"
        )
    token = _Words(batch, chosen, language)
    return [[token(row, label)] for row, (label,) in enumerate(rows)]


def padded(
    pairs: Sequence[Pair], n: int
) -> tuple[Int[Tensor, "batch 2 most"], Bool[Tensor, "batch 2 most"]]:
    """The tokens, each set filled up with its first, and which entries are the set's own."""
    sizes = torch.tensor([[len(side) for side in pair] for pair in pairs])
    require_size("the answers", 2 * len(pairs) * (most := int(sizes.max())))
    tokens = torch.tensor([[side + side[:1] * (most - len(side)) for side in p] for p in pairs])
    return tokens.expand(n, -1, -1), (torch.arange(most) < sizes[..., None]).expand(n, -1, -1)
