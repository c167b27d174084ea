"""Fitting a plot's legend and texts to the room that it has, at any size of its figure."""

import re
import textwrap
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure, SubplotParams
from matplotlib.layout_engine import ConstrainedLayoutEngine, TightLayoutEngine
from matplotlib.legend import Legend
from matplotlib.text import Text
from matplotlib.ticker import FixedLocator
from matplotlib.transforms import Bbox, offset_copy

LARGE, SMALL, _SMALLEST = 8, 7, 6
"""Font sizes in points, as a paper prints them: of titles and axis labels, and of all else."""
OPTIONAL, CELL = "_optional", "_cell"
"""Labels of texts that may be left out for lack of room: one by one, or all of a map together."""
_MOVABLE = "_movable"
_NUMBER = re.compile(r"[-−]?[\d.]+(e-?\d+|[kMG*])?")
_LEGEND: dict[str, Any] = {
    **{"frameon": False, "fontsize": SMALL, "title_fontsize": SMALL, "borderpad": 0},
    **{"handlelength": 1.8, "handletextpad": 0.5, "columnspacing": 1.2, "labelspacing": 0.35},
}


def legend(ax: Axes, keys: dict[str, Any], title: str = "", *, movable: bool = True) -> Legend:
    """A legend of these handles, by name, to the right of the axes. It never covers the data.

    One that is `movable` goes below the axes where they would be left too narrow.
    """
    place: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1)}
    drawn = ax.legend(keys.values(), keys, title=title, **place, **_LEGEND)
    drawn.set_label(_MOVABLE if movable else "")
    return drawn


def keys_of(drawn: Legend) -> dict[str, Any]:
    names = [text.get_text() for text in drawn.get_texts()]
    return dict(zip(names, drawn.legend_handles, strict=True))


def room(ax: Axes) -> tuple[float, float]:
    """The width and height in pixels that the axes share with their labels and their legend."""
    figure: Any = ax.figure
    place, margins = ax.get_subplotspec(), figure.subplotpars
    box = ax.get_position(original=True) if place is None else place.get_position(figure)
    return (
        figure.bbox.width * box.width / (margins.right - margins.left),
        figure.bbox.height * box.height / (margins.top - margins.bottom),
    )


