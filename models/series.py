"""The checkpoints of one training run, loaded one at a time."""

import hashlib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mixlens.errors import MixlensError, brief, joined, require_integer
from mixlens.files import PathLike, read_bytes
from mixlens.models.during import Intervention, forward_changes, interventions
from mixlens.models.lens import is_transformer, lens_model
from mixlens.models.loading import hub
from mixlens.models.loading.hub import Revision
from mixlens.models.loading.huggingface import folder_of
from mixlens.models.loading.origin import origin_of, other_task_notes
from mixlens.models.loading.reader import Entry, Loaded, Loader, Reader, naming
from mixlens.models.loading.steps import scan, steps_in_names
from mixlens.models.run_folder import RunFolder
from mixlens.tasks.storage import describe_task, is_built_in, task_digest
from mixlens.tasks.task import Task, require_task

SeriesSource = PathLike | Iterable[PathLike] | Mapping[int, PathLike]


class Applied(NamedTuple):
    """An intervention on every checkpoint: `edit` gets a model and the run's task.

    Results are kept in the cache under its `name`, if that says all that it does.
    """

    edit: Callable[[Any, Task | None], Any]
    name: str
    cacheable: bool


@dataclass(frozen=True, eq=False, repr=False)
class Series:
    """The checkpoints of one run, by step. Get one from `train` or `open_series`.

    An analysis of a series has the further dimension `step`.

    Attributes:
        path: the folder or file that holds the checkpoints. For a repository on the hub, the folder
            in which its results are cached.
        task: what it was trained on, if known.
        status: "finished", or else how far training got.
        steps: the steps of the checkpoints, in ascending order.
        record: the content of `run.json`; empty unless mixlens trained the run.
        notes: what was assumed in opening it.
        left_out: the files or revisions that were passed over, since their step isn't known.
        problems: the ways in which its files don't belong together.
        trained_on: the name and the digest of the task that the run records, if it does.
        hub_name: its "hf://" name, if it comes from the hub.

    Example:
        >>> run = ml.train(ml.MarkovMixture(length=16), "run", steps=10)
        >>> ml.loss(run, n_sequences=20)["loss"].dims
        ('step',)
        >>> run.load(10).cfg.n_layers
        2
    """

    path: Path
    _sources: Mapping[int, Path | Entry | Revision]
    _reader: Reader
    task: Task | None = None
    status: str = "finished"
    record: Mapping[str, Any] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    left_out: tuple[str, ...] = ()
    problems: tuple[str, ...] = ()
    trained_on: Mapping[str, str] | None = None
    hub_name: str | None = None
    _applied: tuple[Applied, ...] = ()
    _bare: bool = False

    @property
    def name(self) -> str:
        """Its name on the hub, or its folder's. Results are shared, so they hold no full path."""
        return self.hub_name or Path(os.path.abspath(self.path)).name

    @property
    def steps(self) -> list[int]:
        return sorted(self._sources)

    @property
    def during(self) -> list[Intervention]:
        """The interventions of its training."""
        return interventions(self.record["settings"]["train"].get("during") if self.record else ())

    @property
    def warnings(self) -> tuple[str, ...]:
        """What the user should know of the series as a whole."""
        if not self.left_out:
            return (*self.problems, *self.notes)
        left_out = (
            f"the series leaves out {brief(self.left_out)}, for want of a step that fits the "
            "others: to choose the checkpoints yourself, give a mapping from step to name"
        )
        return (*self.problems, *self.notes, left_out)

    def load(self, step: int | None = None) -> Any:
        """The model at one step, read from its file at each call, with any interventions applied.

        It is a `HookedTransformer`, or on TransformerLens 4 a bridge. A Hugging Face model, or what
        a loader returns, comes as itself.

        Args:
            step: one of `steps`; by default the last.
        """
        return self._load(step, lens_model)

    def predictor(self, step: int | None = None) -> Any:
        """As `load`, but for analyses only. It saves the seconds of importing TransformerLens.

        Args:
            step: one of `steps`; by default the last.
        """
        return self._load(step, lambda model: model)

    def _load(self, step: int | None, convert: Callable[[Any], Any]) -> Any:
        step = self.steps[-1] if step is None else step
        if step not in self._sources:
            nearest = sorted(sorted(self.steps, key=lambda other: abs(other - step))[:4])
            raise MixlensError(f"{self.name} has no step {step}: the nearest are {brief(nearest)}")
        loaded = self.read(step)
        self._reader.warn(loaded.notes if self._applied else loaded.warnings())
        loaded = replace(loaded, model=convert(loaded.model), notes=self.warnings + loaded.notes)
        return self.edit(loaded.model_with_origin())

    def read(self, step: int) -> Loaded:
        """The first half of `load`: the model as it was saved, with a record of how it was read.

        Args:
            step: one of `steps`.
        """
        source = self._sources[step]
        loaded = self._reader.open(source)
        if self._reader.loader is not None:
            loaded = self._with_training_interventions(loaded, step)
        elif isinstance(source, Path):
            RunFolder(source.parent).require_own(source)
        if self._bare:
            loaded = replace(loaded, active=(), released=loaded.active or loaded.released)
        return replace(loaded, trained_on=self.trained_on or loaded.trained_on)

    def edit(self, model: Any) -> Any:
        """The second half of `load`: a model under the interventions that this series applies.

        Args:
            model: a checkpoint of this run.
        """
        for applied in self._applied:
            model = applied.edit(model, self.task)
        return model

    def at(self, steps: Iterable[int]) -> "Series":
        """A series with only some of these checkpoints.

        Args:
            steps: the steps to keep.
        """
        kept = set(steps)
        for step in kept - set(self._sources):
            raise MixlensError(f"{self.name} has no step {step}: choose from {brief(self.steps)}")
        return replace(self, _sources={step: self._sources[step] for step in sorted(kept)})

    def thinned(self, count: int) -> "Series":
        """A series with fewer checkpoints, evenly spread among these and ending with the last.

        Args:
            count: the most checkpoints to keep.
        """
        require_integer("count", count, 1)
        places = np.linspace(len(self) - 1, 0, min(count, len(self))).round().astype(int)
        return self.at(self.steps[place] for place in places)

    def bare(self) -> "Series":
        """The same checkpoints without the clamps and knockouts that were on in their training."""
        return replace(self, _bare=True)

    def with_edit(self, applied: Applied) -> "Series":
        """The same checkpoints under one more intervention, as `Knockout.apply(series)` gives.

        Args:
            applied: the intervention.
        """
        return replace(self, _applied=(*self._applied, applied))

    def without_edits(self) -> "Series":
        """The same checkpoints without what `with_edit` added."""
        return replace(self, _applied=())

    def describe(self) -> dict[str, Any]:
        """What a result's provenance records of the series."""
        source: dict[str, Any] = {"path": self.name, "run": self.record.get("settings")}
        revisions = [
            {"step": step, **revision.record()}
            for step, revision in sorted(self._sources.items())
            if isinstance(revision, Revision)
        ]
        if revisions:
            source["revisions"] = revisions
        if self._bare:
            source["bare"] = True
        if self._applied:
            source["interventions"] = [applied.name for applied in self._applied]
        return source

    def cache_key(self) -> tuple[object, ...] | None:
        """What a cached result depends on besides a checkpoint, or None if it can't be cached.

        Only mixlens's own folders are written into. A user's task or intervention may change while
        its name stays the same.
        """
        if not (self.record or self.hub_name) or not is_built_in(self.task):
            return None
        if not all(applied.cacheable for applied in self._applied):
            return None
        return task_digest(self.task), [applied.name for applied in self._applied], self._bare

    def checkpoint_key(self, step: int) -> tuple[object, ...] | None:
        """What identifies a checkpoint without loading or downloading it, or None if nothing does.

        Args:
            step: one of `steps`.
        """
        source, reader = self._sources[step], self._reader
        if reader.loader is not None:  # it may give any model
            return None
        # An adapter's commit doesn't fix its base.
        if isinstance(source, Revision) and not source.file(hub.ADAPTER_CONFIG):
            return source.commit, reader.pretrained_key()
        if isinstance(source, Path) and self.record:
            content = hashlib.sha256(read_bytes(source)).hexdigest()
            return content, step, self.record["settings"], reader.config and reader.config.document
        return None

    def _with_training_interventions(self, loaded: Loaded, step: int) -> Loaded:
        """A user's loader may call `load_checkpoint`, or read weights that tell of no clamp."""
        own, recorded = origin_of(loaded.model), forward_changes(self.during, step)
        if own.active or own.released:
            return replace(loaded, active=own.active, released=own.released)
        if recorded and not self._bare and not is_transformer(loaded.model):
            raise MixlensError(
                f"step {step} was trained with {joined(each.label() for each in recorded)}, which "
                "only a TransformerLens model can run under: let the loader return one, or analyse the "
                "series' bare()"
            )
        return replace(loaded, active=recorded)

    def __len__(self) -> int:
        return len(self._sources)

    def __repr__(self) -> str:
        span = f"{len(self)} checkpoints, steps {self.steps[0]} to {self.steps[-1]}"
        facts = [repr(self.name), span, f"task={self.task!r}"]
        if self.during:
            facts.append(f"trained with {' and '.join(map(str, self.during))}")
        if self._bare:
            facts.append("bare")
        names = "".join(f"{applied.name} on " for applied in reversed(self._applied))
        return f"{names}Series({', '.join(facts)})"


