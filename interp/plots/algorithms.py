"""What predictors read of their context, and which components they have memorised."""

import math
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, to_rgb
from matplotlib.patches import Patch, Rectangle
from matplotlib.ticker import FuncFormatter, MaxNLocator

from mixlens.errors import MixlensError, require_integer
from mixlens.interp.analyses.statistics_fitting import MIN_R2, NONE_OF_THESE, NOTHING, named_in
from mixlens.interp.axes import is_seed, last_checkpoint, require, seed_axes, slices
from mixlens.interp.plots import cells, spacing, style
from mixlens.interp.plots.keys import colour_bar
from mixlens.interp.plots.style import (
    BLUE,
    INK,
    RED,
    axes,
    band,
    brief_text,
    condition,
    curve,
    finish,
    finish_over_training,
    label,
    reduce,
    require_single,
    short,
    text,
    title,
    title_step,
)

_UNDECIDED = "undecided"
# No statistic has a mechanism's colour: retrieval and in-context learning can read the same one.
_COLOURS = {
    **{NOTHING: style.GREY, NONE_OF_THESE: "#ffffff", _UNDECIDED: "#e8e4d8"},
    **{"token": style.OLIVE, "unigram": "#e8a9d2", "successors": "#a08bd6", "bigram": "#4b2a87"},
    **{"trigram successors": "#b98d6f", "trigram": "#5c3b28"},
}
_SPARE = ["#b5338a", "#555555", "#c9c76b", "#d9ccf2", "#3d5a5a", "#e0c3a8"]


def _colours(names: list[str]) -> dict[str, str]:
    others = [name for name in names if name not in _COLOURS]
    return {name: _COLOURS.get(name) or _SPARE[others.index(name) % len(_SPARE)] for name in names}


