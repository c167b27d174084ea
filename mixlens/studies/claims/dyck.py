"""The claims of the Bayes paper's Figures 5, 6 and 10, judged on a study's runs."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
import scipy.stats
import xarray as xr

from mixlens.interp.analyses.by_task.grammar_accuracy import ID
from mixlens.interp.interventions.knockout import INTACT
from mixlens.interp.results.axes import run_axes, slices
from mixlens.interp.results.timeline import last_checkpoint
from mixlens.interp.stats.bootstrap import LEVEL, Estimate
from mixlens.interp.stats.verdicts import Verdict, above, all_of, below, unanimous, verdict_of
from mixlens.studies.claims.finding import WORDING, Finding, finding, seed_mean

# Blind completions are right now and then, so a score just above 0 is no sign of knowledge.
KEPT = 0.1

_Check = tuple[str, Verdict]


class _Setup(NamedTuple):
    """The seeds of one training setup, a checkpoint each. `where` names it, but for its noise."""

    where: str
    noise: str
    runs: xr.Dataset

    def accuracy(self, language: str = "nested") -> xr.DataArray:
        return self.runs["accuracy"].where(self.runs["kept"]).sel(language=language)

    def fact(self, name: str, **at: str) -> float:
        """What is the same for every seed."""
        return float(self.runs[name].sel(at).mean())

    def cell(self, language: str) -> str:
        return ", ".join(filter(None, [self.where, language]))

    @property
    def tests(self) -> list[str]:
        return [name for name in self.runs["language"].values.tolist() if name != ID]

    @property
    def is_three_dyck_2(self) -> bool:
        return self.fact("n_components") == 3 and self.fact("types_per_component") == 2


def _setups(selected: xr.Dataset) -> Iterator[_Setup]:
    axes = run_axes(selected)
    for where, part in slices(selected, [axis for axis in axes if axis != "noise"]):
        for _, runs in slices(part, [axis for axis in axes if axis == "noise"]):
            if noises := [noise for noise in runs["training_noise"].values.flat if noise]:
                yield _Setup(where, str(noises[0]), runs)


def _everywhere(claim: str, checks: Sequence[_Check]) -> Iterator[Finding]:
    """A claim about every case, which one clear exception refutes."""
    verdicts = {verdict for _, verdict in checks}
    lines = [line + f": {WORDING[verdict]}" * (len(verdicts) > 1) for line, verdict in checks]
    if checks:
        yield finding(claim, "\n".join(lines), all_of(verdicts))


def _difference(first: xr.DataArray, second: xr.DataArray) -> Estimate:
    """The difference of two means over independent seeds, with Welch's interval."""
    a, b = (x.values[np.isfinite(x.values)].reshape(-1) for x in (first, second))
    gap = seed_mean(first).value - seed_mean(second).value
    if min(len(a), len(b)) < 2:
        return Estimate(gap, gap * np.nan, gap * np.nan)
    if not np.ptp(a) and not np.ptp(b):
        return Estimate(gap, gap, gap)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # one side may be constant
        welch = scipy.stats.ttest_ind(a, b, equal_var=False)
        return Estimate(gap, *welch.confidence_interval(LEVEL))


def _against_bayes(setups: list[_Setup], noise: str, weighting: str, *, wins: bool) -> list[_Check]:
    checks, bayes = [], {"bayes_noise": noise, "weighting": weighting}
    for setup in (setup for setup in setups if "bayes_accuracy" in setup.runs):
        for language in setup.tests:
            own = seed_mean(setup.accuracy(language))
            rival = setup.fact("bayes_accuracy", language=language, **bayes)
            verdict = above(own, rival) if wins else below(own, rival)
            checks.append((f"{setup.cell(language)}: {own:.2f} against {rival:.2f}", verdict))
    return checks


def _higher(pairs: Iterable[Sequence[_Setup]]) -> list[_Check]:
    """Whether the first of each pair has the higher nested accuracy."""
    checks = []
    for first, second in pairs:
        gap = _difference(first.accuracy(), second.accuracy())
        names = " less ".join(dict.fromkeys([first.where, second.where])) or "difference"
        checks.append((f"{names}: {gap:+.2f}", above(gap, 0)))
    return checks


