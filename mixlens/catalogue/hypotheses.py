"""Circuit hypotheses as tables of a file, and the summaries of circuits."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import pandas as pd
import xarray as xr
from annotated_types import Gt, Lt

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
from mixlens.interp.circuits.checking import ALPHA
from mixlens.interp.declaring import analysis
from mixlens.interp.inputs.batches import Data, Tokens
from mixlens.interp.inputs.options import (
    DRAWS,
    N_SEQUENCES,
    Counterfactual,
    Draws,
    Seed,
    Sequences,
    Token,
)
from mixlens.interp.inputs.parts import PartSet
from mixlens.interp.inputs.positions import Positions
from mixlens.interp.interventions.replacements import Ablation
from mixlens.interp.lift import Source
from mixlens.interp.scoring import Metric
from mixlens.interp.tables import table
from mixlens.signatures import Count

Table = dict[str, object]

_SHOWN = ["verdict", "effect_name", "effect", "effect_low", "effect_high", "became_true", "ceased"]
_RAW = ["score", "model_score", "empty_score", "chance_score"]
KINDS = {
    name.lower(): kind
    for name, kind in vars(circuits).items()
    if isinstance(kind, type) and circuits.Hypothesis in kind.__mro__[1:]
}


@analysis()
def check_tables(
    model: Source,
    data: Data | None = None,
    *,
    hypothesis: list[Table] | Table,
    circuit: str | list[object] | Table | None = None,
    alpha: Annotated[float, Gt(0), Lt(0.5)] = ALPHA,
    held_out: bool = False,
    ablation: Ablation = "mean",
    keep: PartSet | Sequence[str] | None = None,
    metric: Metric | None = None,
    positions: Positions = None,
    labels: Tokens | None = None,
    answers: Tokens | None = None,
    reference: Data | Counterfactual | None = None,
    pad_token: Token | None = None,
    bos: bool | None = None,
    batch_size: Count | None = None,
    draws: Draws = DRAWS,
    n_sequences: Sequences = N_SEQUENCES,
    seed: Seed = 0,
) -> xr.Dataset:
    """Test circuit hypotheses.

    Args:
        model: a model, or a `Series` or a `Sweep` of them.
        data: a task to sample, or prompts as tokens or text. By default a run's own task.
        hypothesis: tables, each with a `kind`, that kind's arguments, and optionally a `name`.
        circuit: for the hypotheses that name none.
        alpha: the chance that any interval of a run misses, shared out by Bonferroni's rule.
        held_out: of given prompts, test only the half that `discover` with this seed doesn't search.
        ablation: what replaces a part's output: its "mean" over the reference, its output on another
            sequence ("resample") or on the "counterfactual", "matched_noise", N(0, 1) "noise" or "zero".
        keep: parts that are never ablated; "mlps" is all MLPs.
        metric: "loss", "kl" from the intact model, "kl_truth", "accuracy", "logit_diff" or
            "prob_diff". By default "loss", and with `answers` "logit_diff".
        positions: the positions that are scored, such as "9:13", -1 or "50%:". By default all, and
            for "logit_diff" the last.
        labels: targets in place of the next tokens, with -100 for none.
        answers: the pair (right, wrong) for "logit_diff" and "prob_diff", or a pair for each prompt.
        reference: the data that means and resampled outputs come from; by default `data`. For
            counterfactual ablation, a prompt for each prompt, or "component" or "shuffled".
        pad_token: a token that is padding, or -1 for none. By default the tokenizer's own.
        bos: whether text gets the tokenizer's start token. By default as the tokenizer does.
        batch_size: prompts in one forward pass; by default as many as suit the memory.
        draws: how many draws of noise or of resampled outputs are averaged.
        n_sequences: how many sequences to sample from a task.
        seed: seeds the sample, any noise, and the resampling behind the intervals.
    """
    if isinstance(reference, str):
        require_choice("with a reference, ablation", ablation, ["counterfactual"])
    return circuits.check(
        named_hypotheses(hypothesis, circuit),
        model,
        data,
        alpha=alpha,
        held_out=held_out,
        ablation=ablation,
        keep=keep,
        metric=metric,
        positions=positions,
        labels=labels,
        answers=answers,
        reference=reference,
        pad_token=pad_token,
        bos=bos,
        batch_size=batch_size,
        draws=draws,
        n_sequences=n_sequences,
        seed=seed,
    )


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
    """The content of a file of hypotheses: the options of `check_tables`."""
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
