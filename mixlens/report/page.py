"""Gathering a folder's findings, figures, tables and settings into `report.html`."""

import base64
import gzip
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd
import xarray as xr
from PIL import Image

from mixlens.errors import MixlensError, first_line
from mixlens.files import PathLike, read_table, read_text, write_bytes
from mixlens.interp.results.files import load_result
from mixlens.interp.results.provenance import provenance
from mixlens.interp.results.tables import troubles
from mixlens.report.explorer import explorer_data

_LARGEST_TABLE = 2 * 2**20
_NOT_IN_STUDY = (
    "not among the study's present analyses: this is from an earlier run, or from a command"
)
_FIRST_SECTIONS = ("decomposition", "response", "span", "grammar", "specialization", "probe")
_FIRST_FIGURES = ("phase_diagram", "response_by_length", "grammar_table")


def write_report(folder: PathLike) -> Path:
    """Write `report.html`: one self-contained page of a folder's findings, figures and tables.

    Args:
        folder: the folder of a study, or of any command's `--out`. Its `results/*.nc` are read.

    Returns:
        The path of the page.

    Example:
        >>> result = ml.loss(ml.circuits.induction_model(), ml.MarkovMixture(), n_sequences=20)
        >>> _ = ml.save_result(result, "out/results/loss.nc")
        >>> ml.write_report("out").name
        'report.html'
    """
    folder = Path(folder)
    files = list((folder / "results").glob("*.nc"))
    files.sort(key=lambda file: _rank(file.stem, _FIRST_SECTIONS))
    if not files:
        raise MixlensError(
            f"{folder} holds no results: run a study, or a command with --out, first"
        )
    results = {file.stem: load_result(file) for file in files}
    study = folder / "study.toml"
    settings = read_table(study) if study.is_file() else {}
    figures = [_figure(file) for file in (folder / "figures").glob("*.png")]
    figures.sort(key=lambda figure: _rank(figure["name"], _FIRST_FIGURES))
    sections = [_section(folder, name, result, figures) for name, result in results.items()]
    present = [name for name in results if name in settings.get("analyses", results)]
    for section in (section for section in sections if section["name"] not in present):
        section["notes"].insert(0, _NOT_IN_STUDY)
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    page = environment.get_template("report.html").render(
        name=settings.get("name", folder.resolve().name),
        description=settings.get("description", ""),
        findings=_findings(folder / "results" / "findings.csv"),
        explorer=explorer_data({name: results[name] for name in present}),
        sections=sections,
        study=read_text(study) if study.is_file() else "",
        versions=provenance(next(iter(results.values()))).get("versions", {}),
    )
    write_bytes(path := folder / "report.html", page.encode())
    return path


def _rank(name: str, first: tuple[str, ...]) -> tuple[int, str]:
    return first.index(name) if name in first else len(first), name


def _encoded(content: bytes) -> str:
    return base64.b64encode(content).decode()


def _findings(path: Path) -> list[dict[str, str]]:
    if not path.is_file():
        return []
    try:
        frame = pd.read_csv(path, dtype=str, keep_default_na=False)
        later = {name: frame.get(name, "") for name in ("rule", "note")}  # older files lack them
        frame = frame[["claim", "where", "measured", "verdict"]].assign(**later)
    except (OSError, ValueError, KeyError) as error:
        raise MixlensError(f"can't read the findings in {path}: {first_line(error)}") from error
    # The apostrophe that keeps a spreadsheet from running a cell isn't part of the text.
    frame = frame.replace(r"^'(?=[=+\-@\t\r])", "", regex=True)
    rows: list[dict[str, str]] = frame.to_dict("records")
    return rows


def figure_source(path: Path) -> tuple[str | None, tuple[int, int]]:
    """The analysis that a PNG file names, and its size; no name for a file that isn't ours."""
    try:
        with Image.open(path) as image:
            return image.info.get("Source"), image.size
    except OSError:
        return None, (0, 0)


def _figure(path: Path) -> dict[str, Any]:
    source, (width, height) = figure_source(path)
    sizes = {"width": width * 2 // 3, "height": height * 2 // 3}
    return {"name": path.stem, "source": source, "data": _encoded(path.read_bytes()), **sizes}


def _section(
    folder: Path, name: str, result: xr.Dataset, figures: list[dict[str, Any]]
) -> dict[str, Any]:
    tables = []
    for file in sorted((folder / "results").glob("*.csv"), key=lambda file: file.stem):
        if file.stem.partition(".")[0] == name:
            small = file.stat().st_size <= 20 * _LARGEST_TABLE
            packed = gzip.compress(file.read_bytes(), 6, mtime=0) if small else b""
            fits = len(packed) <= _LARGEST_TABLE
            tables.append({"name": file.name, "data": _encoded(packed) if fits else ""})
    return {
        "name": name,
        "figures": [figure for figure in figures if figure["source"] == name],
        "tables": tables,
        "notes": troubles(result),
        "settings": provenance(result).get("settings", {}),
    }
