"""Time and peak memory at the usual size, and at ten times that."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import mixlens as ml
from benchmarks.harness import observe


def _compare(title: str, usual: int, make: Callable[[int], Callable[[], Any]]) -> None:
    make(2)()
    (_, few, low), (_, many, high) = (observe(make(size)) for size in (usual, 10 * usual))
    print(
        f"{title}, {usual} and {10 * usual}: {few:.2f} s and {many:.2f} s ({many / few:.1f}x); "
        f"{low / 1e6:.0f} MB and {high / 1e6:.0f} MB",
        flush=True,
    )


def main() -> None:
    task = ml.MarkovMixture()
    model = ml.build_model(task)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        ml.train(task, folder / "run", steps=0)
        file = folder / "run" / "step_000000.safetensors"

        def checkpoints(size: int) -> Callable[[], Any]:
            series = ml.open_series(dict.fromkeys(range(size), file), task=task)
            return partial(ml.decompose, series, n_sequences=100)

        def runs(size: int) -> Callable[[], Any]:
            study = {"train": {"steps": 10}, "sweep": {"seed": list(range(size))}}
            study["analyses"] = {"context": {"n_sequences": 50}}
            return partial(ml.run_study, study, folder / str(size), jobs=1, progress=False)

        _compare("decomposition of checkpoints", 20, checkpoints)
        _compare(
            "knockouts on prompts",
            300,
            lambda n: partial(ml.knockout, model, task.sample(n).tokens, ablation="mean"),
        )
        _compare("a study of runs", 6, runs)
