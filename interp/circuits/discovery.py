"""How faithful a circuit is, and finding the smallest one that is."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Literal

import numpy as np
import torch
import xarray as xr
from jaxtyping import Bool, Int
from torch import Tensor

from mixlens.bars import bar, track
from mixlens.errors import MixlensError
from mixlens.interp.bootstrap import Array
from mixlens.interp.circuits.baselines import (
    baseline_warnings,
    better_baseline,
    faithfulness_over_chance,
    has_gap,
    raw_scores,
)
from mixlens.interp.circuits.circuit import NO_EMBED, Circuit, require_circuit
from mixlens.interp.circuits.distance import distance_variables
from mixlens.interp.circuits.ranking import attributions
from mixlens.interp.circuits.trial import Trial, variables_of
from mixlens.interp.declaring import analysis
from mixlens.interp.inputs.batches import Data, Tokens, tokenised
from mixlens.interp.inputs.options import (
    DRAWS,
    N_SEQUENCES,
    Counterfactual,
    Draws,
    Seed,
    Sequences,
    Token,
)
from mixlens.interp.inputs.parts import PartSet
from mixlens.interp.inputs.positions import Positions, describe, select, written
from mixlens.interp.interventions.edges import Member
from mixlens.interp.interventions.prompts import AblationOptions
from mixlens.interp.interventions.replacements import Ablation
from mixlens.interp.lift import Analysis, Source, lift
from mixlens.interp.results import make_result
from mixlens.interp.scoring import Metric
from mixlens.interp.verdicts import Measured
from mixlens.signatures import Checked, Count, Fraction
from mixlens.tasks.task import Task

Method = Literal["auto", "exhaustive", "gradients", "eap-ig"]

_FEW, _MOST_EXHAUSTIVE = 12, 16
# How many sets of each size elimination goes on from.
_BEAM = 4
_AT_ONCE = 256
_MOST_CANDIDATES = 10**6


@dataclass
class SearchResult:
    """A circuit, all candidates from the strongest to the weakest, and their attributions."""

    circuit: Circuit
    ranked: list[Member]
    method: str
    attribution: dict[Member, float] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def by_size(self) -> list[list[Member]]:
        """Ever larger sets, which hold the strongest of the circuit's members and then of the rest."""
        members = set(self.circuit)
        order = sorted(self.ranked, key=lambda member: member not in members)
        sizes = {*_growing_sizes(len(order)), len(members)}
        if len(order) <= _FEW or len(members) <= _FEW:
            sizes |= set(range(min(len(order), _FEW)))
        return [order[:size] for size in sorted(sizes)]


