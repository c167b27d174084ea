"""Activation patching, path patching and direct logit attribution.

A patch is between prompts and their counterfactuals, or between two models on the same prompts.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor

from mixlens.errors import MixlensError
from mixlens.interp import bootstrap
from mixlens.interp.analyses.knockouts import by_head
from mixlens.interp.analyses.linear_paths import direct_terms
from mixlens.interp.calling import Caller, Chunk
from mixlens.interp.circuits.baselines import Scale
from mixlens.interp.circuits.direct import direct_sums, logit_weights
from mixlens.interp.circuits.trial import chance_sums
from mixlens.interp.declaring import analysis
from mixlens.interp.inputs.batches import Data, Tokens, tokenised
from mixlens.interp.inputs.options import (
    N_SEQUENCES,
    Counterfactual,
    Seed,
    Sequences,
    Token,
)
from mixlens.interp.inputs.parts import (
    Part,
    Parts,
    heads,
    mlps,
    named_sets,
    on_grid,
    without_gaps,
)
from mixlens.interp.inputs.positions import Positions, describe, select
from mixlens.interp.interventions.cutting import Removal
from mixlens.interp.interventions.edges import EMBED, Graph, Input, inputs_named, require_additive
from mixlens.interp.interventions.experiment import Experiment
from mixlens.interp.interventions.grafting import require_same_architecture
from mixlens.interp.interventions.knockout import require_parts
from mixlens.interp.interventions.prompts import AblationOptions, Prompts
from mixlens.interp.lift import Analysis, Paired, Partner, Source, lift
from mixlens.interp.results import make_result
from mixlens.interp.scoring import Metric, Scorer, target_columns
from mixlens.signatures import Count, NonNegative
from mixlens.tasks.task import Batch, Predictor, Task, require_discrete

Direction = Literal["noising", "denoising", "both"]
At = Positions | Mapping[str, Positions]
_DIRECTIONS: list[str] = ["noising", "denoising"]
_KEPT_LOGITS = 2**24
_EMBED = "embed"


@analysis()
def patch(
    model: Source,
    data: Data | None = None,
    counterfactuals: Data | Counterfactual = "component",
    *,
    parts: Parts = "heads",
    direction: Direction = "noising",
    at: At = None,
    by_position: bool = False,
    donor: NonNegative | Predictor | None = None,
    metric: Metric | None = None,
    positions: Positions = None,
    labels: Tokens | None = None,
    answers: Tokens | None = None,
    pad_token: Token | None = None,
    bos: bool | None = None,
    batch_size: Count | None = None,
    n_sequences: Sequences = N_SEQUENCES,
    seed: Seed = 0,
) -> xr.Dataset:
    """Give each part, in turn, the output that it has on the other prompt of a pair.

    Both directions are scored as the prompt itself is: by its targets, answers or intact output.
    The metric is by default "kl", and with `answers` "logit_diff".

    Args:
        model: a model with heads, perhaps with interventions applied; or a `Series` or a `Sweep`,
            which add the dimension `step` and the sweep's axes.
        data: a task to sample, a `Batch`, tokens, real-valued prompts, or text for a model with a
            tokenizer. By default a series' own task.
        counterfactuals: one prompt for each prompt, of its length; or the task's "component" or
            "shuffled".
        parts: as in `ablate`, and "embed". "heads" gives `layer` and `head` in place of `part`.
        direction: "noising" runs the prompt with a part of the counterfactual, and shows what is
            necessary. "denoising" runs the counterfactual with a part of the prompt, and shows what
            suffices. "both" adds the dimension `direction`.
        at: the positions that are patched. Several by name add the dimension `position`.
        by_position: patch each position of `at` by itself, as the dimension `position`.
        donor: patch from another model on the same prompts, in place of `counterfactuals`: a step
            of the same run, or in Python a model of the same architecture. The donor then has the
            counterfactual's role, so denoising runs the donor with a part of the model. A head's
            output is its `z`, which goes through the receiving model's `W_O`.
        metric: "loss", "kl", "kl_truth", "accuracy", "logit_diff", "prob_diff" or a function, as in
            `knockout`.
        positions: the positions that are scored, such as "9:13", -1, "3,5" or "50%:", or a list for
            each prompt, as [[4], [6]]. By default all.
        labels: targets in place of the next tokens: `[prompt, position]` with -100 (if real-valued,
            NaN) for none, or one for each prompt where `positions` names a single position.
        answers: the pair (right, wrong) for "logit_diff" and "prob_diff", or a pair for each
            prompt. Each side is a token, a word, or a list of them.
        pad_token: padding to remove from the prompts; -1 for none. By default the tokenizer's own.
        bos: whether text gets the tokenizer's start token, and whether padded tokens keep one. By
            default as the tokenizer or the model does.
        batch_size: prompts in one forward pass; by default what fits the memory. It changes no
            result.
        n_sequences: how many sequences to sample from a task.
        seed: seeds the sampled data, any noise, and the resampling behind the intervals.

    Returns:
        `effect`, the metric after − before; `share`, that as a part of the gap between the two
        prompts, lost by noising or restored by denoising; `baseline` and `counterfactual`, the metric
        of each, and `chance`, that of uniform predictions. In denoising, a part that merely erases the
        counterfactual's answer earns the share of the gap that lies below `chance`.

    Example:
        >>> model, task = ml.circuits.induction_model(), ml.MarkovMixture(n_states=4, length=24)
        >>> ml.circuits.patch(model, task, "shuffled", n_sequences=16)["share"].dims
        ('layer', 'head')
    """
    options = _options(model, locals())
    return _patched(model, data, options, parts, direction, at, by_position, donor, receivers=None)


@analysis()
def path_patch(
    model: Source,
    data: Data | None = None,
    counterfactuals: Data | Counterfactual = "component",
    *,
    receivers: str = "logits",
    parts: Parts = "heads",
    direction: Direction = "noising",
    at: At = None,
    by_position: bool = False,
    donor: NonNegative | Predictor | None = None,
    metric: Metric | None = None,
    positions: Positions = None,
    labels: Tokens | None = None,
    answers: Tokens | None = None,
    pad_token: Token | None = None,
    bos: bool | None = None,
    batch_size: Count | None = None,
    n_sequences: Sequences = N_SEQUENCES,
    seed: Seed = 0,
) -> xr.Dataset:
    """`patch`, but only the `receivers` see a part's other output, and only directly.

    What the receivers then write goes on through the rest of the model. A part that comes after all
    of them has no effect.

    Args:
        model: a model with heads, perhaps with interventions applied; or a `Series` or a `Sweep`,
            which add the dimension `step` and the sweep's axes.
        data: a task to sample, a `Batch`, tokens, real-valued prompts, or text for a model with a
            tokenizer. By default a series' own task.
        counterfactuals: one prompt for each prompt, of its length; or the task's "component" or
            "shuffled".
        receivers: inputs such as "9.9.q 9.6.q", "1.2" for its q, k and v, "mlp1" or "logits". Keys
            and values that a group of heads shares are one input each: "1.kv0.k", "1.kv0.v".
        parts: as in `ablate`, and "embed". "heads" gives `layer` and `head` in place of `part`.
        direction: "noising" runs the prompt with a part of the counterfactual, and shows what is
            necessary. "denoising" runs the counterfactual with a part of the prompt, and shows what
            suffices. "both" adds the dimension `direction`.
        at: the positions that are patched. Several by name add the dimension `position`.
        by_position: patch each position of `at` by itself, as the dimension `position`.
        donor: patch from another model on the same prompts, in place of `counterfactuals`: a step
            of the same run, or in Python a model of the same architecture. The donor then has the
            counterfactual's role, so denoising runs the donor with a part of the model. A head's
            output is its `z`, which goes through the receiving model's `W_O`.
        metric: "loss", "kl", "kl_truth", "accuracy", "logit_diff", "prob_diff" or a function, as in
            `knockout`.
        positions: the positions that are scored, such as "9:13", -1, "3,5" or "50%:", or a list for
            each prompt, as [[4], [6]]. By default all.
        labels: targets in place of the next tokens: `[prompt, position]` with -100 (if real-valued,
            NaN) for none, or one for each prompt where `positions` names a single position.
        answers: the pair (right, wrong) for "logit_diff" and "prob_diff", or a pair for each
            prompt. Each side is a token, a word, or a list of them.
        pad_token: padding to remove from the prompts; -1 for none. By default the tokenizer's own.
        bos: whether text gets the tokenizer's start token, and whether padded tokens keep one. By
            default as the tokenizer or the model does.
        batch_size: prompts in one forward pass; by default what fits the memory. It changes no
            result.
        n_sequences: how many sequences to sample from a task.
        seed: seeds the sampled data, any noise, and the resampling behind the intervals.

    Returns:
        `effect`, `share`, `baseline`, `counterfactual` and `chance`, as `patch` does.

    Example:
        >>> model, task = ml.circuits.induction_model(), ml.MarkovMixture(n_states=4, length=24)
        >>> keys = ml.circuits.path_patch(model, task, "shuffled", receivers="1.0.k", n_sequences=16)
        >>> keys["effect"].dims
        ('layer', 'head')
    """
    words = receivers.lower().replace(",", " ").split() if isinstance(receivers, str) else []
    if not words:
        raise MixlensError(f'receivers can\'t be {receivers!r}: write text such as "1.2.k logits"')
    options = _options(model, locals())
    return _patched(model, data, options, parts, direction, at, by_position, donor, receivers=words)


def _options(model: Source, arguments: dict[str, Any]) -> AblationOptions:
    """A patch is a counterfactual ablation."""
    fixed = {"ablation": "counterfactual", "reference": arguments["counterfactuals"]}
    return AblationOptions.of(model, arguments | fixed)


def _patched(
    model: Source,
    data: Any,
    setup: AblationOptions,
    parts: Any,
    direction: Direction,
    at: At,
    by_position: bool,
    donor: Any,
    receivers: list[str] | None,
) -> xr.Dataset:
    name = "path_patch" if receivers else "patch"
    listed = [parts] if isinstance(parts, str) else parts
    embed = isinstance(listed, list) and _EMBED in listed
    if embed:
        listed = [spec for spec in listed if spec != _EMBED]
    require_parts(listed)
    by_default = isinstance(setup.reference, str) and setup.reference == "component"
    if donor is not None and not by_default:
        raise MixlensError("a donor runs on the prompts themselves: leave out counterfactuals")
    data = tokenised(data, model)
    directions = [way for way in _DIRECTIONS if direction in (way, "both")]
    targets = [target for word in receivers or [] for target in inputs_named(word)]

    def prepare(own: Task | None) -> Callable[..., xr.Dataset]:
        # With a donor the prompts are their own reference, as they are for mean ablation.
        sampling = setup if donor is None else replace(setup, ablation="mean", reference=None)
        prompts = replace(sampling.prompts(data, own, "kl"), options=setup)
        columns = torch.arange(prompts.batch.mask.shape[1]).clamp(
            max=prompts.reference.mask.shape[1] - 1
        )
        swapped = replace(prompts.batch, tokens=prompts.reference.tokens[:, columns])
        places = _places(at, by_position, prompts)
        fixed = {key: getattr(setup, key) for key in ("ablation", "keep", "draws")}
        settings = prompts.settings | fixed | {"receivers": receivers}
        settings["at"] = {str(label): describe(where) for label, where in places.items()}
        if donor is not None:
            settings |= {"counterfactuals": None, "reference": None}

        def analyse(predictor: Any, partner: Partner | None = None) -> xr.Dataset:
            other = predictor if partner is None else partner.edit(partner.model)
            if partner is not None:
                require_same_architecture(*(Caller(x).backend.model for x in (predictor, other)))
            graph = Graph(Caller(predictor).backend.cfg)
            sets: dict[str, frozenset[Part]] = {_EMBED: frozenset([EMBED])} if embed else {}
            if not embed or listed:
                sets |= named_sets(listed, graph.cfg, neurons=True)
            everywhere = [_removal(graph, each, targets) for each in sets.values()]
            removals = [replace(each, at=where) for each in everywhere for where in places.values()]
            patched = predictor, other, prompts, swapped, directions, removals
            sums = direct_sums(*patched) if targets == [Input()] else None
            ends, changes = sums or _sums(*patched)
            changes = changes.reshape(-1, len(directions), len(sets), len(places))
            coords = {"direction": directions, "part": list(sets), "position": list(places)}
            variables, notes = _effects(prompts, directions, ends, changes, partner is not None)
            result = make_result(name, variables, coords, settings=settings, warnings=notes)
            if not by_position and not isinstance(at, Mapping):
                result = result.isel(position=0, drop=True)
            result = result if direction == "both" else result.isel(direction=0)
            return by_head(result) if isinstance(parts, str) and parts == "heads" else result

        return analyse

    return lift(model, prepare if donor is None else Paired(prepare, "donor", donor))


def _removal(graph: Graph, parts: Collection[Part], receivers: list[Input]) -> Removal:
    """The parts' edges into these inputs. With none, the parts whole."""
    if not receivers:
        return Removal(parts)
    for neuron in (part for part in parts if part.neuron is not None):
        raise MixlensError(
            f"{neuron} is a neuron, but paths leave whole MLPs: name mlp{neuron.layer}, or use patch"
        )
    seen = torch.zeros(len(graph.inputs), dtype=torch.bool)
    seen[[graph.column(receiver) for receiver in receivers]] = True
    return Removal.of(graph, graph.cut(parts) & seen)


