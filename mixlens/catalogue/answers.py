"""A sentence or two that answer each analysis's question, for one model, a series or a sweep.

An entry's `words` are made of a heading, and of a clause for each run at its last checkpoint.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import xarray as xr

from mixlens.catalogue.hypotheses import final_verdicts
from mixlens.claims.bayes import headline, intact_of
from mixlens.errors import brief
from mixlens.interp.analyses.decomposition import MIN_R2
from mixlens.interp.analyses.grammar import ID, Rule, select_runs
from mixlens.interp.axes import finished_only, in_space, last_checkpoint, run_axes, slices
from mixlens.interp.results import by_part, loss_name, provenance
from mixlens.report.overview import leaders_in_words
from mixlens.report.wording import listed, spelled_out

Clause = Callable[[xr.Dataset], str]

_MOST_RUNS, _MOST_PARTS = 8, 3
_SMALL_WEIGHT = 0.05
_NO_RESULT = "no result"


def of_each_run(
    result: xr.Dataset, variable: str, heading: str, clause: Clause, *, pool_seeds: bool = False
) -> list[str]:
    """One paragraph. `clause` is called only where `variable` has a value.

    With `pool_seeds` it gets all finished seeds of a condition, so it must not name heads.
    """
    axes = run_axes(result, seeds=None)
    result = result.squeeze([axis for axis in axes if result.sizes[axis] == 1])
    pooled = run_axes(result, seeds=True) if pool_seeds else []
    runs = [
        (title, run)
        for title, run in slices(result, [a for a in axes if a in result.dims and a not in pooled])
        if "run_status" not in run or (run["run_status"] != "missing").any()
    ]
    shown, lines = runs, []
    if len(runs) > _MOST_RUNS and run_axes(result) and not pooled:  # one seed of each condition
        seeds = run_axes(result, seeds=True)
        shown = [(t, run) for t, run in runs if all(run[s] == result[s][0] for s in seeds)] or runs
    for title, run in shown[:_MOST_RUNS]:
        last, when = _of_seeds(run, variable) if pooled else _last(run, variable)
        answer = clause(last) if _known(last[variable]).any() else _NO_RESULT
        lines.append((", ".join(filter(None, [title, when])), answer))
    if len(runs) == 1:
        [(where, answer)] = lines
        text = f"{heading}{f' ({where})' * bool(where)}: {answer}."
    else:
        rest = len(runs) - len(lines)
        more = [f"  and {rest} more {'condition' if pooled else 'run'}{'s' * (rest > 1)}"] * (
            rest > 0
        )
        text = "\n".join([f"{heading}:", *(f"  {at}: {answer}" for at, answer in lines), *more])
    for name in map(str, result["mechanism"].values) if "mechanism" in result.dims else ():
        words = spelled_out(name).replace("\\", r"\\")
        text = re.sub(rf"(?<!= )(?<![\w-]){re.escape(name)}(?!\w)", words, text, count=1)
    return [text]


def _known(values: xr.DataArray) -> xr.DataArray:
    return values != "" if values.dtype.kind in "UO" else values.notnull()


def _last(run: xr.Dataset, variable: str) -> tuple[xr.Dataset, str]:
    """A run's last checkpoint that has a value, and which that is."""
    last = last_checkpoint(run, variable)
    if "step" not in last.coords or not _known(last[variable]).any():
        return last, ""
    when = f"step {last['step'].item():.0f}"
    if "run_status" in run and run["run_status"] != "finished":
        when += " of an unfinished run"
    elif "step" in run.dims and "status" in run:
        later = run["status"].where(run["step"] > last["step"].item(), "missing")
        when += ", the last with a result" * bool((later != "missing").any())
    return last, when


def _of_seeds(runs: xr.Dataset, variable: str) -> tuple[xr.Dataset, str]:
    last = last_checkpoint(finished_only(runs), variable)
    known = _known(last[variable])
    n = int(known.any(set(known.dims) - set(run_axes(runs, seeds=True))).sum())
    return last, f"{n} finished seed{'s' * (n != 1)}"


def _setting(result: xr.Dataset, name: str, default: str) -> str:
    return str(provenance(result).get("settings", {}).get(name) or default)


def _number(value: Any, sign: str = "") -> str:
    return format(float(value), sign + (",.0f" if 1000 <= abs(value) < 1e9 else ".3g"))


