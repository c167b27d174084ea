"""Find the heads with which GPT-2 names an indirect object, and test them as a circuit.

    python examples/gpt2_ioi.py OUT [MODEL]

After "When Mary and John went to the store, John gave a drink to", GPT-2 prefers " Mary" to " John"
(Wang et al. 2022, arXiv 2211.00593). Each prompt's counterfactual has the other name as the giver.
MODEL is a folder or a name on the Hugging Face hub; by default gpt2. It takes minutes on one core.
"""

import sys
from pathlib import Path

import numpy as np
from matplotlib import pyplot

import mixlens as ml
from mixlens import circuits

NAMES = "Mary John Tom James Dan Sid Martin Amy Paul Sarah Alice Mark Lisa David Kate Anna".split()  # noqa: SIM905
PLACES = ["store", "park", "school", "office", "station", "garden"]
GIFTS = ["drink", "book", "ring", "ball", "snack", "bag"]


def pairs(n, seed):
    """Prompts, their counterfactuals, and the right and the wrong name."""
    rng, rows = np.random.default_rng(seed), []
    for index in range(n):
        receiver, giver = rng.choice(NAMES, 2, replace=False)
        both = " and ".join([receiver, giver] if index % 2 else [giver, receiver])
        text = f"When {both} went to the {rng.choice(PLACES)}, {{}} gave a {rng.choice(GIFTS)} to"
        rows.append((text.format(giver), text.format(receiver), (f" {receiver}", f" {giver}")))
    return map(list, zip(*rows, strict=True))


def ranked(values):
    """Heads by name, from the highest value to the lowest."""
    series = values.to_series().sort_values(ascending=False)
    return series.set_axis([f"{layer}.{head}" for layer, head in series.index])


def show(title, series):
    print(f"{title}:", ", ".join(f"{head} ({value:+.2f})" for head, value in series.items()))


def main(out, name="gpt2"):
    out, model = Path(out), ml.load_checkpoint(name)

    prompts, swapped, answers = pairs(200, seed=0)
    direct = circuits.logit_attribution(model, prompts, answers=answers, bos=True)
    by_logit = ranked(direct["attribution"])
    show("name movers", by_logit[:3])
    show("negative name movers", by_logit[-2:])

    # That took one forward pass. Patching takes one for each head, and so gets fewer prompts.
    prompts, swapped, answers = prompts[:12], swapped[:12], answers[:12]
    patched = circuits.patch(model, prompts, swapped, answers=answers, bos=True)
    shares = ranked(patched["share"])
    show("most lost by patching", shares[:10])

    # Of the heads that matter, which act through the queries of the name movers?
    found = shares.index[abs(shares) > 0.01].tolist()
    queries = " ".join(f"{head}.q" for head in by_logit.index[:3])
    paths = circuits.path_patch(
        model, prompts, swapped, receivers=queries, parts=found, answers=answers, bos=True
    )
    show(f"most lost through {queries}", paths["share"].to_series().nlargest(4))

    circuit = ml.Circuit(found)
    prompts, swapped, answers = pairs(32, seed=1)
    claims = [
        circuits.Faithful(circuit),
        circuits.Necessity(circuit, n_random=56),
        circuits.Equivalence(circuit),
    ]
    options = {"ablation": "counterfactual", "reference": swapped, "keep": "mlps", "bos": True}
    tested = ml.check(claims, model, prompts, answers=answers, **options)
    print(f"the circuit of {len(circuit)} heads, with all MLPs: {circuit}")
    columns = ["value", "value_low", "value_high", "must_be", "margin", "outcome"]
    print(tested[columns].to_dataframe().dropna().round(3).to_string())

    results = {"direct": direct, "patched": patched, "paths": paths, "tested": tested}
    for label, result in results.items():
        ml.save_result(result, out / f"{label}.nc")
    figure, (left, right) = pyplot.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
    ml.plots.head_map(direct, variable="attribution", ax=left).set_title("direct logit attribution")
    ml.plots.patching_map(patched, ax=right).set_title("activation patching")
    figure.savefig(out / "gpt2_ioi.png", dpi=100)


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    main(*sys.argv[1:])
