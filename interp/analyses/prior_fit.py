"""Bayes with a free prior, and its fit to a predictor on chosen prompts.

Every component is a matrix `[row, next]`. That of a coin or an urn has one row.

Atoms are the last axis of every array here, since torch is slow along a short last axis.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from mixlens.errors import MixlensError
from mixlens.seeds import derive_seed, stream
from mixlens.tasks.capabilities import Chains, Flips, Redrawn, Urns, require_chains
from mixlens.tasks.sampling import pick, thresholds
from mixlens.tasks.task import Batch, require_size

Matrices = Float[Tensor, "component row next"]
WithPrior = Chains | Flips | Urns

_FEWEST_PLACEBOS, _MOST_PLACEBOS = 16, 32
_RENAMINGS = 10
_DISTINCT = 0.1


def require_prior(task: object) -> WithPrior:
    if not isinstance(task, WithPrior):
        raise MixlensError(
            f"an implicit prior needs a mixture of urns, of Markov chains or of coins, not a "
            f"{type(task).__name__}: for other tasks, use statistics_used or decompose"
        )
    return require_chains(task, "implicit_prior") if isinstance(task, Chains) else task


def coin_matrices(biases: Float[Tensor, "coin"]) -> Matrices:
    return torch.stack([1 - biases, biases], dim=-1)[:, None]


def training_components(task: WithPrior) -> Matrices:
    if isinstance(task, Urns):
        return task.urns[:, None]
    return task.matrices if isinstance(task, Chains) else coin_matrices(task.biases)


def fresh_components(task: WithPrior, n: int, seed: int) -> Matrices:
    if isinstance(task, Chains):
        return task.fresh_matrices(n, seed=seed)
    if isinstance(task, Urns):
        return task.fresh_urns(n, seed=seed)[:, None]
    return coin_matrices(torch.from_numpy(stream(seed, "fresh").random(n)))


def total_variation(first: Matrices, second: Matrices) -> Float[Tensor, "first second"]:
    """The mean over rows of the total variation distance, for each pair."""
    return torch.cdist(first.flatten(1).float(), second.flatten(1).float(), p=1) / (
        2 * first.shape[1]
    )


def states_of(task: WithPrior, tokens: Int[Tensor, "batch pos"]) -> Int[Tensor, "batch pos"]:
    """The state, colour or flip at each position, and -1 at any other token."""
    if isinstance(task, Chains):
        states = task.decode(tokens)
        return F.pad(states, (tokens.shape[1] - states.shape[1], 0), value=-1)
    if isinstance(task, Urns):
        return tokens
    tails, heads = task.scored_tokens
    return (tokens == tails).long() + 2 * (tokens == heads).long() - 1


def transition_counts(
    states: Int[Tensor, "batch pos"],
    positions: Int[Tensor, "batch chosen"],
    k: int,
    window: int | None = None,
) -> Float[Tensor, "batch chosen source next"]:
    """The counts of transitions up to each of the sorted `positions`, or of the last `window`.

    There are k + 1 sources: the last stands for the start, and so holds the first state.
    """
    if window is not None:
        return transition_counts(states, positions, k) - transition_counts(
            states, positions - window, k
        )
    n, chosen = positions.shape
    sources = F.pad(states[:, :-1], (1, 0), value=-1) % (k + 1)
    times = torch.arange(states.shape[1]).repeat(n, 1)
    segments = torch.searchsorted(positions.contiguous(), times)
    cells = (segments * (k + 1) + sources) * k + states.clamp(min=0)
    counts = torch.zeros(n, (chosen + 1) * (k + 1) * k, dtype=torch.float32)
    counts.scatter_add_(1, cells, (states >= 0).float())
    return counts.view(n, chosen + 1, k + 1, k)[:, :-1].cumsum(dim=1)


@dataclass(frozen=True)
class Prompts:
    """Prompts in random order, with a few positions of each.

    Attributes:
        rows: the row of a component's matrix that predicts the next token at each position.
        source: the component that wrote each prompt, counting the training components and then
            those of `placebo`; -1 for a fresh one.
        placebo: components that no model was trained on, with as many prompts each as those of
            the training pool. Fresh prompts have none.
    """

    batch: Batch
    positions: Int[Tensor, "batch chosen"]
    counts: Float[Tensor, "batch chosen source next"]
    rows: Int[Tensor, "batch chosen"]
    source: Int[Tensor, "batch"]
    placebo: Matrices

    def within(self, window: int) -> "Prompts":
        """The same prompts, with the counts of the last `window` tokens only."""
        states = states_of(require_prior(self.batch.task), self.batch.tokens)
        return replace(
            self, counts=transition_counts(states, self.positions, self.counts.shape[-1], window)
        )

    def counting_predictions(self) -> Float[Tensor, "batch chosen next"]:
        """Bayes under a flat prior, which knows no component: BICL, or the generalist."""
        if isinstance(self.batch.task, Chains):
            seen = self.counts.take_along_dim(self.rows[..., None, None], dim=2)[:, :, 0]
        else:
            seen = self.counts.sum(dim=2)
        return F.normalize(seen + 1, p=1, dim=-1)


def placebo_size(n_components: int) -> int:
    return min(max(n_components, _FEWEST_PLACEBOS), _MOST_PLACEBOS)


def draw_prompts(task: WithPrior, n: int, *, fresh: bool, seed: int) -> Prompts:
    k = len(task.scored_tokens)
    chosen = min(max(16, 5 * k), 48)
    require_size(f"the transition counts of {n:,} prompts", 4 * n * chosen * (k + 1) * k)
    if fresh:
        none = training_components(task)[:0]
        tokens, source, placebo = _fresh_tokens(task, n, seed), torch.full((n,), -1), none
    elif isinstance(task, Chains):
        tokens, source, placebo = _of_chains(task, n, seed)
    elif isinstance(task, Urns):
        tokens, source, placebo = _of_urns(task, n, seed)
    else:
        tokens, source, placebo = _of_coins(task, n, seed)
    rng = stream(seed, "prior_positions")
    order = torch.from_numpy(rng.permutation(len(tokens)))
    tokens, source = tokens[order], source[order]
    states, length = states_of(task, tokens), tokens.shape[1]
    spread = (np.arange(chosen) + rng.random((len(tokens), chosen))) / chosen
    if isinstance(task, Chains):
        first = max(1, length // 8)
        positions = torch.from_numpy(first + spread * (length - first)).long()
        rows = states.gather(1, positions)
    else:
        # A few flips settle which coin it is, so early positions say most about the prior.
        positions = torch.from_numpy(1 + spread**2 * (length - 1)).long()
        rows = torch.zeros_like(positions)
    mask = torch.ones_like(tokens, dtype=torch.bool)
    batch = Batch(tokens, tokens, mask, scored_tokens=task.scored_tokens, task=task)
    return Prompts(batch, positions, transition_counts(states, positions, k), rows, source, placebo)


def _fresh_tokens(task: WithPrior, n: int, seed: int) -> Tensor:
    if isinstance(task, Chains | Urns):
        return task.sample_ood(n, seed=seed).tokens
    return task.prompts(n, task.length - 1, bias=None, seed=seed).tokens


def _of_chains(task: Chains, n: int, seed: int) -> tuple[Tensor, Tensor, Matrices]:
    size = len(task.matrices)
    total = size + placebo_size(size)
    tokens, sources, matrices = [], [], task.matrices[:0]
    while len(matrices) < total:
        own_seed = derive_seed(seed, "prior_pool", len(matrices))
        chains, names = _next_pool(task, matrices, own_seed)
        batch = chains.sample(math.ceil(n * size / total), seed=own_seed)
        assert batch.component is not None
        source = batch.component + len(matrices)
        tokens.append(task.encode(names[task.decode(batch.tokens[source < total])]))
        sources.append(source[source < total])
        matrices = torch.cat([matrices, _renamed(chains.matrices, names)])
    return torch.cat(tokens), torch.cat(sources), matrices[size:total]


def _renamed(matrices: Matrices, names: Int[Tensor, "state"]) -> Matrices:
    """The chains in which state i is called `names[i]`."""
    return matrices[:, names.argsort()][:, :, names.argsort()]


def _next_pool(task: Chains, earlier: Matrices, seed: int) -> tuple[Chains, Int[Tensor, "state"]]:
    """A task, and new names for its states: first the training pool itself, then placebo pools.

    Renaming the states gives chains as sparse and as easy to learn as the training chains, whatever
    those were drawn from. Where it gives nothing new, the chains are drawn afresh.
    """
    rng, same = stream(seed, "renaming"), torch.arange(task.matrices.shape[1])
    if not len(earlier):
        return task, same
    for _ in range(_RENAMINGS):
        names = torch.from_numpy(rng.permutation(len(same)))
        renamed = _renamed(task.matrices[:_MOST_PLACEBOS], names)
        if total_variation(renamed, earlier).amin(dim=1).median() > _DISTINCT:
            return task, names
    if not isinstance(task, Redrawn):
        raise MixlensError(
            "placebo chains need a task with the method with_fresh_components: add it, or pass "
            'prompts="fresh"'
        )
    return require_chains(task.with_fresh_components(seed=seed)), same


def _of_coins(task: Flips, n: int, seed: int) -> tuple[Tensor, Tensor, Matrices]:
    placebo = fresh_components(task, placebo_size(len(task.biases)), derive_seed(seed, "placebo"))
    biases = torch.cat([task.biases, placebo[:, 0, 1]])
    source = torch.arange(n) % len(biases)
    batch = task.prompts(n, task.length - 1, bias=biases[source].numpy(), seed=seed)
    return batch.tokens, source, placebo


def _of_urns(task: Urns, n: int, seed: int) -> tuple[Tensor, Tensor, Matrices]:
    placebo = fresh_components(task, placebo_size(len(task.urns)), derive_seed(seed, "placebo"))
    urns = torch.cat([task.urns, placebo[:, 0]])
    source = torch.arange(n) % len(urns)
    uniforms = stream(seed, "prior_pool").random((n, task.length), dtype=np.float32)
    return pick(thresholds(urns)[source], torch.from_numpy(uniforms)), source, placebo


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
        table = self.states
        if self.evidence == "transitions":
            table = torch.cat([self.matrices.flatten(0, 1), table])
        evidence = _features(counts, self.evidence) @ table.clamp(min=1e-30).log()
        posterior = (evidence / self.temperature + self.weight.log()).softmax(dim=-1)
        return torch.threshold_(posterior, _NEGLIGIBLE, 0.0)

    def predict(
        self, counts: Float[Tensor, "*at source next"], rows: Int[Tensor, "*at"]
    ) -> Float[Tensor, "*at next"]:
        """Row -1 is for a position before the first state."""
        table = torch.cat([self.matrices, self.states[None]])
        means: Tensor = (self.posterior(counts) @ table.flatten(0, 1).T).unflatten(
            -1, table.shape[:2]
        )
        return means.take_along_dim(rows[..., None, None] % len(table), dim=-2)[..., 0, :]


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
    squares = (predictions.square() * lateness).sum(dim=(1, 2))[:, None]
    overall = F.normalize(sums.sum(dim=0) + 1e-3, p=1, dim=-1)

    def means(totals: Tensor) -> Tensor:
        return F.normalize(totals + 0.01 * overall, p=1, dim=-1).flatten(1)

    def pooled(groups: Tensor, size: int) -> Tensor:
        return sums.new_zeros(size, *overall.shape).index_add_(0, groups, sums)

    def errors(centres: Tensor) -> Float[Tensor, "batch atom"]:
        return squares + visits @ centres.square().T - 2 * sums.flatten(1) @ centres.T

    sources, groups = source.unique(return_inverse=True)
    by_source = 1 < len(sources) <= n_atoms
    points = means(sums)
    centres = means(pooled(groups, len(sources))) if by_source else points[:1]
    centres = _with_far_points(centres, points, rng.random(n_atoms - len(centres)))
    for _ in range(0 if by_source else _K_MEANS_STEPS):
        groups = errors(centres).argmin(dim=1)
        centres = means(pooled(groups, n_atoms) + 0.1 * centres.view(-1, *overall.shape))
    own, sizes = errors(centres).gather(1, groups[:, None])[:, 0], groups.bincount(None, n_atoms)
    # An atom with few prompts matches them by construction, so each gets one average prompt more.
    mismatch = ((groups.bincount(own, n_atoms) + own.mean()) / (sizes + 1)).where(
        sizes > 0, torch.inf
    )
    return centres[mismatch.argsort(stable=True)].T.reshape(n_rows, -1, n_atoms).clamp(min=1e-4)


def _with_far_points(centres: Tensor, points: Tensor, draws: Iterable[float]) -> Tensor:
    """Add a point for each uniform draw, in proportion to its squared distance, as k-means++ does."""
    gaps = torch.cdist(points, centres).amin(dim=1).square()
    for draw in draws:
        cumulative = (gaps + 1e-9).cumsum(dim=0)
        point = points[(cumulative < draw * cumulative[-1]).sum()]
        centres = torch.cat([centres, point[None]])
        gaps = gaps.minimum((points - point).square().sum(dim=1))
    return centres


class Descent:
    """Adam on the squared error of the probabilities, over minibatches of positions.

    The gradient is written out, which is several times as fast as autograd on arrays so small.
    """

    def __init__(
        self,
        evidence: Evidence,
        atoms: Float[Tensor, "row next atom"],
        counts: Float[Tensor, "at source next"],
        rows: Int[Tensor, "at"],
        targets: Float[Tensor, "at next"],
    ) -> None:
        _, k, n_atoms = atoms.shape
        self.evidence, self.counts, self.rows, self.targets = evidence, counts, rows, targets
        self.features = _features(counts, evidence)
        self.cells = rows[:, None] * k + torch.arange(k)
        # A coin's one row is also its distribution over states.
        self.free_states = evidence == "unigram" and len(atoms) > 1
        tables = torch.cat([atoms, stationary(atoms)[None]]) if self.free_states else atoms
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
        """Of half the squared error at these positions, with the first state's evidence fixed."""
        log_tables = self.logits.log_softmax(dim=1)
        tables, k = log_tables.exp(), log_tables.shape[1]
        features, cells, flat = self.features[at], self.cells[at], tables.flatten(0, 1)
        if self.evidence == "transitions":
            evidence = torch.cat([log_tables.flatten(0, 1), log_start])
        else:
            evidence = log_tables[-1]
        sharpness = math.exp(-self.log_temperature.item())
        posterior = torch.addmm(self.log_weight, features, evidence, alpha=sharpness).softmax(dim=1)
        torch.threshold_(posterior, _NEGLIGIBLE, 0.0)
        every_row = posterior @ flat.T
        predicted = every_row.gather(1, cells)
        residual = predicted - self.targets[at]
        spread = every_row.zero_().scatter_(1, cells, residual)
        by_score = (spread @ flat).sub_((residual * predicted).sum(1, keepdim=True)).mul_(posterior)
        by_evidence = (features.T @ by_score).mul_(sharpness)
        by_log = (spread.T @ posterior).mul_(flat)
        if self.evidence == "transitions":
            by_log += by_evidence[:-k]
        else:
            by_log[-k:] += by_evidence
        by_log = by_log.view_as(tables)
        by_logits = by_log.addcmul_(tables, by_log.sum(dim=1, keepdim=True), value=-1)
        by_temperature = -(by_evidence * evidence).sum()
        return torch.cat([by_logits.flatten(), by_score.sum(dim=0), by_temperature[None]])

    def run(self, until: int, total: int) -> None:
        """Go on to step `until` of a schedule whose learning rate falls to 0 at step `total`."""
        batches = max(1, len(self.rows) // BATCH)
        # With more states the posterior hangs on more entries, and so on the noise of each step.
        peak = LEARNING_RATE * min(1, 4 / self.logits.shape[1])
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
    for descent in descents:
        descent.run(int(_TRIAL_SHARE * steps), steps)
    best = min(descents, key=Descent.error)
    best.run(steps, steps)
    return best.prior()
