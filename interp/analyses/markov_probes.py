"""Two signs of a mechanism on Markov mixtures that need no fit."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float, Int
from torch import Tensor

from mixlens.interp import bootstrap
from mixlens.interp.calling import Caller, EditedModel, as_trained
from mixlens.interp.declaring import analysis
from mixlens.interp.inputs.options import N_SEQUENCES, Seed, Sequences
from mixlens.interp.lift import Analysis, Source, lift, task_or_default
from mixlens.interp.results import make_result
from mixlens.interp.scoring import final_probabilities, normalised
from mixlens.models.forward.kernels.attention import KeyValueCache
from mixlens.models.forward.last_position import fused_pass_for
from mixlens.models.precision import full_precision
from mixlens.seeds import stream
from mixlens.tasks.capabilities import counterfactuals, require_chains
from mixlens.tasks.storage import describe_task
from mixlens.tasks.task import Batch, Task

_LEAST_POOL = 2048


@torch.no_grad()
@full_precision()
def _after_each(
    predictor: Any, batch: Batch, endings: Int[Tensor, "ending batch"]
) -> Float[Tensor, "batch ending scored"]:
    """The final probabilities, with each of `endings` as the prompts' last token."""
    caller, length = Caller(predictor), batch.tokens.shape[1]
    plain = caller.model is not None and not isinstance(as_trained(predictor), EditedModel)
    if length < 2 or not plain or (forward := fused_pass_for(caller.backend)) is None:
        whole = (torch.cat([batch.tokens[:, :-1], ending[:, None]], dim=1) for ending in endings)
        return torch.stack(
            [final_probabilities(caller, replace(batch, tokens=x)) for x in whole], 1
        )
    # What comes before the last token is read once.
    out = torch.empty(len(batch), len(endings), len(batch.scored_tokens or ()), dtype=torch.float64)
    for chunk in caller.chunks(batch, batch.mask):
        past = [KeyValueCache(length) for _ in range(caller.backend.cfg.n_layers)]
        start = chunk.tokens[:, :-1].to(caller.device)
        forward(start, (torch.arange(length - 1) == 0).expand_as(start).to(start.device), past=past)
        for index, ending in enumerate(endings[:, chunk.rows, None].to(caller.device)):
            out[chunk.rows, index] = (
                normalised(forward(ending, past=past), batch).exp().cpu().double()
            )
            for cache in past:
                cache.length -= 1
    return out


@analysis()
def markov_probes(
    model: Source,
    task: Task | None = None,
    *,
    n_sequences: Sequences = N_SEQUENCES,
    seed: Seed = 0,
) -> xr.Dataset:
    """Bigram utilisation and retrieval proximity, at the end of OOD sequences.

    Args:
        model: a model or any function from tokens to logits; or a `Series` or a `Sweep`, which add
            the dimension `step` and the sweep's axes to the result.
        task: the task that the model was trained on. A series or a sweep knows its own.
        n_sequences: how many sequences to sample.
        seed: seeds the sampled data, any noise, and the resampling behind the intervals.

    Returns:
        `bigram_utilisation`: the total variation by which the prediction moves when the context
        before the last token is shuffled; 0 for a unigram mechanism. `retrieval_proximity`: how often
        the matrix read off the predictor, by trying each state as the last, lies nearer (in squared
        distance) to one of the n training matrices than to any of n fresh ones; chance is ½, on
        average over sets of training matrices. A predictor that ignores its context can lie far off.

    Example:
        >>> task = ml.MarkovMixture(4, 3, length=16)
        >>> signs = ml.markov_probes(task.mechanisms()["UICL"], task, n_sequences=20)
        >>> round(signs["bigram_utilisation"].item(), 3)
        0.0
    """

    def prepare(own: Task | None) -> Analysis:
        used = require_chains(task_or_default(task, own), "markov_probes")
        batch = used.sample_ood(n_sequences, seed=seed)
        shuffled = counterfactuals(used, batch, "shuffled", seed=seed)
        states = used.decode(batch.tokens)
        trained, last = used.matrices.flatten(1), torch.tensor([states.shape[1] - 1])
        changed = (states.index_fill(1, last, state) for state in range(used.matrices.shape[1]))
        endings = torch.stack([used.encode(each)[:, -1].clone() for each in changed])
        # Each sequence gets its own fresh matrices, or one lucky set would decide for all.
        pool = used.fresh_matrices(max(_LEAST_POOL, 4 * len(trained)), seed=seed).flatten(1)
        rng = stream(seed, "rivals")
        rivals = np.stack([rng.choice(len(pool), len(trained), replace=False) for _ in states])
        settings = {"task": describe_task(used)}

        def analyse(predictor: Any) -> xr.Dataset:
            rows = _after_each(predictor, batch, endings)
            plain = rows[torch.arange(len(rows)), states[:, -1]]
            moved = (final_probabilities(predictor, shuffled) - plain).abs().sum(dim=1) / 2
            to_trained, to_fresh = (torch.cdist(rows.flatten(1), x) for x in (trained, pool))
            to_rivals = to_fresh.gather(1, torch.from_numpy(rivals))
            nearer = to_trained.amin(dim=1) < to_rivals.amin(dim=1)
            variables = bootstrap.mean(moved, seed=seed).variables("bigram_utilisation")
            variables |= bootstrap.mean(nearer, seed=seed).variables("retrieval_proximity")
            return make_result("markov_probes", variables, settings=settings)

        return analyse

    return lift(model, prepare)
