"""The checks that every task must pass, built in or not."""

import numpy as np
import torch
from torch import Tensor

from mixlens.errors import MixlensError
from mixlens.seeds import stream
from mixlens.tasks.capabilities import DeviceSampled, inherits_another_sampler
from mixlens.tasks.output import output_of
from mixlens.tasks.task import Batch, Predictor, Task, require_task

# A correct task fails a test at this many standard errors about once in a million times.
_Z = 5.0


def check_task(task: Task, *, n_sequences: int = 1000, seed: int = 0) -> None:
    """Raise a `MixlensError` that names the first requirement that `task` fails.

    Batches have the stated shapes and repeat with their seed; the sampler agrees with the truth and
    with `task.bayes`; every mechanism is normalised over the scored tokens, never looks ahead, and
    treats each prompt by itself. If the task has `sample_from`, that must agree with `task.bayes`
    and with `sample`, and make each sequence from its own row of uniform numbers.

    With real-valued targets, the errors of the truth and of `task.bayes` must be uncorrelated with
    the tokens so far and with their own predictions, and those of Bayes with every mechanism's.

    Args:
        task: the task to check.
        n_sequences: how many sequences to sample. More of them reveal a smaller disagreement.
        seed: the random seed of the samples.

    Example:
        >>> ml.testing.check_task(ml.CoinMixture(max_flips=8), n_sequences=200)
    """
    task = require_task(task)
    for name in ("sample", "sample_ood"):
        sample = getattr(task, name)
        batch = sample(n_sequences, seed=seed)
        _check_shapes(task, batch, n_sequences, name)
        expected = (*batch.mask.shape, task.d_vocab_out)
        has_truth = getattr(batch.truth, "shape", None) == expected
        _require(has_truth, f"{name} needs a truth of shape {expected}")
        again, other = sample(n_sequences, seed=seed), sample(n_sequences, seed=seed + 1)
        _require(torch.equal(batch.tokens, again.tokens), f"{name} differs under the same seed")
        _require(not torch.equal(batch.tokens, other.tokens), f"{name} ignores its seed")
        _check_calibration(task, batch, batch.truth, f"the truth of {name}")
    batch = task.sample(n_sequences, seed=seed)
    for name, mechanism in {"bayes": task.bayes, **task.mechanisms()}.items():
        _check_mechanism(task, batch[:16], name, mechanism)
    _check_calibration(task, batch, task.bayes(batch.tokens), "bayes")
    if isinstance(task, DeviceSampled) and not inherits_another_sampler(task):
        _check_device_sampler(task, task, batch, seed)


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise MixlensError(f"the task doesn't conform: {problem}")


def _check_shapes(task: Task, batch: Batch, n: int, name: str) -> None:
    _require(isinstance(batch, Batch), f"{name} must return a Batch")
    tokens, targets, mask = batch.tokens, batch.targets, batch.mask
    real, shape = tokens.is_floating_point() and tokens.ndim == 3, tokens.shape[:2]
    token_shape = (task.d_vocab,) if real else ()
    fits = len(shape) == 2 and tokens.shape == (n, shape[1], *token_shape)
    _require(fits, f"{name}({n}) has tokens of shape {list(tokens.shape)}")
    _require(shape[1] <= task.length, f"{name} has {shape[1]} positions, past length")
    if output_of(task).real:
        expected, outputs = (*shape, task.d_vocab_out), tuple(range(task.d_vocab_out))
        fits = targets.is_floating_point() and targets.shape == expected and mask.shape == shape
        _require(fits, f"{name} needs floating-point targets of shape {expected}")
        _require(tuple(task.scored_tokens) == outputs, f"scored_tokens must be {outputs}")
    else:
        _require(targets.ndim < 3, "real targets need the attribute output = ml.Gaussian(variance)")
        _require(targets.shape == mask.shape == shape, f"{name} has unequal shapes")
        _require(targets.dtype == torch.long, f"{name} must give int64")
    _require(real or tokens.dtype == torch.long, f"{name} must give int64")
    _require(mask.dtype == torch.bool, f"the mask of {name} must be boolean")
    padded_on_the_right = mask[:, 0].all() and (mask[:, 1:] <= mask[:, :-1]).all()
    _require(padded_on_the_right, f"{name} must pad on the right")
    _require(tokens.isfinite().all(), f"{name} has a token with NaN or an infinity")
    inside = (tokens >= 0) & (tokens < task.d_vocab) | real
    _require(inside.all(), f"{name} has a token outside d_vocab = {task.d_vocab}")


