"""The coin experiments of the Bayes paper, and its claims."""

from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any

import numpy as np
import xarray as xr
from matplotlib.figure import Figure
from pydantic import Field

from mixlens.errors import MixlensError
from mixlens.interp import plots
from mixlens.interp.endpoints import as_lengths, prompts_of
from mixlens.interp.influence import N_DISTANCES, causal_profile
from mixlens.interp.interventions import INTACT
from mixlens.interp.knockouts import DRAWS
from mixlens.interp.plots.style import last_checkpoint
from mixlens.interp.replacements import Ablation
from mixlens.interp.responses import markov_test, require_flips, response_curve
from mixlens.interp.span import attention_span
from mixlens.models.config import Count, ModelConfig, resolve
from mixlens.studies.analyses.analysis import (
    Finding,
    StudyAnalysis,
    panels,
    require_parts,
    run_axes,
    slices,
)
from mixlens.studies.analyses.claims import Measured
from mixlens.tasks.task import Task

HEADLINE_LENGTH = 100
NO_BETTER = 0.01
LITTLE_LEARNT = 0.25
_SIZE = 3.7, 3.3


def _headline(result: xr.Dataset, variable: str) -> xr.Dataset:
    """The last checkpoint, at the length nearest to the paper's."""
    result = last_checkpoint(result, variable)
    if "length" in result.dims:
        result = result.sel(length=HEADLINE_LENGTH, method="nearest")
    return result


def _intact(result: xr.Dataset) -> xr.Dataset:
    return result.sel(part=INTACT) if "part" in result.dims else result


class _OnPrompts(StudyAnalysis):
    length: list[int] | int = HEADLINE_LENGTH
    knockouts: list[str] | str | None = None
    ablation: Ablation = "noise"
    draws: Count = DRAWS

    def check(self, task: Task, model: ModelConfig) -> None:
        super().check(task, model)
        _require_room(task, model, max(as_lengths(self.length)) + getattr(self, "completion", 0))
        require_parts(self.knockouts, task, model)


def _require_room(task: Task, model: ModelConfig, length: int) -> None:
    needed, room = prompts_of(task, 16, length, 0).tokens.shape[1], resolve(model, task).n_ctx
    if needed > (room or 0):
        raise MixlensError(f"a prompt has {needed} tokens, but model.n_ctx is {room}: raise that")


class Response(_OnPrompts):
    main = "p_heads"

    n_sequences: Annotated[int, Field(ge=1, le=10**6)] = 40
    completion: Annotated[int, Field(ge=0)] = 0

    def check(self, task: Task, model: ModelConfig) -> None:
        super().check(require_flips(task), model)

    def measure(self, source: Any, task: Task | None = None) -> xr.Dataset:
        return response_curve(source, task, **self.options())

    def figures(self, result: xr.Dataset) -> Iterator[tuple[str, Figure]]:
        axes, intact = run_axes(result), _intact(result)
        draw = [plots.response_curve]
        yield "response_by_length", panels(intact, axes, draw, size=(4.6, 3.8))
        yield (
            "response_against_bayes",
            panels(intact, [*axes, "length"], draw, size=_SIZE, share=False),
        )
        errors = [partial(plots.response_error, region=name) for name in ("inside", "outside")]
        yield "response_error", panels(intact, axes, errors, size=(5, 3.3), across=True)
        if "part" in result.dims:
            # Head numbers mean nothing across seeds, so each seed has a panel.
            each, at = axes + run_axes(result, seeds=True), _headline(result, "p_heads")
            yield "response_under_knockouts", panels(at, each, draw, size=_SIZE)
            if at["length"] != result["length"][-1]:
                longest = result.isel(length=-1)
                yield "response_under_knockouts_long", panels(longest, each, draw, size=_SIZE)

    def findings(self, result: xr.Dataset) -> Iterator[Finding]:
        for where, part in slices(_intact(last_checkpoint(result, "error")), run_axes(result)):
            for region in ("inside", "outside"):
                at, lengths = (
                    _headline(part.sel(region=region), "error"),
                    slices(part.sel(region=region), ["length"]),
                )
                others = [
                    f"{one['length'].item()}: {Measured.of(one, 'advantage'):.3f}"
                    for _, one in lengths
                ]
                gain = Measured.of(at, "advantage")
                measured = (
                    f"error {at['error'].mean():.3f} against Bayes's {at['bayes_error'].mean():.3f} "
                    f"at length {at['length'].item()}: an advantage of {gain:.3f}\n"
                    f"by length, {'; '.join(others)}"
                )
                if region == "inside":
                    claim, verdict = "Inside the training biases it beats Bayes", gain.above(0)
                else:
                    claim = f"Outside them it is no better than Bayes, to {NO_BETTER}"
                    verdict = gain.below(NO_BETTER)
                yield Finding(claim, measured, verdict, where)


