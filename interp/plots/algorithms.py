"""What predictors read of their context, and which components they have memorised."""

import math
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.collections import PatchCollection
from matplotlib.colors import LogNorm, to_rgb
from matplotlib.patches import Patch, Rectangle
from matplotlib.ticker import FuncFormatter, MaxNLocator

from mixlens.errors import MixlensError, require_integer
from mixlens.interp.analyses.statistics_fitting import MIN_R2, NONE_OF_THESE, NOTHING, named_in
from mixlens.interp.axes import is_seed, last_checkpoint, require, seed_axes, slices
from mixlens.interp.plots import cells, style
from mixlens.interp.plots.keys import colour_bar
from mixlens.interp.plots.spacing import legend_beside
from mixlens.interp.plots.style import (
    BLUE,
    CYCLE,
    DASHES,
    INK,
    RED,
    axes,
    band,
    condition,
    curve,
    finish,
    finish_over_training,
    label,
    reduce,
    require_single,
    short,
    text,
    title_step,
)

_UNDECIDED = "undecided"
# The colours of the mechanisms that read the same: ULBA, BICL, BLBA, TICL and TLBA.
_COLOURS = {
    **{NOTHING: style.GREY, NONE_OF_THESE: "#ffffff", "token": style.GREEN},
    **{"unigram": style.ORANGE, "successors": style.BLUE, "bigram": style.RED},
    **{"trigram successors": style.PALE_BLUE, "trigram": style.WINE, _UNDECIDED: "#e8e4d8"},
}


