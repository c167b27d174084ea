"""Prints the API reference, from the docstrings of the public names. `make reference` saves it."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import mixlens
from mixlens.settings import Settings

_SECTION = re.compile(r"^(Args|Attributes|Returns|Raises):\n((?:(?: {4}.*)?\n)+)", re.MULTILINE)
_EXAMPLE = re.compile(r"^Example:\n((?:(?: {4}.*)?\n)+)", re.MULTILINE)


def _markdown(thing: Any) -> str:
    def section(match: re.Match[str]) -> str:
        body = inspect.cleandoc("\n" + match[2]).replace("\n    ", " ")
        if match[1] != "Returns":
            body = re.sub(r"^(\w+):", r"- `\1`:", body, flags=re.MULTILINE)
        return f"{match[1].replace('Args', 'Arguments')}:\n\n{body}\n\n"

    def example(match: re.Match[str]) -> str:
        return f"Example:\n\n```pycon\n{textwrap.dedent(match[1]).strip()}\n```\n\n"

    text = _SECTION.sub(section, (inspect.getdoc(thing) or "") + "\n")
    return _EXAMPLE.sub(example, text).strip()


def _signature(name: str, thing: Any) -> str:
    if isinstance(thing, type) and issubclass(thing, Settings):
        fields = ", ".join(f"{key}={field.default!r}" for key, field in thing.model_fields.items())
        return f"{name}(*, {fields})"
    if isinstance(thing, type) and (
        issubclass(thing, Exception) or vars(thing).get("_is_protocol")
    ):
        return name
    found = inspect.signature(thing)
    kept = [p for p in found.parameters.values() if p.name != "self"]
    if any(p.name.startswith("_") for p in kept):
        return name
    bare = [p.replace(annotation=p.empty) for p in kept]
    return name + re.sub(r"<function (\S+) at \w+>", r"\1", str(inspect.Signature(bare)))


def _members(cls: type) -> Iterator[str]:
    owners = [owner for owner in cls.__mro__ if owner.__module__.startswith("mixlens")]
    for name in dict.fromkeys(
        name for owner in owners if owner is not Settings for name in vars(owner)
    ):
        member = inspect.getattr_static(cls, name)
        if not name.startswith("_") and hasattr(member, "__get__") and member.__doc__:
            bound = getattr(cls, name)
            call = _signature(name, bound) if inspect.isroutine(bound) and callable(bound) else name
            yield f"- `{call}`: " + _markdown(bound).replace("\n", "\n  ").replace("\n  \n", "\n\n")


def _module(module: ModuleType, prefix: str) -> Iterator[str]:
    yield f"## {prefix}"
    things = {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
    for name, thing in things.items():
        if inspect.isfunction(thing) or inspect.isclass(thing):
            yield f"### {prefix}.{name}\n\n`{_signature(name, thing)}`\n\n{_markdown(thing)}"
            if inspect.isclass(thing) and (members := list(_members(thing))):
                yield "\n".join(members)
    for name, thing in things.items():
        if inspect.ismodule(thing):
            yield from _module(thing, f"{prefix}.{name}")


def reference() -> str:
    head = (
        "# API reference\n\nAfter `import mixlens as ml`. Only these names are public; `ml.Predictor` "
        "is the type of a\nfunction from tokens to logits. `make reference` writes this page from "
        "the docstrings."
    )
    return "\n\n".join([head, *_module(mixlens, "ml")]) + "\n"


if __name__ == "__main__":
    print(reference(), end="")
