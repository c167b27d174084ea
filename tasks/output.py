"""What a prediction is: a distribution over tokens, or the mean of a real-valued target."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import ClassVar

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mixlens.errors import MixlensError, require_choice

IGNORE = -100
"""The target of a position that no loss counts, where targets are tokens."""

# Posteriors are floored near 1e-26, and that floor must not make a divergence infinite.
_NEGLIGIBLE = 1e-20

Predictions = Float[Tensor, "*shape scored"]
"""A predictor's outputs after `Output.normalised`: log-probabilities, or means."""


class Output(ABC):
    """How a task's predictions are read, scored and blended. A task names it as its `output`.

    Attributes:
        real: whether targets are real numbers, and not tokens.
        null_name: the name of the prediction that knows nothing, which outputs of 0 make.
        spaces: those in which predictions blend. In the first, they blend as outputs do.
    """

    real: ClassVar[bool]
    null_name: ClassVar[str]
    spaces: ClassVar[tuple[str, ...]]

    @abstractmethod
    def normalised(
        self, outputs: Float[Tensor, "*shape out"], scored: Sequence[int] | None = None
    ) -> Predictions:
        """A predictor's `scored` outputs as predictions, after checking them."""

    @abstractmethod
    def has_target(self, targets: Tensor) -> Bool[Tensor, "*shape"]:
        """Which positions a loss counts."""

    @abstractmethod
    def loss(self, predicted: Predictions, targets: Tensor) -> Float[Tensor, "*shape"]:
        """The loss at positions that have a target. A token is given by its column."""

    @abstractmethod
    def training_loss(
        self,
        outputs: Float[Tensor, "run pos out"],
        wanted: Float[Tensor, "run pos of_task"],
        counted: Bool[Tensor, "run pos"],
    ) -> Float[Tensor, "run"]:
        """Each run's total loss, without waiting for the host.

        `wanted` holds probabilities or means, and 0 at the positions that aren't `counted`. A
        model may have logits past those of the task's tokens, and none of them is wanted.
        """

    @abstractmethod
    def divergence(self, p: Predictions, q: Predictions) -> Float[Tensor, "*shape"]:
        """KL(p ‖ q), in nats."""

    def divergence_from(self, p: Predictions) -> Callable[[Predictions], Float[Tensor, "*shape"]]:
        """`divergence` for many q that hold no NaN. Work that needs only p is done once."""
        return partial(self.divergence, p)

    @abstractmethod
    def expected(self, predicted: Predictions) -> Float[Tensor, "*shape scored"]:
        """The expectation of the target: probabilities, or means."""

    @abstractmethod
    def scaled(self, predicted: Predictions, factors: Tensor) -> Predictions:
        """The predictions of outputs that are `factors` times as large."""

    def null(self, like: Predictions) -> Predictions:
        """The prediction that knows nothing."""
        return self.scaled(torch.zeros_like(like), like.new_ones(()))

    def spaces_for(self, space: str) -> tuple[str, ...]:
        """What an option `space` names. Where there is only one space, every option names that."""
        if space == "both" or len(self.spaces) == 1:
            return self.spaces
        require_choice("space", space, self.spaces)
        return (space,)

    @abstractmethod
    def coordinates(self, predicted: Predictions, space: str, floor: float) -> Predictions:
        """Predictions as points in one of `spaces`, with the null at the origin."""

    @abstractmethod
    def blend(
        self,
        weights: Float[Tensor, "mechanism"],
        predicted: Float[Tensor, "mechanism *shape scored"],
        space: str,
        floor: float,
    ) -> Predictions:
        """The weighted mean of several predictions in one of `spaces`."""