@dataclass(frozen=True)
class Discovered(Checked):
    """The circuit that a search finds on the discovery data, to use in a hypothesis.

    Attributes:
        edges: search among edges instead of heads and MLPs.
        neurons: search among the neurons of each MLP, and heads.
        by_position: keep or ablate each candidate at each position separately. Or give spans that
            hold each position once, such as `["0:-1", "-1"]`, as prompts of unequal length need.
        embedding: make the embedding, or its edges, candidates too.
        tolerance: how far from 1 the circuit's faithfulness may be, measured from chance if an
            empty circuit that is worse than chance inflates it.
        method: "gradients" ranks by integrated gradients, then drops one element after another,
            running each circuit, until none can go. "eap-ig" does the same, but integrates along
            the inputs, from each prompt to its counterfactual. "exhaustive" tries all sets in order
            of size, and so finds a smallest. "auto" is "gradients", but up to 12 candidates need no
            ranking: it tries dropping each, from the four most faithful sets of each size.
        steps: the points at which the gradient is taken.
        budget: the most circuits that pruning runs.

    Example:
        >>> claim = ml.circuits.Faithful(ml.circuits.Discovered(tolerance=0.1))
        >>> claim.circuit.method
        'auto'
    """

    _: KW_ONLY
    edges: bool = False
    neurons: bool = False
    by_position: bool | Sequence[str | int] = False
    embedding: bool = False
    tolerance: Fraction = 0.05
    method: Method = "auto"
    steps: Count = 8
    budget: Count = 2000

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.edges and self.neurons:
            raise MixlensError("edges leave whole MLPs: search among edges or neurons, not both")

    def __repr__(self) -> str:
        """Results record this text, so the rarer options show only if they are on."""
        off = [name for name in ("neurons", "by_position", "embedding") if not getattr(self, name)]
        shown = (f"{name}={value!r}" for name, value in vars(self).items() if name not in off)
        return f"{type(self).__name__}({', '.join(shown)})"

    def __call__(self, trial: Trial) -> Circuit:
        return self.search(trial).circuit

    def search(self, trial: Trial) -> SearchResult:
        best = self._search(trial.with_embedding(self.embedding))
        return replace(best, circuit=best.circuit | NO_EMBED) if self.embedding else best

    def _spans(
        self, mask: Bool[Tensor, "batch pos"]
    ) -> tuple[list[str | None], Int[Tensor, "batch pos"] | None]:
        """The spans of positions, and for each position the number of its span."""
        if not (given := self.by_position):
            return [None], None
        if given is True and mask.sum(dim=1).unique().numel() == 1:
            given = range(int(mask[0].sum()))
        example = 'give by_position spans that hold each position once, such as ["0:-1", "-1"]'
        if not isinstance(given, list | tuple | range):
            cause = "the prompts differ in length" if given is True else f"{given!r} isn't a list"
            raise MixlensError(f"{cause}: {example}")
        spans = [written(str(describe(span)), "a span of by_position") for span in given]
        masks = torch.stack([select(span, mask, "by_position") for span in spans])
        for row, position in (masks.sum(dim=0) != mask).nonzero()[:1].tolist():
            count = int(masks[:, row, position].sum())
            raise MixlensError(
                f"position {position} of prompt {row} is in {count} spans: {example}"
            )
        return spans, masks.int().argmax(dim=0)

    def _search(self, trial: Trial) -> SearchResult:
        at, spans = self._spans(trial.batch.mask)
        neurons = range(trial.graph.cfg.n_layers if self.neurons else 0)
        count = len(at) * len(trial.candidates(edges=self.edges, neurons=neurons))
        if spans is not None and count > _MOST_CANDIDATES:
            raise MixlensError(
                f"by position there are {count:,} candidates, past the limit of "
                f"{_MOST_CANDIDATES:,}: give by_position a few spans"
            )
        pool = trial.candidates(edges=self.edges, at=at, neurons=neurons)
        if self.method == "exhaustive" and len(pool) > _MOST_EXHAUSTIVE:
            raise MixlensError(
                f"an exhaustive search takes up to {_MOST_EXHAUSTIVE} candidates, and there are "
                f"{len(pool):,}: use the method gradients"
            )
        if not has_gap(trial):
            note = (
                "ablating everything leaves the metric as it is, so there is no circuit to find: "
                "use prompts that differ in what the metric depends on"
            )
            return SearchResult(Circuit(), [], "none", warnings=[note])
        if self.method == "exhaustive" or (self.method == "auto" and len(pool) <= _FEW):
            return self._among_few(trial, pool)
        on_inputs = self.method == "eap-ig"
        scores = attributions(
            trial,
            edges=self.edges,
            steps=self.steps,
            neurons=neurons,
            spans=spans,
            on_inputs=on_inputs,
        )
        ranked = [pool[index] for index in np.argsort(-abs(scores), kind="stable")]
        kept, minimal = _pruned(trial, ranked, self.tolerance, self.budget)
        note = (
            f"pruning stopped at its budget of {self.budget} runs, so the circuit may not be "
            "minimal: give a larger budget"
        )
        attribution = dict(zip(pool, scores.tolist(), strict=True))
        method = "eap-ig" if on_inputs else "gradients"
        return SearchResult(Circuit(kept), ranked, method, attribution, [] if minimal else [note])

    def _among_few(self, trial: Trial, pool: list[Member]) -> SearchResult:
        known: dict[Members, float] = {}

        def errors(sets: list[Members]) -> dict[Members, float]:
            new = [members for members in sets if members not in known]
            known.update(zip(new, _errors(trial, new), strict=True))
            return {members: known[members] for members in sets}

        exhaustive = self.method == "exhaustive"
        kept = (_smallest if exhaustive else _eliminated)(tuple(pool), errors, self.tolerance)
        without_each = errors(_without_each(tuple(pool))).values()
        ranked = [pool[index] for index in np.argsort(-np.array([*without_each]), kind="stable")]
        return SearchResult(Circuit(kept), ranked, "exhaustive" if exhaustive else "elimination")


