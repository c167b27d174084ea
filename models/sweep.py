"""Runs that differ along named axes, such as `n_chains` and `seed`."""

import inspect
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import tomli_w
import torch
from typing_extensions import TypeIs

from mixlens.errors import MixlensError, brief, require_integer, suggest
from mixlens.files import STRUCTURED_SUFFIXES, PathLike, check_format, read_table
from mixlens.models.config import ModelConfig, TrainConfig
from mixlens.models.loading import hub
from mixlens.models.loading.hub import is_hub_name
from mixlens.models.loading.origin import origin_of, other_task_notes, remember
from mixlens.models.loading.reader import Loaded, Loader, Reader
from mixlens.models.run_folder import RunFolder
from mixlens.models.series import Applied, KnownTask, Series, find_series, series_of, task_beside
from mixlens.tasks.storage import counted_components, describe_task
from mixlens.tasks.task import Task, require_task
from mixlens.tasks.task_files import open_task

FORMAT_VERSION = 1
MANIFEST = "sweep.toml"
_FILE_KEYS = ("path", "config", "task")
_DECIMAL = r"-?\d*\.?\d+(?:[eE][-+]?\d+)?"
_STEP_NAMES = re.compile(r"((global|ckpt|checkpoint|model)[_-])?(step|epoch|iter|iteration)")
_CONSTANTS: dict[object, bool | None] = {"None": None, "True": True, "False": False}
_CONSTANTS |= {"true": True, "false": False}

AxisValue = int | float | str
Point = Mapping[str, AxisValue]
"""A run's value on each axis."""
Tasks = Task | Callable[..., Task] | None
"""One task for all runs, or a function from a run's axes to its task."""


@dataclass(frozen=True)
class _Run:
    """Where a run is, or its name on the hub, and the files that a manifest names for it."""

    path: Path | str
    config: Path | None = None
    task: Path | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Sweep:
    """Runs that differ along named axes. Get one from `open_sweep`.

    An analysis of a sweep has a further dimension for each axis, and `step`.

    Attributes:
        path: its folder or its manifest.
        points: each run's value on each axis. Some combinations may be absent.
        axes: the values of each axis.

    Example:
        >>> for seed in (0, 1):
        ...     run = ml.train(ml.MarkovMixture(length=16), f"runs/seed={seed}", steps=10, seed=seed)
        >>> sweep = ml.open_sweep("runs")
        >>> sweep.axes, sweep.series(seed=1).steps
        ({'seed': [0, 1]}, [0, 10])
    """

    path: Path
    points: Sequence[Point]
    _runs: Sequence[_Run]
    _reader: Reader
    _task: Tasks
    _max_checkpoints: int | None = None
    _applied: tuple[Applied, ...] = ()
    _bare: bool = False

    @property
    def axes(self) -> dict[str, list[AxisValue]]:
        """The values of each axis: numbers in ascending order, names as they came."""
        return axes_of(self.points)

    def series(self, **point: AxisValue) -> Series:
        """The `Series` of one run.

        Args:
            point: its value on each axis, as `seed=0`. An axis with a single value may be left out.
        """
        runs = zip(self.points, self._runs, strict=True)
        matching = [(place, run) for place, run in runs if point.items() <= place.items()]
        if len(matching) != 1:
            raise MixlensError(f"{len(matching)} runs have {point}: choose one from {self.axes}")
        [(place, run)] = matching
        task = given = task_at(place, self._task)
        if task is None and run.task is not None:
            task = open_task(run.task)
        series = series_of(run.path, self._reader.for_run(run.config), task)
        for applied in self._applied:
            series = series.with_edit(applied)
        if self._bare:
            series = series.bare()
        notes: tuple[str, ...] = ()
        if run.task is not None and given is not None and series.trained_on is None:
            # The given task may be there to replace one that can't be read.
            with suppress(MixlensError):
                listed = describe_task(open_task(run.task))
                notes = other_task_notes(listed, describe_task(given))
        problems = _misplaced(place, series) if (self.path / "study.toml").is_file() else []
        if problems and not self._reader.inspecting:
            raise MixlensError(problems[0])
        self._reader.warn(notes)
        series = replace(
            series, notes=(*series.notes, *notes), problems=(*series.problems, *problems)
        )
        return series if self._max_checkpoints is None else series.thinned(self._max_checkpoints)

    def require_shared_task(self) -> None:
        """Refuse one task for all runs, where an axis may change the task and nothing records it."""
        settings = {*ModelConfig.model_fields, *TrainConfig.model_fields}
        varied = (axis for axis, values in self.axes.items() if len(values) > 1)
        axis = next((a for a in varied if a not in settings and not a.endswith("seed")), None)
        if axis is None:
            return
        unknown = (run for run in open_runs(self) if isinstance(run, Series) and run.task is None)
        digests = {(run.trained_on or {}).get("digest") for run in unknown}
        if None in digests or len(digests) > 1:
            raise MixlensError(
                f"these runs differ in {axis}, so they may have trained on different tasks: give "
                f"open_sweep a function, as task=lambda {axis}: …, or a command --task "
                f"MODULE:FUNCTION, with a parameter {axis}. If they do share one, let it return that"
            )

    def thinned(self, count: int) -> "Sweep":
        """The same runs, each with fewer checkpoints, as in `Series.thinned`.

        Args:
            count: the most checkpoints to keep of each run.
        """
        require_integer("count", count, 1)
        return replace(self, _max_checkpoints=count)

    def bare(self) -> "Sweep":
        """The same runs without the clamps and knockouts that were on in their training."""
        return replace(self, _bare=True)

    def with_edit(self, applied: Applied) -> "Sweep":
        """The same runs under one more intervention, as `Knockout.apply(sweep)` gives.

        Args:
            applied: the intervention.
        """
        return replace(self, _applied=(*self._applied, applied))

    def __len__(self) -> int:
        return len(self.points)

    def __repr__(self) -> str:
        names = "".join(f"{applied.name} on " for applied in reversed(self._applied))
        bare = ", bare" if self._bare else ""
        return f"{names}Sweep({str(self.path)!r}, {len(self)} runs, axes={self.axes}{bare})"


