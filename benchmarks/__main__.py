import importlib
import sys
import warnings

import torch

from benchmarks import analyses
from benchmarks.harness import matmul_rate
from benchmarks.jobs import ENTRIES

RACES = ["training", "interventions", "stacks"]

by_command = {entry.command: name for name, entry in ENTRIES.items()}
words = [by_command.get(word, word) for word in " ".join(sys.argv[1:]).replace(",", " ").split()]
for word in words:
    if word not in (*ENTRIES, *analyses.MODELS, *RACES):
        known = ", ".join([*analyses.MODELS, *RACES, *by_command])
        sys.exit(f"there is no benchmark {word}: choose from {known}")

warnings.simplefilter("ignore")
races = [word for word in words if word in RACES]
for race in races:
    rate = f"{matmul_rate() / 1e9:.0f} GFLOP/s"
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, {rate}")
    importlib.import_module(f"benchmarks.{race}").main()
if not words or words != races:
    names = [word for word in words if word in ENTRIES] or list(ENTRIES)
    models = [model for model in analyses.MODELS if model in words] or analyses.MODELS
    sys.exit(0 if analyses.main(names, models) else 1)
