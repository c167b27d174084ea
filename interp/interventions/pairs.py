"""The data of an interchange: prompts, their donors, and what each prompt should then predict."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy
import torch
from jaxtyping import Bool, Float, Int
from numpy.typing import NDArray
from torch import Tensor

from mixlens.errors import MixlensError, require_choice
from mixlens.interp.inputs.batches import as_batch
from mixlens.interp.inputs.positions import Positions, select
from mixlens.interp.inputs.text import Pair, padded
from mixlens.interp.interventions.swap import Mask, require_matched
from mixlens.interp.scoring import normalised, with_target
from mixlens.seeds import derive_seed, stream
from mixlens.tasks.output import Categorical, Output, Predictions
from mixlens.tasks.task import Batch, Task, require_size
from mixlens.tasks.variables import Variable, variables_of

Numbers = NDArray[np.int64]

_DONORS_TO_LEARN = 3
"""For each held-out pair."""
_MOST_PROMPTS_TO_LEARN = 320
_DRAWS_TO_LEARN = 32
_HELD_OUT_SHARE = 0.5
# A KL below this is rounding.
_NOTHING = 1e-5


class Side(NamedTuple):
    """Prompts, the one position of each that predicts, and the positions that are swapped."""

    batch: Batch
    read: Mask
    swapped: Mask

    def rows(self, rows: Any) -> "Side":
        return Side(self.batch[rows], self.read[rows], self.swapped[rows])


@dataclass(frozen=True)
class Pairs:
    """Each prompt has one donor, or several draws of one for learning.

    Attributes:
        partners: the rows of `donors`.
        targets: what a prompt should predict with each of its donors' variables.
        own: what it should predict with its own.
        blind: the best prediction of `targets` that ignores the donor.
        values: the variable in each donor, which is what a probe is fitted to.
        numbers: for each prompt and its first donor, a number that equal prompts share.
        answers: the tokens of the prompt's own answer and of the expected one, and which entries
            aren't padding. Predictions are then over those two. None for a task.
    """

    prompts: Side
    donors: Side
    partners: Int[Tensor, "prompt draw"]
    targets: Float[Tensor, "prompt draw scored"]
    own: Float[Tensor, "prompt scored"]
    blind: Float[Tensor, "prompt scored"]
    values: Float[Tensor, "donor value"]
    numbers: Numbers
    answers: tuple[Int[Tensor, "prompt 2 most"], Bool[Tensor, "prompt 2 most"]] | None = None

    def __len__(self) -> int:
        return len(self.partners)

    @property
    def output(self) -> Output:
        return self.prompts.batch.output if self.answers is None else Categorical()

    def predictions(self, logits: Float[Tensor, "row vocab"], rows: Tensor) -> Predictions:
        """The logits of some prompts, in the form of `targets`."""
        if self.answers is None:
            return normalised(logits, self.prompts.batch)
        tokens, real = (array[rows] for array in self.answers)
        if (highest := int(tokens.max())) >= logits.shape[1]:
            raise MixlensError(
                f"the answer {highest} is outside the model's {logits.shape[1]} outputs"
            )
        chosen = logits.gather(1, tokens.flatten(1)).view(tokens.shape)
        return self.output.normalised(chosen.masked_fill(~real, -torch.inf).logsumexp(dim=2))

    def units(self, fewest: int) -> Numbers:
        """The independent units `[prompt, 2]` that a prompt and its donor belong to.

        Pairs that share a prompt are one unit. If that leaves under `fewest`, each prompt is its own.
        """
        linked = _linked(self.numbers)
        units = (
            linked[self.numbers] if len(set(linked[self.numbers].flat)) >= fewest else self.numbers
        )
        return np.unique(units, return_inverse=True)[1].reshape(units.shape)


class Split(NamedTuple):
    """`learning` is None where the subspace is given. No prompt is in both."""

    learning: Pairs | None
    held_out: Pairs


def _linked(numbers: Numbers) -> Numbers:
    """For each number, its connected component in the graph that has an edge for each pair."""
    size = int(numbers.max()) + 1
    graph = scipy.sparse.coo_array((np.ones(len(numbers)), tuple(numbers.T)), shape=(size, size))
    labels: Numbers = scipy.sparse.csgraph.connected_components(graph, directed=False)[1]
    return labels


def _side(batch: Batch, chosen: Mask, at: Positions) -> Side:
    """The last chosen position of each prompt predicts, and by default is the one that is swapped."""
    read = chosen & (chosen.flip(1).cumsum(dim=1).flip(1) == 1)
    return Side(batch, read, read if at is None else select(at, batch.mask, "at"))


# The variables of a task


def named_variable(task: Task, variable: str | Variable | None) -> tuple[str, Variable]:
    """By default "belief" or else "posterior", where the task has it."""
    if isinstance(variable, Variable):
        return "the variable", variable
    known = variables_of(task)
    if variable is None:
        variable = next(name for name in ("belief", "posterior", "answer") if name in known)
    require_choice("variable", variable, known)
    return variable, known[variable]


def pairs_of_task(
    task: Task,
    variable: Variable,
    *,
    at: Positions,
    positions: Positions,
    n_pairs: int,
    learns: bool,
    seed: int,
) -> Split:
    """Fresh sequences of the task. Where it can, a donor ends in another token than its prompt."""

    def sample(n: int, purpose: str) -> Side:
        batch = as_batch(task, n_sequences=n, seed=derive_seed(seed, purpose))
        chosen = with_target(batch, select(positions, batch.mask))
        side = _side(replace(batch, truth=None), chosen, at)
        return side.rows(chosen.any(dim=1) & side.swapped.any(dim=1))

    prompts, donors = sample(n_pairs, "held-out prompts"), sample(n_pairs, "held-out donors")
    pool = sample(_DONORS_TO_LEARN * n_pairs, "pairs to learn from")
    counts = torch.cat([side.swapped.sum(dim=1) for side in (prompts, donors, pool)])
    require_matched(counts, counts[:1].expand_as(counts))
    paired = partial(_paired, variable, pool, _at_the_ends(variable.value, pool), seed=seed)
    held_out = paired(prompts, donors, 1)
    if not held_out.output.divergence(held_out.targets[:, 0], held_out.blind).mean() > _NOTHING:
        raise MixlensError(
            "the right prediction is the same whichever donor gives this variable, as in a mixture "
            "of one component: choose another variable, or a task with several components"
        )
    to_learn = pool.rows(slice(_MOST_PROMPTS_TO_LEARN))
    return Split(paired(to_learn, pool, _DRAWS_TO_LEARN) if learns else None, held_out)


def _at_the_ends(function: Callable[[Tensor], Any], side: Side, ndim: int = 2) -> Tensor:
    """One of a variable's functions, on each prompt up to the position that predicts."""
    lengths, pieces = side.read.nonzero()[:, 1] + 1, []
    for length in lengths.unique():
        tokens = side.batch.tokens[lengths == length, :length]
        piece = torch.as_tensor(function(tokens)).detach().float().cpu()
        piece = piece.expand(len(tokens), -1, -1) if (ndim, piece.ndim) == (3, 2) else piece
        if piece.ndim != ndim or len(piece) != len(tokens) or not piece.isfinite().all():
            raise MixlensError(
                f"a variable gave an array of the shape {list(piece.shape)} for {len(tokens)} "
                "prompts: its value must be finite numbers [batch, value], and its predictions "
                "[batch, value, scored]"
            )
        pieces.append(piece)
    if len(pieces) == 1:
        return pieces[0]
    return torch.cat(pieces)[lengths.argsort(stable=True).argsort()]