def open_series(
    source: SeriesSource,
    config: Any = None,
    task: Task | None = None,
    loader: Loader | None = None,
    *,
    trust: bool = False,
) -> Series:
    """The checkpoints of a run, in order of step. No model is built before `load` asks for it.

    Each model is read as by `load_checkpoint`. A folder that may hold several runs is refused.

    Args:
        source: a folder with a number in each checkpoint's name, a list of files, a mapping from
            step to file, or one file that holds a list of state dicts. Or "hf://OWNER/NAME", for
            the branches and tags with a step in their name, each downloaded when it is loaded.
            "hf://OWNER/NAME@stage1-*" chooses among them, and so does a list or a mapping of names
            such as "hf://OWNER/NAME@step1000".
        config: the configuration of checkpoints that don't store one, as in `load_checkpoint`.
        task: what it was trained on. Runs of mixlens and of the Markov paper's authors know theirs.
        loader: your own function from a `Path` to a predictor, for any other format.
        trust: also open pickles that can run code. Only for files whose author you trust.

    Returns:
        A `Series`, which any analysis takes in place of a model.

    Example:
        >>> run = ml.train(ml.MarkovMixture(length=16), "run", steps=10)
        >>> ml.open_series("run").steps
        [0, 10]
    """
    return series_of(source, Reader(config, loader, trust=trust), task)


