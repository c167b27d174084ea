"""A file of circuit hypotheses, and how their verdicts are tabled and drawn."""

import dataclasses
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import xarray as xr
from matplotlib.figure import Figure
from pydantic import Field

from mixlens.errors import MixlensError, require_choice, suggest
from mixlens.files import read_table
from mixlens.interp import circuits
from mixlens.interp.circuits.hypotheses.checking import ALPHA
from mixlens.interp.inputs.options import DRAWS
from mixlens.interp.interventions.replacements import Ablation
from mixlens.interp.plots import circuits as plots
from mixlens.interp.plots.style import text
from mixlens.interp.predictors.metrics import MetricName
from mixlens.interp.results.axes import run_axes
from mixlens.interp.results.timeline import last_checkpoint
from mixlens.models.config import Count
from mixlens.studies.analyses.analysis import PositionsSetting, StudyAnalysis
from mixlens.studies.analyses.layout import panels

KINDS = {
    name.lower(): kind
    for name, kind in vars(circuits).items()
    if isinstance(kind, type) and circuits.Hypothesis in kind.__mro__[1:]
}


class Checks(StudyAnalysis):
    """The keys above a file's `[[hypothesis]]` tables."""

    main = "verdict"

    ablation: Ablation = "mean"
    keep: str | None = None
    metric: MetricName | None = None
    positions: PositionsSetting = None
    reference: str | None = None
    draws: Count = DRAWS
    alpha: Annotated[float, Field(gt=0, lt=0.5)] = ALPHA
    held_out: bool = False

    def measure(self, source: Any, task: Any = None, **inputs: Any) -> xr.Dataset:
        given = {name: value for name, value in inputs.items() if value is not None}
        return circuits.check(given.pop("hypotheses"), source, task, **self.options() | given)

    def figures(self, result: xr.Dataset) -> Iterator[tuple[str, Figure]]:
        names = [str(name) for name in result["hypothesis"].values]
        if "step" in result.dims:
            draws = [partial(_over_training, name) for name in names]
            yield "hypothesis_verdicts", panels(result, run_axes(result), draws, size=(4.2, 2.9))
        runs, last = (
            run_axes(result) + run_axes(result, seeds=True),
            last_checkpoint(result, "status"),
        )
        # Hypotheses often share a circuit, which is then drawn once.
        distinct = {
            str(last["circuit"].sel(hypothesis=name).values.tolist()): name for name in names
        }
        drawings = [partial(_drawing, name) for name in distinct.values()]
        yield "hypothesis_circuits", panels(last, runs, drawings, share=False)


def _over_training(name: str, result: xr.Dataset, ax: Any) -> Any:
    ax.set_title(text(name), fontsize=10)
    return plots.verdicts(result.sel(hypothesis=name), ax=ax)


def _drawing(name: str, result: xr.Dataset, ax: Any) -> Any:
    ax.set_title(text(name), fontsize=10)
    circuit = circuits.Circuit(result["circuit"].sel(hypothesis=name).item())
    # Of too many edges to draw, the parts that they leave.
    few = len(circuit.edges) <= plots.MOST_EDGES
    return plots.circuit(
        circuit if few else [circuit.parts, *(e.source for e in circuit.edges)], ax=ax
    )


def read_hypotheses(path: Path) -> tuple[Checks, dict[str, circuits.Hypothesis]]:
    """The options and the named hypotheses of a TOML file."""
    content = read_table(path, default="toml")
    tables, shared = content.pop("hypothesis", None), content.pop("circuit", None)
    tables = [tables] if isinstance(tables, dict) else tables
    if not isinstance(tables, list) or not tables or not all(isinstance(t, dict) for t in tables):
        raise MixlensError(f"{path} states no hypothesis: add a [[hypothesis]] table with a kind")
    try:
        options = Checks(**content)
        if options.reference is not None:
            require_choice("reference", options.reference, ["component", "shuffled"])
            require_choice("with a reference, ablation", options.ablation, ["counterfactual"])
    except MixlensError as error:
        raise MixlensError(f"{path}: {error}") from None
    claims: dict[str, circuits.Hypothesis] = {}
    for number, table in enumerate(tables, start=1):
        try:
            require_choice("kind", kind := table.pop("kind", None), KINDS)
            name = table.pop("name", f"{kind} {number}" if kind in claims else kind)
            if not isinstance(name, str) or name in claims:
                raise MixlensError(f"name can't be {name!r}: give each a text of its own")
            claims[name] = _made(
                KINDS[kind], table | {"circuit": _circuit(table.get("circuit", shared))}
            )
        except MixlensError as error:
            raise MixlensError(f"{path}, hypothesis {number}: {error}") from None
    return options, claims


def _circuit(spec: object) -> Any:
    if isinstance(spec, str | list):
        return spec
    keys = dict(spec) if isinstance(spec, dict) else {}
    if "role" in keys:
        return _made(circuits.Role, {"patterns": keys.pop("role"), **keys})
    if "discover" in keys:
        require_choice("discover", level := keys.pop("discover"), ["heads", "edges"])
        return _made(circuits.Discovered, keys | {"edges": level == "edges"})
    raise MixlensError(
        f"circuit {'is missing' if spec is None else f'is {spec!r:.60}'}: write it in quotes as "
        '"0.1 1.2", or as {role = "induction"} or {discover = "heads"}'
    )


def _made(kind: Any, values: Mapping[str, Any]) -> Any:
    fields = {field.name: field for field in dataclasses.fields(kind)}
    for key in (key for key in values if key not in fields):
        raise MixlensError(
            f"{key} is not a setting of {kind.__name__.lower()}: {suggest(key, fields)}"
        )
    for key, field in fields.items():
        if field.default is dataclasses.MISSING and key not in values:
            raise MixlensError(f"{key} is missing: add it")
    return kind(**values)
