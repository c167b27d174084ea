"""How well a predictor serves each component of a task, sequence by sequence."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from jaxtyping import Float

from mixlens.errors import MixlensError, brief, require_integer
from mixlens.interp.bootstrap import MIN_SEQUENCES
from mixlens.interp.calling import Caller, Chunk
from mixlens.interp.decoding import decode
from mixlens.interp.inputs.batches import scored_by
from mixlens.interp.inputs.positions import Positions, describe, select
from mixlens.interp.interventions.cutting import Removal
from mixlens.interp.interventions.experiment import Experiment
from mixlens.interp.interventions.replacements import FROM_MEANS
from mixlens.interp.scoring import for_kl, kl_against, truth_of
from mixlens.seeds import derive_seed
from mixlens.tasks.capabilities import Grammatical, components_of
from mixlens.tasks.dyck.strings import Grammar
from mixlens.tasks.mixture import BaseMixture
from mixlens.tasks.storage import describe_task
from mixlens.tasks.task import IGNORE, Batch, Predictor, Task, require_sample_size, require_task

N_PROMPTS = 64
# By default, past the first number of tokens each component gets fewer sequences, and past the
# second only some components are scored.
_MANY_TOKENS, _MOST_TOKENS = 3 * 2**18, 2**20
_POOL_TOKENS = 2**17
_FEW_POOLS, _MOST_POOLS = 32, 200
_CHECK_EVERY = 4

Components = Sequence[str | int] | None
"""Some of a task's components, by name or index. None is all."""


def completed(
    predictor: Predictor,
    task: Any,
    prompts: Batch,
    grammars: Sequence[Grammar],
    seed: int,
    longest: int | None = None,
) -> torch.Tensor:
    """Greedy completions of a `Grammatical` task's prompts, of at most `longest` positions and EOS.

    One that can no longer obey any of `grammars` may be left unfinished. `seed` breaks ties.
    """
    longest = longest or task.length

    def lost(strings: torch.Tensor) -> torch.Tensor:
        if strings.shape[1] % _CHECK_EVERY:
            return torch.zeros(len(strings), dtype=torch.bool)
        room = longest - strings.shape[1]
        return torch.stack([grammar.hopeless(strings, room) for grammar in grammars]).all(dim=0)

    most = max(1, longest + 1 - prompts.tokens.shape[1])
    return decode(
        predictor,
        prompts,
        max_new_tokens=most,
        task=task,
        stop=task.stop_token,
        until=lost,
        seed=seed,
    ).tokens


