"""Running out of memory, as an error that says what to lower."""

from collections.abc import Iterator
from contextlib import contextmanager

from mixlens.errors import MixlensError


def exhausted_memory(error: BaseException) -> str | None:
    """Which memory ran out, or None for any other error. It doesn't import torch."""
    if type(error).__name__ == "OutOfMemoryError":
        return "GPU memory"
    # On a CPU torch raises a plain RuntimeError.
    of_torch = any(words in str(error) for words in ("DefaultCPUAllocator", "bad_alloc"))
    return "memory" if isinstance(error, MemoryError) or of_torch else None


@contextmanager
def explaining_memory(what: str, remedy: str) -> Iterator[None]:
    """Within this block, a lack of memory is a `MixlensError` that names `what` ran out of it."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if memory := exhausted_memory(error):
            raise MixlensError(f"{what} ran out of {memory}: {remedy}") from None
        raise