def _check_device_sampler(task: Task, sampler: DeviceSampled, usual: Batch, seed: int) -> None:
    n = len(usual)
    numbers = stream(seed, "uniforms").random((n, sampler.n_uniforms), dtype=np.float32)
    batch = sampler.sample_from(torch.tensor(numbers))
    _check_shapes(task, batch, n, "sample_from")
    _require(batch.tokens.shape[1] == task.length, "sample_from must pad to the task's length")
    part, again = batch[n // 2 :: 3], sampler.sample_from(torch.tensor(numbers[n // 2 :: 3]))
    pairs = ((getattr(part, x), getattr(again, x)) for x in ("tokens", "targets", "mask"))
    same = all(a.shape == b.shape and _close(a.double(), b.double()) for a, b in pairs)
    _require(same, "a sequence of sample_from depends on more than its own row of uniforms")
    _check_calibration(task, batch, task.bayes(batch.tokens), "bayes", "sample_from")
    # Bayes says nothing of the first token or the length, and little of the prior.
    ours, theirs = _summaries(batch), _summaries(usual)
    for name in sorted(ours.keys() & theirs.keys()):
        a, b = ours[name].double(), theirs[name].double()
        variance = n * (a.var(dim=0, correction=0) + b.var(dim=0, correction=0))
        agree = (a - b).sum(dim=0).abs() <= _Z * (variance + 1).sqrt()
        _require(agree.all(), f"sample_from and sample differ in their {name}")


def _summaries(batch: Batch) -> dict[str, Tensor]:
    first = torch.arange(32)
    start = batch.tokens[:, 0]
    start = torch.cat([start, start**2], dim=1) if start.ndim == 2 else start[:, None] == first
    summaries = {"lengths": batch.mask.sum(dim=1), "first tokens": start}
    if batch.component is not None:
        summaries["components"] = batch.component[:, None] == first
    return summaries


def _check_calibration(
    task: Task, batch: Batch, log_probs: Tensor, name: str, sampler: str = "the sampler"
) -> None:
    """If targets follow p, then f(target) − E f has mean 0 and a known variance, for any f."""
    if output_of(task).real:
        _check_means(task, batch, log_probs, name, sampler)
        return
    scored = torch.tensor(task.scored_tokens)
    counted = batch.mask & torch.isin(batch.targets, scored)
    logs = log_probs[counted][:, scored].double()
    p, drawn = logs.exp(), (batch.targets[counted][:, None] == scored).double()
    _require(((p.sum(dim=1) - 1).abs() < 1e-4).all(), f"{name} doesn't sum to 1 over scored_tokens")
    _require(((p * drawn).sum(dim=1) > 0).all(), f"a target was drawn that {name} rules out")
    for f in [logs.clamp(min=-30), *torch.eye(len(scored)).double()[:32, None]]:
        centred = f - (p * f).sum(dim=1, keepdim=True)
        error, variance = (drawn * centred).sum(), (p * centred.square()).sum()
        _require(error.abs() <= _Z * (variance + 1).sqrt(), f"{sampler} disagrees with {name}")


def _check_means(task: Task, batch: Batch, means: Tensor, name: str, sampler: str) -> None:
    """The error of a conditional mean is uncorrelated with all that it is conditioned on."""
    counted = batch.has_target[..., None]
    _require(counted.any(), f"{sampler} gives no position a target")
    _require(means[batch.mask].isfinite().all(), f"{name} holds NaN or an infinity")
    tokens = batch.tokens.reshape(*batch.mask.shape, -1)[..., :32]
    known = [torch.ones_like(means), means, tokens, tokens.cumsum(dim=1)]
    if name == "bayes":
        known += [mechanism(batch.tokens) - means for mechanism in task.mechanisms().values()]
    features = torch.cat(known, dim=-1).double().where(counted, 0).mT
    targets = batch.targets.double().where(counted, 0)
    by_sequence = features @ (targets - means).where(counted, 0)
    rounding = 1e-4 * (features.abs() @ targets.abs()).sum(dim=0)
    agree = by_sequence.sum(dim=0).abs() <= _Z * by_sequence.norm(dim=0) + rounding
    _require(agree.all(), f"{sampler} disagrees with {name}")


def _close(first: Tensor, second: Tensor) -> bool:
    return torch.allclose(first, second, atol=1e-4, equal_nan=True)


def _check_mechanism(task: Task, batch: Batch, name: str, mechanism: Predictor) -> None:
    whole = mechanism(batch.tokens)
    expected = (*batch.mask.shape, task.d_vocab_out)
    _require(whole.shape == expected, f"{name} gives the shape {list(whole.shape)}, not {expected}")
    if (output := output_of(task)).real:
        _require(whole[batch.mask].isfinite().all(), f"{name} holds NaN or an infinity")
    else:
        totals = whole[batch.mask][:, list(task.scored_tokens)].exp().sum(dim=1)
        _require(((totals - 1).abs() < 1e-4).all(), f"{name} isn't normalised over scored_tokens")
    values = output.expected(whole)
    tolerance = 1e-3 * float(values[batch.mask].abs().max()) if output.real else 1e-4
    for row, length in enumerate(batch.mask.sum(dim=1).tolist()):
        end = 1 + row * (length - 1) // max(1, len(batch) - 1)
        alone = mechanism(batch.tokens[row : row + 1, :end])[0]
        same = torch.allclose(output.expected(alone), values[row, :end], atol=tolerance)
        _require(same, f"{name} looks ahead, or at other prompts")
