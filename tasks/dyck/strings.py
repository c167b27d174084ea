"""Strings of brackets: their tokens, their grammars, and counting their completions."""

import itertools
import string
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cache

import numpy as np
import scipy
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Int
from torch import Tensor

from mixlens.errors import MixlensError
from mixlens.tasks.sampling import Array
from mixlens.tasks.task import IGNORE, Batch

SOS, EOS, PAD, FIRST = range(4)
BRACKETS = "()[]{}<>" + "".join(letter + letter.upper() for letter in string.ascii_lowercase)
END, STRAY = ".", "?"
# The paper's models have a token for each of ( ) [ ] { }, whichever they are trained on.
_FEWEST_TYPES = 3
OPENERS = 3  # the open brackets with which a prompt begins
MAX_TEST_TYPES = 8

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
        rows = [known.encode(text) for text in texts]
        width = max(map(len, rows))
        return padded(torch.tensor([row + [PAD] * (width - len(row)) for row in rows]))

    def encode(self, text: str) -> list[int]:
        tokens = [SOS, *self._tokens(text.removesuffix(END), "the text")]
        return [*tokens, EOS] if text.endswith(END) else tokens

    def write(self, tokens: Sequence[int]) -> str:
        """The text up to the first EOS. A token that is no bracket is a question mark."""
        tokens = list(tokens[1:] if tokens[0] == SOS else tokens)
        tokens = tokens[: tokens.index(EOS) + 1] if EOS in tokens else tokens
        while tokens and tokens[-1] == PAD:
            tokens.pop()
        symbols = {EOS: END, **dict(enumerate(self.pairs, FIRST))}
        return "".join(symbols.get(token, STRAY) for token in tokens)

    def _tokens(self, text: str, name: str) -> list[int]:
        if unknown := [char for char in text if char not in self.pairs and not char.isspace()]:
            shown = self.pairs if len(self.pairs) <= 12 else f"{self.pairs[:12]}…"
            raise MixlensError(
                f"{name} has the unknown bracket {unknown[0]!r}: choose from {shown}"
            )
        return [FIRST + self.pairs.index(char) for char in text if not char.isspace()]


def padded(tokens: Int[Tensor, "batch pos"]) -> Batch:
    """Prompts that are filled up with PAD, with the next token as each target."""
    mask = tokens != PAD
    return Batch(tokens, F.pad(tokens.where(mask, IGNORE)[:, 1:], (0, 1), value=IGNORE), mask)


@dataclass(frozen=True)
class Grammar:
    """Balanced brackets of some types. Not `nested`, each type need only balance by itself."""

    types: Types
    nested: bool = True

    def accepts(
        self, tokens: Int[Tensor, "batch pos"], *, ignore_others: bool = False
    ) -> Bool[Tensor, "batch"]:
        """Whether each row is SOS, a string of the language, and EOS; what follows EOS is ignored.

        With `ignore_others`, brackets of other types are deleted first.
        """
        body = tokens[:, 1:]
        inside = (body == EOS).cumsum(dim=1) == 0
        kind, step = (body - FIRST) // 2, 1 - 2 * ((body - FIRST) % 2)
        own = inside & torch.isin(kind, torch.tensor(self.types))
        legal = (body >= FIRST) if ignore_others else own
        right = (tokens[:, 0] == SOS) & (body == EOS).any(dim=1) & (legal | ~inside).all(dim=1)
        groups = [own] if self.nested else [own & (kind == each) for each in self.types]
        for group in groups:
            right &= _matched(step * group, kind)
        return right

    def hopeless(self, prefixes: Int[Tensor, "batch pos"], room: int) -> Bool[Tensor, "batch"]:
        """Rows that `room` more brackets can't complete, even ignoring other types. May miss some."""
        body, openers = prefixes[:, 1:, None], FIRST + 2 * torch.tensor(self.types)
        depth = ((body == openers).int() - (body == openers + 1).int()).cumsum(dim=1)
        broken = ((depth < 0) | (body < FIRST)).flatten(1).any(dim=1)
        return broken | (depth[:, -1].sum(dim=1) > room)


