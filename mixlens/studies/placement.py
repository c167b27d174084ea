"""Which runs of a study train together as a stack, and which workers train and analyse."""

import math
from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch

from mixlens.errors import MixlensError
from mixlens.interp.workers import Workers, default_jobs, start_workers
from mixlens.models.config import TrainConfig
from mixlens.models.run_folder import RunFolder
from mixlens.models.training.data import step_flops, training_bytes
from mixlens.models.training.stack import Training, stack_key

MAX_STACK = 1024
# A step of this many tokens keeps the device busy, so a larger stack is no faster.
_GPU_TOKENS, _CPU_TOKENS = 300_000, 2**14
# A CPU cuts a larger step into pieces. A stack then gains little, and changes the rounding.
_SMALL_STEP_TOKENS = 2**12
# The rest of a GPU's memory is for the data, the analyses and the error of the estimate.
_MEMORY_SHARE = 0.5
# One process analyses for every so many bytes of a GPU. Half of them are left to the stacks.
_BYTES_PER_ANALYST = 5 * 10**9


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
        count = math.ceil(n / (size or _suitable_size(group[0], gpu_memory)))
        if size is None:
            count = min(n, math.ceil(count / places) * places)
        stacks += [group[n * i // count : n * (i + 1) // count] for i in range(count)]
    return sorted(stacks, key=lambda stack: -sum(map(_flops, stack)))


def _suitable_size(run: Training, gpu_memory: int) -> int:
    tokens = run.recipe.batch_size * run.task.length
    if run.recipe.device == "cpu":
        most = _CPU_TOKENS // tokens if tokens <= _SMALL_STEP_TOKENS else 1
    else:
        fitting = _MEMORY_SHARE * gpu_memory // training_bytes(run.task, run.model, run.recipe)
        most = min(math.ceil(_GPU_TOKENS / tokens), int(fitting))
    return max(1, min(most, MAX_STACK))


def _reached(run: Training) -> int:
    folder = RunFolder(run.folder)
    return max(folder.checkpoints(), default=0) if folder.path.is_dir() else 0


def _flops(run: Training) -> float:
    return step_flops(run.task, run.model, run.recipe) * run.recipe.steps


@dataclass(frozen=True)
class Placement:
    """The workers of a study. On CPUs the same ones train and analyse.

    Attributes:
        trainers: their `count` is how many stacks can train at once.
        gpu_memory: the bytes of the smallest GPU.
    """

    trainers: Workers
    analysts: Workers
    gpu_memory: int = 0


@contextmanager
def place(recipes: Sequence[TrainConfig], jobs: int | None, client: Any) -> Iterator[Placement]:
    """Start the workers for these runs: a Dask client's, or else local processes."""
    with ExitStack() as opened:
        if client is not None:
            workers = opened.enter_context(start_workers(client=client))
            on_gpu = [recipe for recipe in recipes if recipe.device != "cpu"]
            yield _on_gpus(workers, on_gpu[0], opened) if on_gpu else Placement(workers, workers)
            return
        counts = local_processes(recipes, jobs)
        start = partial(start_workers, all_gpus=any(r.device == "cuda" for r in recipes))
        trainers = analysts = opened.enter_context(start(counts.training))
        if counts.analysing > counts.training:
            analysts = opened.enter_context(start(counts.analysing))
        yield Placement(trainers, analysts, counts.gpu_memory)


class Processes(NamedTuple):
    """How many processes train and how many analyse, and the bytes of the smallest GPU."""

    training: int
    analysing: int
    gpu_memory: int = 0


def local_processes(recipes: Sequence[TrainConfig], jobs: int | None) -> Processes:
    """On CPUs, `jobs` processes do both. On GPUs, one for each GPU trains and `jobs` analyse."""
    devices, threads = {r.device for r in recipes}, max(r.threads for r in recipes)
    cores = default_jobs({"cpu"}, threads)
    if devices == {"cpu"}:
        count = min(jobs or cores, len(recipes))
        return Processes(count, count)
    gpus = default_jobs(devices, threads)
    names = [f"cuda:{i}" for i in range(gpus)] if gpus > 1 else devices - {"cpu"}
    memory = min(gpu[1] for name in names if (gpu := find_gpu(name)))
    count = min(jobs or min(cores, gpus * max(1, memory // _BYTES_PER_ANALYST)), len(recipes))
    return Processes(min(count, gpus), count, memory)


def _on_gpus(workers: Workers, recipe: TrainConfig, opened: ExitStack) -> Placement:
    """A cluster's workers all analyse, but those that share a GPU train one stack at a time."""
    # An adaptive cluster starts its first worker for this job.
    workers.submit(find_gpu, recipe.device).result()
    answers = workers.client.run(find_gpu, recipe.device)
    gpus = {address: gpu for address, gpu in answers.items() if gpu}
    if not gpus:
        raise _no_gpu(recipe, "on any worker")
    sharing: dict[str, list[str]] = {}
    for address, (identity, _) in gpus.items():
        sharing.setdefault(identity, []).append(address)
    # Without lanes all stacks are queued at once, which tells an adaptive cluster to grow.
    lanes = []
    if len(sharing) < len(gpus):
        for group in sharing.values():
            pool = workers.client.get_executor(pure=False, workers=group, allow_other_workers=True)
            opened.callback(pool.shutdown, wait=False)
            lanes.append(Workers(pool))
    trainers = replace(workers, count=len(sharing), lanes=lanes)
    return Placement(trainers, workers, min(memory for _, memory in gpus.values()))


def find_gpu(device: str) -> tuple[str, int] | None:
    """The identity and the bytes of the GPU that `device` names in this process."""
    if device == "mps":
        return (device, torch.mps.recommended_max_memory()) if torch.mps.device_count() else None
    if (torch.device(device).index or 0) >= torch.cuda.device_count():
        return None
    properties = torch.cuda.get_device_properties(device)
    return str(properties.uuid), properties.total_memory


def require_gpus(recipes: Sequence[TrainConfig]) -> None:
    for recipe in {recipe.device: recipe for recipe in recipes}.values():
        if recipe.device != "cpu" and find_gpu(recipe.device) is None:
            raise _no_gpu(recipe, "here")


def _no_gpu(recipe: TrainConfig, where: str) -> MixlensError:
    flags = "--device cpu"
    if recipe.precision != "float32":
        flags += " --set precision=float32"
    if recipe.compile:
        flags += " --set compile=false"
    return MixlensError(
        f"device is {recipe.device}, but torch sees no such GPU {where}: to run on a CPU, add {flags}"
    )
