"""Figure 6 of the Bayes paper: knockouts of each run's best checkpoint, under two ablations."""

from dataclasses import replace
from typing import Any, Final

import xarray as xr

from mixlens.errors import MixlensError
from mixlens.interp.analyses.by_task.grammar_accuracy import grammar_accuracy
from mixlens.interp.analyses.by_task.selection import THRESHOLD, Rule, Threshold, select_runs
from mixlens.interp.analyses.heads.specialization import specialization
from mixlens.interp.inputs.parts import Parts
from mixlens.interp.lifting.declaring import analysis
from mixlens.interp.lifting.lift import Source
from mixlens.interp.results.joining import combine, stack
from mixlens.interp.results.provenance import provenance, with_provenance
from mixlens.models.runs.series import Series
from mixlens.models.runs.sweep import Point, Sweep
from mixlens.tasks.task import Task

ABLATIONS: Final = ("noise", "mean")
_OF_THE_RUN = ("selected_step", "kept", "rule", "run_status")


@analysis(options_of=specialization, without=["ablation", "score", "positions"])
def best_specialization(
    model: Source,
    task: Task | None = None,
    *,
    rule: Rule = "ood",
    threshold: Threshold = THRESHOLD,
    parts: Parts = "indices",
    **options: Any,
) -> xr.Dataset:
    """Knock out the heads of each Dyck run's best checkpoint, with noise and with their means.

    Args:
        rule: how `select_runs` chooses the checkpoint. "ood" is the paper's: the best nested
            accuracy on the OOD prompts.
        threshold: a run is `kept` if that checkpoint's ID validation accuracy is above this.

    Returns:
        The variables of `specialization` with the dimension `ablation` in place of `step`, and the
        `selected_step`, `kept` and `rule` of `select_runs`.
    """
    prompts = {name: options[name] for name in ("n_sequences", "seed")}

    def of_run(run: Any) -> xr.Dataset:
        accuracy = grammar_accuracy(run, task, baselines=False, **prompts)
        chosen = select_runs(accuracy, rule=rule, threshold=threshold)
        if isinstance(run, Series):
            step = int(chosen["selected_step"])
            run = replace(run, _sources={step: run._sources[step]})
        results = {}
        for ablation in ABLATIONS:
            result = specialization(run, task, parts=parts, ablation=ablation, **options)
            result = result.drop_vars(["specialized_from", "status"], errors="ignore")
            results[ablation] = (
                result.squeeze("step", drop=True) if "step" in result.dims else result
            )
        joined = stack(results, "ablation", ABLATIONS)
        joined = joined.assign({name: chosen[name] for name in _OF_THE_RUN if name in chosen})
        settings = provenance(joined)["settings"] | {"ablation": ABLATIONS}
        return with_provenance(joined, analysis="best_specialization", settings=settings)

    def at(sweep: Sweep, point: Point) -> xr.Dataset | MixlensError:
        try:
            return of_run(sweep.series(**point))
        except MixlensError as error:
            return error

    if isinstance(model, Sweep):
        return combine(model.points, [at(model, point) for point in model.points])
    return of_run(model)
