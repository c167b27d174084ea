"""A function's signature as the one declaration of its options.

An option has a type, a default, and a description in the docstring. The checks of its value, its key
in a study file and its flag on the command line all follow from those.
"""

import collections.abc
import functools
import inspect
import math
import operator
import types
import typing
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from numbers import Real
from typing import Annotated, Any, Literal, get_args, get_origin

import docstring_parser
from annotated_types import Ge, Gt, Lt

from mixlens.errors import MixlensError, require_choice, require_integer

NonNegative = Annotated[int, Ge(0)]
Count = Annotated[int, Ge(1)]
AtLeastTwo = Annotated[int, Ge(2)]
Positive = Annotated[float, Gt(0), Lt(math.inf)]
Fraction = Annotated[float, Gt(0), Lt(1)]

_SCALARS = (bool, int, float, str, types.NoneType, object)  # `object` is any plain value
_SEQUENCES = (list, tuple, collections.abc.Sequence)
_FUNCTIONS: tuple[object, ...] = (Callable,)
_BOUNDS = {
    "ge": ("at least", operator.ge),
    "gt": ("above", operator.gt),
    "le": ("at most", operator.le),
    "lt": ("below", operator.lt),
}


def parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """The public parameters of a function or a class, by name."""
    every = inspect.signature(function).parameters
    return {name: p for name, p in every.items() if name[0] != "_" and name not in ("self", "cls")}


def descriptions(function: object) -> dict[str, str]:
    """What a docstring says of each parameter, under "Args:" or "Attributes:"."""
    described = docstring_parser.parse(inspect.getdoc(function) or "").params
    return {
        each.arg_name.lstrip("*"): " ".join((each.description or "").split()) for each in described
    }


def alternatives(
    annotation: Any, marks: tuple[Any, ...] = ()
) -> Iterator[tuple[Any, tuple[Any, ...]]]:
    """Each member of a union, with the marks that `Annotated` puts on it."""
    origin, members = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        yield from alternatives(members[0], (*marks, *members[1:]))
    elif origin in (typing.Union, types.UnionType):
        for member in members:
            yield from alternatives(member, marks)
    else:
        yield types.NoneType if annotation is None else annotation, marks


def plain_type(annotation: Any) -> Any:
    """The part of a type that a settings file can hold; None where that is nothing but None."""
    kept = []
    for member, marks in alternatives(annotation):
        origin = get_origin(member)
        inner = [plain_type(item) for item in get_args(member) if item is not ...]
        if origin in _SEQUENCES and all(inner):
            member = types.GenericAlias(list, inner[0])
        elif origin in (dict, collections.abc.Mapping) and all(inner):
            member = types.GenericAlias(dict, tuple(inner))
        elif member not in _SCALARS and origin is not Literal:
            continue
        kept.append(Annotated[member, *marks] if marks and member is not types.NoneType else member)
    return functools.reduce(operator.or_, kept) if set(kept) - {types.NoneType} else None


def require_valid(name: str, value: Any, annotation: Any) -> None:
    """Check a number, a switch or a choice. Richer values are left to the code that reads them.

    This is for arguments in Python. pydantic, which checks settings files, would either refuse the
    scalars of numpy and torch, or else accept "3" and True as numbers.
    """
    members = dict(alternatives(annotation))
    functions = [member for member in members if get_origin(member) in _FUNCTIONS]
    if value is None and (types.NoneType in members or bool in members):
        return
    if functions and callable(value):
        return
    scalars = [m for m in members if m is not types.NoneType and m not in functions]
    if {get_origin(member) for member in scalars} == {Literal}:
        require_choice(name, value, [word for member in scalars for word in get_args(member)])
    elif scalars == [bool] and value not in (True, False):
        raise MixlensError(f"{name} must be true or false, not {value!r}")
    elif scalars in ([int], [float]):
        _require_number(name, value, scalars[0], members[scalars[0]])


def _require_number(name: str, value: Any, kind: type, marks: tuple[Any, ...]) -> None:
    bounds = {key: getattr(mark, key) for mark in marks for key in _BOUNDS if hasattr(mark, key)}
    if kind is int:
        require_integer(name, value, bounds.get("ge", 0))
        if value > bounds.get("le", math.inf):
            raise MixlensError(f"{name} is {value:,}, past the limit of {bounds['le']:,}: lower it")
        return
    number = value.item() if getattr(value, "ndim", None) == 0 else value
    real = isinstance(number, Real) and not isinstance(number, bool) and not math.isnan(number)
    if not real or not all(_BOUNDS[key][1](number, bound) for key, bound in bounds.items()):
        limits = " and ".join(
            f"{_BOUNDS[key][0]} {bound}" for key, bound in bounds.items() if bound < math.inf
        )
        wanted = f"a number {limits}" if limits else "a number"
        raise MixlensError(f"{name} must be {wanted}, not {value!r}")


@dataclass(frozen=True)
class Checked:
    """Checks its numbers, switches and choices. The fields of a user's subclass are left alone."""

    def __post_init__(self) -> None:
        for cls in type(self).__mro__:
            if cls.__module__.startswith("mixlens."):
                for name, annotation in inspect.get_annotations(cls).items():
                    require_valid(name, getattr(self, name, None), annotation)
