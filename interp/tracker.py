"""`Tracker`: decompose a model from inside its own training loop, and keep no checkpoints."""

import inspect
import json
import math
import random
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xarray as xr

from mixlens.errors import MixlensError, MixlensWarning, require_integer
from mixlens.files import PathLike, check_format, read_table, write_bytes, write_json
from mixlens.interp.analyses.decomposition import Decomposer, decompose
from mixlens.interp.axes import in_space
from mixlens.interp.computing import chosen_device
from mixlens.interp.declaring import collecting, raise_warnings, recorded, with_notes
from mixlens.interp.lift import UntrainedRun, lift
from mixlens.interp.results import (
    combine,
    provenance,
    stack,
    with_provenance,
    with_settings,
)
from mixlens.models.sweep import aligned, axis_value, folder_name
from mixlens.tasks.capabilities import roles_of
from mixlens.tasks.storage import describe_task
from mixlens.tasks.task import Predictor, Task, require_task
from mixlens.written import OutputFolder

FORMAT_VERSION = 1
TRACKED, _RECORD = "tracked", "tracker.json"
_FIRST_STEP = 10
_LOGGED = ("r2", "id_kl", "ood_kl")


class Tracker:
    """Call it at each step of a training loop, and it runs `decompose` at log-spaced steps.

    It measures at step 0, at step 10 and from there `per_decade` times for each tenfold increase,
    or at the first call after each of these. Other calls return at once. It leaves the model's
    mode and gradients, and all random streams, as they were.

    Each measurement is saved at once. After a restart, a new tracker goes on from the step at which
    it is first called. What was measured from that step on belongs to a history that was given up,
    and moves to the run's folder `earlier/`. With several processes, track in one of them.

    Args:
        task: what the model trains on.
        out: a folder, which the trackers of a sweep share. `load_tracked` and `mixlens report` join
            them.
        axes: this run's place in the sweep, as `{"n": 32, "seed": 0}`.
        log: called with each measurement's numbers by name, as `wandb.log` is. It gets the step as
            its parameter `step` if it has one, and otherwise among the numbers.
        per_decade: the number of measurements for each tenfold increase in steps.
        options: those of `decompose`, such as `mechanisms` and `positions`.

    Example:
        >>> task = ml.MarkovMixture(4, 3, length=16)
        >>> model, tracker = ml.build_model(task), ml.Tracker(task, "out", n_sequences=20)
        >>> for step in range(30):
        ...     tracker(model, step)  # and then train
        >>> tracker.result()["step"].values.tolist()
        [0, 10, 22]
    """

    def __init__(
        self,
        task: Task,
        out: PathLike,
        *,
        axes: Mapping[str, Any] | None = None,
        log: Callable[..., object] | None = None,
        per_decade: int = 3,
        **options: Any,
    ) -> None:
        require_integer("per_decade", per_decade, 1)
        self._task, self._options = require_task(task), options
        self._log, self._per_decade = log, per_decade
        self._decomposers: dict[str, Decomposer] = {}
        point = {name: axis_value(value) for name, value in sorted((axes or {}).items())}
        self._folder = Path(out).expanduser().absolute() / TRACKED / folder_name(point)
        with _random_streams_kept():
            if options:
                decompose(UntrainedRun(task), **options)  # type: ignore[arg-type]
            self._claim_folder(point)
        self._last_step: int | None = None
        self._due = 0

    def __call__(self, model: Predictor, step: int) -> None:
        """Measure `model` if a measurement is due at `step`, the number of updates so far."""
        if self._reach(step) >= self._due:
            self.measure(model, step)

    def measure(self, model: Predictor, step: int) -> None:
        """Measure now, due or not: after the last update, for example.

        Args:
            model: a module, or any function from tokens to logits.
            step: the number of updates so far.
        """
        step = self._reach(step)
        self._due = self._due_after(step)
        try:
            with _random_streams_kept(), collecting() as notes:
                result = with_notes(lift(model, lambda _: self._decomposer()), notes)
        except MixlensError as error:
            if not _files_by_step(self._folder):
                raise
            # It has worked before, so training has gone wrong, and the loop must decide about that.
            warnings.warn(f"step {step} can't be decomposed: {error}", MixlensWarning, stacklevel=3)
            self._save(step, xr.Dataset({"status": f"failed: {error}"}))
            return
        self._save(step, result.assign(status="ok"))
        if self._log is not None:
            _send(self._log, result, step)

    def result(self) -> xr.Dataset:
        """This run's measurements so far.

        Returns:
            What `decompose` gives for a series, with the dimension `step`.
        """
        result = _load_run(self._folder)
        raise_warnings(result)
        return result

    def _claim_folder(self, point: Mapping[str, Any]) -> None:
        """Record what is tracked here, and refuse a folder whose runs can't be joined with this."""
        parameters = inspect.signature(decompose).parameters.values()
        defaults = {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}
        options = {name: self._options.get(name, value) for name, value in defaults.items()}
        if isinstance(options["mechanisms"], Mapping):  # each run's are those of its own task
            options["mechanisms"] = list(options["mechanisms"])
        record = {
            "format_version": FORMAT_VERSION,
            "axes": point,
            "task": describe_task(self._task),
            "roles": roles_of(self._task)._asdict(),
            "options": recorded(options),
        }
        record = json.loads(json.dumps(record))
        for folder in _tracked_runs(self._folder.parent.parent):
            other = _record_of(folder)
            aligned([other["axes"], point])
            if folder == self._folder and other["task"]["digest"] != record["task"]["digest"]:
                raise MixlensError(
                    f"{folder} tracks another task: give this run axes of its own, or another folder"
                )
            for name, value in other["options"].items():
                if record["options"].get(name, value) != value:
                    raise MixlensError(
                        f"{folder} is tracked with {name} = {value!r}: give the same, or another folder"
                    )
        write_json(self._folder / _RECORD, record)

    def _reach(self, given: Any) -> int:
        """The step as an int. An optimiser's own count is a tensor of floats."""
        step = given.item() if hasattr(given, "item") else given
        if isinstance(step, float) and step.is_integer():
            step = int(step)
        require_integer("step", step, 0)
        if self._last_step is None:
            self._go_on_from(step)
        elif step < self._last_step:
            raise MixlensError(
                f"the step went back from {self._last_step} to {step}: count the updates over all "
                "epochs, and make a new Tracker to train again"
            )
        self._last_step = step
        return int(step)

    def _go_on_from(self, step: int) -> None:
        files = _files_by_step(self._folder)
        again, output = step in files, OutputFolder(self._folder)
        for given_up in [each for each in files if each >= step]:
            output.keep(files[given_up].name)
            files.pop(given_up).unlink()
        self._due = self._due_after(max(files)) if files and not again else 0

    def _due_after(self, step: int) -> int:
        index = math.floor(self._per_decade * math.log10(max(step, _FIRST_STEP)))
        while (due := round(10 ** (index / self._per_decade))) <= step:
            index += 1
        return int(due)

    def _decomposer(self) -> Decomposer:
        if (device := chosen_device()) not in self._decomposers:
            self._decomposers[device] = Decomposer(self._task, device=device, **self._options)
        return self._decomposers[device]

    def _save(self, step: int, result: xr.Dataset) -> None:
        # NetCDF 3 is written many times as fast as the HDF5 of other results.
        write_bytes(self._folder / f"step_{step:06d}.nc", bytes(result.to_netcdf(engine="scipy")))


