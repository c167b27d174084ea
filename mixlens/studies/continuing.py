"""Continuing the study that a folder holds: nothing of it is dropped, and no run is trained twice."""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from mixlens.catalogue import comparing
from mixlens.errors import MixlensError, brief
from mixlens.files import read_table
from mixlens.models.config import TrainConfig, lens_fields
from mixlens.models.loading.stored import REAL_INPUT_VERSION, write_tensors
from mixlens.models.run_folder import RunFolder
from mixlens.models.sweep import MANIFEST, manifest_text
from mixlens.models.training.stack import Given
from mixlens.studies.document import STUDY_FILE, Document, analysis_tables, axis_name, read_document
from mixlens.studies.plan import INIT, Run, Study, plan_document
from mixlens.tasks.output import is_real
from mixlens.tasks.task_files import IMPORT_PATH
from mixlens.written import OutputFolder

_SEED, _STEPS = "train.seed", "train.steps"
_DEFAULTS = TrainConfig()
_ELSEWHERE = "choose another --out, or add --overwrite to replace that study and keep its runs"


def plan_in(out: Path, document: Document, *, overwrite: bool = False) -> Study:
    """The study to carry out in `out`: the given one, joined with the one that is there."""
    if (out / STUDY_FILE).is_file() and not overwrite:
        document = _joined(stored_document(out, document), document, out)
    study = plan_document(document)
    return replace(study, runs=_in_their_folders(study.runs, out))


def kept_settings(study: Study, given: Document) -> list[str]:
    """What `plan_in` added to the given study, in a few words each."""
    whole = study.document
    kept = [
        f"{len(values)} values of {axis_name(whole, key)}"
        for key, values in whole["sweep"].items()
        if key != INIT and len(values) > len(given["sweep"].get(key, [None]))
    ]
    if _steps(whole) != _steps(given):
        kept.append(f"{_steps(whole):,} steps")
    others = [name for name in analysis_tables(whole) if name not in analysis_tables(given)]
    return kept + [f"the analysis {name}" for name in others]


def stored_document(out: Path, given: Document) -> Document:
    """Only code that the given study names may be imported, whatever the folder's file says."""
    file = out / STUDY_FILE
    try:
        tables = read_table(file, with_defaults=True)
        if classes := _imports([tables.get("task"), tables.get("sweep")]) - _imports(given):
            raise MixlensError(f"its task is {brief(sorted(classes))}")
        return read_document(file, {})
    except MixlensError as error:
        raise MixlensError(f"can't continue the study in {out} ({error}): {_ELSEWHERE}") from None


def _imports(value: Any) -> set[str]:
    """Each `module:name` in these tables."""
    if isinstance(value, str):
        return {value} if re.match(IMPORT_PATH, value) else set()
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else []
    return {path for item in items for path in _imports(item)}


def _joined(stored: Document, given: Document, out: Path) -> Document:
    """The given study, with the stored one's values of the axes, steps and other analyses.

    Its other settings are checked later, against the record of each run.
    """
    before, now = stored["sweep"], given["sweep"]
    if _SEED in before or _SEED in now:
        before, now = _with_seed_axis(stored), _with_seed_axis(given)
    if {key: type(axis) for key, axis in before.items()} != {k: type(v) for k, v in now.items()}:
        old, new = ([axis_name(each, key) for key in each["sweep"]] for each in (stored, given))
        raise MixlensError(f"{out} holds a study with the axes {old}, not {new}: {_ELSEWHERE}")
    checkpoints = (RunFolder(folder).checkpoints() for folder in _run_folders(out))
    reached = max((step for steps in checkpoints for step in steps), default=0)
    return given | {
        "train": given["train"]
        | {"steps": _steps_to_train(_steps(stored), _steps(given), reached)},
        "sweep": {key: _joined_axis(before[key], now[key], reached) for key in before},
        "analyses": _joined_analyses(stored, given, out),
    }


def _with_seed_axis(document: Document) -> dict[str, Any]:
    sweep: dict[str, Any] = document["sweep"]
    return sweep | {_SEED: sweep.get(_SEED, [document["train"].get("seed", _DEFAULTS.seed)])}


