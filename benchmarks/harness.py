"""Timing that is fair on a busy machine: contenders take turns, and the median counts."""

import ctypes
import functools
import gc
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

Contenders = Mapping[str, Callable[[], Any]]


def _status(field: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


def observe(function: Callable[[], Any]) -> tuple[Any, float, float]:
    """The result, the seconds, and the peak bytes above the idle process (NaN off Linux)."""
    gc.collect()
    try:
        ctypes.CDLL("libc.so.6").malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        idle = _status("VmRSS")
    except OSError:
        idle = None
    start = time.perf_counter()
    result = function()
    return result, time.perf_counter() - start, np.nan if idle is None else _status("VmHWM") - idle


@functools.cache
def matmul_rate() -> float:
    """FLOP/s of the best of several large single-precision products, by torch's or numpy's BLAS."""
    a = torch.randn(2048, 2048)
    products = [functools.partial(lambda x: x @ x, array) for array in (a, a.numpy())]
    return 2 * 2048**3 / min(observe(product)[1] for product in products for _ in range(4))


def race(
    title: str, contenders: Contenders, rounds: int, *, flops: float = 0, tolerance: float = 1e-3
) -> None:
    """Check that all give the same result, then time them. With 0 rounds the checked call counts."""
    first = {name: observe(function) for name, function in contenders.items()}
    for result, _, _ in first.values():
        np.testing.assert_allclose(result, first["mixlens"][0], atol=tolerance)
    times = {name: [] if rounds else [seconds] for name, (_, seconds, _) in first.items()}
    for _ in range(rounds):
        for name, function in contenders.items():
            start = time.perf_counter()
            function()
            times[name].append(time.perf_counter() - start)
    ours = statistics.median(times["mixlens"])
    print(title + (f" ({flops / ours / matmul_rate():.0%} of the matmul rate)" if flops else ""))
    for name, values in times.items():
        median, peak = statistics.median(values), first[name][2] / 1e6
        print(
            f"  {name:16}{median * 1e3:12,.1f} ms{median / ours:7.1f}x{peak:9,.0f} MB", flush=True
        )
