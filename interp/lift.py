"""Run an analysis of one predictor over a `Series` or a `Sweep`, one checkpoint at a time."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xarray as xr

from mixlens.bars import bar, in_notebook
from mixlens.errors import MixlensError, joined
from mixlens.files import without_folders
from mixlens.interp.calling import Caller, EditedModel, as_trained
from mixlens.interp.computing import Computing, adjusted, cached_result, current, on_device
from mixlens.interp.declaring import collecting, task_notes, with_notes
from mixlens.interp.results import combine, provenance, stack, with_provenance, with_source
from mixlens.models.forward.modules.wrapping import Wrapped
from mixlens.models.lens import is_hooked_transformer
from mixlens.models.loading.hub import ADAPTER_CONFIG, Revision
from mixlens.models.loading.origin import Origin, origin_of
from mixlens.models.precision import full_precision, using_precision
from mixlens.models.series import Series
from mixlens.models.sweep import Sweep
from mixlens.models.training.trainer import require_device
from mixlens.tasks.capabilities import roles_of
from mixlens.tasks.storage import is_built_in, task_digest
from mixlens.tasks.task import Predictor, Task

Source = Predictor | Series | Sweep
Analysis = Callable[[Any], xr.Dataset]
Prepare = Callable[[Task | None], Analysis]
"""Does once, given a run's own task, all the work that doesn't depend on the checkpoint."""


class NeedsRun:
    """A `Prepare` that also depends on a checkpoint of the run."""

    weights_only: bool
    """Whether the analysed checkpoints only give their weights to that one, and never run."""

    def in_run(self, series: Series, device: str | None) -> tuple[Prepare, str | None]:
        """The `Prepare` for this run, and the digest of that checkpoint."""
        raise NotImplementedError


class _Checkpoint(NamedTuple):
    """A checkpoint's result, and the digest of its weights."""

    result: xr.Dataset
    digest: str | None


_Measured = _Checkpoint | MixlensError


@dataclass(eq=False)
class _Rehearsal(Exception):
    """Given to an analysis in place of a model, and raised once it has prepared for `task`."""

    task: Task


def rehearse(analyse: Callable[[Any], object], task: Task) -> None:
    """Let an analysis prepare for a task, to raise whatever it can without a model."""
    with suppress(_Rehearsal):
        analyse(_Rehearsal(task))


@torch.inference_mode(False)
@full_precision()
def lift(source: Source, prepare: Prepare) -> xr.Dataset:
    """A series adds the dimension `step` and the variable `status`; a sweep adds its axes too."""
    if isinstance(source, _Rehearsal):
        with adjusted(device=None):
            prepare(source.task)
        raise source
    if isinstance(source, Sweep):
        return _over_sweep(source, prepare)
    if isinstance(source, Series):
        with _counted([source]) as how:
            [wait] = _start([source], prepare, how)
            return _joined(source, wait())
    # A single model stays where it is, so the analysis is prepared for that device.
    weight = next(source.parameters(), None) if isinstance(source, torch.nn.Module) else None
    with adjusted(device=str(weight.device) if weight is not None and weight.is_cuda else None):
        analyse = prepare(current.get().task_of_model)
    _require_interventions(source, prepare)
    result, origin = analyse(as_trained(source)), origin_of(source)
    result = with_notes(result, [*origin.notes, *task_notes(result, origin)])
    by_class = isinstance(source, torch.nn.Module) and not isinstance(source, Wrapped)
    name = type(source).__name__ if by_class else without_folders(f"{source!r:.2000}")
    record = {"predictor": name, "weights_digest": weights_digest(source)}
    grafts = {"grafts": origin.grafts} if origin.grafts else {}
    return with_source(
        result, record | grafts | _precision() | of_training(origin) | dict(origin.revision or {})
    )


def _precision() -> dict[str, Any]:
    """For the provenance, unless it is the default."""
    return {"precision": "own"} if current.get().precision == "own" else {}


def of_training(origin: Origin) -> dict[str, Any]:
    """For the provenance: the clamps and knockouts of training that are on, and that are off."""
    record = {"as_in_training": origin.active, "left_off": origin.released}
    return {key: [each.label() for each in value] for key, value in record.items() if value}


def _require_interventions(predictor: Any, prepare: Prepare) -> None:
    """The clamps and knockouts of training can't be switched on inside a user's wrapper."""
    if isinstance(prepare, NeedsRun) and prepare.weights_only:
        return
    active = origin_of(predictor).active
    if active and not (is_hooked_transformer(predictor) or isinstance(predictor, EditedModel)):
        raise MixlensError(
            f"this model was trained with {joined(each.label() for each in active)}, which can't "
            "be switched on through a wrapper: give the model itself, or load it from run.bare() "
            "to analyse it without"
        )


