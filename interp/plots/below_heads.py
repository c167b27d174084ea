"""Below a head: tables over tokens, composition, logits by part, and linear probes."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.patches import Rectangle

from mixlens.errors import MixlensError, require_choice
from mixlens.interp.axes import last_checkpoint, require
from mixlens.interp.plots.components import polygon_axes, ternary_axes
from mixlens.interp.plots.heads import heat_map
from mixlens.interp.plots.spacing import arranged
from mixlens.interp.plots.style import (
    BLUE,
    CYCLE,
    GREY,
    INK,
    ORANGE,
    RED,
    axes,
    band,
    colours,
    curve,
    finish,
    finish_over_training,
    line_style,
    part_name,
    reduce,
    text,
    title,
    title_step,
)
from mixlens.interp.results import provenance


def _token_table(table: xr.DataArray, head: str | None, unit: str, ax: Axes | None) -> Axes:
    """The last two dimensions of one head's table, by default of the one that varies most."""
    if "part" in table.dims:
        if head is None:
            head = (table**2).mean([d for d in table.dims if d != "part"]).idxmax("part").item()
        require_choice("head", head, table["part"].values.tolist())
        table = table.sel(part=head)
    ax = heat_map(reduce(table, *map(str, table.dims[-2:])), unit, axes(ax, 3.4))
    names = {"part": "head", "offset": "offset", "step": "step"}
    words = [f"{word} {table[key].item()}" for key, word in names.items() if key in table.coords]
    return title(ax, ", ".join(words))


def _token_label(result: xr.Dataset, direct: str) -> str:
    through = provenance(result).get("settings", {}).get("through")
    return f"token passed on by {text(through)}" if through else direct


def qk_table(result: xr.Dataset, *, head: str | None = None, ax: Axes | None = None) -> Axes:
    """One head's scores from `qk_table`, less each query's mean, at the last checkpoint.

    Args:
        result: the result of that analysis.
        head: such as "1.0". By default the head whose scores vary most.
        ax: the axes to draw on; by default those of a new figure.

    Example:
        >>> model, task = ml.circuits.induction_model(), ml.MarkovMixture()
        >>> ax = ml.plots.qk_table(ml.qk_table(model, task, through="0.0"))
    """
    require(result, "norm_scale", "qk_table")
    require(result, "score", "qk_table")
    scores = last_checkpoint(result, "score")["score"]
    ax = _token_table(scores - scores.mean("key"), head, "score, less the query's mean", ax)
    ax.set(xlabel=_token_label(result, "key token"), ylabel="query token")
    return arranged(ax)


def ov_table(result: xr.Dataset, *, head: str | None = None, ax: Axes | None = None) -> Axes:
    """One head's logits from `ov_table`, at the last checkpoint.

    Args:
        result: the result of that analysis.
        head: such as "1.0". By default the head whose logits are largest.
        ax: the axes to draw on; by default those of a new figure.

    Example:
        >>> task = ml.MarkovMixture()
        >>> ax = ml.plots.ov_table(ml.ov_table(ml.build_model(task), task), head="0.1")
    """
    require(result, "logit", "ov_table")
    ax = _token_table(last_checkpoint(result, "logit")["logit"], head, "logit added", ax)
    ax.set(xlabel="output token", ylabel=_token_label(result, "attended token"))
    return arranged(ax)


def composition(result: xr.Dataset, *, kind: str = "K", ax: Axes | None = None) -> Axes:
    """`composition_scores` less their baseline. A frame marks a score above the baseline's range.

    Args:
        result: the result of that analysis.
        kind: "Q", "K" or "V".
        ax: the axes to draw on; by default those of a new figure.

    Example:
        >>> ax = ml.plots.composition(ml.composition_scores(ml.circuits.induction_model(inert=2)))
    """
    require(result, "baseline_high", "composition_scores")
    require_choice("kind", kind, result["kind"].values.ravel().tolist())
    result = last_checkpoint(result, "score")
    limit = abs(result["score"] - result["baseline"]).fillna(0).max().item()  # of all kinds
    result = result.sel(kind=kind) if "kind" in result.dims else result
    score, baseline, high = (
        reduce(result[name], "writer", "reader") for name in ("score", "baseline", "baseline_high")
    )
    ax = title_step(axes(ax, 3.4), result)
    title(ax, ", ".join(filter(None, [f"{kind}-composition", ax.get_title()])))
    heat_map(score - baseline, "composition above random", ax, limit=limit)
    for row, column in np.argwhere((score > high).values):
        corner = column - 0.46, row - 0.46
        ax.add_patch(Rectangle(corner, 0.92, 0.92, fill=False, color=ORANGE, linewidth=2.5))
    return ax


