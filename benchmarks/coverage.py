"""How often the 95% intervals contain the value that a large sample gives.

    mixlens study markov --out demo
    python -m benchmarks.coverage "demo/runs/n_chains=32,seed=0"

Each repeat draws fresh prompts, which are also the reference. The model is that run's last
checkpoint, in which mlp0 is the strongest part, 0.3 the strongest head, and 0.1 a weak one.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, get_args

import numpy as np
import xarray as xr

import mixlens as ml
from mixlens.interp.interventions.replacements import Ablation
from mixlens.interp.stats.bootstrap import TOO_FEW

PARTS = ["mlp0", "0.1"]
REPEATS = {10: 100, 30: 200, 300: 150}
LARGE_SIZE = 6000

Measure = Callable[..., tuple[np.ndarray, bool]]
"""From `n_sequences` and `seed` to `[strong or weak, value or low or high]`, and whether it warned."""


def _ends(result: xr.Dataset, name: str, **where: Any) -> list[float]:
    return [result[name + end].sel(where).item() for end in ("", "_low", "_high")]


def _warned(result: xr.Dataset) -> bool:
    return TOO_FEW in result["warnings"].item()


def measures(model: Any, task: Any) -> Iterator[tuple[str, Measure]]:
    def knockout(**options: Any) -> tuple[np.ndarray, bool]:
        result = ml.ablate(model, task, PARTS, draws=1, **options)
        return np.array([_ends(result, "effect", part=part) for part in PARTS]), _warned(result)

    def attribute(**options: Any) -> tuple[np.ndarray, bool]:
        result = ml.attribute(model, task, **options)
        strong = _ends(result, "weight_change", layer=0, head=3, mechanism="BLBA")
        weak = _ends(result, "weight_change", layer=0, head=1, mechanism="BLBA")
        return np.array([strong, weak]), _warned(result)

    def decompose(**options: Any) -> tuple[np.ndarray, bool]:
        result = ml.decompose(model, task, controls=False, **options)
        ends = [_ends(result, "weight", mechanism=name) for name in ("BLBA", "ULBA")]
        return np.array(ends), _warned(result)

    def faithfulness(**options: Any) -> tuple[np.ndarray, bool]:
        circuits = [ml.Circuit("*.* mlp*", model=model) - part for part in PARTS]
        results = [ml.circuits.faithfulness(each, model, task, **options) for each in circuits]
        return np.array([_ends(each, "faithfulness") for each in results]), _warned(results[0])

    for ablation in get_args(Ablation):
        yield f"knockout, {ablation}", partial(knockout, ablation=ablation)
    yield from {
        "attribute": attribute,
        "decompose": decompose,
        "faithfulness": faithfulness,
    }.items()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="the folder of the run")
    parser.add_argument("--only", default="", help="measure the rows whose name has this text")
    parser.add_argument("--seed", type=int, default=50_000, help="of the first repeat")
    parser.add_argument("--length", type=int, default=24, help="of the prompts")
    arguments = parser.parse_args()
    series = ml.open_series(arguments.run)
    task = ml.MarkovMixture.from_matrices(series.task.matrices, length=arguments.length)
    print("| |", " | ".join(f"{n} prompts" for n in REPEATS), "| value | seconds |")
    print("|---" * (len(REPEATS) + 3) + "|")
    for name, measure in measures(series.load(), task):
        if arguments.only not in name:
            continue
        start, cells = time.process_time(), []
        seeds = iter(range(arguments.seed, arguments.seed + 10**6))
        truth = measure(n_sequences=LARGE_SIZE, seed=next(seeds))[0][:, 0]
        for n, repeats in REPEATS.items():
            runs = [measure(n_sequences=n, seed=next(seeds)) for _ in range(repeats)]
            ends = np.array([run[0] for run in runs])
            covered = ((ends[..., 1] <= truth) & (truth <= ends[..., 2])).mean(axis=0)
            mark = "†" * all(run[1] for run in runs)
            cells.append(" / ".join(f"{100 * share:.1f}" for share in covered) + mark)
        cells += [
            " / ".join(f"{value:.3f}" for value in truth),
            f"{time.process_time() - start:.0f}",
        ]
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
