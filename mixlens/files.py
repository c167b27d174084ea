"""Reading files as people save them, and writing files that are never seen half written."""

import codecs
import json
import os
import tomllib
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mixlens.errors import MixlensError, first_line

PathLike = str | os.PathLike[str]

MAX_TEXT_BYTES = 256 * 2**20
PARTIAL_SUFFIX = ".partial"


def write_bytes(path: Path, data: bytes) -> None:
    """Write under a unique name, sync and rename: `path` is whole, or else as it was."""
    partial = path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise MixlensError(f"can't write {path}: {error.strerror or error}") from error


def write_json(path: Path, content: Any, *, indent: int | None = 1) -> None:
    write_bytes(path, (json.dumps(content, indent=indent, allow_nan=False) + "\n").encode())


def read_text(path: Path) -> str:
    """Text in UTF-8, UTF-16 or Windows-1252, without its byte order mark, with Unix line ends."""
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise MixlensError(f"{path} is past the limit of 256 MiB for a text file")
        raw = path.read_bytes()
    except OSError as error:
        raise MixlensError(f"can't read {path}: {error.strerror or error}") from error
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError:
        text = raw.decode("cp1252", errors="replace")
    if "\0" in text:
        raise MixlensError(f"{path} is not a text file in a known encoding: save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if table.setdefault(key, value) is not value and table[key] != value:
            raise ValueError(f"{key!r} is given twice, with different values")
    return table


_PARSERS: dict[str, Callable[[str], Any]] = {
    "json": lambda text: json.loads(text, object_pairs_hook=_unique_keys),
    "toml": tomllib.loads,
}


def read_structured(path: Path, *, default: str = "json") -> Any:
    """A settings file, in the syntax that its suffix names, or else in `default`."""
    suffix = path.suffix.lower().lstrip(".")
    syntax = suffix if suffix in _PARSERS else default
    text = read_text(path)
    try:
        return _PARSERS[syntax](text)
    except (ValueError, RecursionError) as error:
        raise MixlensError(f"{path} is not valid {syntax.upper()}: {first_line(error)}") from error


def read_table(path: Path, *, default: str = "json") -> dict[str, Any]:
    content = read_structured(path, default=default)
    if not isinstance(content, dict):
        raise MixlensError(f"{path} must hold keys and values, not a {type(content).__name__}")
    return content


def check_format(path: Path, found: object, known: int) -> None:
    """Refuse a file of ours whose `format_version` this release doesn't know."""
    if str(found) not in {str(version) for version in range(1, known + 1)}:
        raise MixlensError(
            f"{path} has format version {found}, and this mixlens reads up to {known}: upgrade it"
        )
