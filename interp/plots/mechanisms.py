"""Which parts carry a mechanism, where a fit fails, and the probes and patterns behind both."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.patches import Patch, Rectangle
from matplotlib.ticker import MaxNLocator

from mixlens.errors import MixlensError, require_choice
from mixlens.interp.axes import diversity_names, last_checkpoint, require
from mixlens.interp.plots import cells
from mixlens.interp.plots.heads import effects_over_training, heat_map, largest_rows, weight_map
from mixlens.interp.plots.keys import colour_bar
from mixlens.interp.plots.spacing import SMALL, arranged, legend
from mixlens.interp.plots.style import (
    BLUE,
    GREY,
    INK,
    RED,
    axes,
    brief_text,
    curve,
    finish,
    finish_over_training,
    label,
    line_style,
    part_name,
    reduce,
    text,
    title,
    title_step,
)
from mixlens.interp.results import by_part

_HEADING: dict[str, Any] = {"fontsize": SMALL, "fontstyle": "italic", "va": "bottom"}


def attribution(
    result: xr.Dataset,
    *,
    mechanism: str | None = None,
    variable: str = "weight_change",
    ax: Axes | None = None,
) -> Axes:
    """How each mechanism's weight changes without each part, from `attribute`.

    A frame marks a mechanism that the part carries. A star marks a poor fit after the knockout, and
    the right edge says what the model then still reads. Of a series it shows the last checkpoint, and
    of many parts the 24 with the largest changes.

    Args:
        result: the result of that analysis.
        mechanism: draw this mechanism alone, and a series then as a map of parts and steps, in
            which poor fits are hatched.
        variable: "weight_change", or "shapley" if the result has it.
        ax: the axes to draw on; by default those of a new figure.

    Example:
        >>> model, task = ml.circuits.induction_model(), ml.MarkovMixture(length=16)
        >>> result = ml.attribute(model, task, n_sequences=20)
        >>> ax = ml.plots.attribution(result)
    """
    require_choice("variable", variable, ["weight_change", "shapley"])
    require(result, variable, "attribute")
    unit = "change of weight" if variable == "weight_change" else "Shapley value"
    if mechanism is not None:
        require_choice("mechanism", mechanism, result["mechanism"].values.tolist())
        result = result.sel(mechanism=[mechanism])
    if mechanism is not None and "step" in result.dims:
        return _attribution_over_training(result, variable, f"{unit} of {text(mechanism)}", ax)
    result = last_checkpoint(result, variable)
    values = reduce(by_part(result, variable), "part", "mechanism")
    ax = axes(ax, 1.3 + 0.17 * min(24, len(values)))
    poor = reduce(by_part(result, "poor_fit"), "part") > 0.5
    parts = weight_map(values, poor, unit, "knocked out", ax)
    if variable == "weight_change" and "carries" in result:
        _frame_carriers(ax, by_part(result, "carries").sel(part=parts))
    if "reads_after" in result:
        _label_reads(ax, by_part(result, "reads_after").sel(part=parts))
    return arranged(title_step(ax, result))


def _attribution_over_training(
    result: xr.Dataset, variable: str, unit: str, ax: Axes | None
) -> Axes:
    values = reduce(by_part(result, variable), "part", "step")
    poor = by_part(result, "poor_fit").where(by_part(result, "r2_after").notnull())
    poor = reduce(poor, "part", "step") >= 0.5
    rows, subset = largest_rows(values.where(~poor))
    names = [part_name(part) for part in values["part"].values[rows]]
    values = values[rows].assign_coords(part=names)
    ax = axes(ax, max(2.6, 1.3 + 0.15 * len(rows)))
    xs, ys = cells.edges(values["step"]), cells.edges(values["part"])
    colour_bar(ax, cells.paint(ax, xs, ys, values.values, cmap="BrBG", vmin=-1, vmax=1), unit)
    if poor[rows].any():
        cells.hatch(ax, poor.values[rows], xs, ys)
        legend(ax, {"poor fit": Patch(**cells.HATCH)})
    cells.label_axes(ax, values["step"], values["part"])
    ax.invert_yaxis()
    ax.set_ylabel(f"knocked out{subset}")
    return arranged(ax)


def _frame_carriers(ax: Axes, carries: xr.DataArray) -> None:
    """Frame each cell whose part carries its mechanism, in over half of the seeds."""
    places = np.argwhere(reduce(carries, "part", "mechanism").values > 0.5)
    for row, column in places:
        corner = column - 0.47, row - 0.45
        ax.add_patch(Rectangle(corner, 0.94, 0.9, fill=False, edgecolor=INK, linewidth=1.4))
    if len(places):
        ax.set_xlabel(f"{ax.get_xlabel()}\nframed: carried by the part")


def _label_reads(ax: Axes, reads: xr.DataArray) -> None:
    """Name what is read beside each row, unless the seeds that are averaged disagree."""
    rows = reads.transpose("part", ...).values.reshape(reads.sizes["part"], -1)
    names = [text(row[0]) if len(set(row)) == 1 else "varies" for row in rows]
    if any(names):
        right, shown = ax.secondary_yaxis("right"), ax.get_yticks().astype(int)
        right.set_yticks(shown, [names[row] for row in shown], fontsize=SMALL)
        ax.annotate("still reads", (1, 1), (3.5, 0), "axes fraction", "offset points", **_HEADING)
        right.tick_params(length=0)


def residuals(result: xr.Dataset, *, by: str = "position", ax: Axes | None = None) -> Axes:
    """Where the blend of mechanisms fails to fit the model, from `residuals`.

    Args:
        result: the result of that analysis.
        by: "position" draws KL(model ‖ fit) at each position. "token" draws the error in each next
            token's probability, by the token just read. Real-valued data have "decile" instead, which
            draws the error in the prediction against the fitted value.
        ax: the axes to draw on; by default those of a new figure.

    Example:
        >>> model, task = ml.circuits.induction_model(), ml.MarkovMixture(length=16)
        >>> result = ml.residuals(model, task, n_sequences=20)
        >>> ax = ml.plots.residuals(result, by="token")
    """
    require(result, "residual", "residuals")
    require_choice("by", by, ["position", "decile" if "decile" in result.dims else "token"])
    ax, result = axes(ax), last_checkpoint(result, "residual")
    if by == "token":
        return heat_map(reduce(result["residual"], "token", "next"), "probability: model − fit", ax)
    if by == "decile":
        ax.axhline(0, color=GREY, linewidth=0.8)
        for index, output in enumerate(result["output"].values):
            name = f"output {output}" if result.sizes["output"] > 1 else None
            curve(ax, result.sel(output=output), "residual", by, label=name, **line_style(index))
        return finish(ax, "decile of the fitted value", "model − fit")
    curve(ax, result, "fit_kl_by_position", "position", color=INK)
    ax.set_ylim(bottom=0)
    return finish(ax, "position", "KL(model ‖ fit) (nats)")


def markov_probes(result: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """Bigram utilisation and retrieval proximity over training, from `markov_probes`.

    Args:
        result: the result of that analysis.
        ax: the axes to draw on; by default those of a new figure.

    Example:
        >>> run = ml.train(ml.MarkovMixture(length=16), "run", steps=10)
        >>> result = ml.markov_probes(run, n_sequences=20)
        >>> ax = ml.plots.markov_probes(result)
    """
    require(result, "bigram_utilisation", "markov_probes")
    ax = axes(ax)
    curve(ax, result, "bigram_utilisation", "step", color=BLUE, label="bigram utilisation")
    dashed = {"color": RED, "linestyle": "--"}
    curve(ax, result, "retrieval_proximity", "step", label="retrieval proximity", **dashed)
    ax.axhline(0.5, color=GREY, linewidth=1, linestyle=":", label="chance proximity")
    ax.set_ylim(0, 1.02)
    return finish_over_training(ax, result, "score")


def pattern_scores(
    result: xr.Dataset, *, pattern: str = "induction", ax: Axes | None = None
) -> Axes:
    """Each head's score on one attention pattern, from `pattern_scores`.

    A series is drawn over training, and one model as a layer × head heat map.

    Args:
        result: the result of that analysis.
        pattern: the one to draw, among `result["pattern"]`.
        ax: the axes to draw on; by default those of a new figure.

    Example:
        >>> model, task = ml.circuits.induction_model(), ml.MarkovMixture(length=16)
        >>> result = ml.pattern_scores(model, task, n_sequences=20)
        >>> ax = ml.plots.pattern_scores(result, pattern="previous_token")
    """
    require(result, "score", "pattern_scores")
    require_choice("pattern", pattern, result["pattern"].values.tolist())
    result, unit = result.sel(pattern=pattern), f"{text(pattern).replace('_', ' ')} score"
    if "step" not in result.dims:
        return heat_map(reduce(result["score"], "layer", "head"), unit, axes(ax), limit=1)
    ax = effects_over_training(result, variable="score", ax=ax)
    ax.set_ylabel(unit)
    return arranged(ax)


def attention_map(
    result: xr.Dataset,
    *,
    layer: int,
    head: int,
    variable: str = "attention",
    ax: Axes | None = None,
) -> Axes:
    """One head's attention from `attention_maps`, with the prompt along both axes.

    Tokens are shown as words where the result has them, with ␣ for a space. Of a series it shows the
    last checkpoint. The shade grows with the weight's square root, so that small weights show.

    Args:
        result: the result of that analysis.
        layer: the head's layer, from 0.
        head: the head's index in its layer, from 0.
        variable: "attention" for the first prompt, or "mean_attention" for the mean over prompts.
            The mean is labelled with positions, such as #3, and with the words that all prompts share.
        ax: the axes to draw on; by default those of a new figure.

    Example:
        >>> model, task = ml.circuits.induction_model(), ml.MarkovMixture(length=16)
        >>> result = ml.attention_maps(model, task, length=12, n_sequences=20)
        >>> ax = ml.plots.attention_map(result, layer=0, head=0, variable="mean_attention")
    """
    require_choice("variable", variable, ["attention", "mean_attention"])
    require(result, "attention", "attention_maps")
    require(result, variable, "attention_maps with n_sequences above 1")
    for name, index in (("layer", layer), ("head", head)):
        if index not in (known := result[name].values.ravel().tolist()):
            raise MixlensError(f"{name} is {index!r}: choose from {min(known)} to {max(known)}")
    ax, result = axes(ax, 4.0), last_checkpoint(result, "attention")
    weights = reduce(result[variable].sel({"layer": layer, "head": head}), "query", "key")
    image = ax.imshow(
        weights.values, "Blues", PowerNorm(0.5, 0, 1), aspect="auto", interpolation="nearest"
    )
    colour_bar(ax, image, "attention weight", ticks=[0, 0.05, 0.2, 0.5, 1], format="{x:g}")
    mean = variable == "mean_attention"
    names = _prompt_labels(result, ["shared_word"] if mean else ["word", "token"])
    for axis in (ax.xaxis, ax.yaxis):
        if names:
            every = 1 + len(names) // 64
            axis.set_ticks(range(0, len(names), every), names[::every])
        else:
            axis.set_major_locator(MaxNLocator(6, integer=True))
    ax.tick_params(length=0)
    suffix = "" if names else " position"
    ax.set(xlabel=f"key{suffix}", ylabel=f"query{suffix}")
    return arranged(title(ax, f"head {layer}.{head}" + (", mean" if mean else "")))


def _prompt_labels(result: xr.Dataset, variables: list[str]) -> list[str]:
    """From the first of `variables` that the result has; a position where the seeds' prompts differ."""
    for name in (name for name in variables if name in result):
        rows = result[name].transpose("query", ...).values.reshape(result.sizes["query"], -1)
        words = [row[0] if len(set(row)) == 1 else "" for row in rows.tolist()]
        words = [word if isinstance(word, str) else f"{word:.0f}" for word in words]
        if any(words):
            words = [word.replace(" ", "␣").replace("\n", r"\n") for word in words]
            marked = (
                word or f"#{at}" for at, word in zip(result["query"].values, words, strict=True)
            )
            return [brief_text(word, 14) for word in marked]
    return []


