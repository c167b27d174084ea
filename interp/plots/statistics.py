"""What predictors read of their context, from `statistics_used`."""

from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.collections import PatchCollection
from matplotlib.colors import to_rgb
from matplotlib.patches import Patch, Rectangle

from mixlens.interp.analyses.algorithms.statistics_fitting import (
    MIN_R2,
    NONE_OF_THESE,
    NOTHING,
    named_in,
)
from mixlens.interp.plots import cells, palette
from mixlens.interp.plots.spacing import legend_beside
from mixlens.interp.plots.style import axes, band, curve, finish_over_training, reduce, text
from mixlens.interp.results.axes import require, seed_axes

_UNDECIDED = "undecided"
# The colours of the mechanisms that read the same: ULBA, BICL, BLBA, TICL and TLBA.
_COLOURS = {
    **{NOTHING: palette.GREY, NONE_OF_THESE: "#ffffff", "token": palette.GREEN},
    **{"unigram": palette.ORANGE, "successors": palette.BLUE, "bigram": palette.RED},
    **{"trigram successors": palette.PALE_BLUE, "trigram": palette.WINE, _UNDECIDED: "#e8e4d8"},
}


def _colours(names: list[str]) -> dict[str, str]:
    spare = [colour for colour in palette.CYCLE if colour not in _COLOURS.values()]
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
        legend: draw the colour key beside the diagram.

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
        "color": palette.INK,
        "linestyle": ":",
        "label": text(f"ceiling of {bounded}"),
    }
    has_ceiling = bool(result["ceiling"].notnull().any())
    if result.sizes.get("step", 1) > 1:
        ax = axes(ax)
        shown = [name for name in names if name in read or name in _COLOURS] or names
        shown = names if len(names) <= 4 else shown
        for index, (name, colour) in enumerate(_colours(shown).items()):
            style = palette.line_style(index) | {"color": colour, "label": text(name)}
            curve(ax, result.sel(statistic=name), "r2", "step", **style)
        if has_ceiling:
            curve(ax, result, "ceiling", "step", **ceiling)
        ax.set_ylim(0, 1.02)
        return finish_over_training(ax, result, "held-out R²")
    ax = axes(ax, (6.0, 1.2 + 0.24 * len(names)))
    r2, places = reduce(result["r2"], "statistic").values, np.arange(len(names))
    ax.barh(places, r2, color=[palette.BLUE if name in read else palette.GREY for name in names])
    if edges := band(result, "r2", "statistic"):
        ax.hlines(places, edges[0], edges[1], color=palette.INK, linewidth=1)
    ax.set_yticks(places, [text(f"▶ {name}" if name in read else name) for name in names])
    if has_ceiling:
        line = ax.axvline(float(reduce(result["ceiling"])), **ceiling)
        legend_beside(ax, {ceiling["label"]: line})
    seeds = " (by seed)" if len(answers) > 1 and seed_axes(result) else ""
    ax.set_title(text(f"reads {', '.join(answers)}{seeds}"), fontsize=10, loc="left")
    ax.set(xlabel="held-out R²", xlim=(0, 1.02), ylim=(len(names) - 0.5, -0.5))
    ax.spines[["top", "right"]].set_visible(False)
    return ax
