"""Figures of interventions: each effect beside its control, with the interval that is judged."""

import re
from collections.abc import Iterable, Mapping

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mixlens.catalogue.layout import Figures, Panels
from mixlens.claims import causes
from mixlens.claims.causes import AXIS, CLAMPED, FROZEN, PLAIN
from mixlens.claims.judging import Evidence, conditions, evidence_of
from mixlens.interp import plots
from mixlens.interp.axes import (
    finished_only,
    in_space,
    last_checkpoint,
    run_axes,
)
from mixlens.interp.plots.keys import Page
from mixlens.interp.plots.spacing import SMALL
from mixlens.interp.plots.style import (
    BLUE,
    GREY,
    INK,
    ORANGE,
    axes,
    colours,
    curve,
    finish,
    finish_over_training,
    text,
    title,
)
from mixlens.models.sweep import folder_name

_CASES = {
    PLAIN: "plain training",
    CLAMPED[0]: "a head clamped to the previous token",
    CLAMPED[1]: "control: clamped to uniform",
    FROZEN[0]: "last MLP frozen",
    FROZEN[1]: "control: first MLP frozen",
}
_CAPTION = (
    "BLBA retrieves a training chain. BICL counts the context's pairs. A weight is a mechanism's "
    "share of the prediction.\nA swap scores 1 if the model predicts by the donor's chain, and at "
    "most 0 if it ignores the donor.\nBars: mean over seeds, with its 95% interval. Curves: mean "
    "and range over seeds. *The mechanisms fit poorly (R² < 0.8)."
)


def _bars(
    ax: Axes, groups: Iterable[str], series: Mapping[str, tuple[str, list[Evidence]]], ylabel: str
) -> Axes:
    """In each group, a bar for each series. Those come by name, with their colour."""
    width = 0.8 / len(series)
    for index, (name, (colour, bars)) in enumerate(series.items()):
        x = np.arange(len(bars)) - 0.4 + width * (index + 0.5)
        value, low, high = np.array([bar.mean for bar in bars]).T
        ax.bar(x, value, 0.9 * width, color=colour, label=text(name))
        ax.vlines(x, low, high, color=INK, linewidth=1)
    ax.set_xticks(range(len(x)), list(map(text, groups)))
    ax.axhline(0, color=INK, linewidth=0.6)
    return finish(ax, "", ylabel)


def _weights(fit: xr.Dataset, mechanism: str) -> list[Evidence]:
    """Intact, and then with each layer clamped, from the last to the first."""
    own = fit.sel(mechanism=mechanism)
    after = [evidence_of(own.sel(layer=layer), "weight_after") for layer in fit["layer"][::-1]]
    return [each.within() for each in (evidence_of(own, "weight"), *after)]


def _marked(fit: xr.Dataset, name: str) -> str:
    return f"{name}*" if fit["poor_fit"].any() else name


