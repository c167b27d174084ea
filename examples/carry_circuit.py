"""Which head of an adder carries, at which digit? Run: python carry_circuit.py MODEL_FOLDER OUT"""

import sys

import numpy as np
from matplotlib import pyplot

import mixlens as ml

model = ml.load_checkpoint(f"{sys.argv[1]}/sum_model.pt")  # reads 1234+0567=, with + 10 and = 11
pairs = np.c_[np.divmod(np.random.default_rng(0).choice(5000**2, 1000, replace=False), 5000)]
sums = np.array([[int(c, 16) for c in f"{a:04}a{b:04}b{a + b:04}"] for a, b in pairs])
figure, axes = pyplot.subplots(1, 4, figsize=(13, 3.8), sharex=True, layout="constrained")
for at, unit, ax in zip(range(9, 13), (1000, 100, 10, 1), axes, strict=True):
    carry = np.where((pairs[:500] % unit).sum(axis=1) >= unit, "with a carry into it", "no carry")
    options = {"at": at, "positions": at, "groups": carry, "metric": "accuracy"}
    ml.plots.effects_by_group(ml.knockout(model, sums[:500], **options), ax=ax)
    ax.set(xlabel=f"change in accuracy of the {unit}s digit", ylabel="layer.head knocked out")
figure.suptitle("Adding two numbers: for the 10s digit, head 0.0 is needed only with a carry")
figure.savefig(f"{sys.argv[2]}/carry.png", dpi=110)
search = {"by_position": True, "metric": "loss", "tolerance": 0.02}
circuit = ml.circuits.discover(model, sums[:500], positions="9:13", **search)["circuit"].item()
print(circuit)
for word, kept in (("with", circuit), ("without", ml.Circuit(circuit) - "0.0@11")):  # held-out sums
    test = ml.circuits.faithfulness(kept, model, sums[500:], positions="9:13", metric="accuracy")
    print(f"{word} 0.0@11: accuracy {test['score']:.3f}, faithfulness {test['faithfulness']:.3f}")
