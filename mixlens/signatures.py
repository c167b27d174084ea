"""A function's signature as the one declaration of its options.

An option has a type, a default, and a description in the docstring. The checks of its value, its key
in a study file and its flag on the command line all follow from those.
"""

import collections.abc
import functools
import inspect
import math
import operator
import re
import textwrap
import types
import typing
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

from annotated_types import Ge, Gt, Lt

from mixlens.errors import MixlensError, require_choice, require_integer

T = TypeVar("T")

NonNegative = Annotated[int, Ge(0)]
Count = Annotated[int, Ge(1)]
AtLeastTwo = Annotated[int, Ge(2)]
Positive = Annotated[float, Gt(0), Lt(math.inf)]
Fraction = Annotated[float, Gt(0), Lt(1)]

_SECTION = re.compile(r"^(?:Args|Attributes):\n((?: {4}.*\n)+)", re.MULTILINE)
_LATER_SECTION = re.compile(r"^(?:Returns|Raises|Example):\n", re.MULTILINE)
_SCALARS = (bool, int, float, str, types.NoneType, object)  # `object` is any plain value
_SEQUENCES = (list, tuple, collections.abc.Sequence)
_FUNCTIONS: tuple[Any, ...] = (Callable,)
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
    section = "".join(_SECTION.findall((inspect.getdoc(function) or "") + "\n"))
    entries = re.findall(r"^ {4}\**(\w+): (.*(?:\n {8}.*)*)", section, re.MULTILINE)
    return {name: " ".join(text.split()) for name, text in entries}


def documented(shared: Mapping[str, str]) -> Callable[[T], T]:
    """A decorator that completes a docstring's "Args:" from `shared`, in the signature's order."""

    def complete(function: Any) -> Any:
        text, known = (inspect.getdoc(function) or "") + "\n", {**shared, **descriptions(function)}
        wrap = functools.partial(
            textwrap.fill,
            width=96,
            initial_indent=" " * 4,
            subsequent_indent=" " * 8,
            break_on_hyphens=False,
        )
        lines = [wrap(f"{name}: {known[name]}") for name in parameters(function) if name in known]
        heading = "Attributes:" if "\nAttributes:\n" in text else "Args:"
        text = _SECTION.sub("", text)
        place = later.start() if (later := _LATER_SECTION.search(text)) else len(text)
        parts = text[:place].strip(), "\n".join([heading, *lines]), text[place:].strip()
        function.__doc__ = "\n\n".join(filter(None, parts))
        return function

    return complete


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
    """Check a number, a switch or a choice. Whatever parses a richer value checks that."""
    members = dict(alternatives(annotation))
    functions = [m for m in members if get_origin(m) in _FUNCTIONS]
    if (value is None and members.keys() & {types.NoneType, bool}) or (
        functions and callable(value)
    ):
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
        raise MixlensError(f"{name} must be a number{f' {limits}' * bool(limits)}, not {value!r}")


@dataclass(frozen=True)
class Checked:
    """Checks its numbers, switches and choices. The fields of a user's subclass are left alone."""

    def __post_init__(self) -> None:
        for cls in type(self).__mro__:
            if cls.__module__.startswith("mixlens."):
                for name, annotation in inspect.get_annotations(cls).items():
                    require_valid(name, getattr(self, name, None), annotation)
