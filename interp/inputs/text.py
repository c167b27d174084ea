"""Text and answers as the tokens that a model's own tokenizer gives."""

import re
import warnings
from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from mixlens.errors import MixlensError, MixlensWarning, first_line
from mixlens.models.forward.dispatch import backend_for
from mixlens.models.forward.modules.wrapping import (
    Wrapped,
    before_compiling,
    needs_no_wrap,
    tokenizer_of,
    unwrapped,
)
from mixlens.models.lens import is_transformer
from mixlens.models.series import Series
from mixlens.models.sweep import Sweep
from mixlens.tasks.task import Batch, Task, require_size


@dataclass(frozen=True)
class Language:
    """What a model says about its text. It is empty for one that is no language model.

    Attributes:
        start: the start token, if the model has one.
        end: the token that ends a text.
        pad: the token that its tokenizer or its config pads with.
        adds_start: whether text gets the start token by default. None leaves it to the tokenizer.
        causal: True for a language model that predicts the next token, False for any model that is
            known to look ahead, and otherwise None.
    """

    tokenizer: Any = None
    start: int | None = None
    end: int | None = None
    pad: int | None = None
    adds_start: bool | None = None
    causal: bool | None = None

    @property
    def pad_only_pads(self) -> bool:
        """Whether the tokenizer has no other use for its pad token."""
        if self.tokenizer is None:
            return False
        return self.pad not in (self.start, self.end, self.tokenizer.unk_token_id)

    def encode(self, text: str) -> list[int]:
        if self.tokenizer is None:
            raise MixlensError(
                "this model has no tokenizer, so it can't read text: give tokens, or give it one, as in "
                "mixlens.wrap(model, tokenizer=)"
            )
        try:
            return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))
        except Exception as error:  # the tokenizers library raises a bare Exception
            message = f"the model's tokenizer can't read {text!r:.60}: {first_line(error)}"
            raise MixlensError(message) from error

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def has_unknown(self, text: str, tokens: Sequence[int]) -> bool:
        """Whether some of the text became the unknown token, without spelling it out."""
        inner = getattr(getattr(self.tokenizer, "backend_tokenizer", None), "model", None)
        name = getattr(inner, "unk_token", None) or self.tokenizer.unk_token
        if name is None:
            return False
        return tokens.count(self.tokenizer.convert_tokens_to_ids(name)) > text.count(name)

    @cached_property
    def joins_spaces(self) -> bool:
        """Whether a space is part of the word that follows it, as in GPT-2 and SentencePiece."""
        pieces = self.tokenizer.get_vocab()
        return any(piece[:1] in "Ġ▁ " and piece[1:2].isalpha() for piece in pieces)


def last_model(source: Any) -> Any:
    """A predictor itself, or the last checkpoint that loads of a series or of a sweep's first run.

    It is None if none loads, which the analysis then reports.
    """
    if not isinstance(source, Series | Sweep):
        return source
    with suppress(MixlensError):
        series = source.series(**source.points[0]) if isinstance(source, Sweep) else source
        for step in reversed(series.steps):
            with suppress(MixlensError):
                return series.without_edits().predictor(step)  # interventions are slow to apply
    return None


