"""What a predictor reads, which mechanisms fit it and what it has memorised, as one answer."""

import copy
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Annotated, Any, TypeVar

import xarray as xr
from annotated_types import Ge, Le

from mixlens.errors import MixlensError
from mixlens.interp.analyses.algorithms.identify_rule import MOSTLY, Evidence
from mixlens.interp.analyses.algorithms.identify_words import answer, what_it_reads
from mixlens.interp.analyses.algorithms.implicit_prior import PriorFitter
from mixlens.interp.analyses.algorithms.prior_prompts import WithPrior
from mixlens.interp.analyses.algorithms.statistics import StatisticsReader
from mixlens.interp.analyses.algorithms.statistics_inputs import Statistics
from mixlens.interp.analyses.mechanisms.decomposition import Decomposer
from mixlens.interp.analyses.mechanisms.outputs import Mechanisms
from mixlens.interp.inputs.options import Seed
from mixlens.interp.inputs.positions import Positions, describe
from mixlens.interp.lifting.declaring import analysis
from mixlens.interp.lifting.lift import Source, lift, task_or_default
from mixlens.interp.predictors.calling import Caller
from mixlens.interp.results.provenance import make_result
from mixlens.tasks.output import output_of
from mixlens.tasks.storage import describe_task
from mixlens.tasks.task import Task, require_task

T = TypeVar("T")

_FEWEST_FOR_A_PRIOR = 200
# The variables that are kept of each analysis, and their names here. Intervals come with them.
_KEPT = {
    "statistics_used": {"r2": "statistic_r2", "ceiling": "ceiling"},
    "decompose": {
        "r2": "mechanisms_r2",
        **{name: name for name in ("weight", "survives", "failed_control", "weight_placebo")},
        **{name: name for name in ("weight_free", "sharpness", "r2_free")},
    },
    "implicit_prior": {
        "r2": "prior_r2",
        **{name: name for name in ("temperature", "evidence", "memorised", "n_memorised")},
    },
}


@dataclass(eq=False)
class Identifier:
    """The options of `identify`, and all its work that needs no predictor. Call it with one.

    Args:
        statistics: statistics of your own by name, or the names of those to try, as in
            `statistics_used`.
        positions: where the statistics and the mechanisms are fitted, such as "50%:". By default
            everywhere. The prior is always fitted over the whole prompt.
        prior: also fit the implicit prior, if the task is a mixture of chains, coins or urns.
        n_sequences: how many sequences each analysis samples; the prior takes at least 200. By
            default each has its own default.
    """

    task: Task
    _: KW_ONLY
    statistics: Statistics = None
    mechanisms: Mechanisms = None
    positions: Positions = None
    prior: bool = True
    n_sequences: Annotated[int, Ge(8), Le(10**6)] | None = None
    seed: Seed = 0

    def __post_init__(self) -> None:
        task, n = require_task(self.task), self.n_sequences
        shared: Any = {"positions": self.positions, "seed": self.seed}
        shared |= {} if n is None else {"n_sequences": n}
        self._left_out: dict[str, str] = {}
        reader = partial(StatisticsReader, task, statistics=self.statistics, **shared)
        self._reader = self._prepared("statistics_used", reader, asked=self.statistics is not None)
        self._decomposer: Decomposer | None = None
        if (asked := self.mechanisms is not None) or task.mechanisms():
            decomposer = partial(Decomposer, task, mechanisms=self.mechanisms, **shared)
            self._decomposer = self._prepared("decompose", decomposer, asked=asked)
        if self._reader is None and self._decomposer is None:
            raise MixlensError(self._left_out["statistics_used"])
        self._fitter: PriorFitter | None = None
        if self.prior and isinstance(task, WithPrior):
            size = n and max(n, _FEWEST_FOR_A_PRIOR)
            fitter = partial(PriorFitter, task, n_sequences=size, seed=self.seed)
            self._fitter = self._prepared("implicit_prior", fitter, asked=False)
        self._settings = {"task": describe_task(task), "positions": describe(self.positions)}
        if (output := output_of(task)).real:
            self._settings["output"] = repr(output)

    def _prepared(self, name: str, prepare: Callable[[], T], *, asked: bool) -> T | None:
        """A task past one analysis's limits still gets the others, unless that one was `asked` for."""
        try:
            return prepare()
        except MixlensError as error:
            if asked:
                raise
            self._left_out[name] = str(error)
            return None

    def _decomposed(self, predictor: Any) -> tuple[xr.Dataset | None, xr.Dataset | None]:
        """The blend; and if one mechanism may be all of it, the free fit with its intervals."""
        if (decomposer := self._decomposer) is None:
            return None, None
        caller = Caller(predictor, onto=decomposer.device)
        predictions = [part.predictions(caller) for part in decomposer.parts]
        fit = decomposer.of_predictions(*predictions)
        if fit["sharpened"]:
            return fit, fit
        if fit["weight_free"].max() <= MOSTLY:
            return fit, None
        free = copy.copy(decomposer)
        free.scale, free.controls = "free", False
        return fit, free.of_predictions(*predictions)

    def __call__(self, predictor: Any) -> xr.Dataset:
        used = None if self._reader is None else self._reader(predictor)
        fit, free = self._decomposed(predictor)
        prior = None if self._fitter is None else self._fitter(predictor)
        evidence = Evidence(used, fit, free, prior, output_of(self.task))
        missing = [f"{name} was left out, because {why}." for name, why in self._left_out.items()]
        variables: dict[str, Any] = {"answer": " ".join([answer(evidence), *missing])}
        variables["algorithm"] = evidence.algorithm
        if used is not None:
            variables["reads"], r2 = what_it_reads(evidence)
            variables |= r2.variables("r2")
        for result, kept in zip((used, fit, prior), _KEPT.values(), strict=True):
            variables |= {
                new + end: result[old + end].reset_coords(drop=True)
                for old, new in kept.items()
                for end in ("", "_low", "_high")
                if result is not None and old + end in result
            }
        # Poor fits and failed controls are part of the answer, so they need no warning.
        warnings = [] if self._reader is None else self._reader.few_held_out
        return make_result("identify", variables, settings=self._settings, warnings=warnings)


