"""A task's sequences with each mechanism's predictions on them, computed once for all checkpoints."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mixlens.errors import MixlensError, require_choice
from mixlens.interp.inputs.batches import Data, as_batch, require_same_kind, scored_by
from mixlens.interp.inputs.positions import Positions, select
from mixlens.interp.predictors.calling import Caller
from mixlens.interp.predictors.scoring import log_probs, truth_of, with_target_if_any
from mixlens.interp.stats import bootstrap
from mixlens.seeds import stream
from mixlens.tasks.output import Output, output_of
from mixlens.tasks.task import Batch, Predictor, Task, require_size, require_tokens

Mechanisms = (
    Mapping[str, Predictor] | Callable[[Any], Mapping[str, Predictor]] | Sequence[str] | None
)
"""Predictors by name, a function from the task to those, or the names of some of the task's.
None is all of the task's."""


def named_mechanisms(task: Task, mechanisms: Mechanisms) -> dict[str, Predictor]:
    null = output_of(task).null_name
    mechanisms = mechanisms(task) if callable(mechanisms) else mechanisms
    if isinstance(mechanisms, Mapping):
        chosen = {str(name): predictor for name, predictor in mechanisms.items()}
    else:
        chosen = dict(task.mechanisms())
        names = [mechanisms] if isinstance(mechanisms, str) else mechanisms
        if names is not None:
            for name in names:
                require_choice("a mechanism", name, [*chosen, null])
            chosen = {name: chosen[name] for name in names if name != null}
    if not chosen:
        raise MixlensError("there are no mechanisms: give at least one")
    if null in chosen:
        raise MixlensError(f"{null!r} is the null mechanism, which is always added: rename yours")
    return chosen


def require_same_tokens(scored: Sequence[int] | None, task: Task) -> None:
    if scored is not None and tuple(scored) != tuple(task.scored_tokens):
        raise MixlensError(
            f"the data predict other tokens ({len(scored)} of them) than the task's mechanisms "
            f"({len(task.scored_tokens)}): give data with the task's vocabulary"
        )


def own_prompts(data: Data, task: Task) -> Batch:
    """A user's batch or tokens, checked against the task whose mechanisms will read them."""
    batch = as_batch(data, task=task if output_of(task).real else None)
    require_same_kind(batch, task)
    require_same_tokens(batch.scored_tokens, task)
    require_tokens(batch.tokens[batch.mask], task.d_vocab)
    return batch


def scored_positions(batch: Batch, positions: Positions) -> Bool[Tensor, "batch pos"]:
    """Those of `positions` that have a target, or all of them if none has."""
    return with_target_if_any(batch, select(positions, batch.mask))