Members = tuple[Member, ...]
Errors = Callable[[list[Members]], dict[Members, float]]
"""Runs sets, and gives the |1 − faithfulness| of each."""


def _without_each(members: Members) -> list[Members]:
    return [members[:index] + members[index + 1 :] for index in range(len(members))]


def _smallest(pool: Members, errors: Errors, tolerance: float) -> Members:
    for size in track(range(len(pool)), "trying each size"):
        tried = errors(list(itertools.combinations(pool, size)))
        if tried[best := min(tried, key=tried.__getitem__)] <= tolerance:
            return best
    return pool


def _eliminated(pool: Members, errors: Errors, tolerance: float) -> Members:
    """A beam search down from the whole pool. It skips what lies within a set that has failed."""
    beam, failed = [pool], list[set[Member]]()
    for _ in track(pool, "eliminating"):
        smaller = dict.fromkeys(fewer for members in beam for fewer in _without_each(members))
        tried = errors([each for each in smaller if not any(set(each) <= f for f in failed)])
        failed += [set(members) for members, error in tried.items() if error > tolerance]
        faithful = [members for members, error in tried.items() if error <= tolerance]
        if not faithful:
            break
        beam = sorted(faithful, key=tried.__getitem__)[:_BEAM]
    return beam[0]


def _pruned(
    trial: Trial, ranked: list[Member], tolerance: float, budget: int
) -> tuple[list[Member], bool]:
    """A faithful set of the strongest candidates, and whether it is known that none of them can go."""
    with bar("running circuits") as runs:

        def suffices(members: list[Member]) -> bool:
            runs.advance()
            return bool(_errors(trial, [members])[0] <= tolerance)

        leading = (ranked[:size] for size in _growing_sizes(len(ranked)))
        # The weakest go first, in blocks that double after a success and halve after a failure.
        untried, needed = next(filter(suffices, leading), ranked)[::-1], list[Member]()
        block = max(1, len(untried) // 8)
        while untried and runs.done < budget:
            runs.name = f"pruning a circuit of {len(untried) + len(needed):,}"
            block = min(block, len(untried))
            if suffices(rest := untried[block:] + needed):
                untried, needed, block = rest, [], 2 * block
            elif block > 1:
                block //= 2
            else:
                needed.append(untried.pop(0))
    return untried + needed, not untried


def _growing_sizes(most: int) -> list[int]:
    """Sizes from 0 to `most`, each about half as large again as the last."""
    return sorted({0, most} | {min(most, round(1.5**power)) for power in range(48)})


def _errors(trial: Trial, sets: Sequence[Sequence[Member]]) -> Array:
    """|1 − faithfulness| of each set, from `better_baseline`."""
    gap, changes = trial.sizes @ (trial.intact.score - better_baseline(trial)), list[float]()
    for start in range(0, len(sets), _AT_ONCE):
        cuts = [trial.all_but(members) for members in sets[start : start + _AT_ONCE]]
        experiment = trial.experiment_for(part for cut in cuts for part in cut.parts)
        changes += experiment.sums(trial.batch, trial.prompts.scoring, cuts)[1].sum(dim=0).tolist()
    errors: Array = np.nan_to_num(abs(np.array(changes) / gap), nan=np.inf)
    return errors


_QUANTILES = [0.05, 0.25, 0.5, 0.75, 0.95]
_ADVICE = "read faithfulness_over_chance and the raw scores instead"


def _faithfulness_variables(trial: Trial, circuit: Circuit) -> dict[str, Any]:
    scores, floor = trial.alone(circuit), trial.empty.score

    def measured(trial: Trial) -> dict[str, Measured]:
        scores = trial.alone(circuit)
        return {
            "faithfulness": trial.faithfulness(scores.score),
            "faithfulness_over_chance": faithfulness_over_chance(trial, scores.score),
            **raw_scores(trial, circuit),
            "kl": trial.mean(scores.kl),
        }

    variables = {"circuit": str(circuit), "ablation": trial.prompts.options.ablation}
    variables |= variables_of(trial.measure(measured))
    with np.errstate(invalid="ignore", divide="ignore"):
        each = (scores.score - floor) / (trial.intact.score - floor)
    each = each[np.isfinite(each)]
    spread = np.quantile(each, _QUANTILES) if len(each) else np.full(len(_QUANTILES), np.nan)
    return variables | {"faithfulness_spread": ("quantile", spread)}


def _curve(trial: Trial, circuits: Iterable[Sequence[Member]]) -> dict[str, Any]:
    cuts = list(map(trial.all_but, circuits))
    curve = trial.measure(lambda each: each.faithfulness(each.run(cuts).score))
    return variables_of({"faithfulness_by_size": curve}, "size")


@analysis()
def faithfulness(
    circuit: Circuit | str | Iterable[Any],
    model: Source,
    data: Data | None = None,
    *,
    ablation: Ablation = "mean",
    keep: PartSet | Sequence[str] | None = None,
    metric: Metric | None = None,
    positions: Positions = None,
    labels: Tokens | None = None,
    answers: Tokens | None = None,
    reference: Data | Counterfactual | None = None,
    pad_token: Token | None = None,
    bos: bool | None = None,
    batch_size: Count | None = None,
    draws: Draws = DRAWS,
    n_sequences: Sequences = N_SEQUENCES,
    seed: Seed = 0,
) -> xr.Dataset:
    """How much of the model's score a circuit keeps when all else is ablated.

    faithfulness = (circuit − empty circuit) / (model − empty circuit), each a mean of the metric.
    The metric is by default "kl", and with `answers` "logit_diff". An empty circuit that is worse
    than chance, which is uniform predictions, inflates this ratio, and the result then warns. That
    leaves out counterfactuals that flip the answer, which are meant to be worse.

    Args:
        circuit: a `Circuit` or its text, such as "0.1 mlp1.0:16" or "0.1->1.2.k 1.2@-1". If it names
            the embedding, the empty circuit has the embedding ablated too.
        model: a model with heads, perhaps with interventions applied; or a `Series` or a `Sweep`,
            which add the dimension `step` and the sweep's axes.
        data: a task to sample, a `Batch`, tokens, real-valued prompts, or text for a model with a
            tokenizer. By default a series' own task.
        ablation: what replaces a part's output: "mean", "resample", "counterfactual",
            "matched_noise", "noise" or "zero", as in `knockout`.
        keep: parts that are never ablated; "mlps" is all MLPs.
        metric: "loss", "kl", "kl_truth", "accuracy", "logit_diff", "prob_diff" or a function, as in
            `knockout`.
        positions: the positions that are scored, such as "9:13", -1, "3,5" or "50%:", or a list for
            each prompt, as [[4], [6]]. By default all.
        labels: targets in place of the next tokens: `[prompt, position]` with -100 (if real-valued,
            NaN) for none, or one for each prompt where `positions` names a single position.
        answers: the pair (right, wrong) for "logit_diff" and "prob_diff", or a pair for each
            prompt. Each side is a token, a word, or a list of them.
        reference: the data that means and resampled outputs come from; by default `data`. For
            counterfactual ablation, one prompt for each prompt, or the task's "component" or
            "shuffled".
        pad_token: padding to remove from the prompts; -1 for none. By default the tokenizer's own.
        bos: whether text gets the tokenizer's start token, and whether padded tokens keep one. By
            default as the tokenizer or the model does.
        batch_size: prompts in one forward pass; by default what fits the memory. It changes no
            result.
        draws: how many draws of noise or of resampled outputs are averaged.
        n_sequences: how many sequences to sample from a task.
        seed: seeds the sampled data, any noise, and the resampling behind the intervals.

    Returns:
        `faithfulness`; `faithfulness_spread[quantile]`, of the same ratio for single prompts;
        `faithfulness_over_chance`, the ratio from the better of the empty circuit and chance; the
        raw `score` of the circuit, `model_score`, `empty_score` and `chance_score`; `kl` from the
        model; `circuit` and `ablation`.

    Example:
        >>> model, task = ml.circuits.induction_model(), ml.MarkovMixture(n_states=4, length=24)
        >>> result = ml.circuits.faithfulness("0.0 1.0 mlp1", model, task, n_sequences=16)
        >>> round(result["faithfulness"].item(), 2)
        1.0
    """
    require_circuit(circuit)
    setup = AblationOptions.of(model, locals())
    data = tokenised(data, model)

    def prepare(own: Task | None) -> Analysis:
        prompts = setup.prompts(data, own, "kl")

        def analyse(predictor: Any) -> xr.Dataset:
            named = Circuit(circuit, model=predictor)
            trial = Trial(predictor, prompts).with_embedding(named.ablates_embedding)
            variables = _faithfulness_variables(trial, named)
            coords = {"quantile": _QUANTILES}
            record = prompts.settings | {"circuit": str(named)}
            notes = trial.experiment.replacements.warnings() + baseline_warnings(trial, _ADVICE)
            return make_result("faithfulness", variables, coords, settings=record, warnings=notes)

        return analyse

    return lift(model, prepare)


@analysis()
def discover(
    model: Source,
    data: Data | None = None,
    *,
    edges: bool = False,
    neurons: bool = False,
    by_position: bool | Sequence[str | int] = False,
    embedding: bool = False,
    tolerance: Fraction = Discovered.tolerance,
    method: Method = "auto",
    steps: Count = Discovered.steps,
    budget: Count = Discovered.budget,
    ablation: Ablation = "mean",
    keep: PartSet | Sequence[str] | None = None,
    metric: Metric | None = None,
    positions: Positions = None,
    labels: Tokens | None = None,
    answers: Tokens | None = None,
    reference: Data | Counterfactual | None = None,
    pad_token: Token | None = None,
    bos: bool | None = None,
    batch_size: Count | None = None,
    draws: Draws = DRAWS,
    n_sequences: Sequences = N_SEQUENCES,
    seed: Seed = 0,
) -> xr.Dataset:
    """Find a small circuit whose faithfulness is within `tolerance` of 1.

    Where the empty circuit is worse than chance, the search goes by `faithfulness_over_chance`,
    unless that is the design of counterfactuals, as in `check`.
    The search and the reported numbers use separate data: two samples of a task, or two halves of
    given prompts. The metric is by default "kl", and with `answers` "logit_diff".

    Args:
        model: a model with heads, perhaps with interventions applied; or a `Series` or a `Sweep`,
            which add the dimension `step` and the sweep's axes.
        data: a task to sample, a `Batch`, tokens, real-valued prompts, or text for a model with a
            tokenizer. By default a series' own task.
        edges: search among edges instead of heads and MLPs.
        neurons: search among the neurons of each MLP, and heads.
        by_position: keep or ablate each candidate at each position separately. Or give spans that
            hold each position once, such as `["0:-1", "-1"]`, as prompts of unequal length need.
        embedding: make the embedding, or its edges, candidates too.
        tolerance: how far from 1 the circuit's faithfulness may be, measured from chance if an
            empty circuit that is worse than chance inflates it.
        method: "gradients" ranks by integrated gradients, then drops one element after another,
            running each circuit, until none can go. "eap-ig" does the same, but integrates along
            the inputs, from each prompt to its counterfactual. "exhaustive" tries all sets in order
            of size, and so finds a smallest. "auto" is "gradients", but up to 12 candidates need no
            ranking: it tries dropping each, from the four most faithful sets of each size.
        steps: the points at which the gradient is taken.
        budget: the most circuits that pruning runs.
        ablation: what replaces a part's output: "mean", "resample", "counterfactual",
            "matched_noise", "noise" or "zero", as in `knockout`.
        keep: parts that are never ablated; "mlps" is all MLPs.
        metric: "loss", "kl", "kl_truth", "accuracy", "logit_diff", "prob_diff" or a function, as in
            `knockout`.
        positions: the positions that are scored, such as "9:13", -1, "3,5" or "50%:", or a list for
            each prompt, as [[4], [6]]. By default all.
        labels: targets in place of the next tokens: `[prompt, position]` with -100 (if real-valued,
            NaN) for none, or one for each prompt where `positions` names a single position.
        answers: the pair (right, wrong) for "logit_diff" and "prob_diff", or a pair for each
            prompt. Each side is a token, a word, or a list of them.
        reference: the data that means and resampled outputs come from; by default `data`. For
            counterfactual ablation, one prompt for each prompt, or the task's "component" or
            "shuffled".
        pad_token: padding to remove from the prompts; -1 for none. By default the tokenizer's own.
        bos: whether text gets the tokenizer's start token, and whether padded tokens keep one. By
            default as the tokenizer or the model does.
        batch_size: prompts in one forward pass; by default what fits the memory. It changes no
            result.
        draws: how many draws of noise or of resampled outputs are averaged.
        n_sequences: how many sequences to sample from a task.
        seed: seeds the sampled data, any noise, and the resampling behind the intervals.

    Returns:
        All that `faithfulness` does, for the best `circuit`; `circuit_size`; the `method` used; the
        curve `faithfulness_by_size[size]`; and after ranking by gradients `attribution[element]`.
        A ranking of edges also gets its `circuit_model_distance` and `faithfulness_by_fraction`,
        which the function of that name explains. They are the MIB benchmark's with `embedding`,
        counterfactual ablation and `answers`.

    Example:
        >>> model, task = ml.circuits.induction_model(), ml.MarkovMixture(n_states=4, length=24)
        >>> ml.circuits.discover(model, task, n_sequences=16)["method"].item()
        'elimination'
    """
    search = Discovered(
        edges=edges,
        neurons=neurons,
        by_position=by_position,
        embedding=embedding,
        tolerance=tolerance,
        method=method,
        steps=steps,
        budget=budget,
    )
    setup = AblationOptions.of(model, locals())
    data = tokenised(data, model)

    def prepare(own: Task | None) -> Analysis:
        seen, held_out = setup.separate(data, own, "kl")
        settings = held_out.settings

        def analyse(predictor: Any) -> xr.Dataset:
            best = search.search(Trial(predictor, seen))
            by_size, trial = best.by_size(), Trial(predictor, held_out).with_embedding(embedding)
            variables = _curve(trial, by_size) | _faithfulness_variables(trial, best.circuit)
            variables |= {"circuit_size": len(best.circuit), "method": best.method}
            coords: dict[str, Any] = {"size": list(map(len, by_size)), "quantile": _QUANTILES}
            if best.attribution:
                variables["attribution"] = "element", list(best.attribution.values())
                coords["element"] = list(map(str, best.attribution))
                if edges:
                    variables |= distance_variables(trial, best.attribution)
            notes = best.warnings + trial.experiment.replacements.warnings()
            notes += baseline_warnings(trial, _ADVICE)
            return make_result("discover", variables, coords, settings=settings, warnings=notes)

        return analyse

    return lift(model, prepare)
