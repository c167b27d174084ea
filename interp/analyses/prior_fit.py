"""Bayes over a free prior, and its fit to a model's predictions by gradient descent.

The prior is a set of weighted atoms, each a matrix `[row, next]`. `implicit_prior` reports it, and
`statistics_used` uses it as a regressor on counts.

Atoms are the last axis of every array here, since torch is slow along a short last axis.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from mixlens.tasks.sampling import FEW_ROWS, in_chunks, mixed_rows

Evidence = Literal["transitions", "unigram"]

BATCH = 256
LEARNING_RATE = 0.06
_K_MEANS_STEPS = 3
_TRIAL_SHARE = 0.2
_KEPT_SHARES = (0.8, 0.67, 0.5, 0.33, 0.2)
_TEMPERATURES = (1.0, 2.0, 4.0, 10.0, 30.0)
# Smaller posterior weights become 0, since denormal numbers slow a matrix product many times over.
_NEGLIGIBLE = 1e-12


@dataclass(frozen=True)
class Prior:
    """A posterior over atoms a, log wₐ = log weightₐ + evidenceₐ / temperature + constant, predicts
    Σₐ wₐ matricesₐ[row].

    The evidence of "transitions" is log statesₐ[x₀] + Σⱼ log matricesₐ[xⱼ₋₁, xⱼ], and that of
    "unigram" is Σⱼ log statesₐ[xⱼ].
    """

    evidence: Evidence
    matrices: Float[Tensor, "row next atom"]
    states: Float[Tensor, "state atom"]
    weight: Float[Tensor, "atom"]
    temperature: float

    def posterior(self, counts: Float[Tensor, "*at source next"]) -> Float[Tensor, "*at atom"]:
        scores = F.linear(_features(counts, self.evidence), self._gains.T, self.weight.log())
        return torch.threshold_(scores.softmax(dim=-1), _NEGLIGIBLE, 0.0)

    @cached_property
    def _gains(self) -> Float[Tensor, "feature atom"]:
        table = self.states
        if self.evidence == "transitions":
            table = torch.cat([self.matrices.flatten(0, 1), table])
        return table.clamp(min=1e-30).log() / self.temperature

    def predict(
        self, counts: Float[Tensor, "*at source next"], rows: Int[Tensor, "*at"]
    ) -> Float[Tensor, "*at next"]:
        """Row -1 is for a position before the first state."""
        table = torch.cat([self.matrices, self.states[None]])

        def means(counts: Tensor, rows: Tensor) -> Tensor:
            return mixed_rows(self.posterior(counts), table, rows % len(table))

        return in_chunks(means, 2 * rows[0].numel() * len(self.weight), counts, rows)


def _features(counts: Tensor, evidence: Evidence) -> Tensor:
    return counts.flatten(-2) if evidence == "transitions" else counts.sum(dim=-2)


def stationary(matrices: Float[Tensor, "row next atom"]) -> Float[Tensor, "state atom"]:
    """The share of each state over a long run. Staying put half the time removes any period."""
    if len(matrices) == 1:
        return matrices[0]
    lazy = (matrices.permute(2, 0, 1) + torch.eye(len(matrices), dtype=matrices.dtype)) / 2
    return F.normalize(torch.linalg.matrix_power(lazy, 128).mean(dim=1), p=1, dim=1).T


def starting_atoms(
    predictions: Float[Tensor, "batch chosen next"],
    rows: Int[Tensor, "batch chosen"],
    source: Int[Tensor, "batch"],
    shape: tuple[int, int],
    rng: np.random.Generator,
) -> Float[Tensor, "row next atom"]:
    """Mean predictions after each state, over groups of prompts. No true matrix enters.

    `shape` is the number of rows and of atoms. A group is the prompts of one `source` if there are
    atoms enough, and otherwise comes from k-means. The atoms that match their group best come first.
    """
    n_rows, n_atoms = shape
    lateness = torch.linspace(0.1, 1, rows.shape[1], dtype=torch.float32)[:, None]
    sums = (F.one_hot(rows, n_rows) * lateness).mT @ predictions
    visits = sums.sum(dim=-1, keepdim=True).expand_as(sums).flatten(1)
    # A prompt's squared error at a centre c is squares + visits · c² − 2 sums · c.
    squares = (predictions.square() * lateness).sum(dim=(1, 2))
    moments = torch.cat([visits, sums.flatten(1)], dim=1)
    overall = F.normalize(sums.sum(dim=0) + 1e-3, p=1, dim=-1)

    def means(totals: Tensor) -> Tensor:
        return F.normalize(totals + 0.01 * overall, p=1, dim=-1).flatten(1)

    def pooled(groups: Tensor, size: int) -> Tensor:
        return sums.new_zeros(size, *overall.shape).index_add_(0, groups, sums)

    def nearest(centres: Tensor) -> Int[Tensor, "batch"]:
        table = torch.cat([centres.square(), -2 * centres], dim=1).T
        return in_chunks(lambda some: (some @ table).argmin(dim=1), len(centres), moments)

    sources, groups = source.unique(return_inverse=True)
    by_source = 1 < len(sources) <= n_atoms
    points = means(sums)
    centres = means(pooled(groups, len(sources))) if by_source else points[:1]
    centres = _with_far_points(centres, points, rng.random(n_atoms - len(centres)))
    for _ in range(0 if by_source else _K_MEANS_STEPS):
        groups = nearest(centres)
        centres = means(pooled(groups, n_atoms) + 0.1 * centres.view(-1, *overall.shape))
    assigned, sizes = centres[groups], groups.bincount(None, n_atoms)
    own = squares + (assigned * (visits * assigned - 2 * sums.flatten(1))).sum(dim=1)
    # An atom with few prompts matches them by construction, so each gets one average prompt more.
    mismatch = ((groups.bincount(own, n_atoms) + own.mean()) / (sizes + 1)).where(
        sizes > 0, torch.inf
    )
    return centres[mismatch.argsort(stable=True)].T.reshape(n_rows, -1, n_atoms).clamp(min=1e-4)


def _with_far_points(centres: Tensor, points: Tensor, draws: Iterable[float]) -> Tensor:
    """Add a point for each uniform draw, in proportion to its squared distance, as k-means++ does."""
    gaps = in_chunks(lambda some: torch.cdist(some, centres).amin(dim=1), len(centres), points) ** 2
    added, norms = [], points.square().sum(dim=1)
    for draw in draws:
        cumulative = (gaps + 1e-9).cumsum(dim=0)
        added.append(index := int((cumulative < draw * cumulative[-1]).sum()))
        distances = torch.addmv(norms + norms[index], points, points[index], alpha=-2)
        gaps = gaps.minimum(distances.clamp_(min=0))
    return torch.cat([centres, points[added]])


class Descent:
    """Adam on the squared error of the probabilities, over minibatches of positions.

    The gradient and Adam are written out, which is several times as fast as autograd and
    `torch.optim` on arrays so small.

    Args:
        atoms: the starting matrices.
        counts: what the posterior is computed from. The positions must be in random order.
        rows: the row of each atom that predicts at each position.
        targets: the probabilities to fit.
        states: where the atoms' state probabilities start, to fit them too. Otherwise they are fitted
            for "unigram" evidence only, and for "transitions" are the stationary distributions.
    """

    def __init__(
        self,
        evidence: Evidence,
        atoms: Float[Tensor, "row next atom"],
        counts: Float[Tensor, "at source next"],
        rows: Int[Tensor, "at"],
        targets: Float[Tensor, "at next"],
        states: Float[Tensor, "state atom"] | None = None,
    ) -> None:
        _, k, n_atoms = atoms.shape
        self.evidence, self.counts, self.rows, self.targets = evidence, counts, rows, targets
        self.features = _features(counts, evidence)
        self._cells = rows[:, None] * k + torch.arange(k)
        self._slots: dict[int | None, tuple[Tensor, int]] = {}
        # A coin's one row is also its distribution over states.
        if states is None and evidence == "unigram" and len(atoms) > 1:
            states = stationary(atoms)
        self.free_states = states is not None
        tables = atoms if states is None else torch.cat([atoms, states[None]])
        self.values = torch.cat([tables.log().flatten(), atoms.new_zeros(n_atoms + 1)])
        self.logits = self.values[: tables.numel()].view(tables.shape)
        self.log_weight, self.log_temperature = self.values[tables.numel() :].split([n_atoms, 1])
        self.mean, self.square = torch.zeros_like(self.values), torch.zeros_like(self.values)
        self.step = 0
        self.first_error, temperature = min((self._error_at(t), t) for t in _TEMPERATURES)
        self.log_temperature.fill_(math.log(temperature))

    def prior(self) -> Prior:
        tables = self.logits.softmax(dim=1)
        matrices = tables[:-1] if self.free_states else tables
        states = tables[-1] if self.free_states else stationary(matrices)
        temperature = math.exp(self.log_temperature)
        return Prior(self.evidence, matrices, states, self.log_weight.softmax(dim=0), temperature)

    def error(self, n: int = 16 * BATCH) -> float:
        predicted = self.prior().predict(self.counts[:n], self.rows[:n])
        return float((predicted - self.targets[:n]).square().sum())

    def _error_at(self, temperature: float) -> float:
        self.log_temperature.fill_(math.log(temperature))
        return self.error(4 * BATCH)

    def gradient(self, at: slice, log_start: Float[Tensor, "state atom"]) -> Tensor:
        """Of half the squared error at these positions.

        `log_start` is the evidence of the first state where that isn't fitted, and is held fixed.
        """
        log_tables = self.logits.log_softmax(dim=1)
        tables, k = log_tables.exp(), log_tables.shape[1]
        features, flat = self.features[at], tables.flatten(0, 1)
        fixed_start = self.evidence == "transitions" and not self.free_states
        if fixed_start:
            evidence = torch.cat([log_tables.flatten(0, 1), log_start])
        else:
            evidence = log_tables.flatten(0, 1)[-features.shape[1] :]
        sharpness = math.exp(-self.log_temperature.item())
        posterior = torch.addmm(self.log_weight, features, evidence, alpha=sharpness).softmax(dim=1)
        torch.threshold_(posterior, _NEGLIGIBLE, 0.0)
        backward = self._by_every_row if len(tables) <= FEW_ROWS else self._by_own_row
        offset, by_score, by_log = backward(at, posterior, tables)
        by_score.sub_(offset).mul_(posterior)
        by_log.mul_(flat)
        by_evidence = (features.T @ by_score).mul_(sharpness)
        if fixed_start:
            by_log += by_evidence[:-k]
        else:
            by_log[-len(evidence) :] += by_evidence
        by_log = by_log.view_as(tables)
        by_logits = by_log.addcmul_(tables, by_log.sum(dim=1, keepdim=True), value=-1)
        by_temperature = -(by_evidence * evidence).sum()
        return torch.cat([by_logits.flatten(), by_score.sum(dim=0), by_temperature[None]])

    def _by_every_row(self, at: slice, posterior: Tensor, tables: Tensor) -> list[Tensor]:
        """residual · prediction, and the error's gradients by the posterior and by the tables."""
        flat, cells = tables.flatten(0, 1), self._cells[at]
        every_row = posterior @ flat.T
        predicted = every_row.gather(1, cells)
        residual = predicted - self.targets[at]
        spread = every_row.zero_().scatter_(1, cells, residual)
        return [(residual * predicted).sum(1, keepdim=True), spread @ flat, spread.T @ posterior]

    def _by_own_row(self, at: slice, posterior: Tensor, tables: Tensor) -> list[Tensor]:
        """The same for many rows, of which each position needs one: the positions are grouped."""
        slots, size = self._slots.get(at.start) or self._group(at)

        def grouped(values: Tensor) -> Float[Tensor, "row slot width"]:
            empty = values.new_zeros(len(tables) * size, values.shape[1])
            return empty.index_copy_(0, slots, values).view(len(tables), size, -1)

        weights = grouped(posterior)
        predicted = weights.bmm(tables.mT).flatten(0, 1)[slots]
        residual = predicted - self.targets[at]
        spread = grouped(residual)
        return [
            (residual * predicted).sum(1, keepdim=True),
            spread.bmm(tables).flatten(0, 1)[slots],
            spread.mT.bmm(weights).flatten(0, 1),
        ]

    def _group(self, at: slice) -> tuple[Int[Tensor, "at"], int]:
        """Each position's place in an array `[row, slot]`, and the number of slots."""
        rows = self.rows[at]
        ranks = F.one_hot(rows).cumsum(dim=0).gather(1, rows[:, None])[:, 0]
        size = int(ranks.max())
        return self._slots.setdefault(at.start, (rows * size + ranks - 1, size))

    def run(self, until: int, total: int, peak: float = LEARNING_RATE) -> None:
        """Go on to step `until` of a schedule whose rate falls from `peak` to 0 at step `total`."""
        batches = max(1, len(self.rows) // BATCH)
        for done, step in enumerate(range(self.step, until)):
            if done % 25 == 0:
                log_start = self.prior().states.clamp(min=1e-30).log()
            first = step % batches * BATCH
            gradient = self.gradient(slice(first, first + BATCH), log_start)
            self.mean.lerp_(gradient, 0.1)
            self.square.lerp_(gradient.square_().add_(1e-12), max(0.01, 1 / (step + 1)))
            rate = peak * min(1, 2 * (1 - step / total))
            self.values.addcdiv_(self.mean, self.square.sqrt(), value=-rate)
        self.step = until


def fit_prior(
    forms: tuple[Evidence, ...],
    atoms: Float[Tensor, "row next atom"],
    counts: Float[Tensor, "at source next"],
    rows: Int[Tensor, "at"],
    targets: Float[Tensor, "at next"],
    steps: int,
) -> Prior:
    """Try each form of evidence for a fifth of the steps, and finish the best fit.

    The positions must be in random order, and the best `atoms` first. An atom that averages several
    true ones can hold on to its prompts however low its weight, so a start with copies of the best
    atoms in place of the others is tried too, if it looks better.
    """
    descents = [Descent(form, atoms, counts, rows, targets) for form in forms]
    leader, places = min(descents, key=lambda d: d.first_error), torch.arange(atoms.shape[-1])
    fewer = (atoms[..., places % math.ceil(share * len(places))] for share in _KEPT_SHARES)
    pruned = (Descent(leader.evidence, start, counts, rows, targets) for start in fewer)
    if (other := min(pruned, key=lambda d: d.first_error)).first_error < leader.first_error:
        descents.append(other)
    # With more states the posterior depends on more entries, and so on the noise of each step.
    peak = LEARNING_RATE * min(1, 4 / atoms.shape[1])
    for descent in descents:
        descent.run(int(_TRIAL_SHARE * steps), steps, peak)
    best = min(descents, key=Descent.error)
    best.run(steps, steps, peak)
    return best.prior()
