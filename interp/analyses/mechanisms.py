"""The mechanisms' predictions on a task's sequences, and the regression of a predictor on them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import scipy
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mixlens.errors import MixlensError, require_choice
from mixlens.interp import bootstrap
from mixlens.interp.bootstrap import Array
from mixlens.interp.calling import Caller
from mixlens.interp.inputs.batches import Data, as_batch, require_same_kind, scored_by
from mixlens.interp.inputs.positions import Positions, select
from mixlens.interp.scoring import log_probs, truth_of, with_target_if_any
from mixlens.seeds import stream
from mixlens.tasks.output import Output, output_of
from mixlens.tasks.sampling import on_host
from mixlens.tasks.task import Batch, Predictor, Task, require_size, require_tokens

Mechanisms = (
    Mapping[str, Predictor] | Callable[[Any], Mapping[str, Predictor]] | Sequence[str] | None
)
"""Predictors by name, a function from the task to those, or the names of some of the task's.
None is all of the task's."""


# A blend of mechanisms counts as equal to another when their squared distance is below this share
# of a typical mechanism's squared distance from the uniform distribution.
_SAME = 1e-4
_PIVOTS, _FEWEST_TO_PIVOT = 8, 8
# Pivoting accepts a weight of 0 only if the error's slope there is clearly above rounding.
_TIE = 1e-13


_ALL = slice(None)
_CACHED_ELEMENTS, _DEVICE_ELEMENTS = 2**18, 2**26
# As good as no floor, while a probability of 0 still has a finite logarithm.
_LOWEST_FLOOR = 1e-9
# A blend is too flat if stretching it away from the null, by a factor above _LEAST_STRETCH, removes
# _STRETCH_GAIN of its squared error. The demo's checkpoints gain about 0.02 at most.
_LEAST_STRETCH, _STRETCH_GAIN = 1.03, 0.1


def named_mechanisms(task: Task, mechanisms: Mechanisms) -> dict[str, Predictor]:
    null = output_of(task).null_name
    mechanisms = mechanisms(task) if callable(mechanisms) else mechanisms
    if isinstance(mechanisms, Mapping):
        chosen = {str(name): predictor for name, predictor in mechanisms.items()}
    else:
        chosen = dict(task.mechanisms())
        names = [mechanisms] if isinstance(mechanisms, str) else mechanisms
        if names is not None:
            for name in names:
                require_choice("a mechanism", name, [*chosen, null])
            chosen = {name: chosen[name] for name in names if name != null}
    if not chosen:
        raise MixlensError("there are no mechanisms: give at least one")
    if null in chosen:
        raise MixlensError(f"{null!r} is the null mechanism, which is always added: rename yours")
    return chosen


def require_same_tokens(scored: Sequence[int] | None, task: Task) -> None:
    if scored is not None and tuple(scored) != tuple(task.scored_tokens):
        raise MixlensError(
            f"the data predict other tokens ({len(scored)} of them) than the task's mechanisms "
            f"({len(task.scored_tokens)}): give data with the task's vocabulary"
        )


def _require_room(mechanisms: Mapping[str, Predictor], n_positions: int, width: int) -> None:
    """Refuse a sample on which the mechanisms' predictions, and a fit's copies of them, won't fit."""
    require_size("the mechanisms' predictions", 4 * len(mechanisms) * n_positions * width)


def sample_for(mechanisms: Mapping[str, Predictor], task: Task, n: int, seed: int) -> Batch:
    """`task.sample`, refused before it is drawn if there is no room for the mechanisms on it."""
    _require_room(mechanisms, n * task.length, len(task.scored_tokens))
    return task.sample(n, seed=seed)


def own_prompts(data: Data, task: Task) -> Batch:
    """A user's batch or tokens, checked against the task whose mechanisms will read them."""
    batch = as_batch(data, task=task if output_of(task).real else None)
    require_same_kind(batch, task)
    require_same_tokens(batch.scored_tokens, task)
    require_tokens(batch.tokens[batch.mask], task.d_vocab)
    return batch


def scored_positions(batch: Batch, positions: Positions) -> Bool[Tensor, "batch pos"]:
    """Those of `positions` that have a target, or all of them if none has."""
    return with_target_if_any(batch, select(positions, batch.mask))


def _columns(values: Float[Tensor, "batch pos scored"], used: Bool[Tensor, "pos"]) -> Tensor:
    return values if used.all() else values[:, used]


