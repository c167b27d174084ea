"""Summaries of decompositions: over training, over the context, and by head."""

import itertools
from collections.abc import Callable, Iterable

import numpy as np
import pandas as pd
import xarray as xr

from mixlens.catalogue.entry import Tables
from mixlens.catalogue.leaders import leaders_in_words
from mixlens.catalogue.sentences import (
    number,
    of_each_run,
    plural,
    range_in_words,
    setting,
)
from mixlens.catalogue.summary import Summary
from mixlens.claims.judging import Finding, by_roles
from mixlens.claims.markov import context_findings
from mixlens.errors import brief
from mixlens.interp.analyses.boundaries import phase_boundaries
from mixlens.interp.analyses.decomposition import MIN_R2
from mixlens.interp.axes import (
    in_space,
    mechanism_in,
    run_axes,
)
from mixlens.interp.results import by_part, with_settings
from mixlens.interp.tables import table
from mixlens.report.wording import listed, spelled_out

_SMALL_WEIGHT = 0.05


def decomposition_summary(result: xr.Dataset) -> Summary:
    """Which mechanism leads, and for a single run the whole blend."""
    _require_all_mechanisms(result)
    fit = in_space(result, None)
    if "context" in result.coords:
        heading = f"The leading mechanism in {fit['space'].item()} space, by context length"
        text = of_each_run(fit, "r2", heading, _leaders_by_context)
    else:
        text = leaders_in_words(result)
        if all(result.sizes[axis] == 1 for axis in run_axes(result, seeds=None)):
            heading = f"The main weights in {fit['space'].item()} space"
            text += "\n\n" + of_each_run(fit, "r2", heading, _blend)
    return Summary(text, _weight_table(result))


def _require_all_mechanisms(result: xr.Dataset) -> None:
    """Nothing can be said of the leader if a selection has left out some of the mechanisms."""
    total = result["weight"].sum("mechanism", min_count=1)
    if (abs(total - 1) > 1e-3).any():
        raise ValueError("the weights don't sum to 1")


def _blend(fit: xr.Dataset) -> str:
    shares: list[str] = []
    for name, weight in fit["weight"].to_series().sort_values(ascending=False).items():
        if weight >= _SMALL_WEIGHT or not shares:
            fails = "survives" in fit and not fit["survives"].sel(mechanism=name)
            shares.append(f"{name} {weight:.2f}{' (which fails a control)' if fails else ''}")
    text = f"{', '.join(shares)}, with an R² of {fit['r2'].item():.2f}"
    return text if fit["explained"] else f"{text}, which is a poor fit"


def _leaders_by_context(fit: xr.Dataset) -> str:
    """Each stretch of the context that has one leader. A `context` is the end of its window."""
    fit = fit.isel(context=fit["r2"].notnull().values)
    leaders = fit["leader"].where(fit["explained"], "a poor fit").values.tolist()
    if "failed_control" in fit:
        failed = (fit["failed_control"] != "") & (fit["leader"] == fit["mechanism"])
        fails = (failed.any("mechanism") & fit["explained"]).values
        leaders = [
            f"{name} (which fails a control)" if bad else name
            for name, bad in zip(leaders, fails, strict=True)
        ]
    windows = zip(leaders, fit["context"].values, strict=True)
    stretches = itertools.groupby(windows, key=lambda window: window[0])
    return ", then ".join(f"{name} up to {list(same)[-1][1]} tokens" for name, same in stretches)


def _weight_table(result: xr.Dataset) -> pd.DataFrame:
    """A column for each mechanism's weight, and one that names the weights that fail a control."""
    weights = result["weight"].to_dataset("mechanism")
    for end in ("low", "high") if "weight_low" in result else ():
        ends = result[f"weight_{end}"].to_dataset("mechanism")
        weights = weights.assign({f"{name}_{end}": values for name, values in ends.items()})
    shown = ["leader", "r2", *weights.data_vars, "ood_kl", "predicted_ood_kl"]
    if "failed_control" in result:
        names, failed = result["mechanism"].values, result["failed_control"]
        weights["failed_control"] = _listed(
            failed, lambda row: [f"{n} ({c})" for n, c in zip(names, row, strict=True) if c]
        )
        shown.insert(2, "failed_control")
    frame = table(result.drop_dims("mechanism").merge(weights, compat="override"), "r2")
    return frame[[*dict.fromkeys([*result["r2"].dims, "space"]), *shown]]


