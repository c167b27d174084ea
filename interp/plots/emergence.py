"""The OOD loss and the induction score over training, with a curve for each condition."""

from typing import Literal

import xarray as xr
from matplotlib.axes import Axes

from mixlens.errors import require_choice
from mixlens.interp.analyses.emergence import published_curve
from mixlens.interp.axes import require, run_axes, slices
from mixlens.interp.plots.style import (
    INK,
    axes,
    condition,
    curve,
    finish_over_training,
    line_style,
)

_LABELS = {
    "ood_loss": "OOD loss (nats)",
    "induction": "best induction score",
    "outside": "mass on unused tokens",
    "shared_norm": "norm of the mean embedding",
}


def emergence(
    result: xr.Dataset,
    *,
    variable: Literal["ood_loss", "induction", "outside", "shared_norm"] = "ood_loss",
    ax: Axes | None = None,
) -> Axes:
    """One variable of `emergence` from the first checkpoint after step 0, with any published points.

    Args:
        result: of `emergence` on a series or a sweep.
        variable: what is drawn.
        ax: the axes to draw on; by default a new figure's.

    Example:
        >>> run = ml.train(ml.MarkovMixture(length=16), "run", steps=10)
        >>> ax = ml.plots.emergence(ml.emergence(run, n_sequences=20))
    """
    require(result, "ood_loss", "emergence")
    require_choice("variable", variable, _LABELS)
    ax, compared = axes(ax), [axis for axis in run_axes(result) if result.sizes[axis] > 1]
    if result.sizes.get("step", 0) > 1:
        # With unused tokens, the loss at step 0 would flatten all the rest.
        result = result.sel(step=slice(1, None))
    for index, (_, runs) in enumerate(slices(result, compared)):
        name = condition(runs, compared) or "the model"
        curve(ax, runs, variable, "step", label=name, **line_style(index))
    if variable == "ood_loss" and "published_loss" in result:
        points = published_curve(result).sel(published_step=slice(result["step"].max().item()))
        ax.plot(points["published_step"], points, "o", mfc="white", mec=INK, label="Park et al.")
    return finish_over_training(ax, result, _LABELS[variable])
