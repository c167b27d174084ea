"""Saving a plot at the width at which it will be printed."""

from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mixlens.errors import MixlensError, first_line
from mixlens.files import PathLike
from mixlens.interp.plots.spacing import arrange_resized

_NARROWEST, _LARGEST = 2, 50


def save(
    plot: Axes | Figure, path: PathLike, *, width: float | None = None, height: float | None = None
) -> Path:
    """Save a plot at the width at which it will be printed, with text of 6 to 8 points.

    The legend, labels and ticks are arranged for that width. In a PDF, text stays text and its fonts
    are embedded as TrueType. The figure keeps its own size.

    Args:
        plot: the axes that a plot returned, or a figure of several.
        path: the file. Its suffix, such as ".pdf", ".svg" or ".png", chooses the format.
        width: in inches, such as 3.25 for one of two columns, or 5.5 for a page's text. By default
            the figure's, which is 5.5 unless you made it.
        height: in inches; by default one that suits the width.

    Returns:
        The path of the file.

    Example:
        >>> model, task = ml.circuits.induction_model(), ml.MarkovMixture(length=16)
        >>> ax = ml.plots.weights(ml.decompose(model, task, n_sequences=20))
        >>> ml.plots.save(ax, "weights.pdf", width=3.25).name
        'weights.pdf'
    """
    if not isinstance(plot, Axes | Figure):
        raise MixlensError(f"save takes a plot's axes or a figure, not a {type(plot).__name__}")
    for name, inches, least in (("width", width, _NARROWEST), ("height", height, 1)):
        if inches is not None and not (
            isinstance(inches, int | float) and least <= inches <= _LARGEST
        ):
            raise MixlensError(f"{name} is {inches!r}: give {least} to {_LARGEST} inches")
    figure: Any = plot.figure.figure
    file, (old_width, old_height) = Path(path), figure.get_size_inches()
    if file.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        raise MixlensError(f"can't tell the format of {file}: end it with .pdf, .svg or .png")
    width = width or old_width
    # Text doesn't shrink with the figure, so a narrow one needs more height for its width.
    figure.set_size_inches(width, height or old_height * (width / old_width) ** 0.3, forward=False)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        arrange_resized(figure)
        with matplotlib.rc_context({"pdf.fonttype": 42, "savefig.bbox": "standard"}):
            figure.savefig(file, dpi=300)
    except OSError as error:
        raise MixlensError(f"can't write {file}: {first_line(error)}") from error
    finally:
        figure.set_size_inches(old_width, old_height, forward=False)
        arrange_resized(figure)
    return file
