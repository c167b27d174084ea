"""Timing that is fair on a busy machine: contenders take turns, and the median counts."""

import statistics
import time
from collections.abc import Callable, Mapping


def race(contenders: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Median seconds for each contender. The caller has run each once, to compare results."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, function in contenders.items():
            start = time.perf_counter()
            function()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(values) for name, values in times.items()}


def report(title: str, seconds: Mapping[str, float], *notes: str) -> None:
    ours = seconds["mixlens"]
    others = [
        f"{k} {v * 1e3:,.1f} ms ({v / ours:.1f}x)" for k, v in seconds.items() if k != "mixlens"
    ]
    print(f"{title}: " + "; ".join([f"mixlens {ours * 1e3:,.1f} ms", *others, *notes]), flush=True)
