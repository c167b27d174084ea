"""What the Markov paper says of attention patterns, and of the two signs that need no fit."""

from collections.abc import Iterator, Mapping

import numpy as np
import xarray as xr

from mixlens.interp.results.axes import along_diversity, diversity_axis, run_axes, slices
from mixlens.interp.results.timeline import last_checkpoint
from mixlens.interp.stats.verdicts import above, unanimous, verdict_of
from mixlens.studies.claims.finding import Finding, estimate_of, finding, seed_mean

INDUCTION = 0.3


def pattern_findings(result: xr.Dataset) -> Iterator[Finding]:
    if "weight" not in result or not {"BICL", "BLBA"} <= set(result["mechanism"].values):
        return
    for where, runs in along_diversity(result):
        title, most = list(runs.items())[-1]
        outcomes = [_emergence(run) for _, run in slices(most, run_axes(most, seeds=True))]
        yield finding(
            "OOD KL falls as an induction head forms, with many chains",
            "\n".join(f"{told} at {title}" for _, told in outcomes),
            unanimous(verdict_of(holds) for holds, _ in outcomes),
            where,
        )
        yield _diagonal(runs, where)


def _emergence(run: xr.Dataset) -> tuple[bool | None, str]:
    """The largest rise of the best induction score is within a checkpoint of OOD KL's largest fall."""
    run = run.dropna("step", subset=["ood_kl"])
    if run.sizes["step"] < 3:
        return None, "too few checkpoints"
    score = run["score"].sel(pattern="induction").max(["layer", "head"]).values
    rise, fall = np.diff(score).argmax() + 1, np.diff(run["ood_kl"].values).argmin() + 1
    steps = run["step"].values
    told = (
        f"the induction score rises most by step {steps[rise]} and peaks at {score.max():.2f}; "
        f"OOD KL falls most by step {steps[fall]}"
    )
    return bool(abs(rise - fall) <= 1 and score.max() > INDUCTION), told


def _diagonal(runs: Mapping[str, xr.Dataset], where: str) -> Finding:
    """In the run in which BICL falls furthest, from BICL's peak to the end."""

    def fall(title: str) -> float:
        bicl = runs[title].sel(mechanism="BICL")
        lost = bicl["weight"].max("step") - last_checkpoint(bicl, "weight")["weight"]
        return float(lost.mean().fillna(0))

    title = max(runs, key=fall)
    changes = []
    for _, run in slices(runs[title], run_axes(runs[title], seeds=True)):
        run = run.dropna("step", subset=["ood_kl"])
        if run.sizes["step"]:
            peak = run.isel(step=run["weight"].sel(mechanism="BICL").values.argmax())
            head = peak["score"].sel(pattern="induction", drop=True).argmax(["layer", "head"])
            change = last_checkpoint(run, "ood_kl")["score"] - peak["score"]
            changes.append(change.isel(head).to_series())
    diagonal, induction = (
        seed_mean(xr.DataArray([change[name] for change in changes]))
        for name in ("current_token", "induction")
    )
    return finding(
        "BLBA adds diagonal attention to the induction head",
        f"from BICL's peak to the end at {title}, the strongest induction head's score on its own "
        f"position changes by {diagonal:+.3f}, and on induction by {induction:+.2f}",
        above(diagonal, 0),
        where,
    )


def markov_probe_findings(result: xr.Dataset) -> Iterator[Finding]:
    if result.sizes.get(diversity_axis(result), 1) < 2:
        return
    for where, runs in along_diversity(last_checkpoint(result, "bigram_utilisation")):
        (few, first), *_, (many, last) = runs.items()
        near, far = (estimate_of(run, "retrieval_proximity") for run in (first, last))
        uses = (estimate_of(run, "bigram_utilisation") for run in (first, last))
        measured = (
            f"retrieval proximity {near:.2f} at {few} and {far:.2f} at {many}; "
            "bigram utilisation {:.2f} and {:.2f}".format(*uses)
        )
        claim = "Without a fit: with few chains the model retrieves a training matrix"
        yield finding(claim, measured, above(near, 0.5), where)
