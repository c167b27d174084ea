"""`compare` as a study's table and as a command: its options, its table and its figures."""

from collections.abc import Collection
from functools import partial
from typing import Any

import pydantic
import xarray as xr

from mixlens.catalogue.entry import Entry, Tables
from mixlens.catalogue.layout import Figures, panels
from mixlens.catalogue.options import options_model
from mixlens.catalogue.summary import Summary
from mixlens.errors import MixlensError, require_choice
from mixlens.interp import plots
from mixlens.interp.analyses.comparison import clearest_first, compare, comparison_table
from mixlens.interp.results import provenance
from mixlens.settings import Settings

NAME = "comparison"
_MOST_PANELS, _MOST_ROWS, _MOST_COLUMNS = 12, 20, 9


def _figures(result: xr.Dataset) -> Figures:
    """One for each variable that differs. Over training, each curve has a panel if they are few."""
    for name in provenance(result)["settings"]["variables"]:
        values, draw = result[name], partial(plots.comparison, variable=name)
        if not values.fillna(0).any():
            continue
        steps = values.sizes.get("step", 1)
        if steps > 1 and values.size <= _MOST_PANELS * steps:
            dims = [str(dim) for dim in values.dims if dim != "step" and values.sizes[dim] > 1]
            yield from panels(f"{NAME}_{name}", result, dims, [draw], size=(3.9, 3.0))
        else:
            size = 6.4, 1.6 + 0.25 * min(values.size, _MOST_ROWS)
            yield from panels(f"{NAME}_{name}", result, [], [draw], size=size, share=False)


def _summary(result: xr.Dataset) -> Summary:
    """With the clearest rows, and without the labels that all tests share."""
    rows = comparison_table(result)
    labels = rows.columns[: rows.columns.get_loc("baseline")]
    rows = rows.drop(columns=[key for key in labels if rows[key].nunique() == 1])
    rows = rows.assign(**{key: rows[key].map(str) for key in labels if key in rows})
    shown = rows if len(rows) <= _MOST_ROWS else clearest_first(rows).head(_MOST_ROWS)
    if len(rows.columns) > _MOST_COLUMNS:
        shown = shown.drop(columns=["baseline", "p_value", "pairs"])
    return Summary(result["summary"].item(), shown.dropna(axis="columns", how="all"))


def _tables(result: xr.Dataset) -> Tables:
    yield "", comparison_table(result)


COMPARISON = Entry(
    compare, "Do the conditions differ?", _summary, [_figures], name=NAME, tables=_tables
)


def parse_options(table: Any) -> dict[str, Any]:
    """The options of `compare`, and `of`: the analysis whose result is compared."""
    fields: dict[str, Any] = {"of": (str | None, None)}
    for name, field in options_model(COMPARISON).model_fields.items():
        if name != "checkpoints":
            fields[name] = field.annotation, field
    settings: type[Settings] = pydantic.create_model("Options", __base__=Settings, **fields)
    return settings.parse(table, f"analyses.{NAME}").model_dump(exclude_none=True)


def chosen_analysis(of: str | None, analyses: Collection[str]) -> str:
    if of is None and len(analyses) != 1:
        fix = f"set of to one of {', '.join(analyses)}" if analyses else "add an analysis"
        raise MixlensError(f"can't tell which result to compare: {fix}")
    require_choice("of", name := of or next(iter(analyses)), analyses)
    return name
