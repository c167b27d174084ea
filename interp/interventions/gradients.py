"""Estimates of every part's knockout, from one forward and one backward pass.

To first order a knockout changes a prompt's metric by L = (replacement − activation) · gradient,
summed over positions. For a loss that is not enough: training has brought the mean of L to about 0,
and KL from the intact model has no gradient at all. Their effect is mostly of second order, where
it is the KL between the predictions before and after. That KL is the mean of ½ L² if the targets
are drawn from the model's own predictions, which real targets nearly are.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mixlens.bars import bar
from mixlens.errors import MixlensError
from mixlens.interp.calling import Caller, Chunk
from mixlens.interp.inputs.positions import Positions
from mixlens.interp.interventions.experiment import Experiment
from mixlens.interp.interventions.prompts import Prompts
from mixlens.interp.interventions.replacements import acting_positions
from mixlens.interp.scoring import Scorer, normalised
from mixlens.models.forward.backend import Edits, Site, Trace
from mixlens.models.forward.patterns import chained
from mixlens.seeds import stream
from mixlens.tasks.output import Gaussian

ByPart = Float[Tensor, "part"]
"""A number for each head or neuron of the first site, then of the next. A whole MLP has one."""
Objective = Callable[[Chunk, Float[Tensor, "selected vocab"]], Float[Tensor, "selected"]]


def estimated_effects(
    experiment: Experiment, prompts: Prompts, sites: Sequence[Site], at: Positions
) -> tuple[ByPart, ByPart]:
    """The change in the metric from knocking out each part: to first order, and as best known."""
    metric, output = prompts.scoring, prompts.batch.output
    name = "" if callable(prompts.options.metric) else metric.name
    products = partial(_products, experiment, prompts, sites, at)
    if name == "kl":
        kl = products(partial(_random_loss, prompts)).square / 2
        return torch.zeros_like(kl), kl

    own = products(lambda chunk, logits: metric.for_chunk(chunk, logits.detach())(logits))
    if name not in ("loss", "kl_truth"):
        return own.mean, own.mean
    if name == "loss" and not output.real:
        return own.mean, own.mean + own.variance / 2
    # These gradients hold no sampled targets, so the second order takes a pass of its own.
    kl = products(partial(_random_loss, prompts)).square / 2
    unit = 2 * output.variance if name == "loss" and isinstance(output, Gaussian) else 1
    return own.mean, own.mean + unit * kl


class _Products(NamedTuple):
    """Of each prompt's L, for one scored position: the mean, the mean square, and the variance."""

    mean: ByPart
    square: ByPart
    variance: ByPart


def _products(
    experiment: Experiment,
    prompts: Prompts,
    sites: Sequence[Site],
    at: Positions,
    objective: Objective,
) -> _Products:
    cfg, chosen = experiment.graph.cfg, prompts.scoring.chosen
    kept_for_backward = cfg.n_layers * (4 * (cfg.d_mlp or 4 * cfg.d_model) + 12 * cfg.d_model)
    sizer = Caller(experiment.model, floats_per_token=kept_for_backward)
    sizes = chosen.sum(dim=1).double()
    sums = torch.zeros((), dtype=torch.float64)
    with bar("gradients of prompts", int(prompts.rows.sum())) as progress:
        for chunk in sizer.chunks(prompts.batch, chosen, prompts.options.batch_size):
            traced = gradients(experiment.caller, chunk, partial(objective, chunk), sites)
            where = acting_positions(at, chunk)
            for draw in experiment.draws:
                values = experiment.replacements.values(chunk, draw)
                by_site = [_product(site, values(site), *traced[site], where) for site in sites]
                L = torch.cat([each.cpu() for each in by_site], dim=1).double()
                sums = sums + torch.stack([L.sum(0), L.square().sum(0), sizes[chunk.rows] @ L])
            progress.advance(len(chunk.rows))
    mean, square, by_size = sums / (sizes.sum() * len(experiment.draws))
    # A prompt's expected L is the mean times its number of scored positions.
    variance = square - 2 * mean * by_size + mean**2 * sizes.square().sum() / sizes.sum()
    return _Products(mean, square, variance)


def _product(
    site: Site, replacement: Tensor, activation: Tensor, gradient: Tensor, where: Tensor | None
) -> Float[Tensor, "batch part"]:
    terms = (replacement.to(activation) - activation) * gradient
    if site.kind != "post":
        terms = terms.sum(dim=-1).view(*terms.shape[:2], -1)
    return (terms if where is None else terms * where[..., None].to(terms)).sum(dim=1)


@torch.enable_grad()
def gradients(
    caller: Caller, chunk: Chunk, score: Scorer, sites: Iterable[Site], edits: Edits | None = None
) -> dict[Site, tuple[Tensor, Tensor]]:
    """The activation at each site after any `edits`, and the gradient there of the summed score."""
    trace: Trace = {}

    def watch(site: Site, x: Tensor) -> Tensor:
        return trace.setdefault(site, x if x.requires_grad else x.detach().requires_grad_())

    watchers = {site: partial(watch, site) for site in sites}
    logits = caller.differentiable(chunk, chained(edits or {}, watchers))
    try:
        by_site = torch.autograd.grad(
            score(logits).sum(), [*trace.values()], materialize_grads=True
        )
    except RuntimeError as error:
        if "grad" not in str(error):  # as from .numpy(), or from a result that needs no gradient
            raise
        raise MixlensError(
            "this metric has no gradient: use loss, kl, logit_diff, or a function that computes "
            "smoothly and with torch alone"
        ) from error
    return {site: (trace[site].detach(), g) for site, g in zip(trace, by_site, strict=True)}


def _random_loss(prompts: Prompts, chunk: Chunk, logits: Tensor) -> Float[Tensor, "selected"]:
    """A random sum of the predictions, whose gradient has the Fisher information as its covariance.

    So does the loss on sampled targets, but a confident model's samples are nearly all alike.
    """
    predicted, output = normalised(logits, prompts.batch), prompts.batch.output
    # A stream for each prompt, so that no batching can change the result.
    bits = [
        stream(prompts.options.seed, "screen", row).integers(
            2, size=(n, predicted.shape[1]), dtype=bool
        )
        for row, n in zip(chunk.rows.tolist(), chunk.select.sum(dim=1).tolist(), strict=True)
    ]
    size = output.variance**-0.5 if isinstance(output, Gaussian) else (predicted.detach() / 2).exp()
    signs = 2 * torch.from_numpy(np.concatenate(bits)).float() - 1
    return (signs * size * predicted).sum(dim=1)
