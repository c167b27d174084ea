"""Predictions at the scored positions, and the metrics that score them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
import torch
from annotated_types import Ge
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mixlens.errors import MixlensError, require_integer
from mixlens.interp.calling import Caller, Chunk
from mixlens.interp.inputs.batches import are_pairs
from mixlens.interp.inputs.positions import Positions, select
from mixlens.interp.inputs.text import Language, Pair, answer_tokens, padded
from mixlens.tasks.capabilities import Grammatical, Prompted
from mixlens.tasks.output import Predictions
from mixlens.tasks.task import Batch, Predictor, Task, require_discrete


def normalised(logits: Float[Tensor, "selected vocab"], batch: Batch) -> Predictions:
    """Log-probabilities over the batch's scored tokens, in their order, or real-valued means."""
    return batch.output.normalised(logits, batch.scored_tokens)


def log_probs(
    predictor: Predictor | Caller, batch: Batch, select: Bool[Tensor, "batch pos"]
) -> Float[Tensor, "batch pos scored"]:
    """`normalised` predictions for a task's whole batch; the null where they are not selected."""
    caller = predictor if isinstance(predictor, Caller) else Caller(predictor)
    out = None
    for chunk in caller.chunks(batch, select):
        values = normalised(caller(chunk), batch)
        if out is None:
            out = batch.output.null(values[0].float()).repeat(select.numel(), 1)
        rows, positions = chunk.places()
        out.index_copy_(0, (rows * select.shape[1] + positions).to(out.device), values.float())
    assert out is not None
    return out.view(*select.shape, -1)


def with_target(batch: Batch, chosen: Bool[Tensor, "batch pos"]) -> Bool[Tensor, "batch pos"]:
    """Of the chosen positions, those whose target is scored."""
    chosen = chosen & batch.has_target
    if batch.scored_tokens is not None and not batch.output.real:
        chosen &= torch.isin(batch.targets, torch.tensor(batch.scored_tokens))
    if not chosen.any() and batch.output.real:
        raise MixlensError(
            "no scored position has a target: in regression only each x has one, at positions 0, 2, "
            "… and -2, and prompts in any other layout need labels, or the metric kl"
        )
    if not chosen.any():
        raise MixlensError(
            "no scored position has a target (a prompt's last token has no next one): "
            "choose earlier positions, give labels, or use the metric kl"
        )
    return chosen


def with_target_if_any(
    batch: Batch, chosen: Bool[Tensor, "batch pos"], *, scored: bool = False
) -> Bool[Tensor, "batch pos"]:
    """Of the chosen positions those with a target, perhaps a `scored` one; all if none has any.

    A model isn't trained where the target is -100, so what it predicts there means nothing.
    """
    trained = chosen & batch.has_target
    if trained.any():
        return with_target(batch, chosen) if scored else trained
    if not batch.output.real:
        return chosen
    # Without a target, a real prediction has no truth, and after a y it has no meaning either.
    free = chosen & (batch.truth is None)
    if are_pairs(batch.tokens):
        free[:, 1::2] = False
    return free if free.any() else with_target(batch, chosen)


def for_kl(batch: Batch, chosen: Bool[Tensor, "batch pos"]) -> Bool[Tensor, "batch pos"]:
    """Every token has a next one to predict, but a real value is predicted only at its target."""
    return with_target_if_any(batch, chosen) if batch.output.real else chosen


def target_columns(batch: Batch, chunk: Chunk, width: int) -> Int[Tensor, "selected"]:
    """Where each target lies among the `width` scored log-probabilities."""
    targets = chunk.take(batch.targets)
    if batch.scored_tokens is not None:
        return (targets[:, None] == torch.tensor(batch.scored_tokens)).int().argmax(dim=1)
    if (highest := int(targets.max())) >= width:
        raise MixlensError(
            f"the target {highest} is outside the model's {width} outputs (0 to {width - 1}); "
            "a classifier needs labels"
        )
    return targets


def loss_at(batch: Batch, logits: Tensor, chunk: Chunk) -> Float[Tensor, "selected"]:
    """Cross-entropy or squared error."""
    predicted = normalised(logits, batch)
    real = batch.output.real
    targets = (
        chunk.take(batch.targets) if real else target_columns(batch, chunk, predicted.shape[1])
    )
    return batch.output.loss(predicted, targets)


def truth_of(batch: Batch) -> Float[Tensor, "batch pos scored"]:
    if batch.truth is None:
        raise MixlensError("plain tokens have no known truth: give a task, or a batch from one")
    scored = batch.scored_tokens
    return batch.truth if scored is None else batch.truth[..., list(scored)]


Length = Annotated[int, Ge(2)]
Lengths = Length | Sequence[Length]


def as_lengths(length: Any) -> list[int]:
    lengths = list(length) if isinstance(length, Sequence | np.ndarray) else [length]
    for value in lengths or [length]:
        require_integer("length", value, 2)
    return sorted(set(map(int, lengths)))


def prompts_of(task: Task, n: int, length: int, seed: int) -> Batch:
    """The task's own `prompts(n, length, seed=)` if it has them, else the start of its sequences."""
    if isinstance(task, Prompted) and not isinstance(task, Grammatical):
        return task.prompts(n, length, seed=seed)
    batch = task.sample(n, seed=seed)
    if not (long_enough := batch.mask.sum(dim=1) >= length).any():
        longest = int(batch.mask.sum(dim=1).max())
        raise MixlensError(f"length is {length}, but the task's sequences have up to {longest}")
    batch = batch[long_enough]
    cut = {name: getattr(batch, name)[:, :length] for name in ("tokens", "targets", "mask")}
    return replace(batch, truth=None, scored_tokens=tuple(task.scored_tokens), **cut)


def final_probabilities(predictor: Any, batch: Batch) -> Float[Tensor, "batch scored"]:
    caller = predictor if isinstance(predictor, Caller) else Caller(predictor)
    chunks = list(caller.chunks(batch, select(-1, batch.mask)))
    final = torch.cat([normalised(caller(chunk), batch).exp() for chunk in chunks])
    return final[torch.cat([chunk.rows for chunk in chunks]).argsort()].double()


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

    def kl(chunk: Chunk, intact: Tensor) -> Scorer:
        return kl_from(batch, intact) if truth is None else kl_against(batch, chunk.take(truth))

    return Scoring(metric, for_kl(batch, chosen), kl, 1)


def kl_from(batch: Batch, intact: Float[Tensor, "selected vocab"]) -> Scorer:
    """KL(intact ‖ any logits of the same positions)."""
    return kl_against(batch, normalised(intact, batch))


def kl_against(batch: Batch, p: Predictions) -> Scorer:
    """KL(p ‖ any logits of the same positions)."""
    divergence = batch.output.divergence_from(p)
    return lambda logits: divergence(normalised(logits, batch))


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
