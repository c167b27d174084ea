"""The Markov paper's claims, judged on runs that were trained elsewhere.

    python -m benchmarks.paper_scale FOLDER --out results

Every `runs.toml` in the folder, or one level below it, is a sweep over `n_chains` with its own
recipe, and is judged by itself. The rules are those of the built-in studies.
"""

import argparse
import time
from pathlib import Path

import torch

import mixlens as ml
from mixlens.catalogue.analyses import ANALYSES, with_borrowed
from mixlens.studies.measuring import Measurement

LATE = {"positions": "50%:"}


def tables(sequences: int, context_sequences: int) -> dict[str, dict[str, object]]:
    """As under `[analyses]` in a study file."""
    fit = {"n_sequences": sequences, "space": "probability", "controls": False}
    return {
        "decomposition": fit | LATE,
        "context": {"n_sequences": context_sequences, "checkpoints": 1, "claims": True},
        "context_phases": fit | {"checkpoints": 1},
        "patterns": LATE | {"n_sequences": max(2, sequences // 10)},
        "probes": {"n_sequences": sequences, "checkpoints": 1},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sequences", type=int, default=100, help="for each checkpoint's fit")
    parser.add_argument("--context-sequences", type=int, default=500, help="for KL by context")
    parser.add_argument("--out", type=Path, help="a folder for the results")
    args = parser.parse_args()
    manifests = sorted([*args.folder.glob("runs.toml"), *args.folder.glob("*/runs.toml")])
    if not manifests:
        parser.error(f"{args.folder} holds no runs.toml")
    torch.set_num_threads(1)
    for manifest in manifests:
        sweep, results = ml.open_sweep(manifest), {}
        print(f"# {manifest.parent.name}: {sweep.axes}", flush=True)
        for name, table in tables(args.sequences, args.context_sequences).items():
            analysis = Measurement.parse(entry := ANALYSES[name], table)
            result = analysis.run(sweep)
            results[name] = with_borrowed({**results, name: result})[name]
            if args.out:
                ml.save_result(results[name], args.out / manifest.parent.name / f"{name}.nc")
            for finding in entry.judge(results[name]):
                print(f"[{finding.label}] {finding.claim} {finding.where}\n    {finding.measured}")
        print(f"{time.process_time():.0f} s of CPU time so far\n", flush=True)


if __name__ == "__main__":
    main()