def _estimate(run: xr.Dataset, name: str, sign: str = "") -> str:
    """A value, with its interval where it has one."""
    ends = [float(run.get(f"{name}_{end}", np.nan)) for end in ("low", "high")]
    interval = f" [{_number(ends[0], sign)}, {_number(ends[1], sign)}]"
    return _number(run[name].item(), sign) + interval * bool(np.isfinite(ends).all())


def _part(name: str) -> str:
    """A head's name alone looks like a number."""
    return f"head {name}" if re.fullmatch(r"[\d*]+\.[\d*]+", name) else name


def _largest(run: xr.Dataset, name: str, most: int = _MOST_PARTS) -> str:
    """The entries that are furthest from 0, each with its place."""
    sizes, dims = abs(run[name]).fillna(0).values, run[name].dims
    entries = []
    for index in np.argsort(-sizes.ravel(), kind="stable")[: min(most, np.count_nonzero(sizes))]:
        one = run.isel(dict(zip(dims, np.unravel_index(index, sizes.shape), strict=True)))
        at = {dim: one[dim].item() for dim in dims}
        part = f"head {at.pop('layer')}.{at.pop('head')}" if "head" in at else _part(at.pop("part"))
        place = f" ({', '.join(f'{k} = {v}' for k, v in at.items())})" * bool(at)
        entries.append(f"{_estimate(one, name, '+')} for {part}{place}")
    return listed(entries or ["0 for every part"])


def decomposition(result: xr.Dataset) -> Iterator[str]:
    """Who leads; and for a single run, the whole blend."""

    def blend(fit: xr.Dataset) -> str:
        shares: list[str] = []
        for name, weight in fit["weight"].to_series().sort_values(ascending=False).items():
            fails = "survives" in fit and not fit["survives"].sel(mechanism=name)
            if weight >= _SMALL_WEIGHT or not shares:
                shares.append(f"{name} {weight:.2f}" + " (which fails a control)" * bool(fails))
        quality = f", with an R² of {fit['r2'].item():.2f}"
        return ", ".join(shares) + quality + ", which is a poor fit" * (not fit["explained"])

    yield from leaders_in_words(result)
    if all(result.sizes[axis] == 1 for axis in run_axes(result, seeds=None)):
        fit = in_space(result, None)
        yield from of_each_run(fit, "r2", f"The main weights in {fit['space'].item()} space", blend)


def attribution(result: xr.Dataset) -> list[str]:
    def clause(run: xr.Dataset) -> str:
        if not run["r2"] >= MIN_R2:
            return f"no answer, as the mechanisms fit the model poorly (R² {run['r2'].item():.2f})"
        own = run.sel(mechanism=run["weight"].idxmax("mechanism").item())
        name, carries = own["mechanism"].item(), by_part(own, "carries").to_series()
        if by_part(own, "lost").isnull().all():
            return "the model runs no mechanism"
        if not carries.any():
            return f"no part carries {name} alone"
        parts = carries.index[carries].tolist()
        named = [part for part in parts if part.startswith("mlp")]
        if heads := [part for part in parts if part not in named]:
            named.insert(0, f"{'head' if len(heads) == 1 else 'heads'} {brief(heads, 8)}")
        return f"{name} is carried by {listed(named)}"

    heading = "The parts whose knockout removes a third or more of the leading mechanism"
    return of_each_run(result, "r2", heading, clause)


def knockout(result: xr.Dataset) -> list[str]:
    def clause(run: xr.Dataset) -> str:
        return f"{_largest(run, 'effect')}, from {_number(run['baseline'].item())} when intact"

    metric, ablation = _setting(result, "metric", "the metric"), _setting(result, "ablation", "an")
    heading = f"The largest changes in {metric} under {ablation} ablation"
    return of_each_run(result, "effect", heading, clause)


def patch(result: xr.Dataset) -> list[str]:
    heading = f"The largest changes in {_setting(result, 'metric', 'the metric')} from patching"
    return of_each_run(result, "effect", heading, lambda run: _largest(run, "effect"))


def logit_attribution(result: xr.Dataset) -> list[str]:
    def clause(run: xr.Dataset) -> str:
        return f"{_largest(run, 'attribution')}, of a total of {_number(run['total'].item(), '+')}"

    heading = "The heads with the largest direct effect on the logit difference"
    return of_each_run(result, "attribution", heading, clause)


