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
from mixlens.cli import printing
from mixlens.cli.reading import for_model, read_inputs
from mixlens.cli.tables import table_text
from mixlens.errors import MixlensError
from mixlens.files import read_table
from mixlens.interp.lifting.computing import adjusted, computing
from mixlens.interp.lifting.lengths import limits_of
from mixlens.interp.results.tables import troubles
from mixlens.models.runs.opening import open_any
from mixlens.models.runs.series import Series
from mixlens.models.runs.sweep import Sweep
from mixlens.models.training.trainer import require_device
from mixlens.studies.analyses.catalogue import ANALYSES
from mixlens.studies.analyses.entry import Option, call, options_of
from mixlens.studies.document import STUDY_FILE
from mixlens.studies.measuring import Measurement
from mixlens.studies.outputs import write_figures, write_result
from mixlens.tasks.files.reading import open_task

_WITHOUT_ANSWERS = (None, "loss", "kl", "kl_truth", "accuracy")
_LABELS = ("part", "model", "variable")  # of summaries, which are no dimensions of the result
_NOTES = ["warnings", "status", "run_status"]


@dataclass(frozen=True)
class Analysed:
    name: str
    measurement: Measurement
    result: xr.Dataset

    def print_and_save(
        self, out: Path | None, as_json: bool, rows: pd.DataFrame | None = None
    ) -> None:
        """Print the result, or `rows` in its place, and write it into `out`."""
        entry, result, options = self.measurement.entry, self.result, self.measurement.options
        if as_json:
            printing.print_json(entry.main_table(result, options) if rows is None else rows)
        else:
            self._print(rows)
        printing.warn(troubles(result))
        if out is not None:
            with working("writing the tables and figures"):
                write_result(out, self.name, self.measurement, result)
                figures = write_figures(out, self.name, self.measurement, result)
            for path in figures:
                printing.note(f"wrote {path}")
            printing.note(f"wrote {out / 'results' / self.name}.nc and .csv")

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
    stated = _of_the_study(Path(path), name, "extra" in values) if stated is None else stated
    paired = {**stated, **values}.get("ablation") == "counterfactual"
    inputs = read_inputs(files, flags.get("column") or [], trust=flags["trust"], paired=paired)
    # A metric that the study states gives way too, if it takes no answers.
    no_metric = "metric" not in values and stated.get("metric") in _WITHOUT_ANSWERS
    if "answers" in inputs and "metric" in options_of(entry) and no_metric:
        values["metric"] = "logit_diff"
        printing.note("scoring by logit_diff, since --answers is given and --metric is not")
    for key, option in options_of(entry).items():
        if option.default is ... and key not in {**stated, **values}:
            raise MixlensError(f"give --{key.replace('_', '-')}: {option.description}")
    measurement = Measurement.parse(entry, {**stated, **values})
    task = flags["task"] and open_task(flags["task"], imports=True)
    over_steps = "checkpoints" in values
    with working("loading the model"):
        source, task = open_any(path, flags["config"], task, flags["trust"], over_steps=over_steps)
        measurement = measurement.fitted(limits_of(source, task))
    inputs = for_model(inputs, source)
    if flags["device"] is not None and flags["scheduler"] is None:
        require_device(flags["device"])
    where = computing(client=flags["scheduler"], device=flags["device"], jobs=flags["jobs"])
    advice = " (a smaller --n-sequences is quicker)" * ("n_sequences" in measurement.options)
    alone = working(f"analysing the model{advice}", show=not isinstance(source, Series | Sweep))
    with adjusted(show_progress=True, task_of_model=task), where, alone:
        result = measurement.run(source, **inputs)
    return Analysed(name, measurement, result)


def _of_the_study(folder: Path, name: str, has_extra: bool) -> dict[str, Any]:
    study = folder / STUDY_FILE
    stored = read_table(study).get("analyses", {}).get(name) if study.is_file() else None
    stored = stored if isinstance(stored, dict) else {}
    stored.pop("only", None)  # a command analyses all that it is given
    # Opening a folder must not run code that a file in it names.
    if (left_out := stored.pop("extra", None)) and not has_extra:
        printing.note(f"warning: left out the study's own {left_out}: name each with --mechanism")
    return stored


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
