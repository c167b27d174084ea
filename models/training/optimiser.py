"""Clipping, AdamW, Muon and frozen weights for a stack, with each run as one row of a matrix.

`torch.optim.Muon` takes only two-dimensional parameters and iterates in bfloat16, which most CPUs
emulate. This one joins the heads of an attention matrix, and iterates on all matrices of a size in
all runs at once.

torch's optimisers take one rate for a whole tensor, and here each row has its own. No operation
mixes rows, so a run's numbers don't depend on the others', even if those are not finite.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mixlens.errors import MixlensError
from mixlens.models.config import ModelConfig, TrainConfig, rate_factor
from mixlens.models.during import Intervention, part_weights
from mixlens.tasks.output import is_real
from mixlens.tasks.task import Task

_MOMENTUM = 0.95
_QUINTIC = 3.4445, -4.7750, 2.0315


def orthogonalise(x: Float[Tensor, "matrix short long"]) -> Float[Tensor, "matrix short long"]:
    """Five Newton-Schulz steps, which move each singular value near 1."""
    a, b, c = _QUINTIC
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Muon:
    """For matrices of one size. `columns` says where each one's entries lie in a run's vector."""

    def __init__(self, columns: Mapping[str, Int[Tensor, "..."]], runs: int) -> None:
        input_first = [
            index.movedim(-1 if name.endswith(("W_O", "W_out")) else -2, 0).flatten(1)
            for name, index in columns.items()
        ]
        index = torch.stack(input_first)
        self.columns = index.flatten()
        self.momentum = torch.zeros(runs, *index.shape, device=index.device)

    def update(
        self, grads: Float[Tensor, "run parameter"], frozen: Bool[Tensor, "parameter"] | None = None
    ) -> Float[Tensor, "run column"]:
        """The step at a learning rate of 1, for `self.columns`.

        Frozen heads are zeros in their matrix, so the others are orthogonalised as if alone.
        """
        x = grads.gather(1, self.columns.expand(len(grads), -1)).view_as(self.momentum)
        x = x.lerp_(self.momentum.lerp_(x, 1 - _MOMENTUM), _MOMENTUM)
        if frozen is not None:
            x.masked_fill_(frozen[self.columns].view(x.shape[1:]), 0)
        x = x.flatten(0, 1)
        x = orthogonalise(x) if x.shape[1] <= x.shape[2] else orthogonalise(x.mT).mT
        # This scale gives the update AdamW's usual size, 0.2 for each entry.
        size: float = 0.2 * max(x.shape[1:]) ** 0.5
        return x.reshape(len(grads), -1) * size


_EPS = 1e-8
# The rates of this many steps go to the device in one copy.
_RATE_STEPS = 100


class Optimiser:
    def __init__(
        self, initial: Mapping[str, Float[Tensor, "run ..."]], recipes: Sequence[TrainConfig]
    ) -> None:
        matrices = [name for name in initial if ".W_" in name]
        by_muon = [name for name in matrices if "blocks" in name and recipes[0].optimizer == "muon"]
        # Muon's matrices come first, then the other matrices, then what has no weight decay.
        names = dict.fromkeys([*by_muon, *matrices, *initial])
        self._shapes = {name: initial[name].shape[1:] for name in names}
        self._recipes, self._by_muon = recipes, by_muon
        self.weights = torch.cat([initial[name].flatten(1) for name in names], dim=1)
        self._adam_start, self._decay_end = (
            sum(self._shapes[name].numel() for name in group) for group in (by_muon, matrices)
        )
        self._mean = torch.zeros_like(self.weights[:, self._adam_start :])
        self._square = torch.zeros_like(self._mean)
        columns = self.named(torch.arange(self.weights.shape[1], device=self.weights.device))
        by_size = defaultdict[int, dict[str, Tensor]](dict)
        for name in by_muon:
            by_size[columns[name].numel()][name] = columns[name]
        self._muons = {next(iter(same)): Muon(same, len(recipes)) for same in by_size.values()}
        self._decays = any(recipe.weight_decay for recipe in recipes)
        fixed = [(r.grad_clip or math.inf, 1 - r.betas[0], 1 - r.betas[1]) for r in recipes]
        self._clip, self._gain1, self._gain2 = self.weights.new_tensor(fixed).T[..., None]
        self._rates: dict[int, Tensor] = {}
        self._frozen: Tensor | None = None
        self._missed: Tensor | None = None

    def named(self, vector: Tensor, start: int = 0) -> dict[str, Tensor]:
        """Views by name of the last axis, which holds the parameters from number `start` on."""
        shapes = list(self._shapes.items())[start:]
        parts = vector.split([shape.numel() for _, shape in shapes], dim=-1)
        return {
            name: p.unflatten(-1, shape) for (name, shape), p in zip(shapes, parts, strict=True)
        }

    def rates(self, step: int) -> Float[Tensor, "5 run 1"]:
        """What `update` needs to know of the step."""
        if step not in self._rates:
            steps = range(step, step + _RATE_STEPS)
            table = [[_rates(recipe, each) for recipe in self._recipes] for each in steps]
            self._rates = dict(
                zip(steps, self.weights.new_tensor(table).mT[..., None], strict=True)
            )
        return self._rates[step]

    def hold(self, frozen: Bool[Tensor, "parameter"], missed: Int[Tensor, "parameter"]) -> None:
        """From now on leave the `frozen` entries as they are, and their moments too.

        AdamW corrects an entry's moments for the steps that it has made, without those `missed`.
        """
        device, missed = self.weights.device, missed[self._adam_start :]
        self._frozen = frozen.to(device) if frozen.any() else None
        self._missed = missed.to(device) if missed.any() else None

    def update(
        self,
        grads: Float[Tensor, "run parameter"],
        rates: Float[Tensor, "5 run 1"],
        step: Int[Tensor, ""],
    ) -> None:
        """One step, in place. `grads` is overwritten."""
        if (frozen := self._frozen) is None:
            self._update(grads, rates, step)
            return
        before = [array.clone() for array in self.changing()]
        self._update(grads.masked_fill_(frozen, 0), rates, step)
        of_adam = frozen[self._adam_start :]
        masks = [frozen, of_adam, of_adam, *(frozen[m.columns] for m in self._muons.values())]
        for array, old, mask in zip(self.changing(), before, masks, strict=True):
            array.copy_(old.where(mask.view(array.shape[1:]), array))

    def _update(self, grads: Tensor, rates: Tensor, step: Tensor) -> None:
        rate, debias, shrink, muon_rate, muon_shrink = rates
        if self._missed is not None:
            own = (step - self._missed).clamp(min=1)
            rate = rate * _filled(self._gain1, step) / _filled(self._gain1, own)
            debias = _filled(self._gain2, own).rsqrt()
        weights, start = self.weights, self._adam_start
        grads.mul_((self._clip / (grads.norm(dim=1, keepdim=True) + 1e-6)).clamp_(max=1))
        if self._decays:
            weights[:, :start].mul_(muon_shrink)
            weights[:, start : self._decay_end].mul_(shrink)
        for muon in self._muons.values():
            change = muon.update(grads, self._frozen).mul_(-muon_rate)
            weights.scatter_add_(1, muon.columns.expand_as(change), change)
        grads = grads[:, start:]
        self._mean.addcmul_(grads - self._mean, self._gain1)
        self._square.addcmul_(grads.square_().sub_(self._square), self._gain2)
        scale = self._square.sqrt().mul_(debias).add_(_EPS)
        weights[:, start:].addcdiv_(self._mean * rate, scale, value=-1)

    def changing(self) -> list[Tensor]:
        """All that `update` changes."""
        momenta = (muon.momentum for muon in self._muons.values())
        return [self.weights, self._mean, self._square, *momenta]

    def state(self, run: int, step: int) -> dict[str, Tensor]:
        """A copy of one run's state on the CPU, under the names of a resume file."""
        rows = [array[run].to("cpu", copy=True) for array in self.changing()]
        return self._entries(rows, step)

    def restore(self, run: int, state: Mapping[str, Tensor], step: int) -> None:
        """Raises `KeyError` or `ValueError` if `state` is not that of such a run."""
        for key, entry in self._entries([array[run] for array in self.changing()], step).items():
            if step or key.startswith("weight/"):
                if state[key].shape != entry.shape:
                    raise ValueError(f"{key} has the shape {state[key].shape}, not {entry.shape}")
                entry.copy_(state[key])

    def _entries(self, rows: Sequence[Tensor], step: int) -> dict[str, Tensor]:
        """Numbered as torch numbers the parameters of two optimisers, Muon and AdamW."""
        weights, mean, square, *momenta = rows
        entries = {f"weight/{name}": value for name, value in self.named(weights).items()}
        for first, momentum in zip(self._muons, momenta, strict=True):
            entries[f"0/{self._by_muon.index(first)}/momentum"] = momentum
        adam = int(bool(self._by_muon))
        for key, vector in {"exp_avg": mean, "exp_avg_sq": square}.items():
            for number, value in enumerate(self.named(vector, len(self._by_muon)).values()):
                entries[f"{adam}/{number}/{key}"] = value
                entries[f"{adam}/{number}/step"] = torch.tensor(float(step))
        return entries