def language_of(source: Any) -> Language:
    """Of a model, perhaps with a knockout applied, or of a series' or a sweep's checkpoint."""
    model = last_model(source)
    if model is None and isinstance(source, Series):
        source.predictor()  # raises the cause
    # A predictor with edits keeps the model itself as `model`.
    model = model if isinstance(model, torch.nn.Module) else getattr(model, "model", model)
    model, causal = before_compiling(model), True
    with suppress(MixlensError):  # a language model may have no attention
        causal = backend_for(model).cfg.attention_dir == "causal"
    has_text = is_transformer(model) or isinstance(model, Wrapped) or needs_no_wrap(model)
    tokenizer = tokenizer_of(model) if has_text else None
    if tokenizer is None:
        config = getattr(unwrapped(model), "config", None)
        ids = (getattr(config, f"{name}_token_id", None) for name in ("bos", "eos", "pad"))
        start, end, pad = (token if isinstance(token, int) else None for token in ids)
        return Language(None, start, end, pad, causal=None if causal else False)
    # Where a tokenizer has no start token, TransformerLens puts its end token in that place.
    declared = getattr(tokenizer, "init_kwargs", {}).get("bos_token") is not None
    own = declared or tokenizer.bos_token != tokenizer.eos_token
    start = tokenizer.bos_token_id if own else getattr(tokenizer, "cls_token_id", None)
    adds_start = getattr(getattr(model, "cfg", None), "default_prepend_bos", None)
    end, pad = tokenizer.eos_token_id, tokenizer.pad_token_id
    return Language(tokenizer, start, end, pad, adds_start, causal)


def language_if(source: Any, *options: Any) -> Language:
    """The language, if any of these options is given. Finding it may load a checkpoint."""
    if any(option is not None for option in options):
        with suppress(MixlensError):  # the analysis reports a checkpoint that doesn't load
            return language_of(source)
    return Language()


@dataclass(frozen=True)
class Text:
    """Tokenised prompts, which are yet to get their start token.

    Attributes:
        rows: each prompt's tokens, with a start token only where the text spells it out.
        started: for each prompt, whether it does.
    """

    rows: list[list[int]]
    started: list[bool]
    language: Language

    def tokens(self, bos: bool | None) -> list[list[int]]:
        start = self.language.start
        if bos and start is None:
            raise MixlensError("bos is true, but this tokenizer has no start token: leave bos out")
        if start is None or not (self.language.adds_start if bos is None else bos):
            return self.rows
        pairs = zip(self.rows, self.started, strict=True)
        return [row if started else [start, *row] for row, started in pairs]

    def record(self, lengths: Sequence[int]) -> dict[str, Any]:
        """What was done about the start token, given the lengths of the prompts that were run."""
        added = sum(length > len(row) for length, row in zip(lengths, self.rows, strict=False))
        written = sum(self.started[: len(lengths)])
        return {"token": self.language.start, "added_to": added, "already_in": written}


@dataclass(frozen=True)
class Ids:
    """Prompts that were given as tokens, for a model that has a pad token or a tokenizer."""

    rows: Any
    language: Language


def as_list(values: Any) -> Any:
    """Any other sequence, such as a column of a table or of a dataset, as a list."""
    if not (hasattr(values, "__len__") and hasattr(values, "__getitem__")):
        return values
    if isinstance(values, str | list | tuple | np.ndarray | torch.Tensor | Mapping | Batch | Task):
        return values
    return values.to_numpy().tolist() if hasattr(values, "to_numpy") else list(values)


