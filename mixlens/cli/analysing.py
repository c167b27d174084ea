"""What every analysis's command does: read its flags and files, run it, print and save the result."""

import contextlib
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import pydantic
import xarray as xr
from pydantic.fields import FieldInfo

from mixlens.bars import bar
from mixlens.catalogue.entry import Entry
from mixlens.catalogue.options import file_options, options_model
from mixlens.cli import printing
from mixlens.cli.reading import check_answer_ids, read_inputs
from mixlens.errors import MixlensError
from mixlens.files import read_table
from mixlens.interp.computing import computing
from mixlens.interp.lengths import limits_of
from mixlens.interp.tables import troubles
from mixlens.models.sweep import open_any
from mixlens.models.training.trainer import require_device
from mixlens.studies.document import STUDY_FILE
from mixlens.studies.measuring import Measurement
from mixlens.studies.outputs import (
    draw,
    earlier_result,
    refusal,
    require_same_source,
    write_analysis,
)
from mixlens.tasks.task_files import imported, named_tasks
from mixlens.written import OutputFolder

# A study's metrics that ignore answers, and so give way to the default when --answers is given.
_WITHOUT_ANSWERS = ("loss", "kl", "kl_truth", "accuracy")


@dataclass(frozen=True)
class Analysed:
    entry: Entry
    result: xr.Dataset
    out: OutputFolder | None = None

    def print_and_save(self, as_json: bool, rows: pd.DataFrame | None = None) -> None:
        """Print the result, or `rows` in its place, and write it into `out`."""
        entry, result, out = self.entry, self.result, self.out
        printing.print_result(entry, result, as_json=as_json, rows=rows)
        printing.warn(troubles(result))
        if out is None:
            return
        with bar("writing the tables and figures"):
            figures = write_analysis(out, entry, result, draw(entry, result, {}))
        for path in figures:
            printing.note(f"wrote {path}")
        printing.note(f"wrote {out.path / 'results' / entry.name}.nc and .csv")
        if out.earlier:
            printing.note(f"kept the result that was there in {out.earlier}")


def analyse(
    entry: Entry, flags: Mapping[str, Any], stated: Mapping[str, Any] | None = None
) -> Analysed:
    """Run an analysis on the model, the series or the sweep at PATH.

    Args:
        entry: the analysis.
        flags: the command's arguments and flags, by name.
        stated: options that hold where no flag is given; by default those of the study at PATH.
    """
    name, path = entry.name, flags["path"]
    values, files = _values_and_files(entry, flags)
    if stated is None:
        stated = _command_options(study_table(Path(path), name) or {})
        # Opening a folder must not run code that a file in it names.
        own_mechanisms = stated.pop("extra", None)
        if own_mechanisms and "extra" not in values:
            again = " ".join(f"--mechanism {key}={code}" for key, code in own_mechanisms.items())
            printing.warn([f"left out the study's own mechanisms, which are code: add {again}"])
    paired = {**stated, **values}.get("ablation") == "counterfactual"
    inputs = read_inputs(files, flags.get("column", ()), trust=flags["trust"], paired=paired)
    if "answers" in inputs and stated.get("metric") in _WITHOUT_ANSWERS:
        stated = {key: value for key, value in stated.items() if key != "metric"}
    for key, field in options_model(entry).model_fields.items():
        if field.is_required() and key not in {**stated, **values}:
            raise MixlensError(f"give --{key.replace('_', '-')}: {field.description or key}")
    measurement = Measurement.parse(entry, {**stated, **values})

    out = None if flags["out"] is None else OutputFolder(flags["out"], flags["overwrite"])
    earlier = None if out is None else earlier_result(out, name)
    task = flags["task"] and named_tasks(flags["task"])
    loader = flags["loader"] and imported(flags["loader"])
    over_steps = "checkpoints" in values
    with bar("loading the model"):
        source, task = open_any(
            path, flags["config"], task, flags["trust"], loader=loader, over_steps=over_steps
        )
        measurement = measurement.fitted(limits_of(source, task))
    if out is not None and earlier is not None:
        require_same_source(out, name, earlier, source, measurement)
        if (table := study_table(out.path, name)) is not None:
            options = Measurement.parse(entry, _command_options(table)).options
            if inputs or flags["task"] or options != measurement.options:
                raise refusal(out, name, "is the study's result, which has other options")
            measurement = measurement.in_study()
    check_answer_ids(inputs, source)

    if flags["device"] is not None and flags["scheduler"] is None:
        require_device(flags["device"])
    where = computing(client=flags["scheduler"], device=flags["device"], jobs=flags["jobs"])
    with where:
        result = measurement.run(source, **inputs)
    return Analysed(entry, result, out)


def study_table(folder: Path, name: str) -> dict[str, Any] | None:
    """The options of this analysis in the folder's study, if it has one with that analysis."""
    study = folder / STUDY_FILE
    table = read_table(study).get("analyses", {}).get(name, False) if study.is_file() else False
    if not isinstance(table, dict):
        return {} if table else None
    return table


def _command_options(table: Mapping[str, Any]) -> dict[str, Any]:
    """A study's table without `only` and `optional`: a command analyses all that it is given."""
    return {key: value for key, value in table.items() if key not in ("only", "optional")}


def _values_and_files(
    entry: Entry, flags: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, str]]:
    """The options that the flags set, and the files that they name.

    A flag that takes either, as --reference does, names a file unless its word is a valid value.
    """
    fields, takes_file = options_model(entry).model_fields, file_options(entry)
    values: dict[str, Any] = {}
    files: dict[str, str] = {}
    for key in dict.fromkeys([*takes_file, *fields]):
        given = flags.get(key)
        if isinstance(given, bool):
            values[key] = given
        elif not given:
            continue
        elif key == "extra":
            values[key] = _named_imports(given)
        elif key in fields and (forms := _valid_forms(fields[key], given)):
            values[key] = forms[0]
        elif key in takes_file:
            files[key] = given[-1]
        else:
            values[key] = _parsed(given[-1])  # for the options' model to refuse by name
    return values, files


def _named_imports(words: Sequence[str]) -> dict[str, str]:
    """`NAME=module:function`; without a name, the function's own serves."""
    pairs = [word.rpartition("=") for word in words]
    return {name or path.rpartition(":")[2]: path for name, _, path in pairs}


def _valid_forms(field: FieldInfo, words: Sequence[str]) -> list[Any]:
    """The readings of a flag's words that the option takes. Text comes first: 0.1 is a head."""
    parsed = [_parsed(word) for word in words]
    if len(words) == 1:
        forms = [list(words), words[0], parsed, parsed[0]]
    else:
        forms = [list(words), parsed, words[-1], parsed[-1]]
    adapter = pydantic.TypeAdapter[Any](field.rebuild_annotation())
    valid = []
    for form in forms:
        with contextlib.suppress(pydantic.ValidationError):
            adapter.validate_python(form, strict=True)
            valid.append(form)
    return valid


def _parsed(word: str) -> Any:
    """A number, numbers with commas between them, or a value in TOML; else the word itself."""
    for number in (int, float):
        with contextlib.suppress(ValueError):
            return number(word)
    for text in (word, f"[{word}]"):
        with contextlib.suppress(tomllib.TOMLDecodeError):
            return tomllib.loads(f"value = {text}")["value"]
    return word
