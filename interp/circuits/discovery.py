"""How faithful a circuit is, and finding the smallest one that is."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
import xarray as xr
from jaxtyping import Bool, Int
from torch import Tensor

from mixlens.errors import MixlensError
from mixlens.interp.bootstrap import LEVEL, Array
from mixlens.interp.calling import Caller
from mixlens.interp.circuits.circuit import NO_EMBED, Circuit, require_circuit
from mixlens.interp.circuits.distance import distance_variables
from mixlens.interp.circuits.trial import (
    Trial,
    baseline_warnings,
    better_baseline,
    faithfulness_over_chance,
    has_gap,
    raw_scores,
)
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
from mixlens.interp.interventions.cutting import edge_edits
from mixlens.interp.interventions.edges import EMBED, Member
from mixlens.interp.interventions.prompts import AblationOptions
from mixlens.interp.interventions.replacements import Ablation, Values
from mixlens.interp.lift import Analysis, Source, lift
from mixlens.interp.results import make_result
from mixlens.interp.scoring import Metric
from mixlens.models.forward.backend import Edits, Site, Trace
from mixlens.models.forward.patterns import chained
from mixlens.signatures import Checked, Count, Fraction
from mixlens.tasks.task import Task


def attributions(
    trial: Trial,
    *,
    edges: bool,
    steps: int,
    spans: Int[Tensor, "batch pos"] | None = None,
    on_inputs: bool = False,
) -> Array:
    """For each of `trial.candidates`, its share of the change in the metric when all are ablated.

    Each candidate is moved a fraction α of the way to its replacement, all together. Its attribution is
    ∫ ∂metric/∂α dα over [0, 1], by the midpoint rule. The attributions sum to the whole change.
    With `spans`, which numbers the span of each position, there are candidates for each span.

    `on_inputs` is EAP-IG (Hanna et al. 2024, arXiv 2403.17806). Only the embeddings move, from the
    prompt's to the replacement's. A candidate gets its source's (replacement − intact output) times
    the mean gradient at its reader. These attributions don't sum to the whole change.
    """
    if on_inputs and trial.prompts.options.ablation not in ("counterfactual", "resample"):
        raise MixlensError(
            "eap-ig moves each prompt towards another one, which "
            f"{trial.prompts.options.ablation} ablation doesn't have: use the ablation "
            "counterfactual or resample, or the method gradients"
        )
    graph, cfg, model = trial.graph, trial.graph.cfg, trial.experiment.caller.backend
    free = trial.free_edges() if edges else trial.free_edges().any(dim=1)
    sources = graph.sources if trial.ablates_embedding else graph.parts
    if spans is not None:
        free = free.expand(int(spans.max()) + 1, *free.shape)
    caller, total = Caller(trial.model), torch.zeros(free.shape, dtype=torch.float64)
    # The backward pass keeps the activations of every layer.
    room = cfg.n_layers * (4 * (cfg.d_mlp or 0) + (12 * cfg.n_heads if edges else 12) * cfg.d_model)
    if edges:
        room += graph.floats_per_token

    def blend(shares: Tensor, values: Values, intact: Trace, site: Site, output: Tensor) -> Tensor:
        share = shares[..., graph.writers[site]].to(output)
        share = share[..., None] if site.kind == "z" else share
        return output + share * (values(site).to(output) - intact.get(site, output))

    def edits(shares: Tensor, values: Values, alpha: float, trace: Trace) -> Edits:
        intact, moved = {}, {}
        if on_inputs:
            intact, moved = trace, {EMBED.site: lambda x: x.lerp(values(EMBED.site).to(x), alpha)}
        if edges:
            return chained(
                moved, edge_edits(model, graph, shares, values, None, intact, frozen=True)
            )
        return chained(
            moved, {p.site: partial(blend, shares, values, intact, p.site) for p in sources}
        )

    for chunk, logits, trace, values_of in trial.passes(room):
        score = trial.prompts.scoring.for_chunk(chunk, logits)
        for values in (values_of(draw, False) for draw in trial.experiment.draws):
            for alpha in ((step + 0.5) / steps for step in range(steps)):
                with torch.enable_grad():
                    shares = ((0.0 if on_inputs else alpha) * free).requires_grad_()
                    here = shares
                    if spans is not None:
                        here = shares[spans[chunk.rows, : chunk.tokens.shape[1]]]
                    moved = edits(here, values, alpha, trace)
                    metric = score(caller.differentiable(chunk, moved)).sum()
                    if not metric.requires_grad:
                        raise MixlensError(
                            f"the metric {trial.prompts.scoring.name} has no gradient: rank by kl, "
                            "loss or logit_diff"
                        )
                    total += torch.autograd.grad(metric, shares)[0]
    if not total[free].isfinite().all():
        raise MixlensError("the metric's gradient isn't finite: choose another metric or ablation")
    means: Array = total[free].numpy() / (trial.sizes.sum() * len(trial.experiment.draws) * steps)
    return means


Method = Literal["auto", "exhaustive", "gradients", "eap-ig"]

_SMALL, _MOST_EXHAUSTIVE = 12, 16
_AT_ONCE = 256
_MOST_CANDIDATES = 10**6


@dataclass
class SearchResult:
    """A circuit; one at each of several sizes; and each candidate's attribution."""

    circuit: Circuit
    by_size: list[Sequence[Member]]
    method: str
    attribution: dict[Member, float] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Discovered(Checked):
    """The circuit that a search finds on the discovery data, to use in a hypothesis.

    Attributes:
        edges: search among edges instead of heads and MLPs.
        by_position: keep or ablate each candidate at each position separately. Or give spans that
            hold each position once, such as `["0:-1", "-1"]`, as prompts of unequal length need.
        embedding: make the embedding, or its edges, candidates too.
        tolerance: how far from 1 the circuit's faithfulness may be, measured from chance if an
            empty circuit that is worse than chance inflates it.
        method: "exhaustive" tries all sets in order of size, and so finds a smallest. "gradients"
            ranks by integrated gradients, then drops one element after another, running each
            circuit, until none can go. "eap-ig" does the same, but integrates along the inputs,
            from each prompt to its counterfactual. "auto" is exhaustive for up to 12 candidates,
            and otherwise "gradients".
        steps: the points at which the gradient is taken.
        budget: the most circuits that pruning runs.

    Example:
        >>> claim = ml.circuits.Faithful(ml.circuits.Discovered(tolerance=0.1))
        >>> claim.circuit.method
        'auto'
    """

    _: KW_ONLY
    edges: bool = False
    by_position: bool | Sequence[str | int] = False
    embedding: bool = False
    tolerance: Fraction = 0.05
    method: Method = "auto"
    steps: Count = 8
    budget: Count = 2000

    def __repr__(self) -> str:
        """Results record this text, so the options for positions and the embedding show only if on."""
        off = [name for name in ("by_position", "embedding") if not getattr(self, name)]
        shown = (f"{name}={value!r}" for name, value in vars(self).items() if name not in off)
        return f"{type(self).__name__}({', '.join(shown)})"

    def __call__(self, trial: Trial) -> Circuit:
        return self.search(trial, curve=False).circuit

    def search(self, trial: Trial, *, curve: bool = True) -> SearchResult:
        trial = trial.with_embedding(self.embedding)
        best = self._search(trial, curve)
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

    def _search(self, trial: Trial, curve: bool) -> SearchResult:
        at, spans = self._spans(trial.batch.mask)
        count = len(at) * len(trial.candidates(edges=self.edges))
        if spans is not None and count > _MOST_CANDIDATES:
            raise MixlensError(
                f"by position there are {count:,} candidates, past the limit of "
                f"{_MOST_CANDIDATES:,}: give by_position a few spans"
            )
        pool = trial.candidates(edges=self.edges, at=at)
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
            return SearchResult(Circuit(), [[]], "none", warnings=[note])
        if self.method == "exhaustive" or (self.method == "auto" and len(pool) <= _SMALL):
            return self._exhaustive(trial, pool, curve)
        on_inputs = self.method == "eap-ig"
        scores = attributions(
            trial, edges=self.edges, steps=self.steps, spans=spans, on_inputs=on_inputs
        )
        return self._pruned(trial, pool, scores)

    def _exhaustive(self, trial: Trial, pool: list[Member], curve: bool) -> SearchResult:
        by_size: list[Sequence[Member]] = []
        for size in range(len(pool) + 1):
            sets = list(itertools.combinations(pool, size))
            errors = _errors(trial, sets)
            by_size.append(sets[errors.argmin()])
            if errors.min() <= self.tolerance:
                break
        circuit = Circuit(by_size[-1])
        while curve and len(by_size[-1]) < len(pool):
            last = by_size[-1]
            larger = [(*last, element) for element in pool if element not in last]
            by_size.append(larger[_errors(trial, larger).argmin()])
        return SearchResult(circuit, by_size, "exhaustive")

    def _pruned(self, trial: Trial, pool: list[Member], scores: Array) -> SearchResult:
        ranked = [pool[index] for index in np.argsort(-abs(scores), kind="stable")]
        runs = 0

        def suffices(elements: list[Member]) -> bool:
            nonlocal runs
            runs += 1
            return bool(_errors(trial, [elements])[0] <= self.tolerance)

        leading = (ranked[:size] for size in _growing_sizes(len(pool)))
        kept = next(filter(suffices, leading), ranked)
        # The weakest go first: in blocks, and then singly until a whole round drops nothing.
        block, settled = max(1, len(kept) // 8), False
        while not settled and runs < self.budget:
            settled = block == 1
            for start in reversed(range(0, len(kept), block)):
                fewer = kept[:start] + kept[start + block :]
                if runs >= self.budget:
                    settled = False
                elif suffices(fewer):
                    kept, settled = fewer, False
            block = max(1, block // 2)
        chosen = set(kept)
        order = kept + [element for element in ranked if element not in chosen]
        sizes = {*_growing_sizes(len(pool)), *range(min(len(kept), _SMALL)), len(kept)}
        by_size: list[Sequence[Member]] = [order[:n] for n in sorted(sizes)]
        note = (
            f"pruning stopped at its budget of {self.budget} runs, so the circuit may not be "
            "minimal: give a larger budget"
        )
        attribution = dict(zip(pool, scores.tolist(), strict=True))
        notes = [] if settled else [note]
        method = "gradients" if self.method == "auto" else self.method
        return SearchResult(Circuit(kept), by_size, method, attribution, notes)


def _growing_sizes(most: int) -> list[int]:
    """Sizes from 0 to `most`, each about half as large again as the last."""
    return sorted({0, most} | {min(most, round(1.5**power)) for power in range(48)})


def _errors(trial: Trial, sets: Sequence[Sequence[Member]]) -> Array:
    """|1 − faithfulness| of each set, from `better_baseline`."""
    groups = (sets[start : start + _AT_ONCE] for start in range(0, len(sets), _AT_ONCE))
    sums = np.concatenate(
        [trial.sizes @ trial.run_anew(map(trial.all_but, g)).score for g in groups]
    )
    full, floor = trial.sizes @ trial.intact.score, trial.sizes @ better_baseline(trial)
    errors: Array = np.nan_to_num(abs((full - sums) / (full - floor)), nan=np.inf)
    return errors


_QUANTILES = [0.05, 0.25, 0.5, 0.75, 0.95]
_ADVICE = "read faithfulness_over_chance and the raw scores instead"


def _faithfulness_variables(trial: Trial, circuit: Circuit) -> dict[str, Any]:
    scores, floor, alpha = trial.alone(circuit), trial.empty.score, 1 - LEVEL
    variables = {"circuit": str(circuit), "ablation": trial.prompts.options.ablation}
    variables |= trial.faithfulness(scores.score)(alpha).variables("faithfulness")
    over_chance = faithfulness_over_chance(trial, scores.score)
    variables |= over_chance(alpha).variables("faithfulness_over_chance")
    variables |= raw_scores(trial, circuit) | trial.mean(scores.kl)(alpha).variables("kl")
    with np.errstate(invalid="ignore", divide="ignore"):
        each = (scores.score - floor) / (trial.intact.score - floor)
    each = each[np.isfinite(each)]
    spread = np.quantile(each, _QUANTILES) if len(each) else np.full(len(_QUANTILES), np.nan)
    return variables | {"faithfulness_spread": ("quantile", spread)}


def _curve(trial: Trial, circuits: Iterable[Sequence[Member]]) -> dict[str, Any]:
    curve = trial.faithfulness(trial.run(map(trial.all_but, circuits)).score)
    return curve(1 - LEVEL).variables("faithfulness_by_size", ["size"])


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
        circuit: a `Circuit` or its text, such as "0.1 1.2 mlp1" or "0.1->1.2.k 1.2@-1". If it names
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
    setup = AblationOptions(
        ablation=ablation,
        keep=keep,
        metric=metric,
        positions=positions,
        labels=labels,
        answers=answers,
        reference=reference,
        pad_token=pad_token,
        bos=bos,
        batch_size=batch_size,
        draws=draws,
        n_sequences=n_sequences,
        seed=seed,
    ).tokenised(model)
    data = tokenised(data, model)

    def prepare(own: Task | None) -> Analysis:
        prompts = setup.prompts(data, own, "kl")

        def analyse(predictor: Any) -> xr.Dataset:
            named = Circuit(circuit, model=predictor)
            trial = Trial(predictor, prompts).with_embedding(named.ablates_embedding)
            variables = trial.measure(partial(_faithfulness_variables, circuit=named))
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
        by_position: keep or ablate each candidate at each position separately. Or give spans that
            hold each position once, such as `["0:-1", "-1"]`, as prompts of unequal length need.
        embedding: make the embedding, or its edges, candidates too.
        tolerance: how far from 1 the circuit's faithfulness may be, measured from chance if an
            empty circuit that is worse than chance inflates it.
        method: "exhaustive" tries all sets in order of size, and so finds a smallest. "gradients"
            ranks by integrated gradients, then drops one element after another, running each
            circuit, until none can go. "eap-ig" does the same, but integrates along the inputs,
            from each prompt to its counterfactual. "auto" is exhaustive for up to 12 candidates,
            and otherwise "gradients".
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
        'exhaustive'
    """
    search = Discovered(
        edges=edges,
        by_position=by_position,
        embedding=embedding,
        tolerance=tolerance,
        method=method,
        steps=steps,
        budget=budget,
    )
    setup = AblationOptions(
        ablation=ablation,
        keep=keep,
        metric=metric,
        positions=positions,
        labels=labels,
        answers=answers,
        reference=reference,
        pad_token=pad_token,
        bos=bos,
        batch_size=batch_size,
        draws=draws,
        n_sequences=n_sequences,
        seed=seed,
    ).tokenised(model)
    data = tokenised(data, model)

    def prepare(own: Task | None) -> Analysis:
        seen, held_out = setup.separate(data, own, "kl")
        settings = held_out.settings

        def analyse(predictor: Any) -> xr.Dataset:
            best = search.search(Trial(predictor, seen))
            trial = Trial(predictor, held_out).with_embedding(embedding)
            variables = trial.measure(partial(_faithfulness_variables, circuit=best.circuit))
            variables |= trial.measure(partial(_curve, circuits=best.by_size))
            variables |= {"circuit_size": len(best.circuit), "method": best.method}
            coords: dict[str, Any] = {"size": list(map(len, best.by_size)), "quantile": _QUANTILES}
            if best.attribution:
                variables["attribution"] = "element", list(best.attribution.values())
                coords["element"] = list(map(str, best.attribution))
                if edges:
                    variables |= trial.measure(partial(distance_variables, scores=best.attribution))
            notes = best.warnings + trial.experiment.replacements.warnings()
            notes += baseline_warnings(trial, _ADVICE)
            return make_result("discover", variables, coords, settings=settings, warnings=notes)

        return analyse

    return lift(model, prepare)
