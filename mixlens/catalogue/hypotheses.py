"""Circuit hypotheses as tables of a file, and the summaries of circuits."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
import xarray as xr

from mixlens.catalogue.sentences import (
    MOST_RUNS,
    estimate,
    of_each_run,
)
from mixlens.catalogue.summary import Summary
from mixlens.errors import MixlensError, brief, require_choice, suggest
from mixlens.files import read_table
from mixlens.interp import circuits
from mixlens.interp.axes import (
    finished_only,
    last_checkpoint,
    last_step,
    run_axes,
)
from mixlens.interp.tables import table

Table = dict[str, object]

_SHOWN = ["verdict", "effect_name", "effect", "effect_low", "effect_high", "became_true", "ceased"]
_RAW = ["score", "model_score", "empty_score", "chance_score"]
KINDS = {
    name.lower(): kind
    for name, kind in vars(circuits).items()
    if isinstance(kind, type) and circuits.Hypothesis in kind.__mro__[1:]
}


def from_tables(
    *, hypothesis: list[Table] | Table, circuit: str | list[object] | Table | None = None
) -> dict[str, Any]:
    """The argument `hypothesis` of `check`, from what a file can hold.

    Args:
        hypothesis: tables, each with a `kind`, that kind's arguments, and optionally a `name`.
        circuit: for the hypotheses that name none.
    """
    return {"hypothesis": named_hypotheses(hypothesis, circuit)}


def hypothesis_summary(result: xr.Dataset) -> Summary:
    def clause(run: xr.Dataset) -> str:
        names = run["hypothesis"].values.flat if "hypothesis" in run.coords else [None]
        verdicts = []
        for name, verdict, reason in zip(
            names, run["verdict"].values.flat, run["reason"].values.flat, strict=True
        ):
            words = f"the hypothesis is {verdict}" if name is None else f"“{name}” is {verdict}"
            verdicts.append(f"{words} ({reason})" if reason and one_run else words)
        return brief(verdicts, MOST_RUNS)

    one_run = all(result.sizes[axis] == 1 for axis in run_axes(result, seeds=None))
    text = of_each_run(final_verdicts(result), "verdict", "Verdicts", clause)
    return Summary(text, _verdict_table(result))


def _verdict_table(result: xr.Dataset) -> pd.DataFrame:
    """The verdicts at each run's last checkpoint."""
    last = final_verdicts(result)
    rows = table(last, "verdict")
    shown = [*last["verdict"].dims, "step", *_SHOWN, *_RAW, "circuit", "reason"]
    steps = {name: "Int64" for name in ("step", "became_true", "ceased") if name in rows}
    summary = rows[[name for name in shown if name in rows]].astype(steps)
    return summary.astype(dict.fromkeys(steps, object)).fillna(dict.fromkeys(steps, ""))


def faithfulness_summary(result: xr.Dataset) -> Summary:
    def clause(run: xr.Dataset) -> str:
        circuit = brief(str(run["circuit"].item()).split(), 12) or "no part"
        if run["faithfulness"].isnull():
            return f"undefined for the circuit of {circuit}"
        text = f"{estimate(run, 'faithfulness')} for the circuit of {circuit}"
        if abs(run["faithfulness"] - run["faithfulness_over_chance"]) > 0.01:
            text += f", or {estimate(run, 'faithfulness_over_chance')} if measured from chance"
        return text

    heading = "The share of the model's score that is recovered"
    ends = [f"{name}_{end}" for name in (*_RAW, "kl") for end in ("low", "high")]
    text = of_each_run(result, "model_score", heading, clause)
    return Summary(text, table(result.drop_vars(ends, errors="ignore"), "faithfulness"))


def final_verdicts(result: xr.Dataset) -> xr.Dataset:
    """Each run at its last checkpoint, even one that failed: an earlier verdict mustn't pass for it."""
    last = last_checkpoint(finished_only(result), "status")
    return last.assign_coords(step=last_step(result, "status")) if "step" in result.dims else last


def read_hypotheses(path: Path) -> dict[str, Any]:
    """The content of a file of hypotheses: the options of the entry "hypothesis"."""
    content = read_table(path, default="toml")
    tables = content.get("hypothesis")
    tables = [tables] if isinstance(tables, dict) else tables
    if not isinstance(tables, list) or not tables or not all(isinstance(t, dict) for t in tables):
        raise MixlensError(f"{path} states no hypothesis: add a [[hypothesis]] table with a kind")
    try:
        named_hypotheses(tables, content.get("circuit"))
    except MixlensError as error:
        raise MixlensError(f"{path}, {error}") from None
    return content


def named_hypotheses(tables: Any, shared: object) -> dict[str, circuits.Hypothesis]:
    claims: dict[str, circuits.Hypothesis] = {}
    for number, stated in enumerate([tables] if isinstance(tables, dict) else tables, start=1):
        keys = dict(stated)
        try:
            require_choice("kind", kind := keys.pop("kind", None), KINDS)
            name = keys.pop("name", f"{kind} {number}" if kind in claims else kind)
            if not isinstance(name, str) or name in claims:
                raise MixlensError(f"name can't be {name!r}: give each a text of its own")
            keys["circuit"] = _circuit(keys.get("circuit", shared))
            claims[name] = _made(KINDS[kind], keys)
        except MixlensError as error:
            raise MixlensError(f"hypothesis {number}: {error}") from None
    return claims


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
    name, fields = kind.__name__.lower(), {field.name: field for field in dataclasses.fields(kind)}
    for key in values:
        if key not in fields:
            raise MixlensError(f"{key} is not a setting of {name}: {suggest(key, fields)}")
    for key, field in fields.items():
        if field.default is dataclasses.MISSING and key not in values:
            raise MixlensError(f"{key} is missing: add it")
    return kind(**values)
