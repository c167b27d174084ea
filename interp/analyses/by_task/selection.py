"""Choosing a checkpoint of each run, leaving out the runs that failed to learn, and summing up."""

from typing import Annotated, Any, Literal

import numpy as np
import xarray as xr
from annotated_types import Ge, Lt

from mixlens.errors import MixlensError
from mixlens.interp.lifting.declaring import analysis
from mixlens.interp.results.axes import require, seed_axes
from mixlens.interp.results.provenance import provenance, with_provenance

Rule = Literal["id", "ood", "last"]
Threshold = Annotated[float, Ge(0), Lt(1)]
THRESHOLD = 0.8
TRANSFORMER = "transformer"
_RULES = {
    "id": "the latest checkpoint with the best ID validation accuracy",
    "ood": "the latest checkpoint with the best nested OOD test accuracy, which leaks the test",
    "last": "the last checkpoint",
}


@analysis()
def select_runs(
    result: xr.Dataset, *, rule: Rule = "id", threshold: Threshold = THRESHOLD
) -> xr.Dataset:
    """Choose one checkpoint of each run, and mark the runs that learned their training data.

    Args:
        result: a result of `grammar_accuracy`.
        rule: "id" takes the best ID validation accuracy, and of equals the latest. "ood" is the
            paper's: the best nested OOD accuracy, which is then an overestimate. Or "last".
        threshold: a run is `kept` if that checkpoint's ID validation accuracy is above this.

    Returns:
        The result without the dimension `step`, and with `selected_step`, `kept`, and `rule`, a
        sentence that says how they were chosen.

    Example:
        >>> task = ml.DyckMixture(max_brackets=16)
        >>> result = ml.grammar_accuracy(task.generalized(), task, baselines=False, n_sequences=10)
        >>> ml.select_runs(result, threshold=0.5)["kept"].item()
        True
    """
    require(result, "validation", "grammar_accuracy")
    if "kept" in result:
        raise MixlensError("this result is already a selection: give that of grammar_accuracy")
    chosen, how = result, "the given checkpoint"
    if "step" in result.dims:
        merit = {
            "id": result["validation"],
            "ood": result["accuracy"].isel(language=-1, drop=True),
            "last": 0 * result["validation"],
        }[rule]
        order = xr.DataArray(np.arange(len(merit["step"])), dims="step")
        best = (merit == merit.max("step")) * order
        chosen, how = result.isel(step=best.argmax(["step"])["step"]), _RULES[rule]
        step, chosen = chosen["step"].drop_vars("step"), chosen.drop_vars("step")
        chosen = chosen.assign(selected_step=step.where(chosen["validation"].notnull()))
    sentence = f"{how}; runs with an ID validation accuracy of {threshold} or less are left out"
    chosen = chosen.assign(kept=chosen["validation"] > threshold, rule=sentence)
    return with_provenance(chosen, selection={"rule": rule, "threshold": threshold})


@analysis(options_of=select_runs)
def accuracy_table(result: xr.Dataset, **options: Any) -> xr.Dataset:
    """Figures 5 and 10 of the Bayes paper, from a result of `grammar_accuracy`.

    Checkpoints are chosen by `select_runs`. A sweep's axis `noise` becomes a kind of transformer.

    Returns:
        `accuracy[model, <axes>, language]`, the mean over the seeds that are kept, and `spread`,
        their sample standard deviation; `n_kept` and `n_left_out`; `chance`, `compositionality` and
        `rule`. The Bayes models have no seeds, and so no spread.

    Example:
        >>> task = ml.DyckMixture(max_brackets=16)
        >>> result = ml.grammar_accuracy(task.generalized(), task, baselines=False, n_sequences=10)
        >>> ml.accuracy_table(result)["accuracy"].dims
        ('model', 'language')
    """
    runs = select_runs(result, **options)
    runs = runs if seed_axes(runs) else runs.expand_dims(seed=[0])
    seeds, kept = seed_axes(runs), runs["accuracy"].where(runs["kept"])
    count = runs["kept"].sum(seeds)
    present = (
        runs["run_status"] != "missing" if "run_status" in runs else xr.ones_like(runs["kept"])
    )
    variance = ((kept - kept.mean(seeds)) ** 2).sum(seeds) / (count - 1).where(count > 1)
    trained = xr.Dataset({"accuracy": kept.mean(seeds), "spread": variance**0.5, "n_kept": count})
    trained["n_left_out"] = (present & ~runs["kept"]).sum(seeds)
    models = {TRANSFORMER: trained}
    if "noise" in trained.dims:
        noises = trained["noise"].values
        models = {model_name(noise): trained.sel(noise=noise, drop=True) for noise in noises}
    shared = [dim for dim in (*seeds, "noise") if dim in runs.dims]
    if "bayes_accuracy" in runs:
        bayes = runs["bayes_accuracy"].mean(shared)
        for noise, weighting in np.ndindex(bayes.sizes["bayes_noise"], bayes.sizes["weighting"]):
            one = bayes.isel(bayes_noise=noise, weighting=weighting)
            name = model_name(one["bayes_noise"].item(), one["weighting"].item())
            models[name] = one.reset_coords(drop=True).to_dataset(name="accuracy")
    table = xr.concat(list(models.values()), "model", data_vars="all")
    table = table.assign_coords(model=list(models))
    table = table.assign({name: runs[name].mean(shared) for name in ("chance", "compositionality")})
    table = table.assign(rule=runs["rule"].values.flat[0]).transpose("model", ..., "language")
    return with_provenance(table, **provenance(runs) | {"analysis": "accuracy_table"})


def model_name(noise: str, weighting: str | None = None) -> str:
    kind = TRANSFORMER if weighting is None else f"Bayes ({weighting})"
    return kind if noise == "none" else f"{kind}, {noise} noise"
