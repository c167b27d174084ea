"""Summaries of response curves, attention spans and the Markov test."""

import numpy as np
import pandas as pd
import xarray as xr

from mixlens.catalogue.sentences import (
    NO_RESULT,
    number,
    of_each_run,
)
from mixlens.catalogue.summary import Summary
from mixlens.claims.bayes import headline, intact_of
from mixlens.interp.axes import run_axes, slices
from mixlens.interp.tables import table
from mixlens.report.wording import listed


def response_summary(result: xr.Dataset) -> Summary:
    def clause(runs: xr.Dataset) -> str:
        at = intact_of(headline(runs, "p_heads"))
        names = ["p_heads", "bayes", "error", "bayes_error"]
        mean = at[names].mean(run_axes(at, seeds=True))
        (low, high), (least, most) = (mean[name].values[[0, -1]] for name in names[:2])
        first, last = at["bias"].values[[0, -1]]
        flips = f"after {at['length'].item()} flips"
        if at["beyond_training"].any():
            flips += ", which is more than in training,"
        reach = (
            f"goes from {low:.2f} to {high:.2f} as the coin's bias goes from {first:g} to {last:g}, "
            f"and Bayes's from {least:.2f} to {most:.2f}"
            if first != last
            else f"is {low:.2f} for a coin of bias {first:g}, and Bayes's {least:.2f}"
        )
        errors = [
            f"{one['error'].item():.3f} {one['region'].item()} the training biases' range "
            f"(Bayes: {one['bayes_error'].item():.3f})"
            for _, one in slices(mean, ["region"])
            if one["error"].notnull()
        ]
        return f"{flips} it {reach}. It misses the bias by {listed(errors)}"

    heading = "The model's mean probability of heads for new coins"
    text = of_each_run(result, "p_heads", heading, clause, pool_seeds=True)
    return Summary(text, table(result, "p_heads"))


def markov_test_summary(result: xr.Dataset) -> Summary:
    def clause(runs: xr.Dataset) -> str:
        model, chain = (
            runs["dependence"].sel(predictor=p).mean().item() for p in ("model", "chain")
        )
        if np.isnan(model):
            return "can't tell, as all prompts end in the same flip"
        return f"{number(model, '+')} for the model, and {chain:+.2f} in truth"

    heading = "On dependent flips, the probability of heads after heads minus that after tails"
    text = of_each_run(result, "nll", heading, clause, pool_seeds=True)
    return Summary(text, table(result, "transition"))


def span_summary(result: xr.Dataset) -> Summary:
    def clause(run: xr.Dataset) -> str:
        at = intact_of(headline(run, "span"))
        tempered, window = (
            f"R² {at[f'r2_{name}'].item():.2f}" for name in ("tempered", "windowed")
        )
        temperature, width = (
            ("at least " if at.get(f"{name}_is_lower_bound", False) else "")
            + number(at[name].item())
            for name in ("temperature", "span")
        )
        answer = {
            "bayes": "Bayes itself",
            "tempered": f"tempered Bayes, with a temperature of {temperature} ({tempered})",
            "windowed": f"Bayes on a window of {width} tokens ({window})",
            "undecided": f"tempered Bayes ({tempered}) or a window ({window}), undecided",
            "neither": f"neither tempered Bayes ({tempered}) nor a window ({window})",
        }.get(at["explanation"].item(), NO_RESULT)
        return f"at length {at['length'].item()}, {answer}"

    text = of_each_run(result, "span", "What explains the predictions", clause)
    return Summary(text, _span_table(result))


def _span_table(result: xr.Dataset) -> pd.DataFrame:
    fits = [f"{name}{end}" for name in ("temperature", "span") for end in ("", "_low", "_high")]
    shown = ["span_is_lower_bound", "r2_tempered", "r2_windowed"]
    dims = dict.fromkeys([*result["span"].dims, "length"])
    return table(result, "span")[[*dims, "explanation", "beyond_training", *fits, *shown]]


def profile_summary(result: xr.Dataset) -> Summary:
    def clause(run: xr.Dataset) -> str:
        at = intact_of(run)
        furthest = ", the furthest that was tried" if at["reach_is_lower_bound"] else ""
        return f"{at['reach'].item():.0f}{furthest}"

    heading = "How many tokens back a change still moves the last prediction"
    text = of_each_run(result, "reach", heading, clause)
    return Summary(text, table(result, "influence"))