def accuracy_findings(selected: xr.Dataset) -> Iterator[Finding]:
    """`selected` is a result of `select_runs`."""
    setups = list(_setups(selected))
    plain = [setup for setup in setups if setup.noise == "none"]
    three = [setup for setup in plain if setup.is_three_dyck_2]
    kept = selected["kept"].values[selected["validation"].notnull().values].tolist()
    yield finding(
        "Transformers complete the prompts of their training languages",
        f"{sum(kept)} of {len(kept)} runs are kept, with a mean ID accuracy of "
        f"{selected['accuracy'].sel(language=ID).mean().item():.2f} over all\n"
        f"selected: {selected['rule'].item()}",
        unanimous(map(verdict_of, kept)),
    )
    yield from _everywhere(
        "Figure 5: transformers beat Bayes with uninformative noise on every OOD task",
        _against_bayes(plain, "uninformative", "posterior", wins=True),
    )
    for weighting, name in {"vote": "an equal vote", "tempered": "tempering at 0.01"}.items():
        yield from _everywhere(
            f"Figure 5: on three Dyck-2 components, majority voting by {name} beats transformers",
            _against_bayes(three, "uninformative", weighting, wins=False),
        )
    by_size = ([s for s in plain if s.fact("types_per_component") == size] for size in (2, 1))
    yield from _everywhere(
        "Figure 5: nesting is easier to compose from Dyck-2 components than from Dyck-1",
        _higher(product(*by_size)),
    )
    informed = [setup for setup in setups if setup.noise == "informative"]
    yield from _everywhere(
        "Figure 10: Bayes with informative noise beats the transformers trained on that noise",
        _against_bayes(informed, "informative", "posterior", wins=False),
    )
    twins = [(a, b) for a in informed for b in plain if a.where == b.where]
    yield from _everywhere(
        "Figure 10: training on informative noise raises a nested OOD accuracy that is below 1",
        _higher((a, b) for a, b in twins if b.accuracy().mean() != 1),
    )
    yield from _everywhere(
        "Ten Dyck-2 components give a lower nested OOD accuracy than three",
        _higher(product(three, [setup for setup in plain if setup.fact("n_components") == 10])),
    )


def specialization_findings(result: xr.Dataset) -> Iterator[Finding]:
    """Each run at its last checkpoint; one whose intact model scores nothing can't be judged."""
    for where, part in slices(result, run_axes(result)):
        seeds = slices(part, run_axes(part, seeds=True))
        runs = [(name, last_checkpoint(run, "score").drop_sel(part=INTACT)) for name, run in seeds]
        runs = [(f"{name}: " * bool(name), run) for name, run in runs]
        claim = "Figure 6: some heads are specialized for a component"
        measured = "\n".join(name + _specialists(run) for name, run in runs)
        verdict = unanimous(_judged(run, run["specialized"].any().item()) for _, run in runs)
        yield finding(claim, measured, verdict, where)
        claim = "Figure 6: after any single knockout, each component keeps a tenth of its score"
        least = ", ".join(f"{1 - run['harm'].max().item():.2f}" for _, run in runs)
        verdict = unanimous(_judged(run, _survives(run)) for _, run in runs)
        yield finding(claim, f"the least that is kept, by run: {least}", verdict, where)


def _judged(run: xr.Dataset, holds: bool | None) -> Verdict:
    return verdict_of(holds if run["specialization"].notnull().any() else None)


def _survives(run: xr.Dataset) -> bool | None:
    if run["harm_high"].max() <= 1 - KEPT:
        return True
    return False if run["harm_low"].max() > 1 - KEPT else None


def _specialists(run: xr.Dataset) -> str:
    columns = (run[name].values for name in ("part", "serves", "specialization"))
    words = [
        f"{part} serves {serves} ({index:.2f})"
        for part, serves, index in zip(*columns, strict=True)
        if serves
    ]
    largest = run["specialization"].max().item()
    return "; ".join(words) or f"none, the largest index being {largest:.2f}"
