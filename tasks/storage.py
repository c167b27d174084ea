"""The list of built-in tasks, and a task as a file: its kind and its data.

A user's class is stored as a label, never as code.
"""

import hashlib
import inspect
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeGuard

from mixlens.errors import MixlensError
from mixlens.files import check_format, read_table, write_json
from mixlens.tasks.coins import CoinMixture
from mixlens.tasks.dyck.mixture import DyckMixture
from mixlens.tasks.hidden_markov import HiddenMarkovMixture
from mixlens.tasks.markov import MarkovMixture
from mixlens.tasks.mixture import BuiltInMixture, Mixture
from mixlens.tasks.regression import RegressionMixture
from mixlens.tasks.sampling import rows_that_fit
from mixlens.tasks.task import Task
from mixlens.tasks.urns import UrnMixture

FORMAT_VERSION = 1
_PROMPT = 32
BUILT_IN: dict[str, type[BuiltInMixture]] = {
    cls.kind: cls
    for cls in (
        MarkovMixture,
        CoinMixture,
        DyckMixture,
        HiddenMarkovMixture,
        RegressionMixture,
        UrnMixture,
    )
}
"""The built-in tasks by kind. An entry here makes a task known to files, studies and reports."""


def is_built_in(task: object) -> TypeGuard[BuiltInMixture]:
    return type(task) in BUILT_IN.values()


def built_in_named(class_name: str) -> type[BuiltInMixture] | None:
    return next((cls for cls in BUILT_IN.values() if cls.__name__ == class_name), None)


def task_terms() -> dict[str, str]:
    """The built-in tasks' definitions of their own words."""
    return {term: meaning for cls in BUILT_IN.values() for term, meaning in cls.terms.items()}


def counted_components() -> dict[str, str]:
    """The arguments that count a built-in task's components, as `{"n_chains": "chain", …}`."""
    return {
        name: cls.component_noun
        for cls in BUILT_IN.values()
        if (name := f"n_{cls.component_noun}s") in inspect.signature(cls).parameters
    }


def _record(task: Task) -> dict[str, Any]:
    if is_built_in(task):
        return {"kind": task.kind, "data": task.to_dict()}
    # All that can be known of a user's task from outside is what it generates.
    batch = task.sample(64, seed=0)
    arrays = [batch.tokens, batch.targets, batch.truth]
    if isinstance(task, UrnMixture) or (
        isinstance(task, Mixture) and not isinstance(task.components, Mapping)
    ):
        # Those sequences miss most of a large pool, so each component also reads one prompt.
        width = min(_PROMPT, rows_that_fit(batch.tokens.device, len(task.prior) * task.d_vocab))
        arrays += [task.prior, task.component_log_probs(batch.tokens[:1, :width])]
    sample = b"".join(array.numpy().tobytes() for array in arrays if array is not None)
    digest = hashlib.sha256(sample).hexdigest()
    return {"kind": "custom", "label": type(task).__qualname__, "sample": digest}


def task_digest(task: Task) -> str:
    return _digest(_record(task))


def _digest(record: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()[:16]


def stored_digest(path: Path) -> str:
    """The `task_digest` of the task that `save_task` wrote to this file."""
    return _digest({k: v for k, v in read_table(path).items() if k != "format_version"})


def describe_task(task: Task) -> dict[str, str]:
    """What a result records of its task."""
    name = repr(task) if is_built_in(task) else type(task).__qualname__
    return {"name": name, "digest": task_digest(task)}


def save_task(task: Task, path: Path) -> None:
    write_json(path, {"format_version": FORMAT_VERSION, **_record(task)}, indent=None)


def load_task(path: Path) -> Task | None:
    """The stored task, or None where it is a user's own class."""
    record = read_table(path)
    check_format(path, record.get("format_version"), FORMAT_VERSION)
    if record.get("kind") == "custom":
        return None
    try:
        task: Task = BUILT_IN[record["kind"]].from_dict(record["data"])
    except (KeyError, TypeError, MixlensError) as error:
        raise MixlensError(f"{path} is not a task as mixlens stores it: {error}") from error
    return task
