"""What a knockout or a circuit is scored by, at each scored position."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mixlens.errors import MixlensError
from mixlens.interp.inputs.batches import whole_numbers
from mixlens.interp.inputs.positions import Positions, select
from mixlens.interp.predictors.calling import Chunk, normalised
from mixlens.interp.predictors.scoring import (
    cross_entropy,
    divergence,
    target_columns,
    truth_of,
    with_target,
)
from mixlens.tasks.task import IGNORE, Batch

MetricName = Literal["loss", "kl", "kl_truth", "accuracy", "logit_diff"]
UserMetric = Callable[[Float[Tensor, "selected vocab"], Int[Tensor, "selected"]], Any]
"""Logits and targets at the scored positions, to one number for each of them."""
Metric = MetricName | UserMetric
Scorer = Callable[[Float[Tensor, "selected vocab"]], Float[Tensor, "selected"]]


@dataclass(frozen=True)
class Scoring:
    """A metric on a batch.

    `for_chunk(chunk, intact_logits)` gives the function that scores any logits of that chunk.
    `harm` is the sign of a change for the worse, and 0 where that isn't known.
    """

    name: str
    chosen: Bool[Tensor, "batch pos"]
    for_chunk: Callable[[Chunk, Tensor], Scorer]
    harm: int


def scoring(metric: Metric, batch: Batch, positions: Positions, answers: Any = None) -> Scoring:
    """A logit difference is by default scored at the last position, any other metric at all."""
    if (answers is None) == (metric == "logit_diff"):
        raise MixlensError("answers, the right and the wrong token, go with the metric logit_diff")
    chosen = select(-1 if positions is None and answers is not None else positions, batch.mask)
    if callable(metric):
        has_target = (batch.targets[chosen] != IGNORE).any()
        chosen = with_target(batch, chosen) if has_target else chosen
        name = getattr(metric, "__qualname__", type(metric).__name__)
        return Scoring(name, chosen, lambda c, _: partial(_own, metric, c.take(batch.targets)), 0)
    if metric == "logit_diff":
        pairs = _answer_pairs(answers, len(batch))
        return Scoring(metric, chosen, lambda c, _: partial(_difference, pairs[c.places()[0]]), -1)
    if metric in ("loss", "accuracy"):
        score, harm = (cross_entropy, 1) if metric == "loss" else (_correct, -1)
        chosen = with_target(batch, chosen)
        return Scoring(metric, chosen, lambda c, _: partial(score, batch, chunk=c), harm)
    truth = truth_of(batch) if metric == "kl_truth" else None

    def kl_from(chunk: Chunk, intact: Tensor) -> Scorer:
        p = normalised(intact, batch.scored_tokens) if truth is None else chunk.take(truth)
        return lambda logits: divergence(p, normalised(logits, batch.scored_tokens))

    return Scoring(metric, chosen, kl_from, 1)


def _correct(batch: Batch, logits: Tensor, chunk: Chunk) -> Float[Tensor, "selected"]:
    """A tie between m tokens, the target among them, counts as 1/m."""
    predicted = normalised(logits, batch.scored_tokens)
    best = predicted == predicted.amax(dim=1, keepdim=True)
    return best.gather(1, target_columns(batch, chunk, best.shape[1])[:, None])[:, 0] / best.sum(1)


def _answer_pairs(answers: Any, n: int) -> Int[Tensor, "batch 2"]:
    nested = len(answers) > 0 and getattr(answers[0], "ndim", hasattr(answers[0], "__len__")) > 0
    pairs = torch.from_numpy(whole_numbers(answers if nested else [answers], "answers", ndim=2))
    if pairs.shape not in [(1, 2), (n, 2)]:
        raise MixlensError(
            f"answers have the shape {list(pairs.shape)}: give the right and the wrong token, "
            f"once or for each of {n} prompts"
        )
    return pairs.expand(n, 2)


def _difference(pairs: Int[Tensor, "selected 2"], logits: Tensor) -> Float[Tensor, "selected"]:
    width = logits.shape[1]
    for token in pairs[(pairs < 0) | (pairs >= width)][:1]:
        raise MixlensError(f"the answer {int(token)} is outside the model's {width} outputs")
    right, wrong = logits.gather(1, pairs.to(logits.device)).unbind(1)
    if (right - wrong).isnan().any():
        raise MixlensError("the predictor's logits hold NaN, or rule out both answers")
    return right - wrong


def _own(metric: UserMetric, targets: Tensor, logits: Tensor) -> Float[Tensor, "selected"]:
    values = torch.as_tensor(metric(logits.clone(), targets.clone()))
    if values.shape != targets.shape:
        raise MixlensError(
            f"a metric must map logits [n, vocab] and targets [n] to one number for each of the n "
            f"positions, but for n = {len(targets)} yours returned the shape {list(values.shape)}"
        )
    return values.double()
