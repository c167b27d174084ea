"""Running Dyck components over many strings at once: to draw them, or to give their likelihood."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mixlens.tasks.brackets import EOS, FIRST, PAD, SOS
from mixlens.tasks.distributions import Array, draw
from mixlens.tasks.dyck_rules import CLOSING, FORCED, FREE, START, Rules

Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]

_BELIEF_ELEMENTS = 2**22


class _Stacks:
    """A stack of bracket types for each row."""

    def __init__(self, n: int, most: int, empty: int) -> None:
        self._entries = np.full((n, most + 2), empty, dtype=np.int16)
        self.depth = np.zeros(n, dtype=np.int64)
        self.top = np.full(n, empty)

    def advance(self, rows: Ints, tokens: Ints, pushed: Flags) -> None:
        """Push the openers that are `pushed`, and pop where a token closes the top."""
        popped = tokens == FIRST + 1 + 2 * self.top[rows]
        self.depth[rows] = depth = self.depth[rows] + pushed - popped
        self._entries[rows[pushed], depth[pushed]] = (tokens[pushed] - FIRST) // 2
        self.top[rows] = self._entries[rows, depth]


class _Visible:
    """What a prompt shows for sure: the component's own brackets, and the room that is left."""

    def __init__(self, rules: Rules, component: Ints, most: int) -> None:
        self._rules, self._component = rules, component
        self._own = np.zeros((len(rules.own), rules.table.shape[-1]), dtype=bool)
        self._own[:, FIRST::2] = rules.own
        self.stacks = _Stacks(len(component), most, rules.empty)
        self._unseen = np.zeros(len(component), dtype=np.int64)

    def phase(self, rows: Ints, count: int) -> Ints:
        room = self._rules.limit - count - self.stacks.depth[rows]
        opening = np.where(room - self._unseen[rows] >= 2, FREE if count else START, CLOSING)
        return np.where(room > 0, opening, FORCED)

    def advance(self, rows: Ints, tokens: Ints) -> Array:
        """Read one token of each row. Returns the probability that it was pushed."""
        component, opens = self._component[rows], (tokens >= FIRST) & (tokens % 2 == FIRST % 2)
        pushed = self._own[component, tokens]
        self.stacks.advance(rows, tokens, pushed)
        if self._rules.push:
            # Room is kept for closing the unseen openers, whether or not they were pushed.
            closes = (tokens > FIRST) & ~opens & ~self._own[component, tokens - 1]
            self._unseen[rows] = (self._unseen[rows] + (opens & ~pushed) - closes).clip(min=0)
        return np.where(pushed, 1.0, opens * self._rules.push)


class _Beliefs:
    """The exact posterior over a hidden stack, in cubic time where the stacks are exponential.

    A move depends on the stack through its top alone, so the stack is a Markov chain from the top
    down: `_top[j]` is the probability that the opener at position j is on top, and `_under[k, j]`
    that j lies right under k, if k was pushed. Position 0 stands for the empty stack.
    """

    def __init__(self, n: int, width: int, empty: int) -> None:
        self._top, self._under = np.zeros((n, width)), np.zeros((n, width, width))
        self._kind, self._empty = np.full((n, width), empty), empty
        self._top[:, 0] = 1

    def tops(self, rows: Ints, t: int) -> Array:
        """`[row, type]` after position t."""
        cells = self._kind[rows, : t + 1] + (self._empty + 1) * np.arange(len(rows))[:, None]
        size = len(rows) * (self._empty + 1)
        sums = np.bincount(cells.ravel(), self._top[rows, : t + 1].ravel(), size)
        return sums.reshape(len(rows), self._empty + 1).astype(float)

    def advance(self, rows: Ints, t: int, tokens: Ints, given_top: Array, push: Array) -> None:
        """Read the tokens at position t, whose probability under each type of top is `given_top`."""
        kind, before = self._kind[rows, :t], self._top[rows, :t]
        top = before * np.take_along_axis(given_top, kind, axis=1)
        total = top.sum(axis=1, keepdims=True)
        top = np.divide(top, total, out=before, where=total > 0)
        opened = push > 0
        self._under[rows[opened], t, :t] = top[opened]
        self._kind[rows[opened], t] = (tokens[opened] - FIRST) // 2
        popped = top * (tokens[:, None] == FIRST + 1 + 2 * kind)
        top = (top - popped) * (1 - push[:, None])
        closed = popped.any(axis=1)
        top[closed] += (popped[closed, None] @ self._under[rows[closed], :t, :t])[:, 0]
        self._top[rows, :t], self._top[rows, t] = top, push


