"""The data of a circuit experiment, and its division into discovery and test."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import torch
from jaxtyping import Bool
from torch import Tensor

from mixlens.errors import MixlensError
from mixlens.interp.analyses.mechanisms.decomposition import EPSILON, SPACES, Fit
from mixlens.interp.analyses.mechanisms.outputs import UNIFORM, MechanismData, named_mechanisms
from mixlens.interp.inputs.batches import Data, Tokens, as_batch, describe_data, single_tokens
from mixlens.interp.inputs.options import (
    DRAWS,
    N_SEQUENCES,
    Count,
    Counterfactual,
    Draws,
    Seed,
    Sequences,
    Token,
)
from mixlens.interp.inputs.parts import PartSet, as_text
from mixlens.interp.inputs.positions import Positions, describe
from mixlens.interp.interventions.experiment import reference_batch, tokenised_reference
from mixlens.interp.interventions.replacements import Ablation
from mixlens.interp.lifting.lift import task_or_default
from mixlens.interp.predictors.metrics import Metric, Scoring, scoring
from mixlens.seeds import derive_seed, stream
from mixlens.tasks.task import Batch, Task

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Setup:
    """The options of an ablation experiment."""

    ablation: Ablation = "mean"
    keep: PartSet | Sequence[str] | None = None
    metric: Metric | None = None
    positions: Positions = None
    labels: Tokens | None = None
    answers: Tokens | None = None
    reference: Data | Counterfactual | None = None
    pad_token: Token | None = None
    batch_size: Count | None = None
    draws: Draws = DRAWS
    n_sequences: Sequences = N_SEQUENCES
    seed: Seed = 0

    @classmethod
    def of(cls, model: Any, options: Any) -> "Setup":
        """Checked, and with text turned into the tokens of `model`."""
        self = cls(**options)
        reference = tokenised_reference(self.ablation, self.reference, model)
        keep = self.keep if self.keep is None or self.keep == "mlps" else as_text(self.keep)
        answers = single_tokens(self.answers, model)
        return replace(self, reference=reference, keep=keep, answers=answers)

    def prompts(self, data: Any, own: Task | None, metric: Metric, purpose: str = "") -> "Prompts":
        """`metric` is the default. A task gives another sample for each `purpose`."""
        source = task_or_default(data, own, "data")
        seed = (
            derive_seed(self.seed, purpose) if purpose and isinstance(source, Task) else self.seed
        )
        options: Any = {"n_sequences": self.n_sequences, "seed": seed, "pad_token": self.pad_token}
        batch = as_batch(source, labels=self.labels, positions=self.positions, task=own, **options)
        task = batch.task
        reference = reference_batch(self.ablation, self.reference, batch, task, **options)
        metric = self.metric or (metric if self.answers is None else "logit_diff")
        scored = scoring(metric, batch, self.positions, self.answers)
        return Prompts(self, source, task, batch, reference, scored, seed)

    def separate(self, data: Any, own: Task | None, metric: Metric) -> tuple["Prompts", "Prompts"]:
        """Prompts for discovery, by default scored by KL, and others for testing.

        A task gives two samples. Given prompts are halved, with all copies of one on the same side.
        """
        found, tested = (
            self.prompts(data, own, "kl", "discovery"),
            self.prompts(data, own, metric, "test"),
        )
        if isinstance(found.source, Task):
            return found, tested
        kinds = _distinct(found.batch)
        order = torch.from_numpy(stream(self.seed, "halves").permutation(int(kinds.max()) + 1))
        first = order[kinds] % 2 == 0
        return found.only(first), tested.only(~first)


def _distinct(batch: Batch) -> Tensor:
    """A number for each prompt, which equal prompts share."""
    kinds: Tensor = batch.tokens.where(batch.mask, -1).unique(dim=0, return_inverse=True)[1]
    return kinds


@dataclass(frozen=True)
class Prompts:
    """All of an experiment that doesn't depend on the checkpoint. `seed` keys noise and donors."""

    setup: Setup
    source: Any
    task: Task | None
    batch: Batch
    reference: Batch
    scoring: Scoring
    seed: int

    def only(self, rows: Bool[Tensor, "batch"]) -> "Prompts":
        chosen = self.scoring.chosen & rows[:, None]
        if not chosen.any():
            raise MixlensError("discovery and testing each need prompts of their own: give more")
        return replace(self, scoring=replace(self.scoring, chosen=chosen))

    def once(self, key: str, compute: Callable[[], T]) -> T:
        """What all checkpoints share is computed for the first."""
        known = vars(self).setdefault("_known", {})
        found: T = known[key] if key in known else known.setdefault(key, compute())
        return found

    @cached_property
    def rows(self) -> Bool[Tensor, "batch"]:
        """The prompts with a scored position."""
        return self.scoring.chosen.any(dim=1)

    @property
    def n_distinct(self) -> int:
        return len(_distinct(self.batch)[self.rows].unique())

    @cached_property
    def mechanisms(self) -> tuple[list[str], dict[str, Fit]]:
        """The names of the task's mechanisms, and the regression on them in each space."""
        task = task_or_default(None, self.task, "a task as the data")
        named = named_mechanisms(task, None)
        batch = replace(self.batch, scored_tokens=tuple(task.scored_tokens))
        data = MechanismData.compute(named, batch, self.scoring.chosen)
        return [*named, UNIFORM], {space: Fit(data, space, EPSILON) for space in SPACES}

    @property
    def settings(self) -> dict[str, Any]:
        setup = self.setup
        return {
            "data": describe_data(self.source, self.batch),
            "reference": describe_data(setup.reference, self.reference),
            "metric": self.scoring.name,
            "positions": describe(setup.positions),
            "answers": describe(setup.answers),
            **{name: getattr(setup, name) for name in ("ablation", "keep", "draws", "seed")},
        }