@analysis(options_of=Identifier)
def identify(predictor: Source, task: Task | None = None, **options: Any) -> xr.Dataset:
    """Say in a few sentences which algorithm a predictor runs, and on what evidence.

    It runs `statistics_used`, `decompose` with its controls, and `implicit_prior`. A task without
    mechanisms or without such a prior gets a shorter answer, and the result lacks those variables.

    Returns:
        `answer`, the sentences. `algorithm`, a short name: a mechanism's, perhaps "overconfident" or
        "underconfident"; "blend of …"; "Bayes over …" a pool, perhaps "tempered" or "unigram";
        "function of …" a statistic, where nothing more exact fits, with "mostly …" before it if
        one mechanism has over half of the weight; "uniform" or "nearly uniform"; or "none of these".
        Where an interval spans the threshold between two names, both are given, joined by "or". On a
        real-valued task a mechanism is "amplified" or "shrunken", and "zero" replaces "uniform".

        From `statistics_used`: `reads`, or the mechanism's name if that fits and no statistic does;
        its `r2`, or the best R² where nothing suffices; `statistic_r2[statistic]`; and `ceiling`.
        From `decompose`: `mechanisms_r2`; and for each
        `mechanism` its `weight`, whether it `survives` the controls, `failed_control` and
        `weight_placebo`; `weight_free`, `sharpness` and `r2_free`, of the fit with a free sharpness.
        From `implicit_prior`: `prior_r2`, `temperature`, `evidence`, `n_memorised` and
        `memorised[component]`. Variables that end in `_low` and `_high` bound 95% intervals.

    Example:
        >>> task = ml.MarkovMixture(8, 3, length=24)
        >>> def model(tokens):
        ...     return 1.5 * task.mechanisms()["BICL"](tokens)
        >>> result = ml.identify(model, task, prior=False, n_sequences=100)
        >>> result["algorithm"].item(), result["reads"].item()
        ('overconfident BICL', 'successors')
    """
    return lift(predictor, lambda own: Identifier(task_or_default(task, own), **options))
