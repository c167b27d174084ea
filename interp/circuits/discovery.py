"""How faithful a circuit is, and finding one that is."""

from collections.abc import Iterable
from typing import Annotated, Any

import numpy as np
import xarray as xr
from annotated_types import Gt, Lt

from mixlens.interp.circuits.circuit import Circuit
from mixlens.interp.circuits.prompts import Setup
from mixlens.interp.circuits.search import Discovered, Method
from mixlens.interp.circuits.trial import Trial
from mixlens.interp.inputs.batches import Data, tokenised
from mixlens.interp.inputs.options import Count
from mixlens.interp.lifting.declaring import analysis
from mixlens.interp.lifting.lift import Analysis, Source, lift
from mixlens.interp.results.provenance import make_result
from mixlens.interp.stats.bootstrap import LEVEL
from mixlens.tasks.task import Task

_QUANTILES = [0.05, 0.25, 0.5, 0.75, 0.95]


def _measured(trial: Trial, circuit: Circuit) -> dict[str, Any]:
    scores, floor, alpha = trial.alone(circuit), trial.empty.score, 1 - LEVEL
    variables = {"circuit": str(circuit), "ablation": trial.prompts.setup.ablation}
    variables |= trial.faithfulness(scores.score)(alpha).variables("faithfulness")
    means = {"score": scores.score, "model_score": trial.intact.score, "empty_score": floor}
    for name, values in (means | {"kl": scores.kl}).items():
        variables |= trial.mean(values)(alpha).variables(name)
    with np.errstate(invalid="ignore", divide="ignore"):
        each = (scores.score - floor) / (trial.intact.score - floor)
    each = each[np.isfinite(each)]
    spread = np.quantile(each, _QUANTILES) if len(each) else np.full(len(_QUANTILES), np.nan)
    return variables | {"faithfulness_spread": ("quantile", spread)}


@analysis(options_of=Setup)
def faithfulness(
    circuit: Circuit | str | Iterable[Any], model: Source, data: Data | None = None, **options: Any
) -> xr.Dataset:
    """How much of the model's score a circuit keeps when all else is ablated.

    faithfulness = (circuit − empty circuit) / (model − empty circuit), each a mean of the metric.

    Args:
        options: those of `check`. The metric is by default "kl", and with `answers` "logit_diff".

    Returns:
        `faithfulness`; `faithfulness_spread[quantile]`, of the same ratio for single prompts;
        `score`, `model_score` and `empty_score`; `kl` from the model; `circuit` and `ablation`.
    """
    setup, data = Setup.of(model, options), tokenised(data, model)

    def prepare(own: Task | None) -> Analysis:
        prompts = setup.prompts(data, own, "kl")

        def analyse(predictor: Any) -> xr.Dataset:
            trial, named = Trial(predictor, prompts), Circuit(circuit, model=predictor)
            return make_result(
                "faithfulness",
                _measured(trial, named),
                {"quantile": _QUANTILES},
                settings=prompts.settings | {"circuit": str(named)},
                warnings=trial.replacements.warnings(),
            )

        return analyse

    return lift(model, prepare)


@analysis(options_of=Setup)
def discover(
    model: Source,
    data: Data | None = None,
    *,
    edges: bool = False,
    tolerance: Annotated[float, Gt(0), Lt(1)] = Discovered.tolerance,
    method: Method = "auto",
    steps: Count = Discovered.steps,
    budget: Count = Discovered.budget,
    **options: Any,
) -> xr.Dataset:
    """Find a small circuit whose faithfulness is within `tolerance` of 1.

    The search and the reported numbers use separate data: two samples of a task, or two halves of
    given prompts. `Discovered` explains the search's options, and `faithfulness` the others.

    Returns:
        All that `faithfulness` does, for the `circuit` found; `circuit_size`; the `method` used; the
        curve `faithfulness_by_size[size]`; and after ranking by gradients `attribution[element]`.
    """
    search = Discovered(edges=edges, tolerance=tolerance, method=method, steps=steps, budget=budget)
    setup, data = Setup.of(model, options), tokenised(data, model)

    def prepare(own: Task | None) -> Analysis:
        seen, held_out = setup.separate(data, own, "kl")
        settings = held_out.settings

        def analyse(predictor: Any) -> xr.Dataset:
            found, trial = search.search(Trial(predictor, seen)), Trial(predictor, held_out)
            curve = trial.faithfulness(trial.run(map(trial.all_but, found.by_size)).score)
            variables = _measured(trial, found.circuit)
            variables |= curve(1 - LEVEL).variables("faithfulness_by_size", ["size"])
            variables |= {"circuit_size": len(found.circuit), "method": found.method}
            coords: dict[str, Any] = {"size": list(map(len, found.by_size)), "quantile": _QUANTILES}
            if found.attribution:
                variables["attribution"] = "element", list(found.attribution.values())
                coords["element"] = list(map(str, found.attribution))
            notes = found.warnings + trial.replacements.warnings()
            return make_result("discover", variables, coords, settings=settings, warnings=notes)

        return analyse

    return lift(model, prepare)