def _matched(step: Int[Tensor, "batch pos"], kind: Int[Tensor, "batch pos"]) -> Tensor:
    """`step` is 1 at an opener, −1 at a closer and 0 at what doesn't count."""
    depth = step.cumsum(dim=1)
    balanced = (depth >= 0).all(dim=1) & (step.sum(dim=1) == 0)
    # Sorted by level, each opener stands right before its own closer.
    level = (depth + (step < 0)).masked_fill(step == 0, step.shape[1] + 1)
    kinds = kind.masked_fill(step == 0, -1).gather(1, level.argsort(dim=1, stable=True))
    return balanced & (kinds[:, :-1:2] == kinds[:, 1::2]).all(dim=1)


def openings(types: Types) -> list[Types]:
    """Each way in which an OOD prompt can begin: three openers, or more, that cover the types."""
    if len(types) > MAX_TEST_TYPES:
        raise MixlensError(
            f"test has {len(types)} bracket types, and completions are counted for at most "
            f"{MAX_TEST_TYPES}: name a smaller test language"
        )
    if len(types) >= OPENERS:
        return list(itertools.permutations(types))
    return [row for row in itertools.product(types, repeat=OPENERS) if set(row) == set(types)]


def compositionality(
    components: Sequence[str],
    test: str,
    *,
    nested: bool = True,
    pooled: bool = False,
    brackets: str = BRACKETS,
) -> float:
    """How far the training grammars determine the completion of an OOD prompt, from 0 to 1.

    Of the shortest completions of a prompt that obey every training grammar, it is the share that
    also obey the test grammar, averaged over prompts.

    Args:
        components: the nested training languages, as `["()[]", "(){}"]`.
        test: the bracket types of the test language, as "()[]{}".
        nested: whether the test language is nested.
        pooled: divide the counts summed over prompts, instead of averaging the shares.
        brackets: the characters of the types, in pairs, as in `DyckMixture`.

    Returns:
        The share. It is 1 if the training grammars allow only correct completions.

    Example:
        >>> ml.compositionality(["()[]", "(){}", "[]{}"], "()[]{}")
        1.0
    """
    alphabet = Alphabet(brackets)
    training, types = alphabet.components(components), alphabet.types(test, "test")
    prompts = openings(types)
    if not set(types) <= set().union(*training):
        return 0.0  # no rule asks for that type to be closed, so no shortest completion does

    @cache
    def closings(stack: Types, rules: tuple[Types, ...]) -> int:
        """The orders in which the open brackets can be closed, none across another of its rule."""
        free = [
            place
            for place, kind in enumerate(stack)
            if not any(kind in rule and set(rule) & set(stack[place + 1 :]) for rule in rules)
        ]
        return sum(closings(stack[:at] + stack[at + 1 :], rules) for at in free) if stack else 1

    tested = [types] if nested else [(kind,) for kind in types]
    allowed = [closings(prompt, tuple(training)) for prompt in prompts]
    right = [closings(prompt, (*training, *tested)) for prompt in prompts]
    if pooled:
        return sum(right) / sum(allowed)
    return float(sum(map(Fraction, right, allowed)) / len(prompts))


def chance(types: Types, *, nested: bool, choices: int, most: int) -> float:
    """The probability that tokens drawn uniformly from `choices` complete an OOD prompt correctly,
    with at most `most` brackets and then EOS."""
    prompts, each = openings(types), 1 / choices
    if nested:
        return float(each * _returns(len(prompts[0]), len(types) * each, each, most).sum())
    # Each type is a walk of its own; a string interleaves them in any way.
    shapes = [tuple(sorted(prompt.count(kind) for kind in types)) for prompt in prompts]
    lengths, total = np.arange(most + 1), 0.0
    for shape in set(shapes):
        joint = _returns(shape[0], 0.5, 0.5, most)
        for count, depth in enumerate(shape[1:], 2):
            split = scipy.stats.binom.pmf(lengths, lengths[:, None], 1 / count)
            rest = joint[(lengths[:, None] - lengths).clip(min=0)]
            joint = (split * rest) @ _returns(depth, 0.5, 0.5, most)
        total += shapes.count(shape) * (joint * (2 * len(types) * each) ** lengths).sum()
    return float(each * total / len(prompts))


def _returns(depth: int, up: float, down: float, most: int) -> Array:
    """For 0 to `most` steps, the weight of the walks from `depth` to 0 that never go below 0."""
    weights, at_zero = np.zeros(depth + most + 2), np.empty(most + 1)
    weights[depth] = 1
    for steps in range(most + 1):
        at_zero[steps] = weights[0]
        weights = up * np.append(0, weights[:-1]) + down * np.append(weights[1:], 0)
    return at_zero