def logits_by_part(result: xr.Dataset, *, most: int = 24, ax: Axes | None = None) -> Axes:
    """The coefficients of `decompose_logits` at the last checkpoint, with a row for their total.

    The last column is each part's share of what the mechanisms leave unexplained.

    Args:
        result: the result of that analysis.
        most: the largest number of parts to draw. The smaller ones are summed in a row "others".
        ax: the axes to draw on; by default those of a new figure.

    Example:
        >>> model, task = ml.circuits.induction_model(), ml.MarkovMixture()
        >>> ax = ml.plots.logits_by_part(ml.decompose_logits(model, task, n_sequences=20))
    """
    require(result, "coefficient", "decompose_logits")
    result = last_checkpoint(result, "coefficient")
    coefficients = reduce(result["coefficient"], "part", "mechanism")
    values = np.column_stack([coefficients, reduce(result["unexplained"], "part")])
    shown = np.argsort(np.argsort(-abs(values).max(axis=1), kind="stable")) < most
    rows = dict(zip(result["part"].values[shown].tolist(), values[shown], strict=True))
    rows |= {} if shown.all() else {"others": values[~shown].sum(axis=0)}
    rows["total"] = values.sum(axis=0)
    coords = {"part": list(rows), "mechanism": [*result["mechanism"].values, "unexplained"]}
    ax = title_step(axes(ax, 1.4 + 0.17 * len(rows)), result)
    table = xr.DataArray(np.stack(list(rows.values())), coords, list(coords))
    heat_map(table, "coefficient, or share unexplained", ax, most_numbers=200)
    ax.set_yticks(range(len(rows)), [text(part_name(row)) for row in rows])
    ax.axhline(len(rows) - 1.5, color=INK, linewidth=1)
    ax.axvline(values.shape[1] - 1.5, color=INK, linewidth=1)
    return arranged(ax)


def logits_by_depth(result: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """The coefficients of `decompose_logits`, summed up to each depth, at the last checkpoint.

    Args:
        result: the result of that analysis.
        ax: the axes to draw on; by default those of a new figure.

    Example:
        >>> model, task = ml.circuits.induction_model(), ml.MarkovMixture()
        >>> ax = ml.plots.logits_by_depth(ml.decompose_logits(model, task, n_sequences=20))
    """
    require(result, "cumulative", "decompose_logits")
    result = last_checkpoint(result, "cumulative")
    ax, places = title_step(axes(ax), result), np.arange(result.sizes["depth"])
    ax.axhline(0, color=GREY, linewidth=0.8)
    for name, colour in colours(result["mechanism"].values).items():
        own = result.sel(mechanism=name)
        ax.plot(places, reduce(own["cumulative"], "depth"), "o-", color=colour, label=text(name))
        low, high = band(own, "cumulative", "depth")
        ax.fill_between(places, low, high, color=colour, alpha=0.18, linewidth=0)
    ax.set_xticks(places, result["depth"].values)
    return finish(ax, "residual stream after", "cumulative coefficient")


def probe(result: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """The held-out R² or accuracy of `probe` and of its control: by depth, or over training.

    Args:
        result: the result of that analysis.
        ax: the axes to draw on; by default those of a new figure.

    Example:
        >>> model, task = ml.circuits.induction_model(), ml.MarkovMixture(3, length=16)
        >>> result = ml.probe(model, task, n_sequences=20)
        >>> ax = ml.plots.probe(result)
    """
    require(result, "r2_control", "probe")
    name, unit = (
        ("accuracy", "held-out accuracy") if "accuracy" in result else ("r2", "held-out R²")
    )
    ax, control = axes(ax), {"color": GREY, "linestyle": ":", "label": "shuffled control"}
    if result.sizes.get("step", 1) == 1:
        curve(ax, result, name, "depth", color=BLUE, marker="o", label="probe")
        curve(ax, result, f"{name}_control", "depth", **control)
        ax.set_xticks(result["depth"].values)
        return finish(ax, "blocks passed", unit)
    for depth in result["depth"].values:
        style = line_style(depth)
        curve(ax, result.sel(depth=depth), name, "step", label=f"depth {depth}", **style)
    curve(ax, last_checkpoint(result, name, "depth"), f"{name}_control", "step", **control)
    return finish_over_training(ax, result, unit)


def probe_simplex(result: xr.Dataset, *, points: str = "decoded", ax: Axes | None = None) -> Axes:
    """The points of `probe` in the simplex, coloured by their exact values.

    With two corners, decoded is drawn against exact. Of a series it shows the last checkpoint.

    Args:
        result: the result of that analysis.
        points: "decoded" for what the deepest probe reads, or "exact" for its target.
        ax: the axes to draw on. With three corners, plain axes are replaced by ternary ones.

    Example:
        >>> model, task = ml.circuits.induction_model(), ml.MarkovMixture(3, length=16)
        >>> result = ml.probe(model, task, n_sequences=20)
        >>> ax = ml.plots.probe_simplex(result)
    """
    require_choice("points", points, ["decoded", "exact"])
    require(result, "r2_control", "probe")
    if "exact" not in result:
        raise MixlensError("this probe reads labels, or too many corners to draw: use plots.probe")
    result = last_checkpoint(last_checkpoint(result, "r2"), "r2", "depth")
    exact, shown = (reduce(result[name], "point", "corner").values for name in ("exact", points))
    corners = result["corner"].values.tolist()
    palette = [RED, "#00a03c", "#1f4fd8"] if len(corners) == 3 else (CYCLE * 2)[: len(corners)]
    colours = (exact @ np.array([to_rgb(colour) for colour in palette])).clip(0, 1)
    dots = {"c": colours, "s": 1.5, "linewidths": 0, "rasterized": True, "clip_on": False}
    if len(corners) == 2:
        ax = axes(ax)
        ax.scatter(exact[:, 1], shown[:, 1], **dots)
        finish(ax, f"exact P({text(corners[1])})", points)
    elif len(corners) == 3:
        triangle = ternary_axes(ax, corners)
        triangle.scatter(*shown.T, **dots)
        ax = triangle
    else:
        ax, vertices = polygon_axes(ax, corners)
        ax.scatter(*(shown @ vertices).T, **dots)
    assert ax is not None
    words = points
    if points == "decoded":
        words += f", step {result['step'].item()}" if "step" in result.coords else ""
        words += f", R² {reduce(result['r2']).item():.3f}"
    return arranged(title(ax, words, pad=24 if len(corners) == 3 else 6))