def ood_by_diversity(result: xr.Dataset, *, x: str = "n_chains", ax: Axes | None = None) -> Axes:
    """OOD KL at the end of training and at its lowest, from `phase_diagram`.

    Args:
        result: the result of that analysis.
        x: the sweep's axis that counts the training components. Without an axis `n_chains`, the
            default is the one that the task names.
        ax: the axes to draw on; by default those of a new figure.

    Example:
        >>> for n in (2, 8):
        ...     run = ml.train(ml.MarkovMixture(n, length=16), f"runs/n_chains={n}", steps=10)
        >>> result = ml.phase_diagram(ml.open_sweep("runs"), n_sequences=20)
        >>> ax = ml.plots.ood_by_diversity(result)
    """
    require(result, "ood_kl", "phase_diagram")
    if x == "n_chains" and x not in result.dims:
        x = next((name for name in diversity_names(result) if name in result.dims), x)
    ax, kl = axes(ax), result["ood_kl"]
    final = last_checkpoint(result, "ood_kl")["ood_kl"].drop_vars("step", errors="ignore")
    both = xr.Dataset({"final": final, "lowest": kl.min("step")})
    curve(ax, both, "final", x, color=INK, marker="o", label="at the end")
    curve(ax, both, "lowest", x, color=BLUE, marker="s", linestyle="--", label="lowest in training")
    ax.set_xscale("log")
    ax.set_xticks(kl[x].values, [f"{value:g}" for value in kl[x].values])
    ax.minorticks_off()
    ax.set_ylim(bottom=0)
    return finish(ax, label(x), "OOD KL (nats)")
