"""Circuits as drawings, and the results of patching, discovery and hypothesis tests."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import FancyArrowPatch
from matplotlib.transforms import Affine2D

from mixlens.errors import MixlensError
from mixlens.interp.axes import last_checkpoint, require, seed_axes
from mixlens.interp.circuits.circuit import Circuit, CircuitLike, source_of
from mixlens.interp.inputs.parts import Part
from mixlens.interp.interventions.edges import EMBED, Edge, bare, depth
from mixlens.interp.plots.heads import heat_map, largest_rows
from mixlens.interp.plots.spacing import SMALL, arranged, legend
from mixlens.interp.plots.style import (
    BLUE,
    GREEN,
    GREY,
    INK,
    ORANGE,
    PURPLE,
    RED,
    axes,
    curve,
    finish,
    finish_over_training,
    quantity,
    reduce,
    step_axis,
    text,
)

MOST_EDGES = 2000
_MOST_ABREAST = 6
_INPUTS: dict[str, Any] = {
    "q": (ORANGE, "--"),
    "k": (GREEN, "-."),
    "v": (PURPLE, ":"),
    "": (INK, "-"),
}
_USED, _UNUSED = ("#dcebf5", BLUE, INK), ("white", GREY, "#999999")
_NAMES: dict[str, Any] = {"fontsize": SMALL, "ha": "center", "va": "center", "zorder": 3}
_VERDICTS: dict[str, Any] = {
    "supported": {"marker": "o", "color": BLUE},
    "inconclusive": {"marker": "o", "color": "#777777", "markerfacecolor": "white"},
    "refuted": {"marker": "x", "color": RED},
}


def circuit(
    drawn: "CircuitLike | xr.Dataset",
    model: Any = None,
    *,
    labels: Mapping[str, str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw a circuit, or that of a result, from the first layer up to the logits.

    Positions are written under their part, or on their edge.

    Args:
        drawn: a `Circuit`, its text, or a result of `circuits.discover` or `check`.
        model: if given, its other parts are shown in grey.
        labels: words to write under some parts, as `{"0.1": "previous token"}`.
        ax: the axes to draw on; by default those of a new figure.

    Example:
        >>> ax = ml.plots.circuit("0.0->1.0.k 1.0->logits", labels={"1.0": "induction"})
    """
    if isinstance(drawn, xr.Dataset):
        require(drawn, "circuit", "discover or check")
        if drawn["circuit"].size > 1:
            raise MixlensError(f"choose one {drawn['circuit'].dims[0]} to draw, with result.sel")
        drawn = str(drawn["circuit"].item())
    chosen = Circuit(drawn, model=model)
    edges = {element for element in map(bare, chosen) if isinstance(element, Edge)}
    places: dict[str, list[str]] = {}
    for name, _, at in (word.partition("@") for word in str(chosen).split() if "@" in word):
        places.setdefault(name, []).append(f"@{at}")
    if len(edges) > MOST_EDGES:
        raise MixlensError(f"a drawing takes up to {MOST_EDGES:,} edges: draw a part of these")
    used = {None, *map(source_of, chosen), *(edge.target.part for edge in edges)}
    unused = [*(Circuit.full(model).parts if model is not None else ())]
    if chosen.ablates_embedding:
        unused.append(EMBED)
    rows: dict[int, list[Part | None]] = {}
    shown = sorted({*filter(None, used), *unused})
    for part in [*shown, None]:
        rows.setdefault(depth(part), []).append(part)
    words, staggered = labels or {}, max(map(len, rows.values())) > _MOST_ABREAST
    ax, boxes = axes(ax, 0.7 + min(0.8 if staggered else 0.6, 8 / len(rows)) * len(rows)), {}
    for height, row in enumerate(rows.values()):
        for index, part in enumerate(row):
            name = "logits" if part is None else str(part)
            fill, border, ink = _USED if part in used else _UNUSED
            box = {"boxstyle": "round,pad=0.35", "fc": fill, "ec": border}
            lines = [name, *places.get(name, []), *([words[name]] if name in words else [])]
            written = text("\n".join(lines))
            x = (index + 0.5) / len(row)
            # Every other part of a long row is raised, so that the row fits a narrow figure.
            y = height + (0.36 * (index % 2 - 0.5) if len(row) > _MOST_ABREAST else 0)
            boxes[part] = ax.text(x, y, written, bbox=box, color=ink, **_NAMES)
    for edge in sorted(edges, key=str):
        start, end = boxes[edge.source], boxes[edge.target.part]
        colour, dash = _INPUTS[letter := edge.target.letter]
        ends = start.get_position(), end.get_position()
        # Arrows bend around the rows that they pass, and apart where they join the same two parts.
        bend = 0.22 * (ends[1][1] - ends[0][1] > 1.5) + {"q": -0.14, "v": 0.14}.get(letter, 0)
        arrow = FancyArrowPatch(
            *ends,
            patchA=start.get_bbox_patch(),
            patchB=end.get_bbox_patch(),
            arrowstyle="-|>",
            connectionstyle=f"arc3,rad={bend}",
            color=colour,
            linestyle=dash,
            linewidth=1.3,
            mutation_scale=11,
        )
        ax.add_patch(arrow)
        if str(edge) in places:
            _write_on_arrow(ax, " ".join(places[str(edge)]), ends, bend, colour)
    letters = [letter for letter in "qkv" if any(e.target.letter == letter for e in edges)]
    if letters:
        keys = [Line2D([], [], color=_INPUTS[key][0], linestyle=_INPUTS[key][1]) for key in letters]
        legend(ax, {f"into {letter}": key for letter, key in zip(letters, keys, strict=True)})
    ax.set(xlim=(0, 1), ylim=(-0.5, len(rows) - 0.6))
    ax.set_axis_off()
    return arranged(ax)


