"""KL and the phases by context length."""

from collections.abc import Iterator
from functools import partial
from typing import Any, Literal

import xarray as xr
from matplotlib.figure import Figure

from mixlens.interp import plots
from mixlens.interp.analyses.mechanisms.context import decompose_by_context, kl_by_context
from mixlens.interp.results.axes import along_diversity, diversity_axis, in_space, run_axes
from mixlens.interp.results.timeline import last_checkpoint
from mixlens.interp.stats.verdicts import above, below
from mixlens.studies.analyses.analysis import StudyAnalysis
from mixlens.studies.analyses.decomposition import LARGE, Fitted
from mixlens.studies.analyses.layout import panels
from mixlens.studies.claims.finding import Finding, estimate_of, finding, seed_mean
from mixlens.tasks.task import Task

STALLED = 0.25


class Context(StudyAnalysis):
    """`claims` judges early ascent and bounded efficacy, which need thousands of sequences."""

    main = "kl"

    claims: bool = False

    def measure(self, source: Any, task: Task | None = None) -> xr.Dataset:
        return kl_by_context(source, task, **self.options("claims"))

    def figures(self, result: xr.Dataset) -> Iterator[tuple[str, Figure]]:
        draws = [partial(plots.kl_by_context, data=data) for data in ("id", "ood")]
        yield "kl_by_context", panels(result, run_axes(result), draws)

    def findings(self, result: xr.Dataset) -> Iterator[Finding]:
        if not self.claims:
            return
        for where, runs in along_diversity(last_checkpoint(result, "kl").sel(data="ood")):
            title, fewest = next(iter(runs.items()))
            rise = estimate_of(fewest, "early_rise")
            others = ", ".join(f"{run['early_rise'].mean():+.3f}" for run in runs.values())
            measured = f"from contexts 1-4 to 5-16: {rise:+.3f} at {title}; by n: {others}"
            yield finding(
                "Early ascent: with few chains, OOD KL first grows with the context",
                measured,
                above(rise, 0),
                where,
            )
            if "BICL" in fewest["mechanism"]:
                fall = estimate_of(fewest, "late_fall")
                possible = fewest["mechanism_late_fall"].sel(mechanism="BICL").mean().item()
                others = ", ".join(f"{run['late_fall'].mean():.3f}" for run in runs.values())
                yield finding(
                    f"Bounded efficacy: with few chains, late gains are under {STALLED} of BICL's",
                    f"from the second quarter to the last, OOD KL falls by {fall:.3f} at {title}, "
                    f"and BICL's by {possible:.3f}; by n: {others}",
                    below(fall, STALLED * possible),
                    where,
                )


class ContextPhases(Fitted):
    main = "weight"

    space: Literal["logit", "probability", "both"] = "probability"

    def measure(self, source: Any, task: Task | None = None) -> xr.Dataset:
        return decompose_by_context(source, task, **self.options())

    def figures(self, result: xr.Dataset) -> Iterator[tuple[str, Figure]]:
        axes, y = run_axes(result), diversity_axis(result)
        draw = partial(plots.phase_diagram, x="context", y=y)
        last = last_checkpoint(result, "r2")
        yield "phases_by_context", panels(last, [a for a in axes if a != y], [draw], **LARGE)
        if result.sizes.get("step", 1) > 1:
            draw = partial(plots.phase_diagram, y="context")
            yield "phases_by_context_and_step", panels(result, axes, [draw], size=(3.9, 3.2))

    def findings(self, result: xr.Dataset) -> Iterator[Finding]:
        if not {"ULBA", "BLBA", "UICL", "BICL"} <= set(result["mechanism"].values):
            return
        last = last_checkpoint(in_space(result, None), "r2")
        learning = last["weight"].sel(mechanism=["UICL", "BICL"]).sum("mechanism", skipna=False)
        longest = last_checkpoint(last.assign(learning=learning), "learning", "context")["learning"]
        short = learning.sel(context=8, method="nearest")
        shifts = last.assign(shift=longest - short, longest=longest)
        for where, runs in along_diversity(shifts):
            # Where both kinds are present, so that there is weight to move.
            title = min(runs, key=lambda name: abs(runs[name]["longest"].mean().item() - 0.5))
            shift = seed_mean(runs[title]["shift"])
            others = ", ".join(f"{run['shift'].mean():+.2f}" for run in runs.values())
            yield finding(
                "Retrieval against learning: a longer context moves weight to in-context learning",
                f"UICL + BICL from contexts 5-8 to the longest: {shift:+.2f} at {title}, the most "
                f"even mix; by n: {others}",
                above(shift, 0),
                where,
            )
