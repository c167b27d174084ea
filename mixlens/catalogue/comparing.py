"""`compare` as a study's table and as a command: its options, its summary and its table."""

from collections.abc import Collection
from typing import Any

import pydantic
import xarray as xr

from mixlens.catalogue.analyses import COMPARISON
from mixlens.catalogue.entry import Tables
from mixlens.catalogue.options import options_model
from mixlens.catalogue.summary import Summary
from mixlens.errors import MixlensError, require_choice
from mixlens.interp.analyses.comparison import clearest_first, comparison_table
from mixlens.settings import Settings

NAME = COMPARISON.name
_MOST_ROWS, _MOST_COLUMNS = 20, 9


def comparison_summary(result: xr.Dataset) -> Summary:
    """With the clearest rows, and without the labels that all tests share."""
    rows = comparison_table(result)
    labels = rows.columns[: rows.columns.get_loc("baseline")]
    rows = rows.drop(columns=[key for key in labels if rows[key].nunique() == 1])
    rows = rows.assign(**{key: rows[key].map(str) for key in labels if key in rows})
    shown = rows if len(rows) <= _MOST_ROWS else clearest_first(rows).head(_MOST_ROWS)
    if len(rows.columns) > _MOST_COLUMNS:
        shown = shown.drop(columns=["baseline", "p_value", "pairs"])
    return Summary(result["summary"].item(), shown.dropna(axis="columns", how="all"))


def comparison_tables(result: xr.Dataset) -> Tables:
    yield "", comparison_table(result)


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
