"""The options of an ablation experiment, and its data: the prompts and the reference."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Self, TypeVar, get_args

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from mixlens.errors import MixlensError
from mixlens.interp.inputs.batches import Data, Tokens, as_batch, describe_data, prompt_numbers
from mixlens.interp.inputs.options import (
    DRAWS,
    N_SEQUENCES,
    Counterfactual,
    Draws,
    Seed,
    Sequences,
    Token,
)
from mixlens.interp.inputs.parts import PartSet, as_text
from mixlens.interp.inputs.positions import Positions
from mixlens.interp.inputs.text import Language, Text, language_if, tokenised
from mixlens.interp.interventions.replacements import Ablation
from mixlens.interp.lift import task_or_default
from mixlens.interp.scoring import Metric, Scoring, scoring
from mixlens.interp.targets import require_meaningful_targets, require_trained_positions
from mixlens.seeds import derive_seed, stream
from mixlens.signatures import Checked, Count
from mixlens.tasks.capabilities import counterfactuals
from mixlens.tasks.task import Batch, Task

T = TypeVar("T")


def _reads_text(model: Any) -> bool:
    return language_if(model, True).tokenizer is not None


@dataclass(frozen=True, kw_only=True)
class AblationOptions(Checked):
    """How parts are ablated, on which prompts, and what is scored. `knockout` describes each."""

    ablation: Ablation = "mean"
    keep: PartSet | Sequence[str] | None = None
    metric: Metric | None = None
    positions: Positions = None
    labels: Tokens | None = None
    answers: Tokens | None = None
    reference: Data | Counterfactual | None = None
    pad_token: Token | None = None
    bos: bool | None = None
    batch_size: Count | None = None
    draws: Draws = DRAWS
    n_sequences: Sequences = N_SEQUENCES
    seed: Seed = 0
    _language: Language = field(default_factory=Language, repr=False, compare=False)
    _source: Any = field(default=None, repr=False, compare=False)

    @classmethod
    def of(cls, model: Any, arguments: Mapping[str, Any]) -> Self:
        """Those of an analysis's arguments that are options of an ablation, `tokenised`."""
        names = {each.name for each in fields(cls)} & arguments.keys()
        return cls(**{name: arguments[name] for name in names}).tokenised(model)

    def tokenised(self, model: Any) -> Self:
        """With text turned into the tokens of `model`, unless it names a kind of counterfactual."""
        named = self.ablation == "counterfactual" and isinstance(self.reference, str)
        named = named and (self.reference in get_args(Counterfactual) or not _reads_text(model))
        return replace(
            self,
            reference=self.reference if named else tokenised(self.reference, model),
            keep=self.keep if self.keep is None or self.keep == "mlps" else as_text(self.keep),
            _language=language_if(model, self.answers, self.labels, self.pad_token, self.bos),
            _source=model,
        )

    def batch(
        self,
        data: Any,
        labels: Tokens | None = None,
        positions: Positions = None,
        task: Task | None = None,
    ) -> Batch:
        return as_batch(
            data,
            n_sequences=self.n_sequences,
            seed=self.seed,
            pad_token=self.pad_token,
            labels=labels,
            positions=positions,
            task=task,
            bos=self.bos,
            language=self._language,
        )

    def reference_for(self, batch: Batch) -> Batch:
        """The sequences whose activations replace those of `batch`."""
        given = self.reference
        if self.ablation != "counterfactual":
            return batch if given is None else self.batch(given)
        if self.makes_counterfactuals(batch):
            needed = "counterfactual prompts as reference, or a task"
            task = task_or_default(None, batch.task, needed)
            kind = given if isinstance(given, str) else "component"
            return counterfactuals(task, batch, kind, seed=self.seed)
        others = self.batch(given)
        _require_paired(batch, others, given)
        return others

    def makes_counterfactuals(self, batch: Batch) -> bool:
        """Whether the task makes the counterfactuals, and the user doesn't give them.

        It also does if it is given as the reference, since sampling it would repeat the prompts.
        """
        given = self.reference
        own_task = isinstance(given, Task) and given == batch.task
        return self.ablation == "counterfactual" and (isinstance(given, str | None) or own_task)

    def prompts(self, data: Any, own: Task | None, metric: Metric, purpose: str = "") -> "Prompts":
        """The prompts, their reference and their scoring.

        Args:
            own: the task that the model was trained on, which is sampled if `data` is None.
            metric: the analysis's default, if the options name none and there are no answers.
            purpose: a task gives another sample for each.
        """
        source, options = task_or_default(data, own, "data"), self
        if purpose and isinstance(source, Task):
            options = replace(self, seed=derive_seed(self.seed, purpose))
        batch = options.batch(source, labels=self.labels, positions=self.positions, task=own)
        reference = options.reference_for(batch)
        metric = self.metric or (metric if self.answers is None else "logit_diff")
        scored = scoring(metric, batch, self.positions, self.answers, self._language)
        if metric in ("loss", "accuracy"):
            require_meaningful_targets(
                self._source, batch, scored.chosen, self.positions, self.labels
            )
        elif self.positions is None and self.answers is None:
            require_trained_positions(self._source, batch, scored.chosen)
        return Prompts(options, source, batch, reference, scored)

    def separate(self, data: Any, own: Task | None, metric: Metric) -> tuple["Prompts", "Prompts"]:
        """Prompts for discovery, by default scored by KL, and others for testing.

        A task gives two samples. Given prompts are halved, with all copies of one on the same side.
        """
        searched = self.prompts(data, own, "kl", "discovery")
        tested = self.prompts(data, own, metric, "test")
        if isinstance(searched.source, Task):
            return searched, tested
        kinds = searched.kinds
        order = torch.from_numpy(stream(self.seed, "halves").permutation(int(kinds.max()) + 1))
        first = order[kinds] % 2 == 0
        return searched.only(first), tested.only(~first)


