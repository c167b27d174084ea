"""Regressions of a model's predictions on one statistic of the context.

`Regression` is ridge regression, factorised once to fit any model. `Screen` is a cheap version for
choosing a window or a lag. `fit_network` and `fit_atoms` are slower, for where ridge falls short.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mixlens.interp.analyses.prior_fit import BATCH, Descent, Evidence
from mixlens.tasks.sampling import in_chunks
from mixlens.tasks.statistics import Features

Target = Float[Tensor, "point scored"]
"""Probabilities less the uniform distribution's, or what a fit has left of them."""

MAX_FEATURES = 512
_PROJECTED = 256
_SHARED_UNITS = 16
_UNITS = 96
_HIDDEN, _LEARNING_RATE = 64, 6e-3
_ATOMS = 128
# Squares are summed over this many points at a time, which stay in the cache.
_ROWS = 512
_PENALTIES = torch.tensor([1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0, torch.inf])


@dataclass(frozen=True, eq=False)
class Split:
    """The points are in three runs of whole sequences: fitted, for choosing settings, held out."""

    last: Int[Tensor, "point"]
    fitted: slice
    tuning: slice
    held_out: slice

    @cached_property
    def by_last_symbol(self) -> list[tuple[Int[Tensor, "member"], int, int]]:
        """For each last symbol its points, and where among them the first two runs end."""
        groups = [(self.last == symbol).nonzero()[:, 0] for symbol in self.last.unique()]
        ends = self.fitted.stop, self.tuning.stop
        return [(g, int((g < ends[0]).sum()), int((g < ends[1]).sum())) for g in groups]


def standardised(*parts: Float[Tensor, "point feature"]) -> Float[Tensor, "point varying"]:
    """The parts' columns side by side, with mean 0 and variance 1. Constant ones are left out."""
    values = torch.cat(parts, dim=1)
    largest = values.amax(dim=0).maximum(-values.amin(dim=0))
    values -= values.mean(dim=0)
    squares = torch.stack([some.square().sum(dim=0) for some in values.split(_ROWS)]).sum(dim=0)
    spread = (squares / len(values)).sqrt()
    varying: Bool[Tensor, "feature"] = spread > 1e-5 * largest
    values /= spread
    return values if varying.all() else values[:, varying]


def inputs_of(features: Features, generator: torch.Generator) -> Float[Tensor, "point feature"]:
    """Values and guesses side by side, standardised, and projected at random if they are many."""
    inputs = standardised(features.values, *features.guesses)
    if (width := inputs.shape[1]) > MAX_FEATURES + _PROJECTED // 2:
        return inputs @ torch.randn(width, _PROJECTED, generator=generator) / math.sqrt(width)
    return inputs


def _random_units(width: int, units: int, generator: torch.Generator) -> Callable[[Tensor], Tensor]:
    """A hidden layer with random weights, for inputs of this width."""
    weights = torch.randn(width, units, generator=generator) * (1.5 / max(1, width) ** 0.5)
    biases = torch.randn(units, generator=generator)
    return lambda inputs: F.gelu(F.linear(inputs, weights.T, biases))


def _shared_design(
    features: Features, generator: torch.Generator, real: bool
) -> Float[Tensor, "point scored feature"]:
    """The guesses for each symbol, and random nonlinear functions of them and of the position."""
    k, n = features.guesses[0].shape[1], len(features.guesses)
    if real:
        sizes = torch.stack([guess.square().mean() for guess in features.guesses])
        centre, scale = 0.0, 1 / sizes.sqrt().clamp(min=1e-30)
    else:
        centre, scale = 1 / k, torch.tensor(k**0.5)
    place = standardised(features.values[:, :2])[:, None].expand(-1, k, -1) / 3
    units = _random_units(n + place.shape[-1], _SHARED_UNITS, generator)

    def design(place: Tensor, *guesses: Tensor) -> Tensor:
        scaled = (torch.stack(guesses, dim=-1) - centre) * scale
        own = torch.cat([scaled, units(torch.cat([scaled, place], dim=-1))], dim=-1)
        # Probabilities sum to 1, so what all symbols share says nothing.
        return own if real else own - own.mean(dim=1, keepdim=True)

    return in_chunks(design, 8 * k * (n + _SHARED_UNITS), place, *features.guesses)


