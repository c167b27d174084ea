"""The figures of `statistics_used` in docs/results.md.

python -m benchmarks.statistics_used planted [SEED ...]
python -m benchmarks.statistics_used demo RUN ...
python -m benchmarks.statistics_used mechanisms RUNS.toml STEP ...
python -m benchmarks.statistics_used coins RUN ...
"""

import sys
import time
from collections import Counter

import mixlens as ml
from mixlens.interp.analyses.statistics import StatisticsReader
from tests.planted_algorithms import planted_algorithms

DEMO = {
    "statistics": ["token", "unigram", "successors", "bigram"],
    "positions": "50%:",
    "learn": False,
    "n_sequences": 800,
}


def planted(*seeds):
    """Each planted algorithm, with the seed of the matrices and of the analysis varied together."""
    for seed in map(int, seeds or range(5)):
        task = ml.MarkovMixture(32, seed=seed)
        read = StatisticsReader(task, seed=seed)
        for name, (predictor, expected) in planted_algorithms(task).items():
            used = read(predictor)
            verdict = "right" if used["reads"] == expected else "WRONG"
            print(seed, verdict, name, used["reads"].item(), f"{used['best_r2']:.3f}", sep="\t")


def demo(*runs):
    """How many checkpoints are explained, with the demo's settings."""
    for run in runs:
        start = time.process_time()
        used = ml.statistics_used(ml.open_series(run), **DEMO)
        differs = used["reads"] != "nothing"
        counts = f"{int((used['explained'] & differs).sum())} of {int(differs.sum())}"
        missed = [
            f"step {step}: R² {at['best_r2']:.3f}, ceiling {at['ceiling']:.3f}"
            for step in used["step"].values[~used["explained"].values]
            for at in [used.sel(step=step)]
        ]
        gap = float((used["ceiling"] - used["best_r2"]).median())
        print(
            run, counts, f"gap {gap:.3f}", f"{time.process_time() - start:.1f} s", *missed, sep="\t"
        )


def mechanisms(runs, *steps):
    """The best statistic beside the blend of the task's mechanisms, at the nearest checkpoints."""
    sweep = ml.open_sweep(runs)
    for point in sweep.points:
        series = sweep.series(**point)
        read = StatisticsReader(series.task, positions="50%:", n_sequences=300)
        for wanted in map(int, steps):
            model = series.load(step := min(series.steps, key=lambda s: abs(s - wanted)))
            used = read(model)
            options = {"space": "probability", "positions": "50%:", "n_sequences": 60}
            four = ml.decompose(model, series.task, **options)["r2"]
            figures = [four, used["r2"].sel(statistic="bigram"), used["best_r2"], used["ceiling"]]
            print(point, step, used["reads"].item(), *(f"{x:.3f}" for x in figures), sep="\t")


def coins(*runs):
    """What each noise knockout of the coins study reads."""
    tally, read = Counter(), None
    for run in runs:
        series = ml.open_series(run)
        knockouts = ["indices", "all-but-one-index"]
        read = read or StatisticsReader(
            series.task, knockouts=knockouts, ablation="noise", n_sequences=400
        )
        used = read(series.load(series.steps[-1]))
        for part in used["part"].values[1:]:
            at = used.sel(part=part)
            tally[at["reads"].item()] += 1
            figures = (f"{at[name]:.3f}" for name in ("best_r2", "ceiling", "noise"))
            print(run, part, at["reads"].item(), *figures, at["description"].item(), sep="\t")
    print(dict(tally))


if __name__ == "__main__":
    sections = {section.__name__: section for section in (planted, demo, mechanisms, coins)}
    if len(sys.argv) < 2 or sys.argv[1] not in sections:
        sys.exit(__doc__)
    sections[sys.argv[1]](*sys.argv[2:])
