"""A table as a `booktabs` tabular, with each number rounded to its precision."""

import math
from collections.abc import Collection

import pandas as pd
from pylatexenc.latexencode import unicode_to_latex

_HEADINGS = {"r2": "R²", "kl": "KL", "id": "ID", "ood": "OOD"}
_DIGITS = 3
_DECIMALS = 6  # beyond these, float32 has only its rounding
_LONGEST_LINE, _PARAGRAPH = 40, "p{0.35\\linewidth}"


def tabular(frame: pd.DataFrame, labels: Collection[object]) -> str:
    """`labels` are written exactly. A value shares its cell with its `_low` and `_high`."""
    frame = frame.rename(columns=str)
    intervals = [name for name in frame if {f"{name}_low", f"{name}_high"} <= set(frame)]
    ends = {f"{name}_{end}" for name in intervals for end in ("low", "high")}
    columns, alignment = {}, ""
    for name in (name for name in frame if name not in ends):
        values = frame[name]
        if pd.api.types.is_float_dtype(values) and name not in labels:
            low, high = (frame.get(f"{name}_{end}", values * math.nan) for end in ("low", "high"))
            values, low, high = (each.round(_DECIMALS) + 0.0 for each in (values, low, high))
            most = _most_decimals(values)
            cells = [_estimate(*row, most) for row in zip(values, low, high, strict=True)]
        else:
            cells = ["" if pd.isna(value) else _escaped(value) for value in values]
        if any(cells) or frame.empty:
            columns[name] = cells
            alignment += _alignment(values)
    headings = [" ".join(_HEADINGS.get(word, word) for word in name.split("_")) for name in columns]
    heading, *rows = (
        " & ".join(row) + r" \\"
        for row in (map(_escaped, headings), *zip(*columns.values(), strict=True))
    )
    start = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", heading, r"\midrule"]
    return "\n".join([*start, *rows, r"\bottomrule", r"\end{tabular}", ""])


def _alignment(values: pd.Series) -> str:
    if pd.api.types.is_numeric_dtype(values):
        return "r"
    return _PARAGRAPH if any(len(str(value)) > _LONGEST_LINE for value in values) else "l"


def _escaped(value: object) -> str:
    words = " ".join(str(value).split()).replace("|", "∣")
    text: str = unicode_to_latex(words, unknown_char_warning=False)
    # After the \\ that ends a row, LaTeX would take [ or * for an argument.
    return "{}" + text if text.startswith(("[", "*")) else text


def _most_decimals(values: pd.Series) -> int:
    """Those that give the column's largest value three digits; none for a column of counts."""
    finite = values[values.abs() < math.inf]
    if (finite % 1 == 0).all():
        return 0
    return _DIGITS - 1 - math.floor(math.log10(finite.abs().max()))


def _estimate(value: float, low: float, high: float, most: int) -> str:
    """Rounded to the first digit of half of the interval's width, or the second if the first is 1."""
    if math.isnan(value):
        return ""
    if math.isnan(high - low):
        return f"${_number(value, most)}$"
    decimals = most
    if 0 < high - low < math.inf:
        decimals = math.ceil(-math.log10((high - low) / 4))
    # An end that rounds to 0 keeps its sign, which says whether the interval holds 0.
    low_, high_ = (_number(end, decimals, zero="") for end in (low, high))
    return f"${_number(value, decimals)}$ $[{low_}, {high_}]$"


def _number(value: float, decimals: int, zero: str = "z") -> str:
    return f"{value:{zero}.{min(max(decimals, 0), _DECIMALS)}f}".replace("inf", r"\infty")