class _Ridge:
    """Ridge regression on the first `n` rows, for any penalty.

    It factorises the products of the features, or of the rows if those are fewer.
    """

    def __init__(self, design: Float[Tensor, "row feature"], n: int) -> None:
        self.design, self._fitted, self._wide = design, design[:n], 0 < n < design.shape[1]
        tall = self._fitted.T if self._wide else self._fitted
        spectrum, basis = torch.linalg.eigh((tall.T @ tall).double() / max(n, 1))
        self._spectrum, self._basis = spectrum.clamp(min=0).float(), basis.float()

    def weights(self, target: Tensor, penalties: Tensor) -> Float[Tensor, "penalty feature out"]:
        n = len(self._fitted)
        moments = target[:n].T if self._wide else target[:n].T @ self._fitted
        shrunk = moments @ self._basis / max(n, 1) / (self._spectrum + penalties[:, None])[:, None]
        solved: Tensor = shrunk @ self._basis.T
        return (solved @ self._fitted if self._wide else solved).mT


class Regression:
    """Two ridge regressions, the second on what the first leaves.

    The first treats all output symbols alike: it maps the guesses for a symbol to its probability,
    so it needs few sequences, and holds every blend of the guesses. The second is separate for each
    last symbol, on all features and on random nonlinear functions of them.
    """

    def __init__(
        self, features: Features, split: Split, generator: torch.Generator, real: bool = False
    ) -> None:
        self._split = split
        shared = _shared_design(features, generator, real)
        self._shared = _Ridge(shared.flatten(0, 1), split.fitted.stop * shared.shape[1])
        inputs = inputs_of(features, generator)
        units = _random_units(inputs.shape[1], min(_UNITS, 8 * inputs.shape[1]), generator)
        self._blocks = []
        for points, n, _ in split.by_last_symbol:
            own = inputs.index_select(0, points)
            design = torch.cat([torch.full((len(own), 1), 3.0), own, units(own)], dim=1)
            self._blocks.append(_Ridge(design, n))

    @property
    def size(self) -> int:
        """How many numbers it holds."""
        return sum(ridge.design.numel() for ridge in (self._shared, *self._blocks))

    def __call__(self, target: Target) -> Target:
        weights = self._shared.weights(target.reshape(-1, 1), torch.tensor([1e-5]))[0, :, 0]
        fit = (self._shared.design @ weights).view(target.shape)
        errors, candidates = torch.zeros(len(_PENALTIES)), []
        blocks = list(zip(self._blocks, self._split.by_last_symbol, strict=True))
        for ridge, (points, n, stop) in blocks:
            left = target[points[:stop]] - fit[points[:stop]]
            candidates.append(each := ridge.weights(left, _PENALTIES))
            tuned = (ridge.design[n:stop] @ each.transpose(0, 1).flatten(1)).unflatten(
                1, (len(each), -1)
            )
            errors += (tuned - left[n:, None]).square().sum(dim=(0, 2))
        for (ridge, (points, _, _)), each in zip(blocks, candidates, strict=True):
            fit[points] += ridge.design @ each[errors.argmin()]
        return fit


class Screen:
    """A linear fit on few points, cheap enough to compare many windows or lags."""

    def __init__(self, values: Float[Tensor, "point feature"], guesses: Tensor) -> None:
        self._values = _orthonormal(values)
        flat = guesses.flatten(1)
        rest = (flat - self._values @ (self._values.T @ flat)).view(guesses.shape)
        self._guesses = _orthonormal((rest - rest.mean(dim=1, keepdim=True)).flatten(0, 1))

    def error(self, target: Target) -> float:
        """The squared error to expect on new points, by generalised cross-validation."""
        explained = (target.T @ self._values).square().sum()
        explained += (target.flatten() @ self._guesses).square().sum()
        used = self._values.shape[1] + self._guesses.shape[1] / (target.shape[1] - 1)
        return float(target.square().sum() - explained) / max(1 - used / len(target), 1e-3) ** 2


