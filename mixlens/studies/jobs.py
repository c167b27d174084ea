"""A study's jobs: which runs train together, where they run, and how they report."""

import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
import xarray as xr
from rich.progress import TaskID

from mixlens.bars import bars
from mixlens.errors import DivergedError, MixlensError
from mixlens.interp.computing import Workers, adjusted, default_jobs, start_workers, unshared
from mixlens.memory import explaining_memory
from mixlens.models.config import TrainConfig
from mixlens.models.lease import Lease
from mixlens.models.precision import threads
from mixlens.models.run_folder import RunFolder
from mixlens.models.series import Series, open_series
from mixlens.models.training.data import step_flops, training_bytes
from mixlens.models.training.loop import train_stack
from mixlens.models.training.stack import Training, stack_key
from mixlens.models.training.trainer import free_gpu_memory
from mixlens.studies.measuring import Measurement
from mixlens.studies.plan import Run

_FILE = ".progress"
_SECONDS = 0.5
WAITING, DONE = "waiting", "done"
"""The stages that have no bar: trained but not yet analysed, and analysed."""


class Reporter:
    """The worker's end. `check` is called at each report, and may raise to stop the work."""

    def __init__(self, folder: Path, check: Callable[[], None]) -> None:
        self._path, self._check, self._written = folder / _FILE, check, 0.0

    def __call__(self, stage: str, done: int, total: int) -> None:
        if done == total or time.monotonic() - self._written > _SECONDS:
            self._written = time.monotonic()
            self._check()
            with contextlib.suppress(OSError):
                self._path.write_text(f"{stage} {done} {total}\n")


@contextlib.contextmanager
def watch(folders: Mapping[str, Path], *, show: bool) -> Iterator[None]:
    """A bar for the study and one for each job at work; also a line for each run that ends."""
    display, stop = bars(show=show), threading.Event()
    overall = display.add_task("runs done", total=len(folders))
    waiting, shown = dict(folders), dict[str, TaskID]()
    for folder in folders.values():
        with contextlib.suppress(OSError):
            (folder / _FILE).unlink()

    def refresh() -> None:
        for name, folder in list(waiting.items()):
            try:
                stage, *numbers = (folder / _FILE).read_text().rsplit(maxsplit=2)
                done, total = map(int, numbers)
            except (OSError, ValueError):
                continue
            if stage not in (WAITING, DONE):
                if name not in shown:
                    shown[name] = display.add_task(name, total=1)
                title = f"{name}: {stage}"
                display.update(shown[name], description=title, completed=done, total=total)
            elif name in shown:
                display.remove_task(shown.pop(name))
            if stage == DONE:
                display.advance(overall)
                del waiting[name]
                if show:
                    line = f"[{len(folders) - len(waiting)}/{len(folders)}] {name}"
                    display.console.print(line, markup=False, highlight=False)

    def poll() -> None:
        while not stop.wait(_SECONDS):
            refresh()

    thread = threading.Thread(target=poll, daemon=True)
    with display:
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()
            refresh()


MAX_STACK = 1024
# A step of this many tokens keeps the device busy, so a larger stack is no faster.
_GPU_TOKENS, _CPU_TOKENS = 300_000, 2**14
# A CPU cuts a larger step into pieces. A stack then gains little, and changes the rounding.
_SMALL_STEP_TOKENS = 2**12
# The rest of a GPU's memory is for the data, the analyses and the error of the estimate.
_MEMORY_SHARE = 0.5


