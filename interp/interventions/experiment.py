"""Running many knockouts of one model, and the data that their stand-ins come from."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mixlens.errors import MixlensError, require_integer
from mixlens.interp.inputs.batches import as_batch, tokenised
from mixlens.interp.inputs.options import DRAWS
from mixlens.interp.inputs.parts import Part
from mixlens.interp.inputs.positions import Positions
from mixlens.interp.interventions.replacements import (
    RANDOM,
    Replacements,
    acting_positions,
    replace_parts,
)
from mixlens.interp.lifting.lift import task_or_default
from mixlens.interp.predictors.calling import Caller, Chunk
from mixlens.interp.predictors.metrics import Scoring
from mixlens.models.forward.sites import Trace
from mixlens.tasks.counterfactuals import counterfactuals
from mixlens.tasks.task import Batch, Task, require_size


@dataclass(frozen=True)
class Knockouts:
    """Many knockouts of one model. Each reuses the intact pass up to the first layer it touches."""

    caller: Caller
    sets: Sequence[frozenset[Part]]
    replacements: Replacements
    at: Positions = None
    draws: int = 1

    @classmethod
    def of(
        cls,
        caller: Caller,
        sets: Sequence[frozenset[Part]],
        ablation: str,
        reference: Batch | None,
        *,
        at: Positions = None,
        draws: int = DRAWS,
        seed: int = 0,
    ) -> "Knockouts":
        require_integer("draws", draws, 1)
        sites = [part.site for parts in sets for part in parts]
        replacements = Replacements(caller, ablation, reference, sites, seed)
        return cls(caller, sets, replacements, at, draws if ablation in RANDOM else 1)

    def run(
        self, batch: Batch, chosen: Bool[Tensor, "batch pos"], batch_size: int | None = None
    ) -> Iterator[tuple[Chunk, Tensor, Iterator[tuple[int, int, Tensor]]]]:
        """Each chunk, its intact logits, and then (draw, index of the set, logits) one by one."""
        for chunk in self.caller.chunks(batch, chosen, batch_size):
            trace: Trace = {}
            intact = self.caller(chunk, trace=trace)
            yield chunk, intact, self._edited(chunk, intact, trace)

    def _edited(
        self, chunk: Chunk, intact: Tensor, trace: Trace
    ) -> Iterator[tuple[int, int, Tensor]]:
        where = acting_positions(self.at, chunk)
        for draw in range(self.draws):
            values = self.replacements.values(chunk, draw)
            for index, parts in enumerate(self.sets):
                edits = replace_parts(parts, values, where)
                yield draw, index, self.caller(chunk, edits, trace) if edits else intact

    def sums(
        self, batch: Batch, metric: Scoring, batch_size: int | None = None
    ) -> tuple[Float[Tensor, "batch"], Float[Tensor, "batch set"]]:
        """The metric summed over each prompt's positions: intact, and its change in each set."""
        require_size("the effects on each prompt", 2 * len(batch) * len(self.sets))
        before = torch.zeros(len(batch), dtype=torch.float64)
        change = torch.zeros(len(self.sets), len(batch), dtype=torch.float64)
        for chunk, intact, edited in self.run(batch, metric.chosen, batch_size):
            score, rows = metric.for_chunk(chunk, intact), chunk.places()[0]
            baseline = score(intact).double()
            before.index_add_(0, rows, baseline)
            for _, index, logits in edited:
                change[index].index_add_(0, rows, score(logits) - baseline, alpha=1 / self.draws)
        return before, change.T


def tokenised_reference(ablation: str, reference: Any, model: Any) -> Any:
    """Text as tokens, unless it names one of the task's kinds of counterfactual."""
    named = ablation == "counterfactual" and isinstance(reference, str)
    return reference if named else tokenised(reference, model)


def reference_batch(
    ablation: str, reference: Any, batch: Batch, task: Task | None, **options: Any
) -> Batch:
    """The data that means and donors come from. `options` are those of `as_batch`."""
    if ablation != "counterfactual":
        return batch if reference is None else as_batch(reference, **options)
    if reference is None or isinstance(reference, str):
        task = task_or_default(None, task, "the counterfactual prompts as reference, or a task")
        return counterfactuals(task, batch, reference or "component", seed=options["seed"])
    others = as_batch(reference, **options)
    if not torch.equal(others.mask.sum(dim=1), batch.mask.sum(dim=1)):
        raise MixlensError(
            f"the counterfactuals have the shape {list(others.tokens.shape)} and the prompts "
            f"{list(batch.tokens.shape)}: give each prompt one of its own length"
        )
    return others
