"""The circuit-model distance of the MIB benchmark (Mueller et al. 2025, arXiv 2504.13151)."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import xarray as xr

from mixlens.errors import MixlensError
from mixlens.interp.axes import require
from mixlens.interp.bootstrap import LEVEL
from mixlens.interp.circuits.circuit import Circuit
from mixlens.interp.circuits.trial import Trial, variables_of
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
from mixlens.interp.inputs.parts import PartSet
from mixlens.interp.inputs.positions import Positions
from mixlens.interp.interventions.edges import Member
from mixlens.interp.interventions.prompts import AblationOptions
from mixlens.interp.interventions.replacements import Ablation
from mixlens.interp.lift import Analysis, Source, lift
from mixlens.interp.results import make_result
from mixlens.interp.scoring import Metric
from mixlens.interp.verdicts import Measured
from mixlens.signatures import Count
from mixlens.tasks.task import Task

FRACTIONS = np.array([0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1])
# The weight of each point in the trapezoidal rule, over the fractions and not their logarithms.
_WEIGHTS = np.convolve(np.diff(FRACTIONS), [0.5, 0.5])


def distance_variables(trial: Trial, scores: Mapping[Member, float]) -> dict[str, Any]:
    """The distance and its curve, from a score for each of the trial's candidates."""
    ranked = sorted(scores, key=lambda member: -abs(scores[member]))
    sizes = (FRACTIONS * len(ranked)).astype(int)
    distinct, index = np.unique(sizes, return_inverse=True)
    cuts = [trial.all_but(ranked[:size]) for size in distinct]

    def measured(trial: Trial) -> tuple[Measured, Measured]:
        score, model = trial.run(cuts).score[:, index], trial.intact.score
        # Once it is known on which side of 1 each point lies, the area is a ratio of means.
        shortfall, gap = model[:, None] - score, model - trial.empty.score
        weights = _WEIGHTS * np.sign(trial.average(shortfall)) * np.sign(trial.average(gap))
        return trial.faithfulness(score), trial.share(shortfall @ weights, gap)

    curve, area = (each(1 - LEVEL) for each in trial.measure(measured))
    return {
        **area._replace(low=np.maximum(area.low, 0)).variables("circuit_model_distance"),
        **curve.variables("faithfulness_by_fraction", ["fraction"]),
        "edges_by_fraction": ("fraction", sizes),
        "fraction": ("fraction", FRACTIONS),
    }


