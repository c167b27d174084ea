"""Numbers that a hypothesis or a search states, checked when it is made."""

import math
from dataclasses import dataclass, field, fields
from numbers import Real
from typing import Any

from mixlens.errors import MixlensError


def require_between(name: str, value: Any, below: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < below:
        limit = "" if math.isinf(below) else f" and below {below}"
        raise MixlensError(f"{name} must be a number above 0{limit}, not {value!r}")


def margin(default: float, *, below: float = math.inf) -> Any:
    """A field of `Margins` that must lie between 0 and `below`."""
    return field(default=default, metadata={"below": below})


@dataclass(frozen=True)
class Margins:
    def __post_init__(self) -> None:
        for item in fields(self):
            if "below" in item.metadata:
                require_between(item.name, getattr(self, item.name), item.metadata["below"])