def patterns(result: xr.Dataset) -> list[str]:
    def clause(run: xr.Dataset) -> str:
        scores = {name: run["score"].sel(pattern=name) for name in run["pattern"].values}
        best = {name: score.to_series().dropna().nlargest(1) for name, score in scores.items()}
        return ", ".join(
            f"{name}: head {layer}.{head} ({score:.2f})"
            for name, top in best.items()
            for (layer, head), score in top.items()
        )

    heading = "The head with the highest score for each pattern, where 0 is chance and 1 the most"
    return of_each_run(result, "score", heading, clause)


def specialization(result: xr.Dataset) -> list[str]:
    def clause(run: xr.Dataset) -> str:
        if "kept" in run and not run["kept"]:
            return "left out, as it didn't learn its training languages"
        if "ablation" in run.dims:
            return "; ".join(f"with {at}, {clause(one)}" for at, one in slices(run, ["ablation"]))
        if run["specialization"].isnull().all():
            return "can't tell, as fewer than two components are predicted better than chance"
        pairs = zip(run["part"].values, run["serves"].values, strict=True)
        parts = [
            f"{_part(part)} for {brief(str(own).split(' and '), 2)}" for part, own in pairs if own
        ]
        more = [f"and {len(parts) - _MOST_PARTS} other parts"] * (len(parts) > _MOST_PARTS)
        return "; ".join(parts[:_MOST_PARTS] + more) or "none is shown to be"

    return of_each_run(result, "total", "The parts that are specialized for a component", clause)


def response(result: xr.Dataset) -> list[str]:
    def clause(runs: xr.Dataset) -> str:
        at = intact_of(headline(runs, "p_heads"))
        names = ["p_heads", "bayes", "error", "bayes_error"]
        mean = at[names].mean(run_axes(at, seeds=True))
        (low, high), (least, most) = (mean[name].values[[0, -1]] for name in names[:2])
        first, last = at["bias"].values[[0, -1]]
        flips = f"after {at['length'].item()} flips"
        flips += ", which is more than in training," * bool(at["beyond_training"].any())
        reach = (
            f"goes from {low:.2f} to {high:.2f} as the coin's bias goes from {first:g} to {last:g}, "
            f"and Bayes's from {least:.2f} to {most:.2f}"
            if first != last
            else f"is {low:.2f} for a coin of bias {first:g}, and Bayes's {least:.2f}"
        )
        errors = [
            f"{one['error'].item():.3f} {one['region'].item()} the training biases' range "
            f"(Bayes: {one['bayes_error'].item():.3f})"
            for _, one in slices(mean, ["region"])
            if one["error"].notnull()
        ]
        return f"{flips} it {reach}. It misses the bias by {listed(errors)}"

    heading = "The model's mean probability of heads for new coins"
    return of_each_run(result, "p_heads", heading, clause, pool_seeds=True)


def markov_test(result: xr.Dataset) -> list[str]:
    def clause(runs: xr.Dataset) -> str:
        model, chain = (
            runs["dependence"].sel(predictor=p).mean().item() for p in ("model", "chain")
        )
        if np.isnan(model):
            return "can't tell, as all prompts end in the same flip"
        return f"{_number(model, '+')} for the model, and {chain:+.2f} in truth"

    heading = "On dependent flips, the probability of heads after heads minus that after tails"
    return of_each_run(result, "nll", heading, clause, pool_seeds=True)


def span(result: xr.Dataset) -> list[str]:
    def clause(run: xr.Dataset) -> str:
        at = intact_of(headline(run, "span"))
        tempered, window = (
            f"R² {at[f'r2_{name}'].item():.2f}" for name in ("tempered", "windowed")
        )
        temperature, width = (
            "at least " * bool(at.get(f"{name}_is_lower_bound", False)) + _number(at[name].item())
            for name in ("temperature", "span")
        )
        answer = {
            "bayes": "Bayes itself",
            "tempered": f"tempered Bayes, with a temperature of {temperature} ({tempered})",
            "windowed": f"Bayes on a window of {width} tokens ({window})",
            "undecided": f"tempered Bayes ({tempered}) or a window ({window}), undecided",
            "neither": f"neither tempered Bayes ({tempered}) nor a window ({window})",
        }.get(at["explanation"].item(), _NO_RESULT)
        return f"at length {at['length'].item()}, {answer}"

    return of_each_run(result, "span", "What explains the predictions", clause)


def profile(result: xr.Dataset) -> list[str]:
    def clause(run: xr.Dataset) -> str:
        at = intact_of(run)
        furthest = ", the furthest that was tried" * bool(at["reach_is_lower_bound"])
        return f"{at['reach'].item():.0f}{furthest}"

    heading = "How many tokens back a change still moves the last prediction"
    return of_each_run(result, "reach", heading, clause)


