"""An entry's figures as the content of PNG and SVG files."""

import io

import matplotlib
import xarray as xr
from matplotlib.figure import Figure

from mixlens.catalogue.entry import Entry, Results
from mixlens.interp.plots.style import DPI


def figure_files(entry: Entry, result: xr.Dataset, others: Results) -> dict[str, bytes]:
    """Each figure as PNG and as SVG, with the analysis's name inside for the report to find."""
    files = {}
    for stem, figure in entry.figures(result, others):
        _lay_out(figure)
        for suffix in ("svg", "png"):
            files[f"figures/{stem}.{suffix}"] = _render(figure, suffix, entry.name)
    return files


def _lay_out(figure: Figure) -> None:
    """Once for both files. A figure that has a layout engine is drawn twice for each."""
    if engine := figure.get_layout_engine():
        engine.execute(figure)
        with matplotlib.rc_context(
            {"figure.autolayout": False, "figure.constrained_layout.use": False}
        ):
            figure.set_layout_engine(None)


def _render(figure: Figure, suffix: str, source: str) -> bytes:
    buffer = io.BytesIO()
    dpi = min(DPI, 8000 / max(figure.get_size_inches()))
    with matplotlib.rc_context({"svg.hashsalt": "mixlens", "svg.fonttype": "none"}):
        figure.savefig(buffer, format=suffix, dpi=dpi, metadata={"Date": None, "Source": source})
    return buffer.getvalue()
