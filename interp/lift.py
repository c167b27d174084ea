"""Run an analysis of one model over a `Series` or a `Sweep`, one checkpoint at a time.

An analysis gives `lift` a function `prepare`. That takes a run's task, does the work that no
checkpoint changes, such as sampling prompts, and returns the function that analyses one model.
"""

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xarray as xr
import xxhash

from mixlens.bars import bar
from mixlens.errors import MixlensError, joined
from mixlens.files import without_folders
from mixlens.interp.cache import cache_file, read_cached, write_cached
from mixlens.interp.calling import Caller, EditedModel, as_trained
from mixlens.interp.computing import Computing, adjusted, current, on_device
from mixlens.interp.declaring import collecting, task_notes, with_notes
from mixlens.interp.results import combine, provenance, stack, with_provenance, with_source
from mixlens.models.forward.modules.wrapping import Wrapped
from mixlens.models.lens import is_native_bridge, is_transformer, parameters_of
from mixlens.models.loading.origin import Origin, origin_of
from mixlens.models.precision import full_precision
from mixlens.models.series import Series
from mixlens.models.sweep import Sweep, open_runs
from mixlens.models.training.trainer import require_device
from mixlens.tasks.capabilities import roles_of
from mixlens.tasks.task import Predictor, Task

Source = Predictor | Series | Sweep
Analysis = Callable[[Any], xr.Dataset]
Prepare = Callable[[Task | None], Analysis]
Outcome = xr.Dataset | MixlensError
"""A checkpoint or a run that fails doesn't stop the others, so its error is kept as a value."""


@dataclass(frozen=True)
class UntrainedRun:
    """A run that is only planned. An analysis prepares for its task, and its result is empty."""

    task: Task


def lift(source: Source, prepare: Prepare) -> xr.Dataset:
    """A series adds the dimension `step` and the variable `status`; a sweep adds its axes too."""
    with torch.inference_mode(False), full_precision():
        if isinstance(source, UntrainedRun):
            with adjusted(device=None):
                prepare(source.task)
            return xr.Dataset()
        if not isinstance(source, Series | Sweep):
            return _analyse_model(source, prepare)
        outcomes = _analyse_runs(open_runs(source), prepare)
    if isinstance(source, Sweep):
        return combine(source.points, outcomes)
    if isinstance(outcome := outcomes[0], MixlensError):
        raise outcome
    return outcome


def _analyse_model(model: Predictor, prepare: Prepare) -> xr.Dataset:
    origin = origin_of(model)
    # A single model stays where it is, so the analysis is prepared for that device.
    weight = next(model.parameters(), None) if isinstance(model, torch.nn.Module) else None
    device = None if weight is None or weight.is_cpu or weight.is_meta else str(weight.device)
    with adjusted(device=device):
        analyse = prepare(origin.own_task)
    _require_interventions(model, prepare)
    result = analyse(as_trained(model))
    result = with_notes(result, [*origin.notes, *task_notes(result, origin)])
    by_class = isinstance(model, torch.nn.Module) and not isinstance(model, Wrapped)
    name = type(model).__name__ if by_class else without_folders(f"{model!r:.2000}")
    source: dict[str, Any] = {"predictor": name, "weights_digest": weights_digest(model)}
    if origin.grafts:
        source["grafts"] = origin.grafts
    source |= _precision_record() | _training_record(origin) | dict(origin.revision or {})
    return with_source(result, source)


def _analyse_runs(opened: Sequence[Series | MixlensError], prepare: Prepare) -> list[Outcome]:
    """Share the checkpoints among the workers, and join each run's results along `step`."""
    runs = [run for run in opened if isinstance(run, Series)]
    how, workers = current.get(), current.get().workers
    workers.require_shared(run.path for run in runs if not run.hub_name)
    key = None if how.cache is None else how.cache.next_key()
    jobs = []
    for run in runs:
        shares = min(math.ceil(workers.count / len(runs)), len(run))
        jobs += [_Job(run, run.steps[i::shares], run.path.absolute()) for i in range(shares)]

    by_step: dict[Series, dict[int, Outcome]] = {run: {} for run in runs}
    with bar("checkpoints", sum(map(len, runs))) as shown:
        advance = how.on_checkpoint or shown.advance
        # Another process can't reach the bar, so its checkpoints count when its job returns.
        here = workers.executor is None
        for_jobs = Computing(
            device=how.device, precision=how.precision, on_checkpoint=advance if here else None
        )
        for job, outcomes in workers.map(_analyse_steps, jobs, prepare, for_jobs, key):
            by_step[job.series] |= outcomes
            if not here:
                for _ in outcomes:
                    advance()
    return [
        _join_steps(run, by_step.pop(run)) if isinstance(run, Series) else run for run in opened
    ]


