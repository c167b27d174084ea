"""The contexts and the statistics that `statistics_used` works on, checked against its limits."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Int
from torch import Tensor

from mixlens.errors import MixlensError, require_choice
from mixlens.interp.analyses.statistics_regression import MAX_FEATURES
from mixlens.tasks.capabilities import Believing, Encoded, Summarised
from mixlens.tasks.output import output_of
from mixlens.tasks.statistics import (
    MAX_LAG,
    Contexts,
    Features,
    Statistic,
    generic_statistics,
    joined,
    of_counts,
)
from mixlens.tasks.task import Batch, Task

COMBINED = "combined"
MAX_SYMBOLS = 32
MAX_HISTORY = 2**28
"""The most tokens in all contexts together, at a byte each. Counts of transitions count too."""
_RESERVED = (COMBINED, "nothing", "none of these")
_CHUNK_TOKENS = 2**14

Statistics = Mapping[str, Callable[[Tensor], Any]] | Sequence[str] | None
"""Functions from tokens to features by name, which are added to the task's statistics; or the
names of some of the task's. None is all of the task's."""


def require_few_symbols(n: int) -> None:
    if n > MAX_SYMBOLS:
        raise MixlensError(
            f"there are {n:,} different tokens, past the limit of {MAX_SYMBOLS} up to which counts "
            "of them can be regressed on: use a task with fewer"
        )


def require_few_points(points: int, length: int, n_symbols: int) -> None:
    if (size := points * (length + 8 * n_symbols**2)) > MAX_HISTORY:
        raise MixlensError(
            f"{points:,} contexts of up to {length:,} tokens would hold {size:,} numbers, past the "
            f"limit of {MAX_HISTORY:,}: use fewer sequences, or earlier positions"
        )


def contexts_of(
    task: Task, batch: Batch, rows: Int[Tensor, "point"], positions: Int[Tensor, "point"]
) -> Contexts:
    """The symbols are the task's scored tokens, and then any other token that occurs."""
    n_symbols = n_scored = len(task.scored_tokens)
    lengths = batch.mask.sum(dim=1)
    if batch.tokens.ndim == 3:
        # Real vectors have no symbols to count, so all points are in one group.
        history = torch.zeros(len(rows), 1, dtype=torch.long)
        return Contexts(batch.tokens, lengths, rows, positions, history, 1, n_scored)
    if output_of(task).real:
        raise MixlensError(
            "statistics of discrete tokens explain only probabilities: use decompose"
        )
    if isinstance(task, Encoded):
        symbols = task.decode(batch.tokens.where(batch.mask, task.scored_tokens[0]))
        symbols = F.pad(symbols, (batch.tokens.shape[1] - symbols.shape[1], 0), value=n_symbols)
    else:
        occurring = batch.tokens[batch.mask].unique().tolist()
        alphabet = list(dict.fromkeys([*task.scored_tokens, *occurring]))
        n_symbols = len(alphabet)
        require_few_symbols(n_symbols)
        symbols = torch.full_like(batch.tokens, n_symbols)
        for symbol, token in enumerate(alphabet):
            symbols[batch.tokens == token] = symbol
    require_few_symbols(n_symbols)
    width = max(int(positions.max()) + 1, MAX_LAG + 2)
    require_few_points(len(rows), width, n_symbols)
    windows = F.pad(symbols, (width - 1, 0), value=n_symbols).byte().unfold(1, width, 1)
    history = windows[rows, positions].flip(1)
    return Contexts(batch.tokens, lengths, rows, positions, history, n_symbols, n_scored)


def _real_token(contexts: Contexts) -> Features:
    place = contexts.positions[:, None].float()
    token = contexts.tokens[contexts.rows, contexts.positions].float()
    values = torch.cat([place / contexts.longest, place.log1p(), token], dim=1)
    return Features(values, [torch.zeros(len(contexts), contexts.n_scored)])


