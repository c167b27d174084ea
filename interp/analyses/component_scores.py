"""How well a predictor serves each component of a task, sequence by sequence."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Float

from mixlens.errors import MixlensError, brief, require_integer
from mixlens.interp.decoding import decode
from mixlens.interp.inputs.batches import scored_by
from mixlens.interp.inputs.positions import Positions, describe, select
from mixlens.interp.interventions.replacements import FROM_MEANS
from mixlens.interp.scoring import for_kl, log_probs, truth_of
from mixlens.seeds import derive_seed
from mixlens.tasks.capabilities import Grammatical, components_of
from mixlens.tasks.dyck.strings import Grammar
from mixlens.tasks.storage import describe_task
from mixlens.tasks.task import IGNORE, Batch, Predictor, Task, require_sample_size, require_task

N_PROMPTS = 64
_POOL_TOKENS = 2**17
_MOST_POOLS = 200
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
        predictor, prompts, max_new_tokens=most, stop=task.stop_token, until=lost, seed=seed
    ).tokens


class ComponentScores:
    """A score from 0 to 1 for each component. Call it with the draws of one predictor.

    With "grammar", a sequence is an OOD prompt, and scores 1 for each component whose rules its
    greedy completion obeys. With "kl", each component has `n_sequences` of its own, and a sequence
    scores exp(−KL(truth ‖ predictor)), with KL averaged over `positions`.

    Attributes:
        names: of the components.
        reference: training sequences, for the means and donors of a knockout.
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
        n_sequences: int = N_PROMPTS,
        seed: int = 0,
    ) -> None:
        self._task: Any = require_task(task)
        self._seed = seed
        require_integer("n_sequences", n_sequences, 2)
        self.score = score or ("grammar" if isinstance(task, Grammatical) else "kl")
        self.reference = task.sample(max(300, n_sequences), seed=derive_seed(seed, "reference"))
        # No mean exists past the end of the reference's longest string.
        longest = int(self.reference.mask.sum(dim=1).max())
        self.longest = longest if ablation in FROM_MEANS else task.length
        self._indices, self.names = _chosen(task, self.reference, components)
        if self.score == "kl":
            self._batch = _of_each(task, self._indices, self.names, n_sequences, seed)
            chosen = for_kl(self._batch, select(positions, self._batch.mask))
            self._chosen = _with_a_position(chosen, positions)
            self.floor = self._from_kl(torch.zeros_like(truth_of(self._batch))).mean(axis=0)
        elif not isinstance(task, Grammatical):
            raise MixlensError('score is "grammar", but this task has no grammars: use "kl"')
        elif positions is not None:
            raise MixlensError('a completion is scored whole: drop positions, or use score "kl"')
        else:
            self._batch = task.prompts(n_sequences, ood=True, seed=seed)
            self.floor = np.zeros(len(self.names))
        self.units = torch.arange(len(self._batch)) % n_sequences
        self.settings = {"task": describe_task(task), "score": self.score, "components": self.names}

    def __call__(self, predictors: Sequence[Predictor]) -> Float[np.ndarray, "sequence component"]:
        """The scores, averaged over `predictors`. Rows are independent of each other."""
        scores: np.ndarray = np.mean([self._of_one(each) for each in predictors], axis=0)
        return scores

    def _of_one(self, predictor: Predictor) -> np.ndarray:
        if self.score == "kl":
            return self._from_kl(log_probs(predictor, self._batch, self._chosen))
        grammars = [self._task.component_grammars[index] for index in self._indices]
        strings = completed(predictor, self._task, self._batch, grammars, self._seed, self.longest)
        obeyed = [grammar.accepts(strings, ignore_others=True) for grammar in grammars]
        return torch.stack(obeyed, dim=1).double().numpy()

    def _from_kl(self, logits: torch.Tensor) -> np.ndarray:
        output = self._batch.output
        kl = output.divergence(truth_of(self._batch), output.scaled(logits, torch.ones(())))
        kl = kl.where(self._chosen, 0)
        scores = (-kl.double().sum(dim=1) / self._chosen.sum(dim=1)).exp().clamp(max=1)
        return scores.view(len(self.names), -1).T.numpy()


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
    """`n` sequences of each component in turn, picked out of samples of the mixture."""
    require_sample_size(n * len(indices), task.length, 8 * task.d_vocab_out)
    size, picked = max(4 * n, _POOL_TOKENS // task.length), {index: [] for index in indices}  # type: ignore[var-annotated]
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
