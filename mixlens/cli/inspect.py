"""The command that says what a checkpoint is, before any number is computed from it."""

import json
import textwrap
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from mixlens.cli.flags import CONFIG, JSON, LOADER, PATH_HELP, TASK, TRUST
from mixlens.errors import MixlensError, MixlensWarning

if TYPE_CHECKING:
    from mixlens.models.loading.reader import Loaded
    from mixlens.models.series import Series
    from mixlens.models.sweep import Sweep
    from mixlens.tasks.task import Task

Record = dict[str, Any]

_SIZES = ("n_layers", "n_heads", "n_key_value_heads", "d_model", "d_head", "d_mlp", "n_ctx")
_KINDS = ("d_vocab", "d_vocab_out", "attn_only", "act_fn", "normalization_type", "attention_dir")
_ROTARY = ("rotary_dim", "rotary_base", "rotary_adjacent_pairs")


@click.command(
    params=[click.Argument(["path"]), CONFIG, TASK, LOADER, TRUST, JSON], epilog=PATH_HELP
)
def inspect(
    path: str, config: Path | None, task: str | None, loader: str | None, trust: bool, as_json: bool
) -> None:
    """Show the architecture, the steps and the task, and what was left out.

    Reads every checkpoint, and names those that are damaged, repeat another or belong to
    another run. Of a series on the hub it reads only the last.
    """
    from mixlens.bars import bar
    from mixlens.models.loading.reader import Reader
    from mixlens.models.series import Series
    from mixlens.models.sweep import Sweep, open_with_notes
    from mixlens.tasks.task_files import imported, named_tasks

    with warnings.catch_warnings(), bar("reading the checkpoints"):
        warnings.simplefilter("ignore", MixlensWarning)  # The records say it all, and in full.
        given = None if task is None else named_tasks(task)
        reader = Reader(
            config, imported(loader) if loader else None, trust=trust, quiet=True, inspecting=True
        )
        source, known = open_with_notes(path, reader, given)
        if isinstance(source, Sweep):
            records = _of_sweep(source)
        elif isinstance(source, Series):
            records = [_of_series(source)]
        else:
            problems = {"problems": list(known.problems)} if known.problems else {}
            model = _of_model(source, known.task)
            model |= {"during": list(map(str, source.active))} if source.active else {}
            notes = [note for note in source.notes if note not in known.problems]
            records = [{"path": path, **model, **problems, **_remarks(notes, source.left_out)}]
    if as_json:
        print(json.dumps(records, indent=1, allow_nan=False))
    else:
        print("\n\n".join(map(_text, records)))


def _of_model(loaded: "Loaded", task: "Task | None") -> Record:
    from mixlens.models.lens import has_real_input
    from mixlens.models.lens_config import REAL_INPUT
    from mixlens.tasks.storage import describe_task

    own_pass = loaded.layout in ("Hugging Face", "a loader")
    return {
        "format": loaded.layout,
        **(loaded.revision.record() if loaded.revision else {}),
        "config": loaded.config.origin,
        **(_of_own_pass(loaded) if own_pass else _of_config(loaded.model.cfg)),
        **({REAL_INPUT: True} if has_real_input(loaded.model) else {}),
        "parameters": loaded.n_parameters,
        "tokenizer": getattr(loaded.model, "tokenizer", None) is not None,
        "task": None if task is None else describe_task(task)["name"],
        "unused_keys": list(loaded.config.ignored),
    }


def _of_own_pass(loaded: "Loaded") -> Record:
    from mixlens.models.forward.dispatch import backend_for

    try:
        cfg = backend_for(loaded.model).cfg
    except MixlensError as error:
        return {"heads": str(error)}
    sizes = {name: getattr(cfg, name, None) for name in (*_SIZES, *_KINDS)}
    return {name: size for name, size in sizes.items() if size is not None}


def _of_config(cfg: Any) -> Record:
    names = [*_SIZES, *_KINDS, "positional_embedding_type"]
    names += _ROTARY if cfg.positional_embedding_type == "rotary" else ()
    unused = {"d_mlp", "act_fn"} if cfg.attn_only else set()
    unused |= set() if cfg.n_key_value_heads else {"n_key_value_heads"}
    return {name: getattr(cfg, name) for name in names if name not in unused}


def _remarks(notes: Iterable[str], left_out: Iterable[str]) -> Record:
    return {"left_out": list(dict.fromkeys(left_out)), "warnings": list(dict.fromkeys(notes))}


def _of_series(series: "Series") -> Record:
    from mixlens.interp.lift import weights_digest

    model: Record = {}
    notes, left_out = list(series.notes), list(series.left_out)
    problems, errors, first_with = list(series.problems), [], dict[str, int]()
    for step in series.steps[-1:] if series.hub_name else series.steps:
        try:
            loaded = series.read(step)
        except MixlensError as error:
            errors.append(error)
            problems.append(f"step {step}: {error}")
            continue
        notes += loaded.notes
        left_out += loaded.left_out
        described = _of_model(loaded, series.task)
        changed = [k for k in (*_SIZES, *_KINDS) if described.get(k) != model.get(k)]
        if model and changed:
            problems.append(f"step {step}: another {', '.join(changed)} than the step before")
        model = described
        digest = weights_digest(loaded.model) or str(step)
        if (twin := first_with.setdefault(digest, step)) != step:
            problems.append(f"step {step}: same weights as step {twin}")
        del loaded
    if not model:
        raise errors[-1]
    # Only a run of ours records how far it got.
    status = {"status": series.status} if series.record else {}
    during = {"during": list(map(str, series.during))} if series.during else {}
    run = {"steps": series.steps, **status, **during, "problems": problems}
    path = series.hub_name or str(series.path)
    return {"path": path, **model, **run, **_remarks(notes, left_out)}


def _of_sweep(sweep: "Sweep") -> list[Record]:
    from mixlens.models.sweep import folder_name

    records, errors = [], []
    for point in sweep.points:
        try:
            record = _of_series(sweep.series(**point))
        except MixlensError as error:
            errors.append(error)
            record = {"status": f"failed: {error}"}
        records.append({"run": folder_name(point), **record})
    if len(errors) == len(records):
        raise errors[0]
    return records


def _text(record: Record) -> str:
    rows: list[tuple[str, Any]] = []
    for key, value in record.items():
        if key == "steps":
            rows.append((f"steps ({len(value)})", ", ".join(map(str, value))))
        elif key == "unused_keys":
            if value:
                rows.append((key, ", ".join(value)))
        elif isinstance(value, list):
            rows += [("" if i else key, item) for i, item in enumerate(value or ["none"])]
        else:
            rows.append((key, "unknown: give --task" if key == "task" and not value else value))
    width = max(len(key) for key, _ in rows)
    wrapper = textwrap.TextWrapper(  # a path stays whole
        100, subsequent_indent=" " * (width + 2), break_long_words=False, break_on_hyphens=False
    )
    return "\n".join(wrapper.fill(f"{key:<{width}}  {value}") for key, value in rows)
