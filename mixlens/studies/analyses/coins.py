"""Response curves and the Markov test on coins, and the Bayes paper's claims about them."""

from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any

import xarray as xr
from matplotlib.figure import Figure
from pydantic import Field

from mixlens.interp import plots
from mixlens.interp.analyses.by_task.coins import markov_test, response_curve
from mixlens.interp.results.axes import run_axes, slices
from mixlens.interp.results.timeline import last_checkpoint
from mixlens.interp.stats.verdicts import above, below
from mixlens.models.config import Count, ModelConfig
from mixlens.studies.analyses.analysis import StudyAnalysis
from mixlens.studies.analyses.layout import panels
from mixlens.studies.analyses.prompted import (
    HEADLINE_LENGTH,
    SIZE,
    OnPrompts,
    headline,
    intact_of,
    require_room,
)
from mixlens.studies.claims.finding import Finding, estimate_of, finding
from mixlens.tasks.capabilities import require_flips
from mixlens.tasks.task import Task

NO_BETTER = 0.01
LITTLE_LEARNT = 0.25


class Response(OnPrompts):
    main = "p_heads"

    n_sequences: Annotated[int, Field(ge=1, le=10**6)] = 40
    completion: Annotated[int, Field(ge=0)] = 0

    def check(self, task: Task, model: ModelConfig) -> None:
        super().check(require_flips(task), model)

    def measure(self, source: Any, task: Task | None = None) -> xr.Dataset:
        return response_curve(source, task, **self.options())

    def figures(self, result: xr.Dataset) -> Iterator[tuple[str, Figure]]:
        axes, intact = run_axes(result), intact_of(result)
        draw = [plots.response_curve]
        yield "response_by_length", panels(intact, axes, draw, size=(4.6, 3.8))
        yield (
            "response_against_bayes",
            panels(intact, [*axes, "length"], draw, size=SIZE, share=False),
        )
        errors = [partial(plots.response_error, region=name) for name in ("inside", "outside")]
        yield "response_error", panels(intact, axes, errors, size=(5, 3.3), across=True)
        if "part" in result.dims:
            # Head numbers mean nothing across seeds, so each seed has a panel.
            each, at = axes + run_axes(result, seeds=True), headline(result, "p_heads")
            yield "response_under_knockouts", panels(at, each, draw, size=SIZE)
            if at["length"] != result["length"][-1]:
                longest = result.isel(length=-1)
                yield "response_under_knockouts_long", panels(longest, each, draw, size=SIZE)

    def findings(self, result: xr.Dataset) -> Iterator[Finding]:
        for where, part in slices(intact_of(last_checkpoint(result, "error")), run_axes(result)):
            for region in ("inside", "outside"):
                at, lengths = (
                    headline(part.sel(region=region), "error"),
                    slices(part.sel(region=region), ["length"]),
                )
                others = [
                    f"{one['length'].item()}: {estimate_of(one, 'advantage'):.3f}"
                    for _, one in lengths
                ]
                gain = estimate_of(at, "advantage")
                measured = (
                    f"error {at['error'].mean():.3f} against Bayes's {at['bayes_error'].mean():.3f} "
                    f"at length {at['length'].item()}: an advantage of {gain:.3f}\n"
                    f"by length, {'; '.join(others)}"
                )
                if region == "inside":
                    claim, verdict = "Inside the training biases it beats Bayes", above(gain, 0)
                else:
                    claim = f"Outside them it is no better than Bayes, to {NO_BETTER}"
                    verdict = below(gain, NO_BETTER)
                yield finding(claim, measured, verdict, where)


class MarkovTest(StudyAnalysis):
    main = "transition"

    n_sequences: Annotated[int, Field(ge=2, le=10**7)] = 1000
    length: Count = HEADLINE_LENGTH
    stay: Annotated[list[float], Field(min_length=2, max_length=2)] = [0.7, 0.8]  # noqa: RUF012

    def check(self, task: Task, model: ModelConfig) -> None:
        super().check(task, model)
        require_flips(task).markov_prompts(1, 1, stay=(self.stay[0], self.stay[1]), seed=0)
        require_room(task, model, self.length)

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
            learnt = estimate_of(shares, "dependence")
            measured = (
                f"P(H | H) − P(H | T) is {learnt:.3f} of the chain's; NLL "
                f"{estimate_of(model, 'nll'):.3f}, Bayes {bayes['nll'].mean():.3f}, "
                f"chain {chain['nll'].mean():.3f}"
            )
            claim = f"Little is learnt of a Markov chain: under {LITTLE_LEARNT} of its dependence"
            yield finding(claim, measured, below(learnt, LITTLE_LEARNT), where)
