"""Plots of the Bayes paper's tasks: response curves, spans and grammatical accuracy."""

import matplotlib
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.ticker import LogFormatter

from mixlens.errors import require_choice
from mixlens.interp.axes import last_checkpoint, require
from mixlens.interp.interventions.knockout import INTACT
from mixlens.interp.plots.spacing import SMALL, arranged
from mixlens.interp.plots.style import (
    BLUE,
    DASHES,
    GREY,
    INK,
    MOST_BANDS,
    PURPLE,
    RED,
    axes,
    band,
    colours,
    curve,
    finish,
    finish_over_training,
    label,
    line_style,
    part_name,
    reduce,
    step_axis,
    text,
    title,
)
from mixlens.interp.results import provenance

_BEYOND = "longer than in training"


def _beyond(result: xr.Dataset) -> bool:
    return bool(result["beyond_training"].any())


def _lines(result: xr.Dataset) -> list[tuple[xr.Dataset, dict[str, object]]]:
    """A line for each knockout, or else for each length, with its style."""
    lines = []
    if result.sizes.get("part", 1) > 1:
        for index, name in enumerate(map(str, result["part"].values)):
            style = line_style(index - 1) | {"banded": result.sizes["part"] <= MOST_BANDS}
            style = {"color": INK, "linewidth": 2.2} if name == INTACT else style
            lines.append((result.sel(part=name), style | {"label": text(part_name(name))}))
        return lines
    if result.sizes.get("length", 1) == 1:
        return [(result, {"color": INK, "linewidth": 2.2, "label": "model"})]
    shades = matplotlib.colormaps["viridis"](np.linspace(0.85, 0, result.sizes["length"]))
    for length, shade in zip(result["length"].values, shades, strict=True):
        beyond = _beyond(part := result.sel(length=length))
        name = f"length {length}, past training" if beyond else f"length {length}"
        style = {"color": shade, "linestyle": "--" if beyond else "-", "label": name}
        lines.append((part, style | {"banded": len(shades) <= MOST_BANDS}))
    return lines


def _name_length(ax: Axes, result: xr.Dataset) -> bool:
    if single := "length" in result.coords and result["length"].size == 1:
        title(ax, f"length {result['length'].item()}" + f", {_BEYOND}" * _beyond(result))
    return single


