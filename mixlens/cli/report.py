"""The command `report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from mixlens.cli import options

Folder = Annotated[Path, Argument(metavar="DIR", help="A study's folder, or a command's --out.")]


def report(folder: Folder, overwrite: options.Overwrite = False) -> None:
    """Write DIR/report.html: one page that works offline, with findings, figures and data."""
    from mixlens.report.page import write_report

    print(write_report(folder, overwrite=overwrite))
