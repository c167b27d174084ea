"""What a study will cost, from a few timed steps and analyses on this machine."""

import contextlib
import math
import os
import statistics
import time
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from mixlens.errors import MixlensError
from mixlens.interp.computing import adjusted
from mixlens.models.config import checkpoint_steps
from mixlens.models.loading.reader import Reader
from mixlens.models.precision import threads
from mixlens.models.series import Series
from mixlens.models.training.data import parameter_count, step_flops
from mixlens.models.training.stack import Training, initial_model
from mixlens.models.training.trainer import Trainer
from mixlens.studies.measuring import Measurement
from mixlens.studies.placement import form_stacks, local_processes, require_gpus
from mixlens.studies.plan import Run, Study

_TIMED_TOKENS = 2**13
_TIMED_STEPS, _TIMED_GPU_STEPS = 8, 200
_ANALYSED_TOKENS = 2**14


@dataclass(frozen=True)
class Cost:
    """Seconds of work over all runs, and bytes. `memory` is that of one worker."""

    runs: int
    jobs: int
    training: float
    analysis: float
    memory: float
    disk: float

    def __str__(self) -> str:
        rounds = math.ceil(self.runs / self.jobs)
        wall = (self.training + self.analysis) / self.runs * rounds
        memory = f"{self.memory / 1e9:.1f} GB of memory for each job, " if self.memory else ""
        return (
            f"Estimate for {self.runs} runs, {self.jobs} at a time: about {_duration(wall)} "
            f"({_duration(self.training)} of training and {_duration(self.analysis)} of analysis in "
            f"all), {memory}{self.disk / 1e6:,.0f} MB of checkpoints."
        )


def _duration(seconds: float) -> str:
    units = ("days", 86_400), ("h", 3600), ("min", 60), ("s", 1)
    name, size = next((unit for unit in units if seconds >= 2 * unit[1]), units[-1])
    return f"{seconds / size:.1f} {name}"


def estimate_cost(study: Study, jobs: int | None = None, stack: int | None = None) -> Cost:
    """The first and the last run are timed, and the others scaled from them by their FLOPs."""
    runs, recipes = study.runs, [run.recipe for run in study.runs]
    require_gpus(recipes)
    processes = local_processes(recipes, jobs)
    # No folder has this path, so every run counts as yet to start.
    trainings = [run.training(Path(os.devnull)) for run in runs]
    stacks = form_stacks(trainings, processes.training, processes.gpu_memory, stack)
    sizes = {member.folder: len(members) for members in stacks for member in members}
    timed = [trainings[0], trainings[-1]] if len(runs) > 1 else trainings
    per_flop = statistics.mean(_seconds_per_flop(run, sizes[run.folder]) for run in timed)
    training = per_flop * sum(run.flops for run in runs)
    analysis = sum(
        sum(each.covers(run.point) for run in runs) * _analysis_seconds(runs[-1], each)
        for each in study.analyses.values()
    )
    # The resume file holds the weights and two moments.
    files = [(len(checkpoint_steps(run.recipe)) + 3, run) for run in runs]
    disk = sum(n * (4 * parameter_count(r.task, r.model) + _buffers(r)) for n, r in files)
    return Cost(len(runs), processes.training, training, analysis, _peak_memory(), disk)


def _buffers(run: Run) -> int:
    """Bytes of the rotary tables and of the header."""
    return 8 * (run.model.n_ctx or run.task.length) * run.model.d_model + 4096


def _seconds_per_flop(run: Training, size: int) -> float:
    """Timed in a stack of `size` such runs. On a CPU they take fewer sequences."""
    recipe, steps = run.recipe, _TIMED_GPU_STEPS
    if recipe.device == "cpu":
        steps = _TIMED_STEPS
        rows = max(1, _TIMED_TOKENS // run.task.length)
        recipe = recipe.model_copy(update={"batch_size": min(recipe.batch_size, rows)})
    with threads(recipe.threads):
        trainer = Trainer([Training(run.task, run.model, recipe)] * size)
        trainer.step(1).cpu()  # which waits for the device
        start = time.perf_counter()
        torch.stack([trainer.step(step) for step in range(2, 2 + steps)]).cpu()
    return (time.perf_counter() - start) / steps / size / step_flops(run.task, run.model, recipe)


def _analysis_seconds(run: Run, analysis: Measurement) -> float:
    """Timed on the untrained model, and on fewer sequences where they are many or long."""
    sequences: int = analysis.options.get("n_sequences") or 1
    few = min(sequences, max(16, _ANALYSED_TOKENS // run.task.length))
    count = analysis.count(len(checkpoint_steps(run.recipe)))
    model, marks = initial_model(run.task, run.model), [time.perf_counter()]
    sources = dict.fromkeys(range(min(count, 2)), Path())
    series = Series(Path(), sources, Reader(loader=lambda _: model), run.task)
    timing = adjusted(
        device=run.recipe.device, on_checkpoint=lambda: marks.append(time.perf_counter())
    )
    # An untrained model may fail an analysis, such as one that selects runs by accuracy.
    with threads(run.recipe.threads), timing, contextlib.suppress(MixlensError):
        replace(analysis.with_sequences(few), only={}).run(series)
    further = marks[-1] - marks[-2] if len(marks) > 2 else 0.0
    total = time.perf_counter() - marks[0] + further * (count - len(sources))
    return total * sequences / few


def _peak_memory() -> float:
    with contextlib.suppress(OSError, IndexError):
        return 1024.0 * int(
            Path("/proc/self/status").read_text("utf-8").split("VmHWM:")[1].split()[0]
        )
    return 0.0
