"""Sweeps over all heads, against the usual loop over `run_with_hooks` and the same in nnsight."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from nnsight import NNsight
from torch import Tensor

import mixlens as ml
from benchmarks.harness import race

Run = Callable[[Tensor, int, int, Any], Tensor]
"""Logits on some tokens, with one head's output replaced."""
_ROWS = 4


def _by_hooks(model: Any) -> Run:
    def run(tokens: Tensor, layer: int, head: int, value: Any) -> Tensor:
        def edit(z: Tensor, hook: Any) -> None:
            z[:, :, head] = value

        return model.run_with_hooks(tokens, fwd_hooks=[(f"blocks.{layer}.attn.hook_z", edit)])

    return run


def _by_nnsight(model: Any) -> Run:
    traced = NNsight(model)

    def run(tokens: Tensor, layer: int, head: int, value: Any) -> Tensor:
        with traced.trace(tokens):
            traced.blocks[layer].attn.hook_z.output[:, :, head] = value
            logits = traced.output.save()
        return logits

    return run


@torch.no_grad()
def _loop(model: Any, run: Run, tokens: Tensor, others: Tensor | None, rows: int) -> np.ndarray:
    """The change of loss for each head. Small batches keep the attention matrices near the cache."""
    effects = np.zeros((model.cfg.n_layers, model.cfg.n_heads))
    for start in range(0, len(tokens), rows):
        part, cache = tokens[start : start + rows], None
        if others is not None:
            wanted = [f"blocks.{layer}.attn.hook_z" for layer in range(model.cfg.n_layers)]
            cache = model.run_with_cache(others[start : start + rows], names_filter=wanted)[1]

        def loss(logits: Tensor, part: Tensor = part) -> float:
            return F.cross_entropy(logits[:, :-1].flatten(0, 1), part[:, 1:].flatten()).item()

        before = loss(model(part))
        for layer, head in itertools.product(*map(range, effects.shape)):
            value = 0 if cache is None else cache["z", layer][:, :, head]
            effects[layer, head] += (loss(run(part, layer, head, value)) - before) * len(part)
    return effects / len(tokens)


def _race(
    title: str, build: Callable[[], Any], tokens: Tensor, others: Tensor | None, rounds: int
) -> None:
    # nnsight leaves hooks on the model that it wraps, so it has one of its own.
    model, wrapped = build(), build()
    hooks, traced = _by_hooks(model), _by_nnsight(wrapped)

    def ours() -> np.ndarray:
        if others is None:
            return ml.knockout(model, tokens, ablation="zero")["effect"].values
        return ml.circuits.patch(model, tokens, others, metric="loss")["effect"].values

    contenders = {
        "mixlens": ours,
        "TransformerLens": lambda: _loop(model, hooks, tokens, others, _ROWS),
        "nnsight": lambda: _loop(wrapped, traced, tokens, others, _ROWS),
    }
    if others is None:
        contenders["TL, one batch"] = lambda: _loop(model, hooks, tokens, None, len(tokens))
    race(title, contenders, rounds)


def main() -> None:
    task = ml.MarkovMixture(64, 10, length=512)
    tokens, others = (task.sample(32, seed=seed).tokens for seed in range(2))

    def markov() -> Any:
        return ml.build_model(task, ml.ModelConfig(d_model=64))

    _race("knockouts, paper: 8 heads, 32 x 512", markov, tokens, None, 2)
    _race("patching, paper: 8 heads, 32 x 512", markov, tokens, others, 1)
