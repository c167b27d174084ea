"""The Bayes paper's claims about grammatical accuracy: its Figures 5 and 10, and their ablations."""

from collections.abc import Iterator
from itertools import permutations, product
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from mixlens.interp.analyses.by_task.grammar_accuracy import ID
from mixlens.interp.analyses.by_task.selection import THRESHOLD
from mixlens.interp.results.axes import run_axes
from mixlens.interp.stats.verdicts import Rule
from mixlens.studies.claims.evidence import (
    Evidence,
    difference,
    evidence_of,
    magnitude,
    of_all_seeds,
)
from mixlens.studies.claims.finding import (
    SHARE_MARGIN,
    Claim,
    Finding,
    Obstacle,
    at_a_limit,
    claim,
    untestable,
)

NOISE = "noise"
CHANGE, UNCHANGED = "change", "none"
_FACTS = ["n_components", "types_per_component", "compositionality"]
_AHEAD = Rule("the transformers' accuracy minus Bayes's", above=SHARE_MARGIN)
_BEHIND = Rule(_AHEAD.quantity, below=-SHARE_MARGIN)
_HIGHER = Rule(
    "the nested OOD accuracy of the first setup minus that of the second", above=SHARE_MARGIN
)

TRAINED = claim(
    "Transformers complete the prompts of their training languages",
    Rule("the mean ID accuracy of all runs", above=THRESHOLD),
)
THREE = claim(
    "Three Dyck-2 components give a nested OOD accuracy within the paper's 0.42 ± 0.24",
    Rule("the mean nested OOD accuracy", above=0.18, below=0.66),
)
TEN = claim(
    "Ten Dyck-2 components give a nested OOD accuracy within the paper's 0.181 ± 0.123",
    Rule("the mean nested OOD accuracy", above=0.058, below=0.304),
)
# The margins are the paper's mean plus its standard deviation, and its mean.
INCONSISTENT = claim(
    "Very good extrapolation is possible, but not consistently learnt",
    Rule("the best seed's nested OOD accuracy", above=0.66),
    Rule("that of the worst seed", below=0.42),
)
BEAT_BAYES = claim("Figure 5: transformers beat Bayes with uninformative noise", _AHEAD)
VOTING = claim(
    "Figure 5: on three Dyck-2 components, majority voting by {method} beats transformers", _BEHIND
)
INFORMED_BAYES = claim(
    "Figure 10: Bayes with informative noise beats the transformers trained on that noise", _BEHIND
)
EASIER = claim(
    "Figure 5: nesting is easier to compose from Dyck-2 components than from Dyck-1", _HIGHER
)
COMPOSITIONAL = claim(
    "Table 3: of mixtures with equally large components, the more compositional is easier", _HIGHER
)
TEN_DROP = claim("Ten Dyck-2 components give a lower nested OOD accuracy than three", _HIGHER)
NOISE_HELPS = claim(
    "Figure 10: training on informative noise raises the nested OOD accuracy", _HIGHER
)
DECIDES = claim(
    "A change of the {factor} decides whether a model composes",
    Rule("the size of its effect on nested OOD accuracy", above=2 * SHARE_MARGIN),
)
_VOTES = {"vote": "an equal vote", "tempered": "tempering at 0.01"}


class _Setup(NamedTuple):
    """The seeds of one training setup, a checkpoint each, at one `point` of the sweep's axes."""

    point: dict[str, Any]
    runs: xr.Dataset
    noise: str
    components: float
    types: float
    compositionality: float

    @property
    def where(self) -> str:
        return _title(self.point)

    def kept(self, language: str = "nested") -> xr.Dataset:
        names = [name for name in self.runs if str(name).startswith("accuracy")]
        return self.runs[names].where(self.runs["kept"]).sel(language=language)

    def accuracy(self, language: str = "nested") -> Evidence:
        return evidence_of(self.kept(language), "accuracy").within()

    def differs_only_in(self, other: "_Setup", *axes: str) -> bool:
        return all(axis in axes or other.point[axis] == at for axis, at in self.point.items())

    @property
    def not_run(self) -> Obstacle | None:
        return None if self.runs["validation"].count() else Obstacle("not run", "")

    @property
    def obstacle(self) -> Obstacle | None:
        why = "no run learnt its training languages"
        return self.not_run or untestable(why, when=not self.runs["kept"].any())


def _title(point: dict[str, Any]) -> str:
    return ", ".join(f"{axis} = {value}" for axis, value in point.items())


def _mixture_axes(facts: xr.Dataset, axes: list[str]) -> list[str]:
    spread = {axis: (facts.max(axis) - facts.min(axis)).to_dataarray() for axis in axes}
    return [axis for axis in axes if axis in ("mixture", "components") or (spread[axis] > 0).any()]


def _setups(selected: xr.Dataset, facts: xr.Dataset, mixture: list[str]) -> Iterator[_Setup]:
    """One that wasn't run takes the facts of its mixture from those that were."""
    axes = run_axes(selected)
    for values in product(*(selected[axis].values.tolist() for axis in axes)):
        point = dict(zip(axes, values, strict=True))
        runs, known = selected.sel(point), facts.sel({a: point[a] for a in mixture}).max()
        noises = [n for part in (runs, selected) for n in part["training_noise"].values.flat if n]
        noise = str(point.get(NOISE, next(iter(noises), "")))
        yield _Setup(point, runs, noise, *(known[name].item() for name in _FACTS))


