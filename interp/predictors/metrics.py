"""What a knockout or a circuit is scored by, at each scored position."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mixlens.errors import MixlensError
from mixlens.interp.inputs.answers import Pair, answer_tokens, padded
from mixlens.interp.inputs.positions import Positions, select
from mixlens.interp.inputs.text import Language
from mixlens.interp.predictors.calling import Chunk
from mixlens.interp.predictors.scoring import (
    for_kl,
    loss_at,
    normalised,
    target_columns,
    truth_of,
    with_target,
    with_target_if_any,
)
from mixlens.tasks.task import Batch, require_discrete

MetricName = Literal["loss", "kl", "kl_truth", "accuracy", "logit_diff", "prob_diff"]
UserMetric = Callable[[Float[Tensor, "selected vocab"], Int[Tensor, "selected"]], Any]
"""Logits and targets at the scored positions, to one number for each of them."""
Metric = MetricName | UserMetric
Scorer = Callable[[Float[Tensor, "selected vocab"]], Float[Tensor, "selected"]]
AnswerTokens = Int[Tensor, "selected 2 most"]
"""The right and the wrong tokens at each scored position, padded to the largest set."""


@dataclass(frozen=True)
class Scoring:
    """A metric on a batch.

    `for_chunk(chunk, intact_logits)` gives the function that scores any logits of that chunk.
    `harm` is the sign of a change for the worse, and 0 where that isn't known. `answers` are the
    right and the wrong tokens, for all prompts or for each.
    """

    name: str
    chosen: Bool[Tensor, "batch pos"]
    for_chunk: Callable[[Chunk, Tensor], Scorer]
    harm: int
    answers: list[Pair] | None = None


def scoring(
    metric: Metric,
    batch: Batch,
    positions: Positions,
    answers: Any = None,
    language: Language | None = None,
) -> Scoring:
    """Answers are by default scored at the last position, any other metric at all."""
    if batch.output.real and (
        answers is not None or metric in ("accuracy", "logit_diff", "prob_diff")
    ):
        what = f"the metric {metric}" if answers is None else "scoring by answers"
        require_discrete(what, batch, "use loss, kl, kl_truth or a function of your own")
    if (answers is None) == (metric in ("logit_diff", "prob_diff")):
        raise MixlensError(
            "answers, the right and the wrong token, go with the metric logit_diff or prob_diff"
        )
    chosen = select(-1 if positions is None and answers is not None else positions, batch.mask)
    if callable(metric):
        chosen = with_target_if_any(batch, chosen, scored=True)
        name = getattr(metric, "__qualname__", type(metric).__name__)
        return Scoring(name, chosen, lambda c, _: partial(_own, metric, c.take(batch.targets)), 0)
    if answers is not None:
        pairs = answer_tokens(answers, batch, chosen, language or Language())
        tokens, real = padded(pairs, len(batch))
        if metric == "prob_diff" and batch.scored_tokens is not None:
            tokens = _among_scored(tokens, batch.scored_tokens)
        difference = _logit_diff if metric == "logit_diff" else partial(_prob_diff, batch)

        def of_answers(chunk: Chunk, _: Tensor) -> Scorer:
            rows = chunk.places()[0]
            return partial(difference, tokens[rows], real[rows])

        return Scoring(metric, chosen, of_answers, -1, pairs)
    if metric in ("loss", "accuracy"):
        score, harm = (loss_at, 1) if metric == "loss" else (_correct, -1)
        chosen = with_target(batch, chosen)
        return Scoring(metric, chosen, lambda c, _: partial(score, batch, chunk=c), harm)
    truth = truth_of(batch) if metric == "kl_truth" else None

    def kl_from(chunk: Chunk, intact: Tensor) -> Scorer:
        p = normalised(intact, batch) if truth is None else chunk.take(truth)
        return lambda logits: batch.output.divergence(p, normalised(logits, batch))

    return Scoring(metric, for_kl(batch, chosen), kl_from, 1)


def _correct(batch: Batch, logits: Tensor, chunk: Chunk) -> Float[Tensor, "selected"]:
    """A tie between m tokens, the target among them, counts as 1/m."""
    predicted = normalised(logits, batch)
    best = predicted == predicted.amax(dim=1, keepdim=True)
    return best.gather(1, target_columns(batch, chunk, best.shape[1])[:, None])[:, 0] / best.sum(1)


def _among_scored(tokens: Tensor, scored: tuple[int, ...]) -> Tensor:
    """Each token's place among those that the task scores."""
    matches = tokens[..., None] == torch.tensor(scored)
    for token in tokens[~matches.any(dim=-1)][:1]:
        raise MixlensError(f"the task doesn't score the answer {int(token)}: use logit_diff")
    return matches.int().argmax(dim=-1)


def _totals(tokens: AnswerTokens, real: Tensor, values: Tensor) -> Float[Tensor, "selected 2"]:
    """The sum of `values` over the right tokens, and over the wrong ones."""
    width = values.shape[1]
    for token in tokens[tokens >= width][:1]:
        raise MixlensError(f"the answer {int(token)} is outside the model's {width} outputs")
    return values.gather(1, tokens.flatten(1)).view(tokens.shape).where(real, 0).sum(dim=-1)


def _logit_diff(tokens: AnswerTokens, real: Tensor, logits: Tensor) -> Float[Tensor, "selected"]:
    """Means keep it linear in the logits, so that it splits exactly among the parts."""
    right, wrong = (_totals(tokens, real, logits) / real.sum(dim=-1)).unbind(1)
    if (right - wrong).isnan().any():
        raise MixlensError("the predictor's logits hold NaN, or rule out both answers")
    return right - wrong


def _prob_diff(
    batch: Batch, tokens: AnswerTokens, real: Tensor, logits: Tensor
) -> Float[Tensor, "selected"]:
    right, wrong = _totals(tokens, real, normalised(logits, batch).exp()).unbind(1)
    return right - wrong


def _own(metric: UserMetric, targets: Tensor, logits: Tensor) -> Float[Tensor, "selected"]:
    values = torch.as_tensor(metric(logits.clone(), targets.clone()))
    if values.shape != targets.shape[:1]:
        raise MixlensError(
            f"a metric must map logits [n, vocab] and targets [n] to one number for each of the n "
            f"positions, but for n = {len(targets)} yours returned the shape {list(values.shape)}"
        )
    return values.double()