def series_of(source: SeriesSource, reader: Reader, task: Task | None) -> Series:
    if not isinstance(source, str | os.PathLike):
        return _of_files(source, reader, task)
    if hub.is_hub_name(source):
        return _of_repository(str(source), reader, task)
    path = Path(source).expanduser()
    if not os.path.exists(path):
        raise MixlensError(f"{path} doesn't exist")
    if (series := find_series(path, reader, task)) is not None:
        return series
    if path.is_dir() and not folder_of(path):
        others = scan(path, reader.holds_model)[1]
        held = f", only {brief(others)}" if others else ""
        raise MixlensError(
            f"{path} holds no checkpoints with a step in their name{held}: "
            "give a list of files, or a mapping from step to file"
        )
    own = reader.contents(path).step if reader.loader is None and path.is_file() else None
    return _of_files([path] if own is None else {own: path}, reader, task)


def find_series(path: Path, reader: Reader, task: Task | None) -> Series | None:
    """The series in a folder or a file; None where there is at most a single model."""
    if path.is_dir():
        if (record := RunFolder(path).record()) is not None:
            return _own_run(RunFolder(path), record, reader, task)
        files, left_out = scan(path, None if reader.loader else reader.holds_model)
        return _series(path, files, reader, task, left_out=left_out) if files else None
    if reader.loader or folder_of(path) or not (contents := reader.contents(path)).history:
        return None
    notes = _numbered_in_order(len(contents.history)) if contents.numbered_by_place else []
    entries = {step: Entry(path, step) for step in contents.history}
    apart = ["the state dict outside the file's list"] if contents.weights else []
    return _series(path, entries, reader, task, notes, left_out=apart)


def _numbered_in_order(count: int) -> list[str]:
    return [
        f"the training steps aren't known, so the checkpoints ({count}) are numbered from 0 in "
        "their order: for the true steps, give a mapping from step to checkpoint"
    ]


def _own_run(
    folder: RunFolder, record: Mapping[str, Any], reader: Reader, task: Task | None
) -> Series:
    if not folder.checkpoints():
        raise MixlensError(f"{folder.path} holds no checkpoints")
    status = {"finished": "finished", "failed": f"failed: diverged at step {record['step']}"}.get(
        record["status"], f"unfinished: {record['steps']} steps were planned"
    )
    files = folder.checkpoints()
    series = _series(folder.path, files, reader, task)
    problems = series.problems
    if (step := folder.resume_conflict()) in files:
        problems += (
            f"the checkpoint of step {step} and resume.safetensors have different weights, so one "
            "of them belongs to another run: delete both, and train again",
        )
    reader.warn(problems)
    return replace(series, status=status, record=record, problems=problems)


def _of_repository(name: str, reader: Reader, task: Task | None) -> Series:
    repository, wanted = hub.split_name(name)
    if wanted is not None and not hub.is_pattern(name):
        return _of_files([name], reader, task)
    with naming(name):
        revisions, left_out = hub.step_revisions(repository, wanted)
    if not revisions:
        return _of_revisions([name], None, reader, task)
    return _hub_series(name, revisions, reader, task, left_out=left_out)


