"""Dataclasses whose fields are checked against their annotations."""

import inspect
from dataclasses import dataclass
from typing import Annotated

from annotated_types import Gt, Lt

from mixlens.signatures import require_valid

Fraction = Annotated[float, Gt(0), Lt(1)]


@dataclass(frozen=True)
class Checked:
    """Checks its numbers, switches and choices. The fields of a user's subclass are left alone."""

    def __post_init__(self) -> None:
        for cls in type(self).__mro__:
            if cls.__module__.startswith("mixlens."):
                for name, annotation in inspect.get_annotations(cls).items():
                    require_valid(name, getattr(self, name, None), annotation)
