"""What every analysis's command does: read its flags and files, run it, print and save the result."""

import contextlib
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import pydantic
import xarray as xr

from mixlens.bars import working
from mixlens.catalogue.analyses import ANALYSES
from mixlens.catalogue.entry import Option, call, options_of
from mixlens.cli import printing
from mixlens.cli.reading import for_model, read_inputs
from mixlens.cli.tables import table_text
from mixlens.errors import MixlensError
from mixlens.files import read_table
from mixlens.interp.computing import adjusted, computing
from mixlens.interp.lengths import limits_of
from mixlens.interp.tables import troubles
from mixlens.models.series import Series
from mixlens.models.sweep import Sweep, open_any
from mixlens.models.training.trainer import require_device
from mixlens.studies.document import STUDY_FILE
from mixlens.studies.measuring import Measurement
from mixlens.studies.outputs import (
    draw_figures,
    earlier_result,
    refusal,
    require_same_source,
    write_result,
)
from mixlens.tasks.task_files import open_task
from mixlens.written import OutputFolder

_WITHOUT_ANSWERS = ("loss", "kl", "kl_truth", "accuracy")  # a study's metrics that give way
_LABELS = ("part", "model", "variable")  # of summaries, which are no dimensions of the result
_NOTES = ["warnings", "status", "run_status"]


@dataclass(frozen=True)
class Analysed:
    name: str
    measurement: Measurement
    result: xr.Dataset
    out: OutputFolder | None = None

    def print_and_save(self, as_json: bool, rows: pd.DataFrame | None = None) -> None:
        """Print the result, or `rows` in its place, and write it into `out`."""
        entry, result, options = self.measurement.entry, self.result, self.measurement.options
        if as_json:
            printing.print_json(entry.main_table(result, options) if rows is None else rows)
        else:
            self._print(rows)
        printing.warn(troubles(result))
        if (out := self.out) is not None:
            with working("writing the tables and figures"):
                drawn = draw_figures(self.name, self.measurement, result)
                figures = write_result(out, self.name, self.measurement, result, drawn)
            for path in figures:
                printing.note(f"wrote {path}")
            printing.note(f"wrote {out.path / 'results' / self.name}.nc and .csv")
            if out.earlier:
                printing.note(f"kept the result that was there in {out.earlier}")

    def _print(self, rows: pd.DataFrame | None) -> None:
        """The answer in words, and then the table. Rows that were asked for are all shown."""
        entry, result, options = self.measurement.entry, self.result, self.measurement.options
        printing.print_words(words := list(call(entry.words, result, options)))
        frame = entry.summary(result) if rows is None and entry.summary else rows
        if frame is None:
            frame = entry.main_table(result, options).drop(columns=_NOTES, errors="ignore")
        labels = {*result.coords, *result.dims, *_LABELS}
        text = table_text(frame, labels, all_rows=rows is not None)
        printing.print_terms(words, [text])
        print(text)


def analyse(
    name: str, flags: Mapping[str, Any], stated: Mapping[str, Any] | None = None
) -> Analysed:
    """Run an analysis with these flags, over the options `stated` or else those of the study at PATH."""
    entry, path, values, files = ANALYSES[name], flags["path"], {}, {}
    for key, option in options_of(entry).items():
        if (given := flags.get(key)) is None or given == []:
            continue
        values[key] = _named_imports(given) if key == "extra" else _value(option, given)
        if option.takes_file and not _accepts(option, values[key]):
            del values[key]
            files[key] = given[-1]
    if stated is None:
        stated = _command_options(study_table(Path(path), name) or {})
        # Opening a folder must not run code that a file in it names.
        if (own := stated.pop("extra", None)) and "extra" not in values:
            again = " ".join(f"--mechanism {key}={function}" for key, function in own.items())
            printing.warn([f"left out the study's own mechanisms, which are code: add {again}"])
    paired = {**stated, **values}.get("ablation") == "counterfactual"
    inputs = read_inputs(files, flags.get("column") or [], trust=flags["trust"], paired=paired)
    if "answers" in inputs and stated.get("metric") in _WITHOUT_ANSWERS:
        stated = {key: value for key, value in stated.items() if key != "metric"}
    for key, option in options_of(entry).items():
        if option.default is ... and key not in {**stated, **values}:
            raise MixlensError(f"give --{key.replace('_', '-')}: {option.description}")
    measurement = Measurement.parse(entry, {**stated, **values})
    out = None if flags["out"] is None else OutputFolder(flags["out"], flags["overwrite"])
    earlier = None if out is None else earlier_result(out, name)
    task = flags["task"] and open_task(flags["task"], imports=True)
    over_steps = "checkpoints" in values
    with working("loading the model"):
        source, task = open_any(path, flags["config"], task, flags["trust"], over_steps=over_steps)
        measurement = measurement.fitted(limits_of(source, task))
    if out is not None and earlier is not None:
        require_same_source(out, name, earlier, source, measurement)
        if (table := study_table(out.path, name)) is not None:
            options = Measurement.parse(entry, _command_options(table)).options
            if inputs or flags["task"] or options != measurement.options:
                raise refusal(out, name, "is the study's result, which has other options")
            measurement = measurement.in_study()
    inputs = for_model(inputs, source)
    if flags["device"] is not None and flags["scheduler"] is None:
        require_device(flags["device"])
    where = computing(client=flags["scheduler"], device=flags["device"], jobs=flags["jobs"])
    advice = " (a smaller --n-sequences is quicker)" * ("n_sequences" in measurement.options)
    alone = working(f"analysing the model{advice}", show=not isinstance(source, Series | Sweep))
    with adjusted(show_progress=True, task_of_model=task), where, alone:
        result = measurement.run(source, **inputs)
    return Analysed(name, measurement, result, out)


def study_table(folder: Path, name: str) -> dict[str, Any] | None:
    """The options of this analysis in the folder's study, if it has one with that analysis."""
    study = folder / STUDY_FILE
    table = read_table(study).get("analyses", {}).get(name, False) if study.is_file() else False
    if not isinstance(table, dict):
        return {} if table else None
    return table


def _command_options(table: Mapping[str, Any]) -> dict[str, Any]:
    """Of a study's table. A command analyses all that it is given, so `only` is left out."""
    return {key: value for key, value in table.items() if key not in ("only", "optional")}


def _named_imports(words: list[str]) -> dict[str, str]:
    """`NAME=module:function`; without a name, the function's own serves."""
    pairs = [word.rpartition("=") for word in words]
    return {name or path.rpartition(":")[2]: path for name, _, path in pairs}


def _value(option: Option, given: bool | list[str]) -> Any:
    """A flag's words in the first form that the option takes. Text comes first: 0.1 is a head."""
    if isinstance(given, bool):
        return given
    parsed = list(map(_parsed, given))
    forms = given, *[given[0]] * (len(given) == 1), parsed, given[-1], parsed[-1]
    return next((form for form in forms if _accepts(option, form)), parsed[-1])


def _parsed(word: str) -> Any:
    """A number, numbers with commas between them, or a value in TOML; else the word itself."""
    for number in (int, float):
        with contextlib.suppress(ValueError):
            return number(word)
    for text in (word, f"[{word}]"):
        with contextlib.suppress(tomllib.TOMLDecodeError):
            return tomllib.loads(f"value = {text}")["value"]
    return word


def _accepts(option: Option, value: Any) -> bool:
    try:
        pydantic.TypeAdapter(option.type).validate_python(value, strict=True)
    except pydantic.ValidationError:
        return False
    return True
