"""Which runs of a study train together, as one stack."""

from collections.abc import Hashable, Sequence

from mixlens.models.runs.run_folder import RunFolder
from mixlens.models.training.cost import step_flops, training_bytes
from mixlens.models.training.stack import Training, stack_key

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
