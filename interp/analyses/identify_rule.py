"""The rule by which `identify` names an algorithm.

Descriptions are tried from the most exact to the least. Each is supported, refuted, or left open by
an interval that spans one of its thresholds. The answer is the first that is supported, together
with the open ones before it.
"""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import xarray as xr

from mixlens.errors import joined
from mixlens.interp.analyses import decomposition
from mixlens.interp.analyses.blend import MIN_WEIGHT
from mixlens.interp.analyses.implicit_prior import memorised_components
from mixlens.interp.analyses.statistics_fitting import (
    MIN_R2,
    NONE_OF_THESE,
    NOTHING,
    lowest_sufficient,
    named_in,
)
from mixlens.interp.bootstrap import Estimate
from mixlens.interp.verdicts import Verdict, above, all_of, below, until_supported, verdict_of
from mixlens.tasks.markov_mechanisms import MAX_ORDER
from mixlens.tasks.output import Output

ALONE = 0.9
"""A mechanism with this much of the weight names the algorithm alone."""
MOSTLY = 0.5
SHARPER = 1.15
"""A sharpness above this is overconfident, and one below its inverse is underconfident."""
TEMPERED = 2.5
"""Bayes above this temperature is tempered. With many states, exact Bayes is fitted at up to 2."""
# A prior's temperature and distances have no intervals. Other seeds move them by about this factor.
_REFIT = 1.15
# What Bayes reads under each form of evidence.
_READ_BY_BAYES = {"transitions": "bigram", "unigram": "unigram"}
_MEANINGS = {
    "UICL": "counting the states in the context",
    "BICL": "counting the transitions in the context",
    "ULBA": "retrieving a training chain by the counts of states",
    "BLBA": "retrieving a training chain by its transitions",
    "dMMSE": "retrieving a training task's weights",
    "ridge": "ridge regression on the context",
    "TICL": "counting the trigrams in the context",
    "TLBA": "retrieving a training chain by its trigrams",
    **{f"{n}ICL": f"counting the {n}-grams in the context" for n in range(4, MAX_ORDER + 2)},
    **{f"{n}LBA": f"retrieving a training chain by its {n}-grams" for n in range(4, MAX_ORDER + 2)},
    "retrieval": "Bayesian inference over the training components",
    "bayes": "Bayesian inference over the training components",
}


class Description(NamedTuple):
    """A short name, the words that follow "The model", and the mechanisms that make it up."""

    name: str
    words: str
    mechanisms: tuple[str, ...] = ()


Candidates = Iterator[tuple[Description, Verdict]]


def with_meaning(name: str) -> str:
    return f"{name} ({_MEANINGS[name]})" if name in _MEANINGS else name


def estimate_of(result: xr.Dataset, name: str) -> Estimate:
    return Estimate(*(result[name + end].values for end in ("", "_low", "_high")))


def _provided(
    verdicts: Iterable[Verdict], variants: Iterable[tuple[Description, Verdict]]
) -> Candidates:
    """Variants of one description, of which the last is sure to hold if all `verdicts` do."""
    shared = all_of(verdicts)
    for description, verdict in variants:
        yield description, all_of([shared, verdict])
        if verdict == "supported":
            return