class Spacing(Artist):
    """An invisible part of each plot, which keeps its texts apart.

    `arrange` makes the changes that need other margins, so it runs before the figure's layout.
    `draw` runs after any layout, before the texts are drawn, and makes those that need none.
    """

    zorder = -1

    def __init__(self) -> None:
        super().__init__()
        self.set_in_layout(False)
        self.arranged_for: tuple[float, ...] = ()
        self._separated_for: tuple[float, ...] = ()
        self._wrapped: dict[Text, tuple[str, str]] = {}
        self._sizes: dict[Text, float] = {}
        self._turned = False

    def arrange(self) -> None:
        """Place the legend, wrap long titles and labels, and turn crowded names upright."""
        ax: Any = self.axes
        self._undo(ax)
        self.arranged_for, inch = _inches(ax), ax.figure.dpi
        (width, height), below = room(ax), None
        if (drawn := ax.get_legend()) and drawn.get_label() == _MOVABLE:
            drawn = legend(ax, keys_of(drawn), drawn.get_title().get_text())
            box = drawn.get_window_extent()
            narrow = width - box.width < 3 * inch
            if narrow or box.height > height - 0.3 * inch or ax.child_axes:  # as a colour bar
                below = drawn
                below.remove()
        ax.apply_aspect()
        whole = ax.get_tightbbox(for_layout_only=True)
        left, right = ax.bbox.x0 - whole.x0, whole.x1 - ax.bbox.x1
        width -= left + right + 0.2 * inch
        self._turn_names(ax, width)
        for text in (ax.title, ax.xaxis.label):
            self._wrap(text, width + min(left, right) + 0.1 * inch)
        if self._turned:
            height -= max(box.height for box in _boxes(_tick_labels(ax.xaxis)))
        if below:
            height -= _legend_below(ax, below, width, left).get_window_extent().height
        for text in (ax.yaxis.label, *(bar.yaxis.label for bar in ax.child_axes)):
            self._wrap(text, height - 0.45 * inch)

    def _undo(self, ax: Axes) -> None:
        for text, (whole, wrapped) in self._wrapped.items():
            if text.get_text() == wrapped:
                text.set_text(whole)
        if self._turned:
            ax.tick_params(axis="x", labelrotation=0)
        self._wrapped, self._turned, self._separated_for = {}, False, ()
        self._restore_sizes()

    def _restore_sizes(self) -> None:
        for text, size in self._sizes.items():
            text.set(fontsize=size, visible=True)
        self._sizes = {}

    def _wrap(self, text: Text, most: float) -> None:
        if not (whole := text.get_text()):
            return
        box, lines = text.get_window_extent(), whole.split("\n")
        if (length := box.height if text.get_rotation() % 180 else box.width) > most:
            letters = max(12, int(0.97 * max(map(len, lines)) * most / length))
            text.set_text("\n".join(textwrap.fill(line, letters) for line in lines))
            self._wrapped[text] = whole, text.get_text()

    def _turn_names(self, ax: Axes, width: float) -> None:
        labels = _tick_labels(ax.xaxis)
        if len(labels) < 2 or _is_scale(labels) or all(len(x.get_text()) == 1 for x in labels):
            return
        widths = np.array([box.width for box in _boxes(labels)]) * _SMALLEST / SMALL
        if (widths[1:] + widths[:-1]).max() / 2 > width / len(labels):
            ax.tick_params(axis="x", labelrotation=90)
            self._turned = True

    def draw(self, renderer: Any) -> None:
        ax: Any = self.axes
        size = tuple((ax.bbox.size / ax.figure.dpi).round(2))
        if size == self._separated_for:
            return
        self._separated_for = size
        self._restore_sizes()
        for axis in (ax.xaxis, ax.yaxis):
            self._separate(_tick_labels(axis), renderer, ticks=True)
        texts = [text for text in ax.texts if text.get_visible() and text.get_text()]
        self._separate(texts, renderer)

    def _separate(self, texts: list[Text], renderer: Any, *, ticks: bool = False) -> None:
        """Shrink texts until none overlap. If that isn't enough, hide those that can be spared."""
        if len(texts) < 2 or not (hits := _collisions(texts, renderer)).any():
            return
        self._sizes |= {text: text.get_fontproperties().get_size() for text in texts}
        if not (ticks and _is_scale(texts)):
            for text in texts:
                text.set_fontsize(min(_SMALLEST, self._sizes[text]))
            hits = _collisions(texts, renderer)
        shown = np.ones(len(texts), dtype=bool)
        for index, text in enumerate(texts if hits.any() else ()):
            covers = (ticks or text.get_label() == OPTIONAL) and (hits[index] & shown).any()
            shown[index] = not (covers or text.get_label() == CELL)
            text.set_visible(bool(shown[index]))