class Reading(NamedTuple):
    """`following[row, pos, token]` is the next token's probability; `likelihood[row, pos]` is
    log p(x₀…xₜ). After EOS or PAD the likelihood stays, and `following` is zero."""

    following: NDArray[np.float32]
    likelihood: Array


def read(rules: Rules, component: Ints, tokens: Ints, *, stop_if_impossible: bool) -> Reading:
    """Each row as its `component` sees it. Unless it stops there, it skips an impossible token."""
    reading = Reading(
        np.zeros((*tokens.shape, rules.table.shape[-1]), dtype=np.float32), np.zeros(tokens.shape)
    )
    ended = (tokens == EOS) | (tokens == PAD)
    lengths = np.where(ended.any(axis=1), ended.argmax(axis=1) + 1, tokens.shape[1])
    order = np.argsort(-lengths, kind="stable") if rules.push else np.arange(len(tokens))
    while len(order):
        width = lengths[order].max()
        size = max(1, _BELIEF_ELEMENTS // width**2) if rules.push else len(order)
        part, order = order[:size], order[size:]
        _read_part(rules, component[part], tokens[part, :width], part, reading, stop_if_impossible)
    np.cumsum(reading.likelihood, axis=1, out=reading.likelihood)
    return reading


def _read_part(
    rules: Rules, component: Ints, tokens: Ints, place: Ints, into: Reading, stop: bool
) -> None:
    (n, width), rows = tokens.shape, np.arange(len(tokens))
    visible = _Visible(rules, component, width)
    beliefs = _Beliefs(n, width, rules.empty) if rules.push else None
    for t in range(width):
        which, phase = component[rows], visible.phase(rows, t)
        following = rules.table[which, phase, visible.stacks.top[rows]]
        if beliefs is not None:
            unsure = phase != FORCED
            tops = beliefs.tops(rows[unsure], t)[:, None]
            following[unsure] = (tops @ rules.table[which[unsure], phase[unsure]])[:, 0]
        into.following[place[rows], t] = following
        if t + 1 == width:
            return
        token = tokens[rows, t + 1]
        probability = np.where(token == PAD, 1, following[np.arange(len(rows)), token])
        with np.errstate(divide="ignore"):
            into.likelihood[place[rows], t + 1] = np.log(probability)
        on = (token != EOS) & (token != PAD) & ((probability > 0) | (not stop))
        rows, token = rows[on], token[on]
        push = visible.advance(rows, token)
        if beliefs is not None:
            beliefs.advance(rows, t + 1, token, rules.table[which[on], phase[on], :, token], push)


def generate(rules: Rules, component: Ints, rng: np.random.Generator) -> Ints:
    """`[row, limit + 2]`: SOS, a string of each row's `component`, EOS, and PAD."""
    n, rows = len(component), np.arange(len(component))
    tokens = np.full((n, rules.limit + 2), PAD)
    tokens[:, 0] = SOS
    visible = _Visible(rules, component, rules.limit)
    hidden = _Stacks(n, rules.limit, rules.empty) if rules.push else None
    for count in range(rules.limit + 1):
        phase, top = visible.phase(rows, count), visible.stacks.top[rows]
        if hidden is not None:
            top = np.where(phase == FORCED, top, hidden.top[rows])
        tokens[rows, count + 1] = token = draw(rules.table[component[rows], phase, top], rng)
        rows, token = rows[token != EOS], token[token != EOS]
        if not len(rows):
            break
        push = visible.advance(rows, token)
        if hidden is not None:
            hidden.advance(rows, token, rng.random(len(rows)) < push)
    return tokens
