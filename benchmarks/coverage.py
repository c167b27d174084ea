"""How often the 95% intervals contain the value that a large sample gives.

    mixlens study markov --out demo
    python -m benchmarks.coverage "demo/runs/n_chains=32,seed=0"

Each repeat draws fresh prompts and a fresh reference. The model is that run's last checkpoint, in
which mlp0 is the strongest part, 0.3 the strongest head, 0.1 a weak one, and 0.2 so slight that
many of its intervals take no second run. `response_curve` gets a small model of two coins, which is
trained here. A row holds several quantities, and the table gives their mean coverage and that of
the worst.
"""

import argparse
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any, get_args

import numpy as np
import xarray as xr
from jaxtyping import Float

import mixlens as ml
from mixlens.interp.interventions.replacements import Ablation

PARTS = ["mlp0", "0.1"]
HEADS = ["0.3", "0.1"]
SIZES = (10, 30, 300)
REPEATS = 100
LARGE_SIZE = 6000

Ends = Float[np.ndarray, "quantity 3"]
"""The value, the low end and the high end of each quantity."""
Measure = Callable[..., Ends]
"""From the model, the task, `n_sequences` and `seed`."""


def _ends(result: xr.Dataset, *names: str, **where: Any) -> Ends:
    columns = (
        np.concatenate([result[name + end].sel(where).values.ravel() for name in names])
        for end in ("", "_low", "_high")
    )
    return np.stack([*columns], axis=1)


def knockout(model: Any, task: Any, **options: Any) -> Ends:
    return _ends(ml.ablate(model, task, PARTS, draws=1, **options), "effect")


def slight(model: Any, task: Any, **options: Any) -> Ends:
    results = [ml.ablate(model, task, "0.2", metric=each, **options) for each in ("loss", "kl")]
    return np.concatenate([_ends(each, "effect") for each in results])


def attribute(model: Any, task: Any, **options: Any) -> Ends:
    result = ml.attribute(model, task, describe="none", **options)
    return _ends(result, "weight_change", "lost", layer=0, head=[3, 1], mechanism="BLBA")


def decompose(model: Any, task: Any, **options: Any) -> Ends:
    result = ml.decompose(model, task, controls=False, **options)
    return _ends(result, "weight", mechanism=["BLBA", "ULBA"])


def faithfulness(model: Any, task: Any, **options: Any) -> Ends:
    circuits = [ml.Circuit("*.* mlp*", model=model) - part for part in PARTS]
    results = [ml.circuits.faithfulness(each, model, task, **options) for each in circuits]
    return np.concatenate([_ends(each, "faithfulness") for each in results])


def specialization(model: Any, task: Any, **options: Any) -> Ends:
    result = ml.specialization(model, task, parts=HEADS, components=[0, 1, 2], **options)
    return _ends(result, "score", "harm", "selectivity", "specialization", part=HEADS)


def _check(claims: list[Any], n_criteria: int, model: Any, task: Any, **options: Any) -> Ends:
    """`check` shares its alpha out, so that each criterion here gets 5%."""
    alpha = 0.05 * len(claims) * n_criteria
    return _ends(ml.check(claims, model, task, alpha=alpha, **options), "value")


def specializes(model: Any, task: Any, n_sequences: int, seed: int) -> Ends:
    claims = [ml.circuits.Specializes(h, 0, among=[1, 2], n_sequences=n_sequences) for h in HEADS]
    return _check(claims, 2, model, task, n_sequences=20, seed=seed)


def equivalence(model: Any, task: Any, **options: Any) -> Ends:
    whole = ml.Circuit("*.* mlp*", model=model)
    claims = [ml.circuits.Equivalence(whole - head) for head in HEADS]
    return _check(claims, 2, model, task, **options)


def independence(model: Any, task: Any, **options: Any) -> Ends:
    return _check([ml.circuits.Independence(part) for part in PARTS], 1, model, task, **options)


