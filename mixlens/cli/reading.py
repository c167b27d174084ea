"""A command's files of prompts, labels and answers, and the line that says how each was read."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mixlens.catalogue.sentences import plural
from mixlens.cli import printing
from mixlens.errors import MixlensError, brief, require_choice
from mixlens.interp.inputs.columns import Kind
from mixlens.interp.inputs.prompt_files import read_file
from mixlens.interp.inputs.tables import Reading

_KINDS: dict[str, Kind] = {
    "labels": "labels",
    "answers": "answers",
    "groups": "groups",
    "reference": "reference",
    "counterfactuals": "reference",
    "donors": "reference",
}


def read_inputs(
    files: Mapping[str, str], columns: Sequence[str], *, trust: bool, paired: bool
) -> dict[str, Any]:
    """Read each option's file. `paired` says that the reference holds counterfactuals."""
    chosen, readings = _columns_by_kind(columns, files), {}
    for key, path in files.items():
        kind = _KINDS.get(key, "tokens")
        readings[key] = read_file(Path(path), kind, chosen.get(kind), trust)
        printing.note(f"read {_summary(readings[key], kind, path)}")
    for key in files.keys() & {"counterfactuals", "donors", *(["reference"] if paired else [])}:
        same_file = "data" in files and Path(files[key]).samefile(files["data"])
        if same_file and readings[key].columns == readings["data"].columns:
            raise MixlensError(
                f"{files[key]} would make each prompt its own counterfactual, and every effect 0: "
                "add a column called corrupted, or name theirs with --column reference=NAME"
            )
    return {key: reading.values for key, reading in readings.items()}


def _columns_by_kind(columns: Sequence[str], files: Mapping[str, str]) -> dict[Kind, str]:
    """`--column NAME` is for the prompts or the only file, and `--column FLAG=NAME` for any."""
    given = [_KINDS.get(key, "tokens") for key in files]
    chosen: dict[Kind, str] = {}
    for text in columns:
        flag, _, name = text.rpartition("=")
        flag = flag or (given[0] if len(given) == 1 else "tokens")
        require_choice("the word before = in --column", flag, ["tokens", *_KINDS])
        kind = _KINDS.get(flag, "tokens")
        if kind not in given:
            raise MixlensError(f"--column {text} has no file to read: give one with --{flag}")
        if chosen.setdefault(kind, name) != name:
            raise MixlensError(f"--column is given twice for --{flag}: join the names with a comma")
    return chosen


def _counted(n: int, noun: str) -> str:
    return f"{n:,} {plural(noun, n)}"


def _span(sizes: list[int], noun: str) -> str:
    low, high = min(sizes), max(sizes)
    return _counted(high, noun) if low == high else f"{low:,} to {_counted(high, noun)}"


def _summary(reading: Reading, kind: Kind, path: str) -> str:
    values = reading.values
    noun = "reference prompt" if kind == "reference" else "prompt"
    if kind == "answers":
        pairs = values if isinstance(values[0], list) else [values]
        right, wrong = pairs[0]
        what = (
            f"{_counted(len(pairs), 'pair')} of answers, first {right!r:.40} against {wrong!r:.40},"
        )
    elif kind == "groups":
        what = f"{_counted(len(set(values)), 'group')} for {_counted(len(values), 'prompt')}"
    elif isinstance(values[0], str):
        lengths = _span([len(text) for text in values], "character")
        what = f"{_counted(len(values), f'text {noun}')} of {lengths}"
    else:
        sizes = [len(row) for row in values] if np.ndim(values[0]) else []
        if kind != "labels":
            what = f"{_counted(len(sizes) or 1, noun)} of {_span(sizes or [len(values)], 'token')}"
        elif max(sizes, default=1) == 1:
            what = _counted(len(values), "label")
        else:
            what = f"{_counted(len(sizes), 'row')} of {_span(sizes, 'label')}"
    source = path
    if reading.columns:
        columns = "columns" if len(reading.columns) > 1 else "column"
        source = f"the {columns} {brief(reading.columns)} of {path}"
    if reading.padding:
        source += f", without {_counted(reading.padding, 'position')} of padding"
    return f"{what} from {source}"


def check_answer_ids(inputs: Mapping[str, Any], source: Any) -> None:
    """Show which words answers given as ids are, and refuse the ids of another tokenizer."""
    prompts = inputs.get("data")
    tokenizer = getattr(source, "tokenizer", None)
    if tokenizer is None or "answers" not in inputs or prompts is None:
        return
    ids = [answer for answer in _flat(inputs["answers"]) if not isinstance(answer, str)]
    if ids and isinstance(prompts[0], str):
        if outside := [token for token in ids if not 0 <= token < len(tokenizer)]:
            raise MixlensError(
                f"{len(outside)} of the {len(ids)} answer ids, such as {outside[0]}, are outside this "
                f"model's {len(tokenizer):,} tokens, so they come from another tokenizer: give the "
                "answers as words, or leave out --answers to score by KL or loss"
            )
        words = brief((f"{token} is {tokenizer.decode([token])!r}" for token in ids[:4]), 4)
        printing.note(f"check that the answer ids are this tokenizer's: {words}")


def _flat(values: Any) -> list[Any]:
    return [leaf for v in values for leaf in _flat(v)] if isinstance(values, list) else [values]
