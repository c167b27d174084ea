"""Summaries of what heads do and attend to, and of probes."""

from collections.abc import Mapping
from typing import Annotated

import pandas as pd
import xarray as xr
from annotated_types import Ge

from mixlens.catalogue.entry import Tables
from mixlens.catalogue.sentences import (
    estimate,
    largest,
    number,
    of_each_run,
    setting,
)
from mixlens.catalogue.summary import Summary
from mixlens.interp.analyses.knockouts import TOLERANCE, ByPosition, ablate, by_head
from mixlens.interp.axes import first_seed, in_space
from mixlens.interp.declaring import analysis
from mixlens.interp.inputs.batches import Data, Tokens
from mixlens.interp.inputs.options import (
    DRAWS,
    N_SEQUENCES,
    Counterfactual,
    Draws,
    Seed,
    Sequences,
    Token,
)
from mixlens.interp.inputs.parts import Parts
from mixlens.interp.inputs.positions import Positions
from mixlens.interp.interventions.replacements import Ablation
from mixlens.interp.lift import Source
from mixlens.interp.scoring import Metric
from mixlens.interp.tables import further_tables, table
from mixlens.signatures import Count

_OF_DECOMPOSITION = ["ood_kl", "predicted_ood_kl", "weight", "explained"]


@analysis()
def heads_or_parts(
    model: Source,
    data: Data | None = None,
    *,
    parts: Parts | None = None,
    at: Positions = None,
    by_position: ByPosition | None = None,
    groups: Tokens | None = None,
    tolerance: Annotated[float, Ge(0)] = TOLERANCE,
    ablation: Ablation = "mean",
    metric: Metric | None = None,
    positions: Positions = None,
    labels: Tokens | None = None,
    answers: Tokens | None = None,
    reference: Data | Counterfactual | None = None,
    pad_token: Token | None = None,
    bos: bool | None = None,
    batch_size: Count | None = None,
    draws: Draws = DRAWS,
    n_sequences: Sequences = N_SEQUENCES,
    seed: Seed = 0,
) -> xr.Dataset:
    """Knock out each head, or the given parts, and report how the metric changes.

    Args:
        model: a model, or a `Series` or a `Sweep` of them.
        data: a task to sample, or prompts as tokens or text. By default a run's own task.
        parts: the sets to knock out in turn, such as "0.1 mlp1", "*.3", "all but 0.1" or "0.1@9:13",
            or a family: "heads", "mlps", "all", "layers", "indices", "all-but-one" or "pairs".
        at: the positions at which the knockout acts, written as `positions` are. By default all.
        by_position: also give the effect on each "scored" position, or that of a knockout at each
            single "ablated" position, or "both".
        groups: a label for each prompt, to give the effects within each group too.
        tolerance: the harm, in the metric's units, that a part must be sure to do to be `necessary`.
        ablation: what replaces a part's output: its "mean" over the reference, its output on another
            sequence ("resample") or on the "counterfactual", "matched_noise", N(0, 1) "noise" or "zero".
        metric: "loss", "kl" from the intact model, "kl_truth", "accuracy", "logit_diff" or
            "prob_diff". By default "loss", and with `answers` "logit_diff".
        positions: the positions that are scored, such as "9:13", -1 or "50%:". By default all, and
            for "logit_diff" the last.
        labels: targets in place of the next tokens, with -100 for none.
        answers: the pair (right, wrong) for "logit_diff" and "prob_diff", or a pair for each prompt.
        reference: the data that means and resampled outputs come from; by default `data`. For
            counterfactual ablation, a prompt for each prompt, or "component" or "shuffled".
        pad_token: a token that is padding, or -1 for none. By default the tokenizer's own.
        bos: whether text gets the tokenizer's start token. By default as the tokenizer does.
        batch_size: prompts in one forward pass; by default as many as suit the memory.
        draws: how many draws of noise or of resampled outputs are averaged.
        n_sequences: how many sequences to sample from a task.
        seed: seeds the sample, any noise, and the resampling behind the intervals.
    """
    result = ablate(
        model,
        data,
        "heads" if parts is None else parts,
        at=at,
        by_position=by_position,
        groups=groups,
        tolerance=tolerance,
        ablation=ablation,
        metric=metric,
        positions=positions,
        labels=labels,
        answers=answers,
        reference=reference,
        pad_token=pad_token,
        bos=bos,
        batch_size=batch_size,
        draws=draws,
        n_sequences=n_sequences,
        seed=seed,
    )
    return by_head(result) if parts is None else result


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


def attention_tables(result: xr.Dataset) -> Tables:
    run = middle_run(result).drop_vars(["warnings", "status", "run_status"], errors="ignore")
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