def clamp_bars(result: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    fit = last_checkpoint(result, "r2")
    series = {m: (c, _weights(fit, m)) for m, c in colours(fit["mechanism"].values).items()}
    groups = [_marked(fit.sel(layer=n), f"layer {n}") for n in fit["layer"].values[::-1]]
    ax = _bars(axes(ax), ["intact", *groups], series, "weight")
    ax.set_xlabel(f"clamped to {fit['pattern'].item()} (* poor fit)")
    return ax


def _interchange_bars(result: xr.Dataset, ax: Axes) -> None:
    best = causes.at_best_depth(result)
    groups = {
        "score": "a learnt\nsubspace",
        "score_random": "control:\na random one",
        "score_unswapped": "control:\nno swap",
    }
    bars = [evidence_of(best, name).within(-np.inf) for name in groups]
    _bars(ax, groups.values(), {f"swapped after {best['after'].item()}": (BLUE, bars)}, "score")


def _survival_bars(result: xr.Dataset, ax: Axes) -> None:
    fits, series = causes.where_each_leads(result), {}
    for name, fit in fits.items():
        intact, last, *_, first = _weights(fit, name)
        when = f"at step {fit['step'].item()}" if "step" in fit.coords else "at the end"
        series[f"{name} {when}"] = colours(fits)[name], [intact, last, first]
    poor = xr.Dataset({"poor_fit": fits["BLBA"]["poor_fit"] | fits["BICL"]["poor_fit"]})
    names = {-1: "last layer\nuniform", 0: "control: first\nlayer uniform"}
    groups = [_marked(poor.isel(layer=layer), name) for layer, name in names.items()]
    _bars(ax, ["intact", *groups], series, "weight")


def _graft_bars(result: xr.Dataset, ax: Axes) -> None:
    own, last = result.sel(mechanism="BICL"), causes.last_mlp(result)
    parts = {}
    for name in sorted(own["part"].values.tolist(), key=lambda name: name != last):
        words = f"heads of layer {name[:-2]}" if re.fullmatch(r"\d+\.\*", name) else name
        part = own.sel(part=name)
        parts[_marked(part, f"the last MLP,\n{name}" if name == last else f"control:\n{words}")] = (
            part
        )
    series = {
        label: (colour, [evidence_of(part, name).within(-1) for part in parts.values()])
        for name, label, colour in (
            ("weight_change", f"grafted from step {own['step'].item()}", BLUE),
            ("control_change", "control: as large a random change", GREY),
        )
    }
    _bars(ax, parts, series, "change of BICL's weight")


def _curves(runs: xr.Dataset, cases: tuple[str, str], ax: Axes) -> None:
    runs = runs.sel(mechanism="BICL", step=runs["step"] > 0)
    for case, colour, dash in zip(
        (PLAIN, *cases), (INK, BLUE, ORANGE), ("-", "-", "--"), strict=True
    ):
        own = runs.sel({AXIS: case})
        curve(ax, own, "weight", "step", label=_CASES[case], color=colour, linestyle=dash)
    finish_over_training(ax, runs, "weight of BICL").set_ylim(0, 1)


def _story(runs: xr.Dataset, others: Mapping[str, xr.Dataset]) -> Figure:
    figure = Page((8, 8.5))
    grid = list(map(axes, figure.subplot_mosaic("12;3.;45").values()))
    clamps, swaps, grafts = others["clamps"], others["interchange"], others["grafts"]
    learning = causes.where_each_leads(clamps)["BICL"]["step"].item()
    early = grafts["step"].sel(step=learning, method="nearest").item()
    _survival_bars(clamps, grid[0])
    _interchange_bars(swaps, grid[1])
    _graft_bars(grafts.sel(step=early), grid[2])
    _curves(runs, CLAMPED, grid[3])
    _curves(runs, FROZEN, grid[4])
    titles = (
        "Does BLBA survive uniform attention, and BICL die?",
        "Does a subspace carry which chain it is?",
        "Does an early last MLP bring BICL back?",
        "Does a ready previous-token head speed BICL up?",
        "Does a frozen last MLP keep BICL from fading?",
    )
    survives, dies = causes.clamp_findings(clamps)
    findings = *causes.interchange_findings(swaps), *causes.graft_findings(grafts, early=early)
    verdicts = [f"survives: {survives.verdict}; dies: {dies.verdict}"]
    verdicts += [finding.verdict for finding in (*findings, *causes.training_findings(runs))]
    for index, (question, verdict) in enumerate(zip(titles, verdicts, strict=True)):
        title(grid[index], f"{index + 1}. {question}\n[{verdict}]")
    figure.supxlabel(_CAPTION, fontsize=SMALL)
    return figure


def story_figures(result: xr.Dataset, others: Mapping[str, xr.Dataset]) -> Figures:
    """The five causal tests of `markov-circuits` on one page, if a study has them all.

    Args:
        result: that of the analysis "causes".
        others: those of "clamps", "interchange" and "grafts".
    """
    if not all(PLAIN in each.get(AXIS, ()) for each in others.values()):
        return
    if not (set(_CASES) <= set(result[AXIS].values) and "control_change" in others["grafts"]):
        return
    if not list(causes.interchange_findings(others["interchange"])):
        return
    if others["clamps"].sizes["layer"] < 2 or not causes.is_markov(others["clamps"]):
        return
    each = conditions(finished_only(in_space(result, None)), AXIS)
    for _, runs in each:
        point = {axis: runs[axis].item() for axis in run_axes(result) if axis != AXIS}
        if all(value in r[axis] for r in others.values() for axis, value in point.items()):
            beside = {k: finished_only(r).sel({**point, AXIS: PLAIN}) for k, r in others.items()}
            name = f"circuits_{folder_name(point)}" if len(each) > 1 else "circuits"
            yield name, _story(runs, beside)


training_figures = Panels("causes", [plots.weights])
graft_figures = Panels("grafts", [plots.grafts], size=(5.2, 3.6), seeds="each")
clamp_figures = Panels("clamps", [clamp_bars], size=(5.2, 3.6))
interchange_figures = Panels("interchange", [plots.interchange], size=(4.2, 3.0))
task_vector_figures = Panels("task_vectors", [plots.task_vectors], size=(4.2, 3.4))