def _legend_below(ax: Axes, old: Legend, width: float, left: float) -> Legend:
    """Under the axis's label, in the fewest rows. It may reach into the margin on the `left`."""
    figure: Any = ax.figure
    whole: Any = ax.get_tightbbox(for_layout_only=True)
    depth = (ax.bbox.y0 - whole.y0) / figure.dpi
    anchor = offset_copy(ax.transAxes, figure, y=-depth)
    keys, title = keys_of(old), old.get_title().get_text()
    for rows in range(1, len(keys) + 1):
        options: dict[str, Any] = {
            "ncols": -(-len(keys) // rows),
            "title": title,
            "loc": "upper center",
        }
        drawn = ax.legend(keys.values(), keys, **options, **_LEGEND)
        if (needed := drawn.get_window_extent().width) <= width + left:
            break
    drawn.set_label(_MOVABLE)
    centred = needed <= width or ax.get_aspect() != "auto"
    drawn.set_bbox_to_anchor((0.5 if centred else 1, 0), anchor)
    drawn.set_loc("upper center" if centred else "upper right")
    return drawn


def _inches(ax: Axes) -> tuple[float, float]:
    """The size of the axes' figure."""
    return ax.figure.bbox.width / ax.figure.dpi, ax.figure.bbox.height / ax.figure.dpi


def spacings(ax: Axes) -> list[Spacing]:
    return [artist for artist in ax.artists if isinstance(artist, Spacing)]


def arranged(ax: Axes) -> Axes:
    """The last step of each plot. `SpacedLayout` takes it later, when all titles are set."""
    if not isinstance(ax.figure.figure.get_layout_engine(), SpacedLayout):
        for spacing in spacings(ax):
            spacing.arrange()
    return ax


def arrange_resized(figure: Figure) -> None:
    for ax in figure.axes:
        for spacing in spacings(ax):
            if spacing.arranged_for != _inches(ax):
                spacing.arrange()


class SpacedLayout(ConstrainedLayoutEngine):
    """The layout of our own figures: constrained, and arranged again whenever they are resized."""

    def execute(self, fig: Figure) -> None:
        arrange_resized(fig)
        # Axes of a fixed shape move as their margins grow, so their layout takes more rounds.
        for _ in range(3 if any(ax.get_aspect() != "auto" for ax in fig.axes) else 1):
            super().execute(fig)


class DefaultLayout(TightLayoutEngine):
    """For a user's figure that has no layout: tight, unless the user places the axes."""

    def __init__(self) -> None:
        super().__init__(pad=0.4)
        self._margins = dict(vars(SubplotParams()))

    def execute(self, fig: Figure) -> None:
        places = [ax.get_subplotspec() for ax in fig.axes]
        in_grid = all(place is not None for place in places) and not fig.subfigs
        if in_grid and vars(fig.subplotpars) == self._margins:
            for _ in range(2):  # the labels of axes that have moved may need other margins
                super().execute(fig)
            self._margins = dict(vars(fig.subplotpars))


def _tick_labels(axis: Axis) -> list[Text]:
    """Those that a plot has set. matplotlib spaces its own."""
    ax = axis.axes
    if not (ax.axison and ax.name == "rectilinear"):
        return []
    if not isinstance(axis.get_major_locator(), FixedLocator):
        return []
    (low, high), along = sorted(axis.get_view_interval()), int(axis is ax.yaxis)
    return [
        x for x in axis.get_ticklabels() if x.get_text() and low <= x.get_position()[along] <= high
    ]


def _is_scale(labels: list[Text]) -> bool:
    """Whether these are distinct numbers, of which a reader can do without some."""
    names = [label.get_text() for label in labels]
    return len(set(names)) == len(names) and all(map(_NUMBER.fullmatch, names))


def _boxes(texts: list[Text], renderer: Any = None) -> list[Bbox]:
    """Each text's box, with a little space before and after it."""
    boxes = []
    for text in texts:
        gap = 0.2 * text.get_fontproperties().get_size() * text.figure.dpi / 72
        gap *= 1 + (text.get_bbox_patch() is not None)
        upright = text.get_rotation() % 180 == 0
        boxes.append(text.get_window_extent(renderer).padded(gap * upright, gap * (not upright)))
    return boxes


def _collisions(texts: list[Text], renderer: Any) -> np.ndarray:
    """`[i, j]` is true where text i overlaps an earlier text j."""
    corners = np.reshape([box.extents for box in _boxes(texts, renderer)], (-1, 2, 2))
    before = (corners[:, None, 0] < corners[None, :, 1]).all(axis=-1)
    return np.tril(before & before.T, -1)