def _require_paired(batch: Batch, others: Batch, given: Any) -> None:
    if len(others) != len(batch):
        raise MixlensError(
            f"there are {len(others)} counterfactuals for {len(batch)} prompts: give each prompt "
            "one of its own length"
        )
    lengths, other_lengths = batch.mask.sum(dim=1), others.mask.sum(dim=1)
    if unequal := (lengths != other_lengths).nonzero()[:, 0].tolist():
        row, text = unequal[0], ""
        if isinstance(given, Text):
            text = f" ({given.language.tokenizer.decode(given.rows[row])[-60:]!r})"
        raise MixlensError(
            f"prompt {row} has {int(lengths[row])} tokens and its counterfactual{text} has "
            f"{int(other_lengths[row])}, and {len(unequal)} of {len(batch)} pairs differ in length: "
            "give each prompt one of its own length"
        )


@dataclass(frozen=True)
class Prompts:
    """All of an experiment that doesn't depend on the checkpoint."""

    options: AblationOptions
    source: Any
    batch: Batch
    reference: Batch
    scoring: Scoring
    _shared: dict[str, Any] = field(default_factory=dict, init=False)

    def only(self, rows: Bool[Tensor, "batch"]) -> Self:
        chosen = self.scoring.chosen & rows[:, None]
        if not chosen.any():
            raise MixlensError("discovery and testing each need prompts of their own: give more")
        return replace(self, scoring=replace(self.scoring, chosen=chosen))

    def once(self, key: str, compute: Callable[[], T]) -> T:
        """Compute a value on first use, and share it among all checkpoints."""
        value: T = self._shared[key] if key in self._shared else compute()
        self._shared[key] = value
        return value

    @cached_property
    def rows(self) -> Bool[Tensor, "batch"]:
        """The prompts with a scored position."""
        return self.scoring.chosen.any(dim=1)

    @property
    def kinds(self) -> Int[Tensor, "batch"]:
        """A number for each prompt, which equal prompts share."""
        return prompt_numbers(self.batch)

    @cached_property
    def settings(self) -> dict[str, Any]:
        """What a result records besides its options."""
        return {
            "data": describe_data(self.source, self.batch),
            "reference": describe_data(self.options.reference, self.reference),
            "metric": self.scoring.name,
            "answers": self.scoring.answers,
        }
