"""A study, checked from end to end before any training: its runs and its analyses."""

import copy
import hashlib
import itertools
import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tomli_w
import xarray as xr

from mixlens.catalogue import comparing
from mixlens.catalogue.analyses import ANALYSES
from mixlens.errors import MixlensError, MixlensWarning, require_choice
from mixlens.interp.analyses.comparison import pairing
from mixlens.interp.lengths import Limit
from mixlens.models.config import ModelConfig, TrainConfig, checkpoint_steps
from mixlens.models.during import interventions
from mixlens.models.sweep import AxisValue, Point, axes_of, axis_value, folder_name
from mixlens.models.training.data import require_fits, require_stream, step_flops
from mixlens.models.training.optimiser import require_parts
from mixlens.models.training.stack import Given, Training, starting_point
from mixlens.signatures import require_valid
from mixlens.studies.document import (
    FORMAT_VERSION,
    RUN_TABLES,
    Document,
    analysis_tables,
    axis_name,
    named_cases,
)
from mixlens.studies.measuring import LAST, STEP, Measurement
from mixlens.tasks.task import Task
from mixlens.tasks.task_files import TaskSpec, build_task, parse_task

MAX_RUNS = 10_000
INIT = "train.init"


@dataclass(frozen=True)
class Run:
    """One model to train, at one point of the sweep.

    `stored_as` is the name of its folder, where that isn't the run's own name.
    """

    point: Point
    task: Task
    spec: TaskSpec
    model: ModelConfig
    recipe: TrainConfig
    init: Given | None = None
    stored_as: str | None = None

    @property
    def name(self) -> str:
        return folder_name(self.point)

    def folder(self, out: Path) -> Path:
        return out / "runs" / (self.stored_as or self.name)

    def training(self, out: Path) -> Training:
        return Training(self.task, self.model, self.recipe, self.folder(out), self.init)

    @property
    def flops(self) -> float:
        return step_flops(self.task, self.model, self.recipe) * self.recipe.steps


def _from_here(path: str) -> str:
    here = Path.cwd()
    return Path(path).relative_to(here).as_posix() if Path(path).is_relative_to(here) else path


@dataclass(frozen=True)
class Study:
    """A checked study. `comparison` holds the options of `[analyses.comparison]`, if it has one."""

    document: Document
    runs: list[Run]
    analyses: dict[str, Measurement]
    comparison: dict[str, Any] | None = None

    @property
    def name(self) -> str:
        return str(self.document["name"])

    def to_toml(self, init_file: Callable[[Given], str] | None = None) -> str:
        """The study with its defaults written out, which gives the same study again.

        Args:
            init_file: names the file of the weights of `train.init`. By default it is the given
                one, from the current folder.
        """
        given = ((run.recipe.init, run.init) for run in self.runs)
        files = {
            path: init_file(init) if init_file else _from_here(path)
            for path, init in given
            if path and init
        }
        first, sweep = self.runs[0], _with_init_files(self.document["sweep"], files)
        resolved = {
            "task": first.spec.written(),
            "model": first.model.model_dump(exclude_none=True),
            "train": first.recipe.model_dump(exclude_none=True),
        }
        if any(run.init for run in self.runs):  # the architecture comes from those files
            resolved["model"] = {k: v for k, v in self.document["model"].items() if v is not None}
        for key in _swept_keys(sweep):
            table, _, field = key.partition(".")
            resolved[table].pop(field, None)
            if key not in sweep and field in self.document[table]:
                resolved[table][field] = self.document[table][field]
        if (path := resolved["train"].pop("init", None)) in files:
            resolved["train"]["init"] = files[path]
        texts = "name", "description", "equal_flops"
        content: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            **{key: self.document[key] for key in texts if key in self.document},
            **resolved,
            "sweep": {axis_name(self.document, key): values for key, values in sweep.items()},
            "analyses": {
                name: {k: v for k, v in analysis.options.items() if v is not None}
                | ({"only": analysis.only} if analysis.only else {})
                for name, analysis in self.analyses.items()
            },
        }
        if self.comparison:
            content["analyses"][comparing.NAME] = self.comparison
        return tomli_w.dumps(content)


