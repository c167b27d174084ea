"""Judging a paper's claim on a study's result.

The result is cut into conditions. In each, a measured quantity becomes `Evidence` over the seeds, and
`Claim.judge` tests that against the claim's criteria and returns a `Finding`.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, Literal, NamedTuple

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from mixlens.interp.axes import diversity_names, in_space, roles_in, run_axes, slices
from mixlens.interp.bootstrap import LEVEL, Array, Estimate, critical_t
from mixlens.interp.results import provenance, with_provenance
from mixlens.interp.verdicts import Criterion, Verdict, all_of, over_seeds
from mixlens.models.sweep import folder_name

Runs = dict[str, xr.Dataset]
"""Runs from the fewest training components to the most, by a title such as "n_chains = 4"."""


# The least differences that count.
SHARE_MARGIN = 0.05  # of weights, accuracies and attention
FINE_MARGIN = 0.01  # of KL in nats, and of predicted probabilities

Wording = Literal["reproduced", "not reproduced", "inconclusive", "untestable here", "not run"]
WORDING: dict[Verdict, Wording] = {
    "supported": "reproduced",
    "refuted": "not reproduced",
    "inconclusive": "inconclusive",
}
_ONE_SEED = {"supported": "holds", "refuted": "fails", "inconclusive": "undecided"}
POOR_FITS = "it rests on poor fits"
UNTRAINED = "the model has not learnt its training task"


def of_first_order(result: xr.Dataset, *mechanisms: str) -> bool:
    """Whether the Markov paper's claims about `mechanisms` apply.

    Chains of a higher order have BLBA and BICL too, but neither is their solution.
    """
    first = all("BICL" in roles_in(part).generalist for part in by_roles(result))
    return first and {*mechanisms} <= {*result["mechanism"].values}


def by_roles(result: xr.Dataset) -> list[xr.Dataset]:
    """A sweep cut along the axis, such as `order`, on which its tasks differ in their roles.

    Each part has its own task's roles and mechanisms. Most sweeps have no such axis, and stay whole.
    """
    runs = (provenance(result).get("source") or {}).get("runs", {})
    for axis in run_axes(result):
        pairs = [folder_name({axis: value}) for value in result[axis].values.tolist()]
        groups = [{k: run for k, run in runs.items() if pair in k.split(",")} for pair in pairs]
        roles = [{repr(run.get("roles")) for run in group.values()} for group in groups]
        if len(set().union(*roles)) > 1 and all(len(each) <= 1 for each in roles):
            return [
                _with_runs(result.isel({axis: [i]}), own) for i, own in enumerate(groups) if own
            ]
    return [result]


def _with_runs(part: xr.Dataset, runs: dict[str, Any]) -> xr.Dataset:
    if "weight" in part:
        part = part.dropna("mechanism", how="all", subset=["weight"])
    return with_provenance(part, source={"runs": runs}, roles=next(iter(runs.values()))["roles"])


def diversity_of(result: xr.Dataset) -> str | None:
    """The axis that counts the training components, if it has several values."""
    named = (axis for axis in run_axes(result) if axis in diversity_names(result))
    return next((axis for axis in named if result.sizes[axis] > 1), None)


def conditions(result: xr.Dataset, *compared: str | None) -> list[tuple[str, xr.Dataset]]:
    """Each combination of the axes, but for the seeds and those that a claim compares."""
    return slices(result, [axis for axis in run_axes(result) if axis not in compared])


def along_diversity(result: xr.Dataset) -> Iterator[tuple[str, Runs]]:
    """For each condition, its runs."""
    axis = diversity_of(result)
    for where, part in conditions(result, axis):
        yield where, dict(slices(part.sortby(axis), [axis])) if axis else {"": part}


def each_seed(result: xr.Dataset) -> list[tuple[str, xr.Dataset]]:
    """Each seed, with a prefix for its line of text where there are several."""
    seeds = slices(result, run_axes(result, seeds=True))
    return [(f"{name}: " if len(seeds) > 1 else "", run) for name, run in seeds]


def at(title: str) -> str:
    return f" at {title}" if title else ""


@dataclass(frozen=True)
class Evidence:
    """The `mean` over seeds with its interval, and the same value with the seeds' `range`."""

    mean: Estimate
    range: Estimate
    seeds: int

    @property
    def value(self) -> float:
        return float(self.mean.value)

    def mapped(self, increasing: Callable[[Array], Array]) -> "Evidence":
        return Evidence(self.mean.mapped(increasing), self.range.mapped(increasing), self.seeds)

    def less(self, amount: float) -> "Evidence":
        return self.mapped(lambda x: x - amount)

    def within(self, low: float = 0.0, high: float = 1.0) -> "Evidence":
        """Cut the intervals off at the values that the quantity can take."""
        return self.mapped(lambda x: np.clip(x, low, high))

    def __format__(self, spec: str) -> str:
        is_point = self.seeds == 1 and self.mean.low == self.mean.high
        return format(self.value if is_point else self.mean, spec) if self.seeds else "no run"


