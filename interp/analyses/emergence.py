"""When in-context learning sets in: the loss on unseen components beside the induction score."""

from typing import Any

import torch
import torch.nn.functional as F
import xarray as xr

from mixlens.interp import bootstrap
from mixlens.interp.analyses.attention import PATTERNS, pattern_sums
from mixlens.interp.analyses.loss import outside_mass
from mixlens.interp.calling import Caller
from mixlens.interp.computing import chosen_device
from mixlens.interp.declaring import analysis
from mixlens.interp.inputs.options import N_SEQUENCES, Seed, Sequences
from mixlens.interp.lift import Analysis, Source, lift, task_or_default
from mixlens.interp.results import make_result
from mixlens.interp.scoring import with_target
from mixlens.models.forward.backend import Site
from mixlens.tasks.capabilities import Chains
from mixlens.tasks.storage import describe_task
from mixlens.tasks.task import Batch, Task, require_discrete

# Attention is averaged over every position of a sequence, so a few sequences are enough.
_ATTENDED_SEQUENCES = 16
_INPUT = Site("resid_pre", 0)

# The OOD loss of the Markov paper's own run by step, read by eye from the figure in
# notebooks/baseline.ipynb of its authors' repository markov-mixtures.
_PUBLISHED_STEPS = [49, 80, 450, 1000, 2000, 4000, 6000, 10_000, 108_000]
_PUBLISHED_LOSSES = [3.03, 2.37, 2.28, 2.10, 2.12, 2.16, 2.18, 2.22, 2.31]


@analysis()
def emergence(
    model: Source,
    task: Task | None = None,
    *,
    n_sequences: Sequences = N_SEQUENCES,
    seed: Seed = 0,
) -> xr.Dataset:
    """The OOD loss, the best induction score, and the part that all token embeddings share.

    Args:
        model: a model with heads; or a `Series` or a `Sweep`, which add the dimension `step` and
            the sweep's axes.
        task: the task that the model was trained on. A series or a sweep knows its own.
        n_sequences: how many out-of-distribution sequences to sample.
        seed: seeds the sampled data, and the resampling behind the intervals.

    Returns:
        `ood_loss`: the cross-entropy in nats over all of the model's tokens, as a training log has
        it. Unlike `loss`, it counts what is lost to tokens that the task doesn't have. `outside`:
        the mean probability of those `unused_tokens`. `induction`: the highest head's score, as
        `pattern_scores` defines it. `shared_norm`: the norm of the mean input to the first layer.
        On the Markov paper's task with 64 chains, `published_loss[published_step]` is its authors'.

    Example:
        >>> model, task = ml.circuits.induction_model(), ml.MarkovMixture()
        >>> bool(ml.emergence(model, task, n_sequences=20)["induction"] > 0.5)
        True
    """

    def prepare(own: Task | None) -> Analysis:
        used = task_or_default(task, own)
        batch = used.sample_ood(n_sequences, seed=seed)
        require_discrete("emergence", batch, "use kl with ood=True")
        chosen = with_target(batch, batch.mask)
        counts, few = chosen.sum(dim=1), batch[:_ATTENDED_SEQUENCES]
        published, settings = _published(used), {"task": describe_task(used)}

        def analyse(predictor: Any) -> xr.Dataset:
            # Logits over a large vocabulary are reduced where the model is.
            caller, values = Caller(predictor, onto=chosen_device()), torch.zeros(*chosen.shape, 2)
            for chunk in caller.chunks(batch, chosen):
                logits = caller(chunk)
                targets = chunk.take(batch.targets).to(logits.device)
                losses = F.cross_entropy(logits, targets, reduction="none")
                values[chunk.places()] = torch.stack([losses, outside_mass(logits, used)], 1).cpu()
            means = bootstrap.mean(values.sum(dim=1), counts, seed=seed)
            variables: dict[str, Any] = {
                **means.at(0).variables("ood_loss"),
                **means.at(1).variables("outside"),
                **_best_induction(predictor, few, used, seed).variables("induction"),
                "shared_norm": _shared_norm(caller, few),
                "unused_tokens": caller.backend.cfg.d_vocab_out - used.d_vocab_out,
            }
            return make_result("emergence", variables | published, settings=settings)

        return analyse

    return lift(model, prepare)


def _published(task: Task) -> dict[str, xr.DataArray]:
    shape = (*task.matrices.shape, task.length) if isinstance(task, Chains) else ()
    if shape != (64, 10, 10, 512) or task.d_vocab != 10:
        return {}
    return {"published_loss": xr.DataArray(_PUBLISHED_LOSSES, {"published_step": _PUBLISHED_STEPS})}


def published_curve(result: xr.Dataset) -> xr.DataArray:
    """`published_loss` alone, without the steps and runs along which a result repeats it."""
    losses = result["published_loss"]
    return losses.max([dim for dim in losses.dims if dim != "published_step"])


def _best_induction(predictor: Any, batch: Batch, task: Task, seed: int) -> bootstrap.Estimate:
    induction = {"induction": PATTERNS["induction"]}
    sums, sizes = pattern_sums(predictor, batch, batch.mask, induction, task)
    by_head = sums[:, 0].flatten(1)
    best = by_head.sum(dim=0).nan_to_num(-torch.inf).argmax()
    return bootstrap.mean(by_head[:, best], sizes[:, 0], seed=seed)


def _shared_norm(caller: Caller, batch: Batch) -> float:
    traces = caller.activations(batch, [_INPUT])
    inputs = torch.cat([trace[_INPUT].cpu()[chunk.mask] for chunk, trace in traces])
    return float(inputs.mean(dim=0).norm())
