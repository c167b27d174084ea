"""Decomposition, decoding and sampling, against what a notebook would do."""

import tempfile

import numpy as np
import scipy.optimize
import torch
from torch import Tensor
from transformer_lens.cache.key_value_cache import TransformerLensKeyValueCache

import mixlens as ml
from benchmarks.harness import observe, race


def _decomposition(folder: str) -> None:
    task = ml.MarkovMixture(64, 10, length=512)
    recipe = {"steps": 4, "batch_size": 2, "first_checkpoint": 1}
    series = ml.train(task, folder, model={"d_model": 64}, **recipe)

    @torch.no_grad()
    def notebook() -> list[np.ndarray]:
        """Weights alone: no held-out check, no OOD KL and no intervals."""
        tokens = task.sample(60).tokens
        columns = [mechanism(tokens).exp().flatten() for mechanism in task.mechanisms().values()]
        design = np.stack([*columns, np.full(len(columns[0]), 0.1)], axis=1).astype(float)
        design, found = np.vstack([design, np.full(5, 1e4)]), []
        for model in map(series.load, series.steps):
            seen = torch.cat([model(part) for part in tokens.split(4)]).softmax(dim=-1).flatten()
            found.append(scipy.optimize.nnls(design, np.append(seen, 1e4))[0])
        return found

    def ours() -> np.ndarray:
        return ml.decompose(series, space="probability", n_sequences=60)["weight"].values

    title = f"decomposition, paper: {len(series)} checkpoints, 60 x 512"
    race(title, {"mixlens": ours, "TransformerLens": notebook}, 1)


def _mechanisms() -> None:
    task = ml.MarkovMixture(2048, 10, length=512)
    tokens = task.sample(300).tokens
    _, seconds, peak = observe(lambda: [m(tokens) for m in task.mechanisms().values()])
    print(f"four mechanisms, n = 2048, 300 x 512: {seconds:.1f} s, {peak / 1e6:.0f} MB")


def _decoding() -> None:
    task = ml.DyckMixture(["()[]", "(){}", "[]{}"])
    model = ml.build_model(
        task,
        ml.ModelConfig(n_layers=3, d_model=20, n_heads=5, positional_embedding_type="sinusoidal"),
    )
    prompts = torch.randint(3, 9, (64, 10), generator=torch.Generator().manual_seed(0))

    @torch.no_grad()
    def cached(new: int) -> Tensor:
        cache, parts = (
            TransformerLensKeyValueCache.init_cache(model.cfg, "cpu", len(prompts)),
            [prompts],
        )
        for _ in range(new):
            logits = model(
                parts[-1], past_kv_cache=cache, attention_mask=torch.ones_like(parts[-1])
            )
            parts.append(logits[:, -1:].argmax(dim=-1))
        return torch.cat(parts, dim=1)

    for new in (24, 200):
        contenders = {
            "mixlens": lambda new=new: ml.decode(model, prompts, max_new_tokens=new).tokens,
            "TransformerLens": lambda new=new: cached(new),
        }
        race(f"greedy decoding, Dyck: 64 prompts, {new} tokens", contenders, 3)


def _sampling() -> None:
    task = ml.MarkovMixture(64, 10, length=512)

    def notebook() -> Tensor:
        chain = torch.multinomial(task.prior, 1024, replacement=True)
        states = [torch.multinomial(task.stationary[chain], 1)[:, 0]]
        for _ in range(511):
            states.append(torch.multinomial(task.matrices[chain, states[-1]], 1)[:, 0])
        return torch.stack(states, dim=1)

    def shares(tokens: Tensor) -> Tensor:
        return tokens.flatten().bincount() / tokens.numel()

    contenders = {
        "mixlens": lambda: shares(task.sample(1024).tokens),
        "torch loop": lambda: shares(notebook()),
    }
    race("sampling, paper: 1,024 x 512", contenders, 5, tolerance=0.01)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        _decomposition(folder)
    _mechanisms()
    _decoding()
    _sampling()
