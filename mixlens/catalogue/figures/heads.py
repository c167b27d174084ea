"""Figures of heads: their effects, their attention and their weights, and of probes."""

from collections.abc import Callable
from functools import partial

import xarray as xr
from matplotlib.axes import Axes

from mixlens.catalogue.heads import middle_run
from mixlens.catalogue.layout import Figures, Panels, panels
from mixlens.interp import plots
from mixlens.interp.axes import first_seed, last_checkpoint, run_axes, slices
from mixlens.interp.plots.style import condition

_MOST_MAPS, _MOST_TABLES = 24, 12
_TABLE_SIZE = 3.8, 3.2


def knockout_figures(result: xr.Dataset) -> Figures:
    # Head 0.1 of one seed has nothing to do with head 0.1 of another.
    runs = run_axes(result, seeds=None)
    draw = plots.effects if "part" in result.dims else plots.head_map
    n_parts = result.sizes.get("part") or result.sizes["layer"] * result.sizes["head"]
    size = (3.6, 2.8) if runs and n_parts <= 12 else (5.6, 5.0 if "part" in result.dims else 4.2)
    wide = 5.6, 3.0 if n_parts <= 12 else 4.2
    yield from panels("knockout", result, runs, [draw], size=size, share=False)
    if "group" in result.dims:
        yield from panels(
            "knockout_by_group", result, runs, [plots.effects_by_group], size=wide, share=False
        )
    for variable in ("effect_by_position", "effect_by_ablated_position"):
        if variable in result:
            maps = [partial(plots.effects_by_position, variable=variable)]
            rows = [*runs, "group"] if "group" in result.dims else runs
            yield from panels(
                variable.replace("effect", "knockout"), result, rows, maps, size=wide, share=False
            )
    if "step" in result.dims:
        draws = [plots.effects_over_training]
        yield from panels("knockout_over_training", result, runs, draws, size=size, share=False)


def patch_figures(name: str, result: xr.Dataset) -> Figures:
    runs = run_axes(result, seeds=None)
    if "direction" in result.dims:
        runs.append("direction")
    yield from panels(name, result, runs, [plots.patching_map], size=(4.6, 3.6), share=False)


def pattern_figures(result: xr.Dataset) -> Figures:
    result, runs = first_seed(result)
    names = "previous_token", "induction", "current_token"
    draws = [
        partial(plots.pattern_scores, pattern=name) for name in names if name in result["pattern"]
    ]
    if "ood_kl" in result:
        draws.append(partial(plots.ood_prediction))
    yield from panels("patterns", result, runs, draws)


def attention_figures(result: xr.Dataset) -> Figures:
    """The maps of the first prompt, and those of the mean if the result has it."""
    middle, runs = first_seed(middle_run(result))
    [(_, run)] = slices(middle, runs)
    run = last_checkpoint(run, "attention") if runs else run
    dims = ["step"] if "step" in run.dims else []
    where = condition(run, [*runs, "step"] if runs and "step" in run.coords else runs)
    # A panel has room for each token's label, up to about 60 of them.
    side = min(7.5, max(2.4, 0.09 * run.sizes["query"] + (1.3 if "word" in run else 0.5)))
    for name, variable in (("attention", "attention"), ("attention_mean", "mean_attention")):
        if variable not in run:
            continue
        maps = last_checkpoint(run, variable)[variable]
        unusual = abs(maps - maps.mean(["layer", "head"])).mean(["query", "key"])
        heads = unusual.to_series().dropna()
        draws = [
            partial(plots.attention_map, layer=layer, head=head, variable=variable)
            for layer, head in sorted(heads.nlargest(_MOST_MAPS).index)
        ]
        subset = f"the {len(draws)} of {len(heads)} heads that differ most from the average head"
        notes = [where, subset if len(draws) < len(heads) else ""]
        note = "; ".join(filter(None, notes))
        yield from panels(
            name,
            run,
            dims,
            draws,
            size=(side, side),
            share=False,
            across=True,
            most_pages=2,
            note=note,
        )


def table_figures(plot: Callable[..., Axes], result: xr.Dataset) -> Figures:
    """A panel for each head, or of many heads for the one whose table varies most."""
    result, dims = first_seed(result.isel(offset=0, missing_dims="ignore"))
    note = ""
    if result.sizes["part"] <= _MOST_TABLES:
        dims.append("part")
    else:
        note = f"the head whose table varies most, of {result.sizes['part']}"
    yield from panels(plot.__name__, result, dims, [plot], size=_TABLE_SIZE, share=False, note=note)


def composition_figures(result: xr.Dataset) -> Figures:
    draws = [partial(plots.composition, kind=kind) for kind in result["kind"].values.tolist()]
    yield from panels(
        "composition", *first_seed(result), draws, size=_TABLE_SIZE, share=False, across=True
    )


def simplex_figures(result: xr.Dataset) -> Figures:
    """The exact beliefs beside those that the probe decodes."""
    if "exact" in result and result["exact"].notnull().any("point").all("corner").any():
        draws = [partial(plots.probe_simplex, points=name) for name in ("exact", "decoded")]
        yield from panels(
            "probe_simplex", *first_seed(result), draws, size=(4.8, 4.6), share=False, across=True
        )


probe_figures: Panels = Panels("probe", [plots.probe], size=(4.8, 3.4))
logit_attribution_figures: Panels = Panels(
    "logit_attribution",
    [partial(plots.head_map, variable="attribution")],
    share=False,
    seeds="each",
)
logit_figures: Panels = Panels(
    "logits",
    [plots.logits_by_part, plots.logits_by_depth],
    size=(5.4, 4.6),
    share=False,
    across=True,
    seeds="first",
)
