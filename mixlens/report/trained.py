"""What was trained, in words, from the provenance of a folder's results."""

import json
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

import xarray as xr

from mixlens.interp.axes import run_axes
from mixlens.interp.results import provenance
from mixlens.models.during import interventions
from mixlens.models.loading.hub import is_hub_name
from mixlens.models.run_folder import with_defaults
from mixlens.report.wording import listed, setting_text
from mixlens.tasks.storage import built_in_named

Record = Mapping[str, Any]

_OPTIMISERS = {"adamw": "AdamW", "muon": "Muon"}
_TARGETS = {"exact": "the exact Bayes prediction", "sampled": "the sampled continuation"}


def what_was_trained(results: Mapping[str, xr.Dataset], study: Record) -> dict[str, str]:
    """Sentences under headings, from the result that covers the most checkpoints."""
    result = max(
        results.values(), key=lambda r: (not _compared(r), len(_records(r)), r.sizes.get("step", 0))
    )
    sources = sources_of(result)
    runs = [source["run"] for source in sources if source.get("run")]
    tasks = _tasks(result) or {
        k: v for r in results.values() if study for k, v in _tasks(r).items()
    }
    kinds = {name.partition("(")[0] for name in tasks.values()}
    known = built_in_named(min(kinds)) if len(kinds) == 1 else None
    # A command may analyse a model on another task than it was trained on.
    trained_on_it = study or set(tasks) <= {run.get("task", {}).get("digest") for run in runs}
    task = "Task" if trained_on_it else "Analysed on"
    settings = _task_settings(study) if len(kinds) < 2 else ""
    edits = dict.fromkeys(edit for source in sources for edit in source.get("interventions", ()))
    others = [f"“{name}”" for name, r in results.items() if not models_of(r) <= models_of(result)]
    rows = {
        task: known.about if known else "",
        "Task settings" if trained_on_it or known else task: settings
        or "; ".join(dict.fromkeys(tasks.values())),
        "Model": _model(runs) if runs else _outside_model(sources),
        "Training": _training(runs) if runs else "",
        "Analysed under": "; ".join(edits),
        "Runs": _runs(result),
        "Other sources": f"Another file or folder gave {listed(others)}." if others else "",
        "Papers": "; ".join(known.papers) if known and study else "",
    }
    return {name: text for name, text in rows.items() if text}


def _compared(result: xr.Dataset) -> Record | None:
    """Of a comparison, the provenance of the result that it compared."""
    record: Record | None = (provenance(result).get("source") or {}).get("result")
    return record


def _records(result: xr.Dataset) -> list[Record]:
    """The provenance of each run."""
    record = _compared(result) or provenance(result)
    return list((record.get("source") or {}).get("runs", {}).values()) or [record]


def sources_of(result: xr.Dataset) -> list[Record]:
    """What the provenance says of each model or run."""
    return [record.get("source") or {} for record in _records(result)]


def models_of(result: xr.Dataset) -> set[str]:
    """The key of each model or run behind a result."""
    return set(map(model_key, sources_of(result))) - {""}


def model_key(source: Record) -> str:
    """What tells a model or a run from others, wherever its files lie."""
    if source.get("run"):
        return json.dumps(with_defaults(source["run"]), sort_keys=True)
    digest = source.get("last", source).get("weights_digest")
    name = source.get("path") or source.get("predictor") or ""
    return str(digest or (name if is_hub_name(name) else PurePath(name).name))


def _tasks(result: xr.Dataset) -> dict[str, str]:
    """The names of the tasks that were analysed, by digest."""
    settings = [record.get("settings", {}) for record in _records(result)]
    holders = [
        each for own in settings for each in (own, own.get("data")) if isinstance(each, dict)
    ]
    tasks = [task for each in holders if isinstance(task := each.get("task"), dict)]
    return {task["digest"]: task["name"] for task in tasks if {"digest", "name"} <= task.keys()}


