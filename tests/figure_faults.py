"""What a reader would find wrong with a figure, from the texts that are really drawn."""

from unittest.mock import patch

from matplotlib.text import Annotation, Text


def _drawn_texts(figure):
    boxes, draw = {}, Text.draw

    def record(text, renderer):
        draw(text, renderer)
        if text.get_visible() and text.get_text().strip():
            if isinstance(text, Annotation):
                text.update_positions(renderer)
            boxes[text] = Text.get_window_extent(text, renderer).padded(-figure.dpi / 144)

    with patch.object(Text, "draw", record):
        figure.draw_without_rendering()
    return boxes


def figure_faults(figure):
    """Texts that overprint, leave the figure or are tiny; legends over data; a size past a page."""
    boxes = _drawn_texts(figure)
    named = [(text.get_text(), box) for text, box in boxes.items()]
    faults = [
        f"{name!r} overprints {other!r}"
        for index, (name, box) in enumerate(named)
        if box.count_overlaps([earlier for _, earlier in named[:index]])
        for other, earlier in named[:index]
        if box.fully_overlaps(earlier)
    ]
    inside = figure.bbox.contains
    faults += [f"{n!r} is cut" for n, b in named if not (inside(*b.min) and inside(*b.max))]
    faults += [f"{text.get_text()!r} is tiny" for text in boxes if text.get_fontsize() < 6]
    panels = [each for ax in figure.axes for each in (ax, *ax.child_axes)]
    for legend in filter(None, (ax.get_legend() for ax in figure.axes)):
        if legend.get_window_extent().count_overlaps([ax.bbox for ax in panels]):
            faults.append("a legend covers a panel")
    width, height = figure.get_size_inches()
    return faults + [f"{width} × {height} inches"] * bool(width > 12 or height > 16)
