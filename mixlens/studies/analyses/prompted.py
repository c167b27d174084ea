"""What the analyses on prompts of a set length share."""

import xarray as xr

from mixlens.errors import MixlensError
from mixlens.interp.inputs.options import DRAWS
from mixlens.interp.interventions.knockout import INTACT
from mixlens.interp.interventions.replacements import Ablation
from mixlens.interp.predictors.endpoints import as_lengths, prompts_of
from mixlens.interp.results.timeline import last_checkpoint
from mixlens.models.config import Count, ModelConfig, resolve
from mixlens.studies.analyses.analysis import StudyAnalysis, require_parts
from mixlens.tasks.task import Task

HEADLINE_LENGTH = 100

SIZE = 3.7, 3.3


def headline(result: xr.Dataset, variable: str) -> xr.Dataset:
    """The last checkpoint, at the length nearest to the paper's."""
    result = last_checkpoint(result, variable)
    if "length" in result.dims:
        result = result.sel(length=HEADLINE_LENGTH, method="nearest")
    return result


def intact_of(result: xr.Dataset) -> xr.Dataset:
    return result.sel(part=INTACT) if "part" in result.dims else result


class OnPrompts(StudyAnalysis):
    length: list[int] | int = HEADLINE_LENGTH
    knockouts: list[str] | str | None = None
    ablation: Ablation = "noise"
    draws: Count = DRAWS

    def check(self, task: Task, model: ModelConfig) -> None:
        super().check(task, model)
        require_room(task, model, max(as_lengths(self.length)) + getattr(self, "completion", 0))
        require_parts(self.knockouts, task, model)


def require_room(task: Task, model: ModelConfig, length: int) -> None:
    needed, room = prompts_of(task, 16, length, 0).tokens.shape[1], resolve(model, task).n_ctx
    if needed > (room or 0):
        raise MixlensError(f"a prompt has {needed} tokens, but model.n_ctx is {room}: raise that")