@dataclass(frozen=True)
class MechanismData:
    """Each mechanism's predictions on one batch, with the null mechanism last.

    Positions that no sequence has selected are cut out of `outputs`, `counted` and `truth`.
    `outputs`, `truth` and `predictions` are on `device`. The batch and the masks are on the CPU.

    Attributes:
        ood: whether the sequences are out of distribution. A formula such as Bayes may be undefined
            there, and its predictions are then NaN.
        warnings: which mechanisms are undefined, and why.
    """

    batch: Batch
    chosen: Bool[Tensor, "batch full_pos"]
    outputs: Float[Tensor, "mechanism batch pos scored"]
    counted: Bool[Tensor, "batch pos"]
    ood: bool = False
    warnings: tuple[str, ...] = ()

    @classmethod
    def of_sample(
        cls,
        mechanisms: Mapping[str, Predictor],
        task: Task,
        batch: Batch,
        positions: Positions,
        *,
        ood: bool = False,
        device: torch.device | str = "cpu",
    ) -> "MechanismData":
        batch = scored_by(task, batch)
        chosen = scored_positions(batch, positions)
        return cls.compute(mechanisms, batch, chosen, ood=ood, device=device)

    @classmethod
    def compute(
        cls,
        mechanisms: Mapping[str, Predictor],
        batch: Batch,
        chosen: Tensor,
        *,
        ood: bool = False,
        device: torch.device | str = "cpu",
    ) -> "MechanismData":
        """The last mechanism of the result is the null, such as the uniform distribution."""
        width = len(batch.scored_tokens or ())
        _require_room(mechanisms, chosen.numel(), width)
        used, warnings = chosen.any(dim=0), []
        shape = len(mechanisms) + 1, len(batch), int(used.sum()), width
        outputs = torch.empty(shape, dtype=torch.float32, device=device)
        for output, (name, mechanism) in zip(outputs, mechanisms.items(), strict=False):
            try:
                output.copy_(
                    _columns(log_probs(Caller(mechanism, onto=device), batch, chosen), used)
                )
            except MixlensError as error:
                if not ood:
                    raise type(error)(f"mechanism {name}: {error}") from error
                output.fill_(torch.nan)
                warnings.append(
                    f"the mechanism {name} is undefined out of distribution, so each OOD KL that "
                    f"needs it is NaN ({error})"
                )
        outputs[-1] = batch.output.null(outputs.new_zeros(width))
        return cls(batch, chosen, outputs, chosen[:, used], ood, tuple(warnings))

    @property
    def device(self) -> torch.device:
        return self.outputs.device

    @property
    def output(self) -> Output:
        return self.batch.output

    @cached_property
    def counted_on_device(self) -> Bool[Tensor, "batch pos"]:
        return self.counted.to(self.device)

    def within(self, start: int, stop: int) -> tuple["MechanismData", Bool[Tensor, "pos"]]:
        """The part at the positions from `start` to before `stop`, and which columns those are."""
        places = torch.arange(self.chosen.shape[1])
        inside = (places >= start) & (places < stop)
        kept = inside[self.chosen.any(dim=0)]
        arrays = self.chosen & inside, self.outputs[:, :, kept], self.counted[:, kept]
        return MechanismData(self.batch, *arrays, self.ood, self.warnings), kept

    def halves(self, seed: int) -> tuple["MechanismData", "MechanismData"]:
        """The sequences that have a counted position, split at random."""
        usable = self.counted.any(dim=1).nonzero()[:, 0]
        if len(usable) < 4:
            raise MixlensError(
                f"half of the prompts are held out, so give at least 4 that have a position to fit, "
                f"not {len(usable)}"
            )
        order = torch.from_numpy(stream(seed, "held_out").permutation(len(usable)))
        first, second = (self._of_rows(rows.sort().values) for rows in usable[order].chunk(2))
        return first, second

    def _of_rows(self, rows: Tensor) -> "MechanismData":
        kept = self.counted[rows].any(dim=0)
        arrays = self.chosen[rows], self.outputs[:, rows][:, :, kept], self.counted[rows][:, kept]
        return MechanismData(self.batch[rows], *arrays, self.ood, self.warnings)

    def predictions(self, caller: Caller) -> Float[Tensor, "batch pos scored"]:
        if not self.counted.any():
            return self.outputs[-1]  # it has no positions either
        try:
            return _columns(log_probs(caller, self.batch, self.chosen), self.chosen.any(dim=0))
        except MixlensError:
            # A transformer is defined everywhere, so its error is one for the user to fix.
            if not self.ood or caller.model is not None:
                raise
            return torch.full_like(self.outputs[-1], torch.nan)

    def undefined(self, predicted: Tensor) -> list[str]:
        """Why a KL on these sequences is NaN, for the mechanisms and for these predictions."""
        if not predicted[..., 0].isnan().any():
            return list(self.warnings)
        own = "the predictor is undefined out of distribution, so its OOD KL is NaN"
        return [*self.warnings, own]

    @cached_property
    def truth(self) -> Float[Tensor, "batch pos scored"]:
        return _columns(truth_of(self.batch), self.chosen.any(dim=0)).to(self.device)

    def kl_by_position(self, p: Tensor, q: Tensor) -> Float[Tensor, "batch pos *more"]:
        """KL(p ‖ q), zero where not counted. A leading axis of mechanisms goes last."""
        p, q = torch.broadcast_tensors(p, q)
        if p.ndim == 4:
            return torch.stack([*map(self.kl_by_position, p, q)], dim=-1)
        values = torch.where(p[..., 0].isnan(), torch.nan, self.output.divergence(p, q))
        return torch.where(self.counted_on_device, values, 0)

    def mean_kl(self, p: Tensor, q: Tensor, seed: int) -> bootstrap.Estimate:
        sums = self.kl_by_position(p, q).sum(dim=1, dtype=torch.float64).cpu()
        return bootstrap.mean(sums, self.counted.sum(dim=1), seed=seed)