def task_at(point: Point, tasks: Tasks) -> Task | None:
    """A function gets the axes that it names, or all if it takes `**axes`."""
    if not is_function(tasks):
        return tasks
    # As text, the "False" of a folder's name would count as true.
    named = {axis: _CONSTANTS.get(v, v) for axis, v in point.items() if _takes(tasks, axis)}
    try:
        inspect.signature(tasks).bind(**named)
    except TypeError as error:
        raise MixlensError(
            f"the function that gives the task is {error}, but the axes are: {brief(point) or 'none'}"
        ) from None
    return require_task(tasks(**named))


def _takes(function: Callable[..., Task], axis: str) -> bool:
    parameters = inspect.signature(function).parameters
    return axis in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def _is_one_task(tasks: Tasks, axes: Iterable[str]) -> bool:
    """A task; or a function that would fall back on its defaults, as if it had misnamed an axis."""
    if not is_function(tasks):
        return tasks is not None
    parameters = inspect.signature(tasks).parameters.values()
    has_defaults = any(p.default is not p.empty and not p.name.endswith("seed") for p in parameters)
    return has_defaults and not any(_takes(tasks, a) for a in axes if not a.endswith("seed"))


def is_function(tasks: Tasks) -> TypeIs[Callable[..., Task]]:
    return isinstance(tasks, type) or (callable(tasks) and not isinstance(tasks, Task))


def open_runs(source: Series | Sweep) -> list[Series | MixlensError]:
    """The run at each point of a sweep, or why it can't be opened. A series is a sweep of one."""
    if isinstance(source, Series):
        return [source]
    runs: list[Series | MixlensError] = []
    for point in source.points:
        try:
            runs.append(source.series(**point))
        except MixlensError as error:
            runs.append(error)
    return runs


