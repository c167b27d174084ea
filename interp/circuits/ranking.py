"""Ranking a circuit's candidates by integrated gradients."""

from collections.abc import Collection
from functools import partial
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mixlens.bars import track
from mixlens.errors import MixlensError
from mixlens.interp.bootstrap import Array
from mixlens.interp.calling import Caller, Chunk
from mixlens.interp.circuits.trial import Trial
from mixlens.interp.inputs.parts import Part
from mixlens.interp.interventions.cutting import edge_edits
from mixlens.interp.interventions.edges import EMBED, Cut, Graph
from mixlens.interp.interventions.gradients import gradients
from mixlens.interp.interventions.replacements import Values
from mixlens.interp.scoring import Scorer
from mixlens.models.forward.backend import Edits, Site, Trace
from mixlens.models.forward.patterns import chained


def attributions(
    trial: Trial,
    *,
    edges: bool,
    steps: int,
    neurons: Collection[int] = (),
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
    options, graph, cfg = trial.prompts.options, trial.graph, trial.graph.cfg
    if on_inputs and options.ablation not in ("counterfactual", "resample"):
        raise MixlensError(
            f"eap-ig moves each prompt towards another one, which {options.ablation} ablation "
            "doesn't have: use the ablation counterfactual or resample, or the method gradients"
        )
    candidates = trial.candidates(edges=edges, neurons=neurons)
    parts = [member for member in candidates if isinstance(member, Part)]
    experiment, scoring = trial.experiment_for(parts), trial.prompts.scoring
    sites = [*graph.writers] if edges else [*{part.site for part in parts}]
    slopes = partial(_of_edges, graph, trial.free_edges()) if edges else partial(_of_parts, parts)
    spans = torch.zeros_like(trial.batch.mask, dtype=torch.long) if spans is None else spans
    total = torch.zeros(int(spans.max()) + 1, len(candidates), dtype=torch.float64)
    # The backward pass keeps the activations of every layer.
    room = cfg.n_layers * (4 * (cfg.d_mlp or 0) + (12 * cfg.n_heads if edges else 12) * cfg.d_model)
    caller = Caller(trial.model, floats_per_token=room + (graph.floats_per_token if edges else 0))
    chunks = list(caller.chunks(trial.batch, scoring.chosen, options.batch_size))
    for chunk in track(chunks, "ranking by gradients"):
        logits, intact = caller.recorded(chunk, sites if on_inputs else [])
        score = scoring.for_chunk(chunk, logits)
        span_at = spans[chunk.rows, : chunk.tokens.shape[1]]
        for draw in experiment.draws:
            values = experiment.replacements.values(chunk, draw)
            for step in range(steps):
                point = _Point(caller, chunk, score, values, (step + 0.5) / steps, intact)
                total += slopes(point, span_at, len(total))
    if not total.isfinite().all():
        raise MixlensError("the metric's gradient isn't finite: choose another metric or ablation")
    means: Array = total.flatten().numpy() / (trial.sizes.sum() * len(experiment.draws) * steps)
    return means


class _Point(NamedTuple):
    """A chunk, a fraction `alpha` of the way from the intact model to the ablated one.

    With `intact` outputs, as in EAP-IG, only the embeddings move.
    """

    caller: Caller
    chunk: Chunk
    score: Scorer
    values: Values
    alpha: float
    intact: Trace

    @property
    def share(self) -> float:
        """How far each candidate has moved."""
        return 0.0 if self.intact else self.alpha

    @property
    def of_embeddings(self) -> Edits:
        site = EMBED.site
        return {site: lambda x: x.lerp(self.values(site).to(x), self.alpha)} if self.intact else {}


def _of_parts(
    parts: list[Part], point: _Point, span_at: Int[Tensor, "batch pos"], n_spans: int
) -> Float[Tensor, "span part"]:
    """∂metric/∂α for each part: the gradient at its output, times (replacement − output)."""
    columns: dict[Site, list[int]] = {}
    for column, part in enumerate(parts):
        columns.setdefault(part.site, []).append(column)
    indices = {site: [parts[i].index or 0 for i in own] for site, own in columns.items()}
    shifts: Trace = {}

    def blend(site: Site, x: Tensor) -> Tensor:
        shifts[site] = point.values(site).to(x) - point.intact.get(site, x).detach()
        shares = x.new_zeros(_by_part(site, x).shape[2], 1)
        shares[indices[site]] = point.share
        return _by_part(site, x).lerp(_by_part(site, point.values(site).to(x)), shares).view_as(x)

    edits = chained(point.of_embeddings, {site: partial(blend, site) for site in columns})
    at_sites = gradients(point.caller, point.chunk, point.score, list(columns), edits)
    slopes = torch.zeros(n_spans, len(parts), dtype=torch.float64)
    for site, (_, gradient) in at_sites.items():
        each = _by_part(site, gradient * shifts[site]).sum(dim=-1)[..., indices[site]].cpu()
        by_span = torch.zeros(n_spans, each.shape[2], dtype=torch.float64)
        slopes[:, columns[site]] = by_span.index_add(
            0, span_at.flatten(), each.flatten(0, 1).double()
        )
    return slopes


def _by_part(site: Site, x: Tensor) -> Float[Tensor, "batch pos part width"]:
    return x if site.kind == "z" else x[..., None] if site.kind == "post" else x[:, :, None]


@torch.enable_grad()
def _of_edges(
    graph: Graph, free: Cut, point: _Point, span_at: Int[Tensor, "batch pos"], n_spans: int
) -> Float[Tensor, "span edge"]:
    """∂metric/∂α for each of the `free` edges."""
    shares = (point.share * free).repeat(n_spans, 1, 1).requires_grad_()
    here = shares[0] if n_spans == 1 else shares[span_at]
    cuts = edge_edits(
        point.caller.backend, graph, here, point.values, None, point.intact, frozen=True
    )
    metric = point.score(
        point.caller.differentiable(point.chunk, chained(point.of_embeddings, cuts))
    )
    if not metric.requires_grad:
        raise MixlensError("this metric has no gradient: rank by kl, loss or logit_diff")
    return torch.autograd.grad(metric.sum(), shares)[0][:, free].double()
