"""Direct logit attribution: what each part writes straight into the logits."""

from typing import Any

import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor

from mixlens.interp.analyses.weights.linear import direct_terms
from mixlens.interp.inputs.batches import Data
from mixlens.interp.inputs.parts import heads, mlps, on_grid, without_gaps
from mixlens.interp.inputs.text import tokenised
from mixlens.interp.interventions.edges import Graph, require_additive
from mixlens.interp.interventions.prompts import AblationOptions, Prompts
from mixlens.interp.lifting.declaring import analysis
from mixlens.interp.lifting.lift import Analysis, Source, lift
from mixlens.interp.predictors.calling import Caller, Chunk
from mixlens.interp.predictors.scoring import target_columns
from mixlens.interp.results.provenance import make_result
from mixlens.interp.stats import bootstrap
from mixlens.tasks.task import Task, require_discrete

_ROUNDING = 1e-2


@analysis(options_of=AblationOptions, without=["ablation", "keep", "metric", "reference", "draws"])
def logit_attribution(model: Source, data: Data | None = None, **options: Any) -> xr.Dataset:
    """Split a logit difference into what each head and MLP adds to it directly.

    With `answers` it is the mean logit of the right tokens less that of the wrong ones; without, the
    target's less the mean over the scored tokens. The final normalisation keeps the scale that it
    has on each prompt, which makes the split exact.

    Returns:
        `attribution[layer, head]`, `mlp_attribution[layer]`, `embed_attribution` and
        `bias_attribution` (of attention, the final norm and the unembedding), which sum to `total`.

    Example:
        >>> model, task = ml.circuits.induction_model(), ml.MarkovMixture(n_states=4, length=24)
        >>> ml.circuits.logit_attribution(model, task, n_sequences=16)["attribution"].dims
        ('layer', 'head')
    """
    setup, data = AblationOptions(**options).tokenised(model), tokenised(data, model)

    def prepare(own: Task | None) -> Analysis:
        prompts = setup.prompts(data, own, "loss")
        require_discrete("logit_attribution", prompts.batch, "use decompose_logits or attribute")
        settings = {key: prompts.settings[key] for key in ("data", "answers")}
        return lambda predictor: _attributed(predictor, prompts, settings)

    return lift(model, prepare)


def _attributed(predictor: Any, prompts: Prompts, settings: dict[str, Any]) -> xr.Dataset:
    caller, chosen = Caller(predictor, hooked=True), prompts.scoring.chosen
    graph = Graph(cfg := caller.backend.cfg)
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
        with torch.enable_grad():
            logits = logits.clone().requires_grad_()
            difference = prompts.scoring.for_chunk(chunk, logits)(logits)
            return torch.autograd.grad(difference.sum(), logits)[0]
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