def _steps(document: Document) -> Any:
    return document["train"].get("steps", _DEFAULTS.steps)


def _steps_to_train(stored: Any, given: Any, reached: int) -> Any:
    """The given steps, even if fewer than were planned, unless a run is already past them."""
    numbers = isinstance(stored, int) and isinstance(given, int)
    return stored if numbers and given < min(stored, reached) else given


def _joined_axis(stored: Any, given: Any, reached: int) -> Any:
    if isinstance(given, list):
        return stored + [value for value in given if value not in stored]
    cases = stored | given
    for name in given:
        if name in stored and _STEPS in given[name]:
            steps = _steps_to_train(stored[name].get(_STEPS), given[name][_STEPS], reached)
            cases[name] = given[name] | {_STEPS: steps}
    return cases


def _joined_analyses(stored: Document, given: Document, out: Path) -> dict[str, Any]:
    before, now = analysis_tables(stored), analysis_tables(given)
    others = {name: table for name, table in before.items() if name not in now}
    for name, table in others.items():
        extra = table.get("extra") if isinstance(table, dict) else None
        if _imports(extra) - _imports(given):
            raise MixlensError(
                f"analyses.{name} in {out / STUDY_FILE} names code to import: to run that, give "
                f"this file by name, or leave it out with --set analyses.{name}=false"
            )
    # A comparison needs no `of` while its study has only one analysis.
    own = [name for name, table in now.items() if table is not False and name != comparing.NAME]
    if isinstance(now.get(comparing.NAME), dict) and len(own) == 1 and others:
        now = now | {comparing.NAME: {"of": own[0]} | now[comparing.NAME]}
    return now | others


def _run_folders(out: Path) -> list[Path]:
    return sorted(file.parent for file in out.glob("runs/*/run.json"))


def _in_their_folders(runs: list[Run], out: Path) -> list[Run]:
    """Keep each run in the folder where it was trained, even if its name has changed since.

    That happens when `seed` becomes an axis, or `init` gets another label.
    """
    folders = {}
    for folder in _run_folders(out):
        if record := RunFolder(folder).record():
            train = record["settings"]["train"]
            folders[_place(folder.name, train.get("seed"), train.get("init"))] = folder.name
    placed = []
    for run in runs:
        place = _place(run.name, run.recipe.seed, run.init.digest if run.init else None)
        placed.append(
            run if run.folder(out).exists() else replace(run, stored_as=folders.get(place))
        )
    return placed


def _place(name: str, seed: int, init: str | None) -> tuple[frozenset[str], int, str | None]:
    pairs = (pair for pair in name.split(",") if "=" in pair)
    return frozenset(pair for pair in pairs if not pair.startswith(("seed=", "init="))), seed, init


def require_study_files(study: Study, out: OutputFolder) -> None:
    """Refuse to replace the user's own. Their `study.toml` can stay if it is this very study."""
    out.require_room("sweep", [MANIFEST])
    if out.in_the_way("study", [STUDY_FILE]) and not _is_stored(study, out):
        out.require_room("study", [STUDY_FILE])


def write_study_files(study: Study, out: OutputFolder) -> None:
    """The study, its manifest, and a copy of the weights that `train.init` names."""
    starts = {run.init.digest: (run, run.init) for run in study.runs if run.init}
    for run, init in starts.values():
        write_tensors(
            out.path / _init_file(init),
            init.weights,
            config=json.dumps(lens_fields(run.model, run.task)),
            format_version=REAL_INPUT_VERSION if is_real(run.task) else 1,
        )
    if not out.in_the_way("study", [STUDY_FILE]):
        out.write("study", {STUDY_FILE: study.to_toml(_init_file).encode()})
    runs = [(run.point, run.folder(out.path)) for run in study.runs]
    out.write("sweep", {MANIFEST: manifest_text(out.path, runs).encode()})


def _init_file(init: Given) -> str:
    return f"init/{init.digest}.safetensors"


def _is_stored(study: Study, out: OutputFolder) -> bool:
    try:
        stored = plan_document(stored_document(out.path, study.document))
    except MixlensError:
        return False
    return stored.to_toml(_init_file) == study.to_toml(_init_file)
