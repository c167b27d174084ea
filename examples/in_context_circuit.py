"""Find the circuit of in-context learning, and follow it as it forms and as it fades.

    mixlens study markov --out STUDY
    python examples/in_context_circuit.py STUDY OUT

The study needs runs with 32 chains, where in-context learning is transient, and with 512.
"""

import sys
from pathlib import Path

import xarray as xr
from matplotlib import pyplot

import mixlens as ml
from mixlens import circuits

TRANSIENT, LARGE = 32, 512
# Counting needs some context to count in.
OPTIONS = {"positions": "50%:", "n_sequences": 150}
# A verdict at every checkpoint, with the error of the means, takes more sequences.
TESTING = OPTIONS | {"keep": "mlps", "n_sequences": 400}


def main(study, out):
    sweep, out = ml.open_sweep(study), Path(out)
    seeds = sweep.axes["seed"]
    runs = {n: [sweep.series(n_chains=n, seed=seed) for seed in seeds] for n in (LARGE, TRANSIENT)}

    run = runs[LARGE][0]
    model = run.load()
    found = circuits.discover(model, run.task, edges=True, **OPTIONS)
    print(
        f"n = {LARGE}, faithfulness {found['faithfulness'].item():.2f}: {found['circuit'].item()}"
    )

    # Head numbers differ between runs, so the claim names heads by what they attend to.
    heads = circuits.Role(["previous_token", "induction", "current_token"])
    claim, by_size = circuits.Implements(heads, "BICL"), []
    for n, group in runs.items():
        results = [ml.check(claim, each, **TESTING) for each in group]
        for seed, result in zip(seeds, results, strict=True):
            steps = result["became_true"], result["ceased"]
            began, ended = (f"at step {s.item():.0f}" if s.notnull() else "never" for s in steps)
            last = result.isel(step=-1)
            print(
                f"n = {n}, seed {seed}: became true {began}, ceased {ended}; "
                f"{last['verdict'].item()} at the end, with the heads {last['circuit'].item()}"
            )
        by_size.append(xr.concat(results, xr.DataArray(seeds, dims="seed", name="seed")))
    tested = xr.concat(by_size, xr.DataArray(list(runs), dims="n_chains", name="n_chains"))
    ml.save_result(found, out / "discovered.nc")
    ml.save_result(tested, out / "over_training.nc")

    scores = ml.pattern_scores(model, run.task, patterns=heads.patterns, **OPTIONS)["score"]
    roles = {
        f"{layer}.{head}": pattern.replace("_", " ")
        for (pattern, layer, head), score in scores.to_series().items()
        if score >= heads.threshold
    }
    figure, grid = pyplot.subplots(2, 2, figsize=(9, 7), height_ratios=[4, 3], layout="constrained")
    ml.plots.circuit(found, model, labels=roles, ax=grid[0, 0]).set_title(
        f"the circuit at n = {LARGE}"
    )
    ml.plots.faithfulness_curve(found, ax=grid[0, 1])
    for n, ax in zip(runs, grid[1], strict=True):
        ml.plots.verdicts(tested.sel(n_chains=n), ax=ax).set_title(f"implements BICL, n = {n}")
        ax.set_ylim(-0.1, 1.05)
    figure.savefig(out / "in_context_circuit.png", dpi=100)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
