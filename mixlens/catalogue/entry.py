"""`Entry`: what makes an analysis a table of a study, a command and a section of the report."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pandas as pd
import xarray as xr

from mixlens.catalogue.layout import Figures, Panels
from mixlens.catalogue.sentences import range_in_words
from mixlens.catalogue.summary import Summary
from mixlens.claims.judging import Finding
from mixlens.errors import MixlensError
from mixlens.interp.axes import finished_only
from mixlens.interp.plots.curves import any_variable
from mixlens.interp.tables import further_tables, table

Tables = Iterator[tuple[str, pd.DataFrame]]
"""The tables of a result's CSV files, by name. The main one comes first, and its name is empty."""

_NOTES = ["warnings", "status", "run_status"]
_LABELS = (
    "part",
    "model",
    "variable",
)  # label columns of summaries that no result has as dimensions


@dataclass(eq=False)
class Entry:
    """An analysis as studies, commands and the report know it. Only `function` is required.

    `summary`, `plots`, `claims` and `tables` get the result and nothing else. They find the
    options in its provenance.

    Attributes:
        function: the analysis. Its keyword parameters are the options of its table and command.
        heading: of its section in the report; by default the first line of its docstring.
        summary: says what a result shows; by default the range and the table of `main`.
        plots: `Panels`, or functions that yield named figures; by default a plot of `main`.
        claims: judges a paper's claims on the runs that finished.
        name: in a study file and in `results/`; by default the function's.
        command: by default `name`, with hyphens.
        about: what `--help` says, where the function's docstring doesn't fit.
        main: the variable whose entries are the rows of the CSV file; by default the first.
        details: for each dimension that the summary's numbers lack, a variable that has it. A
            selection of one value of it is summarised by that variable.
        tables: the CSV files, where those aren't `main` and one for each other shape of variable.
        defaults: of options, where they differ from the function's, and of `checkpoints`.
        reading: its keyword parameters are further options, which change how the result is read
            and not how it is computed. It records them in the result's provenance.
        recorded_as: the "analysis" in the provenance of its results; by default the function's name.
    """

    function: Callable[..., xr.Dataset]
    heading: str = ""
    summary: Callable[[xr.Dataset], Summary] | None = None
    plots: Sequence[Callable[[xr.Dataset], Figures]] | None = None
    claims: Callable[[xr.Dataset], Iterable[Finding]] | None = None
    name: str = ""
    command: str = ""
    about: str = ""
    main: str = ""
    tables: Callable[[xr.Dataset], Tables] | None = None
    defaults: Mapping[str, Any] = field(default_factory=dict)
    reading: Callable[..., xr.Dataset] | None = None
    recorded_as: str = ""
    details: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.name = self.name or self.function.__name__
        self.command = self.command or self.name.replace("_", "-")
        self.recorded_as = self.recorded_as or self.function.__name__
        first_line = (inspect.getdoc(self.function) or self.name).partition("\n")[0]
        self.heading = self.heading or first_line.removesuffix(".")

    def summarise(self, result: xr.Dataset) -> Summary:
        """Its own summary, or the generic one if the result lacks what that needs."""
        for dim, variable in self.details.items():
            # After .sel(position=5), `loss` is still the mean over all positions.
            if variable in result and dim in result.coords and not result[dim].dims:
                return generic_summary(result, variable)
        try:
            own = self.summary(result) if self.summary else None
        except (LookupError, TypeError, ValueError):
            # A selection has dropped a dimension, or an earlier release didn't store a variable.
            own = None
        return _labelled(own, result) if own else generic_summary(result, self.main)

    def figures(self, result: xr.Dataset) -> Figures:
        plots = self.plots
        if plots is None:
            draw = partial(any_variable, variable=_main(result, self.main))
            plots = [Panels(self.name, [draw], size=(4.4, 3.2), share=False)]
        for plot in plots:
            yield from plot(result)

    def judge(self, result: xr.Dataset) -> list[Finding]:
        return list(self.claims(finished_only(result))) if self.claims else []

    def export(self, result: xr.Dataset) -> Tables:
        if self.tables:
            yield from self.tables(result)
        else:
            yield "", table(result, _main(result, self.main))
            yield from further_tables(result, _main(result, self.main))


def generic_summary(result: xr.Dataset, main: str = "") -> Summary:
    """The range and the table of the variable `main`, or else of the result's first."""
    main = _main(result, main)
    return _labelled(Summary(range_in_words(result, main), table(result, main)), result)


def _main(result: xr.Dataset, main: str) -> str:
    if not result.data_vars:
        raise MixlensError("this result has no variable")
    names = sorted(map(str, result.data_vars), key=lambda name: name in _NOTES)
    return main if main in names else names[0]


def _labelled(summary: Summary, result: xr.Dataset) -> Summary:
    """With the result's coordinates as labels, and without the notes that warnings repeat."""
    rows = summary.table.drop(columns=_NOTES, errors="ignore").reset_index(drop=True)
    return Summary(summary.text, rows, {*result.coords, *result.dims, *_LABELS, *summary.labels})
