"""The checks that every task must pass, built in or not."""

import numpy as np
import torch
from torch import Tensor

from mixlens.errors import MixlensError
from mixlens.seeds import stream
from mixlens.tasks.capabilities import DeviceSampled, inherits_another_sampler
from mixlens.tasks.task import Batch, Predictor, Task, require_task

# A correct task fails a test at this many standard errors about once in a million times.
_Z = 5.0


def check_task(task: Task, *, n_sequences: int = 1000, seed: int = 0) -> None:
    """Raise a `MixlensError` that names the first requirement that `task` fails.

    Batches have the stated shapes and repeat with their seed; the sampler agrees with the truth and
    with `task.bayes`; every mechanism is normalised over the scored tokens, never looks ahead, and
    treats each prompt by itself. If the task has `sample_from`, that must agree with `task.bayes`
    and with `sample`, and make each sequence from its own row of uniform numbers.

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
        actual, expected = (
            getattr(batch.truth, "shape", None),
            (*batch.mask.shape, task.d_vocab_out),
        )
        _require(actual == expected, f"{name} needs a truth of shape {expected}")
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
    shape, mask = batch.tokens.shape, batch.mask
    _require(len(shape) == 2 and shape[0] == n, f"{name}({n}) has tokens of shape {list(shape)}")
    _require(shape[1] <= task.length, f"{name} has {shape[1]} positions, past length")
    _require(batch.targets.shape == mask.shape == shape, f"{name} has unequal shapes")
    _require(batch.tokens.dtype == batch.targets.dtype == torch.long, f"{name} must give int64")
    _require(mask.dtype == torch.bool, f"the mask of {name} must be boolean")
    padded_on_the_right = mask[:, 0].all() and (mask[:, 1:] <= mask[:, :-1]).all()
    _require(padded_on_the_right, f"{name} must pad on the right")
    inside = (batch.tokens >= 0) & (batch.tokens < task.d_vocab)
    _require(inside.all(), f"{name} has a token outside d_vocab = {task.d_vocab}")


def _check_device_sampler(task: Task, sampler: DeviceSampled, usual: Batch, seed: int) -> None:
    n = len(usual)
    numbers = stream(seed, "uniforms").random((n, sampler.n_uniforms), dtype=np.float32)
    batch = sampler.sample_from(torch.tensor(numbers))
    _check_shapes(task, batch, n, "sample_from")
    _require(batch.tokens.shape[1] == task.length, "sample_from must pad to the task's length")
    part, again = batch[n // 2 :: 3], sampler.sample_from(torch.tensor(numbers[n // 2 :: 3]))
    same = all(getattr(part, x).equal(getattr(again, x)) for x in ("tokens", "targets", "mask"))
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
    summaries = {"lengths": batch.mask.sum(dim=1), "first tokens": batch.tokens[:, :1] == first}
    if batch.component is not None:
        summaries["components"] = batch.component[:, None] == first
    return summaries


def _check_calibration(
    task: Task, batch: Batch, log_probs: Tensor, name: str, sampler: str = "the sampler"
) -> None:
    """If targets follow p, then f(target) − E f has mean 0 and a known variance, for any f."""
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


def _check_mechanism(task: Task, batch: Batch, name: str, mechanism: Predictor) -> None:
    whole = mechanism(batch.tokens)
    expected = (*batch.tokens.shape, task.d_vocab_out)
    _require(whole.shape == expected, f"{name} gives the shape {list(whole.shape)}, not {expected}")
    totals = whole[batch.mask][:, list(task.scored_tokens)].exp().sum(dim=1)
    _require(((totals - 1).abs() < 1e-4).all(), f"{name} isn't normalised over scored_tokens")
    for row, length in enumerate(batch.mask.sum(dim=1).tolist()):
        end = 1 + row * (length - 1) // max(1, len(batch) - 1)
        alone = mechanism(batch.tokens[row : row + 1, :end])[0]
        same = torch.allclose(alone.exp(), whole[row, :end].exp(), atol=1e-4)
        _require(same, f"{name} looks ahead, or at other prompts")
