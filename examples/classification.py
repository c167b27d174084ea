"""In-weights against in-context classification, told apart on prompts with swapped labels.

A sequence is item, label, item, label, ..., query, and the query has occurred before. Each item has
a usual label. So a model can answer from its weights, or copy the label from the context. The two
agree on usual labels, and disagree once the context's labels are swapped.

Run `python examples/classification.py OUT`. It trains one model on the usual labels alone, and one
on sequences that each give a quarter of the items a random label.
"""

import sys

import numpy as np
import torch
import torch.nn.functional as F

import mixlens as ml

N_LABELS, N_ITEMS, N_SHOWN, N_PAIRS = 8, 16, 3, 9


def one_hot(labels):
    return F.one_hot(labels, N_LABELS).float()


def labels_seen(tokens):
    """[batch, pos, label]: how often each label followed this token earlier in the prompt."""
    earlier = (tokens[:, :, None] == tokens[:, None, :-1]).tril(-1)
    return earlier.float() @ (tokens[:, 1:, None] == torch.arange(N_LABELS)).float()


def in_weights(tokens):
    """The item's usual label."""
    return one_hot(tokens % N_LABELS).log()


def in_context(tokens):
    """The item's label in the prompt, or a uniform guess if it has none yet."""
    return (labels_seen(tokens) + 1e-6).log().log_softmax(dim=-1)


class Classification:
    """Tokens below N_LABELS are labels, and the rest are items. Only items have a target."""

    d_vocab, d_vocab_out, length = N_LABELS + N_ITEMS, N_LABELS, 2 * N_PAIRS + 1
    scored_tokens = tuple(range(N_LABELS))

    def __init__(self, relabelled=0.0):
        self.relabelled = relabelled

    def mechanisms(self):
        return {"in-weights": in_weights, "in-context": in_context}

    def bayes(self, tokens):
        usual = (1 - self.relabelled) * in_weights(tokens).exp() + self.relabelled / N_LABELS
        seen = labels_seen(tokens).any(dim=-1, keepdim=True)
        return torch.where(seen, in_context(tokens), usual.log())

    def sample(self, n, *, seed=0):
        rng, shape = np.random.default_rng([seed, 0]), (n, self.d_vocab)
        shifts = rng.integers(N_LABELS, size=shape) * (rng.random(shape) < self.relabelled)
        return self._batch(shifts, rng, component=0)

    def sample_ood(self, n, *, seed=0):
        """No item has its usual label."""
        rng = np.random.default_rng([seed, 1])
        return self._batch(rng.integers(1, N_LABELS, (n, self.d_vocab)), rng, component=-1)

    def _batch(self, shifts, rng, component):
        n, rows = len(shifts), np.arange(len(shifts))[:, None]
        shown = rng.integers(N_LABELS, self.d_vocab, (n, N_SHOWN))
        items = shown[rows, rng.integers(N_SHOWN, size=(n, N_PAIRS))]
        items = np.c_[items, items[rows, rng.integers(N_PAIRS, size=(n, 1))]]  # the query
        labels = torch.from_numpy((items + shifts[rows, items]) % N_LABELS)
        tokens = torch.stack([torch.from_numpy(items), labels], dim=2).flatten(1)[:, :-1]
        targets = torch.full_like(tokens, -100)
        targets[:, ::2] = labels
        mask, truth = torch.ones_like(tokens).bool(), one_hot(targets.clamp(min=0)).log()
        components = torch.full((n,), component)
        return ml.Batch(tokens, targets, mask, components, truth, self.scored_tokens, self)


def main(out):
    recipe = {"steps": 1000, "batch_size": 32, "optimizer": "muon", "checkpoints_per_decade": 3}
    for relabelled in (0, 0.25):
        task, name = Classification(relabelled), f"{out}/relabelled={relabelled}"
        ml.testing.check_task(task)
        run = ml.train(task, name, **recipe)
        swapped = task.sample_ood(1000)
        fit = ml.decompose(run, task, data=swapped, positions=-1)
        ml.save_result(fit, f"{name}.nc")
        print(f"\n{relabelled:.0%} relabelled in training: weights at the query, labels swapped")
        print(fit["weight"].to_pandas().assign(r2=fit["r2"]).round(2))


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "out/classification")