def grammar(result: xr.Dataset, *, rule: Rule, threshold: float) -> list[str]:
    def clause(runs: xr.Dataset) -> str:
        n, kept = int(runs["validation"].count()), int(runs["kept"].sum())
        if not kept:
            best = f"{'at best ' * (n > 1)}{runs['validation'].max().item():.0%}"
            return f"{best} in validation, so the training languages weren't learnt"
        shares = {}
        for language in runs["language"].values.tolist():
            each = runs["accuracy"].sel(language=language).where(runs["kept"])
            spread = f" (by seed, {each.min().item():.0%} to {each.max().item():.0%})" * (kept > 1)
            shares[language] = f"{each.mean().item():.0%}{spread}"
        own = shares.pop(ID)
        new = listed(f"{share} by the “{language}” rule" for language, share in shares.items())
        text = f"{own} in the training languages. On prompts that mix those, it is {new}"
        if "selected_step" in runs and not runs["selected_step"].dims:
            text = f"at step {runs['selected_step'].item():.0f}, {text}"
        if kept < n:
            text += f". That leaves out the {n - kept} that didn't learn the training languages"
        return text + ". The checkpoint was chosen on this test, which flatters it" * leaks

    leaks = rule == "ood" and result.sizes.get("step", 1) > 1
    selected = select_runs(result, rule=rule, threshold=threshold)
    heading = "The share of completions that are grammatical"
    return of_each_run(selected, "validation", heading, clause, pool_seeds=True)


def behaviour(result: xr.Dataset) -> list[str]:
    heading = "The behaviour that the model matches on out-of-distribution prompts"
    return of_each_run(result, "distance", heading, lambda run: str(run["verdict"].item()))


def hypothesis(result: xr.Dataset) -> list[str]:
    def clause(run: xr.Dataset) -> str:
        pairs = zip(run["hypothesis"].values, run["verdict"].values, strict=True)
        return brief((f"“{name}” is {verdict}" for name, verdict in pairs), _MOST_RUNS)

    return of_each_run(final_verdicts(result), "verdict", "Verdicts", clause)


def faithfulness(result: xr.Dataset) -> list[str]:
    def clause(run: xr.Dataset) -> str:
        circuit = brief(str(run["circuit"].item()).split(), 12) or "no part"
        if run["faithfulness"].isnull():
            return f"undefined for the circuit of {circuit}"
        text = f"{_estimate(run, 'faithfulness')} for the circuit of {circuit}"
        if abs(run["faithfulness"] - run["faithfulness_over_chance"]) > 0.01:
            text += f", or {_estimate(run, 'faithfulness_over_chance')} if measured from chance"
        return text

    heading = "The share of the model's score that is recovered"
    return of_each_run(result, "model_score", heading, clause)


def probe(result: xr.Dataset) -> list[str]:
    name = "accuracy" if "accuracy" in result else "r2"

    def clause(run: xr.Dataset) -> str:
        best = run.sel(depth=run[name].idxmax("depth").item())
        return (
            f"{_estimate(best, name)} at depth {best['depth'].item()}, against "
            f"{_number(best[f'{name}_control'].item())} with shuffled targets"
        )

    heading = f"The best held-out {'R²' if name == 'r2' else name} of a linear probe"
    return of_each_run(result, name, heading, clause)


def context(result: xr.Dataset) -> list[str]:
    def clause(run: xr.Dataset) -> str:
        changes = []
        for data, where in (("id", "ID"), ("ood", "OOD")):
            if len(curve := run["kl"].sel(data=data).to_series().dropna()):
                first, last = (
                    f"{_number(curve[n])} after {n} token{'s' * (n != 1)}"
                    for n in curve.index[[0, -1]]
                )
                changes.append(f"{where} from {first} to {last}")
        return "; ".join(changes)

    heading = f"How the {spelled_out('KL')} from the truth changes as the model reads"
    return of_each_run(result, "kl", heading, clause)


def loss(result: xr.Dataset) -> list[str]:
    heading = f"The mean {loss_name(result)}"
    return of_each_run(result, "loss", heading, lambda run: _estimate(run, "loss"))


def kl(result: xr.Dataset) -> list[str]:
    heading = f"The mean {spelled_out('KL')} from the reference"
    return of_each_run(result, "kl", heading, lambda run: _estimate(run, "kl"))