class Span(_OnPrompts):
    main = "span"

    n_distances: Annotated[int, Field(ge=0)] = N_DISTANCES

    def measure(self, source: Any, task: Task | None = None) -> xr.Dataset:
        return attention_span(source, task, **self.options())

    def figures(self, result: xr.Dataset) -> Iterator[tuple[str, Figure]]:
        runs = run_axes(result)
        axes = runs + ["length"] * ("length" in result.dims)
        fits = [partial(plots.span, variable=name) for name in ("span", "temperature")]
        several = "part" in result.dims or result.sizes.get("step", 1) > 1
        yield "span", panels(result, axes if several else runs, fits, size=_SIZE)
        if "influence" in result:
            yield "causal_profile", panels(result, axes, [plots.causal_profile], size=(4.4, 3.4))
        if "head_distance" in result:
            draw = [partial(plots.head_map, variable="head_distance")]
            each = runs + run_axes(result, seeds=True)
            yield "head_distance", panels(_headline(result, "span"), each, draw, share=False)

    def findings(self, result: xr.Dataset) -> Iterator[Finding]:
        for where, part in slices(last_checkpoint(result, "span"), run_axes(result)):
            at = _intact(_headline(part, "span"))
            gain = Measured.of(at, "tempering_gain")
            temperature = Measured.over_seeds(xr.ufuncs.log(at["temperature"])).mapped(np.exp)
            measured = (
                f"RMSE {at['rmse_tempered'].mean():.3f} against {at['rmse_bayes'].mean():.3f} at "
                f"length {at['length'].item()}: a gain of {gain:.3f}; t = {temperature:.1f}\n"
                f"explanation: {_tally(at)}"
            )
            yield Finding("Tempered Bayes fits better than Bayes", measured, gain.above(0), where)
            if "part" in part.dims:
                for _, one in slices(part, ["length"] * ("length" in part.dims)):
                    yield _shortening(one, where)


def _tally(result: xr.Dataset) -> str:
    names = result["explanation"].values.reshape(-1).tolist()
    return ", ".join(f"{name} {names.count(name)}" for name in sorted(set(names) - {""}))


def _shortening(result: xr.Dataset, where: str) -> Finding:
    """A shorter best window is a shorter span only where a window explains the predictor."""
    others = result.drop_sel(part=INTACT)
    span, temperature = (
        Measured.over_seeds(
            xr.ufuncs.log(others[name] / _intact(result)[name]).mean("part")
        ).mapped(np.exp)
        for name in ("span", "temperature")
    )
    measured = (
        f"the best window changes by a factor of {span:.2f}, the temperature by {temperature:.2f}\n"
        f"explanation of the knockouts: {_tally(others)}"
    )
    verdict = span.below(1)
    if verdict == "reproduced" and (others["explanation"] == "windowed").mean() <= 0.5:
        verdict, measured = "inconclusive", f"{measured}; most are no window"
    claim = f"Knockouts shorten the attention span at length {result['length'].item()}"
    return Finding(claim, measured, verdict, where)


class Profile(StudyAnalysis):
    main = "influence"

    n_sequences: Annotated[int, Field(ge=1, le=10**6)] = 64
    length: Annotated[int, Field(ge=2)] | None = None
    knockouts: list[str] | str | None = None
    ablation: Ablation = "noise"
    n_distances: Annotated[int, Field(ge=2)] = N_DISTANCES

    def check(self, task: Task, model: ModelConfig) -> None:
        super().check(task, model)
        if self.length:
            _require_room(task, model, self.length)
        require_parts(self.knockouts, task, model)

    def measure(self, source: Any, data: Any = None, **inputs: Any) -> xr.Dataset:
        return causal_profile(source, data, **self.options(), **inputs)

    def figures(self, result: xr.Dataset) -> Iterator[tuple[str, Figure]]:
        yield "profile", panels(result, run_axes(result), [plots.causal_profile], size=(4.4, 3.4))


class MarkovTest(StudyAnalysis):
    main = "transition"

    n_sequences: Annotated[int, Field(ge=2, le=10**7)] = 1000
    length: Count = HEADLINE_LENGTH
    stay: Annotated[list[float], Field(min_length=2, max_length=2)] = [0.7, 0.8]  # noqa: RUF012

    def check(self, task: Task, model: ModelConfig) -> None:
        super().check(task, model)
        require_flips(task).markov_prompts(1, 1, stay=(self.stay[0], self.stay[1]), seed=0)
        _require_room(task, model, self.length)

    def measure(self, source: Any, task: Task | None = None) -> xr.Dataset:
        return markov_test(source, task, **self.options())

    def figures(self, result: xr.Dataset) -> Iterator[tuple[str, Figure]]:
        draw = [plots.markov_test]
        yield "markov_test", panels(result, run_axes(result), draw, size=(4.6, 3.6), share=False)

    def findings(self, result: xr.Dataset) -> Iterator[Finding]:
        for where, part in slices(last_checkpoint(result, "nll"), run_axes(result)):
            model, chain, bayes = (part.sel(predictor=name) for name in ("model", "chain", "bayes"))
            if not (whole := chain["dependence"].mean().item()):
                continue
            shares = model[["dependence", "dependence_low", "dependence_high"]] / whole
            learnt = Measured.of(shares, "dependence")
            measured = (
                f"P(H | H) − P(H | T) is {learnt:.3f} of the chain's; NLL "
                f"{Measured.of(model, 'nll'):.3f}, Bayes {bayes['nll'].mean():.3f}, "
                f"chain {chain['nll'].mean():.3f}"
            )
            claim = f"Little is learnt of a Markov chain: under {LITTLE_LEARNT} of its dependence"
            yield Finding(claim, measured, learnt.below(LITTLE_LEARNT), where)
