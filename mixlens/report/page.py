"""Gathering a folder's findings, figures and tables into one offline page."""

import base64
import gzip
import html
import itertools
import json
import re
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2
import numpy as np
import pandas as pd
import xarray as xr
from PIL import Image

from mixlens import interp
from mixlens.catalogue.analyses import all_entries, summary
from mixlens.catalogue.summary import Summary
from mixlens.errors import MixlensError, first_line
from mixlens.files import read_table, read_text, without_folders
from mixlens.interp.results import load_result, provenance, with_settings
from mixlens.interp.tables import troubles
from mixlens.report.explorer import explorer_data
from mixlens.report.overview import main_finding, section_rank, verdicts_in_words
from mixlens.report.trained import what_was_trained
from mixlens.report.wording import (
    caption_key,
    mechanism_in_words,
    setting_text,
    terms_in,
    without_advice,
    wording,
)
from mixlens.written import OutputFolder

_LARGEST_TABLE = 2 * 2**20
_ROOM = 7_500_000
"""Bytes for figures, numbers and tables, which leaves the page under 8 MB."""
_NO_CELL = b"\0"


def _figure_source(path: Path) -> tuple[str | None, tuple[int, int]]:
    """The analysis that a PNG file names, and its size; no name for a file that isn't ours."""
    try:
        with Image.open(path) as image:
            return image.info.get("Source"), image.size
    except OSError:
        return None, (0, 0)


def figures_of(folder: Path) -> list[dict[str, Any]]:
    """Each figure with its caption, in the order of the captions."""
    order = [*wording()["figures"], None]
    files = sorted(folder.glob("*.png"), key=lambda f: (order.index(caption_key(f.stem)), f.stem))
    return [_figure(file) for file in files]


