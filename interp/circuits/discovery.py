"""How faithful a circuit is, and finding one that is."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import xarray as xr

from mixlens.interp.circuits.chance import baseline_warnings, faithfulness_over_chance, raw_scores
from mixlens.interp.circuits.circuit import Circuit, require_circuit
from mixlens.interp.circuits.distance import distance_variables
from mixlens.interp.circuits.search import Discovered, Method
from mixlens.interp.circuits.trial import Trial
from mixlens.interp.inputs.batches import Data, tokenised
from mixlens.interp.interventions.prompts import AblationOptions
from mixlens.interp.lifting.declaring import analysis
from mixlens.interp.lifting.lift import Analysis, Source, lift
from mixlens.interp.results.provenance import make_result
from mixlens.interp.stats.bootstrap import LEVEL
from mixlens.signatures import Count, Fraction, descriptions, documented
from mixlens.tasks.task import Task

_QUANTILES = [0.05, 0.25, 0.5, 0.75, 0.95]
_ADVICE = "read faithfulness_over_chance and the raw scores instead"


def _measured(trial: Trial, circuit: Circuit) -> dict[str, Any]:
    scores, floor, alpha = trial.alone(circuit), trial.empty.score, 1 - LEVEL
    variables = {"circuit": str(circuit), "ablation": trial.prompts.options.ablation}
    variables |= trial.faithfulness(scores.score)(alpha).variables("faithfulness")
    over_chance = faithfulness_over_chance(trial, scores.score)
    variables |= over_chance(alpha).variables("faithfulness_over_chance")
    variables |= raw_scores(trial, scores, alpha) | trial.mean(scores.kl)(alpha).variables("kl")
    with np.errstate(invalid="ignore", divide="ignore"):
        each = (scores.score - floor) / (trial.intact.score - floor)
    each = each[np.isfinite(each)]
    spread = np.quantile(each, _QUANTILES) if len(each) else np.full(len(_QUANTILES), np.nan)
    return variables | {"faithfulness_spread": ("quantile", spread)}


@analysis(options_of=AblationOptions)
def faithfulness(
    circuit: Circuit | str | Iterable[Any], model: Source, data: Data | None = None, **options: Any
) -> xr.Dataset:
    """How much of the model's score a circuit keeps when all else is ablated.

    faithfulness = (circuit − empty circuit) / (model − empty circuit), each a mean of the metric.
    The metric is by default "kl", and with `answers` "logit_diff". An empty circuit that is worse
    than chance, which is uniform predictions, inflates this ratio, and the result then warns. That
    leaves out counterfactuals that flip the answer, which are meant to be worse.

    Args:
        circuit: a `Circuit` or its text, such as "0.1 1.2 mlp1" or "0.1->1.2.k 1.2@-1". If it
            names the embedding, the empty circuit has the embedding ablated too.

    Returns:
        `faithfulness`; `faithfulness_spread[quantile]`, of the same ratio for single prompts;
        `faithfulness_over_chance`, the ratio from the better of the empty circuit and chance; the
        raw `score` of the circuit, `model_score`, `empty_score` and `chance_score`; `kl` from the
        model; `circuit` and `ablation`.

    Example:
        >>> model, task = ml.circuits.induction_model(), ml.MarkovMixture(n_states=4, length=24)
        >>> result = ml.circuits.faithfulness("0.0 1.0 mlp1", model, task, n_sequences=16)
        >>> round(result["faithfulness"].item(), 2)
        1.0
    """
    require_circuit(circuit)
    setup, data = AblationOptions(**options).tokenised(model), tokenised(data, model)

    def prepare(own: Task | None) -> Analysis:
        prompts = setup.prompts(data, own, "kl")

        def analyse(predictor: Any) -> xr.Dataset:
            named = Circuit(circuit, model=predictor)
            trial = Trial(predictor, prompts)._with_embedding(named.ablates_embedding)
            variables, coords = _measured(trial, named), {"quantile": _QUANTILES}
            record = prompts.settings | {"circuit": str(named)}
            notes = trial.experiment.replacements.warnings() + baseline_warnings(trial, _ADVICE)
            return make_result("faithfulness", variables, coords, settings=record, warnings=notes)

        return analyse

    return lift(model, prepare)


@analysis(options_of=AblationOptions)
@documented(descriptions(Discovered))
def discover(
    model: Source,
    data: Data | None = None,
    *,
    edges: bool = False,
    by_position: bool | Sequence[str | int] = False,
    embedding: bool = False,
    tolerance: Fraction = Discovered.tolerance,
    method: Method = "auto",
    steps: Count = Discovered.steps,
    budget: Count = Discovered.budget,
    **options: Any,
) -> xr.Dataset:
    """Find a small circuit whose faithfulness is within `tolerance` of 1.

    Where the empty circuit is worse than chance, the search goes by `faithfulness_over_chance`,
    unless that is the design of counterfactuals, as in `check`.
    The search and the reported numbers use separate data: two samples of a task, or two halves of
    given prompts. The metric is by default "kl", and with `answers` "logit_diff".

    Returns:
        All that `faithfulness` does, for the best `circuit`; `circuit_size`; the `method` used; the
        curve `faithfulness_by_size[size]`; and after ranking by gradients `attribution[element]`.
        A ranking of edges also gets its `circuit_model_distance` and `faithfulness_by_fraction`,
        which the function of that name explains. They are the MIB benchmark's with `embedding`,
        counterfactual ablation and `answers`.

    Example:
        >>> model, task = ml.circuits.induction_model(), ml.MarkovMixture(n_states=4, length=24)
        >>> ml.circuits.discover(model, task, n_sequences=16)["method"].item()
        'exhaustive'
    """
    search = Discovered(
        edges=edges,
        by_position=by_position,
        embedding=embedding,
        tolerance=tolerance,
        method=method,
        steps=steps,
        budget=budget,
    )
    setup, data = AblationOptions(**options).tokenised(model), tokenised(data, model)

    def prepare(own: Task | None) -> Analysis:
        seen, held_out = setup.separate(data, own, "kl")
        settings = held_out.settings

        def analyse(predictor: Any) -> xr.Dataset:
            best = search.search(Trial(predictor, seen))
            trial = Trial(predictor, held_out)._with_embedding(embedding)
            curve = trial.faithfulness(trial.run(map(trial.all_but, best.by_size)).score)
            variables = _measured(trial, best.circuit)
            variables |= curve(1 - LEVEL).variables("faithfulness_by_size", ["size"])
            variables |= {"circuit_size": len(best.circuit), "method": best.method}
            coords: dict[str, Any] = {"size": list(map(len, best.by_size)), "quantile": _QUANTILES}
            if best.attribution:
                variables["attribution"] = "element", list(best.attribution.values())
                coords["element"] = list(map(str, best.attribution))
                variables |= distance_variables(trial, best.attribution) if edges else {}
            notes = best.warnings + trial.experiment.replacements.warnings()
            notes += baseline_warnings(trial, _ADVICE)
            return make_result("discover", variables, coords, settings=settings, warnings=notes)

        return analyse

    return lift(model, prepare)
