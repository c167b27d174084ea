"""One training step, with the same data, weights and optimiser on each side."""

import itertools
from collections.abc import Callable

import torch
import torch.nn.functional as F

import mixlens as ml
from benchmarks.harness import race
from benchmarks.plain import PlainModel
from mixlens.models.training.data import Feed, step_flops
from mixlens.models.training.stack import Training
from mixlens.models.training.trainer import Trainer


def stepper(model: torch.nn.Module, run: Training) -> Callable[[], float]:
    """An ordinary AdamW step of `model`, on the batches of `run`."""
    data = Feed([run], torch.device(run.recipe.device))
    trained = [value for name, value in model.named_parameters() if "W_pos" not in name]
    optimizer = torch.optim.AdamW(trained, 3e-3, (0.9, 0.99), weight_decay=0, fused=True)
    steps = itertools.count(1)

    def step() -> float:
        tokens, wanted, counted = (array[0] for array in vars(data.examples(next(steps))).values())
        model.zero_grad()
        length = int(counted.any(dim=0).sum())
        logits = model(tokens[:, :length])[counted[:, :length]]
        loss = F.cross_entropy(logits, wanted[counted])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0, foreach=True)
        optimizer.step()
        return loss.item()

    return step


def _race(title: str, task: ml.Task, batch_size: int, rounds: int, **fields: object) -> None:
    config, recipe = (
        ml.ModelConfig(**fields),
        ml.TrainConfig(batch_size=batch_size, targets="sampled"),
    )
    run = Training(task, config, recipe)
    ours, steps = Trainer([run]), itertools.count(1)
    model = ml.build_model(task, config)
    contenders = {"mixlens": lambda: ours.step(next(steps)).item()}
    for name, other in {"plain fused": PlainModel(model), "TransformerLens": model}.items():
        contenders[name] = stepper(other, run)
    for step in contenders.values():
        step()  # so that the losses compared are those after an update
    full = bool(task.sample(64).mask.all())
    race(
        f"training step, {title}", contenders, rounds, flops=step_flops(task, config, recipe) * full
    )


def main() -> None:
    fixed = {"positional_embedding_type": "sinusoidal"}
    _race("laptop: 16 x 128, width 64", ml.MarkovMixture(length=128), 16, 150, d_model=64)
    _race("demo: 16 x 96, width 32", ml.MarkovMixture(), 16, 60)
    _race("coins: 32 x up to 257, width 8", ml.CoinMixture(), 32, 15, d_model=8, d_mlp=64, **fixed)
    dyck = {"n_layers": 3, "d_model": 20, "n_heads": 5, **fixed}
    _race(
        "Dyck: 64 x up to 33, width 20",
        ml.DyckMixture(["()[]", "(){}", "[]{}"], max_brackets=32),
        64,
        40,
        **dyck,
    )
    _race("paper: 128 x 512, width 64", ml.MarkovMixture(64, 10, length=512), 128, 1, d_model=64)