def _places(at: At, by_position: bool, prompts: Prompts) -> dict[Any, Positions]:
    """The positions of each patch, by label."""
    if isinstance(at, Mapping):
        if by_position or not at:
            raise MixlensError("name at least one position in at, and leave by_position out")
        for where in at.values():
            select(where, prompts.batch.mask, "at")
        return {str(label): where for label, where in at.items()}
    used, listed = select(at, prompts.batch.mask, "at").any(dim=0), describe(at)
    if not by_position:
        return {"all": at}
    if isinstance(listed, list) and all(isinstance(index, int) for index in listed):
        return {index: index for index in listed}
    if isinstance(listed, int):
        return {listed: listed}
    return {index: slice(index, index + 1) for index in used.nonzero()[:, 0].tolist()}


def _sums(
    model: Any,
    donor: Any,
    prompts: Prompts,
    swapped: Batch,
    directions: list[str],
    removals: list[Removal],
) -> tuple[bootstrap.Array, bootstrap.Array]:
    """The metric's sums: `[prompt, 3]` unpatched, and `[prompt, direction, removal]` changes.

    The three are the prompt's, the counterfactual's and chance's.
    Noising is counterfactual ablation. Denoising is the same with the two prompts swapped, and
    the two models: `donor` runs on the counterfactuals, and may be `model` itself.
    """
    batch, others, metric = prompts.batch, prompts.reference, prompts.scoring
    noising = Experiment(model, prompts.options, others, removals, donor=donor)
    denoising = Experiment(donor, prompts.options, batch, removals, donor=model)

    # The prompts' own pass also gives chance and, unless it is large, the counterfactuals' scorer.
    guess = torch.zeros(len(batch), dtype=torch.float64)
    scorers: dict[tuple[int, ...], Scorer] = {}

    def score_and_keep(chunk: Chunk, intact: torch.Tensor) -> Scorer:
        guess.add_(chance_sums(prompts, [(chunk, intact)])[:, 0])
        scorer = metric.for_chunk(chunk, intact)
        if metric.chosen.sum() * intact.shape[1] <= _KEPT_LOGITS:
            scorers[tuple(chunk.rows.tolist())] = scorer
        return scorer

    def as_the_prompt(chunk: Chunk, _: Any) -> Scorer:
        kept = scorers.get(tuple(chunk.rows.tolist()))
        if kept is not None:
            return kept
        own = replace(chunk, tokens=batch.tokens[chunk.rows, : chunk.tokens.shape[1]])
        return metric.for_chunk(own, noising.caller(own))

    forward, backward = (removals if way in directions else [] for way in _DIRECTIONS)
    before, lost = noising.sums(batch, replace(metric, for_chunk=score_and_keep), forward)
    after, restored = denoising.sums(swapped, replace(metric, for_chunk=as_the_prompt), backward)
    return torch.stack([before, after, guess], 1).numpy(), torch.cat([lost, restored], 1).numpy()


