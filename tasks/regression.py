"""A mixture of linear regression tasks, with its two estimators."""

from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Real
from typing import ClassVar, Self

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from mixlens.errors import MixlensError, require_choice, require_integer
from mixlens.seeds import stream
from mixlens.signatures import Count, NonNegative, Positive
from mixlens.tasks.mixture import BuiltInMixture
from mixlens.tasks.output import Gaussian
from mixlens.tasks.sampling import (
    MIN_LOG_WEIGHT,
    as_array,
    checking,
    in_chunks,
    moved,
    require_positive,
    standard_normal,
)
from mixlens.tasks.statistics import Contexts, Features, Statistic
from mixlens.tasks.task import Batch, Predictor, require_size

Tokens = Float[Tensor, "batch pos 1+dimension"]
Inputs = Float[Tensor, "batch pair dimension"]
Labels = Float[Tensor, "batch pair"]
Pool = Float[Tensor, "task dimension"]

SUFFICIENT = "XtX and XtY"
# Below this, rounding shows in ridge's predictions from fewer pairs than dimensions.
_LEAST_VARIANCE = 1e-10


class RegressionMixture(BuiltInMixture):
    """Pairs x ~ N(0, I) and y = w·x + N(0, σ²), with w one of `n_tasks` draws from N(0, I).

    The tokens are real, `[batch, 2 · n_pairs, dimension + 1]`: x is written `(0, x)` and y is
    written `(y, 0, …)`. A predictor returns `[batch, pos, 1]`, and is read at each x. A batch's
    `truth` is w·x, and each OOD sequence has a fresh w.

    Args:
        n_tasks: the number of weight vectors, 64 by default. With one seed, a larger mixture
            extends a smaller one.
        dimension: the length of x and of w, 4 by default.
        n_pairs: the number of pairs in a sequence.
        noise_variance: σ², at least 1e-10.
        seed: the random seed of the weights.
        weights: `[task, dimension]`, your own in place of random ones. Ridge and the OOD data
            still assume N(0, I).

    Attributes:
        weights: `[task, dimension]`.

    Example:
        >>> task = ml.RegressionMixture(weights=[[1.0], [-1.0]], noise_variance=1.0)
        >>> prompt = task.prompt(x=[[1.0], [2.0]], y=[1.0])
        >>> {name: round(f(prompt)[0, -1].item(), 2) for name, f in task.mechanisms().items()}
        {'dMMSE': 1.52, 'ridge': 1.0}
    """

    kind = "regression"
    stored = ("weights", "n_pairs", "noise_variance")
    component_noun = "task"
    about = (
        "Each sequence is pairs (x, y) with y = w·x plus noise, for one of a fixed pool of weight "
        "vectors w. The model isn't told which, and predicts each y. It can recognise a w that it "
        "has memorised, or fit one to the prompt."
    )
    papers = (
        "Raventós et al. 2023 (arXiv 2306.15063)",
        "Carroll et al. 2025 (arXiv 2501.17745)",
    )
    terms: ClassVar = {"n_tasks": "the number of weight vectors in the training pool."}
    roles: ClassVar = {
        "retrieval": "dMMSE",
        "generalist": "ridge",
        "diversity": "n_tasks",
        "threshold_paper": "Raventós et al. 2023",
        "transience_paper": "Carroll et al. 2025",
    }
    sufficient_statistic = SUFFICIENT
    d_vocab_out = 1
    scored_tokens = (0,)

    def __init__(
        self,
        n_tasks: Count | None = None,
        dimension: Count | None = None,
        n_pairs: Count = 12,
        noise_variance: Positive = 0.25,
        seed: NonNegative = 0,
        *,
        weights: ArrayLike | None = None,
    ) -> None:
        sizes = {"n_tasks": n_tasks, "dimension": dimension}
        for name, size in sizes.items():
            require_integer(name, 1 if size is None else size, 1)
        require_integer("n_pairs", n_pairs, 1)
        if isinstance(noise_variance, Real) and noise_variance < _LEAST_VARIANCE:
            raise MixlensError(
                f"noise_variance must be at least {_LEAST_VARIANCE:g}, not {noise_variance!r}: for "
                "regression without noise use 1e-6, at which ridge is least squares"
            )
        require_positive("noise_variance", noise_variance)
        if weights is None:
            shape = int(n_tasks or 64), int(dimension or 4)
            require_size("n_tasks × dimension (eight times over)", 8 * shape[0] * shape[1])
            weights = stream(seed, "weights").standard_normal(shape)
        array = as_array("weights", weights)
        if array.ndim != 2 or not array.size or not np.isfinite(array).all():
            raise MixlensError("weights must be finite numbers, of shape [task, dimension]")
        for (name, size), actual in zip(sizes.items(), array.shape, strict=True):
            if size not in (None, actual):
                raise MixlensError(f"{name} is {size}, but the weights have {actual}: leave it out")
        self.weights, (self.n_tasks, self.dimension) = torch.tensor(array), array.shape
        self.n_pairs, self.noise_variance = int(n_pairs), float(noise_variance)
        require_size("n_pairs × dimension² (twice over)", 2 * self.n_pairs * self.dimension**2)
        self.output = Gaussian(self.noise_variance)
        self.d_vocab, self.length = self.dimension + 1, 2 * self.n_pairs
        self.prior = torch.full((self.n_tasks,), 1 / self.n_tasks, dtype=torch.float64)

    def __repr__(self) -> str:
        sizes = f"n_tasks={self.n_tasks}, dimension={self.dimension}, n_pairs={self.n_pairs}"
        return f"RegressionMixture({sizes}, noise_variance={self.noise_variance:g})"

    def prompt(self, x: ArrayLike, y: ArrayLike) -> Tokens:
        """Your own pairs as the tokens that a predictor reads.

        Args:
            x: `[pair, dimension]`, or `[batch, pair, dimension]`.
            y: `[pair]` or `[batch, pair]`. Without its last entry, the prompt ends with an x.

        Returns:
            `[batch, pos, dimension + 1]`.
        """
        xs, ys = torch.tensor(as_array("x", x)).float(), torch.tensor(as_array("y", y)).float()
        given = f"x has shape {list(xs.shape)} and y {list(ys.shape)}"
        xs, ys = (xs[None], ys[None]) if xs.ndim == 2 else (xs, ys)
        fitting = xs.ndim == 3 and xs.shape[2] == self.dimension and xs.numel()
        if not fitting or ys.shape not in (xs.shape[:2], (len(xs), xs.shape[1] - 1)):
            raise MixlensError(
                f"{given}: give x as [pair, {self.dimension}], and a y for each x or for all but "
                "the last"
            )
        if not (xs.isfinite().all() and ys.isfinite().all()):
            raise MixlensError("x and y must be finite: to end with an x, leave out its y")
        tokens = interleaved(xs, F.pad(ys, (0, xs.shape[1] - ys.shape[1])))
        return tokens[:, : xs.shape[1] + ys.shape[1]]

    @property
    def n_uniforms(self) -> int:
        """How many uniform numbers `sample_from` takes for one sequence."""
        return 2 + self.n_pairs * self.d_vocab

    def sample_from(self, uniforms: Float[Tensor, "batch uniform"]) -> Batch:
        """Training sequences as a function of random numbers, on their device.

        Args:
            uniforms: `[batch, n_uniforms]`, independent and uniform in [0, 1).
        """
        # One number has 24 bits, which can't choose evenly among a million tasks.
        choice = uniforms[:, 0].double() + uniforms[:, 1].double() * 2.0**-24
        task = (choice * self.n_tasks).long().clamp(max=self.n_tasks - 1)
        normals = standard_normal(uniforms[:, 2:]).unflatten(1, (self.n_pairs, -1))
        return self._batch_of(moved(self.weights, uniforms.device)[task], normals, task)

    def with_fresh_components(self, *, seed: int = 0) -> Self:
        """The same task with as many other weights, each from N(0, I).

        Args:
            seed: the random seed.
        """
        weights = stream(seed, "placebo").standard_normal(tuple(self.weights.shape))
        return self._replace(weights=weights)

    def mechanisms(self) -> dict[str, Predictor]:
        """The two candidate algorithms, by name.

        "dMMSE" averages the training weights, each weighted by the likelihood of the earlier pairs.
        "ridge" knows none of them, and predicts x · (XᵀX + σ²I)⁻¹ Xᵀy.
        """
        return {"dMMSE": self.bayes, "ridge": Ridge(self.dimension, self.noise_variance)}

    def statistics(self) -> dict[str, Statistic]:
        """What `statistics_used` tries: "token" (the current x), "XtY", and "XtX and XtY"."""
        return regression_statistics(self.weights, self.noise_variance)

    def reordered(self, tokens: Tokens, ends: Int[Tensor, "batch"], *, seed: int = 0) -> Tokens:
        """Prompts drawn uniformly from those with the same XᵀX, Xᵀy and yᵀy.

        The earlier pairs are mixed by a random orthogonal matrix, which keeps their likelihood
        under every w.

        Args:
            tokens: the prompts, as in `batch.tokens`.
            ends: `[batch]`, the position in each prompt from whose pair on nothing changes.
            seed: the random seed.
        """
        x, y = pairs_of(tokens, self.dimension)
        pairs, rng = torch.cat([x, y[..., None]], dim=-1), stream(seed, "reordered")
        for own, count in zip(pairs, (ends // 2).tolist(), strict=True):
            q, r = torch.linalg.qr(torch.from_numpy(rng.standard_normal((count, count))))
            own[:count] = (q * r.diagonal().sign()).to(own) @ own[:count]
        return interleaved(pairs[..., :-1], pairs[..., -1])[:, : tokens.shape[1]]

    def counterfactuals(self, batch: Batch, kind: str = "component", *, seed: int = 0) -> Batch:
        """For each prompt, another with the same x's. `ml.counterfactuals` calls this.

        Args:
            batch: the prompts, as from `sample`.
            kind: "component" takes the y's from another training task, with the same noise.
                "shuffled" permutes the y's before the last x, which parts them from their x's.
            seed: the random seed.

        Returns:
            A `Batch` of the same shape and mask, without targets, components or truth.
        """
        require_choice("the kind of counterfactual", kind, ["component", "shuffled"])
        (x, y), rng = pairs_of(batch.tokens, self.dimension), stream(seed, "counterfactuals")
        if kind == "shuffled":
            for own, count in zip(y, ((batch.mask.sum(dim=1) - 1) // 2).tolist(), strict=True):
                own[:count] = own[rng.permutation(count)]
        elif batch.component is None or batch.truth is None:
            raise MixlensError("plain tokens have no known weights: give a task, or your own pairs")
        else:
            inside = batch.component >= 0
            if self.n_tasks == 1 and inside.any():
                raise MixlensError('this task has no other component: use "shuffled"')
            shift = torch.from_numpy(rng.integers(1, self.n_tasks + (~inside).numpy()))
            other = self.weights[(batch.component + shift) % self.n_tasks].to(x)
            y = y - batch.truth[:, ::2, 0] + (x * other[:, None]).sum(dim=-1)
        tokens = interleaved(x, y)[:, : batch.tokens.shape[1]]
        targets = torch.full_like(batch.targets, torch.nan)
        return replace(batch, tokens=tokens, targets=targets, component=None, truth=None)

    def component_log_probs(self, tokens: Tokens) -> Float[Tensor, "batch pos task 1"]:
        # The output is Gaussian, so a prediction is a mean: w·x at each x, and 0 at each y.
        x, _ = pairs_of(tokens, self.dimension)
        require_size("each task's predictions", 4 * tokens.shape[:2].numel() * self.n_tasks)
        return at_each_x(x @ self.weights.to(x).T)[:, : tokens.shape[1]]

    def log_likelihoods(self, tokens: Tokens) -> Float[Tensor, "batch pos task"]:
        # −Σ(y − w·x)² / 2σ². The positions of the x's add nothing, since both an x's first entry
        # and the prediction before it are 0.
        predicted = F.pad(self.component_log_probs(tokens)[:, :-1, :, 0], (0, 0, 1, 0))
        errors = (tokens[..., :1] - predicted).double().square()
        return errors.cumsum(dim=1) / (-2 * self.noise_variance)

    def _make_bayes(self, temperature: float) -> Predictor:
        return DiscreteMMSE(self.weights, temperature * self.noise_variance)

    def _draw_components(self, n: int, rng: np.random.Generator) -> NDArray[np.int64]:
        return rng.integers(self.n_tasks, size=n)  # needs no pass over millions of equal priors

    def _draw_sequences(self, component: NDArray[np.int64], rng: np.random.Generator) -> Batch:
        return self._draw_from(self.weights[component], rng)

    def _draw_ood(self, n: int, rng: np.random.Generator) -> Batch:
        return self._draw_from(torch.from_numpy(rng.standard_normal((n, self.dimension))), rng)

    def _draw_from(
        self, weights: Float[Tensor, "batch dimension"], rng: np.random.Generator
    ) -> Batch:
        normals = rng.standard_normal((len(weights), self.n_pairs, self.d_vocab), np.float32)
        return self._batch_of(weights, torch.from_numpy(normals))

    def _batch_of(
        self,
        weights: Float[Tensor, "batch dimension"],
        normals: Float[Tensor, "batch pair 1+dimension"],
        component: Int[Tensor, "batch"] | None = None,
    ) -> Batch:
        noise, x = normals[..., 0], normals[..., 1:]
        truth = (x * weights.float()[:, None]).sum(dim=-1)
        y = truth + self.noise_variance**0.5 * noise
        tokens, targets = interleaved(x, y), at_each_x(y, torch.nan)
        return self._make_batch(tokens, targets, component=component, truth=at_each_x(truth))


def interleaved(x: Inputs, y: Labels) -> Tokens:
    """x₁, y₁, x₂, y₂, …, where x is written (0, x) and y is written (y, 0, …)."""
    return torch.stack([F.pad(x, (1, 0)), F.pad(y[..., None], (0, x.shape[-1]))], 2).flatten(1, 2)


def in_layout(tokens: Tokens) -> bool:
    """Whether the entries that `interleaved` leaves at 0 are 0."""
    return not (tokens[:, ::2, 0].any() or tokens[:, 1::2, 1:].any())


def pairs_of(tokens: Tokens, dimension: int) -> tuple[Inputs, Labels]:
    """The inverse of `interleaved`. If a prompt ends with an x, its y is 0."""
    tokens = torch.as_tensor(tokens)
    if not tokens.is_floating_point() or tokens.ndim != 3 or tokens.shape[-1] != dimension + 1:
        raise MixlensError(
            f"this regression's tokens are real, of shape [batch, pos, {dimension + 1}], not "
            f"{tokens.dtype} of shape {list(tokens.shape)}: write them with task.prompt(x, y)"
        )
    if checking() and not in_layout(tokens):
        raise MixlensError(
            "these tokens don't alternate (0, x) and (y, 0, …), starting with an x: write them with "
            "task.prompt(x, y), and give a model with another layout a function that converts them"
        )
    tokens = tokens.to(torch.promote_types(tokens.dtype, torch.float32))
    return tokens[:, ::2, 1:], F.pad(tokens[:, 1::2, 0], (0, tokens.shape[1] % 2))


def at_each_x(values: Float[Tensor, "batch pair ..."], fill: float = 0.0) -> Tensor:
    """`[batch, 2 · pair, ..., 1]`, with `fill` at each y."""
    return torch.stack([values, torch.full_like(values, fill)], dim=2).flatten(1, 2)[..., None]


def _sum_of_earlier(terms: Float[Tensor, "batch pair ..."]) -> Float[Tensor, "batch pair ..."]:
    return torch.cat([torch.zeros_like(terms[:, :1]), terms[:, :-1]], dim=1).cumsum_(dim=1)


def gram(x: Inputs) -> Float[Tensor, "batch pair dimension dimension"]:
    """XᵀX of the pairs before each."""
    return _sum_of_earlier(x[..., :, None] * x[..., None, :])


def moment(x: Inputs, y: Labels) -> Float[Tensor, "batch pair dimension"]:
    """Xᵀy of the pairs before each."""
    return _sum_of_earlier(x * y[..., None])


@dataclass(frozen=True)
class Ridge:
    """x · (XᵀX + λI)⁻¹ Xᵀy. With λ = σ² it is the posterior mean for w drawn from N(0, I)."""

    dimension: int
    penalty: float
    causal: ClassVar[bool] = True

    def __call__(self, tokens: Tokens) -> Float[Tensor, "batch pos 1"]:
        x, y = pairs_of(tokens, self.dimension)
        means = in_chunks(self._predict, 2 * x.shape[1] * self.dimension**2, x, y)
        return at_each_x(means)[:, : tokens.shape[1]]

    def _predict(self, x: Inputs, y: Labels) -> Labels:
        # With few pairs and little noise the matrix is nearly singular, so use double precision.
        x, y, dtype = x.double(), y.double(), x.dtype
        matrix = gram(x)
        matrix.diagonal(dim1=-2, dim2=-1).add_(self.penalty)
        estimate: Tensor = torch.linalg.solve_ex(matrix, moment(x, y)[..., None]).result[..., 0]
        return (x * estimate).sum(dim=-1).to(dtype)


@dataclass(frozen=True, eq=False)
class DiscreteMMSE:
    """x · Σᵢ qᵢwᵢ with qᵢ ∝ exp(−Σₜ(yₜ − wᵢ·xₜ)² / 2σ²): the posterior mean over the pool."""

    weights: Float[Tensor, "task dimension"] = field(repr=False)
    variance: float
    causal: ClassVar[bool] = True

    def __call__(self, tokens: Tokens) -> Float[Tensor, "batch pos 1"]:
        x, y = pairs_of(tokens, self.weights.shape[1])
        means = in_chunks(self._predict, 8 * x.shape[1] * len(self.weights), x, y)
        return at_each_x(means)[:, : tokens.shape[1]]

    def _predict(self, x: Inputs, y: Labels) -> Labels:
        means = x @ moved(self.weights, x.device).to(x.dtype).T
        errors = _sum_of_earlier((means - y[..., None]).square_())
        logits = errors.sub_(errors.amin(dim=-1, keepdim=True)).div_(-2 * self.variance)
        shares = logits.clamp_(min=MIN_LOG_WEIGHT).exp_()
        return (shares * means).sum(dim=-1) / shares.sum(dim=-1)


def regression_statistics(pool: Pool, variance: float) -> dict[str, Statistic]:
    """The smallest first. Every task calls its smallest statistic "token"."""
    return {
        "token": Statistic(_current_x, "no more than the current x and the position", ()),
        "XtY": Statistic(partial(_moment, pool.float()), "Xᵀy, the sum of y·x over earlier pairs"),
        SUFFICIENT: Statistic(
            partial(_both, pool, variance), "XᵀX and Xᵀy of the earlier pairs", ("XtY",)
        ),
    }


def _x(contexts: Contexts) -> Float[Tensor, "point dimension"]:
    return contexts.tokens[contexts.rows, contexts.positions, 1:].float()


def _current_x(contexts: Contexts) -> Features:
    place, x = contexts.positions[:, None].float(), _x(contexts)
    return Features(torch.cat([place / contexts.longest, place.log1p(), x], dim=1), x.split(1, 1))


def _moment(pool: Pool, contexts: Contexts) -> Features:
    """The guesses are steps of gradient descent, and retrieval that takes XᵀX for its mean, tI."""
    dimension, pair = pool.shape[1], contexts.positions // 2
    sums = moment(*pairs_of(contexts.tokens, dimension))[contexts.rows, pair].float()
    x, count = _x(contexts), pair[:, None].float()

    def retrieved(variance: float, sums: Tensor, count: Tensor) -> Tensor:
        logits = sums @ pool.T - count * pool.square().sum(dim=1) / 2
        return (logits / variance).softmax(dim=1) @ pool

    estimates = [sums, sums / (count + 1), sums / (count + dimension + 1)] + [
        in_chunks(partial(retrieved, scale * dimension), len(pool), sums, count)
        for scale in (0.25, 1, 4)
    ]
    return Features(estimates[2], [(x * w).sum(dim=1, keepdim=True) for w in estimates])


def _both(pool: Pool, variance: float, contexts: Contexts) -> Features:
    """The guesses are the two mechanisms, each for several levels of noise."""
    dimension, pair = pool.shape[1], contexts.positions // 2
    matrices = gram(pairs_of(contexts.tokens, dimension)[0])[contexts.rows, pair].float()
    upper = torch.ones(dimension, dimension, dtype=torch.bool).triu()
    guesses = [
        mechanism(contexts.tokens)[contexts.rows, contexts.positions].float()
        for scale in (1, 2, 4, 16)
        for mechanism in (Ridge(dimension, scale * variance), DiscreteMMSE(pool, scale * variance))
    ]
    return Features(matrices[:, upper] / (pair[:, None] + 1), guesses)