def attention_span(model: Any, task: Any, **options: Any) -> Ends:
    result = ml.attention_span(model, task, knockouts=HEADS, n_distances=0, **options)
    return _ends(result, "span", "temperature", "rmse_bayes", "order_effect", part=HEADS)


def causal_profile(model: Any, task: Any, **options: Any) -> Ends:
    result = ml.causal_profile(model, task, length=8, knockouts=HEADS, n_distances=2, **options)
    return _ends(result, "influence", part=HEADS)


def statistics_used(model: Any, task: Any, n_sequences: int, seed: int) -> Ends:
    """A quarter of the sequences are held out, and the interval is over those."""
    asked = {"statistics": ["token"], "learn": False, "n_sequences": 4 * n_sequences}
    return _ends(
        ml.statistics_used(model, task, knockouts=HEADS, seed=seed, **asked), "r2", part=HEADS
    )


@cache
def _coins() -> tuple[Any, Any]:
    task = ml.CoinMixture([0.1, 0.6], max_flips=16)
    with tempfile.TemporaryDirectory() as folder:
        shape = {"n_layers": 1, "n_heads": 2, "d_model": 16}
        return ml.train(task, folder, model=shape, steps=300, lr=5e-3).load(), task


def response_curve(_model: Any, _task: Any, **options: Any) -> Ends:
    heads = ["0.0", "0.1"]
    result = ml.response_curve(*_coins(), length=12, biases=[0.3, 0.9], knockouts=heads, **options)
    return _ends(result, "p_heads", "advantage", part=heads)


MEASURES: dict[str, Measure] = {
    **{f"knockout, {kind}": partial(knockout, ablation=kind) for kind in get_args(Ablation)},
    "knockout, slight": slight,
    "attribute": attribute,
    "decompose": decompose,
    "faithfulness": faithfulness,
    "specialization": specialization,
    "Specializes": specializes,
    "Equivalence": equivalence,
    "Independence": independence,
    "attention_span": attention_span,
    "causal_profile": causal_profile,
    "statistics_used": statistics_used,
    "response_curve": response_curve,
}


def _coverage(runs: Float[np.ndarray, "repeat quantity 3"], truth: Ends) -> str:
    if np.isnan(runs).all():
        return "no estimate"
    covered = 100 * ((runs[..., 1] <= truth[:, 0]) & (truth[:, 0] <= runs[..., 2])).mean(axis=0)
    return f"{covered.mean():.0f} ({covered.min():.0f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="the folder of the run")
    parser.add_argument("--only", nargs="+", default=[""], help="rows whose name has such a text")
    parser.add_argument("--sizes", type=int, nargs="+", default=SIZES, help="numbers of prompts")
    parser.add_argument("--repeats", type=int, default=REPEATS, help="at each size")
    parser.add_argument("--seed", type=int, default=50_000, help="of the first repeat")
    parser.add_argument("--length", type=int, default=24, help="of the prompts")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", ml.MixlensWarning)  # of the small samples
    series = ml.open_series(arguments.run)
    model = series.load()
    task = ml.MarkovMixture.from_matrices(series.task.matrices, length=arguments.length)
    print("| | quantities |", " | ".join(f"{n} prompts" for n in arguments.sizes), "| seconds |")
    print("|---" * (len(arguments.sizes) + 3) + "|")
    for name, measure in MEASURES.items():
        if not any(text in name for text in arguments.only):
            continue
        start, cells = time.process_time(), []
        seeds = iter(range(arguments.seed, arguments.seed + 10**6))
        truth = measure(model, task, n_sequences=LARGE_SIZE, seed=next(seeds))
        for n in arguments.sizes:
            repeats = range(arguments.repeats)
            runs = [measure(model, task, n_sequences=n, seed=next(seeds)) for _ in repeats]
            cells.append(_coverage(np.array(runs), truth))
        seconds = time.process_time() - start
        print(f"| {name} | {len(truth)} |", " | ".join(cells), f"| {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