class ComponentScores:
    """A score from 0 to 1 for each component. Call it with the draws of one predictor.

    With "grammar", a sequence is an OOD prompt, and scores 1 for each component whose rules its
    greedy completion obeys. With "kl", each component has `n_sequences` of its own, and a sequence
    scores exp(−KL(truth ‖ predictor)), with KL averaged over `positions`. Without `n_sequences` those
    are cut down to `_MOST_TOKENS`: first to fewer sequences, and then to the likeliest components.

    Attributes:
        names: of the components.
        left_out: how many components were cut.
        longest: the most positions of a completion, under this `ablation`.
        units: for each prompt, the row of the scores that it goes into.
        floor: `[component]`, the score of a predictor that knows nothing.
    """

    def __init__(
        self,
        task: Task,
        *,
        score: str | None = None,
        components: Components = None,
        positions: Positions = None,
        ablation: str | None = None,
        n_sequences: int | None = None,
        seed: int = 0,
    ) -> None:
        self._task: Any = require_task(task)
        self._seed = seed
        fitting, n_sequences = (
            n_sequences is None,
            N_PROMPTS if n_sequences is None else n_sequences,
        )
        require_integer("n_sequences", n_sequences, 2)
        self.score = score or ("grammar" if isinstance(task, Grammatical) else "kl")
        self._n_reference = max(300, n_sequences)
        # A mixture names its components, so too large a job is refused before the reference is drawn.
        sample = task.sample(1) if isinstance(task, BaseMixture) else self.reference
        self._indices, self.names = _chosen(task, sample, components)
        self.left_out = 0
        if self.score == "kl" and fitting:
            room = _MANY_TOKENS // (task.length * len(self.names))
            n_sequences = min(n_sequences, max(MIN_SEQUENCES, room))
            if components is None:
                self._keep_likeliest(max(2, _MOST_TOKENS // (task.length * n_sequences)))
        if self.score == "kl":
            self._batch = _of_each(task, self._indices, self.names, n_sequences, seed)
            chosen = for_kl(self._batch, select(positions, self._batch.mask))
            self._chosen = _with_a_position(chosen, positions)
            self._truth = truth_of(self._batch)
            self.floor = self(
                [lambda tokens: torch.zeros(*tokens.shape[:2], task.d_vocab_out)]
            ).mean(axis=0)
        elif not isinstance(task, Grammatical):
            raise MixlensError('score is "grammar", but this task has no grammars: use "kl"')
        elif positions is not None:
            raise MixlensError('a completion is scored whole: drop positions, or use score "kl"')
        else:
            self._batch = task.prompts(n_sequences, ood=True, seed=seed)
            self.floor = np.zeros(len(self.names))
        # No mean exists past the end of the reference's longest string.
        longest = int(self.reference.mask.sum(dim=1).max())
        self.longest = longest if ablation in FROM_MEANS else task.length
        self.units = torch.arange(len(self._batch)) % n_sequences
        self.settings = {
            "task": describe_task(task),
            "score": self.score,
            "components": self.names,
            "n_sequences": n_sequences,
        }

    @cached_property
    def reference(self) -> Batch:
        """Training sequences, for the means and donors of a knockout."""
        sample: Batch = self._task.sample(
            self._n_reference, seed=derive_seed(self._seed, "reference")
        )
        return sample

    def _keep_likeliest(self, most: int) -> None:
        prior = np.asarray(components_of(self._task, self.reference)[1])[self._indices]
        kept = np.sort(np.argsort(-prior, kind="stable")[:most])
        self.left_out = len(prior) - len(kept)
        self._indices, self.names = [self._indices[i] for i in kept], [self.names[i] for i in kept]

    def __call__(self, predictors: Sequence[Predictor]) -> Float[np.ndarray, "sequence component"]:
        """The scores, averaged over `predictors`. Rows are independent of each other."""
        scores: np.ndarray = np.mean([self._of_one(each) for each in predictors], axis=0)
        return scores

    def under(
        self, experiment: Experiment, removals: Sequence[Removal]
    ) -> Float[np.ndarray, "repeat sequence part component"]:
        """The scores of the intact model and then after each removal, for each of the repeats."""
        repeats = experiment.repeats
        if self.score == "grammar":
            whole = self([experiment.model])
            ablated = [experiment.ablated(removal, self.units).repeats for removal in removals]
            by_repeat = zip(*ablated, strict=True)
            return np.stack([np.stack([whole, *map(self, each)], axis=1) for each in by_repeat])
        # Each ablated pass starts from the intact one, which takes half the time.
        before = torch.zeros(len(self._batch), dtype=torch.float64)
        after = before.new_zeros(len(repeats) * len(removals), len(before))
        for intact, passes in experiment.run(self._batch, self._chosen, removals, repeats):
            rows, score = intact.chunk.rows, self._scorer(intact.chunk)
            before[rows] = score(intact.logits)
            for index, _, logits in passes:
                after[index, rows] += score(logits) / len(experiment.draws)
        scores = torch.stack([torch.cat([before[None], x]) for x in after.chunk(len(repeats))])
        return torch.unflatten(scores, 2, (len(self.names), -1)).permute(0, 3, 1, 2).numpy()

    def _of_one(self, predictor: Predictor) -> np.ndarray:
        if self.score == "kl":
            caller, scores = Caller(predictor), torch.zeros(len(self._batch), dtype=torch.float64)
            for chunk in caller.chunks(self._batch, self._chosen):
                scores[chunk.rows] = self._scorer(chunk)(caller(chunk))
            return scores.view(len(self.names), -1).T.numpy()
        grammars = [self._task.component_grammars[index] for index in self._indices]
        strings = completed(predictor, self._task, self._batch, grammars, self._seed, self.longest)
        obeyed = [grammar.accepts(strings, ignore_others=True) for grammar in grammars]
        return torch.stack(obeyed, dim=1).double().numpy()

    def _scorer(self, chunk: Chunk) -> Callable[[torch.Tensor], Float[torch.Tensor, "row"]]:
        """From a chunk's logits to exp(−KL) for each of its sequences."""
        kl, rows = kl_against(self._batch, chunk.take(self._truth)), chunk.select.nonzero()[:, 0]
        sizes = chunk.select.sum(dim=1).double()

        def score(logits: torch.Tensor) -> torch.Tensor:
            sums = torch.zeros_like(sizes).index_add_(0, rows, kl(logits).double())
            return (-sums / sizes).exp().clamp(max=1)

        return score


def _chosen(task: Task, sample: Batch, wanted: Components) -> tuple[list[int], list[str]]:
    names, prior = components_of(task, sample)
    if wanted is None:
        indices = [index for index in range(len(names)) if prior[index] > 0]
    else:
        items = [wanted] if isinstance(wanted, str | int) else list(wanted)
        known = {str(index): index for index in range(len(names))}
        known |= {name: index for index, name in enumerate(names)}
        for item in items:
            if str(item) not in known:
                raise MixlensError(f"there is no component {item!r}: choose from {brief(names)}")
        indices = list(dict.fromkeys(known[str(item)] for item in items))
    if not indices:
        raise MixlensError("components is empty: name at least one")
    return indices, [names[index] for index in indices]


def _with_a_position(chosen: torch.Tensor, positions: Positions) -> torch.Tensor:
    if not chosen.any(dim=1).all():
        raise MixlensError(
            f'positions {describe(positions)} select nothing in a short sequence: use such as "50%:"'
        )
    return chosen


def _of_each(task: Task, indices: list[int], names: list[str], n: int, seed: int) -> Batch:
    """`n` sequences of each component in turn, picked out of samples of the mixture.

    Where a component is too rare for that, a task that can draws its sequences directly.
    """
    require_sample_size(n * len(indices), task.length, 8 * len(task.scored_tokens))
    size = max(4 * n, _POOL_TOKENS // task.length)
    if isinstance(task, BaseMixture) and task.prior[indices].min() * size * _FEW_POOLS < n:
        own_seed = derive_seed(seed, "components")
        return scored_by(task, task.sample_components(np.repeat(indices, n), seed=own_seed))
    picked: dict[int, list[Batch]] = {index: [] for index in indices}
    for turn in range(_MOST_POOLS):
        pool = task.sample(size, seed=derive_seed(seed, "components", turn))
        for index, parts in picked.items():
            rows = (pool.component == index).nonzero()[: n - sum(map(len, parts)), 0]  # type: ignore[union-attr]
            parts += [pool[rows]] if len(rows) else []
        counts = [sum(map(len, parts)) for parts in picked.values()]
        if min(counts) == n:
            whole = _joined([part for parts in picked.values() for part in parts])
            return scored_by(task, whole)
    raise MixlensError(
        f"{names[int(np.argmin(counts))]} drew {min(counts)} of {_MOST_POOLS * size:,} sequences, "
        f"and {n} are needed: leave it out of components, or lower n_sequences"
    )


def _joined(parts: list[Batch]) -> Batch:
    width = max(part.tokens.shape[1] for part in parts)

    def column(name: str, fill: Any = None) -> torch.Tensor:
        arrays = [getattr(part, name) for part in parts]
        wide = [x[:, torch.arange(width).clamp(max=x.shape[1] - 1)] for x in arrays]
        for array, widened in zip(arrays, wide, strict=True):
            if fill is not None:
                widened[:, array.shape[1] :] = fill
        return torch.cat(wide)

    truth_of(parts[0])  # says so if the task has none
    none = torch.nan if parts[0].output.real else IGNORE
    tokens, targets, mask = column("tokens"), column("targets", none), column("mask", False)
    return Batch(tokens, targets, mask, truth=column("truth"))