def _misplaced(point: Point, series: Series) -> list[str]:
    """Where a study's run has other settings than its place on the axes says."""
    settings = series.record.get("settings", {})
    sizes = () if series.notes else counted_components()
    own = {name: getattr(series.task, name, None) for name in sizes}
    for table in ("model", "train"):
        for key, value in settings.get(table, {}).items():
            own |= {key: value, f"{table}.{key}": value}
    return [
        f"{series.path} holds a run with {axis} = {own[axis]}, but the study lists it as {axis} = "
        f"{value}: move it away, and run the study again"
        for axis, value in point.items()
        if type(own.get(axis)) in (int, float) and not isinstance(value, str) and own[axis] != value
    ]


def axes_of(points: Sequence[Point]) -> dict[str, list[AxisValue]]:
    axes = {name: list(dict.fromkeys(point[name] for point in points)) for name in points[0]}
    return {
        name: values if isinstance(values[0], str) else sorted(values)
        for name, values in axes.items()
    }


def folder_name(point: Point) -> str:
    pairs = (f"{quote(axis, safe='')}={quote(str(v), safe='')}" for axis, v in point.items())
    return ",".join(pairs) or "run"


def manifest_text(folder: Path, runs: Iterable[tuple[Point, Path]]) -> str:
    entries = [{"path": path.relative_to(folder).as_posix(), **point} for point, path in runs]
    return tomli_w.dumps({"format_version": FORMAT_VERSION, "run": entries})


def is_study(folder: Path) -> bool:
    """Whether it is a study's folder with runs, whatever became of its manifest."""
    return (folder / "study.toml").is_file() and any(folder.glob("runs/*/run.json"))


def _written_again(folder: Path) -> str:
    return f"run `mixlens study {folder}`, which writes it again"


def is_sweep(path: Path) -> bool:
    if not path.is_dir():
        return path.suffix.lower() in STRUCTURED_SUFFIXES
    if (path / MANIFEST).is_file() or is_study(path):
        return True
    return RunFolder(path).record() is None and bool(_named_folders(path))


def open_sweep(
    folder: PathLike,
    config: Any = None,
    task: Tasks = None,
    loader: Loader | None = None,
    *,
    trust: bool = False,
) -> Sweep:
    """Open a study's folder, a folder of series, or a manifest.

    A folder of series takes its axes from names such as `n=64,seed=0` or `n=64/seed=0`. A manifest
    is a TOML, JSON or YAML file with one `[[run]]` table for each series: its `path`, its value on
    each axis, and optionally its `config` and `task` files, all relative to the manifest. A
    `config` or `task` above the tables serves the runs that name none. A `path` may also be
    a repository on the hub, as in `open_series`.

    Args:
        folder: the folder, or the manifest's file.
        config: the configuration of checkpoints that don't store one, as in `load_checkpoint`. It
            applies to every run, and replaces the manifest's.
        task: a function from a run's axes to its task, as `lambda n, seed: MyTask(n)`. It gets the
            axes that it names, with True, False and None as themselves. Or one task for all, if the
            runs differ only in seeds and in fields of `ModelConfig` and `TrainConfig`. It replaces
            the manifest's.
        loader: your own function from a `Path` to a predictor, for any other format.
        trust: also open pickles that can run code. Only for files whose author you trust.

    Returns:
        A `Sweep`, which every analysis takes in place of a model.

    Example:
        >>> task = ml.MarkovMixture(2, 2, length=4)
        >>> for seed in (0, 1):
        ...     _ = ml.train(task, f"runs/seed={seed}", steps=1, seed=seed)
        >>> ml.open_sweep("runs").points
        [{'seed': 0}, {'seed': 1}]
    """
    reader = Reader(config, loader, trust=trust)
    return sweep_of(Path(folder).expanduser(), reader, task)


