"""A study file as nested tables: finding it, naming its fields, and applying `--set`."""

import copy
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mixlens.errors import MixlensError, suggest
from mixlens.files import PathLike, check_format, read_table
from mixlens.models.config import ModelConfig, TrainConfig
from mixlens.models.run_folder import RunFolder
from mixlens.settings import plain
from mixlens.studies.migrating import with_current_analyses
from mixlens.tasks.task_files import inline_array, look_in, names_a_class, spec_class

FORMAT_VERSION = 1
STUDY_FILE = "study.toml"
RUN_TABLES = ("task", "model", "train")
_TABLES = (*RUN_TABLES, "sweep", "analyses")
_TEXTS = ("name", "description", "equal_flops")
_PRESETS = Path(__file__).with_name("presets")

Document = dict[str, Any]
"""In `sweep`, each key is `table.field` with a list of values, or any name with named cases, each
a mapping from `table.field` to a value."""


def presets() -> list[str]:
    return sorted(file.stem for file in _PRESETS.glob("*.toml"))


def locate(source: PathLike) -> Path:
    """The file of a built-in study's name, of a study's folder, or the file itself."""
    path = Path(source)
    if str(source) in presets():
        return _PRESETS / f"{source}.toml"
    if path.is_dir() and (path / STUDY_FILE).is_file():
        return path / STUDY_FILE
    if not path.is_file():
        fix = suggest(str(source), presets())
        raise MixlensError(f"{source} is neither a study file nor a built-in study: {fix}")
    return path


def _read(source: PathLike | Mapping[str, Any], seen: tuple[Path, ...] = ()) -> Document:
    """Read a study and the one that it `extends`. Its keys win, and its analyses replace them all."""
    if isinstance(source, Mapping):
        path, own = Path("study"), copy.deepcopy(plain(source))
    else:
        path = locate(source)
        own = read_table(path, default="toml", with_defaults=True)
    if path.resolve() in seen:
        raise MixlensError(f"{path} extends itself: remove one extends")
    check_format(path, own.pop("format_version", FORMAT_VERSION), FORMAT_VERSION)
    parent, base = own.pop("extends", None), {}
    if parent is not None:
        where = parent if parent in presets() else path.parent / str(parent)
        base = _read(where, (*seen, path.resolve()))
    _check_tables(own)
    if "analyses" in own:
        own["analyses"] = with_current_analyses(own["analyses"])
    if _names_code(own):
        if not isinstance(source, Mapping) and path != Path(source):
            raise MixlensError(f"{path} names code to import: to run that, give this file by name")
        look_in(path.parent)
    document: Document = base | {"name": path.stem} | own
    for table in ("task", "train"):
        own[table] = {k: _from_folder(k, v, path.parent) for k, v in own.get(table, {}).items()}
    document |= {table: base.get(table, {}) | own.get(table, {}) for table in RUN_TABLES}
    document["sweep"] = base.get("sweep", {})
    _set_axes(document, own.get("sweep", {}), path.parent)
    return document


def _from_folder(field: str, value: Any, folder: Path) -> Any:
    """The value of a setting, in a form that no longer depends on where the study file lies."""
    if field == "init" and isinstance(value, str | Path):
        return str((folder / Path(value).expanduser()).absolute())
    if field == "during" and value:
        return TrainConfig.parse({"during": value}, "train").during
    return inline_array(field, value, folder)


def _names_code(document: Document) -> bool:
    analyses = document.get("analyses", {}).values()
    extra = any(isinstance(table, dict) and "extra" in table for table in analyses)
    # An axis may set the kind too.
    swept = re.search(r"kind'[^}]*'[\w.]+:[\w.]+'", repr(document.get("sweep")))
    return extra or bool(swept) or names_a_class(document.get("task"))


def _set_axes(document: Document, table: Mapping[str, Any], folder: Path) -> None:
    """Add or replace axes. For an axis of named cases, a list chooses among them."""
    sweep, new = document["sweep"], {}
    for name, values in table.items():
        if isinstance(sweep.get(name), dict) and isinstance(values, list) and values:
            for case in map(str, values):
                if case not in sweep[name]:
                    fix = suggest(case, sweep[name])
                    raise MixlensError(f"sweep.{name} has no case {case}: {fix}")
            sweep[name] = {str(case): sweep[name][str(case)] for case in values}
        else:
            new[name] = values
    sweep |= _axes(document, new, folder)


def read_document(source: PathLike | Mapping[str, Any], overrides: Mapping[str, Any]) -> Document:
    """The tables of a built-in study, a study file or a mapping, with `overrides` applied."""
    document = _read(source)
    for key, value in overrides.items():
        _override(document, key, plain(value))
    _check_tables(document)
    # TOML writes lists and tables apart. Sort them here, so a written study keeps its axes' order.
    axes = sorted(document["sweep"].items(), key=lambda axis: isinstance(axis[1], list))
    return document | {"sweep": dict(axes)}


def _check_tables(document: Document) -> None:
    for key, value in document.items():
        if key not in (*_TABLES, *_TEXTS):
            tables = [table for table, names in _fields({}).items() if key in names]
            fix = f"put it under [{tables[-1]}]" if tables else suggest(key, (*_TABLES, *_TEXTS))
            raise MixlensError(f"{key} is not a part of a study file: {fix}")
        if not isinstance(value, dict if key in _TABLES else str):
            wanted = f"a table, [{key}]" if key in _TABLES else "text"
            raise MixlensError(f"{key} must be {wanted}, not {value!r:.60}")


def _fields(document: Document) -> dict[str, list[str]]:
    task = document.get("task", {})
    names = spec_class(task).field_names(task), ModelConfig.model_fields, TrainConfig.model_fields
    return dict(zip(RUN_TABLES, map(list, names), strict=True))


