"""Swapping a subspace at one depth of one model: finding the subspace, and scoring it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.optim.adam import adam

from mixlens.bars import track
from mixlens.interp.bootstrap import Array
from mixlens.interp.calling import Caller, Chunk
from mixlens.interp.interventions.pairs import Pairs
from mixlens.interp.interventions.stream import Basis, orthonormal, probe_directions
from mixlens.interp.interventions.swap import Mask, Streams, streams_at, swapping
from mixlens.models.forward.backend import Site, Trace
from mixlens.models.forward.last_position import Edit, LastPosition, fused_pass_for
from mixlens.seeds import stream
from mixlens.tasks.output import Predictions
from mixlens.tasks.task import require_size

_LEARNING_RATE = 0.1
# Pairs in a step of learning: where only one position runs, and where whole prompts do.
_SINGLE_POSITIONS, _WHOLE_PROMPTS = 64, 16
_OTHER_STARTS, _RANDOM_SUBSPACES = 4, 3
_adam = partial(
    adam, beta1=0.9, beta2=0.99, eps=1e-8, weight_decay=0, amsgrad=False, maximize=False
)

Columns = Float[Tensor, "d_model rank"]


class _Rerun(NamedTuple):
    """Some prompts, whose model runs again from the swapped depth on for each edit of the stream."""

    rows: Int[Tensor, "row"]
    swapped: Mask
    logits: Callable[[Edit], Float[Tensor, "row vocab"]]


class Errors(NamedTuple):
    """For each pair, KL(what should be predicted ‖ a prediction). Random subspaces are averaged.

    Attributes:
        blind: of the best prediction that ignores the donor, from the target.
        swapped: of the model with the subspace swapped, as `random` has a random one, and
            `unswapped` none.
        intact: of the model, from the prompt's own answer. `removed` and `random_removed` are the
            same with a subspace held at its mean.
        right: no KL, but whether the swapped model's likeliest output is the target's.
    """

    blind: Array
    swapped: Array
    random: Array
    unswapped: Array
    intact: Array
    removed: Array
    random_removed: Array
    right: Array


@dataclass(frozen=True)
class Swapper:
    """One model, one depth and one set of pairs."""

    model: Any
    site: Site
    pairs: Pairs

    @cached_property
    def _caller(self) -> Caller:
        return Caller(self.model)

    @cached_property
    def _donors(self) -> Streams:
        donors = self.pairs.donors
        return streams_at(self._caller, donors.batch, donors.swapped, self.site)

    @cached_property
    def _features(self) -> Float[Tensor, "donor d_model"]:
        """The stream at each donor's last swapped position."""
        last = self.pairs.donors.swapped.sum(dim=1) - 1
        return self._donors[torch.arange(len(last)), last]

    def learnt(self, rank: int, steps: int, seed: int) -> Basis:
        """Distributed alignment search: Adam on the KL from the targets, through a QR factor."""
        pairs, cfg = self.pairs, self._caller.backend.cfg
        kept = 2 * cfg.d_model * (cfg.n_layers - self.site.layer)
        require_size("the activations to learn from", kept * pairs.prompts.read.numel())
        reruns, rng = list(self._reruns(_WHOLE_PROMPTS)), stream(seed, "subspace")
        free = self._start(rank, reruns[:2], rng).requires_grad_()
        # The class `torch.optim.Adam` would import the compiler, which takes seconds.
        state: tuple[list[Tensor], ...]
        state = [torch.zeros_like(free)], [torch.zeros_like(free)], [], [torch.zeros(())]
        for step in track(range(steps), "learning the subspace"):
            rerun, draw = reruns[rng.integers(len(reruns))], step % pairs.partners.shape[1]
            with torch.enable_grad():
                gradients = list(torch.autograd.grad(self._loss(free, rerun, draw), free))
            rate = _LEARNING_RATE * min(1, 2 * (1 - step / steps))
            _adam([free.detach()], gradients, *state, lr=rate)
        return _orthonormalised(free.detach())

    @torch.no_grad()
    def _start(self, rank: int, reruns: list[_Rerun], rng: np.random.Generator) -> Columns:
        """The best of a probe's directions and some runs of principal components.

        From a random start, the search often stops at a subspace that only erases. Random columns
        only fill up a start that has too few.
        """
        d_model = self._features.shape[1]
        principal = orthonormal((self._features - self._features.mean(dim=0)).numpy())
        leading = [self.probed(rank), *(principal[:, i : i + rank] for i in range(_OTHER_STARTS))]
        random = _gaussian(rng, d_model, rank)
        # Entries of size 1 suit one learning rate at any width.
        starts = [torch.cat([x * d_model**0.5, random], dim=1)[:, :rank].clone() for x in leading]
        return min(starts, key=lambda start: sum(float(self._loss(start, r, 0)) for r in reruns))

    def _loss(self, free: Columns, rerun: _Rerun, draw: int) -> Float[Tensor, ""]:
        pairs, rows = self.pairs, rerun.rows
        donors = self._donors[pairs.partners[rows, draw]]
        predicted = self._predicted(rerun, _orthonormalised(free), donors)
        return pairs.output.divergence(pairs.targets[rows, draw], predicted).mean()

    def probed(self, rank: int) -> Basis:
        """At most `rank` leading directions of a linear probe for the variable."""
        directions = probe_directions(self._features, self.pairs.values)
        return orthonormal(directions.numpy())[:, :rank].float()

    @torch.no_grad()
    def errors(self, basis: Basis, seed: int) -> Errors:
        pairs, rng = self.pairs, stream(seed, "random subspaces")
        kl, errors = pairs.output.divergence, torch.empty(len(Errors._fields), len(pairs))
        randoms = [_orthonormalised(_gaussian(rng, *basis.shape)) for _ in range(_RANDOM_SUBSPACES)]
        counts = pairs.donors.swapped.sum(dim=1)
        filled = (torch.arange(self._donors.shape[1]) < counts[:, None]).sum(dim=0)
        mean = self._donors.sum(dim=0) / filled[:, None]
        for rerun in self._reruns(None):
            rows = rerun.rows
            target, own = pairs.targets[rows, 0], pairs.own[rows]
            donors, means = self._donors[pairs.partners[rows, 0]], mean.expand(len(rows), -1, -1)
            predicted = partial(self._predicted, rerun)
            swapped, intact = predicted(basis, donors), predicted(basis[:, :0], donors)
            each = {
                "blind": kl(target, pairs.blind[rows]),
                "swapped": kl(target, swapped),
                "random": _mean(kl(target, predicted(r, donors)) for r in randoms),
                "unswapped": kl(target, intact),
                "intact": kl(own, intact),
                "removed": kl(own, predicted(basis, means)),
                "random_removed": _mean(kl(own, predicted(r, means)) for r in randoms),
                "right": swapped.argmax(dim=1) == target.argmax(dim=1),
            }
            errors[:, rows] = torch.stack([each[name].float() for name in Errors._fields])
        return Errors(*errors.double().numpy())

    def _predicted(self, rerun: _Rerun, basis: Basis, donors: Streams) -> Predictions:
        logits = rerun.logits(swapping(basis, donors, rerun.swapped))
        return self.pairs.predictions(logits.cpu(), rerun.rows)

    def _reruns(self, batch_size: int | None) -> Iterator[_Rerun]:
        """`batch_size` is for whole prompts. By default it suits the memory."""
        caller, site, (batch, read, swapped) = self._caller, self.site, self.pairs.prompts
        # A model with interventions applied isn't the back end's own, and runs whole.
        plain = caller.model is self.model and torch.equal(read, swapped)
        forward = fused_pass_for(caller.backend) if plain else None
        for chunk in caller.chunks(batch, read, _SINGLE_POSITIONS if forward else batch_size):
            if forward:
                tokens, select = chunk.tokens.to(caller.device), chunk.select.to(caller.device)
                logits = LastPosition(forward, caller.backend.cfg.n_layers, tokens, select, site)
                yield _Rerun(chunk.rows, torch.ones(len(tokens), 1, dtype=torch.bool), logits)
            else:
                where = swapped[chunk.rows, : chunk.tokens.shape[1]]
                yield _Rerun(chunk.rows, where, _from_trace(caller, chunk, site))


def _from_trace(caller: Caller, chunk: Chunk, site: Site) -> Callable[[Edit], Tensor]:
    trace: Trace = {}
    caller(chunk, trace=trace)
    trace = {at: x for at, x in trace.items() if at.layer == site.layer}
    return lambda edit: caller.differentiable(chunk, {site: edit}, trace)


def _mean(values: Iterable[Tensor]) -> Tensor:
    return torch.stack(list(values)).mean(dim=0)


def _orthonormalised(columns: Columns) -> Basis:
    basis: Basis = torch.linalg.qr(columns).Q
    return basis


def _gaussian(rng: np.random.Generator, *shape: int) -> Tensor:
    return torch.from_numpy(rng.standard_normal(shape, dtype=np.float32))
