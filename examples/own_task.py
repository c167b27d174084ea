"""A task and a mechanism of your own: walks on a ring, each kind with its favourite stride.

Run `mixlens study examples/own_task.toml` for a phase diagram and a knockout study.
"""

import numpy as np
import torch
import torch.nn.functional as F

import mixlens as ml


class Walk:
    """Starts anywhere, and takes each stride with a fixed probability."""

    def __init__(self, strides):
        self.strides, self.size = torch.tensor(strides), len(strides)

    def sample(self, n, length, rng):
        moves = rng.choice(self.size, (n, length), p=self.strides.numpy())
        moves[:, 0] = rng.integers(self.size, size=n)
        return moves.cumsum(axis=1) % self.size

    def log_probs(self, tokens):
        after = self.strides[(torch.arange(self.size) - tokens[..., None]) % self.size]
        return F.pad(after, (0, 0, 1, 0), value=1 / self.size).log()


class Ring(ml.Mixture):
    def __init__(self, n_walks=4, size=5, length=32):
        def walks(n, seed):
            drawn = np.random.default_rng(seed).dirichlet(np.ones(size), n)
            return {f"walk {index}": Walk(strides) for index, strides in enumerate(drawn)}

        super().__init__(walks(n_walks, 0), d_vocab=size, length=length, ood=walks(32, 1))


def stride_counter(task):
    """The mechanism that takes each stride as often as the context has."""
    size = task.d_vocab

    def predictor(tokens):
        seen = F.one_hot(tokens.diff(dim=1) % size, size).cumsum(dim=1)
        counts = F.pad(seen, (0, 0, 1, 0)) + 1.0
        return counts.gather(2, (torch.arange(size) - tokens[..., None]) % size).log()

    return predictor
