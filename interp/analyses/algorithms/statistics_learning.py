"""Regressors that learn their features, for functions that are too sharp for ridge regression."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from mixlens.interp.analyses.algorithms.statistics_regression import Split, Target, standardised

_BATCH = 256
_ATOMS = 128
_HIDDEN = 64
_Model = Callable[[Tensor | slice], Target]


def _trained(
    model: _Model,
    parameters: Sequence[Tensor],
    target: Target,
    split: Split,
    generator: torch.Generator,
    steps: int,
    rate: float,
) -> Target:
    """The model's fit at all points, after Adam with a rate that falls to zero."""
    optimiser = torch.optim.Adam(
        [p.requires_grad_() for p in parameters], rate, (0.9, 0.99), fused=True
    )
    scale = target.square().mean()
    with torch.enable_grad():
        for step in range(steps):
            points = torch.randint(split.fitted.stop, (_BATCH,), generator=generator)
            optimiser.param_groups[0]["lr"] = rate * min(1, 2 * (1 - step / steps))
            optimiser.zero_grad()
            (F.mse_loss(model(points), target[points]) / scale).backward()
            optimiser.step()
    with torch.no_grad():
        return torch.cat([model(points) for points in torch.arange(len(target)).split(4096)])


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

    def model(points: Tensor | slice) -> Target:
        hidden = F.linear(inputs[points], first, biases[0]).relu()
        hidden = F.linear(hidden, second, biases[1]).relu()
        return start[points] + scale * F.linear(hidden, out)

    return _trained(model, [first, second, out, biases], target, split, generator, steps, 6e-3)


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
    rest = singles - F.pad(known.sum(dim=1), (0, n - k))
    counts, last = torch.cat([known.flatten(1), rest], dim=1), split.last.clamp(max=n - 1)
    # Each atom starts as the statistic of one context, and as the prediction made there.
    seeds = torch.randint(split.fitted.stop, (_ATOMS,), generator=generator)
    rows = (known[seeds] + 1).log() if transitions is not None else torch.zeros(_ATOMS, n, k)
    rows[torch.arange(_ATOMS), last[seeds]] = (target[seeds] + 1 / k).clamp(min=0.01).log()
    rows, shares = rows.permute(1, 2, 0).contiguous(), (singles[seeds] + 1).log().T.contiguous()
    prior, sharpness = torch.zeros(_ATOMS), torch.tensor(-1.0)
    current = F.one_hot(last, n).float()[..., None]

    def model(points: Tensor | slice) -> Target:
        logs = rows.log_softmax(dim=1).flatten(0, 1)
        evidence = torch.cat([logs, shares.log_softmax(dim=0)]) * sharpness.exp()
        scores = torch.addmm(prior, counts[points], evidence)
        # The floor keeps the weights from becoming subnormal numbers, which are slow.
        weights = (scores - scores.detach().amax(dim=1, keepdim=True)).clamp(min=-30).softmax(dim=1)
        return ((weights @ logs.exp().T).view(-1, n, k) * current[points]).sum(dim=1) - 1 / k

    return _trained(model, [rows, shares, prior, sharpness], target, split, generator, steps, 0.06)
