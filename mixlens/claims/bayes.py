"""The Bayes paper's claims about coins, grammatical accuracy and specialization."""

from collections.abc import Iterator
from itertools import permutations, product
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from mixlens.claims.judging import (
    FINE_MARGIN,
    SHARE_MARGIN,
    UNTRAINED,
    Claim,
    Evidence,
    Finding,
    Obstacle,
    at_a_limit,
    claim,
    conditions,
    difference,
    each_seed,
    evidence,
    evidence_of,
    magnitude,
    of_all_seeds,
    untestable,
)
from mixlens.interp.analyses.grammar import ID, THRESHOLD
from mixlens.interp.analyses.specialization import MARGIN
from mixlens.interp.axes import last_checkpoint, run_axes, slices
from mixlens.interp.interventions.knockout import INTACT
from mixlens.interp.results import provenance
from mixlens.interp.verdicts import Criterion

HEADLINE_LENGTH = 100
_ADVANTAGE = "the model's advantage, which is Bayes's error minus its own,"

INSIDE = claim(
    "Inside the training biases it beats Bayes", Criterion(_ADVANTAGE, above=FINE_MARGIN)
)
OUTSIDE = claim(
    f"Outside them it is no better than Bayes, to {FINE_MARGIN}",
    Criterion(_ADVANTAGE, below=FINE_MARGIN),
)
LITTLE_LEARNT = claim(
    "Little is learnt of a Markov chain: under 0.25 of its dependence",
    Criterion(
        "the predicted P(heads) after heads minus that after tails, as a share of the chain's,",
        below=0.25,
    ),
)
# Bayes is one of the tempered candidates, so the gain needs a margin to be able to fail.
TEMPERED = claim(
    "Tempered Bayes fits better than Bayes",
    Criterion("the gain, which is the fall in RMSE when Bayes is tempered,", above=FINE_MARGIN),
)
# Some window always fits best, but it is an attention span only if it explains the model.
SHORTER = claim(
    "Knockouts shorten the attention span at length {length}",
    Criterion("the best window after a knockout, as a share of that before,", below=0.9),
    Criterion("the share of knockouts that a window explains", above=0.5),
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
            for _, one in slices(part, ["length"] if "length" in part.dims else []):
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


NOISE = "noise"
CHANGE, UNCHANGED = "change", "none"
_FACTS = ["n_components", "types_per_component", "compositionality"]
_NESTED = "the mean nested OOD accuracy"
_AHEAD = Criterion("the transformers' accuracy minus Bayes's", above=SHARE_MARGIN)
_BEHIND = Criterion(_AHEAD.name, below=-SHARE_MARGIN)
_HIGHER = Criterion(
    "the nested OOD accuracy of the first setup minus that of the second", above=SHARE_MARGIN
)

TRAINED = claim(
    "Transformers complete the prompts of their training languages",
    Criterion("the mean ID accuracy of all runs", above=THRESHOLD),
)
THREE = claim(
    "Three Dyck-2 components give a nested OOD accuracy within the paper's 0.42 ± 0.24",
    Criterion(_NESTED, above=0.18),
    Criterion(_NESTED, below=0.66),
)
TEN = claim(
    "Ten Dyck-2 components give a nested OOD accuracy within the paper's 0.181 ± 0.123",
    Criterion(_NESTED, above=0.058),
    Criterion(_NESTED, below=0.304),
)
# The margins are the paper's mean plus its standard deviation, and its mean.
INCONSISTENT = claim(
    "Very good extrapolation is possible, but not consistently learnt",
    Criterion("the best seed's nested OOD accuracy", above=0.66),
    Criterion("that of the worst seed", below=0.42),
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
    Criterion("the size of its effect on nested OOD accuracy", above=2 * SHARE_MARGIN),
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
            yield from (_compared(stated, first, second) for stated in _on_mixtures(first, second))
        noises = first.noise, second.noise
        if noises == ("informative", "none") and first.differs_only_in(second, NOISE):
            yield _compared(NOISE_HELPS, first, second)
        if second.point.get(CHANGE) == UNCHANGED and first.differs_only_in(second, CHANGE):
            yield _compared(DECIDES, first, second, either_way=True)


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
    measured = f"{accuracy:.2f}"
    if len(each) > 1:
        measured += f", with a standard deviation of {each.std(ddof=1):.2f}"
    if len(each):
        measured += "; by seed: " + ", ".join(f"{value:.2f}" for value in each)
    where, unless = setup.where, setup.obstacle
    stated = THREE if setup.components == 3 else TEN
    yield stated.judge(accuracy, accuracy, measured=measured, where=where, unless=unless)
    if setup.components == 3 and len(each) != 1:
        ends = (of_all_seeds(end, len(each)) for end in (each.max(initial=0), each.min(initial=1)))
        yield INCONSISTENT.judge(*ends, measured=measured, where=where, unless=unless)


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


def _compared(stated: Claim, first: _Setup, second: _Setup, *, either_way: bool = False) -> Finding:
    """Judge the nested accuracy of `first` less that of `second`, or the size of that difference."""
    accuracies = first.kept()["accuracy"], second.kept()["accuracy"]
    gap = difference(*accuracies, sides=2 if either_way else 1).within(-1)
    a, b = first.accuracy(), second.accuracy()
    measured = f"{a:.2f} against {b:.2f}"
    if gap.seeds:
        measured += f": {gap:+.2f}"
    rival = {axis: at for axis, at in second.point.items() if at != first.point[axis]}
    return stated.judge(
        magnitude(gap) if either_way else gap,
        measured=measured,
        where=f"{first.where} against {_title(rival)}",
        unless=second.not_run or first.obstacle or second.obstacle or at_a_limit(a.value, b.value),
        factor=first.point.get(CHANGE),
    )


SPECIALIZED = claim(
    "Figure 6: some heads are specialized for a component",
    Criterion("the number of specialized parts", above=0),
    each_seed=True,
)
# Blind completions are right now and then, so a score just above 0 is no sign of knowledge.
SHARED = claim(
    "Figure 6: after any single knockout, each component keeps a tenth of its score",
    Criterion("the smallest share of its score that a component keeps", above=0.1),
    each_seed=True,
)


def specialization_findings(result: xr.Dataset) -> Iterator[Finding]:
    """Each run at its last checkpoint. One that scores nothing, or wasn't kept, is left out."""
    margin = provenance(result).get("settings", {}).get("margin", MARGIN)
    axes = run_axes(result)
    if "ablation" in result.dims:
        axes = [*axes, "ablation"]
    for where, part in slices(result, axes):
        ends = {name: last_checkpoint(run, "score") for name, run in each_seed(part)}
        runs = {
            name: run.drop_sel(part=INTACT)
            for name, run in ends.items()
            if run["specialization"].notnull().any() and ("kept" not in run or run["kept"])
        }
        finished = sum(bool(run["score"].count()) for run in ends.values())
        floor = untestable("the intact models are at the floor", when=finished and not runs)
        left_out = []
        if len(runs) < finished:
            left_out = [f"{finished - len(runs)} of {finished} runs learnt too little to be judged"]
        # A part whose interval reaches the margin may yet be specialized.
        possible = [(run["specialization_high"] >= margin).sum() for run in runs.values()]
        counts = evidence([run["specialized"].sum() for run in runs.values()], high=possible)
        lines = [name + _specialists(run) for name, run in runs.items()] + left_out
        yield SPECIALIZED.judge(counts, measured="\n".join(lines), where=where, unless=floor)
        least, low, high = (
            [1 - run[name].max().item() for run in runs.values()]
            for name in ("harm", "harm_high", "harm_low")
        )
        by_run = ", ".join(f"{share:.2f}" for share in least)
        lines = [f"the least that is kept, by run: {by_run}", *left_out] if runs else left_out
        kept = evidence(least, low, high)
        yield SHARED.judge(kept, measured="\n".join(lines), where=where, unless=floor)


def _specialists(run: xr.Dataset) -> str:
    columns = (run[name].values for name in ("part", "serves", "specialization"))
    words = [
        f"{part} serves {serves} ({index:.2f})"
        for part, serves, index in zip(*columns, strict=True)
        if serves
    ]
    largest = run["specialization"].max().item()
    return "; ".join(words) or f"none, the largest index being {largest:.2f}"
