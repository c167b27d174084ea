"""The moves of a Dyck component, and running components over many strings at once.

The automata take numpy arrays or torch tensors. With numpy a row drops out when its string ends,
which saves most of the work. With torch every row goes on to the last position, so that shapes are
static and a GPU never waits for the host.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import numpy as np
import scipy
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from numpy.typing import NDArray
from torch import Tensor

from mixlens.errors import MixlensError
from mixlens.tasks.dyck.strings import EOS, FIRST, PAD, SOS, Types
from mixlens.tasks.sampling import Array, draw, moved, pick, thresholds

Noise = Literal["none", "uninformative", "informative"]
NOISES: tuple[str, ...] = get_args(Noise)

START, FREE, CLOSING, FORCED = PHASES = range(4)
"""The phases of a string: no bracket yet, room to open one, no such room, and only enough room to
close the component's own open brackets."""

UNINFORMATIVE_RATE = 0.005
PUSH = 0.9
UNSEEN_ACCURACY = 0.9
_MIN_WEIGHT = 0.05
_MAX_NOISE = 0.5

Ints = NDArray[np.int64]
Values: TypeAlias = Any
"""A numpy array or a torch tensor, with an entry for each row."""
Rows = Ints | slice

ALL = slice(None)
_BELIEF_ELEMENTS = 2**23


@dataclass(frozen=True, eq=False)
class Rules:
    """Several components, as pushdown automata.

    Attributes:
        table: `[component, phase, top, token]`, the probability of each next token. `top` is the
            type on top of the stack; the last one is the empty stack.
        own: `[component, type]`, whether a type is the component's own, and so always pushed.
        push: the probability that any other opener is pushed. Above 0, the stack is hidden.
        limit: the most brackets in a string.
    """

    table: Array
    own: NDArray[np.bool_]
    push: float
    limit: int

    @property
    def empty(self) -> int:
        return int(self.own.shape[1])

    @cached_property
    def own_openers(self) -> NDArray[np.bool_]:
        """`[component, token]`: whether a token opens one of the component's own types."""
        openers = np.zeros((len(self.own), self.table.shape[-1]), dtype=bool)
        openers[:, FIRST::2] = self.own
        return openers

    @cached_property
    def thresholds(self) -> Tensor:
        """`table`, made cumulative for drawing."""
        return thresholds(self.table)


