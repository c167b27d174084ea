"""Training on a user's mixture of 1,024 urns, in each of its forms, against `UrnMixture`."""

import itertools
import statistics
import time

import numpy as np
import torch

import mixlens as ml
from benchmarks.harness import observe
from mixlens.models.training.data import BLOCK_STEPS
from mixlens.models.training.stack import Training
from mixlens.models.training.trainer import Trainer


class Urns:
    """A ComponentPool of urns."""

    def __init__(self, urns):
        self.urns = urns

    def __len__(self):
        return len(self.urns)

    def sample(self, components, length, rng):
        bounds = self.urns.numpy()[components].cumsum(axis=1)
        return (rng.random((len(components), length, 1)) > bounds[:, None, :-1]).sum(axis=2)

    def log_probs(self, components, tokens):
        return self.urns[components].log()[:, None].expand(-1, tokens.shape[1] + 1, -1)


class Urn:
    def __init__(self, shares):
        self.shares = shares

    def sample(self, n, length, rng):
        return rng.choice(len(self.shares), (n, length), p=self.shares.numpy())

    def log_probs(self, tokens):
        return self.shares.log().expand(len(tokens), tokens.shape[1] + 1, -1)


def _block_of_steps(task: ml.Task, targets: str):
    """A function that trains on one more block of data with the default recipe: CPU ms a step."""
    trainer = Trainer([Training(task, ml.ModelConfig(), ml.TrainConfig(targets=targets))])
    steps, size = itertools.count(1), max(BLOCK_STEPS, 2**16 // (16 * task.length))

    def run() -> float:
        start = time.process_time()
        for step in itertools.islice(steps, size):
            trainer.step(step)
        return 1e3 * (time.process_time() - start) / size

    return run


def main(rounds: int = 5) -> None:
    torch.set_num_threads(1)
    ours = ml.UrnMixture(1024)
    pool, each = Urns(ours.urns), {f"urn {i}": Urn(urn) for i, urn in enumerate(ours.urns)}
    sizes = {"d_vocab": ours.d_vocab, "length": ours.length}
    tasks = {
        "UrnMixture": ours,
        "pool, order=0": ml.Mixture(pool, **sizes, order=0),
        "objects, order=0": ml.Mixture(each, **sizes, order=0),
        "pool": ml.Mixture(pool, **sizes),
        "objects": ml.Mixture(each, **sizes),
    }
    for targets in ("sampled", "exact"):
        blocks = {name: _block_of_steps(task, targets) for name, task in tasks.items()}
        first = {name: observe(block) for name, block in blocks.items()}
        # Those that take over a tenth of a second for a step are timed once.
        times = {name: [ms] * (ms > 100) for name, (ms, _, _) in first.items()}
        for _, name in itertools.product(range(rounds), [n for n in times if not times[n]]):
            times[name].append(blocks[name]())
        medians = {name: statistics.median(values) for name, values in times.items()}
        print(f"training step on 1,024 urns, {targets} targets")
        for name, median in medians.items():
            ratio, peak = median / medians["UrnMixture"], np.round(first[name][2] / 1e6)
            print(f"  {name:18}{median:9,.1f} ms{ratio:7.2f}x{peak:9,.0f} MB", flush=True)
