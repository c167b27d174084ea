"""Summaries of what a model runs, reads and has memorised, and of its error."""

import itertools
from collections.abc import Iterator

import numpy as np
import pandas as pd
import xarray as xr

from mixlens.catalogue.sentences import (
    estimate,
    of_each_run,
    runs_of,
)
from mixlens.catalogue.summary import Summary
from mixlens.interp.analyses.implicit_prior import MIN_R2 as PRIOR_MIN_R2
from mixlens.interp.analyses.implicit_prior import component_noun
from mixlens.interp.analyses.statistics_fitting import MIN_R2, NOTHING
from mixlens.interp.results import loss_name, provenance
from mixlens.interp.tables import table
from mixlens.report.wording import spelled_out


def _runs(result: xr.Dataset, variable: str) -> Iterator[tuple[str, xr.Dataset]]:
    """Each run with its title, at the checkpoints where the text `variable` was measured."""
    for title, run in runs_of(result, []):
        measured = run[variable] != ""
        if measured.any():
            yield title, run.isel(step=measured.values) if "step" in run.dims else run


def _titled(*parts: str) -> str:
    *places, sentence = filter(None, parts)
    return f"{', '.join(places)}: {sentence}" if places else sentence


def identify_summary(result: xr.Dataset) -> Summary:
    """For each run, the algorithm in each stretch of training, and the last checkpoint's answer."""
    paragraphs = []
    for title, run in _runs(result, "answer"):
        if "step" not in run.dims:
            paragraphs.append(_titled(title, run["answer"].item()))
            continue
        steps, lines = run["step"].values.tolist(), [title] if title else []
        pairs = zip(run["algorithm"].values, steps, strict=True) if len(steps) > 1 else ()
        for algorithm, stretch in itertools.groupby(pairs, key=lambda pair: pair[0]):
            first, *later = (step for _, step in stretch)
            when = f"steps {first} to {later[-1]}" if later else f"step {first}"
            lines.append(f"  {when}: {algorithm}")
        paragraphs.append("\n".join([*lines, f"At step {steps[-1]}: {run['answer'].values[-1]}"]))
    real = "output" in provenance(result).get("settings", {})
    null = "predicting 0" if real else "uniform guessing"
    paragraphs.append(
        f"(R² is the share of the model's departure from {null} that a description "
        "accounts for: 1 is all of it.)"
    )
    names = "algorithm", "reads", "r2", "ceiling", "mechanisms_r2", "prior_r2", "n_memorised"
    return Summary("\n\n".join(paragraphs), _columns(result, *names, "temperature", "retrieval"))


def _columns(result: xr.Dataset, main: str, *others: str) -> pd.DataFrame:
    frame = table(result, main)[[*result[main].dims, main, *(n for n in others if n in result)]]
    return frame.astype({"n_memorised": "Int64"}) if "n_memorised" in frame else frame


def statistics_summary(result: xr.Dataset) -> Summary:
    """Of one model, each statistic. Of several, what each reads."""
    if result["reads"].dims:
        rows = _columns(result, "reads", "best_r2", "ceiling", "description")
        return Summary(_how_many_are_explained(result), rows)
    rows = _columns(result, "r2", "r2_low", "r2_high", "parameter")
    return Summary(f"The model reads {result['description'].item()}.", rows)


def _how_many_are_explained(result: xr.Dataset) -> str:
    differ = ~result["reads"].isin(["", NOTHING])
    null = "0" if "zero_kl" in result else "the uniform distribution"
    if not (n := int(differ.sum())):
        return f"Every checkpoint predicts {null}."
    return (
        f"A statistic of the context explains {int((differ & result['explained']).sum())} of the "
        f"{n} checkpoints that differ from {null}, at an R² of {MIN_R2} or more."
    )


def prior_summary(result: xr.Dataset) -> Summary:
    """For each run, how many components are memorised at its last checkpoint, and since when."""
    lines = [f"Training {component_noun(result)}s that the model has memorised:"]
    for title, run in _runs(result, "evidence"):
        last = run.isel(step=-1) if "step" in run.dims else run
        text = f"{int(last['memorised'].sum())} of {int(last['distance'].count())}"
        if "step" in run.dims:
            text += f" at step {last['step'].item()}{_when(run)}"
        if not last["explained"] and last["r2"] < PRIOR_MIN_R2:
            text += f", but the prior is a poor fit (R² {float(last['r2']):.2f})"
        lines.append("  " + _titled(title, text))
    if result["r2"].dims:
        rows = _columns(result, "n_memorised", "r2", "temperature", "evidence")
    else:
        rows = _columns(result, "distance", "null_distance", "threshold", "memorised")
    return Summary("\n".join(lines), rows)


def _when(run: xr.Dataset) -> str:
    since = np.sort(run["memorised_from"].dropna("component").values).astype(int)
    if not since.size or run.sizes["step"] == 1:
        return ""
    # After a selection of earlier steps, `memorised_from` is still about the end of training.
    last = run.isel(step=-1)
    if since[-1] > last["step"] or (last["memorised"] != last["memorised_from"].notnull()).any():
        return ""
    steps, counts = np.unique(since, return_counts=True)
    earlier = run["step"].values[(run["step"].values < since[0]) & run["explained"].values]
    if len(steps) == 1:
        start = f"between steps {earlier[-1]} and" if earlier.size else "by step"
        return f", learnt {start} {since[0]}"
    # The first checkpoint with any of them, and the first with half.
    places = dict.fromkeys([0, int(np.searchsorted(counts.cumsum(), len(since) / 2))])
    earlier_counts = [
        f"{counts.cumsum()[i]} by step {steps[i]}" for i in places if steps[i] < last["step"]
    ]
    return f", of which it had learnt {' and '.join(earlier_counts)}"


def behaviour_summary(result: xr.Dataset) -> Summary:
    heading = "The behaviour that the model matches on the test prompts"
    text = of_each_run(result, "distance", heading, lambda run: str(run["verdict"].item()))
    return Summary(text, table(result, "distance"))


def error_summary(result: xr.Dataset) -> Summary:
    """Of `loss` and of `kl`."""
    name = "loss" if "loss" in result else "kl"
    error = loss_name(result) if name == "loss" else f"{spelled_out('KL')} from the reference"
    text = of_each_run(result, name, f"The mean {error}", lambda run: estimate(run, name))
    return Summary(text, table(result, name))
