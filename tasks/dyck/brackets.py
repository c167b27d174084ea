"""Brackets as text and as tokens: SOS 0, EOS 1, PAD 2, then opener and closer of each type."""

import string
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from jaxtyping import Int
from torch import Tensor

from mixlens.errors import MixlensError
from mixlens.tasks.task import IGNORE, Batch

SOS, EOS, PAD, FIRST = range(4)
BRACKETS = "()[]{}<>" + "".join(letter + letter.upper() for letter in string.ascii_lowercase)
END, STRAY = ".", "?"
# The paper's models have a token for each of ( ) [ ] { }, whichever they are trained on.
_FEWEST_TYPES = 3

Types = tuple[int, ...]
"""Bracket types, by their place in the alphabet."""


def vocabulary_size(types: Iterable[int]) -> int:
    return FIRST + 2 * max(_FEWEST_TYPES, max(types) + 1)


@dataclass(frozen=True)
class Alphabet:
    """Pairs of characters, in the order of their tokens."""

    pairs: str = BRACKETS

    def __post_init__(self) -> None:
        text = self.pairs
        if not isinstance(text, str) or len(text) % 2 or len(set(text)) < max(2, len(text)):
            raise MixlensError(f"brackets must be pairs of distinct characters, not {text!r:.60}")
        if any(char.isspace() or char in (END, STRAY) for char in text):
            raise MixlensError(f"brackets can't hold spaces, {END!r} or {STRAY!r}: choose others")

    def types(self, language: object, name: str) -> Types:
        """The types of a language such as "()[]"."""
        if not isinstance(language, str) or not (tokens := self._tokens(language, name)):
            raise MixlensError(f'{name} is {language!r:.60}: give pairs of brackets, as "()[]"')
        types = [(token - FIRST) // 2 for token in tokens[::2]]
        if tokens != [FIRST + 2 * kind + side for kind in types for side in (0, 1)]:
            raise MixlensError(f'{name} is {language!r:.60}: write whole pairs, as "()[]"')
        if len(set(types)) < len(types):
            raise MixlensError(f"{name} repeats a pair in {language!r:.60}: name each once")
        return tuple(sorted(types))

    def components(self, languages: object) -> list[Types]:
        if isinstance(languages, str) or not isinstance(languages, Sequence) or not languages:
            raise MixlensError(
                f'components must list languages, as ["()[]", "(){{}}"], not {languages!r:.60}'
            )
        parsed = [self.types(text, f"components[{i}]") for i, text in enumerate(languages)]
        for index, types in enumerate(parsed):
            if parsed.index(types) < index:
                raise MixlensError(
                    f"components has {self.name(types)} twice: remove one, or weight it with prior"
                )
        return parsed

    def name(self, types: Iterable[int]) -> str:
        return "".join(self.pairs[2 * kind : 2 * kind + 2] for kind in types)

    def read(self, texts: str | Sequence[str], d_vocab: int) -> Batch:
        """SOS and each text's brackets, padded with PAD. A full stop is EOS."""
        texts = [texts] if isinstance(texts, str) else texts
        if not isinstance(texts, Sequence) or {type(text) for text in texts} != {str}:
            raise MixlensError(f'expected text such as "([{{", or a list of it, not {texts!r:.60}')
        known = Alphabet(self.pairs[: d_vocab - FIRST])
        rows = [
            [SOS, *known._tokens(text.removesuffix(END), "the text"), *[EOS] * text.endswith(END)]
            for text in texts
        ]
        width = max(map(len, rows))
        return padded(torch.tensor([row + [PAD] * (width - len(row)) for row in rows]))

    def write(self, tokens: Sequence[int]) -> str:
        """The text up to the first EOS. A token that is no bracket is a question mark."""
        tokens = list(tokens[1:] if tokens[0] == SOS else tokens)
        tokens = tokens[: tokens.index(EOS) + 1] if EOS in tokens else tokens
        while tokens and tokens[-1] == PAD:
            tokens.pop()
        symbols = {EOS: END, **dict(enumerate(self.pairs, FIRST))}
        return "".join(symbols.get(token, STRAY) for token in tokens)

    def _tokens(self, text: str, name: str) -> list[int]:
        for char in (char for char in text if char not in self.pairs and not char.isspace()):
            shown = self.pairs if len(self.pairs) <= 12 else f"{self.pairs[:12]}…"
            raise MixlensError(f"{name} has the unknown bracket {char!r}: choose from {shown}")
        return [FIRST + self.pairs.index(char) for char in text if not char.isspace()]


def padded(tokens: Int[Tensor, "batch pos"]) -> Batch:
    """Prompts that are filled up with PAD, with the next token as each target."""
    mask = tokens != PAD
    return Batch(tokens, F.pad(tokens.where(mask, IGNORE)[:, 1:], (0, 1), value=IGNORE), mask)
