"""Reading files as people save them, writing them whole, and keeping folders out of saved text."""

import json
import os
import re
import tomllib
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from mixlens.errors import MixlensError, first_line

_ABSOLUTE = re.compile(r"(?<![^\s'\"(\[=])(?:[A-Za-z]:[\\/]|\\\\|/)(?=[^\s/])")
_FOLDERS = re.compile(r"(?:[^\s'\"\\/]+[\\/]+)*")
PathLike = str | os.PathLike[str]

MAX_TEXT_BYTES = 256 * 2**20
_PARTIAL_SUFFIX = ".partial"


def write_bytes(path: Path, data: bytes) -> None:
    """Write under a unique name, sync and rename: `path` is either complete or unchanged."""
    partial = path.with_name(f".{uuid.uuid4().hex}{_PARTIAL_SUFFIX}")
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


def remove_partial_files(folder: Path) -> None:
    """Delete what a killed writer left. Call it only while nothing else writes to `folder`."""
    for file in folder.glob(f".{'[0-9a-f]' * 32}{_PARTIAL_SUFFIX}"):
        file.unlink(missing_ok=True)


def write_json(path: Path, content: Any, *, indent: int | None = 1) -> None:
    write_bytes(path, (json.dumps(content, indent=indent, allow_nan=False) + "\n").encode())


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise MixlensError(f"can't read {path}: {error.strerror or error}") from error


def read_text(path: Path) -> str:
    """Text in UTF-8 or UTF-16, without its byte order mark, with Unix line ends."""
    if os.path.isfile(path) and path.stat().st_size > MAX_TEXT_BYTES:
        raise MixlensError(f"{path} is past the limit of 256 MiB for a text file")
    raw = read_bytes(path)
    advice = f"{path} is not text in UTF-8 or UTF-16: save it as UTF-8 ('CSV UTF-8' in Excel)"
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError:
        raise MixlensError(advice) from None
    if "\0" in text:
        raise MixlensError(advice)
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if table.setdefault(key, value) is not value and table[key] != value:
            raise ValueError(f"{key!r} is given twice, with different values")
    return table


class _YamlLoader(yaml.SafeLoader):
    """As `yaml.safe_load`, but 1e-5 is a number, a tuple is a list, and a key is given once."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        pairs = [(key.value, value.value) for key, value in node.value]
        _unique_keys([pair for pair in pairs if isinstance(pair[0], str) and pair[0] != "<<"])
        return node

    def construct_tuple(self, node: Any) -> list[Any]:
        return self.construct_sequence(node)


_YamlLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+.0123456789"
)
_YamlLoader.add_constructor("tag:yaml.org,2002:python/tuple", _YamlLoader.construct_tuple)


def _parse_yaml(text: str) -> Any:
    try:
        return yaml.load(text, _YamlLoader)
    except yaml.MarkedYAMLError as error:
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ValueError(f"{error.problem}{line}") from error
    except (yaml.YAMLError, AttributeError, KeyError) as error:
        raise ValueError(first_line(error)) from error


_PARSERS: dict[str, Callable[[str], Any]] = {
    "json": lambda text: json.loads(text, object_pairs_hook=_unique_keys),
    "toml": tomllib.loads,
    "yaml": _parse_yaml,
    "yml": _parse_yaml,
}
STRUCTURED_SUFFIXES = tuple(f".{syntax}" for syntax in _PARSERS)


def read_structured(path: Path, *, default: str = "json") -> Any:
    """A settings file, in the syntax that its suffix names, or else in `default`."""
    suffix = path.suffix.lower().lstrip(".")
    return parse_structured(read_text(path), suffix if suffix in _PARSERS else default, path)


def parse_structured(text: str, syntax: str, origin: object) -> Any:
    try:
        return _PARSERS[syntax](text)
    except (ValueError, RecursionError) as error:
        raise MixlensError(
            f"{origin} is not valid {syntax.upper()}: {first_line(error)}"
        ) from error


def read_table(path: Path, *, default: str = "json", with_defaults: bool = False) -> dict[str, Any]:
    """Keys and values. Pass `with_defaults` where an empty TOML file would pass for all defaults."""
    content = read_structured(path, default=default)
    if content is None or (with_defaults and content == {} and "{" not in read_text(path)):
        raise MixlensError(f"{path} is empty: it must hold keys and values")
    if not isinstance(content, dict):
        raise MixlensError(f"{path} must hold keys and values, not a {type(content).__name__}")
    return content


def check_format(path: Path, version: object, known: int) -> None:
    """Refuse a file of ours whose `format_version` this release doesn't know."""
    if str(version) not in {str(number) for number in range(1, known + 1)}:
        raise MixlensError(
            f"{path} has format version {version}, and this mixlens reads up to {known}: upgrade it"
        )


def without_folders(text: str) -> str:
    """The text with each absolute path cut down to the name of its file or its last folder."""
    for root in reversed(list(_ABSOLUTE.finditer(text))):
        before, path = text[: root.start()], text[root.start() :]
        # A folder's name may hold spaces, and only the disk tells where such a path ends.
        ends = (separator.end() for separator in re.finditer(r"[\\/]+", path))
        known = max((end for end in ends if os.path.isdir(path[:end])), default=len(root[0]))
        text = before + _FOLDERS.sub("", path[known:], count=1)
    return text