@dataclass(frozen=True)
class Evidence:
    """One predictor's results, each None if it doesn't apply.

    Attributes:
        used: of `statistics_used`.
        fit: of `decompose`, with its controls.
        free: of `decompose` with a free sharpness, where one mechanism has most of that weight.
        prior: of `implicit_prior`.
    """

    used: xr.Dataset | None
    fit: xr.Dataset | None
    free: xr.Dataset | None
    prior: xr.Dataset | None
    output: Output

    @cached_property
    def descriptions(self) -> list[Description]:
        """Every description that the data leave open, the most exact first."""
        return until_supported(
            itertools.chain(
                self._as_null(),
                self._as_tied(),
                self._as_mechanism(),
                self._as_faint(),
                self._as_blend(),
                self._as_bayes(),
                self._as_function(),
            )
        )

    @property
    def algorithm(self) -> str:
        return " or ".join(each.name for each in self.descriptions)

    @cached_property
    def reads(self) -> list[str]:
        """The answers that `statistics_used` leaves open."""
        if self.used is None:
            return [NONE_OF_THESE]
        names = [NOTHING, *self.used["statistic"].values.tolist(), NONE_OF_THESE]
        return named_in(self.used["reads"].item(), names)

    @property
    def ceiling_suffices(self) -> bool:
        """Whether only the regression falls short, and not the statistic."""
        if self.used is None or self.reads != [NONE_OF_THESE]:
            return False
        return bool(self.used["ceiling_low"] >= MIN_R2)

    def _suffices(self, fit: xr.Dataset) -> Verdict:
        """Whether a fit is good, and about as good as the best statistic."""
        r2 = estimate_of(fit, "r2")
        if self.used is None or self.used["best_r2"].isnull():
            return above(r2, MIN_R2)
        needed = estimate_of(self.used, "best_r2").mapped(lowest_sufficient)
        return above(r2.minus(needed), 0)

    def _as_null(self) -> Candidates:
        if NOTHING in self.reads:
            null = "0" if self.output.real else "the uniform distribution"
            description = Description(
                self.output.null_name, f"predicts {null}, whatever its context"
            )
            yield description, "supported" if self.reads == [NOTHING] else "inconclusive"

    def _as_tied(self) -> Candidates:
        """Mechanisms that predict alike share their weight in any way, so the others' bound it."""
        if (fit := self.fit) is None:
            return
        leader, names = fit["leader"].item(), fit["mechanism"].values.tolist()
        if leader not in names:
            tied = named_in(leader, names)
            rest = estimate_of(fit.drop_sel(mechanism=tied), "weight").mapped(np.sum)
            words = f"runs {leader}, which predict alike on this task"
            verdict = all_of([self._suffices(fit), below(rest, 1 - ALONE)])
            yield Description(leader, words, tuple(tied)), verdict

    def _as_mechanism(self) -> Candidates:
        if self.fit is None or (free := self.free) is None:
            return
        top = free.isel(mechanism=int(free["weight"].values.argmax()))
        name, sharpness = top["mechanism"].item(), estimate_of(top, "sharpness")
        if name == self.output.null_name or not self.fit["survives"].sel(mechanism=name):
            return
        runs = f"runs {with_meaning(name)}"
        more, less = (
            ("amplified", "shrunken") if self.output.real else ("overconfident", "underconfident")
        )
        outputs = "predictions" if self.output.real else "logits"

        def scaled(kind: str) -> Description:
            words = f"{runs}, but is {kind}: its {outputs} are {sharpness.value:.2g} times as large"
            return Description(f"{kind} {name}", words, (name,))

        variants: list[tuple[Description, Verdict]] = [
            (scaled(more), above(sharpness, SHARPER)),
            (scaled(less), below(sharpness, 1 / SHARPER)),
            (Description(name, runs, (name,)), "supported"),
        ]
        alone = above(estimate_of(top, "weight"), ALONE)
        yield from _provided([self._suffices(free), alone], variants)

    def _as_faint(self) -> Candidates:
        """Some prior fits even the slight preferences of an untrained model."""
        if (fit := self.fit) is not None and fit["explained"]:
            null = self.output.null_name
            verdict = above(estimate_of(fit.sel(mechanism=null), "weight"), ALONE)
            yield (
                Description(f"nearly {null}", f"makes predictions that are nearly {null}"),
                verdict,
            )

    def _as_blend(self) -> Candidates:
        if (fit := self.fit) is None:
            return
        verdicts = [self._suffices(fit)]
        bayes = next((verdict for _, verdict in self._as_bayes()), "refuted")
        if self.prior is not None and bayes != "refuted":
            # The blend gives way to Bayes only if that surely holds, and surely fits better.
            better = above(estimate_of(fit, "r2").minus(estimate_of(self.prior, "r2")), 0)
            doubtful = better == "refuted" and bayes == "inconclusive"
            verdicts.append("inconclusive" if doubtful else better)
        possible, certain = (
            fit.sel(mechanism=fit[end] >= MIN_WEIGHT) for end in ("weight_high", "weight_low")
        )
        settled = possible.sizes["mechanism"] == certain.sizes["mechanism"]
        variants: list[tuple[Description, Verdict]] = []
        for members in [certain] if settled else [possible, certain]:
            names = members["mechanism"].values.tolist()
            if len(names) > 1 and members["survives"].all():
                words = f"behaves like a blend of {joined(map(with_meaning, names))}"
                sure = members is certain and bool(possible["survives"].all())
                description = Description(f"blend of {joined(names)}", words, tuple(names))
                variants.append((description, "supported" if sure else "inconclusive"))
        yield from _provided(verdicts, variants)

    def _as_bayes(self) -> Candidates:
        """Counting in context is Bayes too, so the model must read what a finite pool needs."""
        if (prior := self.prior) is None or prior["window"].notnull():
            return
        evidence = prior["evidence"].item()
        needed = [name in (_READ_BY_BAYES[evidence], NONE_OF_THESE) for name in self.reads]
        reads = verdict_of(True if all(needed) else None if any(needed) else False)
        temperature = float(prior["temperature"])
        pool, known = _pool(prior)
        name, words = f"Bayes over {pool}", f"behaves like Bayesian inference over {pool}"
        if "matrices" in prior and evidence == "unigram":
            name, words = f"unigram {name}", f"{words}, from the counts of states alone"
        # In a prior that it made up, the atoms' spread and the temperature can offset each other.
        if known and temperature > TEMPERED / _REFIT:
            name = (
                f"{'tempered' if temperature > TEMPERED * _REFIT else 'plain or tempered'} {name}"
            )
            words += f", and needs {temperature:.1f} times the evidence to be as sure"
        yield Description(name, words), all_of([above(estimate_of(prior, "r2"), MIN_R2), reads])

    def _as_function(self) -> Candidates:
        """What is left: the statistics that it may read, and the mechanism that it is nearest to."""
        statistics = [name for name in self.reads if name not in (NOTHING, NONE_OF_THESE)]
        function = f"function of {' or '.join(statistics)}"
        for leader, verdict in self._leader():
            # "mostly" only adds to a statistic's name, so there it is left out unless it is sure.
            if verdict == "supported" or not statistics:
                name = f"mostly {leader} ({function})" if statistics else f"mostly {leader}"
                yield Description(name, f"mostly runs {with_meaning(leader)}"), verdict
        if statistics:
            unnamed = Description(function, "runs no known algorithm exactly")
            yield unnamed, "inconclusive" if NONE_OF_THESE in self.reads else "supported"
        words = "could not be named" if self.ceiling_suffices else "fits none of these descriptions"
        yield Description(NONE_OF_THESE, words), "supported"

    def _leader(self) -> Iterator[tuple[str, Verdict]]:
        """The heaviest mechanism, and whether it has over half of the weight of a good fit."""
        if (fit := self.fit) is None:
            return
        if (used := self.used) is not None:
            # A window or a lag says more of the model than a mechanism that has none.
            read = used["parameter"].where(used["statistic"].isin(self.reads))
            if np.isfinite(read).any():
                return
        top = fit.isel(mechanism=int(fit["weight"].values.argmax()))
        if top["survives"] and (name := top["mechanism"].item()) != self.output.null_name:
            good = above(estimate_of(fit, "r2"), decomposition.MIN_R2)
            yield name, all_of([good, above(estimate_of(top, "weight"), MOSTLY)])


def _pool(prior: xr.Dataset) -> tuple[str, bool]:
    """The pools that a prior may be over, in words, and whether it has training components."""
    distance, threshold = prior["distance"].values, prior["threshold"].values
    called, n = prior["memorised"].values, len(distance)
    strict, lenient = (memorised_components(distance, threshold * x) for x in (1 / _REFIT, _REFIT))
    fewest = (called & (strict | (distance < threshold / 2))).sum()
    most = (called | lenient).sum()
    amounts = {"all": most == n, "part": max(fewest, 1) <= min(most, n - 1)}
    amount = " or ".join(word for word, possible in amounts.items() if possible)
    pools = {"": [], "all": ["the training pool"]}.get(amount, [f"{amount} of the training pool"])
    return " or ".join(pools if fewest else [*pools, "a prior of its own"]), bool(called.any())
