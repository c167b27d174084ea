"""Stacked runs on a GPU, beside stock TransformerLens and against the targets.

Without a GPU it runs at a reduced size, which shows that it works and says nothing of the targets.
"""

import itertools
import math
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import xarray as xr

import mixlens as ml
from benchmarks.training import stepper
from mixlens.models.training.trainer import Trainer
from mixlens.studies.document import read_document
from mixlens.studies.placement import find_gpu, form_stacks
from mixlens.studies.plan import plan_document

GPU = find_gpu("cuda")
ON_CPU = {} if GPU else {"device": "cpu", "compile": False}
# The preset, the most milliseconds for a step of one run, and the least gain over stock.
ROWS = {
    "paper": ("markov-paper-gpu", 1.6, 14),
    "demo": ("markov-dense", 0.05, 0),
    "coins-paper": ("coins-paper-gpu", math.inf, 8),
    "dyck-paper": ("dyck-paper-gpu", math.inf, 8),
}
DENSE_SECONDS = 300


def _verdict(met: bool) -> str:
    return ("met" if met else "MISSED") if GPU else "not judged on a CPU"


def _milliseconds(step: Callable[[], object], count: int) -> float:
    step()  # compiles and captures
    wait = torch.cuda.synchronize if GPU else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(count):
        loss = step()
    wait()
    seconds = time.perf_counter() - start
    assert torch.as_tensor(loss).isfinite().all(), "a run diverged"
    return 1e3 * seconds / count


def _step(title: str, preset: str, most: float, gain: float) -> None:
    """The stack is the first that the study would form. Stock has float32, AdamW and no dropout."""
    overrides = ON_CPU | {"analyses": {}, "steps": 10**6} | ({} if GPU else {"batch_size": 2})
    with tempfile.TemporaryDirectory() as out:
        study = plan_document(read_document(preset, overrides))
        runs = [run.training(Path(out)) for run in study.runs]
        stack = (form_stacks(runs, 1, GPU[1]) if GPU else form_stacks(runs, 1, 0, 2))[0]
    trainer, steps, first = Trainer(stack), itertools.count(1), stack[0]
    # Data is drawn for up to 1,024 steps at once. Our steps span several such draws.
    ours = _milliseconds(lambda: trainer.step(next(steps)), 2048 if GPU else 4) / len(stack)
    model = ml.build_model(first.task, first.model).to(first.recipe.device, print_details=False)
    stock = _milliseconds(stepper(model, first), 256 if GPU else 4)
    targets = [f"{most} ms"] * (most < math.inf) + [f"{gain}x"] * (gain > 0)
    print(
        f"  {title:12} stack of {len(stack):3}{ours:9.3f} ms, stock{stock:7.1f} ms{stock / ours:7.1f}x"
        f"  target {' and '.join(targets)}: {_verdict(ours <= most and stock / ours >= gain)}",
        flush=True,
    )


def _dense(command: str, out: Path, precision: str) -> float:
    """The seconds that a command takes on `markov-dense`, start-up and compilation included."""
    settings = ON_CPU | {"precision": precision}
    if not GPU:
        settings |= {"sweep.n_chains": [4, 128], "sweep.seed": [0, 1], "steps": 400}
        settings |= {"first_checkpoint": 100, "analyses.decomposition.n_sequences": 40}
    words = [sys.executable, "-m", "mixlens", command, "markov-dense", "--out", str(out)]
    words += [f"--set={key}={value}" for key, value in settings.items()]
    start = time.perf_counter()
    if (done := subprocess.run(words, capture_output=True, text=True)).returncode:
        raise SystemExit(done.stderr)
    return time.perf_counter() - start


def boundaries_agree(result: xr.Dataset, reference: xr.Dataset) -> np.ndarray:
    """For each n and boundary: is the median seed in the reference's band, or a checkpoint off it?"""
    steps, agree = reference["step"].values, []
    for mechanism, edge in ("BICL", "start"), ("BICL", "end"), ("BLBA", "start"):
        own, other = (ml.phase_boundaries(r, mechanism=mechanism) for r in (result, reference))
        values = np.stack([own[f"{edge}_median"], other[f"{edge}_low"], other[f"{edge}_high"]])
        # "Never" comes after the last checkpoint. An end is NaN where no seed enters the phase.
        median, low, high = np.searchsorted(steps, values[:, ~np.isnan(values).any(axis=0)])
        agree += list((low - 1 <= median) & (median <= high + 1))
    return np.array(agree)


def main() -> None:
    print(
        f"a step of one run, with its data, on {torch.cuda.get_device_name() if GPU else 'a CPU'}"
    )
    for title, row in ROWS.items():
        _step(title, *row)
        torch.cuda.empty_cache()
    with tempfile.TemporaryDirectory() as folder:
        half, single = Path(folder, "bfloat16"), Path(folder, "float32")
        training, analysis = (_dense(command, half, "bfloat16") for command in ("train", "study"))
        print(
            f"markov-dense: {training:.0f} s of training, {analysis:.0f} s of analysis and figures"
            f"  target {DENSE_SECONDS} s in all: {_verdict(training + analysis <= DENSE_SECONDS)}",
            flush=True,
        )
        _dense("study", single, "float32")
        agree = boundaries_agree(
            *(ml.load_result(out / "results" / "decomposition.nc") for out in (half, single))
        )
    print(
        f"bfloat16: {agree.sum()} of {len(agree)} boundaries are within float32's band over seeds"
        f"  target all: {_verdict(agree.all())}"
    )