def _of_revisions(
    names: list[str], steps: list[int] | None, reader: Reader, task: Task | None
) -> Series:
    revisions, notes = [], []
    for name in names:
        repository, revision = hub.split_name(name)
        with naming(name):
            revisions.append(hub.resolve(repository, revision))
    if steps is None:
        numbered = [pair for revision in revisions if (pair := hub.step_in(revision.name))]
        steps = [step for _, step in numbered]
        if len(set(steps)) < len(names) or len({pattern for pattern, _ in numbered}) > 1:
            steps, notes = list(range(len(names))), _numbered_in_order(len(names))
    name = f"{hub.SCHEME}{revisions[-1].repository}"
    return _hub_series(name, dict(zip(steps, revisions, strict=True)), reader, task, notes)


def _hub_series(
    name: str,
    revisions: dict[int, Revision],
    reader: Reader,
    task: Task | None,
    notes: Sequence[str] = (),
    *,
    left_out: Sequence[str] = (),
) -> Series:
    folder = hub.own_folder(hub.split_name(name)[0])
    task = None if task is None else require_task(task)
    notes = (*notes, *hub.stale_notes(revisions.values()))
    series = Series(
        folder, revisions, reader, task, notes=notes, left_out=tuple(left_out), hub_name=name
    )
    reader.warn(series.warnings)
    return series


def _absolute(sources: Mapping[int, Path | Entry]) -> dict[int, Path | Entry]:
    """Absolute paths stay valid on a worker, and after the working folder changes."""
    return {
        step: Entry(file.path.absolute(), file.step) if isinstance(file, Entry) else file.absolute()
        for step, file in sources.items()
    }


def _of_files(source: Any, reader: Reader, task: Task | None) -> Series:
    listed = source.values() if isinstance(source, Mapping) else source
    names = list(listed) if isinstance(listed, Iterable) else []
    if not names or not all(isinstance(name, str | os.PathLike) for name in names):
        raise MixlensError(
            f"expected a folder, a list of files or a mapping from step to file, not {source!r:.60}"
        )
    steps = None
    if isinstance(source, Mapping):
        for step in source:
            require_integer("each step", step, 0)
        steps = [int(step) for step in source]
    if any(map(hub.is_hub_name, names)):
        if not all(map(hub.is_hub_name, names)):
            raise MixlensError(
                "this series mixes files and names on the hub: give one or the other"
            )
        return _of_revisions(names, steps, reader, task)
    files = [Path(name).expanduser().absolute() for name in names]
    if absent := [file for file in files if not os.path.exists(file)]:
        raise MixlensError(f"{brief(absent, 3)} doesn't exist")
    root = Path(os.path.commonpath([file.parent for file in files]))
    notes = []
    if steps is None:
        steps = _listed_steps([file.relative_to(root).as_posix() for file in files])
        if len(set(steps)) < len(files):
            steps, notes = list(range(len(files))), _numbered_in_order(len(files))
    return _series(root, dict(zip(steps, files, strict=True)), reader, task, notes)


def _listed_steps(names: list[str]) -> list[int]:
    """By the names' common pattern, or else by each name alone; too few if some name has none."""
    each_alone = (step for name in names for step in steps_in_names([name]) or ())
    return steps_in_names(names) or list(each_alone)


def _series(
    path: Path,
    sources: Mapping[int, Path | Entry],
    reader: Reader,
    task: Task | None,
    notes: Sequence[str] = (),
    *,
    left_out: Sequence[str] = (),
) -> Series:
    last = sources[max(sources)]
    known = task_beside(last.path if isinstance(last, Entry) else last, reader, task)
    series = Series(
        path,
        _absolute(sources),
        reader,
        known.task,
        notes=(*notes, *known.notes),
        left_out=tuple(left_out),
        trained_on=known.trained_on,
        problems=known.problems,
    )
    reader.warn(series.warnings)
    return series


@dataclass(frozen=True)
class KnownTask:
    """The `task` to use, a description of the one that the run records, and what is amiss."""

    task: Task | None
    trained_on: Mapping[str, str] | None = None
    problems: tuple[str, ...] = ()

    @property
    def notes(self) -> tuple[str, ...]:
        if self.task is None or self.trained_on is None:
            return ()
        return other_task_notes(self.trained_on, describe_task(self.task))


def task_beside(file: Path, reader: Reader, given: Task | None) -> KnownTask:
    """The given task, or else the one that the run of a checkpoint records."""
    given = None if given is None else require_task(given)
    run, own = RunFolder(file.parent), None
    problems: tuple[str, ...] = ()
    record = run.record()
    try:
        own = run.task(record) if record else reader.task_of(file)
    except MixlensError as error:
        if given is None and not (record and reader.inspecting):
            raise
        problems = (str(error),) if record else ()
    trained_on = None if own is None else describe_task(own)
    if record:
        name = trained_on["name"] if trained_on else "the task that run.json records"
        trained_on = {"name": name, "digest": record["settings"]["task"]["digest"]}
    return KnownTask(own if given is None else given, trained_on, problems)