def statistics_diagram(
    result: xr.Dataset,
    *,
    x: str = "step",
    y: str | None = None,
    legend: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """What is read where, from `statistics_used` over a sweep or a series.

    Each cell shows the smallest statistic that suffices. Cells that none explains are white and
    hatched. With several seeds a cell shows what more than half of them read. It is "undecided" if
    there is no such answer, or if the intervals leave two open.

    Args:
        result: the result of that analysis.
        x: the dimension along the horizontal axis.
        y: the dimension along the vertical axis; by default the sweep's axis.
        legend: draw the colour key.
        ax: the axes to draw on; by default those of a new figure.

    Example:
        >>> run = ml.train(ml.MarkovMixture(2, length=16), "run", steps=10)
        >>> used = ml.statistics_used(run, statistics=["unigram"], learn=False, n_sequences=80)
        >>> ax = ml.plots.statistics_diagram(used)
    """
    require(result, "reads", "statistics_used")
    require(result, "best_r2", "statistics_used")
    ax = axes(ax, 3.2)
    result, y = cells.with_rows(result, "reads", x, y)
    names = [NOTHING, *map(str, np.atleast_1d(result["statistic"].values)), NONE_OF_THESE]
    reads = result["reads"]
    named = [np.isin(names, named_in(str(answer), names)) for answer in reads.values.flat]
    votes = reads.expand_dims(answer=len(names), axis=-1)
    votes = votes.copy(data=np.reshape(named, votes.shape))
    votes = votes / votes.sum("answer").clip(min=1)
    votes = cells.fill_gaps(votes.where(votes.sum("answer") > 0), result)
    shares = reduce(votes, y, x, "answer").fillna(0)
    leader = np.where(shares.values.max(axis=-1) > 0.5, shares.values.argmax(axis=-1), len(names))
    leader = np.where(shares.values.any(axis=-1), leader, -1)
    names.append(_UNDECIDED)
    colours = _colours([name for index, name in enumerate(names) if (leader == index).any()])
    table = np.array([to_rgb(colours.get(name, "white")) for name in [*names, ""]])
    xs, ys = cells.edges(shares[x]), cells.edges(shares[y])
    cells.paint(ax, xs, ys, table[leader])
    cells.hatch(ax, leader == names.index(NONE_OF_THESE), xs, ys)
    cells.outline(ax, leader, xs, ys)
    cells.label_regions(ax, leader, names, xs, ys)
    cells.label_axes(ax, shares[x], shares[y])
    if legend:
        keys = {text(n): Patch(color=c) for n, c in colours.items() if n != NONE_OF_THESE}
        if NONE_OF_THESE in colours:
            keys[f"{NONE_OF_THESE} (R² < {MIN_R2})"] = Patch(**cells.HATCH)
        spacing.legend(ax, keys)
    return spacing.arranged(title(ax, "what is read of the context"))


def statistics_used(result: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """Each statistic's held-out R² and the ceiling, from `statistics_used`.

    One model gets bars, of which the one that it reads is dark and marked. A series gets curves over
    training, for "token", "unigram", "successors", "bigram" and whatever else is read at some step;
    or for all statistics, if there are at most four.

    Args:
        result: the result of that analysis.
        ax: the axes to draw on; by default those of a new figure.

    Example:
        >>> task = ml.MarkovMixture(8, 3, length=24)
        >>> used = ml.statistics_used(task.mechanisms()["BICL"], task, n_sequences=80)
        >>> ax = ml.plots.statistics_used(used)
    """
    require(result, "reads", "statistics_used")
    require(result, "best_r2", "statistics_used")
    result = result if "statistic" in result.dims else result.expand_dims("statistic")
    names = [str(name) for name in result["statistic"].values]
    answers = sorted({str(answer) for answer in result["reads"].values.flat})
    read = {name for answer in answers for name in named_in(answer, names)}
    bounded = next((str(n) for n in result["ceiling_of"].values.flat if n and n == str(n)), "")
    ceiling: dict[str, Any] = {
        "color": style.INK,
        "linestyle": ":",
        "label": text(f"ceiling of {bounded}"),
    }
    has_ceiling = bool(result["ceiling"].notnull().any())
    if result.sizes.get("step", 1) > 1:
        ax = axes(ax)
        shown = [name for name in names if name in read or name in _COLOURS] or names
        shown = names if len(names) <= 4 else shown
        for index, (name, colour) in enumerate(_colours(shown).items()):
            drawn = style.line_style(index) | {"color": colour, "label": text(name)}
            curve(ax, result.sel(statistic=name), "r2", "step", **drawn)
        if has_ceiling:
            curve(ax, result, "ceiling", "step", **ceiling)
        ax.set_ylim(0, 1.02)
        return finish_over_training(ax, result, "held-out R²")
    ax = axes(ax, 1.3 + 0.17 * len(names))
    r2, places = reduce(result["r2"], "statistic").values, np.arange(len(names))
    ax.barh(
        places, r2, color=[_COLOURS["bigram"] if name in read else style.GREY for name in names]
    )
    if edges := band(result, "r2", "statistic"):
        ax.hlines(places, edges[0], edges[1], color=style.INK, linewidth=1)
    ax.set_yticks(places, [text(f"▶ {name}" if name in read else name) for name in names])
    if has_ceiling:
        ax.axvline(float(reduce(result["ceiling"])), **ceiling)
    seeds = " (by seed)" if len(answers) > 1 and seed_axes(result) else ""
    ax.set(xlim=(0, 1.02), ylim=(len(names) - 0.5, -0.5))
    return finish(title(ax, text(f"reads {', '.join(answers)}{seeds}")), "held-out R²", "")


_PAIRS_ACROSS = 3


def _one_run(result: xr.Dataset) -> xr.Dataset:
    """A single run, without the entries that a sweep adds for its larger runs."""
    others = [dim for dim in result["r2"].dims if dim != "step"]
    for dim in others:
        require_single(result["r2"], dim)
    result = result.squeeze(others, drop=True)
    if result["r2"].isnull().all():
        raise MixlensError("this result has no fitted prior to draw: see its status")
    padded = {"component": "distance", "state": "state_probabilities", "colour": "urns"}
    for dim, name in padded.items():
        if name in result:
            known = result[name].notnull()
            result = result.isel({dim: known.any(set(known.dims) - {dim})})
    return (
        result.isel(next_state=slice(result.sizes["state"])) if "state" in result.dims else result
    )


def memorisation(result: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """When each training component is memorised, from `implicit_prior` of a series or a sweep.

    Of one run it draws each component's distance to the nearest atom at each step, with a dot where
    it is memorised. Of several runs it draws the share of memorised components over training, with a
    curve for each value of the sweep's axis.

    Args:
        result: of `implicit_prior`, over a series or a sweep. Seeds are averaged.
        ax: the axes to draw on; by default those of a new figure.

    Example:
        >>> task = ml.MarkovMixture(n_chains=4, length=16)
        >>> _ = ml.train(task, "run", steps=2)
        >>> result = ml.implicit_prior(ml.open_series("run").thinned(2), fit_steps=100)
        >>> ax = ml.plots.memorisation(result)
    """
    require(result, "memorised", "implicit_prior")
    require(result, "distance", "implicit_prior")
    if "step" not in result.dims:
        raise MixlensError(
            "this plot needs the steps of a series: for one model, use recovered_matrices"
        )
    if result["r2"].size > result.sizes["step"]:
        return _shares(result, ax)
    result = _one_run(result)
    result = result.isel(step=result["r2"].notnull())
    distance, memorised = (
        result[v].transpose("component", "step") for v in ("distance", "memorised")
    )
    n = result.sizes["component"]
    ax = axes(ax, min(5, max(2.6, 0.9 + 0.125 * n)))
    scale = LogNorm(0.02, 0.5) if "matrices" in result else LogNorm(0.002, 0.5)
    image = ax.imshow(
        distance.clip(min=1e-6), "Purples_r", scale, aspect="auto", interpolation="nearest"
    )
    ticks = [0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5]
    written = FuncFormatter(lambda value, _: f"{value:g}")
    ticks = [tick for tick in ticks if tick >= (scale.vmin or 0)]
    colour_bar(ax, image, "distance to the nearest atom", format=written, ticks=ticks)
    rows, columns = memorised.values.nonzero()
    ax.scatter(
        columns, rows, s=min(16, max(1, 400 / n)), color="white", edgecolors=INK, linewidths=0.4
    )
    steps, every = result["step"].values, slice(None, None, -1 - result.sizes["step"] // 9)
    ax.set_xticks(np.arange(len(steps))[every], [short(step) for step in steps[every]])
    named = slice(None, None, 1 + n // 33)
    ax.set_yticks(np.arange(n)[named], list(map(brief_text, result["component"].values[named])))
    ax.set_xlabel(label("step"))
    count = f"{int(memorised[:, -1].sum())} of {n} at step {steps[-1]}"
    return spacing.arranged(title(ax, f"memorised (dots): {count}"))


def _shares(result: xr.Dataset, ax: Axes | None) -> Axes:
    share = result["n_memorised"] / result["distance"].count("component")
    varied = [str(d) for d in share.dims if d != "step" and not is_seed(d) and share.sizes[d] > 1]
    share = reduce(share, *varied[:1], "step")
    names = [condition(run, varied) for _, run in slices(result, varied) if varied]
    ax = axes(ax)
    for index, values in enumerate(np.atleast_2d(share.values)):
        known, look = np.isfinite(values), style.line_style(index)
        (line,) = ax.plot(share["step"].values[known], values[known], marker="o", ms=3, **look)
        if names:
            line.set_label(names[index])
    ax.set_ylim(-0.03, 1.03)
    return finish_over_training(ax, result, "share of components memorised")


def recovered_matrices(result: xr.Dataset, *, most: int = 16, ax: Axes | None = None) -> Axes:
    """Each training matrix beside the nearest atom of `implicit_prior`. Of a series, the last step.

    An urn is a matrix of one row. For coins it draws the atoms' biases and weights, with a line at
    each training bias.

    Args:
        result: of `implicit_prior`, for one run. Select one value of each axis of a sweep, seeds
            too.
        most: the largest number of matrices to draw, if `ax` has the room. Of a larger pool they are
            spread evenly from the best recovered to the worst.
        ax: the axes to draw on; by default those of a new figure.

    Example:
        >>> task = ml.MarkovMixture(n_chains=4)
        >>> ax = ml.plots.recovered_matrices(ml.implicit_prior(task.bayes, task, fit_steps=100))
    """
    require(result, "memorised", "implicit_prior")
    require(result, "distance", "implicit_prior")
    require_integer("most", most, 1)
    result = last_checkpoint(_one_run(result), "r2")
    if "biases" in result:
        return _biases(result, title_step(axes(ax), result))
    n, name = result.sizes["component"], "urns" if "urns" in result else "matrices"
    if ax is not None:  # a row needs 0.45 inches
        most = min(
            most, _PAIRS_ACROSS * max(1, int((spacing.room(ax)[1] / ax.figure.dpi - 0.5) / 0.45))
        )
    shown = result["distance"].values.argsort()[
        np.linspace(0, n - 1, min(most, n)).round().astype(int)
    ]
    down = math.ceil(len(shown) / _PAIRS_ACROSS)
    across = math.ceil(len(shown) / down)
    ax = axes(ax, 0.8 + 0.75 * down)
    for place, index in enumerate(shown):
        one = result.isel(component=index)
        pair = one[f"true_{name}"], result[name].sel(atom=int(one["nearest_atom"]))
        left, top = 2.4 * (place % across), 1.55 * (place // across)
        for x, matrix in zip((left, left + 1.08), pair, strict=True):
            values = np.atleast_2d(matrix.transpose("state", ..., missing_dims="ignore").values)
            ys, xs = (np.linspace(0, 1, size + 1) for size in values.shape)
            mesh = ax.pcolormesh(x + xs, top + ys, values, cmap="Purples", vmin=0, vmax=1)
            ax.add_patch(Rectangle((x, top), 1, 1, fill=False, edgecolor=INK, linewidth=0.5))
        caption = f"{brief_text(one['component'].item(), 10)}: {float(one['distance']):.2f}"
        weight = "bold" if one["memorised"] else "normal"
        ax.text(left + 1.04, top - 0.1, caption, weight=weight, ha="center", size=spacing.SMALL)
    ax.set(xlim=(-0.15, 2.4 * across - 0.2), ylim=(1.55 * down - 0.5, -0.45))
    ax.set_axis_off()
    colour_bar(ax, mesh, "transition probability" if name == "matrices" else "probability")
    step = f"step {result['step'].item()}: " if "step" in result.coords else ""
    summary = f"{int(result['n_memorised'])} of {n} memorised (bold)"
    pairs = f"true | recovered, with distance; R² {float(result['r2']):.2f}"
    return spacing.arranged(title(ax, f"{step}{summary}\n{pairs}"))


def _biases(result: xr.Dataset, ax: Axes) -> Axes:
    # Atoms may repeat one another, so their weights are summed in narrow bins.
    atoms = result.dropna("atom", subset=["weight"])
    edges = np.linspace(-0.005, 1.005, 102)
    weight, _ = np.histogram(atoms["biases"].values, edges, weights=atoms["weight"].values)
    ax.bar(edges[:-1], weight, width=0.01, align="edge", color=BLUE)
    for memorised, name, colour in ((True, "memorised", RED), (False, "not memorised", INK)):
        biases = result["true_biases"].values[result["memorised"].values == memorised]
        for index, bias in enumerate(biases):
            line = ax.axvline(bias, color=colour, linestyle="--", linewidth=1, zorder=0)
            if index == 0:
                line.set_label(f"training coin, {name}")
    ax.set_xlim(-0.02, 1.02)
    ax.yaxis.set_major_locator(MaxNLocator(5))
    return finish(ax, "bias", "weight in the fitted prior")
