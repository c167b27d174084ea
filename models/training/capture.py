"""A training step as one CUDA graph, which spares the host a launch for each small kernel."""

import gc
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress

import torch
from torch import Tensor

from mixlens.errors import MixlensWarning, first_line

Step = Callable[..., Tensor]
Recorder = Callable[[Callable[[], object], torch.device], Callable[[], object]]
"""Records the operations of a function, and returns what repeats them on the same memory."""

_WARM_UP_STEPS = 3


def free_gpu_memory() -> None:
    """Give back what finished trainers took. Each refers to itself, so it must be collected."""
    if torch.cuda.is_initialized():
        gc.collect()
        # After a failed capture, some versions of torch refuse this for the rest of the process.
        with suppress(RuntimeError):
            torch.cuda.empty_cache()


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def cuda_graph(function: Callable[[], object], device: torch.device) -> Callable[[], object]:
    free_gpu_memory()  # an earlier graph that is collected during this capture would break it
    with torch.cuda.device(device):
        # Compiling, and the libraries' set-up on first use, must be over before the capture.
        current, side = torch.cuda.current_stream(), torch.cuda.Stream()
        side.wait_stream(current)
        try:
            with torch.cuda.stream(side):
                for _ in range(_WARM_UP_STEPS):
                    function()
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
                function()
        finally:
            # A capture that fails leaves its own stream current.
            torch.cuda.set_stream(current)
            current.wait_stream(side)
    return graph.replay


def captured(
    step: Step, example: Sequence[Tensor], state: Sequence[Tensor], record: Recorder
) -> Step:
    """A replay of `step`, or with a warning `step` itself if it can't be recorded.

    `step` takes tensors shaped as those of `example`, changes `state` in place, and returns each
    run's loss. Recording leaves `state` as it was.
    """
    inputs, before = ([array.clone() for array in arrays] for arrays in (example, state))
    losses = state[0].new_empty(len(state[0]))
    try:
        replay = record(lambda: losses.copy_(step(*inputs)), losses.device)
    except RuntimeError as error:
        warnings.warn(
            f"The training step could not be captured as a CUDA graph ({first_line(error)}). "
            "Training goes on with the plain step, which is slower and gives the same runs up to "
            "rounding.",
            MixlensWarning,
            stacklevel=1,
        )
        return step
    finally:
        for array, old in zip(state, before, strict=True):
            array.copy_(old)

    def replayed(*arrays: Tensor) -> Tensor:
        for own, array in zip(inputs, arrays, strict=True):
            own.copy_(array)
        replay()
        return losses.clone()

    return replayed