def evidence(
    values: ArrayLike, low: ArrayLike | None = None, high: ArrayLike | None = None
) -> Evidence:
    """From one value for each seed, and each seed's own interval. NaN is a seed without a value.

    All seeds are scored on the same sequences, so their spread leaves that error out. The interval
    of the mean is therefore no narrower than their own.
    """
    each = np.asarray(values, dtype=np.float64).reshape(-1)
    known = np.isfinite(each)
    if not known.any():
        return _summarised(Estimate.around(np.nan), 0)
    lows = (each if low is None else np.fmin(each, np.ravel(low)))[known]
    highs = (each if high is None else np.fmax(each, np.ravel(high)))[known]
    mean = over_seeds(each[known])
    mean = mean.covering(Estimate(mean.value, lows.mean(), highs.mean()))
    return Evidence(mean, Estimate(mean.value, lows.min(), highs.max()), int(known.sum()))


def evidence_of(result: xr.Dataset, name: str) -> Evidence:
    """A variable that has no dimensions but seeds, with its interval over sequences."""
    return evidence(result[name], result.get(f"{name}_low"), result.get(f"{name}_high"))


def difference(first: xr.DataArray, second: xr.DataArray, *, sides: int = 1) -> Evidence:
    """The difference of two means over independent seeds, with Welch's interval.

    Runs that end at a floor or a ceiling can split by condition by chance, and then look very
    steady. With so few that this happens in over 5% of studies, the interval is unbounded.

    Args:
        sides: 2 if a difference in either direction would bear the claim out.
    """
    a, b = (x.values[np.isfinite(x.values)].reshape(-1) for x in (first, second))
    gap, seeds = evidence(a).value - evidence(b).value, min(len(a), len(b))
    if seeds > 1 and sides * 0.5 ** (len(a) + len(b)) > 1 - LEVEL:
        return _summarised(Estimate.around(gap, np.inf), seeds)
    if seeds < 2 or not (np.ptp(a) or np.ptp(b)):
        return _summarised(Estimate.around(gap), seeds)
    sizes = np.array([len(a), len(b)])
    variances = np.array([a.var(ddof=1), b.var(ddof=1)]) / sizes
    degrees = variances.sum() ** 2 / (variances**2 / (sizes - 1)).sum()
    reach = critical_t(1 - LEVEL, degrees) * np.sqrt(variances.sum())
    return _summarised(Estimate.around(gap, reach), seeds)


def magnitude(signed: Evidence) -> Evidence:
    """The absolute value of a difference."""
    value, low, high = signed.mean
    least, most = np.maximum(0, np.maximum(low, -high)), np.maximum(high, -low)
    return _summarised(Estimate(abs(value), least, most), signed.seeds)


def of_all_seeds(value: float, seeds: int) -> Evidence:
    """A fact about the seeds together, such as their best score. It has no interval."""
    return _summarised(Estimate.around(value), seeds)


def _summarised(estimate: Estimate, seeds: int) -> Evidence:
    return Evidence(estimate, estimate, seeds)