def _with_init_files(sweep: Mapping[str, Any], files: Mapping[str, str]) -> dict[str, Any]:
    axes = dict(copy.deepcopy(sweep))
    if INIT in axes:
        axes[INIT] = list(dict.fromkeys(files.values()))
    for settings in named_cases(axes):
        if settings.get(INIT):
            settings[INIT] = files[settings[INIT]]
    return axes


def _swept_keys(sweep: Mapping[str, Any]) -> list[str]:
    """Each field that an axis sets, once for each such axis."""
    by_axis = [
        {key for case in axis.values() for key in case} if isinstance(axis, dict) else {name}
        for name, axis in sweep.items()
    ]
    return [key for keys in by_axis for key in sorted(keys)]


def plan_document(document: Document) -> Study:
    """Check a study, and raise now whatever would stop its training or its analyses later."""
    _check_sweep(document["sweep"])
    analyses = _analyses(document)
    runs = _runs(document)
    # Runs that differ only in their training, such as seeds, need only one check.
    for run in {(id(run.task), run.model): run for run in runs}.values():
        analyses = _suitable(analyses, run.task, run.model)
    if "equal_flops" in document:
        runs = _at_equal_flops(runs, document["equal_flops"])
    for name, analysis in analyses.items():
        _check_only(f"analyses.{name}.only", analysis, runs)
        covered = (run for run in runs if analysis.covers(run.point))
        analyses[name] = analysis.fitted(_limit(run.task, run.model) for run in covered)
    return Study(document, runs, analyses, _comparison(document, analyses, runs))


def _check_sweep(sweep: Mapping[str, Any]) -> None:
    count = math.prod(len(values) for values in sweep.values())
    if count > MAX_RUNS:
        raise MixlensError(f"sweep has {count:,} runs, past the limit of {MAX_RUNS:,}: shorten it")
    swept = _swept_keys(sweep)
    for key in swept:
        if swept.count(key) > 1:
            raise MixlensError(f"two axes of sweep set {key}: leave it to one")


def _runs(document: Document) -> list[Run]:
    """One for each point of the sweep. What several share is built and checked only once."""
    sweep = document["sweep"]
    axes = [axis_name(document, key) for key in sweep]
    tasks: dict[str, Task] = {}
    starts: dict[str, tuple[ModelConfig, Given | None]] = {}
    streams: set[tuple[str, str]] = set()
    by_name: dict[str, Run] = {}
    for choices in itertools.product(*(_choices(key, values) for key, values in sweep.items())):
        tables = {table: dict(document[table]) for table in RUN_TABLES}
        for _, settings in choices:
            for key, value in settings.items():
                table, _, field = key.partition(".")
                tables[table][field] = value
        spec = parse_task(tables["task"])
        recipe = TrainConfig.parse(tables["train"], "train")

        task_key = spec.model_dump_json()
        if task_key not in tasks:
            tasks[task_key] = build_task(spec)
        task = tasks[task_key]
        start_key = repr((task_key, recipe.init, recipe.during, tables["model"]))
        if start_key not in starts:
            starts[start_key] = starting_point(recipe.init, task, tables["model"], recipe)
        model, init = starts[start_key]
        require_fits(task, model, recipe)
        require_parts(interventions(recipe.during), model, task)
        if (task_key, recipe.stream) not in streams:
            streams.add((task_key, recipe.stream))
            require_stream(task, recipe)

        point = {axis: label for axis, (label, _) in zip(axes, choices, strict=True)}
        if INIT in sweep and init:  # labelled by the weights, wherever their file lies
            point[axis_name(document, INIT)] = init.digest[:8]
        by_name.setdefault(folder_name(point), Run(point, task, spec, model, recipe, init))
    return list(by_name.values())


def _limit(task: Task, model: ModelConfig) -> Limit:
    return Limit(task, model.n_ctx or task.length)


