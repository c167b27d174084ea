"""How well `implicit_prior` finds the components that a predictor knows, and what it costs.

    python -m benchmarks.implicit_prior planted --chains 32 --states 4 --seeds 5
    python -m benchmarks.implicit_prior runs "demo/runs/n_chains=16,seed=0" --prompts fresh

`planted` counts right and false calls on predictors whose knowledge is known. `runs` fits the last
checkpoint of each run, or of each run that a manifest lists.
"""

import argparse
import time
from collections import Counter, defaultdict
from typing import Any

import numpy as np

import mixlens as ml
from mixlens.interp.analyses.implicit_prior import PriorFitter
from tests.planted_algorithms import blend, planted_algorithms, third_of

RECOVERED = 0.1


def suite(task: Any) -> dict[str, tuple[Any, int]]:
    """By name: a predictor, and how many of the first training chains it knows."""
    known = dict.fromkeys(["ULBA", "BLBA", "tempered BLBA", "windowed BLBA"], task.n_chains)
    known |= {"Bayes over a third": third_of(task).n_chains, "lag-2 matrix": 1}
    planted = {name: (f, known.get(name, 0)) for name, (f, _) in planted_algorithms(task).items()}
    half = blend((0.5, task.bayes), (0.5, task.mechanisms()["BICL"]))
    return planted | {"half BLBA, half BICL": (half, task.n_chains)}


def planted(chains: int, states: int, seeds: int) -> None:
    tally: dict[str, Counter[str]] = defaultdict(Counter)
    r2 = defaultdict(list)
    for seed in range(seeds):
        task = ml.MarkovMixture(chains, states, seed=seed)
        fit = PriorFitter(task, seed=seed)
        for name, (predictor, known) in suite(task).items():
            result = fit(predictor)
            called = result["memorised"].values
            tally[name].update(right=int(called[:known].sum()), false=int(called[known:].sum()))
            tally[name].update(known=known, unknown=chains - known)
            r2[name].append(result["r2"].item())
    print("| predictor | R² | known chains called | unknown chains called |\n|---|---|---|---|")
    for name, n in tally.items():
        fits = f"{min(r2[name]):.2f}–{max(r2[name]):.2f}"
        print(
            f"| {name} | {fits} | {n['right']} of {n['known']} | {n['false']} of {n['unknown']} |"
        )


def runs(paths: list[str], prompts: Any) -> None:
    for path in paths:
        if path.endswith(".toml"):
            sweep = ml.open_sweep(path)
            opened = [sweep.series(**point) for point in sweep.points]
        else:
            opened = [ml.open_series(path)]
        for series in opened:
            model, start = series.load(), time.process_time()
            result = ml.implicit_prior(model, series.task, prompts=prompts)
            seconds, distance = time.process_time() - start, result["distance"].values
            print(
                f"{series.path}, step {series.steps[-1]}: R² {result['r2'].item():.2f}, temperature "
                f"{result['temperature'].item():.1f}, {result['n_memorised'].item()} of "
                f"{len(distance)} memorised, {(distance <= RECOVERED).sum()} within {RECOVERED}, "
                f"median distance {np.median(distance):.3f} against "
                f"{result['placebo_distance'].item():.3f}, {seconds:.1f} core-seconds with the null",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["planted", "runs"])
    parser.add_argument("paths", nargs="*")
    parser.add_argument("--chains", type=int, default=32)
    parser.add_argument("--states", type=int, default=4)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--prompts", choices=["training", "fresh"], default="training")
    args = parser.parse_args()
    if args.what == "planted":
        planted(args.chains, args.states, args.seeds)
    else:
        runs(args.paths, args.prompts)