def _task_settings(study: Record) -> str:
    """A study's `[task]`, and what the named conditions of its sweep set instead."""
    shared = {key: value for key, value in study.get("task", {}).items() if key != "kind"}
    fields, exceptions = shared.keys() - {"seed"}, []  # a bare seed is that of training
    for axis, conditions in study.get("sweep", {}).items():
        if not isinstance(conditions, dict):
            continue
        changes = {
            name: table.get("task", {})
            | {
                key.removeprefix("task."): value
                for key, value in table.items()
                if key.startswith("task.") or key in fields
            }
            for name, table in conditions.items()
        }
        shared = {k: v for k, v in shared.items() if not all(k in c for c in changes.values())}
        exceptions += [f"With {axis} = {n}, {setting_text(c)}" for n, c in changes.items() if c]
    return ". ".join([setting_text(shared), *exceptions] if shared else exceptions)


def _either(runs: Sequence[Record], table: str, key: str, names: Any = None) -> str:
    """A setting's values over the runs."""
    values = dict.fromkeys(str(run.get(table, {}).get(key)) for run in runs)
    return listed(((names or {}).get(value, value) for value in values), "or")


def _model(runs: Sequence[Record]) -> str:
    layers, width, heads = (_either(runs, "model", k) for k in ("n_layers", "d_model", "n_heads"))
    positions = _either(runs, "model", "positional_embedding_type", {"standard": "learned"})
    with_mlp = [run for run in runs if not run.get("model", {}).get("attn_only")]
    mlp = [f"an MLP of width {_either(with_mlp, 'model', 'd_mlp')}"] if with_mlp else []
    if len(with_mlp) < len(runs):
        mlp.append("no MLP")
    depth = "1 layer, which has" if layers == "1" else f"{layers} layers, each with"
    return (
        f"A transformer of width {width} with {depth} {heads} attention "
        f"head{'s' * (heads != '1')} and {' or '.join(mlp)}. Positions: {positions}."
    )


def _outside_model(sources: Sequence[Record]) -> str:
    names = dict.fromkeys(filter(None, (s.get("predictor") or s.get("path") for s in sources)))
    return f"{listed(names or ['Checkpoints'])}, whose training isn't recorded here."


def _training(runs: Sequence[Record]) -> str:
    def which(count: int) -> str:
        return f" in {count} of {len(runs)} runs" if count < len(runs) else ""

    recipes = [run.get("train", {}) for run in runs]
    sentences = [
        f"The optimiser {_either(runs, 'train', 'optimizer', _OPTIMISERS)}, on batches of "
        f"{_either(runs, 'train', 'batch_size')} sequences, with "
        f"{_either(runs, 'train', 'targets', _TARGETS)} as the target."
    ]
    if given := sum("init" in recipe for recipe in recipes):
        sentences.append(f"It began from given weights{which(given)}.")
    during = [str(each) for recipe in recipes for each in interventions(recipe.get("during"))]
    if during:
        changes = (each + which(during.count(each)) for each in dict.fromkeys(during))
        sentences.append(f"It included {listed(changes)}.")
    return " ".join(sentences)


def _runs(result: xr.Dataset) -> str:
    if record := _compared(result):  # whose own axes lack the seeds and the baseline
        return (
            f"{len(_records(result))}, in a sweep over {listed(record.get('axes') or ['steps'])}."
        )
    states = result["run_status"].values.ravel().tolist() if "run_status" in result else []
    states = [state for state in states if state not in ("missing", "")]
    sentences = []
    if axes := run_axes(result, seeds=None):
        values = "; ".join(f"{axis} = {listed(result[axis].values.tolist())}" for axis in axes)
        sentences.append(f"{len(states) or len(_records(result))}, with {values}.")
    if "step" in result.dims:
        sentences.append(f"Checkpoints were analysed up to step {result['step'].max().item():,}.")
    if stopped := sum(state != "finished" for state in states):
        sentences.append(f"{f'{stopped} of the runs' if axes else 'The run'} didn't finish.")
    return " ".join(sentences)
