"""What a predictor makes of flips from coins, and from a chain, that it wasn't trained on."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any

import numpy as np
import torch
import xarray as xr
from annotated_types import Ge
from jaxtyping import Float
from torch import Tensor

from mixlens.interp import bootstrap
from mixlens.interp.analyses.span import Candidates, squared_errors
from mixlens.interp.declaring import analysis
from mixlens.interp.decoding import decode
from mixlens.interp.inputs.options import DRAWS, N_SEQUENCES, Draws, Seed, Sequences, Share
from mixlens.interp.inputs.parts import Parts
from mixlens.interp.inputs.positions import select
from mixlens.interp.interventions.knockout import KnockoutOptions
from mixlens.interp.interventions.replacements import UnpairedAblation
from mixlens.interp.interventions.values import Ablated
from mixlens.interp.lengths import LENGTH, RESPONSE_LENGTHS, default_length
from mixlens.interp.lift import Analysis, Source, lift, task_or_default
from mixlens.interp.results import make_result, stack
from mixlens.interp.scoring import Lengths, as_lengths, final_probabilities, log_probs
from mixlens.seeds import derive_seed, stream
from mixlens.signatures import Count
from mixlens.tasks.capabilities import Flips, require_flips
from mixlens.tasks.storage import describe_task
from mixlens.tasks.task import Predictor, Task

FACES = ["tails", "heads"]


class _Curve:
    """Prompts of one length, the same number for each bias, and Bayes's response to them.

    Attributes:
        reference: for a knockout's means and donors. Its biases are uniform, whichever are asked
            for, or else a mean would carry the answer.
        units: for each prompt, its number among those of its bias.
    """

    def __init__(
        self, task: Flips, length: int, biases: np.ndarray, n: int, completion: int, seed: int
    ) -> None:
        self._task, self._biases, self._completion, self._seed = task, biases, completion, seed
        self.batch = task.prompts(n * len(biases), length, bias=np.tile(biases, n), seed=seed)
        self._candidates = Candidates.of(task, self.batch, length)
        size, own_seed = max(N_SEQUENCES, n), derive_seed(seed, "reference")
        uniform = stream(own_seed, "biases").random(size)
        self.reference = task.prompts(size, length + completion, bias=uniform, seed=own_seed)
        self.units = torch.arange(len(self.batch)) // len(biases)

    @cached_property
    def _bayes(self) -> Float[Tensor, "batch 2"]:
        return self._read(self._task.bayes)

    def _read(self, predictor: Predictor) -> Float[Tensor, "batch 2"]:
        if not self._completion:
            return final_probabilities(predictor, self.batch)
        flips = self._task.scored_tokens
        whole = decode(
            predictor,
            self.batch,
            max_new_tokens=self._completion,
            sample=True,
            allowed=flips,
            seed=self._seed,
        )
        chosen = select(slice(-self._completion - 1, -1), whole.mask)
        along = log_probs(predictor, replace(whole, scored_tokens=flips), chosen)[chosen].exp()
        return along.view(len(whole), self._completion, 2).mean(dim=1).double()

    def _by_bias(self, probabilities: Float[Tensor, "batch 2"]) -> np.ndarray:
        return probabilities[:, 1].view(-1, len(self._biases)).numpy()

    def __call__(self, ablated: Ablated) -> xr.Dataset:
        seen = [[self._read(draw) for draw in draws] for draws in ablated.repeats]
        best = squared_errors(self._candidates.tempered, seen[0]).mean(axis=0).argmin()
        heads = [np.stack([self._by_bias(draw) for draw in draws]) for draws in seen]
        bayes = self._by_bias(self._bayes)
        p_heads = ablated.mean([each.mean(axis=0) for each in heads])
        variables = _bounded(p_heads, len(bayes), 0).variables("p_heads", ["bias"])
        variables["bayes"] = "bias", bayes.mean(axis=0)
        variables["tempered"] = "bias", self._by_bias(self._candidates.tempered[:, best]).mean(0)
        variables["temperature"] = self._candidates.temperatures[best]
        low, high = (float(edge) for edge in self._task.biases.aminmax())
        inside = (self._biases >= low - 1e-9) & (self._biases <= high + 1e-9)
        regions = np.stack([inside, ~inside], axis=1)
        own = [abs(each - self._biases).mean(axis=0) for each in heads]
        theirs = abs(bayes - self._biases)
        sizes = np.tile(regions.sum(axis=0), (len(theirs), 1))

        def by_region(errors: list[np.ndarray], least: float) -> bootstrap.Estimate:
            mean = ablated.mean([each @ regions for each in errors], sizes)
            return _bounded(mean, len(bayes), least)

        variables |= by_region(own, 0).variables("error", ["region"])
        variables |= by_region([theirs], 0).variables("bayes_error", ["region"])
        gains = [theirs - each for each in own]
        variables |= by_region(gains, -1).variables("advantage", ["region"])
        return xr.Dataset(variables, {"bias": self._biases, "region": ["inside", "outside"]})


def _bounded(mean: bootstrap.Estimate, n: int, least: float) -> bootstrap.Estimate:
    """The interval of a mean of `n` values between `least` and 1.

    A response is often the same after most prompts and jumps after a few. A small sample may lack
    those, so its interval leaves room for the share of prompts that it can miss, at any value.
    """
    value, low, high = mean.mapped(lambda ends: ends.clip(least, 1))
    if n < bootstrap.MIN_SEQUENCES:
        unseen = 1 - (1 - bootstrap.LEVEL) ** (1 / n)
        low = np.minimum(low, value - unseen * (value - least))
        high = np.maximum(high, value + unseen * (1 - value))
    return bootstrap.Estimate(value, low, high)


@analysis()
def response_curve(
    model: Source,
    task: Task | None = None,
    *,
    length: Lengths | None = None,
    biases: Sequence[Share] | None = None,
    completion: Annotated[int, Ge(0)] = 0,
    knockouts: Parts | None = None,
    ablation: UnpairedAblation = "mean",
    draws: Draws = DRAWS,
    n_sequences: Sequences = 40,
    seed: Seed = 0,
) -> xr.Dataset:
    """P(heads) at the end of a prompt, against the bias of the coin that wrote the prompt.

    Args:
        model: a model or any function from tokens to logits; or a `Series` or a `Sweep`, which add
            the dimension `step` and the sweep's axes.
        task: the task that the model was trained on. A series or a sweep knows its own.
        length: the flips in a prompt; one number or several. By default 10 and 100, shortened to
            fit the model.
        biases: the biases of the coins that write prompts; by default 0, 0.05, …, 1.
        completion: above 0, average P(heads) over this many flips that the predictor samples after
            the prompt.
        knockouts: repeat the analysis without each of these sets of parts, written as in `ablate`.
            It adds the dimension `part`, with "intact" first.
        ablation: what replaces a part's output: "mean", "resample", "matched_noise", "noise" or
            "zero", as in `knockout`.
        draws: how many draws of noise or of resampled outputs are averaged.
        n_sequences: how many prompts each bias gets at each length.
        seed: seeds the sampled data, any noise, and the resampling behind the intervals.

    Returns:
        `p_heads[length, bias]`, with `bayes`, and `tempered` at the best `temperature[length]`;
        `error[length, region]`, the mean of |P(heads) − bias| "inside" and "outside" the range of the
        training biases, `bayes_error`, and `advantage`, their difference; `beyond_training[length]`.

    Example:
        >>> task = ml.CoinMixture([0.1, 0.6])
        >>> curve = ml.response_curve(task.bayes, task, length=50, biases=[0, 1], n_sequences=4)
        >>> curve["p_heads"].round(2).values.tolist()  # no further than the training coins
        [[0.1, 0.6]]
    """
    if length is None:
        length = default_length(RESPONSE_LENGTHS, model, task, completion=completion)
    lengths = as_lengths(length)
    ablations = KnockoutOptions(knockouts, ablation, draws, seed)
    grid = np.unique(np.arange(21) / 20 if biases is None else biases)

    def prepare(own: Task | None) -> Analysis:
        used = require_flips(task_or_default(task, own))
        curves = {n: _Curve(used, n, grid, n_sequences, completion, seed) for n in lengths}
        settings = {
            "task": describe_task(used),
            "training_biases": used.biases.tolist(),
            "length": length,
        }
        beyond = "length", [n + completion >= (own or used).length for n in lengths]

        def analyse(predictor: Any) -> xr.Dataset:
            done = {
                n: ablations.each(predictor, curve.reference, curve, curve.units)
                for n, curve in reversed(curves.items())
            }
            results, notes = {n: result for n, (result, _) in done.items()}, done[lengths[-1]][1]
            variables = {"beyond_training": beyond}
            shared = make_result("response_curve", variables, settings=settings, warnings=notes)
            return shared.merge(stack(results, "length", lengths))

        return analyse

    return lift(model, prepare)


@analysis()
def markov_test(
    model: Source,
    task: Task | None = None,
    *,
    length: Count | None = None,
    stay: tuple[Share, Share] = (0.7, 0.8),
    n_sequences: Sequences = 1000,
    seed: Seed = 0,
) -> xr.Dataset:
    """Prompt with a two-state chain, and read a transition matrix off the next prediction.

    Args:
        model: a model or any function from tokens to logits; or a `Series` or a `Sweep`, which add
            the dimension `step` and the sweep's axes.
        task: the task that the model was trained on. A series or a sweep knows its own.
        length: the flips in a prompt. By default 100, shortened to fit the model.
        stay: the chain's probabilities of tails after tails, and of heads after heads.
        n_sequences: how many sequences to sample from a task.
        seed: seeds the sampled data, any noise, and the resampling behind the intervals.

    Returns:
        For each `predictor` (the "model", the task's mechanisms, and the "chain" itself):
        `transition[predictor, previous, next]`; `nll`, the expected loss on the next flip, which for
        the chain is its entropy rate; `dependence`, P(H | H) − P(H | T). Also `beyond_training`,
        whether the prompts are longer than the task's sequences.

    Example:
        >>> task = ml.CoinMixture([0.1, 0.6])
        >>> result = ml.markov_test(task.bayes, task, length=20, n_sequences=50)
        >>> round(result["dependence"].sel(predictor="chain").item(), 2)  # 0.8 − (1 − 0.7)
        0.5
    """
    if length is None:
        length = default_length(LENGTH, model, task)

    def prepare(own: Task | None) -> Analysis:
        used = require_flips(task_or_default(task, own))
        batch = used.markov_prompts(n_sequences, length, stay=stay, seed=seed)
        assert batch.truth is not None
        truth = batch.truth[:, -1, list(used.scored_tokens)].double().exp()
        after = (batch.tokens[:, -1:] == torch.tensor(used.scored_tokens)).double().numpy()

        def read(p: Float[Tensor, "batch 2"]) -> xr.Dataset:
            sums = after[:, :, None] * p.numpy()[:, None]
            matrix = bootstrap.mean(sums, after[:, :, None], seed=seed)
            nll = bootstrap.mean(-torch.xlogy(truth, p).sum(dim=1), seed=seed)
            gap = bootstrap.estimate(
                lambda c: np.diff((c @ sums[..., 1]) / (c @ after))[:, 0], len(p), seed=seed
            )
            variables = matrix.variables("transition", ["previous", "next"]) | nll.variables("nll")
            variables |= gap.variables("dependence")
            return xr.Dataset(variables, {"previous": FACES, "next": FACES})

        fixed = {k: read(final_probabilities(v, batch)) for k, v in used.mechanisms().items()}
        fixed["chain"] = read(truth)
        settings, beyond = {"task": describe_task(used), "length": length}, length >= used.length
        shared = make_result("markov_test", {"beyond_training": beyond}, settings=settings)

        def analyse(predictor: Any) -> xr.Dataset:
            results = {"model": read(final_probabilities(predictor, batch)), **fixed}
            return shared.merge(stack(results, "predictor", list(results)))

        return analyse

    return lift(model, prepare)
