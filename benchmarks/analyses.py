"""Every analysis with default options, beside the forward passes that it needs, as Markdown.

Times are CPU seconds on one thread. Each ratio is between times of the same run, so it holds on a
busy machine too.
"""

import functools
import multiprocessing
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.harness import observe
from benchmarks.jobs import ENTRIES, Job, subjects

FOLDER = Path("out/bench")
MODELS = list(subjects(FOLDER))
MOST_BYTES = 2e9
# An analysis that needs more passes than this ablates many parts, and may take four stock passes.
_FEW_PASSES = 8
# The most that these may cost on distilgpt2, as a share of the passes that they need.
_TARGETS = {"knockout": 0.5, "path_patch": 2.5, "screen": 1}


class Timing(NamedTuple):
    seconds: float
    needed: float
    peak: float


def _seconds(function: Callable[[], Any]) -> float:
    start = time.process_time()
    function()
    return time.process_time() - start


@functools.cache
def _seconds_of_pass(one_pass: Callable[[], Any]) -> float:
    return min(_seconds(one_pass) for _ in range(3))


def _time_stock_pass() -> float:
    torch.set_num_threads(1)
    paper = subjects(FOLDER)["paper"]
    paper.job("loss")  # loads the model
    return _seconds(paper.stock_pass)


@functools.cache
def _seconds_of_stock_pass() -> float:
    """In a new process, since its time depends on what malloc has kept from earlier work."""
    subjects(FOLDER)["paper"].job("loss")  # trains the model
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        seconds = pool.apply(_time_stock_pass)
    print(f"1 TL is {seconds:.1f} s", file=sys.stderr)
    return seconds


def _measure(job: Job) -> Timing:
    """A quick analysis is run again, since a first call also imports and compiles."""
    needed, runs = job.passes * _seconds_of_pass(job.one_pass), []
    peak = observe(lambda: runs.append(_seconds(job.call)))[2]
    if runs[0] < 3:
        runs.append(_seconds(job.call))
    return Timing(min(runs), needed, peak)


def _marked(text: str, missed: bool) -> str:
    return f"**{text}**" if missed else text


def _cell(name: str, model: str, job: Job, stock: float | None) -> str:
    seconds, needed, peak = _measure(job)
    ratio = seconds / needed
    missed = model == "distilgpt2" and ratio > _TARGETS.get(name, ratio)
    cell = f"{seconds:.2f} / {needed:.2f} = {_marked(f'{ratio:.1f}', missed)}"
    cell += ", " + _marked(f"{peak / 1e6:,.0f} MB", peak > MOST_BYTES)
    if stock is not None:
        limit = 1 if job.passes <= _FEW_PASSES else 4
        cell += ", " + _marked(f"{seconds / stock:.2f} TL", seconds > limit * stock)
    return cell


def main(names: Sequence[str], models: Sequence[str]) -> bool:
    """Print the table, and return whether every analysis ran. Bold figures miss their target."""
    torch.set_num_threads(1)
    cells: dict[tuple[str, str], str] = {}
    for model in models:
        subject = subjects(FOLDER)[model]
        stock = _seconds_of_stock_pass() if model.startswith("paper") else None
        for name in names:
            if (job := subject.job(name)) is None:
                continue
            try:
                cells[name, model] = note = _cell(name, model, job, stock)
            except Exception as error:  # one failure mustn't cost the rest of a long run
                cells[name, model], note = "failed", repr(error)
            print(f"{model}, {name}: {note}", file=sys.stderr, flush=True)
    print(f"\n| analysis | {' | '.join(models)} |\n|---|{'---|' * len(models)}")
    for name in names:
        row = " | ".join(cells.get((name, model), "") for model in models)
        print(f"| `{ENTRIES[name].command}` | {row} |")
    return "failed" not in cells.values()