def _orthonormal(columns: Float[Tensor, "row column"]) -> Float[Tensor, "row rank"]:
    spectrum, basis = torch.linalg.eigh((columns.T @ columns).double())
    kept = spectrum > 1e-5 * spectrum[-1].clamp(min=1e-3)
    return torch.matmul(columns, (basis[:, kept] / spectrum[kept].sqrt()).float())


def fit_network(
    inputs: Float[Tensor, "point feature"],
    start: Target,
    target: Target,
    split: Split,
    generator: torch.Generator,
    steps: int = 400,
) -> Target:
    """An MLP with two hidden layers, which corrects the fit `start`."""
    inputs = torch.cat([inputs, standardised(start), 2.0 * F.one_hot(split.last)], dim=1)
    sizes = [(_HIDDEN, inputs.shape[1]), (_HIDDEN, _HIDDEN)]
    first, second = (torch.randn(size, generator=generator) / size[1] ** 0.5 for size in sizes)
    out, biases = torch.zeros(target.shape[1], _HIDDEN), torch.zeros(2, _HIDDEN)
    scale = target.std()

    def model(points: Tensor) -> Target:
        hidden = F.linear(inputs[points], first, biases[0]).relu()
        hidden = F.linear(hidden, second, biases[1]).relu()
        return start[points] + scale * F.linear(hidden, out)

    parameters = [each.requires_grad_() for each in (first, second, out, biases)]
    optimiser = torch.optim.Adam(parameters, betas=(0.9, 0.99), fused=True)
    mean_square = target.square().mean()
    with torch.enable_grad():
        for step in range(steps):
            points = torch.randint(split.fitted.stop, (BATCH,), generator=generator)
            optimiser.param_groups[0]["lr"] = _LEARNING_RATE * min(1, 2 * (1 - step / steps))
            optimiser.zero_grad()
            (F.mse_loss(model(points), target[points]) / mean_square).backward()
            optimiser.step()
    with torch.no_grad():
        return torch.cat([model(points) for points in torch.arange(len(target)).split(4096)])


def fit_atoms(
    singles: Float[Tensor, "point symbol"],
    transitions: Float[Tensor, "point from to"] | None,
    target: Target,
    split: Split,
    generator: torch.Generator,
    steps: int = 800,
) -> Target:
    """Bayes over a mixture of first-order chains that are fitted, with a fitted temperature."""
    n, k = singles.shape[1], target.shape[1]
    known = torch.zeros(len(singles), n, k) if transitions is None else transitions[..., :k]
    # Symbols that are read but not scored become further states, which are never predicted.
    known, probabilities = (F.pad(x, (0, n - k)) for x in (known, target + 1 / k))
    counts = torch.cat([known, (singles - known.sum(dim=1))[:, None]], dim=1)
    rows = split.last.clamp(max=n - 1)

    # Each atom starts as the statistic of one context, and as the prediction made there.
    seeds = torch.randint(split.fitted.stop, (_ATOMS,), generator=generator)
    atoms = known[seeds] + 1
    atoms[torch.arange(_ATOMS), rows[seeds]] = probabilities[seeds].clamp(min=0.01)
    atoms[..., k:] = 1e-6
    atoms, states = atoms.permute(1, 2, 0), (singles[seeds] + 1).T

    fitted = torch.randperm(split.fitted.stop, generator=generator)
    evidence: Evidence = "unigram" if transitions is None else "transitions"
    descent = Descent(evidence, atoms, counts[fitted], rows[fitted], probabilities[fitted], states)
    descent.log_temperature.fill_(1.0)  # A soft posterior at first lets every atom learn.
    descent.run(steps, steps)
    return descent.prior().predict(counts, rows)[:, :k] - 1 / k
