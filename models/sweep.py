"""Runs that differ along named axes, such as `n_chains` and `seed`."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import tomli_w

from mixlens.errors import MixlensError, brief
from mixlens.files import PathLike, check_format, read_table, write_bytes
from mixlens.models.series import Series, open_series

FORMAT_VERSION = 1
MANIFEST = "sweep.toml"

AxisValue = int | float | str
Point = Mapping[str, AxisValue]
"""A run's value on each axis."""


@dataclass(frozen=True, eq=False, repr=False)
class Sweep:
    """Series by their place on the axes. Get one from `open_sweep`.

    Attributes:
        path: where it was found.
        points: each run's value on each axis. Some combinations may be absent.
    """

    path: Path
    points: Sequence[Point]
    _folders: Sequence[Path]
    _options: Mapping[str, Any]

    @property
    def axes(self) -> dict[str, list[AxisValue]]:
        """The values of each axis: numbers in ascending order, names as they came."""
        return axes_of(self.points)

    def series(self, **point: AxisValue) -> Series:
        """The one run with these values; an axis with a single value may be left out."""
        runs = zip(self.points, self._folders, strict=True)
        found = [folder for place, folder in runs if point.items() <= place.items()]
        if len(found) != 1:
            raise MixlensError(f"{len(found)} runs have {point}: choose one from {self.axes}")
        return open_series(found[0], **self._options)

    def __len__(self) -> int:
        return len(self.points)

    def __repr__(self) -> str:
        return f"Sweep({str(self.path)!r}, {len(self)} runs, axes={self.axes})"


def axes_of(points: Sequence[Point]) -> dict[str, list[AxisValue]]:
    axes = {name: list(dict.fromkeys(point[name] for point in points)) for name in points[0]}
    return {
        name: values if isinstance(values[0], str) else sorted(values)
        for name, values in axes.items()
    }


def folder_name(point: Point) -> str:
    pairs = (
        f"{quote(name, safe='')}={quote(str(value), safe='')}" for name, value in point.items()
    )
    return ",".join(pairs) or "run"


def write_manifest(folder: Path, runs: Iterable[tuple[Point, Path]]) -> None:
    entries = [{"path": path.relative_to(folder).as_posix(), **point} for point, path in runs]
    content = tomli_w.dumps({"format_version": FORMAT_VERSION, "run": entries})
    write_bytes(folder / MANIFEST, content.encode())


def is_sweep(path: Path) -> bool:
    return path.suffix == ".toml" or (path / MANIFEST).is_file() or bool(_named_folders(path))


def open_sweep(folder: PathLike, **options: Any) -> Sweep:
    """Open a study's folder, a folder of series, or a manifest.

    A folder of series takes its axes from names such as `n=64,seed=0` or `n=64/seed=0`. A manifest
    is a TOML file with one `[[run]]` table for each series: its `path`, its value on each axis, and
    optionally its `config` and `task` files.

    Args:
        options: passed to `open_series` for each run.
    """
    path = Path(folder)
    if not path.exists():
        raise MixlensError(f"{path} doesn't exist")
    manifest = path if path.is_file() else path / MANIFEST
    runs = _read_manifest(manifest) if manifest.is_file() else _named_folders(path)
    if not runs:
        raise MixlensError(
            f"{path} is not a sweep: name its folders like n=64, or list them in {MANIFEST}"
        )
    points, folders = _aligned([point for point, _ in runs]), [folder for _, folder in runs]
    seen: dict[frozenset[object], Path] = {}
    for point, where in zip(points, folders, strict=True):
        if (first := seen.setdefault(frozenset(point.items()), where)) is not where:
            raise MixlensError(f"{first} and {where} both have {point}: add an axis to part them")
    return Sweep(path, points, folders, options)


def _aligned(points: list[Point]) -> list[Point]:
    """Points with the same axes, and each axis all numbers or all text."""
    for point in points:
        if point.keys() != points[0].keys():
            raise MixlensError(
                f"one run has the axes {brief(points[0])} and another {brief(point) or 'none'}: "
                "give each the same"
            )
    text = {name for point in points for name, value in point.items() if isinstance(value, str)}
    return [{k: str(point[k]) if k in text else point[k] for k in points[0]} for point in points]


def _read_manifest(path: Path) -> list[tuple[Point, Path]]:
    content = read_table(path, default="toml")
    check_format(path, content.get("format_version", 1), FORMAT_VERSION)
    entries = content.get("run")
    if not isinstance(entries, list) or not all(
        isinstance(entry, dict) and isinstance(entry.get("path"), str) for entry in entries
    ):
        raise MixlensError(f"{path} must have a [[run]] table with a path for each series")
    return [
        ({k: axis_value(v) for k, v in entry.items() if k != "path"}, path.parent / entry["path"])
        for entry in entries
    ]


def axis_value(value: object) -> AxisValue:
    """A setting as a coordinate: a number, or else its text."""
    if isinstance(value, list):
        return " ".join(str(axis_value(item)) for item in value)
    if isinstance(value, bool):
        return str(value).lower()
    return value if isinstance(value, int | float) else str(value)


def _named_folders(folder: Path) -> list[tuple[Point, Path]]:
    runs: list[tuple[Point, Path]] = []
    for child in sorted(folder.iterdir()) if folder.is_dir() else ():
        pairs = re.findall(r"([^,=]+)=([^,=]+)", child.name) if child.is_dir() else []
        point = {unquote(name.strip()): _number_or_text(unquote(value)) for name, value in pairs}
        # Folders such as step=100 are the checkpoints of one series.
        if point and not point.keys() & {"step", "epoch", "iter", "global_step"}:
            below = _named_folders(child) or [({}, child)]
            runs += [({**point, **inner}, path) for inner, path in below]
    return runs


def _number_or_text(text: str) -> AxisValue:
    if re.fullmatch(r"-?\d+", text):
        return int(text)
    return float(text) if re.fullmatch(r"-?\d*\.?\d+(e[-+]?\d+)?", text) else text
