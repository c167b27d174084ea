"""Which parts carry a mechanism, where a fit fails, and the probes and patterns behind both."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from mixlens.errors import require_choice
from mixlens.interp.plots.heads import effects_over_training, heat_map
from mixlens.interp.plots.style import (
    BLUE,
    GREY,
    INK,
    RED,
    axes,
    curve,
    finish,
    label,
    reduce,
    step_axis,
    text,
)
from mixlens.interp.results.axes import require
from mixlens.interp.results.joining import by_part
from mixlens.interp.results.timeline import last_checkpoint


def attribution(
    result: xr.Dataset,
    *,
    mechanism: str | None = None,
    variable: str = "weight_change",
    ax: Axes | None = None,
) -> Axes:
    """The change of each weight without each part; a star marks a poor fit after the knockout.

    With `mechanism`, a series is drawn over training instead. `variable` may be "shapley".
    """
    require_choice("variable", variable, ["weight_change", "shapley"])
    require(result, variable, "attribute")
    unit = "change of weight" if variable == "weight_change" else "Shapley value"
    if mechanism is not None:
        require_choice("mechanism", mechanism, result["mechanism"].values.tolist())
        result = result.sel(mechanism=[mechanism])
    if mechanism is not None and "step" in result.dims:
        names = [variable, f"{variable}_low", f"{variable}_high"]
        parts = xr.Dataset({name: by_part(result, name) for name in names})
        ax = effects_over_training(parts, variable=variable, ax=ax)
        return finish(ax, label("step"), f"{unit} of {text(mechanism)}")
    result = last_checkpoint(result, variable)
    values = reduce(by_part(result, variable), "part", "mechanism")
    poor = reduce(by_part(result, "poor_fit"), "part").sel(part=values["part"]) > 0.5
    marked = [
        f"{n}{'*' * bool(p)}" for n, p in zip(values["part"].values, poor.values, strict=True)
    ]
    ax = heat_map(values.assign_coords(part=marked), unit, axes(ax, (5.2, 4.2)), limit=1)
    ax.set(xlabel="", ylabel="knocked out" + " (* poor fit)" * bool(poor.any()))
    if "step" in result.coords:
        ax.set_title(f"step {result['step'].item()}", fontsize=10)
    return ax


def residuals(result: xr.Dataset, *, by: str = "position", ax: Axes | None = None) -> Axes:
    """Where the fit fails: its KL by "position", or by "token" its error in each probability."""
    require_choice("by", by, ["position", "token"])
    require(result, "residual", "residuals")
    ax, result = axes(ax), last_checkpoint(result, "residual")
    if by == "token":
        return heat_map(reduce(result["residual"], "token", "next"), "probability: model − fit", ax)
    curve(ax, result, "fit_kl_by_position", "position", color=INK)
    ax.set_ylim(bottom=0)
    return finish(ax, "position", "KL(model ‖ fit) (nats)")


def markov_probes(result: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """Bigram utilisation and retrieval proximity over training."""
    require(result, "bigram_utilisation", "markov_probes")
    ax = axes(ax)
    curve(ax, result, "bigram_utilisation", "step", color=BLUE, label="bigram utilisation")
    curve(
        ax, result, "retrieval_proximity", "step", color=RED, ls="--", label="retrieval proximity"
    )
    ax.axhline(0.5, color=GREY, linewidth=1, linestyle=":", label="chance proximity")
    step_axis(ax, result["step"].values)
    ax.set_ylim(0, 1.02)
    return finish(ax, label("step"), "probe")


def pattern_scores(
    result: xr.Dataset, *, pattern: str = "induction", ax: Axes | None = None
) -> Axes:
    """Each head's score on one pattern: over training, or of one model as a layer × head map."""
    require(result, "score", "pattern_scores")
    require_choice("pattern", pattern, result["pattern"].values.tolist())
    result, unit = result.sel(pattern=pattern), f"{text(pattern).replace('_', ' ')} score"
    if "step" not in result.dims:
        return heat_map(reduce(result["score"], "layer", "head"), unit, axes(ax), limit=1)
    return finish(effects_over_training(result, variable="score", ax=ax), label("step"), unit)


def attention_map(result: xr.Dataset, *, layer: int, head: int, ax: Axes | None = None) -> Axes:
    """One head's attention, with the tokens along both axes. Of a series, the last checkpoint."""
    require(result, "attention", "attention_maps")
    ax, result = axes(ax, (4.2, 4.0)), last_checkpoint(result, "attention")
    weights = reduce(result["attention"].sel({"layer": layer, "head": head}), "query", "key")
    ax.imshow(np.sqrt(weights.values), cmap="Blues", vmin=0, vmax=1)
    tokens = [f"{token:g}" for token in reduce(result["token"], "query").values]
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_ticks(range(len(tokens)), tokens, fontsize=5)
    ax.tick_params(length=0)
    ax.set(xlabel="key", ylabel=f"query of {layer}.{head} (shade: √weight)")
    return ax


def ood_by_diversity(result: xr.Dataset, *, x: str = "n_chains", ax: Axes | None = None) -> Axes:
    """OOD KL at the end of training, and at its lowest, over the sweep's diversity."""
    require(result, "ood_kl", "phase_diagram")
    ax, kl = axes(ax), result["ood_kl"]
    both = xr.Dataset(
        {
            "final": last_checkpoint(result, "ood_kl")["ood_kl"].drop_vars("step", errors="ignore"),
            "lowest": kl.min("step"),
        }
    )
    curve(ax, both, "final", x, color=INK, marker="o", label="at the end")
    curve(ax, both, "lowest", x, color=BLUE, marker="s", linestyle="--", label="lowest in training")
    ax.set_xscale("log")
    ax.set_xticks(kl[x].values, [f"{value:g}" for value in kl[x].values])
    ax.minorticks_off()
    ax.set_ylim(bottom=0)
    return finish(ax, label(x), "OOD KL (nats)")