class _Job(NamedTuple):
    """Some checkpoints of one run. `folder` is absolute, since a worker may work in another."""

    series: Series
    steps: list[int]
    folder: Path


def _analyse_steps(
    job: _Job, prepare: Prepare, how: Computing, key: str | None
) -> dict[int, Outcome]:
    """The work of one worker. Each result has the digest of its weights as the attribute `digest`."""
    outcomes: dict[int, Outcome] = {}
    with adjusted(device=how.device, precision=how.precision), full_precision():
        try:
            analyser = _Analyser(job, prepare, how, key)
        except MixlensError as error:
            return dict.fromkeys(job.steps, error)
        for step in job.steps:
            try:
                outcomes[step] = with_notes(analyser.result_at(step), job.series.warnings)
            except MixlensError as error:
                outcomes[step] = error.with_traceback(None)  # which would keep the model
            if how.on_checkpoint is not None:
                how.on_checkpoint()
    return outcomes


class _Analyser:
    """Gives the result for each checkpoint of a run, from the cache if it is there.

    `key` identifies the analysis and its options. With None, nothing is cached.
    """

    def __init__(self, job: _Job, prepare: Prepare, how: Computing, key: str | None) -> None:
        if how.device is not None:
            require_device(how.device)
        partner_digest = None
        if isinstance(prepare, Paired):
            prepare, partner_digest = prepare.in_run(job.series, how.device)
        self.series, self.folder = job.series, job.folder
        self.prepare, self.device = prepare, how.device
        self._prepared: tuple[Analysis, list[str]] | None = None
        self.key = None
        if key is not None and (series_key := job.series.cache_key()) is not None:
            hardware = how.device or "cpu", how.precision, torch.get_num_threads()
            self.key = key, partner_digest, series_key, hardware
        else:
            self._prepare_once()  # so that a bad option is refused before a checkpoint is read

    def _prepare_once(self) -> tuple[Analysis, list[str]]:
        """The analysis and the warnings of preparing it. Cached checkpoints don't need either."""
        if self._prepared is None:
            with collecting() as notes:
                self._prepared = self.prepare(self.series.task), notes
        return self._prepared

    def result_at(self, step: int) -> xr.Dataset:
        file = None
        if self.key and (checkpoint := self.series.checkpoint_key(step)):
            file = cache_file(self.folder, self.key, checkpoint)
            if (cached := read_cached(file)) is not None:
                return cached
        loaded = self.series.read(step)
        model = replace(loaded, notes=(), trained_on=None).model_with_origin()
        _require_interventions(model, self.prepare)
        origin, digest = origin_of(model), weights_digest(model)
        analyse, notes_of_preparing = self._prepare_once()  # what `prepare` returned
        with collecting() as raised:
            result = analyse(as_trained(self.series.edit(on_device(model, self.device))))
        # `origin` has notes if a user's loader called `load_checkpoint`.
        trained_on = Origin(task=loaded.trained_on or origin.task)
        notes = [*loaded.notes, *origin.notes, *task_notes(result, trained_on)]
        result = with_notes(result, [*notes, *notes_of_preparing, *raised])
        result = result.assign_attrs(digest=digest)
        if file:
            write_cached(file, result)
        return result


def _join_steps(series: Series, outcomes: Mapping[int, Outcome]) -> Outcome:
    """One result along `step`, or the last checkpoint's error if all have failed."""
    results, status = {}, []
    first_step_with: dict[str, int] = {}
    for step in series.steps:
        outcome = outcomes[step]
        if isinstance(outcome, MixlensError):
            status.append(without_folders(f"failed: {outcome}"))
            continue
        results[step], digest = outcome, outcome.attrs.pop("digest")
        last = {"step": step, "weights_digest": digest}
        first = first_step_with.setdefault(digest or str(step), step)
        status.append("ok" if first == step else f"same weights as step {first}")
    if not results:
        return outcome
    result = stack(results, "step", series.steps)
    result = result.assign(status=("step", status), run_status=series.status)
    result = with_provenance(result, roles=roles_of(series.task)._asdict())
    source = series.describe()
    if not series.record and not series.hub_name:  # another folder may have the same name
        source["last"] = last
    return with_source(result, source | _precision_record())


