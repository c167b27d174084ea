"""What a model reads, which mechanisms fit it and what it memorised, as one answer.

`identify_rule.py` decides on the algorithm's name. This file runs the analyses that it needs, and
puts their results into sentences.
"""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import cached_property, partial
from typing import Annotated, Any, TypeVar

import xarray as xr
from annotated_types import Ge, Le

from mixlens.errors import MixlensError, joined
from mixlens.interp.analyses.blend import MIN_WEIGHT
from mixlens.interp.analyses.decomposition import Decomposer
from mixlens.interp.analyses.identify_rule import MOSTLY, Evidence, estimate_of, with_meaning
from mixlens.interp.analyses.implicit_prior import PriorFitter, component_noun
from mixlens.interp.analyses.interchange import Search, default_depth
from mixlens.interp.analyses.mechanisms import Mechanisms
from mixlens.interp.analyses.prior_prompts import WithPrior
from mixlens.interp.analyses.statistics import N_FOR_STATISTICS, StatisticsReader
from mixlens.interp.analyses.statistics_fitting import NONE_OF_THESE, NOTHING
from mixlens.interp.analyses.statistics_inputs import Statistics
from mixlens.interp.bootstrap import LEVEL, Estimate
from mixlens.interp.calling import Caller
from mixlens.interp.declaring import analysis
from mixlens.interp.inputs.options import N_SEQUENCES, Seed
from mixlens.interp.inputs.positions import Positions, describe
from mixlens.interp.interventions.pairs import Split, named_variable, pairs_of_task
from mixlens.interp.lift import Analysis, Source, lift, task_or_default
from mixlens.interp.results import make_result
from mixlens.models.series import Series
from mixlens.models.sweep import Sweep
from mixlens.tasks.capabilities import Chains, order_of
from mixlens.tasks.markov_mechanisms import mechanism_names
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
_RETRIEVING = {"ULBA", "BLBA", "bayes", "retrieval"}
_FAILURES = {
    "sharpness": "it mostly goes once the model's confidence is fitted",
    "placebo": "components that the model never saw get a similar weight",
    "sharpness and placebo": "it fails both controls",
}

# For each verdict of an interchange: the value of `retrieval`, and how the answer says it.
_KINDS_OF_RETRIEVAL = {
    "supported": ("holds the chain", "It holds which chain the prompt is from"),
    "refuted": (
        "no chain variable",
        "It retrieves with no variable for the chain that a swap finds",
    ),
    "inconclusive": ("undecided", "It may or may not hold which chain the prompt is from"),
}


def _r2(value: xr.DataArray | float) -> str:
    """Rounded down, so that a fit just short of a threshold doesn't seem to reach it."""
    return f"{math.floor(100 * float(value) + 0.05) / 100:.2f}"


def answer(evidence: Evidence) -> str:
    """The algorithm's name in a sentence, and then what each analysis says."""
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


