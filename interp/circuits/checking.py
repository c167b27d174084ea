"""Putting hypotheses to the test: on one model, over training and across seeds."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Annotated, Any

import numpy as np
import xarray as xr
from annotated_types import Gt, Lt

from mixlens.errors import MixlensError
from mixlens.interp.analyses.attention import named_patterns, patterns_on
from mixlens.interp.axes import ceased_at, finished_only, first_step, seed_axes
from mixlens.interp.bootstrap import Estimate
from mixlens.interp.circuits.baselines import Ratio, Scale, baseline_warnings, raw_scores
from mixlens.interp.circuits.circuit import Circuit
from mixlens.interp.circuits.hypotheses import Hypothesis, Role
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
from mixlens.interp.interventions.prompts import AblationOptions
from mixlens.interp.interventions.replacements import Ablation
from mixlens.interp.lift import Analysis, Source, lift
from mixlens.interp.results import make_result, provenance, stack, with_provenance
from mixlens.interp.scoring import Metric
from mixlens.interp.verdicts import (
    MIN_SEQUENCES,
    Criterion,
    above,
    all_of,
    below,
    exactly,
    over_seeds,
    unanimous,
)
from mixlens.models.series import Series
from mixlens.models.sweep import Sweep
from mixlens.signatures import Count
from mixlens.tasks.task import Task

ALPHA = 0.05
HAS_ROLE = "heads with the role"
_REASON = (
    "{criterion} is {value:z.3g} [{value_low:z.3g}, {value_high:z.3g}] and must be {must_be} "
    "{margin:g}"
)
_ADVICE = "read the effect of your own hypothesis together with the raw scores"
Hypotheses = Hypothesis | Sequence[Hypothesis] | Mapping[str, Hypothesis]


@analysis()
def check(
    hypothesis: Hypotheses,
    model: Source,
    data: Data | None = None,
    *,
    alpha: Annotated[float, Gt(0), Lt(0.5)] = ALPHA,
    held_out: bool = False,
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
    """Test a hypothesis: its `verdict` is "supported", "refuted" or "inconclusive".

    It is supported when the interval of each criterion lies wholly on the right side of its margin,
    and refuted when one lies wholly on the wrong side. Under 20 distinct prompts are inconclusive.
    The metric is by default "loss", and with `answers` "logit_diff". If the empty circuit is worse
    than chance, which is uniform predictions, a ratio to it is no support by itself: the claim must
    also hold when measured from chance. Counterfactuals that flip the answer are exempt, unless a
    mere guess would recover 0.8 of the gap to them.

    Args:
        hypothesis: one; or a list or a mapping from names, which adds the dimension `hypothesis`.
        model: a model with heads, perhaps with interventions applied; or a `Series` or a `Sweep`,
            which add the dimension `step` and the sweep's axes.
        data: a task to sample, a `Batch`, tokens, real-valued prompts, or text for a model with a
            tokenizer. By default a series' own task.
        alpha: the chance that any interval of a run misses. Bonferroni's rule shares it out among
            the hypotheses, their criteria and the checkpoints.
        held_out: of given prompts, test only the half that `discover` with this seed doesn't
            search. A `Role` or `Discovered` implies it. A task always gives a sample of its own.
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
        `verdict`, with the `reason` for a lack of support; `effect`, the first criterion's value, or
        its value from chance where that decides, with `effect_name` and `effect_margin`; the
        `circuit` that was tested; and by `[criterion]` its `value`, `must_be` above or below
        `margin`, `outcome` and `note`. The raw metric of the
        circuit alone, `score`, with `model_score`, `empty_score` and `chance_score`; and
        `against_chance`, the outcome when measured from chance, or "" where that isn't needed.
        A series has `became_true`, the first step with support, and `ceased`, the first that
        refutes it after the last such.

    Example:
        >>> model, task = ml.circuits.induction_model(), ml.MarkovMixture(n_states=4, length=24)
        >>> claim = ml.circuits.Attends("0.0", "previous_token")
        >>> ml.circuits.check(claim, model, task, n_sequences=20)["verdict"].item()
        'supported'
    """
    claims = _named(hypothesis)
    setup = AblationOptions.of(model, locals())
    data = tokenised(data, model)
    finds = any(callable(claim.circuit) for claim in claims.values())
    each = alpha / (len(claims) * _most_checkpoints(model))

    def prepare(own: Task | None) -> Analysis:
        if finds or held_out:
            seen, tested = setup.separate(data, own, "loss")
        else:
            seen = tested = setup.prompts(data, own, "loss", "test")
        settings = tested.settings | {"held_out": finds or held_out}
        settings["hypotheses"] = {name: repr(claim) for name, claim in claims.items()}
        for claim in claims.values():
            claim.prepared(tested)
            if isinstance(claim.circuit, Role):
                patterns_on(seen.batch, named_patterns(claim.circuit.patterns))
        count = len(tested.kinds[tested.rows].unique())
        enough = count >= MIN_SEQUENCES
        few = f"{count} distinct prompts are too few for a verdict: test on {MIN_SEQUENCES} or more"

        def analyse(predictor: Any) -> xr.Dataset:
            search, trial = Trial(predictor, seen), Trial(predictor, tested)
            circuits: dict[str, Circuit] = {}
            for named in (claim.circuit for claim in claims.values()):
                if repr(named) not in circuits:
                    elements = named(search) if callable(named) else named
                    circuits[repr(named)] = Circuit(elements, model=predictor)
            kinds = {c.ablates_embedding for c in circuits.values()}
            by_kind = {kind: trial.with_embedding(kind) for kind in sorted(kinds)}
            trials = {key: by_kind[c.ablates_embedding] for key, c in circuits.items()}
            raw = {
                key: variables_of(trials[key].measure(partial(raw_scores, circuit=circuit)))
                for key, circuit in circuits.items()
            }
            results = {}
            for name, claim in claims.items():
                key = repr(claim.circuit)
                judged = _judged(claim, circuits[key], trials[key], each, enough)
                results[name] = judged.assign(raw[key])
            result = stack(results, "hypothesis", list(claims))
            result = result.isel(hypothesis=0) if isinstance(hypothesis, Hypothesis) else result
            notes = trial.experiment.replacements.warnings() + ([] if enough else [few])
            if not all(map(_allows_for_chance, claims.values())):
                notes += {w: None for t in by_kind.values() for w in baseline_warnings(t, _ADVICE)}
            variables = {str(name): array for name, array in result.items()}
            return make_result("check", variables, settings=settings, warnings=notes)

        return analyse

    result = lift(model, prepare)
    if "step" in result.dims:
        supported, refuted = (result["verdict"] == word for word in ("supported", "refuted"))
        result["became_true"] = first_step(supported)
        result["ceased"] = ceased_at(supported, refuted)
    return result


def _allows_for_chance(claim: Hypothesis) -> bool:
    """The built-in kinds do, in their verdicts."""
    return str(type(claim).criteria.__module__).startswith("mixlens.")


def _named(hypotheses: Any) -> dict[str, Hypothesis]:
    if isinstance(hypotheses, Mapping):
        named = {str(name): claim for name, claim in hypotheses.items()}
    else:
        listed = list(hypotheses) if isinstance(hypotheses, list | tuple) else [hypotheses]
        kinds = [type(claim).__name__.lower() for claim in listed]
        named = {
            kind if kinds.count(kind) == 1 else f"{kind} {kinds[: index + 1].count(kind)}": claim
            for index, (kind, claim) in enumerate(zip(kinds, listed, strict=True))
        }
    if not named or not all(isinstance(claim, Hypothesis) for claim in named.values()):
        raise MixlensError(
            f'expected hypotheses such as Sufficiency("0.1 1.2"), not {hypotheses!r:.60}'
        )
    return named


def _most_checkpoints(source: Source) -> int:
    counts = [len(source) if isinstance(source, Series) else 1]
    if isinstance(source, Sweep):
        for point in source.points:
            with suppress(MixlensError):  # `lift` reports a run that doesn't open
                counts.append(len(source.series(**point)))
    return max(counts)


def _judged(
    claim: Hypothesis, circuit: Circuit, trial: Trial, alpha: float, enough: bool
) -> xr.Dataset:
    criteria = trial.measure(lambda each: list(claim.criteria(circuit, each)))
    if not criteria or not all(isinstance(criterion, Criterion) for criterion in criteria):
        raise MixlensError(f"{type(claim).__name__}.criteria must yield one Criterion or more")
    level = alpha / len(criteria)
    estimates = [criterion.measured(level) for criterion in criteria]
    if isinstance(claim.circuit, Role):
        criteria.append(Criterion(HAS_ROLE, exactly(len(circuit.heads)), above=0))
        estimates.append(criteria[-1].measured(alpha))
    names = [criterion.name for criterion in criteria]
    if len(set(names)) < len(names) or any(np.ndim(estimate.value) for estimate in estimates):
        raise MixlensError(f"each criterion of {claim!r:.60} needs one value and a name of its own")
    rows = [_row(*pair, enough) for pair in zip(criteria, estimates, strict=True)]
    texts, against_chance = [_reason(*pair) for pair in zip(criteria, rows, strict=True)], ""
    shown = rows[0]
    for index, (criterion, row) in enumerate(zip(criteria, rows, strict=True)):
        if enough and isinstance(criterion, Ratio) and criterion.from_chance:
            guard, text = _from_chance(criterion, trial, level)
            against_chance = guard["outcome"]
            outcome = all_of([row["outcome"], against_chance])
            if outcome != row["outcome"]:
                row["outcome"], texts[index] = outcome, text
                if not np.isnan(guard["value"]):
                    shown = guard if index == 0 else shown
                    _show_deciding(row, guard)
    decided = all_of(row["outcome"] for row in rows)
    pairs = zip(rows, texts, strict=True)
    reasons = (text for row, text in pairs if row["outcome"] == decided != "supported")
    variables: dict[str, Any] = {"verdict": decided, "circuit": str(circuit)}
    variables["against_chance"] = against_chance
    variables["reason"] = "; ".join(reasons) if enough else "too few prompts"
    variables |= {f"effect{end}": shown[f"value{end}"] for end in ("", "_low", "_high")}
    variables |= {"effect_name": shown["criterion"], "effect_margin": shown["margin"]}
    return xr.Dataset(variables | {key: ("criterion", [row[key] for row in rows]) for key in shown})


def _reason(criterion: Criterion, row: Mapping[str, Any]) -> str:
    explanation = criterion.explanation if isinstance(criterion, Ratio) else ""
    reason = _REASON.format(**row)
    return f"{reason}: {explanation}" if explanation else reason


def _from_chance(ratio: Ratio, trial: Trial, alpha: float) -> tuple[dict[str, Any], str]:
    """The row of a ratio's criterion from chance, and the reason to give if it decides."""
    assert ratio.from_chance is not None
    row, scale = _row(ratio.from_chance, ratio.from_chance.measured(alpha), True), Scale.of(trial)
    if not scale.model_beats_chance or (row["outcome"] == "refuted" and not ratio.refutes):
        row["outcome"] = "inconclusive"
    cause = (
        f"the empty circuit ({trial.prompts.scoring.name} {scale.baseline:.3g}) is worse than "
        f"chance ({scale.chance:.3g}), so a ratio to it supports nothing"
    )
    if not scale.model_beats_chance:
        return row, f"{cause}, and the model ({scale.model:.3g}) is no better than chance"
    return row, f"{cause}: {_REASON.format(**row)}"