def _colours(names: list[str]) -> dict[str, str]:
    spare = [colour for colour in style.CYCLE if colour not in _COLOURS.values()]
    others = [name for name in names if name not in _COLOURS]
    return {name: _COLOURS.get(name) or spare[others.index(name) % len(spare)] for name in names}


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
        legend: draw the colour key beside the diagram.
        ax: the axes to draw on; by default those of a new figure.

    Example:
        >>> run = ml.train(ml.MarkovMixture(2, length=16), "run", steps=10)
        >>> used = ml.statistics_used(run, statistics=["unigram"], learn=False, n_sequences=80)
        >>> ax = ml.plots.statistics_diagram(used)
    """
    require(result, "reads", "statistics_used")
    require(result, "best_r2", "statistics_used")
    ax = axes(ax, (6.4, 4.4))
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
    ax.pcolormesh(xs, ys, table[leader], rasterized=True)
    boxes = [
        Rectangle((xs[j], ys[i]), xs[j + 1] - xs[j], ys[i + 1] - ys[i])
        for i, j in np.argwhere(leader == names.index(NONE_OF_THESE))
    ]
    ax.add_collection(PatchCollection(boxes, **cells.HATCH))
    cells.outline(ax, leader, xs, ys)
    # Hatching already names the unexplained cells, and a label would hide a single one.
    labelled = (
        leader if len(boxes) > leader.size / 10 else np.where(leader == len(names) - 2, -1, leader)
    )
    cells.label_regions(ax, labelled, names, xs, ys)
    cells.label_axes(ax, shares[x], shares[y])
    ax.set_title("what is read of the context", fontsize=10)
    if legend:
        handles = [Patch(color=c, label=text(n)) for n, c in colours.items() if n != NONE_OF_THESE]
        handles.append(Patch(label=f"{NONE_OF_THESE}\n(R² < {MIN_R2})", **cells.HATCH))
        legend_beside(ax, {str(handle.get_label()): handle for handle in handles})
    return ax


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
    ax = axes(ax, (6.0, 1.2 + 0.24 * len(names)))
    r2, places = reduce(result["r2"], "statistic").values, np.arange(len(names))
    ax.barh(places, r2, color=[style.BLUE if name in read else style.GREY for name in names])
    if edges := band(result, "r2", "statistic"):
        ax.hlines(places, edges[0], edges[1], color=style.INK, linewidth=1)
    ax.set_yticks(places, [text(f"▶ {name}" if name in read else name) for name in names])
    if has_ceiling:
        line = ax.axvline(float(reduce(result["ceiling"])), **ceiling)
        legend_beside(ax, {ceiling["label"]: line})
    seeds = " (by seed)" if len(answers) > 1 and seed_axes(result) else ""
    ax.set_title(text(f"reads {', '.join(answers)}{seeds}"), fontsize=10, loc="left")
    ax.set(xlabel="held-out R²", xlim=(0, 1.02), ylim=(len(names) - 0.5, -0.5))
    ax.spines[["top", "right"]].set_visible(False)
    return ax


_MOST_NAMES = 24
_PAIRS_ACROSS = 4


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

    Of one run it draws each component's distance to the nearest atom at each step, earliest
    memorised first, with a dot where it is memorised. Of several runs it draws the share of
    memorised components over training, with a curve for each value of the sweep's axis.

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
    last = result["distance"].isel(step=-1, drop=True)
    result = result.isel(component=np.lexsort([last.values, result["memorised_from"].values]))
    distance, memorised = (
        result[v].transpose("component", "step") for v in ("distance", "memorised")
    )
    ax, n = axes(ax), result.sizes["component"]
    scale = LogNorm(0.02, 0.5) if "matrices" in result else LogNorm(0.002, 0.5)
    image = ax.imshow(distance.clip(min=1e-6), aspect="auto", cmap="Blues_r", norm=scale)
    ticks = [0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5]
    written = FuncFormatter(lambda value, _: f"{value:g}")
    ticks = [tick for tick in ticks if tick >= (scale.vmin or 0)]
    colour_bar(ax, image, "distance to the nearest atom", format=written, ticks=ticks)
    rows, columns = memorised.values.nonzero()
    ax.scatter(columns, rows, s=min(20, max(1, 400 / n)), color=RED, linewidths=0)
    steps, every = result["step"].values, slice(None, None, -1 - result.sizes["step"] // 9)
    ax.set_xticks(np.arange(len(steps))[every], [short(step) for step in steps[every]])
    if n <= _MOST_NAMES:
        ax.set_yticks(range(n), [text(name) for name in result["component"].values], fontsize=8)
    ax.set(xlabel=label("step"), ylabel="" if n <= _MOST_NAMES else "components, earliest first")
    ax.set_title(f"memorised (dots): {int(memorised[:, -1].sum())} of {n} at the end", fontsize=10)
    return ax


def _shares(result: xr.Dataset, ax: Axes | None) -> Axes:
    share = result["n_memorised"] / result["distance"].count("component")
    varied = [str(d) for d in share.dims if d != "step" and not is_seed(d) and share.sizes[d] > 1]
    share = reduce(share, *varied[:1], "step")
    names = [condition(run, varied) for _, run in slices(result, varied) if varied]
    ax = axes(ax)
    for index, values in enumerate(np.atleast_2d(share.values)):
        known, style = np.isfinite(values), {"marker": "o", "markersize": 3}
        (line,) = ax.plot(share["step"].values[known], values[known], **style)  # type: ignore[arg-type]
        line.set(color=CYCLE[index % len(CYCLE)], ls=DASHES[index // len(CYCLE) % len(DASHES)])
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
        most: the largest number of matrices to draw. Of a larger pool they are spread evenly from
            the best recovered to the worst.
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
        return title_step(_biases(result, axes(ax)), result)
    n, name = result.sizes["component"], "urns" if "urns" in result else "matrices"
    shown = result["distance"].values.argsort()[
        np.linspace(0, n - 1, min(most, n)).round().astype(int)
    ]
    across = min(_PAIRS_ACROSS, len(shown))
    down = math.ceil(len(shown) / across)
    ax = axes(ax, (1.2 + max(4.4, 1.7 * across), 0.8 + 1.1 * down))
    for place, index in enumerate(shown):
        one = result.isel(component=index)
        pair = one[f"true_{name}"], result[name].sel(atom=int(one["nearest_atom"]))
        left, top = 2.5 * (place % across), 1.55 * (place // across)
        for x, matrix in zip((left, left + 1.08), pair, strict=True):
            values = np.atleast_2d(matrix.transpose("state", ..., missing_dims="ignore").values)
            ys, xs = (np.linspace(0, 1, size + 1) for size in values.shape)
            mesh = ax.pcolormesh(x + xs, top + ys, values, cmap="Blues", vmin=0, vmax=1)
            ax.add_patch(Rectangle((x, top), 1, 1, fill=False, edgecolor=INK, linewidth=0.5))
        caption = f"{text(one['component'].item())}: {float(one['distance']):.2f}"
        style = {"color": RED, "weight": "bold"} if one["memorised"] else {"color": INK}
        ax.text(left + 1.04, top - 0.08, caption, style, ha="center", fontsize=8)
    ax.set(xlim=(-0.4, 2.5 * across), ylim=(1.55 * down - 0.5, -0.35), aspect="equal")
    ax.set_axis_off()
    ax.set_anchor("N")
    colour_bar(
        ax, mesh, "transition probability" if name == "matrices" else "probability", shrink=0.8
    )
    step = f"step {result['step'].item()}: " if "step" in result.coords else ""
    summary = f"{int(result['n_memorised'])} of {n} memorised (bold), R² {float(result['r2']):.2f}"
    ax.set_title(
        f"{step}{summary}\ntrue (left), recovered (right), and their distance", fontsize=10
    )
    return ax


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
