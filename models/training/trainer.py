"""One model in training: its weights, its optimiser, its data, and one step."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mixlens.errors import MixlensError
from mixlens.models.config import ModelConfig, TrainConfig, lens_fields, rate_factor
from mixlens.models.forward.fused import FusedPass
from mixlens.models.forward.kernels.native import kernel
from mixlens.models.forward.sites import Edits, Site
from mixlens.models.lens import HookedTransformer, empty_model
from mixlens.models.training.cost import BLOCK_STEPS
from mixlens.models.training.muon import Muon
from mixlens.seeds import derive_seed
from mixlens.tasks.task import IGNORE, Task

# Samplers loop over positions, so the batches of several steps are drawn at once.
_BLOCK_TOKENS = 2**16
# A step's batch is cut into pieces of about this many tokens, which stay in the CPU's cache.
_MICRO_TOKENS = 2**12


def require_device(name: str) -> torch.device:
    try:
        device = torch.device(name)
    except RuntimeError:
        raise MixlensError(f"device can't be {name!r}: use cpu, cuda or cuda:N") from None
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise MixlensError(f"device is {name}, but torch sees no such GPU here: use cpu")
    return device


def build_model(
    task: Task, model: ModelConfig | None = None, *, seed: int = 0
) -> HookedTransformer:
    """An untrained `HookedTransformer` for `task`: step 0 of the run with this seed.

    Args:
        task: sets the vocabulary, and by default the longest prompt.
        model: the architecture; `ModelConfig()` by default.
        seed: draws the initial weights.

    Returns:
        The model, on the CPU and in eval mode.

    Example:
        >>> model = ml.build_model(ml.MarkovMixture(), ml.ModelConfig(d_model=16))
        >>> model.W_E.shape
        torch.Size([4, 16])
    """
    model = ModelConfig.parse(model or {}, "model")
    built = empty_model(lens_fields(model, task))
    with torch.no_grad():
        for name, parameter in built.named_parameters():
            if ".W_" in name:
                generator = torch.Generator().manual_seed(derive_seed(seed, name))
                parameter.normal_(std=model.initializer_range, generator=generator)
            if name.endswith("W_O") and model.heads == "averaged":
                parameter.copy_(parameter[:1] / model.n_heads)
        # Small logits: the model starts at the uniform distribution, whatever its width.
        built.unembed.W_U *= min(1, 0.02 / model.initializer_range)
        if model.positional_embedding_type == "sinusoidal":
            built.pos_embed.W_pos.copy_(_sinusoids(*built.pos_embed.W_pos.shape))
        elif model.positional_embedding_type == "none":
            built.pos_embed.W_pos.zero_()
    return built


def _sinusoids(length: int, width: int) -> Float[Tensor, "pos d_model"]:
    column = torch.arange(width)
    angles = torch.arange(length)[:, None] / 10_000 ** (column // 2 * 2 / width)
    return torch.where(column % 2 == 0, angles.sin(), angles.cos())


@dataclass(frozen=True)
class Examples:
    """`wanted` is the distribution to predict, and zero where no loss is counted."""

    tokens: Int[Tensor, "batch pos"]
    wanted: Float[Tensor, "batch pos vocab"]
    counted: Bool[Tensor, "batch pos"]

    def pieces(self, size: int) -> Iterator["Examples"]:
        """Rows of similar length together, in pieces of about `size` tokens without padding."""
        ends = torch.arange(1, self.tokens.shape[1] + 1, device=self.tokens.device)
        lengths, order = (self.counted * ends).amax(dim=1).sort(descending=True, stable=True)
        start, longest = 0, lengths.tolist()
        while start < len(longest) and (length := longest[start]):
            rows = order[start : start + max(1, size // length)]
            yield Examples(*(array[rows, :length] for array in vars(self).values()))
            start += len(rows)


class Trainer:
    def __init__(self, task: Task, model: ModelConfig, recipe: TrainConfig) -> None:
        self._task, self._recipe = task, recipe
        self._device = require_device(recipe.device)
        self._averaged = model.heads == "averaged"
        built = build_model(task, model, seed=recipe.seed)
        self._cfg = built.cfg
        self._fixed = {name: value.to(self._device) for name, value in built.state_dict().items()}
        frozen = model.positional_embedding_type in ("sinusoidal", "none")
        self._trained = {
            name: self._untie(name, self._fixed[name]).requires_grad_()
            for name, _ in built.named_parameters()
            if not (frozen and name == "pos_embed.W_pos")
        }
        self._optimizers = self._make_optimizers()
        self._block = functools.lru_cache(maxsize=1)(self._draw_block)
        self._block_steps = max(BLOCK_STEPS, _BLOCK_TOKENS // (recipe.batch_size * task.length))

    def tensors(self) -> dict[str, Tensor]:
        """The `HookedTransformer`'s state dict, as a function of what is trained."""
        return self._fixed | {name: self._tie(name, value) for name, value in self._trained.items()}

    def step(self, step: int) -> float:
        """Make the update that leads to `step`, and return the loss before it."""
        examples = self.examples(step)
        count = max(1, int(examples.counted.sum()))
        edits = self._dropout(step)
        total = torch.zeros((), device=self._device)
        for parameter in self._trained.values():
            parameter.grad = None
        for piece in examples.pieces(_MICRO_TOKENS if self._device.type == "cpu" else 2**20):
            logits = FusedPass(self.tensors(), self._cfg)(piece.tokens, edits=edits)
            # Tokens go first, since torch reduces slowly over a short last axis.
            log_probs = logits.T.log_softmax(dim=0)
            loss = (log_probs * piece.wanted.flatten(0, 1).T).sum() / -count
            loss.backward()
            total += loss.detach()
        if self._recipe.grad_clip:
            self._clip(self._recipe.grad_clip)
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = optimizer.defaults["lr"] * rate_factor(self._recipe, step)
            optimizer.step()
        return float(total)

    def examples(self, step: int) -> Examples:
        block, index = divmod(step - 1, self._block_steps)
        rows = slice(index * self._recipe.batch_size, (index + 1) * self._recipe.batch_size)
        return Examples(*(array[rows] for array in vars(self._block(block)).values()))

    def is_finite(self) -> bool:
        return all(value.isfinite().all() for value in self._trained.values())

    def hardware(self) -> dict[str, str]:
        """What the last bits of the weights depend on, besides the settings."""
        native = kernel("dense", self._fixed["embed.W_E"])
        return {"device": str(self._device), "kernels": "native" if native else "torch"}

    def state(self) -> dict[str, Tensor]:
        """All that `restore` needs to go on as if never stopped."""
        state = {f"weight/{name}": value.detach() for name, value in self._trained.items()}
        for index, optimizer in enumerate(self._optimizers):
            for number, entries in optimizer.state_dict()["state"].items():
                state |= {f"{index}/{number}/{key}": value for key, value in entries.items()}
        return state

    def restore(self, state: dict[str, Tensor]) -> None:
        saved: list[Any] = [each.state_dict() | {"state": {}} for each in self._optimizers]
        for key, value in state.items():
            match key.split("/"):
                case ["weight", name]:
                    self._trained[name].detach().copy_(value)
                case [index, number, name]:
                    saved[int(index)]["state"].setdefault(int(number), {})[name] = value
        for optimizer, entries in zip(self._optimizers, saved, strict=True):
            optimizer.load_state_dict(entries)

    def _clip(self, largest: float) -> None:
        """`clip_grad_norm_` without its bookkeeping, which costs a small model 3% of a step."""
        grads = [value.grad for value in self._trained.values() if value.grad is not None]
        if grads:
            factor = largest / (torch.stack(torch._foreach_norm(grads)).norm() + 1e-6)
            if not factor >= 1:
                torch._foreach_mul_(grads, factor)

    def _tie(self, name: str, value: Tensor) -> Tensor:
        if self._averaged and name.endswith("W_O"):
            return value.div(self._cfg.n_heads).expand(self._cfg.n_heads, -1, -1)
        return value

    def _untie(self, name: str, value: Tensor) -> Tensor:
        shared = self._averaged and name.endswith("W_O")
        return value[:1] * self._cfg.n_heads if shared else value.clone()

    def _make_optimizers(self) -> list[torch.optim.Optimizer]:
        recipe = self._recipe
        matrices = {name: value for name, value in self._trained.items() if ".W_" in name}
        others = [value for name, value in self._trained.items() if name not in matrices]
        optimizers: list[torch.optim.Optimizer] = []
        if recipe.optimizer == "muon":
            blocks = {name: matrices.pop(name) for name in list(matrices) if "blocks" in name}
            optimizers.append(Muon(blocks, lr=recipe.muon_lr, weight_decay=recipe.weight_decay))
        groups = [
            {"params": list(matrices.values()), "weight_decay": recipe.weight_decay},
            {"params": others, "weight_decay": 0.0},
        ]
        betas = recipe.betas[0], recipe.betas[1]
        return [*optimizers, torch.optim.AdamW(groups, lr=recipe.lr, betas=betas, fused=True)]

    def _draw_block(self, block: int) -> Examples:
        task, recipe = self._task, self._recipe
        seed = derive_seed(recipe.seed, "batches", block)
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
        return Examples(tokens, torch.where(counted[..., None], probs, 0), counted)

    def _dropout(self, step: int) -> Edits:
        rate = self._recipe.dropout
        if not rate:
            return {}
        generator = torch.Generator(self._device)
        generator.manual_seed(derive_seed(self._recipe.seed, "dropout", step))

        def drop(x: Tensor) -> Tensor:
            uniform = torch.rand(x.shape, generator=generator, device=x.device)
            return x * uniform.ge_(rate).div_(1 - rate)

        sites = [Site("resid_pre", 0)]
        for layer in range(self._cfg.n_layers):
            sites += [Site("attn_out", layer), Site("mlp_out", layer)]
        return dict.fromkeys(sites, drop)
