"""Counting completions: how compositional a scenario is, and how often guessing succeeds."""

import itertools
from collections.abc import Sequence
from fractions import Fraction
from functools import cache

import numpy as np
import scipy.stats

from mixlens.errors import MixlensError
from mixlens.tasks.distributions import Array
from mixlens.tasks.dyck.brackets import BRACKETS, Alphabet, Types

OPENERS = 3
MAX_TEST_TYPES = 8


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