@analysis()
def circuit_model_distance(
    scores: xr.Dataset | Mapping[str, Any],
    model: Source,
    data: Data | None = None,
    *,
    ablation: Ablation = "mean",
    keep: PartSet | Sequence[str] | None = None,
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
    """How well a ranking of edges finds faithful circuits of every size; 0 is best.

    It is the area under |1 − faithfulness| over the circuits of the top 0.1, 0.2, 0.5, 1, 2, 5, 10,
    20, 50 and 100% of the edges by absolute score, by the trapezoidal rule. The MIB benchmark (arXiv
    2504.13151) ranks the embedding's edges too, and uses counterfactual ablation and `answers`.
    The metric is by default "kl", and with `answers` "logit_diff".

    Args:
        scores: a result of `discover(edges=True)`, or a score by edge, as in {"0.1->1.2.k": 0.3}.
            Edges that it leaves out come last, in the order of the forward pass. Those of the
            embedding stay intact unless it names one.
        model: a model with heads, perhaps with interventions applied; or a `Series` or a `Sweep`,
            which add the dimension `step` and the sweep's axes.
        data: a task to sample, a `Batch`, tokens, real-valued prompts, or text for a model with a
            tokenizer. By default a series' own task.
        ablation: what replaces a part's output: "mean", "resample", "counterfactual",
            "matched_noise", "noise" or "zero", as in `knockout`.
        keep: parts that are never ablated; "mlps" is all MLPs.
        metric: "loss", "kl", "kl_truth", "accuracy", "logit_diff", "prob_diff" or a function, as in
            `knockout`.
        positions: the positions that are scored, such as "9:13", -1, "3,5" or "50%:", or a list for
            each prompt, as [[4], [6]]. By default all.
        labels: targets in place of the next tokens: `[prompt, position]` with -100 (if real-valued,
            NaN) for none, or one for each prompt where `positions` names a single position.
        answers: the pair (right, wrong) for "logit_diff" and "prob_diff", or a pair for each
            prompt. Each side is a token, a word, or a list of them.
        reference: the data that means and resampled outputs come from; by default `data`. For
            counterfactual ablation, one prompt for each prompt, or the task's "component" or
            "shuffled".
        pad_token: padding to remove from the prompts; -1 for none. By default the tokenizer's own.
        bos: whether text gets the tokenizer's start token, and whether padded tokens keep one. By
            default as the tokenizer or the model does.
        batch_size: prompts in one forward pass; by default what fits the memory. It changes no
            result.
        draws: how many draws of noise or of resampled outputs are averaged.
        n_sequences: how many sequences to sample from a task.
        seed: seeds the sampled data, any noise, and the resampling behind the intervals.

    Returns:
        `circuit_model_distance`; the curve `faithfulness_by_fraction[fraction]`, with the size of
        each circuit in `edges_by_fraction`; `model_score`, `empty_score` and `ablation`.

    Example:
        >>> model, task = ml.circuits.induction_model(), ml.MarkovMixture(n_states=4, length=24)
        >>> scores = {"0.0->1.0.k": 3, "1.0->mlp1": 2, "mlp1->logits": 1}
        >>> result = ml.circuits.circuit_model_distance(scores, model, task, n_sequences=16)
        >>> round(result["faithfulness_by_fraction"].sel(fraction=0.5).item(), 2)
        1.0
    """
    named = _by_name(scores)
    digest = hashlib.sha256(repr(sorted(named.items())).encode()).hexdigest()[:16]
    setup = AblationOptions.of(model, locals())
    data = tokenised(data, model)

    def prepare(own: Task | None) -> Analysis:
        prompts = setup.prompts(data, own, "kl")
        settings = prompts.settings | {"scores": {"n_edges": len(named), "digest": digest}}

        def analyse(predictor: Any) -> xr.Dataset:
            embedding = any(name.startswith("embed->") for name in named)
            trial = Trial(predictor, prompts).with_embedding(embedding)
            edges = {str(edge): edge for edge in trial.candidates(edges=True)}
            unknown = [name for name in named if name not in edges]
            if unknown:
                name = unknown[0]
                Circuit(name, model=predictor)  # says if the model has no such edge
                raise MixlensError(
                    f"{name!r:.60} can't be ranked: score single edges, written as 0.1->1.2.k, "
                    "without positions, and none that leaves a part in keep"
                )
            # Sorting keeps the order of ties, so edges that were scored 0 precede those left out.
            ranking = {edges[name]: score for name, score in named.items()}
            ranking |= {edge: 0.0 for name, edge in edges.items() if name not in named}
            variables = distance_variables(trial, ranking)
            variables |= {"ablation": setup.ablation} | variables_of(trial.measure(_ends))
            notes = trial.experiment.replacements.warnings()
            return make_result(
                "circuit_model_distance", variables, settings=settings, warnings=notes
            )

        return analyse

    return lift(model, prepare)


def _ends(trial: Trial) -> dict[str, Measured]:
    return {
        "model_score": trial.mean(trial.intact.score),
        "empty_score": trial.mean(trial.empty.score),
    }


def _by_name(scores: Any) -> dict[str, float]:
    if isinstance(scores, xr.Dataset):
        require(scores, "attribution", "discover with the method gradients or eap-ig")
        values = scores["attribution"]
        if values.dims != ("element",):
            raise MixlensError(
                f"these scores have the dimensions {', '.join(map(str, values.dims))}: give those "
                "of discover for one model, which result.sel can choose"
            )
        scores = dict(zip(values["element"].values.tolist(), values.values.tolist(), strict=True))
    if not isinstance(scores, Mapping) or not scores:
        raise MixlensError(
            'scores must be a result of discover, or numbers by edge such as {"0.1->1.2.k": 0.3}'
        )
    for name, score in scores.items():
        if not isinstance(score, Real) or not math.isfinite(score):
            raise MixlensError(f"the score of {name!s:.60} is {score!r:.40}: give a finite number")
    return {str(name): float(score) for name, score in scores.items()}