def form_stacks(
    runs: Sequence[Training], places: int, gpu_memory: int, size: int | None = None
) -> list[list[Training]]:
    """Cut the runs into stacks of nearly equal size, and put the most expensive first.

    Args:
        places: how many stacks can train at once.
        gpu_memory: the bytes of the smallest GPU.
        size: the most runs in a stack. By default as many as suit the device, in a number of
            stacks that keeps all places equally busy.
    """
    groups: dict[Hashable, list[Training]] = {}
    spans = {id(run): (run.recipe.steps, _reached(run)) for run in runs}
    for run in sorted(runs, key=lambda run: spans[id(run)]):
        # Stacks of one size take equally long only if their runs start and end together.
        span = spans[id(run)] if size is None else None
        groups.setdefault((stack_key(run), span), []).append(run)
    stacks = []
    for group in groups.values():
        n = len(group)
        count = -(-n // (size or suitable_size(group[0], gpu_memory)))
        if size is None:
            count = min(n, -(-count // places) * places)
        stacks += [group[n * i // count : n * (i + 1) // count] for i in range(count)]
    return sorted(stacks, key=lambda stack: -sum(map(_flops, stack)))


def suitable_size(run: Training, gpu_memory: int) -> int:
    tokens = run.recipe.batch_size * run.task.length
    if run.recipe.device == "cpu":
        most = _CPU_TOKENS // tokens if tokens <= _SMALL_STEP_TOKENS else 1
    else:
        fitting = _MEMORY_SHARE * gpu_memory // training_bytes(run.task, run.model, run.recipe)
        most = min(-(-_GPU_TOKENS // tokens), int(fitting))
    return max(1, min(most, MAX_STACK))


def _reached(run: Training) -> int:
    folder = RunFolder(run.folder)
    return max(folder.checkpoints(), default=0) if folder.path.is_dir() else 0


def _flops(run: Training) -> float:
    return step_flops(run.task, run.model, run.recipe) * run.recipe.steps


# One process analyses for every so many bytes of a GPU. Half of them are left to the stacks.
_BYTES_PER_ANALYST = 5 * 10**9


@dataclass(frozen=True)
class Placement:
    """`trainers` can train `places` stacks at once, and queue any others.

    Where there are `lanes`, a stack goes to one of those instead, when that has no other.
    """

    trainers: Workers
    analysts: Workers
    places: int
    gpu_memory: int = 0
    lanes: Sequence[Workers] = ()


def find_gpu(device: str) -> tuple[str, int] | None:
    """The identity and the bytes of the GPU that `device` names in this process."""
    if (torch.device(device).index or 0) >= torch.cuda.device_count():
        return None
    properties = torch.cuda.get_device_properties(device)
    return str(properties.uuid), properties.total_memory


def require_gpus(recipes: Sequence[TrainConfig]) -> None:
    for recipe in {recipe.device: recipe for recipe in recipes}.values():
        if recipe.device != "cpu" and find_gpu(recipe.device) is None:
            raise _no_gpu(recipe, "here")


def _no_gpu(recipe: TrainConfig, where: str) -> MixlensError:
    flags = "--device cpu" + " --set precision=float32" * (recipe.precision != "float32")
    flags += " --set compile=false" * recipe.compile
    return MixlensError(
        f"device is {recipe.device}, but torch sees no such GPU {where}: to run on a CPU, add {flags}"
    )


@contextmanager
def place(recipes: Sequence[TrainConfig], jobs: int | None, client: Any) -> Iterator[Placement]:
    """Start the workers for these runs. On a GPU, one process trains and several analyse."""
    devices, threads = {r.device for r in recipes}, max(r.threads for r in recipes)
    on_gpu = next((recipe for recipe in recipes if recipe.device != "cpu"), None)
    cores = default_jobs({"cpu"}, threads)
    with ExitStack() as opened:

        def start(count: int) -> Workers:
            return opened.enter_context(start_workers(min(count, len(recipes)), client))

        if on_gpu is None:
            workers = start(jobs or cores)
            yield Placement(workers, workers, workers.count)
        elif client is not None:
            yield _on_gpu_cluster(start(1), on_gpu, opened)
        else:
            gpus = default_jobs(devices, threads)
            names = [f"cuda:{i}" for i in range(gpus)] if gpus > 1 else devices - {"cpu"}
            memory = min(gpu[1] for name in names if (gpu := find_gpu(name)))
            jobs = jobs or min(cores, gpus * max(1, memory // _BYTES_PER_ANALYST))
            trainers = start(min(jobs, gpus))
            analysts = start(jobs) if jobs > gpus else trainers
            yield Placement(trainers, analysts, trainers.count, memory)


def _on_gpu_cluster(workers: Workers, recipe: TrainConfig, opened: ExitStack) -> Placement:
    ask = partial(find_gpu, recipe.device)
    workers.submit(ask).result()  # an adaptive cluster starts its first worker for this
    gpus = {address: gpu for address, gpu in workers.client.run(ask).items() if gpu}
    if not gpus:
        raise _no_gpu(recipe, "on any worker")
    sharing: dict[str, list[str]] = {}
    for address, (identity, _) in gpus.items():
        sharing.setdefault(identity, []).append(address)
    # Without lanes all stacks are queued at once, which tells an adaptive cluster to grow.
    lanes = []
    for addresses in sharing.values() if len(sharing) < len(gpus) else ():
        pool = workers.client.get_executor(pure=False, workers=addresses, allow_other_workers=True)
        opened.callback(pool.shutdown, wait=False)
        lanes.append(Workers(pool))
    memory = min(memory for _, memory in gpus.values())
    return Placement(workers, workers, len(sharing), memory, lanes)


@dataclass(frozen=True)
class Outcome:
    failures: list[str] = field(default_factory=list)
    results: dict[str, xr.Dataset | MixlensError] = field(default_factory=dict)


class _Abandoned(Exception):
    """The study that this job belongs to has stopped."""


def _reporter(folder: Path, study: Lease) -> Reporter:
    if not study.is_held():
        raise unshared(study.path.parent)

    def still_wanted() -> None:
        if not study.is_held():
            raise _Abandoned(f"the study in {study.path.parent} was stopped")

    return Reporter(folder, still_wanted)


def train_job(stack: Sequence[Training], study: Lease) -> list[MixlensError | None]:
    """Train the runs as one, and return each one's error. The first reports for all."""
    report, steps = _reporter(stack[0].folder, study), max(run.recipe.steps for run in stack)
    if len(stack) > 1:
        stage, what = f"training ({len(stack)} runs as one)", f"a stack of {len(stack)} runs"
        remedy = "give a smaller --stack, or fewer --jobs"
    else:
        stage, what, remedy = "training", "training", "give fewer --jobs, or lower train.batch_size"
    with explaining_memory(what, remedy):
        try:
            errors = train_stack(stack, lambda step: report(stage, step, steps))
        except MixlensError as error:  # such as from a user's sampler
            errors = [error] * len(stack)
        finally:
            free_gpu_memory()  # for the next stack, and for the processes that analyse on this GPU
    report(WAITING, 1, 1)
    return errors


def analysis_job(
    run: Run,
    folder: Path,
    analyses: dict[str, Measurement],
    study: Lease,
    of_training: MixlensError | None,
) -> Outcome:
    """What a user can cause comes back as a value, so that the other runs go on."""
    report = _reporter(folder, study)
    outcome = Outcome([] if of_training is None else [str(of_training)])
    try:
        # A run that diverged keeps its earlier checkpoints.
        if of_training is not None and not isinstance(of_training, DivergedError):
            raise of_training
        series = open_series(folder, task=run.task)
    except MixlensError as error:
        outcome = Outcome([str(error)], dict.fromkeys(analyses, error))
    else:
        for name, analysis in analyses.items():
            if analysis.covers(run.point):
                _measure(run, series, name, analysis, report, outcome)
    report(DONE, 1, 1)
    return outcome


def _measure(
    run: Run, series: Series, name: str, analysis: Measurement, report: Reporter, outcome: Outcome
) -> None:
    count = itertools.count(1)
    total = analysis.count(len(series))

    def advance() -> None:
        report(name, min(next(count), total), total)

    try:
        here = adjusted(workers=Workers(), device=run.recipe.device, on_checkpoint=advance)
        remedy = f"give fewer --jobs, or lower analyses.{name}.n_sequences"
        with threads(run.recipe.threads), here, explaining_memory("the analysis", remedy):
            outcome.results[name] = analysis.in_study().run(series)
    except MixlensError as error:
        outcome.results[name] = error
        outcome.failures.append(f"{name} of {run.name}: {error}")