@dataclass(frozen=True)
class Categorical(Output):
    """A predictor returns the logits of the next token. This is the output of a task that names none.

    The loss is the cross-entropy, and the null is the uniform distribution.

    Example:
        >>> ml.MarkovMixture().sample(2).output
        Categorical()
    """

    real = False
    null_name = "uniform"
    spaces = "logit", "probability"

    def normalised(self, outputs: Tensor, scored: Sequence[int] | None = None) -> Predictions:
        if scored is not None and max(scored) >= outputs.shape[-1]:
            raise MixlensError(
                f"the task scores token {max(scored)}, but the predictor has only "
                f"{outputs.shape[-1]} logits: is this the task that it was trained on?"
            )
        if scored is not None and list(scored) != list(range(outputs.shape[-1])):
            outputs = outputs[..., torch.tensor(scored)]
        # torch reduces slowly over a last axis that is shorter than a vector register.
        axis = 0 if outputs.shape[-1] < 16 else -1
        log_probs = outputs.movedim(-1, axis).log_softmax(dim=axis).movedim(axis, -1).contiguous()
        if log_probs[..., 0].isnan().any():  # the softmax spreads a NaN over all tokens
            raise MixlensError("the predictor's logits hold NaN or +inf, or rule out every token")
        return log_probs

    def has_target(self, targets: Tensor) -> Tensor:
        return targets != IGNORE

    def loss(self, predicted: Predictions, targets: Tensor) -> Tensor:
        return -predicted.gather(-1, targets[..., None])[..., 0]

    def training_loss(self, outputs: Tensor, wanted: Tensor, counted: Tensor) -> Tensor:
        if outputs.shape[-1] > wanted.shape[-1]:
            log_probs = outputs[..., : wanted.shape[-1]] - outputs.logsumexp(dim=2, keepdim=True)
        elif outputs.device.type == "cpu" and not torch.compiler.is_compiling():
            # A CPU reduces slowly over a short last axis, unless the code is compiled.
            log_probs = outputs.mT.log_softmax(dim=1).mT
        else:
            log_probs = outputs.log_softmax(dim=2)
        return -(log_probs * wanted).sum(dim=(1, 2))

    def divergence(self, p: Predictions, q: Predictions) -> Tensor:
        weights = p.exp()
        return torch.where(weights > _NEGLIGIBLE, weights * (p - q), 0).sum(dim=-1)

    def divergence_from(self, p: Predictions) -> Callable[[Predictions], Tensor]:
        weights = torch.threshold(p.exp(), _NEGLIGIBLE, 0)
        # A weight of 0 times an infinite difference is NaN, and counts as 0.
        return lambda q: (p - q).mul_(weights).nansum(dim=-1)

    def expected(self, predicted: Predictions) -> Tensor:
        return predicted.exp()

    def scaled(self, predicted: Predictions, factors: Tensor) -> Predictions:
        return (predicted * factors).log_softmax(dim=-1)

    def coordinates(self, predicted: Predictions, space: str, floor: float) -> Predictions:
        values = predicted.clamp(min=math.log(floor)) if space == "logit" else predicted.exp()
        # A product is several times as fast as a mean over a short last axis.
        return values - (values @ values.new_ones(values.shape[-1], 1)) / values.shape[-1]

    def blend(self, weights: Tensor, predicted: Tensor, space: str, floor: float) -> Predictions:
        if space == "logit":
            floored = predicted.clamp(min=math.log(floor))
            return torch.log_softmax(torch.tensordot(weights, floored, 1), -1)
        return torch.log(torch.tensordot(weights, predicted.exp(), 1))


@dataclass(frozen=True)
class Gaussian(Output):
    """A predictor returns the mean of a real-valued target, `[batch, pos, out]`.

    The loss is the squared error, summed over the outputs, and the null predicts 0. A prediction
    stands for a normal distribution with that mean, so the KL between two is their squared
    difference over twice the variance.

    Args:
        variance: that of the noise in a target. It sets the unit of every KL, and changes no loss
            and no weight. At 0.5 a KL equals the squared difference.

    Example:
        >>> ml.Gaussian(0.25).divergence(torch.tensor([1.0]), torch.tensor([3.0]))
        tensor(8.)
    """

    variance: float = 1.0

    real = True
    null_name = "zero"
    spaces = ("prediction",)

    def __post_init__(self) -> None:
        if not isinstance(self.variance, Real) or not 0 < float(self.variance) < math.inf:
            raise MixlensError(
                f"a Gaussian's variance must be above 0, not {self.variance!r}: for targets "
                "without noise use 0.5, at which a KL equals the squared difference"
            )

    def normalised(self, outputs: Tensor, scored: Sequence[int] | None = None) -> Predictions:
        # A wider output is most likely a token model's logits, whose first columns mean nothing.
        if scored is not None and len(scored) != outputs.shape[-1]:
            raise MixlensError(
                f"a real-valued target has the width {len(scored)}, but the predictor "
                f"returns {outputs.shape[-1]}: it must return [batch, pos, {len(scored)}], or the "
                "data must be a task or a Batch whose targets match its outputs"
            )
        if not outputs.isfinite().all():
            raise MixlensError("the predictor's outputs hold NaN or an infinity")
        return outputs

    def has_target(self, targets: Tensor) -> Tensor:
        return ~targets.isnan().any(dim=-1)

    def loss(self, predicted: Predictions, targets: Tensor) -> Tensor:
        return (predicted - targets).square().sum(dim=-1)

    def training_loss(self, outputs: Tensor, wanted: Tensor, counted: Tensor) -> Tensor:
        return (self.loss(outputs, wanted) * counted).sum(dim=1)

    def divergence(self, p: Predictions, q: Predictions) -> Tensor:
        return self.loss(p, q) / (2 * self.variance)

    def expected(self, predicted: Predictions) -> Tensor:
        return predicted

    def scaled(self, predicted: Predictions, factors: Tensor) -> Predictions:
        return predicted * factors

    def coordinates(self, predicted: Predictions, space: str, floor: float) -> Predictions:
        return predicted

    def blend(self, weights: Tensor, predicted: Tensor, space: str, floor: float) -> Predictions:
        return torch.einsum("m,m...->...", weights, predicted)


def is_real(task: object) -> bool:
    """Whether a task's tokens and targets are real vectors."""
    return isinstance(output_of(task), Gaussian)


def output_of(task: object) -> Output:
    """A task's optional attribute `output`."""
    output = getattr(task, "output", None)
    return output if isinstance(output, Output) else Categorical()
