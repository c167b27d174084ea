"""Temperature, window and causal profile, and the Bayes paper's claims about them."""

from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any

import numpy as np
import xarray as xr
from matplotlib.figure import Figure
from pydantic import Field

from mixlens.interp import plots
from mixlens.interp.analyses.bayes.causal_profile import N_DISTANCES, causal_profile
from mixlens.interp.analyses.bayes.span import attention_span
from mixlens.interp.interventions.knockout import INTACT
from mixlens.interp.interventions.replacements import Ablation
from mixlens.interp.results.axes import run_axes, slices
from mixlens.interp.results.timeline import last_checkpoint
from mixlens.interp.stats.verdicts import above, below
from mixlens.models.config import ModelConfig
from mixlens.studies.analyses.analysis import StudyAnalysis, require_parts
from mixlens.studies.analyses.layout import panels
from mixlens.studies.analyses.prompted import (
    SIZE,
    OnPrompts,
    headline,
    intact_of,
    require_room,
)
from mixlens.studies.claims.finding import Finding, estimate_of, finding, seed_mean
from mixlens.tasks.task import Task


class Span(OnPrompts):
    main = "span"

    n_distances: Annotated[int, Field(ge=0)] = N_DISTANCES

    def measure(self, source: Any, task: Task | None = None) -> xr.Dataset:
        return attention_span(source, task, **self.options())

    def figures(self, result: xr.Dataset) -> Iterator[tuple[str, Figure]]:
        runs = run_axes(result)
        axes = runs + ["length"] * ("length" in result.dims)
        fits = [partial(plots.span, variable=name) for name in ("span", "temperature")]
        several = "part" in result.dims or result.sizes.get("step", 1) > 1
        yield "span", panels(result, axes if several else runs, fits, size=SIZE)
        if "influence" in result:
            yield "causal_profile", panels(result, axes, [plots.causal_profile], size=(4.4, 3.4))
        if "head_distance" in result:
            draw = [partial(plots.head_map, variable="head_distance")]
            each = runs + run_axes(result, seeds=True)
            yield "head_distance", panels(headline(result, "span"), each, draw, share=False)

    def findings(self, result: xr.Dataset) -> Iterator[Finding]:
        for where, part in slices(last_checkpoint(result, "span"), run_axes(result)):
            at = intact_of(headline(part, "span"))
            gain = estimate_of(at, "tempering_gain")
            temperature = seed_mean(xr.ufuncs.log(at["temperature"])).mapped(np.exp)
            measured = (
                f"RMSE {at['rmse_tempered'].mean():.3f} against {at['rmse_bayes'].mean():.3f} at "
                f"length {at['length'].item()}: a gain of {gain:.3f}; t = {temperature:.1f}\n"
                f"explanation: {_tally(at)}"
            )
            yield finding("Tempered Bayes fits better than Bayes", measured, above(gain, 0), where)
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
        seed_mean(xr.ufuncs.log(others[name] / intact_of(result)[name]).mean("part")).mapped(np.exp)
        for name in ("span", "temperature")
    )
    measured = (
        f"the best window changes by a factor of {span:.2f}, the temperature by {temperature:.2f}\n"
        f"explanation of the knockouts: {_tally(others)}"
    )
    verdict = below(span, 1)
    if verdict == "supported" and (others["explanation"] == "windowed").mean() <= 0.5:
        verdict, measured = "inconclusive", f"{measured}; most are no window"
    claim = f"Knockouts shorten the attention span at length {result['length'].item()}"
    return finding(claim, measured, verdict, where)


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
            require_room(task, model, self.length)
        require_parts(self.knockouts, task, model)

    def measure(self, source: Any, data: Any = None, **inputs: Any) -> xr.Dataset:
        return causal_profile(source, data, **self.options(), **inputs)

    def figures(self, result: xr.Dataset) -> Iterator[tuple[str, Figure]]:
        yield "profile", panels(result, run_axes(result), [plots.causal_profile], size=(4.4, 3.4))