def membership(languages: Sequence[Types], d_vocab: int) -> NDArray[np.bool_]:
    return np.array([np.isin(np.arange((d_vocab - FIRST) // 2), types) for types in languages])


def balanced_weights(own: NDArray[np.bool_], prior: Array) -> Array:
    """`[component, type]`: shares of the openers that make all types equally frequent overall.

    Where that would take a type out of a component, it keeps a twentieth of the top weight.
    """
    weights = own.any(axis=0).astype(float)
    for _ in range(200):
        shares: Array = own * weights / (own @ weights)[:, None]
        weights = weights / np.maximum(prior @ shares, 1e-9)
        weights = (weights / weights.max()).clip(min=_MIN_WEIGHT) * own.any(axis=0)
    return shares.round(12)


def build_rules(
    weights: Array,
    *,
    limit: int,
    close: float,
    end: float,
    noise: str = "none",
    rate: float | None = None,
    noisy_types: Types = (),
) -> Rules:
    """Components with these shares of openers. Noise is on the `noisy_types` that they lack."""
    own, (n, k) = weights > 0, weights.shape
    informative = noise == "informative"
    clean = np.zeros((n, len(PHASES), k + 1, FIRST + 2 * k))
    leave = np.zeros((k + 1, FIRST + 2 * k))
    leave[np.arange(k), FIRST + 1 + 2 * np.arange(k)] = leave[k, EOS] = 1
    leaving = np.append(np.full(k, close), end)[:, None]
    clean[:, START, :, FIRST::2] = weights[:, None]
    clean[:, FREE] = leaving * leave + (1 - leaving) * clean[:, START]
    clean[:, CLOSING] = clean[:, FORCED] = leave
    if noise == "none":
        return Rules(clean, own, 0.0, limit)

    push, stray = PUSH if informative else 0.0, np.zeros_like(clean)
    for index in range(n):
        unseen = np.array([kind for kind in noisy_types if not own[index, kind]], dtype=int)
        each = rate or UNINFORMATIVE_RATE
        if informative and rate is None and len(unseen):
            each = _calibrated_rate(limit, close, end) / len(unseen)
        stray[index, : CLOSING if informative else FORCED, :, FIRST + 2 * unseen] = each
        stray[index, :FORCED, :, FIRST + 2 * unseen + 1] = each * (1 - push)
    stray *= 1 - leave  # the closer of the bracket on top is no noise
    if (total := stray.sum(axis=-1, keepdims=True)).max() >= 1:
        raise MixlensError(f"noise_rate leaves no probability for a component's own: lower {each}")
    return Rules(stray + (1 - total) * clean, own, push, limit)


@cache
def _calibrated_rate(limit: int, close: float, end: float) -> float:
    """The probability of an unseen opener at which 90% of strings have no error.

    An error is an opener that isn't pushed, or a wrong closer. The recursion over depths overlooks
    the few moves at which a wrong closer is impossible, so the share is met to about 0.01.
    """
    depth = np.arange(limit + 2)

    def excess_accuracy(rate: float) -> float:
        mass, ended, error = (depth == 0).astype(float), 0.0, (1 - PUSH) * rate
        for count in range(limit + 1):
            spare, rest = limit - count - depth, 1 - rate - error
            leave = np.where(depth > 0, close, end * (count > 0))
            up = mass * np.where(spare >= 2, PUSH * rate + rest * (1 - leave), 0)
            down = mass * np.where(spare >= 2, rest * leave, 1 - error * (spare >= 1))
            ended += down[0]
            mass = np.append(0, up[:-1]) + np.append(down[1:], 0)
        return ended - UNSEEN_ACCURACY

    if excess_accuracy(_MAX_NOISE) > 0:
        return _MAX_NOISE
    return round(float(scipy.optimize.brentq(excess_accuracy, 0, _MAX_NOISE, xtol=1e-8)), 6)


class _Library:
    """numpy or torch, whichever `like` belongs to, and arrays made on its device."""

    def __init__(self, like: Values) -> None:
        self._device = like.device if isinstance(like, Tensor) else None
        self.xp: Any = np if self._device is None else torch
        self._place = {} if self._device is None else {"device": self._device}

    def full(self, shape: tuple[int, ...], value: float, dtype: str = "int64") -> Values:
        return self.xp.full(shape, value, dtype=getattr(self.xp, dtype), **self._place)

    def arange(self, n: int) -> Values:
        return self.xp.arange(n, **self._place)

    def table(self, table: NDArray[Any]) -> Values:
        return table if self._device is None else moved(table, self._device)


class _Stacks:
    """A stack of bracket types for each row."""

    def __init__(self, library: _Library, n: int, most: int, empty: int) -> None:
        dtype = "int16" if library.xp is np else "int64"  # torch's indexing doesn't convert types
        self._entries = library.full((n * (most + 2),), empty, dtype)
        self._bottom = library.arange(n) * (most + 2)
        self.depth, self.top = library.full((n,), 0), library.full((n,), empty)

    def advance(self, rows: Rows, tokens: Values, pushed: Values) -> None:
        """Push the openers that are `pushed`, and pop where a token closes the top."""
        bottom, depth, bracket = self._bottom[rows], self.depth[rows], tokens - FIRST
        # Every token is written above the top, where it counts only if the stack then grows.
        self._entries[bottom + depth + 1] = bracket // 2
        self.depth[rows] = depth = depth + pushed - 1 * (bracket == 2 * self.top[rows] + 1)
        self.top[rows] = self._entries[bottom + depth]


class _Visible:
    """What the prompt determines: the stack of the component's own brackets, and the room left."""

    def __init__(self, library: _Library, rules: Rules, component: Values, most: int) -> None:
        self._rules, self._component, self._xp = rules, component, library.xp
        self._own = library.table(rules.own_openers)
        self.stacks = _Stacks(library, len(component), most, rules.empty)
        self._unseen = library.full((len(component),), 0)
        self._push = library.full((), rules.push, "float64")

    def phase(self, rows: Rows, count: int) -> Values:
        room = self._rules.limit - count - self.stacks.depth[rows]
        opening = self._xp.where(room - self._unseen[rows] >= 2, FREE if count else START, CLOSING)
        return self._xp.where(room > 0, opening, FORCED)

    def advance(self, rows: Rows, tokens: Values) -> Values:
        """Read one token of each row. Returns the probability that it was pushed."""
        component = self._component[rows]
        pushed = self._own[component, tokens]
        self.stacks.advance(rows, tokens, pushed)
        if not self._rules.push:
            return pushed
        # Room is kept for closing the unseen openers, whether or not they were pushed.
        opens = (tokens >= FIRST) & (tokens % 2 == FIRST % 2)
        closes = (tokens > FIRST) & ~opens & ~self._own[component, tokens - 1]
        self._unseen[rows] = (self._unseen[rows] + (opens & ~pushed) - 1 * closes).clip(min=0)
        return self._xp.where(pushed, 1.0, opens * self._push)


class _Beliefs:
    """The exact posterior over a hidden stack, in polynomial time where the stacks are exponential.

    A move depends on the stack through its top alone, so the stack is a Markov chain from the top
    down: `_top[j]` is the probability that the opener at position j is on top, and `_under[k, j]`
    that j lies right under k, if k was pushed. Position 0 stands for the empty stack.
    """

    def __init__(self, library: _Library, n: int, width: int, empty: int) -> None:
        self._xp, self._kinds = library.xp, empty + 1
        self._top = library.full((width, n), 0, "float64")
        self._top[0] += 1
        # numpy reads only the entries that were written, and clearing them all is slow.
        shape, dense = (width, n, width), library.xp is torch
        self._under = library.full(shape, 0, "float64") if dense else np.empty(shape)
        self._closer = library.full((width, n), -1)
        # Where each position's type lies in an array [row, type].
        self._cell = library.full((width, n), empty) + self._kinds * library.arange(n)

    def tops(self, n: int, t: int) -> Values:
        """`[row, type]` of the first `n` rows, after position t."""
        cells, weights = self._cell[: t + 1, :n].ravel(), self._top[: t + 1, :n].ravel()
        if self._xp is torch:  # its bincount waits for the device
            return weights.new_zeros(n * self._kinds).index_add_(0, cells, weights).view(n, -1)
        return np.bincount(cells, weights, n * self._kinds).reshape(n, self._kinds).astype(float)

    def advance(self, t: int, tokens: Values, given_top: Values, push: Values) -> None:
        """Read the first rows' tokens at t, whose probability under each top is `given_top`."""
        n, opened = len(tokens), push > 0
        impossible = (total := (given_top * self.tops(n, t - 1)).sum(axis=1, keepdims=True)) == 0
        top = self._top[:t, :n]
        top *= ((given_top + impossible) / (total + impossible)).take(self._cell[:t, :n])
        written = ALL if self._xp is torch else np.flatnonzero(push)
        self._under[t, written, :t] = top[:, written].T
        if self._xp is np:
            self._under[t, written, t:] = 0
        self._top[t, :n] = push
        self._closer[t, :n] = self._xp.where(opened, tokens + 1, -1)
        self._cell[t, :n] += opened * ((tokens - FIRST) // 2 - (self._kinds - 1))
        self._pop(top, (self._closer[:t, :n] == tokens) & (top > 0), 1 - push)

    def _pop(self, top: Values, closed: Values, kept: Values) -> None:
        """Pass each `closed` opener's probability to what lay under it, and scale the rest."""
        t = len(top)
        if self._xp is torch:
            uncovered = (top * closed).T[:, None] @ self._under[:t, :, :t].transpose(0, 1)
            top.mul_(~closed * kept).add_(uncovered[:, 0].T)
            return
        rows, places = closed.T.nonzero()
        uncovered = self._under[places, rows, :t] * top[places, rows, None]
        top[places, rows] = 0
        top *= kept
        firsts = np.flatnonzero(np.diff(rows, prepend=-1))
        top[:, rows[firsts]] += np.add.reduceat(uncovered, firsts).T


class Reader:
    """Strings of up to `width` tokens, read one position at a time from just after SOS.

    Rows may drop out, but where the stack is hidden only the last ones.
    """

    def __init__(self, rules: Rules, component: Values, width: int) -> None:
        library, n = _Library(component), len(component)
        self._table, self._xp = library.table(rules.table), library.xp
        self._component, self.count = component, 0
        self._visible = _Visible(library, rules, component, width)
        self._beliefs = _Beliefs(library, n, width, rules.empty) if rules.push else None

    def following(self, rows: Rows) -> Values:
        """`[row, token]`: the probability of the next token."""
        which, phase = self._component[rows], self._visible.phase(rows, self.count)
        known = self._table[which, phase, self._visible.stacks.top[rows]]
        if self._beliefs is None:
            return known
        tops = self._beliefs.tops(len(which), self.count)
        blend = self._xp.einsum("rk,rkv->rv", tops, self._table[which, phase])
        return self._xp.where((phase == FORCED)[:, None], known, blend)

    def advance(self, rows: Rows, tokens: Values) -> None:
        if self._beliefs is None:
            self._visible.advance(rows, tokens)
        else:
            phase = self._visible.phase(rows, self.count)
            given_top = self._table[self._component[rows], phase, :, tokens]
            push = self._visible.advance(rows, tokens)
            self._beliefs.advance(self.count + 1, tokens, given_top, push)
        self.count += 1


class _Writer:
    """Strings being drawn. Unlike a reader, it knows the hidden stack."""

    def __init__(self, rules: Rules, component: Values) -> None:
        library, n = _Library(component), len(component)
        self._component, self._xp = component, library.xp
        self._visible = _Visible(library, rules, component, rules.limit)
        self._hidden = _Stacks(library, n, rules.limit, rules.empty) if rules.push else None

    def situation(self, rows: Rows, count: int) -> tuple[Values, Values, Values]:
        """Where the next token's probabilities are in the rules' table."""
        phase, top = self._visible.phase(rows, count), self._visible.stacks.top[rows]
        if self._hidden is not None:
            top = self._xp.where(phase == FORCED, top, self._hidden.top[rows])
        return self._component[rows], phase, top

    def advance(self, rows: Rows, tokens: Values, uniforms: Values) -> None:
        """`uniforms` decide which openers a hidden stack takes."""
        push = self._visible.advance(rows, tokens)
        if self._hidden is not None:
            self._hidden.advance(rows, tokens, uniforms < push)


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


def read_on_device(
    rules: Rules, component: Int[Tensor, "row"], tokens: Int[Tensor, "row pos"]
) -> tuple[Float[Tensor, "row pos token"], Float[Tensor, "row pos"]]:
    """The arrays of `read`, where an impossible token is skipped."""
    reader = Reader(rules, component, tokens.shape[1])
    columns = [reader.following(ALL)]
    for token in tokens.T.contiguous()[1:]:
        reader.advance(ALL, token)
        columns.append(reader.following(ALL))
    following = torch.stack(columns, dim=1)
    ended = ((tokens == EOS) | (tokens == PAD)).cumsum(dim=1) > 0
    steps = following[:, :-1].gather(2, tokens[:, 1:, None])[..., 0].log()
    steps = steps.masked_fill(ended[:, :-1] | (tokens[:, 1:] == PAD), 0)
    return following.float().masked_fill_(ended[..., None], 0), F.pad(steps, (1, 0)).cumsum(dim=1)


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
    writer = _Writer(rules, component)
    for count in range(rules.limit + 1):
        following[rows, count] = moves = rules.table[writer.situation(rows, count)]
        tokens[rows, count + 1] = token = draw(moves, rng)
        rows, token = rows[token != EOS], token[token != EOS]
        if not len(rows):
            break
        writer.advance(rows, token, rng.random(len(rows)) if rules.push else None)
    if rules.push:  # the truth must not depend on the hidden stack
        following = read(rules, component, tokens[:, :-1], stop_if_impossible=True).following
    return tokens, following


def uniforms_needed(rules: Rules) -> int:
    """One for each token, and where the stack is hidden one for whether a bracket is pushed."""
    return rules.limit + 1 + (rules.limit if rules.push else 0)


def generate_on_device(
    rules: Rules, component: Int[Tensor, "row"], uniforms: Float[Tensor, "row uniform"]
) -> Int[Tensor, "row pos"]:
    """The strings of `generate`, as a function of `uniforms_needed` numbers for each."""
    writer, table = _Writer(rules, component), moved(rules.thresholds, uniforms.device)
    columns, by_position = [torch.full_like(component, SOS)], uniforms.T.contiguous()
    for count in range(rules.limit + 1):
        moves = table[writer.situation(ALL, count)]
        columns.append(pick(moves, by_position[count, :, None])[:, 0])
        if count < rules.limit:
            writer.advance(ALL, columns[-1], by_position[-1 - count])
    tokens = torch.stack(columns, dim=1)
    ends = tokens == EOS
    return tokens.masked_fill_(ends.cumsum(dim=1) > ends, PAD)