def _paired(
    variable: Variable,
    pool: Side,
    pool_values: Float[Tensor, "pool value"],
    prompts: Side,
    donors: Side,
    draws: int,
    *,
    seed: int,
) -> Pairs:
    """The prediction that ignores the donor has the mean value of the possible donors in `pool`."""
    batch, rng = prompts.batch, stream(seed, "donors", draws)
    n, shape = len(batch), (pool_values.shape[1], len(batch.scored_tokens or ()))
    require_size("the predictions under each value", n * shape[0] * shape[1])
    tables = _at_the_ends(variable.predictions, prompts, ndim=3)
    if tables.shape[1:] != shape:
        raise MixlensError(
            f"the variable has {shape[0]} values and the task scores {shape[1]} outputs, but its "
            f"predictions have the shape {list(tables.shape)}: give [batch, {shape[0]}, {shape[1]}]"
        )
    values = pool_values if donors is pool else _at_the_ends(variable.value, donors)
    partners, means = torch.empty(n, draws, dtype=torch.long), torch.empty(n, shape[0])
    ends = _last_tokens(prompts)
    for end in ends.unique():
        rows = ends == end
        drawn = rng.choice(_unlike(donors, end).numpy(), (int(rows.sum()), draws))
        partners[rows] = torch.from_numpy(drawn)
        means[rows] = pool_values[_unlike(pool, end)].mean(dim=0)

    def predicted(value: Float[Tensor, "prompt value"]) -> Predictions:
        expected = (value[:, None] @ tables)[:, 0]
        if batch.output.real:
            return expected
        if (expected < 0).any() or not ((expected.sum(dim=1) - 1).abs() < 1e-3).all():
            raise MixlensError(
                "a variable's value @ predictions must be probabilities that sum to 1: give neither "
                "as logarithms or counts"
            )
        return expected.log()

    targets = torch.stack([predicted(values[column]) for column in partners.T], dim=1)
    own = predicted(pool_values[:n] if donors is pool else _at_the_ends(variable.value, prompts))
    # A donor's value may be missing from the pool, and must not make the baseline infinitely wrong.
    blind = predicted(means.lerp(values.mean(dim=0), 1 / len(pool_values)))
    used, partners = partners.unique(return_inverse=True)
    numbers = np.stack([np.arange(n), n + partners[:, 0].numpy()], axis=1)
    return Pairs(prompts, donors.rows(used), partners, targets, own, blind, values[used], numbers)


