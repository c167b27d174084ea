"""The causal profile: how much one changed token moves the prediction, by its distance."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
import torch
import xarray as xr
from annotated_types import Ge

from mixlens.errors import MixlensError
from mixlens.interp.analyses.prompts import load_prompts
from mixlens.interp.inputs.batches import Data
from mixlens.interp.inputs.options import DRAWS, Draws, Seed, Sequences, Token
from mixlens.interp.inputs.parts import Parts
from mixlens.interp.interventions.ablated import Ablated
from mixlens.interp.interventions.knockout import KnockoutOptions
from mixlens.interp.interventions.replacements import UnpairedAblation
from mixlens.interp.lifting.declaring import analysis
from mixlens.interp.lifting.lift import Analysis, Source, lift
from mixlens.interp.lifting.notes import with_notes
from mixlens.interp.predictors.calling import Caller
from mixlens.interp.predictors.endpoints import Length, final_probabilities, prompts_of
from mixlens.interp.results.provenance import make_result
from mixlens.seeds import stream
from mixlens.tasks.capabilities import Encoded, symbols_of, tokens_of
from mixlens.tasks.task import Batch, Predictor, Task, require_discrete

N_DISTANCES = 128
N_PROFILED = 64
# Single precision moves a probability by less than this.
_NOTHING = 1e-6


class Profiler:
    """Prompts, and for each distance the same prompts with that one symbol changed."""

    def __init__(self, batch: Batch, task: Task | None, n_distances: int, seed: int) -> None:
        self._batch, self._task, self._seed = batch, task, seed
        self._symbols, self._changeable = symbols_of(task, batch.tokens)
        self._ends = batch.mask.sum(dim=1) - 1 - (batch.tokens.shape[1] - self._symbols.shape[1])
        real = torch.arange(self._symbols.shape[1]) <= self._ends[:, None]
        if task is None:
            self._alphabet = self._symbols[real].unique()
        else:
            scored = torch.tensor(task.scored_tokens).sort().values
            self._alphabet = torch.arange(len(scored)) if isinstance(task, Encoded) else scored
        if len(self._alphabet) < 2 or not (self._changeable & real).any():
            raise MixlensError("the prompts hold a single kind of token: there is none to change")
        longest = int((self._ends - self._changeable.int().argmax(dim=1)).max()) + 1
        spaced = np.geomspace(1, longest, n_distances).round().astype(int) - 1
        self.distances = np.arange(longest) if longest <= n_distances else np.unique(spaced)

    def _changed(self, distance: int) -> tuple[Batch, torch.Tensor]:
        rows, places = torch.arange(len(self._batch)), (self._ends - distance).clamp(min=0)
        counted = (self._ends >= distance) & self._changeable[rows, places]
        size, old = len(self._alphabet), self._symbols[rows, places]
        rng = stream(self._seed, "change", distance)
        shift = torch.from_numpy(rng.integers(1, size, len(rows)))
        new = self._alphabet[(torch.searchsorted(self._alphabet, old) + shift) % size]
        symbols = self._symbols.index_put((rows, places), torch.where(counted, new, old))
        return replace(self._batch, tokens=tokens_of(self._task, symbols)), counted

    def _sums(self, draws: Sequence[Predictor]) -> tuple[torch.Tensor, torch.Tensor]:
        """How far the predictions move, and how many were counted, `[prompt, distance]`."""
        sums = torch.zeros(len(self._batch), len(self.distances), dtype=torch.float64)
        sizes = torch.zeros_like(sums)
        for caller in map(Caller, draws):
            before = final_probabilities(caller, self._batch)
            for index, distance in enumerate(self.distances.tolist()):
                changed, counted = self._changed(distance)
                moved = (final_probabilities(caller, changed) - before).abs().sum(dim=1) / 2
                sums[:, index] += moved * counted
                sizes[:, index] += counted
        return sums, sizes

    def __call__(self, ablated: Ablated) -> xr.Dataset:
        sums, sizes = zip(*map(self._sums, ablated.repeats), strict=True)
        influence = ablated.mean(sums, sizes[0]).mapped(lambda ends: ends.clip(0, 1))
        reach = float((self.distances + 1)[influence.value > _NOTHING].max(initial=0))
        variables = influence.variables("influence", ["distance"])
        variables |= {"reach": reach, "reach_is_lower_bound": reach > self.distances[-1]}
        return xr.Dataset(variables, {"distance": self.distances})


@analysis()
def causal_profile(
    predictor: Source,
    data: Data | None = None,
    *,
    length: Length | None = None,
    knockouts: Parts | None = None,
    ablation: UnpairedAblation = "mean",
    draws: Draws = DRAWS,
    n_distances: Annotated[int, Ge(2)] = N_DISTANCES,
    pad_token: Token | None = None,
    bos: bool | None = None,
    n_sequences: Sequences = N_PROFILED,
    seed: Seed = 0,
) -> xr.Dataset:
    """Change one token to another, and see how far the prediction at the prompt's end moves.

    It needs no Bayesian model. The new token is drawn from the task's symbols, or from the tokens
    that occur in `data`.

    Args:
        length: the length of the prompts drawn from a task; by default its own sequences are used.
        n_distances: the most distances to try. In a longer prompt they are spaced logarithmically.

    Returns:
        `influence[distance]`, the total variation distance, where distance 0 is the last token;
        `reach`, how many tokens back the furthest change with any influence lay, and
        `reach_is_lower_bound` if that was the furthest tried; `beyond_training`, whether the prompts
        are longer than the task's sequences.

    Example:
        >>> bigram = lambda tokens: torch.eye(3)[tokens]  # reads only the last token
        >>> ml.causal_profile(bigram, [[0, 1, 2, 1], [2, 2, 0, 1]])["reach"].item()
        1.0
    """
    over = KnockoutOptions(knockouts, ablation, draws, seed)
    if length is not None and not isinstance(data, Task | None):
        raise MixlensError("length draws new prompts: give a task, or cut yours to length")
    sample = None if length is None else lambda task: prompts_of(task, n_sequences, length, seed)

    def prepare(own: Task | None) -> Analysis:
        batch, settings = load_prompts(
            data,
            predictor,
            own,
            sample,
            n_sequences=n_sequences,
            seed=seed,
            pad_token=pad_token,
            bos=bos,
        )
        require_discrete("causal_profile", batch, "use patch with counterfactual prompts")
        profiler = Profiler(batch, task := batch.task, n_distances, seed)
        beyond = task is not None and batch.tokens.shape[1] > task.length
        shell = make_result("causal_profile", {"beyond_training": beyond}, settings=settings)

        def analyse(model: Any) -> xr.Dataset:
            result, notes = over.each(model, batch, profiler)
            return with_notes(shell.merge(result), notes)

        return analyse

    return lift(predictor, prepare)
