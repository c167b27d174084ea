"""Where a study's stacks train, and where its runs are analysed."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from mixlens.errors import MixlensError
from mixlens.interp.lifting.executors import Workers, default_jobs, start_workers
from mixlens.models.config import TrainConfig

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