def sweep_of(path: Path, reader: Reader, task: Tasks) -> Sweep:
    if not path.exists():
        raise MixlensError(f"{path} doesn't exist")
    manifest = path if path.is_file() else path / MANIFEST
    entries = _read_manifest(manifest) if manifest.is_file() else _named_folders(path)
    if not entries and is_study(path):
        raise MixlensError(f"{manifest} is missing: {_written_again(path)}")
    if not entries:
        raise MixlensError(
            f"{path} is not a sweep: name its folders like n=64, or list them in {MANIFEST}"
        )
    points, runs = aligned([point for point, _ in entries]), [run for _, run in entries]
    seen: dict[frozenset[object], _Run] = {}
    for point, run in zip(points, runs, strict=True):
        if (first := seen.setdefault(frozenset(point.items()), run)) is not run:
            raise MixlensError(
                f"{first.path} and {run.path} both have {point}: add an axis that tells them apart"
            )
    if _is_one_task(task, points[0]):
        Sweep(path, points, runs, reader, None).require_shared_task()
    return Sweep(path, points, runs, reader, task)


def aligned(points: list[Point]) -> list[Point]:
    """Points with the same axes, and each axis all numbers or all text."""
    for point in points:
        if point.keys() != points[0].keys():
            raise MixlensError(
                f"one run has the axes {brief(points[0])} and another {brief(point) or 'none'}: "
                "give each the same"
            )
    text = {name for point in points for name, value in point.items() if isinstance(value, str)}
    return [{k: str(point[k]) if k in text else point[k] for k in points[0]} for point in points]


def _read_manifest(path: Path) -> list[tuple[Point, _Run]]:
    of_study = path.name == MANIFEST and is_study(path.parent)
    again = f"delete it and {_written_again(path.parent)}"
    try:
        content = read_table(path, default="toml")
    except MixlensError as error:
        if not of_study:
            raise
        raise MixlensError(f"{error}: {again}") from error
    if not content.keys() - {"format_version"}:
        remedy = again if of_study else "give it a [[run]] table with a path for each series"
        raise MixlensError(f"{path} is empty, and lists no runs: {remedy}")
    entries = content.get("run")
    if not isinstance(entries, list) or not all(
        isinstance(entry, dict) and "path" in entry for entry in entries
    ):
        raise MixlensError(
            f"{path} is not a manifest, which has a [[run]] table with a path for each series; "
            "to open a model, name its checkpoint or its folder"
        )
    check_format(path, content.get("format_version", 1), FORMAT_VERSION)
    known = ("run", "config", "task", "format_version")
    for key in content.keys() - set(known):
        raise MixlensError(f"{path} has the unknown key {key}: {suggest(str(key), known)}")
    shared = {key: content[key] for key in _FILE_KEYS if key in content}
    # In a manifest that a person wrote, "64" is a number; in a study's own it is a name.
    read_value = axis_value if "format_version" in content else _typed_value
    return [_manifest_run(shared | entry, path, read_value) for entry in entries]


def _typed_value(value: object) -> AxisValue:
    return _number_or_text(value.strip()) if isinstance(value, str) else axis_value(value)


def _manifest_run(
    entry: Mapping[Any, Any], manifest: Path, read_value: Callable[[object], AxisValue]
) -> tuple[Point, _Run]:
    files: dict[str, Any] = {}
    point = {}
    for key, value in entry.items():
        name = str(key).strip()
        if name.lower() in _FILE_KEYS:
            if isinstance(value, bool) or not isinstance(value, str | int):
                raise MixlensError(f"{manifest}: {name} must name a file, not {value!r:.60}")
            written = Path(str(value).strip().replace("\\", "/")).expanduser()
            on_hub = name.lower() == "path" and is_hub_name(value)
            files[name.lower()] = value if on_hub else manifest.parent / written
        elif value in (None, "") or isinstance(value, dict) or value != value:
            raise MixlensError(
                f"{manifest}: the axis {name} needs a number or a name, not {value!r:.60}"
            )
        else:
            point[name] = read_value(value)
    return point, _Run(**files)