def _listed(array: xr.DataArray, words: Callable[[np.ndarray], Iterable[str]]) -> xr.DataArray:
    """In place of the dimension `mechanism`, the `words` for each row along it as one text."""
    listed: xr.DataArray = xr.apply_ufunc(
        lambda row: ", ".join(words(row)),
        array,
        input_core_dims=[["mechanism"]],
        vectorize=True,
        output_dtypes=[object],
    )
    return listed


def tables_with_boundaries(result: xr.Dataset) -> Tables:
    yield "", table(result, "weight")
    frames = [
        table(phase_boundaries(part, mechanism=generalist), "start")
        for part in by_roles(result)
        if "step" in part.dims and (generalist := mechanism_in(part, "generalist"))
    ]
    if frames:
        yield "boundaries", pd.concat(frames, ignore_index=True)


def attribution_summary(result: xr.Dataset) -> Summary:
    def clause(run: xr.Dataset) -> str:
        if not run["r2"] >= MIN_R2:
            return f"no answer, as the mechanisms fit the model poorly (R² {run['r2'].item():.2f})"
        own = run.sel(mechanism=run["weight"].idxmax("mechanism").item())
        name, carries = own["mechanism"].item(), by_part(own, "carries").to_series()
        if by_part(own, "lost").isnull().all():
            return f"no answer, as {name} leads"
        if not carries.any():
            return f"no part carries {name} alone"
        parts = carries.index[carries].tolist()
        named = [part for part in parts if part.startswith("mlp")]
        if heads := [part for part in parts if part not in named]:
            named.insert(0, f"{'head' if len(heads) == 1 else 'heads'} {brief(heads, 8)}")
        return f"{name} is carried by {listed(named)}"

    _require_all_mechanisms(result)
    heading = "The parts whose knockout removes a third or more of the leading mechanism"
    if "carries" in result:
        text = of_each_run(result, "r2", heading, clause)
    else:  # earlier releases didn't store it
        text = range_in_words(result, "weight_change")
    return Summary(text, _attribution_table(result))


def _attribution_table(result: xr.Dataset) -> pd.DataFrame:
    """A row for each head and MLP, with the mechanisms that it carries and each weight's change."""
    columns = by_part(result, "weight_change").to_dataset("mechanism")
    first = ["part", "poor_fit"]
    if "carries" in result:
        names = result["mechanism"].values
        columns["carries"] = _listed(by_part(result, "carries"), lambda row: names[row])
        first.insert(1, "carries")
    for name in result["mechanism"].values if "shapley" in result else ():
        columns[f"shapley {name}"] = by_part(result, "shapley").sel(mechanism=name, drop=True)
    for name in ("r2_after", "poor_fit", "reads_after", "reads_r2", "ood_kl_change"):
        if name in result:
            columns[name] = by_part(result, name)
    frame = table(columns.transpose(..., "part"), "r2_after").dropna(subset="r2_after")
    runs = [dim for dim in columns["r2_after"].dims if dim != "part"]
    return frame[[*dict.fromkeys([*runs, *first, *columns.data_vars])]]


def context_summary(result: xr.Dataset) -> Summary:
    def clause(run: xr.Dataset) -> str:
        changes = []
        for data, where in (("id", "ID"), ("ood", "OOD")):
            if len(curve := run["kl"].sel(data=data).to_series().dropna()):
                first, last = (
                    f"{number(curve[n])} after {n} {plural('token', n)}"
                    for n in curve.index[[0, -1]]
                )
                changes.append(f"{where} from {first} to {last}")
        return "; ".join(changes)

    heading = f"How the {spelled_out('KL')} from the truth changes as the model reads"
    text = of_each_run(result, "kl", heading, clause)
    return Summary(text, table(result, "kl"))


def with_claims(result: xr.Dataset, *, claims: bool = False) -> xr.Dataset:
    """Record whether the claims about context length are to be judged.

    Args:
        claims: in a study, judge early ascent and bounded efficacy, which need thousands of sequences.
    """
    return with_settings(result, {"claims": claims})


def context_claims(result: xr.Dataset) -> Iterable[Finding]:
    return context_findings(result, claims=setting(result, "claims", False))
