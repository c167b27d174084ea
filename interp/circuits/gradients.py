"""Attribution patching with integrated gradients."""

from functools import partial

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from mixlens.errors import MixlensError
from mixlens.interp.circuits.trial import Trial
from mixlens.interp.interventions.cutting import edge_edits
from mixlens.interp.interventions.replacements import Values
from mixlens.interp.predictors.calling import Caller
from mixlens.interp.stats.bootstrap import Array
from mixlens.models.forward.sites import Edits, Site


def attributions(
    trial: Trial, *, edges: bool, steps: int, spans: Int[Tensor, "batch pos"] | None = None
) -> Array:
    """For each of `trial.candidates`, its share of the change in the metric when all are ablated.

    Each candidate is moved a fraction α of the way to its replacement, all together. Its attribution is
    ∫ ∂metric/∂α dα over [0, 1], by the midpoint rule. The attributions sum to the whole change.
    With `spans`, which numbers the span of each position, there are candidates for each span.
    """
    graph, cfg, model = trial.graph, trial.graph.cfg, trial.experiment.caller.transformer
    free = trial._free() if edges else trial._free().any(dim=1)
    sources = graph.sources if trial.ablates_embedding else graph.parts
    if spans is not None:
        free = free.expand(int(spans.max()) + 1, *free.shape)
    caller, total = Caller(trial.model, hooked=True), torch.zeros(free.shape, dtype=torch.float64)
    # The backward pass keeps the activations of every layer.
    room = cfg.n_layers * (4 * (cfg.d_mlp or 0) + (12 * cfg.n_heads if edges else 12) * cfg.d_model)

    def blend(shares: Tensor, values: Values, site: Site, output: Tensor) -> Tensor:
        share = shares[..., graph.writers[site]].to(output)
        share = share[..., None] if site.kind == "z" else share
        return output + share * (values(site).to(output) - output)

    def edits(shares: Tensor, values: Values) -> Edits:
        if edges:
            return edge_edits(model, graph, shares, values)
        return {part.site: partial(blend, shares, values, part.site) for part in sources}

    for chunk, intact, _, values_of in trial.passes(room + edges * graph.floats_per_token):
        score = trial.prompts.scoring.for_chunk(chunk, intact)
        for values in map(values_of, trial.experiment.draws):
            for alpha in (np.arange(steps) + 0.5) / steps:
                with torch.enable_grad():
                    shares = (float(alpha) * free).requires_grad_()
                    here = shares
                    if spans is not None:
                        here = shares[spans[chunk.rows, : chunk.tokens.shape[1]]]
                    metric = score(caller.differentiable(chunk, edits(here, values))).sum()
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
