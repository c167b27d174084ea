"""The effects of knockouts, split by position and by a user's groups of prompts."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from jaxtyping import Bool
from torch import Tensor

from mixlens.errors import MixlensError, brief
from mixlens.interp.inputs.parts import MAX_SETS
from mixlens.interp.inputs.positions import Positions, describe, select
from mixlens.interp.inputs.tables import group_names
from mixlens.interp.interventions.cutting import Removal
from mixlens.interp.interventions.experiment import Experiment
from mixlens.interp.interventions.prompts import Prompts
from mixlens.interp.stats import bootstrap
from mixlens.interp.stats.bootstrap import MIN_SEQUENCES, TOO_FEW, Array, Estimate

ByPosition = Literal["scored", "ablated", "both"]
MAX_GROUPS = 100


class _Columns:
    """The `chosen` positions, numbered from each prompt's end if `positions` counts from there.

    Attributes:
        labels: the distinct numbers.
        index: each position's place among them.
        present: which prompt has which, `[prompt, label]`.
    """

    def __init__(
        self,
        positions: Positions,
        chosen: Bool[Tensor, "batch pos"],
        mask: Bool[Tensor, "batch pos"],
    ) -> None:
        numbers = torch.arange(mask.shape[1]).expand(mask.shape)
        if _from_the_end(describe(positions)):
            numbers = numbers - mask.sum(dim=1, keepdim=True)
        labels = numbers[chosen].unique()
        self.chosen, self.labels = chosen, labels.tolist()
        self.index = torch.searchsorted(labels, numbers.contiguous()).clamp(max=len(labels) - 1)
        counts = torch.zeros(len(mask), len(labels)).scatter_add(1, self.index, chosen.float())
        self.present = counts.double().numpy()


def _from_the_end(spec: Any) -> bool:
    if isinstance(spec, list):
        return all(map(_from_the_end, spec))
    return all(word.strip().startswith("-") for word in str(spec).split(","))


class Breakdown:
    """Runs an experiment's knockouts, and reduces it to the effects by position and by group."""

    def __init__(
        self, prompts: Prompts, at: Positions, by_position: ByPosition | None, groups: Any
    ) -> None:
        self._prompts, mask, chosen = prompts, prompts.batch.mask, prompts.scoring.chosen
        self._sizes = chosen.sum(dim=1).double().numpy()
        self.coords: dict[str, Any] = {}
        self.settings: dict[str, Any] = {}
        self._scored = self._ablated = self._members = None
        if by_position in ("scored", "both"):
            positions = prompts.options.positions
            last = positions is None and prompts.options.answers is not None
            self._scored = _Columns(-1 if last else positions, chosen, mask)
            self.coords["position"] = self._scored.labels
        if by_position in ("ablated", "both"):
            self._ablated = _Columns(at, select(at, mask, "at"), mask)
            self.coords["at"] = self._ablated.labels
        if groups is not None:
            labels = group_names(groups, lambda row: f"entry {row} of groups")
            names = sorted(set(labels), key=lambda name: (len(name) * name.isdigit(), name))
            if len(labels) != len(mask):
                raise MixlensError(
                    f"groups has {len(labels)} labels for {len(mask)} prompts: give one for each"
                )
            if len(names) > MAX_GROUPS:
                raise MixlensError(
                    f"there are {len(names):,} groups, past the limit of {MAX_GROUPS}: merge some, or "
                    "read effect_by_prompt"
                )
            self._members = np.array([[label == name for label in labels] for name in names])
            self.coords["group"] = names
            self.settings["groups"] = hashlib.sha256(repr(labels).encode()).hexdigest()[:16]

    @property
    def warnings(self) -> list[str]:
        """Name the groups and the positions whose intervals rest on few prompts."""
        scored, sparse = self._sizes > 0, []
        members = scored[None] if self._members is None else self._members & scored
        enough = members.sum(axis=1) >= MIN_SEQUENCES
        if self._members is not None:
            sparse += [
                f"group {name!r}" for name in np.array(self.coords["group"])[~enough].tolist()
            ]
        for columns in filter(None, (self._scored, self._ablated)):
            few = (members[enough] @ columns.present < MIN_SEQUENCES).any(axis=0)
            sparse += [f"position {label}" for label in np.array(columns.labels)[few]]
        message = (
            f"under {MIN_SEQUENCES} prompts count for {brief(dict.fromkeys(sparse))}, which is "
            f"{TOO_FEW} there: give more prompts"
        )
        return [message] if sparse else []

    def run(
        self, experiment: Experiment, removals: Sequence[Removal], shown: list[int]
    ) -> tuple[Array, Array, dict[str, Any]]:
        """The intact sums `[prompt]`, their changes `[prompt, repeat, removal]`, and the variables
        for the removals that are `shown`."""
        variables: dict[str, Any] = {}
        if self._ablated is not None:
            singly = self._singly(experiment, [removals[index] for index in shown], self._ablated)
            sizes = self._sizes[:, None] * self._ablated.present
            variables |= self._effect(experiment, singly, sizes, "effect_by_ablated_position", "at")
        before, change = self._sums(experiment, removals, self._scored)
        if self._scored is not None:
            sums, sizes = change[:, :, shown], self._scored.present
            variables |= self._effect(experiment, sums, sizes, "effect_by_position", "position")
        before, change = before.sum(axis=-1), change.sum(axis=-1)
        if self._members is not None:
            sums, seed = change[:, :, shown], experiment.options.seed
            variables |= self._effect(experiment, sums, self._sizes, "effect_by_group")
            each = [bootstrap.mean(before * m, self._sizes * m, seed=seed) for m in self._members]
            variables |= _stacked(each, 0).variables("baseline_by_group", ["group"])
            variables["n_prompts"] = "group", (self._members & (self._sizes > 0)).sum(axis=1)
        return before, change, variables

    def _sums(
        self, experiment: Experiment, removals: Sequence[Removal], columns: _Columns | None
    ) -> tuple[Array, Array]:
        """`[prompt, column]` and `[prompt, repeat, removal, column]`, by default with one column."""
        batch, metric, repeats = self._prompts.batch, self._prompts.scoring, experiment.repeats
        width, index = (1, None) if columns is None else (len(columns.labels), columns.index)
        before, change = experiment.sums(batch, metric, removals, repeats=repeats, columns=index)
        change = change.reshape(len(batch), width, len(repeats), len(removals)).movedim(1, -1)
        return before.view(len(batch), width).numpy(), change.numpy()

    def _singly(self, experiment: Experiment, removals: list[Removal], columns: _Columns) -> Array:
        """The changes `[prompt, repeat, removal, position]` from a knockout at one position."""
        if (count := len(removals) * len(columns.labels)) > MAX_SETS:
            raise MixlensError(
                f"knocking out by position takes {count:,} knockouts, past the limit of "
                f"{MAX_SETS:,}: name fewer parts, or fewer positions with at"
            )
        masks = [columns.chosen & (columns.index == i) for i in range(len(columns.labels))]
        each = [replace(removal, at=mask) for removal in removals for mask in masks]
        change = self._sums(experiment, each, None)[1]
        return change.reshape(*change.shape[:2], len(removals), len(masks))

    def _effect(
        self, experiment: Experiment, sums: Array, sizes: Array, name: str, *dims: str
    ) -> dict[str, Any]:
        """From `sums[prompt, repeat, part, *dims]` and `sizes[prompt, *dims]`."""
        if self._members is None:
            return experiment.mean(sums, sizes[:, None]).variables(name, ["part", *dims])
        each = [
            experiment.mean(np.where(member, sums.T, 0).T, (sizes.T * member).T[:, None])
            for member in self._members
        ]
        return _stacked(each, 1).variables(name, ["part", "group", *dims])


def _stacked(estimates: list[Estimate], axis: int) -> Estimate:
    return Estimate(*(np.stack(arrays, axis=axis) for arrays in zip(*estimates, strict=True)))
