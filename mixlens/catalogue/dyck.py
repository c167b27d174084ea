"""Summaries of grammatical accuracy and of component specialization."""

from collections.abc import Iterator

import pandas as pd
import xarray as xr

from mixlens.catalogue.entry import Tables
from mixlens.catalogue.sentences import (
    MOST_PARTS,
    of_each_run,
    part_in_words,
)
from mixlens.catalogue.summary import Summary
from mixlens.claims.bayes import accuracy_findings
from mixlens.claims.judging import Finding
from mixlens.errors import brief
from mixlens.interp.analyses.behaviour import information_sharing
from mixlens.interp.analyses.grammar import ID, THRESHOLD, Rule, accuracy_table, select_runs
from mixlens.interp.analyses.specialization import best_specialization as best_specialization
from mixlens.interp.axes import slices
from mixlens.interp.declaring import analysis, collecting
from mixlens.interp.inputs.options import Seed, Sequences
from mixlens.interp.inputs.positions import Positions
from mixlens.interp.lift import Analysis, Source, lift, task_or_default
from mixlens.interp.results import provenance, with_settings
from mixlens.interp.tables import further_tables, table
from mixlens.models.config import BelowOne
from mixlens.report.wording import listed
from mixlens.signatures import Positive
from mixlens.tasks.task import Batch, Task

_MOST_COLUMNS = 10


def with_selection(
    result: xr.Dataset, *, rule: Rule = "id", threshold: BelowOne = THRESHOLD
) -> xr.Dataset:
    """Record which checkpoint of each run the summary, the figures and the claims are about.

    Args:
        rule: "id" takes the best ID validation accuracy, and of equals the latest. "ood" is the
            paper's: the best nested OOD accuracy, which is then an overestimate. Or "last".
        threshold: a run is `kept` if that checkpoint's ID validation accuracy is above this.
    """
    return with_settings(result, {"rule": rule, "threshold": threshold})


def _selection(result: xr.Dataset) -> tuple[Rule, float]:
    """As `with_selection` or `select_runs` recorded it."""
    recorded = provenance(result).get("selection") or provenance(result).get("settings", {})
    return recorded.get("rule", "id"), recorded.get("threshold", THRESHOLD)


def _selected(result: xr.Dataset) -> xr.Dataset:
    rule, threshold = _selection(result)
    with collecting():  # the result's warnings were raised when it was computed
        return result if "kept" in result else select_runs(result, rule=rule, threshold=threshold)


def accuracies(result: xr.Dataset) -> xr.Dataset:
    """The selected checkpoints, summed up over seeds."""
    rule, threshold = _selection(result)
    with collecting():
        return accuracy_table(result, rule=rule, threshold=threshold)


def grammar_summary(result: xr.Dataset) -> Summary:
    def clause(runs: xr.Dataset) -> str:
        n, kept = int(runs["validation"].count()), int(runs["kept"].sum())
        if not kept:
            best = f"{'at best ' if n > 1 else ''}{runs['validation'].max().item():.0%}"
            return f"{best} in validation, so the training languages weren't learnt"
        shares = {}
        for language in runs["language"].values.tolist():
            each = runs["accuracy"].sel(language=language).where(runs["kept"])
            shares[language] = f"{each.mean().item():.0%}"
            if kept > 1:
                shares[language] += (
                    f" (by seed, {each.min().item():.0%} to {each.max().item():.0%})"
                )
        own = shares.pop(ID)
        new = listed(f"{share} by the “{language}” rule" for language, share in shares.items())
        text = f"{own} in the training languages. On prompts that mix those, it is {new}"
        if "selected_step" in runs and not runs["selected_step"].dims:
            text = f"at step {runs['selected_step'].item():.0f}, {text}"
        if kept < n:
            text += f". That leaves out the {n - kept} that didn't learn the training languages"
        if leaks:
            text += ". The checkpoint was chosen on this test, which flatters it"
        return text

    selected, (rule, _) = _selected(result), _selection(result)
    leaks = rule == "ood" and (result.sizes.get("step", 1) > 1 or "selected_step" in result)
    heading = "The share of completions that are grammatical"
    text = of_each_run(selected, "validation", heading, clause, pool_seeds=True)
    return Summary(text, table(selected if "kept" in result else accuracies(result), "accuracy"))


def grammar_tables(result: xr.Dataset) -> Tables:
    yield "", table(accuracies(result), "accuracy")
    yield from further_tables(result, "accuracy")


def grammar_claims(result: xr.Dataset) -> Iterator[Finding]:
    return accuracy_findings(_selected(result))


def specialization_summary(result: xr.Dataset) -> Summary:
    def clause(run: xr.Dataset) -> str:
        if "kept" in run and not run["kept"]:
            return "left out, as it didn't learn its training languages"
        if "ablation" in run.dims:
            return "; ".join(f"with {at}, {clause(one)}" for at, one in slices(run, ["ablation"]))
        if run["specialization"].isnull().all():
            return "can't tell, as fewer than two components are predicted better than chance"
        pairs = zip(run["part"].values, run["serves"].values, strict=True)
        parts = [
            f"{part_in_words(part)} for {brief(str(own).split(' and '), 2)}"
            for part, own in pairs
            if own
        ]
        if len(parts) > MOST_PARTS:
            parts[MOST_PARTS:] = [f"and {len(parts) - MOST_PARTS} other parts"]
        return "; ".join(parts) or "none is shown to be"

    text = of_each_run(result, "total", "The parts that are specialized for a component", clause)
    return Summary(text, _specialization_table(result))


def _specialization_table(result: xr.Dataset) -> pd.DataFrame:
    names = (
        result["component"].values.tolist() if result.sizes["component"] <= _MOST_COLUMNS else []
    )
    scores = {f"score {name}": result["score"].sel(component=name, drop=True) for name in names}
    shown = ["total", "specialization", "null", "p_value", "serves"]
    shown += [name for name in ("selected_step", "kept") if name in result]
    frame = table(result[shown].assign(scores), "total").dropna(subset="total")
    return frame[[*result["total"].dims, *shown, *scores]]


@analysis()
def sharing_of_run(
    model: Source,
    *,
    data: Batch | None = None,
    temperature: Positive = 1.0,
    positions: Positions = None,
    n_sequences: Sequences = 100,
    seed: Seed = 0,
) -> xr.Dataset:
    """Split the OOD error of the task's own Bayes predictor into its best component's and the rest.

    Args:
        model: a run or a sweep. Only its task is used.
        data: a batch with its truth; by default the task's out-of-distribution sequences.
        temperature: the temperature of the posterior that weights the components.
        positions: the positions that are scored, such as "9:13", -1 or "50%:". By default all.
        n_sequences: how many sequences to sample from the task.
        seed: seeds the sample, and the resampling behind the intervals.
    """

    def prepare(own: Task | None) -> Analysis:
        result = information_sharing(
            task_or_default(None, own),
            data=data,
            temperature=temperature,
            positions=positions,
            n_sequences=n_sequences,
            seed=seed,
        )
        return lambda _: result

    return lift(model, prepare)