def _effects(
    prompts: Prompts,
    directions: list[str],
    ends: bootstrap.Array,
    changes: bootstrap.Array,
    of_donor: bool,
) -> tuple[dict[str, Any], list[str]]:
    sizes, seed = prompts.scoring.chosen.sum(dim=1).numpy(), prompts.options.seed
    dims, unpatched = ["direction", "part", "position"], bootstrap.mean(ends, sizes, seed=seed)
    variables = bootstrap.mean(changes, sizes, seed=seed).variables("effect", dims)
    variables |= unpatched.at(0).variables("baseline") | unpatched.at(1).variables("counterfactual")
    variables |= unpatched.at(2).variables("chance")
    gaps = ends[:, 1] - ends[:, 0]
    signs = np.array([1 if way == "noising" else -1 for way in directions])[:, None, None]

    def share(counts: bootstrap.Array) -> bootstrap.Array:
        gap = bootstrap.weighted_sums(counts, gaps)[:, None, None, None]
        change: bootstrap.Array = bootstrap.weighted_sums(counts, changes[sizes > 0] * signs)
        return change / np.where(gap == 0, np.nan, gap)

    gap, gaps = bootstrap.mean(gaps, sizes, seed=seed), gaps[sizes > 0]
    variables |= bootstrap.estimate(share, len(gaps), seed=seed).variables("share", dims)
    others, own = ("donor's predictions", "model's") if of_donor else ("counterfactuals", "prompts")
    same = (
        f"the {others} score no differently from the {own}, so a share of the gap between them "
        "means little: read effect, or use a metric that tells them apart"
    )
    notes = [same] if gap.low <= 0 <= gap.high else []
    (model, other, guess), null = unpatched.value, prompts.batch.output.null_name
    if (
        "denoising" in directions
        and Scale(model, other, guess, prompts.scoring.harm, not of_donor).worth_a_warning
    ):
        notes.append(
            f"the {others} score worse than chance ({null} predictions), so in denoising "
            "a part earns a share by merely erasing their answer: compare counterfactual + effect "
            "with chance"
        )
    return variables, notes


