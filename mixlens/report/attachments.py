"""A folder's figures and tables, made small enough to go inside the page."""

import base64
import gzip
import itertools
import re
from pathlib import Path
from typing import Any
from urllib.parse import quote

from PIL import Image

from mixlens.paths import without_folders
from mixlens.report.wording import caption_key, wording

_LARGEST_TABLE = 2 * 2**20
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
        # matplotlib draws letters as paths, and puts each label beside them as a comment.
        labels = "\n".join(re.findall(r"<!-- (.*?) -->", svg))
    else:
        file, labels = png, ""
        address = "data:image/png;base64," + base64.b64encode(png.read_bytes()).decode()
    words = {"title": title, "caption": caption, "labels": labels}
    sizes = {"width": width * 2 // 3, "height": height * 2 // 3}
    return {"file": file.name, "source": source, "address": address, **words, **sizes}


def _slim(svg: str) -> str:
    """Without indentation, and with paths to a thousandth of a point."""

    def shortened(path: re.Match[str]) -> str:
        return re.sub(r"(\.\d{3})\d+(?![\de])", r"\1", path[0])

    return re.sub(r' d="[^"]*"', shortened, re.sub(r"\s*\n\s*", " ", svg)).replace("> <", "><")


def table_of(file: Path) -> dict[str, Any]:
    """A CSV file, compressed column by column, which takes half the room of row by row.

    `report.js` puts the same bytes together again. A file that is too large gets no `data`.
    """
    table = {"name": file.name, "data": "", "width": 0}
    if file.stat().st_size > 20 * _LARGEST_TABLE:
        return table
    lines = [_without_paths(line) for line in file.read_bytes().split(b"\n")]
    width = lines[0].count(b",") + 1
    columns = itertools.zip_longest(*(x.split(b",", width - 1) for x in lines), fillvalue=_NO_CELL)
    packed = gzip.compress(b"\n".join(map(b"\n".join, columns)), 6, mtime=0)
    fits = len(packed) <= _LARGEST_TABLE
    return table | {"data": base64.b64encode(packed).decode(), "width": width} if fits else table


def _without_paths(line: bytes) -> bytes:
    """A stored table may name its writer's folders, where a checkpoint or a run failed."""
    if b"failed: " not in line:
        return line
    return without_folders(line.decode(errors="replace")).encode()