def response_curve(result: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """P(heads) by the prompt's bias, from `response_curve`: for each length, or each knockout.

    A single length is drawn against Bayes and tempered Bayes. The range of the training biases is
    shaded.

    Args:
        result: the result of that analysis.
        ax: the axes to draw on; by default those of a new figure.

    Example:
        >>> coins = ml.CoinMixture(max_flips=20)
        >>> result = ml.response_curve(coins.tempered(2.0), coins, length=10, n_sequences=5)
        >>> ax = ml.plots.response_curve(result)
    """
    require(result, "p_heads", "response_curve")
    ax, result = axes(ax, 3.4), last_checkpoint(result, "p_heads")
    trained = provenance(result)["settings"]["training_biases"]
    ax.axvspan(min(trained), max(trained), color=GREY, alpha=0.25, linewidth=0)
    ax.plot([0, 1], [0, 1], color=GREY, linewidth=1, label="true bias")
    for part, style in _lines(result):
        curve(ax, part, "p_heads", "bias", **style)
    if _name_length(ax, result):
        intact = result.sel(part=INTACT) if "part" in result.dims else result
        curve(ax, intact, "bayes", "bias", color=RED, linestyle=":", label="Bayes")
        if result.sizes.get("part", 1) == 1:
            temperature = np.exp(reduce(xr.ufuncs.log(intact["temperature"])).item())
            title(ax, f"{ax.get_title()}, t = {temperature:.1f}")
            name = "tempered by t"
            curve(ax, intact, "tempered", "bias", color=PURPLE, linestyle="--", label=name)
    ax.set(xlim=(0, 1), ylim=(0, 1))
    return finish(ax, "bias of the prompt", "P(heads)")


def response_error(result: xr.Dataset, *, region: str = "inside", ax: Axes | None = None) -> Axes:
    """The error of the model and of Bayes by prompt length, from `response_curve`.

    Args:
        result: the result of that analysis.
        region: average over the biases "inside" or "outside" the range of the training biases.
        ax: the axes to draw on; by default those of a new figure.

    Example:
        >>> coins = ml.CoinMixture(max_flips=20)
        >>> result = ml.response_curve(coins.bayes, coins, length=[5, 10], n_sequences=5)
        >>> ax = ml.plots.response_error(result, region="outside")
    """
    require_choice("region", region, ["inside", "outside"])
    require(result, "bayes_error", "response_curve")
    ax, result = axes(ax), last_checkpoint(result, "error").sel(region=region)
    curve(ax, result, "error", "length", color=INK, marker="o", label="model")
    curve(ax, result, "bayes_error", "length", color=RED, marker="s", linestyle=":", label="Bayes")
    title(ax, f"{region} the training biases")
    return finish(_length_axis(ax, result), label("length"), "mean |P(heads) − bias|")


def _length_axis(ax: Axes, result: xr.Dataset) -> Axes:
    lengths = result["length"].values
    beyond = [_beyond(result.sel(length=length)) for length in lengths]
    step_axis(ax, lengths)
    ax.set_xticks(
        lengths, [f"{n}*" if past else f"{n}" for n, past in zip(lengths, beyond, strict=True)]
    )
    if any(beyond):
        ax.plot([], [], " ", label=f"* {_BEYOND}")
    return ax


def span(result: xr.Dataset, *, variable: str = "span", ax: Axes | None = None) -> Axes:
    """The fits of `attention_span`: for each knockout, or else over training or by length.

    A hollow mark is a fit that doesn't explain the predictor; a triangle is a lower bound.

    Args:
        result: the result of that analysis.
        variable: "span", the best window in tokens, or "temperature".
        ax: the axes to draw on; by default those of a new figure.

    Example:
        >>> coins = ml.CoinMixture(max_flips=20)
        >>> result = ml.attention_span(coins.tempered(2.0), coins, length=10, n_sequences=20)
        >>> ax = ml.plots.span(result, variable="temperature")
    """
    require_choice("variable", variable, ["span", "temperature"])
    require(result, variable, "attention_span")
    ax = axes(ax)
    x = next((dim for dim in ("part", "step", "length") if result.sizes.get(dim, 1) > 1), None)
    result = result if x == "step" else last_checkpoint(result, variable)
    if x is None:
        x, result = "part", result if "part" in result.dims else result.expand_dims(part=[INTACT])
    values = np.exp(reduce(xr.ufuncs.log(result[variable]), x).values)
    places = np.arange(len(values)) if x == "part" else result[x].values
    low, high = band(result, variable, x)
    ax.vlines(places, low, high, color=BLUE, alpha=0.6)
    named = result["explanation"].isin(["bayes", "windowed" if variable == "span" else "tempered"])
    bound = reduce(result[f"{variable}_is_lower_bound"], x).values > 0.5
    explains = reduce(named, x) > 0.5
    for place, value, fits, lower in zip(places, values, explains, bound, strict=True):
        ax.plot(place, value, "^" if lower else "o", color=BLUE, mfc=BLUE if fits else "white")
    ax.plot([], [], "o", color=BLUE, mfc="white", label="doesn't explain")
    if bound.any():
        ax.plot([], [], "^", color=BLUE, label="lower bound")
    if x == "part":
        ax.set_xticks(places, [text(part_name(name)) for name in result[x].values])
    elif x == "step":
        step_axis(ax, places)
    else:
        _length_axis(ax, result)
    ax.set_yscale("log")
    ax.yaxis.set(major_formatter="{x:g}", minor_formatter=LogFormatter())
    _name_length(ax, result)
    ylabel = "best window (tokens)" if variable == "span" else "best temperature"
    return finish(ax, "knocked out" if x == "part" else label(x), ylabel)


def causal_profile(result: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """The effect of changing one token by its distance, from `causal_profile` or `attention_span`.

    There is a line for each knockout, or else for each length.

    Args:
        result: the result of that analysis.
        ax: the axes to draw on; by default those of a new figure.

    Example:
        >>> coins = ml.CoinMixture(max_flips=20)
        >>> result = ml.causal_profile(coins.bayes, coins, length=10, n_sequences=20)
        >>> ax = ml.plots.causal_profile(result)
    """
    require(result, "influence", "causal_profile or attention_span")
    ax, result = axes(ax), last_checkpoint(result, "influence")
    for part, style in _lines(result):
        curve(ax, part, "influence", "distance", **style)
    _name_length(ax, result)
    step_axis(ax, result["distance"].values)
    ax.set_ylim(bottom=0)
    return finish(
        ax, "distance from the end (tokens)", "effect of one changed token\n(total variation)"
    )


def markov_test(result: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """P(heads) after tails and after heads for each predictor, from `markov_test`.

    The legend gives each predictor's loss.

    Args:
        result: the result of that analysis.
        ax: the axes to draw on; by default those of a new figure.

    Example:
        >>> coins = ml.CoinMixture(max_flips=20)
        >>> result = ml.markov_test(coins.bayes, coins, length=10, n_sequences=20)
        >>> ax = ml.plots.markov_test(result)
    """
    require(result, "transition", "markov_test")
    ax, result = axes(ax), last_checkpoint(result, "nll").sel(next="heads")
    palette = colours(result["predictor"].values) | {"model": INK, "chain": GREY}
    for index, (name, colour) in enumerate(palette.items()):
        part = result.sel(predictor=name)
        style = {"color": colour, "marker": "osD^v"[index % 5], "linestyle": DASHES[index % 4]}
        written = f"{text(name)}, NLL {reduce(part['nll']).item():.3f}"
        part = part.assign_coords(previous=[0, 1])
        curve(ax, part, "transition", "previous", label=written, **style)
    ax.set_xticks([0, 1], result["previous"].values)
    ax.set(xlim=(-0.2, 1.2), ylim=(0, 1))
    return finish(ax, "previous flip", "P(heads)")


def accuracy_table(table: xr.Dataset, *, model: str | None = None, ax: Axes | None = None) -> Axes:
    """One `model` of an `accuracy_table`, by default the first: training mixture × test language.

    A cell has the mean and the spread over seeds. It is bold where no model of the table is better.

    Args:
        table: what `accuracy_table` returned.
        model: the one to draw, among `table["model"]`.
        ax: the axes to draw on; by default those of a new figure.

    Example:
        >>> task = ml.DyckMixture(max_brackets=12)
        >>> result = ml.grammar_accuracy(task.generalized(), task, baselines=False, n_sequences=20)
        >>> ax = ml.plots.accuracy_table(ml.accuracy_table(result))
    """
    require(table, "spread", "accuracy_table")
    models = table["model"].values.tolist()
    require_choice("model", model := model or models[0], models)
    table = table.assign(best=table["accuracy"].max("model")).sel(model=model)
    dims = [dim for dim in table["accuracy"].dims if dim != "language"]
    mean, spread, best = (
        table[name].transpose(*dims, "language").values.reshape(-1, table.sizes["language"])
        for name in ("accuracy", "spread", "best")
    )
    places = np.ndindex(*(table.sizes[dim] for dim in dims))
    cells = (zip(dims, at, strict=True) for at in places)
    rows = [", ".join(text(table[dim].values[i]) for dim, i in cell) for cell in cells]
    ax = axes(ax, 1.2 + 0.36 * len(rows))
    ax.imshow(mean, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    for at, value in np.ndenumerate(mean):
        written = f"{value:.2f}" + (f"\n± {spread[at]:.2f}" if np.isfinite(spread[at]) else "")
        weight = "bold" if value >= best[at] - 1e-9 else "normal"
        colour = "white" if value > 0.6 else INK
        written = "no run" if np.isnan(value) else written
        ax.text(
            at[1], at[0], written, ha="center", va="center", color=colour, size=SMALL, weight=weight
        )
    ax.set_xticks(range(mean.shape[1]), [text(name) for name in table["language"].values])
    ax.set_yticks(range(len(rows)), rows)
    ax.tick_params(length=0)
    return arranged(title(ax, text(model)))


def accuracy_over_training(result: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """`grammar_accuracy` of a series, with a curve for each language.

    Args:
        result: the result of that analysis.
        ax: the axes to draw on; by default those of a new figure.

    Example:
        >>> run = ml.train(ml.DyckMixture(max_brackets=12), "run", steps=10)
        >>> result = ml.grammar_accuracy(run, baselines=False, n_sequences=20)
        >>> ax = ml.plots.accuracy_over_training(result)
    """
    require(result, "validation", "grammar_accuracy")
    ax = axes(ax)
    for index, name in enumerate(result["language"].values):
        look = line_style(index)
        curve(ax, result.sel(language=name), "accuracy", "step", label=text(name), **look)
    ax.set_ylim(-0.03, 1.03)
    return finish_over_training(ax, result, "share of right completions")
