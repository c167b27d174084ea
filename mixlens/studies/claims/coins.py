"""The Bayes paper's claims about coins: response curves, tempering and attention span."""

from collections.abc import Iterator

import numpy as np
import xarray as xr

from mixlens.interp.interventions.knockout import INTACT
from mixlens.interp.results.axes import run_axes, slices
from mixlens.interp.results.timeline import last_checkpoint
from mixlens.interp.stats.verdicts import above, below
from mixlens.studies.claims.finding import Finding, estimate_of, finding, seed_mean

HEADLINE_LENGTH = 100
NO_BETTER = 0.01
LITTLE_LEARNT = 0.25


def response_findings(result: xr.Dataset) -> Iterator[Finding]:
    for where, part in slices(intact_of(last_checkpoint(result, "error")), run_axes(result)):
        for region in ("inside", "outside"):
            in_region = part.sel(region=region)
            at = headline(in_region, "error")
            lengths = [one for _, one in slices(in_region, ["length"])]
            others = [f"{x['length'].item()}: {estimate_of(x, 'advantage'):.3f}" for x in lengths]
            gain = estimate_of(at, "advantage")
            measured = (
                f"error {at['error'].mean():.3f} against Bayes's {at['bayes_error'].mean():.3f} "
                f"at length {at['length'].item()}: an advantage of {gain:.3f}\n"
                f"by length, {'; '.join(others)}"
            )
            if region == "inside":
                claim, verdict = "Inside the training biases it beats Bayes", above(gain, 0)
            else:
                claim = f"Outside them it is no better than Bayes, to {NO_BETTER}"
                verdict = below(gain, NO_BETTER)
            yield finding(claim, measured, verdict, where)


def markov_test_findings(result: xr.Dataset) -> Iterator[Finding]:
    for where, part in slices(last_checkpoint(result, "nll"), run_axes(result)):
        model, chain, bayes = (part.sel(predictor=name) for name in ("model", "chain", "bayes"))
        if not (whole := chain["dependence"].mean().item()):
            continue
        shares = model[["dependence", "dependence_low", "dependence_high"]] / whole
        learnt = estimate_of(shares, "dependence")
        measured = (
            f"P(H | H) − P(H | T) is {learnt:.3f} of the chain's; NLL "
            f"{estimate_of(model, 'nll'):.3f}, Bayes {bayes['nll'].mean():.3f}, "
            f"chain {chain['nll'].mean():.3f}"
        )
        claim = f"Little is learnt of a Markov chain: under {LITTLE_LEARNT} of its dependence"
        yield finding(claim, measured, below(learnt, LITTLE_LEARNT), where)


def headline(result: xr.Dataset, variable: str) -> xr.Dataset:
    """The last checkpoint, at the length nearest to the paper's."""
    result = last_checkpoint(result, variable)
    if "length" in result.dims:
        result = result.sel(length=HEADLINE_LENGTH, method="nearest")
    return result


def intact_of(result: xr.Dataset) -> xr.Dataset:
    return result.sel(part=INTACT) if "part" in result.dims else result


def span_findings(result: xr.Dataset) -> Iterator[Finding]:
    for where, part in slices(last_checkpoint(result, "span"), run_axes(result)):
        at = intact_of(headline(part, "span"))
        gain = estimate_of(at, "tempering_gain")
        temperature = seed_mean(xr.ufuncs.log(at["temperature"])).mapped(np.exp)
        measured = (
            f"RMSE {at['rmse_tempered'].mean():.3f} against {at['rmse_bayes'].mean():.3f} at "
            f"length {at['length'].item()}: a gain of {gain:.3f}; t = {temperature:.1f}\n"
            f"explanation: {_tally(at)}"
        )
        yield finding("Tempered Bayes fits better than Bayes", measured, above(gain, 0), where)
        if "part" in part.dims:
            for _, one in slices(part, ["length"] * ("length" in part.dims)):
                yield _shortening(one, where)


def _tally(result: xr.Dataset) -> str:
    names = result["explanation"].values.reshape(-1).tolist()
    return ", ".join(f"{name} {names.count(name)}" for name in sorted(set(names) - {""}))


def _shortening(result: xr.Dataset, where: str) -> Finding:
    """A shorter best window is a shorter span only where a window explains the predictor."""
    others = result.drop_sel(part=INTACT)
    span, temperature = (
        seed_mean(xr.ufuncs.log(others[name] / intact_of(result)[name]).mean("part")).mapped(np.exp)
        for name in ("span", "temperature")
    )
    measured = (
        f"the best window changes by a factor of {span:.2f}, the temperature by {temperature:.2f}\n"
        f"explanation of the knockouts: {_tally(others)}"
    )
    verdict = below(span, 1)
    if verdict == "supported" and (others["explanation"] == "windowed").mean() <= 0.5:
        verdict, measured = "inconclusive", f"{measured}; most are no window"
    claim = f"Knockouts shorten the attention span at length {result['length'].item()}"
    return finding(claim, measured, verdict, where)
