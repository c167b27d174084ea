"""Run an analysis of one predictor over a `Series` or a `Sweep`, one checkpoint at a time."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
import xarray as xr

from mixlens.bars import bar, in_notebook
from mixlens.errors import MixlensError
from mixlens.interp.lifting.cache import remembered
from mixlens.interp.lifting.computing import Computing, current, on_device
from mixlens.interp.lifting.executors import cluster_executor
from mixlens.interp.results.joining import combine, stack
from mixlens.interp.results.provenance import stamped
from mixlens.models.runs.series import Series
from mixlens.models.runs.sweep import Sweep
from mixlens.models.training.trainer import require_device
from mixlens.tasks.storage import is_built_in, task_digest
from mixlens.tasks.task import Predictor, Task

Source = Predictor | Series | Sweep
Analysis = Callable[[Any], xr.Dataset]
Prepare = Callable[[Task | None], Analysis]
"""Does once, given a run's own task, all the work that doesn't depend on the checkpoint."""

_Measured = tuple[xr.Dataset, str | None] | MixlensError
"""A checkpoint's result with the digest of its weights, or why there is none."""


@torch.inference_mode(False)
def lift(source: Source, prepare: Prepare) -> xr.Dataset:
    """A series adds the dimension `step` and the variable `status`; a sweep adds its axes too."""
    if isinstance(source, Sweep):
        return _over_sweep(source, prepare)
    if isinstance(source, Series):
        return _over_series(source, prepare)
    result = prepare(current.get().task_of_model)(source)
    name = type(source).__name__ if isinstance(source, torch.nn.Module) else f"{source!r:.200}"
    return stamped(result, {"predictor": name, "weights_digest": weights_digest(source)})


def given_or_own(given: Any, own: Task | None, name: str = "a task") -> Any:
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
    """The job of one worker. Work that no checkpoint needs, as all are cached, is never done."""
    if how.device is not None:
        require_device(how.device)
    # Only our own runs are written into, and a user's task may change without its digest.
    cached = key is not None and series._record and is_built_in(series.task)
    prepared = cache(lambda: prepare(series.task))
    setting = (key, task_digest(series.task)) if cached and series.task else prepared()
    measured: dict[int, _Measured] = {}

    def analyse(model: Any) -> xr.Dataset:
        return prepared()(on_device(model, how.device))

    for step in steps:
        try:
            digest = weights_digest(model := series.load(step))
            if cached:
                entry = (
                    setting,
                    digest,
                    repr(model.cfg),
                    how.device or "cpu",
                    torch.get_num_threads(),
                )
                measured[step] = remembered(series.path, entry, partial(analyse, model)), digest
            else:
                measured[step] = analyse(model), digest
            del model
        except MixlensError as error:
            measured[step] = error.with_traceback(None)
        if how.on_checkpoint is not None:
            how.on_checkpoint()
    return measured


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
    key = None if how.cache is None else how.cache.next_key()
    if how.client is None:
        yield from (partial(_measure, run, run.steps, prepare, how, key) for run in runs)
        return
    executor = cluster_executor(how.client, [run.path for run in runs])
    shares, remote = (
        -(-max(1, len(how.client.nthreads())) // len(runs)),
        Computing(device=how.device),
    )

    def gather(jobs: list[Future[dict[int, _Measured]]]) -> dict[int, _Measured]:
        measured = {step: found for job in jobs for step, found in job.result().items()}
        for _ in measured:
            if how.on_checkpoint is not None:
                how.on_checkpoint()
        return measured

    def submit(run: Series, steps: list[int]) -> Future[dict[int, _Measured]]:
        # As a closure, so that Dask doesn't look for tasks of its own among the arguments.
        there = replace(run, path=run.path.absolute())
        return executor.submit(lambda: _measure(there, steps, prepare, remote, key))

    cut = [
        [submit(run, run.steps[i::shares]) for i in range(min(shares, len(run)))] for run in runs
    ]
    yield from (partial(gather, jobs) for jobs in cut)


def _joined(series: Series, measured: Mapping[int, _Measured]) -> xr.Dataset:
    results, status = {}, []
    first_with: dict[str, int] = {}
    for step in series.steps:
        if isinstance(found := measured[step], MixlensError):
            status.append(f"failed: {found}")
            continue
        results[step], twin = found[0], first_with.setdefault(found[1] or str(step), step)
        status.append("ok" if twin == step else f"same weights as step {twin}")
    if isinstance(found, MixlensError) and not results:
        raise found
    result = stack(results, "step", series.steps)
    result = result.assign(status=("step", status), run_status=series.status)
    return stamped(result, {"path": series.path, "run": series._record.get("settings")})


def _over_series(series: Series, prepare: Prepare) -> xr.Dataset:
    with _counted([series]) as how:
        [wait] = _start([series], prepare, how)
        return _joined(series, wait())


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
