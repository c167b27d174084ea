"""What the interventions share as values: they apply to a model, a series or a sweep."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from mixlens.interp.inputs.positions import Positions, describe
from mixlens.models.runs.series import Applied, Series
from mixlens.models.runs.sweep import Sweep
from mixlens.tasks.task import Predictor, Task


def frozen_positions(at: Positions) -> Any:
    """The positions in a form that can be hashed and compared."""

    def frozen(value: Any) -> Any:
        return tuple(map(frozen, value)) if isinstance(value, list) else value

    return frozen(describe(at))


def apply_to(
    source: Any, edit: Callable[[Any, Task | None], Predictor], name: str, *, cacheable: bool
) -> Any:
    """`edit` a model now. A series or a sweep does so whenever it loads one, and gives it its task.

    Args:
        cacheable: whether `name` says all that the edit does, so that results may be kept under it.
    """
    if isinstance(source, Series | Sweep):
        return replace(source, _applied=(*source._applied, Applied(edit, name, cacheable)))
    return edit(source, None)
