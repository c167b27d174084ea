"""Statistics of a context that a predictor may read: counts, windows, lags and longer n-grams."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

MAX_LAG = 32
_MAX_ORDER = 8
_MAX_TABLE = 512
_CHUNK_ELEMENTS = 2**18


@dataclass(frozen=True, eq=False)
class Contexts:
    """Points at which a prediction is made, each with the symbols that came before it.

    Attributes:
        tokens: the prompts, of which point i is position `positions[i]` of row `rows[i]`.
        lengths: the number of real tokens in each prompt.
        history: the symbol at each distance, the last one first; `n_symbols` before the start.
            It is large, and so holds bytes.
        n_symbols: the first `n_scored` symbols are the task's scored tokens, in their order.
    """

    tokens: Int[Tensor, "batch pos"]
    lengths: Int[Tensor, "batch"]
    rows: Int[Tensor, "point"]
    positions: Int[Tensor, "point"]
    history: Int[Tensor, "point distance"]
    n_symbols: int
    n_scored: int

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, points: Tensor | slice) -> "Contexts":
        rows, positions, history = self.rows[points], self.positions[points], self.history[points]
        return replace(self, rows=rows, positions=positions, history=history)

    @property
    def last(self) -> Int[Tensor, "point"]:
        return self.history[:, 0].long()

    def counts(self, weights: Tensor, n: int = 1) -> Float[Tensor, "point *symbols"]:
        """Counts of n-grams, oldest symbol first. `weights[..., d]` is for one that ended d back."""
        base, width = self.n_symbols + 1, min(weights.shape[-1], self.history.shape[1] - n + 1)
        table, size = torch.zeros(len(self), base**n), max(1, _CHUNK_ELEMENTS // max(1, width))
        arrays = table, self.history, weights[..., :width].expand(len(self), -1)
        for into, history, amounts in zip(*(x.split(size) for x in arrays), strict=True):
            events = history[:, :width].long()
            for back in range(1, n):
                events.add_(history[:, back : back + width], alpha=base**back)
            into.scatter_add_(1, events, amounts.float())
        return table.view(-1, *[base] * n)[(slice(None), *[slice(-1)] * n)]

    def successors(self, distances: Sequence[int]) -> Float[Tensor, "point symbol"]:
        """Counts of what came next, wherever the symbols at these distances were as they are now."""
        width = self.history.shape[1] - max(distances) - 1
        same = torch.ones(len(self), width, dtype=torch.bool)
        for distance in distances:
            now = self.history[:, distance, None]
            same &= now < self.n_symbols
            same &= self.history[:, distance + 1 : distance + 1 + width] == now
        return self.counts(same)

    @cached_property
    def longest(self) -> int:
        return int(self.positions.max()) + 1


@dataclass(frozen=True, eq=False)
class Features:
    """A statistic, written out for a regression.

    Attributes:
        values: any numbers that are functions of the statistic.
        guesses: predictions made from the statistic alone, such as normalised counts.
        counts: for a statistic that counts, the symbols and then the transitions that it knows.
    """

    values: Float[Tensor, "point feature"]
    guesses: Sequence[Float[Tensor, "point scored"]] = ()
    counts: tuple[Float[Tensor, "point symbol"], Float[Tensor, "point from to"] | None] | None = (
        None
    )


@dataclass(frozen=True, eq=False)
class Statistic:
    """Something that a predictor may read, beside the last token and the position.

    Attributes:
        features: from contexts, and from the parameter if there is one.
        meaning: in words, where `{}` stands for the parameter.
        includes: the names of smaller statistics that are part of this one.
        parameters: from the contexts to the values to search, such as the sizes of a window.
        limit: the name of the statistic that this one becomes when its parameter is infinite.
        given: whether it is a plain function of the tokens, written by a user or a task.
    """

    features: Callable[..., Features]
    meaning: str
    includes: tuple[str, ...] = ("token",)
    parameters: Callable[[Contexts], Sequence[float]] | None = None
    limit: str | None = None
    given: bool = False


@dataclass(frozen=True, eq=False)
class Pool:
    """A task's components as first-order chains, from which Bayes' rule makes guesses."""

    matrices: Float[Tensor, "component from to"]
    stationary: Float[Tensor, "component symbol"]
    start: Float[Tensor, "component symbol"]
    prior: Float[Tensor, "component"]

    @classmethod
    def of_draws(
        cls, distributions: Float[Tensor, "component symbol"], prior: Float[Tensor, "component"]
    ) -> "Pool":
        """Independent draws are a chain whose rows are all the same."""
        matrices = distributions[:, None].expand(-1, distributions.shape[1], -1)
        return cls(matrices, distributions, distributions, prior)

    @cached_property
    def _logs(self) -> list[Float[Tensor, "*event component"]]:
        """The evidence of a first symbol, of any other and of a transition, and the prior, over 8."""
        tables = self.start.T, self.stationary.T, self.matrices.flatten(1).T, self.prior
        return [table.clamp(min=1e-30).log().float().contiguous() / 8 for table in tables]

    def guesses(
        self, last: Int[Tensor, "point"], singles: Tensor, transitions: Tensor | None, whole: bool
    ) -> list[Float[Tensor, "point symbol"]]:
        """The posterior predictive at the temperatures 8, 4, 2 and 1.

        Symbols that no known transition led to count by their stationary probability, or where
        the transitions are the `whole` context's, by their probability of coming first.
        """
        n, k = self.stationary.shape
        start, stationary, moves, log_prior = self._logs
        counts, table = singles[:, :k], start if whole else stationary
        if transitions is not None:
            known = transitions[:, :k, :k]
            counts = counts - known.sum(dim=1)
        out = torch.full((4, len(last), k), 1 / k)
        for symbol, rows in enumerate(self.matrices.float().clamp(min=1e-9).unbind(dim=1)):
            for points in (last == symbol).nonzero()[:, 0].split(max(1, _CHUNK_ELEMENTS // n)):
                logs = torch.addmm(log_prior, counts[points], table)
                if transitions is not None:
                    logs.addmm_(known[points].flatten(1), moves)
                weights = logs.new_empty(4, *logs.shape)
                torch.exp(logs.sub_(logs.amax(dim=1, keepdim=True)).clamp_(min=-8), out=weights[0])
                for index in range(1, 4):
                    torch.square(weights[index - 1], out=weights[index])
                out[:, points] = weights @ rows
        return list(out / out.sum(dim=-1, keepdim=True))


def _shares(counts: Tensor, pseudocount: float = 0.5) -> Tensor:
    return (counts + pseudocount) / (counts + pseudocount).sum(dim=-1, keepdim=True)


def of_counts(counts: Float[Tensor, "point symbol"], n_scored: int) -> Features:
    """Counts of candidates for the next symbol: smoothed, nearly unsmoothed, and sharpened."""
    shares, scored = _shares(counts), counts[:, :n_scored]
    smoothed = _shares(scored, 1.0)
    sharpened = [_shares((smoothed / smoothed.amax(1, True)) ** power, 0) for power in (3, 24)]
    values = torch.cat([shares, shares.log(), counts.sum(dim=1, keepdim=True).log1p()], dim=1)
    return Features(values, [smoothed, _shares(scored, 0.05), *sharpened])


def joined(parts: Sequence[Features]) -> Features:
    """All the values and guesses, with the counts of the last part."""
    values = torch.cat([part.values for part in parts], dim=1)
    return Features(values, [guess for part in parts for guess in part.guesses], parts[-1].counts)


def _token(contexts: Contexts) -> Features:
    place = contexts.positions[:, None].float()
    values = torch.cat([place / contexts.longest, place.log1p()], dim=1)
    return Features(values, [_one_hot(contexts, 0)[:, : contexts.n_scored]])


def _state(contexts: Contexts, order: int) -> Features:
    """What a chain of this order knows without counting."""
    whole = Features(_one_hot(contexts, *range(order)))
    return joined([_token(contexts), _last_tokens(contexts, order), whole])


def _one_hot(contexts: Contexts, *distances: int) -> Float[Tensor, "point combination"]:
    """Which combination of symbols stands at these distances; none, before the start."""
    k, symbols = contexts.n_symbols, contexts.history[:, distances].long()
    index = symbols.clamp(max=k - 1) @ k ** torch.arange(len(distances))
    return F.one_hot(index, k ** len(distances)).float() * (symbols < k).all(dim=1, keepdim=True)


def _window(size: float, distances: int) -> Float[Tensor, "distance"]:
    return torch.ones(int(min(size, distances)))


def _decay(half_life: float, distances: int) -> Float[Tensor, "distance"]:
    return 0.5 ** (torch.arange(int(min(16 * half_life, distances))) / half_life)


def _counted(
    level: str,
    pool: Pool | None,
    weigh: Callable[[float, int], Tensor] | None,
    contexts: Contexts,
    parameter: float = math.inf,
) -> Features:
    """Unigram, successor or bigram counts, each event weighted by its distance.

    Without `weigh` the smaller levels are statistics of their own, and are left out here.
    """
    weights = (weigh or _window)(parameter, contexts.history.shape[1])
    singles, known, last = contexts.counts(weights), None, contexts.last
    parts = [of_counts(singles, contexts.n_scored)] if weigh or level == "unigram" else []
    if level != "unigram":
        known = contexts.counts(weights, 2)
        current = _one_hot(contexts, 0)[..., None]
        if weigh or level == "successors":
            parts.append(of_counts((known * current).sum(dim=1), contexts.n_scored))
        if level == "successors":
            known = known * current
        else:
            # What no transition led to is the first symbol, which the counts determine.
            first = singles - known.sum(dim=1)
            parts.append(Features(torch.cat([_shares(known).flatten(1).sqrt(), first], dim=1)))
    guesses = pool.guesses(last, singles, known, level == "bigram") if pool else []
    return joined([*parts, Features(singles[:, :0], guesses, (singles, known))])


def _lagged_token(contexts: Contexts, lag: int) -> Features:
    lagged = _one_hot(contexts, lag)
    pairs = [_one_hot(contexts, 0, lag)] if contexts.n_symbols**2 <= _MAX_TABLE else []
    return Features(torch.cat([lagged, *pairs], dim=1), [lagged[:, : contexts.n_scored]])


def _last_tokens(contexts: Contexts, n: int) -> Features:
    each = [_one_hot(contexts, distance) for distance in range(1, n)]
    table = [_one_hot(contexts, *range(1, n))] if contexts.n_symbols**n <= _MAX_TABLE else []
    guesses = [symbol[:, : contexts.n_scored] for symbol in each]
    return Features(torch.cat([*each, *table], dim=1), guesses)


def _lagged_successors(contexts: Contexts, lag: int) -> Features:
    own = of_counts(contexts.successors([lag]), contexts.n_scored)
    return replace(own, values=torch.cat([own.values, _one_hot(contexts, lag)], dim=1))


def _ngram_successors(contexts: Contexts, n: int) -> Features:
    counts = contexts.successors(range(n - 1))
    own = of_counts(counts, contexts.n_scored)
    return replace(own, values=torch.cat([own.values, _one_hot(contexts, 1)], dim=1))


def _ngrams(contexts: Contexts, n: int) -> Features:
    if contexts.n_symbols**n > _MAX_TABLE:  # too many to regress on, so the task adds guesses
        return Features(torch.zeros(len(contexts), 0))
    counts = contexts.counts(torch.ones(contexts.history.shape[1]), n)
    return Features(_shares(counts).flatten(1).sqrt())


def _half_lives(contexts: Contexts) -> list[float]:
    return [2 ** (step / 8) for step in range(-4, int(8 * math.log2(2 * contexts.longest)))]


def _lags(contexts: Contexts) -> range:
    return range(1, min(MAX_LAG + 1, contexts.longest))


def ngram_name(n: int) -> str:
    return ("unigram", "bigram", "trigram")[n - 1] if n <= 3 else f"{n}-gram"


def generic_statistics(
    n_symbols: int, pool: Pool | None = None, *, order: int = 1
) -> dict[str, Statistic]:
    """The statistics of any sequence of symbols, the smallest first.

    Each comes with the last `order` symbols, and the counts of n-grams go up to n = `order` + 1.
    """

    def counting(level: str, counted: str, smaller: str) -> dict[str, Statistic]:
        counted_by = partial(_counted, level, pool)
        return {
            level: Statistic(partial(counted_by, None), counted, (smaller,)),
            f"windowed {level}": Statistic(
                partial(counted_by, _window),
                f"{counted}, among the last {{}} tokens",
                parameters=lambda contexts: range(2, contexts.longest),
                limit=level,
            ),
            f"recency-weighted {level}": Statistic(
                partial(counted_by, _decay),
                f"{counted}, fading with a half-life of {{}} tokens",
                parameters=_half_lives,
                limit=level,
            ),
        }

    unigrams = counting("unigram", "how often each token occurred", "token")
    statistics = {
        "token": Statistic(_token, "no more than the last token and the position", ()),
        "unigram": unigrams.pop("unigram"),
        "lagged token": Statistic(_lagged_token, "the token {} before the last", parameters=_lags),
        **unigrams,
        "last tokens": Statistic(
            _last_tokens, "the last {} tokens", parameters=lambda _: range(3, _MAX_ORDER + 1)
        ),
        **counting("successors", "the counts of what followed the last token", "unigram"),
        "lagged successors": Statistic(
            _lagged_successors,
            "the counts of what followed the token {} before the last, at the same lag",
            ("successors",),
            _lags,
        ),
        **counting("bigram", "the counts of all transitions", "successors"),
    }
    if order > 1:
        meaning = f"no more than the last {order} tokens and the position"
        statistics["token"] = Statistic(partial(_state, order=order), meaning, ())
    successors, longest = "successors", max(3, order + 1)
    for n in range(3, longest + 1):
        name, shorter = ngram_name(n), successors
        statistics[successors := f"{name} successors"] = Statistic(
            partial(_ngram_successors, n=n),
            f"the counts of what followed the last {'two' if n == 3 else n - 1} tokens",
            (shorter,),
        )
        if order > 1 or n_symbols**n <= _MAX_TABLE:
            statistics[name] = Statistic(
                partial(_ngrams, n=n), f"the counts of all {name}s", (ngram_name(n - 1), successors)
            )
    statistics["n-gram successors"] = Statistic(
        _ngram_successors,
        "the counts of the {}-grams that continue the last tokens",
        (successors,),
        lambda _: range(longest + 1, _MAX_ORDER + 1),
    )
    return statistics
