"""An analysis as studies and commands know it. Its options come from its function's signature."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
import xarray as xr
from matplotlib.figure import Figure

from mixlens.claims.judging import Finding
from mixlens.interp import tables
from mixlens.interp.axes import finished_only
from mixlens.interp.results import provenance
from mixlens.signatures import parameters

Figures = Iterator[tuple[str, Figure]]
"""Figures, each with the name of its file."""
Tables = Iterator[tuple[str, pd.DataFrame]]


@dataclass(frozen=True, eq=False)
class Entry:
    """What makes a function a table `[analyses.NAME]` of a study, and a command.

    Attributes:
        function: an analysis, decorated with `analysis`.
        main: the variable whose entries are the rows of its table.
        figures: draws a result. `one_figure` makes such a function from plots.
        findings: judges a paper's claims on a result.
        table: the main table, where that isn't simply the rows of `main`.
        more_tables: further tables, in place of one for each shape of variable.
        summary: the table for the terminal, where that is shorter.
        words: the result in sentences, as paragraphs. Commands print them before the table, and
            studies after the findings.
        completed: adds to a result what it borrows from the study's other results.
        beside: the analyses whose results `figures` gets as `others`, as far as a study has them.
        checkpoints: how many of a run's checkpoints are analysed unless told, if not all.
        draws_logits_too: whether a study fits logit space beside probability space.
        command: its name, where that isn't the entry's own.
        about: what `--help` says, where that isn't the first paragraph of the function's docstring.

    Keyword-only parameters of `findings` and `table` are options too, and `figures` and `words` may
    take them.
    """

    function: Callable[..., xr.Dataset]
    main: str
    figures: Callable[..., Figures] | None = None
    findings: Callable[..., Iterable[Finding]] | None = None
    table: Callable[..., pd.DataFrame] | None = None
    more_tables: Callable[[xr.Dataset], Tables] | None = None
    summary: Callable[[xr.Dataset], pd.DataFrame] | None = None
    words: Callable[..., Iterable[str]] | None = None
    completed: Callable[[xr.Dataset, Mapping[str, xr.Dataset]], xr.Dataset] | None = None
    beside: tuple[str, ...] = ()
    checkpoints: int | None = None
    draws_logits_too: bool = False
    command: str | None = None
    about: str | None = None
    name: str = ""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    reading: Callable[..., xr.Dataset] | None = None

    def judge(self, result: xr.Dataset) -> list[Finding]:
        return list(call(self.findings, finished_only(result), recorded(result)))

    def main_table(self, result: xr.Dataset, options: Mapping[str, Any]) -> pd.DataFrame:
        frame = call(self.table, result, options) if self.table else tables.table(result, self.main)
        return frame


def recorded(result: xr.Dataset) -> dict[str, Any]:
    return {"rule": "id", "threshold": 0.8, **provenance(result).get("settings", {})}


def call(hook: Callable[..., Any] | None, result: xr.Dataset, options: Mapping[str, Any]) -> Any:
    """Call one of an entry's functions with the options that it takes. No function yields nothing."""
    if hook is None:
        return ()
    return hook(result, **{name: options[name] for name in parameters(hook) if name in options})
