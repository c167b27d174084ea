"""Patching the direct paths into the logits, from one pass of each prompt and one of its pair.

Such a patch changes nothing but the final residual stream, so no layer is run again.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from mixlens.bars import track
from mixlens.errors import MixlensError
from mixlens.interp.analyses.linear_paths import centres, norm_scale
from mixlens.interp.bootstrap import Array
from mixlens.interp.calling import Caller, Chunk, EditedModel, as_trained
from mixlens.interp.circuits.trial import chance_sums
from mixlens.interp.interventions.cutting import PositionMasks, Removal
from mixlens.interp.interventions.edges import Graph, require_additive
from mixlens.interp.interventions.prompts import Prompts
from mixlens.interp.scoring import Scorer
from mixlens.models.forward.backend import Backend, Site, Trace, Unembedding
from mixlens.tasks.task import Batch, require_size

# The logits of several patches come from one product, which reads the unembedding once.
_FLOATS_AT_ONCE = 2**23
_ROUNDING = 1e-4


@torch.enable_grad()
def logit_weights(
    score: Scorer, logits: Float[Tensor, "selected vocab"]
) -> Float[Tensor, "selected vocab"]:
    """The weight of each logit in a metric that is linear in them."""
    logits = logits.clone().requires_grad_()
    return torch.autograd.grad(score(logits).sum(), logits)[0]


@torch.no_grad()
def direct_sums(
    model: Any,
    donor: Any,
    prompts: Prompts,
    swapped: Batch,
    directions: list[str],
    removals: list[Removal],
) -> tuple[Array, Array] | None:
    """The metric's sums: `[prompt, 3]` unpatched, and `[prompt, direction, removal]` changes.

    The three are the prompt's, the counterfactual's and chance's. None for a model with edits or
    hooks, and if the logits are more than a norm and a linear layer of the stream, as with a cap.
    """
    batch, metric = prompts.batch, prompts.scoring
    callers = Caller(model), Caller(donor)
    graph = Graph(callers[0].backend.cfg)
    require_additive(graph.cfg, "edges")
    edited = any(isinstance(as_trained(each), EditedModel) for each in (model, donor))
    if edited or not all(caller.backend.unmodified for caller in callers):
        return None
    try:
        readouts = [_Readout(caller.backend.unembedding()) for caller in callers]
    except MixlensError:
        return None
    require_size("the effects on each prompt", 2 * len(directions) * len(removals) * len(batch))
    ends = torch.zeros(len(batch), 3, dtype=torch.float64)
    changes = ends.new_zeros(len(batch), len(directions), len(removals))
    is_linear = metric.answers is not None and metric.name == "logit_diff"
    final = Site("resid_post", graph.cfg.n_layers - 1)
    next(callers[1].chunks(swapped, metric.chosen))  # checks the counterfactuals
    chunks = list(callers[0].chunks(batch, metric.chosen, prompts.options.batch_size))
    for chunk in track(chunks, "patching"):
        pair = chunk, replace(chunk, tokens=swapped.tokens[chunk.rows, : chunk.tokens.shape[1]])
        passes = [
            c.recorded(each, [*graph.writers, final]) for c, each in zip(callers, pair, strict=True)
        ]
        rows, score = chunk.places()[0], metric.for_chunk(chunk, passes[0][0])
        ends[:, :2].index_add_(0, rows, torch.stack([score(x) for x, _ in passes], 1).double())
        ends[:, 2] += chance_sums(prompts, [(chunk, passes[0][0])])[:, 0]
        for way, direction in enumerate(directions):
            side = int(direction == "denoising")
            (logits, own), (_, other) = passes[side], passes[1 - side]
            stream, readout = own[final][chunk.select], readouts[side]
            if not (readout.logits(stream) - logits).abs().max() <= _ROUNDING * logits.abs().max():
                return None
            shifts = _shifts(callers[side].backend, graph, chunk, own, other)
            scores = readout.linear(score, logits) if is_linear else partial(readout.scores, score)
            before, masks = scores(stream[None]), PositionMasks(chunk)
            size = max(1, _FLOATS_AT_ONCE // (len(rows) * max(logits.shape[1], stream.shape[1])))
            for start in range(0, len(removals), size):
                group = [
                    _shift(graph, each, shifts, masks) for each in removals[start : start + size]
                ]
                change = scores(stream + torch.stack(group)).double() - before.double()
                changes[:, way, start : start + size].index_add_(0, rows, change.T)
    return ends.numpy(), changes.numpy()


def _shifts(
    backend: Backend, graph: Graph, chunk: Chunk, own: Trace, other: Trace
) -> Float[Tensor, "source selected d_model"]:
    """What each source writes in the `other` pass, less what it writes in its `own`."""
    shifts = []
    for site in graph.writers:
        shift = other[site][chunk.select].to(own[site]) - own[site][chunk.select]
        by_head = site.kind == "z"
        shifts.append(
            shift.transpose(0, 1) @ backend.W_O(site.layer).to(shift) if by_head else shift[None]
        )
    return torch.cat(shifts)


def _shift(
    graph: Graph,
    removal: Removal,
    shifts: Float[Tensor, "source selected d_model"],
    masks: PositionMasks,
) -> Float[Tensor, "selected d_model"]:
    """How one patch moves the final stream."""
    sources = [graph.row(part) for part in removal.parts]
    if removal.edges is not None:
        sources += removal.edges.any(dim=1).nonzero()[:, 0].tolist()
    total, where = shifts[sources].sum(dim=0), masks(removal.at)
    return total if where is None else total * where[masks.chunk.select].to(total)[:, None]


@dataclass(frozen=True)
class _Readout:
    """From the final stream to the logits and their scores, which it returns on the CPU."""

    unembedding: Unembedding

    def _normed(self, stream: Float[Tensor, "*shape d_model"]) -> Float[Tensor, "*shape d_model"]:
        norm = self.unembedding.norm
        centred = stream - stream.mean(dim=-1, keepdim=True) if centres(norm) else stream
        normed = centred / norm_scale(norm, stream) * getattr(norm, "w", 1) + getattr(norm, "b", 0)
        return normed

    def logits(self, stream: Float[Tensor, "*shape d_model"]) -> Float[Tensor, "*shape vocab"]:
        _, W_U, b_U = self.unembedding
        return F.linear(self._normed(stream), W_U.T.to(stream), b_U.to(stream)).cpu()

    def scores(
        self, score: Scorer, streams: Float[Tensor, "patch selected d_model"]
    ) -> Float[Tensor, "patch selected"]:
        return torch.stack([score(logits) for logits in self.logits(streams)])

    def linear(
        self, score: Scorer, logits: Float[Tensor, "selected vocab"]
    ) -> Callable[[Tensor], Tensor]:
        """`scores` up to a constant for a logit difference, which needs only the answers' logits."""
        weights = logit_weights(score, logits)
        answers = weights.any(dim=0).nonzero()[:, 0]
        columns = self.unembedding.W_U[:, answers]
        direction = weights[:, answers].to(columns.device) @ columns.T.to(weights.dtype)
        return lambda streams: (self._normed(streams) * direction).sum(dim=-1).cpu()
