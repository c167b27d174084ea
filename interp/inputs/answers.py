"""The right and the wrong answers of each prompt, each a set of tokens."""

import warnings
from collections.abc import Iterator, Sequence, Set
from functools import cache, partial
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from mixlens.errors import MixlensError, MixlensWarning
from mixlens.interp.inputs.text import Language
from mixlens.tasks.task import Batch, require_size

Pair = tuple[list[Any], list[Any]]
"""The right and the wrong tokens or words."""


def _plain(value: Any) -> Any:
    """Arrays and ranges as lists. Tuples and sets stay, since they tell how answers are meant."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, list | tuple | range | Set):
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
    if sizes == [2, 2] and (n == 2 or not as_sets):
        if as_sets:
            message = "answers is read as a pair for each prompt: for sets, write [(right, wrong)]"
            warnings.warn(message, MixlensWarning, stacklevel=2)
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


def _token(language: Language, answer: int | str) -> int:
    if isinstance(answer, int):
        return answer
    tokens = language.encode(answer)
    if language.has_unknown(answer, tokens):
        raise MixlensError(
            f"the answer {answer!r} is outside the tokenizer's vocabulary: choose a word in it"
        )
    if len(tokens) != 1:
        spaced = f" {answer.strip()}"
        advice = f", such as {spaced!r}" if len(language.encode(spaced)) == 1 else ""
        raise MixlensError(
            f"the answer {answer!r} is {len(tokens)} tokens: choose a single one{advice}"
        )
    return tokens[0]


def as_tokens(pairs: Sequence[Pair], language: Language) -> list[Pair]:
    """Each word as its one token. A token that a set repeats counts once."""
    token = cache(partial(_token, language))
    result = [
        (list(dict.fromkeys(map(token, right))), list(dict.fromkeys(map(token, wrong))))
        for right, wrong in pairs
    ]
    if shared := sum(not set(right).isdisjoint(wrong) for right, wrong in result):
        message = (
            f"{shared} of {len(result)} pairs of answers have a token that is both right and "
            "wrong, which shrinks the difference: check them"
        )
        warnings.warn(message, MixlensWarning, stacklevel=2)
    return result


def as_given(answers: Any, language: Language) -> Any:
    """The answers in their own shape, with tokens for words: what a result records."""
    token = cache(partial(_token, language))

    def convert(value: Any) -> Any:
        value = sorted(value, key=str) if isinstance(value, set) else value
        return list(map(convert, value)) if _is_list(value) else token(value)

    return None if answers is None else convert(_plain(answers))


def padded(
    pairs: Sequence[Pair], n: int
) -> tuple[Int[Tensor, "batch 2 most"], Bool[Tensor, "batch 2 most"]]:
    """The tokens, each set filled up with its first, and which entries are the set's own."""
    sizes = torch.tensor([[len(side) for side in pair] for pair in pairs])
    require_size("the answers", 2 * len(pairs) * (most := int(sizes.max())))
    tokens = torch.tensor([[side + side[:1] * (most - len(side)) for side in p] for p in pairs])
    return tokens.expand(n, -1, -1), (torch.arange(most) < sizes[..., None]).expand(n, -1, -1)


def warn_of_missing_spaces(
    pairs: Sequence[Pair], batch: Batch, chosen: Bool[Tensor, "batch pos"], language: Language
) -> None:
    """Warn of answers that would run into the word before them, as "to" and "Mary" do."""
    if not any(isinstance(item, str) for right, wrong in pairs for item in right + wrong):
        return

    @cache
    def changed_by_space(word: str) -> bool:
        with_space = language.encode(f" {word}")
        return with_space[-1:] != language.encode(word)

    def run_together(row: int) -> Iterator[str]:
        right, wrong = pairs[row % len(pairs)]
        for token in batch.tokens[row, chosen[row]][-1:].tolist():
            end = language.tokenizer.decode([token])[-1:]
            for word in (word for word in right + wrong if isinstance(word, str)):
                one_number = end.isdigit() and word[:1].isdigit()
                needs_space = word[:1].isalnum() and (end.isalnum() or end in set(",.:;!?"))
                if needs_space and not one_number and changed_by_space(word):
                    yield word

    words = [word for row in range(len(batch)) if (word := next(run_together(row), None))]
    if words:
        message = (
            f"{len(words)} of {len(batch)} prompts have an answer without a leading space, which "
            f"is another token than the word in a sentence: write {' ' + words[0]!r} for "
            f"{words[0]!r}, or give the token's id if you mean it"
        )
        warnings.warn(message, MixlensWarning, stacklevel=2)
