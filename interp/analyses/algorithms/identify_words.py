"""The answer of `identify` in sentences, with the evidence for it."""

import math

import xarray as xr

from mixlens.errors import joined
from mixlens.interp.analyses.algorithms.identify_rule import Evidence, estimate_of, with_meaning
from mixlens.interp.analyses.algorithms.implicit_prior import component_noun
from mixlens.interp.analyses.algorithms.statistics_fitting import NONE_OF_THESE, NOTHING
from mixlens.interp.analyses.mechanisms.controls import MIN_WEIGHT
from mixlens.interp.stats.bootstrap import Estimate

_RETRIEVING = {"ULBA", "BLBA", "bayes", "retrieval"}
_FAILURES = {
    "sharpness": "it mostly goes once the model's confidence is fitted",
    "placebo": "components that the model never saw get a similar weight",
    "sharpness and placebo": "it fails both controls",
}


def _r2(value: xr.DataArray | float) -> str:
    """Rounded down, so that a fit just short of a threshold doesn't seem to reach it."""
    return f"{math.floor(100 * float(value) + 0.05) / 100:.2f}"


def answer(evidence: Evidence) -> str:
    # The least exact description is the safest, so it comes first.
    words = [each.words for each in reversed(evidence.descriptions)]
    ending = ": these sequences can't tell which." if len(words) > 1 else "."
    named = f"The model {', or it '.join(words)}{ending}"
    if evidence.reads == [NOTHING]:
        return named
    sentences = (
        named,
        _of_statistics(evidence),
        _of_mechanisms(evidence, named),
        _of_prior(evidence),
    )
    return " ".join(filter(None, sentences))


def _beyond_statistics(evidence: Evidence) -> tuple[str, ...]:
    """The mechanisms that describe a model where no statistic surely does."""
    described = all(each.mechanisms for each in evidence.descriptions)
    beyond = described and NONE_OF_THESE in evidence.reads
    return evidence.descriptions[-1].mechanisms if beyond else ()


def what_it_reads(evidence: Evidence) -> tuple[str, Estimate]:
    """The statistic with its R². Where only mechanisms describe the model, it is they."""
    used, fit = evidence.used, evidence.fit
    assert used is not None
    if fit is not None and (mechanisms := _beyond_statistics(evidence)):
        closest = fit if evidence.free is None or len(mechanisms) > 1 else evidence.free
        return joined(mechanisms), estimate_of(closest, "r2")
    named = [name for name in evidence.reads if name in used["statistic"].values]
    row, name = (used.sel(statistic=named[0]), "r2") if named else (used, "best_r2")
    return used["reads"].item(), estimate_of(row, name)


def _of_statistics(evidence: Evidence) -> str:
    if (used := evidence.used) is None or _beyond_statistics(evidence):
        return ""
    r2, sufficient = float(what_it_reads(evidence)[1].value), used["ceiling_of"].item()
    counts = sufficient if evidence.output.real else f"the {sufficient} counts"
    if evidence.ceiling_suffices:
        tried = sufficient in used["statistic"].values
        remedy = "more sequences are needed" if tried else f'add "{sufficient}" to the statistics'
        return (
            f"The ceiling shows that {counts} suffice: the best function of them would "
            f"reach R² {_r2(used['ceiling'])}. The regression reaches only {_r2(r2)} on "
            f"held-out sequences, so {remedy} to find the smallest statistic that it reads."
        )
    figures = "R² is undefined" if math.isnan(r2) else f"R² {_r2(r2)} on held-out sequences"
    if not math.isnan(ceiling := float(used["ceiling"])):
        figures += f", where the best function of {counts} would reach {_r2(ceiling)}"
    return f"It reads {used['description'].item()}: {figures}."


def _of_mechanisms(evidence: Evidence, said: str) -> str:
    if (fit := evidence.fit) is None:
        return ""
    scores = f"R² {_r2(fit['r2'])}"
    if fit["r2_free"] > fit["r2"] + 0.02:
        scores += f", or {_r2(fit['r2_free'])} with the confidence fitted too"
    if not fit["explained"]:
        return f"The task's mechanisms fit it poorly ({scores})."
    rows = [fit.isel(mechanism=index) for index in (-fit["weight"].values).argsort()]
    rows = rows[:1] + [row for row in rows[1:] if row["weight"] >= MIN_WEIGHT]

    def share(row: xr.Dataset) -> str:
        name = row["mechanism"].item()
        shown = name if with_meaning(name) in said else with_meaning(name)
        return f"{float(row['weight']):.0%} {shown}"

    blend = f"The best blend of the task's mechanisms is {joined(map(share, rows))}: {scores}."
    doubts = [
        f"Don't count the weight of {row['mechanism'].item()}: "
        f"{_FAILURES[row['failed_control'].item()]}."
        for row in rows
        if not row["survives"]
    ]
    return " ".join([blend, *doubts])


def _of_prior(evidence: Evidence) -> str:
    if (prior := evidence.prior) is None:
        return (
            "The implicit prior doesn't apply to a real-valued task."
            if evidence.output.real
            else ""
        )
    noun, n = component_noun(prior), prior.sizes["component"]
    if not prior["explained"]:
        return (
            f"Bayes with a fitted prior describes it poorly (R² {_r2(prior['r2'])}), so this "
            f"can't tell which training {noun}s it has memorised."
        )
    count = int(prior["n_memorised"])
    amount = {0: "none", n: "all"}.get(count, count)
    held = f"has memorised {amount} of the {n} training {noun}s"
    if n == 1:
        held = f"{'has' if count else 'has not'} memorised the training {noun}"
    sentence = f"It {held}, judging by a prior fitted to its predictions (R² {_r2(prior['r2'])})."
    if prior["window"].notnull():
        sentence += f" That fit uses only the last {int(prior['window'])} tokens."
    if not count and _RETRIEVING & set(evidence.algorithm.replace(",", " ").split()):
        sentence += (
            f" The mechanism named above does use the training {noun}s, so that fit may have "
            "missed them, as it can in a large pool or on short prompts."
        )
    return sentence
