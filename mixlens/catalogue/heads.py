"""Summaries of what heads do and attend to, and of probes."""

from collections.abc import Mapping

import pandas as pd
import xarray as xr

from mixlens.catalogue.entry import Tables
from mixlens.catalogue.sentences import (
    estimate,
    largest,
    number,
    of_each_run,
    setting,
)
from mixlens.catalogue.summary import Summary
from mixlens.interp.axes import first_seed, in_space, last_checkpoint, run_axes
from mixlens.interp.tables import further_tables, table

_OF_DECOMPOSITION = ["ood_kl", "predicted_ood_kl", "weight", "explained"]


def knockout_summary(result: xr.Dataset) -> Summary:
    def clause(run: xr.Dataset) -> str:
        return f"{largest(run, 'effect')}, from {number(run['baseline'].item())} when intact"

    metric, ablation = setting(result, "metric", "the metric"), setting(result, "ablation", "an")
    heading = f"The largest changes in {metric} under {ablation} ablation"
    text = of_each_run(result, "effect", heading, clause)
    return Summary(text, _finest_effects(result))


def _finest_effects(result: xr.Dataset) -> pd.DataFrame:
    hidden = ["baseline_low", "baseline_high"]
    finest = ["effect_by_ablated_position", "effect_by_position", "effect_by_group", "effect"]
    shown = next(name for name in finest if name in result)
    if shown != "effect":
        result = result[[f"{shown}{end}" for end in ("", "_low", "_high")]]
    return table(result.drop_vars(hidden, errors="ignore"), shown)


def patch_summary(result: xr.Dataset) -> Summary:
    heading = f"The largest changes in {setting(result, 'metric', 'the metric')} from patching"
    text = of_each_run(result, "effect", heading, lambda run: largest(run, "effect"))
    return Summary(text, table(result, "effect"))


def logit_attribution_summary(result: xr.Dataset) -> Summary:
    def clause(run: xr.Dataset) -> str:
        return f"{largest(run, 'attribution')}, of a total of {number(run['total'].item(), '+')}"

    heading = "The heads with the largest direct effect on the logit difference"
    text = of_each_run(result, "attribution", heading, clause)
    return Summary(text, table(result, "attribution"))


def pattern_summary(result: xr.Dataset) -> Summary:
    def clause(run: xr.Dataset) -> str:
        scores = {name: run["score"].sel(pattern=name) for name in run["pattern"].values}
        best = {name: score.to_series().dropna().nlargest(1) for name, score in scores.items()}
        return ", ".join(
            f"{name}: head {layer}.{head} ({score:.2f})"
            for name, top in best.items()
            for (layer, head), score in top.items()
        )

    heading = "The head with the highest score for each pattern, where 0 is chance and 1 the most"
    text = of_each_run(result, "score", heading, clause)
    own = result.drop_vars(_OF_DECOMPOSITION, errors="ignore")
    return Summary(text, table(own, "score"))


def with_decomposition(result: xr.Dataset, others: Mapping[str, xr.Dataset]) -> xr.Dataset:
    fit = in_space(others["decomposition"], None)
    return result.merge(fit[_OF_DECOMPOSITION], join="left")


def attention_summary(result: xr.Dataset) -> Summary:
    """Each head's mean attention to the previous token, the current one and the first."""
    last = last_checkpoint(result, "attention")
    maps = last["attention"].sel(query=last["query"] > 1)  # before that, the three coincide
    keys = {"previous_token": maps["query"] - 1, "current_token": maps["query"], "first_token": 0}
    shares = {
        name: maps.where(maps["key"] == key).sum("key", min_count=1).mean("query")
        for name, key in keys.items()
    }
    text = f"The attention of each head on the first {result.sizes['query']} tokens of one prompt."
    return Summary(text, table(xr.Dataset(shares), "previous_token"))


def attention_tables(result: xr.Dataset) -> Tables:
    run = last_checkpoint(middle_run(result), "attention") if run_axes(result) else result
    run = run.drop_vars(["warnings", "status", "run_status"], errors="ignore")
    yield "", table(run, "attention")
    yield from further_tables(result, "attention")


def middle_run(result: xr.Dataset) -> xr.Dataset:
    """The figure and the table show one run; the result has all."""
    result, runs = first_seed(result)
    return result.isel({axis: [(result.sizes[axis] - 1) // 2] for axis in runs})


def probe_summary(result: xr.Dataset) -> Summary:
    name = "accuracy" if "accuracy" in result else "r2"

    def clause(run: xr.Dataset) -> str:
        best = run.sel(depth=run[name].idxmax("depth").item())
        return (
            f"{estimate(best, name)} at depth {best['depth'].item()}, against "
            f"{number(best[f'{name}_control'].item())} with shuffled targets"
        )

    heading = f"The best held-out {'R²' if name == 'r2' else name} of a linear probe"
    text = of_each_run(result, name, heading, clause)
    return Summary(text, table(result, "r2"))