def _write_on_arrow(ax: Axes, words: str, ends: Any, bend: float, colour: str) -> None:
    rows = round(ends[1][1] - ends[0][1])
    along = (rows // 2 + 0.5) / rows  # between two rows, where it covers no part

    def middle(_renderer: Any) -> Affine2D:
        # An arrow bends on the page, so its course is known only when it is drawn.
        start, end = ax.transData.transform(ends)
        across, up = end - start
        aside = 2 * along * (1 - along) * bend * np.array([up, -across])
        return Affine2D().translate(*(start + along * (end - start) + aside))

    box = {"boxstyle": "round,pad=0.1", "fc": "white", "ec": "none"}
    ax.annotate(words, (0, 0), xycoords=middle, color=colour, bbox=box, **_NAMES)


def faithfulness_curve(result: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """Faithfulness against circuit size on held-out data, from `circuits.discover`.

    A dot marks the circuit that the search chose. A ranking of edges, and a result of
    `circuits.circuit_model_distance`, show that distance with the circuits that it is measured on.

    Args:
        result: the result of that analysis.
        ax: the axes to draw on; by default those of a new figure.

    Example:
        >>> model, task = ml.circuits.induction_model(), ml.MarkovMixture(length=16)
        >>> result = ml.circuits.discover(model, task, n_sequences=20)
        >>> ax = ml.plots.faithfulness_curve(result)
    """
    require(result, "ablation", "discover")
    searched = "faithfulness_by_size" in result or "circuit_model_distance" not in result
    if searched:
        require(result, "faithfulness_by_size", "discover")
    ax, result = axes(ax), last_checkpoint(result, "faithfulness" if searched else "model_score")
    ax.axhline(1, color=GREY, linewidth=1)
    ranked = "circuit_model_distance" in result and result["circuit_model_distance"].notnull().any()
    sizes = _distance_curve(ax, result) if ranked else np.zeros(1)
    if searched:
        sizes, style = result["size"].values, {"color": BLUE, "marker": "."}
        curve(ax, result, "faithfulness_by_size", "size", label="other sizes", **style)
        point = (reduce(result[name]).item() for name in ("circuit_size", "faithfulness"))
        ax.plot(*point, "o", color=RED, label="the circuit")
    if sizes.max() > 20:
        step_axis(ax, sizes)
    else:
        ax.locator_params(axis="x", integer=True)
    ablation = next(name for name in result["ablation"].values.flat if name)
    kept = "edges kept" if ranked else "parts or edges kept"
    return finish(ax, kept, f"faithfulness ({ablation} ablation)")


def _distance_curve(ax: Axes, result: xr.Dataset) -> Any:
    """Draws the circuits of the circuit-model distance, and returns their sizes."""
    sizes = reduce(result["edges_by_fraction"], "fraction").values
    distance = reduce(result["circuit_model_distance"]).item()
    label = f"circuit-model distance {distance:.3f}"
    by_size, name = result.assign_coords(fraction=sizes), "faithfulness_by_fraction"
    curve(ax, by_size, name, "fraction", color=ORANGE, marker="s", markersize=4, label=label)
    return sizes


def patching_map(result: xr.Dataset, *, variable: str = "share", ax: Axes | None = None) -> Axes:
    """A heat map of `circuits.patch` or `circuits.path_patch`.

    It is by layer and head, or else by position for the 24 parts with the largest effects.

    Args:
        result: the result of that analysis.
        variable: the name of the result's variable to draw.
        ax: the axes to draw on; by default those of a new figure.

    Example:
        >>> model, task = ml.circuits.induction_model(), ml.MarkovMixture(length=16)
        >>> result = ml.circuits.patch(model, task, n_sequences=20)
        >>> ax = ml.plots.patching_map(result)
    """
    require(result, "share", "patch")
    require(result, variable, "patch")
    result = last_checkpoint(result, variable)
    values, subset = result[variable], ""
    if "head" in values.dims and "position" not in values.dims:
        values = reduce(values, "layer", "head")
    else:
        values = values if "position" in values.dims else values.expand_dims(position=["all"])
        if "head" in values.dims:
            values = values.stack(part=["layer", "head"])
            names = [f"{layer}.{head}" for layer, head in values["part"].values]
            values = values.drop_vars(["part", "layer", "head"]).assign_coords(part=names)
        values = reduce(values, "part", "position")
        rows, subset = largest_rows(values)
        values = values[rows]
    moved = "lost" if result["direction"].values.flat[0] == "noising" else "restored"
    unit = f"share of the gap {moved}" if variable == "share" else quantity(variable)
    ax = heat_map(values, unit, axes(ax, max(2.8, 1 + 0.15 * len(values))))
    ax.set_ylabel(ax.get_ylabel() + subset)
    return arranged(ax)


def verdicts(result: xr.Dataset, *, criterion: str | None = None, ax: Axes | None = None) -> Axes:
    """One hypothesis over training, from `check` of a series, marked with each verdict.

    Each seed has its own line, and a dashed line shows the margin.

    Args:
        result: of `check`, for one hypothesis.
        criterion: the one to draw, among `result["criterion"]`; by default the hypothesis's effect.
        ax: the axes to draw on; by default those of a new figure.

    Example:
        >>> run = ml.train(ml.MarkovMixture(length=16), "run", steps=10)
        >>> result = ml.check(ml.circuits.Faithful("0.0 mlp1"), run, n_sequences=20)
        >>> ax = ml.plots.verdicts(result)
    """
    require(result, "verdict", "check")
    names = result["criterion"].values.tolist()
    measured = [name for name in names if result["margin"].sel(criterion=name).notnull().any()]
    effects = [name for name in result["effect_name"].values.flat if name in names]
    criterion = criterion or [*effects, *measured, *names][0]
    if criterion not in result["criterion"]:
        raise MixlensError(f"there is no criterion {criterion!r}: see result['criterion']")
    ax, result = axes(ax), result.sel(criterion=criterion)
    reduce(result["value"], "step")  # says which other dimension to choose from
    runs = [result]
    for dim in seed_axes(result["value"]):
        runs = [run.isel({dim: index}) for run in runs for index in range(run.sizes[dim])]
    for run in runs:
        curve(ax, run, "value", "step", color="#777777", linewidth=1, marker=None)
    table = result[["value", "verdict"]].to_dataframe().reset_index()
    for word, style in _VERDICTS.items():
        rows = table[table["verdict"] == word]
        ax.plot(rows["step"], rows["value"], linestyle="", markersize=5, label=word, **style)
    ax.axhline(result["margin"].max().item(), color=INK, ls="--", lw=0.8, label="margin")
    finish_over_training(ax, result, quantity(criterion), "on all criteria")
    ax.set_xlim(right=1.25 * result["step"].max().item() + 1)
    return ax
