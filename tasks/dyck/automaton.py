"""Running Dyck components over many strings at once: to draw them, or to give their likelihood."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mixlens.tasks.distributions import Array, draw
from mixlens.tasks.dyck.brackets import EOS, FIRST, PAD, SOS
from mixlens.tasks.dyck.rules import CLOSING, FORCED, FREE, START, Rules

Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]

_BELIEF_ELEMENTS = 2**23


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
    """What the prompt determines: the stack of the component's own brackets, and the room left."""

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
    """The exact posterior over a hidden stack, in polynomial time where the stacks are exponential.

    A move depends on the stack through its top alone, so the stack is a Markov chain from the top
    down: `_top[j]` is the probability that the opener at position j is on top, and `_under[k, j]`
    that j lies right under k, if k was pushed. Position 0 stands for the empty stack.
    """

    def __init__(self, n: int, width: int, empty: int) -> None:
        self._top, self._under = np.zeros((width, n)), np.empty((width, n, width))
        self._top[0], self._kinds = 1, empty + 1
        self._closer = np.full((width, n), -1, dtype=np.int32)
        # Where each position's type lies in an array [row, type].
        self._cell = np.tile(self._kinds * np.arange(n) + empty, (width, 1))

    def tops(self, n: int, t: int) -> Array:
        """`[row, type]` of the first `n` rows, after position t."""
        cells, weights = self._cell[: t + 1, :n].ravel(), self._top[: t + 1, :n].ravel()
        return np.bincount(cells, weights, n * self._kinds).reshape(n, self._kinds).astype(float)

    def advance(self, t: int, tokens: Ints, given_top: Array, push: Array) -> None:
        """Read the first rows' tokens at t, whose probability under each top is `given_top`."""
        n, opened = len(tokens), np.flatnonzero(push)
        impossible = (total := (given_top * self.tops(n, t - 1)).sum(axis=1, keepdims=True)) == 0
        top = self._top[:t, :n]
        top *= ((given_top + impossible) / (total + impossible)).take(self._cell[:t, :n])
        self._under[t, opened, :t], self._under[t, opened, t:] = top[:, opened].T, 0
        self._top[t, :n] = push
        self._closer[t, opened] = tokens[opened] + 1
        self._cell[t, opened] = self._kinds * opened + (tokens[opened] - FIRST) // 2
        rows, places = ((self._closer[:t, :n] == tokens) & (top > 0)).T.nonzero()
        uncovered = self._under[places, rows, :t] * top[places, rows, None]
        top[places, rows] = 0
        top *= 1 - push
        firsts = np.flatnonzero(np.diff(rows, prepend=-1))
        top[:, rows[firsts]] += np.add.reduceat(uncovered, firsts).T


class Reader:
    """Strings of up to `width` tokens, read one position at a time from just after SOS.

    Rows may drop out, but where the stack is hidden only the last ones.
    """

    def __init__(self, rules: Rules, component: Ints, width: int) -> None:
        self._rules, self._component, self.count = rules, component, 0
        self._visible = _Visible(rules, component, width)
        self._beliefs = _Beliefs(len(component), width, rules.empty) if rules.push else None

    def following(self, rows: Ints) -> Array:
        """`[row, token]`: the probability of the next token."""
        table, which = self._rules.table, self._component[rows]
        phase = self._visible.phase(rows, self.count)
        known: Array = table[which, phase, self._visible.stacks.top[rows]]
        if self._beliefs is None:
            return known
        tops = self._beliefs.tops(len(rows), self.count)
        blend = np.einsum("rk,rkv->rv", tops, table[which, phase])
        return np.where((phase == FORCED)[:, None], known, blend)

    def advance(self, rows: Ints, tokens: Ints) -> None:
        if self._beliefs is None:
            self._visible.advance(rows, tokens)
        else:
            phase = self._visible.phase(rows, self.count)
            given_top = self._rules.table[self._component[rows], phase, :, tokens]
            push = self._visible.advance(rows, tokens)
            self._beliefs.advance(self.count + 1, tokens, given_top, push)
        self.count += 1