def tokenised(data: Any, source: Any) -> Any:
    """Text as a `Text` in the tokens of `source`, and tokens as `Ids` if they may be padded."""
    data = as_list(data)
    is_array_of_text = getattr(getattr(data, "dtype", None), "kind", "") in ("U", "O")
    texts = [data] if isinstance(data, str) else data.tolist() if is_array_of_text else data
    if not isinstance(texts, list | tuple | np.ndarray | torch.Tensor):
        return data
    if not isinstance(texts, list | tuple) or not any(isinstance(text, str) for text in texts):
        language = language_if(source, data)
        may_be_padded = language.pad is not None or language.tokenizer is not None
        return Ids(data, language) if may_be_padded else data
    if not all(isinstance(text, str) for text in texts):
        raise MixlensError("the prompts mix text and tokens: give one or the other")
    language = language_of(source)
    bare = [language.encode(text) for text in texts]
    before, after = _added_around(language, texts[0])
    if language.adds_start is None:
        language = replace(language, adds_start=len(before) == 1)
    if len(before) == 1:
        language, before = replace(language, start=before[0]), []
    name = "" if language.start is None else language.decode([language.start])
    started = [
        tokens[:1] == [language.start] and text.lstrip().startswith(name)
        for text, tokens in zip(texts, bare, strict=True)
    ]
    opened = [row if row[: len(before)] == before else before + row for row in bare]
    ended = [bool(after) and row[-len(after) :] != after for row in bare]
    rows = [row + after if ends else row for row, ends in zip(opened, ended, strict=True)]
    if before[:1] == [language.start]:
        started = [True] * len(rows)
    _warn_of(
        texts,
        ended,
        "get an end token from the tokenizer",
        "write -2 for the position of their last word",
    )
    unknown = [language.has_unknown(*pair) for pair in zip(texts, bare, strict=True)]
    _warn_of(
        texts,
        unknown,
        "hold text outside the vocabulary",
        "the model reads the unknown token there, so reword them",
    )
    spaced = [
        text.endswith(" ") and language.encode(text.rstrip(" ")) != tokens
        for text, tokens in zip(texts, bare, strict=True)
    ]
    if any(spaced) and language.joins_spaces:
        advice = "this tokenizer joins a space to the next word, so move it to the answer"
        _warn_of(texts, spaced, "end in a space", advice)
    return Text(rows, started, language)


def _added_around(language: Language, text: str) -> tuple[list[int], list[int]]:
    """The special tokens that a tokenizer puts before and after a text.

    TransformerLens replaces a tokenizer's template with its own, so ask the saved one if it is here.
    """
    tokenizer, of_lens = language.tokenizer, language.adds_start is not None
    folder = getattr(tokenizer, "name_or_path", "")
    if of_lens and folder and Path(folder, "tokenizer.json").is_file():
        tokenizer = _as_saved(tokenizer, folder)
    bare, full = (
        tokenizer.encode(text, add_special_tokens=special, verbose=False)
        for special in (False, True)
    )
    for offset in reversed(range(len(full) - len(bare) + 1)):
        if full[offset : offset + len(bare)] == bare:
            return full[:offset], full[offset + len(bare) :]
    return [], []


@lru_cache(maxsize=4)
def _as_saved(tokenizer: Any, folder: str) -> Any:
    with suppress(OSError, ValueError):
        return type(tokenizer).from_pretrained(folder, local_files_only=True)
    return tokenizer


def _warn_of(texts: Sequence[str], affected: Sequence[bool], what: str, advice: str) -> None:
    if any(affected):
        example = texts[affected.index(True)][-60:]
        message = f"{sum(affected)} of {len(texts)} prompts {what}, such as {example!r}: {advice}"
        warnings.warn(message, MixlensWarning, stacklevel=3)


Pair = tuple[list[Any], list[Any]]
"""The right and the wrong tokens or words."""

_CONTEXT = 4
"""So many of a prompt's last tokens decide which token a word after them is."""


def _plain(value: Any) -> Any:
    """Arrays and columns as lists. Tuples and sets stay, since they tell how answers are meant."""
    value = as_list(value)
    if hasattr(value, "tolist"):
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
    for item in items:
        if type(item) not in (int, str):
            raise MixlensError(f"answers must be integers or words, not {item!r:.60}")
        if isinstance(item, int) and not 0 <= item < 2**62:
            raise MixlensError(
                f"the answer {item} is outside the model's outputs, which count from 0"
            )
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
        return language.decode(last)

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
            advice = (
                "move the space to the answer" if context[-1] == " " else "leave that answer out"
            )
            return (
                f"merges with the end of its prompt, {context!r}, into other tokens, so the model "
                f"never reads it there: {advice}"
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
    most = int(sizes.max())
    require_size("the answers", 2 * len(pairs) * most)
    tokens = torch.tensor([[side + side[:1] * (most - len(side)) for side in p] for p in pairs])
    return tokens.expand(n, -1, -1), (torch.arange(most) < sizes[..., None]).expand(n, -1, -1)