def task_or_default(given: Any, own: Task | None, name: str = "a task") -> Any:
    if given is None and own is None:
        raise MixlensError(f"give {name}: it isn't known what this model was trained on")
    return own if given is None else given


def weights_digest(predictor: object) -> str | None:
    if not isinstance(predictor, torch.nn.Module):
        return None
    digest = hashlib.sha256()
    for value in predictor.parameters():
        digest.update(value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


def _measure(
    series: Series, steps: Sequence[int], prepare: Prepare, how: Computing, key: str | None
) -> dict[int, _Measured]:
    """The job of one worker. It skips the preparation if every checkpoint is cached."""
    if how.device is not None:
        require_device(how.device)
    if isinstance(prepare, NeedsRun):
        prepare, other = prepare.in_run(series, how.device)
        key = key and f"{key} {other}"
    # Only our own folders are written into, and a user's task may change without its digest.
    ours = series._record or series._hub_name
    cached = key is not None and ours and is_built_in(series.task)
    cached = cached and all(applied.cacheable for applied in series._applied)
    of_preparing: list[str] = []

    @cache
    def prepared() -> Analysis:
        with (
            collecting() as notes,
            adjusted(device=how.device, precision=how.precision),
            full_precision(),
        ):
            analysis = prepare(series.task)
        of_preparing.extend(notes)
        return analysis

    setting = (key, task_digest(series.task)) if cached and series.task else prepared()
    common = (
        setting,
        how.device or "cpu",
        how.precision,
        torch.get_num_threads(),
        _interventions(series),
    )
    measured: dict[int, _Measured] = {}

    def analyse(model: Any) -> xr.Dataset:
        with collecting() as notes, using_precision(how.precision), full_precision():
            result = prepared()(as_trained(series._edited(on_device(model, how.device))))
        return with_notes(result, [*of_preparing, *notes])

    def checkpoint(step: int) -> _Checkpoint:
        loaded = series._open(step)
        model = replace(loaded, notes=(), trained_on=None).model_with_origin()
        _require_interventions(model, prepare)
        inner = origin_of(model)  # a user's loader may have called `load_checkpoint`
        digest = weights_digest(model)
        # The weights of any other module don't say what its code computes.
        if cached and series._record and is_hooked_transformer(model):
            entry = digest, repr(model.cfg), inner.active, series._bare
            result = cached_result(series.path, (*common, *entry), partial(analyse, model))
        else:
            result = analyse(model)
        # How the model was read is no part of that key, so it is added afterwards.
        trained_on = Origin(task=loaded.trained_on or inner.task)
        notes = [*loaded.notes, *inner.notes, *task_notes(result, trained_on)]
        return _Checkpoint(with_notes(result, notes), digest)

    for step in steps:
        try:
            source = series._sources[step]
            # An adapter's commit doesn't fix the model that it changes.
            if cached and isinstance(source, Revision) and not source.file(ADAPTER_CONFIG):
                entry = (*common, source.commit, series._read.pretrained_key())
                outcome = _cached_checkpoint(series.path, entry, partial(checkpoint, step))
            else:
                outcome = checkpoint(step)
            result = with_notes(outcome.result, series._all_notes())
            measured[step] = outcome._replace(result=result)
        except MixlensError as error:
            measured[step] = error.with_traceback(None)
        if how.on_checkpoint is not None:
            how.on_checkpoint()
    return measured


def _cached_checkpoint(
    folder: Path, key: object, compute: Callable[[], _Checkpoint]
) -> _Checkpoint:
    """All that is known of a checkpoint, from a cache whose key doesn't need its weights."""

    def packed() -> xr.Dataset:
        result, digest = compute()
        return result.assign_attrs(digest=digest)

    result = cached_result(folder, key, packed)
    return _Checkpoint(result, result.attrs.pop("digest"))


@contextmanager
def _counted(runs: Iterable[Series]) -> Iterator[Computing]:
    """The way of computing, with a progress bar in commands and in notebooks."""
    how = current.get()
    shown = how.on_checkpoint is None and (how.show_progress or in_notebook())
    with bar("checkpoints", sum(map(len, runs))) if shown else nullcontext() as advance:
        yield replace(how, on_checkpoint=how.on_checkpoint or advance)


def _start(
    runs: Sequence[Series], prepare: Prepare, how: Computing
) -> Iterator[Callable[[], dict[int, _Measured]]]:
    """For each run, a function that waits for its checkpoints' results."""
    key, workers = None if how.cache is None else how.cache.next_key(), how.workers
    workers.require_shared(run.path for run in runs if not run._hub_name)
    shares, here = -(-workers.count // len(runs)), workers.executor is None
    there = how if here else Computing(device=how.device, precision=how.precision)

    def submit(run: Series, steps: list[int]) -> Future[dict[int, _Measured]]:
        run = run if here else replace(run, path=run.path.absolute())
        return workers.submit(partial(_measure, run, steps, prepare, there, key))

    def gather(jobs: list[Future[dict[int, _Measured]]]) -> dict[int, _Measured]:
        measured = {step: outcome for job in jobs for step, outcome in job.result().items()}
        if how.on_checkpoint is not None and not here:
            for _ in measured:
                how.on_checkpoint()
        return measured

    cut = [
        [submit(run, run.steps[i::shares]) for i in range(min(shares, len(run)))] for run in runs
    ]
    yield from (partial(gather, jobs) for jobs in cut)


def _joined(series: Series, measured: Mapping[int, _Measured]) -> xr.Dataset:
    results, status = {}, []
    first_with: dict[str, int] = {}
    for step in series.steps:
        if isinstance(outcome := measured[step], MixlensError):
            status.append(without_folders(f"failed: {outcome}"))
            continue
        results[step] = outcome.result
        last = {"step": step, "weights_digest": outcome.digest}
        twin = first_with.setdefault(outcome.digest or str(step), step)
        status.append("ok" if twin == step else f"same weights as step {twin}")
    if isinstance(outcome, MixlensError) and not results:
        raise outcome
    result = stack(results, "step", series.steps)
    result = result.assign(status=("step", status), run_status=series.status)
    result = with_provenance(result, roles=roles_of(series.task)._asdict())
    source: dict[str, Any] = {"path": series._name, "run": series._record.get("settings")}
    if revisions := series._revisions():
        source["revisions"] = [{"step": step, **r.record()} for step, r in revisions.items()]
    if not series._record and not series._hub_name:  # another folder may have the same name
        source["last"] = last
    if series._bare:
        source["bare"] = True
    if series._applied:
        source["interventions"] = _interventions(series)
    return with_source(result, source | _precision())


def _interventions(series: Series) -> list[str]:
    return [applied.name for applied in series._applied]


def _over_sweep(sweep: Sweep, prepare: Prepare) -> xr.Dataset:
    outcomes: dict[int, xr.Dataset | MixlensError] = {}
    runs = {}
    for index, point in enumerate(sweep.points):
        try:
            runs[index] = sweep.series(**point)
        except MixlensError as error:
            outcomes[index] = error
    with _counted(runs.values()) as how:
        waits = _start(list(runs.values()), prepare, how) if runs else ()
        for (index, run), wait in zip(runs.items(), waits, strict=True):
            try:
                outcomes[index] = _joined(run, wait())
            except MixlensError as error:
                outcomes[index] = error
    return combine(sweep.points, [outcomes[index] for index in range(len(sweep))])


class Partner(NamedTuple):
    """A given model; or that of a run's `step`, to which `edit` applies the run's interventions."""

    model: Any
    step: int | None = None
    edit: Callable[[Any], Any] = lambda model: model


@dataclass(frozen=True)
class Paired(NeedsRun):
    """For `lift`: an analysis that takes a model and its partner.

    Attributes:
        option: the name of the option that chose the partner, under which the result records it.
        partner: a model, a step of the run that is analysed, or None for the run's last.
    """

    prepare: Callable[[Task | None], Callable[[Any, Partner], xr.Dataset]]
    option: str
    partner: Any
    weights_only: bool = False

    def in_run(self, series: Series, device: str | None) -> tuple["Paired", str | None]:
        if callable(self.partner):
            return self, weights_digest(Caller(self.partner).model)
        step = series.steps[-1] if self.partner is None else int(self.partner)
        with collecting():  # the result repeats the warnings of loading
            model = on_device(replace(series, _applied=()).load(step), device)
        return replace(self, partner=Partner(model, step, series._edited)), weights_digest(model)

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
            record |= of_training(origin)
            if partner.model is not transformer:
                record["predictor"] = without_folders(f"{partner.model!r:.2000}")
            settings = provenance(result)["settings"] | {self.option: record}
            return with_notes(with_provenance(result, settings=settings), origin.notes)

        return with_partner
