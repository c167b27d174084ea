"""The batches of a stack of runs. Each run's depend on its own task, seed and batch size alone."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mixlens.models.training.cost import BLOCK_STEPS
from mixlens.models.training.stack import Training
from mixlens.seeds import derive_seed
from mixlens.tasks.task import IGNORE

# Samplers loop over positions, so the batches of several steps are drawn at once.
_BLOCK_TOKENS = 2**16


@dataclass(frozen=True)
class Examples:
    """One step's batches, padded to the task's length.

    `wanted` is the distribution to predict, and zero where no loss is counted.
    """

    tokens: Int[Tensor, "run batch pos"]
    wanted: Float[Tensor, "run batch pos vocab"]
    counted: Bool[Tensor, "run batch pos"]


class Feed:
    def __init__(self, runs: Sequence[Training], device: torch.device) -> None:
        self._runs, self._device = runs, device
        self._batch_size, self._length = runs[0].recipe.batch_size, runs[0].task.length
        self._block_steps = max(BLOCK_STEPS, _BLOCK_TOKENS // (self._batch_size * self._length))
        self._number, self._block = -1, list[Tensor]()

    def examples(self, step: int) -> Examples:
        """The batches of the update that leads to `step`."""
        number, index = divmod(step - 1, self._block_steps)
        if number != self._number:
            blocks = [self._draw_block(run, number) for run in self._runs]
            self._number, self._block = number, [torch.stack(a) for a in zip(*blocks, strict=True)]
        rows = slice(index * self._batch_size, (index + 1) * self._batch_size)
        return Examples(*(array[:, rows] for array in self._block))

    def _draw_block(self, run: Training, number: int) -> tuple[Tensor, Tensor, Tensor]:
        task, recipe = run.task, run.recipe
        seed = derive_seed(recipe.seed, "batches", number)
        batch = task.sample(self._block_steps * recipe.batch_size, seed=seed)
        tokens, targets = batch.tokens.to(self._device), batch.targets.to(self._device)
        counted = batch.mask.to(self._device) & (targets != IGNORE)
        probs = F.one_hot(targets * counted, task.d_vocab_out).float()
        if recipe.targets == "exact":
            # Bayes is a distribution over the scored tokens. Where another comes next (the end of
            # a coin sequence) the sampled token stays, which keeps the gradient unbiased.
            scored = torch.isin(targets, torch.tensor(task.scored_tokens, device=self._device))
            logits = task.bayes(tokens)
            # exp is faster than softmax, and is enough if the task gives log-probabilities.
            if ((bayes := logits.exp()).sum(dim=-1)[scored] - 1).abs().gt(1e-3).any():
                bayes = logits.softmax(dim=-1)
            probs = torch.where(scored[..., None], bayes.float(), probs)
        wanted, missing = torch.where(counted[..., None], probs, 0), self._length - tokens.shape[1]
        return (
            F.pad(tokens, (0, missing)),
            F.pad(wanted, (0, 0, 0, missing)),
            F.pad(counted, (0, missing)),
        )
