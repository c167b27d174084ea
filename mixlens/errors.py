"""Errors that a user can cause. Each message is one line that names the cause and the fix."""

import difflib
from collections.abc import Iterable


class MixlensError(Exception):
    """Bad input: a file, a setting or an argument that mixlens can't work with."""


class DivergedError(MixlensError):
    """Training produced a loss or a weight that is not finite."""


class MixlensWarning(UserWarning):
    """Something that was assumed or left out, and that could change a result."""


def join_warnings(warnings: Iterable[str]) -> str:
    """One cell of a result's variable `warnings`: each warning once, in readable text."""
    distinct = dict.fromkeys(text.replace("; ", ", ") for text in warnings if text)
    return "; ".join(distinct)


def split_warnings(cell: object) -> list[str]:
    """The warnings in one cell of a result's variable `warnings`."""
    return [text for text in str(cell).split("; ") if text]


def suggest(word: str, choices: Iterable[str]) -> str:
    """Advice on an unknown `word`: the nearest choice, or else all of them."""
    choices = list(choices)
    nearest = difflib.get_close_matches(word, choices, n=1, cutoff=0.7)
    return f"did you mean {nearest[0]}?" if nearest else f"choose from {', '.join(choices)}"


def require_choice(name: str, value: object, choices: Iterable[str]) -> None:
    choices = list(choices)
    if value not in choices:
        raise MixlensError(f"{name} can't be {value!r}: {suggest(str(value), choices)}")


def require_integer(name: str, value: object, minimum: int) -> None:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < minimum:
        raise MixlensError(f"{name} must be a whole number of at least {minimum}, not {value!r}")


def joined(items: Iterable[object], last: str = "and") -> str:
    """One or more items as in a sentence: "a, b and c"."""
    *most, final = map(str, items)
    return f"{', '.join(most)} {last} {final}" if most else final


def brief(items: Iterable[object], most: int = 6) -> str:
    """A list for a message, cut short when it is long."""
    words = [str(item) for item in items]
    more = f" and {len(words) - most} more" if len(words) > most else ""
    return ", ".join(words[:most]) + more


def first_line(error: BaseException) -> str:
    """What a library's exception says, fit for a one-line message."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:300]