def _comparison(
    document: Document, analyses: dict[str, Measurement], runs: list[Run]
) -> dict[str, Any] | None:
    if (table := document.get("analyses", {}).get(comparing.NAME, False)) is False:
        return None
    options = comparing.parse_options({} if table is True else table)
    try:
        name = options["of"] = comparing.chosen_analysis(options.get("of"), analyses)
        points = [run.point for run in runs if analyses[name].covers(run.point)]
        axes = xr.Dataset(coords=axes_of(points))
        pairing(axes, options["axis"], options.get("baseline"), options.get("paired_by"))
    except MixlensError as error:
        raise MixlensError(f"analyses.{comparing.NAME}: {error}") from None
    return options


def _at_equal_flops(runs: list[Run], axis: str) -> list[Run]:
    """Give each run the steps that cost what those of the first value of `axis` do."""
    require_choice("equal_flops", axis, runs[0].point)
    budgets: dict[str, float] = {}
    matched = []
    for run in runs:
        budget = budgets.setdefault(folder_name({**run.point, axis: ""}), run.flops)
        steps = round(budget / step_flops(run.task, run.model, run.recipe))
        matched.append(replace(run, recipe=run.recipe.model_copy(update={"steps": steps})))
    return matched


def _choices(key: str, values: Any) -> list[tuple[AxisValue, dict[str, Any]]]:
    """Each value of an axis: its label, and the fields that it sets."""
    if isinstance(values, dict):
        return list(values.items())
    labels = [axis_value(value) for value in values]
    if any(isinstance(label, str) for label in labels):
        labels = [_shortened(str(label)) for label in labels]
    for label in labels:
        if labels.count(label) > 1:
            raise MixlensError(f"sweep.{key} has {label} twice: remove one")
    return [(label, {key: value}) for label, value in zip(labels, values, strict=True)]


def _shortened(label: str) -> str:
    return label if len(label) <= 32 else hashlib.sha256(label.encode()).hexdigest()[:8]


def _analyses(document: Document) -> dict[str, Measurement]:
    tables = analysis_tables(document)
    for name in tables:
        require_choice("an entry of analyses", name, [*ANALYSES, comparing.NAME])
    return {
        name: _measurement(name, {} if table is True else table)
        for name, table in tables.items()
        if table is not False and name != comparing.NAME
    }


def _measurement(name: str, table: Any) -> Measurement:
    if not isinstance(table, Mapping):
        raise MixlensError(f"analyses.{name} must be a table of settings, not {table!r}")
    options = dict(table)
    optional, only = options.pop("optional", False), options.pop("only", {})
    require_valid(f"analyses.{name}.optional", optional, bool)
    if not isinstance(only, Mapping):
        raise MixlensError(f'analyses.{name}.only must be a table, as {{ step = "last" }}')
    only = {key: value if isinstance(value, list) else [value] for key, value in only.items()}
    parsed = Measurement.parse(ANALYSES[name], options, f"analyses.{name}")
    return replace(parsed, optional=optional, only=only)


def _check_only(key: str, analysis: Measurement, runs: list[Run]) -> None:
    for axis, values in analysis.only.items():
        require_choice(f"a key of {key}", axis, [*runs[0].point, STEP])
        if not values:
            raise MixlensError(f"{key}.{axis} is empty: give at least one value")
        for value in values:
            if axis != STEP and all(run.point[axis] != value for run in runs):
                raise MixlensError(
                    f"{key} has {axis} = {value!r}, but the sweep doesn't: match them"
                )
    for run in runs:
        if STEP not in analysis.only or not analysis.covers(run.point):
            continue
        saved = [*checkpoint_steps(run.recipe), LAST]
        for step in analysis.only[STEP]:
            if step not in saved:
                raise MixlensError(
                    f"{key} has step {step!r}, which isn't saved: choose from {saved}"
                )


def _suitable(
    analyses: dict[str, Measurement], task: Task, model: ModelConfig
) -> dict[str, Measurement]:
    """Refuse an analysis that doesn't suit the task and the model, or leave it out if optional."""
    kept = {}
    for name, analysis in analyses.items():
        try:
            analysis.fitted([_limit(task, model)]).check(task, model)
            kept[name] = analysis
        except MixlensError as error:
            if not analysis.optional:
                raise MixlensError(f"analyses.{name}: {error}") from None
            message = f"left out analyses.{name}, which is optional, because {error}"
            warnings.warn(message, MixlensWarning, stacklevel=2)
    return kept
