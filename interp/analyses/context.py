"""What changes with the length of the context: KL from the truth, and the mechanisms' weights."""

import itertools
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from torch import Tensor

from mixlens.interp import bootstrap
from mixlens.interp.analyses.blend import Scale
from mixlens.interp.analyses.decomposition import EPSILON, SPACE, Decomposer, Epsilon, Space
from mixlens.interp.analyses.mechanisms import (
    MechanismData,
    Mechanisms,
    named_mechanisms,
    sample_for,
)
from mixlens.interp.bootstrap import Array
from mixlens.interp.calling import Caller
from mixlens.interp.computing import chosen_device
from mixlens.interp.declaring import analysis
from mixlens.interp.inputs.batches import Data
from mixlens.interp.inputs.options import N_SEQUENCES, Seed, Sequences, SeveralSequences
from mixlens.interp.inputs.positions import Positions
from mixlens.interp.lift import Analysis, Source, lift, task_or_default
from mixlens.interp.results import make_result, stack
from mixlens.signatures import Positive
from mixlens.tasks.output import output_of
from mixlens.tasks.storage import describe_task
from mixlens.tasks.task import Task, require_task


@analysis()
def kl_by_context(
    model: Source,
    task: Task | None = None,
    *,
    mechanisms: Mechanisms = None,
    positions: Positions = None,
    n_sequences: Sequences = N_SEQUENCES,
    seed: Seed = 0,
) -> xr.Dataset:
    """KL(truth ‖ predictor) after each number of tokens read, beside that of each mechanism.

    Args:
        model: a model or any function from tokens to logits; or a `Series` or a `Sweep`, which add
            the dimension `step` and the sweep's axes to the result.
        task: the task that the model was trained on. A series or a sweep knows its own.
        mechanisms: the candidate algorithms: the names of some of the task's, predictors by name,
            or a function from a run's task to those. By default all of the task's.
        positions: the positions that are scored, such as "9:13", -1 or "50%:". By default all.
        n_sequences: how many sequences to sample.
        seed: seeds the sampled data, any noise, and the resampling behind the intervals.

    Returns:
        `kl[data, context]` and `mechanism_kl[data, context, mechanism]`; `data` is "id" or "ood".
        `early_rise[data]`, the KL at contexts 5 to 16 less that at 1 to 4; `late_fall[data]`, that in
        the second quarter of the context less that in the last, and `mechanism_late_fall`.

    Example:
        >>> task = ml.MarkovMixture(4, 3, length=16)
        >>> ml.kl_by_context(task.bayes, task, n_sequences=20)["kl"].dims
        ('data', 'context')
    """

    def prepare(own: Task | None) -> Analysis:
        used = require_task(task_or_default(task, own))
        predictors = named_mechanisms(used, mechanisms)
        names = [*predictors, output_of(used).null_name]
        settings = {"task": describe_task(used), "mechanisms": names}
        curves, device = {}, chosen_device()
        inside = sample_for(predictors, used, n_sequences, seed)
        for name, batch in (("id", inside), ("ood", used.sample_ood(n_sequences, seed=seed))):
            data = MechanismData.of_sample(
                predictors, used, batch, positions, ood=name == "ood", device=device
            )
            kl = data.kl_by_position(data.truth, data.outputs).cpu()
            fixed = _kl_variables(data, kl, seed, "mechanism")
            curves[name] = data, {f"mechanism_{key}": fixed[key] for key in ("kl", "late_fall")}

        def analyse(predictor: Any) -> xr.Dataset:
            caller, results = Caller(predictor, onto=device), {}
            for name, (data, of_mechanisms) in curves.items():
                predicted = data.predictions(caller)
                kl = data.kl_by_position(data.truth, predicted).cpu()
                notes = data.undefined(predicted)
                variables = _kl_variables(data, kl, seed) | of_mechanisms
                coords = {"context": _contexts(data), "mechanism": names}
                results[name] = make_result(
                    "kl_by_context", variables, coords, settings=settings, warnings=notes
                )
            return stack(results, "data", list(results))

        return analyse

    return lift(model, prepare)


def _contexts(data: MechanismData) -> NDArray[np.int64]:
    return np.flatnonzero(data.chosen.any(dim=0).numpy()) + 1