def axis_value(value: object) -> AxisValue:
    """A setting as a coordinate: a number, or else its text."""
    if hasattr(value, "tolist"):  # from numpy or torch
        value = value.tolist()
    if isinstance(value, list | tuple):
        return " ".join(str(axis_value(item)) for item in value)
    if isinstance(value, bool):
        return str(value).lower()
    return value if isinstance(value, int | float) else str(value)


def _named_folders(folder: Path, depth: int = 8) -> list[tuple[Point, _Run]]:
    runs: list[tuple[Point, _Run]] = []
    if not depth or not folder.is_dir():
        return runs
    for child in sorted(folder.iterdir()):
        point = _point_in(child.name) if child.is_dir() and child.name[0] != "." else {}
        # Folders such as step=100 are the checkpoints of one series.
        if point and not any(map(_STEP_NAMES.fullmatch, point)):
            below = _named_folders(child, depth - 1) or [({}, _Run(child))]
            runs += [({**point, **inner}, run) for inner, run in below]
    return runs


def _point_in(name: str) -> Point:
    """The pairs in `n=64,seed=0`, and in `rmlp=0.25_n_chains=4` with _, - or a space between."""
    point = {}
    for part in name.split(","):
        while (match := re.fullmatch(r"([^=]+)=([^=]+=.+)", part)) and (
            pair := re.fullmatch(rf"({_DECIMAL}|[^=]+)[_ -]([^=]+=.+)", match[2])
        ):
            point[match[1]], part = pair[1], pair[2]
        if match := re.fullmatch(r"([^=]+)=([^=]+)", part):
            point[match[1]] = match[2]
    return {unquote(key.strip()): _number_or_text(unquote(text)) for key, text in point.items()}


def _number_or_text(text: str) -> AxisValue:
    if re.fullmatch(r"-?\d+", text):
        return int(text)
    return float(text) if re.fullmatch(_DECIMAL, text) else text


def open_with_notes(
    name: str, reader: Reader, tasks: Tasks
) -> tuple[Loaded | Series | Sweep, KnownTask]:
    """As `open_any`, but a single model comes with notes on how it was read."""
    path = Path(name).expanduser()
    if os.path.exists(path) and is_sweep(path):
        return sweep_of(path, reader, tasks), KnownTask(None)
    # One run of a sweep, or one of its checkpoints, has its axes in the names of its folders.
    axes = {axis: v for part in path.absolute().parts for axis, v in _point_in(part).items()}
    task = task_at(axes, tasks)
    if hub.is_pattern(name):
        return series_of(name, reader, task), KnownTask(None)
    if not os.path.exists(path):
        return reader.open(name), KnownTask(task)
    if (series := find_series(path, reader, task)) is not None:
        return series, KnownTask(None)
    loaded = reader.open(path)
    file = loaded.file or path
    RunFolder(file.parent).require_own(file)
    known = task_beside(file, reader, task)
    known = replace(known, trained_on=known.trained_on or loaded.trained_on)
    notes = (*loaded.notes, *known.notes, *known.problems)
    return replace(loaded, notes=notes, trained_on=known.trained_on), known


def open_any(
    name: str,
    config: Any = None,
    task: Tasks = None,
    trust: bool = False,
    *,
    loader: Loader | None = None,
    over_steps: bool = False,
) -> tuple[Any, Task | None]:
    """A model with its task if known, or a `Series` or `Sweep`, which carry their own, and None.

    This is for commands, and it doesn't warn: they print the `warnings` of their result, which
    include the notes on how the models were read. A repository on the hub stands for its main
    branch, but with `over_steps` for its series.
    """
    reader = Reader(config, loader, trust=trust, quiet=True)
    if over_steps and hub.is_hub_name(name) and "@" not in name:
        return series_of(name, reader, task_at({}, task)), None
    source, known = open_with_notes(name, reader, task)
    if not isinstance(source, Loaded):
        return source, None
    if not isinstance(source.model, torch.nn.Module):  # a plain function can't carry its task
        return series_of(name, reader, known.task), None
    model = source.model_with_origin()
    remember(model, replace(origin_of(model), own_task=known.task))
    return model, known.task
