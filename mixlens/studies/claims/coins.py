"""The Bayes paper's claims about coins: response curves, tempering and attention span."""

from collections.abc import Iterator

import numpy as np
import xarray as xr

from mixlens.interp.interventions.knockout import INTACT
from mixlens.interp.results.axes import slices
from mixlens.interp.results.timeline import last_checkpoint
from mixlens.interp.stats.verdicts import Rule
from mixlens.studies.claims.conditions import conditions
from mixlens.studies.claims.evidence import evidence, evidence_of
from mixlens.studies.claims.finding import (
    FINE_MARGIN,
    UNTRAINED,
    Finding,
    Obstacle,
    claim,
    untestable,
)

HEADLINE_LENGTH = 100
_ADVANTAGE = "the model's advantage, which is Bayes's error minus its own,"

INSIDE = claim("Inside the training biases it beats Bayes", Rule(_ADVANTAGE, above=FINE_MARGIN))
OUTSIDE = claim(
    f"Outside them it is no better than Bayes, to {FINE_MARGIN}",
    Rule(_ADVANTAGE, below=FINE_MARGIN),
)
LITTLE_LEARNT = claim(
    "Little is learnt of a Markov chain: under 0.25 of its dependence",
    Rule(
        "the predicted P(heads) after heads minus that after tails, as a share of the chain's,",
        below=0.25,
    ),
)
# Bayes is one of the tempered candidates, so the gain needs a margin to be able to fail.
TEMPERED = claim(
    "Tempered Bayes fits better than Bayes",
    Rule("the gain, which is the fall in RMSE when Bayes is tempered,", above=FINE_MARGIN),
)
# A best window always exists. It is a span only where a window explains the predictor.
SHORTER = claim(
    "Knockouts shorten the attention span at length {length}",
    Rule("the best window after a knockout, as a share of that before,", below=0.9),
    Rule("the share of knockouts that a window explains", above=0.5),
)


def response_findings(result: xr.Dataset) -> Iterator[Finding]:
    for where, part in conditions(intact_of(last_checkpoint(result, "error"))):
        untrained = _untrained(headline(part.sel(region="inside"), "error"))
        for region, stated in (("inside", INSIDE), ("outside", OUTSIDE)):
            in_region = part.sel(region=region)
            at = headline(in_region, "error")
            lengths = [one for _, one in slices(in_region, ["length"])]
            others = [f"{x['length'].item()}: {evidence_of(x, 'advantage'):.3f}" for x in lengths]
            gain = evidence_of(at, "advantage")
            error, of_bayes = at["error"].mean().item(), at["bayes_error"].mean().item()
            measured = (
                f"error {error:.3f} against Bayes's {of_bayes:.3f} "
                f"at length {at['length'].item()}: an advantage of {gain:.3f}\n"
                f"by length, {'; '.join(others)}"
            )
            floor = untestable("Bayes's error is at the floor", when=of_bayes <= FINE_MARGIN)
            yield stated.judge(gain, measured=measured, where=where, unless=untrained or floor)


def _untrained(inside: xr.Dataset) -> Obstacle | None:
    """A model that is far from Bayes and worse on the training biases is no better outside either."""
    distance = ((inside["p_heads"] - inside["bayes"]) ** 2).mean("bias") ** 0.5
    far = distance > inside["bayes"].std("bias") / 2
    return untestable(UNTRAINED, when=(far & (inside["advantage"] < 0)).any())


def markov_test_findings(result: xr.Dataset) -> Iterator[Finding]:
    for where, part in conditions(last_checkpoint(result, "nll")):
        model, chain, bayes = (part.sel(predictor=name) for name in ("model", "chain", "bayes"))
        whole = chain["dependence"].mean().item()
        floor = untestable("the chain's flips are independent", when=abs(whole) < FINE_MARGIN)
        scale = np.nan if floor else whole
        value, low, high = (model[f"dependence{end}"] / scale for end in ("", "_low", "_high"))
        learnt = evidence(value, np.fmin(low, high), np.fmax(low, high))
        measured = (
            f"P(H | H) − P(H | T) is {learnt:.3f} of the chain's; NLL "
            f"{evidence_of(model, 'nll'):.3f}, Bayes {bayes['nll'].mean():.3f}, "
            f"chain {chain['nll'].mean():.3f}"
        )
        nll = model["nll"].mean()
        guesses = (
            abs(nll - np.log(2)) < abs(nll - bayes["nll"].mean()) and nll > bayes["nll"].mean()
        )
        unless = floor or untestable(UNTRAINED, when=guesses)
        yield LITTLE_LEARNT.judge(learnt, measured=measured, where=where, unless=unless)


def headline(result: xr.Dataset, variable: str) -> xr.Dataset:
    """The last checkpoint, at the length nearest to the paper's."""
    result = last_checkpoint(result, variable)
    if "length" in result.dims:
        result = result.sel(length=HEADLINE_LENGTH, method="nearest")
    return result


def intact_of(result: xr.Dataset) -> xr.Dataset:
    return result.sel(part=INTACT) if "part" in result.dims else result


def span_findings(result: xr.Dataset) -> Iterator[Finding]:
    for where, part in conditions(last_checkpoint(result, "span")):
        at = intact_of(headline(part, "span"))
        gain = evidence_of(at, "tempering_gain")
        temperature = evidence(xr.ufuncs.log(at["temperature"])).mapped(np.exp)
        measured = (
            f"RMSE {at['rmse_tempered'].mean():.3f} against {at['rmse_bayes'].mean():.3f} at "
            f"length {at['length'].item()}: a gain of {gain:.3f}; temperature {temperature:.1f}\n"
            f"explanation: {_tally(at)}"
        )
        poor = (at["explanation"] == "neither").any()
        yield TEMPERED.judge(gain, measured=measured, where=where, poor_fit=poor)
        if "part" in part.dims:
            for _, one in slices(part, ["length"] * ("length" in part.dims)):
                yield _shortening(one, where)


def _tally(result: xr.Dataset) -> str:
    names = result["explanation"].values.reshape(-1).tolist()
    return ", ".join(f"{name} {names.count(name)}" for name in sorted(set(names) - {""}))


def _shortening(result: xr.Dataset, where: str) -> Finding:
    others, intact = result.drop_sel(part=INTACT), intact_of(result)
    span, temperature = (
        evidence(xr.ufuncs.log(others[name] / intact[name]).mean("part")).mapped(np.exp)
        for name in ("span", "temperature")
    )
    windowed = (others["explanation"] == "windowed").where(others["span"].notnull())
    measured = (
        f"the best window changes by a factor of {span:.2f}, the temperature by {temperature:.2f}\n"
        f"explanation of the knockouts: {_tally(others)}"
    )
    return SHORTER.judge(
        span,
        evidence(windowed.mean("part")).within(),
        measured=measured,
        where=where,
        unless=untestable("the window is at the floor already", when=intact["span"].max() <= 1),
        length=result["length"].item(),
    )