@dataclass(frozen=True)
class Finding:
    """A claim, what was measured, and whether that bears it out.

    Attributes:
        where: the condition of the sweep that was judged.
        rule: what had to hold, with its margins.
        note: why there is no decision, such as "holds in the one seed".
    """

    claim: str
    measured: str
    verdict: Wording
    where: str = ""
    rule: str = ""
    note: str = ""

    @property
    def holds(self) -> bool:
        """Whether the claim is reproduced, or holds in the only seed."""
        return self.verdict == "reproduced" or self.note.startswith(_ONE_SEED["supported"])

    @property
    def label(self) -> str:
        """The verdict with its note."""
        return f"{self.verdict}: {self.note}" if self.note else self.verdict


class Obstacle(NamedTuple):
    """Why the runs can't decide a claim."""

    verdict: Wording
    note: str


def untestable(why: str, *, when: object) -> Obstacle | None:
    return Obstacle("untestable here", why) if when else None


def any_poor(*fits: xr.Dataset) -> bool:
    """Whether the mechanisms fail to explain any of these checkpoints. Missing ones don't count."""
    return any(bool((fit["r2"].notnull() & (fit["explained"] == 0)).any()) for fit in fits)


def naming_the_space(findings: Iterable[Finding], result: xr.Dataset) -> Iterator[Finding]:
    """The Markov paper blends logits, so a claim about weights says which blend it was judged on."""
    space = in_space(result, None)["space"].item()
    for finding in findings:
        named = replace(finding, measured=f"{finding.measured}\njudged in {space} space")
        yield finding if space == "prediction" else named


def at_a_limit(*shares: float) -> Obstacle | None:
    """Shares that are all next to 1, or all next to 0, leave no room for a difference."""
    ceiling = all(share >= 1 - SHARE_MARGIN for share in shares)
    floor = all(share <= SHARE_MARGIN for share in shares)
    return untestable(f"at the {'ceiling' if ceiling else 'floor'}", when=ceiling or floor)


@dataclass(frozen=True)
class Claim:
    """A statement of a paper, which is reproduced if all of its criteria are met.

    One seed says nothing of how runs vary, so it is inconclusive, as in `across_seeds`. The
    finding's note then says whether the claim holds in that seed.

    Attributes:
        each_seed: judge the range of the seeds' values, in place of the interval of their mean.
    """

    text: str
    criteria: tuple[Criterion, ...]
    each_seed: bool = False

    @property
    def rule(self) -> str:
        """The criteria in words."""
        demands = [
            f"{name} must be " + " and ".join(f"{each.must_be} {each.margin:g}" for each in same)
            for name, same in groupby(self.criteria, lambda criterion: criterion.name)
        ]
        words = "; ".join(demands)
        if not self.each_seed:
            return words
        return f"in each seed, {words}" if len(demands) > 1 else f"{words} in each seed"

    def worded(self, **names: object) -> "Claim":
        """The claim with the gaps in its text and in its criteria filled."""
        criteria = tuple(replace(each, name=each.name.format(**names)) for each in self.criteria)
        # `judge` formats the text again, and a user's name may hold braces.
        text = self.text.format(**names).replace("{", "{{").replace("}", "}}")
        return replace(self, text=text, criteria=criteria)

    def judge(
        self,
        *evidence: Evidence,
        measured: str,
        where: str,
        unless: Obstacle | None = None,
        poor_fit: object = False,
        **names: object,
    ) -> Finding:
        """`evidence` is for each criterion in turn, and `names` fill the gaps in the text.

        Evidence that comes from a `poor_fit` supports nothing.
        """
        estimates = [each.range if self.each_seed else each.mean for each in evidence]
        pairs = zip(self.criteria, estimates, strict=True)
        verdict = all_of(criterion.judge(estimate) for criterion, estimate in pairs)
        wording, note = WORDING[verdict], ""
        if unless is not None:
            wording, note = unless
        elif poor_fit and verdict == "supported":
            wording, note = "inconclusive", POOR_FITS
        elif (seeds := min(each.seeds for each in evidence)) < 2:
            wording = "inconclusive"
            note = f"{_ONE_SEED[verdict]} in the one seed" if seeds else "no run has finished"
        return Finding(self.text.format(**names), measured, wording, where, self.rule, note)


def claim(text: str, *criteria: Criterion, each_seed: bool = False) -> Claim:
    return Claim(text, criteria, each_seed)