class Reading(NamedTuple):
    """`following[row, pos, token]` is the next token's probability; `likelihood[row, pos]` is
    log p(x₀…xₜ). After EOS or PAD the likelihood stays, and `following` is zero."""

    following: NDArray[np.float32]
    likelihood: Array


def read(rules: Rules, component: Ints, tokens: Ints, *, stop_if_impossible: bool) -> Reading:
    """Each row as its `component` sees it. An impossible token is skipped, or ends the row."""
    following = np.zeros((*tokens.shape, rules.table.shape[-1]), dtype=np.float32)
    reading = Reading(following, np.zeros(tokens.shape))
    ended = (tokens == EOS) | (tokens == PAD)
    lengths = np.where(ended.any(axis=1), ended.argmax(axis=1), tokens.shape[1]) + 1
    # `_Beliefs` needs the unfinished rows to come first, so sort by length and stop none early.
    stop = stop_if_impossible and not rules.push
    order = np.argsort(-lengths, kind="stable") if rules.push else np.arange(len(tokens))
    while len(order):
        width = lengths[order].max()
        size = max(1, _BELIEF_ELEMENTS // width**2) if rules.push else len(order)
        part, order = order[:size], order[size:]
        _read_part(rules, component[part], tokens[part, :width], part, reading, stop)
    np.cumsum(reading.likelihood, axis=1, out=reading.likelihood)
    return reading


def _read_part(
    rules: Rules, component: Ints, tokens: Ints, place: Ints, into: Reading, stop: bool
) -> None:
    rows, reader = np.arange(len(tokens)), Reader(rules, component, tokens.shape[1])
    for t in range(tokens.shape[1]):
        into.following[place[rows], t] = following = reader.following(rows)
        if t + 1 == tokens.shape[1]:
            return
        token = tokens[rows, t + 1]
        into.likelihood[place[rows], t + 1] = step = log_probability(following, token)
        on = (token != EOS) & (token != PAD) & ((step > -np.inf) | (not stop))
        rows = rows[on]
        reader.advance(rows, token[on])


def log_probability(following: Array, tokens: Ints) -> Array:
    """The log-probability of each row's token. Padding has probability 1."""
    with np.errstate(divide="ignore"):
        logs: Array = np.log(np.where(tokens == PAD, 1, following[np.arange(len(tokens)), tokens]))
    return logs


def generate(
    rules: Rules, component: Ints, rng: np.random.Generator
) -> tuple[Ints, NDArray[np.float32]]:
    """`[row, limit + 2]`: SOS, a string of each row's `component`, EOS, and PAD; and the
    `following` of its reading."""
    n, rows = len(component), np.arange(len(component))
    tokens = np.full((n, rules.limit + 2), PAD)
    tokens[:, 0] = SOS
    following = np.zeros((n, rules.limit + 1, rules.table.shape[-1]), dtype=np.float32)
    visible = _Visible(rules, component, rules.limit)
    hidden = _Stacks(n, rules.limit, rules.empty) if rules.push else None
    for count in range(rules.limit + 1):
        phase, top = visible.phase(rows, count), visible.stacks.top[rows]
        if hidden is not None:
            top = np.where(phase == FORCED, top, hidden.top[rows])
        following[rows, count] = moves = rules.table[component[rows], phase, top]
        tokens[rows, count + 1] = token = draw(moves, rng)
        rows, token = rows[token != EOS], token[token != EOS]
        if not len(rows):
            break
        push = visible.advance(rows, token)
        if hidden is not None:
            hidden.advance(rows, token, rng.random(len(rows)) < push)
    if hidden is not None:  # the truth must not depend on the hidden stack
        following = read(rules, component, tokens[:, :-1], stop_if_impossible=True).following
    return tokens, following
