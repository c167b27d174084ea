"""Activation patching and path patching, between prompts and their counterfactuals."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
import xarray as xr

from mixlens.errors import MixlensError
from mixlens.interp.analyses.heads.knockouts import by_head
from mixlens.interp.circuits.prompts import Prompts, Setup
from mixlens.interp.inputs.batches import Data, tokenised
from mixlens.interp.inputs.options import Counterfactual
from mixlens.interp.inputs.parts import Parts, named_sets
from mixlens.interp.inputs.positions import Positions, describe, select
from mixlens.interp.interventions.cutting import cut_edits, intact_pass, needs_edges
from mixlens.interp.interventions.edges import Cut, Graph, inputs_named
from mixlens.interp.interventions.replacements import acting_positions
from mixlens.interp.lifting.declaring import analysis
from mixlens.interp.lifting.lift import Analysis, Source, lift
from mixlens.interp.predictors.calling import Caller
from mixlens.interp.results.provenance import make_result
from mixlens.interp.stats import bootstrap
from mixlens.tasks.task import Task, require_size

Direction = Literal["noising", "denoising", "both"]
At = Positions | Mapping[str, Positions]
_DIRECTIONS = ["noising", "denoising"]
_EMBED = "embed"
_FIXED = ("ablation", "keep", "reference", "draws")


@analysis(options_of=Setup, without=_FIXED)
def patch(
    model: Source,
    data: Data | None = None,
    counterfactuals: Data | Counterfactual = "component",
    *,
    parts: Parts = "heads",
    direction: Direction = "noising",
    at: At = None,
    by_position: bool = False,
    **options: Any,
) -> xr.Dataset:
    """Give each part, in turn, the output that it has on the other prompt of a pair.

    Both directions are scored as the prompt itself is: by its targets, answers or intact output.

    Args:
        counterfactuals: one prompt for each prompt, of its length; or the task's "component" or
            "shuffled".
        parts: as in `ablate`, and "embed". "heads" gives `layer` and `head` in place of `part`.
        direction: "noising" runs the prompt with a part of the counterfactual, and shows what is
            necessary. "denoising" runs the counterfactual with a part of the prompt, and shows what
            suffices. "both" adds the dimension `direction`.
        at: the positions that are patched. Several by name add the dimension `position`.
        by_position: patch each position of `at` by itself, as the dimension `position`.
        options: as in `ablate`. The metric is by default "kl", and with `answers` "logit_diff".

    Returns:
        `effect`, the metric after − before; `share`, that as a part of the gap between the two
        prompts, lost by noising or restored by denoising; `baseline` and `counterfactual`, the metric
        of each.
    """
    experiment = {"direction": direction, "at": at, "by_position": by_position}
    return _patched("patch", model, data, counterfactuals, parts, None, options, **experiment)


@analysis(options_of=Setup, without=_FIXED)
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
    **options: Any,
) -> xr.Dataset:
    """`patch`, but only the `receivers` see a part's other output, and only directly.

    What the receivers then write goes on through the rest of the model. A part that comes after all
    of them has no effect.

    Args:
        receivers: inputs such as "9.9.q 9.6.q", "1.2" for its q, k and v, "mlp1" or "logits".
    """
    words = receivers.lower().replace(",", " ").split() if isinstance(receivers, str) else []
    if not words:
        raise MixlensError(f'receivers can\'t be {receivers!r}: write text such as "1.2.k logits"')
    experiment = {"direction": direction, "at": at, "by_position": by_position}
    return _patched("path_patch", model, data, counterfactuals, parts, words, options, **experiment)


def _patched(
    name: str,
    model: Source,
    data: Any,
    counterfactuals: Any,
    parts: Any,
    receivers: list[str] | None,
    options: Mapping[str, Any],
    **experiment: Any,
) -> xr.Dataset:
    direction, at, by_position = (experiment[key] for key in ("direction", "at", "by_position"))
    setup = Setup.of(model, {**options, "ablation": "counterfactual", "reference": counterfactuals})
    data, directions = tokenised(data, model), _DIRECTIONS if direction == "both" else [direction]
    targets = [target for word in receivers or [] for target in inputs_named(word)]

    def prepare(own: Task | None) -> Analysis:
        prompts = setup.prompts(data, own, "kl")
        places = _places(at, by_position, prompts)
        settings = prompts.settings | {"direction": direction, "receivers": receivers}
        settings["at"] = {str(label): describe(where) for label, where in places.items()}

        def analyse(predictor: Any) -> xr.Dataset:
            graph = Graph(Caller(predictor).transformer.cfg)
            seen = torch.ones(len(graph.inputs), dtype=torch.bool)
            if targets:
                columns = torch.tensor([graph.column(target) for target in targets])
                seen = torch.isin(torch.arange(len(seen)), columns)
            cuts = {label: cut & seen for label, cut in _senders(parts, graph).items()}
            ends, changes = _sums(predictor, graph, prompts, directions, [*cuts.values()], places)
            coords = {"direction": directions, "part": list(cuts), "position": list(places)}
            variables, notes = _effects(prompts, directions, ends, changes)
            result = make_result(name, variables, coords, settings=settings, warnings=notes)
            if not by_position and not isinstance(at, Mapping):
                result = result.isel(position=0, drop=True)
            result = result if direction == "both" else result.isel(direction=0)
            return by_head(result) if isinstance(parts, str) and parts == "heads" else result

        return analyse

    return lift(model, prepare)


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


def _senders(parts: Any, graph: Graph) -> dict[str, Cut]:
    """All the edges that leave each set of parts."""
    listed, cuts = [parts] if isinstance(parts, str) else parts, {}
    if isinstance(listed, list) and _EMBED in listed:
        cuts[_EMBED] = graph.exists & (torch.arange(len(graph.exists)) == 0)[:, None]
        if not (parts := [spec for spec in listed if spec != _EMBED]):
            return cuts
    return cuts | {label: graph.cut(found) for label, found in named_sets(parts, graph.cfg).items()}


def _sums(
    model: Any,
    graph: Graph,
    prompts: Prompts,
    directions: list[str],
    cuts: list[Cut],
    places: Mapping[Any, Positions],
) -> tuple[bootstrap.Array, bootstrap.Array]:
    """The metric's sums: `[prompt, pair]` unpatched, and `[prompt, direction, cut, place]` changes."""
    batch, shape = prompts.batch, (len(directions), len(cuts), len(places), len(prompts.batch))
    require_size("the effects of patching", 4 * int(np.prod(shape)))
    room = graph.floats_per_token * any(needs_edges(graph, cut) for cut in cuts)
    caller, chosen = Caller(model, floats_per_token=room), prompts.scoring.chosen
    ends, changes = torch.zeros(2, len(batch)).double(), torch.zeros(shape).double()
    next(caller.chunks(prompts.reference, prompts.reference.mask))  # checks their tokens
    for chunk in caller.chunks(batch, chosen, prompts.setup.batch_size):
        others = prompts.reference.tokens[chunk.rows, : chunk.tokens.shape[1]]
        pair = chunk, replace(chunk, tokens=others)
        logits, traces = zip(*(intact_pass(caller, graph, side) for side in pair), strict=True)
        score: Callable[..., Any] = prompts.scoring.for_chunk(chunk, logits[0])
        rows, before = chunk.places()[0], [score(side).double() for side in logits]
        ends.index_add_(1, rows, torch.stack(before))
        wheres = [acting_positions(where, chunk) for where in places.values()]
        for way, index, place in np.ndindex(shape[:3]):
            run, where = _DIRECTIONS.index(directions[way]), wheres[place]
            donor = traces[1 - run].__getitem__
            edits = cut_edits(model, graph, cuts[index], donor, where, traces[run])
            if edits and (where is None or where.any()):
                after = score(caller(pair[run], edits, traces[run])).double()
                changes[way, index, place].index_add_(0, rows, after - before[run])
    return ends.T.numpy(), changes.movedim(-1, 0).numpy()


