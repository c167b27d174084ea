"""One training step, with the same data, weights and optimiser on each side."""

import itertools
from collections.abc import Callable

import torch
import torch.nn.functional as F

import mixlens as ml
from benchmarks.harness import race, report
from mixlens.models.trainer import Trainer


def steppers(
    task: ml.Task, config: ml.ModelConfig, batch_size: int
) -> dict[str, Callable[[], float]]:
    recipe = ml.TrainConfig(batch_size=batch_size, targets="sampled")
    ours, data = Trainer(task, config, recipe), Trainer(task, config, recipe)
    model = ml.build_model(task, config)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, (0.9, 0.99), weight_decay=0, fused=True)
    our_steps, stock_steps = itertools.count(1), itertools.count(1)

    def stock() -> float:
        examples = data.examples(next(stock_steps))
        optimizer.zero_grad()
        logits = model(examples.tokens)
        loss = F.cross_entropy(logits[examples.counted], examples.wanted[examples.counted])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.item()

    return {"mixlens": lambda: ours.step(next(our_steps)), "TransformerLens": stock}


def main() -> None:
    contenders = steppers(ml.MarkovMixture(length=128), ml.ModelConfig(d_model=64), 16)
    for _ in range(3):
        losses = [step() for step in contenders.values()]
        assert max(losses) - min(losses) < 1e-4, losses
    report("training step, 16 x 128, width 64", race(contenders, 60))