def named_statistics(
    task: Task, contexts: Contexts, statistics: Statistics
) -> tuple[dict[str, Statistic], list[str]]:
    """All that must be fitted, each after its parts; and the names to report, the smallest first.

    A plain function ranks just after the largest of "token", "unigram", "successors" and "bigram" that
    has no more features than it; on real tokens, the largest of the task's.
    """
    n_symbols, real = contexts.n_symbols, contexts.tokens.ndim == 3
    # A user's class may have an unrelated attribute of this name.
    supplied = (
        task.statistics() if isinstance(task, Summarised) and callable(task.statistics) else {}
    )
    if not isinstance(supplied, Mapping):
        raise MixlensError("the task's statistics() must map names to functions of the tokens")
    if isinstance(supplied.get("token"), Statistic):
        generic = {}
    elif real:
        generic = {"token": Statistic(_real_token, "only the last token and the position", ())}
    else:
        generic = generic_statistics(n_symbols)
    known = generic | {name: s for name, s in supplied.items() if isinstance(s, Statistic)}
    functions = {name: f for name, f in supplied.items() if not isinstance(f, Statistic)}
    added = dict(statistics) if isinstance(statistics, Mapping) else {}
    given: dict[str, Any] = {}
    for name, function in (*functions.items(), *added.items()):
        if not isinstance(name, str) or not name or name in (*known, *given, *_RESERVED):
            raise MixlensError(f"a statistic can't be called {name!r}: give it a name of its own")
        if not callable(function):
            raise MixlensError(
                f"the statistic {name} must be a function from tokens to features, not {function!r:.60}"
            )
        given[name] = Statistic(partial(_of_function, name, function), name, given=True)
    k, row = contexts.n_scored, contexts.rows[0]
    prompt = contexts.tokens[row, None, : contexts.lengths[row]]
    sizes = {"token": 0, "unigram": k, "successors": 2 * k, "bigram": max(k * k, 2 * k + 1)}
    if real:
        sizes = {name: s.features(contexts[:1]).values.shape[1] for name, s in known.items()}
        sizes["token"] = 0
    ranks = {name: float(index) for index, name in enumerate(known)}
    for name, function in (functions | added).items():
        width = _checked(name, function, prompt).shape[-1]
        ranks[name] = max(ranks[each] for each, size in sizes.items() if size <= width) + 0.5
    known = {name: (known | given)[name] for name in sorted(ranks, key=ranks.__getitem__)}
    if isinstance(task, Believing) and "belief" not in known:
        meaning = "the posterior over the hidden states"
        known["belief"] = Statistic(
            partial(_of_function, "belief", task.belief), meaning, given=True
        )
    if statistics is None or isinstance(statistics, Mapping):
        return known, [*known, COMBINED]
    names = [statistics] if isinstance(statistics, str) else list(statistics)
    for name in names:
        require_choice("a statistic", name, [*known, COMBINED])
    if not (needed := set(names) - {COMBINED}):
        raise MixlensError('there are no statistics: name at least one, such as "unigram"')
    for name in reversed(known):
        if name in needed:
            needed |= {*known[name].includes, known[name].limit or name}
    fitted = {name: statistic for name, statistic in known.items() if name in needed}
    return fitted, [name for name in (*known, COMBINED) if name in names]


def _of_function(name: str, function: Callable[[Tensor], Any], contexts: Contexts) -> Features:
    """A function of the tokens at the points. It gets prompts of equal length, without padding."""
    values = None
    for length in contexts.lengths[contexts.rows].unique().tolist():
        same = (contexts.lengths == length).nonzero()[:, 0]
        for rows in same.split(max(1, _CHUNK_TOKENS // length)):
            output = _checked(name, function, contexts.tokens[rows, :length])
            if values is None:
                values = torch.zeros(len(contexts), output.shape[-1])
            if output.shape[-1] != values.shape[1]:
                raise MixlensError(f"the statistic {name} must always return as many features")
            points = torch.isin(contexts.rows, rows)
            row = torch.searchsorted(rows, contexts.rows[points])
            values[points] = output[row, contexts.positions[points]]
    assert values is not None
    if not values.isfinite().all():
        raise MixlensError(f"the statistic {name} holds NaN or infinity: return finite numbers")
    if contexts.tokens.ndim == 3:
        # A prediction is often linear in the last token, with the statistic as its weights.
        token = contexts.tokens[contexts.rows, contexts.positions].float()
        few = (1 + token.shape[1]) * values.shape[1] <= MAX_FEATURES
        products = [(token[..., None] * values[:, None]).flatten(1)] if few else []
        guesses = [values] if values.shape[1] == contexts.n_scored else []
        return Features(torch.cat([values, *products], dim=1), guesses)
    if values.shape[1] == contexts.n_scored and values.min() >= 0:
        return joined([Features(values), of_counts(values, contexts.n_scored)])
    if values.shape[1] == 1 and len(values.unique()) <= MAX_SYMBOLS:
        # A single number with few values may be a label, whose order means nothing.
        labels = F.one_hot(values[:, 0].unique(return_inverse=True)[1])
        return Features(torch.cat([values, labels], dim=1))
    return Features(values)


def _checked(name: str, function: Callable[[Tensor], Any], tokens: Tensor) -> Tensor:
    with torch.no_grad():
        output = function(tokens.clone())
    output = torch.as_tensor(output) if hasattr(output, "__array__") else output
    if not isinstance(output, Tensor) or output.shape[:2] != tokens.shape[:2]:
        returned = list(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise MixlensError(
            f"the statistic {name} must map tokens {list(tokens.shape)} to features "
            f"[batch, pos, feature], but it returned {returned}"
        )
    output = output.reshape(*tokens.shape[:2], -1)
    if not 0 < output.shape[-1] <= MAX_FEATURES:
        raise MixlensError(
            f"the statistic {name} has {output.shape[-1]:,} features: give 1 to {MAX_FEATURES}"
        )
    return output.float().cpu()