def _precision_record() -> dict[str, Any]:
    """For the provenance, unless it is the default."""
    return {"precision": "own"} if current.get().precision == "own" else {}


def _training_record(origin: Origin) -> dict[str, Any]:
    """For the provenance: the clamps and knockouts of training that are on, and that are off."""
    record = {"as_in_training": origin.active, "left_off": origin.released}
    return {key: [each.label() for each in value] for key, value in record.items() if value}


def _require_interventions(predictor: Any, prepare: Prepare) -> None:
    """The clamps and knockouts of training can't be switched on inside a user's wrapper."""
    if isinstance(prepare, Paired) and prepare.weights_only:
        return
    active = origin_of(predictor).active
    if active and not (is_transformer(predictor) or isinstance(predictor, EditedModel)):
        raise MixlensError(
            f"this model was trained with {joined(each.label() for each in active)}, which can't "
            "be switched on through a wrapper: give the model itself, or load it from run.bare() "
            "to analyse it without"
        )


def task_or_default(given: Any, own: Task | None, name: str = "a task") -> Any:
    """What the user gave, or else the task that the run was trained on."""
    if given is None and own is None:
        raise MixlensError(f"give {name}: it isn't known what this model was trained on")
    return own if given is None else given


def weights_digest(predictor: object) -> str | None:
    """A short hash of a module's parameters; None for any other predictor."""
    if not isinstance(predictor, torch.nn.Module):
        return None
    # Studies store the SHA-256 of their checkpoints. xxh3 is eight times as fast, for large models.
    digest = hashlib.sha256() if is_transformer(predictor) else xxhash.xxh3_64()
    # A bridge has the digest of the checkpoint that it was made from.
    bridge = is_native_bridge(predictor)
    for value in parameters_of(predictor).values() if bridge else predictor.parameters():
        digest.update(value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


class Partner(NamedTuple):
    """A given model; or that of a run's `step`, to which `edit` applies the run's interventions."""

    model: Any
    step: int | None = None
    edit: Callable[[Any], Any] = lambda model: model


@dataclass(frozen=True)
class Paired:
    """A `Prepare` for an analysis of two models: each checkpoint, and one fixed partner.

    Attributes:
        option: the name of the option that chose the partner, under which the result records it.
        partner: a model, a step of the run that is analysed, or None for the run's last.
        weights_only: whether the checkpoints only give their weights to the partner, and never run.
    """

    prepare: Callable[[Task | None], Callable[[Any, Partner], xr.Dataset]]
    option: str
    partner: Any
    weights_only: bool = False

    def in_run(self, series: Series, device: str | None) -> tuple["Paired", str | None]:
        """The same with this run's partner loaded, and the digest of the partner's weights."""
        if callable(self.partner):
            return self, weights_digest(Caller(self.partner).model)
        step = series.steps[-1] if self.partner is None else int(self.partner)
        with collecting():  # the result repeats the warnings of loading
            model = on_device(series.without_edits().predictor(step), device)
        return replace(self, partner=Partner(model, step, series.edit)), weights_digest(model)

    def __call__(self, own: Task | None) -> Analysis:
        analyse = self.prepare(own)
        partner = self.partner if isinstance(self.partner, Partner) else Partner(self.partner)

        def with_partner(model: Any) -> xr.Dataset:
            if not callable(partner.model):
                raise MixlensError(
                    f"a single model has no other checkpoints: give a run, or a model as {self.option}"
                )
            transformer, result = Caller(partner.model).backend.model, analyse(model, partner)
            origin = origin_of(transformer)
            record = {"step": partner.step, "weights_digest": weights_digest(transformer)}
            record |= _training_record(origin)
            if partner.model is not transformer:
                record["predictor"] = without_folders(f"{partner.model!r:.2000}")
            settings = provenance(result)["settings"] | {self.option: record}
            return with_notes(with_provenance(result, settings=settings), origin.notes)

        return with_partner