def _kl_variables(data: MechanismData, kl: Tensor, seed: int, *more: str) -> dict[str, Any]:
    """`kl`, `early_rise` and `late_fall`. `more` names the dimensions of `kl` after the position."""
    contexts, length = _contexts(data), data.chosen.shape[1]
    spans = (0, 4), (4, 16), (length / 4, length / 2), (3 * length / 4, length)
    inside = [(contexts > low) & (contexts <= high) for low, high in spans]
    sums, sizes = (
        np.stack([x.numpy()[:, where].sum(axis=1, dtype=float) for where in inside], axis=1)
        for x in (kl, data.counted)
    )

    def changes(counts: Array) -> Array:
        totals = (counts @ sizes).reshape(len(counts), 4, *[1] * len(more))
        with np.errstate(invalid="ignore"):
            means = bootstrap.weighted_sums(counts, sums) / totals
            return np.stack([means[:, 1] - means[:, 0], means[:, 2] - means[:, 3]], axis=1)

    change = bootstrap.estimate(changes, len(sums), seed=seed)
    variables = bootstrap.mean(kl, data.counted, seed=seed).variables("kl", ["context", *more])
    variables |= change.at(0).variables("early_rise", more)
    return variables | change.at(1).variables("late_fall", more)


@analysis()
def decompose_by_context(
    model: Source,
    task: Task | None = None,
    data: Data | None = None,
    *,
    space: Space = SPACE,
    mechanisms: Mechanisms = None,
    tempered: Positive | None = None,
    positions: Positions = None,
    epsilon: Epsilon = EPSILON,
    reverse: bool = False,
    scale: Scale = "auto",
    controls: bool = True,
    n_sequences: SeveralSequences = N_SEQUENCES,
    seed: Seed = 0,
) -> xr.Dataset:
    """`decompose` on the contexts of 1-2, 3-4, 5-8, 9-16 tokens and so on, each separately.

    Draw the result with `plots.phase_diagram(result, x="context")`.

    Args:
        model: a model or any function from tokens to logits; or a `Series` or a `Sweep`, which add
            the dimension `step` and the sweep's axes to the result.
        task: the task that the model was trained on. A series or a sweep knows its own.
        data: the prompts to fit on in place of the task's own, as in `decompose`.
        space: blend in "probability" space; in "logit" space, as the Markov paper does; or in
            "both", which adds the dimension `space`.
        mechanisms: the candidate algorithms: the names of some of the task's, predictors by name,
            or a function from a run's task to those. By default all of the task's.
        tempered: add Bayes at this temperature as the mechanism "tempered". It is a control, since
            tempered retrieval can pass for in-context learning.
        positions: the positions that are scored, such as "9:13", -1 or "50%:". By default all.
        epsilon: the floor under probabilities before their logarithm is taken.
        reverse: report KL(model ‖ truth) instead of KL(truth ‖ model).
        scale: "fixed" takes the mechanisms as they are, "free" also fits their sharpness, and
            "auto" does so only for a model that is more confident than any blend.
        controls: also fit with a free sharpness and with a placebo pool, and mark each weight that
            doesn't survive them.
        n_sequences: the size of each of the three samples: fitted, held-out and
            out-of-distribution.
        seed: seeds the sampled data, any noise, and the resampling behind the intervals.

    Returns:
        The variables of `decompose` with the dimension `context`, which is labelled by the longest
        context of each range.

    Example:
        >>> task = ml.MarkovMixture(4, 3, length=8)
        >>> ml.decompose_by_context(task.bayes, task, n_sequences=10)["context"].values.tolist()
        [2, 4, 8]
    """

    def prepare(own: Task | None) -> Analysis:
        whole = Decomposer(
            task_or_default(task, own),
            data,
            chosen_device(),
            space=space,
            mechanisms=mechanisms,
            tempered=tempered,
            positions=positions,
            epsilon=epsilon,
            reverse=reverse,
            scale=scale,
            controls=controls,
            n_sequences=n_sequences,
            seed=seed,
        )
        longest = int(_contexts(whole.fitted)[-1])
        edges = [0, *(2**power for power in range(1, (longest - 1).bit_length())), longest]
        stretches = {}
        for start, stop in itertools.pairwise(edges):
            if stretch := whole.within(start, stop):
                stretches[stop] = stretch

        def analyse(predictor: Any) -> xr.Dataset:
            caller = Caller(predictor, onto=whole.device)
            predicted = [part.predictions(caller) for part in whole.parts]
            results = {}
            for stop, (part, columns) in stretches.items():
                within = (p[:, kept] for p, kept in zip(predicted, columns, strict=True))
                results[stop] = part.of_predictions(*within)
            return stack(results, "context", list(results))

        return analyse

    return lift(model, prepare)
