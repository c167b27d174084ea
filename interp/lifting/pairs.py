"""Analyses of two models: each checkpoint in turn, and a partner that stays the same."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import xarray as xr

from mixlens.errors import MixlensError
from mixlens.interp.lifting.computing import on_device
from mixlens.interp.lifting.lift import Analysis, NeedsRun, of_training, weights_digest
from mixlens.interp.lifting.notes import collecting, with_notes
from mixlens.interp.predictors.calling import Caller
from mixlens.interp.results.provenance import provenance, with_provenance
from mixlens.models.loading.origin import origin_of
from mixlens.models.runs.series import Series
from mixlens.paths import without_folders
from mixlens.tasks.task import Task


class Partner(NamedTuple):
    """A given model; or that of a run's `step`, to which `edit` applies the run's interventions."""

    model: Any
    step: int | None = None
    edit: Callable[[Any], Any] = lambda model: model


@dataclass(frozen=True)
class Paired(NeedsRun):
    """For `lift`: an analysis that takes a model and its partner.

    Attributes:
        option: the name of the option that chose the partner, under which the result records it.
        partner: a model, a step of the run that is analysed, or None for the run's last.
    """

    prepare: Callable[[Task | None], Callable[[Any, Partner], xr.Dataset]]
    option: str
    partner: Any
    weights_only: bool = False

    def in_run(self, series: Series, device: str | None) -> tuple["Paired", str | None]:
        if callable(self.partner):
            return self, weights_digest(Caller(self.partner).model)
        step = series.steps[-1] if self.partner is None else int(self.partner)
        with collecting():  # the result repeats the warnings of loading
            model = on_device(replace(series, _applied=()).load(step), device)
        return replace(self, partner=Partner(model, step, series._edited)), weights_digest(model)

    def __call__(self, own: Task | None) -> Analysis:
        analyse = self.prepare(own)
        partner = self.partner if isinstance(self.partner, Partner) else Partner(self.partner)

        def with_partner(model: Any) -> xr.Dataset:
            if not callable(partner.model):
                raise MixlensError(
                    f"a single model has no other checkpoints: give a run, or a model as {self.option}"
                )
            transformer, result = Caller(partner.model).backend.model, analyse(model, partner)
            origin = origin_of(transformer)
            record = {"step": partner.step, "weights_digest": weights_digest(transformer)}
            record |= of_training(origin)
            if partner.model is not transformer:
                record["predictor"] = without_folders(f"{partner.model!r:.2000}")
            settings = provenance(result)["settings"] | {self.option: record}
            return with_notes(with_provenance(result, settings=settings), origin.notes)

        return with_partner
