"""Rank very many parts by gradients, and knock out only the strongest."""

from functools import partial
from typing import Annotated, Any

import numpy as np
import xarray as xr
from annotated_types import Ge, Le

from mixlens.errors import MixlensError
from mixlens.interp import bootstrap
from mixlens.interp.calling import Caller
from mixlens.interp.declaring import analysis
from mixlens.interp.inputs.batches import Data, Tokens, tokenised
from mixlens.interp.inputs.options import (
    DRAWS,
    N_SEQUENCES,
    Counterfactual,
    Draws,
    Seed,
    Sequences,
    Token,
)
from mixlens.interp.inputs.parts import MAX_SETS, Part, as_text, resolve
from mixlens.interp.inputs.positions import Positions, select
from mixlens.interp.interventions.cutting import Removal
from mixlens.interp.interventions.experiment import Experiment
from mixlens.interp.interventions.gradients import estimated_effects
from mixlens.interp.interventions.prompts import AblationOptions, Prompts
from mixlens.interp.interventions.replacements import Ablation
from mixlens.interp.lift import Analysis, Source, lift
from mixlens.interp.results import make_result
from mixlens.interp.scoring import Metric
from mixlens.models.forward.backend import Backend, Site
from mixlens.signatures import Count
from mixlens.tasks.task import Predictor, Task

_FAMILIES = {"neurons": "mlp*.*", "heads": "*.*", "mlps": "mlp*", "all": "*.* mlp*"}


@analysis()
def screen(
    model: Source,
    data: Data | None = None,
    *,
    parts: str | list[str] = "neurons",
    confirm: Annotated[int, Ge(0), Le(MAX_SETS)] = 20,
    at: Positions = None,
    ablation: Ablation = "mean",
    metric: Metric | None = None,
    positions: Positions = None,
    labels: Tokens | None = None,
    answers: Tokens | None = None,
    reference: Data | Counterfactual | None = None,
    pad_token: Token | None = None,
    bos: bool | None = None,
    batch_size: Count | None = None,
    draws: Draws = DRAWS,
    n_sequences: Sequences = N_SEQUENCES,
    seed: Seed = 0,
) -> xr.Dataset:
    """Rank all neurons, or heads, by gradients, and confirm the strongest by real knockouts.

    The estimates take one forward and one backward pass, besides the one that finds the means. They
    can be far off for a strong part, and can miss one that acts through a saturated softmax. So report
    `effect`, and confirm more if the last of those confirmed still matter.

    Args:
        model: a model with heads, perhaps with interventions applied; or a `Series` or a `Sweep`,
            each of whose checkpoints confirms its own strongest parts.
        data: a task to sample, or prompts as tokens or text. By default a series' own task.
        parts: which to screen, each by itself: "neurons", "heads", "mlps", "all" (heads and MLPs),
            text such as "mlp1.*" or "0.* mlp0.0:64", or a list of these.
        confirm: how many to knock out, from the largest estimate in size. Each takes up to a pass.
        at: the positions that are knocked out, written as `positions` are. By default all.
        ablation: what replaces a part's output, as in `knockout`.
        metric: as in `knockout`, but not "accuracy", which has no gradient. By default "loss", and
            with `answers` "logit_diff".
        positions: the positions that are scored, such as "9:13", -1 or "50%:". By default all, and
            for "logit_diff" the last.
        labels: targets in place of the next tokens, with -100 for none.
        answers: the pair (right, wrong) for "logit_diff" and "prob_diff", or a pair for each prompt.
        reference: the data that means and resampled outputs come from, as in `knockout`.
        pad_token: padding to remove from the prompts; -1 for none. By default the tokenizer's own.
        bos: whether text gets the tokenizer's start token. By default as the tokenizer does.
        batch_size: prompts in one pass; by default what fits the memory.
        draws: how many draws of noise or of resampled outputs are averaged.
        n_sequences: how many sequences to sample from a task.
        seed: seeds the sampled data, any noise, and the resampling behind the intervals.

    Returns:
        `effect[part]`, the metric after a real knockout − before, with a 95% interval, and NaN for a
        part that wasn't confirmed. `estimate[part]` is that by gradients. It is `first_order[part]`,
        (replacement − activation) · gradient, and for a loss or a KL also the term of second order.
        `baseline` is the intact metric, if any part is confirmed. The parts are chosen and confirmed
        on the same prompts: for effects that are free of that choice, `knockout` them on others.

    Example:
        >>> model, task = ml.circuits.induction_model(), ml.MarkovMixture(n_states=4, length=24)
        >>> result = ml.screen(model, task, parts="heads", confirm=1, n_sequences=20)
        >>> result["estimate"].size, result["effect"].count().item()
        (2, 1)
    """
    options = AblationOptions.of(model, locals())
    listed = [parts] if isinstance(parts, str) else parts
    text = as_text([_FAMILIES.get(each, each) for each in listed])
    data = tokenised(data, model)

    def prepare(own: Task | None) -> Analysis:
        prompts = options.prompts(data, own, "loss")
        select(at, prompts.batch.mask, "at")  # checks the positions
        return partial(_screen, prompts, text, confirm, at)

    return lift(model, prepare)


def _screen(
    prompts: Prompts, text: str, confirm: int, at: Positions, model: Predictor
) -> xr.Dataset:
    backend, metric = Caller(model).backend, prompts.scoring
    asked = resolve(text, backend.cfg, neurons=True)
    if not asked:
        raise MixlensError("there are no parts to screen: name at least one")
    one_at_each = {part.site: part for part in asked}
    sites = sorted(one_at_each, key=one_at_each.__getitem__)  # in the order of the forward pass
    every = [part for site in sites for part in _parts_at(site, backend)]
    places = [place for place, part in enumerate(every) if part in asked]
    parts = [every[place] for place in places]

    experiment = Experiment(
        model, prompts.options, prompts.reference, [], sites=sites, intervals=confirm > 0
    )
    experiment.check(prompts.batch, metric.chosen)
    first_order, estimate = (
        each[places].numpy() for each in estimated_effects(experiment, prompts, sites, at)
    )

    effect = bootstrap.Estimate(*np.full((3, len(parts)), np.nan))
    variables: dict[str, Any] = effect.variables("effect", ["part"])
    variables |= {"estimate": ("part", estimate), "first_order": ("part", first_order)}
    if strongest := np.argsort(-abs(estimate), kind="stable")[:confirm].tolist():
        removals = [Removal([parts[place]], at) for place in strongest]
        before, changes = experiment.effects(prompts.batch, metric, removals, experiment.repeats)
        sizes = metric.chosen.sum(dim=1).numpy()
        for into, values in zip(
            effect, experiment.mean(changes[..., 0].numpy(), sizes), strict=True
        ):
            into[strongest] = values
        baseline = bootstrap.mean(before[:, 0], sizes, seed=prompts.options.seed)
        variables |= baseline.variables("baseline")
    coords, warnings = {"part": list(map(str, parts))}, experiment.replacements.warnings()
    return make_result("screen", variables, coords, settings=prompts.settings, warnings=warnings)


def _parts_at(site: Site, backend: Backend) -> list[Part]:
    indices = range(backend.width(site)[0])
    if site.kind == "post":
        return [Part(site.layer, neuron=neuron) for neuron in indices]
    return [Part(site.layer, head) for head in indices] if site.kind == "z" else [Part(site.layer)]