@dataclass(eq=False)
class Identifier:
    """The work of `identify` that is the same for every model. Call it with a model."""

    task: Task
    _: KW_ONLY
    reused: bool = True
    statistics: Statistics = None
    mechanisms: Mechanisms = None
    positions: Positions = None
    prior: bool = True
    n_sequences: Annotated[int, Ge(8), Le(10**6)] | None = None
    seed: Seed = 0

    def __post_init__(self) -> None:
        task, n = require_task(self.task), self.n_sequences
        positions, seed = self.positions, self.seed
        self._left_out: dict[str, str] = {}
        reader = partial(
            StatisticsReader,
            task,
            reused=self.reused,
            statistics=self.statistics,
            positions=positions,
            n_sequences=n or N_FOR_STATISTICS,
            seed=seed,
        )
        self._reader = self._prepared("statistics_used", reader, asked=self.statistics is not None)
        self._decomposer: Decomposer | None = None
        asked = self.mechanisms is not None
        if asked or task.mechanisms():
            decomposer = partial(
                Decomposer,
                task,
                mechanisms=self.mechanisms,
                positions=positions,
                n_sequences=n or N_SEQUENCES,
                seed=seed,
            )
            self._decomposer = self._prepared("decompose", decomposer, asked=asked)
        if self._reader is None and self._decomposer is None:
            raise MixlensError(self._left_out["statistics_used"])
        self._fitter: PriorFitter | None = None
        if self.prior and isinstance(task, WithPrior):
            size = None if n is None else max(n, _FEWEST_FOR_A_PRIOR)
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
        seen = [part.predictions(caller) for part in (decomposer.fitted, decomposer.held_out)]
        fit = decomposer.in_distribution(*seen)
        if fit["sharpened"]:
            return fit, fit
        if fit["weight_free"].max() <= MOSTLY:
            return fit, None
        return fit, decomposer.with_free_sharpness().in_distribution(*seen)

    @cached_property
    def _pairs(self) -> Split:
        posterior, n = named_variable(self.task, "posterior")[1], self.n_sequences or N_SEQUENCES
        options: dict[str, Any] = {"at": None, "positions": self.positions, "seed": self.seed}
        return pairs_of_task(self.task, posterior, n_pairs=n, learns=True, **options)

    def _kind_of_retrieval(
        self, predictor: Any, fit: xr.Dataset | None
    ) -> tuple[str, dict[str, Any]]:
        """For a model that mostly retrieves a chain: whether its stream holds which one it is."""
        if fit is None or not isinstance(self.task, Chains):
            return "", {}
        weights = dict(zip(fit["mechanism"].values, fit["weight"].values, strict=True))
        if not weights.get(mechanism_names(order_of(self.task))[0], 0) > MOSTLY:
            return "", {}
        try:
            after = default_depth(predictor)
            swap = Search(seed=self.seed)(predictor, after, self._pairs)
        except MixlensError:  # a function has no stream, and a single chain leaves nothing to swap
            return "", {}
        kind, words = _KINDS_OF_RETRIEVAL[swap.verdict]
        score = swap.score(swap.errors.swapped)(1 - LEVEL)
        sentence = (
            f"{words}: swapping the best subspace after {after} for another prompt's scores "
            f"{score:z.2f}, where 1 is predicting by that prompt's chain and 0 is ignoring it."
        )
        return sentence, {"retrieval": kind, **score.variables("swap_score")}

    def __call__(self, predictor: Any) -> xr.Dataset:
        used = None if self._reader is None else self._reader(predictor)
        fit, free = self._decomposed(predictor)
        prior = None if self._fitter is None else self._fitter(predictor)
        evidence = Evidence(used, fit, free, prior, output_of(self.task))
        missing = [f"{name} was left out, because {why}." for name, why in self._left_out.items()]
        of_retrieval, swapped = self._kind_of_retrieval(predictor, fit)
        sentences = filter(None, [answer(evidence), of_retrieval, *missing])
        variables = {"answer": " ".join(sentences), "algorithm": evidence.algorithm, **swapped}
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


@analysis()
def identify(
    model: Source,
    task: Task | None = None,
    *,
    statistics: Statistics = None,
    mechanisms: Mechanisms = None,
    positions: Positions = None,
    prior: bool = True,
    n_sequences: Annotated[int, Ge(8), Le(10**6)] | None = None,
    seed: Seed = 0,
) -> xr.Dataset:
    """Say in a few sentences which algorithm a predictor runs, and on what evidence.

    It runs `statistics_used`, `decompose` with its controls, and `implicit_prior`. A task without
    mechanisms or without such a prior gets a shorter answer, and the result lacks those variables.
    Where a transformer mostly retrieves a Markov chain, `interchange` also tells whether its residual
    stream holds which chain that is.

    Args:
        model: a model or any function from tokens to logits; or a `Series` or a `Sweep`, which add
            the dimension `step` and the sweep's axes to the result.
        task: the task that the model was trained on. A series or a sweep knows its own.
        statistics: statistics of your own by name, or the names of those to try, as in
            `statistics_used`.
        mechanisms: the candidate algorithms: the names of some of the task's, predictors by name,
            or a function from a run's task to those. By default all of the task's.
        positions: where the statistics and the mechanisms are fitted, such as "50%:". By default
            everywhere. The prior is always fitted over the whole prompt.
        prior: also fit the implicit prior, if the task is a mixture of chains, coins or urns.
        n_sequences: how many sequences each analysis samples; the prior takes at least 200. By
            default each has its own default.
        seed: seeds the sampled data, any noise, and the resampling behind the intervals.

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
        `memorised[component]`. From `interchange`: `retrieval`, which is "holds the chain", "no chain
        variable" or "undecided", and `swap_score`. Variables that end in `_low` and `_high` bound
        95% intervals.

    Example:
        >>> task = ml.MarkovMixture(8, 3, length=24)
        >>> def model(tokens):
        ...     return 1.5 * task.mechanisms()["BICL"](tokens)
        >>> result = ml.identify(model, task, prior=False, n_sequences=100)
        >>> result["algorithm"].item(), result["reads"].item()
        ('overconfident BICL', 'successors')
    """

    def prepare(own: Task | None) -> Analysis:
        return Identifier(
            task_or_default(task, own),
            reused=isinstance(model, Series | Sweep),
            statistics=statistics,
            mechanisms=mechanisms,
            positions=positions,
            prior=prior,
            n_sequences=n_sequences,
            seed=seed,
        )

    return lift(model, prepare)
