"""`Entry`: what makes an analysis a table of a study, a command and a section of the report."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

import pandas as pd
import xarray as xr

from mixlens import catalogue
from mixlens.catalogue.sentences import range_in_words
from mixlens.catalogue.summary import Summary
from mixlens.errors import MixlensError
from mixlens.interp.axes import finished_only
from mixlens.interp.tables import further_tables, table

if TYPE_CHECKING:
    from mixlens.catalogue.layout import Figures
    from mixlens.claims.judging import Finding

T = TypeVar("T")
Lazy = Callable[[], T]
"""Code that is imported only when it is needed: `lambda: ml.loss`."""
Results = Mapping[str, xr.Dataset]
Tables = Iterator[tuple[str, pd.DataFrame]]
"""The tables of a result's CSV files, by name. The main one comes first, and its name is empty."""

_NOTES = ["warnings", "status", "run_status"]
_LABELS = "part", "model", "variable"  # label columns that no result has as dimensions


@dataclass(eq=False)
class Entry:
    """An analysis as studies, commands and the report know it. Only the first three are required.

    `summary`, `plots`, `claims` and `tables` get the result and nothing else. They find the
    options in its provenance.

    Attributes:
        name: in a study file and in `results/`.
        analysis: its keyword parameters are the options of its table and command.
        heading: of its section in the report, and its line in the list of commands.
        summary: says what a result shows; by default the range and the table of `main`.
        plots: `Panels`, or functions that yield named figures; by default a plot of `main`.
        claims: judges a paper's claims on the runs that finished.
        command: by default `name`, with hyphens.
        about: what `--help` says, where the function's docstring doesn't fit.
        main: the variable whose entries are the rows of the CSV file; by default the first.
        details: for each dimension that the summary's numbers lack, a variable that has it. A
            selection of one value of it is summarised by that variable.
        tables: the CSV files, where those aren't `main` and one for each other shape of variable.
        defaults: of options, where they differ from the function's, and of `checkpoints`.
        default_length: what `length=None` stands for, which a study shortens to fit all its runs.
        length_is_of_prompts: whether the option `length` must fit the model's context.
        read_parts: takes an option that names parts and a model's shape, and refuses absent ones.
        in_study: from the options, those that a study changes in order to draw more.
        stating: its keyword parameters are further options. It turns them into arguments of the
            analysis that a settings file can't hold.
        reading: its keyword parameters are further options, which change how the result is read
            and not how it is computed. It records them in the result's provenance.
        recorded_as: the "analysis" in its results' provenance; by default `command`, with underscores.
        others: the analyses whose results `borrow` and `joint_plot` get, if a study has them all.
        borrow: adds parts of those results to this one.
        joint_plot: draws those results beside this one.
    """

    name: str
    analysis: Lazy[Callable[..., xr.Dataset]]
    heading: str
    _: KW_ONLY
    summary: Lazy[Callable[[xr.Dataset], Summary]] | None = None
    plots: Lazy[Sequence[Callable[[xr.Dataset], "Figures"]]] | None = None
    claims: Lazy[Callable[[xr.Dataset], Iterable["Finding"]]] | None = None
    command: str = ""
    about: str = ""
    main: str = ""
    details: Mapping[str, str] = field(default_factory=dict)
    tables: Lazy[Callable[[xr.Dataset], Tables]] | None = None
    defaults: Mapping[str, Any] = field(default_factory=dict)
    default_length: Lazy[int | Sequence[int]] | None = None
    length_is_of_prompts: bool = True
    read_parts: Lazy[Callable[[Any, Any], object]] = lambda: catalogue.parts.ablated
    in_study: Callable[[Mapping[str, Any]], Mapping[str, Any]] | None = None
    stating: Lazy[Callable[..., Mapping[str, Any]]] | None = None
    reading: Lazy[Callable[..., xr.Dataset]] | None = None
    recorded_as: str = ""
    others: Sequence[str] = ()
    borrow: Lazy[Callable[[xr.Dataset, Results], xr.Dataset]] | None = None
    joint_plot: Lazy[Callable[[xr.Dataset, Results], "Figures"]] | None = None

    def __post_init__(self) -> None:
        self.command = self.command or self.name.replace("_", "-")
        self.recorded_as = self.recorded_as or self.command.replace("-", "_")

    @property
    def function(self) -> Callable[..., xr.Dataset]:
        return self.analysis()

    def others_in(self, results: Results) -> Results:
        """The results of `others`, or none if one of them is missing."""
        complete = all(name in results for name in self.others)
        return {name: results[name] for name in self.others} if complete else {}

    def summarise(self, result: xr.Dataset) -> Summary:
        """Its own summary, or the generic one if the result lacks what that needs."""
        for dim, variable in self.details.items():
            # After .sel(position=5), `loss` is still the mean over all positions.
            if variable in result and dim in result.coords and not result[dim].dims:
                return generic_summary(result, variable)
        try:
            own = self.summary()(result) if self.summary else None
        except (LookupError, TypeError, ValueError):
            # A selection has dropped a dimension, or an earlier release didn't store a variable.
            own = None
        return _labelled(own, result) if own else generic_summary(result, self.main)

    def figures(self, result: xr.Dataset, others: Results | None = None) -> "Figures":
        if self.plots is None:
            yield from catalogue.figures.generic.variable_figures(
                self.name, _main(result, self.main), result
            )
        else:
            for plot in self.plots():
                yield from plot(result)
        if self.joint_plot and others:
            yield from self.joint_plot()(result, others)

    def judge(self, result: xr.Dataset) -> list["Finding"]:
        return list(self.claims()(finished_only(result))) if self.claims else []

    def export(self, result: xr.Dataset) -> Tables:
        if self.tables:
            yield from self.tables()(result)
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
