"""A paper's claim with its rules, and the one way in which a study judges it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import xarray as xr

from mixlens.interp.results.axes import in_space
from mixlens.interp.stats.verdicts import Rule, Verdict, all_of
from mixlens.studies.claims.evidence import Evidence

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
    """A statement of a paper, which is reproduced if all of its rules are met.

    One seed says nothing of how runs vary, so it is inconclusive, as in `across_seeds`. The
    finding's note then says whether the claim holds in that seed.
    """

    text: str
    rules: tuple[Rule, ...]

    @property
    def rule(self) -> str:
        """The rules in words. What holds of them all is said once."""
        if len(self.rules) > 1 and all(rule.each_seed for rule in self.rules):
            each = (str(replace(rule, each_seed=False)) for rule in self.rules)
            return f"in each seed, {'; '.join(each)}"
        return "; ".join(map(str, self.rules))

    def worded(self, **names: object) -> "Claim":
        """The claim with the gaps in its text and in its rules filled."""
        rules = (replace(rule, quantity=rule.quantity.format(**names)) for rule in self.rules)
        # `judge` formats the text again, and a user's name may hold braces.
        text = self.text.format(**names).replace("{", "{{").replace("}", "}}")
        return Claim(text, tuple(rules))

    def judge(
        self,
        *evidence: Evidence,
        measured: str,
        where: str,
        unless: Obstacle | None = None,
        poor_fit: object = False,
        **names: object,
    ) -> Finding:
        """`evidence` is for each rule in turn, and `names` fill the gaps in the text.

        Evidence that comes from a `poor_fit` supports nothing.
        """
        pairs = zip(self.rules, evidence, strict=True)
        verdict = all_of(rule.judge(e.range if rule.each_seed else e.mean) for rule, e in pairs)
        wording, note = WORDING[verdict], ""
        if unless is not None:
            wording, note = unless
        elif poor_fit and verdict == "supported":
            wording, note = "inconclusive", POOR_FITS
        elif (seeds := min(each.seeds for each in evidence)) < 2:
            wording = "inconclusive"
            note = f"{_ONE_SEED[verdict]} in the one seed" if seeds else "no run has finished"
        return Finding(self.text.format(**names), measured, wording, where, self.rule, note)


def claim(text: str, *rules: Rule) -> Claim:
    return Claim(text, rules)