def _figure(png: Path) -> dict[str, Any]:
    source, (width, height) = _figure_source(png)
    title, caption = wording()["figures"].get(caption_key(png.stem), (png.stem, ""))
    if (file := png.with_suffix(".svg")).is_file():
        svg = _slim(file.read_text(encoding="utf-8"))
        address = "data:image/svg+xml," + quote(svg, safe=' "=:/<>;,()!')
        labels = html.unescape("\n".join(re.findall(r">([^<]*)</text>", svg)))
    else:
        file, labels = png, ""
        address = "data:image/png;base64," + base64.b64encode(png.read_bytes()).decode()
    words = {"title": title, "caption": caption, "words": f"{caption}\n{labels}"}
    sizes = {"width": width * 7 // 8, "height": height * 7 // 8}
    return {"file": file.name, "source": source, "address": address, **words, **sizes}


def _slim(svg: str) -> str:
    """Without indentation, and with paths to a hundredth of a point."""

    def shortened(path: re.Match[str]) -> str:
        return re.sub(r"(\.\d{2})\d+(?![\de])", r"\1", path[0])

    return re.sub(r' d="[^"]*"', shortened, re.sub(r"\s*\n\s*", " ", svg)).replace("> <", "><")


def table_of(file: Path) -> dict[str, Any]:
    """A CSV file, compressed column by column, which takes half the room of row by row.

    `report.js` puts the same bytes together again.
    """
    table = {"name": file.name, "data": "", "width": 0, "fits": False}
    if file.stat().st_size > 4 * _LARGEST_TABLE:
        return table
    lines = [_without_paths(line) for line in file.read_bytes().split(b"\n")]
    width = lines[0].count(b",") + 1
    columns = itertools.zip_longest(*(x.split(b",", width - 1) for x in lines), fillvalue=_NO_CELL)
    packed = gzip.compress(b"\n".join(map(b"\n".join, columns)), 6, mtime=0)
    fits = len(packed) <= _LARGEST_TABLE
    return table | {"data": base64.b64encode(packed).decode(), "width": width, "fits": fits}


def _leave_out_large_tables(sections: list[dict[str, Any]], explorer: Any) -> None:
    """Tables get the room that the figures and the explorer leave, the smallest first."""
    used = len(json.dumps(explorer, separators=(",", ":")))
    used += sum(len(figure["address"]) for each in sections for figure in each["figures"])
    tables = [table for each in sections for table in each["tables"]]
    for table in sorted(tables, key=lambda table: len(table["data"])):
        used += len(table["data"])
        table["fits"] &= used <= _ROOM or len(table["data"]) < 10_000


def _without_paths(line: bytes) -> bytes:
    """A stored table may name its writer's folders, where a checkpoint or a run failed."""
    if b"failed: " not in line:
        return line
    return without_folders(line.decode(errors="replace")).encode()


REPORT_FILE, FINDINGS_FILE = "report.html", "results/findings.csv"
_NOT_IN_STUDY = (
    "This is not among the study's present analyses: it is from an earlier run, or from a command."
)
_OLD_VERDICTS = (
    "An earlier version of mixlens gave these verdicts, by other rules: run the study again to "
    "judge them by today's."
)


def report_into(out: OutputFolder) -> Path:
    folder = out.path
    files = sorted((folder / "results").glob("*.nc"), key=lambda file: section_rank(file.stem))
    if not files:
        raise MixlensError(
            f"{folder} holds no results: run a study, or a command with --out, first"
        )
    out.require_room("report", [REPORT_FILE])
    results = {file.stem: load_result(file) for file in files}
    study = folder / "study.toml"
    settings = read_table(study) if study.is_file() else {}
    present = {name: r for name, r in results.items() if name in settings.get("analyses", results)}
    figures = figures_of(folder / "figures")
    summaries = {name: _summary(result, settings, name) for name, result in results.items()}
    sections = [_section(out, name, results[name], summaries[name], figures) for name in results]
    for section in (section for section in sections if section["name"] not in present):
        section["notes"].insert(0, _NOT_IN_STUDY)
    findings = _findings(findings_file := folder / FINDINGS_FILE)
    main = main_finding({name: summaries[name] for name in present})
    if findings:
        main.append(verdicts_in_words([(row["verdict"], row["note"]) for row in findings]))
    if unruled := bool(findings) and not any(row["rule"] for row in findings):
        main[-1] += f" {_OLD_VERDICTS}"
    for section in sections:
        section["words"] = [words for words in section["words"] if words not in main]
    trained = what_was_trained(present or results, settings)
    explorer = explorer_data(present)
    _leave_out_large_tables(sections, explorer)
    mechanisms = _mechanisms(present)
    page = _template().render(
        name=settings.get("name", folder.resolve().name),
        description=settings.get("description", ""),
        task=without_folders(trained.pop("Task", "")),
        mechanisms=mechanisms,
        trained={key: without_folders(text) for key, text in trained.items()},
        main=main,
        findings=findings,
        findings_table=table_of(findings_file) if findings else None,
        verdicts={} if unruled else wording()["verdicts"],
        explorer=explorer if explorer and explorer["runs"] else None,
        sections=sections,
        study=without_folders(read_text(study)) if study.is_file() else "",
        versions=provenance(next(iter(results.values()))).get("versions", {}),
        terms_of=_Terms(mechanisms),
    )
    out.write("report", {REPORT_FILE: page.encode()}, keep_earlier=bool(out.earlier))
    return folder / REPORT_FILE


def _mechanisms(results: dict[str, xr.Dataset]) -> list[dict[str, str]]:
    """Those of the first result that has any, which the page defines before it uses them."""
    fits = [result for result in results.values() if "mechanism" in result]
    names: list[str] = fits[0]["mechanism"].values.ravel().tolist() if fits else []
    rows = []
    for term, colour in interp.plots.style.colours(names).items():
        name, meaning = mechanism_in_words(term)
        rows.append({"term": term, "name": name, "meaning": meaning, "colour": colour})
    return rows


def _summary(result: xr.Dataset, study: dict[str, Any], name: str) -> Summary:
    """Earlier releases kept options such as the grammar's `rule` only in the study's file."""
    options = study.get("analyses", {}).get(name)
    return summary(with_settings(result, options) if isinstance(options, dict) else result)


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.filters["setting"] = setting_text
    return environment.get_template("report.html")


class _Terms:
    """Called for each part of the page in turn: the definitions of its terms that are new."""

    def __init__(self, mechanisms: list[dict[str, str]]) -> None:
        self._names = [each["name"] for each in mechanisms]
        self._defined = {term for each in mechanisms for term in (each["term"], "mechanism")}

    def __call__(self, *texts: str) -> dict[str, str]:
        whole = "\n".join(texts)
        for name in self._names:  # "BLBA (bigram retrieval)" needs neither of its words defined
            whole = whole.replace(name, "")
        new = {term: text for term, text in terms_in(whole).items() if term not in self._defined}
        self._defined |= new.keys()
        return new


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


def _section(
    out: OutputFolder, name: str, result: xr.Dataset, said: Summary, figures: list[dict[str, Any]]
) -> dict[str, Any]:
    files = sorted((out.path / "results").glob(f"{name}.*"), key=lambda file: file.stem)
    figures = [figure for figure in figures if figure["source"] == name]
    # Other files of the folder are the user's copies, or were drawn from an earlier result.
    if (record := out.recorded(name)) is not None:
        files = [file for file in files if f"results/{file.name}" in record]
        figures = [figure for figure in figures if f"figures/{figure['file']}" in record]
    if "warnings" in result:
        plain = np.vectorize(without_advice, otypes=[object])(result["warnings"].values)
        result = result.assign(warnings=result["warnings"].copy(data=plain))
    entry = all_entries().get(name)
    return {
        "name": name,
        "heading": entry.heading if entry else name,
        "words": said.paragraphs,
        "table": said.table_html(),
        "figures": figures,
        "tables": [table_of(file) for file in files if file.suffix == ".csv"],
        "notes": [f"{text[0].upper()}{text[1:].rstrip('.')}." for text in troubles(result)],
        "settings": provenance(result).get("settings", {}),
        "of_sweep": len((provenance(result).get("source") or {}).get("runs", ())) > 1,
    }