def _filled(gain: Tensor, steps: Tensor) -> Tensor:
    """1 - β^steps, where `gain` is 1 - β."""
    return -((-gain).log1p() * steps).expm1()


def _rates(recipe: TrainConfig, step: int) -> tuple[float, ...]:
    factor, (beta1, beta2) = rate_factor(recipe, step), recipe.betas
    rate, muon_rate = recipe.lr * factor, recipe.muon_lr * factor
    return (
        rate / (1 - beta1**step),
        (1 - beta2**step) ** -0.5,
        1 - rate * recipe.weight_decay,
        muon_rate,
        1 - muon_rate * recipe.weight_decay,
    )


def require_parts(during: Iterable[Intervention], model: ModelConfig, task: Task) -> None:
    """Refuse parts that the model lacks, and freezing only some of those that share a matrix."""
    shared: dict[str, set[object]] = {}
    if model.tie_word_embeddings:
        shared["embed unembed"] = {"embed", "unembed"}
    if model.heads == "averaged":
        for layer in range(model.n_layers):
            shared[f"{layer}.*"] = {(layer, head) for head in range(model.n_heads)}
    for each in during:
        if each.pattern == "induction" and is_real(task):
            raise MixlensError(
                f"{each.label()} looks for repeated tokens, but this task's are real: use "
                '"uniform" or "previous_token"'
            )
        parts = each.keys(model)
        for name, sharing in shared.items():
            if each.kind == "freeze" and parts & sharing and not sharing <= parts:
                raise MixlensError(
                    f"{each.label()} takes only some of the parts {name!r}, which share a matrix "
                    "in this model: freeze them together"
                )


def frozen_in(
    step: int, during: Iterable[Intervention], model: ModelConfig, optimiser: Optimiser
) -> Bool[Tensor, "parameter"]:
    """The entries that are held in the update that leads to `step`, on the CPU."""
    active = (each for each in during if each.kind == "freeze" and each.acts_in(step))
    parts = {part for each in active for part in each.keys(model)}
    frozen = torch.zeros(optimiser.weights.shape[1], dtype=torch.bool)
    views = optimiser.named(frozen)
    for name, index in part_weights(parts, views, model).items():
        views[name][index] = True
    return frozen


def missed_before(
    ends: Iterable[int], during: Iterable[Intervention], model: ModelConfig, optimiser: Optimiser
) -> Int[Tensor, "parameter"]:
    """How many updates each entry was held for. `ends` are all steps so far where that changed."""
    missed, start = torch.zeros(optimiser.weights.shape[1], dtype=torch.long), 0
    for stop in ends:
        missed += (stop - start) * frozen_in(stop, during, model, optimiser)
        start = stop
    return missed