_ROUNDING = 1e-2


@analysis()
def logit_attribution(
    model: Source,
    data: Data | None = None,
    *,
    positions: Positions = None,
    labels: Tokens | None = None,
    answers: Tokens | None = None,
    pad_token: Token | None = None,
    bos: bool | None = None,
    batch_size: Count | None = None,
    n_sequences: Sequences = N_SEQUENCES,
    seed: Seed = 0,
) -> xr.Dataset:
    """Split a logit difference into what each head and MLP adds to it directly.

    With `answers` it is the mean logit of the right tokens less that of the wrong ones; without, the
    target's less the mean over the scored tokens. The final normalisation keeps the scale that it
    has on each prompt, which makes the split exact.

    Args:
        model: a model with heads, perhaps with interventions applied; or a `Series` or a `Sweep`,
            which add the dimension `step` and the sweep's axes.
        data: a task to sample, a `Batch`, tokens, real-valued prompts, or text for a model with a
            tokenizer. By default a series' own task.
        positions: the positions that are scored, such as "9:13", -1, "3,5" or "50%:", or a list for
            each prompt, as [[4], [6]]. By default all.
        labels: targets in place of the next tokens: `[prompt, position]` with -100 (if real-valued,
            NaN) for none, or one for each prompt where `positions` names a single position.
        answers: the pair (right, wrong) for "logit_diff" and "prob_diff", or a pair for each
            prompt. Each side is a token, a word, or a list of them.
        pad_token: padding to remove from the prompts; -1 for none. By default the tokenizer's own.
        bos: whether text gets the tokenizer's start token, and whether padded tokens keep one. By
            default as the tokenizer or the model does.
        batch_size: prompts in one forward pass; by default what fits the memory. It changes no
            result.
        n_sequences: how many sequences to sample from a task.
        seed: seeds the sampled data, any noise, and the resampling behind the intervals.

    Returns:
        `attribution[layer, head]`, `mlp_attribution[layer]`, `embed_attribution` and
        `bias_attribution` (of attention, the final norm and the unembedding), which sum to `total`.

    Example:
        >>> model, task = ml.circuits.induction_model(), ml.MarkovMixture(n_states=4, length=24)
        >>> ml.circuits.logit_attribution(model, task, n_sequences=16)["attribution"].dims
        ('layer', 'head')
    """
    setup = AblationOptions.of(model, locals())
    data = tokenised(data, model)

    def prepare(own: Task | None) -> Analysis:
        prompts = setup.prompts(data, own, "loss")
        require_discrete("logit_attribution", prompts.batch, "use decompose_logits or attribute")
        settings = {key: prompts.settings[key] for key in ("data", "answers")}
        return lambda predictor: _attributed(predictor, prompts, settings)

    return lift(model, prepare)