@dataclass(frozen=True)
class MechanismData:
    """Positions that no sequence has selected are cut out of `outputs`, `counted` and `truth`.

    `outputs`, `truth` and `predictions` are on `device`. The batch and the masks are on the CPU.

    Attributes:
        ood: whether the sequences are out of distribution. A formula such as Bayes may be undefined
            there, and its predictions are then NaN.
        warnings: which mechanisms are undefined, and why.
    """

    batch: Batch
    chosen: Bool[Tensor, "batch full_pos"]
    outputs: Float[Tensor, "mechanism batch pos scored"]
    counted: Bool[Tensor, "batch pos"]
    ood: bool = False
    warnings: tuple[str, ...] = ()

    @classmethod
    def of_sample(
        cls,
        mechanisms: Mapping[str, Predictor],
        task: Task,
        batch: Batch,
        positions: Positions,
        *,
        ood: bool = False,
        device: torch.device | str = "cpu",
    ) -> "MechanismData":
        batch = scored_by(task, batch)
        chosen = scored_positions(batch, positions)
        return cls.compute(mechanisms, batch, chosen, ood=ood, device=device)

    @classmethod
    def compute(
        cls,
        mechanisms: Mapping[str, Predictor],
        batch: Batch,
        chosen: Tensor,
        *,
        ood: bool = False,
        device: torch.device | str = "cpu",
    ) -> "MechanismData":
        """The last mechanism of the result is the null, such as the uniform distribution."""
        width = len(batch.scored_tokens or ())
        require_size("the mechanisms' predictions", 4 * len(mechanisms) * chosen.numel() * width)
        used, outputs, warnings = chosen.any(dim=0), [], []
        for name, mechanism in mechanisms.items():
            try:
                outputs.append(log_probs(Caller(mechanism, onto=device), batch, chosen)[:, used])
            except MixlensError as error:
                if not ood:
                    raise type(error)(f"mechanism {name}: {error}") from error
                outputs.append(
                    torch.full(
                        (len(batch), int(used.sum()), width),
                        torch.nan,
                        dtype=torch.float32,
                        device=device,
                    )
                )
                warnings.append(
                    f"the mechanism {name} is undefined out of distribution, so each OOD KL that "
                    f"needs it is NaN ({str(error).replace('; ', ', ')})"
                )
        outputs.append(batch.output.null(outputs[0]))
        return cls(batch, chosen, torch.stack(outputs), chosen[:, used], ood, tuple(warnings))

    @property
    def device(self) -> torch.device:
        return self.outputs.device

    @property
    def output(self) -> Output:
        return self.batch.output

    @cached_property
    def counted_on_device(self) -> Bool[Tensor, "batch pos"]:
        return self.counted.to(self.device)

    def within(self, start: int, stop: int) -> tuple["MechanismData", Bool[Tensor, "pos"]]:
        """The part at the positions from `start` to before `stop`, and which columns those are."""
        places = torch.arange(self.chosen.shape[1])
        inside = (places >= start) & (places < stop)
        kept = inside[self.chosen.any(dim=0)]
        arrays = self.chosen & inside, self.outputs[:, :, kept], self.counted[:, kept]
        return MechanismData(self.batch, *arrays, self.ood, self.warnings), kept

    def halves(self, seed: int) -> tuple["MechanismData", "MechanismData"]:
        """The sequences that have a counted position, split at random."""
        usable = self.counted.any(dim=1).nonzero()[:, 0]
        if len(usable) < 4:
            raise MixlensError(
                f"half of the prompts are held out, so give at least 4 that have a position to fit, "
                f"not {len(usable)}"
            )
        order = torch.from_numpy(stream(seed, "held_out").permutation(len(usable)))
        first, second = (self._of_rows(rows.sort().values) for rows in usable[order].chunk(2))
        return first, second

    def _of_rows(self, rows: Tensor) -> "MechanismData":
        kept = self.counted[rows].any(dim=0)
        arrays = self.chosen[rows], self.outputs[:, rows][:, :, kept], self.counted[rows][:, kept]
        return MechanismData(self.batch[rows], *arrays, self.ood, self.warnings)

    def predictions(self, caller: Caller) -> Float[Tensor, "batch pos scored"]:
        if not self.counted.any():
            return self.outputs[-1]  # it has no positions either
        try:
            return log_probs(caller, self.batch, self.chosen)[:, self.chosen.any(dim=0)]
        except MixlensError:
            # A transformer is defined everywhere, so its error is one for the user to fix.
            if not self.ood or caller.model is not None:
                raise
            return torch.full_like(self.outputs[-1], torch.nan)

    def undefined(self, predicted: Tensor) -> list[str]:
        """Why a KL on these sequences is NaN, for the mechanisms and for these predictions."""
        if not predicted.isnan().any():
            return list(self.warnings)
        own = "the predictor is undefined out of distribution, so its OOD KL is NaN"
        return [*self.warnings, own]

    @cached_property
    def truth(self) -> Float[Tensor, "batch pos scored"]:
        return truth_of(self.batch)[:, self.chosen.any(dim=0)].to(self.device)

    def kl_by_position(self, p: Tensor, q: Tensor) -> Float[Tensor, "batch pos *more"]:
        """KL(p ‖ q), zero where not counted. A leading axis of mechanisms goes last."""
        values = torch.where(p[..., 0].isnan(), torch.nan, self.output.divergence(p, q))
        values = torch.where(self.counted_on_device, values, 0)
        return values.movedim(0, -1) if values.ndim == 3 else values

    def mean_kl(self, p: Tensor, q: Tensor, seed: int) -> bootstrap.Estimate:
        sums = self.kl_by_position(p, q).double().sum(dim=1).cpu()
        return bootstrap.mean(sums, self.counted.sum(dim=1), seed=seed)
