"""Refusing targets whose loss says nothing about the model."""

import math
from contextlib import suppress
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mixlens.errors import MixlensError
from mixlens.interp.calling import Caller, Chunk, EditedModel, is_ours
from mixlens.interp.inputs.batches import prompt_numbers
from mixlens.interp.inputs.positions import Positions
from mixlens.interp.inputs.text import last_model
from mixlens.interp.scoring import loss_at
from mixlens.models.forward.modules.probing import close
from mixlens.models.series import Series
from mixlens.models.sweep import Sweep
from mixlens.tasks.task import Batch

Mask = Bool[Tensor, "batch pos"]

# Losses as multiples of that of a uniform guess.
_WORSE, _FAR_WORSE, _FAR_BETTER = 1.25, 1.5, 0.5
# One or two prompts give little evidence, so on those the loss must be this much worse.
_WORSE_ON_A_PROMPT = 2.0
_FEW_PROMPTS, _MOST_PROMPTS = 4, 256
_EVIDENCE = 10.0
"""The log of the likelihood ratio against guessing that luck doesn't reach."""


def require_meaningful_targets(
    source: Any, batch: Batch, chosen: Mask, positions: Positions, labels: object
) -> None:
    """Refuse next tokens that the model sees, and positions that it evidently wasn't trained on.

    `positions` and `labels` are the user's options. A series is judged once, by its last checkpoint,
    so that it keeps all of its steps or none.
    """
    caller = _judged_model(source, batch)
    if caller is None:
        return
    if labels is None and _sees_its_target(caller, batch, chosen):
        raise MixlensError(
            "this predictor is bidirectional, so it sees the next token that it would be scored on: "
            "make it causal, give labels, or use a metric without targets, such as kl"
        )
    if positions is None and batch.task is None and not batch.output.real:
        _require_trained_everywhere(caller, batch, chosen)


def require_trained_positions(source: Any, batch: Batch, chosen: Mask) -> None:
    """For a metric without targets, such as KL, at all positions: refuse the untrained ones."""
    chosen = chosen & batch.has_target
    if batch.task is not None or batch.output.real or not chosen.any():
        return
    caller = _judged_model(source, batch)
    if caller and caller.model is not None and caller.backend.cfg.attention_dir == "causal":
        _require_trained_everywhere(caller, batch, chosen)


def _judged_model(source: Any, batch: Batch) -> Caller | None:
    """The last checkpoint without its edits. None if it is known to suit these prompts."""
    has_own_task = isinstance(source, Sweep) or (isinstance(source, Series) and source.task)
    if has_own_task and batch.task is not None:
        return None
    model = last_model(source)
    if not callable(model) or is_ours(model):
        return None
    return Caller(model.model if isinstance(model, EditedModel) else model)


def _sees_its_target(caller: Caller, batch: Batch, chosen: Mask) -> bool:
    """Whether the targets are the next tokens, and changing one changes its own prediction."""
    if caller.model is not None and caller.backend.cfg.attention_dir == "causal":
        return False
    followed = chosen[:, :-1] & batch.mask[:, 1:]
    targets, following = batch.targets[:, :-1][followed], batch.tokens[:, 1:][followed]
    # A real-valued target fills the first entries of its token.
    shown = following[:, : targets.shape[-1]] if following.ndim == 2 else following
    if not len(targets) or not torch.equal(targets, shown.to(targets)):
        return False
    row, position = followed.nonzero()[0].tolist()
    prompt = batch.tokens[row, batch.mask[row]][None]
    changed, differing = (
        prompt.clone(),
        (targets != targets[0]).reshape(len(targets), -1).any(dim=1),
    )
    changed[0, position + 1] = following[differing.int().argmax()]
    # The analysis itself reports a failure, and a user's code may raise anything.
    with suppress(Exception):
        before, after = (caller(Chunk.whole(tokens))[position] for tokens in (prompt, changed))
        return not close(after, before, torch.float32)
    return False


def _require_trained_everywhere(caller: Caller, batch: Batch, chosen: Mask) -> None:
    """A model that was trained on its answers alone is confidently wrong at other positions."""
    numbers = prompt_numbers(batch).tolist()
    distinct = {numbers[row]: row for row in chosen.any(dim=1).nonzero()[:, 0].tolist()}
    rows = torch.tensor(sorted(distinct.values()))
    few = rows[:: max(8, len(rows) // _FEW_PROMPTS)]
    losses, chance = _losses(caller, batch[few], chosen[few])
    if not losses.nanmean() > _WORSE * chance:
        return
    rows = rows[:: -(-len(rows) // _MOST_PROMPTS)]
    batch, (losses, chance) = batch[rows], _losses(caller, batch[rows], chosen[rows])
    if not losses.nanmean() > _FAR_WORSE * chance:
        return
    from_start = torch.arange(losses.shape[1]).expand_as(losses)
    from_end = from_start - batch.mask.sum(dim=1, keepdim=True)
    evidence, good, loss = max(
        (_far_better(losses, batch.targets, places, chance) for places in (from_start, from_end)),
        key=lambda found: round(found[0], 3),
    )
    stark = len(rows) < 3 and len(good) > 1 and losses.nanmean() > _WORSE_ON_A_PROMPT * chance
    if evidence > _EVIDENCE or stark:
        raise MixlensError(
            f"over all positions this model's loss is {losses.nanmean():.2f}, where guessing gives "
            f"{chance:.2f}, but at {_as_text(good)} it is {loss:.2f}, so it was probably trained only "
            f'there: set positions to "{_as_text(good)}", or to ":" to score them all'
        )


def _losses(caller: Caller, batch: Batch, chosen: Mask) -> tuple[Float[Tensor, "batch pos"], float]:
    """The loss at the chosen positions, with NaN elsewhere, and that of a uniform guess."""
    losses, width = torch.full(chosen.shape, torch.nan, dtype=torch.float64), 1
    # The analysis itself reports a model that fails, such as one diverged checkpoint of a series.
    with suppress(MixlensError):
        for chunk in caller.chunks(batch, chosen):
            logits = caller(chunk)
            losses[chunk.places()], width = loss_at(batch, logits, chunk).double(), logits.shape[1]
    return losses, math.log(len(batch.scored_tokens or ()) or width)


def _far_better(
    losses: Float[Tensor, "batch pos"],
    targets: Int[Tensor, "batch pos"],
    places: Int[Tensor, "batch pos"],
    chance: float,
) -> tuple[float, list[int], float]:
    """The evidence that some places are predicted far better than chance, those, and their loss.

    A place is evidence only if the model also beats every constant guess there, as an untrained
    model may name a constant token by luck.
    """
    scored = ~losses.isnan()
    every, good, evidence = places[scored].unique().tolist(), [], 0.0
    for place in every:
        here = scored & (places == place)
        loss, counts = float(losses[here].mean()), targets[here].unique(return_counts=True)[1]
        if loss < _FAR_BETTER * chance:
            good.append(place)
        if loss < _FAR_BETTER * torch.special.entr(counts / counts.sum()).sum():
            evidence += int(counts.sum()) * (chance - loss) - math.log(len(every))
    return evidence, good, float(losses[scored & torch.isin(places, torch.tensor(good))].mean())


def _as_text(places: list[int]) -> str:
    """As the option `positions` takes them."""
    if len(places) > 1 and places == list(range(places[0], places[-1] + 1)):
        return f"{places[0]}:{places[-1] + 1}"
    return ",".join(map(str, places))
