"""Loss and KL divergence of any predictor, overall and by position."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
import xarray as xr
from jaxtyping import Bool, Float
from torch import Tensor

from mixlens.errors import MixlensError
from mixlens.interp import bootstrap
from mixlens.interp.calling import Caller, Chunk
from mixlens.interp.declaring import analysis
from mixlens.interp.inputs.batches import Data, Tokens, as_batch, describe_data
from mixlens.interp.inputs.options import N_SEQUENCES, Seed, Sequences, Token
from mixlens.interp.inputs.positions import Positions, select
from mixlens.interp.inputs.text import language_if, tokenised
from mixlens.interp.lift import Analysis, Source, lift, task_or_default
from mixlens.interp.results import make_result
from mixlens.interp.scoring import for_kl, log_probs, loss_at, normalised, truth_of, with_target
from mixlens.interp.targets import require_meaningful_targets
from mixlens.tasks.task import Batch, Predictor, Task


def load_prompts(
    data: Data | None,
    predictor: Source,
    own: Task | None,
    sample: Callable[[Task], Batch] | None = None,
    *,
    n_sequences: int,
    seed: int,
    pad_token: int | None = None,
    bos: bool | None = None,
    labels: Tokens | None = None,
    positions: Positions = None,
) -> tuple[Batch, dict[str, Any]]:
    """The prompts as a batch, and the settings that a result records of them.

    Text is tokenised, and without `data` the run's `own` task is used. `sample` draws a task's
    prompts in place of its method `sample`. The other options are those of `as_batch`.
    """
    source = task_or_default(tokenised(data, predictor), own, "data")
    task = source if isinstance(source, Task) else own
    prompts = sample(source) if sample and isinstance(source, Task) else source
    language = language_if(predictor, labels, pad_token, bos)
    batch = as_batch(
        prompts,
        n_sequences=n_sequences,
        seed=seed,
        pad_token=pad_token,
        labels=labels,
        positions=positions,
        task=task,
        bos=bos,
        language=language,
    )
    return batch, {"data": describe_data(source, batch)}


def outside_mass(logits: Float[Tensor, "*shape vocab"], task: Task) -> Float[Tensor, "*shape"]:
    """The probability of the tokens that a model has beyond those of its task."""
    return (logits[..., task.d_vocab_out :].logsumexp(dim=-1) - logits.logsumexp(dim=-1)).exp()


Score = Callable[[Float[Tensor, "selected vocab"], Chunk], Float[Tensor, "selected"]]


@analysis()
def loss(
    model: Source,
    data: Data | None = None,
    *,
    positions: Positions = None,
    labels: Tokens | None = None,
    pad_token: Token | None = None,
    bos: bool | None = None,
    n_sequences: Sequences = N_SEQUENCES,
    seed: Seed = 0,
) -> xr.Dataset:
    """Cross-entropy of the targets, in nats; for real-valued targets, the squared error.

    On a task's data, predictions are renormalised over the tokens that the task scores.

    Args:
        model: a model or any function from tokens to logits; or a `Series` or a `Sweep`, which add
            the dimension `step` and the sweep's axes.
        data: a task to sample, a `Batch`, tokens, real-valued prompts, or text for a model with a
            tokenizer. By default a series' own task.
        positions: the positions that are scored, such as "9:13", -1, "3,5" or "50%:", or a list for
            each prompt, as [[4], [6]]. By default all.
        labels: targets in place of the next tokens: `[prompt, position]` with -100 (if real-valued,
            NaN) for none, or one for each prompt where `positions` names a single position.
        pad_token: padding to remove from the prompts; -1 for none. By default the tokenizer's own.
        bos: whether text gets the tokenizer's start token, and whether padded tokens keep one. By
            default as the tokenizer or the model does.
        n_sequences: how many sequences to sample from a task.
        seed: seeds the sampled data, any noise, and the resampling behind the intervals.

    Returns:
        `loss`, the mean over scored positions, and `loss_by_position[position]`. The variables that
        end in `_low` and `_high` bound their 95% intervals. If the model has more tokens than the
        task, `outside` is their mean probability, which the loss leaves out.

    Example:
        >>> uniform = lambda tokens: torch.zeros(*tokens.shape, 4)
        >>> round(ml.loss(uniform, [[0, 1, 2], [3, 1]])["loss"].item(), 3)  # log 4
        1.386
    """

    def prepare(own: Task | None) -> Analysis:
        batch, record = load_prompts(
            data,
            model,
            own,
            n_sequences=n_sequences,
            seed=seed,
            pad_token=pad_token,
            bos=bos,
            labels=labels,
            positions=positions,
        )
        chosen = with_target(batch, select(positions, batch.mask))
        require_meaningful_targets(model, batch, chosen, positions, labels)
        return partial(_summary, "loss", partial(loss_at, batch), batch, chosen, record, seed)

    return lift(model, prepare)


@analysis()
def kl(
    model: Source,
    data: Data | None = None,
    *,
    reference: Literal["truth", "bayes"] | Predictor = "truth",
    reverse: bool = False,
    ood: bool = False,
    positions: Positions = None,
    pad_token: Token | None = None,
    bos: bool | None = None,
    n_sequences: Sequences = N_SEQUENCES,
    seed: Seed = 0,
) -> xr.Dataset:
    """The KL divergence of a predictor from a reference: KL(reference ‖ predictor), in nats.

    Between real-valued predictions it is the squared difference over twice the task's noise variance,
    or over 2 where no task is known, at the positions that have a target.

    Args:
        model: a model or any function from tokens to logits; or a `Series` or a `Sweep`, which add
            the dimension `step` and the sweep's axes.
        data: a task to sample, a `Batch`, tokens, real-valued prompts, or text for a model with a
            tokenizer. By default a series' own task.
        reference: "truth" is the component that generated each sequence, "bayes" the task's
            posterior predictive; or any predictor.
        reverse: KL(predictor ‖ reference) instead.
        ood: draw the task's out-of-distribution sequences.
        positions: the positions that are scored, such as "9:13", -1, "3,5" or "50%:", or a list for
            each prompt, as [[4], [6]]. By default all.
        pad_token: padding to remove from the prompts; -1 for none. By default the tokenizer's own.
        bos: whether text gets the tokenizer's start token, and whether padded tokens keep one. By
            default as the tokenizer or the model does.
        n_sequences: how many sequences to sample from a task.
        seed: seeds the sampled data, any noise, and the resampling behind the intervals.

    Returns:
        `kl`, the mean over scored positions, and `kl_by_position[position]`, with 95% intervals. If
        the model has more tokens than the task, `outside` is their mean probability.

    Example:
        >>> task = ml.MarkovMixture(4, 3, length=16)
        >>> round(abs(ml.kl(task.bayes, task, reference="bayes")["kl"].item()), 4)
        0.0
    """
    if ood and not isinstance(data, Task | None):
        raise MixlensError("ood=True draws new sequences: give a task as the data")
    sample = (lambda task: task.sample_ood(n_sequences, seed=seed)) if ood else None

    def prepare(own: Task | None) -> Analysis:
        batch, settings = load_prompts(
            data,
            model,
            own,
            sample,
            n_sequences=n_sequences,
            seed=seed,
            pad_token=pad_token,
            bos=bos,
        )
        task = data if isinstance(data, Task) else batch.task
        chosen = for_kl(batch, select(positions, batch.mask))
        against = task_or_default(None, task).bayes if reference == "bayes" else reference
        expected = reference_log_probs(against, batch, chosen)

        def score(logits: Tensor, chunk: Chunk) -> Tensor:
            p, q = expected(chunk), normalised(logits, batch)
            if p.shape[-1] != q.shape[-1]:
                sizes = f"the reference has {p.shape[-1]} logits and the predictor {q.shape[-1]}"
                raise MixlensError(f"{sizes}: KL needs one vocabulary")
            return batch.output.divergence(*((q, p) if reverse else (p, q)))

        return partial(_summary, "kl", score, batch, chosen, settings, seed)

    return lift(model, prepare)


def reference_log_probs(
    reference: Any, batch: Batch, chosen: Bool[Tensor, "batch pos"]
) -> Callable[[Chunk], Float[Tensor, "selected scored"]]:
    """A task's small distributions are computed once; a large vocabulary's, chunk by chunk."""
    if not callable(reference):
        return partial(Chunk.take, values=truth_of(batch))
    caller = Caller(reference)
    if batch.scored_tokens is not None:
        return partial(Chunk.take, values=log_probs(caller, batch, chosen))
    return lambda chunk: normalised(caller.again(batch, chunk), batch)


def _summary(
    name: str,
    score: Score,
    batch: Batch,
    chosen: Tensor,
    settings: dict[str, Any],
    seed: int,
    model: Any,
) -> xr.Dataset:
    caller, values = Caller(model), torch.zeros(chosen.shape, dtype=torch.float64)
    outside = []
    for chunk in caller.chunks(batch, chosen):
        logits = caller(chunk)
        values[chunk.places()] = score(logits, chunk).double()
        if batch.task is not None and logits.shape[-1] > batch.task.d_vocab_out:
            outside.append(outside_mass(logits, batch.task))
    used = chosen.any(dim=0)
    overall = bootstrap.mean(values.sum(dim=1), chosen.sum(dim=1), seed=seed)
    by_position = bootstrap.mean(values[:, used], chosen[:, used], seed=seed)
    variables = overall.variables(name) | by_position.variables(f"{name}_by_position", ["position"])
    reported = {"outside": torch.cat(outside).mean().item()} if outside else {}
    coords = {"position": np.flatnonzero(used.numpy())}
    return make_result(name, {**variables, **reported}, coords, settings=settings)