def _effects(
    prompts: Prompts, directions: list[str], ends: bootstrap.Array, changes: bootstrap.Array
) -> tuple[dict[str, Any], list[str]]:
    sizes, seed = prompts.scoring.chosen.sum(dim=1).numpy(), prompts.seed
    dims, unpatched = ["direction", "part", "position"], bootstrap.mean(ends, sizes, seed=seed)
    variables = bootstrap.mean(changes, sizes, seed=seed).variables("effect", dims)
    variables |= unpatched.at(0).variables("baseline") | unpatched.at(1).variables("counterfactual")
    gaps = ends[:, 1] - ends[:, 0]
    signs = np.array([1 if way == "noising" else -1 for way in directions])[:, None, None]

    def share(counts: bootstrap.Array) -> bootstrap.Array:
        gap = bootstrap.weighted_sums(counts, gaps)[:, None, None, None]
        found: bootstrap.Array = bootstrap.weighted_sums(counts, changes[sizes > 0] * signs)
        return found / np.where(gap == 0, np.nan, gap)

    gap, gaps = bootstrap.mean(gaps, sizes, seed=seed), gaps[sizes > 0]
    variables |= bootstrap.estimate(share, len(gaps), seed=seed).variables("share", dims)
    same = "the counterfactuals score no differently from the prompts, so shares mean little"
    return variables, [same] if gap.low <= 0 <= gap.high else []
