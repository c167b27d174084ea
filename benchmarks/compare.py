"""How often `compare` finds an effect that isn't there, and how often it finds one that is.

    python -m benchmarks.compare

It passes if no rate of false findings is above 5% by more than 2.5 standard errors of this
simulation, their mean is at most 5%, and ten seeds find an effect of three standard deviations in
90% of studies or more. It calls the tests behind `compare` directly, which is far faster.
"""

import sys
from collections.abc import Callable

import numpy as np

from mixlens.interp.analyses.comparison import paired_tests
from mixlens.interp.bootstrap import Array

ALPHA, STUDIES = 0.05, 1000
SEEDS, CELLS = (3, 5, 6, 8, 10), (1, 200)
Draw = Callable[[np.random.Generator, tuple[int, ...]], Array]


def correlated(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    return 0.95 * rng.normal(size=(*shape[:-1], 1)) + 0.3 * rng.normal(size=shape)


RUNS: dict[str, Draw] = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "normal, cells correlated at 0.9": correlated,
    "log-normal": lambda rng, shape: rng.lognormal(size=shape),
    "in [0, 1], half of them at 0": lambda rng, shape: rng.normal(0, 0.6, shape).clip(0, 1),
    "accuracy on ten prompts": lambda rng, shape: rng.binomial(10, 0.9, shape) / 10,
    "near 0 or near 1, by a coin toss": lambda rng, shape: (
        rng.integers(2, size=shape) + rng.normal(0, 0.02, shape)
    ),
}
"""Each run's values, `[condition, seed, cell]`, where the conditions don't differ."""


def false_findings(draw: Draw, seeds: int, cells: int) -> float:
    rng = np.random.default_rng(0)
    studies = (np.subtract(*draw(rng, (2, seeds, cells))) for _ in range(STUDIES))
    return float(np.mean([(paired_tests(x, ALPHA).p_value <= ALPHA).any() for x in studies]))


def power(effect: float, seeds: int, cells: int) -> float:
    """One cell differs by `effect` standard deviations of the normal differences."""
    rng, planted = np.random.default_rng(0), effect * (np.arange(cells) == 0)
    studies = (rng.normal(planted, 1, (seeds, cells)) for _ in range(STUDIES))
    return float(np.mean([paired_tests(x, ALPHA).mean.low[0] > 0 for x in studies]))


def row(title: str, rate: Callable[..., float], first: object) -> Array:
    rates = np.array([[rate(first, seeds, cells) for cells in CELLS] for seeds in SEEDS])
    columns = (" / ".join(f"{100 * x:.3g}" for x in pair) for pair in rates)
    print(f"| {title} | {' | '.join(columns)} |", flush=True)
    return rates


def main() -> bool:
    print(f"Percent of {STUDIES:,} studies with a finding, for 1 test / for 200 tests\n")
    print(f"| each run's value | {' | '.join(f'{n} seeds' for n in SEEDS)} |")
    print("|---" * (len(SEEDS) + 1) + "|")
    false = np.array([row(kind, false_findings, draw) for kind, draw in RUNS.items()])
    row("power: one true difference of 1.5 standard deviations", power, 1.5)
    found = row("power: one of 3 standard deviations", power, 3.0)
    limit = ALPHA + 2.5 * np.sqrt(ALPHA * (1 - ALPHA) / STUDIES)
    return bool(false.max() <= limit and false[:, 2:].mean() <= ALPHA and found[-1].min() >= 0.9)


if __name__ == "__main__":
    sys.exit(0 if main() else "compare misses its level or its power")