def by_sequences(function: Callable[..., Tensor], width: int, *arrays: Tensor) -> Array:
    """`function(*arrays)`, which reduces each sequence and needs `width` numbers for one.

    A CPU takes so few sequences at a time that they stay in its cache.
    """
    budget = _CACHED_ELEMENTS if on_host(arrays[0].device) else _DEVICE_ELEMENTS
    chunks = zip(*(array.split(max(1, budget // max(1, width))) for array in arrays), strict=True)
    return torch.cat([function(*chunk) for chunk in chunks]).cpu().numpy()


def nearest_blend(gram: Array, cross: Array, norm: Array) -> tuple[Array, Array]:
    """The w on the simplex that minimises ‖Σᵢ wᵢ xᵢ − y‖², and that minimum, for many problems.

    Args:
        gram: xᵢ·xⱼ, `[problem, i, j]`.
        cross: xᵢ·y, `[problem, i]`.
        norm: y·y, `[problem]`.
    """
    # With D the Gram matrix of the xᵢ − y, the minimiser of uᵀDu + (1 − Σu)² over u ≥ 0 is a
    # multiple of w. So one non-negative least squares problem solves it exactly.
    distances = gram - cross[:, :, None] - cross[:, None, :] + norm[:, None, None]
    scale = np.einsum("pii->p", distances)[:, None, None].clip(min=1e-300)
    ridge = 1e-11 * np.eye(gram.shape[-1])  # splits the weight evenly between equal mechanisms
    weights = _nonnegative_minima(distances / scale + 1 + ridge)
    weights /= weights.sum(axis=-1, keepdims=True)
    return weights, np.einsum("pi,pij,pj->p", weights, distances, weights).clip(min=0)


def _nonnegative_minima(matrices: Array) -> Array:
    """The u ≥ 0 that minimises uᵀAu − 2Σu, for each positive definite A.

    All problems take a few steps of block pivoting together: solve for the entries that are free,
    fix at 0 those that come out negative, and free those that would lower the error by rising.
    That can cycle, so the problems that remain are solved one by one.
    """
    minima, left = np.zeros(matrices.shape[:2]), np.arange(len(matrices))
    free, identity = np.ones(minima.shape, dtype=bool), np.eye(matrices.shape[-1])
    for _ in range(_PIVOTS):
        if len(left) < _FEWEST_TO_PIVOT:
            break
        unsolved = matrices[left]
        reduced = np.where(free[:, :, None] & free[:, None, :], unsolved, identity)
        minima[left] = u = np.linalg.solve(reduced, free[..., None].astype(float))[..., 0]
        right = np.where(free, u >= 0, np.einsum("pij,pj->pi", unsolved, u) > 1 + _TIE)
        again = ~right.all(axis=1)
        left, free = left[again], (free == right)[again]
    roots = np.linalg.cholesky(matrices[left])
    sides = np.linalg.solve(roots, np.ones((len(left), len(identity), 1)))[..., 0]
    for index, root, side in zip(left, roots, sides, strict=True):
        minima[index] = scipy.optimize.nnls(root.T, side, maxiter=1000)[0]
    return minima


def confounded(gram: Array) -> list[list[int]]:
    """Groups of vectors among which weight can move without changing the blend."""
    n = len(gram)
    centring = np.eye(n) - 1 / n
    scale = max(float(np.trace(gram)) / n, 1e-300)
    # Adding the constant direction keeps it out of the null space: weights must sum to 1.
    values, vectors = np.linalg.eigh(centring @ gram @ centring / scale + 1)
    null = vectors[:, values < _SAME]
    _, group = scipy.sparse.csgraph.connected_components(abs(null @ null.T) > 0.01, directed=False)
    groups = [np.flatnonzero(group == label).tolist() for label in np.unique(group)]
    return [members for members in groups if len(members) > 1]


@dataclass(frozen=True)
class Fit:
    """Least squares on the simplex, in one of the spaces of the task's output."""

    data: MechanismData
    space: str
    epsilon: float

    def blend(self, weights: Array, outputs: Tensor) -> Float[Tensor, "batch pos scored"]:
        """The mechanisms' `outputs`, mixed in this space."""
        w = torch.tensor(weights, dtype=outputs.dtype).to(outputs.device)
        return self.data.output.blend(w, outputs, self.space, self.epsilon)

    @cached_property
    def design(self) -> Float[Tensor, "batch mechanism entry"]:
        """In float32. Products are taken in float64, which keeps the Gram matrix positive."""
        outputs = self.data.outputs
        design = outputs.new_empty(outputs.shape[1], len(outputs), outputs[0, 0].numel())
        for index, output in enumerate(outputs):
            design[:, index] = self._flat(output)
        return design

    @cached_property
    def gram(self) -> Array:
        """Inner products of the mechanisms, for each sequence."""

        def products(design: Tensor) -> Tensor:
            wide = design.double()
            return wide @ wide.mT

        return by_sequences(products, self.design[0].numel(), self.design)

    @cached_property
    def confounded(self) -> list[list[int]]:
        """The groups of mechanisms that the data can't tell apart."""
        return confounded(self.gram.sum(axis=0))

    @cached_property
    def together(self) -> Array:
        """The symmetric matrix that gives each mechanism the summed weight of its confounded group."""
        together = np.eye(len(self.data.outputs))
        for group in self.confounded:
            together[np.ix_(group, group)] = 1
        return together

    @cached_property
    def with_other_floors(self) -> list["Fit"]:
        """The same fit with ten times the floor, a tenth of it, and next to none."""
        floors = self.epsilon * 10, self.epsilon / 10, min(_LOWEST_FLOOR, self.epsilon / 10)
        return [replace(self, epsilon=floor) for floor in floors]

    def moments(
        self, predicted: Float[Tensor, "batch pos scored"], rows: Tensor | slice = _ALL
    ) -> tuple[Array, Array]:
        """All that the fit needs of a predictor, for each sequence of `rows`: x·y and y·y."""

        def products(design: Tensor, flat: Tensor) -> Tensor:
            y = flat.double()[:, None]
            return torch.cat([y @ design.double().mT, y @ y.mT], dim=2)[:, 0]

        arrays = self.design[rows], self._flat(predicted, rows)
        moments = by_sequences(products, self.design[0].numel(), *arrays)
        return moments[:, :-1], moments[:, -1]

    def solve(self, moments: tuple[Array, Array], counts: Array) -> Array:
        """The weights and then R², `[resample, mechanism + 1]`."""
        gram, cross, norm = (np.tensordot(counts, x, axes=1) for x in (self.gram, *moments))
        weights, error = nearest_blend(gram, cross, norm)
        r2 = np.where(norm > 1e-12, 1 - error / norm.clip(min=1e-12), 1.0)
        return np.column_stack([weights, r2.clip(min=0)])

    def weights(self, moments: tuple[Array, Array]) -> Array:
        everything = np.ones((1, len(self.gram)))
        weights: Array = self.solve(moments, everything)[0, :-1]
        return weights

    def flatness(self, moments: tuple[Array, Array]) -> Callable[[Array], Array]:
        """A statistic of the sequences that is above 0 if the best blend is too flat for a predictor."""
        weights, (cross, norm) = self.weights(moments), moments
        by_sequence = np.column_stack([self.gram @ weights @ weights, cross @ weights, norm])

        def statistic(counts: Array) -> Array:
            size, overlap, total = (counts @ by_sequence).T
            stretch = np.where(size > 1e-12, overlap / size.clip(min=1e-12), 1)
            gain = (stretch - 1) ** 2 * size / (total - 2 * overlap + size).clip(min=1e-12)
            margin: Array = np.minimum(stretch - _LEAST_STRETCH, gain - _STRETCH_GAIN)
            return margin

        return statistic

    def _flat(self, predicted: Tensor, rows: Tensor | slice = _ALL) -> Tensor:
        points = self.data.output.coordinates(predicted.float(), self.space, self.epsilon)
        return (points * self.data.counted_on_device[rows][..., None]).flatten(1)