def accuracy_findings(selected: xr.Dataset) -> Iterator[Finding]:
    """`selected` is a result of `select_runs`."""
    facts = selected[_FACTS].isel(language=-1, missing_dims="ignore")
    mixture = _mixture_axes(facts, run_axes(selected))
    setups = list(_setups(selected, facts, mixture))
    for setup in setups:
        yield _trained(setup)
        if not setup.not_run:
            yield from _of_one(setup)
    for first, second in permutations(setups, 2):
        if first.noise == second.noise == "none" and first.differs_only_in(second, *mixture):
            yield from (_higher(stated, first, second) for stated in _on_mixtures(first, second))
        noises = first.noise, second.noise
        if noises == ("informative", "none") and first.differs_only_in(second, NOISE):
            yield _higher(NOISE_HELPS, first, second)
        if second.point.get(CHANGE) == UNCHANGED and first.differs_only_in(second, CHANGE):
            yield _decides(first, second)


def _trained(setup: _Setup) -> Finding:
    runs = setup.runs
    accuracy = evidence_of(runs.sel(language=ID), "accuracy").within()
    measured = (
        f"{int(runs['kept'].sum())} of {accuracy.seeds} runs are kept; the ID accuracy of all is "
        f"{accuracy:.2f}\nselected: {runs['rule'].item()}"
    )
    measured = "no run has finished" if setup.not_run else measured
    return TRAINED.judge(accuracy, measured=measured, where=setup.where, unless=setup.not_run)


def _of_one(setup: _Setup) -> Iterator[Finding]:
    plain = setup.noise == "none"
    dyck_2 = setup.components if plain and setup.types == 2 else None
    if dyck_2 in (3, 10):
        yield from _against_the_paper(setup)
    if plain:
        yield from _against_bayes(BEAT_BAYES, setup, "uninformative", "posterior")
    for weighting in _VOTES if dyck_2 == 3 else ():
        yield from _against_bayes(VOTING, setup, "uninformative", weighting)
    if setup.noise == "informative":
        yield from _against_bayes(INFORMED_BAYES, setup, "informative", "posterior")


def _against_the_paper(setup: _Setup) -> Iterator[Finding]:
    accuracy, each = setup.accuracy(), setup.kept()["accuracy"].values.reshape(-1)
    each = each[np.isfinite(each)]
    spread = f", with a standard deviation of {each.std(ddof=1):.2f}" if len(each) > 1 else ""
    by_seed = ", ".join(f"{value:.2f}" for value in each)
    measured = f"{accuracy:.2f}{spread}" + f"; by seed: {by_seed}" * bool(by_seed)
    about: Any = {"measured": measured, "where": setup.where, "unless": setup.obstacle}
    yield (THREE if setup.components == 3 else TEN).judge(accuracy, **about)
    if setup.components == 3 and len(each) != 1:
        ends = (of_all_seeds(end, len(each)) for end in (each.max(initial=0), each.min(initial=1)))
        yield INCONSISTENT.judge(*ends, **about)


def _against_bayes(stated: Claim, setup: _Setup, noise: str, weighting: str) -> Iterator[Finding]:
    if "bayes_accuracy" not in setup.runs:
        return
    rivals = setup.runs["bayes_accuracy"].sel(bayes_noise=noise, weighting=weighting)
    for language in (name for name in rivals["language"].values.tolist() if name != ID):
        own, rival = setup.accuracy(language), rivals.sel(language=language).mean().item()
        yield stated.judge(
            own.less(rival),
            measured=f"{own:.2f} against {rival:.2f}",
            where=", ".join(filter(None, [setup.where, language])),
            unless=setup.obstacle or at_a_limit(own.value, rival),
            method=_VOTES.get(weighting),
        )


def _on_mixtures(first: _Setup, second: _Setup) -> Iterator[Claim]:
    """The claims by which the first of two mixtures gives the higher accuracy."""
    if (first.types, second.types) == (2, 1):
        yield EASIER
    if first.types == second.types and first.compositionality > second.compositionality:
        yield COMPOSITIONAL
    if (first.types, second.types, first.components, second.components) == (2, 2, 3, 10):
        yield TEN_DROP


def _compared(first: _Setup, second: _Setup, sides: int = 1) -> tuple[Evidence, dict[str, Any]]:
    """The difference in nested accuracy, and the other arguments of `Claim.judge`."""
    gap = difference(first.kept()["accuracy"], second.kept()["accuracy"], sides=sides).within(-1)
    a, b = first.accuracy(), second.accuracy()
    rival = {axis: at for axis, at in second.point.items() if at != first.point[axis]}
    return gap, {
        "measured": f"{a:.2f} against {b:.2f}" + f": {gap:+.2f}" * bool(gap.seeds),
        "where": f"{first.where} against {_title(rival)}",
        "unless": second.not_run
        or first.obstacle
        or second.obstacle
        or at_a_limit(a.value, b.value),
    }


def _higher(stated: Claim, first: _Setup, second: _Setup) -> Finding:
    gap, about = _compared(first, second)
    return stated.judge(gap, **about)


def _decides(changed: _Setup, unchanged: _Setup) -> Finding:
    gap, about = _compared(changed, unchanged, sides=2)
    return DECIDES.judge(magnitude(gap), factor=changed.point[CHANGE], **about)
