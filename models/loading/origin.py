"""What a loaded model remembers of its reading, so that every result from it can repeat that."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from mixlens.models.during import Intervention
from mixlens.tasks.task import Task

_ATTRIBUTE = "_mixlens_origin"


@dataclass(frozen=True)
class Origin:
    """`notes` are the warnings of its reading. `task` describes what the model was trained on.

    `grafts` describe the weights that it took from other models, in order.
    `active` are the clamps and knockouts under which it was trained, which analyses switch on.
    `released` are those that the user asked to leave off.
    `revision` names the repository, the revision and the commit of a model from the hub.
    `own_task` is the task that analyses use unless they are given one. Only commands set it.
    """

    notes: tuple[str, ...] = ()
    task: Mapping[str, str] | None = None
    active: tuple[Intervention, ...] = ()
    released: tuple[Intervention, ...] = ()
    grafts: tuple[Mapping[str, str | None], ...] = ()
    revision: Mapping[str, str] | None = None
    own_task: Task | None = None


def remember(model: object, origin: Origin) -> None:
    """Keep the origin on the model, which takes it along when it is copied or sent to a worker."""
    if isinstance(model, torch.nn.Module):
        vars(model)[_ATTRIBUTE] = origin


def origin_of(predictor: object) -> Origin:
    """The origin of a model, or of the model inside a knockout or a circuit."""
    for model in (predictor, getattr(predictor, "model", None)):
        if isinstance(origin := getattr(model, _ATTRIBUTE, None), Origin):
            return origin
    return Origin()


def other_task_notes(
    trained: Mapping[str, str] | None, used: Mapping[str, str] | None
) -> tuple[str, ...]:
    """A note if these two results of `describe_task` are of different tasks."""
    if trained is None or used is None or trained["digest"] == used["digest"]:
        return ()
    given, own = (f"{task['name']} (digest {task['digest']})" for task in (used, trained))
    return (
        f"this uses the given task, {given}, although the model was trained on {own}: "
        "leave the task out to use the run's own",
    )