def _last_tokens(side: Side) -> Int[Tensor, "batch"]:
    """Real-valued tokens all count as one, since they never recur."""
    tokens = side.batch.tokens[side.read]
    return torch.zeros(len(tokens), dtype=torch.long) if tokens.is_floating_point() else tokens


def _unlike(side: Side, token: Tensor) -> Int[Tensor, "row"]:
    """The rows that end in another token, or all of them if none does."""
    other = _last_tokens(side) != token
    return (other if other.any() else ~other).nonzero()[:, 0]


# The user's own pairs


def given_pairs(
    prompts: Batch,
    donors: Batch,
    answers: list[Pair],
    chosen: Mask,
    *,
    at: Positions,
    positions: Positions,
    learns: bool,
    seed: int,
) -> Split:
    """`answers` are each prompt's own and the expected one. Rows that aren't `chosen` are left out."""
    if len(donors) != len(prompts):
        raise MixlensError(
            f"there are {len(donors)} donors for {len(prompts)} prompts: give one each"
        )
    if any(set(own) & set(expected) for own, expected in answers):
        raise MixlensError(
            "a prompt's own answer is also the expected one, so its swap would show nothing: give "
            "each prompt a donor that changes its answer"
        )
    sides = _side(prompts, chosen, at), _side(donors, select(positions, donors.mask), at)
    rows = torch.from_numpy(stream(seed, "order of pairs").permutation(len(prompts)))
    rows = rows[chosen.any(dim=1)[rows]]
    require_matched(*(side.swapped[rows].sum(dim=1) for side in sides))
    numbers = _numbered(prompts, donors)
    for row in np.flatnonzero(numbers[:, 0] == numbers[:, 1])[:1]:
        raise MixlensError(f"prompt {row} is its own donor, so nothing is swapped: give it another")
    tokens, real = padded(answers, len(prompts))
    names = [tuple(map(frozenset, pair)) for pair in answers] * (len(prompts) // len(answers))
    labels = {name: i for i, name in enumerate(dict.fromkeys(expected for _, expected in names))}
    if len(labels) < 2:
        raise MixlensError(
            "every pair expects the same answer, which needs no donor: swap in both directions, by "
            "also giving each donor as a prompt"
        )

    def of(rows: Tensor) -> Pairs:
        n, own_names = len(rows), [names[row] for row in rows.tolist()]
        # How often each of a pair's two answers is expected by the other pairs, plus one.
        counts = Counter(expected for _, expected in own_names)
        odds = torch.tensor([[counts[own] + 1.0, counts[expected]] for own, expected in own_names])
        first, second = torch.eye(2).log()
        classes = torch.tensor([labels[expected] for _, expected in own_names])
        return Pairs(
            prompts=sides[0].rows(rows),
            donors=sides[1].rows(rows),
            partners=torch.arange(n)[:, None],
            targets=second.expand(n, 1, 2),
            own=first.expand(n, 2),
            blind=odds.log().log_softmax(dim=1),
            values=(classes[:, None] == classes.unique()).float(),
            numbers=numbers[rows.numpy()],
            answers=(tokens[rows], real[rows]),
        )

    if not learns:
        return Split(None, of(rows))
    held = torch.from_numpy(_held_out(numbers[rows.numpy()], seed))
    to_learn, to_score = rows[~held.any(dim=1)], rows[held.all(dim=1)]
    if min(len(to_learn), len(to_score)) < 2:
        raise MixlensError(
            f"{len(rows)} pairs can't be split into some to learn from and others to score, with no "
            "prompt in both: give more prompts, or a subspace to test"
        )
    return Split(of(to_learn), of(to_score))


def _numbered(*batches: Batch) -> Numbers:
    """`[row, batch]`: a number for each prompt, which equal prompts share."""
    known: dict[bytes, int] = {}
    keys = [
        [row[real].numpy().tobytes() for row, real in zip(batch.tokens, batch.mask, strict=True)]
        for batch in batches
    ]
    return np.array([[known.setdefault(key, len(known)) for key in each] for each in keys]).T


def _held_out(numbers: Numbers, seed: int) -> NDArray[np.bool_]:
    """Which of these prompts are held out. Those that pairs link stay together, if they can."""
    rng, present, linked = stream(seed, "held out"), np.unique(numbers), _linked(numbers)
    shuffled = rng.permutation(present)
    ordered = shuffled[rng.permutation(len(linked))[linked[shuffled]].argsort(kind="stable")]
    return np.isin(numbers, ordered[: round(_HELD_OUT_SHARE * len(ordered))])
