"""Putting hypotheses to the test: on one model, over training and across seeds."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Unpack

import numpy as np
import xarray as xr

from mixlens.errors import MixlensError
from mixlens.interp.circuits.circuit import Circuit
from mixlens.interp.circuits.evidence import (
    MIN_SEQUENCES,
    Criterion,
    exactly,
    outcome,
    student,
    verdict,
)
from mixlens.interp.circuits.hypothesis import Hypothesis, Role
from mixlens.interp.circuits.margins import require_between
from mixlens.interp.circuits.prompts import Options, Setup
from mixlens.interp.circuits.trial import Trial
from mixlens.interp.data import Data, tokenised
from mixlens.interp.intervals import Estimate
from mixlens.interp.joining import stack
from mixlens.interp.lift import Analysis, Source, lift
from mixlens.interp.results import finished, provenance, with_provenance
from mixlens.interp.timeline import ceased_at, first_step
from mixlens.models.series import Series
from mixlens.models.sweep import Sweep
from mixlens.tasks.task import Task

ALPHA = 0.05
_ROLE = "heads with the role"
Hypotheses = Hypothesis | Sequence[Hypothesis] | Mapping[str, Hypothesis]


def check(
    hypothesis: Hypotheses,
    model: Source,
    data: Data | None = None,
    *,
    alpha: float = ALPHA,
    held_out: bool = False,
    **options: Unpack[Options],
) -> xr.Dataset:
    """Test a hypothesis: its `verdict` is "supported", "refuted" or "inconclusive".

    It is supported when the interval of each criterion lies wholly on the right side of its margin,
    and refuted when one lies wholly on the wrong side. Under 20 distinct prompts are inconclusive.

    Args:
        hypothesis: one; or a list or a mapping from names, which adds the dimension `hypothesis`.
        alpha: the chance that any interval of a run misses. Bonferroni's rule shares it out among
            the hypotheses, their criteria and the checkpoints.
        held_out: of given prompts, test only the half that `discover` with this seed doesn't search.
            A `Role` or `Discovered` implies it. A task always gives a sample of its own.
        options: `keep`, as in `Circuit.apply`; and those of `ablate`: `ablation` (by default "mean"),
            `metric` (by default "loss", and with `answers` "logit_diff"), `positions`, `labels`,
            `answers`, `reference`, `pad_token`, `batch_size`, `draws`, `n_sequences` and `seed`.

    Returns:
        `verdict`; `effect`, the first criterion's value, with `effect_name` and `effect_margin`; the
        `circuit` that was tested; the `reason` for a lack of support; and by `[criterion]` its `value`, `must_be` above or below `margin`,
        `outcome` and `note`. A series has `became_true`, the first step with support, and `ceased`,
        the first that refutes it after the last with support.
    """
    claims = _named(hypothesis)
    require_between("alpha", alpha, 0.5)
    setup, data = Setup.of(model, options), tokenised(data, model)
    finds = any(callable(claim.circuit) for claim in claims.values())
    each = alpha / (len(claims) * _most_checkpoints(model))

    def prepare(own: Task | None) -> Analysis:
        if finds or held_out:
            seen, tested = setup.separate(data, own, "loss")
        else:
            seen = tested = setup.prompts(data, own, "loss", "test")
        settings = tested.settings | {"alpha": alpha, "held_out": finds or held_out}
        settings["hypotheses"] = {name: repr(claim) for name, claim in claims.items()}
        enough = (count := tested.n_distinct) >= MIN_SEQUENCES
        few = f"{count} distinct prompts are too few for a verdict: test on {MIN_SEQUENCES} or more"

        def analyse(predictor: Any) -> xr.Dataset:
            search, trial = Trial(predictor, seen), Trial(predictor, tested)
            circuits: dict[str, Circuit] = {}
            for named in (claim.circuit for claim in claims.values()):
                if repr(named) not in circuits:
                    found = named(search) if callable(named) else named
                    circuits[repr(named)] = Circuit(found, model=predictor)
            results = {
                name: _judged(claim, circuits[repr(claim.circuit)], trial, each, enough)
                for name, claim in claims.items()
            }
            result = stack(results, "hypothesis", list(claims))
            result = result.isel(hypothesis=0) if isinstance(hypothesis, Hypothesis) else result
            notes = trial.replacements.warnings() + ([] if enough else [few])
            return finished("check", dict(result), settings=settings, warnings=notes)

        return analyse

    result = lift(model, prepare)
    if "step" in result.dims:
        supported, refuted = (result["verdict"] == word for word in ("supported", "refuted"))
        result["became_true"], result["ceased"] = (
            first_step(supported),
            ceased_at(supported, refuted),
        )
    return result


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
    criteria = list(claim.criteria(circuit, trial))
    if not criteria or not all(isinstance(criterion, Criterion) for criterion in criteria):
        raise MixlensError(f"{type(claim).__name__}.criteria must yield one Criterion or more")
    found = [criterion.measured(alpha / len(criteria)) for criterion in criteria]
    if isinstance(claim.circuit, Role):
        criteria.append(Criterion(_ROLE, exactly(len(circuit.heads)), above=0))
        found.append(criteria[-1].measured(alpha))
    names = [criterion.name for criterion in criteria]
    if len(set(names)) < len(names) or any(np.ndim(estimate.value) for estimate in found):
        raise MixlensError(f"each criterion of {claim!r:.60} needs one value and a name of its own")
    above = [criterion.above is not None for criterion in criteria]
    margins = [float(criterion.above or criterion.below or 0) for criterion in criteria]
    outcomes = (
        list(map(outcome, found, margins, above)) if enough else ["inconclusive"] * len(names)
    )
    values = Estimate(*np.array(found, dtype=float).T)
    variables = {"verdict": verdict(outcomes), **values.at(0).variables("effect")}
    variables |= {"effect_name": names[0], "effect_margin": margins[0], "circuit": str(circuit)}
    columns = {"must_be": ["above" if rises else "below" for rises in above], "margin": margins}
    columns |= {"outcome": outcomes, "note": [criterion.note for criterion in criteria]}
    variables["reason"] = (
        "; ".join(
            f"{name} is {value:z.3g} [{low:z.3g}, {high:z.3g}] and must be {side} {bound:g}"
            for name, (value, low, high), side, bound, word in zip(
                names, found, columns["must_be"], margins, outcomes, strict=True
            )
            if word == variables["verdict"] != "supported"
        )
        if enough
        else "too few prompts"
    )
    variables |= values.variables("value", ["criterion"])
    variables |= {name: ("criterion", column) for name, column in columns.items()}
    return xr.Dataset(variables, {"criterion": names})


def seed_axes(result: xr.Dataset) -> list[str]:
    return [str(dim) for dim in result["verdict"].dims if str(dim).endswith("seed")]


def across_seeds(result: xr.Dataset) -> xr.Dataset:
    """What `check` on a sweep says of models trained this way, with the seed as the unit.

    Each criterion gets Student's interval for its mean over the seeds. A hypothesis is supported if
    all of those meet their margins and no seed refutes it, and refuted if one of them fails or every
    seed refutes it. One seed is inconclusive.

    Returns:
        `verdict`, `seeds`, `seeds_supported`, `seeds_refuted` and `value[criterion]`.
    """
    if not isinstance(result, xr.Dataset) or "outcome" not in result or not seed_axes(result):
        raise MixlensError("across_seeds needs the result of check on a sweep with a seed axis")
    claims = result.sizes.get("hypothesis", 1) * result.sizes.get("step", 1)
    alpha = provenance(result).get("settings", {}).get("alpha", ALPHA) / claims
    # How many heads a role has is no effect to average: a seed without any is refuted.
    pooled = result[["verdict", "value", "margin", "must_be"]].stack(run=seed_axes(result))
    pooled = pooled.drop_sel(criterion=_ROLE, errors="ignore")

    def pool(verdicts: Any, values: Any, margins: Any, sides: Any) -> tuple[Any, ...]:
        ran = verdicts != ""
        asked = (sides[:, ran] != "").any(axis=1)
        found, outcomes = np.full((3, len(values)), np.nan), []
        for index in np.flatnonzero(asked):
            each, run = values[index, ran], (sides[index] != "").argmax()
            found[:, index] = estimate = student(each.mean(), each, skewed=False)(
                alpha / asked.sum()
            )
            outcomes.append(outcome(estimate, margins[index, run], sides[index, run] == "above"))
        supported, refuted = ((verdicts == word).sum() for word in ("supported", "refuted"))
        outcomes += ["refuted"] if refuted == ran.sum() > 1 else ["inconclusive"] if refuted else []
        decided = verdict(outcomes) if supported or refuted else "inconclusive" if ran.any() else ""
        return decided, ran.sum(), supported, refuted, *found

    arrays = xr.apply_ufunc(
        pool,
        *pooled.values(),
        input_core_dims=[["run"], *[["criterion", "run"]] * 3],
        output_core_dims=[[]] * 4 + [["criterion"]] * 3,
        output_dtypes=[object, int, int, int, float, float, float],
        vectorize=True,
    )
    names = ["seeds", "seeds_supported", "seeds_refuted", "value", "value_low", "value_high"]
    variables = {"verdict": arrays[0].astype(str), **dict(zip(names, arrays[1:], strict=True))}
    return with_provenance(xr.Dataset(variables, attrs=result.attrs), analysis="across_seeds")
