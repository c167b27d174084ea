"""Figures of circuits, and of verdicts over training."""

from functools import partial

import xarray as xr
from matplotlib.axes import Axes

from mixlens.catalogue.layout import Figures, Panels, panels
from mixlens.interp import circuits
from mixlens.interp.axes import (
    last_checkpoint,
    run_axes,
)
from mixlens.interp.circuits.circuit import source_of
from mixlens.interp.plots import circuits as plots
from mixlens.interp.plots import style


def hypothesis_figures(result: xr.Dataset) -> Figures:
    names = [str(name) for name in result["hypothesis"].values]
    if "step" in result.dims:
        draws = [partial(_over_training, name) for name in names]
        yield from panels("hypothesis_verdicts", result, run_axes(result), draws, size=(4.2, 2.9))
    runs = run_axes(result) + run_axes(result, seeds=True)
    last = last_checkpoint(result, "status")
    # Hypotheses often share a circuit, which is then drawn once.
    distinct = {str(last["circuit"].sel(hypothesis=name).values.tolist()): name for name in names}
    drawings = [partial(_drawing, name) for name in distinct.values()]
    longest = max(len(circuit.split()) for circuit in map(str, last["circuit"].values.flat))
    size = (3.3, 2.7) if longest <= 10 else (5.8, 5.0) if longest <= 40 else (11, 7.8)
    yield from panels("hypothesis_circuits", last, runs, drawings, size=size, share=False)


def _over_training(name: str, result: xr.Dataset, ax: Axes) -> Axes:
    style.title(ax, style.text(name))
    return plots.verdicts(result.sel(hypothesis=name), ax=ax)


def _drawing(name: str, result: xr.Dataset, ax: Axes) -> Axes:
    style.title(ax, style.text(name))
    circuit = circuits.Circuit(result["circuit"].sel(hypothesis=name).item())
    # Of too many edges to draw, the parts that they leave.
    shown = circuit if len(circuit) <= plots.MOST_EDGES else list(map(source_of, circuit))
    return plots.circuit(shown, ax=ax)


discovery_figures = Panels("discover", [plots.faithfulness_curve], seeds="each")