def full_key(document: Document, key: str, context: str = "") -> str:
    """`table.field` for a key that may be bare. A bare `seed` is the training seed."""
    every = [f"{table}.{name}" for table, names in _fields(document).items() for name in names]
    matches = [full for full in every if key in (full, full.partition(".")[2])]
    if key == "seed":
        return "train.seed"
    if len(matches) > 1:
        raise MixlensError(f"{context}{key} is ambiguous: write {' or '.join(matches)}")
    if not matches:
        names = every if "." in key else [full.partition(".")[2] for full in every]
        raise MixlensError(f"{context}{key} is not a setting: {suggest(key, names)}")
    return matches[0]


def axis_name(document: Document, key: str) -> str:
    """The shortest name from which `full_key` recovers `key`."""
    bare = key.partition(".")[2] or key
    tables = [table for table, names in _fields(document).items() if bare in names]
    return bare if len(tables) <= 1 or key == "train.seed" else key


def _dotted(table: Mapping[str, Any]) -> dict[str, Any]:
    """TOML reads `train.seed = 1` as a nested table; undo that."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        nested = key in RUN_TABLES and isinstance(value, dict)
        flat |= {f"{key}.{k}": v for k, v in value.items()} if nested else {key: value}
    return flat


def _axes(document: Document, table: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    axes: dict[str, Any] = {}
    for name, values in _dotted(table).items():
        if not isinstance(values, list | dict) or not values:
            raise MixlensError(f"sweep.{name} must list its values, as [1, 2], not {values!r}")
        key = name if isinstance(values, dict) else full_key(document, name, "sweep.")
        if key in axes:
            raise MixlensError(f"sweep.{name} is given twice: remove one")
        if key == "train.during":
            raise MixlensError(
                f"sweep.{name} has no short labels: name the cases of an axis, as in "
                '[sweep.condition] plain = {}, frozen = { during = [{ freeze = "mlp1" }] }'
            )
        if isinstance(values, list):
            axes[key] = [_from_folder(key.partition(".")[2], value, folder) for value in values]
            continue
        if not re.fullmatch(r"[A-Za-z]\w*", name):
            raise MixlensError(f"sweep.{name} must be named with letters, digits and _")
        axes[key] = {}
        for case, settings in values.items():
            if not isinstance(settings, dict):
                raise MixlensError(f"sweep.{name}.{case} must be a table, as {{ train.lr = 0.01 }}")
            context = f"sweep.{name}.{case}."
            pairs = [(full_key(document, k, context), v) for k, v in _dotted(settings).items()]
            axes[key][case] = {k: _from_folder(k.partition(".")[2], v, folder) for k, v in pairs}
    return axes


def _override(document: Document, key: str, value: Any) -> None:
    table, _, rest = key.partition(".")
    sweep = document["sweep"]
    if table in _TEXTS:
        document[table] = value
    elif table == "analyses":
        _override_analysis(document, rest, value)
    elif table == "sweep":
        _set_axes(document, {rest: value if isinstance(value, list | dict) else [value]}, Path())
    else:
        key = full_key(document, key)
        table, _, field = key.partition(".")
        value = _from_folder(field, value, Path())
        # What is set here holds for every run, whatever the sweep said of it.
        for settings in named_cases(sweep):
            settings.pop(key, None)
        if key in sweep:
            sweep[key] = [value]
        document[table][field] = value


def named_cases(sweep: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The settings of each case, over all axes that name their cases."""
    return [case for axis in sweep.values() if isinstance(axis, dict) for case in axis.values()]


def analysis_tables(document: Document) -> dict[str, Any]:
    """The study's `[analyses]`, or else the usual ones of its task."""
    defaults = spec_class(document["task"]).default_analyses
    tables: dict[str, Any] = document.get("analyses", {name: {} for name in defaults})
    return tables


def _override_analysis(document: Document, key: str, value: Any) -> None:
    analyses = document["analyses"] = analysis_tables(document)
    name, _, field = key.partition(".")
    if not name:
        document["analyses"] = value
    elif not field:
        analyses[name] = value
    else:
        options = analyses.get(name)
        analyses[name] = (options if isinstance(options, dict) else {}) | {field: value}


def parse_assignment(text: str) -> tuple[str, Any]:
    """`KEY=VALUE`, with the value in TOML; text needs no quotes, and a list no brackets."""
    key, equals, raw = text.partition("=")
    if not equals or not key.strip():
        raise MixlensError(f"--set {text} must be KEY=VALUE, as train.steps=500")
    raw = {"True": "true", "False": "false"}.get(raw.strip(), raw.strip())
    for candidate in [raw, f"[{raw}]"] if "," in raw else [raw]:
        try:
            return key.strip(), tomllib.loads(f"value = {candidate}")["value"]
        except tomllib.TOMLDecodeError:
            continue
    if key.strip().startswith("sweep."):
        return key.strip(), [word.strip() for word in raw.strip("[]").split(",")]
    return key.strip(), raw


def run_document(folder: Path) -> Document | None:
    """The study that gives the single run in `folder`, if that is a run of ours."""
    run = RunFolder(folder)
    if (record := run.record()) is None:
        return None
    run.task(record)  # refuses the task.json of another run
    task = read_table(run.task_file)
    if "data" not in task:
        raise MixlensError(f"{folder} has a task of your own: continue it as you started it")
    train = record["settings"]["train"] | {k: record[k] for k in ("steps", "device")}
    if "init" in train:  # the digest of the weights that step 0 holds
        train["init"] = str(run.checkpoint_file(0))
    return {
        "task": {"kind": task["kind"], **task["data"]},
        "model": record["settings"]["model"],
        "train": train,
        "analyses": {},
    }
