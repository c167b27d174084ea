"""The circuit-model distance of edge discovery on GPT-2's indirect objects (MIB, arXiv 2504.13151).

    python -m benchmarks.circuit_distance OUT [--method gradients] [--model FOLDER]

Edges are ranked on one set of prompts, and measured on another that shares no name, place, object
or template with it. As in MIB, each counterfactual has the other name as the giver.
"""

import argparse
import time
from pathlib import Path

import numpy as np

import mixlens as ml

SEARCHED = {
    "names": "Mary John Tom James Dan Sid Martin Amy Paul Sarah Alice Mark Lisa David Kate Anna",
    "places": "store park school office station garden",
    "objects": "drink book ring ball snack bag",
    "templates": [
        "When {both} went to the {place}, {giver} gave a {object} to",
        "Then, {both} had a lot of fun at the {place}. {giver} gave a {object} to",
        "While {both} were working at the {place}, {giver} passed a {object} to",
        "Friends {both} found a {object} at the {place}. {giver} gave it to",
    ],
}
HELD_OUT = {
    "names": "Emma Peter Laura Kevin Susan Brian Helen Jason Rachel Eric Linda Scott Karen Adam",
    "places": "beach library market museum hotel airport",
    "objects": "letter ticket camera pencil basket coin",
    "templates": [
        "After {both} arrived at the {place}, {giver} handed a {object} to",
        "As {both} were leaving the {place}, {giver} offered a {object} to",
        "Yesterday {both} met near the {place}. {giver} decided to give a {object} to",
        "Once {both} had reached the {place}, {giver} showed a {object} to",
    ],
}


def pairs(words: dict, n: int, seed: int) -> tuple[list[str], dict]:
    """Prompts, and the options that score them against their counterfactuals."""
    rng, rows = np.random.default_rng(seed), []
    for index in range(n):
        receiver, giver = rng.choice(words["names"].split(), 2, replace=False)
        slots = {kind: rng.choice(words[f"{kind}s"].split()) for kind in ("place", "object")}
        slots["both"] = " and ".join([receiver, giver] if index % 2 else [giver, receiver])
        template = words["templates"][index // 2 % len(words["templates"])]
        texts = [template.format(giver=name, **slots) for name in (giver, receiver)]
        rows.append((*texts, (f" {receiver}", f" {giver}")))
    prompts, swapped, answers = map(list, zip(*rows, strict=True))
    options = {"ablation": "counterfactual", "reference": swapped, "answers": answers}
    return prompts, options | {"batch_size": 16, "bos": True}


def main(out: Path, name: str, method: str) -> None:
    model, start = ml.load_checkpoint(name), time.process_time()
    prompts, options = pairs(SEARCHED, 64, seed=0)
    # Only the ranking is wanted, so the budget stops the pruning that would follow it.
    search = {"edges": True, "embedding": True, "method": method, "steps": 5, "budget": 1}
    ranking = ml.circuits.discover(model, prompts, **search, **options)
    prompts, options = pairs(HELD_OUT, 96, seed=1)
    held_out = ml.circuits.circuit_model_distance(ranking, model, prompts, **options)
    for label, result in {"same_templates": ranking, "held_out": held_out}.items():
        ml.save_result(result, out / f"{method}-{label}.nc")
        value, low, high = (result[f"circuit_model_distance{end}"] for end in ("", "_low", "_high"))
        print(f"{label}: circuit-model distance {value:.4f} [{low:.4f}, {high:.4f}]")
        print(result[["edges_by_fraction", "faithfulness_by_fraction"]].to_dataframe().round(3))
    print(f"{time.process_time() - start:.0f} core-seconds")
    ml.plots.faithfulness_curve(held_out).figure.savefig(out / f"{method}.png", dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", default="gpt2")
    parser.add_argument("--method", choices=["eap-ig", "gradients"], default="eap-ig")
    args = parser.parse_args()
    main(args.out, args.model, args.method)