@contextmanager
def _random_streams_kept() -> Iterator[None]:
    """mixlens draws from none of these, but a user's task or model may."""
    of_python, of_numpy = random.getstate(), np.random.get_state()
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices=gpus):
            yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)


def _send(log: Callable[..., object], result: xr.Dataset, step: int) -> None:
    fit = in_space(result, None)
    numbers = {f"weight/{name}": float(w) for name, w in fit["weight"].to_series().items()}
    numbers |= {name: fit[name].item() for name in _LOGGED}
    if not inspect.isbuiltin(log) and "step" in inspect.signature(log).parameters:
        log(numbers, step=step)
    else:
        log({"step": step, **numbers})


def _tracked_runs(out: Path) -> list[Path]:
    """The folders of the runs that have a measurement."""
    folders = (record.parent for record in sorted(out.glob(f"{TRACKED}/*/{_RECORD}")))
    return [folder for folder in folders if _files_by_step(folder)]


def has_tracked_runs(out: Path) -> bool:
    return bool(_tracked_runs(out))


def _record_of(folder: Path) -> dict[str, Any]:
    record = read_table(folder / _RECORD)
    check_format(folder / _RECORD, record.get("format_version"), FORMAT_VERSION)
    return record


def _files_by_step(folder: Path) -> dict[int, Path]:
    steps = ((file.stem.removeprefix("step_"), file) for file in folder.glob("step_*.nc"))
    return dict(sorted((int(step), file) for step, file in steps if step.isdecimal()))


def _load_step(file: Path) -> xr.Dataset:
    try:
        result = xr.load_dataset(file, engine="scipy")
    except (OSError, TypeError, ValueError, IndexError) as error:
        raise MixlensError(f"{file} is damaged: delete it, to go on without that step") from error
    texts = [name for name, values in result.variables.items() if values.dtype == object]
    return result.assign({name: result[name].variable.astype(str) for name in texts})


def _load_run(folder: Path) -> xr.Dataset:
    results = {step: _load_step(file) for step, file in _files_by_step(folder).items()}
    if not results:
        raise MixlensError(f"{folder} has no measurement yet: call the tracker with a model")
    record, result = _record_of(folder), stack(results, "step", list(results))
    result = with_settings(result.assign(run_status="finished"), record["options"])
    source = {"path": folder.name, "predictor": provenance(result)["source"]["predictor"]}
    return with_provenance(result, source=source, roles=record["roles"])


def load_tracked(out: PathLike) -> xr.Dataset:
    """Join the measurements of all trackers that share a folder, even while they are at work.

    Args:
        out: the folder that each `Tracker` was given.

    Returns:
        What `decompose` gives for a sweep with the trackers' axes, which `plots.phase_diagram` draws.

    Example:
        >>> for n in (2, 8):
        ...     task = ml.MarkovMixture(n, 3, length=16)
        ...     ml.Tracker(task, "out", axes={"n": n}, n_sequences=20)(task.bayes, 0)
        >>> ml.load_tracked("out")["r2"].dims
        ('n', 'step')
    """
    if not (folders := _tracked_runs(Path(out).expanduser())):
        raise MixlensError(f"{out} holds no measurements: give the folder that a Tracker was given")
    points = aligned([_record_of(folder)["axes"] for folder in folders])
    runs = [_load_run(folder) for folder in folders]
    result = combine(points, runs) if points[0] else runs[0]
    raise_warnings(result)
    return result