def _show_deciding(row: dict[str, Any], guard: Mapping[str, Any]) -> None:
    """Put the figure from chance in a criterion's row: as its value, if it has the same margin."""
    if guard["margin"] == row["margin"]:
        note = f"measured from chance, and {row['value']:z.3g} from the empty circuit"
        row |= {key: guard[key] for key in ("value", "value_low", "value_high")}
    else:
        note = _REASON.format(**guard)
    row["note"] = ", ".join(filter(None, [row["note"], note]))


def _row(criterion: Criterion, estimate: Estimate, enough: bool) -> dict[str, Any]:
    return {
        "criterion": criterion.name,
        **dict(zip(("value", "value_low", "value_high"), map(float, estimate), strict=True)),
        "must_be": criterion.must_be,
        "margin": criterion.margin,
        "outcome": criterion.judge(estimate) if enough else "inconclusive",
        "note": criterion.note,
    }


def across_seeds(result: xr.Dataset) -> xr.Dataset:
    """What `check` on a sweep says of models trained this way, with the seed as the unit.

    Each criterion gets Student's interval for its mean over the seeds. A hypothesis is supported if
    all of those meet their margins and no seed refutes it, and refuted if one of them fails or every
    seed refutes it. One seed is inconclusive. So is a ratio that an empty circuit worse than chance
    inflates in some seed, unless that seed supports the claim when measured from chance.

    Args:
        result: what `check` returned for a sweep with a seed axis.

    Returns:
        `verdict`, `seeds`, `seeds_supported`, `seeds_refuted` and `value[criterion]`.

    Example:
        >>> model, task = ml.circuits.induction_model(), ml.MarkovMixture(n_states=4, length=24)
        >>> import xarray as xr
        >>> claim = ml.circuits.Attends("0.0", "previous_token")
        >>> runs = [ml.circuits.check(claim, model, task, n_sequences=20, seed=s) for s in (0, 1)]
        >>> sweep = xr.concat(runs, "seed").assign_coords(seed=[0, 1])  # as from a sweep
        >>> ml.circuits.across_seeds(sweep)["seeds_supported"].item()
        2
    """
    is_check = isinstance(result, xr.Dataset) and "outcome" in result
    seeds = seed_axes(result["verdict"]) if is_check else []
    if not seeds:
        raise MixlensError("across_seeds needs the result of check on a sweep with a seed axis")
    result = finished_only(result)
    claims = result.sizes.get("hypothesis", 1) * result.sizes.get("step", 1)
    alpha = provenance(result).get("settings", {}).get("alpha", ALPHA) / claims
    # How many heads a role has is no effect to average: a seed without any is refuted.
    outcome = result.get("against_chance", result["verdict"].where(False, ""))
    result = result.assign(inflated=outcome.isin(["refuted", "inconclusive"]))
    pooled = result[["verdict", "inflated", "value", "margin", "must_be"]].stack(run=seeds)
    pooled = pooled.drop_sel(criterion=HAS_ROLE, errors="ignore")

    def pool(
        verdicts: Any, inflated: Any, values: Any, margins: Any, sides: Any
    ) -> tuple[Any, ...]:
        ran = verdicts != ""
        asked = (sides[:, ran] != "").any(axis=1)
        means, outcomes = np.full((3, len(values)), np.nan), []
        for index in np.flatnonzero(asked):
            each, run = values[index, ran], (sides[index] != "").argmax()
            means[:, index] = estimate = over_seeds(each, alpha / asked.sum())
            side = above if sides[index, run] == "above" else below
            outcomes.append(side(estimate, margins[index, run]))
        supported, refuted = ((verdicts == word).sum() for word in ("supported", "refuted"))
        if refuted:
            outcomes.append(unanimous(verdicts[ran]) if ran.sum() > 1 else "inconclusive")
        if inflated[ran].any():
            outcomes.append("inconclusive")
        undecided = "inconclusive" if ran.any() else ""
        decided = all_of(outcomes) if supported or refuted else undecided
        return decided, ran.sum(), supported, refuted, *means

    arrays = xr.apply_ufunc(
        pool,
        *pooled.values(),
        input_core_dims=[["run"], ["run"], *[["criterion", "run"]] * 3],
        output_core_dims=[[]] * 4 + [["criterion"]] * 3,
        output_dtypes=[object, int, int, int, float, float, float],
        vectorize=True,
    )
    names = ["seeds", "seeds_supported", "seeds_refuted", "value", "value_low", "value_high"]
    variables = {"verdict": arrays[0].astype(str), **dict(zip(names, arrays[1:], strict=True))}
    return with_provenance(xr.Dataset(variables, attrs=result.attrs), analysis="across_seeds")