def _attributed(predictor: Any, prompts: Prompts, settings: dict[str, Any]) -> xr.Dataset:
    caller, chosen = Caller(predictor), prompts.scoring.chosen
    cfg = caller.backend.cfg
    graph = Graph(cfg)
    require_additive(cfg, "direct attributions")
    sums = torch.zeros(len(prompts.batch), len(graph.parts) + 3, dtype=torch.float64)
    for chunk in caller.chunks(prompts.batch, chosen, prompts.options.batch_size):
        sums.index_add_(0, chunk.places()[0], _terms(caller, graph, prompts, chunk).double())
    means = bootstrap.mean(sums, chosen.sum(dim=1), seed=prompts.options.seed)
    layers = range(cfg.n_layers)
    grid = on_grid(cfg, map(graph.row, heads(cfg)))
    variables = without_gaps(means.at(grid).variables("attribution", ["layer", "head"]), grid)
    if not cfg.attn_only:
        grid = on_grid(cfg, map(graph.row, mlps(cfg)), of_mlps=True)
        variables |= without_gaps(means.at(grid).variables("mlp_attribution", ["layer"]), grid)
    for index, name in ((0, "embed_attribution"), (-2, "bias_attribution"), (-1, "total")):
        variables |= means.at(index).variables(name)
    missed = abs(means.value[:-1].sum() - means.value[-1]) > _ROUNDING * abs(means.value).max()
    note = (
        "the parts don't sum to the total, because steering, a hook, a cut edge or a cap on the "
        "logits changes it: compare the parts with each other, and not with the total"
    )
    coords, notes = {"layer": layers, "head": range(cfg.n_heads)}, [note] if missed else []
    return make_result("logit_attribution", variables, coords, settings=settings, warnings=notes)


def _contrast(prompts: Prompts, chunk: Chunk, logits: Tensor) -> Float[Tensor, "selected vocab"]:
    """The weight of each logit in the difference that is split."""
    if prompts.options.answers is not None:
        return logit_weights(prompts.scoring.for_chunk(chunk, logits), logits)
    scored = torch.tensor(prompts.batch.scored_tokens or range(logits.shape[1]))
    contrast = torch.zeros_like(logits).index_fill_(1, scored, -1 / len(scored))
    targets = scored[target_columns(prompts.batch, chunk, len(scored))]
    contrast[torch.arange(len(targets)), targets] += 1
    return contrast


def _terms(
    caller: Caller, graph: Graph, prompts: Prompts, chunk: Chunk
) -> Float[Tensor, "selected source+2"]:
    """What each source adds, then the biases, then the total."""
    terms = direct_terms(caller, graph, chunk, lambda x: _contrast(prompts, chunk, x)[..., None])
    sources, biases, total = terms[..., 0].tensor_split([len(graph.parts) + 1, -1], dim=1)
    return torch.cat([sources, biases.sum(dim=1, keepdim=True), total], dim=1)
