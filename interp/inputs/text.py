"""Text as the tokens that a model's own tokenizer gives."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mixlens.errors import MixlensError, MixlensWarning, first_line
from mixlens.models.forward.dispatch import backend_for
from mixlens.models.forward.modules.wrapping import (
    Wrapped,
    before_compiling,
    needs_no_wrap,
    tokenizer_of,
    unwrapped,
)
from mixlens.models.lens import is_hooked_transformer
from mixlens.models.runs.series import Series
from mixlens.models.runs.sweep import Sweep
from mixlens.tasks.task import Batch, Task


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
                return replace(series, _applied=()).load(step)  # interventions are slow to apply
    return None


def language_of(source: Any) -> Language:
    """Of a model, perhaps with a knockout applied, or of a series' or a sweep's checkpoint."""
    if (model := last_model(source)) is None and isinstance(source, Series):
        source.load()  # raises the cause
    # A predictor with edits keeps the model itself as `model`.
    model = model if isinstance(model, torch.nn.Module) else getattr(model, "model", model)
    model, causal = before_compiling(model), True
    with suppress(MixlensError):  # a language model may have no attention
        causal = backend_for(model).cfg.attention_dir == "causal"
    has_text = is_hooked_transformer(model) or isinstance(model, Wrapped) or needs_no_wrap(model)
    if (tokenizer := tokenizer_of(model) if has_text else None) is None:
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
    """Prompts that were given as tokens, for a model that has a pad token."""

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
    """Text as a `Text` in the tokens of `source`, and tokens as `Ids` if it has a pad token."""
    data = as_list(data)
    is_array_of_text = getattr(getattr(data, "dtype", None), "kind", "") in ("U", "O")
    texts = [data] if isinstance(data, str) else data.tolist() if is_array_of_text else data
    if not isinstance(texts, list | tuple | np.ndarray | torch.Tensor):
        return data
    if not isinstance(texts, list | tuple) or not any(isinstance(text, str) for text in texts):
        language = language_if(source, data)
        return data if language.pad is None else Ids(data, language)
    if not all(isinstance(text, str) for text in texts):
        raise MixlensError("the prompts mix text and tokens: give one or the other")
    language = language_of(source)
    bare = [language.encode(text) for text in texts]
    before, after = _added_around(language, texts[0])
    if language.adds_start is None:
        language = replace(language, adds_start=len(before) == 1)
    if len(before) == 1:
        language, before = replace(language, start=before[0]), []
    name = "" if language.start is None else language.tokenizer.decode([language.start])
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
        with suppress(OSError, ValueError):
            tokenizer = type(tokenizer).from_pretrained(folder, local_files_only=True)
    bare, full = (
        tokenizer.encode(text, add_special_tokens=special, verbose=False)
        for special in (False, True)
    )
    for offset in reversed(range(len(full) - len(bare) + 1)):
        if full[offset : offset + len(bare)] == bare:
            return full[:offset], full[offset + len(bare) :]
    return [], []


def _warn_of(texts: Sequence[str], affected: Sequence[bool], what: str, advice: str) -> None:
    if any(affected):
        example = texts[affected.index(True)][-60:]
        message = f"{sum(affected)} of {len(texts)} prompts {what}, such as {example!r}: {advice}"
        warnings.warn(message, MixlensWarning, stacklevel=3)
