"""Writing an analysis's result, tables, words and figures into a folder."""

import io
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import matplotlib
import pandas as pd
import xarray as xr
from matplotlib.figure import Figure

from mixlens.interp.plots.keys import DPI
from mixlens.interp.results.files import netcdf_bytes
from mixlens.interp.results.tables import csv_text, further_tables
from mixlens.report.page import FINDINGS_FILE
from mixlens.studies.analyses.entry import call
from mixlens.studies.claims.finding import Finding
from mixlens.studies.measuring import Measurement
from mixlens.studies.replacing import earlier_result, holds_all
from mixlens.written import OutputFolder

Files = dict[str, bytes]
"""The content of each file, by its path in the folder."""


def write_result(
    out: OutputFolder, name: str, analysis: Measurement, result: xr.Dataset, figures: Files
) -> list[Path]:
    """Write all files of an analysis, and return the PNG files.

    If the result that was there has numbers that this one lacks, its files are kept in `earlier/`.
    """
    earlier = earlier_result(out, name)
    files = _result_files(name, analysis, result) | figures
    out.write(name, files, keep_earlier=earlier is not None and not holds_all(result, earlier))
    return [out.path / file for file in figures if file.endswith(".png")]


def _result_files(name: str, analysis: Measurement, result: xr.Dataset) -> Files:
    files, entry = {f"results/{name}.nc": netcdf_bytes(result)}, analysis.entry
    others = entry.more_tables(result) if entry.more_tables else further_tables(result, entry.main)
    more = [(f"{name}.{key}", frame) for key, frame in others]
    for stem, frame in [(name, entry.main_table(result, analysis.options)), *more]:
        files[f"results/{stem}.csv"] = csv_text(frame).encode()
    if paragraphs := list(call(entry.words, result, analysis.options)):
        files[f"results/{name}.txt"] = ("\n\n".join(paragraphs) + "\n").encode()
    return files


def draw_figures(
    name: str, analysis: Measurement, result: xr.Dataset, **others: xr.Dataset
) -> Files:
    """Each figure as PNG and as SVG, with the analysis's name inside."""
    files, options = {}, {**analysis.options, "others": others}
    for stem, figure in call(analysis.entry.figures, result, options):
        _lay_out(figure)
        for suffix in ("svg", "png"):
            files[f"figures/{stem}.{suffix}"] = _render(figure, suffix, name)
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
    with matplotlib.rc_context({"svg.hashsalt": "mixlens"}):
        figure.savefig(buffer, format=suffix, dpi=dpi, metadata={"Date": None, "Source": source})
    return buffer.getvalue()


def write_findings(out: OutputFolder, findings: Sequence[Finding]) -> None:
    columns = ["claim", "where", "measured", "verdict", "rule", "note"]
    frame = pd.DataFrame(map(asdict, findings), columns=columns)
    out.write("findings", {FINDINGS_FILE: csv_text(frame).encode()}, keep_earlier=bool(out.earlier))
